"""What `import sluice` offers. docs/python.md is its manual."""

import copy
import functools
import gc
import os
import re
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import nn

from sluice._engine import Error, InputError
from sluice._job import all_gather, copy_from_first_rank, job, on_first_rank, rank, world_size
from sluice._module import buffers
from sluice._module.lockstep import in_lock_step
from sluice._module.optimizer import Optimizer, StepResult
from sluice._refusals import passing_on_refusals
from sluice._rewards.judge import Function, Judge, by_name
from sluice._sharded import Sharded, Stateful, as_json

__all__ = [
    "Error",
    "InputError",
    "Optimizer",
    "StepResult",
    "all_gather",
    "backward",
    "export",
    "from_pretrained",
    "memory_table",
    "rank",
    "resume",
    "save",
    "shard",
    "state_dict",
    "train",
    "world_size",
]

Model = TypeVar("Model", bound=nn.Module)
Batch = TypeVar("Batch")
Groups = Iterable[Mapping[str, Any]]
KERNEL_KEYS = ("attn_implementation", "experts_implementation")
PathLike = str | os.PathLike[str]


def shard(
    model: Model, settings: Mapping[str, Any] | None = None, *, groups: Groups | None = None
) -> tuple[Model, Optimizer]:
    """Moves the model's parameters into the engine, and returns the same model with its optimizer.

    All ranks start from the first rank's values. `settings` has the keys of a config file. `groups`
    are as for torch.optim.AdamW, and a parameter that is in none of them is frozen.
    """
    return model, Sharded(model, settings or {}, groups).optimizer


def from_pretrained(
    name: PathLike,
    settings: Mapping[str, Any] | None = None,
    *,
    model_class: Any = None,
    prepare: Callable[[Any], nn.Module] | None = None,
    groups: Callable[[Any], Groups] | None = None,
    **config: Any,
) -> tuple[Any, Optimizer]:
    """As shard(), for a transformers model from a folder or the hub, which is never held whole.

    `model_class` is by default the one that its config names, and `config` overrides that config.
    `prepare` may freeze or wrap the model, as PEFT does, but cannot read its weights. `groups`
    makes the groups from what that returns. The model comes in training mode.
    """
    import transformers

    from sluice import _pretrained

    folder = Path(name) if Path(name).exists() else on_first_rank(lambda: _fetch(os.fspath(name)))
    own_config = _pretrained.read_config(folder / "config.json")
    kernels = {key: config.pop(key) for key in KERNEL_KEYS if key in config}
    if "dtype" in config or "torch_dtype" in config:
        raise InputError("from_pretrained() takes no dtype. Set train.precision in the settings")
    if unknown := [key for key in config if not hasattr(own_config, key)]:
        raise InputError(f"the config of {name} has no {unknown[0]!r} to override")
    own_config.update(config)
    own_config.name_or_path = os.fspath(name)
    named = getattr(transformers, (own_config.architectures or [""])[0], None)
    chosen = model_class or named or transformers.AutoModelForCausalLM
    construct = getattr(chosen, "from_config", None) or chosen._from_config

    def make() -> Any:
        return construct(copy.deepcopy(own_config), dtype=torch.float32, **kernels)

    weights = _pretrained.Weights(make, folder)
    if (missing := weights.missing_parameters()) and rank() == 0:
        warnings.warn(
            f"{name} lacks these, so they start afresh: {', '.join(missing)}", stacklevel=2
        )
    model = _pretrained.build_empty(make)
    buffers.assign(model, weights.buffers())
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_pretrained(folder)

    names = {parameter: key for key, parameter in model.named_parameters()}
    try:
        model = prepare(model) if prepare else model
    except RuntimeError as problem:
        raise InputError(
            f"prepare() has failed: {problem}. If it reads or changes the weights, as PiSSA does, "
            "they are not there yet. Load the model whole, and use sluice.shard()"
        ) from problem
    job().meet("sluice.from_pretrained()")
    for key, parameter in model.named_parameters():
        if (original := re.sub(r"\.modules_to_save\.[^.]+", ".original_module", key)) != key:
            names[parameter] = names[model.get_parameter(original)]  # PEFT's copy of it
        is_empty = parameter.numel() > 0 and bool(parameter[(0,) * parameter.ndim].isnan())
        if parameter.numel() > 0 and is_empty != (parameter in names):
            raise InputError(
                f"prepare() has changed {key}, or made it from weights that are not there yet. "
                "Load the model whole, and use sluice.shard()"
            )
        if parameter not in names:
            copy_from_first_rank(parameter)
    seed = all_gather(torch.initial_seed())[0]

    def read(parameter: nn.Parameter) -> torch.Tensor:
        return weights.read(names[parameter], seed) if parameter in names else parameter.detach()

    model.train()
    return model, Sharded(model, settings or {}, groups(model) if groups else None, read).optimizer


