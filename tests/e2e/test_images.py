"""Vision-language models on chats with images, beside transformers and their own processors."""

import base64
import json
import os
import shutil

import PIL.Image
import pyarrow.parquet
import pytest
import torch
import transformers

import adapters
import oracle
import vision_models
from harness import OFFLOADED, PROGRAM, completions, weights_in
from vision_models import answer, encoded, picture, question

pytestmark = pytest.mark.long

# The towers' key biases have a gradient of mere rounding, which a smaller eps would blow up.
RECIPE = oracle.RECIPE | {"train.global_batch": 3, "optimizer.eps": 1e-4}
# On three ranks, some have no image in a step, and one step has none at all.
IMAGES = [[(0, 24, 16)], [], [(1, 16, 32), (2, 40, 40)], [], [], [], [(3, 9, 31)], []]


def chats_with(image_of):
    return [
        [
            question(f"What is {number}?", list(map(image_of, images))),
            answer(f"It is {number}{'!' * number}"),
        ]
        for number, images in enumerate(IMAGES)
    ]


def set_up(sluice, kind):
    """The settings of a run whose images are files beside its data, and the model's processor."""
    processor = vision_models.save(kind, sluice.folder / "model")
    (sluice.folder / "data").mkdir()

    def as_file(image):
        picture(*image).save(sluice.folder / f"data/{image[0]}.png")
        return f"{image[0]}.png"

    data = sluice.records([{"messages": it} for it in chats_with(as_file)], "data/chats.jsonl")
    model = {"model.path": sluice.folder / "model", "model.implementation": "transformers"}
    return model | data | RECIPE, processor


def train(model, processor):
    chats = chats_with(lambda image: picture(*image))
    batches = [chats[first : first + 3] for first in range(0, len(chats), 3)]
    return oracle.optimize(
        model, batches, lambda it: vision_models.loss_of(model, processor, it), RECIPE
    )


@pytest.mark.parametrize("kind", vision_models.KINDS)
def test_a_model_matches_transformers_and_generates_as_it_does(sluice, kind):
    settings, processor = set_up(sluice, kind)
    oracle.forbid_repeats(settings["model.path"])
    trained = train(oracle.load_model(settings["model.path"]), processor)
    ranks = 3 if kind in ("qwen3_vl", "gemma3") else None
    run = sluice.train(settings | OFFLOADED | {"memory.activations": "recompute"}, ranks=ranks)
    oracle.assert_matches(run, trained)

    files = [sluice.folder / f"data/{number}.png" for number in (1, 2)]
    prompts = [{"prompt": "Look.", "images": list(map(str, it))} for it in (files, [], files[:1])]
    done = sluice.generate(
        run.output / "model", prompts, "--max-tokens", 7, "model.implementation=transformers"
    )
    exported = transformers.AutoProcessor.from_pretrained(run.output / "model")
    for prompt, ids in zip(prompts, completions(done), strict=True):
        chat = [question(prompt["prompt"], list(map(PIL.Image.open, prompt["images"])))]
        inputs = vision_models.inputs_of(exported, chat, add_generation_prompt=True)
        expected = oracle.load_model(run.output / "model").generate(
            **inputs, max_new_tokens=7, do_sample=False
        )
        assert ids == expected[0, inputs["input_ids"].shape[1] :].tolist()

    if kind == "gemma3":  # whose native layers take no images
        flags = [
            "--prompt",
            "Look.",
            "--image",
            files[0],
            "--image",
            files[1],
            "--max-tokens",
            "7",
            "--json",
        ]
        by_flags = sluice.call(
            [PROGRAM, "generate", run.output / "model", "train.device=cpu", *flags]
        )
        assert completions(by_flags) == completions(done)[:1], by_flags.stderr


def test_the_tower_can_be_frozen(sluice):
    settings, processor = set_up(sluice, "qwen3_vl")
    model = oracle.load_model(settings["model.path"])
    model.model.visual.requires_grad_(False)
    run = sluice.train(settings | {"model.freeze": "visual"})
    oracle.assert_matches(run, train(model, processor))
    assert run.summary["trained_parameters"] == model.num_parameters(only_trainable=True)
    base = weights_in(settings["model.path"])
    assert all(torch.equal(it, base[name]) for name, it in run.weights.items() if "visual" in name)
    assert "names no parameter" in sluice.refusal(settings | {"model.freeze": "vision"})


def test_lora_leaves_the_tower_alone_and_loads_in_peft(sluice):
    settings, processor = set_up(sluice, "smolvlm")
    settings |= {"lora.rank": 3}
    trained = train(adapters.untrained(sluice, settings), processor)
    run = sluice.train(settings)
    adapters.assert_matches(run, trained)
    assert all("text_model" in name for name in run.weights)


def prepared(sluice, settings, data):
    done = sluice.call(sluice.command("prepare", settings | data, flags=["--show", "20", "--json"]))
    assert done.returncode == 0, done.stderr
    return [json.loads(line)["input_ids"] for line in done.stdout.splitlines()]


