"""sluice.shard() on hand-written models, beside plain PyTorch."""

import copy
import types

import awkward
import numpy
import pytest
import torch
from chains import RANK, RANKS, assert_same_bits, chain, rows_of, squared, train
from plain import PLACEMENTS, Plain, assert_steps_match, make_steps, one_by_one, settings
from torch import nn

import sluice


@pytest.mark.parametrize("backward", [one_by_one, sluice.backward])
@pytest.mark.parametrize("placement", PLACEMENTS)
def test_an_awkward_model_matches_pytorch_on_ranks_that_branch(placement, backward, folder):
    def count(step, rank):
        return 0 if (step, rank) == (1, 1) else 2 + rank % 2

    # In lock-step a layer that is called twice sees the micro-batches in another order.
    def make_batch(step, rank, index):
        batch = awkward.make_batch(step, rank, index)
        return (
            batch
            if backward is one_by_one
            else batch | {"order": tuple(dict.fromkeys(batch["order"]))}
        )

    model = awkward.new_model()
    plain = Plain(model)
    model, optimizer = sluice.shard(model, settings(placement, folder))
    assert_steps_match(
        model, optimizer, plain, awkward.loss_of, make_steps(make_batch, 5, count), backward
    )


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_placement_changes_no_bit(precision, folder):
    outcomes = []
    for placement in PLACEMENTS:
        model, optimizer = sluice.shard(
            awkward.new_model(), settings(placement, folder, **{"train.precision": precision})
        )
        results = train(model, optimizer, make_steps(awkward.make_batch), awkward.loss_of)
        outcomes.append((results, sluice.state_dict(model)))
    for results, state in outcomes[1:]:
        assert results == outcomes[0][0]
        assert_same_bits(state, outcomes[0][1])


@pytest.mark.parametrize(
    "more",
    [
        {"train.precision": "bf16"},
        {"train.precision": "fp16", "scaler.initial_scale": 1024},
        {"optimizer.state": "bf16"},
        {"optimizer.state": "int8"},
    ],
    ids=str,
)
def test_lower_precisions_follow_fp32(more):
    model = chain()
    plain = Plain(model)
    start = copy.deepcopy(model.state_dict())
    model, optimizer = sluice.shard(model, settings() | more)
    steps = make_steps(rows_of(), 6)
    for (losses, result), by_rank in zip(train(model, optimizer, steps), steps, strict=True):
        expected, norm = plain.step(squared, by_rank)
        assert losses == pytest.approx(expected[RANK], rel=0.02)
        assert result.grad_norm == pytest.approx(norm, rel=0.05)

    def moved(state):
        return torch.cat([(state[name] - it).flatten() for name, it in start.items()])

    assert (
        torch.cosine_similarity(moved(sluice.state_dict(model)), moved(plain.model.state_dict()), 0)
        > 0.97
    )


def test_groups_and_schedulers_work_as_in_torch():
    def groups(model):
        return [
            {"params": model[0].parameters(), "lr": 1e-2, "weight_decay": 0.3},
            {
                "params": [model[1][0].bias, model[2][3].weight],
                "betas": (0.5, 0.9),
                "weight_decay": 0,
            },
            {"params": model[1][3].weight, "eps": 1e-3},
        ]

    model = chain()
    plain = Plain(model, groups)
    listed = {it for group in plain.optimizer.param_groups for it in group["params"]}
    for parameter in set(plain.model.parameters()) - listed:
        parameter.requires_grad_(False)
    model, optimizer = sluice.shard(model, settings(), groups=groups(model))
    assert isinstance(optimizer, torch.optim.Optimizer)
    schedulers = [  # it changes the first beta too
        torch.optim.lr_scheduler.OneCycleLR(it, [1e-2, 2e-3, 5e-3], total_steps=8)
        for it in (optimizer, plain.optimizer)
    ]
    assert_steps_match(
        model,
        optimizer,
        plain,
        squared,
        make_steps(rows_of(), 6),
        after_step=lambda: [it.step() for it in schedulers],
    )


def test_a_parameter_can_be_frozen_for_a_while():
    model = chain()
    plain = Plain(model)
    model, optimizer = sluice.shard(model, settings())
    for is_trained in (False, True):
        for each in (model, plain.model):
            each[1][0].requires_grad_(is_trained)
        assert_steps_match(model, optimizer, plain, squared, make_steps(rows_of(), 2))


