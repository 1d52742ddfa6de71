"""Each recipe runs from any folder, with a tiny model and a few records of its data's shape."""

import pytest
import yaml

import oracle
import quantizing
import vision_models
from harness import CHECKOUT
from objectives import PAIRS

RECIPES = {path.stem: path for path in (CHECKOUT / "configs/recipes").glob("*.yaml")}
BYTES = {"vocab_size": 256, "max_position_embeddings": 2048}
MODELS = {"qlora": quantizing.DENSE, "mixture": oracle.MIXTURES["qwen3_moe"]}


def exchange(question, answer):
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


RECORDS = {
    "Capybara": [
        {"messages": exchange(f"Why {n}?", f"For {n}."), "num_turns": 2} for n in range(9)
    ],
    "gsm8k": [{"question": f"{n} + 1?", "answer": f"So it is\n#### {n + 1}"} for n in range(9)],
    "TinyStories": [{"text": f"Once there were {n} gates. " * 30} for n in range(9)],
    "ultrafeedback": [
        {side: exchange(it["prompt"], it[side]) for side in ("chosen", "rejected")}
        | {"score_chosen": 2.0, "score_rejected": 1.0}
        for it in PAIRS
    ],
    "llava": [
        {"images": ["it.png"], "prompt": chat[:1], "completion": chat[1:]}
        for chat in (exchange(f"What is {n}?", "A gate.") for n in range(9))
    ],
}


def stand_in(sluice, data):
    if isinstance(data, list):
        return [source | {"path": stand_in(sluice, source["path"])} for source in data]
    [name] = [name for name in RECORDS if name in data]
    return str(sluice.records(RECORDS[name], f"{name}.jsonl")["data.train"])


def test_the_program_has_the_recipes(sluice):
    assert [line.split()[0] for line in sluice.tool("recipe").splitlines()] == sorted(RECIPES)
    assert sluice.tool("recipe", "lora") == RECIPES["lora"].read_text()


@pytest.mark.long_except("lora")
@pytest.mark.parametrize("name", sorted(RECIPES))
def test_a_recipe_trains(sluice, name):
    sluice.config = RECIPES[name]
    data = stand_in(sluice, yaml.safe_load(RECIPES[name].read_text())["data"]["train"])
    settings = {"model.path": sluice.folder / "model", "data.train": data, "train.steps": 2}
    if name == "images":
        vision_models.save("qwen3_vl", settings["model.path"])
        vision_models.picture(0).save(sluice.folder / "it.png")
    else:
        oracle.save_model(
            MODELS.get(name, oracle.FAMILIES["qwen3"]) | BYTES, settings["model.path"]
        )
        settings["model.tokenizer"] = "bytes"
    if name == "grpo":
        settings |= {"objective.max_new_tokens": 4, "train.global_batch": 8}

    run = sluice.train(settings)
    assert [event["step"] for event in run.events("eval")] == [0, 1, 2]
    assert run.summary["exported"]
    assert run.weights
