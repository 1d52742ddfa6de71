"""transformers' models without their weights, and those weights a tensor at a time."""

import copy
import functools
import json
import zlib
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from torch import nn
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from sluice._data import hub
from sluice._engine import InputError
from sluice._module.parameters import no_values, replace_data
from sluice._refusals import passing_on_refusals
from sluice._weight_writer import Tensors

DRAWN_AT_ONCE = 1 << 20  # numbers, by one thread


def read_config(file: Path) -> Any:
    try:
        settings = json.loads(file.read_bytes())
    except (OSError, ValueError) as problem:
        raise InputError(f"{file} cannot be read as a model's config: {problem}") from None
    return make_config(settings, str(file))


def make_config(settings: object, file: str) -> Any:
    """A model's own code is never run, so its type must be one that transformers has."""
    if not isinstance(settings, dict):
        raise InputError(f"{file} is not a model's config; expected a JSON object")
    kind = settings.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        cause = (
            "It comes with code of its own, which Sluice never runs"
            if "auto_map" in settings
            else "A newer one may have it"
        )
        raise InputError(
            f'{file}: transformers {transformers.__version__} has no model type "{kind}". {cause}'
        )
    if settings.get("quantization_config"):
        raise InputError(f"{file}: the model is quantized. Use the model that it was made from")
    try:
        family = transformers.CONFIG_MAPPING[kind]
        return family.from_dict(family._decode_special_floats(settings))
    except Exception as problem:  # each family checks its config in its own way
        raise InputError(f"{file}: transformers refuses this config: {problem}") from None


