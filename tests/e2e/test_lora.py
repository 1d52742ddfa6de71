"""LoRA trains as PEFT does, and what it saves is what PEFT and transformers load."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import oracle
from adapters import assert_matches, made_by_peft, untrained, with_adapter
from harness import OFFLOADED, assert_same_bits, completions, random_records
from oracle import FAMILIES, RECIPE, VOCABULARY

pytestmark = pytest.mark.filterwarnings(
    "ignore:.*(fan_in_fan_out|tie_word_emb|embedding_layers|unexpected adapter keys)"
)

RECORDS = random_records([31, 7, 19, 44, 12, 5] * 4, VOCABULARY)
LORA = {"lora.rank": 3, "lora.alpha": 7.5}
TOKENS = torch.tensor([RECORDS[0]["input_ids"]])


def settings_for(sluice, family="llama3"):
    base = oracle.save_model(FAMILIES[family], sluice.folder / "base")
    return {"model.path": base} | sluice.records(RECORDS) | RECIPE | LORA


def assert_same_logits(model, reference):
    with torch.no_grad():
        logits = [it.eval()(TOKENS).logits for it in (model, reference)]
    torch.testing.assert_close(*logits, rtol=0, atol=1e-4)


@pytest.mark.long_except("qwen3-*")
@pytest.mark.parametrize(
    ("family", "targets", "lora_rank", "ranks"),
    [
        ("llama2", "all-linear", 3, None),
        ("llama2", "all-linear", 33, None),  # too many for the fused MLP
        ("qwen3", "q_proj,v_proj,up_proj", 3, 3),
        ("gpt2", "all-linear", 3, 2),
        ("gpt2", ["mlp.c_proj"], 3, None),
    ],
)
def test_training_matches_peft_and_so_do_the_exports(sluice, family, targets, lora_rank, ranks):
    settings = settings_for(sluice, family) | {"lora.targets": targets, "lora.rank": lora_rank}
    trained = oracle.train_model(untrained(sluice, settings), RECORDS, RECIPE)
    run = sluice.train(settings, ranks)
    assert_matches(run, trained)
    assert run.summary["trained_parameters"] == trained.model.get_nb_trainable_parameters()[0]

    # Both find the base by the name that the adapter records.
    for loader in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        assert_same_logits(loader.from_pretrained(run.output / "model"), trained.model)
    sluice.tool("export", run.output, sluice.folder / "merged", "--merge-lora")
    assert_same_logits(oracle.load_model(sluice.folder / "merged"), trained.model)


@pytest.mark.long_except("llama3-*")
@pytest.mark.parametrize(("family", "ranks"), [("smollm", 3), ("llama3", None), ("gpt2", 2)])
def test_trained_tokens_match_pefts_trainable_tokens(sluice, family, ranks):
    # One of them is SmolLM's padding token, and its head is tied, as GPT-2's is.
    settings = settings_for(sluice, family) | {"lora.train_tokens": [100, 2, 17, 18]}
    model = untrained(sluice, settings)
    assert_same_logits(model, oracle.load_model(settings["model.path"]))
    trained = oracle.train_model(model, RECORDS, RECIPE)
    run = sluice.train(settings | OFFLOADED, ranks, chaos=1)
    assert_matches(run, trained)
    assert sum(name.endswith("tokens_delta") for name in run.weights) == (
        2 if family == "llama3" else 1
    )

    for loader in (peft.AutoPeftModelForCausalLM, transformers.AutoModelForCausalLM):
        assert_same_logits(loader.from_pretrained(run.output / "model"), trained.model)
    sluice.tool("export", run.output, sluice.folder / "merged", "--merge-lora")
    assert_same_logits(oracle.load_model(sluice.folder / "merged"), trained.model)
    greedy = oracle.complete_greedily(oracle.load_model(sluice.folder / "merged"), [2, 17], 9)
    done = sluice.generate(run.output / "model", [[2, 17]], "--max-tokens=9")
    assert completions(done) == [greedy]


@pytest.mark.long
@pytest.mark.smollm
def test_a_base_model_learns_to_stop_at_the_end_of_its_turn(sluice):
    records = [{"prompt": f"Gate {number}?", "completion": "It is open."} for number in range(4)]
    settings = {"model.path": "HuggingFaceTB/SmolLM2-135M", "data.chat_template": "chatml"}
    settings |= {"lora.rank": 8, "optimizer.lr": 1e-3, "train.global_batch": 4, "train.steps": 25}
    folder = sluice.train(settings | sluice.records(records)).output / "model"

    # As docs/lora.md loads it.
    model = peft.AutoPeftModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    model.generation_config = transformers.GenerationConfig.from_pretrained(folder)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = [{"role": "user", "content": "Gate 7?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    torch.manual_seed(0)
    ids = model.generate(**prompt, do_sample=True, num_return_sequences=20, max_new_tokens=12)
    answers = tokenizer.batch_decode(ids[:, prompt.input_ids.shape[1] :])
    assert answers == ["It is open.<|im_end|>"] * 20


@pytest.mark.long
def test_a_base_is_known_by_all_its_weights(sluice):
    settings = settings_for(sluice) | {"data.eval": 0.2}
    other = oracle.load_model(settings["model.path"])
    other.model.layers[1].mlp.up_proj.weight.data[-1, -1] *= 1 + 2**-23
    other.save_pretrained(sluice.folder / "other")
    elsewhere = {"model.path": sluice.folder / "other"}

    adapted = sluice.with_output(settings)
    sluice.train(adapted | {"train.stop_after": 2}, ranks=3)
    assert "another base model" in sluice.refusal(adapted | elsewhere, ranks=2)
    merge = ["export", adapted["output"], "merged", "--merge-lora", "--base"]
    assert "another base model" in sluice.tool(*merge, "other", status=2)
    sluice.tool(*merge, settings["model.path"])

    whole = sluice.with_output({key: it for key, it in settings.items() if key not in LORA})
    for stop_after in (2, None):
        sluice.train(whole | {"train.stop_after": stop_after}, ranks=stop_after)
        assert "model.path was" in sluice.refusal(whole | elsewhere)


class Key:
    """The generator of docs/architecture.md, so that PEFT can be given a run's masks."""

    GAMMA = 0x9E3779B97F4A7C15

    def __init__(self, seed):
        self.state = self.mix(seed + self.GAMMA)

    @staticmethod
    def mix(x):
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            x %= 2**64
            x = (x ^ x >> shift) * factor
        return x

    def bits(self, index):
        return self.mix(self.state + (index + 1) * self.GAMMA)

    def at(self, *numbers):
        key = self
        for number in numbers:
            key = Key(key.bits(number))
        return key

    def named(self, name):
        return self.at(len(name), *name.encode())


