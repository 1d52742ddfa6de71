"""Has a server run this process's command, and ends as that does. It imports next to nothing."""

import marshal
import os
import signal
import socket
import sys

# The libraries read these as they load. With other values than the servers', the real program runs.
READ_AT_START = ("GLIBC_", "HF_HUB", "LANG", "LC_", "LD_", "OMP_", "PYTHON", "TRANSFORMERS", "TZ")
TOKENIZING = ("add-tokens", "decode", "encode", "prompts")
STANDARD_STREAMS, REPLIES = [0, 1, 2], [3]


def read_at_start(variables):
    return {name: value for name, value in variables.items() if name.startswith(READ_AT_START)}


def choose_server(name, words):
    """With the descriptors that it needs. Python's words are those of src/data/python.cc."""
    if name == "sluice":
        return "native", STANDARD_STREAMS
    if "sluice._command" in words[1]:
        return "torch", STANDARD_STREAMS
    if words[-1] not in TOKENIZING:
        return None, []
    takes_images = b'"takes_images":true' in os.pread(0, os.fstat(0).st_size, 0)
    return "torch" if takes_images else "text", STANDARD_STREAMS + REPLIES


def main(real_program, servers_variables):
    for number in (signal.SIGINT, signal.SIGPIPE, signal.SIGXFSZ):  # Python has changed these
        signal.signal(number, signal.SIG_DFL)
    (folder, _, name), words = sys.argv[0].rpartition("/"), sys.argv[1:]
    kind, descriptors = choose_server(name, words)
    is_under_mpich = "PMI_FD" in os.environ  # whose ranks inherit a descriptor of their own
    if kind is None or is_under_mpich or read_at_start(os.environ) != servers_variables:
        os.execv(real_program, [real_program, *words])
    request = marshal.dumps((words, dict(os.environ), os.getcwd()))  # noqa: PTH109
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(f"{folder}/{kind}")
        socket.send_fds(server, [request], descriptors)
        status = int(server.recv(16))
    if status < 0:
        signal.raise_signal(-status)
    os._exit(status)
