"""Streams the objects of a JSON array, or of JSON Lines, with the line where each starts."""

import json
import re
from collections.abc import Iterator
from typing import Any

from sluice._data.errors import RecordError, excerpt
from sluice._data.source import MAX_RECORD_BYTES, TOO_LARGE, BadRecord, Record
from sluice._data.text_file import TextFile, size_of

BLOCK_CHARACTERS = 1 << 18
# A byte-order mark is left inside when files are joined with cat.
BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
ARRAY_OF_RECORDS = re.compile(r"\[\s*([{\]]|\Z)")
LONGEST_LITERAL = len(r"\ud83d\ude42")  # a parser that stops within this of the end may want more


def starts(head: str) -> bool:
    """Whether a file that starts so holds records."""
    return "".join(head.split()).startswith(('{"', '[{"'))


def read(file: TextFile) -> Iterator[Record | BadRecord]:
    """The file's records. They may span lines, with or without an array around them."""
    cursor = _Cursor(file)
    in_array = False
    is_start = True
    while character := cursor.peek():
        if character == "]" if in_array else character == "[" and (is_start or cursor.at_array()):
            in_array = not in_array
            cursor.skip(1)
        else:
            yield cursor.take_record(in_array=in_array)
        is_start = False
    if in_array:
        raise file.source.error(cursor.line, "ends the file within an array. Is it cut short?")


class _Cursor:
    def __init__(self, file: TextFile) -> None:
        self.line = 1
        self._column = 0
        self._opens_line = True  # nothing but blanks and commas comes before it there
        self._file = file
        self._text = ""
        self._at = 0
        self._decoder = json.JSONDecoder(object_pairs_hook=_object)

    def peek(self) -> str:
        """Moves to the next character that matters, and gives it."""
        line = self.line
        while True:
            blank = BETWEEN_RECORDS.match(self._text, self._at)
            self.skip(len(blank[0]) if blank else 0)
            if self._at < len(self._text) or not self._read_more():
                self._opens_line = self.line > line or self._column == 0
                return self._text[self._at : self._at + 1]

    def at_array(self) -> bool:
        return ARRAY_OF_RECORDS.match(self._text, self._at) is not None

    def skip(self, characters: int) -> None:
        end = self._at + characters
        line_end = self._text.rfind("\n", self._at, end)
        self._column = self._column + characters if line_end < 0 else end - line_end - 1
        self.line += self._text.count("\n", self._at, end)
        self._at = end

    def take_record(self, *, in_array: bool) -> Record | BadRecord:
        line = self.line
        try:
            value, end = self._parse()
        except RecordError as problem:
            if in_array and not self._opens_line:  # nothing shows where the next record starts
                raise self._file.source.error(line, str(problem)) from problem
            self._skip_broken_record(in_array=in_array)
            return BadRecord(line, str(problem))
        text = self._text[self._at : end]
        if isinstance(value, dict) or in_array:
            self.skip(len(text))
        else:
            self._skip_broken_record(in_array=False)
        try:
            return _record(line, text, value)
        except RecordError as problem:
            return BadRecord(line, str(problem))

    def _skip_broken_record(self, *, in_array: bool) -> None:
        """Moves to the next line, past those that the record's indentation claims for it."""
        spans_lines = in_array or self._text.startswith("{\n", self._at)
        indent = self._column
        while True:
            line_end = self._text.find("\n", self._at)
            if line_end < 0:
                self.skip(len(self._text) - self._at)
                if not self._read_more():
                    return
                continue
            self.skip(line_end + 1 - self._at)
            while len(self._text) - self._at <= indent and self._read_more():
                pass
            start = self._text[self._at : self._at + indent + 1].partition("\n")[0].strip()
            if not spans_lines or (start and not start.startswith("}")):
                return

    def _parse(self) -> tuple[Any, int]:
        while True:
            try:
                return self._decoder.raw_decode(self._text, self._at)
            except json.JSONDecodeError as problem:
                may_go_on = (
                    problem.msg.startswith("Unterminated")
                    or len(self._text) - problem.pos <= LONGEST_LITERAL
                )
                if may_go_on and len(self._text) - self._at > MAX_RECORD_BYTES:
                    raise RecordError(TOO_LARGE) from problem
                if not (may_go_on and self._read_more()):
                    raise RecordError(self._explain(problem)) from problem
            except (ValueError, RecursionError) as problem:
                raise RecordError(f"cannot be read: {problem}") from problem

    def _explain(self, problem: json.JSONDecodeError) -> str:
        line = self.line + self._text.count("\n", self._at, problem.pos)
        rest = self._text[problem.pos : problem.pos + 20]
        place = f"{rest!r} on line {line}" if rest else "the end of the file"
        return f"is not valid JSON: {problem.msg.removesuffix(' at')} at {place}"

    def _read_more(self) -> bool:
        # Doubling keeps the cost of parsing a long record again and again linear.
        held = len(self._text) - self._at
        more = self._file.read(max(BLOCK_CHARACTERS, min(held, MAX_RECORD_BYTES - held)))
        if more:
            self._text, self._at = self._text[self._at :] + more, 0
        return bool(more)


def _record(line: int, text: str, value: object) -> Record:
    size = size_of(text)
    if size > MAX_RECORD_BYTES:
        raise RecordError(TOO_LARGE)
    if not isinstance(value, dict):
        raise RecordError(f'is {excerpt(value)}; expected an object: {{"text": ...}}')
    return Record(line, size, value)


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(members)
    if len(found) < len(members):
        keys = [key for key, _ in members]
        raise ValueError(f"it repeats the key {excerpt(max(keys, key=keys.count))}")
    return found
