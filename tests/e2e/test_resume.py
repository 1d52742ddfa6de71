"""Checkpoints, and what the same command does when it is run again."""

import json
import shutil
from itertools import pairwise
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import oracle
from harness import OFFLOADED, assert_same_bits, random_records, saved_state
from oracle import GPT2, LLAMA, RECIPE, VOCABULARY

FIXTURE = Path(__file__).parent / "fixtures"


@pytest.fixture
def toy(sluice):
    """Three epochs of three steps, shuffled, with dropout, warm-up and evaluation."""
    settings = RECIPE | sluice.records(random_records([9, 4, 12, 7, 15] * 2, VOCABULARY))
    settings |= {"model.path": sluice.bare_model(GPT2), "model.dropout": 0.1, "data.shuffle": True}
    settings |= {"data.eval": "random", "data.sequence_length": 16, "train.eval_every": 2}
    return settings | {"train.epochs": 3}


@pytest.mark.long
def test_stopping_at_every_step_gives_the_bits_of_the_unbroken_run(sluice, toy):
    toy |= {"train.precision": "fp16", "memory.nvme_paths": sluice.folder / "swap"}
    toy |= {"memory.optimizer": "nvme", "memory.gradients": "nvme", "memory.weights": "host"}
    toy |= {"scaler.initial_scale": 2**18, "scaler.growth_interval": 2, "scaler.hysteresis": 2}
    unbroken = sluice.train(toy)
    scales = unbroken.series("loss_scale")
    assert {later / scale for scale, later in pairwise(scales)} == {0.5, 1, 2}

    toy = sluice.with_output(toy)
    for step in range(1, 9):
        stopped = sluice.train(toy | {"train.stop_after": step})
        assert (stopped.summary["status"], stopped.summary["step"]) == ("stopped", step)
    resumed = sluice.train(toy)
    assert_same_bits(resumed, unbroken)
    assert resumed.checkpoints == ["step-8", "step-9"]


@pytest.mark.long
def test_a_checkpoint_of_four_ranks_loads_on_three_and_on_one(sluice, toy):
    toy |= {"train.precision": "bf16"}
    unbroken = sluice.train(toy | {"checkpoint.every": 4, "checkpoint.keep": 3}, ranks=4)
    source = unbroken.output / "checkpoints/step-4"
    for ranks, placement in ((3, OFFLOADED), (1, {})):
        moved = sluice.with_output(toy | placement | {"checkpoint.resume": source})
        again = sluice.train(moved | {"train.stop_after": 4}, ranks).output / "checkpoints/step-4"
        torch.testing.assert_close(saved_state(again), saved_state(source), rtol=0, atol=0)
        run = sluice.train(moved, ranks)
        assert run.series("step") == [5, 6, 7, 8, 9]
        assert run.series("tokens") == unbroken.series("tokens")[4:]
        assert run.series("loss") == pytest.approx(unbroken.series("loss")[4:], abs=5 / 256)


@pytest.mark.long_except("2-little-room")
@pytest.mark.parametrize("room", ["auto", "20MiB"], ids=["ample-room", "little-room"])
@pytest.mark.parametrize("ranks", [None, 2])
def test_a_save_beside_the_next_steps_holds_the_state_of_its_own(sluice, ranks, room):
    wide = LLAMA | {"hidden_size": 192, "intermediate_size": 2048}  # 47 MB of state
    settings = {"model.path": sluice.bare_model(wide), "data.train": "random", "train.steps": 5}
    settings |= {"data.sequence_length": 4, "train.precision": "bf16", "export.at_end": False}
    stopped = sluice.train(settings | {"train.stop_after": 2}, ranks)
    saves = {"checkpoint.every": 2, "checkpoint.keep": 3, "memory.host_budget": room}
    run = sluice.train(settings | saves | {"train.trace_steps": 3}, ranks, chaos=1)
    assert '"snapshot layer 0"' in (run.output / "trace/rank-0.json").read_text()
    states = [saved_state(it.output / "checkpoints/step-2") for it in (run, stopped)]
    torch.testing.assert_close(*states, rtol=0, atol=0)


def test_the_state_is_torch_optims(sluice):
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    records = random_records([9, 4, 12, 7] * 3, VOCABULARY)
    run = sluice.train({"model.path": folder} | sluice.records(records) | RECIPE, ranks=2)
    trained = oracle.train(folder, records, RECIPE)
    state = saved_state(run.output / "checkpoints/step-3")
    for name, parameter in trained.model.named_parameters():
        moments = trained.optimizer.state[parameter]
        for part, key in (("first_moment", "exp_avg"), ("second_moment", "exp_avg_sq")):
            assert (state[name, part] - moments[key]).norm() < 1e-4 * moments[key].norm()


