"""Reads a record's values, which a table holds as text and JSON holds as they are."""

import decimal
import json
from collections.abc import Collection, Mapping
from typing import Any

from sluice._data.errors import RecordError, excerpt

Values = Mapping[str, Any]  # by role

FLAG_KEYS = (
    *("weight", "loss", "loss_mask", "loss_scale", "loss_weight", "step_loss_mask"),
    *("train", "training"),
)
FLAGS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}

# Keys that say something about a call or a content part, and are none of its words.
BOOKKEEPING = (
    *("type", "id", "call_id", "tool_call_id", "index", "name", "status", "timestamp", "metadata"),
    *("annotations", "citations", "logprobs", "cache_control", "signature", "format", "caller"),
    *("extra_content", "provider_specific_fields", "thought_signature"),
)


def is_absent(value: object) -> bool:
    """Whether it is an empty cell, for which pandas writes NaN."""
    return value is None or value == "" or value != value


def as_text(value: object, role: str) -> str:
    """A value that should be text. A number is, as in a table."""
    if is_absent(value):
        return ""
    if isinstance(value, float) and "e" in str(value):
        return format(decimal.Decimal(str(value)), "f")
    if isinstance(value, str | int | float) and not isinstance(value, bool):
        return str(value)
    raise RecordError(f"has {excerpt(value)} as its {role}; expected text")


def as_list(value: object, role: str) -> list[Any]:
    """A value that should be a list."""
    found = [] if is_absent(value) else decoded(value)
    if not isinstance(found, list):
        raise RecordError(f"has {excerpt(value)} as its {role}; expected a JSON list")
    return found


def as_object(value: object, role: str) -> dict[str, Any]:
    """A value that should be an object."""
    found = {} if is_absent(value) or value == "null" else decoded(value)
    if not isinstance(found, dict):
        raise RecordError(f"has {excerpt(value)} as its {role}; expected a JSON object")
    return found


def as_flag(value: object) -> bool | None:
    """Yes, no, or None for a value that is neither."""
    return FLAGS.get(str(value).strip().lower())


def decoded(value: object) -> object:
    """What a text holds as JSON, or None. Any other value is taken as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return None


def filled(given: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that are null: a table gives each object all the keys that any has."""
    return {key: value for key, value in given.items() if value is not None}


def unread(given: Mapping[str, Any], known: Collection[str] = ()) -> list[str]:
    """The keys that hold something, and are neither known nor bookkeeping."""
    others = (key for key in given if key not in known and key not in BOOKKEEPING)
    return [key for key in others if not is_absent(given[key]) and given[key] not in ([], {})]
