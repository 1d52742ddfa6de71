"""The engine, which src/python builds. Calls that may wait give up the interpreter's lock."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn, overload

import torch

class Error(RuntimeError):
    """Something failed while running."""

class InputError(Error, ValueError):
    """The settings, the model or a file cannot be used. The message names the remedy."""

class Driver:
    """A store's side of the hooks. src/engine/hook_driver.h has the rules."""

    device: torch.device
    dtype: torch.dtype
    device_room: int  # for activations, in bytes, like the next
    host_room: int
    nvme_paths: list[str]
    activations: str  # memory.activations

    def acquire(self, block: int, backward: bool, /) -> list[torch.Tensor]: ...
    def add_gradient(self, unit: int, index: int, part: torch.Tensor, factor: float, /) -> None: ...
    def hand_in(self, unit: int, /) -> None: ...
    def pause(self) -> None: ...
    def discard_gradients(self) -> None: ...
    def offset(self, unit: int, index: int, /) -> int: ...
    def loss_scale(self) -> float: ...

# Parameters by unit and index; lr, betas, eps, weight decay; whether biases and norms decay too.
_Group = tuple[list[tuple[int, int]], float, tuple[float, float], float, float, bool]

class Module:
    """A sharded module's state. src/python/module.h has the rules, and those of Job."""

    steps: int
    memory_table: str

    def driver(self) -> Driver: ...
    def load(self, whole: Callable[[str], torch.Tensor], /) -> None: ...
    def step(self, groups: Sequence[_Group], /) -> tuple[float, bool]: ...
    def gather(self, unit: int, /) -> list[torch.Tensor]: ...
    def save(self, output: Path, add_files: Callable[[Path], None], /) -> None: ...
    def resume(self, output: Path, /) -> Path | None: ...

_Reward = Callable[[str], str]  # a request and its scores, in JSON

class Job:
    rank: int
    size: int
    local_rank: int
    local_size: int

    @overload
    def __init__(self) -> None: ...
    @overload
    def __init__(self, gloo: object, node_ranks: list[int], /) -> None: ...
    def meet(self, place: str, /) -> None: ...
    def all_gather(self, own: bytes, /) -> list[bytes]: ...
    def broadcast(self, values: torch.Tensor, /) -> None: ...
    def together(self, work: Callable[[], None], /) -> None: ...
    def shard(self, settings: str, blocks: str, /) -> Module: ...
    def train(
        self, config: Path, overrides: list[str], reward: _Reward | None, /
    ) -> tuple[bool, str | None]: ...
    def close(self) -> None: ...
    def abort(self, status: int, /) -> NoReturn: ...

class ThreadState:
    """This thread's grad mode, autocast, saved-tensor hooks and the like, as they are now."""

    def restore(self) -> None: ...

class StagedFolder:
    """A folder that is whole or absent. What is in its place is set aside, never deleted."""

    path: Path

    def __init__(self, target: Path, /) -> None: ...
    def publish(self) -> None: ...

def announce(line: str, /) -> None: ...
def cross_entropy(
    logits: torch.Tensor,
    vocabulary: int,
    targets: torch.Tensor,
    weights: torch.Tensor | None,
    cap: float,
    /,
) -> tuple[torch.Tensor, torch.Tensor]:
    """As in src/kernels/fused.h: the log-probabilities, and the hits."""

def resolve_settings(settings: str, /) -> str: ...
def run_program(argv: list[str], /) -> NoReturn: ...
