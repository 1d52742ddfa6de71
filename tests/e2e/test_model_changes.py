"""model.freeze, model.config and model.add_tokens."""

import json

import peft
import pytest
import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import oracle
from harness import OFFLOADED, random_records
from oracle import FAMILIES, RECIPE, VOCABULARY

pytestmark = pytest.mark.filterwarnings("ignore:.*(tie_word_emb|embedding_layers|adapter keys)")

RECORDS = random_records([31, 7, 19, 44, 12, 5] * 2, VOCABULARY)
NEW = ["<call>", "<done>"]
TEXTS = [f"w{n} <call> w{n + 9} w7 <done> w{2 * n}" for n in range(1, 13)]
FORCED = {"model.implementation": "transformers"}


def settings_for(sluice, family):
    base = oracle.save_model(FAMILIES[family], sluice.folder / "base")
    return {"model.path": base} | sluice.records(RECORDS) | RECIPE


@pytest.mark.long_except("smollm-*")
@pytest.mark.parametrize(
    ("family", "patterns", "decay"),
    [
        ("smollm", ["lm_head", "layers.0", "mlp"], 0.1),
        ("qwen2", ["q_proj.weight", "v_proj.bias", "up_proj", "*norm"], 0),
        ("gpt2", ["wte", "c_attn.weight", "ln_1.weight", "c_fc.bias"], 0.1),
        ("gpt_oss", ["router.weight", "gate_up_proj_bias", "down_proj", "sinks"], 0.1),
    ],
)
def test_frozen_parameters_stay_and_the_rest_match_pytorch(sluice, family, patterns, decay):
    settings = settings_for(sluice, family) | {"model.freeze": patterns}
    settings |= {"optimizer.weight_decay": decay}
    model = oracle.load_model(settings["model.path"])
    for name, parameter in model.named_parameters(remove_duplicate=False):
        if any(f".{it}.".replace(".*", "") in f".{name}." for it in patterns):
            parameter.requires_grad_(False)
    run = sluice.train(settings | OFFLOADED, ranks=2, chaos=1)
    oracle.assert_matches(run, oracle.train_model(model, RECORDS, settings))
    assert run.summary["trained_parameters"] == model.num_parameters(only_trainable=True)


@pytest.mark.long
def test_a_freeze_that_cannot_be_followed_is_refused(sluice):
    settings = settings_for(sluice, "llama3")
    for pattern, finding in (
        ("layer.0", "names no"),
        ("*", "nothing to"),
        ("q_proj", "that decay"),
    ):
        assert finding in sluice.refusal(settings | {"model.freeze": pattern})


@pytest.mark.long_except("full")
@pytest.mark.parametrize("more", [{}, {"lora.rank": 2}, FORCED], ids=["full", "lora", "forced"])
def test_a_changed_config_is_trained_and_exported(sluice, more):
    settings = settings_for(sluice, "llama2")
    changes = {"rope_scaling": {"type": "linear", "factor": 4.0}, "max_position_embeddings": 999}
    run = sluice.train(settings | more | {"model.config": changes})

    file = settings["model.path"] / "config.json"
    stored = json.loads(file.read_text())
    rope = stored["rope_parameters"] | {"rope_type": "linear", "factor": 4.0}
    exported = oracle.load_model(run.output / "model")
    assert rope.items() <= exported.config.rope_parameters.items()
    assert exported.config.max_position_embeddings == 999
    if "lora.rank" in more:  # whose checkpoint finds the changes by itself
        sluice.tool("export", run.output, "merged")
        oracle.assert_same_loss(oracle.load_model(sluice.folder / "merged"), exported, RECORDS)
        return
    file.write_text(json.dumps(stored | {"rope_parameters": rope}))
    oracle.assert_matches(run, oracle.train(settings["model.path"], RECORDS, RECIPE))


def with_words(sluice, family):
    """The settings, the base as transformers grows it, and the records as it tokenizes them."""
    settings = settings_for(sluice, family) | {"model.add_tokens": NEW}
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(VOCABULARY)}, unk_token="w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=words, eos_token="w100")
    tokenizer.save_pretrained(settings["model.path"])

    tokenizer.add_tokens(NEW, special_tokens=True)
    model = oracle.load_model(settings["model.path"])
    model.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    for matrix in (model.get_input_embeddings(), model.get_output_embeddings()):
        matrix.weight.data[VOCABULARY:] = matrix.weight.data[:VOCABULARY].mean(0)
    records = [{"input_ids": [*tokenizer.encode(text), 100]} for text in TEXTS]
    return settings | sluice.records([{"text": text} for text in TEXTS]), model, records


@pytest.mark.long
@pytest.mark.parametrize(("family", "more"), [("llama3", {}), ("smollm", {}), ("llama3", FORCED)])
def test_added_tokens_grow_the_model_as_transformers_does(sluice, family, more):
    settings, model, records = with_words(sluice, family)
    stopped = sluice.with_output(settings | more)
    sluice.train(stopped | {"train.stop_after": 1}, ranks=2)
    run = sluice.train(stopped)
    oracle.assert_matches(run, oracle.train_model(model, records, RECIPE))
    tokenizer = transformers.AutoTokenizer.from_pretrained(run.output / "model")
    assert tokenizer.encode("<done> w1<call>") == [VOCABULARY + 1, 1, VOCABULARY]


@pytest.mark.long_except("smollm")
@pytest.mark.parametrize("family", ["smollm", "llama3"])
def test_lora_trains_added_tokens_and_its_adapter_finds_them(sluice, family):
    settings, model, records = with_words(sluice, family)
    settings |= {"lora.rank": 3}
    start = sluice.train(settings | {"optimizer.lr": 0, "train.steps": 1})
    model = peft.PeftModel.from_pretrained(model, start.output / "model", is_trainable=True)
    trained = oracle.train_model(model, records, RECIPE)
    run = sluice.train(settings)
    oracle.assert_same_steps(run, trained)

    loaded = peft.AutoPeftModelForCausalLM.from_pretrained(run.output / "model")
    oracle.assert_same_loss(loaded, trained.model, records)
    sluice.tool("export", run.output, "merged", "--merge-lora")
    oracle.assert_same_loss(oracle.load_model(sluice.folder / "merged"), trained.model, records)

    del settings["model.path"], settings["model.add_tokens"]
    again = sluice.train(settings | {"lora.start_from": run.output / "model", "train.steps": 1})
    with torch.no_grad():
        expected = oracle.loss_of(loaded, records[:4]).item()
    assert again.series("loss") == pytest.approx([expected], abs=1e-4)
