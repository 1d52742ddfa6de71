"""Where state rests, and when the update runs, never change the result.

tests/engine covers every combination; these check the same through the program and its planner.
"""

import pytest
import torch

import oracle
from harness import OFFLOADED, assert_same_bits
from oracle import GPT2, RECIPE

ON_DISK = {f"memory.{role}": "nvme" for role in ("weights", "gradients", "optimizer")}


@pytest.fixture
def settings(sluice):
    """Tied weights, dropout, active clipping, two sweeps on every rank, and evaluation."""
    return RECIPE | {
        "model.path": sluice.bare_model(GPT2),
        "model.dropout": 0.1,
        "data.train": "random",
        "data.eval": "random",
        "data.sequence_length": 24,
        "train.steps": 4,
        "train.eval_every": 2,
        "train.global_batch": 11,
        "train.micro_batch": 1,
        "train.sweep": 2,
        "memory.nvme_paths": [str(sluice.folder / "a"), str(sluice.folder / "b")],
    }


@pytest.mark.long_except("bf16-3-2")
@pytest.mark.parametrize(("ranks", "sweep"), [(None, 1), (None, 2), (3, 2)])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_offload_gives_the_bits_of_resident_and_serial(sluice, settings, precision, ranks, sweep):
    settings |= {"train.precision": precision, "train.sweep": sweep}
    reference = sluice.train(settings | {"optimizer.overlap": "none"}, ranks)
    assert min(reference.series("grad_norm")) > RECIPE["optimizer.clip_norm"]
    assert reference.summary["plan"]["activations"] == "keep"
    assert reference.summary["io"] is None

    on_host = sluice.train(settings | OFFLOADED | {"memory.activations": "host"}, ranks, chaos=1)
    assert_same_bits(on_host, reference)
    assert on_host.summary["plan"]["optimizer"] == "host"

    on_disk = sluice.train(settings | ON_DISK | {"memory.activations": "nvme"}, ranks, chaos=2)
    assert_same_bits(on_disk, reference)
    assert on_disk.summary["peak_bytes"]["nvme"] > 0
    assert not list((sluice.folder / "a").iterdir())


def test_a_budget_changes_the_plan_but_not_the_bits(sluice, settings):
    settings |= {"model.path": sluice.bare_model(GPT2 | {"n_embd": 120, "n_layer": 6})}
    reference = sluice.train(settings)
    budget = reference.summary["peak_bytes"]["device"] // 2
    squeezed = sluice.train(
        settings | {"memory.device_budget": budget, "memory.host_budget": "6MiB"}
    )
    assert_same_bits(squeezed, reference)
    assert set(squeezed.summary["plan"]["optimizer"]) >= {"device", "nvme"}
    assert squeezed.summary["peak_bytes"]["device"] <= budget
    assert squeezed.summary["peak_bytes"]["host"] <= 6 * 2**20


@pytest.mark.long
def test_random_weights_data_order_and_dropout_do_not_depend_on_ranks(sluice, settings):
    text = sluice.folder / "text.txt"
    text.write_text(" ".join(str(number * number) for number in range(400)))
    settings |= {"model.tokenizer": "bytes", "data.train": text, "data.eval": 0.1}
    settings |= {"model.path": sluice.bare_model(GPT2 | {"vocab_size": 256})}
    alone = sluice.train(settings)
    for ranks in (2, 3):
        shared = sluice.train(settings | {"train.micro_batch": ranks}, ranks)
        assert shared.series("loss") == pytest.approx(alone.series("loss"), abs=1e-5)
        torch.testing.assert_close(shared.weights, alone.weights, rtol=0, atol=2e-5)
    for change in ({"train.seed": 1}, {"model.dropout": 0}, {"data.shuffle": False}):
        other = sluice.train(settings | change)
        assert other.series("loss")[0] != pytest.approx(alone.series("loss")[0], abs=1e-4)


def test_random_weights_are_drawn_as_transformers_draws_them(sluice):
    config = GPT2 | {"n_embd": 120, "initializer_range": 0.02}
    settings = {"model.path": sluice.bare_model(config), "data.train": "random", "train.steps": 1}
    ours = sluice.train(settings | {"optimizer.lr": 0, "data.sequence_length": 4}).weights
    theirs = oracle.transformers.AutoModelForCausalLM.from_config(
        oracle.transformers.AutoConfig.for_model(**config)
    ).state_dict()
    for name, tensor in ours.items():
        assert tensor.mean().item() == pytest.approx(theirs[name].mean().item(), abs=1e-3), name
        assert tensor.std().item() == pytest.approx(theirs[name].std().item(), rel=0.05), name


@pytest.mark.long
@pytest.mark.parametrize("placement", [{}, OFFLOADED], ids=["resident", "offloaded"])
def test_collective_traffic_grows_with_sweeps_and_not_with_micro_batches(
    sluice, settings, placement
):
    def train(micro_batches, sweeps):
        split = {"train.sweep": micro_batches, "train.global_batch": 2 * micro_batches * sweeps}
        return sluice.train(settings | placement | split | {"train.steps": 2}, ranks=2)

    one = train(micro_batches=1, sweeps=1)
    (received,) = set(one.series("collective_bytes"))
    # The other rank's half of each fp32 unit comes twice as weights and once as a gradient, give or
    # take padding and the units that stay for backward.
    half = 4 * one.summary["parameters"] / 2
    assert 2 * half <= received <= 4 * half
    assert set(train(micro_batches=6, sweeps=1).series("collective_bytes")) == {received}
    assert set(train(micro_batches=2, sweeps=3).series("collective_bytes")) == {3 * received}
