"""Lets a reward's process outlast the signals that stop a job, so that the step can be saved."""

import os
import signal
from collections.abc import Callable
from typing import TypeVar

Result = TypeVar("Result")

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1)
MAX_TRIES = 3


class _Disturbed(BaseException):
    pass


class StopSignals:
    """Catches them from now on. The processes that this one starts do not."""

    def __init__(self) -> None:
        self._has_caught = self._interrupts = False
        _handle_with(self._catch)  # SIG_IGN would be inherited
        os.register_at_fork(after_in_child=lambda: _handle_with(signal.SIG_DFL))

    def undisturbed(self, call: Callable[[], Result]) -> Result:
        """Begins the call again if a signal comes meanwhile.

        Slurm signals every process of a job. A test that it has ended would count as failed, and a
        pool would wait for ever for its worker.
        """
        for _ in range(MAX_TRIES - 1):
            try:
                self._has_caught, self._interrupts = False, True
                try:
                    result = call()
                finally:
                    self._interrupts = False
            except (_Disturbed, Exception):
                if not self._has_caught:
                    raise
            if not self._has_caught:
                return result
        return call()

    def _catch(self, *_: object) -> None:
        self._has_caught = True
        if self._interrupts:
            self._interrupts = False
            raise _Disturbed


def _handle_with(handler: Callable[..., None] | signal.Handlers) -> None:
    for stop in STOPS:
        signal.signal(stop, handler)