def _fetch(name: str) -> Path:
    from sluice._data import hub

    with passing_on_refusals(f'"{name}" is not a path that exists. As a hub name: '):
        return hub.fetch(name, ["config.json", "generation_config.json"], weights=True)


def backward(
    model: nn.Module, loss_of: Callable[[Batch], torch.Tensor], micro_batches: Iterable[Batch]
) -> list[torch.Tensor]:
    """As `loss_of(batch).backward()` for each, but they share each gather. Returns the losses.

    They go through the model side by side, train.sweep at a time. A rank may have none.
    """
    sharded = Sharded.of(model)
    batches = list(micro_batches)
    sweep = sharded.settings["train"]["sweep"]
    size = max(len(batches), 1) if sweep == "auto" else sweep
    losses: list[torch.Tensor] = []
    with sharded.hooks.as_one_pass():
        for first in range(0, len(batches), size):
            forwards = [functools.partial(loss_of, it) for it in batches[first : first + size]]
            own = in_lock_step(forwards, model)
            torch.autograd.backward([sharded.optimizer.scale(loss) for loss in own])
            losses += [loss.detach() for loss in own]
    return losses


def state_dict(model: nn.Module) -> dict[str, torch.Tensor]:
    """All of the model's state on every rank's host, with parameters in fp32. For small models."""
    sharded = Sharded.of(model)
    values = {name: it for block in sharded.weights_by_block() for name, it in block.items()}
    whole = {name: values[first] for name, first in sharded.first_names().items()}
    whole |= buffers.on_host(model)
    return {name: whole.get(name, it) for name, it in model.state_dict(keep_vars=True).items()}


def save(model: nn.Module, folder: PathLike, **extras: Stateful) -> None:
    """Writes a checkpoint into `folder`, whole or not at all, and prunes older ones.

    `extras` are objects with a state_dict(), such as a scheduler, of which the first rank's count.
    """
    Sharded.of(model).save(Path(folder), extras)


def resume(model: nn.Module, folder: PathLike, **extras: Stateful) -> int:
    """Restores the newest whole checkpoint in `folder`, if it has any. Returns the steps taken.

    The ranks and the placement may be other than those that saved it.
    """
    sharded = Sharded.of(model)
    sharded.resume(Path(folder), extras)
    return sharded.engine.steps


def export(model: nn.Module, folder: PathLike, *companions: Any) -> None:
    """Writes the weights as transformers or PEFT loads them, and else as `model.safetensors`.

    `companions` have a save_pretrained(), as a tokenizer does, and are saved with it.
    """
    Sharded.of(model).export(
        Path(folder), lambda staged: [it.save_pretrained(staged) for it in companions]
    )


def memory_table(model: nn.Module) -> str:
    """What the plan has put on each tier, for people."""
    return Sharded.of(model).engine.memory_table


def train(
    config: PathLike,
    overrides: Mapping[str, Any] | None = None,
    *,
    reward: Function | Sequence[Function] | None = None,
) -> bool:
    """The command `sluice train`. Returns whether the run has finished, and has not only stopped.

    Under GRPO, `reward` is a function with TRL's signature, or several, whose rewards are added.
    """
    words = [f"{key}={as_json(value)}" for key, value in (overrides or {}).items()]
    functions = [reward] if callable(reward) else list(reward or ())
    judge = Judge(by_name(functions))

    def score(request: str) -> str:
        with passing_on_refusals():
            return judge(request)

    gc.collect()  # the plan counts on the memory of earlier models
    has_finished, caught = job().train(Path(config), words, score if functions else None)
    if caught in ("SIGINT", "SIGTERM"):  # the run has saved, and the program should end too
        signal.raise_signal(signal.Signals[caught])
    return has_finished
