"""Calls reward functions as TRL does. src/objectives/judge.h is the other end."""

import asyncio
import dataclasses
import functools
import importlib
import importlib.util
import inspect
import itertools
import json
import math
import numbers
import statistics
import sys
import threading
import traceback
import types
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from sluice._data.errors import InputError, WorkerError, excerpt

Function = Callable[..., Any]

# What every function is offered, beside the records' columns.
OWN_ARGUMENTS = (
    *("prompts", "completions", "completion_ids", "answer"),
    *("trainer_state", "log_metric", "log_extra"),
)


@dataclasses.dataclass(frozen=True)
class _Pairwise:
    """A built-in reward. It compares with the record's answer, in whichever column that is."""

    is_right: Callable[[str, str], bool]

    def __call__(self, submissions: Sequence[Mapping[str, str]] = ()) -> list[bool]:
        return [self.is_right(it["completion"], it["answer"]) for it in submissions]


def load(name: str) -> Function:
    """The function FILE.py:NAME or MODULE:NAME, or the built-in reward `number`."""
    if name == "number":
        return _Pairwise(importlib.import_module("sluice._rewards.number").is_right)
    place, _, attribute = name.rpartition(":")
    if place.endswith(".py") and not Path(place).is_file():
        raise InputError(f'objective.reward names "{Path(place).absolute()}", which is no file')
    try:
        module = _module_at(Path(place)) if place.endswith(".py") else _import(place)
    except (Exception, SystemExit) as problem:
        raise InputError(f'cannot load the reward in "{place}":\n{_trace(problem)}') from problem
    function = getattr(module, attribute, None)
    if callable(function) and not inspect.isclass(function):
        return function  # type: ignore[no-any-return]
    others = [key for key, it in vars(module).items() if inspect.isfunction(it) and key[0] != "_"]
    raise InputError(
        f'"{place}" has no function {excerpt(attribute)}, which objective.reward names. '
        f"It has {', '.join(others) or 'none'}"
    )


def by_name(functions: Iterable[Function]) -> dict[str, Function]:
    """As ObjectiveConfig::reward_names() would call them."""
    named: dict[str, Function] = {}
    for function in functions:
        inner = getattr(function, "func", function)  # of a functools.partial
        usual = getattr(inner, "__name__", type(inner).__name__)
        names = itertools.chain([usual], (f"{usual}_{copy}" for copy in itertools.count(2)))
        named[next(name for name in names if name not in named)] = function
    return named


class Judge:
    """Answers the trainer's requests. The functions go by their names in the metrics."""

    def __init__(self, functions: Mapping[str, Function]) -> None:
        self._functions = functions

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """One for the whole run, since a client holds on to its loop. A notebook has its own."""
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        return loop

    def __call__(self, request_json: str | bytes) -> str:
        """The scores of a request."""
        request = json.loads(request_json)
        if not request["submissions"]:
            for name, function in self._functions.items():
                _require_arguments(name, function, request["columns"])
            return "[]"
        call = _Call(request)
        results = {name: call.start(name, it) for name, it in self._functions.items()}
        if waiting := {name: it for name, it in results.items() if inspect.isawaitable(it)}:
            future = asyncio.run_coroutine_threadsafe(_together(waiting), self._loop)
            try:
                results |= future.result()
            finally:
                future.cancel()
        return json.dumps(call.scores(results))