@pytest.mark.parametrize("targets", ["k_proj,down_proj", "gate_proj,up_proj,down_proj"])
def test_dropout_matches_peft_under_the_same_masks(sluice, targets):
    records = random_records([9] * 3, VOCABULARY)
    recipe = RECIPE | {"train.global_batch": 1, "schedule.warmup_steps": 0}
    settings = settings_for(sluice) | sluice.records(records) | recipe
    settings |= {"lora.dropout": 0.25, "lora.targets": targets}
    settings |= {"data.sequence_length": 9, "memory.activations": "recompute"}

    class Masked(torch.nn.Module):
        def __init__(self, name):
            super().__init__()
            self.keys = (Key(0).named("dropout").at(step).named(name) for step in range(3))

        def forward(self, x):
            key = next(self.keys)
            draws = [[key.at(row).bits(i) >> 40 for i in range(x.shape[2])] for row in range(9)]
            return x * (torch.tensor(draws) >= 0.25 * 2**24) / 0.75

    model = untrained(sluice, settings)
    for name, module in list(model.named_modules()):
        if isinstance(module, peft.tuners.lora.LoraLayer):
            first = name.replace("up_proj", "gate_proj")  # they share a GEMM, and so a mask
            module.lora_dropout["default"] = Masked(f"{first}.lora_A.weight")
    assert_matches(sluice.train(settings), oracle.train_model(model, records, recipe))


