"""Steps are planned and divided by their rows' real lengths."""

import json

import pytest

import oracle
from harness import CHECKOUT, OFFLOADED, assert_same_bits, random_records
from oracle import GPT2, LLAMA, RECIPE, VOCABULARY

UNEVEN = random_records([150, 2, 3, 9, 31, 5, 12, 4, 19, 23, 8, 11, 14, 60, 7, 6, 9, 3], VOCABULARY)
UNEVEN[1]["labels"] = [-100, -100]


def passes_in(run, rank, name):
    """How often each step's sweeps ran that operation on the first layer."""
    trace = json.loads((run.output / f"trace/rank-{rank}.json").read_text())["traceEvents"]
    counts = [0]
    for event in trace:
        counts[-1] += event["name"].startswith(f"{name} layer 0 #")
        if event["name"] == "await":
            counts.append(0)
    return counts[:-1]


@pytest.mark.long_except("3-2")
@pytest.mark.parametrize("sweep", [1, 2, "auto"])
@pytest.mark.parametrize("ranks", [None, 3])
def test_any_budget_of_tokens_matches_transformers(sluice, ranks, sweep):
    """The steps differ in their count of sweeps, and some rows are longer than the budget."""
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    recipe = RECIPE | {"train.global_batch": 8}
    settings = {"model.path": folder, "train.micro_tokens": 16, "train.sweep": sweep}
    settings |= sluice.records(UNEVEN) | recipe | OFFLOADED | {"memory.activations": "host"}
    run = sluice.train(settings, ranks, chaos=1)
    oracle.assert_matches(run, oracle.train(folder, UNEVEN, recipe))


def test_a_long_row_has_a_rank_to_itself_and_keeps_its_dropout(sluice):
    settings = {"model.path": sluice.bare_model(GPT2), "model.dropout": 0.3}
    settings |= sluice.records(UNEVEN[:8]) | {"train.global_batch": 8, "train.epochs": 2}
    shared = sluice.train(settings | {"train.micro_tokens": 1, "train.trace_steps": 1}, ranks=2)
    assert [passes_in(shared, rank, "forward") for rank in (0, 1)] == [[1], [7]]
    alone = sluice.train(settings)
    assert shared.series("loss") == pytest.approx(alone.series("loss"), abs=1e-5)
    assert shared.series("grad_norm") == pytest.approx(alone.series("grad_norm"), rel=1e-5)


@pytest.fixture
def one_long(sluice):
    """Five steps of short records, but for one in the third."""
    lengths = [30, 17, 24, 21] * 5
    lengths[9] = 1500
    model = LLAMA | {"max_position_embeddings": 2048, "num_hidden_layers": 12}
    model |= {"hidden_size": 96, "intermediate_size": 512}
    settings = {"model.path": sluice.bare_model(model), "train.global_batch": 4}
    return settings | sluice.records(random_records(lengths, VOCABULARY))


def test_only_the_step_with_the_long_record_pays_for_it(sluice, one_long):
    ample = sluice.train(one_long)
    budget = ample.summary["predicted_bytes"]["device"] * 2 // 3
    run = sluice.train(one_long | {"memory.device_budget": budget, "train.trace_steps": 5})
    measures = zip(passes_in(run, 0, "recompute"), passes_in(run, 0, "swap out"), strict=True)
    assert list(map(any, measures)) == [False, False, True, False, False]
    assert run.summary["plan"]["optimizer"] == "device"
    assert run.summary["peak_bytes"]["device"] <= budget
    assert_same_bits(run, ample)


def test_the_plan_command_reads_the_data_or_says_why_not(sluice, one_long):
    planned = sluice.plan(one_long)
    summary = sluice.train(one_long).summary
    assert planned["assumptions"] == []
    for key in ("plan", "predicted_bytes", "predicted_step_seconds"):
        assert planned[key] == summary[key]

    blind = sluice.plan(one_long | {"data.train": "elsewhere.jsonl"})
    (assumption,) = blind["assumptions"]
    assert "full rows of 2,048 tokens" in assumption
    assert "elsewhere.jsonl" in assumption
    assert blind["predicted_step_seconds"] > 5 * planned["predicted_step_seconds"]


def test_the_predicted_step_waits_for_the_rank_with_a_long_record(sluice):
    def seconds(lengths, ranks):
        settings = {"model.path": CHECKOUT / "configs/models/llama-1b.json", "train.device": "cuda"}
        settings |= {"data.sequence_length": 32768, "data.pack": False}
        settings |= sluice.records(random_records(lengths, 100))
        settings |= {"train.global_batch": len(lengths)}
        return sluice.plan(settings, "--gpu=h100", f"--ranks={ranks}")["predicted_step_seconds"]

    alone = seconds([32768], ranks=1)
    assert seconds([32768] + [200] * 63, ranks=8) == pytest.approx(alone, rel=0.15)


@pytest.mark.long
def test_a_resumed_run_has_room_for_steps_that_its_first_job_did_not_plan(sluice, one_long):
    first = sluice.with_output(one_long | {"train.steps": 2, "train.micro_tokens": 1000})
    sluice.train(first)
    # With two rows a step, the long record comes in the batch that is numbered 4, as step 3.
    more = {"train.steps": 3, "train.global_batch": 2}
    run = sluice.train(first | more | {"checkpoint.allow_changes": list(more)})
    assert run.series("tokens")[2] > 1500


@pytest.mark.long
def test_evaluation_has_room_for_rows_longer_than_any_that_is_trained(sluice, one_long):
    short = sluice.records(random_records([9, 4, 12, 7], VOCABULARY, 1), "short.jsonl")
    run = sluice.train(one_long | short | {"data.eval": one_long["data.train"]})
    assert run.summary["peak_bytes"]["device"] <= run.summary["predicted_bytes"]["device"]
    assert len(run.events("eval")) == 2


@pytest.mark.long
def test_short_records_train_where_full_rows_would_not_fit(sluice, one_long):
    settings = one_long | sluice.records(UNEVEN, "short.jsonl") | {"train.micro_batch": 4}
    settings |= {"memory.device_budget": "100MiB", "data.sequence_length": 2048}
    assert "does not fit" in sluice.refusal(settings | {"data.train": "random"})
    assert sluice.train(settings).summary["peak_bytes"]["device"] <= 100 * 2**20


@pytest.mark.long
def test_what_is_evaluated_has_no_bearing_on_the_bits(sluice, one_long):
    settings = one_long | sluice.records(UNEVEN, "short.jsonl") | {"train.precision": "bf16"}
    settings |= {"train.micro_tokens": 500, "train.sweep": 1}
    evaluated = sluice.train(settings | {"data.eval": one_long["data.train"]})
    assert evaluated.series("grad_norm") == sluice.train(settings).series("grad_norm")
