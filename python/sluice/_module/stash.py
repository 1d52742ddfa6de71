"""The memory that backward needs: how much there is, and on which tier it waits."""

import os
import tempfile
import weakref
from dataclasses import dataclass

import torch

from sluice._engine import Driver, InputError

# A tensor with less of its storage than this is a piece of something that lives on anyway.
LEAST_SHARE = 1 / 8


@dataclass(frozen=True)
class Geometry:
    """How a tensor lies in its storage."""

    dtype: torch.dtype
    offset: int
    size: torch.Size
    stride: tuple[int, ...]

    @classmethod
    def of(cls, tensor: torch.Tensor) -> "Geometry":
        return cls(tensor.dtype, int(tensor.storage_offset()), tensor.size(), tensor.stride())

    def over(self, memory: torch.Tensor) -> torch.Tensor:
        view = memory.new_empty(0, dtype=self.dtype)
        return view.set_(memory.untyped_storage(), self.offset, self.size, self.stride)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether its storage and its geometry are all there is to it."""
    return (
        type(tensor) is torch.Tensor
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_conj() or tensor.is_neg())
    )


class Stash:
    """One storage, and the tensors that have been saved over it."""

    def __init__(self, tiers: "Tiers", size: int) -> None:
        self._tiers = tiers
        self._size = size
        self._tensors: list[tuple[torch.Tensor, int]] = []  # each with its version
        self._geometries: list[Geometry | None] = []  # in their place, once it has left
        self._memory: torch.Tensor | None = None  # likewise
        self._tier = "device"
        self._count(+1)

    def __del__(self) -> None:
        self._count(-1)

    def add(self, tensor: torch.Tensor) -> int:
        self._tensors.append((tensor.detach(), tensor._version))
        return len(self._tensors) - 1

    def is_intact(self, index: int) -> bool:
        """Whether nothing has changed that tensor in place since it was saved."""
        if self._memory is not None:
            return self._geometries[index] is not None
        tensor, version = self._tensors[index]
        return bool(tensor._version == version)

    def get(self, index: int) -> torch.Tensor:
        if not self.is_intact(index):
            raise RuntimeError(
                "a tensor that backward needs has been modified by an in-place operation. If the "
                "model trains without Sluice, set memory.activations=keep"
            )
        if self._memory is None:
            return self._tensors[index][0]
        if self._tier != "device":
            self._move(self._memory.to(self._tiers.device, non_blocking=True, copy=True), "device")
        geometry = self._geometries[index]
        assert geometry is not None
        return geometry.over(self._memory)

    def offload(self) -> None:
        """On a GPU the copy is queued on the current stream, like the one that brings it back."""
        if self._size == 0 or self._memory is not None:
            return
        storage = self._tensors[0][0].untyped_storage()
        memory, tier = self._tiers.take_room(self._size)
        whole = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        self._geometries = [
            Geometry.of(tensor) if self.is_intact(index) else None
            for index, (tensor, _) in enumerate(self._tensors)
        ]
        self._move(memory.copy_(whole, non_blocking=tier == "host"), tier)
        self._tensors.clear()
        del self._tiers.on_device[storage._cdata]

    def _move(self, memory: torch.Tensor, tier: str) -> None:
        self._count(-1)
        self._memory, self._tier = memory, tier
        self._count(+1)

    def _count(self, sign: int) -> None:
        self._tiers.held[self._tier] += sign * self._tiers.footprint(self._size, self._tier)


class Tiers:
    """All of a model's stashes."""

    def __init__(self, driver: Driver) -> None:
        self.device = driver.device
        self.held = {"device": 0, "host": 0, "nvme": 0}  # bytes
        # Those that have yet to leave, by their storage, with the oldest first.
        self.on_device: weakref.WeakValueDictionary[int, Stash] = weakref.WeakValueDictionary()
        self._host_room = 0 if driver.activations == "nvme" else driver.host_room
        self._nvme_paths = driver.nvme_paths
        self._files = 0

    def stash_for(self, tensor: torch.Tensor) -> Stash:
        if not is_plain(tensor) or tensor.device != self.device:
            return Stash(self, 0)
        storage = tensor.untyped_storage()
        stash = self.on_device.get(storage._cdata)
        if stash is None and tensor.nbytes > LEAST_SHARE * storage.nbytes() > 0:
            stash = self.on_device[storage._cdata] = Stash(self, storage.nbytes())
        return stash or Stash(self, 0)

    def footprint(self, size: int, tier: str) -> int:
        """PyTorch pins memory in powers of two."""
        is_pinned = tier == "host" and self.device.type == "cuda"
        return 1 << (size - 1).bit_length() if is_pinned else size

    def take_room(self, size: int) -> tuple[torch.Tensor, str]:
        if self.held["host"] + self.footprint(size, "host") <= self._host_room:
            is_pinned = self.device.type == "cuda"
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=is_pinned), "host"
        if not self._nvme_paths:
            raise InputError(
                f"the activations have filled the device and {self._host_room:,} bytes of the "
                "host. Use smaller micro-batches, lower train.sweep, raise memory.host_budget or "
                "set memory.nvme_paths"
            )
        self._files += 1
        folder = self._nvme_paths[self._files % len(self._nvme_paths)]
        with tempfile.NamedTemporaryFile(dir=folder) as file:  # the mapping outlives its name
            os.posix_fallocate(file.fileno(), 0, size)
            return torch.from_file(file.name, shared=True, size=size, dtype=torch.uint8), "nvme"
