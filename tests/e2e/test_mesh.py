"""Replicas of shards, and experts on ranks of their own."""

import re

import pytest
import torch
from safetensors.torch import load_file

import adapters
import objectives
import oracle
import quantizing
from harness import (
    CHECKOUT,
    OFFLOADED,
    assert_same_bits,
    random_records,
    saved_state,
)
from oracle import FAMILIES, MIXTURES, RECIPE, VOCABULARY

# The last step leaves most ranks with no row, and most experts with no token.
RECORDS = random_records(
    [37, 2, 3, 20, 2, 5, 31, 4, 19, 23, 8, 11, 9, 14, 6, 30, 7, 12, 2], VOCABULARY
)
STEPS = RECIPE | {"train.global_batch": 9, "train.micro_batch": 1}
TIED = FAMILIES["llama3"] | {"tie_word_embeddings": True}


def mixture(family):
    """With twelve experts, whose matrices divide among two, three, four or six ranks."""
    counts = ("num_experts", "num_local_experts", "n_routed_experts")
    sizes = {"hidden_size": 48, "intermediate_size": 16, "moe_intermediate_size": 16}
    return MIXTURES[family] | sizes | {key: 12 for key in counts if key in MIXTURES[family]}


def on(sluice, config, records=RECORDS):
    folder = oracle.save_model(config, sluice.folder / "model")
    return {"model.path": folder} | sluice.records(records) | STEPS


def mesh(shards, experts=1):
    return {"train.shard_ranks": shards, "train.expert_parallel": experts}


@pytest.mark.long_except("4-2-1")
@pytest.mark.parametrize(
    ("ranks", "shards", "sweep"), [(4, 2, 1), (4, 1, 1), (4, 1, 2), (6, 3, 1), (6, 2, 9)]
)
def test_replicas_match_transformers_in_any_placement(sluice, ranks, shards, sweep):
    settings = on(sluice, TIED) | mesh(shards) | {"train.sweep": sweep}
    run = sluice.train(settings, ranks)
    oracle.assert_matches(run, oracle.train(settings["model.path"], RECORDS, STEPS))
    assert f"{ranks // shards} replica(s) of {shards} shard(s)" in run.done.stdout
    tiers = OFFLOADED | {"memory.gradients": "nvme" if ranks == 4 else "host"}
    swapped = settings | tiers | {"memory.nvme_paths": sluice.folder / "swap"}
    assert_same_bits(sluice.train(swapped, ranks, chaos=1), run)


@pytest.mark.long_except("qwen2_moe-4-4-2")
@pytest.mark.parametrize(
    ("family", "ranks", "shards", "experts"),
    [
        ("qwen2_moe", 4, 4, 2),
        ("gpt_oss", 4, 2, 2),
        ("qwen3_moe", 4, 4, 4),
        ("glm4_moe", 6, 6, 3),
        ("mixtral", 6, 3, 3),
    ],
)
def test_experts_on_their_own_ranks_match_transformers(sluice, family, ranks, shards, experts):
    settings = on(sluice, mixture(family)) | mesh(shards, experts) | {"train.sweep": 2}
    run = sluice.train(settings, ranks)
    oracle.assert_matches(run, oracle.train(settings["model.path"], RECORDS, STEPS))
    offloaded = settings | OFFLOADED | {"memory.activations": "recompute"}
    assert_same_bits(sluice.train(offloaded, ranks, chaos=1), run)


@pytest.mark.long
def test_a_router_that_favours_one_rank_drops_no_token_and_keeps_to_the_plan(sluice):
    """Its two experts get all 1,280 tokens of each step, which is 2.5 times what a round takes."""
    config = mixture("gpt_oss") | {"num_hidden_layers": 1}
    bias = "model.layers.0.mlp.router.bias"
    folder = oracle.save_model_with(config, sluice.folder / "model", bias, slice(3, 5), 30)
    records = random_records([160] * 16, VOCABULARY)
    steps = RECIPE | {"train.global_batch": 8}
    run = sluice.train({"model.path": folder} | sluice.records(records) | steps | mesh(4, 4), 4)
    assert run.series("max_expert_load") == [6, 6]
    oracle.assert_same_steps(run, oracle.train(folder, records, steps))
    assert run.summary["peak_bytes"]["device"] <= run.summary["predicted_bytes"]["device"]


