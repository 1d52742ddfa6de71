"""What the trainers refuse."""

from importlib import metadata
from pathlib import Path

import accelerate
import peft
import pytest
import torch
import transformers
from plain_trainers import EVALUATING, SAVING, alone, llama, lora, make, one_process

import sluice
from sluice._trainer import versions
from sluice.transformers import Trainer
from sluice.trl import SFTTrainer

pytest_plugins = ["plain_trainers"]


REFUSED = {
    "deepspeed": {"zero_optimization": {"stage": 3}},
    "fsdp": True,
    "fsdp_config": {"version": 2},
    "parallelism_config": accelerate.ParallelismConfig(),
    "optim": "adamw_8bit",
    "optim_args": "rank=4",
    "optim_target_modules": ["mlp"],
    "torch_compile": True,
    "torch_compile_backend": "eager",
    "torch_compile_mode": "max-autotune",
    "auto_find_batch_size": True,
    "gradient_checkpointing_kwargs": {"every_n_layers": 2},
    "activation_offloading": True,
    "save_on_each_node": True,
    "enable_jit_checkpoint": True,
    "debug": "underflow_overflow",
    "ddp_bucket_cap_mb": 50,
    "ddp_static_graph": True,
    "ddp_broadcast_buffers": False,
    "bf16_full_eval": True,
    "fp16_full_eval": True,
}


@alone
@pytest.mark.parametrize("name", REFUSED)
def test_an_argument_is_refused_by_name(folder, name):
    with pytest.raises(sluice.InputError, match=f"(?s)^{name}=.* cannot be honoured. ."):
        make(SFTTrainer, llama(), folder / "run", {name: REFUSED[name]})
    assert not (folder / "run").exists()


@alone
@pytest.mark.parametrize(("name", "value"), [("ddp_backend", "mpi"), ("mixed_precision", "fp8")])
def test_an_argument_that_is_changed_later_is_refused_too(folder, name, value):
    trainer = make(Trainer, llama(), folder)
    setattr(trainer.args, name, value)
    with pytest.raises(sluice.InputError, match=f"{name}='{value}' cannot be honoured"):
        trainer.train()


def sharded(**settings):
    return sluice.shard(llama(), {"train.device": "cpu", "optimizer.clip_norm": 0.5} | settings)[0]


def with_optimizer(kind, **options):
    return {"optimizer_cls_and_kwargs": (kind, options)}


MISUSES = {
    "SGD": (llama, {}, with_optimizer(torch.optim.SGD)),
    "amsgrad": (llama, {}, with_optimizer(torch.optim.AdamW, amsgrad=True)),
    "Adam's weight_decay": (llama, {}, with_optimizer(torch.optim.Adam)),
    "learning_rate": (llama, {}, {"sluice_settings": {"optimizer": {"lr": 0.1}}}),
    "memory.wieghts": (llama, {}, {"sluice_settings": {"memory.wieghts": "host"}}),
    "save_only_model": (
        llama,
        EVALUATING | SAVING | {"save_only_model": True, "load_best_model_at_end": True},
        {},
    ),
    "quantization_config": (llama, {}, {"quantization_config": transformers.BitsAndBytesConfig()}),
    "max_grad_norm": (sharded, {"max_grad_norm": 2}, {}),
    "bf16": (sharded, {"bf16": True}, {}),
    "sluice_settings comes": (sharded, {}, {"sluice_settings": {"memory.weights": "host"}}),
    "peft_config": (sharded, {}, {"peft_config": lora()}),
    "prepare=": (lambda: peft.get_peft_model(sharded(), peft.LoraConfig()), {}, {}),
}


@alone
@pytest.mark.parametrize("named", MISUSES)
def test_a_misuse_is_refused_by_name(folder, named):
    model, args, more = MISUSES[named]
    with pytest.raises(sluice.InputError, match=named):
        make(SFTTrainer, model(), folder, args, **more).train()


@alone
def test_a_method_that_would_not_be_called_is_refused(folder):
    with pytest.raises(sluice.InputError, match=r"overrides _save\(\)"):
        make(type("Own", (Trainer,), {"_save": print}), llama(), folder)
    with pytest.raises(sluice.InputError, match="hyperparameter_search"):
        make(Trainer, llama(), folder).hyperparameter_search()


@alone
def test_a_launchers_plugin_is_refused(folder, monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(sluice.InputError, match="ACCELERATE_USE_FSDP"):
        make(Trainer, llama(), folder)


@pytest.mark.skipif(sluice.world_size() == 1, reason="it needs ranks to miss")
def test_arguments_that_miss_the_ranks_are_refused(folder):
    with one_process(), pytest.raises(sluice.InputError, match="before making them"):
        make(Trainer, llama(), folder)


@alone
@pytest.mark.parametrize("package", versions.TESTED)
def test_only_the_tested_versions_are_taken_and_stated(package, monkeypatch):
    tested, checkout = versions.TESTED[package], Path(__file__).parents[2]
    assert f'"{package}=={tested}.*"' in (checkout / "pyproject.toml").read_text()
    assert f"{package} {tested}" in (checkout / "docs/trainers.md").read_text()
    monkeypatch.setattr(metadata, "version", lambda _: f"{tested}0.0")
    with pytest.raises(sluice.InputError, match=f"need {package} {tested}, but {tested}0.0 is"):
        versions.require_tested(package)
