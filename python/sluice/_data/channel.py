"""How a command talks to the trainer. src/data/python.cc is the other end.

Arguments arrive on standard input, each ended by a zero byte. Replies leave on descriptor 3, each
as a byte for its kind, a 32-bit length and that many bytes. A command that serves requests reads
them from that descriptor too, a line each.
"""

import ctypes
import enum
import json
import os
import select
import signal
import struct
import sys
import threading
from collections.abc import Iterator

REPLY_DESCRIPTOR = 3
_sending = threading.Lock()


class Reply(enum.IntEnum):
    """The kinds of reply."""

    RESULT = 0
    WARNING = 1
    REFUSAL = 2
    FAILURE = 3
    PROGRESS = 4


def end_with_parent() -> None:
    """Has the kernel kill this process when its parent ends, whatever either is doing then."""
    set_parent_death_signal = 1
    ctypes.CDLL(None).prctl(set_parent_death_signal, signal.SIGKILL)


def keep_to_itself() -> None:
    """Lets no process that this one starts hold the channel, which would hide this one's end."""
    os.set_inheritable(REPLY_DESCRIPTOR, False)
    os.register_at_fork(after_in_child=lambda: os.dup2(0, REPLY_DESCRIPTOR))


def is_closed() -> bool:
    """Whether the trainer is gone."""
    poll = select.poll()
    poll.register(REPLY_DESCRIPTOR, select.POLLHUP)
    return bool(poll.poll(0))


def arguments() -> list[str]:
    """Reads the command's arguments."""
    return [os.fsdecode(argument) for argument in sys.stdin.buffer.read().split(b"\0")[:-1]]


def requests() -> Iterator[bytes]:
    """The trainer's requests, until it is gone."""
    with open(REPLY_DESCRIPTOR, "rb", closefd=False) as lines:
        yield from lines


def send(kind: Reply, content: bytes | str) -> None:
    """Sends one reply at once."""
    payload = os.fsencode(content)
    with _sending, open(REPLY_DESCRIPTOR, "wb", closefd=False) as replies:
        replies.write(struct.pack("<BI", kind, len(payload)) + payload)


def progress(what: str, done_bytes: int, total_bytes: int) -> None:
    """Has the trainer show how far some work has got."""
    send(Reply.PROGRESS, json.dumps([what, done_bytes, total_bytes]))
