"""Notices when a forward leaves something in the model, where another forward could read it."""

import itertools
from collections import deque
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

# Their layers and hooks keep nothing for the program to read later.
LIBRARIES = ("accelerate", "liger_kernel", "peft", "sluice", "torch", "transformers", "trl")
CONTAINERS = (list, dict, set, deque)
FIELDS_OF_ANY_MODULE = frozenset(vars(nn.Module()))
DEPTH = 3  # of containers within containers
BREADTH = 64  # of the items in each


def is_own(code: object) -> bool:
    """Whether a class or a function is the program's."""
    return _package_of(code) not in LIBRARIES


def is_new(module: nn.Module, name: str, value: object) -> bool:
    """Whether assigning that would change the module."""
    return not _is_same(value, vars(module).get(name, module._buffers.get(name, module)))


class Changes:
    """Sees those that are made in place, to what the program's own modules hold."""

    def __init__(self, modules: Collection[nn.Module]) -> None:
        self._modules = modules
        self._hooks_made = RemovableHandle.next_id
        held = (it for module in modules if is_own(type(module)) for it in _held_by(module))
        self._held = list({id(it): it for it in held}.values())
        self._seen = self._look()

    def are_expected(self) -> bool:
        """Whether some would be noticed too late, or not at all."""
        return any(_has_own_hooks(it) or _has_empty_container(it) for it in self._modules)

    def has_new_hooks(self) -> bool:
        return bool(self._modules) and RemovableHandle.next_id != self._hooks_made

    def has_any(self) -> bool:
        """Since this was last asked."""
        before, self._seen = self._seen, self._look()
        return len(before) != len(self._seen) or not all(map(_is_same, before, self._seen))

    def _look(self) -> list[object]:
        return [part for it in self._held for part in _contents(it, DEPTH)]


def _package_of(code: object) -> str:
    return str(getattr(code, "__module__", "")).partition(".")[0]


def _is_same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and type(a) in (bool, int, float, str) and a == b)


def _items_of(value: Any) -> Collection[Any] | None:
    """Of a container, or of a plain object of the program's."""
    if isinstance(value, CONTAINERS):
        return value.values() if isinstance(value, dict) else value
    is_plain = hasattr(value, "__dict__") and is_own(type(value)) and not callable(value)
    return vars(value).values() if is_plain else None


def _held_by(module: nn.Module) -> Iterator[object]:
    for name, value in vars(module).items():
        if name in FIELDS_OF_ANY_MODULE or name.startswith("_sluice"):
            continue
        if type(value) is torch.Tensor or _items_of(value) is not None:
            yield value
    yield from module._buffers.values()


def _contents(value: Any, depth: int) -> Iterator[object]:
    yield value
    if type(value) is torch.Tensor and not value.is_inference():
        yield value._version
    elif depth > 0 and (items := _items_of(value)) is not None:
        yield len(items)
        for item in itertools.islice(items, BREADTH):
            yield from _contents(item, depth - 1)


def _has_own_hooks(module: nn.Module) -> bool:
    return any(map(is_own, (*module._forward_hooks.values(), *module._forward_pre_hooks.values())))


def _has_empty_container(module: nn.Module) -> bool:
    """A forward may clear it and then fill it, and to clear an empty one shows as no change.

    A subclass of transformers' models has some that stay empty.
    """
    kind = type(module)
    if not is_own(kind) or "transformers" in map(_package_of, kind.__mro__):
        return False
    return any(isinstance(it, CONTAINERS) and not it for it in _held_by(module))
