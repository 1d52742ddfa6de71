"""Tokenizes a text of any length in independent windows, to the ids that it would get as a whole.

Cutting text and encoding the pieces changes the tokens at each cut: a word may be split, and many
tokenizers treat the start of their input specially. So windows overlap instead. Each starts with
the tail of the one before, and takes over only where the two are seen to agree.
What is assumed is that further text does not change tokens more than OVERLAP before the end.
"""

import itertools
from array import array
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from tokenizers import Tokenizer

from sluice._data.errors import RecordError

BLOCK_CHARACTERS = 1 << 17
TAIL_CHARACTERS = 1 << 13
OVERLAP = 256  # tokens
MAX_WINDOW_CHARACTERS = 1 << 24


class Window(NamedTuple):
    """A block of text, and the tail of the text before it."""

    lead: str
    block: str
    is_last: bool

    @property
    def tail(self) -> str:
        """The next window's lead."""
        return (self.lead + self.block)[-TAIL_CHARACTERS:]


class Encoded(NamedTuple):
    """The ids of a window, and those of its tail alone."""

    ids: "array[int]"
    tail_ids: "array[int]"


def windows(blocks: Iterable[str]) -> Iterator[Window]:
    """A window for each block. No block may be empty."""
    lead = ""
    for block, following in itertools.pairwise(itertools.chain(blocks, [""])):
        window = Window(lead, block, is_last=not following)
        yield window
        lead = window.tail


def encode_window(backend: Tokenizer, window: Window) -> Encoded:
    """The costly part, which needs nothing from other windows."""
    tail = "" if window.is_last else window.tail
    return Encoded(_ids(backend, window.lead + window.block), _ids(backend, tail))


class Joiner:
    """Joins one text's windows. It may start after any window for which add() gave ids."""

    def __init__(self, backend: Tokenizer, first: Window) -> None:
        self._backend = backend
        # How many of the next window's tokens have been given out.
        self._sent = len(_ids(backend, first.lead)) - OVERLAP if first.lead else 0
        self._unjoined = ""  # windows that no later one could take over from
        self._next_try = 0  # characters; doubling it keeps the cost linear where none agrees

    def add(self, window: Window, encoded: Encoded) -> "array[int] | None":
        """The ids that are now certain, if the next window can take over."""
        ids, tail_ids = encoded
        text = (self._unjoined or window.lead) + window.block
        if self._unjoined:
            self._unjoined = text
            if len(text) > MAX_WINDOW_CHARACTERS:
                raise RecordError(
                    f"has {MAX_WINDOW_CHARACTERS:,} characters in a row that offer no place to "
                    "cut. Split it"
                )
            if len(text) < self._next_try and not window.is_last:
                return None
            ids = _ids(self._backend, text)
        if window.is_last:
            return ids[self._sent :]
        long_enough = len(tail_ids) > OVERLAP and len(ids) > self._sent + OVERLAP
        if long_enough and tail_ids[-OVERLAP:] == ids[-OVERLAP:]:
            certain = ids[self._sent : -OVERLAP]
            self._sent, self._unjoined = len(tail_ids) - OVERLAP, ""
            return certain
        self._unjoined, self._next_try = text, 2 * len(text) - TAIL_CHARACTERS
        return None


def encode(backend: Tokenizer, text: str) -> "array[int]":
    """The ids of a text in memory. Tokenizers takes over 100 bytes a character of its input."""
    blocks = (text[at : at + BLOCK_CHARACTERS] for at in range(0, len(text), BLOCK_CHARACTERS))
    ids = array("i")
    joiner = None
    for window in windows(blocks):
        joiner = joiner or Joiner(backend, window)
        ids.extend(joiner.add(window, encode_window(backend, window)) or ())
    return ids


def _ids(backend: Tokenizer, text: str) -> "array[int]":
    try:
        return array("i", backend.encode_batch_fast([text], add_special_tokens=False)[0].ids)
    except Exception as problem:  # tokenizers raises nothing more specific
        raise cannot_tokenize(text, problem) from problem


def cannot_tokenize(text: str, problem: Exception) -> RecordError:
    """Explains a failure of the tokenizer."""
    try:
        text.encode()
    except UnicodeEncodeError as half:
        return RecordError(f"has half of a character, {text[half.start]!a}. Mend or remove it")
    return RecordError(f"cannot be tokenized: {problem}")
