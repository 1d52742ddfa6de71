"""What a model's state_dict() has beside its sharded parameters. Every rank holds it whole."""

from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import nn

from sluice._module.parameters import ShardedParameter

FILE_NAME = "buffers.safetensors"  # kBuffersFile, in src/models/transformers_model.h


def persistent(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: value
        for name, value in model.state_dict(keep_vars=True).items()
        if isinstance(value, torch.Tensor) and not isinstance(value, ShardedParameter)
    }


def on_host(model: nn.Module) -> dict[str, torch.Tensor]:
    return {
        name: it.detach().to("cpu", copy=True).contiguous()
        for name, it in persistent(model).items()
    }


def save(model: nn.Module, checkpoint: Path) -> None:
    save_file(on_host(model), checkpoint / FILE_NAME)


def read(checkpoint: Path) -> dict[str, torch.Tensor]:
    """The native implementation writes none."""
    file = checkpoint / FILE_NAME
    return dict(load_file(file)) if file.exists() else {}


def assign(model: nn.Module, values: dict[str, torch.Tensor]) -> None:
    """In place, unless the model has given one another shape."""
    for name, own in persistent(model).items():
        if name in values and own.shape == values[name].shape:
            own.data.copy_(values[name])
        elif name in values:
            own.data = values[name].to(own.device)
    for path, module in model.named_modules():  # those that are filled on first use
        for name in [name for name, it in module._buffers.items() if it is None]:
            if (value := values.get(f"{path}.{name}".lstrip("."))) is not None:
                module._buffers[name] = value.to(next(model.parameters()).device)


def with_extra_state(model: nn.Module) -> dict[str, nn.Module]:
    return {
        name: it
        for name, it in model.named_modules()
        if type(it).get_extra_state is not nn.Module.get_extra_state
    }
