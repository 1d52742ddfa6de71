"""What a Trainer's arguments mean to Sluice, and which of them it refuses."""

import functools
import json
import os
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import torch
from torch import nn

from sluice._engine import InputError, resolve_settings
from sluice._module.parameters import ShardedParameter
from sluice._sharded import DTYPES, Sharded, as_json, is_sharded

_SHARDS_ITSELF = "Remove it: Sluice shards the model, and memory.* in sluice_settings offloads it"
_NO_COMPILING = "Remove it: a compiled graph cannot gather weights as it runs"
_NO_DDP = "Remove it: Sluice does not use DistributedDataParallel"
_ONLY_ADAMW = (
    'Sluice runs AdamW. Use optim="adamw_torch", and for a smaller state add bf16=True and '
    'sluice_settings={"optimizer.state": "int8"}'
)

# By field of TrainingArguments or SFTConfig: whether a value is refused, and the remedy.
REFUSED: dict[str, tuple[Callable[[Any], object], str]] = {
    "deepspeed": (bool, _SHARDS_ITSELF),
    "fsdp": (bool, _SHARDS_ITSELF),
    "fsdp_config": (bool, _SHARDS_ITSELF),
    "parallelism_config": (bool, _SHARDS_ITSELF),
    "optim": (lambda it: it not in ("adamw_torch", "adamw_torch_fused"), _ONLY_ADAMW),
    "optim_args": (bool, "Remove it: AdamW takes adam_beta1, adam_beta2 and adam_epsilon"),
    "optim_target_modules": (bool, "Remove it: it is for optimizers other than AdamW"),
    "torch_compile_backend": (lambda it: it not in (None, "inductor"), _NO_COMPILING),
    "torch_compile_mode": (bool, _NO_COMPILING),
    "torch_compile": (bool, _NO_COMPILING),
    "auto_find_batch_size": (
        bool,
        "One rank cannot start again alone. Set per_device_train_batch_size; Sluice keeps the "
        "activations within memory",
    ),
    "gradient_checkpointing_kwargs": (
        lambda it: any(value for key, value in (it or {}).items() if key != "use_reentrant"),
        "Sluice recomputes layers itself. Remove it, and set memory.activations in sluice_settings",
    ),
    "activation_offloading": (bool, 'Use sluice_settings={"memory.activations": "host"}'),
    "save_on_each_node": (bool, "Each rank saves a shard. Use an output_dir that all nodes share"),
    "enable_jit_checkpoint": (
        bool,
        "All ranks must save at one step, and a signal reaches them at several. Set save_steps",
    ),
    "debug": (
        lambda it: "underflow_overflow" in it,
        "Remove it: it follows one micro-batch at a time, and Sluice runs them side by side",
    ),
    "ddp_backend": (lambda it: it not in (None, "gloo", "nccl"), "Use gloo or nccl"),
    "ddp_bucket_cap_mb": (bool, _NO_DDP),
    "ddp_static_graph": (bool, _NO_DDP),
    "ddp_broadcast_buffers": (
        lambda it: it is False,
        "Remove it: all ranks take the first one's buffers after each step",
    ),
    "mixed_precision": (lambda it: it not in ("no", "bf16", "fp16"), "Use bf16=True or fp16=True"),
}

# What `accelerate launch` sets, and the value that is harmless.
LAUNCHER_VARIABLES = {
    "ACCELERATE_USE_DEEPSPEED": "false",
    "ACCELERATE_USE_FSDP": "false",
    "ACCELERATE_USE_MEGATRON_LM": "false",
    "ACCELERATE_USE_PARALLELISM_CONFIG": "false",
    "ACCELERATE_DYNAMO_BACKEND": "no",
}

# Sluice's keys for what the TrainingArguments say.
ARGUMENT_FOR = {
    "optimizer.type": "optim",
    "optimizer.lr": "learning_rate",
    "optimizer.betas": "adam_beta1 and adam_beta2",
    "optimizer.eps": "adam_epsilon",
    "optimizer.weight_decay": "weight_decay",
    "optimizer.clip_norm": "max_grad_norm",
    "train.precision": "bf16 or fp16",
    "train.device": "use_cpu",
    "checkpoint.keep": "save_total_limit",
    "checkpoint.keep_every": "save_total_limit",
}


def refuse(name: str, value: object, remedy: str) -> NoReturn:
    raise InputError(f"{name}={getattr(value, 'value', value)!r} cannot be honoured. {remedy}")


def check_arguments(args: Any) -> None:
    for name, (is_refused, remedy) in REFUSED.items():
        if hasattr(args, name) and is_refused(getattr(args, name)):
            refuse(name, getattr(args, name), remedy)
    for precision in ("bf16", "fp16"):
        if getattr(args, f"{precision}_full_eval") and args.mixed_precision != precision:
            remedy = f"Sluice evaluates as it trains. Remove it, or set {precision}=True"
            refuse(f"{precision}_full_eval", True, remedy)
    if args.save_only_model and args.load_best_model_at_end:
        remedy = "load_best_model_at_end reads the state that it leaves out. Remove one of them"
        refuse("save_only_model", True, remedy)
    for name, harmless in LAUNCHER_VARIABLES.items():
        if os.environ.get(name, harmless).lower() != harmless:
            refuse(name, os.environ[name], "Launch with torchrun, mpirun or srun, and unset it")