def test_all_ranks_start_from_the_first_ranks_values():
    def seeded(seed):
        torch.manual_seed(seed)
        model = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5))
        model[1].running_mean.normal_()
        return model

    model, _ = sluice.shard(seeded(RANK), settings())
    assert_same_bits(sluice.state_dict(model), dict(seeded(0).state_dict()))


class CountingDriver:
    def __init__(self, model):
        self.calls = []
        self._driver = model._sluice.hooks.driver
        model._sluice.hooks.driver = self

    def __getattr__(self, name):
        def call(*arguments):
            if name in ("acquire", "hand_in") and self.calls[-1:] != [(name, *arguments)]:
                self.calls.append((name, *arguments))
            return getattr(self._driver, name)(*arguments)

        return call


@pytest.mark.parametrize("placement", ["device", "mixed"])
def test_micro_batches_in_lock_step_visit_each_layer_once_each_way(placement, folder):
    model, _ = sluice.shard(chain(), settings(placement, folder))
    driver = CountingDriver(model)
    sluice.backward(model, lambda rows: squared(model, rows), torch.randn(4, 8, 16))
    forward = [("acquire", layer, False) for layer in range(3)]
    back = [it for layer in (2, 1, 0) for it in (("acquire", layer, True), ("hand_in", layer))]
    assert driver.calls == forward + back


def test_each_micro_batch_keeps_its_own_grad_mode_and_autocast():
    def loss_of(model, batch):
        kind, rows = batch
        with torch.set_grad_enabled(kind != 0), torch.autocast("cpu", enabled=kind == 1):
            first = model(rows)
            assert (first.requires_grad, first.dtype == torch.bfloat16) == (kind != 0, kind == 1)
        return squared(model, rows + (first.detach() if kind != 1 else 0))

    model = chain()
    plain = Plain(model)
    model, optimizer = sluice.shard(model, settings())
    steps = make_steps(lambda step, rank, index: (index, torch.randn(8, 16)), 2, lambda *_: 3)
    assert_steps_match(model, optimizer, plain, loss_of, steps)


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = chain()
        self.layers[1].insert(1, nn.BatchNorm1d(64, affine=False))
        # The norm cancels these, so Adam would only amplify their rounding errors.
        self.layers[0][3].bias = self.layers[1][0].bias = None
        self.temperature = 1.0

    def forward(self, rows):
        return self.layers(rows) * self.temperature


def with_own_temperature(model, batch):
    model.temperature = 1.0 + batch[0] % 2
    return squared(model, batch[1])


def with_one_layer_in_eval_mode(model, batch):
    model.layers[1].train(batch[0] != 1)
    return squared(model, batch[1])


def with_a_hook_of_its_own(model, batch):
    seen = []
    with model.layers[0].register_forward_hook(lambda *call: seen.append(call[2])):
        return squared(model, batch[1]) + seen[-1].square().mean()


def with_a_lasting_hook(model, batch):
    return squared(model, batch[1]) + model.seen["first"].square().mean()


@pytest.mark.parametrize(
    "loss_of",
    [
        with_own_temperature,
        with_one_layer_in_eval_mode,
        with_a_hook_of_its_own,
        with_a_lasting_hook,
    ],
)
def test_micro_batches_do_not_see_what_another_does_to_the_model(loss_of):
    model = Tempered()
    plain = Plain(model)
    for each in (model, plain.model) if loss_of is with_a_lasting_hook else ():
        each.seen = {}
        each.layers[0].register_forward_hook(
            lambda *call, seen=each.seen: seen.update(first=call[2])
        )
    model, optimizer = sluice.shard(model, settings())
    steps = make_steps(lambda step, rank, index: (index, torch.randn(8, 16)), 2, lambda *_: 4)
    assert_steps_match(model, optimizer, plain, loss_of, steps)


class Keeping(nn.Module):
    """A layer that leaves a loss of its own for the program to add."""

    def __init__(self, kept, keep):
        super().__init__()
        self.inner = nn.Linear(16, 16)
        self.register_buffer("calls", torch.ones(()))
        self.kept, self.keep = kept, keep

    def forward(self, rows):
        if self.keep is None:
            return self.inner(rows) * self.calls.add_(0.1)
        rows = self.inner(rows)
        self.keep(self, rows.square().mean())
        return rows


def restart(layer):
    if isinstance(layer.kept, list):
        layer.kept.clear()


