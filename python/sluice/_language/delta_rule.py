"""The gated delta rule of Qwen3.5 and its kin, and the convolution before it.

Where fla is installed, transformers always calls its kernels, though they need a GPU and round as
16 bits do. And its convolution would read across the records of a packed row.
"""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch

from sluice._language.packing import Lengths, offsets

CONVOLUTION = "causal_conv1d_fn"
RULE = "torch_chunk_gated_delta_rule"
WHILE_DECODING = ("causal_conv1d_update", "torch_recurrent_gated_delta_rule")

Operator = Callable[..., Any]


def is_in(source: ModuleType) -> bool:
    return hasattr(source, RULE) and hasattr(source, CONVOLUTION)


def operators(source: ModuleType, *, fused: bool) -> dict[str, Operator]:
    """What stands in for those of a model's source file. To be `fused` they need fla."""
    own = {name: vars(source)[name] for name in (CONVOLUTION, RULE, *WHILE_DECODING)}
    if not fused:
        own = {name: inspect.unwrap(it) for name, it in own.items()}
    return own | {
        CONVOLUTION: functools.partial(_convolve, own[CONVOLUTION], fused),
        RULE: functools.partial(_apply_rule, own[RULE], fused),
    }


def _bounds(lengths: Lengths, device: torch.device) -> dict[str, torch.Tensor]:
    """With the host's copy, fla need not wait for the device."""
    return {
        "cu_seqlens": offsets(lengths, device),
        "cu_seqlens_cpu": offsets(lengths, torch.device("cpu")),
    }


def _convolve(
    own: Operator,
    fused: bool,
    states: torch.Tensor,  # [rows, channels, tokens]
    *weights: torch.Tensor | None,
    record_lengths: Lengths | None = None,
    **options: Any,
) -> torch.Tensor:
    if record_lengths is None:
        return own(states, *weights, **options)
    activation = options["activation"]
    if not fused or activation not in ("silu", "swish"):
        return torch.cat(
            [own(it, *weights, **options) for it in states.split(record_lengths, 2)], 2
        )
    from fla.modules.causal_conv1d import causal_conv1d

    bounds = _bounds(record_lengths, states.device)
    result, _ = causal_conv1d(states.transpose(1, 2), *weights, activation=activation, **bounds)
    return result.transpose(1, 2)


def _apply_rule(
    own: Operator,
    fused: bool,
    *heads: torch.Tensor,  # each [rows, tokens, heads, width]
    g: torch.Tensor,
    beta: torch.Tensor,
    record_lengths: Lengths | None = None,
    **options: Any,
) -> Any:
    if record_lengths is None:
        return own(*heads, g=g, beta=beta, **options)
    if fused:
        # transformers' own would ignore the bounds if it had failed to import this.
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        normalizes = options["use_qk_l2norm_in_kernel"]
        bounds = _bounds(record_lengths, g.device)
        return chunk_gated_delta_rule(*heads, g, beta, use_qk_l2norm_in_kernel=normalizes, **bounds)
    records = zip(*(it.split(record_lengths, 1) for it in (g, beta, *heads)), strict=True)
    return torch.cat([own(*it[2:], g=it[0], beta=it[1], **options)[0] for it in records], 1), None
