"""Tokens on their way to the trainer. src/data/encode/encoder.cc is the other end."""

import dataclasses
import enum
import struct
from array import array
from collections.abc import Iterable

HEADER = struct.Struct("<B?2xIq")


class Part(enum.IntEnum):
    """What follows a part's header, which is its kind, link, length in bytes and line."""

    OPEN_TEXT = 0  # ids of a text that the next part goes on with
    TEXT = 1  # ids that end a text
    LABELLED = 2  # ids, and then as many labels
    TOKEN_RECORD = 3  # {"input_ids": [...], ...}
    IDS = 4  # a record of ids alone
    DROPPED = 5  # why a record gives no tokens
    ATTACHMENT = 6  # of the labelled part that follows it


@dataclasses.dataclass
class EncodeStats:
    """What the tokens do not show. The token file keeps it: see src/data/encode/stats.h."""

    chats: int = 0
    pairs: int = 0
    turn_end: int | None = None
    markers: list[int] = dataclasses.field(default_factory=list)
    columns: list[str] = dataclasses.field(default_factory=list)

    def extend(self, later: "EncodeStats") -> None:
        """Adds those of later records."""
        self.chats += later.chats
        self.pairs += later.pairs
        self.markers = sorted({*self.markers, *later.markers})
        self.columns = sorted({*self.columns, *later.columns})
        if self.turn_end is None:
            self.turn_end = later.turn_end


@dataclasses.dataclass
class Batch:
    """Parts of records, laid end to end."""

    content: bytearray = dataclasses.field(default_factory=bytearray)
    stats: EncodeStats = dataclasses.field(default_factory=EncodeStats)
    _is_linked: bool = False  # the next part to the one before: see Link in token_file.h

    def begin_record(self) -> None:
        """All parts until the next call stem from one record. Lines cannot tell: JSON has many."""
        self._is_linked = False

    def add(self, kind: Part, line: int, *numbers: Iterable[int]) -> None:
        """Adds a part that is all of `numbers` in a row."""
        self._add(kind, line, b"".join(array("i", each).tobytes() for each in numbers))

    def attach(self, line: int, attachment: str) -> None:
        """For the next part."""
        if attachment:
            self.content += HEADER.pack(Part.ATTACHMENT, False, len(attachment), line)
            self.content += attachment.encode("ascii")

    def add_token_record(self, line: int, record: str) -> None:
        """Adds a record of ids as the user gave it."""
        self._add(Part.TOKEN_RECORD, line, record.encode())

    def drop(self, line: int, reason: str) -> None:
        """Lists a record that is left out."""
        self._add(Part.DROPPED, line, reason.encode(errors="backslashreplace"))

    def _add(self, kind: Part, line: int, payload: bytes) -> None:
        self.content += HEADER.pack(kind, self._is_linked, len(payload), line)
        self.content += payload
        self._is_linked = True
