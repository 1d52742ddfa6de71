"""Turns examples into ids and labels."""

import contextlib
import dataclasses
import functools
import importlib
import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from sluice._data import chat, images, pieces, text, tokenizer, values
from sluice._data.batch import Batch, Part
from sluice._data.chat import Chat
from sluice._data.chat_encoder import ChatEncoder
from sluice._data.columns import MEDIA
from sluice._data.errors import InputError, RecordError, UnusableRecordError
from sluice._data.labels import UNTRAINED
from sluice._data.records import Example
from sluice._data.template import ChatTemplate
from sluice._data.tokenizer import TextTokenizer

BAD, GOOD, REJECTED = range(3)  # Verdict, in src/data/rows/datasets.cc


@dataclasses.dataclass
class Encoder:
    """Loads the tokenizer and the template only if a record needs them."""

    tokenizer_name: str  # the path of a tokenizer.json, "bytes", or "" if the model has none
    vocabulary: int
    chat_template: str | None  # in place of the tokenizer's own
    template_args: dict[str, Any]
    leave_out: list[str]
    train_on: str
    use: str = "sequences"  # see RecordUse in src/data/config.h
    takes_images: bool = False
    keeps_columns: bool = False  # of a prompt, for reward functions

    def __post_init__(self) -> None:
        if self.takes_images:  # processors need it, and transformers looks for it only once
            importlib.import_module("torch").set_num_threads(1)

    @functools.cached_property
    def tokenizer(self) -> TextTokenizer:
        """The model's tokenizer."""
        if not self.tokenizer_name:
            raise RecordError(
                "needs a tokenizer, and the model has no tokenizer.json. Set model.tokenizer to a "
                "folder with one, or to bytes"
            )
        if self.tokenizer_name == "bytes":
            return tokenizer.for_bytes(self.vocabulary)
        return tokenizer.load(Path(self.tokenizer_name), self.vocabulary)

    def preload(self) -> TextTokenizer | None:
        """The tokenizer, if it loads. If not, the first record that needs it says why."""
        with contextlib.suppress(InputError, RecordError):
            return self.tokenizer
        return None

    @functools.cached_property
    def _processor(self) -> images.Processor:
        return images.Processor(Path(self.tokenizer_name).parent)

    def add(self, batch: Batch, example: Example, folder: Path) -> None:
        """Adds all of the example's tokens, or none and raises the reason."""
        media = self._media_of(example)
        if media - {"images"}:
            raise RecordError(
                f"has {max(media - {'images'})}, and Sluice trains only on text and images. To do "
                "without them, set data.leave_out=media"
            )
        if self.use == "prompts":
            self._add_prompt(batch, example)
        elif self.use == "verdicts":
            self._add_verdicts(batch, example)
        elif example.format == "tokens":
            batch.add_token_record(example.line, _token_record(example))
        elif example.format == "text" and not media:
            self._add_text(batch, example)
        else:
            self._add_chat(batch, example, folder)

    def _media_of(self, example: Example) -> set[str]:
        """The roles that have some which the model could be expected to see."""
        if not self.takes_images or "media" in self.leave_out:
            return set()
        return {role for role in MEDIA if chat.media_in(example.values.get(role))}

    def prompt(self, conversation: Chat) -> tuple[list[int], str, int | None]:
        """The ids that ask for the assistant's next turn, their attachment, and its last token."""
        conversation = self._reduced(conversation, Path())
        encoder = self._encoder_for(conversation)
        return *encoder.prompt(conversation), encoder.end_id

    def _add_prompt(self, batch: Batch, example: Example) -> None:
        conversation, answer = chat.prompt_from_record(example.format, example.values)
        self._require_no_images(conversation, "GRPO's prompts")
        ids, _, end_id = self.prompt(conversation)
        if not ids:
            raise UnusableRecordError("has no prompt left once the chat template is applied")
        batch.add(Part.IDS, example.line, ids)
        spelled = [*answer.encode(errors="replace"), 0]
        if self.keeps_columns:
            prompt = chat.as_given(example.values, conversation)
            record = json.dumps({"prompt": prompt, "columns": example.columns}, default=str)
            # Only an attachment's first line tells records apart, and an id must not hide a copy.
            batch.attach(example.line, "\n" + record)
            batch.add(Part.LABELLED, example.line, spelled, [UNTRAINED] * len(spelled))
            batch.stats.columns = sorted({*batch.stats.columns, *example.columns})
        else:
            batch.add(Part.IDS, example.line, spelled)
        self._note_chat(batch, [ids], end_id)

    def _add_verdicts(self, batch: Batch, example: Example) -> None:
        judged = chat.verdicts_from_record(example.format, example.values)
        for conversation, _ in judged:
            self._require_no_images(conversation, "KTO's chats")
        chats = [self._reduced(conversation, Path()) for conversation, _ in judged]
        encoder = self._encoder_for(chats[0])
        records = encoder.pair(*chats) if len(chats) == 2 else [encoder.answer(*chats)]
        verdicts = (GOOD, REJECTED) if len(chats) == 2 else (GOOD if judged[0][1] else BAD,)
        for (ids, labels, _), verdict in zip(records, verdicts, strict=True):
            batch.begin_record()
            batch.add(Part.LABELLED, example.line, ids, labels)
            batch.add(Part.IDS, example.line, [verdict])
        batch.stats.pairs += len(chats) == 2
        self._note_chat(batch, (record.ids for record in records), encoder.end_id)

    def _require_no_images(self, conversation: Chat, what: str) -> None:
        if _has_images(pieces.without(conversation, self.leave_out)):
            raise RecordError(
                f"has an image, and {what} can have none. To do without it, set "
                "data.leave_out=media"
            )

    def _add_text(self, batch: Batch, example: Example) -> None:
        content = values.as_text(example.values["text"], "text")
        if not content.strip():
            raise UnusableRecordError("has no text")
        ids = text.encode(self.tokenizer.backend, content)
        prefix, suffix = self.tokenizer.prefix_for(ids), self.tokenizer.suffix_for(content)
        batch.add(Part.TEXT, example.line, prefix, ids, suffix)

    def _add_chat(self, batch: Batch, example: Example, folder: Path) -> None:
        if self.use == "pairs":
            sides = chat.pair_from_record(example.format, example.values)
            chosen, rejected = (self._reduced(side, folder) for side in sides)
            encoder = self._encoder_for(chosen)
            records = encoder.pair(chosen, rejected)
        else:
            conversation = self._reduced(_chat_of(example), folder)
            encoder = self._encoder_for(conversation)
            records = encoder.records(conversation)
        for ids, labels, attachment in records:
            batch.attach(example.line, attachment)
            batch.add(Part.LABELLED, example.line, ids, labels)
        batch.stats.pairs += self.use == "pairs" or example.format == "preference"
        self._note_chat(batch, (record.ids for record in records), encoder.end_id)

    def _note_chat(
        self, batch: Batch, records: Iterable[Iterable[int]], end_id: int | None
    ) -> None:
        markers = self.tokenizer.added.keys() & {end_id}.union(*records)
        batch.stats.markers = sorted(markers.union(batch.stats.markers))
        batch.stats.turn_end = end_id
        batch.stats.chats += 1

    def _reduced(self, conversation: Chat, folder: Path) -> Chat:
        conversation = pieces.without(conversation, self.leave_out)
        if not conversation.messages:
            raise UnusableRecordError("has no messages beside those of data.leave_out")
        if not _has_images(conversation):
            return conversation
        if not self.takes_images:
            raise RecordError(
                "has an image, and these layers take only text. If the model has a vision tower, "
                "set model.implementation=transformers. To do without it, set data.leave_out=media"
            )
        return images.placed(conversation, folder)

    def _encoder_for(self, conversation: Chat) -> ChatEncoder:
        own = self.tokenizer.chat_templates
        source = self.chat_template or (conversation.tools and own.get("tool_use"))
        source = source or own.get("default")
        if not source:
            raise InputError(
                f"the tokenizer has the chat templates {', '.join(own)}, and none is the default. "
                "Set data.chat_template to a file with one"
            )
        encoder = self._encoders(source, "{}")  # whose errors are not the record's
        if not conversation.variables:
            return encoder
        try:
            return self._encoders(source, json.dumps(conversation.variables, default=str))
        except InputError as problem:
            raise RecordError(f"has chat_template_kwargs with which {problem}") from problem

    @functools.cached_property
    def _encoders(self) -> Callable[[str, str], ChatEncoder]:
        """By the template, and a record's own variables as JSON."""

        @functools.lru_cache(maxsize=64)
        def make(source: str, variables: str) -> ChatEncoder:
            given = self.tokenizer.special_tokens | self.template_args | json.loads(variables)
            template = ChatTemplate(source, given)
            return ChatEncoder(
                template, self.tokenizer, self.train_on, self.leave_out, lambda: self._processor
            )

        return make


def _chat_of(example: Example) -> Chat:
    if example.format != "text":
        return chat.from_record(example.format, example.values)
    caption = chat.from_caption(example.values)
    if images.TAG in caption.messages[-1].text:
        raise RecordError(
            f"has {images.TAG} in a plain text, where no image can stand. Remove that to train on "
            "the text as a caption, or write the record as a chat"
        )
    return caption


def _has_images(conversation: Chat) -> bool:
    return bool(conversation.images) or any(it.images for it in conversation.messages)


def _token_record(example: Example) -> str:
    """As a line of JSON Lines, which the trainer checks like those that it reads itself."""
    given = {role: value for role, value in example.values.items() if value not in (None, "")}
    lists = {role: values.as_list(value, role) for role, value in given.items()}
    return json.dumps({"input_ids": []} | lists, default=str)
