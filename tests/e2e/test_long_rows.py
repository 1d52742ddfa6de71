"""Sequence parallelism and the tiled MLP change a run only by rounding."""

import pytest
import torch

import oracle
from harness import OFFLOADED, assert_same_bits, random_records
from oracle import FAMILIES, GPT2, RECIPE, VOCABULARY

# With rows shorter than a team, and a last step that leaves a team with none.
RECORDS = random_records([150, 2, 3, 97, 2, 5, 31, 4, 19, 23, 8, 11, 2], VOCABULARY)
HEADS = {"num_attention_heads": 12, "head_dim": 4}


@pytest.mark.long_except("accumulating")
@pytest.mark.parametrize(
    ("config", "ranks", "degree", "changes"),
    [
        (GPT2 | {"n_embd": 36, "n_head": 4}, 4, 2, {}),
        (FAMILIES["qwen3"], 2, 2, OFFLOADED | {"train.micro_batch": 1, "train.sweep": 2}),
        (FAMILIES["mistral"] | HEADS, 4, 4, {"memory.activations": "recompute"}),
        (FAMILIES["llama3"] | HEADS | {"num_key_value_heads": 3}, 4, 4, {"train.micro_batch": 1}),
    ],
    ids=["two-teams", "accumulating", "two-key-heads", "three-key-heads"],
)
def test_teams_match_transformers(sluice, config, ranks, degree, changes):
    folder = oracle.save_model(config, sluice.folder / "model")
    settings = {"model.path": folder, "train.sequence_parallel": degree} | RECIPE | changes
    run = sluice.train(settings | sluice.records(RECORDS), ranks)
    oracle.assert_matches(run, oracle.train(folder, RECORDS, RECIPE))


def assert_same_to_rounding(run, reference):
    assert run.series("tokens") == reference.series("tokens")
    assert run.series("loss") == pytest.approx(reference.series("loss"), abs=1e-5)
    assert run.series("grad_norm") == pytest.approx(reference.series("grad_norm"), rel=1e-4)
    torch.testing.assert_close(run.weights, reference.weights, rtol=0, atol=2e-5)


@pytest.mark.long
def test_degrees_agree_on_packed_rows_with_dropout_and_across_a_resume(sluice):
    folder = oracle.save_model(GPT2 | {"n_embd": 36, "n_head": 4}, sluice.folder / "model")
    settings = {"model.path": folder, "model.dropout": 0.2} | RECIPE | sluice.records(RECORDS * 3)
    settings |= {"data.pack": True, "data.sequence_length": 151, "data.eval": 0.2}
    settings |= {"train.global_batch": 2}
    alone = sluice.train(settings)
    shared = sluice.with_output(settings)
    sluice.train(shared | {"train.sequence_parallel": 2, "train.stop_after": 3}, ranks=2)
    run = sluice.train(shared | {"train.sequence_parallel": 4}, ranks=4)
    assert_same_to_rounding(run, alone)
    assert run.events("eval") == [pytest.approx(it, abs=1e-5) for it in alone.events("eval")]


@pytest.mark.long
def test_placement_keeps_a_teams_bits(sluice):
    settings = {"model.path": sluice.bare_model(FAMILIES["qwen3"]), "train.sequence_parallel": 2}
    settings |= RECIPE | sluice.records(RECORDS) | {"train.micro_batch": 1, "train.sweep": 2}
    on_disk = dict.fromkeys([*OFFLOADED, "memory.activations"], "nvme")
    on_disk |= {"memory.nvme_paths": sluice.folder / "swap"}
    assert_same_bits(sluice.train(settings | on_disk, 4, chaos=1), sluice.train(settings, 4))


@pytest.mark.long
def test_an_impossible_degree_is_refused_with_the_valid_ones(sluice):
    settings = {"model.path": sluice.bare_model(FAMILIES["qwen3"]), "data.train": "random"}
    message = sluice.refusal(settings | {"train.sequence_parallel": 4}, ranks=4)
    assert "6 heads; expected one of 1, 2\n" in message


@pytest.mark.long_except("llama2")
@pytest.mark.parametrize("family", ["gpt2", "llama2"])
def test_a_tiled_mlp_matches_transformers(sluice, family):
    limit = "n_positions" if family == "gpt2" else "max_position_embeddings"
    folder = oracle.save_model(FAMILIES[family] | {limit: 4100}, sluice.folder / "model")
    records = random_records([1100, 1030], VOCABULARY)
    recipe = RECIPE | {"train.global_batch": 1, "schedule.warmup_steps": 0}
    settings = {"model.path": folder, "data.sequence_length": 4100} | sluice.records(records)
    oracle.assert_matches(sluice.train(settings | recipe), oracle.train(folder, records, recipe))


@pytest.mark.long
def test_tiles_keep_an_adapters_dropout_and_save_memory(sluice):
    config = FAMILIES["llama3"] | {"max_position_embeddings": 4100, "intermediate_size": 1024}
    settings = {"model.path": sluice.bare_model(config), "lora.rank": 3, "lora.dropout": 0.3}
    settings |= sluice.records(random_records([2500] * 2, VOCABULARY)) | RECIPE
    settings |= {"train.global_batch": 1, "schedule.warmup_steps": 0}
    whole, tiled = (sluice.train(settings | {"data.sequence_length": it}) for it in (4096, 4100))
    assert_same_to_rounding(tiled, whole)
    assert tiled.summary["peak_bytes"]["device"] < whole.summary["peak_bytes"]["device"] / 2


def test_one_long_row_among_short_ones_tiles_none_unless_memory_is_short(sluice):
    config = FAMILIES["llama3"] | {"max_position_embeddings": 5000, "intermediate_size": 1024}
    settings = {"model.path": sluice.bare_model(config), "data.sequence_length": 5000}
    settings |= sluice.records(random_records([4500] + [50] * 39, VOCABULARY))
    ample, short = (
        sluice.plan(settings | {"memory.device_budget": it}) for it in ("900MiB", "300MiB")
    )
    assert ample["plan"]["activations"] == short["plan"]["activations"] == "keep"
    assert ample["predicted_step_seconds"] < short["predicted_step_seconds"]
