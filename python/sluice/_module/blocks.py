"""Divides a module into the blocks whose weights are gathered together."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sluice._engine import InputError
from sluice._module.parameters import ShardedParameter

LISTS = (nn.ModuleList, nn.Sequential)
SHARDED_TYPES = (torch.float64, torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Unit:
    """One flat buffer of the engine."""

    name: str
    trained: bool
    parameters: dict[str, nn.Parameter]


@dataclass(frozen=True)
class Block:
    """A layer, as a rule: a unit for what it trains, and one for what is frozen."""

    name: str
    units: list[Unit]


def layers_of(model: nn.Module) -> dict[str, nn.Module]:
    """The members of its outermost lists, and the largest parts that lie beside those."""
    half = _size(model) / 2

    def within(module: nn.Module, prefix: str) -> Iterator[tuple[str, nn.Module]]:
        is_list = isinstance(module, (*LISTS, nn.ModuleDict))
        for name, child in module.named_children():
            has_layers = isinstance(child, nn.ModuleDict) or any(
                isinstance(part, LISTS) for part in child.modules()
            )
            if has_layers and (not is_list or _size(child) > half):
                yield from within(child, f"{prefix}{name}.")
            elif next(child.parameters(), None) is not None:
                yield prefix + name, child

    return dict(within(model, ""))


def divide(model: nn.Module, rename: Callable[[str], str] = str) -> list[Block]:
    """A tied parameter goes with its first name. One outside any layer goes with its module."""
    layers = layers_of(model)
    by_block: dict[str, dict[str, nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        if not _can_shard(name, parameter):
            continue
        path = name.split(".")[:-1]
        ancestors = (".".join(path[:depth]) for depth in range(1, len(path)))
        block = next((it for it in ancestors if it in layers), ".".join(path) or "the root")
        by_block.setdefault(block, {})[rename(name)] = parameter
    if not by_block:
        raise InputError(f"this {type(model).__name__} has no parameters to shard")

    def units(block: str, parameters: dict[str, nn.Parameter]) -> Iterator[Unit]:
        for trained in (False, True):
            own = {name: it for name, it in parameters.items() if it.requires_grad == trained}
            if own:
                yield Unit(block if trained else f"{block} (frozen)", trained, own)

    return [Block(name, list(units(name, parameters))) for name, parameters in by_block.items()]


def describe(blocks: list[Block]) -> list[dict[str, Any]]:
    """For layout_of_blocks() in src/models/transformers_model.h. A caller may add costs."""

    def of_tensor(name: str, parameter: nn.Parameter) -> dict[str, Any]:
        is_bias = name.endswith("bias") or "norm" in "".join(name.split(".")[-2:]).lower()
        return {"name": name, "shape": list(parameter.shape), "is_bias": is_bias}

    def of_unit(unit: Unit) -> dict[str, Any]:
        tensors = [of_tensor(*item) for item in unit.parameters.items()]
        return {"name": unit.name, "trained": unit.trained, "tensors": tensors}

    return [{"name": it.name, "units": list(map(of_unit, it.units))} for it in blocks]


def _size(module: nn.Module) -> int:
    return sum(it.numel() for it in module.parameters() if not nn.parameter.is_lazy(it))


def _can_shard(name: str, parameter: nn.Parameter) -> bool:
    """Any other frozen one, such as a quantized weight, stays whole on every rank."""
    if isinstance(parameter, ShardedParameter):
        raise InputError(f"{name} has been sharded already. Shard a model once, and as a whole")
    if nn.parameter.is_lazy(parameter):
        raise InputError(f"{name} has no shape yet. Run the model once before sharding it")
    if parameter.numel() == 0:
        return False
    if _is_plain(parameter) and parameter.dtype in SHARDED_TYPES:
        return True
    if parameter.requires_grad:
        raise InputError(
            f"{name} is a {type(parameter).__name__} of {parameter.dtype}, and Sluice trains only "
            "plain parameters of real numbers. Freeze it, or convert it"
        )
    return False


def require_shardable(model: nn.Module) -> None:
    """Of a program's model. Sharding gives every parameter memory of its own."""
    divide(model)
    remedy = "so sharding would untie them. Use one Parameter, and take its views in forward()"
    trained = {it: name for name, it in model.named_parameters() if it.requires_grad}
    for prefix, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise InputError(f"{prefix or 'the model'} is TorchScript. Shard its source instead")
        for name, held in (vars(module) | module._buffers).items():
            if type(held) is torch.Tensor and held._base in trained:
                raise InputError(
                    f"the attribute {name} is a view of {trained[held._base]}, {remedy}"
                )
    spans = [(_span(it), name, it) for name, it in model.named_parameters() if _has_memory(it)]
    for (first, name, one), (second, other_name, other) in itertools.pairwise(sorted(spans)):
        if second[0] < first[1] and (one in trained or other in trained):
            raise InputError(f"{name} and {other_name} share their memory, {remedy}")


def _is_plain(parameter: nn.Parameter) -> bool:
    return type(parameter) is nn.Parameter and parameter.layout == torch.strided


def _has_memory(parameter: nn.Parameter) -> bool:
    return _is_plain(parameter) and parameter.numel() > 0 and not parameter.is_meta


def _span(tensor: torch.Tensor) -> tuple[int, int]:
    """Of its addresses."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    elements = 1 + sum((size - 1) * stride for size, stride in steps)
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.element_size()
