"""A plain PyTorch loop on a sharded model. Start it alone, or with mpirun, srun or torchrun.

It teaches a small transformer to reverse a row of digits. Stop it at any time and start it again:
it goes on from its last checkpoint.
"""

import torch
from torch import nn

import sluice

STEPS = 60
DIGITS, LENGTH, WIDTH = 10, 6, 64


class Reverser(nn.Module):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__()
        self.embedding = nn.Embedding(DIGITS, WIDTH)
        self.positions = nn.Parameter(torch.randn(LENGTH, WIDTH))
        self.layers = nn.ModuleList(
            nn.TransformerEncoderLayer(WIDTH, 4, 2 * WIDTH, dropout=0, batch_first=True)
            for _ in range(2)
        )
        self.head = nn.Linear(WIDTH, DIGITS)

    def forward(self, digits: torch.Tensor) -> torch.Tensor:
        hidden = self.embedding(digits) + self.positions
        for layer in self.layers:
            hidden = layer(hidden)
        return self.head(hidden)


def main() -> None:
    torch.manual_seed(sluice.rank())
    settings = {"optimizer": {"lr": 3e-3}, "memory": {"optimizer": "host"}}
    model, optimizer = sluice.shard(Reverser(), settings)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    device = next(model.parameters()).device

    def loss_of(digits: torch.Tensor) -> torch.Tensor:
        logits = model(digits).float()
        return nn.functional.cross_entropy(logits.mT, digits.flip(1)) / 2  # two micro-batches

    for step in range(sluice.resume(model, "runs/loop", scheduler=scheduler) + 1, STEPS + 1):
        losses = sluice.backward(
            model, loss_of, torch.randint(DIGITS, (2, 32, LENGTH), device=device)
        )
        result = optimizer.step()
        scheduler.step()
        if step % 20 == 0:
            sluice.save(model, "runs/loop", scheduler=scheduler)
            if sluice.rank() == 0:
                print(f"step {step}: loss {sum(losses):.3f}, norm {result.grad_norm:.3f}")
    sluice.export(model, "runs/loop/model")


if __name__ == "__main__":
    main()
