"""Gives accelerate the ranks that Sluice has, whatever has launched them."""

import atexit
import functools
import multiprocessing
import os
import socket
from typing import Any

import torch
from torch import distributed

from sluice._engine import InputError
from sluice._job import LONGEST_WAIT, all_gather, job


def is_helper_process() -> bool:
    """A spawned worker of a data loader imports the program again, and is no rank."""
    is_starting = getattr(multiprocessing.current_process(), "_inheriting", False)
    return is_starting or multiprocessing.parent_process() is not None


@functools.cache
def show_to_accelerate() -> None:
    """TrainingArguments looks for the ranks as it is made, so this must come before that."""
    own = job()
    if own.size == 1:
        return
    if not torch.cuda.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"  # or each rank would take itself to be alone
    if {"RANK", "LOCAL_RANK", "MASTER_ADDR"} <= os.environ.keys():
        return  # as under torchrun, where the group is accelerate's or the program's to make
    os.environ.update(
        RANK=str(own.rank),
        WORLD_SIZE=str(own.size),
        LOCAL_RANK=str(own.local_rank),
        LOCAL_WORLD_SIZE=str(own.local_size),
    )
    if not distributed.is_initialized():
        _make_default_group()


def _make_default_group() -> None:
    own = job()
    host = "127.0.0.1" if own.local_size == own.size else socket.gethostname()
    # The system picks the port, so that jobs can share a node.
    store = None
    if own.rank == 0:
        store = distributed.TCPStore(host, 0, own.size, is_master=True, wait_for_workers=False)
    host, port = all_gather((host, store.port if store else 0))[0]
    os.environ.update(MASTER_ADDR=host, MASTER_PORT=str(port))
    distributed.init_process_group(
        "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo",
        store=store or distributed.TCPStore(host, port, own.size),
        rank=own.rank,
        world_size=own.size,
        timeout=LONGEST_WAIT,
    )
    atexit.register(lambda: distributed.is_initialized() and distributed.destroy_process_group())


def require_same(args: Any) -> None:
    if (args.process_index, args.world_size) != (job().rank, job().size):
        raise InputError(
            f"the TrainingArguments are those of rank {args.process_index} of {args.world_size}, "
            f"but this is rank {job().rank} of {job().size}. Import Sluice's trainer before "
            "making them"
        )
    if args.n_gpu > 1:
        raise InputError(
            f"this process sees {args.n_gpu} GPUs, among which Trainer would use DataParallel. "
            "Start a rank for each with torchrun, mpirun or srun, or set CUDA_VISIBLE_DEVICES"
        )
