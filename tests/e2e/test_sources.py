"""Several sources: their shares, their own columns, and what is said of each."""

import pytest
import torch

import objectives
import oracle
from harness import assert_same_bits, random_records
from oracle import FAMILIES, RECIPE, VOCABULARY

LONG = random_records([9] * 10, VOCABULARY, seed=1)
SHORT = random_records([4] * 14, VOCABULARY, seed=2)


def mixed(sluice, **records):
    sources = [
        {"path": str(sluice.records(some, f"{name}.jsonl")["data.train"]), "name": name}
        | {"weight": weight}
        for name, (weight, some) in records.items()
    ]
    return {"data.train": sources, "data.pack": False}


def on_llama(sluice):
    return {"model.path": oracle.save_model(FAMILIES["llama3"], sluice.folder / "model")} | RECIPE


def test_a_mixture_trains_its_shares_and_evaluates_each_source(sluice):
    held = {
        "x": random_records([7, 12, 5], VOCABULARY, 3),
        "y": random_records([6] * 5, VOCABULARY, 4),
    }
    files = {
        name: str(sluice.records(it, name + ".jsonl")["data.train"]) for name, it in held.items()
    }
    settings = on_llama(sluice) | mixed(sluice, long=(3, LONG), short=(1, SHORT))
    run = sluice.train(
        settings | {"data.shuffle": False, "data.eval": list(files.values())}, ranks=2
    )

    long, short = iter(LONG * 2), iter(SHORT)
    order = [next(source) for _ in range(6) for source in (long, long, short, long)]
    trained = oracle.train(settings["model.path"], order, RECIPE)
    oracle.assert_matches(run, trained)
    assert run.series("source_tokens") == [{"long": 27, "short": 4}] * 6
    assert run.series("epoch") == pytest.approx([step / 6 for step in range(1, 7)])
    assert "long: 10 rows, 75.0% of each step, 1.80 passes" in run.done.stdout

    first = oracle.load_model(settings["model.path"])
    for event, model in zip(run.events("eval"), (first, trained.model), strict=True):
        with torch.no_grad():
            expected = {files[name]: oracle.loss_of(model, it).item() for name, it in held.items()}
            whole = oracle.loss_of(model, held["x"] + held["y"]).item()
        assert event["source_loss"] == pytest.approx(expected, abs=1e-4)
        assert event["loss"] == pytest.approx(whole, abs=1e-4)


@pytest.mark.long
def test_a_mixture_resumes_with_the_same_bits_and_not_with_other_weights(sluice):
    settings = on_llama(sluice) | {"train.epochs": 2.5, "data.eval": 0.2}
    settings |= mixed(sluice, long=(0.1, LONG), short=(0.7, SHORT))
    stopped = sluice.with_output(settings)
    sluice.train(stopped | {"train.stop_after": 6})
    even = mixed(sluice, long=(1, LONG), short=(1, SHORT))
    assert "with weights [0.1,0.7]" in sluice.refusal(stopped | even)
    run = sluice.train(stopped)
    assert_same_bits(run, sluice.train(settings))
    assert set(run.events("eval")[-1]["source_loss"]) == {"long", "short"}


@pytest.mark.long
@pytest.mark.parametrize("loss", ["sigmoid", "kto"])
def test_preferences_reach_rows_that_the_first_epoch_leaves_out(sluice, loss):
    renamed = [
        {"q": it["prompt"], "chosen": it["chosen"], "rejected": it["rejected"]}
        for it in objectives.PAIRS[4:]
    ]
    settings = objectives.dpo_settings(sluice) | {"objective.loss": loss, "train.epochs": 3}
    settings |= mixed(sluice, few=(3, objectives.PAIRS[:4]), many=(1, renamed))
    settings["data.train"][1]["columns"] = {"prompt": "q"}
    # A model that stays its own reference has no margin, if each row has its own reference.
    run = sluice.train(settings | {"optimizer.lr": 0})
    rewards = [it for it in run.series("chosen_reward") if it is not None]
    assert rewards == pytest.approx([0] * len(rewards), abs=1e-5)
