"""Keeps, recomputes or offloads what autograd saves, so that it stays within the plan's room.

Nothing is planned. Everything is kept until the room is full. Then the oldest layers forget what
they have saved, to make it again from their inputs, and after that the oldest tensors leave.
"""

import contextlib
import contextvars
import copy
import itertools
import random
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from torch import nn
from torch.utils._pytree import tree_flatten, tree_unflatten

from sluice._engine import Driver, Error, ThreadState
from sluice._module.stash import Tiers

# Arguments that a forward cannot change, and so reads alike when it is repeated.
CONSTANTS = (type(None), bool, int, float, complex, str, slice, torch.dtype, torch.device)
LARGEST_COPIED = 1 << 16  # of the tensors that a module holds, in elements
Saver = Callable[[torch.Tensor], Callable[[], torch.Tensor]]  # returns what gives it back


class Saved:
    """A tensor, as autograd holds it."""

    __slots__ = ("__weakref__", "call", "index", "shape", "stash")

    def __init__(self, tiers: Tiers, tensor: torch.Tensor, call: "LayerCall | None" = None) -> None:
        self.call = call
        self.shape = None if tensor.is_nested else tensor.shape
        self.hold(tiers, tensor)

    def hold(self, tiers: Tiers, tensor: torch.Tensor) -> None:
        stash = tiers.stash_for(tensor)
        self.stash, self.index = stash, stash.add(tensor)

    def is_held(self) -> bool:
        return hasattr(self, "stash")

    def forget(self) -> None:
        del self.stash

    def __call__(self) -> torch.Tensor:
        if not self.is_held() and self.call is not None:
            self.call.recompute()
        return self.stash.get(self.index)


class Moment:
    """What a forward may depend on or change, beside its arguments and weights."""

    def __init__(self, module: nn.Module, device: torch.device, *, copies: bool) -> None:
        self._thread = ThreadState()
        self._python = random.getstate()
        self._numpy = numpy.random.get_state()
        generators = [torch.default_generator]
        if device.type == "cuda":
            generators.append(torch.cuda.default_generators[device.index])
        self._generators = [(it, it.get_state()) for it in generators]
        self._modules = [(it, _copied(it) if copies else dict(vars(it))) for it in module.modules()]

    def restore(self) -> None:
        self._thread.restore()
        random.setstate(self._python)
        numpy.random.set_state(self._numpy)
        for generator, state in self._generators:
            generator.set_state(state)
        for module, attributes in self._modules:
            vars(module).clear()
            vars(module).update(attributes)


def _copied(module: nn.Module) -> dict[str, Any]:
    def copy_of(value: Any) -> Any:
        if isinstance(value, torch.Generator):
            return value.clone_state()
        if isinstance(value, random.Random | numpy.random.Generator | numpy.random.RandomState):
            return copy.deepcopy(value)
        if type(value) is torch.Tensor and value.numel() <= LARGEST_COPIED:
            return value.detach().clone().requires_grad_(value.requires_grad)
        return copy.copy(value) if type(value) in (list, dict) else value

    attributes = {name: copy_of(value) for name, value in vars(module).items()}
    return attributes | {"_buffers": {name: copy_of(it) for name, it in module._buffers.items()}}


def _has_large_state(module: nn.Module) -> bool:
    """Such as a codebook or a queue, which may change unnoticed. A mask does not."""
    held = (
        it for each in module.modules() for it in (*vars(each).values(), *each._buffers.values())
    )
    return any(
        type(it) is torch.Tensor and it.numel() > LARGEST_COPIED and it.dtype != torch.bool
        for it in held
    )


class _HasEnoughError(Exception):
    """Ends a recomputation at its last saved tensor. What follows that is needed by nothing."""


