"""What Sluice needs of a tracker, and the trackers that there are."""

import importlib
import importlib.util
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from sluice._data.errors import InputError
from sluice._tracking.journal import Event
from sluice._tracking.ledger import Ledger

# By the names in track.to, which the clients' packages and the wheel's extras have too.
TITLES = {"wandb": "W&B", "mlflow": "MLflow"}


class Job(NamedTuple):
    project: str
    name: str
    settings: dict[str, Any]
    output: Path


class Tracker(Protocol):
    """An open run. Any call may hang or fail, and after a failure the run is opened anew."""

    place: str  # where the user finds it

    def send(self, events: Sequence[Event]) -> None: ...

    def close(self, result: dict[str, Any]) -> None: ...


def connect(tracker: str, job: Job, ledger: Ledger) -> Tracker:
    """Opens the ledger's run, or else a new one, and makes the ledger agree with it."""
    opened: Tracker = importlib.import_module(f"sluice._tracking.{tracker}_run").Run(job, ledger)
    return opened


def require(tracker: str) -> None:
    """Does not import the client, which takes seconds."""
    if importlib.util.find_spec(tracker) is None:
        raise InputError(
            f"track.to has {tracker}, but Python ({sys.executable}) lacks its client. "
            f"Run `pip install 'sluice[{tracker}]'`"
        )
