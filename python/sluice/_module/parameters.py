"""What a module holds in the place of its weights, once those are in the engine."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NoReturn, Protocol

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from sluice._engine import InputError

# These need no values. All other attributes are such too, but for VALUE_ATTRIBUTES.
METADATA_FUNCTIONS = frozenset(
    {
        *("size", "dim", "ndimension", "numel", "nelement", "element_size", "get_device"),
        *("is_floating_point", "is_complex", "_is_view", "__len__", "__hash__", "__dir__"),
        *("requires_grad_", "register_hook"),
        *("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor"),
        *("empty_like", "zeros_like", "ones_like", "_has_compatible_shallow_copy_type"),
    }
)
VALUE_ATTRIBUTES = frozenset({"data", "T", "mT", "H", "mH", "real"})
NO_GRAD = (
    "a sharded parameter's gradient is in the engine, so its `grad` is None. Only Sluice's "
    "optimizer can clip or apply it: see optimizer.clip_norm, and step()'s grad_norm"
)
CONVERSIONS = frozenset({"to", "cpu", "cuda", "float", "bfloat16", "half"})


@dataclass(frozen=True)
class Slot:
    """Where a parameter lies in the engine."""

    name: str
    block: int
    unit: int
    index: int
    offset: int


class Lender(Protocol):
    has_gradients: bool

    def is_running(self) -> bool: ...
    def value_of(self, slot: Slot) -> torch.Tensor: ...
    def run(self, work: Callable[[], Any]) -> Any: ...


def refuse_change(name: str) -> NoReturn:
    raise InputError(
        f"{name} is sharded, so only optimizer.step() and sluice.resume() can change it. Load, "
        "move, cast or edit the model before sluice.shard(), and choose its type and device with "
        "train.precision and train.device"
    )


def no_values(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """It takes no memory. Whatever reads it unnoticed gets NaN, which shows."""
    return torch.full((), torch.nan, dtype=dtype, device=device).expand(shape)


def replace_data(parameter: nn.Parameter, data: torch.Tensor) -> None:
    """The object stays, so whatever refers to it still does."""
    if parameter.is_meta:
        torch.utils.swap_tensors(parameter, nn.Parameter(data, parameter.requires_grad))
    else:
        parameter.grad = None
        parameter.data = data


class ShardedParameter(nn.Parameter):  # type: ignore[misc]
    """It has a parameter's shape and type. An operation that reads it gathers its block."""

    slot: Slot
    lender: Lender

    @classmethod
    def adopt(cls, parameter: nn.Parameter, slot: Slot, lender: Lender) -> None:
        parameter.__class__ = cls
        parameter.slot, parameter.lender = slot, lender

    def __repr__(self) -> str:
        return f"ShardedParameter({self.slot.name}, {tuple(self.shape)}, {self.dtype})"

    def __deepcopy__(self, memo: object) -> NoReturn:
        self.__reduce_ex__(0)

    def __reduce_ex__(self, protocol: object) -> NoReturn:
        raise InputError(
            "a sharded model cannot be copied or pickled. Copy it before sluice.shard(), or use "
            "sluice.state_dict(), sluice.save() or sluice.export()"
        )

    @classmethod
    def __torch_function__(
        cls,
        function: Any,
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "__call__")  # a TorchScript method has none
        first = next(it for it in tree_leaves((args, kwargs)) if isinstance(it, cls))
        is_attribute = name in ("__get__", "__set__")
        if (
            name == "__get__"
            and function.__self__.__name__ == "grad"
            and first.lender.has_gradients
        ):
            warnings.warn(NO_GRAD, stacklevel=2)
        if name == "register_post_accumulate_grad_hook":
            raise InputError(NO_GRAD)
        if name in METADATA_FUNCTIONS or (
            is_attribute and function.__self__.__name__ not in VALUE_ATTRIBUTES
        ):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs)

        # Module.to() converts each parameter and assigns the result, which may change nothing.
        if name in CONVERSIONS and args[0] is first and _is_no_change(function, args, kwargs):
            return first
        if name in ("__set__", "set_") and len(args) == 2 and args[0] is args[1]:
            return None if is_attribute else first
        changes = name in ("__set__", "__setitem__") or (name[-1] == "_" and name[-2] != "_")
        if changes and args and isinstance(args[0], cls):
            refuse_change(args[0].slot.name)

        if name == "__get__" and function.__self__.__name__ == "data":
            function = torch.Tensor.detach  # changes to its result are counted, and so are noticed

        def on_values() -> Any:
            own = tree_map_only(
                cls, lambda it: it.value() if it.lender is first.lender else it, (args, kwargs)
            )
            return function(*own[0], **own[1])

        return first.lender.run(on_values)

    def value(self) -> torch.Tensor:
        return self.lender.value_of(self.slot)


def _is_no_change(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    with torch._C.DisableTorchFunctionSubclass():
        sample = args[0].new_empty(0)
        return function(sample, *args[1:], **kwargs) is sample


class Parameters(dict[str, Any]):
    """A module's `_parameters`. While the model runs, reading one gives its real values.

    That also serves code which hands a weight to a kernel of its own, unseen by PyTorch.
    """

    def __init__(self, module: nn.Module, device: torch.device) -> None:
        super().__init__(module._parameters)
        # Their running statistics stay in fp32, and their kernels want weights of the same type.
        self._widens = isinstance(module, nn.modules.batchnorm._NormBase)
        # Only a GPU's autocast lets these take fp32 inputs with narrower weights.
        self._widens |= device.type == "cpu" and type(module) in (nn.LayerNorm, nn.GroupNorm)

    def __getitem__(self, name: str) -> Any:
        parameter = super().__getitem__(name)
        if not isinstance(parameter, ShardedParameter) or not parameter.lender.is_running():
            return parameter
        return parameter.value().float() if self._widens else parameter.value()

    def __setitem__(self, name: str, parameter: Any) -> None:
        earlier = self.get(name)
        if isinstance(earlier, ShardedParameter) and parameter is not earlier:
            refuse_change(earlier.slot.name)
        super().__setitem__(name, parameter)
