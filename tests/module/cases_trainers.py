"""Sluice's trainers against the plain ones, in one process with the same global batch."""

import contextlib
import copy
import itertools
import json
import os
import random
import shutil
from importlib import metadata
from pathlib import Path
from unittest import mock

import accelerate
import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl
from safetensors.torch import load_file

import sluice
from sluice._module.hooks import Hooks
from sluice._trainer import folders, versions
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


def accuracy(prediction):
    guesses, labels = prediction.predictions.argmax(-1)[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean(), "rows": len(labels)}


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


# Training


def test_logs_metrics_callbacks_and_predictions_are_trainers(both):
    args = EVALUATING | SAVING | {"eval_on_start": True, "include_num_input_tokens_seen": True}
    trainer, plain = both(
        llama(attention_bias=True, tie_word_embeddings=True),
        args,
        compute_metrics=accuracy,
        callbacks=[Events()],
    )
    assert trainer.pop_callback(Events).seen == plain.pop_callback(Events).seen
    assert trainer.state.total_flos == plain.state.total_flos

    odd = rows(BATCH + 1, seed=2)
    ids = torch.stack([it["input_ids"] for it in odd])
    predictions = torch.from_numpy(trainer.predict(odd).predictions)
    torch.testing.assert_close(predictions, plain.model(ids).logits, rtol=0, atol=1e-4)


def test_a_steps_micro_batches_share_each_gather(folder):
    def gathers(micro_batches, kind=Trainer, **settings):
        args = {"gradient_accumulation_steps": micro_batches, "max_steps": 1}
        trainer = make(kind, llama(), folder, args, sluice_settings=settings)
        with mock.patch.object(Hooks, "_acquire", autospec=True, side_effect=Hooks._acquire) as spy:
            trainer.train()
        blocks = [call.args[1] for call in spy.call_args_list]
        first_layer = trainer.model.model.layers[0].mlp.up_proj.weight.slot.block
        return sum(a != b == first_layer for a, b in itertools.pairwise(blocks))

    assert gathers(4) == gathers(4, SFTTrainer) == gathers(1) == 2
    own = type("Own", (OwnLoss, Trainer), {})
    assert gathers(4, own) == 8
    assert gathers(4, own, train={"sweep": 2}) == 4


def test_gradient_checkpointing_recomputes_while_the_state_is_offloaded(both):
    class Counting(transformers.TrainerCallback):
        calls = 0

        def on_train_begin(self, *_, model, **__):
            model.model.layers[0].self_attn.register_forward_pre_hook(self.count)

        def count(self, *_):
            self.calls += 1

    trainer, plain = both(
        llama(),
        {"gradient_checkpointing": True, "max_grad_norm": 0},
        settings={"memory": {"weights": "host"}, "memory.optimizer": "host"},
        callbacks=[Counting()],
    )
    assert trainer.pop_callback(Counting).calls == plain.pop_callback(Counting).calls == 2 * 7


class OwnLoss:
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
        loss = loss + outputs.logits.square().mean() + model.lm_head.weight.square().sum() / 10
        return (loss, outputs) if return_outputs else loss


class OwnStep:
    def training_step(self, model, inputs, num_items_in_batch=None):
        inputs["input_ids"] = inputs["input_ids"].flip(1)
        return super().training_step(model, inputs, num_items_in_batch)


class OwnOptimizer:
    def create_optimizer(self):
        head, body = self.model.lm_head.parameters(), self.model.model.layers.parameters()
        groups = [{"params": head, "lr": 1e-3}, {"params": body, "betas": (0.5, 0.9)}]
        self.optimizer = self.optimizer or torch.optim.AdamW(groups, lr=2e-3, eps=1e-6)
        return self.optimizer


@pytest.mark.parametrize("mixin", [OwnLoss, OwnStep, OwnOptimizer])
def test_a_subclass_is_followed(both, mixin):
    both(llama(), EVALUATING, mixin=mixin)


class AgainstTheBase:
    def compute_loss(self, model, inputs, num_items_in_batch=None):
        with torch.no_grad(), model.disable_adapter():
            base = model(**inputs).logits
        return (model(**inputs).logits - base - 1).square().mean()


@alone
def test_a_loss_that_switches_the_model_disturbs_no_other_micro_batch(both):
    # The head is what the second would have yet to run when the first switches back.
    config = peft.LoraConfig(r=2, target_modules=["lm_head"], init_lora_weights=False)
    both(peft.get_peft_model(llama(), config), mixin=AgainstTheBase)


