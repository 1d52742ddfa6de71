"""How a translation reads a file's keys, and rules on them."""

import fnmatch
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, NoReturn

from sluice._convert.account import Account, Ruling, Verdict
from sluice._convert.files import shown
from sluice._data.errors import InputError

Settings = Mapping[str, Any]  # by Sluice's dotted keys
OFF: tuple[Any, ...] = (False, "", [], {}, "no", "none")  # False equals 0


@dataclass(frozen=True)
class Key:
    """A key with the file's value, or else the tool's default, or else None.

    One that the file leaves out gets a row only if it sets something or is refused. The readers of
    its value refuse another type.
    """

    account: Account
    path: str
    value: Any
    is_given: bool

    @property
    def is_on(self) -> bool:
        """Whether it asks for anything."""
        return self.value is not None and self.value not in OFF

    def text(self) -> str:
        """Empty if it has no value. A folder or a run may be named by a number."""
        if isinstance(self.value, bool | list | dict):
            self._expect("a string")
        return "" if self.value is None else str(self.value)

    def word(self) -> str:
        """One of a few choices, among which YAML takes a bare `no` for false."""
        return "no" if self.value is False else self.text().lower()

    def names(self) -> list[str]:
        """A list, or a text with commas."""
        items = self.value if isinstance(self.value, list) else self.text().split(",")
        if any(isinstance(item, list | dict) for item in items):
            self._expect("a list of names")
        return [name for item in items if item is not None and (name := str(item).strip())]

    def flag(self) -> bool:
        """False if it has no value."""
        if self.value not in (None, True, False, "true", "false", "True", "False"):
            self._expect("true or false")
        return self.value in (True, "true", "True")

    def number(self) -> float:
        """0 if it has no value. A whole number is an int, so that it is written as one."""
        try:
            number = float(self.value or 0)
        except (TypeError, ValueError, OverflowError):
            self._expect("a number")
        if not math.isfinite(number) or self.value is True:
            self._expect("a number")
        if isinstance(self.value, int):
            return int(self.value)  # a seed may have more digits than a float
        return int(number) if number.is_integer() and abs(number) < 1e15 else number

    def count(self) -> int:
        """1 if it has no value."""
        number = 1 if self.value is None else self.number()
        if not isinstance(number, int) or number < 1:
            self._expect("a whole number from 1 up")
        return number

    def numbers(self) -> list[float]:
        """A list, or a text with commas."""
        return [Key(self.account, self.path, item, True).number() for item in self.names()]

    def section(self, defaults: Settings | None = None) -> "Section":
        """The keys within it."""
        if not isinstance(self.value, dict | None):
            self._expect("a section of keys")
        return Section(self.account, self.value or {}, f"{self.path}.", defaults or {})

    def sections(self) -> list["Section"]:
        """A list of them, for which one alone serves."""
        if not isinstance(self.value, list):
            return [self.section()] if self.value else []
        paths = (f"{self.path}.{number}" for number in range(len(self.value)))
        return [
            Key(self.account, path, item, True).section()
            for path, item in zip(paths, self.value, strict=True)
            if not self.account.ignores(path)
        ]

    def use(self, settings: Settings, note: str = "", verdict: Verdict = Verdict.USED) -> None:
        """Sets them, unless another key has set one of them otherwise."""
        for name, value in settings.items():
            if (before := self.account.settings.setdefault(name, value)) != value:
                self.refuse(f"a run has one {name}, and another key makes it {shown(before, 40)}")
                return
        parts = [f"{name}={_as_typed(value)}" for name, value in settings.items()]
        if settings or self.is_given:
            self._rule(verdict, ", ".join(filter(None, [*parts, note])))

    def copy_number(self, name: str) -> None:
        """Sets a key of Sluice's that means the same, if this one has a value."""
        if self.value is not None:
            self.use({name: self.number()})

    def copy_text(self, name: str) -> None:
        """Likewise."""
        if self.text():
            self.use({name: self.text()})

    def differ(self, reason: str, settings: Settings | None = None) -> None:
        """Sluice does otherwise, and still trains what the file means."""
        self.use(settings or {}, reason, Verdict.NOT_FOLLOWED)

    def pass_over(self, reason: str) -> None:
        """Nothing is lost without it."""
        if self.is_given:
            self._rule(Verdict.NOT_NEEDED, reason)

    def refuse(self, reason: str) -> None:
        """It changes the result, and Sluice has no equal."""
        if not self.account.ignores(self.path):
            self._rule(Verdict.NO_EQUAL, reason)

    def _rule(self, verdict: Verdict, reason: str) -> None:
        before = self.account.rulings.get(self.path)
        if not before or before.verdict is not Verdict.NO_EQUAL:
            self.account.rulings[self.path] = Ruling(verdict, reason)

    def _expect(self, expected: str) -> NoReturn:
        found = f"{self.path} is {shown(self.value, 60)} in {shown(self.account.file)}"
        raise InputError(f"{found}; expected {expected}")


class Rule(NamedTuple):
    """One verdict for keys that set nothing. Blanks part their names, which may have a *."""

    verdict: Verdict
    names: str
    reason: str
    harmless: tuple[Any, ...] = OFF  # the values with which such a key does nothing


@dataclass(frozen=True)
class Section:
    """The file, or a map within it. `section[name]` is a Key, whether the file has it or not.

    Shared code asks by transformers' and TRL's names, and `spellings` has the tool's own.
    """

    account: Account
    content: Settings
    prefix: str = ""
    defaults: Settings = field(default_factory=dict)
    spellings: Mapping[str, str] = field(default_factory=dict)

    def __getitem__(self, name: str) -> Key:
        spelled = self.spellings.get(name, name)
        path = self.prefix + spelled
        self.account.known.add(path)
        value = self.account.without_ignored(path, self.content.get(spelled))
        is_given = value is not None
        return Key(self.account, path, value if is_given else self.defaults.get(name), is_given)

    def first(self, *names: str) -> Key:
        """Of keys that say the same, the first that is given, or else the very first."""
        keys = [self[name] for name in names]
        chosen = next((key for key in keys if key.is_given), keys[0])
        for key in keys:
            if key is not chosen:
                key.pass_over(f"{chosen.path} decides")
        return chosen

    def pass_over(self, names: str, reason: str) -> None:
        """For each of these keys that has no verdict yet."""
        self.apply([Rule(Verdict.NOT_NEEDED, names, reason)])

    def apply(self, rules: Iterable[Rule]) -> None:
        """Gives each key that has no verdict yet that of the first rule that names it."""
        for rule in rules:
            for key in self._open_keys(rule.names):
                if rule.verdict is not Verdict.NOT_NEEDED and key.value in rule.harmless:
                    key.pass_over("it changes nothing at this value")
                else:
                    key.use({}, rule.reason, rule.verdict)

    def _open_keys(self, patterns: str) -> Iterator[Key]:
        as_spelled = Section(self.account, self.content, self.prefix)
        for pattern in patterns.split():
            for name in fnmatch.filter(self.content, pattern) if "*" in pattern else [pattern]:
                key = as_spelled[name]
                if key.is_given and key.path not in self.account.rulings:
                    yield key


def _as_typed(value: Any) -> str:
    """As in an override, where a simple text needs no quotes."""
    text = shown(value, 70)
    return value if text == f'"{value}"' and " " not in value else text