def test_the_version_1_checkpoint_still_resumes(sluice):
    """The fixture must never be made again: it stands for what users have on their disks."""
    sluice.config = FIXTURE / "run.json"
    files = {"model.path": FIXTURE / "model.json", "data.train": FIXTURE / "records.jsonl"}
    sluice.tool("inspect", FIXTURE / "checkpoint-v1", "--verify")
    resumed = sluice.train(files | {"checkpoint.resume": FIXTURE / "checkpoint-v1"})
    assert resumed.series("step") == [4, 5, 6]
    assert resumed.series("loss") == pytest.approx(sluice.train(files).series("loss")[3:], abs=1e-5)


def test_a_run_of_the_first_release_goes_on_with_the_settings_that_it_had(sluice):
    """The fixture must never be made again. Its run has been stopped twice by the end."""
    shutil.copytree(FIXTURE / "run-v1", sluice.folder, dirs_exist_ok=True)
    sluice.config = sluice.folder / "run.json"
    assert "data.overlong=drop" in sluice.refusal({})
    unbroken = sluice.train({"optimizer.lr": 1e-5, "data.overlong": "drop"})

    stopped = {"output": sluice.folder / "stopped"}
    sluice.tool("export", "stopped", "early")
    template = json.loads((sluice.folder / "early/tokenizer_config.json").read_text())
    assert template["chat_template"] == (sluice.folder / "early/chat_template.jinja").read_text()
    sluice.train(stopped | {"train.stop_after": 3})
    run = sluice.train(stopped)
    assert run.series("lr") == unbroken.series("lr")
    assert run.series("loss") == pytest.approx(unbroken.series("loss"), abs=1e-6)
    torch.testing.assert_close(run.weights, unbroken.weights, rtol=0, atol=1e-7)
    (dropped,) = (run.output / "dropped.jsonl").read_text().splitlines()
    assert json.loads(dropped)["line"] == 6


@pytest.mark.long
def test_grpo_of_the_first_release_goes_on_within_its_rollout_as_that_release_did(sluice):
    """The fixture must never be made again. Its own config.json is the config."""
    shutil.copytree(FIXTURE / "run-v1", sluice.folder, dirs_exist_ok=True)
    sluice.config = sluice.folder / "rolling/config.json"
    run = sluice.train({"output": sluice.folder / "rolling", "train.stop_after": None})
    expected = list(
        map(json.loads, (sluice.folder / "grpo-metrics.jsonl").read_text().splitlines())
    )
    for key in ("loss", "kl", "ratio", "grad_norm"):
        assert run.series(key) == pytest.approx([it[key] for it in expected], abs=1e-5)


@pytest.mark.long
def test_a_run_of_the_first_release_is_told_why_its_data_may_differ(sluice):
    shutil.copytree(FIXTURE / "run-v1", sluice.folder, dirs_exist_ok=True)
    sluice.config = sluice.folder / "run.json"
    pairs = sluice.folder / "pairs.jsonl"
    pairs.write_text(pairs.read_text().replace("a", "b"))
    stopped = {"output": sluice.folder / "stopped"}
    message = sluice.refusal(stopped)
    assert "CHANGELOG.md" in message
    advice = message.split("checkpoint.allow_changes=")[1].strip("'\n")
    stopped |= {"checkpoint.allow_changes": advice}
    assert "data.overlong=drop" in sluice.refusal(stopped)  # other data takes a new leave
    run = sluice.train(stopped | {"data.overlong": "drop"})
    assert run.series("step") == [1, 2, 3, 4]


@pytest.mark.long
def test_a_template_that_prints_the_date_resumes_on_another_day(sluice):
    settings = {"model.path": sluice.bare_model(LLAMA | {"vocab_size": 256}), "train.steps": 2}
    settings |= sluice.records([{"prompt": "a", "completion": "b"}]) | {"model.tokenizer": "bytes"}
    template = "{{ strftime_now('%d %b') }}{% for m in messages %}{{ m.content }}{% endfor %}"
    settings = sluice.with_output(settings | {"data.chat_template": template})
    # These two zones are 26 hours apart.
    sluice.train(settings | {"train.stop_after": 1}, prefix=["env", "TZ=WEST+12"])
    shutil.rmtree(sluice.folder / "cache")
    assert sluice.train(settings, prefix=["env", "TZ=EAST-14"]).series("step") == [1, 2]


