"""Reads another trainer's file, and writes a config as YAML."""

import json
import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from sluice._data.errors import InputError, summary

MAX_BYTES = 1 << 20
MAX_VALUES = 20_000  # aliases of aliases grow exponentially
SECTIONS = "output deepspeed model lora data objective train optimizer schedule checkpoint export"


class _Loader(yaml.SafeLoader):
    """Leaves a date as text. PyYAML leaves 2e-5 so too, and Key.number() reads it."""


class _Dumper(yaml.SafeDumper):
    """Quotes all text that src/config/config_file.cc would take for something else."""

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, indentless=False)

    def ignore_aliases(self, data: object) -> bool:
        return True


def _write_text(dumper: _Dumper, text: str) -> yaml.Node:
    style = None
    if "\n" in text:
        style = "|" if text.removesuffix("\n") == text.strip() else '"'
    elif re.fullmatch(r"(?i)true|false|yes|no|on|off|[-+.\d][-+.\d_e]*", text):
        style = '"'
    return dumper.represent_scalar("tag:yaml.org,2002:str", text, style)


def _write_list(dumper: _Dumper, items: list[Any]) -> yaml.Node:
    is_short = not any(isinstance(item, dict) for item in items) and len(str(items)) <= 80
    return dumper.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_short)


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Dumper.add_representer(str, _write_text)
_Dumper.add_representer(list, _write_list)


def read_settings(path: Path) -> dict[str, Any]:
    """The map that a YAML or JSON file holds. Of a repeated key, the last counts, as for them."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise InputError(f"{shown(path)} is over 1 MiB; expected a trainer's settings")
        content = json.loads(data) if path.suffix.lower() == ".json" else yaml.load(data, _Loader)
        content = _plain(content, iter(range(MAX_VALUES)))
    except OSError as problem:
        raise InputError(f"cannot read {shown(path)}: {problem.strerror}") from problem
    except yaml.MarkedYAMLError as problem:
        line = problem.problem_mark.line + 1 if problem.problem_mark else 1
        raise InputError(
            f"line {line} of {shown(path)} is not valid YAML: {problem.problem}. Indent with "
            'spaces, and put a value that has ": " in quotes'
        ) from problem
    except RecursionError as problem:
        raise InputError(f"{shown(path)} nests too deep, or within its own anchor") from problem
    except (yaml.YAMLError, ValueError) as problem:
        raise InputError(f"cannot read {shown(path)}: {summary(problem)}") from problem
    if not isinstance(content, dict):
        raise InputError(f"{shown(path)} holds no settings; expected lines of key: value")
    return content


def _plain(value: Any, budget: Iterator[int]) -> Any:
    """A copy that JSON could hold."""
    if next(budget, None) is None:
        raise ValueError(f"it has over {MAX_VALUES} values, with its aliases written out")
    if isinstance(value, dict):
        return {str(key): _plain(member, budget) for key, member in value.items()}
    if isinstance(value, list):
        return [_plain(item, budget) for item in value]
    if isinstance(value, str):
        value.encode()  # refuses half of a surrogate pair
    return value if isinstance(value, str | int | float | None) else str(value)


def as_yaml(settings: Mapping[str, Any], heading: str) -> str:
    """Dotted settings in sections, with a blank line before each."""
    sections: dict[str, Any] = {}
    for key, value in settings.items():
        section, _, name = key.partition(".")
        sections[section] = sections.get(section, {}) | {name: value} if name else value
    blocks = [
        yaml.dump(
            {name: sections[name]},
            Dumper=_Dumper,
            sort_keys=False,
            allow_unicode=True,
            width=math.inf,
        )
        for name in dict.fromkeys([*SECTIONS.split(), *sections])
        if name in sections
    ]
    return "\n".join([f"# {printable(heading)}\n", *blocks])


def printable(text: str) -> str:
    """With escapes for what would end a line or steer a terminal."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def shown(value: object, limit: int = 200) -> str:
    """A user's value on one line, as JSON."""
    text = printable(json.dumps(value, ensure_ascii=False, default=str))
    return text if len(text) <= limit else text[: limit - 3] + "..."
