"""The trainers' checkpoints and saved models."""

import json
import shutil
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import transformers
from plain_trainers import (
    EVALUATING,
    SAVING,
    Events,
    alone,
    assert_close,
    assert_same,
    llama,
    logs,
    lora,
    make,
    names_in,
)
from safetensors.torch import load_file

import sluice
from sluice._trainer import folders
from sluice.transformers import Trainer

pytest_plugins = ["plain_trainers"]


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


def test_a_scheduler_that_cannot_be_saved_is_refused_before_the_first_step(folder):
    model = llama()
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scheduler.source = folder
    trainer = make(Trainer, model, folder, SAVING, optimizers=(optimizer, scheduler))
    with pytest.raises(sluice.InputError, match="could run code"):
        trainer.train()
    assert trainer.state.global_step == 0
