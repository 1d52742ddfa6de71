"""What the output folder says of a run that is still going."""

import json
import os
import re
import time
from pathlib import Path
from typing import Any, NamedTuple

RESULT_KEYS = ("status", "step", "best_step", "exported_step", "out_of_patience")
HIDDEN = "(hidden)"
SECRET_KEY = re.compile(r"secret|password|credential|(api|access|auth|hf)[_-]?(key|token)", re.I)
SECRET_IN_ADDRESS = re.compile(r"(?<=://)[^/\s]+(?=@)")


class Event(NamedTuple):
    """A line of metrics.jsonl that has numbers."""

    step: int
    scalars: dict[str, float]
    # The same for a step that a resumed job repeats, unless it came out differently.
    mark: str
    seen_at: float


class Journal:
    """Follows an output folder, also when that is moved."""

    def __init__(self, output: Path) -> None:
        self._link = Path(f"/proc/self/fd/{os.open(output, os.O_RDONLY)}")
        self._metrics = (output / "metrics.jsonl").open("rb")

    @property
    def folder(self) -> Path:
        return self._link.resolve()

    def settings(self) -> dict[str, Any]:
        """The config, without what may be a secret."""
        return dict(without_secrets(json.loads((self.folder / "config.json").read_bytes())))

    def result(self) -> dict[str, Any]:
        """How the job ended. Not its error, which may quote data or a command."""
        try:
            summary = json.loads((self.folder / "summary.json").read_bytes())
        except (OSError, ValueError):
            return {"status": "failed"}
        return {key: summary[key] for key in RESULT_KEYS if summary.get(key) is not None}

    def rewind(self) -> None:
        self._metrics.seek(0)

    def next_event(self) -> Event | None:
        """None, until the trainer has written another."""
        while (line := self._metrics.readline()).endswith(b"\n"):
            try:
                fields = json.loads(line)
                kind, step = fields["event"], int(fields["step"])
            except (ValueError, LookupError, TypeError):
                continue  # damaged, which the trainer has warned of
            if scalars := scalars_of(fields):
                mark = f"{kind} {step} {fields.get('loss')} {fields.get('reward')}"
                return Event(step, scalars, mark, time.time())
        self._metrics.seek(-len(line), os.SEEK_CUR)
        return None


def scalars_of(fields: dict[str, Any]) -> dict[str, float]:
    """By the names that TensorBoard gets from src/train/report/history.cc."""
    group = "train" if fields["event"] == "step" else fields["event"]
    named: dict[str, object] = {}
    for name, value in fields.items():
        if isinstance(value, dict):
            named |= {f"{name}/{part}": number for part, number in value.items()}
        elif name != "step":
            named[f"{group}/{name}"] = value
    return {name: float(it) for name, it in named.items() if isinstance(it, int | float)}


def without_secrets(value: Any, key: str = "") -> Any:
    """No setting is meant for one, but a reward's command line or an address may hold it."""
    if SECRET_KEY.search(key):
        return HIDDEN
    if isinstance(value, dict):
        return {name: without_secrets(member, name) for name, member in value.items()}
    if isinstance(value, list):
        shown = [value[0], HIDDEN] if key == "command" and value[1:] else value
        return [without_secrets(item) for item in shown]
    return SECRET_IN_ADDRESS.sub(HIDDEN, value) if isinstance(value, str) else value
