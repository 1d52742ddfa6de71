"""Reads files in this process, tokenizes them in others, and gives the tokens in order."""

import dataclasses
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from sluice._data import records, text, workers
from sluice._data.batch import Batch, Part
from sluice._data.columns import Columns
from sluice._data.encoder import Encoder
from sluice._data.errors import InputError, RecordError, UnusableRecordError
from sluice._data.records import Example
from sluice._data.source import BadRecord, Source
from sluice._data.text_file import TextFile, size_of
from sluice._data.watchdog import RunawayTemplateError, watching_templates

JOB_BYTES = 1 << 17
MAX_PROCESSES = 32  # about what one reader can keep busy
SKIPPING = "To leave out such records, set data.skip_bad_records=true"


class Place(NamedTuple):
    """How far a file has been turned into tokens."""

    pieces: int  # records, or blocks of text: what to skip to go on from here
    bytes_read: int
    is_end: bool


@dataclasses.dataclass(frozen=True)
class _Job:
    source: Source
    place: Place  # once it is done
    content: text.Window | Sequence[Example | BadRecord]


@dataclasses.dataclass(frozen=True)
class Pipeline:
    """One run over some files."""

    encoder: Encoder
    columns: Columns
    skips_bad_records: bool

    def run(self, sources: Sequence[Source], skipped: int) -> Iterator[tuple[Place, Batch]]:
        """Batches up to the end of each file, without the first file's first `skipped` pieces."""
        jobs = itertools.chain.from_iterable(
            self._jobs(source, skipped if source is sources[0] else 0) for source in sources
        )
        size = sum(source.path.stat().st_size for source in sources)
        processes = min(len(os.sched_getaffinity(0)), MAX_PROCESSES, 1 + size // JOB_BYTES)
        done = workers.map_in_order(self._work, jobs, processes)
        for _, results in itertools.groupby(done, key=lambda each: each[0].source):
            yield from self._batches(results)

    def _jobs(self, source: Source, skipped: int) -> Iterator[_Job]:
        with source.path.open("rb") as file:
            if source.layout == "parquet":
                examples = records.read_parquet(source, file, self.columns)
            else:
                content = TextFile(source, file)
                if self._is_prose(content):
                    yield from _text_jobs(content, file, skipped)
                    return
                examples = records.read_text(content, self.columns)
            if not self.skips_bad_records:
                examples = _up_to_first_bad(examples)
            yield from _record_jobs(source, examples, file, skipped)

    def _is_prose(self, content: TextFile) -> bool:
        source = content.source
        if source.layout != "unknown":
            return source.layout == "text"
        if "\0" in content.head and source.compression:
            raise InputError(f'"{source.path}" unpacks to binary data, not text. Unpack it first')
        if self.encoder.use != "sequences":
            return False
        if self.columns.format_name is not None:
            return self.columns.format_name == "text"
        return not records.has_records(content, self.columns)

    def _work(self, job: _Job) -> Batch | text.Encoded:
        if not isinstance(job.content, text.Window):
            return self._encode(job.source, job.content)
        try:
            return text.encode_window(self.encoder.tokenizer.backend, job.content)
        except RecordError as problem:
            raise InputError(f'"{job.source.path}" {problem}') from problem

    def _encode(self, source: Source, examples: Sequence[Example | BadRecord]) -> Batch:
        batch = Batch()
        with watching_templates():
            for example in examples:
                batch.begin_record()
                try:
                    if isinstance(example, BadRecord):
                        raise RecordError(example.reason)
                    self.encoder.add(batch, example, source.path.parent)
                except UnusableRecordError as cause:
                    batch.drop(example.line, str(cause))
                except RecordError as problem:
                    if not self.skips_bad_records:
                        refusal = f"{str(problem).removesuffix('.')}. {SKIPPING}"
                        raise source.error(example.line, refusal) from problem
                    batch.drop(example.line, str(problem))
                except RunawayTemplateError as problem:
                    raise source.error(example.line, str(problem)) from None
        return batch

    def _batches(
        self, results: Iterable[tuple[_Job, Batch | text.Encoded]]
    ) -> Iterator[tuple[Place, Batch]]:
        """Those of one file."""
        joiner = None
        prefix: list[int] = []
        for job, result in results:
            if isinstance(result, Batch):
                yield job.place, result
                continue
            assert isinstance(job.content, text.Window)
            window, tokenizer = job.content, self.encoder.tokenizer
            if joiner is None:
                joiner = text.Joiner(tokenizer.backend, window)
                prefix = [] if window.lead else tokenizer.prefix
            try:
                ids = joiner.add(window, result)
            except RecordError as problem:
                raise InputError(f'"{job.source.path}" {problem}') from problem
            if ids is not None:
                batch = Batch()
                if window.is_last:
                    batch.add(Part.TEXT, 0, prefix, ids, tokenizer.suffix)
                else:
                    batch.add(Part.OPEN_TEXT, 0, prefix, ids)
                prefix = []
                yield job.place, batch


def _up_to_first_bad(examples: records.Examples) -> records.Examples:
    """What follows it could only give an error that hides the cause."""
    for example in examples:
        yield example
        if isinstance(example, BadRecord):
            return


def _blocks(content: TextFile) -> Iterator[str]:
    while block := content.read(text.BLOCK_CHARACTERS):
        if not block.isascii():
            first = content.line - block.count("\n")
            for line, piece in enumerate(block.split("\n"), start=first):
                try:
                    size_of(piece)
                except RecordError as problem:
                    raise InputError(f"{content.source.describe(line)} {problem}") from problem
        yield block


def _text_jobs(content: TextFile, file: io.BufferedReader, skipped: int) -> Iterator[_Job]:
    count = 0
    for count, window in enumerate(text.windows(_blocks(content)), start=1):
        if count > skipped:
            yield _Job(content.source, Place(count, file.tell(), window.is_last), window)
    if count == 0:
        yield _Job(content.source, Place(0, file.tell(), is_end=True), [])


def _record_jobs(
    source: Source, examples: records.Examples, file: io.BufferedReader, skipped: int
) -> Iterator[_Job]:
    group: list[Example | BadRecord] = []
    size = 0
    count = skipped
    for count, example in enumerate(itertools.islice(examples, skipped, None), start=skipped + 1):
        group.append(example)
        size += example.size + 1
        if size >= JOB_BYTES:
            yield _Job(source, Place(count, file.tell(), is_end=False), group)
            group, size = [], 0
    yield _Job(source, Place(count, source.path.stat().st_size, is_end=True), group)
