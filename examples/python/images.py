"""Trains a vision-language model on chats with images, and needs nothing from the network.

It makes a tiny Gemma 3 with random weights, and teaches it to name the colour of a picture. For a
real run, give `model.path` a hub name and `data.train` your own file. Afterwards, try:

    sluice generate runs/images/run/model --prompt "Which colour?" --image runs/images/blue-0.png
"""

import json
import random
from pathlib import Path

import PIL.Image
import tokenizers
import transformers

import sluice

FOLDER = Path("runs/images")
COLOURS = ["red", "green", "blue"]
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{{ '<start_of_image>' if part.type == 'image' else part.text }}{% endfor %}<end_of_turn>"
    "{% endfor %}{{ 'assistant: ' if add_generation_prompt }}"
)


def write_model(folder: Path) -> None:
    marks = {
        "boi_token": "<start_of_image>",
        "eoi_token": "<end_of_image>",
        "image_token": "<image>",
    }
    words = ["<unk>", "user", "assistant", ":", "Which", "colour", "?", *COLOURS]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({it: id for id, it in enumerate(words)}, "<unk>")
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.TokenizersBackend(
        tokenizer_object=backend, eos_token="<end_of_turn>", extra_special_tokens=marks
    )
    images = transformers.Gemma3ImageProcessor(size={"height": 16, "width": 16})
    transformers.Gemma3Processor(images, tokenizer, TEMPLATE, image_seq_length=4).save_pretrained(
        folder
    )

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
    }
    config = transformers.Gemma3Config(
        text_config=sizes
        | {"vocab_size": len(tokenizer), "head_dim": 8, "eos_token_id": tokenizer.eos_token_id},
        vision_config=sizes | {"image_size": 16, "patch_size": 4, "vision_use_head": False},
        mm_tokens_per_image=4,
        image_token_index=tokenizer.image_token_id,
    )
    transformers.set_seed(0)
    transformers.Gemma3ForConditionalGeneration(config).save_pretrained(folder)


def write_data(file: Path) -> None:
    """An image's path starts from the folder of the data file."""
    generator = random.Random(0)
    with file.open("w") as lines:
        for number in range(16):
            for channel, colour in enumerate(COLOURS):
                shade = [generator.randrange(80) + 170 * (it == channel) for it in range(3)]
                name = f"{colour}-{number}.png"
                PIL.Image.new("RGB", (40, 30), tuple(shade)).save(file.parent / name)
                record = {"prompt": "Which colour?", "completion": colour, "images": [name]}
                print(json.dumps(record), file=lines)


def main() -> None:
    config = {
        "output": str(FOLDER / "run"),
        "model": {
            "path": str(FOLDER / "base"),
            "implementation": "transformers",
            "freeze": "vision_tower",
        },
        "data": {"train": str(FOLDER / "chats.jsonl"), "eval": 0.1},
        "train": {"steps": 60, "global_batch": 6},
        "optimizer": {"lr": 5e-3},
    }
    if sluice.rank() == 0:
        write_model(FOLDER / "base")
        write_data(FOLDER / "chats.jsonl")
        (FOLDER / "run.json").write_text(json.dumps(config))
    sluice.train(FOLDER / "run.json")  # the same as `sluice train runs/images/run.json`


if __name__ == "__main__":
    main()
