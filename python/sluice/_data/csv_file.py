"""Streams the rows of a CSV or TSV file, as programs and spreadsheets write them."""

import csv
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sluice._data.errors import RecordError, excerpt
from sluice._data.source import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, Record
from sluice._data.text_file import TextFile, size_of

DELIMITERS = {"csv": ",;\t|", "tsv": "\t,;|"}  # the first is taken where nothing tells
HEADER_WITHIN_LINES = 30
QUOTING = 'Put a cell with a delimiter, a quote or a line end in quotes, and double its own: "a""b"'

IsHeader = Callable[[Sequence[str]], object]


class _Reading(NamedTuple):
    """A line, as one delimiter would split it."""

    line: int
    delimiter: str
    cells: list[str]


def starts(head: str, is_header: IsHeader) -> bool:
    """Whether a text that starts so is a table. Commas are common in prose, and tabs are not."""
    lines = head.splitlines()[:HEADER_WITHIN_LINES]
    splits = [(line, "\t") for line in lines]
    splits += [(line, mark) for line in lines[:1] for mark in ",;" if f"{mark} " not in line]
    readings = (line.replace('"', "").split(mark) for line, mark in splits)
    return any(sum(map(bool, cells)) > 1 and is_header(cells) for cells in readings)


def read(
    file: TextFile, is_header: IsHeader, check: Callable[[int, Sequence[str]], object]
) -> Iterator[Record | BadRecord]:
    """The rows under the first line that `is_header` accepts. Titles above it are passed over.

    `check` is given the header's line and names.
    """
    source = file.source
    lines = _lines(file)
    start = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    header = _find_header(start, DELIMITERS.get(source.layout, DELIMITERS["csv"]), is_header)
    if header is None:
        return
    names = [cell.strip() for cell in header.cells]
    while names and not names[-1]:
        names.pop()
    if repeated := [name for name in names if name and names.count(name) > 1]:
        raise source.error(header.line, f"has the column {excerpt(repeated[0])} twice. Rename one")
    check(header.line, names)

    csv.field_size_limit(MAX_RECORD_BYTES)
    body = _Remembering(itertools.chain(start[header.line :], lines))
    rows = csv.reader(
        body,
        delimiter=header.delimiter,
        skipinitialspace=any(cell.startswith(" ") for cell in header.cells[1:]),
        strict=True,
    )
    while True:
        line = header.line + rows.line_num + 1
        try:
            cells = next(rows, None)
            if cells is None:
                return
            # A header comes again where files were joined.
            if "".join(cells).strip() and [cell.strip("\ufeff ") for cell in cells] != names:
                yield _record(line, cells, names, header)
        except RecordError as problem:
            yield BadRecord(line, str(problem))
        except csv.Error as problem:
            if "field limit" in str(problem):
                raise source.error(line, TOO_LARGE) from problem
            reason = f"has a stray quote ({problem}). {QUOTING}"
            # After a quote that stays open, nothing shows where the next row starts.
            if header.line + rows.line_num > line or body.last.count('"') % 2:
                raise source.error(line, reason) from problem
            yield BadRecord(line, reason)


def _record(line: int, cells: list[str], names: list[str], header: _Reading) -> Record:
    if len(cells) < len(names) or "".join(cells[len(header.cells) :]).strip():
        counts = f"has {len(cells)} cell(s), and the header on line {header.line} {len(names)}"
        raise RecordError(f"{counts}. {QUOTING}")
    size = sum(map(size_of, cells))
    if size > MAX_RECORD_BYTES:
        raise RecordError(TOO_LARGE)
    return Record(line, size, dict(zip(names, cells, strict=False)))


class _Remembering(Iterator[str]):
    def __init__(self, lines: Iterator[str]) -> None:
        self._lines = lines
        self.last = ""

    def __next__(self) -> str:
        self.last = next(self._lines)
        return self.last


def _lines(file: TextFile) -> Iterator[str]:
    while True:
        number = file.line
        line = file.readline(MAX_RECORD_BYTES + 1)
        if len(line) > MAX_RECORD_BYTES:
            raise file.source.error(number, TOO_LARGE)
        if not line:
            return
        yield line


def _find_header(lines: list[str], delimiters: str, is_header: IsHeader) -> _Reading | None:
    readings = [
        _Reading(number, delimiter, cells)
        for number, line in enumerate(lines, start=1)
        for delimiter in delimiters
        for cells in csv.reader([line[: 1 << 16]], delimiter=delimiter)
        if line.strip(delimiters + ' "\n')
    ]
    tabular = [each for each in readings if len(each.cells) > 1 and all(each.cells)]
    for reading in readings:
        # A cell of data may well be "text", so one name alone makes no header within a table.
        in_table = any(each.line < reading.line and _alike(each, reading) for each in tabular)
        by_one_name = any(is_header([cell]) for cell in reading.cells)
        if is_header(reading.cells) and not (in_table and by_one_name):
            return reading
    # The caller will refuse the likeliest, and list its cells as the columns.
    for reading, below in itertools.combinations(tabular, 2):
        if below.line == reading.line + 1 and _alike(reading, below):
            return reading
    return next(iter(readings), None)


def _alike(one: _Reading, other: _Reading) -> bool:
    return one.delimiter == other.delimiter and len(one.cells) == len(other.cells)
