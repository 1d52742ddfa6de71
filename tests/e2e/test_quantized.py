"""A quantized base has its own library's values, and trains as those values would."""

import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file

import adapters
import objectives
import oracle
import quantizing
from harness import OFFLOADED, assert_same_bits, completions, random_records, weights_in
from oracle import RECIPE, VOCABULARY
from quantizing import DENSE, GPT_OSS, MIXTURE, fp8, mxfp4, nf4

RECORDS = random_records([37, 2, 3, 20, 2, 5, 31, 4, 19], VOCABULARY)
LORA = {"lora.rank": 3}
UNCHANGED = {"optimizer.lr": 0, "train.steps": 1}
PUBLISHED = {
    "nf4": (DENSE, nf4, {"compress_statistics": True, "skipped": "1.self_attn.k_proj"}),
    "nf4-wide-blocks": (DENSE, nf4, {"blocksize": 256, "quant_storage": torch.bfloat16}),
    "nf4-odd-sizes": (oracle.LLAMA, nf4, {}),
    "nf4-mixture": (MIXTURE, nf4, {"compress_statistics": True}),
    "fp8": (DENSE, fp8, {}),
    "fp8-one-scale": (oracle.LLAMA, fp8, {"block": None}),
    "fp8-mixture": (MIXTURE, fp8, {}),
    "mxfp4": (GPT_OSS, mxfp4, {}),
}


def published(sluice, case):
    config, method, options = PUBLISHED[case]
    return quantizing.save(config, sluice.folder, method, **options)


def on(sluice, folder):
    return {"model.path": folder} | sluice.records(RECORDS) | RECIPE


def assert_same_weights(folder, other):
    torch.testing.assert_close(weights_in(folder), weights_in(other), rtol=0, atol=0)


@pytest.mark.long_except("mxfp4", "fp8-one-scale")
@pytest.mark.parametrize("case", PUBLISHED)
def test_training_all_weights_expands_them_to_the_librarys_values(sluice, case):
    _, quantized, expanded = published(sluice, case)
    run = sluice.train(on(sluice, quantized) | UNCHANGED, ranks=3)
    assert "not part of the model" not in run.done.stderr
    assert_same_weights(run.output / "model", expanded)
    assert "quantization_config" not in json.loads((run.output / "model/config.json").read_text())


@pytest.mark.long_except("nf4")
@pytest.mark.parametrize("case", PUBLISHED)
def test_lora_on_a_packed_base_matches_peft_on_its_values(sluice, case):
    _, quantized, expanded = published(sluice, case)
    trained = oracle.train_model(
        adapters.untrained(sluice, on(sluice, expanded) | LORA), RECORDS, RECIPE
    )
    run = sluice.train(on(sluice, quantized) | LORA | OFFLOADED, ranks=3, chaos=1)
    adapters.assert_matches(run, trained)

    assert f"in {case.split('-')[0]}" in sluice.tool("export", run.output, "merged", "--merge-lora")
    merged = oracle.load_model(sluice.folder / "merged").state_dict()
    expected = trained.model.merge_and_unload().state_dict()
    torch.testing.assert_close(merged, expected, rtol=0, atol=2e-5)


@pytest.mark.long
@pytest.mark.parametrize(("case", "bits"), [("nf4", 4.5), ("fp8-mixture", 8.25), ("mxfp4", 4.25)])
def test_a_base_stays_packed_in_every_tier_and_between_ranks(sluice, case, bits):
    config, method, _ = PUBLISHED[case]
    _, quantized, expanded = quantizing.save(config, sluice.folder, method)
    settings = LORA | {"train.precision": "bf16", "memory.nvme_paths": sluice.folder / "swap"}
    stored = weights_in(quantized)
    packed = sum(
        it.numel()
        for name, it in weights_in(expanded).items()
        if name not in stored or stored[name].dtype != it.dtype
    )
    saved = packed * (16 - bits) / 8 / 2  # bytes on each rank
    for tier in ("device", "host", "nvme"):
        runs = [
            sluice.train(on(sluice, folder) | settings | {"memory.weights": tier}, ranks=2)
            for folder in (expanded, quantized)
        ]
        assert_same_bits(runs[1], runs[0])
        received = [run.series("collective_bytes")[0] for run in runs]
        assert received[0] - received[1] >= 0.99 * saved
        if tier == "nvme":
            on_disk = [run.summary["peak_bytes"]["nvme"] for run in runs]
            assert on_disk[0] - on_disk[1] == pytest.approx(saved, abs=4 * 4096)


