"""Runs several micro-batches' forwards side by side, so that they share each block's gather.

Each runs in a greenlet, and gives way to the others as it enters a layer. Autograd runs its nodes
in the reverse order of their making, so one backward over all of them goes layer by layer too.

The forwards share one model. So one that is about to change it, as eval() and PEFT's set_adapter()
do, first lets the earlier ones finish, and then runs to its end alone, as it would in a plain loop.
One that has changed it in place does so on entering its next layer.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet
from torch import nn

from sluice._engine import ThreadState
from sluice._module.changes import Changes, is_new

T = TypeVar("T")

_sweep: contextvars.ContextVar["_Sweep | None"] = contextvars.ContextVar("sweep", default=None)


def give_way(position: int) -> None:
    """Returns once no other forward is still before this position in the model."""
    if (sweep := _sweep.get()) is not None:
        sweep.give_way(position)


def in_lock_step(forwards: Sequence[Callable[[], T]], watched: nn.Module | None = None) -> list[T]:
    """Their results. If one raises, the others are unwound first. They may change `watched`."""
    if len(forwards) == 1:
        watched = None  # no other could see a change
    sweep = _Sweep(forwards, watched)
    with sweep.watching() if watched is not None else contextlib.nullcontext():
        return sweep.run()


class _Sweep:
    def __init__(self, forwards: Sequence[Callable[[], Any]], watched: nn.Module | None) -> None:
        self._scheduler = getcurrent()
        self._numbers = {greenlet(forward): number for number, forward in enumerate(forwards)}
        for task in self._numbers:
            task.gr_context = contextvars.copy_context()
            task.gr_context.run(_sweep.set, self)
        self._positions = dict.fromkeys(self._numbers, -1)  # of those that have yet to end
        self._modules = set(watched.modules()) if watched is not None else set()
        self._changes = Changes(self._modules)
        # So many, from the first on, run one after the other.
        self._alone = len(forwards) if self._changes.are_expected() else 0

    def run(self) -> list[Any]:
        results = {}
        try:
            while self._positions:
                task = next(iter(self._positions))
                if self._numbers[task] >= self._alone:
                    task = min(self._positions, key=self._positions.__getitem__)
                self._positions[task] = _switch(task.switch)
                if task.dead:
                    results[task] = self._positions.pop(task)
                    self._changes.has_any()  # what it has left is no other's doing
        finally:
            for task in filter(None, self._numbers):
                _switch(task.throw)
        return [results[task] for task in self._numbers]

    def give_way(self, position: int) -> None:
        if self._numbers.get(getcurrent(), -1) < self._alone or self._changes.has_new_hooks():
            return
        if self._changes.has_any():
            self._go_alone()
        else:
            _switch(lambda: self._scheduler.switch(position))

    def _go_alone(self) -> None:
        task = getcurrent()
        if self._numbers.get(task, -1) >= self._alone:
            self._alone = self._numbers[task] + 1
            _switch(lambda: self._scheduler.switch(self._positions[task]))

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        assign = nn.Module.__setattr__

        def assign_alone(module: nn.Module, name: str, value: object) -> None:
            if module in self._modules and is_new(module, name, value):
                self._go_alone()
            assign(module, name, value)

        nn.Module.__setattr__ = assign_alone
        try:
            yield
        finally:
            nn.Module.__setattr__ = assign


def _switch(leave: Callable[[], T]) -> T:
    """Greenlets share their thread's grad mode, autocast and hooks, so each puts its own back."""
    own = ThreadState()
    try:
        return leave()
    finally:
        own.restore()
