"""Runs a language model on a store. Its methods are those of TransformersModel::Attached.

Records never see each other, because each is a row of its own, padded at its end. That holds for any
causal model, with attention, convolutions or recurrent state, and needs no mask.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn

from sluice._engine import Driver, InputError
from sluice._language.head import Head, HeadCall
from sluice._module import buffers
from sluice._module.blocks import Block
from sluice._module.hooks import Hooks
from sluice._module.lockstep import in_lock_step

MOST_PADDING = 1 / 8  # of a row
CACHE_NAMES = ("past_key_values", "cache_params", "state")


@dataclass
class Sequence:
    """One that is being generated."""

    tokens: list[int]
    cache: Any = None
    cached: int = 0  # of the tokens


class Attached:
    """`model` is `base`, or PEFT's wrapper of it."""

    def __init__(self, model: nn.Module, base: Any, blocks: list[Block], driver: Driver) -> None:
        self._model = model
        self._base = base
        self._hooks = Hooks(base, blocks, driver, gradient_factor=1, autocasts=True)
        self._hooks.is_loss_scaled = True  # by the objective
        self._device = driver.device
        self._tolerance = 1e-3 if driver.dtype == torch.float32 else 1e-1
        model.to(self._device)
        if base.get_output_embeddings() is None:
            self._refuse("it has no head that transformers names as such")
        self._head = Head(base)
        self._is_examined = False
        self._arguments = inspect.signature(base.forward).parameters
        # LongRoPE's angles depend on the length of the row, so padding or a cache would change them.
        self._length_matters = "longrope" in str(
            getattr(base.config.get_text_config(), "rope_parameters", "")
        )
        self._sequences: dict[int, Sequence] = {}  # by slot

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(
            f"`sluice train` cannot train this {self._base.config.model_type} model: {cause}. From "
            "Python, sluice.shard() trains any model"
        )

    def _forward(self, rows: torch.Tensor) -> Any:
        return self._base(input_ids=rows, use_cache=False)

    def _hidden_states(self, batches: list[torch.Tensor]) -> list[Any]:
        return self._head.inputs(
            in_lock_step, [functools.partial(self._forward, it) for it in batches]
        )

    def _some_tokens(self, *shape: int) -> torch.Tensor:
        """Low ids, since the high ones may stand for images."""
        most = min(self._base.get_input_embeddings().weight.shape[0], 100)
        return torch.randint(most // 2, most, shape, generator=torch.Generator().manual_seed(0)).to(
            self._device
        )

    def _differ(self, one: torch.Tensor, other: torch.Tensor) -> bool:
        return bool((one - other).float().norm() > self._tolerance * one.float().norm())

    def examine(self) -> None:
        if self._is_examined:
            return
        self._model.eval()
        rows, others = self._some_tokens(2, 2, 8)
        others[0, :4] = rows[0, :4]
        try:
            with self._hooks.as_one_pass():
                hidden, changed = self._hidden_states([rows, others])
                has_head = hidden is not None and hidden.shape[:-1] == rows.shape
                has_plain_head = has_head and self._head.find_finish(
                    lambda: self._forward(rows).logits
                )
        except torch.OutOfMemoryError:
            raise
        except Exception as problem:  # whatever its forward makes of plain tokens
            self._refuse(f"its forward fails on a batch of tokens, with {problem!r}")
        if not has_plain_head:
            self._refuse("its logits are not a product of its head, perhaps scaled or capped")
        if self._differ(hidden[0, :4], changed[0, :4]):
            self._refuse(
                "a token's result depends on later tokens or other rows. Its config may lack is_decoder"
            )
        self._is_examined = True

    def sweep(
        self,
        batches: list[tuple[torch.Tensor, list[int]]],
        trains: bool,
        adapters: bool,
        seed: int,
        score: Callable[[int, HeadCall], None],
    ) -> None:
        self._sequences.clear()
        self._model.train(trains)
        torch.manual_seed(seed)
        with (
            self._hooks.as_one_pass(),
            contextlib.nullcontext() if adapters else self._model.disable_adapter(),
        ):
            with torch.set_grad_enabled(trains):
                hidden = self._hidden_by_batch(batches)
            calls = [HeadCall(self._head, it) for it in hidden]
            with self._hooks.handing_in_once():
                for index, call in enumerate(calls):
                    score(index, call)
            if trains and hidden[0].requires_grad:
                torch.autograd.backward(hidden, [it.gradient for it in calls])

    def _hidden_by_batch(self, batches: list[tuple[torch.Tensor, list[int]]]) -> list[torch.Tensor]:
        """With a row for each token, in the micro-batch's own order."""
        padding = 0 if self._length_matters else MOST_PADDING
        arranged = [_arrange(lengths, padding) for _, lengths in batches]
        rows = [
            tokens.long()[places.to(self._device)]
            for (tokens, _), (groups, _) in zip(batches, arranged, strict=True)
            for places in groups
        ]
        results = iter(self._hidden_states(rows))
        return [
            torch.cat([next(results).flatten(0, 1) for _ in groups]).index_select(
                0, back.to(self._device)
            )
            for groups, back in arranged
        ]

    def extend(self, parts: list[tuple[int, int, list[int], int]]) -> torch.Tensor | None:
        """A prompt that comes in pieces goes through the model whole, with its last one."""
        self._model.eval()
        due = []
        for slot, position, tokens, length in parts:
            if position == 0:
                self._sequences[slot] = Sequence([])
            self._sequences[slot].tokens += tokens
            if position + len(tokens) == length:
                due.append(self._sequences[slot])
        if not due:
            return None
        with self._hooks.as_one_pass():
            cache_name = self._cache_name
            return torch.stack(
                in_lock_step([functools.partial(self._next_logits, it, cache_name) for it in due])
            )

    def _next_logits(self, sequence: Sequence, cache_name: str | None) -> torch.Tensor:
        arguments: dict[str, Any] = {"use_cache": cache_name is not None}
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = 1
        if cache_name is not None:
            arguments[cache_name] = sequence.cache
        tokens = torch.tensor([sequence.tokens[sequence.cached :]], device=self._device)
        outputs = self._base(input_ids=tokens, **arguments)
        sequence.cache = outputs.get(cache_name)
        sequence.cached = 0 if sequence.cache is None else len(sequence.tokens)
        return outputs.logits[0, -1].float()

    @functools.cached_property
    def _cache_name(self) -> str | None:
        """The argument for its cache, if that gives what it would compute without one."""
        name = next((it for it in CACHE_NAMES if it in self._arguments), None)
        if name is None or self._length_matters:
            return None
        tokens = self._some_tokens(8).tolist()
        sequence = Sequence(tokens[:-1])
        try:
            self._next_logits(sequence, name)
            sequence.tokens = tokens
            cached = self._next_logits(sequence, name)
        except (AttributeError, IndexError, TypeError, ValueError, RuntimeError):
            return None
        return None if self._differ(self._next_logits(Sequence(tokens), None), cached) else name

    def save_buffers(self, folder: Path) -> None:
        buffers.save(self._base, folder)

    def load_buffers(self, folder: Path) -> None:
        buffers.assign(self._base, buffers.read(folder))


def _arrange(lengths: list[int], padding: float) -> tuple[list[torch.Tensor], torch.Tensor]:
    """Puts records of about one length into batches, in which each repeats its last token.

    Returns the batches, as places among the tokens, and each token's place among all of theirs.
    """
    sizes = torch.tensor(lengths)
    starts = sizes.cumsum(0) - sizes
    groups: list[list[int]] = []
    for record in sorted(range(len(lengths)), key=lambda it: -lengths[it]):
        if not groups or lengths[record] < (1 - padding) * lengths[groups[-1][0]]:
            groups.append([])
        groups[-1].append(record)

    batches = []
    back = torch.empty(sum(lengths), dtype=torch.long)
    taken = 0
    for group in groups:
        columns = torch.arange(lengths[group[0]])
        places = starts[group, None] + torch.minimum(columns, sizes[group, None] - 1)
        is_real = (columns < sizes[group, None]).flatten()
        back[places.flatten()[is_real]] = taken + is_real.nonzero().flatten()
        batches.append(places)
        taken += places.numel()
    return batches, back
