"""What a tracker has of a run, kept in the output folder from one job to the next."""

from collections.abc import Sequence
from pathlib import Path


class Ledger:
    """A file with the id of the tracker's run, and then a line for each event that it was sent.

    A position in metrics.jsonl would not do, because a resume cuts that back to its checkpoint.
    """

    def __init__(self, path: Path, *, resumes: bool) -> None:
        path.parent.mkdir(exist_ok=True)
        self._file = path.open("a+")
        self._file.seek(0)
        *whole_lines, _ = self._file.read().split("\n")
        self._replace(whole_lines if resumes else [])

    @property
    def run_id(self) -> str | None:
        return self._lines[0] if self._lines else None

    def __len__(self) -> int:
        return len(self._lines) - 1

    def __contains__(self, mark: str) -> bool:
        return mark in self._marks

    def begin(self, run_id: str) -> None:
        """Starts again, for a run that has no events."""
        self._replace([run_id])

    def resize(self, events: int) -> None:
        """Agrees with a tracker that has that many."""
        self._replace((self._lines + [""] * events)[: 1 + events])

    def add(self, marks: Sequence[str]) -> None:
        self._file.writelines(f"{mark}\n" for mark in marks)
        self._file.flush()
        self._lines += marks
        self._marks.update(marks)

    def _replace(self, lines: list[str]) -> None:
        self._file.truncate(0)
        self._lines: list[str] = []
        self._marks: set[str] = set()
        self.add(lines)
