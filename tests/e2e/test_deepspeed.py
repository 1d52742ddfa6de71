"""deepspeed=FILE in whole runs. tests/deepspeed has the meaning of each key."""

import json
import math

import pytest

from harness import assert_same_bits
from oracle import LLAMA

FILE = {
    "train_micro_batch_size_per_gpu": 1,
    "gradient_accumulation_steps": 2,
    "gradient_clipping": "auto",
    "optimizer": {"type": "AdamW", "params": {"lr": 0.01}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": 3}},
    "zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu", "pin_memroy": True}},
}


def settings_with(sluice, file):
    path = sluice.folder / "ds.json"
    path.write_text(json.dumps(file))
    settings = {"model.path": sluice.bare_model(LLAMA), "data.train": "random", "deepspeed": path}
    return settings | {"data.sequence_length": 8, "train.steps": 4}


def test_a_run_follows_the_file_and_its_saved_config_needs_it_no_more(sluice):
    settings = settings_with(sluice, FILE)
    run = sluice.train(settings, ranks=2)
    assert run.series("tokens") == [1 * 2 * 2 * 8] * 4
    assert run.series("lr") == pytest.approx([0, 0, 0.01 * math.log(2, 3), 0.01], rel=1e-15)
    assert (run.summary["plan"]["optimizer"], run.summary["plan"]["micro_batch"]) == ("host", 1)
    for words in ("stage 3 is used", "used: optimizer.lr=0.01", "unset: optimizer.clip_norm"):
        assert run.done.stdout.count(words) == 1
    assert run.done.stderr.count("Did you mean pin_memory?") == 1

    settings["deepspeed"].unlink()
    sluice.config = run.output / "config.json"
    assert_same_bits(sluice.train({}, ranks=2), run)


@pytest.mark.long
def test_a_resume_goes_by_what_the_file_says(sluice):
    settings = sluice.with_output(settings_with(sluice, FILE))
    sluice.train(settings | {"train.stop_after": 2})
    assert "train.global_batch was 2, and is now 4" in sluice.refusal(settings, ranks=2)
    settings_with(sluice, FILE | {"gradient_clipping": 0.5})
    assert "optimizer.clip_norm was 1.0, and is now 0.5" in sluice.refusal(settings)

    settings_with(sluice, FILE | {"zero_optimization": {"stage": 3}})
    moved = settings["deepspeed"].rename(sluice.folder / "moved.json")
    assert "Resuming" in sluice.train(settings | {"deepspeed": moved}).done.stdout


@pytest.mark.long
def test_the_files_placement_gives_way_but_the_users_does_not(sluice):
    file = {"train_batch_size": 1, "zero_optimization": {"offload_optimizer": {"device": "none"}}}
    settings = settings_with(sluice, file)
    settings["model.path"] = sluice.bare_model(LLAMA | {"num_hidden_layers": 40})
    settings["memory.device_budget"] = "3MiB"
    assert "does not fit" in sluice.refusal(settings | {"memory.optimizer": "device"})

    run = sluice.train(settings)
    assert "uses memory.gradients=auto memory.optimizer=auto instead" in run.done.stderr
    assert "host" in run.summary["plan"]["optimizer"]
    assert sluice.plan(settings)["plan"] == run.summary["plan"]
    assert json.loads((run.output / "config.json").read_text())["memory"]["optimizer"] == "auto"


def test_the_files_micro_batch_gives_way_but_not_its_batch(sluice):
    settings = settings_with(sluice, {"train_micro_batch_size_per_gpu": 4096})
    plan = sluice.plan(settings | {"memory.device_budget": "8MiB"})["plan"]
    assert plan["micro_batch"] < 4096 <= plan["micro_batch"] * plan["sweep"] * plan["sweeps"]
