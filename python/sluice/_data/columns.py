"""Tells a record's format from its columns, and which column plays which role."""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from sluice._data.errors import InputError, RecordError, excerpt


class Format(NamedTuple):
    """The roles of a format. src/data/config.cc lists them too, for data.columns."""

    required: tuple[str, ...]
    optional: tuple[str, ...] = ()

    @property
    def roles(self) -> tuple[str, ...]:
        """All of them."""
        return self.required + self.optional


MEDIA = ("images", "videos", "audios")
# What any chat may have beside its messages.
SETTING = ("system", "tools", "chat_template_kwargs", *MEDIA)
LABELS = ("label", "kto_tag")

FORMATS = {
    "tokens": Format(
        ("input_ids",),
        (
            "labels",
            "attention_mask",
            "assistant_masks",
            "completion_mask",
            "loss_mask",
            "seq_lengths",
            "position_ids",
        ),
    ),
    "text": Format(("text",), MEDIA),
    "messages": Format(("messages",), (*SETTING, *LABELS)),
    "sharegpt": Format(("conversations",), (*SETTING, *LABELS)),
    "alpaca": Format(("instruction", "output"), ("input", "history", *SETTING, *LABELS)),
    "completion": Format(("prompt", "completion"), ("history", *SETTING, *LABELS)),
    "preference": Format(
        ("chosen", "rejected"),
        ("prompt", "instruction", "input", "conversations", "history", *SETTING),
    ),
}

FORMATS_BY_USE = {
    "sequences": FORMATS,
    "pairs": {
        "preference": FORMATS["preference"],
        "messages": Format(("messages", "rejected_response"), SETTING),
        "completion": Format(("prompt", "completion", "rejected_response"), ("history", *SETTING)),
    },
    # KTO's: a chat with a label, or a pair, which gives one of each.
    "verdicts": {name: it for name, it in FORMATS.items() if name not in ("tokens", "text")},
    # A prompt needs no answer if a command gives its reward.
    "prompts": {
        "messages": Format(("messages",), SETTING),
        "sharegpt": Format(("conversations",), SETTING),
        "alpaca": Format(("instruction", "output"), ("input", "history", *SETTING)),
        "completion": Format(("prompt",), ("completion", "history", *SETTING)),
    },
}

# Names that a role goes by, beside its own.
SYNONYMS = {
    "conversations": ("conversation",),
    "input": ("context",),
    "output": ("response",),
    "prompt": ("question",),
    "completion": ("answer", "response"),
    "system": ("system_prompt",),
    "rejected_response": ("rejected_messages",),
}

# Names that count only where a record has none of those, and of which the first counts.
LAST_RESORTS: dict[str, tuple[str, ...]] = {"prompt": ("query",), "tools": ("functions",)}
# Tables of text often have a picture beside it, which a text model has never needed.
WITH_A_TOWER = {
    "images": ("image", "image_path", "image_paths", "image_file", "img", "image_url"),
    "videos": ("video",),
}


class Columns:
    """Applies data.format and data.columns. Case and blanks around a name do not matter."""

    def __init__(
        self,
        format_name: str | None,
        names: Mapping[str, str],
        known: Mapping[str, Format] = FORMATS,
        *,
        takes_images: bool = False,
        keeps_all: bool = False,
    ) -> None:
        if format_name is not None and format_name not in known:
            raise InputError(
                f"data.format is {format_name}, but this objective.type reads {', '.join(known)}"
            )
        self.format_name = format_name  # None if the columns are to tell
        self.keeps_all = keeps_all  # even those that play no role
        self._names = names
        self._known = known
        self._last_resorts = LAST_RESORTS | (WITH_A_TOWER if takes_images else {})
        self._formats = [
            name
            for name, each in known.items()
            if format_name in (None, name) and set(names) <= set(each.roles)
        ]

    def fitting(self, columns: Sequence[str]) -> list[str]:
        """The formats whose required roles these columns fill."""
        return [
            name
            for name in self._formats
            if all(self._candidates(role, columns) for role in self._known[name].required)
        ]

    def detect(self, columns: Sequence[str]) -> str:
        """The one format of a record with these columns."""
        fitting = self.fitting(columns)
        # Tokenizing a data set leaves its text beside the ids.
        if len(fitting) == 1 or fitting[:1] == ["tokens"]:
            return fitting[0]
        if fitting:
            raise RecordError(
                f"has {_listed(columns)}, which fit several formats: {', '.join(fitting)}. "
                "Set data.format to the one to use"
            )
        if not self._formats:
            owner = f"data.format={self.format_name} has" if self.format_name else "a format has"
            raise RecordError(
                f"cannot be read by data.columns: expected roles that {owner} together, but it "
                f"sets {', '.join(self._names)}"
            )
        raise self._lacking(self._formats, columns)

    def bind(self, format_name: str, columns: Sequence[str]) -> dict[str, str]:
        """The column of each role that a record of that format has."""
        if format_name not in self.fitting(columns):
            raise self._lacking([format_name], columns)
        bound = {}
        for role in self._known[format_name].roles:
            candidates = self._candidates(role, columns)
            if len(candidates) > 1:
                raise RecordError(
                    f"has {_listed(candidates)}, and each could be the {role}. "
                    f"Set data.columns.{role} to one of them"
                )
            if candidates:
                bound[role] = candidates[0]
        return bound

    def require_named(self, columns: Sequence[str]) -> None:
        """Refuses a misspelled name in data.columns, which an optional role would let pass."""
        for role, name in self._names.items():
            if not self._candidates(role, columns):
                raise RecordError(
                    f"has {_listed(columns)}, but not {excerpt(name)}, which "
                    f"data.columns.{role} names"
                )

    def _candidates(self, role: str, columns: Sequence[str]) -> list[str]:
        if role in self._names:
            name = self._names[role]
            return [name] if name in columns else [c for c in columns if _key(c) == _key(name)]
        taken = set(map(_key, self._names.values()))
        free = [column for column in columns if _key(column) not in taken]
        usual = [column for column in free if _key(column) in (role, *SYNONYMS.get(role, ()))]
        others = (
            [it for it in free if _key(it) == key] for key in self._last_resorts.get(role, ())
        )
        return usual or next(filter(None, others), [])

    def _lacking(self, formats: Sequence[str], columns: Sequence[str]) -> RecordError:
        expected = "; or ".join(
            " and ".join(self._names.get(role, role) for role in self._known[name].required)
            for name in formats
        )
        roles = FORMATS["completion" if len(formats) > 1 else formats[0]].required
        example = json.dumps(dict.fromkeys(roles, "NAME"))
        return RecordError(
            f"has {_listed(columns)}; expected {expected}. For other names, set data.columns, "
            f"as in data.columns='{example}'"
        )


def _key(name: str) -> str:
    return "_".join(name.lower().split())


def _listed(columns: Sequence[str]) -> str:
    names = ", ".join(map(excerpt, columns[:20])) + (", ..." if len(columns) > 20 else "")
    return f"the column(s) {names}" if columns else "no columns"
