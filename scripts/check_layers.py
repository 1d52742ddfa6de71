"""Checks that includes are real paths that point down the layers, and that families stay put."""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
INSTALLED = "include/sluice"
# The layer of each folder of installed headers, unless it has the folder's own name.
OWNERS = {
    "optim": "src/optim",
    "plan": "src/plan",
    "library": "src/api",
    "model": "src/api",
    "train": "src/objectives",
}
# The engine stores parameters, and must not learn what they are trained on or how they are saved.
FORBIDDEN = {("src/engine", "src/data"), ("src/engine", "src/checkpoint")}
# Chat templates are called after families, but any model may use any of them.
TEMPLATES = "src/data/named_templates.h"
# These use the layers, and may include any of them.
USERS = ("tests", "bench")

INCLUDE = re.compile(r'\s*#\s*include\s*(?:"(.+?)"|<((?:sluice|src)/.+?)>)')
# Comments and character literals are matched only so that a quote inside one starts no string.
STRING = re.compile(r"""//.*|/\*.*?\*/|'(?:\\.|[^'\\])'|"((?:\\.|[^"\\])*)\"""")


def read_layers() -> list[str]:
    """Lowest first."""
    listed = re.findall(r"set\(SLUICE_LAYERS\s([^)]*)\)", (ROOT / "CMakeLists.txt").read_text())
    return [*listed[0].split(), "src/cli", "src/python"]


def sources() -> list[str]:
    """Every C++ and CUDA file of the library, the program and their users, from the root."""
    folders = {folder.split("/")[0] for folder in (*read_layers(), INSTALLED, *USERS)}
    paths = (path for folder in folders for path in (ROOT / folder).rglob("*"))
    suffixes = (".h", ".cc", ".cuh", ".cu")
    return sorted(str(path.relative_to(ROOT)) for path in paths if path.suffix in suffixes)


def file_of(included: str) -> str:
    return f"include/{included}" if included.startswith("sluice/") else included


def layer_of(file: str, layers: list[str]) -> str | None:
    if file.startswith(INSTALLED):
        folder = file.split("/")[2]
        file = OWNERS.get(folder, folder) + "/"
    return next((layer for layer in layers if file.startswith(layer + "/")), None)


def include_problem(file: str, included: str, layers: list[str], known: set[str]) -> str | None:
    target = file_of(included)
    if target not in known or included.startswith("include/"):
        return "which is neither a path from the root nor an installed header's sluice/..."
    if file.startswith(INSTALLED) and not target.startswith(INSTALLED):
        return "which is not installed"
    own, other = layer_of(file, layers), layer_of(target, layers)
    if own is None:
        return None
    if other is None or layers.index(other) > layers.index(own):
        return f"which is above {own}"
    return f"but {own} must not know {other}" if (own, other) in FORBIDDEN else None


def problems() -> Iterator[str]:
    layers, files = read_layers(), sources()
    known = set(files)
    families = {path.stem for path in (ROOT / "src/models/families").glob("*.cc")}
    for file in files:
        layer = layer_of(file, layers)
        if layer is None and not file.startswith(USERS):
            yield f"{file}: is in none of SLUICE_LAYERS"
        for number, line in enumerate((ROOT / file).read_text().splitlines(), 1):
            if match := INCLUDE.match(line):
                included = match[1] or match[2]
                if problem := include_problem(file, included, layers, known):
                    yield f"{file}:{number}: includes {included}, {problem}"
            elif layer not in (None, "src/models") and file != TEMPLATES:
                for family in sorted(families.intersection(STRING.findall(line))):
                    yield f'{file}:{number}: names the family "{family}"; only src/models may'


if __name__ == "__main__":
    sys.exit("\n".join(problems()) or 0)
