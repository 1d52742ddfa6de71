"""Makes a model's logits a few tokens at a time, so that all of them never exist at once."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from sluice._data.labels import UNTRAINED
from sluice._engine import cross_entropy
from sluice._module.lockstep import in_lock_step

LOGITS_AT_ONCE = {"cpu": 4_000_000, "cuda": 400_000_000}
WIDENING = 4  # times the memory, for logits that are scaled in fp32


class _ReachedError(Exception):
    """Ends a forward where it is about to make the logits."""


@dataclass(frozen=True)
class Finish:
    """What a model does to its head's output: it may scale it, cap it and cut off its padding."""

    scale: float
    cap: float | None
    vocabulary: int

    def __call__(self, output: torch.Tensor) -> torch.Tensor:
        logits = output[..., : self.vocabulary].float()
        logits = logits if self.scale == 1 else logits * self.scale
        return logits if self.cap is None else (logits / self.cap).tanh() * self.cap


class Head:
    """A model's last matrix, apart from the rest of its forward."""

    def __init__(self, model: Any) -> None:
        self.module: nn.Module = model.get_output_embeddings()
        self.finish: Finish | None = None
        self._ends_forwards = False
        self.module.register_forward_pre_hook(self._end_forward, with_kwargs=True)

    def _end_forward(self, module: nn.Module, args: Any, kwargs: Any) -> None:
        if self._ends_forwards:
            raise _ReachedError(*args, *kwargs.values())

    def inputs(self, forwards: Sequence[Callable[[], Any]]) -> list[torch.Tensor | None]:
        """Takes each forward as far as the head. None stands for one that passes it by."""

        def up_to_head(forward: Callable[[], Any]) -> torch.Tensor | None:
            try:
                forward()
            except _ReachedError as reached:
                return reached.args[0]
            return None

        self._ends_forwards = True
        try:
            return in_lock_step([functools.partial(up_to_head, it) for it in forwards])
        finally:
            self._ends_forwards = False

    def find_finish(self, logits_of: Callable[[], torch.Tensor]) -> bool:
        """Each family has its own settings for that, so it is shown numbers and watched."""

        def finished(values: Callable[[torch.Tensor], torch.Tensor]) -> torch.Tensor:
            with self.module.register_forward_hook(lambda _, args, output: values(output.float())):
                return logits_of().float()

        small, huge = 2.0**-12, 2.0**60
        scale = finished(lambda it: torch.full_like(it, small)).flatten()[0].item() / small
        capped = finished(lambda it: torch.full_like(it, huge))
        most = capped.flatten()[0].item()
        self.finish = Finish(
            1 if math.isclose(scale, 1, rel_tol=1e-6) else scale,
            most if most < math.sqrt(huge) else None,
            capped.shape[-1],
        )
        shown: list[torch.Tensor] = []

        def ramp(output: torch.Tensor) -> torch.Tensor:
            shown.append(
                torch.linspace(-50, 50, output.numel(), device=output.device).view(output.shape)
            )
            return shown[0].clone()

        return bool(torch.allclose(finished(ramp), self.finish(shown[0]), rtol=1e-5, atol=1e-5))


class HeadCall:
    """The head on one micro-batch: nn::HeadCall, in src/nn/head.h."""

    def __init__(self, head: Head, hidden: torch.Tensor) -> None:
        self._head = head
        self._hidden = hidden.detach()
        self.gradient: torch.Tensor | None = None  # of the hidden states
        self._hits = torch.zeros((), device=hidden.device)

    def hits(self) -> torch.Tensor:
        return self._hits

    def log_probabilities(
        self, targets: torch.Tensor, temperature: float, weights: torch.Tensor | None = None
    ) -> torch.Tensor:
        """With `weights`, it also differentiates their weighted sum."""
        finish = self._head.finish
        assert finish is not None
        results = torch.zeros(len(targets), device=targets.device)
        self._hits = torch.zeros((), device=targets.device)
        if weights is not None:
            self.gradient = torch.zeros_like(self._hidden)
        trained = (targets != UNTRAINED).nonzero().flatten()
        factor, cap = finish.scale / temperature, (finish.cap or 0) / temperature
        at_once = LOGITS_AT_ONCE[targets.device.type] // (1 if factor == 1 else WIDENING)
        size = max(at_once // finish.vocabulary, 16)
        for places in trained.split(size) if len(trained) > 0 else ():
            with torch.set_grad_enabled(weights is not None):
                rows = self._hidden[places].requires_grad_(weights is not None)
                logits = self._head.module(rows)
                logits = (logits if factor == 1 else logits.float() * factor).contiguous()
            own = None if weights is None else weights[places]
            results[places], hits = cross_entropy(
                logits.detach(), finish.vocabulary, targets[places], own, cap
            )
            self._hits += hits.sum()
            if weights is not None and self.gradient is not None:
                logits.backward(logits.detach())  # they now hold their gradient
                self.gradient[places] = rows.grad
            del logits
        return results
