"""Runs several micro-batches' forwards side by side, so that they share each block's gather.

Each runs in a greenlet, and gives way to the others as it enters a layer. Autograd runs its nodes
in the reverse order of their making, so one backward over all of them goes layer by layer too.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from greenlet import getcurrent, greenlet
from torch import nn

from sluice._engine import ThreadState

T = TypeVar("T")


class Modes:
    """Notices that a model has been switched, as by eval() or PEFT's disable_adapter().

    Those act on all modules of a kind, so it looks at one of each.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = list({type(it): it for it in model.modules()}.values())
        self._first = self._now()

    def _now(self) -> list[object]:
        values = (value for module in self._modules for value in vars(module).values())
        return [list(it) if type(it) is list else it for it in values if _is_setting(it)]

    def have_changed(self) -> bool:
        return self._now() != self._first


def _is_setting(value: object) -> bool:
    return type(value) in (bool, str) or (
        type(value) is list and all(type(it) is str for it in value)
    )


_sweep: contextvars.ContextVar[tuple[greenlet, Modes] | None] = contextvars.ContextVar(
    "sweep", default=None
)


def give_way(position: int) -> None:
    """Returns once no other forward is still before this position in the model.

    One that has switched the model goes on alone, since the others would run in its mode too.
    """
    sweep = _sweep.get()
    if sweep is not None and getcurrent().parent is sweep[0] and not sweep[1].have_changed():
        _switch(lambda: sweep[0].switch(position))


def in_lock_step(model: nn.Module, forwards: Sequence[Callable[[], T]]) -> list[T]:
    """Their results. If one raises, the others are unwound first."""
    tasks = [greenlet(forward) for forward in forwards]
    sweep = getcurrent(), Modes(model)
    for task in tasks:
        task.gr_context = contextvars.copy_context()
        task.gr_context.run(_sweep.set, sweep)
    positions = dict.fromkeys(tasks, -1)
    results: dict[greenlet, Any] = {}
    try:
        while positions:
            first = min(positions.values())
            for task in [task for task, position in positions.items() if position == first]:
                positions[task] = _switch(task.switch)
                if task.dead:
                    results[task] = positions.pop(task)
    finally:
        for task in filter(None, tasks):
            _switch(task.throw)
    return [results[task] for task in tasks]


def _switch(leave: Callable[[], T]) -> T:
    """Greenlets share their thread's grad mode, autocast and hooks, so each puts its own back."""
    own = ThreadState()
    try:
        return leave()
    finally:
        own.restore()
