"""A run in Weights & Biases."""

import contextlib
import os
import uuid
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import wandb

from sluice._tracking.journal import Event
from sluice._tracking.ledger import Ledger
from sluice._tracking.tracker import Job

# By default the client waits 90 seconds for a run's start, and for ever for its end.
DEFAULTS = {"WANDB_INIT_TIMEOUT": "15", "WANDB_FINISH_TIMEOUT": "15"}


class Run:
    """A row of its history is an event. Rows cannot go back as steps do, so `step` is a column."""

    def __init__(self, job: Job, ledger: Ledger) -> None:
        for name, value in (DEFAULTS | {"WANDB_DIR": str(job.output)}).items():
            os.environ.setdefault(name, value)
        if ledger.run_id is None:
            ledger.begin(uuid.uuid4().hex[:12])
        self._ledger = ledger
        # After a failure its helper process is dead, or still holds the run's id.
        with contextlib.suppress(Exception):
            wandb.teardown(exit_code=1)
        self._run = wandb.init(
            project=job.project,
            name=job.name,
            id=ledger.run_id,
            resume="allow",
            settings=wandb.Settings(
                finish_timeout_raises=True,
                # It would also send the command line, the code and the list of packages.
                console="off",
                disable_git=True,
                save_code=False,
                x_disable_meta=True,
                x_disable_stats=True,
                x_save_requirements=False,
            ),
        )
        self._run.config.update(job.settings, allow_val_change=True)
        self._run.define_metric("*", step_metric="step")

        if self._run.disabled:
            self.place = "nowhere, since WANDB_MODE is disabled"
        elif self._run.offline:
            self.place = f"offline, for `wandb sync {Path(self._run.dir).parent}`"
        else:
            self.place = str(self._run.url)
            # The client only queues what it is given, so the server knows best what has arrived.
            ledger.resize(self._run.step)

    def send(self, events: Sequence[Event]) -> None:
        for row, event in enumerate(events, start=len(self._ledger)):
            self._run.log(event.scalars | {"step": event.step}, step=row, commit=True)

    def close(self, result: dict[str, Any]) -> None:
        self._run.summary.update(result)
        self._run.finish(exit_code=int(result["status"] == "failed"))
