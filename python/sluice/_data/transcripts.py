"""Joins a chat's turns into as few transcripts as are exact.

A turn joins the one before it if its prompt starts with all of that one, as the model wrote it.
That is always so under Llama 3's template. It is not under Qwen3's, which drops earlier thoughts.

Rendering every turn's prompt takes quadratic time. So a long chat is rendered in windows of a few
turns, with the messages before each cut out. What the windows show is then held against the true
rendering of a transcript's first turn and of its last.
"""

import contextlib
from collections.abc import Iterable, Iterator

from sluice._data.chat import Chat
from sluice._data.errors import RecordError
from sluice._data.template import TemplateError
from sluice._data.turns import Transcript, TurnRenderer

WINDOW = 6  # turns
MAX_CHARACTERS = 1 << 26  # of a chat's transcripts together


def transcribe(renderer: TurnRenderer, chat: Chat, answers: list[int]) -> list[Transcript]:
    """Each of the messages at `answers` is a turn in one of them. The last ends with the chat."""
    transcripts, size = [], 0
    for transcript in _transcripts(renderer, chat, answers):
        size += len(transcript.text)
        if size > MAX_CHARACTERS:
            raise RecordError(
                f"has {len(answers):,} turns that each need a record of their own under this chat "
                f"template, which makes over {MAX_CHARACTERS:,} characters. Split the chat, or set "
                "data.train_on=last"
            )
        transcripts.append(transcript)

    if answers[-1] + 1 < len(chat.messages):
        whole, last = renderer.dialect.render(chat), transcripts[-1]
        if whole.startswith(_as_written(last)):
            transcripts[-1] = last._replace(text=whole)
    return transcripts


def _transcripts(renderer: TurnRenderer, chat: Chat, answers: list[int]) -> Iterator[Transcript]:
    runs = None
    if len(answers) > WINDOW:
        with contextlib.suppress(TemplateError):  # it may refuse a chat with a part cut out
            runs = _runs(renderer, chat, answers)
    if runs is None:
        yield from _joined(renderer.turn(chat, at) for at in answers)
        return
    for first, steps in runs:
        guess = _extended(renderer.turn(chat, first), steps)
        if not steps or guess.text == renderer.turn(chat, guess.turns[-1].message).text:
            yield guess
        else:  # the template numbers the turns, say
            yield from _joined(renderer.turn(chat, turn.message) for turn in guess.turns)


def _as_written(transcript: Transcript) -> str:
    return transcript.text[: transcript.turns[-1].end]


def _joined(singles: Iterable[Transcript]) -> Iterator[Transcript]:
    joined = None
    for single in singles:
        if joined and _follows(joined, single):
            joined = Transcript(single.text, joined.turns + single.turns)
            continue
        if joined:
            yield joined
        joined = single
    if joined:
        yield joined


def _follows(earlier: Transcript, later: Transcript) -> bool:
    return later.text.startswith(_as_written(earlier), 0, later.turns[0].start)


def _runs(
    renderer: TurnRenderer, chat: Chat, answers: list[int]
) -> list[tuple[int, list[Transcript]]]:
    """For each transcript, its first turn and a step for each other: the text that it adds."""
    opening = chat.turns()[0]
    runs: list[tuple[int, list[Transcript]]] = [(answers[0], [])]
    for first in range(0, len(answers) - 1, WINDOW):
        window = answers[first : first + WINDOW + 1]
        abridged = chat.having(
            [*chat.messages[:opening], *chat.messages[window[0] : window[-1] + 1]]
        )
        singles = [renderer.turn(abridged, at - window[0] + opening) for at in window]
        for at, earlier, later in zip(window[1:], singles, singles[1:], strict=False):
            if _follows(earlier, later):
                known = earlier.turns[0].end
                turn = later.turns[0].shifted(-known)._replace(message=at)
                runs[-1][1].append(Transcript(later.text[known:], [turn]))
            else:
                runs.append((at, []))
    return runs


def _extended(first: Transcript, steps: list[Transcript]) -> Transcript:
    turns = list(first.turns)
    for step in steps:
        turns.append(step.turns[0].shifted(turns[-1].end))
    *parts, last = first, *steps
    return Transcript("".join(map(_as_written, parts)) + last.text, turns)
