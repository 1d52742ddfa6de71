"""DPO trains as plain PyTorch does."""

import csv
import itertools
import json
import math
import re
import shutil

import peft
import pytest
import torch

import oracle
from harness import OFFLOADED, assert_same_bits
from objectives import PAIRS, Dpo, assert_same_figures, dpo_settings, in_batches

BATCHES = in_batches(PAIRS, 4)  # the last leaves ranks with no pair
MIXUP = {"objective.mixup_alpha": 0.4, "objective.mixup_every": 2}


@pytest.mark.long_except("mixup")
@pytest.mark.parametrize(
    ("changes", "ranks"),
    [
        ({}, None),
        ({"objective.beta": 0.3, "objective.label_smoothing": 0.2, "train.micro_batch": 1}, 3),
        ({"objective.loss": "ipo", "objective.beta": 0.5}, None),
        ({"train.sequence_parallel": 2} | OFFLOADED, 2),
        (MIXUP | OFFLOADED, 2),
    ],
    ids=["sigmoid", "smoothed", "ipo", "shared-rows", "mixup"],
)
def test_steps_match_pytorch(sluice, changes, ranks):
    settings = dpo_settings(sluice) | changes
    run = sluice.train(settings, ranks)
    method = Dpo(oracle.load_model(settings["model.path"]), settings)
    oracle.assert_matches(run, method.train(BATCHES))
    assert_same_figures(run, method)
    assert run.series("margin")[0] == 0
    if "objective.loss" not in changes:
        assert run.series("loss")[0] == pytest.approx(math.log(2), abs=1e-12)
    has_second_model = re.search(r"^ +reference +\S", run.done.stdout, re.MULTILINE)
    assert bool(has_second_model) == ("objective.mixup_alpha" in changes)


@pytest.mark.long
def test_lora_matches_peft(sluice):
    settings = dpo_settings(sluice) | {"lora.rank": 3}
    start = sluice.train(settings | {"optimizer.lr": 0, "train.steps": 1})
    base = oracle.load_model(settings["model.path"])
    model = peft.PeftModel.from_pretrained(base, start.output / "model", is_trainable=True)
    run = sluice.train(settings | OFFLOADED, ranks=2)
    oracle.assert_same_steps(run, Dpo(model, settings).train(BATCHES))
    expected = peft.get_peft_model_state_dict(model)
    torch.testing.assert_close(run.weights, expected, rtol=0, atol=2e-5)


@pytest.mark.long
def test_evaluation_compares_with_the_first_model(sluice):
    settings = dpo_settings(sluice)
    held_out = [pair | {"prompt": "new"} for pair in PAIRS[:5]]
    settings |= {"data.eval": sluice.records(held_out, "eval.jsonl")["data.train"]}
    run = sluice.train(settings)
    method = Dpo(oracle.load_model(settings["model.path"]), settings)
    method.model = oracle.load_model(run.output / "model")
    expected = {name: value.item() for name, value in method.figures_of(held_out).items()}
    first, last = run.events("eval")
    assert (first["step"], first["margin"], last["step"]) == (0, 0, 6)
    assert {name: last[name] for name in expected} == pytest.approx(expected, abs=1e-5)

    shutil.rmtree(run.output / "reference")
    printed = sluice.call(sluice.command("eval", settings | {"output": run.output})).stdout
    assert float(re.search(r"margin (\S+),", printed)[1]) == pytest.approx(
        expected["margin"], abs=1e-5
    )

    # What a kill during the last evaluation leaves.
    evaluations, log = run.events("eval"), run.output / "metrics.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:-1]))
    (run.output / "summary.json").unlink()
    shutil.rmtree(run.output / "model")
    assert sluice.train(settings | {"output": run.output}).events("eval") == evaluations


