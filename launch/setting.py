"""setting.py KEY CONFIG [key=value ...]

Prints the value that a config and its overrides give KEY, or nothing if it is unset or empty.
It judges nothing: what it cannot read counts as unset, and `sluice` then says what is wrong.
"""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

STRING = r'("(?:\\.|[^"\\])*")'
COMMENT = r"//[^\n]*|/\*.*?\*/"
TRAILING_COMMA = r",(?=\s*[\]}])"


def read_yaml(text):
    import yaml  # a JSON config needs no package

    class Loader(yaml.SafeLoader):
        """Leaves scalars as text: in `output: 2024` it is a folder's name."""

    for kind in ("bool", "int", "float", "timestamp"):
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", lambda _, node: node.value)
    with suppress(yaml.YAMLError):
        return yaml.load(text, Loader)
    return {}


def read_config(path):
    text = Path(path).read_text(encoding="utf-8-sig")
    if Path(path).suffix.lower() in (".yaml", ".yml"):
        return read_yaml(text)
    for extra in (COMMENT, TRAILING_COMMA):
        text = re.sub(f"{STRING}|{extra}", r"\1", text, flags=re.DOTALL)
    return json.loads(text)


def read_override(text):
    with suppress(ValueError):
        value = json.loads(text)
        if not isinstance(value, (int, float)):  # in `output=2024` it is a folder's name
            return value
    return text


def flatten(key, value):
    if not isinstance(value, dict):
        yield key, value
        return
    for name, member in value.items():
        yield from flatten(f"{key}.{name}" if key else name, member)


def main(wanted, config, *overrides):
    settings = {"output": f"runs/{Path(config).stem}"}
    with suppress(OSError, ValueError):
        settings.update(flatten("", read_config(config)))
    for override in overrides:
        key, _, text = override.partition("=")
        settings.update(flatten(key, read_override(text)))
    print(settings.get(wanted) or "")


if __name__ == "__main__":
    main(*sys.argv[1:])
