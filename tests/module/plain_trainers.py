"""Trains with one of Sluice's trainers and with the plain one, and compares them."""

import contextlib
import copy
import os
import random
from pathlib import Path
from unittest import mock

import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import sluice
from sluice.transformers import Trainer
from sluice.trl import SFTTrainer

torch.set_num_threads(1)  # OpenMP's threads spin, which crawls when tests share the cores
datasets.disable_progress_bars()

BATCH = 6  # over all ranks
WORDS = ["<pad>", "<end>", *(f"w{number}" for number in range(30))]
ORACLES = {Trainer: transformers.Trainer, SFTTrainer: trl.SFTTrainer}
RANK_VARIABLES = ("RANK", "LOCAL_RANK", "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE")
OF_THE_MACHINE = ("runtime", "per_second", "preparation_time", "total_flos")
ARGUMENTS = {
    "max_steps": 4,
    "gradient_accumulation_steps": 2,
    "learning_rate": 3e-3,
    "adam_beta1": 0.8,
    "adam_beta2": 0.95,
    "adam_epsilon": 1e-6,
    "weight_decay": 0.3,
    "max_grad_norm": 0.5,
    "lr_scheduler_type": "cosine",
    "warmup_steps": 1,
    "logging_steps": 1,
    "save_strategy": "no",
    "disable_tqdm": True,
    "use_cpu": True,
    "bf16": False,
}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}
SAVING = {"save_strategy": "steps", "save_steps": 2}

alone = pytest.mark.skipif(sluice.world_size() > 1, reason="more ranks would show nothing more")


def llama(**more):
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=len(WORDS), num_hidden_layers=2, **sizes, **more)
    return transformers.LlamaForCausalLM(config)


def lora():
    modules = {"target_modules": ["q_proj", "down_proj"], "modules_to_save": ["model.norm"]}
    return peft.LoraConfig(r=2, task_type="CAUSAL_LM", **modules)


def tokenizer():
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({word: index for index, word in enumerate(WORDS)}, "<pad>")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, pad_token="<pad>", eos_token="<end>"
    )


def rows(count, seed=0):
    """They have different numbers of labels, so a mean of means would be wrong."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(2, len(WORDS), (count, 8), generator=generator)
    masked = torch.arange(8) < torch.randint(6, (count, 1), generator=generator)
    return [
        {"input_ids": row, "labels": row.masked_fill(mask, -100)}
        for row, mask in zip(ids, masked, strict=True)
    ]


def texts(count, seed=0, shortest=2):
    generator = random.Random(seed)

    def text():
        return " ".join(generator.choices(WORDS[2:], k=generator.randint(shortest, 6))) + " "

    return datasets.Dataset.from_list(
        [{"prompt": text(), "completion": text()} for _ in range(count)]
    )


def make(kind, model, folder, args=None, **named):
    is_sft = issubclass(kind, trl.SFTTrainer)
    each = BATCH // (sluice.world_size() if issubclass(kind, Trainer) else 1)
    sizes = {"per_device_train_batch_size": each, "per_device_eval_batch_size": each}
    config = trl.SFTConfig if is_sft else transformers.TrainingArguments
    # An epoch ends with a step that has only one micro-batch.
    usual = {"train_dataset": rows(5 * BATCH), "eval_dataset": rows(2 * BATCH, seed=1)}
    if is_sft:
        # trl evaluates to a mean of each rank's means, so those rows must be of one length.
        usual = {"train_dataset": texts(5 * BATCH), "eval_dataset": texts(2 * BATCH, 1, shortest=6)}
        usual["processing_class"] = tokenizer()
    trainer = kind(model, config(str(folder), **ARGUMENTS | sizes | (args or {})), **usual | named)
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


@contextlib.contextmanager
def one_process():
    """Hides the other ranks. The TrainingArguments that are made next find them again."""
    hidden = mock.patch("torch.distributed.is_initialized", return_value=False)
    with mock.patch.dict(os.environ), hidden:
        for name in RANK_VARIABLES:
            os.environ.pop(name, None)
        yield


@pytest.fixture
def oracle(tmp_path):
    def train(model, args=None, kind=transformers.Trainer, **named):
        with one_process():
            trainer = make(kind, model, tmp_path / "plain", args, **named)
            assert trainer.args.world_size == 1
            trainer.train()
        return trainer

    return train


@pytest.fixture
def both(oracle, folder):
    """Trains a model in both ways, and compares the logs and the weights."""

    def train(model, args=None, kind=Trainer, mixin=None, settings=None, but=(), **named):
        plain_kind = ORACLES[kind]
        if mixin:
            kind, plain_kind = (type("Own", (mixin, it), {}) for it in (kind, plain_kind))
        plain = oracle(copy.deepcopy(model), args, plain_kind, **copy.deepcopy(named))
        trainer = make(kind, model, folder / "run", args, sluice_settings=settings, **named)
        trainer.train()
        assert_same(trainer, plain, but)
        return trainer, plain

    return train


def logs(trainer, but=()):
    return [
        {key: value for key, value in entry.items() if not key.endswith((*OF_THE_MACHINE, *but))}
        for entry in trainer.state.log_history
    ]


def assert_close(weights, expected):
    """Weights move by about 1e-2 in these runs."""
    torch.testing.assert_close(dict(weights), dict(expected), rtol=0, atol=3e-5)


def assert_same(trainer, plain, but=()):
    assert any("grad_norm" in entry for entry in logs(plain))
    assert logs(trainer, but) == [pytest.approx(it, abs=1e-4) for it in logs(plain, but)]
    assert_close(sluice.state_dict(trainer.model), plain.model.state_dict())


def names_in(folder):
    return sorted(it.name for it in Path(folder).iterdir())


class Events(transformers.TrainerCallback):
    def __init__(self):
        self.seen = []
        for name in dir(transformers.TrainerCallback):
            if name.startswith("on_"):
                setattr(self, name, self.recorder(name))

    def recorder(self, name):
        return lambda args, state, control, **_: self.seen.append((name, state.global_step))

    def __deepcopy__(self, memo):
        return Events()
