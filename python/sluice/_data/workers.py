"""Spreads work over processes, since templates and parsers hold Python's lock.

Each worker has a connection of its own, so that its death shows as the end of that connection. A
pool's shared queue would stay locked, or wait for the rest of a message, for ever.
"""

import contextlib
import multiprocessing
import os
import signal
from collections.abc import Callable, Iterable, Iterator
from multiprocessing import connection
from typing import Generic, TypeVar

from sluice._data import channel
from sluice._data.errors import InputError, WorkerError

Job = TypeVar("Job")
Result = TypeVar("Result")


def map_in_order(
    work: Callable[[Job], Result], jobs: Iterable[Job], processes: int
) -> Iterator[tuple[Job, Result]]:
    """Each job with its result. Only a few jobs a process are taken ahead, so memory is bounded."""
    if processes == 1:
        yield from ((job, work(job)) for job in jobs)
        return
    with contextlib.ExitStack() as stack:
        # All are forked before a reader of `jobs` can start threads.
        idle = [stack.enter_context(contextlib.closing(_Worker(work))) for _ in range(processes)]
        busy: dict[object, tuple[int, Job, _Worker[Job, Result]]] = {}
        done: dict[int, tuple[Job, Result | Exception]] = {}
        waiting = enumerate(jobs)
        upcoming = next(waiting, None)
        due = 0
        while upcoming or busy:
            if upcoming and idle and upcoming[0] < due + 2 * processes:
                worker = idle.pop()
                worker.give(upcoming[1])
                busy[worker.connection] = (*upcoming, worker)
                upcoming = next(waiting, None)
                continue
            for ready in connection.wait([worker.connection for _, _, worker in busy.values()]):
                number, job, worker = busy.pop(ready)
                done[number] = job, worker.take()
                idle.append(worker)
            while due in done:
                job, result = done.pop(due)
                if isinstance(result, Exception):
                    raise result
                yield job, result
                due += 1


class _Worker(Generic[Job, Result]):
    """It is forked, and so shares the tokenizer that `work` holds instead of loading one."""

    def __init__(self, work: Callable[[Job], Result]) -> None:
        self.connection, far_end = multiprocessing.Pipe()
        self._process = multiprocessing.get_context("fork").Process(
            target=_serve, args=(work, far_end, os.getpid())
        )
        with far_end:
            self._process.start()

    def give(self, job: Job) -> None:
        try:
            self.connection.send(job)
        except OSError as problem:
            raise self._death() from problem

    def take(self) -> Result | Exception:
        try:
            result: Result | Exception = self.connection.recv()
        except (EOFError, OSError) as problem:
            raise self._death() from problem
        return result

    def close(self) -> None:
        self._process.kill()
        self._process.join()
        self.connection.close()

    def _death(self) -> WorkerError:
        self._process.join()
        status = self._process.exitcode or 0
        ending = f"on signal {-status}" if status < 0 else f"with status {status}"
        if status == -signal.SIGKILL:
            ending += (
                ". The usual cause is a lack of memory: give the job more, or fewer cores, and run "
                "it again to go on from there"
            )
        return WorkerError(f"a process that was tokenizing the data ended {ending}")


def _serve(work: Callable[[Job], Result], jobs: connection.Connection, parent: int) -> None:
    channel.end_with_parent()
    os.close(channel.REPLY_DESCRIPTOR)  # or the trainer would not notice the parent's death
    while os.getppid() == parent:  # it may have ended before that took effect
        job = jobs.recv()
        try:
            jobs.send(work(job))
        except (InputError, ModuleNotFoundError) as refusal:
            jobs.send(refusal)