@pytest.mark.long
def test_a_named_checkpoint_is_obeyed_or_refused_and_never_pruned(sluice, toy):
    toy = sluice.with_output(toy | {"checkpoint.every": 2})
    shelf = sluice.train(toy | {"train.stop_after": 4}).output / "checkpoints"
    other = sluice.train(toy | {"output": sluice.folder / "other", "train.stop_after": 4}).output
    assert "has no checkpoint" in sluice.refusal(toy | {"checkpoint.resume": "nowhere"})
    for path in (shelf / "step-2", other):
        assert "has got to step-4" in sluice.refusal(toy | {"checkpoint.resume": path})

    toy |= {"checkpoint.resume": f"{shelf}/step-4/", "checkpoint.keep": 1}
    assert sluice.train(toy | {"train.stop_after": 6}).checkpoints == ["step-4", "step-6"]
    second_try = {"optimizer.lr": 1e-4, "checkpoint.allow_changes": "optimizer.lr"}
    assert "has got to step-6" in sluice.refusal(toy | second_try)
    run = sluice.train(toy)  # as a job that is requeued
    assert f"Resuming from {shelf}/step-6" in run.done.stdout
    assert run.checkpoints == ["step-4", "step-9"]
    assert f"Evaluating {shelf}/step-4" in sluice.call(sluice.command("eval", toy)).stdout
    assert "has got to step-9" in sluice.refusal(toy | {"checkpoint.resume": other})


@pytest.mark.long
def test_a_checkpoint_that_cannot_be_read_for_now_is_not_damaged(sluice, toy):
    toy = sluice.with_output(toy | {"checkpoint.every": 2})
    shelf = sluice.train(toy | {"train.stop_after": 4}).output / "checkpoints"
    file = shelf / "step-4/rank-0.safetensors"
    aside = file.rename(sluice.folder / "aside")
    file.symlink_to(file.name)  # opening it fails, and not for a missing file
    assert "may well be sound" in sluice.refusal(toy, ranks=2)
    aside.replace(file)
    assert f"Resuming from {shelf}/step-4" in sluice.train(toy).done.stdout


@pytest.mark.long
def test_a_run_with_no_steps_left_does_not_claim_to_have_trained(sluice, toy):
    done = sluice.with_output(toy | {"train.epochs": 1})
    output = sluice.train(done).output
    anything = {"checkpoint.allow_changes": ["train.epochs", "optimizer.lr"]}
    for changes in (
        {"optimizer.lr": 1e-4},
        {"train.epochs": 0.5},
        {"output": sluice.folder / "new", "checkpoint.resume": output},
    ):
        assert "would train nothing" in sluice.refusal(done | anything | changes)
    shutil.rmtree(output / "model")
    assert "No steps are left" in sluice.train(done).done.stdout
    longer = sluice.train(done | anything | {"train.epochs": 3})
    assert "Training for the last 6 of 9 steps" in longer.done.stdout


@pytest.mark.long
def test_a_longer_schedule_says_that_it_lifts_the_rate(sluice, toy):
    toy = sluice.with_output(toy | {"checkpoint.allow_changes": "train.epochs"})
    sluice.train(toy | {"train.stop_after": 4})
    assert "jumps" not in sluice.train(toy).done.stderr
    assert "the learning rate jumps from" in sluice.train(toy | {"train.epochs": 6}).done.stderr


@pytest.mark.long
def test_eval_takes_the_checkpoint_or_the_model_that_it_is_given(sluice, toy):
    base = oracle.save_model(GPT2, sluice.folder / "base")
    toy = sluice.with_output(
        toy | {"model.path": base, "checkpoint.every": 2, "checkpoint.keep": 9}
    )
    run = sluice.train(toy | {"train.stop_after": 4})
    _, early, late = (f"loss {event['loss']:.6f}" for event in run.events("eval"))
    second = run.output / "checkpoints/step-2"
    sluice.tool("export", second, "exported")
    moved = base.rename(sluice.folder / "moved")
    for changes, expected in [
        ({"model.path": second}, early),
        ({"checkpoint.resume": second}, early),
        ({"model.path": "exported"}, early),
        ({"model.path": moved}, late),
    ]:
        assert expected in sluice.call(sluice.command("eval", toy | changes)).stdout