@pytest.mark.long_except("nf4-dense")
@pytest.mark.parametrize("config", [DENSE, MIXTURE], ids=["dense", "mixture"])
@pytest.mark.parametrize("method", [nf4, fp8], ids=["nf4", "fp8"])
def test_quantizing_while_loading_rounds_as_the_library_does(sluice, method, config):
    plain, _, expanded = quantizing.save(config, sluice.folder, method)
    settings = LORA | {"export.merge_lora": True}
    expected = sluice.train(on(sluice, expanded) | settings, ranks=2)
    settings = sluice.with_output(
        on(sluice, plain) | settings | {"model.quantize": method.__name__}
    )
    sluice.train(settings | {"train.stop_after": 1}, ranks=2)
    run = sluice.train(settings, ranks=2)
    assert_same_bits(run, expected)

    said = sluice.tool("export", run.output, "merged", "--merge-lora")
    assert_same_weights(sluice.folder / "merged", expected.output / "model")
    for output in (run.done.stdout, said):
        assert f"{plain} as it was trained: in {method.__name__}" in output


def test_adapters_remember_how_their_base_was_quantized(sluice):
    plain = oracle.save_model(DENSE, sluice.folder / "plain")
    held_out = {"data.eval": sluice.records(RECORDS[:4], "held-out.jsonl")["data.train"]}
    settings = sluice.with_output({"model.path": plain} | LORA | RECIPE | held_out)
    settings |= sluice.records(RECORDS[4:])
    first = sluice.train(settings | {"model.quantize": "nf4"})
    loss = first.events("eval")[-1]["loss"]
    for trained in (first.output / "model", first.output / "checkpoints/step-2"):
        second = on(sluice, trained) | LORA | UNCHANGED
        assert sluice.train(second).series("loss") == pytest.approx([loss], abs=1e-5)
        assert "lose what the adapter" in sluice.refusal(second | {"model.quantize": "nf4"})

    sluice.records(RECORDS[4:])
    done = sluice.call(sluice.command("eval", settings))
    assert (done.returncode, "model.quantize=nf4" in done.stderr) == (2, True)


@pytest.mark.long
def test_a_partly_quantized_model_is_planned_so_and_the_key_packs_the_rest(sluice):
    _, partly, _ = quantizing.save(MIXTURE, sluice.folder / "partly", nf4, skipped="experts")
    _, wholly, _ = quantizing.save(MIXTURE, sluice.folder / "wholly", nf4)
    settings = on(sluice, partly) | LORA | {"export.merge_lora": True}
    as_stored = sluice.train(settings)
    assert sluice.plan(settings)["predicted_bytes"] == as_stored.summary["predicted_bytes"]

    run = sluice.train(settings | {"model.quantize": "nf4"})
    expected = sluice.train(settings | {"model.path": wholly})
    assert_same_bits(run, expected)
    assert run.summary["predicted_bytes"] == expected.summary["predicted_bytes"]
    sluice.tool("export", run.output, "merged", "--merge-lora")
    assert_same_weights(sluice.folder / "merged", expected.output / "model")


@pytest.mark.long
def test_a_model_that_transformers_saved_in_nf4_has_transformers_loss(sluice):
    plain = oracle.save_model(DENSE, sluice.folder / "plain")
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(plain, quantization_config=config)
    model.save_pretrained(sluice.folder / "saved")
    run = sluice.train(on(sluice, sluice.folder / "saved") | LORA | UNCHANGED)
    assert "of the base in nf4" in run.done.stdout
    loss = oracle.loss_of(model.train(), RECORDS[:4]).item()
    assert run.series("loss") == pytest.approx([loss], abs=1e-4)
    # PEFT loads the adapter onto that very base.
    sluice.tool("export", run.output, "adapter")
    assert peft.PeftModel.from_pretrained(model, sluice.folder / "adapter").peft_config


