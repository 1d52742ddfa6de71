"""`sluice train` on transformers' own layers. tests/module has the sweep over all model types."""

import pytest
import torch

import adapters
import objectives
import oracle
from harness import OFFLOADED, assert_same_bits, completions, random_records, weights_in
from oracle import FAMILIES, LLAMA, RECIPE, VOCABULARY
from tiny_models import tiny_config

# The last step leaves two of three ranks with no row.
RECORDS = random_records([60, 2, 3, 57, 2, 5, 31, 4, 19, 23, 8, 11, 14], VOCABULARY)
FORCED = {"model.implementation": "transformers"}
NEW_MODELS = ["qwen3_5_text", "qwen3_5_moe_text", "gemma4_text", "nemotron_h"]


def saved(sluice, kind, **more):
    config = tiny_config(kind, **more).to_dict()
    return oracle.save_model(config, sluice.folder / "model")


def on_records(sluice, folder):
    return {"model.path": folder, "data.sequence_length": 64} | sluice.records(RECORDS) | RECIPE


@pytest.mark.long_except("qwen3_5_text")
@pytest.mark.parametrize("kind", NEW_MODELS)
def test_a_model_that_is_not_built_in_matches_transformers(sluice, kind):
    folder = saved(sluice, kind)
    run = sluice.train(on_records(sluice, folder))
    assert "of transformers' own layers" in run.done.stdout
    assert run.summary["implementation"] == "transformers"
    oracle.assert_matches(run, oracle.train(folder, RECORDS, RECIPE))


@pytest.mark.long
@pytest.mark.parametrize(("kind", "tier"), list(zip(NEW_MODELS, ["host", "nvme"] * 2, strict=True)))
def test_three_ranks_that_offload_match_transformers(sluice, kind, tier):
    folder = saved(sluice, kind)
    settings = on_records(sluice, folder) | dict.fromkeys([*OFFLOADED, "memory.activations"], tier)
    settings |= {
        "memory.nvme_paths": sluice.folder / "swap",
        "train.micro_tokens": 16,
        "train.sweep": 2,
    }
    run = sluice.train(settings, ranks=3, chaos=1)
    oracle.assert_matches(run, oracle.train(folder, RECORDS, RECIPE))


@pytest.mark.long
def test_packed_records_do_not_see_each_other_in_recurrent_layers(sluice):
    folder = saved(sluice, "qwen3_5_text")
    records = RECORDS[4:]
    settings = on_records(sluice, folder) | sluice.records(records) | {"data.pack": True}
    run = sluice.train(settings | {"train.global_batch": 16})
    assert "-> 2 rows" in run.done.stdout
    oracle.assert_same_steps(
        run, oracle.train(folder, records, RECIPE | {"train.global_batch": 16})
    )


@pytest.mark.long
@pytest.mark.parametrize(
    "lora", [{}, {"lora.rank": 3, "lora.train_tokens": [7, 9]}], ids=["all", "lora"]
)
def test_a_llama_run_moves_between_the_implementations(sluice, lora):
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    settings = on_records(sluice, folder) | lora
    unbroken = sluice.train(settings)
    settings = sluice.with_output(settings)
    sluice.train(settings | {"train.stop_after": 1})
    sluice.train(settings | {"train.stop_after": 3} | FORCED, ranks=2)
    run = sluice.train(settings)
    assert run.summary["implementation"] == "native"
    assert run.series("loss") == pytest.approx(unbroken.series("loss"), abs=1e-5)
    torch.testing.assert_close(run.weights, unbroken.weights, rtol=0, atol=2e-5)


@pytest.mark.long
def test_a_run_with_dropout_resumes_with_the_same_bits_and_its_checkpoint_is_a_model(sluice):
    settings = on_records(sluice, saved(sluice, "nemotron_h")) | {
        "model.dropout": 0.2,
        "data.eval": 0.2,
    }
    unbroken = sluice.train(settings)
    settings = sluice.with_output(settings)
    sluice.train(settings | {"train.stop_after": 2})
    run = sluice.train(settings | OFFLOADED | {"memory.activations": "recompute"})
    assert_same_bits(run, unbroken)

    sluice.tool("export", run.output, "exported")
    torch.testing.assert_close(weights_in(sluice.folder / "exported"), run.weights, rtol=0, atol=0)
    evaluated = sluice.call(sluice.command("eval", settings))
    assert f"loss {run.events('eval')[-1]['loss']:.6f}" in evaluated.stdout, evaluated.stderr


