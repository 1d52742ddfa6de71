"""No run passes off weights that are not finite, and none loses the last sound ones."""

import math

import pytest

import oracle
from harness import assert_same_bits, random_records, saved_state
from oracle import LLAMA, RECIPE, VOCABULARY


@pytest.fixture
def brief(sluice):
    settings = {"model.path": sluice.bare_model(LLAMA), "data.train": "random"}
    settings |= {"data.sequence_length": 8, "train.steps": 12, "train.global_batch": 4}
    return sluice.with_output(settings | {"optimizer.lr": 1e-3})


def model_with(sluice, name, index, value, config=LLAMA):
    return oracle.save_model_with(config, sluice.folder / "model", name, index, value)


def assert_failed(run):
    assert run.summary["status"] == "failed"
    assert run.done.stderr.count("error: ") == 1
    assert not list(run.output.glob("model*"))


@pytest.mark.long_except("changes0")
@pytest.mark.parametrize(
    "changes",
    [
        {"train.precision": "fp16", "optimizer.lr": 1e5},
        {"optimizer.lr": 1e300, "train.steps": 3},
        # The only loss is finite, and so are the weights, but they give no finite loss.
        {
            "train.precision": "fp16",
            "optimizer.lr": 1e3,
            "scaler.initial_scale": 1,
            "train.steps": 1,
        },
        {"optimizer.lr": 1e300, "train.steps": 1, "checkpoint.at_end": False},
        {"optimizer.lr": 1e300, "train.stop_after": 1, "optimizer.clip_norm": 0},
    ],
)
def test_a_run_that_diverges_fails_and_saves_nothing(sluice, brief, changes):
    run = sluice.train(brief | changes, status=1)
    assert_failed(run)
    assert "not finite" in run.summary["error"]
    assert not list(run.output.glob("checkpoints/*"))


@pytest.mark.long_except("changes0-*")
@pytest.mark.parametrize(
    ("changes", "lr", "ranks"),
    [
        ({"train.precision": "fp16", "checkpoint.every": 2}, 1e3, None),
        ({"train.precision": "fp16", "checkpoint.every": 1}, 1e3, 2),
        ({"checkpoint.every": 1}, 1e39, 3),
    ],
)
def test_the_last_sound_checkpoint_is_kept_named_and_resumed(sluice, brief, changes, lr, ranks):
    brief |= changes | {"checkpoint.keep": 1, "checkpoint.allow_changes": "optimizer.lr"}
    brief |= {"train.steps": 40, "scaler.initial_scale": 256}
    sluice.train(brief | {"train.stop_after": 4}, ranks)
    run = sluice.train(brief | {"optimizer.lr": lr}, ranks, status=1)
    assert_failed(run)
    assert run.checkpoints == ["step-4"]
    assert f'sound checkpoint is "{run.output}/checkpoints/step-4"' in run.done.stderr
    state = saved_state(run.output / "checkpoints/step-4")
    assert all(tensor.isfinite().all() for tensor in state.values())

    run = sluice.train(brief | {"train.stop_after": 6}, ranks)
    assert run.series("step") == [1, 2, 3, 4, 5, 6]
    assert not any(run.series("skipped"))


@pytest.mark.long
def test_a_model_that_is_not_finite_is_neither_trained_evaluated_nor_sampled(sluice, brief):
    brief |= {"model.path": model_with(sluice, "model.norm.weight", 0, math.nan)}
    assert_failed(sluice.train(brief, status=1))
    done = sluice.call(sluice.command("eval", brief | {"data.eval": "random"}))
    assert (done.returncode, "not finite" in done.stderr) == (1, True)
    done = sluice.generate(brief["model.path"], [[1, 2], [3]], ranks=2, status=1)
    assert (done.stdout, done.stderr.count("not finite")) == ("", 1)


def test_a_run_that_has_skipped_every_step_has_not_trained(sluice, brief):
    brief |= {"train.precision": "fp16", "scaler.initial_scale": 2**40, "train.steps": 3}
    run = sluice.train(brief, status=1)
    assert_failed(run)
    assert "all 3 steps were skipped" in run.summary["error"]


@pytest.mark.long
def test_a_weight_that_fp16_cannot_hold_is_not_exported_as_infinite(sluice, brief):
    brief |= {"model.path": model_with(sluice, "model.embed_tokens.weight", (7, 3), 1e5)}
    run = sluice.train(brief | {"export.dtype": "fp16", "train.steps": 1}, status=1)
    assert_failed(run)
    assert "embed_tokens.weight holds 100000, which is too large for fp16" in run.done.stderr
    assert "too large" in sluice.tool("export", run.output, "half", "--dtype=fp16", status=2)
    assert not list(sluice.folder.glob("half*"))
    sluice.tool("export", run.output, "brain", "--dtype=bf16")


def one_bad_batch(sluice, config=LLAMA):
    """Only the third batch of five holds the token whose embedding is not finite."""
    records = random_records([9] * 20, VOCABULARY - 1)
    records[9]["input_ids"][2] = VOCABULARY - 1
    folder = model_with(sluice, "model.embed_tokens.weight", VOCABULARY - 1, math.inf, config)
    settings = {"model.path": folder, "lora.rank": 2, "optimizer.clip_norm": 0}
    return RECIPE | sluice.records(records) | settings


@pytest.mark.long_except("None-4")
@pytest.mark.parametrize(("ranks", "sweep"), [(None, 4), (3, 1)])
def test_a_loss_that_is_not_finite_skips_its_step_in_every_overlap(sluice, ranks, sweep):
    settings = one_bad_batch(sluice) | {"train.micro_batch": 1, "train.sweep": sweep}
    run = sluice.train(settings | {"optimizer.overlap": "backward"}, ranks, chaos=1)
    assert run.series("skipped") == [False, False, True, False, False]
    assert "so the step is skipped" in run.done.stderr
    assert_same_bits(run, sluice.train(settings | {"optimizer.overlap": "none"}, ranks))


@pytest.mark.long
def test_a_run_that_ends_on_such_a_loss_fails_also_when_it_is_run_again(sluice):
    settings = sluice.with_output(one_bad_batch(sluice) | {"train.steps": 3})
    for _ in range(2):
        run = sluice.train(settings, status=1)
        assert_failed(run)
        assert "the loss of the last step, 3, is not finite" in run.summary["error"]
        assert run.checkpoints == ["step-3"]
