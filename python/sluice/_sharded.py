"""A model that a program has sharded: its set-up, its checkpoints and its export."""

import functools
import gc
import io
import itertools
import json
import os
import pickle
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Protocol

import numpy
import torch
from torch import nn

from sluice import _job
from sluice._engine import InputError, StagedFolder, resolve_settings
from sluice._module import buffers
from sluice._module.blocks import describe, divide, require_shardable
from sluice._module.hooks import Hooks
from sluice._module.optimizer import Optimizer, read_groups
from sluice._module.parameters import ShardedParameter
from sluice._weight_writer import Tensors, WeightWriter, rounded, sync_files

PROGRAM_STATE = "program.pt"  # in a checkpoint
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def as_json(value: object) -> str:
    try:
        return json.dumps(value, default=os.fspath, allow_nan=False)
    except (TypeError, ValueError) as problem:
        raise InputError(f"the settings must be what a JSON file could hold: {problem}") from None


def is_sharded(model: nn.Module) -> bool:
    """Not by hasattr(), since a wrapper such as PEFT's shows the attributes of what it wraps."""
    return "_sluice" in vars(model)


class Sharded:
    """`read` gives each parameter's first value, and is by default the first rank's model."""

    def __init__(
        self,
        model: nn.Module,
        settings: Mapping[str, Any],
        groups: Iterable[Mapping[str, Any]] | None,
        read: Callable[[nn.Parameter], torch.Tensor] | None = None,
    ) -> None:
        self.settings = json.loads(resolve_settings(as_json(settings)))
        self.model = model
        require_shardable(model)  # before anything has changed
        groups = read_groups(model, groups)
        if read is None and (
            empty := [name for name, it in model.named_parameters() if it.is_meta]
        ):
            raise InputError(
                f"{empty[0]} is on the meta device, so it has no values. Use "
                "sluice.from_pretrained()"
            )
        trained = {parameter for group in groups for parameter in group["params"]}
        for parameter in model.parameters():
            parameter.requires_grad_(parameter in trained)
        self.blocks = divide(model)

        model.cpu()  # the plan counts on all of the device
        gc.collect()  # and on the memory of earlier models, which refer to themselves
        self.engine = _job.job().shard(as_json(settings), json.dumps(describe(self.blocks)))
        self._load(read)
        self.hooks = Hooks(
            model,
            self.blocks,
            self.engine.driver(),
            gradient_factor=1 / _job.world_size(),
            autocasts=True,
        )
        model.to(self.hooks.device)
        self.optimizer = Optimizer(
            groups,
            self.settings["optimizer"],
            self.engine,
            self.hooks,
            self._before_step,
            self._share_buffers,
        )
        self._parameters = dict(model.named_parameters())
        self._has_buffers = any(
            it._buffers.keys() - it._non_persistent_buffers_set for it in model.modules()
        )
        model.zero_grad = self.optimizer.zero_grad
        vars(model)["_sluice"] = self

    @staticmethod
    def of(model: nn.Module) -> "Sharded":
        sharded = vars(model).get("_sluice")
        if not isinstance(sharded, Sharded):
            raise InputError(f"this {type(model).__name__} is not what sluice.shard() returned")
        return sharded

    def _load(self, read: Callable[[nn.Parameter], torch.Tensor] | None) -> None:
        parameters = dict(self.model.named_parameters())
        if read is None:
            for tensor in (*parameters.values(), *self.model.buffers()):
                _job.copy_from_first_rank(tensor)

        def whole(name: str) -> torch.Tensor:
            value = parameters[name].detach() if read is None else read(parameters[name])
            return (value.float() if value.dtype == torch.float64 else value).contiguous()

        self.engine.load(whole)

    def _require_same_model(self) -> None:
        now = dict(self.model.named_parameters())
        names = now.keys() | self._parameters.keys()
        if changed := sorted(it for it in names if now.get(it) is not self._parameters.get(it)):
            raise InputError(
                f"{changed[0]} has been added, replaced or removed since the model was sharded, so "
                "it would be neither trained nor saved. Edit or wrap it before sluice.shard()"
            )

    def _before_step(self, groups: object) -> None:
        self._require_same_model()
        _job.job().meet("optimizer.step()")
        by_rank = _job.job().all_gather(repr(groups).encode())
        if other := next((it for it in by_rank if it != by_rank[0]), None):
            raise InputError(
                f"the ranks' lr, betas, eps and weight decay differ: {by_rank[0].decode()} and "
                f"{other.decode()}. Give every rank's scheduler the same numbers"
            )

    def _share_buffers(self) -> None:
        """As under DDP, the first rank's count."""

        def changing() -> Tensors:
            state = buffers.persistent(self.model)
            return {
                name: it.detach().cpu() for name, it in self.model.named_buffers() if name in state
            }

        if self._has_buffers and _job.world_size() > 1:
            buffers.assign(self.model, _job.on_first_rank(changing))

    def weights_by_block(self, wanted: Container[str] | None = None) -> Iterator[Tensors]:
        """In fp32, on the host. A tied one comes under its first name."""
        self._require_same_model()
        number = 0
        for block in self.blocks:
            tensors: Tensors = {}
            for unit in block.units:
                if wanted is None or any(name in wanted for name in unit.parameters):
                    tensors |= dict(zip(unit.parameters, self.engine.gather(number), strict=True))
                number += 1
            yield tensors

    def first_names(self) -> dict[str, str]:
        """For every name of every sharded parameter."""
        named = self.model.named_parameters(remove_duplicate=False)
        return {name: it.slot.name for name, it in named if isinstance(it, ShardedParameter)}

    def program_state(self, extras: Mapping[str, Stateful]) -> bytes:
        """On the first rank, its file in a checkpoint. All refuse what could not be read again."""
        generators = _job.all_gather([it.get_state() for it in self._generators()])
        file = io.BytesIO()

        def write() -> None:
            modules = buffers.with_extra_state(self.model)
            state = {
                "groups": self.optimizer.state_dict()["param_groups"],
                "generators": generators,
                "extras": {name: it.state_dict() for name, it in extras.items()},
                "modules": {name: it.get_extra_state() for name, it in modules.items()},
            }
            torch.save(state, file)
            _read_program_state(file.getvalue())

        _job.on_first_rank(write)
        return file.getvalue()

    def save(self, folder: Path, extras: Mapping[str, Stateful]) -> None:
        self._require_same_model()
        state = self.program_state(extras)

        def add_files(checkpoint: Path) -> None:
            buffers.save(self.model, checkpoint)
            (checkpoint / PROGRAM_STATE).write_bytes(state)
            if _is_of(self.model, "transformers"):
                self.model.config.save_pretrained(checkpoint)
            sync_files(checkpoint)

        self.engine.save(folder.resolve(), add_files)

    def resume(self, folder: Path, extras: Mapping[str, Stateful]) -> None:
        checkpoint = self.engine.resume(folder.resolve())
        if checkpoint is None:
            return
        self.hooks.note_new_weights()
        buffers.assign(self.model, buffers.read(checkpoint))
        # `sluice train` writes none, since its config says what a program's objects would.
        file = checkpoint / PROGRAM_STATE
        state = _read_program_state(file.read_bytes()) if file.exists() else {}
        if missing := sorted(set(extras) - set(state.get("extras", {}))):
            raise InputError(
                f"{checkpoint} has no {missing[0]!r}. Give resume() only what save() was given"
            )
        if not state:
            return
        self.optimizer.load_state_dict({"state": {}, "param_groups": state["groups"]})
        for name, module in buffers.with_extra_state(self.model).items():
            module.set_extra_state(state["modules"][name])
        for name, stateful in extras.items():
            stateful.load_state_dict(state["extras"][name])
        if len(state["generators"]) == _job.world_size():
            for generator, saved in zip(
                self._generators(), state["generators"][_job.rank()], strict=False
            ):
                generator.set_state(saved)

    def _generators(self) -> list[torch.Generator]:
        device = self.hooks.device
        own = [torch.cuda.default_generators[device.index]] if device.type == "cuda" else []
        return [torch.default_generator, *own]

    def export(self, folder: Path, add_files: Callable[[Path], object]) -> None:
        _job.job().meet("sluice.export()")
        dtype = DTYPES.get(self.settings["export"]["dtype"], self.hooks.driver.dtype)
        staged: list[StagedFolder] = []
        try:
            _job.on_first_rank(lambda: staged.append(_stage(folder)))
            write = self._write_adapters if _is_of(self.model, "peft") else self._write_weights
            write(staged[0].path if staged else folder, dtype)

            def publish() -> None:
                add_files(staged[0].path)
                sync_files(staged[0].path)
                staged[0].publish()

            _job.on_first_rank(publish)
        finally:
            staged.clear()  # that removes what has not been published

    def _write_adapters(self, folder: Path, dtype: torch.dtype) -> None:
        """PEFT's own writer picks from all that it is shown."""
        ends = (
            [self.model.get_input_embeddings(), self.model.get_output_embeddings()]
            if hasattr(self.model, "get_input_embeddings")
            else []
        )
        # It takes the embeddings if they have been resized, and an adapter may be frozen for now.
        embeddings = {it for end in ends if end is not None for it in end.parameters()}
        wanted = {
            name
            for name, it in self._parameters.items()
            if it.requires_grad
            or it in embeddings
            or self.model.peft_config.keys() & name.split(".")
        }
        tensors = {
            name: it
            for block in self.weights_by_block(wanted)
            for name, it in block.items()
            if name in wanted
        }

        def write() -> None:
            values = rounded(tensors, dtype)
            state = {
                name: values[first].clone()
                for name, first in self.first_names().items()
                if first in values
            }
            self.model.save_pretrained(folder, state_dict=buffers.on_host(self.model) | state)

        def write_while_served() -> None:
            """PEFT reads the parameters of its modules_to_save, which gathers them."""
            try:
                if _job.rank() == 0:
                    write()
            finally:
                _job.job().meet("the writing of an adapter")

        _job.job().together(write_while_served)

    def _write_weights(self, folder: Path, dtype: torch.dtype) -> None:
        is_pretrained = _is_of(self.model, "transformers")
        first_names = self.first_names()

        def as_stored(tensors: Tensors) -> Tensors:
            if is_pretrained:
                from sluice._pretrained import as_published

                return as_published(self.model, tensors)
            tied = {
                name: tensors[first].clone()
                for name, first in first_names.items()
                if name != first and first in tensors
            }
            return tensors | tied

        writer = WeightWriter(folder, dtype, as_stored, buffers.on_host(self.model))
        for block in self.weights_by_block():
            _job.on_first_rank(functools.partial(writer.add, block))
        _job.on_first_rank(writer.finish)
        if is_pretrained:
            from sluice._pretrained import write_configs

            _job.on_first_rank(lambda: write_configs(self.model, folder, dtype))


