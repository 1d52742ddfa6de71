"""Of a model for images and text, Sluice trains the text model and passes the rest through."""

import json

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import adapters
import oracle
from harness import random_records, weights_in
from oracle import FAMILIES, RECIPE, VISION_FAMILIES, VOCABULARY

RECORDS = random_records([31, 7, 19, 44, 12, 5] * 2, VOCABULARY)


def is_text(name):
    return "language_model" in name or "lm_head" in name


def assert_keeps_the_rest(export, base):
    """The export is the base's kind of model, and only its text weights differ."""
    configs = [json.loads((folder / "config.json").read_text()) for folder in (export, base)]
    for key in ("model_type", "architectures", "vision_config"):
        assert configs[0][key] == configs[1][key]
    ours, theirs = weights_in(export), weights_in(base)
    assert ours.keys() == theirs.keys()
    others = [name for name in theirs if not is_text(name)]
    assert any("vision_tower" in name for name in others)
    for name in others:
        torch.testing.assert_close(ours[name], theirs[name], rtol=0, atol=0, msg=name)


@pytest.mark.long_except("gemma3")
@pytest.mark.parametrize(
    ("family", "dtype", "layout"),
    [
        ("gemma3", torch.bfloat16, {"max_shard_size": "12KB"}),
        ("mistral3", torch.float32, {}),
        ("mistral3-ministral3", torch.bfloat16, {}),
        # Here the tensors have the names of transformers' modules, not those of the hub's files.
        ("mistral3", torch.float32, {"save_original_format": False}),
    ],
    ids=["gemma3", "mistral3", "mistral3-ministral3", "module-names"],
)
def test_every_export_of_a_resumed_run_keeps_the_vision_weights(sluice, family, dtype, layout):
    given = oracle.save_model(FAMILIES[family], sluice.folder / "base", dtype, **layout)
    settings = sluice.with_output({"model.path": given} | sluice.records(RECORDS) | RECIPE)
    base = oracle.save_model(FAMILIES[family], sluice.folder / "as-on-the-hub", dtype)
    stopped = sluice.train(settings | {"train.stop_after": 2}, ranks=2)
    sluice.tool("export", stopped.output / "checkpoints/step-2", "early", "--dtype=bf16")
    assert_keeps_the_rest(sluice.folder / "early", base)

    run = sluice.train(settings)
    assert "Resuming" in run.done.stdout
    oracle.assert_matches(run, oracle.train(base, RECORDS, RECIPE))
    assert_keeps_the_rest(run.output / "model", base)
    sluice.tool("export", run.output, "again", "--dtype=fp32")
    torch.testing.assert_close(weights_in(sluice.folder / "again"), run.weights, rtol=0, atol=0)


@pytest.mark.long_except("mistral3-ministral3")
@pytest.mark.parametrize("family", VISION_FAMILIES)
def test_peft_loads_the_adapter_on_the_whole_model_and_adapts_only_its_text(sluice, family):
    base = oracle.save_model(FAMILIES[family], sluice.folder / "base")
    settings = {"model.path": base, "lora.rank": 3} | sluice.records(RECORDS) | RECIPE
    trained = oracle.train_model(adapters.untrained(sluice, settings), RECORDS, RECIPE)
    run = sluice.train(settings, ranks=2)
    adapters.assert_matches(run, trained)

    loaded = adapters.with_adapter(base, run.output / "model")
    modules = loaded.named_modules()
    adapted = [name for name, it in modules if isinstance(it, peft.tuners.lora.LoraLayer)]
    # The vision tower has projections of the same names.
    assert len(adapted) == 7 * FAMILIES[family]["text_config"]["num_hidden_layers"]
    assert all(map(is_text, adapted))
    oracle.assert_same_loss(loaded, trained.model, RECORDS[:4])

    sluice.tool("export", run.output, "again")
    configs = [it / "adapter_config.json" for it in (sluice.folder / "again", run.output / "model")]
    assert configs[0].read_text() == configs[1].read_text()

    sluice.tool("export", run.output, "merged", "--merge-lora")
    assert_keeps_the_rest(sluice.folder / "merged", base)
    oracle.assert_same_loss(oracle.load_model(sluice.folder / "merged"), loaded, RECORDS[:4])


def saved_adapter(sluice, **options):
    """PEFT's own, on Gemma 3."""
    base = oracle.save_model(FAMILIES["gemma3"], sluice.folder / "base")
    config = peft.LoraConfig(r=2, init_lora_weights=False, target_modules=["q_proj"], **options)
    model = peft.get_peft_model(oracle.load_model(base), config)
    model.save_pretrained(sluice.folder / "adapter")
    return model.eval(), {"model.path": sluice.folder / "adapter"} | sluice.records(RECORDS[:4])


@pytest.mark.long
def test_an_adapter_with_the_names_of_transformers_4_is_merged_in(sluice):
    model, settings = saved_adapter(sluice, exclude_modules=".*vision_tower.*")
    path = sluice.folder / "adapter/adapter_model.safetensors"
    older = {
        name.replace("model.language_model.", "language_model.model."): tensor
        for name, tensor in load_file(path).items()
    }
    assert older.keys() != load_file(path).keys()
    save_file(older, path)
    run = sluice.train(settings | {"train.global_batch": 4})
    assert run.series("loss") == pytest.approx(
        [oracle.loss_of(model, RECORDS[:4]).item()], abs=1e-5
    )


@pytest.mark.long
def test_an_adapter_of_the_vision_tower_is_refused(sluice):
    _, settings = saved_adapter(sluice)
    assert "merge_and_unload" in sluice.refusal(settings)
