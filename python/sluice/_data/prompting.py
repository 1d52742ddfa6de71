"""Reads the prompts of generation: texts, and records with the columns that training knows."""

from collections.abc import Mapping
from typing import NamedTuple

from sluice._data import chat
from sluice._data.columns import FORMATS_BY_USE, SETTING, Columns, Format
from sluice._data.errors import RecordError

Prompt = str | dict[str, object]

# No answer is read, so any number of columns may hold one.
FORMATS = FORMATS_BY_USE["prompts"] | {"completion": Format(("prompt",), ("history", *SETTING))}


class Reader(NamedTuple):
    """data.format and data.columns, which have no bearing on a text."""

    format_name: str | None
    names: Mapping[str, str]
    takes_images: bool

    def as_chat(self, prompt: Prompt) -> chat.Chat:
        """A text is a user's message, and a record's answer is left out."""
        if isinstance(prompt, str):
            return chat.prompt_from_record("completion", {"prompt": prompt})[0]
        columns = Columns(self.format_name, self.names, FORMATS, takes_images=self.takes_images)
        columns.require_named(list(prompt))
        format_name = columns.detect(list(prompt))
        values = {role: prompt[it] for role, it in columns.bind(format_name, list(prompt)).items()}
        return chat.prompt_from_record(format_name, values)[0]

    def as_text(self, prompt: Prompt) -> str:
        """A record that has only one thing to say needs no chat template."""
        if isinstance(prompt, str):
            return prompt
        conversation = self.as_chat(prompt)
        first, *others = conversation.messages
        if others or conversation.tools or conversation.images or first.images:
            raise RecordError(
                "is not a plain text, and no chat template is in use. "
                'Give {"prompt": "..."}, leave out --raw, or set data.chat_template'
            )
        return first.text