@pytest.mark.long
@pytest.mark.parametrize("kind", ["qwen3_next", "deepseek_v3", "falcon", "falcon_h1", "openai-gpt"])
def test_lora_matches_peft_and_merges_as_peft_does(sluice, kind):
    base = saved(sluice, kind)
    settings = on_records(sluice, base) | {"lora.rank": 3}
    adapters.assert_trains_and_merges(sluice, settings, RECORDS, OFFLOADED)


@pytest.mark.long
def test_a_model_with_a_tower_keeps_it_unchanged(sluice):
    folder = oracle.save_model(FAMILIES["gemma3"], sluice.folder / "model")
    run = sluice.train(on_records(sluice, folder) | FORCED)
    oracle.assert_matches(run, oracle.train(folder, RECORDS, RECIPE))
    assert run.weights.keys() == weights_in(folder).keys()


@pytest.mark.long
def test_dpo_matches_pytorch(sluice):
    settings = objectives.dpo_settings(sluice, oracle.resized(FAMILIES["granite"], vocab_size=256))
    run = sluice.train(settings | FORCED, ranks=2)
    method = objectives.Dpo(oracle.load_model(settings["model.path"]), settings)
    oracle.assert_matches(run, method.train(objectives.in_batches(objectives.PAIRS, 4)))
    objectives.assert_same_figures(run, method)


@pytest.mark.long
def test_grpo_matches_pytorch(sluice):
    settings = objectives.grpo_settings(sluice, oracle.resized(FAMILIES["gemma2"], vocab_size=256))
    settings |= OFFLOADED | {"schedule.warmup_steps": 0}
    run = sluice.train(settings | FORCED)
    method = objectives.Grpo(oracle.load_model(settings["model.path"]), settings)
    trained = method.train(objectives.logged_rollouts(sluice))
    assert max(trained.norms) > 0
    oracle.assert_matches(run, trained)
    objectives.assert_same_figures(run, method)


@pytest.mark.long
@pytest.mark.parametrize("kind", ["qwen3_5_text", "gemma4_text", "mamba"])
def test_generate_gives_transformers_greedy_tokens(sluice, kind):
    folder = saved(sluice, kind)
    oracle.forbid_repeats(folder)
    prompts = [record["input_ids"] for record in RECORDS[5:8]]
    done = sluice.generate(folder, prompts, "--max-tokens", 9, "memory.weights=host", ranks=2)
    model = oracle.load_model(folder).eval()
    assert completions(done) == [oracle.complete_greedily(model, it, 9) for it in prompts]


@pytest.mark.long
def test_random_weights_depend_on_the_seed_and_not_on_the_ranks(sluice):
    config = sluice.bare_model(tiny_config("qwen3_5_moe_text").to_dict())
    settings = on_records(sluice, config) | {"optimizer.lr": 0, "train.steps": 1}
    alone, shared = sluice.train(settings), sluice.train(settings, ranks=2)
    torch.testing.assert_close(alone.weights, shared.weights, rtol=0, atol=0)
    assert alone.weights["lm_head.weight"].std() == pytest.approx(0.1, rel=0.1)
    assert sluice.train(settings | {"train.seed": 1}).series("loss") != alone.series("loss")


def test_plan_counts_transformers_parameters(sluice):
    config = tiny_config("gemma4_text").to_dict()
    plan = sluice.plan({"model.path": sluice.bare_model(config), "data.train": "random"})
    assert plan["implementation"] == "transformers"
    assert plan["parameters"] == oracle.new_model(config).num_parameters()


@pytest.mark.long_except("*native*")
@pytest.mark.parametrize(
    ("config", "settings", "message"),
    [
        ({"model_type": "opt"}, {"model.implementation": "native"}, "has no native implementation"),
        ({"model_type": "homemade", "auto_map": {}}, {}, "Sluice never runs"),
        ({"model_type": "t5"}, {}, "not a causal language model"),
        (LLAMA, FORCED | {"train.precision": "fp8"}, "fp8 needs Sluice's native layers"),
        (
            LLAMA | {"model_type": "bert", "initializer_range": 0.02},
            {"train.precision": "bf16"},
            "depends on later tokens",
        ),
    ],
)
def test_what_cannot_be_trained_is_refused_by_name(sluice, config, settings, message):
    settings = settings | {"model.path": sluice.bare_model(config), "data.train": "random"}
    assert message in sluice.refusal(settings)
