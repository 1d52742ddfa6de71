"""Reads messages, in the spellings of OpenAI, TRL, axolotl, LLaMA-Factory and ms-swift."""

import dataclasses
import json
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from sluice._data import calls, parts
from sluice._data.calls import Call, Tool
from sluice._data.errors import RecordError, excerpt
from sluice._data.values import FLAG_KEYS, as_list, as_text, filled

SPEAKERS = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "model", "bot", "ai"),
    "call": ("tool_call", "function_call"),  # the assistant, with JSON for its content
    "tool": ("tool", "tool_response", "function", "function_response", "observation", "ipython"),
}
ROLES = {name: role for role, names in SPEAKERS.items() for name in names}

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking", "thought", "tool_plan")
THOUGHT_LISTS = ("reasoning_details", "thinking_blocks")  # of content parts
CALL_KEYS = ("tool_calls", "function_calls", "function_call")
TOOL_KEYS = ("tools", "functions")
CONTENT_KEYS = {"content", "value", *THOUGHT_KEYS, *THOUGHT_LISTS, *CALL_KEYS}

# Where the prompt opened the thought, a model's output has only the closing tag, at a line's edge.
INLINE_THOUGHT = re.compile(r"(\s*<think>|(?!.*<think>)(?=.*(?:\n</think>|</think>\n)))", re.DOTALL)
# What opens a thought in the content, by what closes it. The first is Gemma's.
THOUGHT_OPENERS = {"<channel|>": re.compile(r"\s*<\|channel>thought"), "</think>": INLINE_THOUGHT}

Field = Literal["thought", "text"]


class Stretch(NamedTuple):
    """Some characters of a message."""

    field: Field
    start: int
    end: int


@dataclasses.dataclass(frozen=True)
class Message:
    """A message, in no template's spelling."""

    role: str  # system, developer, user, assistant or tool
    text: str
    thought: str = ""
    tags: tuple[str, str] | None = None  # around the thought, if it was written into the content
    calls: tuple[Call, ...] = ()
    is_trained: bool = True  # if it is the assistant's
    untrained: tuple[Stretch, ...] = ()
    prefill: Stretch | None = None  # the prompt holds the turn up to the end of this
    tools: tuple[Tool, ...] = ()  # that it declares
    images: tuple[Any, ...] = ()  # one for each IMAGE_MARK in its text
    media: tuple[str, ...] = ()  # the types of its other parts that are not text
    extras: dict[str, Any] = dataclasses.field(default_factory=dict)  # such as name, tool_call_id

    @property
    def is_empty(self) -> bool:
        """Whether it says nothing."""
        return not (self.text.strip() or self.thought or self.calls)

    @property
    def content(self) -> str:
        """As it was written: with the thought, if that was in it."""
        return self.thought.join(self.tags) + self.text if self.tags else self.text

    def words(self, field: Field) -> str:
        """Its thought or its text."""
        return self.thought if field == "thought" else self.text


def read(items: Iterable[object]) -> list[Message]:
    """A list of messages. Calls that are messages of their own join the assistant's turn."""
    messages: list[Message] = []
    for item in items:
        for speaker, fields in _entries(item):
            message = _message(speaker, fields)
            if speaker == "call" and messages and messages[-1].role == "assistant":
                message = _joined(messages.pop(), message)
            messages.append(message)
    return messages


def said_by(role: str, content: str) -> Message:
    """A message that is given as a text."""
    for closer, opener in THOUGHT_OPENERS.items():
        if role == "assistant" and closer in content and (opening := opener.match(content)):
            break
    else:
        return Message(role, content)
    end = content.find(closer)
    inside, text = content[opening.end() : end], content[end + len(closer) :].lstrip("\n")
    thought = inside.strip()
    start = opening.end() + inside.index(thought)
    tags = content[:start], content[start + len(thought) : len(content) - len(text)]
    return Message(role, text, thought, tags)