def test_every_spelling_of_an_image_gives_the_processors_tokens(sluice):
    settings, processor = set_up(sluice, "qwen2_5_vl")
    image = picture(1, 16, 32)
    path, text = str(sluice.folder / "data/1.png"), base64.b64encode(encoded(image)).decode()
    turned = PIL.Image.Exif()
    turned[0x0112] = 6  # as a phone stores an upright picture
    (sluice.folder / "turned.jpg").write_bytes(
        encoded(picture(1, 32, 16).convert("L"), "JPEG", exif=turned)
    )

    def chat(content):
        return [{"role": "user", "content": content}, {"role": "assistant", "content": "So."}]

    def with_part(part):
        return {"messages": chat([part, {"type": "text", "text": "Hm?"}])}

    records = [
        with_part({"type": "image_url", "image_url": {"url": f"data:image/png;base64,{text}"}}),
        with_part({"type": "image", "source": {"type": "base64", "data": text}}),
        with_part({"type": "image", "url": f"file://{path}"}),
        with_part({"type": "image", "path": "turned.jpg"}),
        with_part({"type": "image", "text": None}) | {"images": [path]},
        {"messages": chat("<image>Hm?"), "images": [path]},
        {"messages": chat("Hm?"), "image": path},
        {"messages": chat("<image>Hm?"), "image_path": path, "videos": []},
        with_part({"type": "image", "base64": text}),
        {"messages": [chat("Hm?")[0] | {"images": [text]}, chat("")[1]]},
    ]
    row = {
        "prompt": "Hm?",
        "completion": "So.",
        "images": [{"bytes": encoded(image), "path": "gone.png"}],
    }
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([row]), sluice.folder / "rows.parquet")
    files = [str(sluice.records(records)["data.train"]), str(sluice.folder / "rows.parquet")]
    expected = vision_models.inputs_of(processor, [question("Hm?", [image]), answer("So.")])[
        "input_ids"
    ][0]
    assert prepared(sluice, settings, {"data.train": files}) == [expected.tolist()] * 11


def test_a_text_beside_an_image_is_its_caption(sluice):
    settings, processor = set_up(sluice, "qwen2_5_vl")
    settings |= sluice.records([{"text": "So.", "image": "data/1.png"}])
    chat = [question("", [picture(1, 16, 32)]), answer("So.")]
    expected = vision_models.inputs_of(processor, chat)["input_ids"]
    assert prepared(sluice, settings, {}) == expected.tolist()
    (alone,) = prepared(sluice, settings, {"data.leave_out": "media"})
    assert processor.decode(alone, skip_special_tokens=True) == "So."


def test_a_bad_image_is_named_and_refused_or_listed(sluice):
    settings, _ = set_up(sluice, "gemma3")
    (sluice.folder / "cut.png").write_bytes(encoded(picture(0))[:200])
    (sluice.folder / "text.png").write_text("<html>")
    PIL.Image.new("1", (11_000, 10_000)).save(sluice.folder / "huge.png")
    causes = {
        "cut.png": 'cut.png", which is broken',
        "text.png": 'text.png", which is none of',
        "huge.png": 'huge.png", which is over the limit',
        "gone.png": "'gone.png', which cannot be read",
        "http://localhost/a.png": "fetches no address",
    }
    records = [
        {"prompt": "Hm?", "completion": "So.", "images": [it]} for it in (*causes, "data/0.png")
    ]
    records.append({"prompt": "<image><image>", "completion": "So.", "images": ["data/0.png"]})
    records.append({"prompt": "Hm?", "completion": "<image_soft_token>", "images": ["data/0.png"]})
    records.append({"prompt": "<video>Hm?", "completion": "So.", "videos": ["a.mp4"]})
    settings |= sluice.records(records)
    assert "line 1 of" in sluice.refusal(settings)
    run = sluice.train(settings | {"data.skip_bad_records": True})
    reasons = [
        json.loads(it)["reason"] for it in (run.output / "dropped.jsonl").read_text().splitlines()
    ]
    for reason, cause in zip(
        reasons,
        [*causes.values(), "places for 2 image", "in its text <image_soft_token>", "has videos"],
        strict=True,
    ):
        assert cause in reason

    assert "model.implementation=transformers" in sluice.refusal(
        settings | {"model.implementation": "auto"}
    )


def test_one_question_on_other_images_is_no_copy_of_what_is_held_out(sluice):
    settings, _ = set_up(sluice, "gemma3")

    def about(*numbers):
        return [
            {"prompt": "Hm?", "completion": "So.", "images": [f"data/{it}.png"]} for it in numbers
        ]

    held_out = sluice.records(about(0), "eval.jsonl")["data.train"]
    run = sluice.train(settings | sluice.records(about(0, 1, 2)) | {"data.eval": held_out})
    assert [
        json.loads(it)["line"] for it in (run.output / "dropped.jsonl").read_text().splitlines()
    ] == [1]


def test_the_cache_never_gives_the_tokens_of_other_images(sluice):
    settings, _ = set_up(sluice, "qwen2_5_vl")
    first = prepared(sluice, settings, {})
    shutil.copytree(sluice.folder / "data", sluice.folder / "copy")
    picture(0, 32, 32).save(sluice.folder / "copy/0.png")
    of_the_copy = prepared(sluice, settings, {"data.train": sluice.folder / "copy/chats.jsonl"})
    assert len(of_the_copy[0]) > len(first[0])

    picture(0, 32, 32).save(sluice.folder / "data/0.png")
    assert prepared(sluice, settings, {}) == of_the_copy
    picture(1, 32, 32).save(sluice.folder / "data/0.png")
    os.utime(sluice.folder / "data/0.png", (0, 0))  # so that only its checksum tells
    assert '0.png" has changed' in sluice.train(settings, status=1).done.stderr
