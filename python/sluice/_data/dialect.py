"""Spells messages the way that a template reads them.

Templates agree on little beyond `role` and `content`, and pass over what they do not know in
silence. No list of families would stay complete, so each spelling is tried on a small chat, and the
first one that shows up in the rendering is kept.
"""

import dataclasses
import functools
import itertools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from sluice._data.calls import Call
from sluice._data.chat import INSTRUCTING, Chat
from sluice._data.messages import THOUGHT_KEYS, Message
from sluice._data.parts import IMAGE_MARK
from sluice._data.template import ChatTemplate, Spelled, TemplateError

# Numbers, which no filter changes.
QUESTION, THOUGHT, ANSWER = "58213", "64907", "73561"
ASKING = Message("user", QUESTION)
THINKING = Message("assistant", ANSWER, THOUGHT)
CALLING = Message("assistant", "", calls=(Call("probe", {"key": ANSWER}, id="a1b2c3d4e"),))
PLANNING = dataclasses.replace(CALLING, thought=THOUGHT)
RESULT = Message("tool", THOUGHT, extras={"name": "probe", "tool_call_id": "a1b2c3d4e"})

OPEN_THOUGHT, CLOSE_THOUGHT = "<think>", "</think>"


class Spelling(NamedTuple):
    """The choices that templates differ in. The defaults are the most common."""

    content_in_parts: bool = False
    # A key of the message; or "part" or "inline" for the content. With None there is no place for
    # a thought, but one that was written into the content stays there.
    thought: str | None = None
    arguments_as_text: bool = False
    content_is_null: bool = False  # and not empty, where a message has only calls
    tool_role: str = "tool"
    developer_role: str = "system"
    one_system_prompt: bool = False  # so that several are joined

    def spell_all(self, messages: Sequence[Message]) -> list[Spelled]:
        """The messages as such a template takes them."""
        opening = list(itertools.takewhile(lambda it: it.role in INSTRUCTING, messages))
        if self.one_system_prompt and len(opening) > 1:
            text = "\n\n".join(message.text for message in opening if not message.is_empty)
            messages = [dataclasses.replace(opening[0], text=text), *messages[len(opening) :]]
        return list(map(self.spell, messages))

    def spell(self, message: Message) -> Spelled:
        """One of them."""
        roles = {"tool": self.tool_role, "developer": self.developer_role}
        spelled = {"role": roles.get(message.role, message.role), "content": self._content(message)}
        if message.thought and self.thought in THOUGHT_KEYS:
            spelled[self.thought] = message.thought
        if message.calls:
            spelled["tool_calls"] = list(map(self._call, message.calls))
        return spelled | message.extras

    def _content(self, message: Message) -> Any:
        text = message.text
        if message.images:
            pieces = filter(None, re.split(f"({IMAGE_MARK})", text))
            return [
                {"type": "image"} if it == IMAGE_MARK else {"type": "text", "text": it}
                for it in pieces
            ]
        if (self.thought == "inline" and message.thought) or (message.tags and not self.thought):
            before, after = f"{OPEN_THOUGHT}\n", f"\n{CLOSE_THOUGHT}\n\n"
            if message.tags and (CLOSE_THOUGHT in message.tags[1] or not self.thought):
                before, after = message.tags
            text = before + message.thought + after + text
        parts = [{"type": "text", "text": text}] if text else []
        if message.thought and self.thought == "part":
            return [{"type": "thinking", "thinking": message.thought}, *parts]
        if message.calls and not text and self.content_is_null:
            return None
        return parts if self.content_in_parts else text

    def _call(self, call: Call) -> Spelled:
        arguments: object = call.arguments
        if self.arguments_as_text:
            arguments = call.as_written or json.dumps(arguments, ensure_ascii=False, default=str)
        spelled = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
        return ({"id": call.id} if call.id else {}) | spelled


@dataclasses.dataclass
class Dialect:
    """A template, and the spelling that it reads."""

    template: ChatTemplate

    def render(self, chat: Chat, *, as_prompt: bool = False) -> str:
        """The chat's text."""
        return self.template.render(self.spell(chat), chat.tools, as_prompt=as_prompt)

    def spell(self, chat: Chat) -> list[Spelled]:
        """The chat's messages."""
        return self.spelling.spell_all(chat.messages)

    @functools.cached_property
    def spelling(self) -> Spelling:
        """Found one choice at a time."""
        source = self.template.source
        found = self._first(Spelling(), [ASKING], QUESTION, content_in_parts=(False, True))
        found = self._first(found, [ASKING, THINKING], THOUGHT, thought=(*THOUGHT_KEYS, "part"))
        if found.thought is None and (OPEN_THOUGHT in source or CLOSE_THOUGHT in source):
            found = found._replace(thought="inline")
        calling, either = [ASKING, CALLING], (False, True)
        found = self._first(
            found, calling, ANSWER, content_is_null=either, arguments_as_text=either
        )
        with_null = found._replace(content_is_null=True)
        if len(self._try(with_null, calling)) < len(self._try(found, calling)):  # no empty text
            found = self._first(found, calling, ANSWER, content_is_null=[True])
        if found.thought is None:  # Gemma 4 has a place for one only beside a call
            found = self._first(found, [ASKING, PLANNING], THOUGHT, thought=THOUGHT_KEYS)
        tool_roles = ("tool", "ipython", "function", "observation", "environment")
        found = self._first(found, [ASKING, CALLING, RESULT], THOUGHT, tool_role=tool_roles)
        instructed = [Message("system", THOUGHT), Message("developer", ANSWER), ASKING]
        if "'developer'" in source or '"developer"' in source:
            found = self._first(found, instructed[1:], ANSWER, developer_role=("developer",))
        shows_both = all(self._shows(found, instructed, text) for text in (THOUGHT, ANSWER))
        return found._replace(one_system_prompt=not shows_both)

    @functools.cached_property
    def strips_thoughts(self) -> bool:
        """Whether it cuts the thought off even the last turn, as DeepSeek-R1's does."""
        is_inline = self.spelling.thought == "inline"
        return is_inline and not self._shows(self.spelling, [ASKING, THINKING], THOUGHT)

    def _first(
        self, spelling: Spelling, messages: Sequence[Message], text: str, **choices: Iterable[Any]
    ) -> Spelling:
        """With the first of `choices` under which `text` is rendered, or else unchanged."""
        for values in itertools.product(*choices.values()):
            candidate = spelling._replace(**dict(zip(choices, values, strict=True)))
            if self._shows(candidate, messages, text):
                return candidate
        return spelling

    def _shows(self, spelling: Spelling, messages: Sequence[Message], text: str) -> bool:
        rendered = self._try(spelling, messages)
        # A template that expects text prints a list or an object whole.
        dumps = (f"': '{text}'", f'"thinking": "{text}"')
        return text in rendered and not any(dump in rendered for dump in dumps)

    def _try(self, spelling: Spelling, messages: Sequence[Message]) -> str:
        try:
            return self.template.render(spelling.spell_all(messages))
        except TemplateError:
            return ""
