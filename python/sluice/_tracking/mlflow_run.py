"""A run in MLflow."""

import json
import os
import re
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import mlflow
from mlflow.entities import Metric, Param, RunTag
from mlflow.exceptions import MlflowException

from sluice._tracking.journal import Event
from sluice._tracking.ledger import Ledger
from sluice._tracking.tracker import Job

# The follower tries again itself, and the client's own retries would take minutes.
DEFAULTS = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "10"}
STATUSES = {"finished": "FINISHED", "failed": "FAILED"}
MAX_NAME_LENGTH = 250
MAX_VALUE_LENGTH = 6000


class Run:
    def __init__(self, job: Job, ledger: Ledger) -> None:
        for name, value in DEFAULTS.items():
            os.environ.setdefault(name, value)
        self._client = mlflow.MlflowClient()
        run = self._find(ledger.run_id)
        if run is None:
            run = self._client.create_run(self._experiment(job.project), run_name=job.name)
            ledger.begin(run.info.run_id)
        self._id = run.info.run_id
        self._client.update_run(self._id, status="RUNNING")

        # A parameter can never change, so what a resumed job sets otherwise becomes a tag.
        params, tags = [], []
        for key, value in _parameters(job.settings):
            if key not in run.data.params:
                params.append(Param(key, value))
            elif value != run.data.params[key] or f"resumed.{key}" in run.data.tags:
                tags.append(RunTag(f"resumed.{key}", value))
        self._client.log_batch(self._id, params=params, tags=tags, synchronous=True)

        store = mlflow.get_tracking_uri()
        self.place = (
            f"{store.rstrip('/')}/#/experiments/{run.info.experiment_id}/runs/{self._id}"
            if store.startswith("http")
            else f"run {self._id} in {store}"
        )

    def send(self, events: Sequence[Event]) -> None:
        metrics = [
            Metric(_allowed(name), value, int(1000 * it.seen_at), it.step)
            for it in events
            for name, value in it.scalars.items()
        ]
        self._client.log_batch(self._id, metrics=metrics, synchronous=True)

    def close(self, result: dict[str, Any]) -> None:
        tags = [RunTag(f"sluice.{key}", _text(value)) for key, value in result.items()]
        self._client.log_batch(self._id, tags=tags, synchronous=True)
        self._client.set_terminated(self._id, STATUSES.get(result["status"], "KILLED"))

    def _find(self, run_id: str | None) -> Any:
        """None also if it was deleted, or this is another server."""
        if run_id is None:
            return None
        try:
            run = self._client.get_run(run_id)
        except MlflowException as problem:
            if problem.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise
        return run if run.info.lifecycle_stage == "active" else None

    def _experiment(self, name: str) -> str:
        found = self._client.get_experiment_by_name(name)
        return str(found.experiment_id if found else self._client.create_experiment(name))


def _parameters(settings: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """By their dotted keys."""
    for name, section in settings.items():
        if isinstance(section, dict):
            yield from ((f"{name}.{key}", _text(value)) for key, value in section.items())
        else:
            yield name, _text(section)


def _text(value: object) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text[:MAX_VALUE_LENGTH]


def _allowed(name: str) -> str:
    """MLflow takes only names that could be relative paths, and a source's may be anything."""
    parts = re.sub(r"[^\w./: -]", "_", name).split("/")
    allowed = "/".join(part for part in parts if part.strip("."))
    if allowed == name and len(name) <= MAX_NAME_LENGTH:
        return name
    checksum = f" {zlib.crc32(name.encode()):08x}"  # keeps apart the names that became alike
    return allowed[: MAX_NAME_LENGTH - len(checksum)] + checksum
