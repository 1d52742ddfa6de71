"""What scripts/install-packages.sh asks of apt, on machines made of stand-in programs."""

import shutil
import subprocess
from pathlib import Path

import pytest

SCRIPT = Path(__file__).resolve().parents[2] / "scripts/install-packages.sh"
APT = {"apt-get": 'echo "apt-get $*"', "apt-cache": "echo offered", "sudo": 'exec "$@"'}
APT_WITHOUT_19 = {"apt-cache": 'case "$2" in *-19*) ;; *) echo offered ;; esac'}
OLD_CLANG = {"clang": "true", "clang++": "true"}


def installed(folder, group, programs):
    for name in ("bash", "env"):
        (folder / name).symlink_to(shutil.which(name))
    for name, body in (APT | programs).items():
        (folder / name).write_text(f"#!/bin/sh\n{body}\n")
        (folder / name).chmod(0o755)
    said = subprocess.check_output([SCRIPT, group], env={"PATH": str(folder)}, text=True)
    words = said.partition("apt-get install")[2].split()
    return [word for word in words if not word.startswith("-")]


@pytest.mark.parametrize(
    ("programs", "packages"),
    [
        ({}, ["clang-19", "libclang-rt-19-dev"]),
        (OLD_CLANG, ["clang-19", "libclang-rt-19-dev"]),
        (OLD_CLANG | {"clang-19": "true", "clang++-19": "false"}, ["libclang-rt-19-dev"]),
        ({"clang-19": "true", "clang++-19": "true"}, []),
        (APT_WITHOUT_19, ["clang", "libclang-rt-dev"]),
        (APT_WITHOUT_19 | OLD_CLANG, []),
    ],
)
def test_the_clang_that_builds_the_fuzzers_gets_its_own_runtime(tmp_path, programs, packages):
    assert installed(tmp_path, "fuzz", programs) == packages
