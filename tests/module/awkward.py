"""A model with everything that makes sharding hard."""

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

WIDTH = 19
WORDS = 23


class OwnKernel(torch.autograd.Function):
    """Like a fused kernel, it is handed a weight that PyTorch does not see it read."""

    @staticmethod
    def forward(ctx, rows, weight):
        ctx.save_for_backward(rows, weight)
        return rows * torch.from_numpy(weight.detach().float().numpy()).to(rows.dtype)

    @staticmethod
    def backward(ctx, gradient):
        rows, weight = ctx.saved_tensors
        return gradient * weight, (gradient * rows).sum(0)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(WIDTH, 31)
        self.batch_norm = nn.BatchNorm1d(31)
        self.down = nn.Linear(31, WIDTH)
        self.gain = nn.Parameter(torch.rand(WIDTH))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, rows, side, *, extra):
        self.calls += 1
        inner = self.batch_norm(self.up(rows + side)).tanh() * (1 + self.calls.item() / 50)
        update = checkpoint(self.down, inner, use_reentrant=False)
        return rows + OwnKernel.apply(update, self.gain), {"side": side * extra["scale"] + update}


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(16, WIDTH))

    def forward(self, count):
        return self.table[:count]  # a view of a weight, which outlives the call


class Awkward(nn.Module):
    def __init__(self):
        super().__init__()
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.embedding = nn.Embedding(WORDS, WIDTH)
        self.positions = Positions()
        self.features = nn.Sequential(
            nn.Linear(5, WIDTH), nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)
        )
        self.layers = nn.ModuleList(Layer() for _ in range(4))
        self.branches = nn.ModuleDict(
            {name: nn.Linear(WIDTH, WIDTH) for name in ("often", "seldom")}
        )
        self.never = nn.Linear(WIDTH, 3)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.embedding.weight
        self.captured = [self.layers[0].gain]
        self.features[2].weight.requires_grad_(False)
        self.layers[1].up.requires_grad_(False)

    def forward(self, words, features, *, order, branch):
        early = self.positions(len(words))
        rows, side = self.embedding(words), self.features(features)
        for index in order:
            rows, more = self.layers[index](rows, side, extra={"scale": 0.5})
            side = more["side"]
        if branch:
            rows = self.branches[branch](rows)
        rows = rows + early + self.layers[2].down.bias * self.captured[0]
        return self.head(rows) * self.temperature, side


def new_model():
    torch.manual_seed(0)
    model = Awkward()
    for layer in model.layers:  # a bias before a batch norm has a gradient of mere rounding
        layer.up.bias.requires_grad_(False)
    return model


def make_batch(step, rank, index):
    rows = 6 + rank + index
    orders = [(0, 1, 2, 3), (3, 1, 0), (2, 2, 1, 0, 3), (1,)]
    return {
        "words": torch.randint(WORDS, (rows,)),
        "features": torch.randn(rows, 5),
        "order": orders[(step + rank) % 4],
        "branch": "seldom" if (step, rank, index) == (2, 0, 1) else ["often", None][rank % 2],
    }


def loss_of(model, batch):
    logits, side = model(**batch)
    penalty = (
        model.layers[3].down.weight.square().sum()
        + OwnKernel.apply(side, model.layers[1].gain).mean()
    )
    return nn.functional.cross_entropy(logits, batch["words"].roll(1)) + 0.01 * penalty
