"""Writes a model's weights as safetensors files, holding no more than one of those at a time."""

import json
import os
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

from sluice._engine import InputError

Tensors = dict[str, torch.Tensor]

FILE_BYTES = 2 * 10**9


class WeightWriter:
    """`as_stored` renames and cuts the tensors of one call as the files should have them."""

    def __init__(
        self,
        folder: Path,
        dtype: torch.dtype,
        as_stored: Callable[[Tensors], Tensors],
        buffers: Tensors,
    ) -> None:
        self._folder = folder
        self._dtype = dtype
        self._as_stored = as_stored
        self._pending = as_stored(buffers)
        self._written: list[list[str]] = []  # the names in each file
        self._bytes = 0

    def add(self, parameters: Tensors) -> None:
        self._pending |= self._as_stored(rounded(parameters, self._dtype))
        if sum(it.nbytes for it in self._pending.values()) >= FILE_BYTES:
            self._flush()

    def finish(self) -> None:
        if self._pending:
            self._flush()
        count = len(self._written)
        files: dict[str, str] = {}
        for number, names in enumerate(self._written):
            file = (
                f"model-{number + 1:05}-of-{count:05}.safetensors"
                if count > 1
                else "model.safetensors"
            )
            (self._folder / str(number)).rename(self._folder / file)
            files |= dict.fromkeys(names, file)
        if count > 1:
            index = {"metadata": {"total_size": self._bytes}, "weight_map": files}
            (self._folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
        sync_files(self._folder)

    def _flush(self) -> None:
        # The format takes no views of one storage, which is what cutting makes.
        tensors = {
            name: it
            if it._base is None and it.is_contiguous()
            else it.clone(memory_format=torch.contiguous_format)
            for name, it in self._pending.items()
        }
        save_file(tensors, self._folder / str(len(self._written)), {"format": "pt"})
        self._written.append(list(tensors))
        self._bytes += sum(it.nbytes for it in tensors.values())
        self._pending = {}


def rounded(parameters: Tensors, dtype: torch.dtype) -> Tensors:
    results = {name: it.to(dtype) for name, it in parameters.items()}
    for name, result in results.items():
        if not result.isfinite().all():
            cause = (
                f"is too large for {dtype}"
                if parameters[name].isfinite().all()
                else "is not finite"
            )
            raise InputError(f"{name} {cause}, so nothing is exported")
    return results


def sync_files(folder: Path) -> None:
    for path in filter(Path.is_file, folder.rglob("*")):
        sync(path)


def sync(file_or_folder: Path) -> None:
    descriptor = os.open(file_or_folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
