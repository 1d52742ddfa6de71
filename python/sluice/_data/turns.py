"""Renders one of the assistant's turns as a model would write it: after the prompt of serving.

Mostly, the chat up to and with the turn starts with that prompt, and the turn is the rest. But a
template is written for serving, where the last message is never the assistant's, and so it may:

  - put the system prompt beside the last question only if that ends the chat (Mistral v0.3);
  - open a thought in the prompt that the turn lacks, or close an empty one (Gemma 4);
  - cut the thought off every turn (DeepSeek-R1).
"""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from sluice._data import framing
from sluice._data.chat import Chat
from sluice._data.dialect import CLOSE_THOUGHT, OPEN_THOUGHT, Dialect
from sluice._data.errors import RecordError, excerpt
from sluice._data.messages import Field, Message, Stretch
from sluice._data.template import ChatTemplate, Span, Spelled
from sluice._data.tokenizer import TextTokenizer

# Noncharacters, which Unicode sets aside for a program's own use.
ANCHOR, DISGUISE = "\ufdd0", "\ufdd1"
DISGUISED_TAG = DISGUISE + CLOSE_THOUGHT[1:]  # of the same length, so that offsets hold


class Turn(NamedTuple):
    """Where a turn is in a transcript."""

    message: int  # its position in the chat
    start: int
    end: int
    trained: Sequence[Span]
    stops: bool  # whether it ends in a token at which generation can stop

    def shifted(self, by: int) -> "Turn":
        """In a transcript with that many more characters before it."""
        trained = [(start + by, end + by) for start, end in self.trained]
        return self._replace(start=self.start + by, end=self.end + by, trained=trained)


class Transcript(NamedTuple):
    """A text in which each of the turns follows the prompt that serving would give it."""

    text: str
    turns: list[Turn]