@alone
def test_a_given_optimizer_and_scheduler_are_followed(oracle, folder):
    def pair(model):
        optimizer = torch.optim.Adam(model.parameters(), lr=4e-3, eps=1e-6)
        return {"optimizers": (optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5))}

    plain = oracle(model := llama(), **pair(model))
    trainer = make(Trainer, model := llama(), folder, **pair(model))
    trainer.train()
    assert_same(trainer, plain)


@alone
def test_training_again_goes_on_with_the_optimizers_state(both):
    trainer, plain = both(llama(), {"label_smoothing_factor": 0.1})
    plain.train()
    trainer.train()
    assert_same(trainer, plain)


@alone
def test_model_init_makes_the_model(oracle, folder):
    plain = oracle(None, model_init=lambda: llama())
    trainer = make(Trainer, None, folder, model_init=lambda: llama())
    trainer.evaluate()
    trainer.train()
    assert_same(trainer, plain)


@pytest.mark.skipif(sluice.world_size() == 1, reason="it compares with DDP")
@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_model_that_ignores_num_items_in_batch_trains_as_under_ddp(folder, kind):
    """Trainer multiplies such a model's loss by the number of ranks, so one process differs."""
    sizes = {"vocab_size": len(WORDS), "hidden_size": 16, "num_attention_heads": 2}
    sizes |= {"num_hidden_layers": 2}
    torch.manual_seed(0)
    if kind == "bert":
        dropouts = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
        config = transformers.BertConfig(intermediate_size=16, **sizes, **dropouts)
        model = transformers.BertForSequenceClassification(config)
        data = [it | {"labels": it["input_ids"][0] % 2} for it in rows(5 * BATCH)]
    else:
        sizes |= {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 2}
        config = transformers.T5Config(dropout_rate=0, decoder_start_token_id=0, **sizes)
        model, data = transformers.T5ForConditionalGeneration(config), rows(5 * BATCH)
    args = {"per_device_train_batch_size": BATCH // sluice.world_size()}
    trainers = []
    for each in (Trainer, transformers.Trainer):
        trainers.append(make(each, copy.deepcopy(model), folder, args, train_dataset=data))
        trainers[-1].train()
    assert_same(*trainers)


class Branching(torch.nn.Module):
    """Few rows take the second layer, so often one rank does and another does not."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.embedding = torch.nn.Embedding(len(WORDS), 8)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2))

    def forward(self, input_ids, labels):
        hidden = self.layers[0](self.embedding(input_ids))
        if (chosen := input_ids[:, :1, None] < 8).any():
            hidden = torch.where(chosen, self.layers[1](hidden), hidden)
        return {"loss": (hidden.sum(-1) - input_ids / 32).square().mean()}


class Gathering:
    def compute_loss(self, *args, **named):
        result = super().compute_loss(*args, **named)
        assert len(self.accelerator.gather(torch.ones(1))) == self.args.world_size
        return result


class FirstRankReads(transformers.TrainerCallback):
    def read(self, args, state, control, model, **_):
        if state.is_world_process_zero:
            assert all(it.isfinite().all() for it in model.parameters())

    on_train_begin = on_step_end = on_log = on_prediction_step = on_save = on_train_end = read
    on_step_begin = on_substep_end = on_evaluate = on_epoch_end = read


def test_ranks_that_diverge_before_a_collective_do_not_hang(both):
    args = EVALUATING | SAVING | {"load_best_model_at_end": True}
    both(
        Branching(),
        args,
        mixin=Gathering,
        settings={"train.sweep": 2},
        callbacks=[FirstRankReads()],
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_computes_in_it_and_saves_fp32(oracle, folder, precision):
    plain = oracle(llama())
    with one_process():
        evaluated = make(transformers.Trainer, plain.model, plain.args.output_dir).evaluate()
    trainer = make(Trainer, llama(), folder, {precision: True, f"{precision}_full_eval": True})
    seen = set()
    trainer.model.lm_head.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    trainer.train()
    trainer.save_model()
    assert seen == {{"bf16": torch.bfloat16, "fp16": torch.float16}[precision]}
    # The oracle is in fp32, and bf16 has 8 bits.
    assert logs(trainer) == [pytest.approx(it, rel=2**-7) for it in logs(plain)]
    assert trainer.evaluate()["eval_loss"] == pytest.approx(evaluated["eval_loss"], rel=2**-7)
    assert trainer.model(rows(1)[0]["input_ids"][None]).logits.dtype == torch.float32
    saved = load_file(folder / "model.safetensors")
    torch.testing.assert_close(saved, sluice.state_dict(trainer.model), rtol=0, atol=0)


@alone
def test_an_overflow_holds_the_schedule_back(folder):
    settings = {"scaler.initial_scale": 2.0**40}
    trainer = make(Trainer, llama(), folder, {"fp16": True}, sluice_settings=settings)
    trainer.train()
    assert trainer.lr_scheduler.last_epoch == 0
    assert_close(sluice.state_dict(trainer.model), llama().state_dict())


# Saving


def test_early_stopping_keeps_and_loads_the_best(both, folder):
    def worsens_after_the_second():
        scores = iter([1, 2, 0, 0])
        return lambda _: {"score": next(scores)}

    class Scoring:
        def train(self):
            self.compute_metrics = worsens_after_the_second()
            return super().train()

    args = EVALUATING | SAVING | {"eval_steps": 1, "save_steps": 1, "max_steps": 9}
    args |= {"save_total_limit": 2, "load_best_model_at_end": True}
    trainer, plain = both(
        llama(),
        args | {"metric_for_best_model": "score"},
        mixin=Scoring,
        callbacks=[transformers.EarlyStoppingCallback(2)],
    )
    run = folder / "run"
    assert names_in(run) == names_in(plain.args.output_dir) == ["checkpoint-2", "checkpoint-4"]
    for name in names_in(run):
        state = json.loads((run / name / "trainer_state.json").read_text())
        assert state["best_model_checkpoint"] == str(run / "checkpoint-2")
        theirs = Path(plain.args.output_dir, name, "model.safetensors")
        assert_close(load_file(run / name / "model.safetensors"), load_file(theirs))

    trainer.save_model()
    assert {"checkpoint-2", "checkpoint-4", "training_args.bin"} < set(names_in(run))
    loaded = transformers.AutoModelForCausalLM.from_pretrained(run)
    assert_close(loaded.state_dict(), plain.model.state_dict())


def test_a_resumed_run_has_the_same_bits_with_dropout(folder):
    whole = make(Trainer, llama(attention_dropout=0.2), folder, SAVING | {"max_steps": 5})
    whole.train()
    expected = logs(whole)[:5], sluice.state_dict(whole.model)
    if sluice.rank() == 0:
        shutil.rmtree(folder / "checkpoint-5")
    sluice.all_gather(None)

    for start in (True, str(folder / "checkpoint-2")):
        resumed = make(Trainer, llama(attention_dropout=0.2), folder, SAVING | {"max_steps": 5})
        resumed.add_callback(events := Events())
        resumed.train(resume_from_checkpoint=start)
        assert ("on_train_begin", 4 if start is True else 2) in events.seen
        assert logs(resumed)[:5] == expected[0]
        torch.testing.assert_close(sluice.state_dict(resumed.model), expected[1], rtol=0, atol=0)
    assert names_in(folder) == ["checkpoint-2", "checkpoint-4", "checkpoint-5"]


@alone
def test_a_checkpoint_of_only_the_model_resumes_as_trainers_does(both, folder):
    args = SAVING | {"save_only_model": True}
    _, plain = both(llama(), args)
    trainers = []
    for kind, run in ((transformers.Trainer, plain.args.output_dir), (Trainer, folder / "run")):
        trainers.append(make(kind, llama(), run, args))
        trainers[-1].train(resume_from_checkpoint=f"{run}/checkpoint-2")
    assert_same(*reversed(trainers))


@alone
def test_a_checkpoint_without_sluices_state_is_refused(both, folder):
    _, plain = both(llama(), SAVING)
    trainer = make(Trainer, llama(), folder / "run")
    with pytest.raises(sluice.InputError, match=r"resume_from_checkpoint.*load the model from it"):
        trainer.train(resume_from_checkpoint=f"{plain.args.output_dir}/checkpoint-2")
    shutil.rmtree(folder / "run/checkpoint-4/sluice/checkpoints")
    with pytest.raises(sluice.InputError, match="is empty"):
        trainer.train(resume_from_checkpoint=True)


@alone
def test_a_failed_save_leaves_the_earlier_ones(folder):
    trainer = make(Trainer, llama(), folder, SAVING | {"save_total_limit": 1})
    with (
        mock.patch.object(trainer, "_save_rng_state", side_effect=[None, OSError("disk full")]),
        pytest.raises(OSError, match="disk full"),
    ):
        trainer.train()
    assert names_in(folder) == ["checkpoint-2"]

    trainer.processing_class = mock.Mock(save_pretrained=mock.Mock(side_effect=OSError("full")))
    weights = folder / "checkpoint-2/model.safetensors"
    before = weights.read_bytes()
    with pytest.raises((OSError, sluice.Error), match="full"):
        trainer.save_model(folder / "checkpoint-2")
    assert weights.read_bytes() == before


@alone
def test_saving_replaces_a_model_and_what_a_killed_save_left_and_nothing_else(folder):
    llama(attention_bias=True).save_pretrained(folder, max_shard_size="4KB")
    (folder / "notes.txt").write_text("mine")
    (folder / folders.PARTIAL).mkdir()
    (folder / folders.PARTIAL / "0").write_text("half")
    make(Trainer, llama().bfloat16(), folder).save_model()
    configs = ["config.json", "generation_config.json"]
    assert names_in(folder) == [*configs, "model.safetensors", "notes.txt", "training_args.bin"]
    assert_close(load_file(folder / "model.safetensors"), llama().bfloat16().state_dict())


def test_the_model_can_save_itself_afterwards(both, folder):
    trainer, plain = both(llama(tie_word_embeddings=True))
    trainer.model.save_pretrained(folder / "own")
    sluice.all_gather(None)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(folder / "own")
    assert_close(loaded.state_dict(), plain.model.state_dict())


def test_a_peft_model_trains_saves_and_resumes(both, folder):
    trainer, plain = both(peft.get_peft_model(llama(), lora()), SAVING)
    trainer.save_model()
    loaded = peft.PeftModel.from_pretrained(llama(), folder / "run")
    assert_close(loaded.state_dict(), plain.model.state_dict())

    resumed = make(Trainer, peft.get_peft_model(llama(), lora()), folder / "again")
    resumed.train(resume_from_checkpoint=str(folder / "run/checkpoint-2"))
    assert_close(sluice.state_dict(resumed.model), plain.model.state_dict())


# trl


@pytest.mark.parametrize(
    "args", [{}, {"packing": True, "max_length": 12, "dataloader_drop_last": True}], ids=str
)
def test_sft_is_trls(both, folder, args):
    # Packed rows do not fill the last batch of an evaluation, where ranks repeat some.
    args = args | SAVING | {"eval_packing": False} | EVALUATING
    # It counts padding, which depends on how a batch is divided.
    but = ("num_tokens",) if "packing" in args else ()
    trainer, plain = both(llama(), args, SFTTrainer, but=but)
    trainer.save_model(folder / "model")
    with one_process():
        plain.model.save_pretrained(Path(plain.args.output_dir, "model"))
    theirs = load_file(Path(plain.args.output_dir, "model/model.safetensors"))
    assert_close(load_file(folder / "model/model.safetensors"), theirs)
    assert transformers.AutoTokenizer.from_pretrained(folder / "model").eos_token == "<end>"


def test_sft_takes_a_name_and_a_peft_config(both, folder, tmp_path):
    with one_process():
        llama().save_pretrained(tmp_path / "base")
    base = str(sluice.all_gather(tmp_path)[0] / "base")
    trainer, plain = both(base, SAVING, SFTTrainer, peft_config=lora())
    trainer.save_model()
    loaded = peft.PeftModel.from_pretrained(llama(), folder / "run")
    assert_close(loaded.state_dict(), plain.model.state_dict())
    assert "trl" in (folder / "run/README.md").read_text()


@pytest.mark.parametrize("kind", [Trainer, SFTTrainer])
def test_a_model_from_sluices_from_pretrained_trains_alike(oracle, folder, tmp_path, kind):
    with one_process():
        llama().save_pretrained(tmp_path / "base")
    base = sluice.all_gather(tmp_path)[0] / "base"
    plain = oracle(llama(), EVALUATING, ORACLES[kind])
    model, _ = sluice.from_pretrained(base, {"train.device": "cpu", "optimizer.clip_norm": 0.5})
    trainer = make(kind, model, folder / "run", EVALUATING)
    trainer.train()
    assert_same(trainer, plain)


# Refusals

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
