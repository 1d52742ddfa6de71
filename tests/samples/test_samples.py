"""Real models' configs and real data, from the folder that SLUICE_SAMPLES names."""

import itertools
import json
import math
import os
import statistics
from importlib.metadata import distribution
from pathlib import Path

import pytest
import torch
import transformers

import oracle
from harness import CHECKOUT

SAMPLES = Path(os.environ.get("SLUICE_SAMPLES", ""))
pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif("SLUICE_SAMPLES" not in os.environ, reason="no SLUICE_SAMPLES"),
]
SMOL = "HuggingFaceTB/SmolLM2-135M"
ITS_TEMPLATE = Path(distribution("trl").locate_file("trl/chat_templates/smollm2.jinja"))
ONE_GPU = {"train.device": "cuda", "memory.device_budget": "78GiB", "memory.host_budget": "120GiB"}


def planned_parameters(sluice, path):
    return sluice.plan(ONE_GPU | {"model.path": path}, "--ranks", 16, "--nodes", 16)["parameters"]


@pytest.mark.parametrize(
    "name",
    [
        "gpt2",
        "llama-3.1-8b",
        "qwen3-0.6b",
        "gemma-3-1b",
        "phi-4",
        "qwen3-30b-a3b-moe",
        "mixtral-8x7b",
        "gpt-oss-20b",
        "gpt-oss-120b",
        "gemma-4-26b-a4b-moe",
        "nemotron-3-nano-30b-a3b",
        "olmocr-2-7b-qwen2.5-vl",
        "qwen3.5-9b",
        "qwen3.5-35b-a3b-moe",
    ],
)
def test_models_have_transformers_count_of_parameters(sluice, name):
    path = SAMPLES / f"models/{name}.json"
    with torch.device("meta"):
        model = oracle.new_model(json.loads(path.read_text()))
    assert planned_parameters(sluice, path) == model.num_parameters()


def test_devstral_has_transformers_count_for_its_text_model(sluice):
    config = json.loads((SAMPLES / "models/devstral-small-2-24b.json").read_text())
    with torch.device("meta"):
        model = oracle.new_model(config)
    expected = model.model.language_model.num_parameters() + model.lm_head.weight.numel()
    assert planned_parameters(sluice, sluice.bare_model(config)) == expected


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("deepseek-v3", "the model is quantized"),
        ("yi-34b-chat-4bits", "quantized (awq)"),
    ],
)
def test_other_models_are_refused_for_what_they_are(sluice, name, words):
    settings = {"model.path": SAMPLES / f"models/{name}.json", "data.train": "random"}
    assert words in sluice.refusal(settings)


def test_loss_falls_on_shakespeare(sluice):
    settings = {"model.path": CHECKOUT / "configs/models/byte-llama.json", "optimizer.lr": 3e-3}
    settings |= {"model.tokenizer": "bytes", "data.train": SAMPLES / "data/tinyshakespeare.txt"}
    settings |= {"data.sequence_length": 64, "train.global_batch": 16, "train.steps": 60}
    losses = sluice.train(settings, ranks=2).series("loss")
    assert losses[0] == pytest.approx(math.log(256), abs=0.2)
    assert losses[-1] < 3


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def instructed(record, answer):
    return exchange(f"{record['instruction']}\n\n{record['input']}".strip(), record[answer])


def shared(record):
    roles = {"human": "user", "gpt": "assistant"}
    return [{"role": roles[it["from"]], "content": it["value"]} for it in record["conversations"]]


# Each file's data.format, and the messages of one of its records.
CHATS = {
    "alpaca_format_instruction_data.json": ("auto", lambda it: instructed(it, "output")),
    "gsm8k_train_first2000.jsonl": ("auto", lambda it: exchange(it["question"], it["answer"])),
    "preference_instruction_data.json": ("preference", lambda it: instructed(it, "chosen")),
    "sharegpt_dummy_conversation.json": ("auto", shared),
}


def chat_settings(sluice, name):
    model = {"model_type": "gpt2", "n_embd": 8, "n_head": 1, "n_layer": 1, "vocab_size": 49152}
    settings = {"model.path": sluice.bare_model(model), "model.tokenizer": SMOL}
    return settings | {"data.train": SAMPLES / "data" / name, "data.chat_template": ITS_TEMPLATE}


def test_every_data_file_has_a_test():
    assert {path.name for path in (SAMPLES / "data").iterdir()} == {*CHATS, "tinyshakespeare.txt"}


@pytest.mark.smollm
@pytest.mark.parametrize("name", CHATS)
def test_chats_get_transformers_ids_and_train_on_the_answers(sluice, name):
    format_name, messages_of = CHATS[name]
    text = (SAMPLES / "data" / name).read_text()
    records = map(json.loads, text.splitlines()) if name.endswith("l") else json.loads(text)
    settings = chat_settings(sluice, name) | {"data.format": format_name}
    done = sluice.call(sluice.command("prepare", settings, flags=["--show", 10**6, "--json"]))
    assert done.returncode == 0, done.stderr

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = ITS_TEMPLATE.read_text()
    found = map(json.loads, done.stdout.splitlines())
    for messages, record in zip(map(messages_of, records), found, strict=True):
        assert record["input_ids"] == tokenizer.apply_chat_template(messages).input_ids
        runs = itertools.groupby(record["labels"], key=lambda label: label != -100)
        trained = [tokenizer.decode(list(run)) for is_trained, run in runs if is_trained]
        assert trained == [answer["content"] + "<|im_end|>" for answer in messages[1::2]]

    run = sluice.train(settings | {"train.steps": 1, "train.global_batch": 2})
    assert run.series("loss") == [pytest.approx(math.log(49152), abs=0.2)]


@pytest.mark.smollm
def test_records_with_an_output_and_a_chosen_answer_need_a_choice(sluice):
    message = sluice.refusal(chat_settings(sluice, "preference_instruction_data.json"))
    assert "several formats: alpaca, preference. Set data.format" in message


def test_dpo_learns_the_preferences(sluice):
    settings = {"model.path": CHECKOUT / "configs/models/byte-llama.json", "optimizer.lr": 1e-3}
    settings |= {"model.tokenizer": "bytes", "objective.type": "dpo", "data.sequence_length": 768}
    settings |= {"data.train": SAMPLES / "data/preference_instruction_data.json", "data.eval": 0.1}
    run = sluice.train(settings | {"train.global_batch": 8, "train.steps": 40}, ranks=2)
    assert run.series("loss")[0] == pytest.approx(math.log(2))
    assert statistics.mean(run.series("accuracy")[-10:]) > 0.75
    assert run.events("eval")[-1]["accuracy"] > 0.75


@pytest.mark.smollm
def test_grpo_runs_on_gsm8k(sluice):
    settings = {
        "model.path": SMOL,
        "data.chat_template": ITS_TEMPLATE,
        "data.train": SAMPLES / "data/gsm8k_train_first2000.jsonl",
    }
    settings |= {"objective.type": "grpo", "objective.group_size": 4, "lora.rank": 4}
    settings |= {"objective.temperature": 0.6, "objective.max_new_tokens": 24}
    settings |= {"data.sequence_length": 320, "train.global_batch": 4, "train.steps": 2}
    run = sluice.train(settings)
    assert "2,000 prompts" in run.done.stdout
    assert (run.series("ratio"), run.series("kl")[0]) == ([1, 1], 0)
    assert all(1 < length <= 24 for length in run.series("length"))
