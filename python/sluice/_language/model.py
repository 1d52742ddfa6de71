"""What a command needs to know of a model, and its weights. Its methods are TransformersModel's."""

import copy
import fnmatch
import functools
import json
import math
import re
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto
from transformers.pytorch_utils import Conv1D

from sluice._engine import Driver, InputError
from sluice._language.attached import Attached
from sluice._language.image_reader import ImageReader
from sluice._module import buffers
from sluice._module.blocks import describe, divide
from sluice._pretrained import Weights, as_published, build_empty, make_config
from sluice._weight_writer import WeightWriter

CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
WITH_IMAGES = modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
UNLIMITED_POSITIONS = 1 << 24
POSITION_KEYS = ("max_position_embeddings", "max_target_positions", "max_seq_len")
DROPOUT = re.compile(r".*(dropout|dropout_prob|dropout_rate|pdrop|layerdrop)")
GROUPED_ALIGNMENT = 8  # of the sizes that a grouped GEMM takes
MAMBA = re.compile("Mamba|Mixer")
PEFT_PREFIX = "base_model.model."


class LanguageModel:
    """`weights` is a Hugging Face folder, a checkpoint, or None for random ones."""

    def __init__(self, config_text: str, config_json: str, weights: Path | None) -> None:
        self._config = make_config(json.loads(config_text), config_json)
        self._text = self._config.get_text_config(decoder=True)
        self._auto = _auto_class(self._config, config_json)
        try:
            self._empty = build_empty(self._make)
        except Exception as problem:  # each family checks its sizes in its own way
            raise InputError(
                f"{config_json}: transformers cannot build this {self._config.model_type} model: "
                f"{problem}"
            ) from None
        # The engine reads a checkpoint's parameters itself.
        self._checkpoint = weights if weights and (weights / "manifest.json").exists() else None
        self._weights = Weights(self._make, None if self._checkpoint else weights)
        if weights and not self._checkpoint and (missing := self._weights.missing_parameters()):
            raise InputError(
                f"{weights} lacks {len(missing)} of the model's tensors, such as {missing[0]}. "
                "Check that config.json belongs to it"
            )
        self._blocks: dict[str, str] = {}  # by what is trained

    def _make(self, dropout: float | None = None) -> Any:
        config = copy.deepcopy(self._config)
        text = config.get_text_config(decoder=True)
        for key, value in vars(text).items():
            if dropout is not None and DROPOUT.fullmatch(key) and isinstance(value, float):
                setattr(text, key, dropout)
        # Its usual attention would leave out a cap on the scores.
        attention = "eager" if getattr(text, "attn_logit_softcapping", None) else None
        model = self._auto.from_config(
            config, dtype=torch.float32, attn_implementation=attention, trust_remote_code=False
        )
        experts = (
            it for name, it in model.named_parameters() if it.ndim == 3 and "experts" in name
        )
        if any(size % GROUPED_ALIGNMENT for it in experts for size in it.shape[1:]):
            model.set_experts_implementation("eager")
        return model

    @functools.cached_property
    def _layers(self) -> tuple[str, nn.ModuleList]:
        """The language model's largest list of modules, and its name."""
        towers = tuple(f"{tower}." for tower in self._towers)
        lists = [
            (name, it)
            for name, it in self._empty.named_modules()
            if isinstance(it, nn.ModuleList) and not name.startswith(towers)
        ]
        return max(
            lists,
            key=lambda it: sum(map(torch.numel, it[1].parameters())),
            default=("", nn.ModuleList()),
        )

    @functools.cached_property
    def _towers(self) -> list[str]:
        """The models within this one that do not hold the tokens' embedding."""
        embedding = self._empty.get_input_embeddings()
        return [
            name
            for name, it in self._empty.named_modules()
            if isinstance(it, transformers.PreTrainedModel) and embedding not in set(it.modules())
        ]

    def facts(self) -> str:
        vocabulary, hidden = self._empty.get_input_embeddings().weight.shape
        limits = (getattr(self._text, key, None) for key in POSITION_KEYS)
        layers = self._layers[1]
        # Mamba's kernels read that projection's weights, and would pass an adapter by.
        projections = {
            name
            for layer in layers
            for name, it in layer.named_modules()
            if _is_projection(it)
            and not (
                name.endswith("out_proj")
                and MAMBA.search(type(layer.get_submodule(name.rpartition(".")[0])).__name__)
            )
        }
        asks_for_balance = getattr(self._text, "output_router_logits", False)
        return json.dumps(
            {
                "vocabulary": min(vocabulary, getattr(self._text, "vocab_size", vocabulary)),
                "hidden": hidden,
                "max_positions": next((it for it in limits if it and it > 0), UNLIMITED_POSITIONS),
                "layers": len(layers),
                "projections": sorted(projections),
                "towers": self._towers,
                "takes_images": self._auto is transformers.AutoModelForImageTextToText,
                "router_loss": getattr(self._text, "router_aux_loss_coef", 0)
                if asks_for_balance
                else 0,
            }
        )

    def _build(self, settings: dict[str, Any] | None, dropout: float | None = None) -> nn.Module:
        """With LoRA's `settings`, in PEFT's wrapper."""
        model = build_empty(functools.partial(self._make, dropout))
        if settings is None:
            return model.requires_grad_(True)  # a checkpoint is of all of it, also what is held
        import peft

        ends = {model.get_input_embeddings(), model.get_output_embeddings()}
        names = {name: it for name, it in model.named_modules() if it in ends}
        named = tuple(settings["train_also"])
        _require_trainable(model, named)
        whole = {it.weight for name, it in names.items() if name.endswith(named)}
        by_weight = {
            it.weight: name for name, it in reversed(names.items()) if it.weight not in whole
        }
        ties_head = bool(whole) and len({it.weight for it in names.values()}) < len(names)
        config = peft.LoraConfig(
            r=settings["rank"],
            lora_alpha=settings["alpha"],
            lora_dropout=settings["dropout"],
            use_rslora=settings["rslora"],
            target_modules=settings["targets"],
            exclude_modules=f".*({'|'.join(self._towers)}).*" if self._towers else None,
            fan_in_fan_out=any(isinstance(it, Conv1D) for it in model.modules()),
            modules_to_save=[*named, *(names if ties_head else ())] or None,
            ensure_weight_tying=ties_head,
            trainable_token_indices=dict.fromkeys(by_weight.values(), settings["tokens"])
            if settings["tokens"] and by_weight
            else None,
        )
        try:
            return peft.get_peft_model(model, config)
        except ValueError as problem:
            raise InputError(f"PEFT refuses lora.targets for this model: {problem}") from None

    def _held(self, patterns: list[str]) -> set[str]:
        """The parameters that the model freezes itself, and those that model.freeze names."""
        first_names = {it: name for name, it in self._empty.named_parameters()}
        held = {name for it, name in first_names.items() if not it.requires_grad}
        for pattern in patterns:
            matches = {
                first_names[it]
                for name, it in self._empty.named_parameters(remove_duplicate=False)
                if fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
            }
            if not matches:  # require_names_fit() takes lm_head for granted, and some have none
                parts = ", ".join([*self._towers, self._layers[0]])
                raise InputError(
                    f'model.freeze has "{pattern}", which names no parameter. The model has {parts}'
                )
            held |= matches
        return held

    def blocks(self, tuning: str) -> str:
        if tuning not in self._blocks:
            settings = json.loads(tuning)
            blocks = describe(divide(self._build(settings["lora"]), _as_saved))
            held = self._held(settings["frozen"])
            for block in blocks:
                self._add_costs(block, held)
            head = self._empty.get_output_embeddings()
            if head is not None and head.weight is self._empty.get_input_embeddings().weight:
                blocks[-1]["flops"] += 2 * head.weight.numel()
            self._blocks[tuning] = json.dumps(blocks)
        return self._blocks[tuning]

    def _add_costs(self, block: dict[str, Any], held: set[str]) -> None:
        """What the planner and an adapter's first values need, beside the shapes."""
        modules = dict(self._empty.named_modules())
        chosen = getattr(self._text, "num_experts_per_tok", None) or getattr(
            self._text, "top_k_experts", None
        )
        block["flops"] = block["frozen_flops"] = 0
        for unit in block["units"]:
            for tensor in unit["tensors"]:
                name, shape = tensor["name"], tensor["shape"]
                owner = modules.get(name.rpartition(".")[0])
                tensor["is_held"] = name in held
                tensor["transposed"] = isinstance(owner, Conv1D) and len(shape) == 2
                if name.endswith(".lora_A.weight"):
                    tensor["deviation"] = 1 / math.sqrt(3 * shape[1])
                if (
                    len(shape) < 2
                    or isinstance(owner, nn.Embedding)
                    or name.startswith(tuple(self._towers))
                ):
                    continue
                share = chosen / shape[0] if chosen and len(shape) == 3 and "experts" in name else 1
                flops = 2 * share * math.prod(shape)
                block["flops"] += flops
                block["frozen_flops"] += 0 if unit["trained"] and name not in held else flops

    def read(self, name: str, seed: int) -> torch.Tensor:
        value = self._weights.read(name, seed)
        return value.float() if value.dtype == torch.float64 else value

    def _base_buffers(self) -> dict[str, torch.Tensor]:
        return buffers.read(self._checkpoint) if self._checkpoint else self._weights.buffers()

    def attach(
        self, driver: Driver, tuning: str, dropout: float | None, tokenizer_json: Path | None
    ) -> Attached:
        settings = json.loads(tuning)
        model = self._build(settings["lora"], dropout)
        base = model.get_base_model() if settings["lora"] else model
        reader = ImageReader(tokenizer_json.parent if tokenizer_json else Path(), driver.device)
        attached = Attached(model, base, divide(model, _as_saved), driver, reader)
        for name in () if settings["lora"] else self._held(settings["frozen"]):
            base.get_parameter(name).requires_grad_(False)
        buffers.assign(base, self._base_buffers())
        return attached

    def writer(self, folder: Path, dtype: torch.dtype, saved: Path | None) -> WeightWriter:
        values = {
            name: it
            for name, it in self._empty.state_dict(keep_vars=True).items()
            if not isinstance(it, nn.Parameter)
        }
        values |= buffers.read(saved) if saved else self._base_buffers()
        return WeightWriter(folder, dtype, functools.partial(as_published, self._empty), values)


