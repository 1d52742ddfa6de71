"""Runs a language model on a store. Its methods are those of TransformersModel::Attached.

Records never see each other, because each is a row of its own, padded at its end. That holds for
any causal model, with attention, convolutions or recurrent state, and needs no mask. But uneven
records then take many small forwards, so the types that packing.py knows get them as one row.
"""

import contextlib
import functools
import inspect
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

from sluice._engine import Driver, InputError, announce
from sluice._language import packing
from sluice._language.head import Head, HeadCall
from sluice._language.image_reader import ImageReader
from sluice._language.kernels import Kernels
from sluice._module import buffers
from sluice._module.blocks import Block
from sluice._module.hooks import Hooks
from sluice._module.lockstep import in_lock_step

MOST_PADDING = 1 / 8  # of a row
USUAL_MULTIPLE = 128  # of the lengths that full rows have
# A micro-batch's tokens, its records' lengths, and the attachments of those that have images.
Records = tuple[torch.Tensor, list[int], dict[int, str]]

CACHE_NAMES = ("past_key_values", "cache_params", "state")


@dataclass
class Sequence:
    """One that is being generated."""

    tokens: list[int]
    attachment: str = ""
    # What the model has noted on itself about this sequence, as Qwen's do of an image's positions.
    notes: list[dict[str, Any]] = field(default_factory=list)
    cache: Any = None
    cached: int = 0  # of the tokens