def continued(prefill: Message, rest: Message) -> Message:
    """One turn, of which the prompt gives the start."""
    whole = said_by("assistant", prefill.content + rest.content)
    given = _stretches(whole, 0, len(prefill.content))[-1]
    apart = ["" if each.tags else each.thought for each in (prefill, rest)]
    if any(apart):
        if whole.tags or (rest.thought and prefill.text.strip()):
            raise RecordError(
                "has a prompt that ends within the assistant's answer, and a thought that cannot "
                "follow there. End the prompt with the user's message, or move the thought into it"
            )
        whole = dataclasses.replace(whole, thought="\n\n".join(filter(None, apart)))
        given = Stretch("thought", 0, len(prefill.thought)) if rest.thought else given
    return dataclasses.replace(
        rest,
        text=whole.text,
        thought=whole.thought,
        tags=whole.tags,
        untrained=_within(whole, rest),
        prefill=given,
        media=prefill.media + rest.media,
    )


def _entries(item: object) -> list[tuple[str, dict[str, Any]]]:
    """The speaker and the other fields. ms-swift's ShareGPT has a whole exchange in an item."""
    if not isinstance(item, dict):
        raise RecordError(f'has the message {excerpt(item)}; expected {{"role", "content"}}')
    given = {key.lower().strip(): value for key, value in item.items()}
    fields = filled(given)
    name = fields.pop("from", fields.pop("role", None))
    if name is None and fields and fields.keys() <= ROLES.keys():
        in_order = [key for key in ROLES if key in fields]
        return [(ROLES[key], {"content": fields[key]}) for key in in_order]
    speaker = ROLES.get(str(name).lower().strip().replace("-", "_"))
    if speaker is None:
        raise RecordError(
            f"has a message with the role {excerpt(name)}; expected one of {', '.join(ROLES)}"
        )
    if not given.keys() & CONTENT_KEYS and not fields.keys() & TOOL_KEYS:
        raise RecordError(f"has a message with no content: {excerpt(item)}")
    if speaker in ("user", "tool") and isinstance(fields.get("content"), list):
        return _results_apart(speaker, fields)
    return [(speaker, fields)]


def _results_apart(speaker: str, fields: dict[str, Any]) -> list[tuple[str, dict[str, Any]]]:
    """Anthropic has the tools' results among the parts of the user's message."""
    entries, others = [], []
    for part in fields["content"]:
        if isinstance(part, dict) and part.get("type") == "tool_result":
            entries.append(("tool", parts.as_result(part)))
        else:
            others.append(part)
    return entries + [(speaker, fields | {"content": others})] * bool(others or not entries)


def _message(speaker: str, fields: dict[str, Any]) -> Message:
    """Takes from `fields` all that it knows, and keeps the rest as the extras."""
    content = fields.pop("value", fields.pop("content", None))
    flags = {key: fields.pop(key) for key in FLAG_KEYS if key in fields}
    if speaker == "user" and (shown := as_list(fields.pop("images", None), "images")):  # Ollama's
        said = content if isinstance(content, list) else [as_text(content, "content")]
        content = [*({"type": "image", "image": it} for it in shown), *said]
    is_data = isinstance(content, dict | list | bool) and not parts.are_parts(content)
    if speaker == "call":
        preamble, found = calls.in_content(content)
        message = dataclasses.replace(said_by("assistant", preamble), calls=found)
    elif speaker == "tool" and is_data:
        message = Message(speaker, json.dumps(content, ensure_ascii=False, default=str))
    elif isinstance(content, list):
        message = _from_parts(speaker, content)
    elif "train_detail" in fields:
        text = as_text(content, "content")
        message = _from_parts(speaker, parts.from_details(text, fields.pop("train_detail")))
    else:
        message = said_by(speaker, as_text(content, "content"))

    if message.role == "assistant":
        is_trained = parts.is_trained(flags) and message.is_trained
        message = dataclasses.replace(_as_answer(message, fields), is_trained=is_trained)
    elif any(map(fields.get, CALL_KEYS)):
        raise RecordError(f"has tool calls in a {speaker} message; only the assistant makes them")
    tools = [tool for key in TOOL_KEYS for tool in calls.read_tools(fields.pop(key, None))]
    extras = {key: value for key, value in fields.items() if value not in ("", [])}
    return dataclasses.replace(message, tools=tuple(tools), extras=extras)


