"""What bench/compare.py runs. A peer takes its model, rows and clipping from Sluice's config."""

from dataclasses import dataclass

from chats import VOCABULARY


@dataclass(frozen=True)
class Peer:
    name: str
    arguments: tuple[str, ...]  # of peers.py
    micro_batch: int = 8


@dataclass(frozen=True)
class ChatPeer:
    """finetune.py"""

    micro_tokens: int
    arguments: tuple[str, ...] = ()
    name: str = "transformers"


@dataclass(frozen=True)
class Workload:
    config: str  # its name in configs/bench
    title: str
    peers: tuple[Peer | ChatPeer, ...] = ()
    on_chats: bool = False  # else its config names its data
    vocabulary: int = VOCABULARY  # of the chats
    variant: str = ""  # tells workloads of one config apart

    @property
    def name(self) -> str:
        return self.config + self.variant


OFFLOADED = ("deepspeed", "--offload=host")

WORKLOADS = (
    # The peer cannot fit all of Llama-8B's state.
    Workload("llama-1b-chats", "Llama-1B on chats", (ChatPeer(16384),), on_chats=True),
    Workload("llama-8b-lora", "Llama-8B, LoRA on chats", (ChatPeer(8192),), on_chats=True),
    Workload("llama-8b-lora-fp8", "The same, with Sluice in fp8", (ChatPeer(8192),), on_chats=True),
    Workload("llama-8b-chats", "Llama-8B on chats", on_chats=True),
    Workload("qwen3.5-9b-chats", "Qwen3.5-9B on chats, with transformers' layers", on_chats=True),
    Workload("llama-70b-lora", "Llama-70B in bf16, LoRA"),
    Workload("llama-70b-nf4", "Llama-70B in NF4, LoRA, in 24 GiB"),
    Workload("qwen3-30b", "Qwen3-30B-A3B, int8 state"),
    Workload("gpt-oss-20b", "gpt-oss-20b, bf16 state"),
    Workload(
        "qwen3-30b-lora",
        "Qwen3-30B-A3B, LoRA on chats",
        (ChatPeer(24576, ("--recompute",)),),
        on_chats=True,
    ),
    # Few different tokens go to few experts.
    Workload("qwen3-30b-lora", "The same, skewed", on_chats=True, vocabulary=4, variant="-skewed"),
    Workload("gpt-oss-120b-lora", "gpt-oss-120b in MXFP4, LoRA on chats", on_chats=True),
    # DeepSpeed is far behind FSDP2 when nothing is offloaded, and ahead of it otherwise.
    Workload("llama-1b", "Llama-1B, resident", (Peer("FSDP2", ("fsdp2",)),)),
    Workload("llama-3b", "Llama-3B in 12 GiB", (Peer("DeepSpeed", OFFLOADED),)),
    Workload(
        "llama-3b-transformers",
        "The same, with transformers' layers",
        (Peer("DeepSpeed", OFFLOADED),),
    ),
    # 16 rows are the most that it fits in 12 GiB.
    Workload("llama-3b-32-rows", "Llama-3B, 32 rows", (Peer("DeepSpeed", OFFLOADED, 16),)),
    Workload(
        "llama-3b-unclipped",
        "The same, 8 rows, no clipping",
        (Peer("DeepSpeed", OFFLOADED), Peer("SuperOffload", (*OFFLOADED, "--super-offload"))),
    ),
    Workload(
        "llama-1b-nvme",
        "Llama-1B, optimizer on NVMe",
        (Peer("DeepSpeed", ("deepspeed", "--offload=nvme")),),
    ),
    # DeepSpeed fits neither of these in 80 GB and 125 GiB.
    Workload("llama-8b", "Llama-8B, 32 rows"),
    Workload("gpt-13b", "GPT-13B, 64 rows of 1,024"),
    Workload("llama-8b-long", "Llama-8B, one row of 131,072"),
    Workload("qwen-7b", "Qwen2.5-7B, bf16 state"),
    Workload("qwen-7b-fp8", "The same in fp8"),
    Workload("qwen-14b", "Qwen2.5-14B, bf16 state"),
    Workload("gemma-3-1b", "Gemma-3-1B, resident"),
    Workload("phi-4", "Phi-4, bf16 state"),
    Workload("yi-34b", "Yi-34B, int8 state"),
)


@dataclass(frozen=True)
class Generation:
    """Greedy, from random weights and prompts."""

    model: str = "configs/models/llama-1b.json"
    prompts: int = 64
    prompt_tokens: int = 128
    new_tokens: int = 512


GENERATIONS = {
    "generate": Generation(),
    "generate-1": Generation(prompts=1),
    "generate-512": Generation(prompts=512),
    "generate-8b-1": Generation("configs/models/llama-8b.json", prompts=1),
    "generate-8b-256": Generation("configs/models/llama-8b.json", prompts=256),
}


@dataclass(frozen=True)
class Rollouts:
    """GRPO on random prompts. No completion stops early, and no two get the same reward."""

    config: str = "configs/bench/llama-1b-grpo.json"
    prompts: int = 128
    prompt_tokens: int = 128


@dataclass(frozen=True)
class Saving:
    """A run that saves once, halfway."""

    config: str = "configs/bench/llama-1b.json"
    steps_between: int = 40
    host_budget: str = "auto"