def test_damage_is_named_and_passed_over(sluice, toy):
    toy |= {"checkpoint.every": 2, "checkpoint.keep": 9}
    unbroken = sluice.train(toy, ranks=2)
    shutil.copytree(unbroken.output, sluice.folder / "hurt")
    shelf = sluice.folder / "hurt/checkpoints"
    (shelf.parent / "summary.json").unlink()

    def flip(path):
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)

    (shelf / "step-9/rank-1.safetensors").write_bytes(b"short")
    flip(shelf / "step-8/rank-1.safetensors")
    (shelf / "step-6/rank-0.safetensors").unlink()
    flip(shelf / "step-4/manifest.json")
    assert "altered" in sluice.tool("inspect", shelf / "step-8", "--verify", status=2)
    toy |= {"output": shelf.parent}

    intact = (shelf / "step-2/config.json").read_bytes()
    flip(shelf / "step-2/config.json")
    assert "no checkpoint can be read" in sluice.refusal(toy, ranks=2)
    (shelf / "step-2/config.json").write_bytes(intact)

    run = sluice.train(toy, ranks=2)
    for words in (
        'step-9/rank-1.safetensors" is truncated',
        'step-8/rank-1.safetensors" has been altered',
        'step-6/rank-0.safetensors": No such file',
        'step-4/manifest.json" is damaged',
    ):
        assert words in run.done.stderr
    assert f"Resuming from {shelf}/step-2" in run.done.stdout
    assert "step-8.damaged" in run.checkpoints
    assert_same_bits(run, unbroken)


@pytest.mark.long
def test_running_again(sluice, toy):
    toy = sluice.with_output(toy | {"checkpoint.every": 1, "checkpoint.keep_every": 4})
    sluice.train(toy | {"train.stop_after": 5})
    message = sluice.refusal(toy | {"optimizer.lr": 1, "train.seed": 3})
    assert "optimizer.lr was 0.002" in message
    assert "train.seed was 0" in message
    assert "holds a run" in sluice.refusal(toy | {"checkpoint.resume": False})
    other = sluice.bare_model(GPT2 | {"layer_norm_epsilon": 1e-3}, "other.json")
    assert "model.path was" in sluice.refusal(toy | {"model.path": other})
    edited = sluice.records(random_records([9, 4, 12, 7, 15] * 2, VOCABULARY, 1), "edited.jsonl")
    assert "data.train was" in sluice.refusal(toy | {"data.train": edited["data.train"]})

    toy["data.train"] = toy["data.train"].rename(sluice.folder / "moved.jsonl")
    finished = sluice.train(toy | OFFLOADED | {"train.micro_batch": 1, "export.at_end": False})
    assert finished.checkpoints == ["step-4", "step-8", "step-9"]
    metrics = (finished.output / "metrics.jsonl").read_bytes()
    assert sluice.train(toy).weights
    assert "finished already" in sluice.train(toy).done.stdout
    assert (finished.output / "metrics.jsonl").read_bytes() == metrics

    longer = toy | {"train.epochs": 4}
    assert "train.epochs was 3" in sluice.refusal(longer)
    assert "Did you mean" in sluice.refusal(longer | {"checkpoint.allow_changes": "train.epoch"})
    run = sluice.train(longer | {"checkpoint.allow_changes": "train.epochs"})
    assert run.series("step") == list(range(1, 13))


@pytest.mark.long
def test_a_seed_that_is_an_output_passes_over_its_damage_and_is_left_alone(sluice, toy):
    seed = sluice.train(toy | {"checkpoint.every": 4})
    (seed.output / "checkpoints/step-9/rank-0.safetensors").write_bytes(b"short")
    run = sluice.train(toy | {"checkpoint.resume": seed.output})
    assert run.series("step") == [9]
    assert seed.checkpoints == ["step-8", "step-9"]


@pytest.mark.long
def test_lost_checkpoints_never_mean_a_fresh_start(sluice, toy):
    toy = sluice.with_output(toy)
    shelf = sluice.train(toy | {"train.stop_after": 2}).output / "checkpoints"
    shutil.rmtree(shelf)
    assert "stopped after step 2, but its checkpoints are gone" in sluice.refusal(toy)
    (toy["output"] / "summary.json").unlink()
    shelf.symlink_to(sluice.folder / "unmounted")
    assert "a link to one that is gone" in sluice.refusal(toy)


