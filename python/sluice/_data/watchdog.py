"""Ends a chat template that loops, or prints without end. Jinja's sandbox has no such limits.

A timer looks at the stack, and so measures one call into Jinja, however many a long chat takes. It
counts the processor's time, which a busy or suspended machine does not stretch.
"""

import contextlib
import resource
import signal
import time
import traceback
from collections.abc import Iterator
from types import FrameType

MAX_SECONDS = 10
MAX_GROWTH_MIB = 512
TICK_SECONDS = 0.05


class RunawayTemplateError(BaseException):
    """Worded as a RecordError. No handler of a template's own failures may take it for one."""


@contextlib.contextmanager
def watching_templates() -> Iterator[None]:
    """Applies the limits within a block of the main thread."""
    before = signal.signal(signal.SIGVTALRM, _Watch().tick)
    signal.setitimer(signal.ITIMER_VIRTUAL, TICK_SECONDS, TICK_SECONDS)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


class _Watch:
    def __init__(self) -> None:
        self._call: FrameType | None = None
        self._start = self._usage()  # when that call was first seen

    def tick(self, _signal: int, frame: FrameType | None) -> None:
        call = None
        for each, _ in traceback.walk_stack(frame):
            if each.f_globals.get("__package__") == "jinja2":
                call = each
        if call is None:  # perhaps between two pieces that one call generates
            return
        seconds, mib = self._usage()
        if call is not self._call:
            self._call, self._start = call, (seconds, mib)
        elif seconds - self._start[0] > MAX_SECONDS:
            raise _runaway(f"run for over {MAX_SECONDS} s")
        elif mib - self._start[1] > MAX_GROWTH_MIB:
            raise _runaway(f"print over {MAX_GROWTH_MIB} MiB")

    @staticmethod
    def _usage() -> tuple[float, int]:
        return time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10


def _runaway(excess: str) -> RunawayTemplateError:
    return RunawayTemplateError(
        f"makes the chat template {excess}, so it most likely loops without end. Mend it, or set "
        "data.chat_template to another"
    )