def _auto_class(config: Any, file: str) -> Any:
    """A model with a tower is kept whole, so that its export is."""
    kind = config.model_type
    named = (config.architectures or [""])[0]
    is_text_alone = named == CAUSAL.get(kind) != WITH_IMAGES.get(kind)
    is_for_another_task = "For" in named and named not in (CAUSAL.get(kind), WITH_IMAGES.get(kind))
    if kind in WITH_IMAGES and not (
        is_text_alone or is_for_another_task or config.is_encoder_decoder
    ):
        return transformers.AutoModelForImageTextToText
    if kind not in CAUSAL or is_for_another_task or config.is_encoder_decoder:
        raise InputError(
            f"{file}: {named or kind} is not a causal language model, and `sluice train` trains "
            "those only. From Python, sluice.shard() trains any model"
        )
    return transformers.AutoModelForCausalLM


def _require_trainable(model: nn.Module, train_also: tuple[str, ...]) -> None:
    modules = dict(model.named_modules())
    for name in train_also:  # PEFT would pass over it
        if not any(path.endswith(name) for path in modules):
            heads = [path for path, it in modules.items() if it is model.get_output_embeddings()]
            hint = f". This model's head is {heads[0]}" if heads else ""
            raise InputError(f'lora.train_also has "{name}", which names no module{hint}')
    # PEFT looks for all of such a module's state in an adapter, which has only parameters.
    for path, module in modules.items():
        if not path.endswith(train_also):
            continue
        for name, value in module.state_dict(keep_vars=True).items():
            if not isinstance(value, nn.Parameter):
                raise InputError(
                    f"lora.train_also names the module of the buffer {path}.{name}, and can train "
                    "only modules that have nothing but parameters. Remove the name"
                )


def _as_saved(name: str) -> str:
    """PEFT's name for a parameter in memory, as the base's files or an adapter's have it."""
    if ".modules_to_save.default." in name:
        return name.replace(".modules_to_save.default", "")
    if name.endswith((".default", ".default.weight")):
        return name.replace(".default", "")
    for wrapper in (".token_adapter", ".base_layer", ".original_module"):
        name = name.replace(wrapper, "")
    return name.removeprefix(PEFT_PREFIX)


def _is_projection(module: nn.Module) -> bool:
    """Other subclasses of Linear are routers, or compute something else."""
    return type(module) in (nn.Linear, Conv1D) or type(module).__name__ == "FalconLinear"
