"""Runs several micro-batches' forwards side by side, so that they share each block's gather.

Each runs in a greenlet, and gives way to the others as it enters a layer. Autograd runs its nodes in
the reverse order of their making, so one backward over all of them goes layer by layer too.
"""

import contextvars
from collections.abc import Callable, Sequence
from typing import TypeVar

from greenlet import getcurrent, greenlet

from sluice._engine import ThreadState

T = TypeVar("T")

_scheduler: contextvars.ContextVar[greenlet | None] = contextvars.ContextVar(
    "scheduler", default=None
)


def give_way(position: int) -> None:
    """Returns once no other forward is still before this position in the model."""
    scheduler = _scheduler.get()
    if scheduler is not None and getcurrent().parent is scheduler:
        _switch(lambda: scheduler.switch(position))


def in_lock_step(forwards: Sequence[Callable[[], T]]) -> list[T]:
    """Their results. If one raises, the others are unwound first."""
    tasks = [greenlet(forward) for forward in forwards]
    for task in tasks:
        task.gr_context = contextvars.copy_context()
        task.gr_context.run(_scheduler.set, getcurrent())
    positions = dict.fromkeys(tasks, -1)
    results = {}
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