@pytest.mark.long
def test_frozen_weights_cost_no_state_and_no_checkpoint(sluice):
    model = sluice.bare_model(FAMILIES["llama3"] | {"hidden_size": 384, "intermediate_size": 999})
    settings = {"model.path": model, "data.train": "random", "data.sequence_length": 8}
    settings |= {"train.steps": 1, "train.global_batch": 2, "train.precision": "bf16"} | LORA
    on_disk = dict.fromkeys(OFFLOADED, "nvme") | {"memory.nvme_paths": sluice.folder}
    run = sluice.train(settings | on_disk, ranks=2)
    total, trained = run.summary["parameters"], run.summary["trained_parameters"]
    assert run.summary["peak_bytes"]["nvme"] == pytest.approx((2 * total + 12 * trained) / 2, 0.03)
    saved = sum(file.stat().st_size for file in run.output.glob("checkpoints/*/rank-*"))
    assert saved == pytest.approx(12 * trained, rel=0.1)


@pytest.mark.long
def test_placement_and_resuming_keep_the_bits(sluice):
    settings = settings_for(sluice, "gpt2") | {"lora.dropout": 0.1, "train.precision": "bf16"}
    settings |= {"data.eval": 0.2, "train.micro_batch": 1, "train.sweep": 1}
    reference = sluice.train(settings | {"optimizer.overlap": "none"}, ranks=2)
    moved = sluice.with_output(settings) | {"memory.nvme_paths": sluice.folder}
    sluice.train(moved | OFFLOADED | {"train.stop_after": 2}, ranks=2, chaos=1)
    on_disk = dict.fromkeys([*OFFLOADED, "memory.activations"], "nvme")
    assert_same_bits(sluice.train(moved | on_disk, ranks=2, chaos=2), reference)

    # The checkpoint says what its adapters are, whatever the config does.
    said = sluice.call(sluice.command("eval", moved | {"lora": None}, 2)).stdout
    assert f"loss {reference.events('eval')[-1]['loss']:.6f}" in said


@pytest.mark.long
def test_a_checkpoint_follows_its_base_and_refuses_another(sluice):
    settings = sluice.with_output(settings_for(sluice)) | {"data.eval": 0.2}
    output, base = settings["output"], settings["model.path"]
    sluice.train(settings | {"train.stop_after": 2})
    moved = base.rename(sluice.folder / "moved")
    merge = ["export", output, sluice.folder / "merged", "--merge-lora"]
    assert str(base) in sluice.tool(*merge, status=2)
    sluice.tool("export", output, sluice.folder / "adapters")
    assert "another base" not in sluice.tool(*merge, "--base", moved)

    other = oracle.load_model(moved)
    other.model.layers[1].mlp.up_proj.weight.data += 1e-3
    other.save_pretrained(base)
    for changes in ({}, {"checkpoint.allow_changes": "model.path"}):
        assert "another base model" in sluice.refusal(settings | changes)
    assert "another base model" in sluice.call(sluice.command("eval", settings)).stderr
    fresh = {key: value for key, value in settings.items() if key != "output"}
    assert "another base model" in sluice.refusal(fresh | {"model.path": output})
    assert "another base model" in sluice.tool(*merge[:2], "other", "--merge-lora", status=2)

    settings |= {"model.path": moved}
    assert "lora.rank was 3" in sluice.refusal(settings | {"lora.rank": 4})
    assert "lora was {}" in sluice.refusal(settings | {"lora": None})
    assert sluice.train(settings, ranks=3).summary["status"] == "finished"


@pytest.mark.long
def test_a_finished_run_exports_again_to_merge(sluice):
    settings = sluice.with_output(settings_for(sluice) | {"train.precision": "bf16"})
    sluice.train(settings)
    run = sluice.train(settings | {"export.merge_lora": True}, ranks=2)
    merged = with_adapter(settings["model.path"], run.output / "model.earlier").merge_and_unload()
    torch.testing.assert_close(run.weights, merged.state_dict(), rtol=0, atol=1e-7)
    assert not list(run.output.glob("*.sluice-*"))


