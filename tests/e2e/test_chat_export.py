"""A model that was trained on chats is served with the template that it was trained with."""

import datetime
import json

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

pytestmark = [pytest.mark.long, pytest.mark.smollm]

SMOL = "HuggingFaceTB/SmolLM2-135M"  # it has ChatML's markers, and no template
GPT2 = "openai-community/gpt2"  # it has neither
MODEL = {"model_type": "gpt2", "n_embd": 16, "n_head": 1, "n_layer": 1, "n_positions": 256}
MODEL |= {"vocab_size": 50257, "bos_token_id": 0, "eos_token_id": 0}

MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
TURNS = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{{ '<|im_start|>assistant\\n' if add_generation_prompt else eos_token }}"
)
DATED = "{{ strftime_now('%a %-d %b %Y') }}\n" + TURNS


def settings_for(sluice, tokenizer, record, **data):
    settings = {"model.path": sluice.bare_model(MODEL), "model.tokenizer": tokenizer}
    settings |= {f"data.{key}": value for key, value in data.items()}
    return sluice.records([record]) | settings | {"checkpoint.at_end": False}


def shown(sluice, settings):
    done = sluice.call(sluice.command("prepare", settings, flags=["--show", 9, "--json"]))
    assert done.returncode == 0, done.stderr
    return list(map(json.loads, done.stdout.splitlines()))


def with_template(sluice, source):
    """SmolLM2's tokenizer, with `source` in each of the files that may hold a template."""
    folder = sluice.folder / "tokenizer"
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": source}))
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": source}))
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|endoftext|>"}')
    return folder


def test_the_export_has_one_template_with_its_arguments_and_its_date(sluice):
    source = "{{ greeting }} {{ options }}\n" + DATED
    (sluice.folder / "mine.jinja").write_text(source, encoding="utf-8-sig", newline="\r\n")
    arguments = {"greeting": 'A "é"\n\\', "options": {"a": [1.5, None, False]}}
    settings = settings_for(
        sluice,
        with_template(sluice, "{{ messages }}"),
        {"messages": MESSAGES},
        chat_template="mine.jinja",
        template_args=arguments,
        template_date="2024-02-09",
    )
    export = sluice.train(settings).output / "model"

    saved = (export / "chat_template.jinja").read_bytes().decode()
    assert saved.endswith(source)
    assert json.loads((export / "tokenizer_config.json").read_text())["chat_template"] == saved
    assert not (export / "chat_template.json").exists()

    tokenizer = AutoTokenizer.from_pretrained(export)
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        MESSAGES, chat_template=source, strftime_now=datetime.date(2024, 2, 9).strftime, **arguments
    )
    assert shown(sluice, settings)[0]["input_ids"] == expected.input_ids
    assert tokenizer.apply_chat_template(MESSAGES).input_ids == expected.input_ids
    assert tokenizer.apply_chat_template(MESSAGES, tokenize=False, greeting="B").startswith("B {")

    assert tokenizer.eos_token == "<|im_end|>"
    assert json.loads((export / "special_tokens_map.json").read_text())["eos_token"] == "<|im_end|>"
    assert GenerationConfig.from_pretrained(export).eos_token_id == [0, tokenizer.eos_token_id]


@pytest.mark.parametrize(("source", "files"), [(TURNS, 1), (DATED, 2)], ids=["plain", "dated"])
def test_the_cache_depends_on_the_date_only_if_the_template_prints_it(sluice, source, files):
    settings = settings_for(sluice, with_template(sluice, source), {"messages": MESSAGES})
    dates = ("2024-02-09", "2024-02-10")
    ids = {str(shown(sluice, settings | {"data.template_date": date})) for date in dates}
    assert len(ids) == len(list((sluice.folder / "cache").glob("*.tokens"))) == files


def test_a_template_for_tools_is_used_and_saved_beside_the_default(sluice):
    sources = {"default": DATED + "\n", "tool_use": "{{ tools }}" + DATED}
    folder = with_template(sluice, [{"name": k, "template": v} for k, v in sources.items()])
    settings = settings_for(sluice, folder, {}, template_date="2024-02-09")
    tools = [[{"type": "function", "function": {"name": "add"}}], None]
    settings |= sluice.records([{"messages": MESSAGES, "tools": each} for each in tools])
    tokenizer = AutoTokenizer.from_pretrained(sluice.train(settings).output / "model")
    for record, each in zip(shown(sluice, settings), tools, strict=True):
        assert record["input_ids"] == tokenizer.apply_chat_template(MESSAGES, each).input_ids
        assert "Fri 9 Feb 2024" in tokenizer.decode(record["input_ids"])


def test_chatml_has_tools_and_thoughts(sluice):
    call = {"type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
    tools = [{"type": "function", "function": {"name": "add"}}]
    messages = [
        {"role": "developer", "content": "Be brief."},
        {"role": "user", "content": "Sum?"},
        {"role": "assistant", "content": None, "reasoning_content": "Ask.", "tool_calls": [call]},
        {"role": "tool", "content": "2"},
        {"role": "assistant", "content": "Two"},
    ]
    settings = settings_for(sluice, SMOL, {"messages": messages, "tools": tools})
    assert "data.chat_template=chatml" in sluice.refusal(settings)

    settings["data.chat_template"] = "chatml"
    [record] = shown(sluice, settings)
    tokenizer = AutoTokenizer.from_pretrained(sluice.train(settings).output / "model")
    assert record["input_ids"] == tokenizer.apply_chat_template(messages, tools).input_ids
    assert tokenizer.decode(record["input_ids"]).startswith("<|im_start|>system\nBe brief.\n\n")
    assert tokenizer.decode([label for label in record["labels"] if label != -100]) == (
        '<think>\nAsk.\n</think>\n\n<tool_call>\n{"name": "add", "arguments": {"a": 1}}\n'
        "</tool_call><|im_end|>Two<|im_end|>"
    )


@pytest.mark.parametrize(
    ("source", "ending"),
    [("chatml", "<|endoftext|>"), (TURNS.replace("eos_token", "''"), "<|im_end|><|endoftext|>")],
    ids=["named", "given"],
)
def test_a_model_stops_although_its_tokenizer_lacks_the_markers(sluice, source, ending):
    settings = settings_for(sluice, GPT2, {"messages": MESSAGES}, chat_template=source)
    export = sluice.train(settings | {"train.epochs": 80, "optimizer.lr": 2e-2}).output / "model"
    tokenizer = AutoTokenizer.from_pretrained(export)
    prompt = tokenizer.apply_chat_template(
        MESSAGES[:1], add_generation_prompt=True, return_tensors="pt"
    )
    [ids] = AutoModelForCausalLM.from_pretrained(export).generate(**prompt, max_new_tokens=20)
    assert tokenizer.decode(ids[prompt.input_ids.shape[1] :]) == "Hello" + ending


def test_a_template_that_only_the_processor_has_is_used_and_exported(sluice):
    folder = sluice.folder / "tokenizer"
    AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TURNS}))
    settings = settings_for(sluice, folder, {"messages": MESSAGES})
    expected = AutoTokenizer.from_pretrained(SMOL).apply_chat_template(
        MESSAGES, chat_template=TURNS
    )
    assert shown(sluice, settings)[0]["input_ids"] == expected.input_ids
    exported = AutoTokenizer.from_pretrained(sluice.train(settings).output / "model")
    assert exported.apply_chat_template(MESSAGES).input_ids == expected.input_ids
