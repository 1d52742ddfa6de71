"""Each family works with every feature, and its config is read as transformers reads it.

Plain training is in test_parity.py, generation in test_generate.py and fp8 in test_fp8.py.
"""

import json

import pytest

import adapters
import objectives
import oracle
from harness import OFFLOADED, random_records
from oracle import FAMILIES, LLAMA, RECIPE, SMALL_IDS, TEXT_FAMILIES, VISION_FAMILIES, VOCABULARY

EVERY_FAMILY = [*TEXT_FAMILIES, "phi3-long", *VISION_FAMILIES, *oracle.MIXTURES]
# The last step leaves two of three ranks with no row.
RECORDS = random_records([150, 2, 3, 97, 2, 5, 31, 4, 19, 23, 8, 11, 14], VOCABULARY)
RECOMPUTED = OFFLOADED | {"memory.activations": "recompute"}


def in_bytes(family):
    return oracle.resized(FAMILIES[family], vocab_size=256)


@pytest.mark.long_except("gemma2")
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_three_ranks_that_offload_and_recompute_match_transformers(sluice, family):
    folder = oracle.save_model(FAMILIES[family], sluice.folder / "model")
    settings = {"model.path": folder} | sluice.records(RECORDS) | RECIPE | RECOMPUTED
    run = sluice.train(settings, ranks=3, chaos=1)
    oracle.assert_matches(run, oracle.train(folder, RECORDS, RECIPE))


@pytest.mark.long_except("phi3")
@pytest.mark.parametrize("family", [*TEXT_FAMILIES, *oracle.MIXTURES])
def test_lora_matches_peft_and_merges_as_peft_does(sluice, family):
    base = oracle.save_model(FAMILIES[family], sluice.folder / "base")
    settings = {"model.path": base, "lora.rank": 3} | sluice.records(RECORDS) | RECIPE
    adapters.assert_trains_and_merges(sluice, settings, RECORDS, RECOMPUTED)


@pytest.mark.long_except("olmo3")
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_dpo_on_rows_that_two_ranks_share_matches_pytorch(sluice, family):
    settings = objectives.dpo_settings(sluice, in_bytes(family)) | {"train.sequence_parallel": 2}
    run = sluice.train(settings, ranks=2)
    method = objectives.Dpo(oracle.load_model(settings["model.path"]), settings)
    oracle.assert_matches(run, method.train(objectives.in_batches(objectives.PAIRS, 4)))
    objectives.assert_same_figures(run, method)


@pytest.mark.long_except("granite")
@pytest.mark.parametrize("family", EVERY_FAMILY)
def test_grpo_with_everything_on_disk_matches_pytorch(sluice, family):
    settings = objectives.grpo_settings(sluice, in_bytes(family))
    settings |= dict.fromkeys([*OFFLOADED, "memory.activations"], "nvme")
    settings |= {"memory.nvme_paths": sluice.folder / "swap", "schedule.warmup_steps": 0}
    if family == "olmoe":  # with seed 0 its first rewards are equal, and its norms mere rounding
        settings["train.seed"] = 1
    run = sluice.train(settings, chaos=1)
    method = objectives.Grpo(oracle.load_model(settings["model.path"]), settings)
    trained = method.train(objectives.logged_rollouts(sluice))
    assert max(trained.norms) > 0
    oracle.assert_matches(run, trained)
    objectives.assert_same_figures(run, method)


def with_config(sluice, config, **saved_as):
    """A model whose config.json has only the keys of `config`."""
    folder = oracle.save_model(config | saved_as, sluice.folder / "model")
    (folder / "config.json").write_text(json.dumps(config))
    return folder