@pytest.mark.long
def test_adapters_on_packed_experts_that_are_divided_match_peft(sluice):
    config = quantizing.GPT_OSS | {"num_local_experts": 4}
    _, packed, expanded = quantizing.save(config, sluice.folder, quantizing.mxfp4)
    settings = sluice.records(RECORDS) | STEPS | {"lora.rank": 3}
    start = adapters.untrained(sluice, settings | {"model.path": expanded})
    settings |= {"model.path": packed, "train.sequence_parallel": 2} | mesh(2, 2)
    run = sluice.train(settings | {"checkpoint.every": 2}, 4)
    adapters.assert_matches(run, oracle.train_model(start, RECORDS, STEPS))
    # The replicas have identified the base as one rank does.
    sluice.tool("export", run.output, "merged", "--merge-lora")


@pytest.mark.long
@pytest.mark.parametrize("shards", [2, 4])
def test_grpo_with_divided_experts_matches_pytorch(sluice, shards):
    settings = objectives.grpo_settings(sluice, mixture("qwen3_moe") | {"vocab_size": 256})
    run = sluice.train(settings | mesh(shards, 2), 4)
    method = objectives.Grpo(oracle.load_model(settings["model.path"]), settings)
    oracle.assert_same_steps(run, method.train(objectives.logged_rollouts(sluice)))


@pytest.mark.long
def test_a_checkpoint_moves_between_meshes_and_replicas_share_its_writing(sluice):
    steps = STEPS | {"train.global_batch": 4}
    settings = sluice.with_output(on(sluice, mixture("qwen3_moe")) | steps)
    journey = [(4, mesh(2)), (6, mesh(6, 3)), (4, mesh(1)), (4, mesh(2, 2))]
    for step, (ranks, changes) in enumerate(journey, 1):
        run = sluice.train(settings | changes | {"train.stop_after": step}, ranks)
        checkpoint = run.output / f"checkpoints/step-{step}"
        files = [load_file(checkpoint / f"rank-{rank}.safetensors") for rank in range(ranks)]
        counts = [sum(tensor.numel() for tensor in file.values()) for file in files]
        assert min(counts) > 0
        assert sum(counts) < 1.1 * sum(it.numel() for it in saved_state(checkpoint).values())
    run = sluice.train(settings)
    oracle.assert_matches(run, oracle.train(settings["model.path"], RECORDS, steps))


@pytest.mark.long
def test_a_resumed_run_keeps_its_mesh_and_its_bits(sluice):
    settings = on(sluice, TIED) | {"optimizer.state": "int8", "train.precision": "bf16"}
    stopped = sluice.with_output(settings)
    sluice.train(stopped | mesh(1) | {"train.stop_after": 1}, 2)
    resumed = sluice.train(stopped, 2)
    assert resumed.summary["plan"]["shard_ranks"] == 1
    unbroken = sluice.train(settings | mesh(1), 2)
    torch.testing.assert_close(resumed.weights, unbroken.weights, rtol=0, atol=0)


@pytest.mark.long
def test_a_run_is_evaluated_on_ranks_that_its_groups_do_not_divide(sluice):
    settings = on(sluice, mixture("qwen3_moe")) | mesh(2, 2) | {"train.sequence_parallel": 2}
    run = sluice.train(settings | {"data.eval": 0.2}, 2)
    loss = re.search(r"^loss ([\d.]+)", sluice.tool("eval", run.output), re.MULTILINE)[1]
    assert float(loss) == pytest.approx(run.events("eval")[-1]["loss"], abs=1e-5)
    assert "must divide" in sluice.tool("eval", run.output, "train.expert_parallel=2", status=2)


@pytest.mark.long
def test_ranks_that_share_rows_generate_with_all_of_the_sinks(sluice):
    settings = on(sluice, mixture("gpt_oss") | {"vocab_size": 256}) | {"train.steps": 1}
    settings |= {"model.tokenizer": "bytes", "samples.prompts": ["Sluice", "a"]}
    settings |= {"samples.max_new_tokens": 9}
    shared = sluice.train(settings | {"train.sequence_parallel": 2}, 2)
    assert shared.events("sample") == sluice.train(settings).events("sample") != []


