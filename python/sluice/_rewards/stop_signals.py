"""Lets a reward's process outlast the signals that stop a job, so that the step can be saved."""

import os
import signal
import threading
import time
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
        _restore_in_children()
        _wake_the_main_thread()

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


def _restore_in_children() -> None:
    """They are blocked across a fork. A pool would wait for ever for a worker that missed one."""
    forking = threading.local()

    def block() -> None:
        forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)

    def unblock() -> None:
        signal.pthread_sigmask(signal.SIG_SETMASK, forking.mask)

    def restore() -> None:
        signal.set_wakeup_fd(-1)
        _handle_with(signal.SIG_DFL)
        unblock()

    os.register_at_fork(before=block, after_in_parent=unblock, after_in_child=restore)


def _wake_the_main_thread() -> None:
    """Python runs handlers there alone, and not if it was just about to wait for a lock."""
    caught, notify = os.pipe()
    os.set_blocking(notify, False)
    signal.set_wakeup_fd(notify, warn_on_full_buffer=False)
    signal.signal(signal.SIGURG, lambda *_: None)
    main = threading.get_ident()

    def watch() -> None:
        while numbers := os.read(caught, 256):
            if any(number in STOPS for number in numbers):
                time.sleep(0.2)
                signal.pthread_kill(main, signal.SIGURG)

    threading.Thread(target=watch, daemon=True).start()