@pytest.mark.long
def test_the_tokenizer_and_the_precision_are_compared_by_what_they_are(sluice, toy):
    (first := sluice.folder / "first").mkdir()
    (first / "tokenizer.json").write_text("{}")
    toy = sluice.with_output(toy)
    sluice.train(toy | {"model.tokenizer": first, "train.stop_after": 1})
    toy |= {"model.tokenizer": first.rename(sluice.folder / "moved")}
    assert "train.precision was" in sluice.refusal(toy | {"train.precision": "bf16"})
    sluice.train(toy | {"train.precision": "fp32", "train.stop_after": 2})
    (toy["model.tokenizer"] / "tokenizer.json").write_text("{ }")
    message = sluice.refusal(toy)
    assert "model.tokenizer was" in message
    assert "precision" not in message


@pytest.mark.long
def test_an_outdated_export_is_made_again_and_the_old_one_kept(sluice, toy):
    toy = sluice.with_output(toy)
    first = sluice.train(toy).weights
    (toy["output"] / "model/notes.txt").write_text("mine")
    toy |= {"train.epochs": 4, "checkpoint.allow_changes": "train.epochs"}
    sluice.train(toy | {"export.at_end": False})
    run = sluice.train(toy)
    state = saved_state(run.output / "checkpoints/step-12")
    assert all(torch.equal(tensor, state[name, "master"]) for name, tensor in run.weights.items())
    assert (run.output / "model.earlier/notes.txt").read_text() == "mine"
    torch.testing.assert_close(load_file(run.output / "model.earlier/model.safetensors"), first)
    again = sluice.train(toy | {"export.dtype": "bf16"})
    assert {tensor.dtype for tensor in again.weights.values()} == {torch.bfloat16}


def test_a_refusal_that_leaves_the_cache_in_the_output_does_not_block_it(sluice, toy):
    toy = sluice.with_output(toy | {"train.stop_after": 1})
    toy |= {"data.cache": toy["output"] / "scratch/cache"}
    sluice.train(toy | {"data.sequence_length": 2}, status=2)
    assert toy["data.cache"].exists()
    sluice.train(toy)


def test_export_eval_and_loading_the_weights_alone(sluice, toy):
    toy = sluice.with_output(toy | {"model.path": sluice.bare_model(GPT2 | {"vocab_size": 256})})
    toy |= {"model.tokenizer": "bytes"}
    assert "model.json" in sluice.call(sluice.command("eval", toy)).stdout
    run = sluice.train(toy, ranks=3)
    assert "Step: 9" in sluice.tool("inspect", run.output)

    assert "step-9" in sluice.tool("export", run.output, "out/", "--dtype", "bf16")
    exported = load_file(sluice.folder / "out/model.safetensors")
    rounded = {name: tensor.bfloat16() for name, tensor in run.weights.items()}
    torch.testing.assert_close(exported, rounded, rtol=0, atol=0)
    oracle.load_model(sluice.folder / "out")
    assert (sluice.folder / "out/tokenizer.json").exists()
    assert "exists already" in sluice.tool("export", run.output, "out", status=2)

    expected = run.events("eval")[-1]["loss"]
    other = sluice.bare_model(GPT2 | {"vocab_size": 256, "n_layer": 1}, "other.JSON")
    for change in ({}, {"model.path": run.output, "output": "none"}, {"model.path": other}):
        said = sluice.call(sluice.command("eval", toy | change)).stdout
        assert "step-9" in said
        words = said.replace(",", "").split()
        assert float(words[words.index("loss") + 1]) == pytest.approx(expected, abs=1e-5)
    seeded = {"checkpoint.resume": run.output, "checkpoint.allow_changes": "model.path"}
    del toy["output"]
    assert "tensors, but the model has" in sluice.refusal(toy | seeded | {"model.path": other})


def test_fp16_follows_fp32_and_ends_at_the_floor(sluice):
    folder = oracle.save_model(LLAMA, sluice.folder / "model")
    records = random_records([19, 14, 22, 17] * 5, VOCABULARY)
    settings = {"model.path": folder, "train.precision": "fp16"} | sluice.records(records) | RECIPE
    run = sluice.train(settings | OFFLOADED | {"scaler.initial_scale": 1024}, ranks=2)
    trained = oracle.train(folder, records, RECIPE)
    assert run.series("loss") == pytest.approx(trained.losses, abs=5 / 2048)
    assert run.series("grad_norm") == pytest.approx(trained.norms, rel=0.005)

    too_high = {"scaler.initial_scale": 2**32, "scaler.min_scale": 2**30, "checkpoint.every": 1}
    run = sluice.train(settings | too_high | {"checkpoint.keep": 1}, status=1)
    assert run.series("loss_scale") == [2**32, 2**31, 2**30]
    assert "lm_head.weight" in run.done.stderr
    assert "floor" in run.done.stderr
    assert run.checkpoints == ["step-1", "step-2"]
