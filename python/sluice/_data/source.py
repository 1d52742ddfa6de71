"""What all readers of data files have in common."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple

from sluice._data.errors import InputError

MAX_RECORD_BYTES = 64 << 20
TOO_LARGE = (
    f"is over the limit of {MAX_RECORD_BYTES >> 20} MiB for a record. Split it into several, or "
    "give a long text as a text file"
)


class Record(NamedTuple):
    """A record as its file has it."""

    line: int  # where it starts, from 1; in Parquet, its row
    size: int  # roughly, in bytes
    values: dict[str, Any]


class BadRecord(NamedTuple):
    """Stands in for a malformed record, after which its file can still be read."""

    line: int
    reason: str  # worded as a RecordError

    @property
    def size(self) -> int:
        """As a Record's."""
        return len(self.reason)


@dataclasses.dataclass(frozen=True)
class Source:
    """A data file, as src/data/sources/files.cc found it."""

    number: int
    layout: str  # one of the names in src/data/sources/file_format.h
    path: Path
    compression: str = ""
    dataset: str = ""  # the user's name for it, if it is a data set's copy in the cache

    def describe(self, line: int) -> str:
        """As in 'line 7 of "a.jsonl"'."""
        has_rows = self.dataset or self.layout == "parquet"
        return f'{"row" if has_rows else "line"} {line} of "{self.dataset or self.path}"'

    def error(self, line: int, predicate: str) -> InputError:
        """A refusal of one record."""
        message = f"{self.describe(line)} {predicate}"
        if self.layout != "text" and ".txt" in self.path.suffixes:
            message += ". If the file is plain text, set data.format=text"
        return InputError(message)
