"""Sluice's trainers against the plain ones, in one process with the same global batch."""

import copy
import itertools
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from plain_trainers import (
    BATCH,
    EVALUATING,
    ORACLES,
    SAVING,
    WORDS,
    Events,
    alone,
    assert_close,
    assert_same,
    llama,
    logs,
    lora,
    make,
    one_process,
    rows,
)
from safetensors.torch import load_file

import sluice
from sluice._module.hooks import Hooks
from sluice.transformers import Trainer
from sluice.trl import SFTTrainer

pytest_plugins = ["plain_trainers"]


def accuracy(prediction):
    guesses, labels = prediction.predictions.argmax(-1)[:, :-1], prediction.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean(), "rows": len(labels)}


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


def test_a_new_trainer_starts_with_a_new_optimizer(both, oracle, folder):
    first, plain = both(llama())
    more = {"train_dataset": rows(5 * BATCH, seed=3)}
    second = make(Trainer, first.model, folder / "second", **more)
    second.train()
    with pytest.raises(sluice.InputError, match="another trainer"):
        first.train()
    assert_same(second, oracle(plain.model, **more))


GLOBAL_LOSSES = []


class Balanced(transformers.models.llama.modeling_llama.LlamaMLP):
    def forward(self, states):
        states = super().forward(states)
        GLOBAL_LOSSES.append(states.sum())
        return states


class WithBalance(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels, **named):
        GLOBAL_LOSSES.clear()
        outputs = super().forward(input_ids=input_ids, labels=labels, **named)
        outputs.loss = outputs.loss + sum(GLOBAL_LOSSES)
        return outputs


@alone
def test_a_programs_own_layers_may_leave_a_loss_anywhere(both):
    model = WithBalance(llama().config)
    model.model.layers[0].mlp = Balanced(model.config)
    both(model)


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
