"""Sees to it that each piece of a chat is rendered, or is left out on purpose.

A piece cannot be looked for by its own text, which a template may escape and which may occur
elsewhere too. So the chat is rendered once more, with a numbered mark at both ends of each piece.
"""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from sluice._data.calls import Tool
from sluice._data.chat import INSTRUCTING, Chat
from sluice._data.errors import RecordError
from sluice._data.messages import Message
from sluice._data.parts import IMAGE_MARK

# The kinds of data.leave_out that a template may lack a place for. src/data/config.cc lists them
# too, with `media` and `label`.
KINDS = {
    "system": "the system prompt",
    "thoughts": "the thought",
    "tools": "the tools",
    "tool_calls": "the tool calls",
    "call_text": "the text beside the tool calls",
    "tool_results": "the tool's result",
}
KIND_OF_ROLE = dict.fromkeys(INSTRUCTING, "system") | {"tool": "tool_results"}

# Digits, which no filter or escaping changes.
MARK = re.compile(r"90417\d{8}36258")
TAG = re.compile(r"<[^<>\s]+>")


class Piece(NamedTuple):
    """A part of a chat."""

    kind: str | None  # None if it cannot be left out
    message: int | None

    def __str__(self) -> str:
        where = "" if self.message is None else f" in message {self.message + 1}"
        return (KINDS[self.kind] if self.kind else "the text") + where


def without(chat: Chat, kinds: Collection[str]) -> Chat:
    """With those kinds removed. Calls take their whole turn with them, which leads up to them."""
    if not kinds:
        return chat
    kept = []
    for given in map(_without_media, chat.messages) if "media" in kinds else chat.messages:
        message = dataclasses.replace(
            given,
            text="" if given.calls and "call_text" in kinds else given.text,
            thought="" if "thoughts" in kinds else given.thought,
            tags=None if "thoughts" in kinds else given.tags,
        )
        kind = "tool_calls" if given.calls else KIND_OF_ROLE.get(given.role)
        if kind not in kinds and (given.is_empty or not message.is_empty):
            kept.append(message)
    return dataclasses.replace(
        chat,
        messages=kept,
        tools=() if "tools" in kinds else chat.tools,
        doubt=None if "label" in kinds else chat.doubt,
        images=() if "media" in kinds else chat.images,
    )


def _without_media(message: Message) -> Message:
    return dataclasses.replace(
        message, text=message.text.replace(IMAGE_MARK, ""), images=(), media=()
    )


def setting(kinds: Collection[str]) -> str:
    """How to leave these out, as on the command line."""
    names = sorted(kinds)
    return "data.leave_out=" + (names[0] if len(names) == 1 else f"'{json.dumps(names)}'")


def require_rendered(
    chat: Chat,
    groups: Sequence[Sequence[int]],
    render: Callable[[Chat, Sequence[int]], str],
    left_out: Collection[str],
) -> None:
    """A RecordError that names the pieces that are lost.

    `render` gives the text in which a group of turns is trained. Their own pieces must be in that
    text, and the context's in any. Only the thoughts of turns that are context may go, as they
    would in serving.
    """
    marker = _Marker()
    marked = marker.chat(chat)
    trained = {at for group in groups for at in group}
    seen = set()
    for group in groups:
        own = set(group)
        for mark in MARK.findall(render(marked, group)):
            piece = marker.pieces.get(mark)
            if piece and (piece.message in own or piece.message not in trained):
                seen.add(mark)

    lost: dict[str | None, Piece] = {}  # the first of each kind
    for mark, piece in marker.pieces.items():
        if mark not in seen and (piece.kind != "thoughts" or piece.message in trained):
            lost.setdefault(piece.kind, piece)
    if lost:
        kinds = {*filter(None, lost), *left_out}
        raise RecordError(
            f"has what the chat template leaves out: {'; '.join(map(str, lost.values()))}. Use "
            "one that has a place for it, such as data.chat_template=chatml"
            + ("" if None in lost else f", or do without it: {setting(kinds)}")
        )


class _Marker:
    """Puts in the marks, and remembers the piece of each."""

    def __init__(self) -> None:
        self.pieces: dict[str, Piece] = {}

    def chat(self, chat: Chat) -> Chat:
        tools = list(map(self._tool, chat.tools))
        messages = [self._message(message, at) for at, message in enumerate(chat.messages)]
        return dataclasses.replace(chat, messages=messages, tools=tools)

    def _mark(self, piece: Piece) -> str:
        mark = f"90417{len(self.pieces):08}36258"
        self.pieces[mark] = piece
        return mark

    def _around(self, text: str, piece: Piece) -> str:
        if not text.strip():
            return text
        # A template may also cut out what is between two tags, as Gemma 4's does.
        inside = TAG.sub(lambda tag: tag[0] + self._mark(piece), text.strip())
        return self._mark(piece) + inside + self._mark(piece)

    def _tool(self, tool: Tool) -> Tool:
        function = tool.get("function")
        if not isinstance(function, dict):  # a built-in tool, which is known by its type
            return tool
        name = f"{function.get('name', '')}{self._mark(Piece('tools', None))}"
        return tool | {"function": function | {"name": name}}

    def _message(self, message: Message, at: int) -> Message:
        def mark() -> str:
            return self._mark(Piece("tool_calls", at))

        kind = "call_text" if message.calls else KIND_OF_ROLE.get(message.role)
        return dataclasses.replace(
            message,
            thought=self._around(message.thought, Piece("thoughts", at)),
            text=self._around(message.text, Piece(kind, at)),
            calls=tuple(
                call._replace(arguments=call.arguments | {"mark": mark()}, as_written=None)
                for call in message.calls
            ),
            untrained=(),
            prefill=None,
        )