def _is_of(model: nn.Module, library: str) -> bool:
    """Without importing that."""
    base = {"transformers": "PreTrainedModel", "peft": "PeftModel"}[library]
    return any(
        it.__name__ == base and it.__module__.startswith(library) for it in type(model).__mro__
    )


def _stage(folder: Path) -> StagedFolder:
    is_occupied = folder.is_dir() and any(folder.iterdir())
    weights = itertools.chain(
        folder.glob("*.safetensors"), folder.glob("*/adapter_model.safetensors")
    )
    if is_occupied and (not any(weights) or any(folder.rglob("checkpoint*"))):
        raise InputError(f"{folder} holds other files than an export. Name a new or empty folder")
    return StagedFolder(folder)


def _read_program_state(content: bytes) -> Any:
    numbers = [type(numpy.dtype(it)) for it in "?bhilqBHILQefd"]
    makers = [it.__reduce__()[0] for it in (numpy.float64(), numpy.empty(0))]
    try:
        with torch.serialization.safe_globals([numpy.ndarray, numpy.dtype, *numbers, *makers]):
            return torch.load(io.BytesIO(content), map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as problem:
        raise InputError(
            "a state_dict() holds something other than tensors, numbers, text, lists and dicts, "
            f"and reading that back could run code: {problem}"
        ) from None
