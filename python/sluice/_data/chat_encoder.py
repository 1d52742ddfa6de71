"""Turns chats into ids and labels, by one rule: each trained turn is trained whole, after the ids
that serving would give it."""

import contextlib
import dataclasses
import functools
import itertools
from array import array
from collections.abc import Callable, Sequence
from typing import TypeVar

from sluice._data import images, pieces
from sluice._data.chat import INSTRUCTING, Chat
from sluice._data.dialect import Spelling
from sluice._data.errors import RecordError, UnusableRecordError
from sluice._data.labels import UNTRAINED, Labelled, Labeller
from sluice._data.parts import IMAGE_MARK
from sluice._data.template import ChatTemplate, TemplateError
from sluice._data.tokenizer import TextTokenizer
from sluice._data.transcripts import transcribe
from sluice._data.turns import ANCHOR, DISGUISE, Transcript, Turn, TurnRenderer

Result = TypeVar("Result")


class ChatEncoder:
    """For one template with its arguments. `train_on` and `leave_out` are the keys of `data`."""

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: TextTokenizer,
        train_on: str,
        leave_out: Sequence[str],
        processor: Callable[[], images.Processor],
    ) -> None:
        self._processor = processor
        self._renderer = TurnRenderer(template, tokenizer)
        self._labeller = Labeller(tokenizer)
        self._tokenizer = tokenizer
        self._train_on = train_on
        self._leave_out = leave_out
        self.end_id = self._renderer.framing.end_id

    def records(self, chat: Chat) -> list[Labelled]:
        """As few as are exact."""
        return self._labelled(chat, self._transcripts(chat))

    def answer(self, chat: Chat) -> Labelled:
        """One record, for a loss that takes an answer as a whole."""
        return self._whole(chat, self._transcripts(chat))

    def pair(self, chosen: Chat, rejected: Chat) -> list[Labelled]:
        """A record for each side."""
        sides = [self._transcripts(chat) for chat in (chosen, rejected)]
        firsts = [side[0] for side in sides]
        # A prompt's last blank belongs to the next word's token, so it is scored on both sides.
        if all(text.endswith(" ", 0, turns[0].start) for text, turns in firsts) and not all(
            self._labeller.is_seam(text, turns[0].start) for text, turns in firsts
        ):
            for _, turns in firsts:
                start = turns[0].start - 1
                trained = [(start, start + 1), *turns[0].trained]
                turns[0] = turns[0]._replace(start=start, trained=trained)
        records = [self._whole(chosen, sides[0]), self._whole(rejected, sides[1])]
        if records[0].ids == records[1].ids:
            raise UnusableRecordError("has the same chosen and rejected answer")
        return records

    def prompt(self, chat: Chat) -> tuple[list[int], str]:
        """The ids that ask for the assistant's next turn, and their attachment."""
        _require_text(chat)
        if rendered := self._rendered_prompt(chat):
            ids = self._tokenizer.encode(rendered).ids
            return [*self._tokenizer.prefix_for(ids), *ids], ""
        render = self._prefilled if chat.messages[-1].prefill else self._text
        (text, _), shown = self._expanded(Transcript(self._with_advice(render, chat), []), chat)
        return list(self._tokenizer.encode(text).ids), images.attachment_of(shown)

    def _whole(self, chat: Chat, transcripts: list[Transcript]) -> Labelled:
        record, *others = self._labelled(chat, transcripts)
        if others:
            raise RecordError(
                "has a side with several answers, which the chat template renders differently once "
                "another follows, so that no one sequence holds them. End each side at its first "
                "answer, or set data.train_on=last"
            )
        return record

    def _expanded(
        self, transcript: Transcript, chat: Chat
    ) -> tuple[Transcript, list[images.Image]]:
        if not any(message.images for message in chat.messages):
            return transcript, []
        return self._processor().expanded(transcript, chat)

    def _prefilled(self, chat: Chat) -> str:
        """A prompt that ends within the assistant's turn."""
        last = len(chat.messages) - 1
        text, [turn] = self._renderer.turn(chat, last)
        self._require_rendered(chat, [[last]])
        return text[: turn.start]

    def _text(self, chat: Chat, *, as_prompt: bool = True) -> str:
        render = functools.partial(self._renderer.dialect.render, as_prompt=as_prompt)
        text = render(chat)
        pieces.require_rendered(chat, [[]], lambda marked, _: render(marked), self._leave_out)
        return text

    def _transcripts(self, chat: Chat) -> list[Transcript]:
        if chat.doubt:
            raise chat.doubt.error(pieces.setting({"label", *self._leave_out}))
        _require_text(chat)
        if self._train_on == "all":
            chat = chat.having([dataclasses.replace(it, is_trained=True) for it in chat.messages])
        elif not chat.answers():
            raise UnusableRecordError("has no answer by the assistant")

        if prompt := self._rendered_prompt(chat):
            answer = Spelling(thought="inline" if chat.messages[-1].thought else None)
            found = [self._renderer.verbatim(prompt, answer.spell(chat.messages[-1])["content"])]
        else:
            found = self._with_advice(self._rendered, self._without_end_token(chat))
        return self._trained_throughout(chat, found) if self._train_on == "all" else found

    def _without_end_token(self, chat: Chat) -> Chat:
        """Completions are often prepared with one, and the template adds its own."""
        *prompt, answer = chat.messages
        text = answer.text.rstrip()
        for end_id in (self._tokenizer.end_id, self.end_id):
            if end_id in self._tokenizer.added:
                text = text.removesuffix(self._tokenizer.added[end_id])
        if not chat.may_be_rendered or text in ("", answer.text.rstrip()):
            return chat
        return chat.having([*prompt, dataclasses.replace(answer, text=text)])

    def _rendered(self, chat: Chat) -> list[Transcript]:
        answers = chat.answers()[-1:] if self._train_on == "last" else chat.answers()
        if not answers:
            text = self._text(chat, as_prompt=False)
            return [Transcript(text, [Turn(0, 0, len(text), [], stops=True)])]
        found = transcribe(self._renderer, chat, answers)
        self._require_rendered(chat, [[turn.message for turn in each.turns] for each in found])
        return found

    def _require_rendered(self, chat: Chat, groups: list[list[int]]) -> None:
        pieces.require_rendered(
            chat.having(chat.messages[: groups[-1][-1] + 1]),  # the rest bears on no trained token
            groups,
            lambda marked, group: self._renderer.turn(marked, group[-1]).text,
            self._leave_out,
        )

    def _trained_throughout(self, chat: Chat, transcripts: list[Transcript]) -> list[Transcript]:
        """Trains what is between the turns too, but nothing that an earlier transcript trains."""
        widened: list[Transcript] = []
        for text, turns in transcripts:
            edges = [0, *(turn.end for turn in turns)]
            if widened:
                context = chat.having(chat.messages[: turns[0].message])
                edges[0] = self._renderer.locate(context, widened[-1].turns[-1].message + 1)
            if len(widened) + 1 == len(transcripts):
                edges[-1] = len(text)
            spans = zip(turns, itertools.pairwise(edges), strict=True)
            widened.append(Transcript(text, [turn._replace(trained=[it]) for turn, it in spans]))
        return widened

    def _labelled(self, chat: Chat, transcripts: list[Transcript]) -> list[Labelled]:
        records = []
        for transcript, shown in (self._expanded(each, chat) for each in transcripts):
            own = list(self._labeller.records(transcript))
            if shown and len(own) > 1:
                raise RecordError(
                    "has images, and turns that the tokenizer cannot keep in one sequence. Set "
                    "data.train_on=last"
                )
            records += [it._replace(attachment=images.attachment_of(shown)) for it in own]
        if self._rendered_prompt(chat):  # TRL's lack the begin token, which it adds itself
            [(ids, labels, _)] = records
            prefix = array("i", self._tokenizer.prefix_for(ids))
            records = [Labelled(prefix + ids, array("i", [UNTRAINED]) * len(prefix) + labels)]
        if any(labels[1:].count(UNTRAINED) == len(labels[1:]) for _, labels, _ in records):
            raise UnusableRecordError("has no answer left once the chat template is applied")
        return records

    def _rendered_prompt(self, chat: Chat) -> str | None:
        """The prompt, if a template has been applied to it already."""
        roles = [message.role for message in chat.messages if message.role not in INSTRUCTING]
        has_images = any(message.images for message in chat.messages)
        if not chat.may_be_rendered or has_images or roles not in (["user"], ["user", "assistant"]):
            return None
        *instructions, asking = [it for it in chat.messages if it.role != "assistant"]
        if not self._renderer.is_rendered(asking.text):
            return None
        lost = {"system" for message in instructions if message.text.strip() not in asking.text}
        lost |= {"tools"} if chat.tools else set()
        lost |= {"tool_calls"} if chat.messages[-1].calls else set()
        if lost:
            raise RecordError(
                "has a prompt that is rendered already, which leaves no place for "
                f"{' or '.join(pieces.KINDS[kind] for kind in sorted(lost))}. Give the prompt as "
                f"messages, or do without: {pieces.setting({*lost, *self._leave_out})}"
            )
        return asking.text

    def _with_advice(self, render: Callable[[Chat], Result], chat: Chat) -> Result:
        """Adds to a template's refusal the kinds of pieces without which it takes the chat."""

        def is_taken_without(kinds: set[str]) -> bool:
            with contextlib.suppress(RecordError):
                render(pieces.without(chat, kinds))
                return True
            return False

        try:
            return render(chat)
        except TemplateError as refusal:
            kinds = set(pieces.KINDS)
            if not is_taken_without(kinds):
                raise
            for kind in pieces.KINDS:
                if is_taken_without(kinds - {kind}):
                    kinds.remove(kind)
            raise RecordError(
                f"{str(refusal).rstrip('.!')}. Use another, such as data.chat_template=chatml, or "
                f"do without what it cannot take: {pieces.setting({*kinds, *self._leave_out})}"
            ) from refusal


def _require_text(chat: Chat) -> None:
    for message in chat.messages:
        if message.media:
            raise RecordError(
                f"has content of the type {message.media[0]}, which Sluice does not train on. "
                "To do without it, set data.leave_out=media"
            )
        words = message.text + message.thought
        if ANCHOR in words or DISGUISE in words or words.count(IMAGE_MARK) != len(message.images):
            raise RecordError("has one of the noncharacters U+FDD0 to U+FDD2. Remove it")