def refuse_deepspeed_early(arguments_class: Any) -> None:
    """Given `deepspeed=`, TrainingArguments starts DeepSpeed, or fails and asks for it."""
    finish = arguments_class.__post_init__

    @functools.wraps(finish)
    def checked(args: Any) -> None:
        if args.deepspeed:
            refuse("deepspeed", args.deepspeed, _SHARDS_ITSELF)
        finish(args)

    arguments_class.__post_init__ = checked


def read_settings(given: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Checked, and with dotted keys."""
    settings: dict[str, Any] = {}
    for name, value in given.items():
        key = f"{prefix}{name}"
        if key in ARGUMENT_FOR:
            raise InputError(
                f"sluice_settings has {key}. Set {ARGUMENT_FOR[key]} in the TrainingArguments"
            )
        settings |= read_settings(value, f"{key}.") if isinstance(value, Mapping) else {key: value}
    if not prefix:
        resolve_settings(as_json(settings))
    return settings


def _required_settings(args: Any) -> dict[str, Any]:
    return {
        "optimizer.type": "adamw",
        "optimizer.clip_norm": max(args.max_grad_norm, 0),
        "train.precision": "fp32" if args.mixed_precision == "no" else args.mixed_precision,
        "train.device": args.device.type,
    }


def settings_for(model: nn.Module, args: Any, own: Mapping[str, Any]) -> dict[str, Any]:
    # Trainer saves weights in the type that they came in, whatever it computes in.
    dtypes = {it.dtype for it in model.parameters() if it.requires_grad}
    saved = next((name for name, it in DTYPES.items() if dtypes == {it}), "fp32")
    recomputes = args.gradient_checkpointing or getattr(model, "is_gradient_checkpointing", False)
    defaults = {"export.dtype": saved, "memory.activations": "recompute" if recomputes else "auto"}
    return defaults | dict(own) | _required_settings(args)


def check_sharded(sharded: Sharded, args: Any) -> None:
    """These cannot change once a model is sharded."""
    actual = {f"optimizer.{key}": it for key, it in sharded.settings["optimizer"].items()}
    names = {dtype: name for name, dtype in DTYPES.items()}
    actual["train.precision"] = names[sharded.hooks.driver.dtype]
    actual["train.device"] = sharded.hooks.device.type
    for key, value in _required_settings(args).items():
        if actual[key] != value:
            raise InputError(
                f"the model was sharded with {key}={actual[key]}, but by {ARGUMENT_FOR[key]} the "
                f"TrainingArguments ask for {value}. Change those, or load the model with the "
                f"settings {json.dumps({key: value})}"
            )


def check_model(model: nn.Module, settings: Mapping[str, Any]) -> None:
    if is_sharded(model) and settings:
        raise InputError(
            "sluice_settings comes too late for a model that is sharded already. Give the settings "
            "to sluice.from_pretrained()"
        )
    is_whole = {not isinstance(it, ShardedParameter) for it in model.parameters() if it.numel()}
    if is_sharded(model) in is_whole:
        raise InputError(
            "the model has been wrapped or extended since it was sharded. Do that in "
            "sluice.from_pretrained(prepare=...)"
        )
    if hasattr(model, "_orig_mod"):
        raise InputError(f"the model has been through torch.compile. {_NO_COMPILING}")
    if isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        raise InputError(f"the model is in a {type(model).__name__}. {_SHARDS_ITSELF}")
    if getattr(model, "is_quantized", False):
        raise InputError(
            "the model was loaded with a quantization_config, and Sluice's trainers take only "
            "plain weights. Load it without, or use `sluice train` with model.quantize"
        )
    if len(set((getattr(model, "hf_device_map", None) or {}).values())) > 1:
        refuse("device_map", model.hf_device_map, _SHARDS_ITSELF)


def check_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """For one that a program has passed, or has made in create_optimizer()."""
    if type(optimizer) not in (torch.optim.AdamW, torch.optim.Adam):
        raise InputError(
            f"the optimizer is a {type(optimizer).__module__}.{type(optimizer).__name__}, but "
            "Sluice runs AdamW. Pass a torch.optim.AdamW, or leave the optimizer to the trainer"
        )
    if optimizer.state:
        raise InputError("the optimizer has taken steps, whose state would be lost. Pass a new one")
    for group in optimizer.param_groups:
        for option in ("amsgrad", "maximize", "differentiable"):
            if group[option]:
                refuse(option, True, "Make the optimizer without it")
        if group["weight_decay"] and not group["decoupled_weight_decay"]:
            refuse("Adam's weight_decay", group["weight_decay"], "Use torch.optim.AdamW")