@pytest.mark.long
def test_the_reference_pass_goes_on_over_several_jobs(sluice):
    settings = dpo_settings(sluice)
    broken = sluice.with_output(settings)
    for left in (6, 5):
        run = sluice.train(broken | {"train.max_time": "0.1s"}, status=75)
        assert f"for {left} batch(es)" in run.done.stdout
        assert run.checkpoints == ["step-0"]
    assert_same_bits(sluice.train(broken), sluice.train(settings))


@pytest.mark.long_except("plain")
@pytest.mark.parametrize(
    "changes",
    [{}, {"objective.mixup_alpha": 0.5, "train.precision": "bf16"}, {"lora.rank": 3}],
    ids=["plain", "mixed-each-epoch", "lora"],
)
def test_resuming_and_offloading_keep_the_bits(sluice, changes):
    settings = dpo_settings(sluice) | changes | {"train.epochs": 3, "train.global_batch": 8}
    unbroken = sluice.train(settings)
    on_disk = dict.fromkeys(OFFLOADED, "nvme") | {"memory.nvme_paths": sluice.folder / "swap"}
    broken = sluice.with_output(settings)
    sluice.train(broken | {"train.stop_after": 1})
    kept = sluice.train(broken | on_disk | {"train.stop_after": 4}, chaos=1)
    assert "Computing the reference" not in kept.done.stdout
    for table in kept.output.glob("reference/*"):
        table.write_bytes(table.read_bytes()[::-1])
    assert_same_bits(sluice.train(broken | OFFLOADED, chaos=2), unbroken)


@pytest.mark.long
def test_an_overlong_pair_is_dropped_or_cut_whole(sluice):
    long = PAIRS[0] | {"rejected": "x" * 70}
    settings = dpo_settings(sluice) | sluice.records([long, *PAIRS]) | {"train.global_batch": 22}

    def length(pair, side):
        return min(len(pair["prompt"] + pair[side]), 64)

    for overlong, pairs in [("drop", PAIRS), ("truncate", [long, *PAIRS])]:
        run = sluice.train(settings | {"data.overlong": overlong})
        assert "1 of 22 records" in run.done.stdout + run.done.stderr
        expected = sum(length(pair, side) for pair in pairs for side in ("chosen", "rejected"))
        assert run.series("tokens") == [expected]


@pytest.mark.long
def test_a_pair_that_differs_only_past_the_cut_is_dropped(sluice):
    alike = PAIRS[0] | {"chosen": "x" * 70 + "a", "rejected": "x" * 70 + "b"}
    settings = dpo_settings(sluice) | {"train.global_batch": 22, "data.overlong": "truncate"}
    without = sluice.train(settings | sluice.records(PAIRS))
    run = sluice.train(settings | sluice.records([alike, *PAIRS], "more.jsonl"))
    assert run.series("tokens") == without.series("tokens")


def chat(*texts):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


@pytest.mark.long_except("pairs.jsonl")
@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.csv"])
def test_whole_chats_are_trained_from_where_they_differ(sluice, name):
    pair = {"chosen": chat("q", "a", "r", "B", "s", "c"), "rejected": chat("q", "a", "r", "D")}
    pair["messages"] = pair["chosen"]
    records = [pair | {"rejected": pair["chosen"]}] + [pair] * 10
    settings = dpo_settings(sluice) | sluice.records(records, name)
    if name.endswith("csv"):
        with settings["data.train"].open("w") as file:
            rows = [list(map(json.dumps, record.values())) for record in records]
            csv.writer(file).writerows([list(pair), *rows])
    done = sluice.call(sluice.command("prepare", settings, flags=["--show=1", "--json"]))
    assert "has the same chosen and rejected answer" in done.stderr
    sides = list(map(json.loads, done.stdout.splitlines()))
    assert [bytes(side["input_ids"]) for side in sides] == [b"qarBsc", b"qarD"]
    assert [bytes(it for it in side["labels"] if it > 0) for side in sides] == [b"Bc", b"D"]