@pytest.mark.long
def test_replicas_of_transformers_own_layers(sluice):
    settings = on(sluice, TIED) | mesh(1) | {"model.implementation": "transformers"}
    run = sluice.train(settings | {"train.sweep": 2}, 2)
    oracle.assert_matches(run, oracle.train(settings["model.path"], RECORDS, STEPS))


@pytest.mark.parametrize(
    ("config", "changes", "words"),
    [
        (TIED, mesh(4), "expected one of 1, 2, 3, 6"),
        (TIED, mesh(6, 2), "has no experts"),
        (mixture("olmoe"), mesh(6, 4), "both the 6 rank(s) and the model's 12 experts"),
        (mixture("olmoe"), mesh(3, 2), "expected one of 2, 6"),
        (MIXTURES["glm4_moe"], mesh(6, 2), "do not divide"),
    ],
)
def test_a_mesh_that_cannot_be_is_refused(sluice, config, changes, words):
    settings = {"model.path": sluice.bare_model(config), "data.train": "random"} | changes
    done = sluice.call(sluice.command("plan", settings, flags=["--ranks=6"]))
    assert done.returncode == 2
    assert words in done.stderr


@pytest.mark.long
@pytest.mark.parametrize("deterministic", [False, True])
def test_experts_that_cannot_be_cut_for_all_ranks_get_replicas(sluice, deterministic):
    config = mixture("qwen3_moe") | {"num_experts": 4, "hidden_size": 32}
    settings = on(sluice, config) | {"train.expert_parallel": 2}
    run = sluice.train(settings | {"train.deterministic": deterministic}, 6)
    assert run.summary["plan"]["shard_ranks"] == 2
    oracle.assert_matches(run, oracle.train(settings["model.path"], RECORDS, STEPS))


def plan_on(sluice, model, gpu, ranks, nodes, changes=None):
    settings = {"model.path": CHECKOUT / f"configs/models/{model}.json", "train.device": "cuda"}
    settings |= {"data.sequence_length": 2048, "train.global_batch": 16 * ranks} | (changes or {})
    return sluice.plan(settings, f"--gpu={gpu}", f"--ranks={ranks}", f"--nodes={nodes}")


def test_cards_on_pcie_get_one_long_sweep(sluice):
    changes = {"memory.device_budget": "21GiB"}
    assert plan_on(sluice, "llama-3b", "rtx4090", 8, 1, changes)["plan"]["sweeps"] == 1
    assert plan_on(sluice, "llama-3b", "h100", 8, 1, changes)["plan"]["sweeps"] > 1


def test_a_model_that_fits_a_node_is_replicated_across_them(sluice):
    chosen = plan_on(sluice, "llama-8b", "h100", 64, 8)
    flat = plan_on(sluice, "llama-8b", "h100", 64, 8, mesh(64))
    assert chosen["plan"]["shard_ranks"] == 8
    assert chosen["predicted_step_seconds"] < flat["predicted_step_seconds"]
    # A reduce-scatter and a gather of its fp32 shard among eight replicas.
    assert chosen["network_bytes"] == pytest.approx(2 * 7 / 8 * chosen["parameters"] / 8 * 4, 1e-3)


def test_tokens_stay_on_their_node_when_a_copy_spans_several(sluice):
    def crossing(experts, rows):
        changes = mesh(16, experts) | {"train.global_batch": rows, "train.sweep": 64}
        return plan_on(sluice, "qwen3-30b-a3b", "h100", 16, 2, changes)

    assert crossing(8, 256)["network_bytes"] == crossing(8, 32)["network_bytes"]
    assert crossing(16, 256)["limit"] == "the all-to-alls"


def test_whole_experts_are_offered_where_divided_ones_do_not_fit(sluice):
    model = f"model.path={CHECKOUT}/configs/models/gpt-oss-120b.json"
    machine = ["--gpu=h100", "--ranks=56", "--nodes=7"]
    said = sluice.tool("plan", model, *machine, "train.expert_parallel=8", status=2)
    assert "train.expert_parallel=1 (" in said


@pytest.mark.parametrize(("rows", "words"), [(8, "4 of the 12 ranks get no row"), (12, None)])
def test_ranks_that_never_get_a_row_are_counted(sluice, rows, words):
    settings = {"model.path": sluice.bare_model(TIED), "data.train": "random"}
    command = sluice.command("plan", settings | {"train.global_batch": rows}, flags=["--ranks=12"])
    said = sluice.call(command).stderr
    assert words in said if words else said == ""