@pytest.mark.parametrize(
    ("kept", "keep", "read"),
    [
        ([], lambda it, loss: it.kept.append(loss), lambda it: sum(it.kept)),
        ({"loss": 0}, lambda it, loss: it.kept.update(loss=loss), lambda it: it.kept["loss"]),
        (
            types.SimpleNamespace(loss=None),
            lambda it, loss: setattr(it.kept, "loss", loss),
            lambda it: it.kept.loss,
        ),
        (None, None, lambda it: it.calls.item()),
    ],
    ids=["list", "dict", "object", "buffer"],
)
def test_micro_batches_do_not_see_what_another_leaves_in_a_layer(kept, keep, read):
    def loss_of(model, rows):
        restart(model[0])
        return squared(model, rows) + read(model[0])

    torch.manual_seed(0)
    model = nn.Sequential(Keeping(copy.deepcopy(kept), keep), nn.Linear(16, 16), nn.Linear(16, 16))
    plain = Plain(model)
    model, optimizer = sluice.shard(model, settings())
    steps = make_steps(lambda *_: torch.randn(8, 16), 2, lambda *_: 3)
    assert_steps_match(model, optimizer, plain, loss_of, steps)


class Stateful(nn.Module):
    def __init__(self, state):
        super().__init__()
        self.attention = nn.MultiheadAttention(16, 2, bias=False)
        self.generator = torch.Generator().manual_seed(0)
        self.gain = torch.ones(())
        self.register_buffer("codes", torch.ones(state))

    def forward(self, query, key):
        self.gain.mul_(1.1)
        self.codes.data.mul_(0.9)
        noise = torch.rand((), generator=self.generator) + numpy.random.rand()
        scale = noise * self.gain * self.codes[0] * (1 if query is key else 0)
        return (self.attention(query, key, key)[0] * scale).tanh()


@pytest.mark.parametrize("state", [8, 100_000])
def test_a_recomputed_layer_computes_what_it_did(state):
    class Stack(nn.ModuleList):
        def forward(self, rows):
            for layer in self:
                rows = rows + layer(rows, rows)
            return rows

    def run(policy):
        torch.manual_seed(0)
        numpy.random.seed(0)
        model = Stack(Stateful(state) for _ in range(3))
        model, optimizer = sluice.shard(model, settings(**{"memory.activations": policy}))
        train(model, optimizer, make_steps(rows_of(), 2))
        return sluice.state_dict(model)

    assert_same_bits(run("recompute"), run("keep"))


def test_a_parameters_hooks_see_its_gradient():
    model = chain()
    plain = Plain(model)
    model[0][0].weight.register_hook(torch.triu)
    model, optimizer = sluice.shard(model, settings())
    plain.model[0][0].weight.register_hook(torch.triu)
    for each in (model, plain.model):
        each[1][0].bias.register_hook(torch.neg)
    assert_steps_match(model, optimizer, plain, squared, make_steps(rows_of(), 2))
    squared(model, torch.ones(2, 16)).backward()
    with pytest.warns(match="optimizer.clip_norm"):
        nn.utils.clip_grad_norm_(model.parameters(), 1)


def test_a_program_for_fp32_runs_in_bf16():
    model, optimizer = sluice.shard(chain(), settings(**{"train.precision": "bf16"}))
    rows = torch.ones(2, 16)
    loss = nn.functional.mse_loss(model(rows), rows)
    (loss + nn.functional.linear(rows, model[0][0].weight).sum()).backward()
    assert not optimizer.step().skipped


def test_a_micro_batch_that_raises_leaves_the_model_usable():
    def failing(batch):
        with torch.no_grad():
            model(batch)
        return 1 / (len(batch) - 3) * squared(model, batch)

    model = chain()
    plain = Plain(model)
    model, optimizer = sluice.shard(model, settings())
    with pytest.raises(ZeroDivisionError):
        sluice.backward(model, failing, [torch.randn(count, 16) for count in (2, 3, 4)])
    assert torch.is_grad_enabled()
    squared(model, torch.randn(4, 16)).backward()
    model.zero_grad()
    assert_steps_match(model, optimizer, plain, squared, make_steps(rows_of(), 2))


