"""optimizer.state=bf16 and int8."""

import pytest
import torch

import objectives
import oracle
from harness import OFFLOADED, assert_same_bits, random_records, saved_state
from oracle import FAMILIES, RECIPE, VOCABULARY

pytestmark = pytest.mark.parametrize("state", ["bf16", "int8"])

RECORDS = random_records([31, 7, 19, 44, 12, 5] * 4, VOCABULARY)
# Its embedding spans several chunks, even on three ranks.
WIDE = FAMILIES["qwen3"] | {"vocab_size": 20_011, "num_hidden_layers": 1}


@pytest.mark.long_except("int8")
def test_the_run_and_its_state_follow_torch_optim(sluice, state):
    folder = oracle.save_model(FAMILIES["llama3"], sluice.folder / "model", torch.bfloat16)
    settings = {"model.path": folder, "optimizer.state": state} | sluice.records(RECORDS) | RECIPE
    run = sluice.train(settings, ranks=2)
    trained = oracle.train(folder, RECORDS, RECIPE)
    assert run.series("loss") == pytest.approx(trained.losses, abs=5 / 256)
    assert run.series("grad_norm") == pytest.approx(trained.norms, rel=0.03)

    saved, first = saved_state(run.output / "checkpoints/step-6"), oracle.load_model(folder)
    for name, parameter in trained.model.named_parameters():
        moments = trained.optimizer.state[parameter]
        for part, key in (("first_moment", "exp_avg"), ("second_moment", "exp_avg_sq")):
            # An int8 code's steps are up to an eighth of its value.
            assert (saved[name, part] - moments[key]).norm() < moments[key].norm() / 8
        if parameter.ndim > 1:
            moved = parameter - first.get_parameter(name)
            assert (saved[name, "master"] - parameter).norm() < moved.norm() / 4


@pytest.mark.long
@pytest.mark.parametrize(("ranks", "changes"), [(None, {"optimizer.clip_norm": 0}), (3, {})])
def test_placement_and_resuming_keep_the_bits(sluice, state, ranks, changes):
    settings = {"model.path": sluice.bare_model(WIDE), "optimizer.state": state} | RECIPE | changes
    settings |= sluice.records(RECORDS) | {"memory.nvme_paths": sluice.folder / "swap"}
    settings |= {"memory.host_budget": f"{(ranks or 1) * 20}MiB"}  # which makes the lanes small
    unbroken = sluice.train(settings | {"optimizer.overlap": "none"}, ranks)
    broken = sluice.with_output(settings)
    on_disk = dict.fromkeys(OFFLOADED, "nvme")
    sluice.train(broken | on_disk | {"train.stop_after": 2}, ranks, chaos=1)
    sluice.train(broken | OFFLOADED | {"train.stop_after": 4}, ranks, chaos=2)
    assert_same_bits(sluice.train(broken | {"memory.optimizer": "nvme"}, ranks, chaos=3), unbroken)


@pytest.mark.long
def test_the_rank_count_changes_no_bit_of_the_state(sluice, state):
    """One row a step, so that no sum depends on the ranks."""
    settings = {"model.path": sluice.bare_model(WIDE), "optimizer.state": state} | RECIPE
    settings |= sluice.records(RECORDS[:6]) | {"train.global_batch": 1}
    alone = sluice.train(settings)
    moved = sluice.with_output(settings)
    sluice.train(moved | {"train.stop_after": 2}, ranks=4)
    sluice.train(moved | {"train.stop_after": 4}, ranks=3)
    ends = [run.output / "checkpoints/step-6" for run in (sluice.train(moved), alone)]
    torch.testing.assert_close(*map(saved_state, ends), rtol=0, atol=0)


@pytest.mark.long_except("bf16")
def test_bytes_for_each_parameter(sluice, state):
    settings = {"model.path": sluice.bare_model(WIDE), "optimizer.state": state}
    settings |= sluice.records(RECORDS[:1]) | {"memory.nvme_paths": sluice.folder / "swap"}
    run = sluice.train(settings | {"memory.weights": "nvme", "memory.optimizer": "nvme"})
    parameters = run.summary["parameters"]
    held, saved = {"bf16": (6, 6), "int8": (5.125, 8)}[state]
    assert run.summary["peak_bytes"]["nvme"] / parameters == pytest.approx(held, abs=0.15)
    file = run.output / "checkpoints/step-1/rank-0.safetensors"
    assert file.stat().st_size / parameters == pytest.approx(saved, abs=0.15)


@pytest.mark.long
def test_a_run_goes_on_in_another_format_only_if_told_to(sluice, state):
    settings = {"model.path": sluice.bare_model(FAMILIES["llama3"]), "train.precision": "bf16"}
    settings |= sluice.records(RECORDS) | RECIPE
    exact = sluice.train(settings)
    changed = sluice.with_output(settings)
    sluice.train(changed | {"train.stop_after": 3})
    changed |= {"optimizer.state": state}
    assert "optimizer.state was" in sluice.refusal(changed)
    run = sluice.train(changed | {"checkpoint.allow_changes": "optimizer.state"})
    assert run.series("loss") == pytest.approx(exact.series("loss"), abs=5 / 256)


@pytest.mark.long
def test_a_mixed_reference_starts_as_the_model(sluice, state):
    settings = objectives.dpo_settings(sluice) | {"optimizer.state": state}
    run = sluice.train(settings | {"objective.mixup_alpha": 1, "objective.mixup_every": 3})
    assert [margin == 0 for margin in run.series("margin")] == [
        True,
        True,
        False,
        True,
        False,
        False,
    ]


@pytest.mark.long_except("dpo_settings-bf16")
@pytest.mark.parametrize("settings_of", [objectives.dpo_settings, objectives.grpo_settings])
def test_with_fp8_lora_and_an_objective(sluice, state, settings_of):
    model = objectives.MODEL | {"hidden_size": 48, "intermediate_size": 80, "head_dim": 16}
    settings = settings_of(sluice, model) | {"optimizer.state": state, "train.precision": "fp8"}
    settings |= {"lora.rank": 4, "train.steps": 3}
    resident = sluice.train(settings)
    assert resident.series("margin" if settings["objective.type"] == "dpo" else "kl")[0] == 0
    first, _, last = resident.series("grad_norm")  # GRPO's second step earns no reward
    assert min(first, last) > 0
    assert_same_bits(sluice.train(settings | OFFLOADED, chaos=1), resident)
