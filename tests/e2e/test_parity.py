"""In fp32, Sluice trains as transformers and torch.optim do."""

import json
import random

import pytest
import torch
import transformers

import oracle
from harness import OFFLOADED, random_records
from oracle import FAMILIES, RECIPE, VOCABULARY

# Ten steps, the last a short one. One record spans two tiles of the reference attention.
LENGTHS = [150, *random.Random(1).choices(range(4, 40), k=38)]
RECORDS = random_records(LENGTHS, VOCABULARY)


def compare(sluice, folder, changes=None, records=RECORDS, ranks=None):
    settings = RECIPE | (changes or {})
    run = sluice.train({"model.path": folder} | sluice.records(records) | settings, ranks)
    trained = oracle.train(folder, records, settings)
    oracle.assert_matches(run, trained)
    return run, trained


# The quick tier trains the other model types in the tests below and in test_families.py.
@pytest.mark.long_except("llama2", "mistral", "qwen2", "phi3-long", "olmo2", "smollm3")
@pytest.mark.parametrize("family", FAMILIES)
def test_ten_steps_of_every_family(sluice, family):
    run, trained = compare(sluice, oracle.save_model(FAMILIES[family], sluice.folder / "model"))
    assert len(trained.losses) == 10
    assert min(trained.norms) > RECIPE["optimizer.clip_norm"]
    assert run.series("tokens") == [sum(LENGTHS[i : i + 4]) for i in range(0, 39, 4)]
    oracle.assert_same_loss(oracle.load_model(run.output / "model"), trained.model, RECORDS[:4])


@pytest.mark.long_except("adam-linear", "no-clipping")
@pytest.mark.parametrize(
    "changes",
    [
        {"optimizer.type": "adam", "schedule.type": "linear"},
        {"optimizer.clip_norm": 0, "schedule.type": "constant"} | OFFLOADED,
        {"optimizer.clip_norm": 1000, "memory.activations": "recompute"},
    ],
    ids=["adam-linear", "no-clipping", "idle-clipping"],
)
def test_other_recipes(sluice, changes):
    compare(sluice, oracle.save_model(FAMILIES["qwen3"], sluice.folder / "model"), changes)


def test_sharded_bf16_files_with_a_config_of_transformers_4(sluice):
    folder = sluice.folder / "model"
    oracle.save_model(FAMILIES["llama3"], folder, torch.bfloat16, max_shard_size="12KB")
    assert len(list(folder.glob("*.safetensors"))) > 2
    config = json.loads((folder / "config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    config["torch_dtype"] = config.pop("dtype")
    (folder / "config.json").write_text(json.dumps(config))
    compare(sluice, folder)


@pytest.mark.long_except("gpt2-3")
@pytest.mark.parametrize("ranks", [2, 3])
@pytest.mark.parametrize("family", ["gpt2", "qwen3"])
def test_ranks_with_no_rows_or_no_trained_tokens(sluice, family, ranks):
    # Steps have 5 rows, and the last has one. The last rank's rows of step 2 train nothing.
    records = random_records(LENGTHS[:16], VOCABULARY)
    for record in records[8:10]:
        record["labels"] = [-100] * len(record["input_ids"])
    folder = oracle.save_model(FAMILIES[family], sluice.folder / "model")
    run, _ = compare(sluice, folder, {"train.global_batch": 5}, records, ranks)
    assert run.summary["ranks"] == ranks


@pytest.mark.long_except("2-2-1")
@pytest.mark.parametrize(
    ("ranks", "micro_batch", "sweep"),
    [(1, 1, 8), (1, 8, 1), (1, 2, 4), (1, 1, 1), (2, 2, 1), (3, 1, 2)],
)
def test_very_unequal_records_in_any_split(sluice, ranks, micro_batch, sweep):
    records = random_records([160, 2, 3, 97, 2, 5, 131, 4] * 3, VOCABULARY)
    folder = oracle.save_model(FAMILIES["llama3"], sluice.folder / "model")
    split = {"train.global_batch": 8, "train.micro_batch": micro_batch, "train.sweep": sweep}
    run, _ = compare(sluice, folder, split, records, ranks)
    assert (run.summary["plan"]["micro_batch"], run.summary["plan"]["sweep"]) == (
        micro_batch,
        sweep,
    )


def test_packed_records_do_not_see_each_other(sluice):
    records = random_records([9, 14, 5, 21, 11, 17], VOCABULARY)
    folder = oracle.save_model(FAMILIES["gpt2"], sluice.folder / "model")
    packed = {"data.pack": True, "data.sequence_length": 50, "train.global_batch": 6}
    run = sluice.train({"model.path": folder} | sluice.records(records) | packed)
    assert "2 rows" in run.done.stdout
    expected = oracle.loss_of(oracle.load_model(folder), records).item()
    assert run.series("loss") == pytest.approx([expected], abs=1e-5)


def test_evaluation_has_no_dropout_and_sees_the_newest_weights(sluice):
    folder = oracle.save_model(FAMILIES["gpt2"], sluice.folder / "model")
    held_out = random_records([30, 7, 19, 44, 12], VOCABULARY, seed=5)
    settings = {"model.path": folder, "model.dropout": 0.3, "train.eval_every": 4}
    settings |= {"data.eval": sluice.records(held_out, "eval.jsonl")["data.train"]}
    settings |= sluice.records(RECORDS) | RECIPE | OFFLOADED | {"schedule.type": "constant"}
    run = sluice.train(settings, ranks=2, chaos=1)
    assert [event["step"] for event in run.events("eval")] == [0, 4, 8, 10]
    expected = oracle.loss_of(oracle.load_model(run.output / "model"), held_out).item()
    assert run.events("eval")[-1]["loss"] == pytest.approx(expected, abs=1e-5)


def test_bf16_follows_fp32(sluice):
    folder = oracle.save_model(FAMILIES["llama3"], sluice.folder / "model")
    settings = {"model.path": folder, "train.precision": "bf16"} | sluice.records(RECORDS) | RECIPE
    run = sluice.train(settings)
    trained = oracle.train(folder, RECORDS, RECIPE)
    # bf16 has 8 bits, and the losses are about 5.
    assert run.series("loss") == pytest.approx(trained.losses, abs=5 / 256)
    assert run.series("grad_norm") == pytest.approx(trained.norms, rel=0.03)


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    ["openai-community/gpt2", pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.smollm)],
)
def test_first_loss_of_a_hub_model_on_text(sluice, name):
    text = sluice.prose(40)
    settings = {"model.path": name, "model.dropout": 0, "data.train": text, "data.shuffle": False}
    settings |= {"data.sequence_length": 48, "train.global_batch": 2, "train.steps": 1}
    run = sluice.train(settings | {"optimizer.lr": 0, "checkpoint.at_end": False}, ranks=2)

    ids = transformers.AutoTokenizer.from_pretrained(run.output / "model")(
        text.read_text()
    ).input_ids
    assert ids == transformers.AutoTokenizer.from_pretrained(name)(text.read_text()).input_ids
    rows = [{"input_ids": ids[:49]}, {"input_ids": ids[48:97]}]
    model = oracle.load_model(name)
    with torch.no_grad():
        assert run.series("loss") == pytest.approx([oracle.loss_of(model, rows).item()], abs=1e-4)
    exported = oracle.load_model(run.output / "model")
    torch.testing.assert_close(exported.state_dict(), model.state_dict(), rtol=0, atol=0)