@pytest.mark.parametrize("rows", [64, 512, 2048])
def test_activations_stay_within_the_budget_with_no_setting(rows):
    """With ever more rows they are kept, then recomputed, then offloaded too."""

    def run(more):
        model, optimizer = sluice.shard(chain(24, 32, dropout=0.1), settings() | more)
        tiers = model._sluice.hooks.activations.tiers
        calls, peaks = [], []
        for layer in model:
            layer[1].register_forward_hook(lambda *_: calls.append(peaks.append(dict(tiers.held))))
        steps = make_steps(rows_of(32, rows), 2, lambda *_: 1)
        train(model, optimizer, steps)
        assert not any(tiers.held.values())
        peak = {tier: max(it[tier] for it in peaks) for tier in tiers.held}
        return (
            sluice.state_dict(model),
            len(calls) > 2 * 24,
            peak,
            model._sluice.hooks.driver.device_room,
        )

    state, recomputes, peak, room = run({"memory.device_budget": "12MiB"})
    assert_same_bits(state, run({"memory.activations": "keep"})[0])
    assert peak["device"] <= room < 12 * 2**20
    assert (recomputes, peak["host"] > 0) == (rows > 64, rows > 512)


def test_an_input_that_is_changed_in_place_is_not_recomputed_from(folder):
    class Residual(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(
                nn.Sequential(nn.Tanh(), nn.Linear(16, 16)) for _ in range(3)
            )

        def forward(self, rows):
            rows = rows.clone()
            for layer in self.layers:
                rows += layer(rows)
            return rows

    torch.manual_seed(0)
    model = Residual()
    plain = Plain(model)
    model, optimizer = sluice.shard(model, settings("mixed", folder))
    assert_steps_match(model, optimizer, plain, squared, make_steps(rows_of(), 2))


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.TransformerEncoderLayer(16, 2, 24, dropout=0),
        lambda: nn.utils.parametrizations.weight_norm(nn.Linear(16, 16)),
        lambda: nn.GRU(16, 16, 2),
    ],
    ids=["attention", "weight_norm", "gru"],
)
def test_torchs_own_modules_match(layer, folder):
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.ModuleList(layer() for _ in range(3))

        def forward(self, rows):
            for each in self.layers:
                rows = each(rows)
                rows = rows[0] if isinstance(rows, tuple) else rows
            return rows

    torch.manual_seed(0)
    model = Stack()
    plain = Plain(model)
    # A bias of the keys has a gradient of mere rounding, which Adam would blow up.
    plain.optimizer.param_groups[1]["eps"] = plain.optimizer.param_groups[0]["eps"] = 1e-4
    model, optimizer = sluice.shard(model, settings("mixed", folder, **{"optimizer.eps": 1e-4}))
    assert_steps_match(model, optimizer, plain, squared, make_steps(rows_of(), 3))


def test_a_gradient_that_is_not_finite_on_one_rank_skips_the_step_on_all():
    model = chain()
    plain = Plain(model)
    model, optimizer = sluice.shard(model, settings("host"))
    (squared(model, torch.randn(4, 16)) * (torch.inf if RANK == RANKS - 1 else 1)).backward()
    assert optimizer.step().skipped
    assert optimizer.step() == (0, True)  # with no gradient at all
    assert_steps_match(model, optimizer, plain, squared, make_steps(rows_of(), 2))


def test_one_rank_can_evaluate_while_the_others_wait():
    model = chain()
    reference = copy.deepcopy(model)
    model, _ = sluice.shard(model, settings("host"))
    rows = torch.ones(2, 16)
    with torch.inference_mode():
        outputs = [model(rows) for _ in range(3 if RANK == 0 else 0)]
        weights = dict(model.state_dict()) if RANK == RANKS - 1 else None
    assert_same_bits(sluice.all_gather(outputs)[0], [reference(rows)] * 3)
    assert_same_bits(sluice.all_gather(weights)[-1], dict(reference.state_dict()))


def test_two_models_train_side_by_side():
    teacher, student = chain(2), chain(3)
    frozen, plain = copy.deepcopy(teacher), Plain(student)
    teacher, _ = sluice.shard(teacher.requires_grad_(False), settings("host"))
    student, optimizer = sluice.shard(student, settings())

    def loss_of(model, rows):
        target = (teacher if model is student else frozen)(rows) if len(rows) > 4 else 0
        return (model(rows) - target).square().mean()

    steps = make_steps(lambda step, rank, index: torch.randn(4 + (rank + index) % 2, 16), 2)
    assert_steps_match(student, optimizer, plain, loss_of, steps)
