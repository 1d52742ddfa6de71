"""The engine's update, as a torch.optim.Optimizer."""

import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

from sluice._engine import Error, InputError, Module
from sluice._module.hooks import Hooks

# What a group may set. Schedulers add keys of their own later.
GROUP_KEYS = ("params", "lr", "betas", "eps", "weight_decay", "name")
MAX_SKIPS_IN_A_ROW = 20


class StepResult(NamedTuple):
    """The same on all ranks."""

    grad_norm: float  # before clipping
    skipped: bool  # a gradient was not finite, or there was none, so nothing has changed


def read_groups(
    model: nn.Module, groups: Iterable[Mapping[str, Any]] | None
) -> list[dict[str, Any]]:
    """Checked, and with each one's trained parameters as a list."""
    given = [{"params": model.parameters()}] if groups is None else list(groups)
    own = set(model.parameters())
    seen: set[nn.Parameter] = set()
    read = []
    for group in given:
        if not isinstance(group, Mapping) or "params" not in group:
            raise InputError(
                'each of the groups must be a dict such as {"params": [...], "lr": 0.1}'
            )
        if unknown := sorted(set(group) - set(GROUP_KEYS)):
            raise InputError(f"a group has {unknown[0]!r}; expected only {', '.join(GROUP_KEYS)}")
        listed = group["params"]
        parameters = [listed] if isinstance(listed, torch.Tensor) else list(listed)
        parameters = [it[1] if isinstance(it, tuple) else it for it in parameters]  # with names
        if not own.issuperset(parameters):
            raise InputError("a group has a parameter that is not the model's. Add it to the model")
        if len(set(parameters) - seen) < len(parameters):
            raise InputError("a parameter is in the groups twice. List each once")
        seen.update(parameters)
        trained = [it for it in parameters if it.requires_grad and it.numel() > 0]
        read.append({**group, "params": trained, "decays_all": "weight_decay" in group})
    return read


class Optimizer(torch.optim.Optimizer):  # type: ignore[misc]
    """Adam over the sharded state. Its groups' settings may be changed between steps.

    It holds no tensors, and no parameter has a `grad`. All ranks must call step() and zero_grad()
    equally often.
    """

    def __init__(
        self,
        groups: list[dict[str, Any]],
        defaults: Mapping[str, Any],
        engine: Module,
        hooks: Hooks,
        before_step: Callable[[object], None],
        after_step: Callable[[], None],
    ) -> None:
        settings = {key: defaults[key] for key in ("lr", "eps", "weight_decay")}
        super().__init__(
            groups, {**settings, "betas": tuple(defaults["betas"]), "decays_all": False}
        )
        self._engine = engine
        self._hooks = hooks
        self._before_step = before_step  # it is given the groups' settings
        self._after_step = after_step
        self._skips_in_a_row = 0

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        if hasattr(self, "_engine"):
            raise InputError("no group can be added after sluice.shard(). Give it all of them")
        super().add_param_group(param_group)

    def step(self, closure: Callable[[], object] | None = None) -> StepResult:
        """Clips the gradients or skips the step, begins the update, and clears them."""
        if closure is not None:
            with torch.enable_grad():
                closure()
        self._hooks.require_no_changes()
        groups = [_fields_of(it) for it in self.param_groups]
        self._before_step([group[1:] for group in groups])
        loss_scale = self._hooks.driver.loss_scale()
        result = StepResult(*self._engine.step(groups))
        self._hooks.note_new_weights()
        self._after_step()
        if not result.skipped:
            self._skips_in_a_row = 0
        elif not math.isfinite(result.grad_norm) and self._hooks.driver.loss_scale() >= loss_scale:
            self._report_skip()  # where the scale has fallen, fp16 is only finding it
        return result

    def _report_skip(self) -> None:
        self._skips_in_a_row += 1
        if self._skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            raise Error(
                f"a gradient was not finite in {self._skips_in_a_row} steps in a row, so none of "
                "them has changed the weights. Check the data and the loss, or resume with a lower "
                "lr. A sharded parameter also reads as NaN if it is handed to a TorchScript "
                "function or an extension outside the model: hand over its clone() instead"
            )
        if self._hooks.driver.dtype != torch.float16:
            warnings.warn("a gradient is not finite, so the step is skipped", stacklevel=3)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Discards the gradients that there have been since the last step."""
        self._hooks.driver.discard_gradients()

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        """Under fp16, call backward on this. In any other precision it is the loss itself."""
        self._hooks.is_loss_scaled = True
        return loss * self._hooks.driver.loss_scale()


def _fields_of(group: dict[str, Any]) -> Any:
    lr, eps, decay = (float(group[key]) for key in ("lr", "eps", "weight_decay"))
    betas = tuple(map(float, group["betas"]))
    if not (
        all(0 <= it < float("inf") for it in (lr, eps, decay)) and all(0 <= it < 1 for it in betas)
    ):
        raise InputError(
            f"a group has lr={lr}, betas={betas}, eps={eps} and weight_decay={decay}; expected "
            "finite numbers from 0 up, and betas below 1"
        )
    ids = [(it.slot.unit, it.slot.index) for it in group["params"]]
    return ids, lr, betas, eps, decay, group["decays_all"]
