"""check_headers.py BUILD JOBS: compiles each header alone, which a unity build never does.

Parsing ATen, JSON and the standard library again for every header would take most of the time. So
a few headers are precompiled, and a header may start from one of those that it includes anyway.
"""

import functools
import json
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from check_layers import ROOT, file_of, sources

# About how long an include takes to parse, in milliseconds. Other libraries' take DEFAULT_COST.
COSTS = {"ATen/core/Tensor.h": 4000, "nlohmann/json.hpp": 1200, "gtest/gtest.h": 1000}
DEFAULT_COST = 50


def read_compiler(build: Path) -> list[str]:
    """The build's compiler, with the folders and definitions of all its targets."""
    entries = json.loads((build / "compile_commands.json").read_text())
    commands = [entry["command"] for entry in entries if not entry["file"].endswith(".cu")]
    flags = re.findall(r" (-I\S+|-isystem \S+|-std=\S+|-D\w+(?= ))", " ".join(commands))
    return [shlex.split(commands[0])[0], *shlex.split(" ".join(dict.fromkeys(flags))), "-w"]


@functools.cache
def includes_of(file: str) -> frozenset[str]:
    """`file`, and all that it includes under no condition, itself or through our headers."""
    if not (ROOT / file).is_file():
        return frozenset([file])
    text = re.sub(r"^#if.*?^#endif", "", (ROOT / file).read_text(), flags=re.M | re.S)
    names = re.findall(r'^#include [<"](.+?)[>"]', text, flags=re.M)
    return frozenset([file]).union(*(includes_of(file_of(name)) for name in names))


def choose_preludes(headers: list[str]) -> dict[str, str]:
    """The precompiled header that each starts from, if any. The one that saves most is next."""
    ours = set(headers)
    cost = {h: sum(COSTS.get(n, DEFAULT_COST) for n in includes_of(h) - ours) for h in headers}
    users = {h: [user for user in headers if h in includes_of(user)] for h in headers}
    saved = dict.fromkeys(headers, 0)
    preludes: dict[str, str] = {}

    def gain(header: str) -> int:
        # Precompiling takes about twice as long as parsing.
        return sum(max(cost[header] - saved[user], 0) for user in users[header]) - 2 * cost[header]

    while gain(best := max(headers, key=gain)) > 0:
        for user in users[best]:
            if cost[best] > saved[user]:
                preludes[user], saved[user] = best, cost[best]
    return preludes


def errors_of(header: str, command: list[str]) -> str:
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    return f"{done.stderr}{header} does not compile alone\n" if done.returncode else ""


def check(build: Path, jobs: int, scratch: Path) -> str:
    compiler = read_compiler(build)
    has_cuda = "-DSLUICE_WITH_CUDA" in compiler
    headers = [f for f in sources() if f.endswith(".h") and (has_cuda or "/cuda/" not in f)]
    preludes = choose_preludes(headers)
    files = {header: scratch / f"{i}.h" for i, header in enumerate(set(preludes.values()))}

    def precompile(header: str) -> str:
        file = files[header]
        file.write_text(f'#include "{ROOT / header}"\n')
        return errors_of(header, [*compiler, "-x", "c++-header", "-o", f"{file}.gch", str(file)])

    def compile_alone(header: str) -> str:
        prelude = ["-include", str(files[preludes[header]])] if header in preludes else []
        source = ["-include", str(ROOT / header), "-x", "c++", "/dev/null"]
        return errors_of(header, [*compiler, "-fsyntax-only", *prelude, *source])

    with ThreadPoolExecutor(jobs) as pool:
        return "".join(pool.map(precompile, files)) or "".join(pool.map(compile_alone, headers))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(dir=sys.argv[1]) as folder:
        sys.exit(check(Path(sys.argv[1]), int(sys.argv[2]), Path(folder).resolve()) or 0)
