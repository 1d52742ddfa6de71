"""How plain PyTorch would train all ranks' batches, and the placements to compare with that."""

import copy

import pytest
import torch

import sluice

torch.set_num_threads(1)  # OpenMP's threads spin, which crawls when tests share the cores

ADAM = {"lr": 3e-3, "betas": (0.8, 0.95), "eps": 1e-6, "weight_decay": 0.1}
CLIP_NORM = 0.5
ROLES = ("weights", "gradients", "optimizer")
PLACEMENTS = {
    "device": {},
    "host": dict.fromkeys((*ROLES, "activations"), "host"),
    "nvme": dict.fromkeys((*ROLES, "activations"), "nvme"),
    "mixed": {
        "weights": "device",
        "gradients": "nvme",
        "optimizer": "host",
        "activations": "recompute",
    },
}


def settings(placement="device", folder=None, **more):
    memory = PLACEMENTS[placement] | ({"nvme_paths": [folder / "swap"]} if folder else {})
    optimizer = ADAM | {"clip_norm": CLIP_NORM}
    return {"train.device": "cpu", "optimizer": optimizer, "memory": memory} | more


def usual_groups(model):
    def decays(name, parameter):
        return parameter.ndim > 1 and not name.endswith("bias") and "norm" not in name.lower()

    named = [(name, it) for name, it in model.named_parameters() if it.requires_grad]
    return [
        {"params": [it for name, it in named if decays(name, it)]},
        {"params": [it for name, it in named if not decays(name, it)], "weight_decay": 0},
    ]


class Plain:
    """DDP in one process: each rank has its own buffers, and gradients are averaged."""

    def __init__(self, model, groups=usual_groups):
        self.model = copy.deepcopy(model)
        self.optimizer = torch.optim.AdamW(groups(self.model), **ADAM)

    def step(self, loss_of, batches_by_rank):
        """Returns the losses by rank, and the norm."""
        losses = [None] * len(batches_by_rank)
        before = [it.clone() for it in self.model.buffers()]
        for rank in reversed(range(len(losses))):  # the first rank's buffers are those that stay
            for buffer, earlier in zip(self.model.buffers(), before, strict=True):
                buffer.data.copy_(earlier)
            losses[rank] = []
            for batch in batches_by_rank[rank]:
                loss = loss_of(self.model, batch)
                (loss / len(losses)).backward()
                losses[rank].append(loss.item())
        norm = torch.nn.utils.clip_grad_norm_(self.model.parameters(), CLIP_NORM)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return losses, norm.item()


def one_by_one(model, loss_of, batches):
    losses = []
    for batch in batches:
        losses.append(loss_of(batch))
        losses[-1].backward()
    return losses


def assert_steps_match(
    model, optimizer, plain, loss_of, steps, backward=sluice.backward, after_step=None
):
    """`steps` has, for each step, each rank's micro-batches."""
    for by_rank in steps:
        losses = backward(model, lambda batch: loss_of(model, batch), by_rank[sluice.rank()])
        result = optimizer.step()
        optimizer.zero_grad()
        expected, norm = plain.step(loss_of, by_rank)
        assert [it.item() for it in losses] == pytest.approx(expected[sluice.rank()], abs=1e-4)
        assert result == (pytest.approx(norm, rel=1e-4), False)
        if after_step:
            after_step()
    # Weights move by about 1e-2 in these runs.
    torch.testing.assert_close(
        sluice.state_dict(model), dict(plain.model.state_dict()), rtol=0, atol=3e-5
    )


def make_steps(make_batch, steps=4, micro_batches=lambda step, rank: 2):
    torch.manual_seed(1)
    return [
        [
            [make_batch(step, rank, index) for index in range(micro_batches(step, rank))]
            for rank in range(sluice.world_size())
        ]
        for step in range(steps)
    ]
