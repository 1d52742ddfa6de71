"""Trainer's forward, backward and update, on a sharded model.

Trainer keeps its own torch.optim.AdamW, which schedulers and callbacks see. No parameter has a
`grad`, so that holds no state and changes nothing. Its step() runs Sluice's, with its groups.
"""

import contextvars
from collections.abc import Iterator, Mapping
from typing import Any, NoReturn

import torch
import transformers
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import convert_to_fp32
from torch import nn

from sluice import _api
from sluice._engine import InputError
from sluice._job import job
from sluice._module.changes import is_own
from sluice._module.optimizer import read_groups
from sluice._sharded import Sharded, is_sharded
from sluice._trainer import arguments, ranks

# Where a micro-batch leaves its loss, for the backward pass that it shares with the others.
_deferred: contextvars.ContextVar[list[torch.Tensor] | None] = contextvars.ContextVar(
    "deferred", default=None
)


class Stepping(transformers.Trainer):  # type: ignore[misc]
    def __init__(
        self,
        model: Any = None,
        args: Any = None,
        *more: Any,
        sluice_settings: Mapping[str, Any] | None = None,
        **named: Any,
    ) -> None:
        ranks.show_to_accelerate()
        self._sluice_settings = arguments.read_settings(sluice_settings or {})
        if args is not None:  # before the data is prepared, which may take long
            arguments.check_arguments(args)
            ranks.require_same(args)
        super().__init__(model, args, *more, **named)
        self._check()
        self.accelerator.backward = self._backward
        self._micro_batches: list[Any] = []
        self._losses: list[torch.Tensor] = []  # of those, once they have run
        self._grad_norm = torch.zeros((), dtype=torch.float64)
        self._step_hook: Any = None
        self._has_own_forward = False

    def _check(self) -> None:
        arguments.check_arguments(self.args)
        ranks.require_same(self.args)
        if self._overrides("_save"):
            raise InputError(
                f"{type(self).__name__} overrides _save(), which needs the whole model on one "
                "rank and is never called. Override save_model() instead"
            )
        if self.optimizer is not None:
            arguments.check_optimizer(self._torch_optimizer())
        are_in_force = vars(self.model).get("_sluice_trainer") == self._sluice_settings
        arguments.check_model(self.model, {} if are_in_force else self._sluice_settings)
        if is_sharded(self.model):
            arguments.check_sharded(Sharded.of(self.model), self.args)

    def _torch_optimizer(self) -> torch.optim.Optimizer:
        optimizer = self.optimizer
        while isinstance(optimizer, AcceleratedOptimizer):
            optimizer = optimizer.optimizer
        return optimizer

    # Setting up

    def _build_accelerator_args(self, **named: Any) -> Any:
        """Sluice casts, and scales the loss."""
        return super()._build_accelerator_args(**named) | {"mixed_precision": "no"}

    def _move_model_to_device(self, model: nn.Module, device: torch.device) -> None:
        """It may not fit there."""

    def _shard(self) -> None:
        """As late as possible, since programs and Trainer itself edit the model until then."""
        self._check()
        model = self.model
        if not is_sharded(model):
            _api.shard(model, arguments.settings_for(model, self.args, self._sluice_settings))
        if "_sluice_trainer" not in vars(model):
            model._sluice_trainer = self._sluice_settings
            model._sluice_optimizers = []  # that have trained it, in order
            model._is_accelerate_prepared = True  # or accelerate would wrap it in DDP
            if self.args.mixed_precision != "no":
                model.register_forward_hook(lambda _, __, outputs: convert_to_fp32(outputs))
        if getattr(model, "is_gradient_checkpointing", False):
            model.gradient_checkpointing_disable()  # memory.activations does its work
        self._has_own_forward = any(is_own(type(it).forward) for it in model.modules())
        Sharded.of(model).hooks.enclose(model)  # trl and Liger replace its forward

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: str | None
    ) -> Any:
        self.create_optimizer()
        self._shard()
        self._take_over_state(resumes=resume_from_checkpoint is not None)
        if self._step_hook is not None:
            self._step_hook.remove()
        self._step_hook = self._torch_optimizer().register_step_pre_hook(self._step)
        return super()._prepare_for_training(max_steps, train_dataloader, resume_from_checkpoint)

    def _take_over_state(self, *, resumes: bool) -> None:
        """In torch each optimizer has a state of its own, but the engine holds only one."""
        sharded, optimizer = Sharded.of(self.model), self._torch_optimizer()
        earlier = self.model._sluice_optimizers
        if earlier and earlier[-1] is optimizer:
            return
        if optimizer in earlier and not resumes:
            raise InputError(
                "another trainer has trained the model since this one did, which has replaced "
                "this one's optimizer state. Make a new trainer, or resume from a checkpoint"
            )
        earlier.append(optimizer)
        if sharded.engine.steps > 0:
            sharded.engine.reset_optimizer()

    def hyperparameter_search(self, *args: Any, **named: Any) -> NoReturn:
        raise InputError("hyperparameter_search() cannot be honoured. Start a job for each trial")

    # A step

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **named: Any) -> Any:
        _meet("the start of a step")
        batches, items = super().get_batch_samples(epoch_iterator, *args, **named)
        self._micro_batches, self._losses = list(batches), []
        return batches, items

    def training_step(self, model: nn.Module, inputs: Any, num_items_in_batch: Any = None) -> Any:
        """The first call of a step runs all of its micro-batches, and the rest only report."""
        _meet("the start of a micro-batch")
        is_next = bool(self._micro_batches) and inputs is self._micro_batches[0]
        if not is_next or not self._can_run_together():
            loss = super().training_step(model, inputs, num_items_in_batch)
        else:
            self._losses = self._losses or self._run_together(model, num_items_in_batch)
            del self._micro_batches[0]
            loss = self._losses.pop(0)
        _meet("the end of a micro-batch")
        return loss

    def _can_run_together(self) -> bool:
        """A program's training_step() may change each micro-batch as it comes.

        Its compute_loss() or its own modules may keep something or switch the model during a
        forward, as disable_adapter() does, which the others would see. train.sweep says that they
        do not.
        """
        if self._overrides("training_step"):
            return False
        has_sweep = Sharded.of(self.model).settings["train"]["sweep"] != "auto"
        return has_sweep or not (self._overrides("compute_loss") or self._has_own_forward)

    def _overrides(self, method: str) -> bool:
        """Whether the program does."""
        owner = next(it for it in type(self).__mro__ if method in vars(it))
        return method in vars(self) or is_own(owner)

    def _run_together(self, model: nn.Module, items: Any) -> list[torch.Tensor]:
        one_step = super().training_step

        def loss_of(inputs: Any) -> torch.Tensor:
            losses: list[torch.Tensor] = []
            _deferred.set(losses)  # each micro-batch has a context of its own
            one_step(model, inputs, items)
            return sum(losses[1:], losses[0])

        # compute_loss() may go on to a collective, as trl's does. See _meet().
        driver = Sharded.of(self.model).hooks.driver
        with model.register_forward_hook(lambda *_: driver.pause()):
            return _api.backward(self.model, loss_of, self._micro_batches)

    def _backward(self, loss: torch.Tensor, **named: Any) -> None:
        losses = _deferred.get()
        if losses is None:
            Sharded.of(self.model).optimizer.scale(loss).backward(**named)
        else:
            losses.append(loss)

    def _clip_grad_norm(self, model: nn.Module) -> None:
        """Sluice's step clips."""

    def _get_grad_norm(self, model: nn.Module, grad_norm: object = None) -> torch.Tensor:
        """Trainer asks before the step, which fills it in, and reads it afterwards."""
        return self._grad_norm

    def _step(self, optimizer: torch.optim.Optimizer, *_: object) -> None:
        sharded = Sharded.of(self.model)
        arguments.check_sharded(sharded, self.args)
        keys = ("params", "lr", "betas", "eps", "weight_decay")
        groups = [{key: group[key] for key in keys} for group in optimizer.param_groups]
        own = sharded.optimizer.param_groups
        sharded.optimizer.param_groups = read_groups(self.model, groups)
        try:
            result = sharded.optimizer.step()
        finally:
            sharded.optimizer.param_groups = own
        self._grad_norm.fill_(result.grad_norm)
        self.optimizer._is_overflow = result.skipped  # which holds the scheduler back

    # Before Trainer's collectives

    def _maybe_log_save_evaluate(self, *args: Any, **named: Any) -> None:
        _meet("the end of a step")
        super()._maybe_log_save_evaluate(*args, **named)

    def store_flos(self) -> None:
        _meet("the counting of operations")
        super().store_flos()

    def evaluation_loop(self, *args: Any, **named: Any) -> Any:
        _meet("an evaluation")
        if not self.is_in_train or not is_sharded(self.model):
            self._shard()
        # Trainer would cast the model for these, which is in that precision already.
        asked = self.args.bf16_full_eval, self.args.fp16_full_eval
        self.args.bf16_full_eval = self.args.fp16_full_eval = False
        try:
            return super().evaluation_loop(*args, **named)
        finally:
            self.args.bf16_full_eval, self.args.fp16_full_eval = asked

    def prediction_step(self, *args: Any, **named: Any) -> Any:
        _meet("a batch of an evaluation")
        result = super().prediction_step(*args, **named)
        _meet("the end of a batch of an evaluation")
        return result


def _meet(place: str) -> None:
    """A rank that waits in torch.distributed serves no weights, so none may still need any.

    One may: its batch may take another branch, and a callback may use the model on it alone.
    """
    job().meet(place)
