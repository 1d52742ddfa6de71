"""What became of each key of a file. The table looks like src/config/deepspeed/account.cc's."""

import difflib
import enum
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from sluice._convert.files import printable, shown
from sluice._data.errors import InputError

MAX_COLUMN = 56  # a longer key and value stick out instead of pushing every verdict to the right
SECRET = re.compile(r"(?i)hub_token$|hf_token$|api_key$|secret|password|webhook|^env\.")


class Verdict(enum.Enum):
    """The last two stop the conversion."""

    USED = "used"
    UNSET = "unset"
    NOT_NEEDED = "not needed"
    NOT_FOLLOWED = "not followed"
    IGNORED = "ignored"
    NO_EQUAL = "no equal"
    UNKNOWN = "unknown"


class Ruling(NamedTuple):
    """A verdict and its reason."""

    verdict: Verdict
    reason: str


class Account:
    """The settings so far, and the rulings by dotted key. A list's items are numbered from 0."""

    def __init__(self, file: str, content: Mapping[str, Any], ignored: Sequence[str]) -> None:
        self.file = file
        self.settings: dict[str, Any] = {}
        self.rulings: dict[str, Ruling] = {}
        self.known: set[str] = set()  # the keys that the tool has, as far as they were looked for
        self._ignored = ignored
        self._values = dict(_leaves("", content))

    def ignores(self, path: str) -> bool:
        """Whether the user has left this key out, or a section that holds it."""
        return any(outer in self._ignored for outer in _outwards(path))

    def without_ignored(self, path: str, value: Any) -> Any:
        """The value of a key as the translation sees it, with None for what is left out."""
        if self.ignores(path):
            return None
        if not isinstance(value, dict):
            return value
        members = {name: f"{path}.{name}" for name in value}
        return {
            name: self.without_ignored(member, value[name])
            for name, member in members.items()
            if not self.ignores(member)
        }

    def table(self, tool: str) -> str:
        """A heading, a row for each key of the file, and one for each default that matters."""
        rows = [(self._assignment(path), ruling) for path, ruling in self._lines().items()]
        width = min(MAX_COLUMN, max((len(assignment) for assignment, _ in rows), default=0))
        lines = [f"Settings from {self.file}, read as {tool}:"]
        lines += [f"  {it:{width}}  {verdict.value}: {reason}" for it, (verdict, reason) in rows]
        return "\n".join(map(printable, lines))

    def require_complete(self) -> None:
        """Refuses all the keys at once that have no equal or are unknown."""
        for key in self._ignored:
            if key not in self.known and not any(key in _outwards(it) for it in self._values):
                raise InputError(
                    f"--ignore names {shown(key)}, which is not a key of {shown(self.file)}. "
                    "Spell it as the table does"
                )
        faults = {
            self._ruled_at(path) or self._unknown_at(path): ruling
            for path, ruling in self._lines().items()
            if ruling.verdict in (Verdict.NO_EQUAL, Verdict.UNKNOWN)
        }
        if not faults:
            return
        lines = [f"{len(faults)} key(s) of {shown(self.file)} cannot be converted:"]
        lines += [f"  {path}: {verdict.value}: {why}" for path, (verdict, why) in faults.items()]
        lines += [f"Change them, or do without them: --ignore {shlex.quote(','.join(faults))}"]
        raise InputError("\n".join(map(printable, lines)))

    def _lines(self) -> dict[str, Ruling]:
        lines = {path: self._ruling_on(path) for path in self._values}
        present = {outer for path in self._values for outer in _outwards(path)}
        return lines | {path: it for path, it in self.rulings.items() if path not in present}

    def _ruled_at(self, path: str) -> str | None:
        return next((outer for outer in _outwards(path) if outer in self.rulings), None)

    def _unknown_at(self, path: str) -> str:
        """An unknown section is one fault, however many keys it has."""
        unknown = [it for it in _outwards(path) if it not in self.known]
        return next((it for it in reversed(unknown) if not it.split(".")[-1].isdigit()), path)

    def _ruling_on(self, path: str) -> Ruling:
        ruled_at = self._ruled_at(path)
        if self.ignores(path):
            instead = f"; {self.rulings[path].reason}" if path in self.rulings else ""
            return Ruling(Verdict.IGNORED, f"left out by --ignore{instead}")
        if ruled_at:
            return self.rulings[ruled_at]
        if self._values[path] in (None, {}, []):
            return Ruling(Verdict.UNSET, "it is empty")
        guesses = difflib.get_close_matches(path, self.known - {path}, n=1, cutoff=0.8)
        guess = f". Did you mean {guesses[0]}?" if guesses else ""
        return Ruling(Verdict.UNKNOWN, f"Sluice cannot tell whether it changes the result{guess}")

    def _assignment(self, path: str) -> str:
        if path not in self._values:
            return f"{path} (absent)"
        value = self._values[path]
        return f"{path} = {'(hidden)' if value and SECRET.search(path) else shown(value, 60)}"


def _outwards(path: str) -> list[str]:
    """a.b.c, a.b and a."""
    return [path.rsplit(".", count)[0] for count in range(path.count(".") + 1)]


def _leaves(prefix: str, section: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in section.items():
        if isinstance(value, list) and any(isinstance(item, dict) for item in value):
            value = {str(number): item for number, item in enumerate(value)}
        if isinstance(value, dict) and value:
            yield from _leaves(f"{prefix}{name}.", value)
        else:
            yield prefix + name, value
