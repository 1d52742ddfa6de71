"""server.py KIND MODULE: forks for each relay that connects to the socket on standard input."""

import contextlib
import ctypes
import gc
import locale
import marshal
import os
import runpy
import select
import signal
import socket
import sys
import tempfile
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[3]
MAX_REQUEST_BYTES = 2**18


def load_program(module):
    main = ctypes.CDLL(module, ctypes.RTLD_GLOBAL).main

    def run(words):
        # Python has changed these.
        locale.setlocale(locale.LC_CTYPE, "C")
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)
        argv = [b"sluice", *map(os.fsencode, words)]
        main(len(argv), (ctypes.c_char_p * (len(argv) + 1))(*argv))

    return run


def load_transformers(with_torch):
    """Sluice's own package is left for each command to import."""
    gc.disable()
    if with_torch:
        import transformers.modeling_utils
        import transformers.models.auto.modeling_auto
        import transformers.models.auto.processing_auto  # noqa: F401
    else:
        library = runpy.run_path(f"{CHECKOUT}/python/sluice/_data/library.py")
        library["transformers"](".models.auto.tokenization_auto")
    gc.freeze()
    gc.enable()

    def run(words):
        code, *arguments = words[words.index("-c") + 1 :]
        sys.argv[:], sys.path[0] = ["-c", *arguments], ""
        tempfile.tempdir = None  # it was found with the server's TMPDIR
        exec(code, {"__name__": "__main__"})

    return run


def fork_for_each_relay(listener):
    """Returns only in a fork, with its relay."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that none is left a zombie
    while True:
        relay, _ = listener.accept()
        if os.fork() == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            return relay
        relay.close()


def fork_and_watch(relay):
    """Returns only in a fork. Tells the relay how that ends, or ends it if the relay goes first."""
    os.setpgid(0, 0)  # so that it outlasts a Ctrl-C
    child = os.fork()
    if child == 0:
        os.setpgid(0, 0)
        return
    select.select([relay, os.pidfd_open(child)], [], [])
    os.kill(child, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    with contextlib.suppress(OSError):
        relay.send(b"%d" % status)
    os._exit(0)


def main(kind, module):
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with socket.socket(fileno=os.dup(0)) as listener:
        select.select([listener], [], [])
        run = load_program(module) if kind == "native" else load_transformers(kind == "torch")
        relay = fork_for_each_relay(listener)
    with relay:
        request, descriptors, _, _ = socket.recv_fds(relay, MAX_REQUEST_BYTES, 4)
        fork_and_watch(relay)
    for number, descriptor in enumerate(descriptors):
        os.dup2(descriptor, number)
        os.close(descriptor)
    words, variables, folder = marshal.loads(request)
    os.environ.clear()
    os.environ.update(variables)
    os.chdir(folder)
    run(words)


if __name__ == "__main__":
    main(*sys.argv[1:])