class TurnRenderer:
    """Renders turns with one template."""

    def __init__(self, template: ChatTemplate, tokenizer: TextTokenizer) -> None:
        self.dialect = Dialect(template)
        self.framing = framing.find(self.dialect, tokenizer)
        self._tokenizer = tokenizer

    def turn(self, chat: Chat, at: int) -> Transcript:
        """The chat up to and with the message at `at`."""
        message = chat.messages[at]
        text, [turn] = self._whole_turn(chat, at)
        holes = [self._span(chat, turn, text, stretch) for stretch in message.untrained]
        if message.prefill:
            field, _, end = message.prefill
            if field == "text" or message.thought:  # which data.leave_out may have removed
                turn = turn._replace(start=max(self._place(chat, at, text, field, end), turn.start))
                holes.append((0, turn.start))
        for hole in filter(None, holes):
            turn = turn._replace(trained=_without(turn.trained, hole))
        return Transcript(text, [turn])

    def locate(self, chat: Chat, at: int) -> int:
        """Where that message's text starts in the chat's prompt; failing that, the prompt's end."""
        messages = [
            dataclasses.replace(message, text=ANCHOR + message.text) if number == at else message
            for number, message in enumerate(chat.messages)
        ]
        return len(self.dialect.render(chat.having(messages), as_prompt=True).partition(ANCHOR)[0])

    def is_rendered(self, prompt: str) -> bool:
        """Whether a template has been applied to the text already: this one, or another."""
        special = self._tokenizer.special_texts
        if prompt.startswith(special) and sum(map(prompt.count, special)) > 1:
            return True
        header, user_header = self.framing.header, self.framing.user_header
        if not user_header or user_header not in prompt:
            return False
        header, prompt = (_before_thought(text, self.framing) for text in (header, prompt))
        return bool(header) and prompt.endswith(header)

    def verbatim(self, prompt: str, answer: str) -> Transcript:
        """A prompt that is rendered already, and its answer, which gets an end if it has none."""
        closer = self.framing.closer.strip()
        ends = (*self._tokenizer.special_texts, *filter(None, [closer]))
        if not answer.rstrip().endswith(ends) and closer and closer in prompt:
            answer += self.framing.closer
        text = prompt + answer
        end = len(text.rstrip()) if answer.rstrip().endswith(ends) else len(text)
        span = len(prompt), end
        return Transcript(text, [Turn(1, *span, [span], self._stops(text[:end]))])

    def _whole_turn(self, chat: Chat, at: int) -> Transcript:
        message, template = chat.messages[at], self.dialect.template
        *context, own = self.dialect.spell(chat.having(chat.messages[: at + 1]))
        if self.dialect.strips_thoughts and isinstance(own["content"], str):
            own["content"] = own["content"].replace(CLOSE_THOUGHT, DISGUISED_TAG)
        prompt = template.render(context, chat.tools, as_prompt=True)
        whole, blocks = template.render_with_blocks([*context, own], chat.tools)
        if message.thought and self.framing.closes_thought(prompt):
            raise self._thinking_is_off()

        header = self.framing.header
        if whole.startswith(prompt):
            answer = whole[len(prompt) :]
        elif prompt.endswith(header) and whole.startswith(prompt.removesuffix(header)):
            answer = self._continuation(header, whole[len(prompt) - len(header) :])
        else:
            answer = self._continuation(*self._after_context(context, own, chat))
        answer = answer.replace(DISGUISE, CLOSE_THOUGHT[0])
        if self.framing.opens_thought(prompt):
            answer = self._within_thought(prompt, answer, message)
        text = prompt + answer
        shift = len(text) - len(whole)  # both end alike
        blocks = [(start + shift, end + shift) for start, end in blocks]
        return self._framed(text, at, len(prompt), message, blocks)

    def _after_context(self, context: list[Spelled], own: Spelled, chat: Chat) -> tuple[str, str]:
        """What follows the context's last words in the prompt, and in the chat with the turn."""
        anchored = [
            each | {"content": each["content"].rstrip() + ANCHOR}
            if isinstance(each["content"], str) and each["content"]
            else each
            for each in context
        ]
        render = self.dialect.template.render
        texts = render(anchored, chat.tools, as_prompt=True), render([*anchored, own], chat.tools)
        if not all(ANCHOR in text for text in texts):
            raise RecordError(
                "has a turn that cannot be told from its prompt once it is rendered. Set "
                "data.chat_template to one that prints each message's content"
            )
        return texts[0].rpartition(ANCHOR)[2], texts[1].rpartition(ANCHOR)[2]

    def _continuation(self, header: str, rest: str) -> str:
        """The turn that follows `header`, given `rest`: the turn under a header of its own."""
        shared = framing.shared_start(header, rest)
        answer = rest[len(shared) :]
        opener, closer = self.framing.thought_opener, self.framing.thought_closer.strip()
        if shared == header or not closer:
            return answer
        return re.sub(rf"^\s*({re.escape(opener)})?\s*{re.escape(closer)}\n*", "", answer)

    def _within_thought(self, prompt: str, answer: str, message: Message) -> str:
        """The turn after a prompt that opens a thought: it opens no other, and closes that one."""
        opener, closer = self.framing.thought_opener, self.framing.thought_closer
        if answer.lstrip().startswith(opener):
            answer = answer.lstrip().removeprefix(opener).lstrip()
        if closer.strip() in answer or opener in message.text:  # the latter was cut short
            return answer
        return (closer if prompt[-1].isspace() else closer.strip()) + answer

    def _framed(
        self, text: str, at: int, start: int, message: Message, blocks: list[Span]
    ) -> Transcript:
        """Tells the end of the turn from what the template puts after it."""
        end = max(len(text.removesuffix(self.framing.trailer)), start)
        if handover := self.framing.handovers[bool(message.calls)]:
            text = text[:end] + handover
            end = len(text)
        stops = self._stops(text[:end])
        closer = max(end - len(self.framing.closer or handover), start), end
        trained = [(start, end)]
        if blocks := [block for block in blocks if block[1] > start]:
            if stops and text[end : blocks[-1][1]].isspace():
                end = blocks[-1][1]
            # They decide which words are trained, but not whether the turn starts and ends.
            lead = start, blocks[0][0]
            own = filter(None, [message.thought, message.text.strip()])
            trained = [] if any(words in text[slice(*lead)] for words in own) else [lead]
            trained += [(max(begin, start), min(stop, end)) for begin, stop in blocks] + [closer]
        return Transcript(text, [Turn(at, start, end, trained, stops)])

    def _span(self, chat: Chat, turn: Turn, text: str, stretch: Stretch) -> Span | None:
        """Where a stretch is in the turn's text, with the blank of its first token."""
        field, first, last = stretch
        words = chat.messages[turn.message].words(field)
        piece = words[first:last].strip()
        if not piece:
            return None
        first = words.index(piece, first)
        start, end = (
            self._place(chat, turn.message, text, field, offset)
            for offset in (first, first + len(piece))
        )
        if field == "thought" and piece == words:  # its tags go with it
            closer = self.framing.thought_closer
            return turn.start, end + len(closer) * text.startswith(closer, end)
        return start - text.endswith(" ", 0, start), end

    def _place(self, chat: Chat, at: int, text: str, field: Field, offset: int) -> int:
        """Where that character of the message is in `text`, which ends with its turn."""
        message = chat.messages[at]
        words = message.words(field)
        change: dict[str, Any] = {field: words[:offset] + ANCHOR + words[offset:]}
        anchored = chat.having([*chat.messages[:at], dataclasses.replace(message, **change)])
        before, anchor, _ = self._whole_turn(anchored, at).text.partition(ANCHOR)
        if not anchor:
            kind = "thoughts" if field == "thought" else "call_text" if message.calls else None
            raise RecordError(
                f"has the {field} {excerpt(words)}, which is not all trained and cannot be found "
                "once it is rendered. Train all of that message, or none"
                + (f", or set data.leave_out={kind}" if kind else "")
            )
        # The template may trim the blanks that the anchor kept.
        pairs = enumerate(zip(before, text, strict=False))
        return next((count for count, (one, other) in pairs if one != other), len(before))

    def _stops(self, text: str) -> bool:
        end_id = self.framing.end_id
        if end_id is None:
            return True  # there is no token to add
        own = str(self._tokenizer.backend.id_to_token(end_id))
        return text.endswith((own, *self._tokenizer.special_texts))

    def _thinking_is_off(self) -> RecordError:
        source = self.dialect.template.source
        name = "enable_thinking" if "enable_thinking" in source else "thinking"
        return RecordError(
            "has a thought, but the chat template's prompt closes the thought before the model "
            f"can write one. Turn thinking on, as with data.template_args.{name}=true, or set "
            "data.leave_out=thoughts"
        )


def _before_thought(prompt: str, around: framing.Framing) -> str:
    """Without the thought, open or empty, and the blanks that it may end in."""
    for tag in (CLOSE_THOUGHT, around.thought_closer.strip(), OPEN_THOUGHT, around.thought_opener):
        prompt = prompt.rstrip().removesuffix(tag)
    return prompt.strip()


def _without(spans: Sequence[Span], hole: Span) -> list[Span]:
    parts = [(start, min(end, hole[0])) for start, end in spans]
    parts += [(max(start, hole[1]), end) for start, end in spans]
    return [(start, end) for start, end in parts if start < end]
