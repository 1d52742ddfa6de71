"""The wheel that SLUICE_WHEEL names, installed in an environment of its own."""

import json
import os
import re
import shutil

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers

import harness
from oracle import LLAMA

WHEEL = os.environ.get("SLUICE_WHEEL")
pytestmark = [
    pytest.mark.long,
    pytest.mark.cold,
    pytest.mark.skipif(not WHEEL, reason="SLUICE_WHEEL names no wheel"),
]


def test_it_tokenizes_with_its_own_package_and_trains_on_two_ranks(sluice, packages):
    words = ["<unk>", "water", "runs", "through", "the", "gate"]
    tokenizer = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    folder = sluice.folder / "tokenizer"
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<unk>"}))
    text = sluice.folder / "text.txt"
    text.write_text("water runs through the gate " * 200)
    with (packages / "sluice/__init__.py").open("a") as package:
        package.write("open('imported', 'w').close()\n")

    settings = {"model.path": sluice.bare_model(LLAMA), "model.tokenizer": folder}
    settings |= {"data.train": text, "data.sequence_length": 16, "optimizer.lr": 1e-2}
    run = sluice.train(settings | {"train.steps": 10, "train.global_batch": 4}, ranks=2)
    assert (sluice.folder / "imported").exists()
    assert run.summary["ranks"] == 2
    assert run.series("loss")[-1] < run.series("loss")[0] / 2


def test_it_says_so_when_torch_is_missing(sluice, packages):
    (packages / "borrowed.pth").unlink()
    assert "has no torch" in sluice.tool("--version", status=2)


def run_example(sluice, name, ranks=None):
    launcher = [harness.CHECKOUT / "scripts/mpirun.sh", "-n", str(ranks)] if ranks else []
    script = shutil.copy(harness.CHECKOUT / f"examples/python/{name}.py", sluice.folder)
    done = sluice.call(
        [*launcher, harness.PROGRAM.with_name("python"), script],
        {"XDG_CACHE_HOME": str(sluice.folder)},
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def test_the_plain_loop_learns_on_two_ranks(sluice, packages):
    assert float(re.search(r"step 60: loss ([\d.]+)", run_example(sluice, "loop", 2))[1]) < 0.2
    assert list(packages.glob("sluice/_engine.*.so"))
    assert (sluice.folder / "runs/loop/model/model.safetensors").exists()


def test_the_trainer_script_saves_a_model(sluice, packages):
    run_example(sluice, "trainer")
    assert list(sluice.folder.rglob("model.safetensors"))


def test_the_image_run_learns_its_colours(sluice, packages):
    run_example(sluice, "images")
    flags = ["--prompt", "Which colour?", "--image", "runs/images/green-0.png", "train.device=cpu"]
    assert sluice.tool("generate", "runs/images/run/model", *flags).split()[0] == "green"
