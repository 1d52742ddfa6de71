"""Times fine-tuning on chats as it is done in Python at its best, and prints one line of JSON.

That is transformers with Liger's kernels, optionally PEFT's LoRA, fused AdamW and clipping, on one
GPU with random weights. A micro-batch is one row with no padding, and FlashAttention-2 stays within
each of its records.
"""

import argparse
import json
import resource
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from liger_kernel import transformers as liger

Record = dict[str, list[int]]


@dataclass
class PackedAttention:
    """Its lengths are set for each micro-batch."""

    offsets: Any = None
    longest: int = 0

    def __call__(self, _module: Any, *heads: Any, scaling: float, **_: Any) -> tuple[Any, None]:
        queries, keys, values = (each[0].transpose(0, 1) for each in heads[:3])
        lengths = (self.offsets, self.offsets, self.longest, self.longest)
        output, *_rest = torch.ops.aten._flash_attention_forward(
            queries, keys, values, *lengths, 0.0, True, False, scale=scaling
        )
        return output[None], None


def build_model(args: argparse.Namespace, attention: PackedAttention) -> Any:
    transformers.AttentionInterface.register("packed", attention)
    config = transformers.AutoConfig.for_model(
        **json.loads(args.model.read_text()), use_cache=False
    )
    has_experts = hasattr(config, "num_experts")
    getattr(liger, f"apply_liger_kernel_to_{config.model_type}")(swiglu=not has_experts)
    with torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(
            config,
            dtype=torch.bfloat16 if args.lora else torch.float32,
            attn_implementation="packed",
        )
    if args.recompute:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if args.lora:
        lora = peft.LoraConfig(r=args.lora, lora_alpha=2 * args.lora, target_modules="all-linear")
        if has_experts:
            lora.target_modules = {"q_proj", "k_proj", "v_proj", "o_proj"}
            lora.target_parameters = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
        model = peft.get_peft_model(model, lora)
    return model.train()


def micro_batches(records: list[Record], tokens: int) -> list[list[Record]]:
    groups: list[list[Record]] = [[]]
    for record in records:
        if sum(len(each["input_ids"]) for each in [*groups[-1], record]) > tokens:
            groups.append([])
        groups[-1].append(record)
    return groups


def packed(records: list[Record]) -> tuple[dict[str, Any], list[int]]:
    """The model's inputs, and the length of each record."""
    lengths = [len(record["input_ids"]) for record in records]
    row = {key: [token for record in records for token in record[key]] for key in records[0]}
    row["position_ids"] = [place for length in lengths for place in range(length)]
    return {key: torch.tensor([ids], device="cuda") for key, ids in row.items()}, lengths


def time_steps(args: argparse.Namespace) -> dict[str, Any]:
    began = time.perf_counter()
    attention = PackedAttention()
    model = build_model(args, attention)
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=1e-5, fused=True)
    records = list(map(json.loads, args.chats.read_text().splitlines()))

    tokens, seconds, ends = [], [], []
    for first in range(0, len(records), args.rows):
        batch = records[first : first + args.rows]
        labelled = sum(label != -100 for record in batch for label in record["labels"])
        inputs = list(map(packed, micro_batches(batch, args.micro_tokens)))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for row, lengths in inputs:
            attention.offsets = torch.tensor([0, *lengths]).cumsum(0).int().cuda()
            attention.longest = max(lengths)
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(**row, num_items_in_batch=labelled).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        ends.append(time.perf_counter())
        seconds.append(ends[-1] - start)
        tokens.append(sum(len(record["input_ids"]) for record in batch))
    return {
        "step_tokens": tokens,
        "step_seconds": seconds,
        "start_seconds": ends[0] - began,
        "gpu_bytes": torch.cuda.max_memory_allocated(),
        "host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a model's config")
    parser.add_argument("chats", type=Path, help="JSON Lines of input_ids and labels")
    parser.add_argument("--rows", type=int, required=True, help="records in a step")
    parser.add_argument("--micro-tokens", type=int, required=True)
    parser.add_argument("--lora", type=int, default=0, help="the rank; 0 trains all weights")
    parser.add_argument("--recompute", action="store_true", help="each layer, in backward")
    print(json.dumps(time_steps(parser.parse_args())))


if __name__ == "__main__":
    main()