@pytest.mark.long_except("mxfp4")
@pytest.mark.parametrize("case", ["mxfp4", "nf4"])
def test_generation_from_a_packed_model_and_from_its_adapters(sluice, case):
    _, quantized, expanded = published(sluice, case)
    run = sluice.train(on(sluice, quantized) | LORA | {"optimizer.lr": 0.02})
    prompts = [record["input_ids"] for record in RECORDS[:3]]
    tuned = adapters.with_adapter(expanded, run.output / "model")
    for folder, model in [(quantized, oracle.load_model(expanded)), (run.output, tuned)]:
        done = sluice.generate(folder, prompts, "--max-tokens=8")
        assert completions(done) == [oracle.complete_greedily(model, it, 8) for it in prompts]


@pytest.mark.long
@pytest.mark.parametrize("make", [objectives.dpo_settings, objectives.grpo_settings])
def test_preferences_and_rewards_on_a_packed_base(sluice, make):
    config = DENSE | {"vocab_size": 256}
    plain, _, expanded = quantizing.save(config, sluice.folder, nf4)
    settings = make(sluice, config) | LORA
    packed = sluice.train(settings | {"model.path": plain, "model.quantize": "nf4"})
    assert_same_bits(packed, sluice.train(settings | {"model.path": expanded}))


@pytest.mark.long
def test_random_weights_in_mxfp4_export_the_model_that_was_trained(sluice):
    model = sluice.bare_model(GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}})
    run = sluice.train(on(sluice, model) | LORA | UNCHANGED, ranks=2)
    assert "of the base in mxfp4" in run.done.stdout
    loss = oracle.loss_of(oracle.load_model(run.output / "model"), RECORDS[:4]).item()
    assert run.series("loss") == pytest.approx([loss], abs=1e-5)
    sluice.tool("export", run.output, "again")
    assert_same_weights(sluice.folder / "again", run.output / "model")


def test_a_changed_scale_is_another_base(sluice):
    _, quantized, _ = published(sluice, "mxfp4")
    settings = sluice.with_output(on(sluice, quantized) | LORA)
    sluice.train(settings | {"train.stop_after": 1})
    stored = {name: it.clone() for name, it in weights_in(quantized).items()}
    stored["model.layers.1.mlp.experts.down_proj_scales"][-1, -1, -1] += 1
    save_file(stored, quantized / "model.safetensors")
    assert "model.path" in sluice.refusal(settings)


@pytest.mark.long_except("nf4-*absmax-*")
@pytest.mark.parametrize(
    ("case", "part", "words"),
    [
        ("nf4", "0.mlp.up_proj.weight.nested_absmax", "lacks its part"),
        ("nf4", "0.mlp.up_proj.weight.quant_state.bitsandbytes__nf4", "has the shape"),
        ("fp8", "0.mlp.up_proj.weight_scale_inv", "F8_E4M3"),
        ("mxfp4", "0.mlp.experts.down_proj_scales", "lacks its part"),
    ],
)
def test_a_missing_part_is_named(sluice, case, part, words):
    _, quantized, _ = published(sluice, case)
    stored = {name: it.clone() for name, it in weights_in(quantized).items()}
    del stored[f"model.layers.{part}"]
    save_file(stored, quantized / "model.safetensors")
    assert words in sluice.refusal(on(sluice, quantized) | LORA)


@pytest.mark.parametrize(
    ("config", "changes", "words"),
    [
        (DENSE, {"model.quantize": "nf4"}, "lora={}"),
        (DENSE, LORA | {"model.quantize": "mxfp4"}, "nf4"),
        (oracle.LLAMA, LORA | {"model.quantize": "nf4"}, "multiple of 128"),
        (GPT_OSS, LORA | {"model.quantize": "fp8"}, "Use nf4"),
        (
            GPT_OSS | {"quantization_config": {"quant_method": "mxfp4"}},
            LORA | {"model.quantize": "nf4"},
            "in mxfp4 already",
        ),
    ],
)
def test_refusals(sluice, config, changes, words):
    settings = {"model.path": sluice.bare_model(config), "data.train": "random"}
    assert words in sluice.refusal(settings | changes)
