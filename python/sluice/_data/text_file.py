"""Reads text the same way, however it was compressed and whichever system saved it."""

import gzip
import io
import json
import zlib
from collections.abc import Callable

from sluice._data.errors import InputError, RecordError, summary
from sluice._data.source import Source

DAMAGE = (OSError, EOFError, UnicodeError, zlib.error)


class TextFile:
    """Gives text with no byte-order mark, and with LF for every kind of line end.

    A byte that is not UTF-8 comes as a surrogate, so that it spoils only its own record: see
    size_of().
    """

    def __init__(self, source: Source, file: io.BufferedReader) -> None:
        self.source = source
        self.line = 1  # of the next character
        if source.compression == "gzip":  # Arrow refuses the padding that gzip itself allows
            file = io.BufferedReader(gzip.GzipFile(fileobj=file))
        elif source.compression:
            import pyarrow

            file = io.BufferedReader(pyarrow.CompressedInputStream(file, source.compression))
        try:
            head = file.peek()
        except DAMAGE as problem:
            raise self._damaged(problem) from problem
        # JSON's rule serves any text: UTF-8, unless it starts as UTF-16 or UTF-32 does.
        self._text = io.TextIOWrapper(file, json.detect_encoding(head), "surrogateescape")
        self.head = head.decode(self._text.encoding, "ignore")  # a few KiB, to tell its layout

    def read(self, characters: int) -> str:
        """That many characters, or fewer at the end of the file."""
        return self._take(self._text.read, characters)

    def readline(self, limit: int) -> str:
        """The next line with its end, cut off after `limit` characters."""
        return self._take(self._text.readline, limit)

    def _take(self, read: Callable[[int], str], count: int) -> str:
        try:
            text = read(count)
        except DAMAGE as problem:
            raise self._damaged(problem) from problem
        self.line += text.count("\n")
        return text

    def _damaged(self, problem: Exception) -> InputError:
        return InputError(
            f'"{self.source.path}" is damaged or cut short ({summary(problem)}). '
            "Download or copy it again"
        )


def size_of(text: str) -> int:
    """The bytes of some of a TextFile's text, which is refused if it did not decode."""
    try:
        return len(text.encode())
    except UnicodeEncodeError as problem:
        byte = ord(text[problem.start]) & 0xFF
        raise RecordError(
            f"is not UTF-8: it has the byte 0x{byte:02X}. Save the file as UTF-8"
        ) from problem
