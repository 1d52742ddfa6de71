"""The ranks of this process's job: how it joins them, and how it leaves."""

import atexit
import contextlib
import functools
import os
import pickle
import socket
import sys
import traceback
from collections.abc import Callable
from datetime import timedelta
from types import TracebackType
from typing import TypeVar

import torch

from sluice._command import prepare_environment
from sluice._engine import Job

T = TypeVar("T")

FAILED = 1
# A rank that ends closes its sockets, so this bounds only a wait for one that is working or stuck.
LONGEST_WAIT = timedelta(hours=24)
MPI_VARIABLES = ("OMPI_COMM_WORLD_RANK", "PMI_RANK", "PMIX_RANK")


@functools.cache
def job() -> Job:
    """Joins the other ranks on first use."""
    prepare_environment()
    # mpirun or srun may have started torchrun, whose ranks then inherit their variables.
    has_mpi = any(name in os.environ for name in MPI_VARIABLES)
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ or ("RANK" in os.environ and not has_mpi)
    joined = _join_torchrun() if by_torchrun else Job()
    if joined.size > 1:
        sys.excepthook = functools.partial(_end_all_ranks, joined, sys.excepthook)
    atexit.register(_leave, joined, os.getpid())
    return joined


def _join_torchrun() -> Job:
    """Through a group of its own, so the program's torch.distributed stays the program's."""
    store, rank, size = next(torch.distributed.rendezvous("env://"))
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = torch.distributed.PrefixStore(f"sluice/{attempt}", store)
    store.set(f"host/{rank}", socket.gethostname())
    hosts = store.multi_get([f"host/{peer}" for peer in range(size)])
    group = torch.distributed.ProcessGroupGloo(store, rank, size, LONGEST_WAIT)
    return Job(group, [peer for peer in range(size) if hosts[peer] == hosts[rank]])


def _end_all_ranks(
    joined: Job,
    report: Callable[..., object],
    kind: type[BaseException],
    error: BaseException,
    trace: TracebackType | None,
) -> None:
    with contextlib.suppress(Exception):
        print(f"Rank {joined.rank} has failed, which ends the job.", file=sys.stderr)
        report(kind, error, trace)
        sys.stdout.flush()
        sys.stderr.flush()
    joined.abort(FAILED)


def _leave(joined: Job, process: int) -> None:
    if os.getpid() != process:
        return  # a forked child is no rank
    sys.stdout.flush()
    try:
        joined.close()
    except RuntimeError:
        traceback.print_exc()
        joined.abort(FAILED)


def rank() -> int:
    """This process's number among the job's ranks, from 0."""
    return job().rank


def world_size() -> int:
    """How many ranks the job has."""
    return job().size


def all_gather(value: T) -> list[T]:
    """Every rank's `value`, in the order of the ranks. All ranks must call it."""
    job().meet("sluice.all_gather()")
    return [pickle.loads(each) for each in job().all_gather(pickle.dumps(value))]


def on_first_rank(work: Callable[[], T]) -> T:
    """All ranks get its result, or raise its error."""
    results: list[T] = []
    job().together(lambda: results.append(work()) if rank() == 0 else None)
    return all_gather(results)[0][0]


def copy_from_first_rank(tensor: torch.Tensor) -> None:
    """Overwrites it with the first rank's. All must have met, and have tensors of one size."""
    if world_size() == 1 or tensor.numel() == 0:
        return
    on_host = tensor.detach().cpu().contiguous()
    job().broadcast(on_host.view(-1).view(torch.uint8))
    if rank() > 0 and on_host.data_ptr() != tensor.data_ptr():
        tensor.data.copy_(on_host)
