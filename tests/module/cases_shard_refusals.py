"""What sluice.shard() and its optimizer refuse."""

import copy

import pytest
import torch
from chains import RANK, RANKS, assert_same_bits, chain, squared
from plain import ADAM, settings
from torch import nn

import sluice


def change_data(model, optimizer):
    model[0][0].weight.data.mul_(2)
    optimizer.step()


def step_before_backward(model, optimizer):
    loss = squared(model, torch.ones(2, 16))
    optimizer.step()
    loss.backward()


def thaw(model, optimizer):
    model[2].requires_grad_(True)
    model(torch.ones(2, 16))


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda model, _: model.load_state_dict(chain().state_dict()), "is sharded"),
        (lambda model, _: model.half(), "is sharded"),
        (
            lambda model, _: setattr(model[0][0], "weight", nn.Parameter(torch.ones(1))),
            "is sharded",
        ),
        (change_data, "is sharded"),
        (lambda model, it: it.step(lambda: model.append(nn.Linear(2, 2))), "has been added"),
        (lambda _, optimizer: optimizer.add_param_group({"params": []}), "no group can be added"),
        (lambda model, _: copy.deepcopy(model), "cannot be copied"),
        (lambda model, _: sluice.shard(model), "sharded already"),
        (lambda model, _: sluice.save(model[0], "run"), "not what sluice.shard"),
        (step_before_backward, "Call backward before"),
        (thaw, "was frozen"),
    ],
)
def test_what_would_be_lost_silently_is_refused(misuse, message):
    model = chain()
    model[2].requires_grad_(False)
    model, optimizer = sluice.shard(model, settings())
    assert model.to("cpu").float() is model
    with pytest.raises(RuntimeError, match=message):
        misuse(model, optimizer)
    assert_same_bits(model[0][0].weight.detach(), chain()[0][0].weight.detach())


def test_fp16_refuses_a_loss_that_is_not_scaled():
    model, optimizer = sluice.shard(chain(), settings(**{"train.precision": "fp16"}))
    with pytest.raises(sluice.InputError, match=r"optimizer\.scale"):
        squared(model, torch.ones(2, 16)).backward()
    optimizer.scale(1e6 * squared(model, torch.ones(2, 16))).backward()
    assert optimizer.step().skipped
    assert optimizer.scale(torch.ones(())) <= 65536


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"optimizer": {"learning_rate": 1}}, r"optimizer\.learning_rate"),
        ({"optimizer": {"lr": -1}}, r"optimizer\.lr"),
        ({"schedule": {"type": "cosine"}}, "no bearing"),
        ({"optimizer": {"lr": object()}}, "JSON"),
        ({"memory.device_budget": "1KiB"}, "does not fit"),
    ],
)
def test_bad_settings_are_refused_and_leave_the_model_as_it_was(given, message):
    model = chain()
    with pytest.raises(sluice.InputError, match=message):
        sluice.shard(model, {"train.device": "cpu"} | given)
    assert_same_bits(dict(model.state_dict()), dict(chain().state_dict()))
    assert sluice.shard(model, settings())[1].defaults["lr"] == ADAM["lr"]


@pytest.mark.skipif(RANKS == 1, reason="it takes two to disagree")
def test_ranks_that_disagree_are_told_so():
    with pytest.raises(sluice.InputError, match="rank 1: the model has"):
        sluice.shard(chain(width=16 + RANK), settings())
    model, optimizer = sluice.shard(chain(), settings())
    with pytest.raises(
        sluice.InputError, match=r"rank 0 has come to optimizer\.step\(\), but rank 1"
    ):
        optimizer.step() if RANK == 0 else sluice.state_dict(model)
    optimizer.param_groups[0]["lr"] = RANK
    with pytest.raises(sluice.InputError, match="differ"):
        optimizer.step()


@pytest.mark.parametrize(
    ("name", "tied", "message"),
    [
        ("weight", lambda it: nn.Parameter(it.t()), "0.weight and 1.weight share their memory"),
        ("bias", lambda it: nn.Parameter(it.data[3]), "0.weight and 1.bias share their memory"),
        ("turned", lambda it: it.t(), "turned is a view of 0.weight"),
        ("part", lambda _: torch.jit.script(nn.Tanh()), "1.part is TorchScript"),
    ],
)
def test_what_sharding_would_break_is_refused(name, tied, message):
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    setattr(model[1], name, tied(model[0].weight))
    with pytest.raises(sluice.InputError, match=message):
        sluice.shard(model, settings())


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_run_that_skips_every_step_fails_and_names_the_remedy(precision, recwarn):
    model, optimizer = sluice.shard(nn.Linear(4, 4), settings() | {"train.precision": precision})
    penalty = torch.jit.trace(lambda it: it.float().square().sum() * 1e-3, torch.ones(4, 4))

    def step(weight):
        optimizer.scale(penalty(weight)).backward()
        return optimizer.step()

    for _ in range(19):
        assert step(model.weight).skipped
    assert not step(model.weight.clone()).skipped
    assert any("not finite" in str(it.message) for it in recwarn) == (precision == "fp32")
    with pytest.raises(sluice.Error, match=r"20 steps in a row.*clone\(\)"):
        [step(model.weight) for _ in range(20)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_traced_module_outside_the_model_reads_a_parameter():
    model = nn.Linear(4, 4)
    expected = model.weight.detach().tanh()
    model, _ = sluice.shard(model, settings())
    assert_same_bits(torch.jit.trace(nn.Tanh(), torch.ones(4, 4))(model.weight), expected)


def test_parameters_may_lie_side_by_side_in_one_tensor():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[0].weight.data, model[1].weight.data = both = torch.arange(32.0).view(2, 4, 4)
    model, _ = sluice.shard(model, settings())
    assert_same_bits(sluice.state_dict(model)["1.weight"], both[1])