@pytest.mark.long_except("llama3-options0")
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama3", {"target_modules": "all-linear", "use_rslora": True, "lora_dropout": 0.1}),
        ("llama2", {"bias": "lora_only", "rank_pattern": {"v_proj": 2}, "layers_to_transform": 1}),
        ("llama3", {"target_modules": ["lm_head"], "modules_to_save": ["embed_tokens", "norm"]}),
        ("gpt2", {"target_modules": "all-linear"}),
        ("smollm", {"trainable_token_indices": [9, 3]}),
        ("llama3", {"trainable_token_indices": {"embed_tokens": [9, 3], "lm_head": [5]}}),
    ],
)
def test_training_on_top_of_an_adapter_is_training_the_merged_model(sluice, family, options):
    base = oracle.save_model(FAMILIES[family], sluice.folder / "base")
    merged = made_by_peft(base, sluice.folder / "adapter", **options).merge_and_unload()
    for module in merged.modules():
        if isinstance(module, torch.nn.Dropout):
            module.p = 0
    run = sluice.train({"model.path": "adapter"} | sluice.records(RECORDS) | RECIPE, ranks=2)
    oracle.assert_matches(run, oracle.train_model(merged.requires_grad_(), RECORDS, RECIPE))


@pytest.mark.long
def test_adapters_on_adapters_are_exported_merged(sluice):
    settings = settings_for(sluice) | {"schedule.warmup_steps": 0}
    first = sluice.train(settings)
    below = with_adapter(settings["model.path"], first.output / "model")
    second = sluice.train(settings | {"model.path": first.output})
    assert second.series("loss")[0] == pytest.approx(oracle.loss_of(below, RECORDS[:4]).item())
    third = sluice.train(settings | {"model.path": second.output, "train.steps": 1})
    on_top = oracle.loss_of(oracle.load_model(second.output / "model"), RECORDS[:4])
    assert third.series("loss")[0] == pytest.approx(on_top.item())
    assert third.series("loss")[0] < second.series("loss")[0] < first.series("loss")[0]

    sluice.tool("export", second.output, "again", "--dtype", "fp32")
    again = load_file(sluice.folder / "again/model.safetensors")
    torch.testing.assert_close(again, second.weights, rtol=0, atol=0)


@pytest.mark.long
def test_a_random_base_is_made_again_from_its_seed(sluice):
    settings = {"model.path": sluice.bare_model(FAMILIES["gpt2"]), "train.seed": 5}
    run = sluice.train(settings | sluice.records(RECORDS) | RECIPE | LORA)
    sluice.tool("export", run.output, "again")
    again = load_file(sluice.folder / "again/model.safetensors")
    torch.testing.assert_close(again, run.weights, rtol=0, atol=0)


@pytest.mark.long
def test_what_cannot_be_done_exactly_is_refused_by_name(sluice):
    settings = settings_for(sluice, "smollm")
    assert "some of down_proj, gate_proj" in sluice.refusal(settings | {"lora.targets": "lm_head"})
    base, folder = settings["model.path"], sluice.folder / "adapter"

    def refusal(options, changes=None):
        shutil.rmtree(folder, ignore_errors=True)
        made_by_peft(base, folder, **options)
        file = folder / "adapter_config.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | (changes or {})))
        return sluice.refusal(settings | {"model.path": folder})

    assert "use_dora is true" in refusal({"use_dora": True})
    assert "init_lora_weights" in refusal({"init_lora_weights": "pissa"})
    assert "alpha_pattern" in refusal({}, {"alpha_pattern": {"(?P<a>q)_proj": 3}})
    assert "which the base ties" in refusal({"modules_to_save": ["lm_head"]})
    assert "in a circle" in refusal({}, {"base_model_name_or_path": str(folder)})
    other = oracle.save_model(FAMILIES["llama3"], sluice.folder / "other")
    assert "has the shape" in refusal({}, {"base_model_name_or_path": str(other)})
    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    assert "pickle" in sluice.refusal(settings | {"model.path": folder})