LINEAR = {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 40}
PHI3_FACTORS = {key: oracle.LONG_ROPE[key] for key in ("short_factor", "long_factor")}
OLDER_CONFIGS = {
    "gemma2": LLAMA | {"model_type": "gemma2", "sliding_window": 5, "rope_theta": 70.0},
    "gemma3_text": oracle.GEMMA
    | LINEAR
    | {"model_type": "gemma3_text", "sliding_window_pattern": 2, "final_logit_softcapping": 2.5}
    | {"rope_theta": 900.0, "rope_local_base_freq": 30.0},
    # The heads, the vocabulary, both bases and the pattern of windows are left to their defaults.
    "gemma3": oracle.with_vision(
        "gemma3",
        {"model_type": "gemma3_text", "hidden_size": 16, "intermediate_size": 53}
        | {"num_hidden_layers": 7, "sliding_window": 5}
        | LINEAR,
        mm_tokens_per_image=4,
    ),
    "phi3": oracle.PHI3
    | {"rope_scaling": {"type": "longrope"} | PHI3_FACTORS, "original_max_position_embeddings": 10},
    "granite": LLAMA | {"model_type": "granite", "rope_theta": 70.0, "rope_scaling": None},
    "olmo2": LLAMA | {"model_type": "olmo2", "rope_theta": 70.0, "eos_token_id": 2},
    "olmo3": LLAMA
    | {"model_type": "olmo3", "num_hidden_layers": 5, "sliding_window": 6, "eos_token_id": 2}
    | {"rope_scaling": YARN},
    "smollm3": LLAMA
    | SMALL_IDS
    | {"model_type": "smollm3", "no_rope_layer_interval": 2}
    | {"use_sliding_window": True, "sliding_window": 5},
    "ministral3": LLAMA | {"model_type": "ministral3"},
    "mistral3": oracle.with_vision(
        "mistral3", LLAMA | {"model_type": "mistral", "rope_theta": 70.0, "sliding_window": None}
    ),
} | {
    # The numbers of experts are left to their defaults too.
    name: LLAMA | SMALL_IDS | {"model_type": name, "moe_intermediate_size": 5, "hidden_size": 48}
    for name in oracle.MIXTURES
}
SHORT_RECORDS = random_records([41, 9, 17, 30], VOCABULARY)


def assert_trains_and_exports_as_transformers_reads_it(sluice, folder):
    recipe = RECIPE | {"train.global_batch": 2, "schedule.warmup_steps": 0}
    run = sluice.train({"model.path": folder} | sluice.records(SHORT_RECORDS) | recipe)
    trained = oracle.train(folder, SHORT_RECORDS, recipe)
    oracle.assert_same_steps(run, trained)
    oracle.assert_same_loss(oracle.load_model(run.output / "model"), trained.model, SHORT_RECORDS)


@pytest.mark.long_except("gemma3_text")
@pytest.mark.parametrize("family", OLDER_CONFIGS)
def test_a_config_of_transformers_4_that_leaves_keys_to_their_defaults(sluice, family):
    folder = with_config(sluice, OLDER_CONFIGS[family])
    assert_trains_and_exports_as_transformers_reads_it(sluice, folder)


@pytest.mark.long
def test_mistral3_keeps_its_own_head_although_its_config_does_not_say_so(sluice):
    """The default is to tie, but transformers keeps a head that differs from the embedding."""
    folder = with_config(sluice, OLDER_CONFIGS["mistral3"], tie_word_embeddings=False)
    assert_trains_and_exports_as_transformers_reads_it(sluice, folder)


@pytest.mark.long
@pytest.mark.parametrize("family", ["phi3-long", "olmo3", "gemma3", "mistral3-ministral3"])
def test_rows_past_the_models_limit_raise_it_and_keep_the_rope(sluice, family):
    config = oracle.resized(FAMILIES[family], max_position_embeddings=40)
    folder = oracle.save_model(config, sluice.folder / "model")
    records = random_records([64] * 4, VOCABULARY)
    settings = {"model.path": folder, "data.sequence_length": 64, "optimizer.lr": 0}
    run = sluice.train(RECIPE | sluice.records(records) | settings)
    exported = oracle.load_model(run.output / "model")
    assert exported.config.get_text_config().max_position_embeddings == 64
    for model in (oracle.load_model(folder), exported):
        loss = oracle.loss_of(model, records).item()
        assert run.series("loss") == pytest.approx([loss], abs=1e-5)


@pytest.mark.long
def test_an_export_names_no_code_that_it_lacks(sluice):
    base = oracle.save_model(FAMILIES["phi3"], sluice.folder / "base")
    config = json.loads((base / "config.json").read_text())
    config["auto_map"] = {"AutoModelForCausalLM": "modeling_phi3.Phi3ForCausalLM"}
    (base / "config.json").write_text(json.dumps(config))
    run = sluice.train({"model.path": base} | sluice.records(RECORDS[:4]))
    assert "auto_map" not in json.loads((run.output / "model/config.json").read_text())