@pytest.mark.long
def test_kto_reads_each_spelling_of_a_verdict_and_trains_the_last_answer(sluice):
    records = [
        {"messages": chat("q", "a", "r", "B"), "label": False},
        {"messages": chat("s", "C"), "kto_tag": 1},
        {"messages": chat("t", "D"), "label": "0"},
    ]
    settings = dpo_settings(sluice) | sluice.records(records) | {"objective.loss": "kto"}
    done = sluice.call(sluice.command("prepare", settings, flags=["--show=9", "--json"]))
    shown = [
        (bytes(it for it in line["labels"] if it > 0), line["answer"])
        for line in map(json.loads, done.stdout.splitlines())
    ]
    assert shown == [(b"B", "bad"), (b"C", "good"), (b"D", "bad")]
    unlabelled = sluice.records([*records, {"messages": chat("u", "E")}])
    assert re.search("line 4 .* has no label", sluice.refusal(settings | unlabelled))


@pytest.mark.long
def test_kto_holds_pairs_out_whole_and_may_then_be_evaluated_on_longer_ones(sluice):
    settings = dpo_settings(sluice) | {"objective.loss": "kto", "data.sequence_length": "auto"}
    settings = sluice.with_output(settings | {"train.global_batch": 64, "train.steps": 2})
    run = sluice.train(settings | {"data.eval": 0.15, "train.stop_after": 1})
    assert "Evaluation: 6 rows" in run.done.stdout
    lengths = [len(2 * it["prompt"] + it["chosen"] + it["rejected"]) for it in PAIRS]
    assert sum(lengths) - run.series("tokens")[0] in map(sum, itertools.combinations(lengths, 3))
    longer = sluice.records([PAIRS[0] | {"chosen": "x" * 100}], "longer.jsonl")["data.train"]
    sluice.train(settings | {"data.eval": longer, "checkpoint.allow_changes": "data.train"})


@pytest.mark.long
@pytest.mark.parametrize("loss", ["kto", "orpo"])
def test_an_evaluation_gives_what_a_step_on_the_same_rows_does(sluice, loss):
    settings = dpo_settings(sluice) | sluice.records(PAIRS[:3]) | {"objective.loss": loss}
    settings |= {"train.global_batch": 6, "train.steps": 5, "train.eval_every": 1}
    run = sluice.train(settings | {"data.eval": settings["data.train"]})
    for evaluation, step in zip(run.events("eval"), run.events("step"), strict=False):
        del evaluation["event"], evaluation["step"], evaluation["data"]
        assert evaluation == pytest.approx({key: step[key] for key in evaluation}, abs=1e-6)
    assert run.series("margin")[-1] > run.series("margin")[0] + 0.01


@pytest.mark.long
def test_the_rate_is_lower_by_default_and_no_other_objectives_run_is_resumed(sluice):
    settings = dpo_settings(sluice) | {"schedule.type": "constant", "schedule.warmup_steps": 0}
    del settings["optimizer.lr"]
    tuned = sluice.train(settings | {"objective.type": "lm", "train.steps": 1})
    assert tuned.series("lr") == [1e-5]
    assert sluice.train(settings | {"train.steps": 1}).series("lr") == [1e-6]
    changes = ["objective.type", "optimizer.lr", "train.steps", "data.train"]
    seeded = {"checkpoint.resume": tuned.output, "checkpoint.allow_changes": changes}
    assert "give it as model.path" in sluice.refusal(settings | seeded)


@pytest.mark.long
def test_bad_input_is_refused(sluice):
    settings = dpo_settings(sluice)
    chats = sluice.records([{"prompt": "a", "completion": "b"}], "chats.jsonl")
    for change, words in [
        (chats, "chosen and rejected"),
        ({"objective.beta": 0}, "DPO needs it above 0"),
        ({"objective.loss": "ipo", "objective.label_smoothing": 0.1}, "the ipo loss has none"),
        (MIXUP | {"lora.rank": 2}, "the frozen base"),
        ({"data.pack": True}, "data.pack"),
    ]:
        assert words in sluice.refusal(settings | change)
