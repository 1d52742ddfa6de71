"""Connects a module's forward and backward to the engine.

A block's weights are acquired when the model first reads one, and are held until the layer that
read it returns. Autograd saves a weight as its place in the block, and so acquires it again in
backward.
"""

import contextlib
import contextvars
import functools
import inspect
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from sluice._engine import Driver, InputError
from sluice._module.activations import Activations
from sluice._module.blocks import Block, layers_of
from sluice._module.lockstep import give_way
from sluice._module.parameters import (
    Parameters,
    ShardedParameter,
    Slot,
    no_values,
    refuse_change,
    replace_data,
)
from sluice._module.stash import Geometry, is_plain

T = TypeVar("T")


@dataclass
class _Scope:
    """A call that is under way, and the weights that it has acquired."""

    outer: "_Scope | None"
    lends: bool  # to an operation outside the model, which gets copies
    # By block, and by whether gradients were enabled; then by unit.
    values: dict[tuple[int, bool], dict[int, tuple[torch.Tensor, ...]]] = field(
        default_factory=dict
    )
    wholes: list[tuple[int, torch.Tensor]] = field(default_factory=list)


class _Use(torch.autograd.Function):  # type: ignore[misc]
    """One use of a unit's weights. Its gradients go straight into the unit's fp32 sum."""

    @staticmethod
    def forward(
        ctx: Any, anchor: torch.Tensor, hooks: "Hooks", unit: int, views: Callable[[], Any]
    ) -> Any:
        ctx.hooks, ctx.unit = hooks, unit
        ctx.set_materialize_grads(False)
        values = views()
        pairs = zip(values, hooks.units[unit], strict=True)
        ctx.mark_non_differentiable(*(value for value, it in pairs if not it.requires_grad))
        return values

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor | None) -> Any:
        for index, gradient in enumerate(gradients):
            if gradient is None:
                continue
            for hook in (ctx.hooks.units[ctx.unit][index]._backward_hooks or {}).values():
                gradient = changed if (changed := hook(gradient)) is not None else gradient
            ctx.hooks.add_gradient(ctx.unit, index, gradient)
        return torch.zeros(0, device=ctx.hooks.device), None, None, None


