"""A small model and its training, for the cases of sluice.shard()."""

import torch
from torch import nn

import sluice

RANK, RANKS = sluice.rank(), sluice.world_size()


def chain(layers=3, width=16, dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(
        *(
            nn.Sequential(
                nn.Linear(width, 4 * width),
                nn.GELU(),
                nn.Dropout(dropout),
                nn.Linear(4 * width, width),
            )
            for _ in range(layers)
        )
    )


def squared(model, rows):
    return (model(rows).float() - rows.flip(1)).square().mean()


def rows_of(width=16, count=8):
    return lambda step, rank, index: torch.randn(count, width)


def train(model, optimizer, steps, loss_of=squared):
    results = []
    for by_rank in steps:
        losses = sluice.backward(model, lambda it: loss_of(model, it), by_rank[RANK])
        results.append(([it.item() for it in losses], optimizer.step()))
    return results


def assert_same_bits(one, other):
    torch.testing.assert_close(one, other, rtol=0, atol=0)
