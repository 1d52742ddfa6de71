"""Evaluation from step 0 on, the best checkpoint, patience, and token accuracy."""

import re
import shutil

import pytest
import torch

import oracle
from harness import assert_same_bits, random_records, saved_state, weights_in
from oracle import FAMILIES, VOCABULARY


def counting(count, seed):
    """Records that share a start which can be learned, and go on with noise which cannot."""
    noise = random_records([12] * count, VOCABULARY, seed)
    return [{"input_ids": list(range(4, 16)) + it["input_ids"]} for it in noise]


TRAINED, HELD = counting(4, 1), counting(6, 2)


@pytest.fixture
def overfits(sluice):
    settings = {"model.path": oracle.save_model(FAMILIES["llama3"], sluice.folder / "model")}
    settings |= {"data.eval": sluice.records(HELD, "held.jsonl")["data.train"]}
    settings |= {"train.steps": 60, "train.eval_every": 2, "optimizer.lr": 1e-2}
    return sluice.with_output(settings | sluice.records(TRAINED) | {"checkpoint.keep": 1})


def best_of(run):
    return min(run.events("eval"), key=lambda event: event["loss"])


def evaluated(sluice, place):
    return float(re.search(r"loss (\S+),", sluice.tool("eval", place))[1])


def accuracy_of(folder, records):
    ids = torch.tensor([it["input_ids"] for it in records])
    with torch.no_grad():
        guesses = oracle.load_model(folder)(ids).logits.argmax(-1)
    return (guesses[:, :-1] == ids[:, 1:]).float().mean().item()


def test_a_run_ends_when_out_of_patience_and_exports_its_best(sluice, overfits):
    settings = overfits | {"train.patience": 3, "export.which": "best"}
    run = sluice.train(settings, ranks=2)
    best, last = best_of(run), run.summary["step"]
    assert 0 < best["step"] == last - 6 < 54
    assert [it["step"] for it in run.events("eval")] == list(range(0, last + 1, 2))
    assert (run.summary["status"], run.summary["best_step"]) == ("finished", best["step"])
    assert set(run.checkpoints) == {f"step-{best['step']}", f"step-{last}"}

    with torch.no_grad():
        loss = oracle.loss_of(oracle.load_model(run.output / "model"), HELD).item()
    assert loss == pytest.approx(best["loss"], abs=1e-5)
    assert best["token_accuracy"] == pytest.approx(accuracy_of(run.output / "model", HELD))
    assert run.series("token_accuracy")[best["step"]] == pytest.approx(
        accuracy_of(run.output / "model", TRAINED)
    )

    newest = run.output / f"checkpoints/step-{last}"
    for place, event in ((run.output, best), (newest, run.events("eval")[-1])):
        assert evaluated(sluice, place) == pytest.approx(event["loss"], abs=1e-5)
    assert "has finished already" in sluice.train(settings).done.stdout


@pytest.mark.long
def test_the_best_and_the_patience_outlast_resumes(sluice, overfits):
    settings = overfits | {"train.patience": 3, "export.which": "best"}
    whole = sluice.train(settings | {"output": sluice.folder / "whole"})
    best = whole.summary["best_step"]
    for step in (best, best + 3):
        sluice.train(settings | {"train.stop_after": step})
    run = sluice.train(settings)
    assert_same_bits(run, whole)
    assert run.checkpoints == whole.checkpoints

    last = sluice.train(settings | {"export.which": "last"})
    assert last.summary["exported_step"] == len(last.events("step")) == best + 6
    state = saved_state(run.output / f"checkpoints/step-{best + 6}")
    assert all(torch.equal(it, state[name, "master"]) for name, it in last.weights.items())

    shutil.rmtree(run.output / f"checkpoints/step-{best}")
    assert "export.which=last" in sluice.train(settings, status=1).done.stderr


@pytest.mark.long
def test_the_best_is_kept_by_default_and_other_rows_begin_a_new_count(sluice, overfits):
    run = sluice.train(overfits | {"train.stop_after": 40})
    assert set(run.checkpoints) == {f"step-{best_of(run)['step']}", "step-40"}
    other = sluice.records(random_records([30] * 3, VOCABULARY, 5), "other.jsonl")["data.train"]
    assert sluice.train(overfits | {"data.eval": other}).summary["best_step"] > 40


@pytest.mark.long
@pytest.mark.parametrize(
    "more", [{"checkpoint.at_end": False}, {"lora": {}, "export.merge_lora": True}]
)
def test_the_export_is_no_worse_than_the_base(sluice, overfits, more):
    own = [7, *oracle.complete_greedily(oracle.load_model(overfits["model.path"]), [7], 30)]
    overfits["data.eval"] = sluice.records([{"input_ids": own}], "own.jsonl")["data.train"]
    ruinous = {"optimizer.lr": 1, "train.steps": 4, "train.eval_every": 0.5, "export.which": "best"}
    run = sluice.train(overfits | ruinous | more)
    assert (run.summary["best_step"], len(run.events("eval"))) == (0, 3)
    assert "no step has done better" in run.done.stderr
    for place in (run.output, run.output / "model"):
        assert evaluated(sluice, place) == pytest.approx(run.events("eval")[0]["loss"], abs=1e-5)
    torch.testing.assert_close(run.weights, weights_in(overfits["model.path"]), rtol=0, atol=0)


@pytest.mark.long
def test_saves_of_the_best_displace_no_others(sluice, overfits):
    slowly = {"optimizer.lr": 1e-4, "train.steps": 30, "checkpoint.every": 10, "checkpoint.keep": 3}
    run = sluice.train(overfits | slowly)
    assert "step-28 in" in run.done.stdout
    assert run.checkpoints == ["step-10", "step-20", "step-30"]


@pytest.mark.long
def test_a_run_that_resumes_from_another_compares_with_its_start(sluice, overfits):
    first = sluice.train(overfits | {"train.stop_after": 4})
    ruinous = {"optimizer.lr": 2, "train.steps": 8, "export.which": "best"}
    ruinous |= {"checkpoint.allow_changes": ["optimizer.lr", "train.steps"]}
    ruinous |= {"checkpoint.resume": first.output, "output": sluice.folder / "second"}
    run = sluice.train(overfits | ruinous)
    assert run.summary["exported_step"] == 4
    state = saved_state(first.output / "checkpoints/step-4")
    assert all(torch.equal(it, state[name, "master"]) for name, it in run.weights.items())