class Hooks:
    """Takes over a model whose weights the driver's store has, or is about to get."""

    def __init__(
        self,
        model: nn.Module,
        blocks: list[Block],
        driver: Driver,
        *,
        gradient_factor: float,
        autocasts: bool,
    ) -> None:
        self.driver = driver
        self.device = driver.device
        self.activations = Activations(model, driver)
        self.units: list[list[nn.Parameter]] = []
        self.is_loss_scaled = False  # in this step, like the next
        self.has_gradients = False
        self._gradient_factor = gradient_factor
        self._dtype = driver.dtype
        self._autocasts = autocasts and driver.dtype != torch.float32
        self._units_of: list[list[int]] = []  # by block
        # Every use of a trained unit leads to its anchor, so autograd comes to that after the last.
        self._anchors: dict[int, torch.Tensor] = {}
        self._scope: contextvars.ContextVar[_Scope | None] = contextvars.ContextVar(
            "scope", default=None
        )
        # Of the storage of each whole unit that is alive: its block, and its place in that.
        self._origins: weakref.WeakKeyDictionary[Any, tuple[int, int]] = weakref.WeakKeyDictionary()
        self._lent: list[tuple[int, torch.Tensor]] = []  # the copies of the last operation
        self._changes = 0  # to the weights
        self._pauses = True
        self._last_backward = -1
        self._held_back: set[int] | None = None

        for number, block in enumerate(blocks):
            self._units_of.append(
                [self._adopt(number, it.parameters, it.trained) for it in block.units]
            )
        # PEFT adapts such a module by moving its parameters, which must be the very objects.
        moved = {
            it.get_base_layer() for it in model.modules() if type(it).__name__ == "ParamWrapper"
        }
        for module in set(model.modules()) - moved:
            vars(module)["_parameters"] = Parameters(module, self.device)
            if isinstance(module, nn.RNNBase):
                module.flatten_parameters = lambda: None  # on a GPU it would move them
        layers = dict.fromkeys(layers_of(model).values())
        for position, layer in enumerate(layers):
            layer.forward = self._as_layer(layer, position)
        self._root = model.forward = self._as_root(model)

    def enclose(self, model: nn.Module) -> None:
        """For a model whose forward may have been replaced since it was sharded."""
        if model.forward is not self._root:
            self._root = model.forward = self._as_root(model)

    def _adopt(self, block: int, parameters: dict[str, nn.Parameter], trained: bool) -> int:
        unit = len(self.units)
        self.units.append(list(parameters.values()))
        for index, (name, parameter) in enumerate(parameters.items()):
            replace_data(parameter, no_values(parameter.shape, self._dtype, self.device))
            slot = Slot(name, block, unit, index, self.driver.offset(unit, index))
            if trained:
                parameter.register_post_accumulate_grad_hook(_take_own_gradient)
            ShardedParameter.adopt(parameter, slot, self)
        if trained:
            self._anchors[unit] = torch.zeros(0, device=self.device, requires_grad=True)
            hand_in = weakref.WeakMethod(self.hand_in)
            self._anchors[unit].register_post_accumulate_grad_hook(
                lambda _: (method := hand_in()) and method(unit)
            )
        return unit

    # Forward

    def _as_layer(self, layer: nn.Module, position: int) -> Callable[..., Any]:
        forward = layer.forward

        def in_scope(*args: Any, **kwargs: Any) -> Any:
            return self._in_scope(lambda: forward(*args, **kwargs))

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            give_way(position)
            return self.activations.call(layer, in_scope, args, kwargs)

        return call

    def _as_root(self, model: nn.Module) -> Callable[..., Any]:
        forward = model.forward
        config = getattr(model, "config", None)
        caches = (
            hasattr(config, "get_text_config")
            and any(
                it.name == "use_cache" or it.kind == it.VAR_KEYWORD
                for it in inspect.signature(forward).parameters.values()
            )
            and getattr(model.config.get_text_config(), "use_cache", False)
        )

        @functools.wraps(forward)
        def call(*args: Any, **kwargs: Any) -> Any:
            # transformers fills a cache even in training, and a layer that does cannot be repeated.
            if caches and torch.is_grad_enabled() and kwargs.get("past_key_values") is None:
                kwargs.setdefault("use_cache", False)
            result = self._in_scope(lambda: forward(*args, **kwargs))
            # A loss that the program computes is outside autocast. Logits are too large to widen
            # for nothing.
            if not self._autocasts or (isinstance(result, dict) and "loss" in result):
                return result
            return tree_map_only(
                torch.Tensor, lambda it: it.float() if it.dtype == self._dtype else it, result
            )

        return call

    def is_running(self) -> bool:
        return self._scope.get() is not None

    def run(self, work: Callable[[], T]) -> T:
        """For an operation on a parameter itself, which may come from outside the model."""
        if self.is_running():
            return work()
        self.require_no_changes()
        return self._in_scope(work, lends=True)

    def _in_scope(self, work: Callable[[], T], *, lends: bool = False) -> T:
        scope = _Scope(self._scope.get(), lends)
        token = self._scope.set(scope)
        try:
            with contextlib.ExitStack() as stack:
                # A checkpoint within a layer repeats its operations from outside, and must see
                # what they save.
                is_watched = lends and torch._C._autograd._top_saved_tensors_default_hooks(True)
                if torch.is_grad_enabled() and not is_watched:
                    stack.enter_context(torch.autograd.graph.saved_tensors_hooks(self._save, _load))
                if self._autocasts and scope.outer is None and not _in_backward():
                    stack.enter_context(
                        torch.autocast(self.device.type, self._dtype, cache_enabled=False)
                    )
                result = work()
        finally:
            self._scope.reset(token)
            wholes, scope.wholes, scope.values = scope.wholes, [], {}
        self._require_unchanged(wholes)
        if scope.outer is None and self._pauses and not (lends or _in_backward()):
            self.driver.pause()
        return result

    def value_of(self, slot: Slot) -> torch.Tensor:
        key = slot.block, torch.is_grad_enabled()
        innermost = scope = self._scope.get()
        assert innermost is not None
        while scope is not None and key not in scope.values:
            scope = scope.outer
        if scope is None:
            scope = innermost
            wholes = list(zip(self._units_of[slot.block], self._acquire(slot.block), strict=True))
            scope.wholes += wholes
            scope.values[key] = {unit: self._values_in(unit, whole) for unit, whole in wholes}
        value = scope.values[key][slot.unit][slot.index]
        if innermost.lends:
            value = value.clone()
            self._lent += [] if value.is_inference() else [(slot.unit, _version_of(value))]
        return value

    def _acquire(self, block: int) -> list[torch.Tensor]:
        if _in_backward():
            self._pause_after_backward()
        wholes = self.driver.acquire(block, _in_backward())
        for place, whole in enumerate(wholes):
            self._origins[whole.untyped_storage()] = block, place
        return wholes

    def _values_in(self, unit: int, whole: torch.Tensor) -> tuple[torch.Tensor, ...]:
        def views() -> tuple[torch.Tensor, ...]:
            with torch._C.DisableTorchFunctionSubclass():
                return tuple(
                    whole.narrow(0, it.slot.offset, it.numel()).view(it.shape).detach()
                    for it in self.units[unit]
                )

        if not torch.is_grad_enabled():
            return views()
        with torch._C.DisableTorchFunctionSubclass():
            if unit in self._anchors:
                values: tuple[torch.Tensor, ...] = _Use.apply(
                    self._anchors[unit], self, unit, views
                )
                return values
            if thawed := [it.slot.name for it in self.units[unit] if it.requires_grad]:
                raise InputError(
                    f"{thawed[0]} was frozen when the model was sharded, so it has no optimizer "
                    "state. Shard it with requires_grad set, and turn that off for as long as "
                    "needed"
                )
        return views()

    def _require_unchanged(self, wholes: list[tuple[int, torch.Tensor]]) -> None:
        for unit, whole in wholes:
            if whole._version > 0:
                refuse_change(f"{self.units[unit][0].slot.name}, or a parameter beside it,")

    def require_no_changes(self) -> None:
        """A change to gathered weights, as by `parameter.data.add_()`, would be lost."""
        lent, self._lent = self._lent, []
        self._require_unchanged(lent)

    def note_new_weights(self) -> None:
        self._changes += 1
        self.is_loss_scaled = self.has_gradients = False

    # Backward

    def _save(self, tensor: torch.Tensor) -> Callable[[], torch.Tensor]:
        origin = self._origins.get(tensor.untyped_storage()) if is_plain(tensor) else None
        if origin is None:
            return self.activations.save(tensor)
        return functools.partial(self._weight_at, *origin, Geometry.of(tensor), self._changes)

    def _weight_at(self, block: int, place: int, geometry: Geometry, changes: int) -> torch.Tensor:
        if changes != self._changes:
            raise InputError(
                "the weights have changed since this forward. Call backward before optimizer.step()"
            )
        return geometry.over(self._acquire(block)[place])

    def add_gradient(self, unit: int, index: int, gradient: torch.Tensor) -> None:
        if self._dtype == torch.float16 and not self.is_loss_scaled:
            raise InputError(
                "under fp16 the loss must be scaled, or small gradients would be lost. Call "
                "optimizer.scale(loss).backward(), or use sluice.backward()"
            )
        self.has_gradients = True
        self._pause_after_backward()
        self.driver.add_gradient(unit, index, gradient, self._gradient_factor)

    def hand_in(self, unit: int) -> None:
        if self._held_back is None:
            self.driver.hand_in(unit)
        else:
            self._held_back.add(unit)

    def _pause_after_backward(self) -> None:
        backward = torch._C._current_graph_task_id()
        if self._pauses and backward != self._last_backward:
            self._last_backward = backward
            torch.autograd.Variable._execution_engine.queue_callback(self.driver.pause)

    @contextlib.contextmanager
    def as_one_pass(self) -> Iterator[None]:
        """Other ranks are waited for only at its end, not after each forward and backward."""
        paused, self._pauses = self._pauses, False
        try:
            # A GPU's own thread would start on one micro-batch before it has been given the others,
            # so the order of the gradients' sum would vary.
            with torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self._pauses = paused
        if paused:
            self.driver.pause()

    @contextlib.contextmanager
    def handing_in_once(self, *, but_for: nn.Module | None = None) -> Iterator[None]:
        """For many short backward passes through the same few blocks.

        The gradients of `but_for` stay longer, since a later backward will add to them.
        """
        later = but_for.parameters() if but_for is not None else ()
        staying = {it.slot.unit for it in later if isinstance(it, ShardedParameter)}
        units: set[int] = set()
        self._held_back = units
        try:
            yield
        finally:
            self._held_back = None
        for unit in sorted(units - staying, reverse=True):
            self.hand_in(unit)


def _in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def _load(saved: Callable[[], torch.Tensor]) -> torch.Tensor:
    return saved()


def _version_of(whole: torch.Tensor) -> torch.Tensor:
    """A tensor that counts the changes to `whole`, and holds none of its memory."""
    counter = whole.detach()
    counter.data = counter.new_empty(0)
    return counter


def _take_own_gradient(parameter: Any) -> None:
    """A parameter gets one if it is given to an autograd.Function outside the model."""
    with torch._C.DisableTorchFunctionSubclass():
        gradient, parameter.grad = parameter.grad, None
    parameter.lender.add_gradient(parameter.slot.unit, parameter.slot.index, gradient)
    parameter.lender.hand_in(parameter.slot.unit)
