"""Replaces what a Trainer has saved, so that a reader finds it whole or not at all."""

import contextlib
import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from sluice._job import job, on_first_rank
from sluice._weight_writer import sync, sync_files

# Trainer uploads nothing that begins with an underscore, and takes none of it for a checkpoint.
PARTIAL = "_sluice-partial"
REPLACED = "_sluice-replaced"
CONFIGS = ("config.json", "adapter_config.json")
# An earlier model's, which transformers might prefer to a new one that is cut differently.
WEIGHT_FILES = ("model.safetensors", "model.safetensors.index.json", "model-*-of-*.safetensors")


@contextlib.contextmanager
def staged(folder: Path, finish: Callable[[Path], object]) -> Iterator[Path]:
    """A place for all ranks to write what then moves into `folder`. The first runs `finish`."""
    partial = folder / PARTIAL

    def clear() -> None:
        shutil.rmtree(partial, ignore_errors=True)

    def publish() -> None:
        finish(partial)
        sync_files(partial)
        _move_in(partial, folder)

    job().meet("the trainer's saving")
    on_first_rank(clear)
    try:
        yield partial
        job().meet("the end of the trainer's saving")
    except BaseException:
        if job().rank == 0:
            clear()
        raise
    on_first_rank(publish)


def _move_in(partial: Path, folder: Path) -> None:
    """A config leaves first and arrives last, since that is what makes a folder a model."""
    new = sorted(partial.iterdir(), key=lambda it: it.name in CONFIGS)
    old = [folder / it.name for it in reversed(new)]
    if any(it.match(pattern) for it in new for pattern in WEIGHT_FILES):
        old += [it for pattern in WEIGHT_FILES for it in folder.glob(pattern)]
    replaced = folder / REPLACED
    replaced.mkdir(exist_ok=True)
    for entry in filter(os.path.lexists, old):
        shutil.rmtree(replaced / entry.name, ignore_errors=True)
        entry.rename(replaced / entry.name)
    for entry in new:
        if entry.is_dir():
            sync(entry)
        entry.rename(folder / entry.name)
    sync(folder)
    shutil.rmtree(replaced)
    partial.rmdir()