class Attached:
    """`model` is `base`, or PEFT's wrapper of it."""

    def __init__(
        self, model: nn.Module, base: Any, blocks: list[Block], driver: Driver, reader: ImageReader
    ) -> None:
        self._reader = reader
        self._model = model
        self._base = base
        self._kernels = Kernels(base, driver.device, driver.dtype)
        self._hooks = Hooks(base, blocks, driver, gradient_factor=1, autocasts=True)
        self._hooks.is_loss_scaled = True  # by the objective
        self._device = driver.device
        model.to(self._device)
        if base.get_output_embeddings() is None:
            self._refuse("it has no head that transformers names as such")
        self._head = Head(base)
        self._is_examined = self._has_trained = self._can_pack = False
        self._arguments = inspect.signature(base.forward).parameters
        # LongRoPE's angles depend on the row's length, so padding or a cache would change them.
        self._length_matters = "longrope" in str(
            getattr(base.config.get_text_config(), "rope_parameters", "")
        )
        self._sequences: dict[int, Sequence] = {}  # by slot

    def _refuse(self, cause: str) -> NoReturn:
        raise InputError(
            f"`sluice train` cannot train this {self._base.config.model_type} model: {cause}. From "
            "Python, sluice.shard() trains any model"
        )

    def _forward(self, inputs: dict[str, Any]) -> Any:
        return self._base(**inputs, use_cache=False)

    def _hidden_states(self, batches: list[tuple[torch.Tensor, str]]) -> list[Any]:
        forwards = [functools.partial(self._forward, it) for it in self._reader.inputs(batches)]
        return self._head.inputs(forwards)

    def read_ahead(self, attachments: list[str]) -> None:
        self._reader.read_ahead(attachments)

    def _some_tokens(self, *shape: int) -> torch.Tensor:
        """Low ids, since the high ones may stand for images."""
        most = min(self._base.get_input_embeddings().weight.shape[0], 100)
        return torch.randint(most // 2, most, shape, generator=torch.Generator().manual_seed(0)).to(
            self._device
        )

    def _differ(
        self, one: torch.Tensor, other: torch.Tensor, *, rounds_alike: bool = False
    ) -> bool:
        tolerance = 1e-3 if rounds_alike or self._hooks.driver.dtype == torch.float32 else 1e-1
        return bool((one - other).float().norm() > tolerance * one.float().norm())

    def examine(self) -> None:
        if self._is_examined:
            return
        self._model.eval()
        rows, others = self._some_tokens(2, 2, 8)
        others[0, :4] = rows[0, :4]
        try:
            with self._hooks.as_one_pass(), self._kernels.in_force(is_trial=True):
                hidden, changed = self._hidden_states([(rows, ""), (others, "")])
                has_head = hidden is not None and hidden.shape[:-1] == rows.shape
                has_plain_head = has_head and self._head.find_finish(
                    lambda: self._forward({"input_ids": rows}).logits
                )
        except torch.OutOfMemoryError:
            raise
        except Exception as problem:  # whatever its forward makes of plain tokens
            self._refuse(f"its forward fails on a batch of tokens, with {problem!r}")
        if not has_plain_head:
            self._refuse("its logits are not a product of its head, perhaps scaled or capped")
        # How an expert's product rounds may depend on the number of its tokens.
        is_dense = not any("expert" in name for name, _ in self._base.named_parameters())
        if self._differ(hidden[0, :4], changed[0, :4], rounds_alike=is_dense):
            self._refuse(
                "a token's result depends on later tokens or other rows. Its config may lack "
                "is_decoder"
            )
        self._can_pack = self._packs_alike(rows, hidden)
        self._is_examined = True

    def _packs_alike(self, rows: torch.Tensor, hidden: torch.Tensor) -> bool:
        """A later transformers may mix tokens in a way that packing.py does not know."""
        text = self._base.config.get_text_config(decoder=True)
        if (
            text.model_type not in packing.TYPES
            or self._length_matters
            or getattr(text, "use_bidirectional_attention", False)
        ):
            return False
        with self._hooks.as_one_pass(), self._kernels.in_force(packed=True, is_trial=True):
            [packed] = self._hidden_when_packed([(rows.flatten(), [len(it) for it in rows], {})])
        return not self._differ(hidden.flatten(0, 1), packed)

    def sweep(
        self,
        batches: list[Records],
        trains: bool,
        adapters: bool,
        seed: int,
        score: Callable[[int, HeadCall], None],
    ) -> None:
        self._sequences.clear()
        self._model.train(trains)
        torch.manual_seed(seed)
        if trains and not self._has_trained:
            self._has_trained = True
            packs = "share a row" if self._can_pack else "have a row each"
            announce(f"Kernels: {self._kernels.describe()}. Uneven records {packs}")
        lengths = {length for _, own, _ in batches for length in own}
        is_full = len(lengths) == 1 and min(lengths) % USUAL_MULTIPLE == 0
        packed = self._can_pack and not is_full and not any(images for _, _, images in batches)
        with (
            self._hooks.as_one_pass(),
            self._kernels.in_force(packed=packed, has_usual_shapes=is_full),
            contextlib.nullcontext() if adapters else self._model.disable_adapter(),
        ):
            with torch.set_grad_enabled(trains):
                hidden = (self._hidden_when_packed if packed else self._hidden_by_batch)(batches)
            calls = [HeadCall(self._head, it) for it in hidden]
            with self._hooks.handing_in_once(but_for=self._base.get_input_embeddings()):
                for index, call in enumerate(calls):
                    score(index, call)
            if trains and hidden[0].requires_grad:
                torch.autograd.backward(hidden, [it.gradient for it in calls])

    def _hidden_when_packed(self, batches: list[Records]) -> list[Any]:
        inputs = [packing.inputs(tokens, lengths) for tokens, lengths, _ in batches]
        hidden: list[Any] = self._head.inputs(
            [functools.partial(self._forward, it) for it in inputs]
        )
        return [it.flatten(0, 1) for it in hidden]

    def _hidden_by_batch(self, batches: list[Records]) -> list[torch.Tensor]:
        """With a row for each token, in the micro-batch's own order."""
        padding = 0 if self._length_matters else MOST_PADDING
        arranged = [_arrange(lengths, images.keys(), padding) for _, lengths, images in batches]
        rows = [
            (tokens.long()[places.to(self._device)], images.get(first, ""))
            for (tokens, _, images), (groups, _) in zip(batches, arranged, strict=True)
            for first, places in groups.items()
        ]
        results = iter(self._hidden_states(rows))
        return [
            torch.cat([next(results).flatten(0, 1) for _ in groups]).index_select(
                0, back.to(self._device)
            )
            for groups, back in arranged
        ]

    def extend(self, parts: list[tuple[int, int, list[int], int, str]]) -> torch.Tensor | None:
        """A prompt that comes in pieces goes through the model whole, with its last one."""
        self._model.eval()
        due = []
        for slot, position, tokens, length, attachment in parts:
            if position == 0:
                self._sequences[slot] = Sequence([], attachment)
            self._sequences[slot].tokens += tokens
            if position + len(tokens) == length:
                due.append(self._sequences[slot])
        if not due:
            return None
        with self._hooks.as_one_pass(), self._kernels.in_force():
            forwards = [functools.partial(self._next_logits, it, self._cache_name) for it in due]
            if not any(it.attachment for it in self._sequences.values()):
                return torch.stack(in_lock_step(forwards))
            return torch.stack(list(map(self._by_itself, due, forwards)))

    def _by_itself(self, sequence: Sequence, forward: Callable[[], torch.Tensor]) -> torch.Tensor:
        """With the model's notes of this sequence, and of no other."""
        models = [it for it in self._base.modules() if isinstance(it, PreTrainedModel)]

        def notes() -> list[dict[str, Any]]:
            return [
                {
                    key: it
                    for key, it in vars(model).items()
                    if it is None or isinstance(it, torch.Tensor)
                }
                for model in models
            ]

        def put_back(all_notes: list[dict[str, Any]]) -> None:
            for model, own in zip(models, all_notes, strict=False):
                vars(model).update(own)

        before = notes()
        put_back(sequence.notes)
        logits = forward()
        sequence.notes = notes()
        put_back(before)
        return logits

    def _next_logits(self, sequence: Sequence, cache_name: str | None) -> torch.Tensor:
        arguments: dict[str, Any] = {"use_cache": cache_name is not None}
        if "logits_to_keep" in self._arguments:
            arguments["logits_to_keep"] = 1
        if cache_name is not None:
            arguments[cache_name] = sequence.cache
        tokens = torch.tensor([sequence.tokens[sequence.cached :]], device=self._device)
        [inputs] = self._reader.inputs([(tokens, "" if sequence.cached else sequence.attachment)])
        outputs = self._base(**inputs, **arguments)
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


def _arrange(
    lengths: list[int], alone: Container[int], padding: float
) -> tuple[dict[int, torch.Tensor], torch.Tensor]:
    """Puts records of about one length into batches, in which each repeats its last token.

    Returns each batch by its first record, as places among the tokens, and then each token's place
    among all of the batches'.
    """
    sizes = torch.tensor(lengths)
    starts = sizes.cumsum(0) - sizes
    groups: list[list[int]] = []
    for record in sorted(range(len(lengths)), key=lambda it: (it in alone, -lengths[it])):
        if (
            not groups
            or record in alone
            or lengths[record] < (1 - padding) * lengths[groups[-1][0]]
        ):
            groups.append([])
        groups[-1].append(record)

    batches = {}
    back = torch.empty(sum(lengths), dtype=torch.long)
    taken = 0
    for group in groups:
        columns = torch.arange(lengths[group[0]])
        places = starts[group, None] + torch.minimum(columns, sizes[group, None] - 1)
        is_real = (columns < sizes[group, None]).flatten()
        back[places.flatten()[is_real]] = taken + is_real.nonzero().flatten()
        batches[group[0]] = places
        taken += places.numel()
    return batches, back