def _as_answer(message: Message, fields: dict[str, Any]) -> Message:
    """With the fields that only the assistant has."""
    thoughts = [as_text(fields.pop(key), key).strip() for key in THOUGHT_KEYS if key in fields]
    listed = [part for key in THOUGHT_LISTS for part in as_list(fields.pop(key, None), key)]
    blocks = [_from_parts("assistant", [part]) for part in listed]
    # Servers write one thought under several keys.
    known = "".join([*thoughts, message.thought])
    thoughts += [words for it in blocks if (words := it.thought or it.text) not in known]
    thought = "\n\n".join(dict.fromkeys(filter(None, [*thoughts, message.thought])))
    given = [calls.read_lines(fields.pop(key, None)) for key in CALL_KEYS]
    answer = dataclasses.replace(
        message,
        text=message.text or as_text(fields.pop("refusal", None), "refusal"),
        thought=thought,
        tags=message.tags if thought == message.thought else None,
        calls=_each_once(message.calls, next(filter(None, given), ())),
        media=message.media + tuple(kind for it in blocks for kind in it.media if not thought),
    )
    return dataclasses.replace(answer, untrained=_within(answer, message))


def _each_once(in_parts: tuple[Call, ...], listed: tuple[Call, ...]) -> tuple[Call, ...]:
    """LangChain keeps the calls of the content in `tool_calls` too."""
    ids = {call.id for call in in_parts if call.id}
    return in_parts + tuple(call for call in listed if call.id not in ids)


def _from_parts(role: str, given: list[Any]) -> Message:
    content = parts.read(given, by_assistant=role == "assistant")
    said, thought = content.said, content.thought
    lead = len(thought.text) - len(thought.text.lstrip())
    message = (
        Message(role, said.text, thought.text.strip()) if thought.text else said_by(role, said.text)
    )
    untrained = [Stretch("thought", max(a - lead, 0), b - lead) for a, b in thought.untrained]
    untrained += [each for span in said.untrained for each in _stretches(message, *span)]
    # An encrypted thought is lost, unless it is there in words too.
    media = content.media + ([] if message.thought else content.sealed)
    message = dataclasses.replace(
        message,
        untrained=tuple(each for each in untrained if each.start < each.end),
        images=tuple(content.images),
        media=tuple(media),
    )
    for call, is_trained in content.calls:
        message = _joined(message, Message(role, "", calls=(call,), is_trained=is_trained))
    return message


def _stretches(message: Message, start: int, end: int) -> list[Stretch]:
    """Where those characters of its content are. The tags around a thought are in neither field."""
    found = []
    text_start = len(message.content) - len(message.text)
    if message.tags and start < text_start:
        first, last = (max(edge - len(message.tags[0]), 0) for edge in (start, end))
        found.append(Stretch("thought", first, min(last, len(message.thought))))
    if end >= text_start:
        found.append(Stretch("text", max(start - text_start, 0), end - text_start))
    return found


def _within(whole: Message, part: Message) -> tuple[Stretch, ...]:
    """The untrained stretches of `part`, in a message that has its words after others."""
    shifted = []
    for field, start, end in part.untrained:
        before = whole.words(field).rfind(part.words(field))
        shifted.append(Stretch(field, before + start, before + end))
    return tuple(shifted)


def _joined(turn: Message, call: Message) -> Message:
    """The words before a call keep their own flag."""
    is_split = turn.is_trained != call.is_trained and not turn.is_empty
    if is_split and (turn.calls or turn.is_trained):
        raise RecordError(
            f"has a call that is not trained in a turn that is, which calls {call.calls[0].name}. "
            "Train all of that turn's calls, or nothing of it"
        )
    whole = Stretch("thought", 0, len(turn.thought)), Stretch("text", 0, len(turn.text))
    return dataclasses.replace(
        turn,
        text=turn.text + call.text,
        thought="\n\n".join(filter(None, [turn.thought, call.thought])),
        calls=turn.calls + call.calls,
        is_trained=call.is_trained,
        untrained=whole if is_split else turn.untrained,
    )