class LayerCall:
    """One call of a layer, and what it takes to repeat it."""

    def __init__(
        self, owner: "Activations", module: nn.Module, forward: Callable[..., Any], arguments: Any
    ) -> None:
        self._owner = owner
        self._module = module
        self._forward = forward
        self.saved: list[weakref.ref[Saved]] = []
        self.size = 0  # of those, in bytes
        leaves, self._structure = tree_flatten(arguments)
        self._can_repeat = not _has_large_state(module) and all(
            isinstance(it, (torch.Tensor, *CONSTANTS)) for it in leaves
        )
        # An argument that is given twice stays one object: attention asks whether `query is key`.
        tensors = {id(it): it for it in leaves if type(it) is torch.Tensor and self._can_repeat}
        inputs = {key: (Saved(owner.tiers, it), it.requires_grad) for key, it in tensors.items()}
        self._leaves = [inputs.get(id(it), it) for it in leaves if self._can_repeat]
        self._moment = Moment(module, owner.tiers.device, copies=True)
        self._count = itertools.count()

    def _inputs(self) -> list[Saved]:
        return [it[0] for it in self._leaves if isinstance(it, tuple)]

    def _living(self) -> list[Saved]:
        return [it for it in (reference() for reference in self.saved) if it is not None]

    def forget(self) -> None:
        """Unless it could not be repeated, as after a change in place to one of its inputs."""
        needed = self._inputs() + self._living()
        if self._can_repeat and all(it.stash.is_intact(it.index) for it in needed):
            for saved in self._living():
                saved.forget()

    def offload(self) -> None:
        for saved in self._inputs() + self._living():
            if saved.is_held():
                saved.stash.offload()

    def recompute(self) -> None:
        inputs = {
            it: it[0]().detach().requires_grad_(it[1])
            for it in self._leaves
            if isinstance(it, tuple)
        }
        leaves = [inputs[it] if isinstance(it, tuple) else it for it in self._leaves]
        args, kwargs = tree_unflatten(leaves, self._structure)
        now = Moment(self._module, self._owner.tiers.device, copies=False)
        self._moment.restore()
        try:
            with self._owner.saving_to(self._refill):
                self._forward(*args, **kwargs)
        except _HasEnoughError:
            return
        finally:
            now.restore()
        raise self._difference()

    def _refill(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        number = next(self._count)
        saved = self.saved[number]() if number < len(self.saved) else None
        if saved is not None:
            if saved.shape is not None and saved.shape != tensor.shape:
                raise self._difference()
            saved.hold(self._owner.tiers, tensor)
        if number + 1 >= len(self.saved):
            raise _HasEnoughError
        return saved or Saved(self._owner.tiers, tensor)

    def _difference(self) -> Error:
        return Error(
            f"a {type(self._module).__name__} computed something else when it was repeated to save "
            "memory. Set memory.activations=keep"
        )


class Activations:
    """All that one model has saved for backward."""

    def __init__(self, model: nn.Module, driver: Driver) -> None:
        self.tiers = Tiers(driver)
        # Moving or resuming the model replaces its buffers, but not their dicts.
        self._buffers = [it._buffers for it in model.modules() if it._buffers]
        self._policy = driver.activations
        self._room = driver.device_room
        self._largest_call = 0
        self._saver: contextvars.ContextVar[Saver | None] = contextvars.ContextVar(
            "saver", default=None
        )
        self._just_ended: weakref.ref[LayerCall] | None = None
        self._ended: weakref.WeakValueDictionary[int, LayerCall] = weakref.WeakValueDictionary()
        self._numbers = itertools.count()

    def save(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        """Returns what gives it back."""
        keep = self._saver.get() or self._keep
        return keep(tensor.clone() if self._is_small_buffer(tensor) else tensor)

    def _is_small_buffer(self, tensor: torch.Tensor) -> bool:
        """A later micro-batch may update one before backward, even unnoticed by autograd."""
        if tensor.requires_grad or tensor.numel() > LARGEST_COPIED:
            return False
        return any(tensor is it for buffers in self._buffers for it in buffers.values())

    @contextlib.contextmanager
    def saving_to(self, saver: Saver) -> Iterator[None]:
        token = self._saver.set(saver)
        try:
            yield
        finally:
            self._saver.reset(token)

    def call(self, layer: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Runs a layer's forward, in such a way that it can be repeated."""
        if self._policy == "keep" or not torch.is_grad_enabled() or self._saver.get() is not None:
            return forward(*args, **kwargs)
        self._retire()
        call = LayerCall(self, layer, forward, (args, kwargs))
        with self.saving_to(lambda tensor: self._keep(tensor, call)):
            result = forward(*args, **kwargs)
        self._largest_call = max(self._largest_call, call.size)
        self._just_ended = weakref.ref(call)
        return result

    def _retire(self) -> None:
        """A call waits for the next, since `x += layer(x)` changes its input after it has ended."""
        call = self._just_ended() if self._just_ended else None
        self._just_ended = None
        if call is None:
            return
        if self._policy == "auto":
            self._ended[next(self._numbers)] = call
            return
        call.forget()
        if self._policy != "recompute":
            call.offload()

    def _keep(self, tensor: torch.Tensor, call: LayerCall | None = None) -> Saved:
        before = self.tiers.held["device"]
        saved = Saved(self.tiers, tensor, call)
        if call is not None:
            call.saved.append(weakref.ref(saved))
            call.size += self.tiers.held["device"] - before
        if self._policy != "keep":
            self._make_room()
        return saved

    def _make_room(self) -> None:
        # The rest is for what a layer holds only briefly, and for what it recomputes.
        limit = self._room - max(self._room // 3, 2 * self._largest_call)
        while self.tiers.held["device"] > limit and self._ended:
            self._ended.pop(next(iter(self._ended))).forget()
        while self.tiers.held["device"] > max(limit, self._room // 3) and self.tiers.on_device:
            next(iter(self.tiers.on_device.values())).offload()
