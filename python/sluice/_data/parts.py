"""Reads content that is a list of typed parts, and the flags that say what is trained."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from sluice._data import calls
from sluice._data.calls import Call
from sluice._data.errors import RecordError, excerpt
from sluice._data.values import FLAG_KEYS, as_flag, as_list, as_text, filled, is_absent, unread

TEXTS = ("text", "input_text", "output_text", "refusal")
THOUGHTS = (
    *("thinking", "reasoning", "reasoning_text", "summary_text"),
    *("reasoning.text", "reasoning.summary"),
)
CALLS = ("tool_call", "tool_use", "function_call")
IMAGES = ("image", "image_url", "input_image")
IMAGE_KEYS = ("image", "image_url", "url", "path", "bytes", "base64", "source")
IMAGE_MARK = "\ufdd2"  # a noncharacter, which stands in a message's text for each of its images
WORD_KEYS = ("text", "value", "content")  # beside the part's type, which may be a key too


@dataclasses.dataclass
class Words:
    """A text that is put together from parts."""

    text: str = ""
    untrained: list[tuple[int, int]] = dataclasses.field(default_factory=list)

    def add(self, piece: str, part: Mapping[str, Any]) -> None:
        """Appends the words of that part."""
        if not is_trained(part):
            self.untrained.append((len(self.text), len(self.text) + len(piece)))
        self.text += piece


@dataclasses.dataclass
class Content:
    """What a list of parts holds."""

    said: Words = dataclasses.field(default_factory=Words)
    thought: Words = dataclasses.field(default_factory=Words)
    calls: list[tuple[Call, bool]] = dataclasses.field(default_factory=list)  # and if it is trained
    images: list[object] = dataclasses.field(default_factory=list)  # None where a column has it
    media: list[str] = dataclasses.field(default_factory=list)
    sealed: list[str] = dataclasses.field(default_factory=list)  # types of encrypted thoughts


def read(parts: list[Any], *, by_assistant: bool) -> Content:
    """Only the assistant thinks and calls: such parts of another's count as media."""
    content = Content()
    for given in parts:
        part = filled(given) if isinstance(given, dict) else {"text": given}
        kind = str(part.get("type", "text"))
        if kind in TEXTS:
            content.said.add(as_text(_words(part, kind, *WORD_KEYS), "content"), part)
        elif kind in IMAGES and not by_assistant:
            content.said.add(IMAGE_MARK, {})
            content.images.append(next((part[key] for key in IMAGE_KEYS if part.get(key)), None))
        elif not by_assistant:
            content.media.append(kind)
        elif kind in CALLS:
            held = next((part[key] for key in (kind, *WORD_KEYS) if key in part), part)
            content.calls += [(call, is_trained(part)) for call in calls.read(held)]
        elif kind in ("redacted_thinking", "reasoning.encrypted"):
            content.sealed.append(kind)
        elif kind in THOUGHTS:
            content.sealed += ["encrypted_content"] if part.pop("encrypted_content", "") else []
            content.thought.add(_thought(part, kind), part)
        else:
            content.media.append(kind)
    return content


def is_trained(fields: Mapping[str, Any]) -> bool:
    """By the flags of a message or a part."""
    flags = {key: fields[key] for key in FLAG_KEYS if not is_absent(fields.get(key))}
    for key, value in flags.items():
        if as_flag(value) is None:
            raise RecordError(
                f"has a message whose {key} is {excerpt(value)}; expected 0, 1, true or false"
            )
    return all(map(as_flag, flags.values()))


def are_parts(result: object) -> bool:
    """Whether a tool's result is a list of content parts, and not data of its own."""

    def is_part(item: object) -> bool:
        if not isinstance(item, dict):
            return False
        if item.get("type") in TEXTS:
            return not unread(item, (item["type"], *WORD_KEYS, *FLAG_KEYS))
        return item.get("type") in ("image", "image_url")

    return isinstance(result, list) and bool(result) and all(map(is_part, result))


def as_result(part: Mapping[str, Any]) -> dict[str, Any]:
    """A part of the type tool_result, as the fields of a tool's message."""
    fields = {key: value for key, value in part.items() if key not in ("tool_use_id", "is_error")}
    call_id = part.get("tool_use_id") or part.get("tool_call_id")
    content = _words(fields, "tool_result", *WORD_KEYS)
    return filled({"content": content, "tool_call_id": call_id, "name": part.get("name")})


def from_details(text: str, details: object) -> list[object]:
    """Axolotl trains only the ranges that say so, which include their ends."""
    parts: list[object] = []
    done = 0
    try:
        ranges = as_list(details, "train_detail")
        for each in sorted(ranges, key=lambda each: each["begin_offset"]):
            start, end = max(each["begin_offset"], done), max(each["end_offset"] + 1, done)
            flags = {key: each[key] for key in FLAG_KEYS if key in each}
            parts += [{"text": text[done:start], "train": False}, flags | {"text": text[start:end]}]
            done = end
    except (LookupError, TypeError) as problem:
        raise RecordError(
            f"has the train_detail {excerpt(details)}; expected a list of "
            '{"begin_offset", "end_offset", "train"}'
        ) from problem
    return [*parts, {"text": text[done:], "train": not ranges}]


def _words(part: Mapping[str, Any], *keys: str) -> object:
    """The first of `keys` that holds any. A part with none must hold nothing else either."""
    found = next((part[key] for key in keys if part.get(key) not in (None, "", [])), None)
    if found is None and unread(part, FLAG_KEYS):
        raise RecordError(f'has the content {excerpt(part)}; expected {{"type", "text"}}')
    return found


def _thought(part: Mapping[str, Any], kind: str) -> str:
    """A summary stands in for a thought that is not given in full."""
    words = _words(part, kind, *WORD_KEYS, "summary")
    if not isinstance(words, list):
        return as_text(words, kind)
    # A summary's items are paragraphs, and those of Mistral's thought run on.
    inner = [read([item], by_assistant=True) for item in words]
    if any(each.media or each.calls for each in inner):
        raise RecordError(f"has {excerpt(words)} as its {kind}; expected text")
    between = "\n\n" if words is part.get("summary") else ""
    return between.join(each.thought.text + each.said.text for each in inner)
