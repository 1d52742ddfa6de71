"""Starts `sluice`, and the Python that it runs, with their libraries loaded already.

Loading LibTorch takes 0.5 s, importing transformers 2 s, and importing it with torch 6 s. That is
far more than most tests' own work. So a server loads each once and forks for every command. The
process that a test starts is a relay, which only waits for that fork.

A fork gets the relay's arguments, descriptors, variables and working folder. It does not get its
parent, signals, limits or namespaces. Tests of those start the real programs, as all quick ones do.
"""

import contextlib
import os
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

from warm.relay import read_at_start

HERE = Path(__file__).parent
# OpenMP's threads would not survive a fork.
VARIABLES = {"OMP_NUM_THREADS": "1"}


def module_of(program):
    """The program as a library, which tests/CMakeLists.txt builds."""
    return program.resolve().with_name("sluice_main.so")


@contextlib.contextmanager
def servers(program):
    """Yields a folder with the relays `sluice` and `python`. A server loads nothing until asked."""
    variables = os.environ | VARIABLES
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        # -I keeps PYTHONUNBUFFERED from the program's streams.
        for kind, option in {"native": "-IS", "text": "-Xutf8", "torch": "-Xutf8"}.items():
            command = [sys.executable, option, HERE / "server.py", kind, module_of(program)]
            with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
                listener.bind(f"{folder}/{kind}")
                listener.listen()
                # Two take turns, so that ranks and runs differ in their addresses and hash seeds.
                for _ in range(2):
                    server = subprocess.Popen(
                        ["setpriv", "--pdeathsig", "KILL", *command],
                        stdin=listener,
                        stdout=subprocess.DEVNULL,
                        env=variables,
                    )
                    stack.enter_context(server)
                    stack.callback(server.kill)
        for name, real in {"sluice": str(program.absolute()), "python": sys.executable}.items():
            Path(folder, name).write_text(
                f"#!{sys.executable} -IS\nimport sys\nsys.path.append({str(HERE)!r})\n"
                f"import relay\nrelay.main({real!r}, {read_at_start(variables)!r})\n"
            )
            Path(folder, name).chmod(0o755)
        yield folder