class _Call:
    """The arguments for some completions, and what the functions log of them."""

    def __init__(self, request: Mapping[str, Any]) -> None:
        self._request = request
        self._count = len(request["submissions"])
        self._logged: dict[str, list[float]] = defaultdict(list)
        self._extra: dict[str, list[Any]] = {}

    def start(self, name: str, function: Function) -> Any:
        """What the function returns, which may have to be awaited."""
        if isinstance(function, _Pairwise):
            return function(self._request["submissions"])
        arguments = self._arguments()  # anew, so that one function's changes reach no other
        parameters = _parameters(function)
        if all(it.kind != it.VAR_KEYWORD for it in parameters.values()):
            arguments = {key: value for key, value in arguments.items() if key in parameters}
        try:
            return function(**arguments)
        except (Exception, SystemExit) as problem:
            raise _failure(name, problem) from problem

    def scores(self, results: Mapping[str, Any]) -> list[dict[str, Any]]:
        """One for each completion."""
        rewards = {name: self._numbers(name, result) for name, result in results.items()}
        means = {name: statistics.fmean(values) for name, values in self._logged.items()}
        return [
            {
                "rewards": {name: it[at] for name, it in rewards.items()},
                "logged": {name: mean for name, mean in means.items() if math.isfinite(mean)},
                "extra": {name: it[at] for name, it in self._extra.items() if at < len(it)},
            }
            for at in range(self._count)
        ]

    def _arguments(self) -> dict[str, Any]:
        submissions = self._request["submissions"]
        records = [json.loads(it["record"]) for it in submissions]
        names = {*self._request["columns"], *(name for it in records for name in it["columns"])}
        columns = {name: [it["columns"].get(name) for it in records] for name in sorted(names)}
        texts = [it["completion"] for it in submissions]
        return {
            "answer": [it["answer"] for it in submissions],
            **columns,
            "prompts": [it["prompt"] for it in records],
            "completions": [
                text if isinstance(it["prompt"], str) else [{"role": "assistant", "content": text}]
                for text, it in zip(texts, records, strict=True)
            ],
            "completion_ids": [list(it["ids"]) for it in submissions],
            "trainer_state": types.SimpleNamespace(
                global_step=self._request["steps_done"], max_steps=self._request["total_steps"]
            ),
            "log_metric": self._log_metric,
            "log_extra": self._log_extra,
        }

    def _log_metric(self, name: str, value: float) -> None:
        self._logged[_text(name)].append(float(value))

    def _log_extra(self, column: str, values: Iterable[object]) -> None:
        self._extra[_text(column)] = list(map(_cell, values))

    def _numbers(self, name: str, result: Any) -> list[float | None]:
        """With None where the reward does not apply."""
        try:
            given = list(map(_number, result))
        except (TypeError, ValueError, OverflowError, RuntimeError):
            given = []
        if len(given) == self._count and not any(map(math.isinf, given)):
            return [None if math.isnan(it) else it for it in given]
        raise WorkerError(
            f"the reward function {name} has returned {excerpt(result)} for {self._count} "
            "completion(s); expected a list with a finite number or None for each"
        )


async def _together(calls: Mapping[str, Awaitable[Any]]) -> dict[str, Any]:
    async def result(name: str) -> Any:
        try:
            return await calls[name]
        except (Exception, SystemExit) as problem:
            raise _failure(name, problem) from problem

    return dict(zip(calls, await asyncio.gather(*map(result, calls)), strict=True))


def _parameters(function: Function) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function, follow_wrapped=False).parameters


def _require_arguments(name: str, function: Function, columns: Sequence[str]) -> None:
    for key, parameter in _parameters(function).items():
        is_needed = parameter.default is parameter.empty and parameter.kind not in (
            parameter.VAR_KEYWORD,
            parameter.VAR_POSITIONAL,
        )
        if is_needed and key not in (*OWN_ARGUMENTS, *columns):
            raise InputError(
                f"the reward function {name} takes {excerpt(key)}, which is no column of "
                f"data.train. It can take {', '.join(dict.fromkeys([*OWN_ARGUMENTS, *columns]))}"
            )


def _import(name: str) -> types.ModuleType:
    sys.path.append(str(Path.cwd()))
    return importlib.import_module(name)


def _module_at(path: Path) -> types.ModuleType:
    """It is loaded once, and can import the files beside it."""
    path = path.resolve()
    for module in list(sys.modules.values()):
        if getattr(module, "__dict__", {}).get("__file__") == str(path):
            return module
    # Under its own name, if that is free, so that worker processes can find its functions.
    name = f"{path.stem}_{len(sys.modules)}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.append(str(path.parent))
    spec.loader.exec_module(module)
    return module


def _number(value: Any) -> float:
    if isinstance(value, str | bytes):
        raise TypeError(value)
    return math.nan if value is None else float(value)


def _text(value: object) -> str:
    return str(value).encode(errors="replace").decode()


def _cell(value: Any) -> object:
    """A text, unless it is a value that any reader of JSON takes."""
    if value is None or isinstance(value, bool):
        return value
    is_number = isinstance(value, numbers.Real)
    if is_number and -(2**53) < value < 2**53:
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return _text(value)


def _failure(name: str, problem: BaseException) -> WorkerError:
    return WorkerError(f"the reward function {name} has failed:\n{_trace(problem)}")


def _trace(problem: BaseException) -> str:
    """From the first line of the user's own."""
    report = traceback.TracebackException.from_exception(problem)
    ours = (__file__, "<frozen importlib", importlib.__file__)
    report.stack[:] = [it for it in report.stack if not it.filename.startswith(ours)]
    return "".join(report.format()).strip()
