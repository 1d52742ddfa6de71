"""Turns a transcript into ids and labels.

Serving tokenizes a prompt before any answer follows it. Where a turn's first characters would
change the prompt's last token, as a blank does after a line end, the two are tokenized apart. Later
turns then need another record, because their prompts have that turn tokenized with its header.
"""

import bisect
import functools
from array import array
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from sluice._data.tokenizer import TextTokenizer
from sluice._data.turns import Transcript, Turn

UNTRAINED = -100  # kUntrained, in include/sluice/core/numeric.h
SEAM_CHARACTERS = 32  # on each side; a merge reaches no further


class Labelled(NamedTuple):
    """A record of a token file."""

    ids: "array[int]"
    labels: "array[int]"
    attachment: str = ""  # its images


class Labeller:
    """Labels transcripts with one tokenizer."""

    def __init__(self, tokenizer: TextTokenizer) -> None:
        self._tokenizer = tokenizer
        self._ids = functools.lru_cache(maxsize=256)(lambda text: tokenizer.encode(text).ids)

    def records(self, transcript: Transcript) -> Iterator[Labelled]:
        """Nearly always one."""
        text, turns = transcript
        first = 0
        for count, turn in enumerate(turns, start=1):
            is_apart = not self.is_seam(text, turn.start)
            is_last = count == len(turns)
            if is_last or is_apart or not (turn.stops or self.is_seam(text, turn.end)):
                kept = text if is_last and turn.stops else text[: turn.end]
                yield self._record(kept, turns[first:count], is_apart=is_apart)
                first = count

    def is_seam(self, text: str, at: int) -> bool:
        """Whether the text before `at` has the same ids alone as with the rest."""
        before = text[max(at - SEAM_CHARACTERS, 0) : at]
        alone = self._ids(before)
        return self._ids(before + text[at : at + SEAM_CHARACTERS])[: len(alone)] == alone

    def _record(self, text: str, turns: Sequence[Turn], *, is_apart: bool) -> Labelled:
        cut = turns[-1].start if is_apart else len(text)
        encoding = self._tokenizer.encode(text[:cut])
        ids, starts = array("i", encoding.ids), [start for start, _ in encoding.offsets]
        if is_apart:
            for token, start in self._continuation(text[cut:]):
                ids.append(token)
                starts.append(cut + start)

        labels = array("i", [UNTRAINED]) * len(ids)
        for turn in turns:
            for span in turn.trained:
                first, last = (bisect.bisect_left(starts, edge) for edge in span)
                labels[first:last] = ids[first:last]
        # Generation stops at one token, so a turn that ends in ordinary text is followed by one.
        if not turns[-1].stops and self._tokenizer.end_id is not None:
            ids.append(self._tokenizer.end_id)
            labels.append(self._tokenizer.end_id)
        return Labelled(ids, labels)

    def _continuation(self, text: str) -> list[tuple[int, int]]:
        """Each token and its start. A lead keeps a tokenizer from marking the start of a text."""
        lead = next(each for each in ("\n", "0", "") if self.is_seam(each + text, len(each)))
        encoding = self._tokenizer.encode(lead + text)
        starts = (start - len(lead) for start, _ in encoding.offsets)
        return list(zip(encoding.ids, starts, strict=True))[len(self._ids(lead)) :]
