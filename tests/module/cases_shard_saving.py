"""A sharded model's checkpoints and exports."""

import awkward
import numpy
import pytest
import torch
from chains import RANK, assert_same_bits, chain, rows_of, squared, train
from plain import Plain, assert_steps_match, make_steps, settings
from safetensors.torch import load_file
from torch import nn

import sluice


def test_a_resume_restores_extra_state_and_buffers_that_came_later(folder):
    class Counting(nn.Linear):
        count = 0

        def __init__(self):
            super().__init__(2, 2)
            self.register_buffer("first", None)

        def get_extra_state(self):
            return {"count": self.count}

        def set_extra_state(self, state):
            self.count = state["count"]

    saved, resumed = (sluice.shard(Counting(), settings())[0] for _ in range(2))
    saved.count, saved.first = 3, torch.ones(2)
    sluice.save(saved, folder)
    sluice.resume(resumed, folder)
    assert (resumed.count, resumed.first.tolist()) == (3, [1, 1])


def test_a_resumed_run_has_the_same_bits_in_another_placement(folder):
    def start(placement):
        model = awkward.new_model()
        model.features.append(nn.Dropout(0.2))
        model, optimizer = sluice.shard(model, settings(placement, folder))
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)

    def go_on(model, optimizer, scheduler, first):
        for step in range(first, 5):
            train(model, optimizer, steps[step : step + 1], awkward.loss_of)
            scheduler.step()
            if step in (0, 1):  # the branch that is seldom taken has had no gradient yet
                sluice.save(model, folder / "run", scheduler=scheduler)
        return sluice.state_dict(model)

    steps = make_steps(awkward.make_batch, 5)
    model, optimizer, scheduler = start("device")
    assert sluice.resume(model, folder / "run", scheduler=scheduler) == 0
    torch.manual_seed(RANK)
    unbroken = go_on(model, optimizer, scheduler, 0)
    model, optimizer, scheduler = start("nvme")
    assert sluice.resume(model, folder / "run", scheduler=scheduler) == 2
    assert_same_bits(go_on(model, optimizer, scheduler, 2), unbroken)


def test_a_checkpoint_of_another_model_or_state_is_refused(folder):
    def sharded(model):
        model[0].requires_grad_(False)
        return sluice.shard(model, settings())

    model, optimizer = sharded(chain())
    train(model, optimizer, make_steps(rows_of(), 1))
    sluice.save(model, folder)
    other = chain()
    other[0][0].weight.data[-1, -1] += 1
    with pytest.raises(sluice.InputError, match="other frozen parameters"):
        sluice.resume(sharded(other)[0], folder)
    with pytest.raises(sluice.InputError, match=r"3\.0\.weight"):
        sluice.resume(sharded(chain(4))[0], folder)
    with pytest.raises(sluice.InputError, match="another run"):
        sluice.save(sharded(chain())[0], folder)


def test_a_checkpoint_with_frozen_parameters_moves_from_replicas_to_shards(folder):
    def frozen():
        model = chain()
        model[0].requires_grad_(False)
        return model

    plain, steps = Plain(frozen()), make_steps(rows_of(), 2)
    model, optimizer = sluice.shard(frozen(), settings() | {"train.shard_ranks": 1})
    assert_steps_match(model, optimizer, plain, squared, steps[:1])
    sluice.save(model, folder)
    model, optimizer = sluice.shard(frozen(), settings())
    assert sluice.resume(model, folder) == 1
    assert_steps_match(model, optimizer, plain, squared, steps[1:])


def test_an_export_loads_into_the_plain_model(folder):
    model, optimizer = sluice.shard(awkward.new_model(), settings())
    for _ in range(2):  # the first is set aside
        train(model, optimizer, make_steps(awkward.make_batch, 1), awkward.loss_of)
        sluice.export(model, folder / "model")
    plain = awkward.new_model()
    plain.load_state_dict(load_file(folder / "model/model.safetensors"))
    assert_same_bits(dict(plain.state_dict()), sluice.state_dict(model))
    assert len(list(folder.glob("*/model.safetensors"))) == 2
    with pytest.raises(sluice.InputError, match="other files"):
        sluice.export(model, folder)
    sluice.save(model, folder / "model/run")
    with pytest.raises(sluice.InputError, match="other files"):
        sluice.export(model, folder / "model")


def test_a_schedule_in_numpys_numbers_is_saved(folder):
    def start():
        model, optimizer = sluice.shard(nn.Linear(2, 2), settings())
        return model, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda it: numpy.cos(it + 1))

    model, scheduler = start()
    scheduler.history = numpy.arange(3, dtype=numpy.float32)
    sluice.save(model, folder, scheduler=scheduler)
    model, resumed = start()
    sluice.resume(model, folder, scheduler=resumed)
    assert resumed.history.tolist() == [0, 1, 2]
    assert resumed.get_last_lr() == scheduler.get_last_lr()