def build_empty(make: Callable[[], Any]) -> Any:
    """A model with real buffers, whose parameters have no values and take no memory."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return (
            parameter
            if parameter.is_meta
            else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        )

    with nn.modules.module.register_module_parameter_registration_hook(to_meta):
        model = make()
    for parameter in model.parameters():
        replace_data(parameter, no_values(parameter.shape, parameter.dtype, torch.device("cpu")))
    return model


class Weights:
    """A model's tensors, by the names that its modules give them.

    transformers renames, joins and cuts the tensors of a published folder as it loads them. This
    has it do so for one at a time.
    """

    def __init__(self, make: Callable[[], Any], folder: Path | None) -> None:
        with torch.device("meta"):
            self._model = make()
        self._expected = self._model.state_dict(keep_vars=True)
        self._folder = folder
        self._files = _files_by_tensor(folder) if folder is not None else {}
        # What makes each tensor: the first of those that it makes, a converter or None, and the
        # stored tensors with the pattern that each matches.
        self._recipes: dict[str, tuple[str, Any, list[tuple[str, str]]]] = {}
        self._find_recipes()

    def _find_recipes(self) -> None:
        transforms = get_model_conversion_mapping(self._model)
        renamings = [it for it in transforms if isinstance(it, loading.WeightRenaming)]
        converters = [it for it in transforms if isinstance(it, loading.WeightConverter)]
        prefix = self._model.base_model_prefix
        for stored in sorted(self._files, key=loading.dot_natural_key):
            name, pattern = loading.rename_source_key(
                stored, renamings, converters, prefix, self._expected
            )
            if name not in self._expected and stored in self._expected:
                name, pattern = stored, None
            converter = next((it for it in converters if pattern in it.source_patterns), None)
            recipe = self._recipes.setdefault(name, (name, converter, []))
            recipe[2].append((stored, pattern))
            targets = converter.target_patterns if converter else []
            for target in targets[1:]:
                self._recipes[name.replace(targets[0], target)] = recipe

    @functools.cached_property
    def _aliases(self) -> dict[str, list[str]]:
        names: dict[int, list[str]] = {}
        for name, tensor in self._expected.items():
            names.setdefault(id(tensor), []).append(name)
        return {name: names[id(tensor)] for name, tensor in self._expected.items()}

    def has(self, name: str) -> bool:
        return any(alias in self._recipes for alias in self._aliases[name])

    def missing_parameters(self) -> list[str]:
        return [name for name, _ in self._model.named_parameters() if not self.has(name)]

    def buffers(self) -> Tensors:
        """Those that the folder has."""
        names = [name for name, it in self._expected.items() if not isinstance(it, nn.Parameter)]
        return {name: self.read(name, seed=0).clone() for name in names if self.has(name)}

    def read(self, name: str, seed: int) -> torch.Tensor:
        """One that the folder lacks is drawn as transformers would, from the seed and its name."""
        stored = [self._convert(it) for it in self._aliases[name] if it in self._recipes]
        if not stored:
            return self._draw(name, seed)
        if stored[0].shape != self._expected[name].shape:
            raise InputError(
                f"{self._folder} has {name} as {list(stored[0].shape)}, but its config makes that "
                f"{list(self._expected[name].shape)}. Check that config.json belongs to it"
            )
        if not all(torch.equal(stored[0], other) for other in stored[1:]):
            raise InputError(
                f"{self._folder} has different values for {' and '.join(self._aliases[name])}, "
                "which its config ties. Set tie_word_embeddings to false in its config.json"
            )
        return stored[0].contiguous()

    def _convert(self, name: str) -> torch.Tensor:
        first, converter, sources = self._recipes[name]
        if converter is None:
            return self._stored(sources[0][0])
        converter = copy.deepcopy(converter)
        for stored, pattern in sources:
            converter.add_tensor(first, stored, pattern, self._stored(stored))
        made = converter.convert(first, model=self._model, config=self._model.config)[name]
        return made[0] if isinstance(made, list) else made

    def _stored(self, name: str) -> torch.Tensor:
        """The file is opened for each, so that its pages are let go with the tensor."""
        with _open(self._files[name]) as file:
            return file.get_tensor(name)

    def _draw(self, name: str, seed: int) -> torch.Tensor:
        """Only this tensor has memory, so the initializers change nothing else."""
        path, _, own_name = name.rpartition(".")
        empty = self._expected[name]
        value = nn.Parameter(torch.full(empty.shape, torch.nan, device="cpu"))
        lineage = [
            self._model.get_submodule(".".join(path.split(".")[:depth]))
            for depth in range(path.count(".") + 2)
        ]
        lineage[-1]._parameters[own_name] = value
        try:
            with torch.random.fork_rng(devices=[]), torch.no_grad(), _DrawingInPieces():
                torch.default_generator.manual_seed(
                    (seed * 0x9E3779B1 + zlib.crc32(name.encode())) % 2**63
                )
                for depth in reversed(range(len(lineage))):
                    owners = (
                        it
                        for it in lineage[depth::-1]
                        if isinstance(it, transformers.PreTrainedModel)
                    )
                    next(owners)._init_weights(lineage[depth])
        finally:
            lineage[-1]._parameters[own_name] = empty
        if value.isnan().any():
            raise InputError(
                f"transformers has no rule to make {name} afresh. Give a folder with weights"
            )
        return value.detach()


class _DrawingInPieces(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """PyTorch draws on one thread, which would take minutes for a large model."""

    def __torch_function__(
        self, function: Any, types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        tensor = kwargs.get("tensor") if function is nn.init.normal_ else None
        if (
            tensor is None
            or tensor.is_meta
            or tensor.numel() <= DRAWN_AT_ONCE
            or kwargs["generator"]
        ):
            return function(*args, **kwargs)

        def draw(piece: torch.Tensor, seed: int) -> None:
            piece.normal_(
                kwargs["mean"], kwargs["std"], generator=torch.Generator().manual_seed(seed)
            )

        pieces = tensor.detach().split(max(DRAWN_AT_ONCE * len(tensor) // tensor.numel(), 1))
        first = int(torch.randint(2**31, ()))
        with ThreadPoolExecutor(torch.get_num_threads()) as threads:
            list(threads.map(draw, pieces, range(first, first + len(pieces))))
        return tensor


def _open(file: Path) -> Any:
    try:
        return safe_open(file, "pt")
    except (OSError, SafetensorError) as problem:
        raise InputError(f"{file} cannot be read: {problem}. Download or copy it again") from None


def _files_by_tensor(folder: Path) -> dict[str, Path]:
    if (folder / hub.WEIGHTS).exists():
        names = [hub.WEIGHTS]
    elif (folder / hub.INDEX).exists():
        with passing_on_refusals(f"{folder} cannot be loaded: "):
            names = hub.shards(folder / hub.INDEX)
    else:
        raise InputError(
            f"{folder} has no {hub.WEIGHTS}. Sluice never opens pytorch_model.bin, a pickle, which "
            "can run code when read. If you trust it, load and save it with transformers"
        )
    files: dict[str, Path] = {}
    for name in names:
        with _open(folder / name) as file:
            files |= dict.fromkeys(file.keys(), folder / name)
    return files


def as_published(model: Any, tensors: Tensors) -> Tensors:
    """Named and cut as save_pretrained() would. A tied one may come under any of its names."""
    sources = model.all_tied_weights_keys
    named = {sources.get(name, name): it for name, it in tensors.items()}
    return dict(loading.revert_weight_conversion(model, named))


def write_configs(model: Any, folder: Path, dtype: torch.dtype) -> None:
    config = copy.deepcopy(model.config)
    config.dtype = dtype
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
