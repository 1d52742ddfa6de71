"""The templates that data.chat_template knows by name render as their families' own do."""

import json
import re

import pytest
from chatting import Model, chat, template

SYSTEM = [{"role": "system", "content": "Be brief."}]
TURNS = chat("One?", "Yes.", "Two?", "No.")


@pytest.mark.long_except("llama3-*")
@pytest.mark.parametrize(
    ("name", "theirs", "end"),
    [
        ("llama3", "llama3", "<|eot_id|>"),
        ("gemma", "gemma3", "<end_of_turn>"),
        ("phi3", "phi3", "<|end|>"),
    ],
)
def test_a_named_template_is_its_familys(sluice, name, theirs, end):
    model = Model(sluice.folder / "tokenizer", [template(theirs)])
    config = {"model_type": "gpt2", "n_embd": 8, "n_head": 1, "n_layer": 1}
    settings = {"model.path": sluice.bare_model(config), "model.tokenizer": model.path.parent}
    settings |= sluice.records([{"messages": SYSTEM + TURNS}]) | {"data.chat_template": name}
    done = sluice.call(sluice.command("prepare", settings, flags=["--show", 1, "--json"]))
    record = json.loads(done.stdout)

    expected = model.render(template(theirs), SYSTEM + TURNS)
    assert model.decode(record["input_ids"]).rstrip() == re.sub(r"</s>$", "", expected).rstrip()
    assert model.decode([it for it in record["labels"] if it != -100]) == f"Yes.{end}No.{end}"
