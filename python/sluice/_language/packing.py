"""Runs a micro-batch's records as one row, in which they still never see each other.

A forward of such a row has the argument `record_lengths`, which transformers hands down to whatever
mixes tokens. That is attention, here, and the operators of delta_rule.py.
"""

import functools
import itertools
from typing import Any

import torch
import transformers
from torch import nn

# transformers makes no mask for an attention that it does not know.
ATTENTION = "sluice_packed"
# In these, attention is told its window, and needs nothing else of a mask.
TYPES = frozenset(
    {
        *("gemma3_text", "granite", "llama", "mistral", "mixtral", "olmo2", "olmo3", "phi3"),
        *("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text"),
        "smollm3",
    }
)
FLASH_WIDTHS = range(8, 257, 8)  # of a head

Lengths = tuple[int, ...]


def inputs(tokens: torch.Tensor, lengths: list[int]) -> dict[str, Any]:
    """The model's arguments."""
    positions = torch.cat([torch.arange(it) for it in lengths])
    return {
        "input_ids": tokens.long()[None],
        "position_ids": positions.to(tokens.device, non_blocking=True)[None],
        "record_lengths": tuple(lengths),
    }


@functools.lru_cache(maxsize=128)
def offsets(lengths: Lengths, device: torch.device) -> torch.Tensor:
    """One object for all layers and their recomputation, since fla caches by that."""
    on_host = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    return on_host.to(device, non_blocking=True)


def _attend(
    module: nn.Module,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attention_mask: None,
    *,
    record_lengths: Lengths,
    scaling: float,
    dropout: float = 0.0,
    sliding_window: int | None = None,
    **others: object,
) -> tuple[torch.Tensor, None]:
    """It takes [1, heads, tokens, width], and gives [1, tokens, heads, width]."""
    heads = [it.to(value.dtype) for it in (query, key, value)]
    if value.is_cuda and value.dtype != torch.float32 and value.shape[-1] in FLASH_WIDTHS:
        starts, longest = offsets(record_lengths, value.device), max(record_lengths)
        result, *_ = torch.ops.aten._flash_attention_forward(
            *(it[0].transpose(0, 1) for it in heads),
            cum_seq_q=starts,
            cum_seq_k=starts,
            max_q=longest,
            max_k=longest,
            dropout_p=dropout,
            is_causal=True,
            return_debug_mask=False,
            scale=scaling,
            window_size_left=sliding_window - 1 if sliding_window else None,
            window_size_right=0 if sliding_window else None,
        )
        return result[None], None

    def of_record(*own: torch.Tensor) -> torch.Tensor:
        length, mask = own[0].shape[2], None
        if sliding_window and sliding_window < length:
            everything = own[0].new_ones((length, length), dtype=torch.bool)
            mask = everything.tril().triu(1 - sliding_window)
        # With shared heads, only the kernel that holds all scores at once would take it.
        shared = [it.repeat_interleave(query.shape[1] // it.shape[1], 1) for it in own[1:]]
        return nn.functional.scaled_dot_product_attention(
            own[0], *shared, mask, dropout, is_causal=mask is None, scale=scaling
        ).transpose(1, 2)

    records = (it.split(record_lengths, 2) for it in heads)
    return torch.cat(list(map(of_record, *records)), 1), None


transformers.AttentionInterface.register(ATTENTION, _attend)
