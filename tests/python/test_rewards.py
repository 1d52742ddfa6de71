"""The functions that people write for TRL, called with no trainer."""

import asyncio
import functools
import json

import numpy
import pytest

from sluice._data.errors import WorkerError
from sluice._rewards.judge import Judge, by_name


def scores_of(*functions):
    record = json.dumps({"prompt": "p", "columns": {}})
    submissions = [{"completion": it, "answer": "", "ids": [1], "record": record} for it in "ab"]
    request = {"submissions": [], "columns": [], "steps_done": 0, "total_steps": 1}
    judge = Judge(by_name(functions))
    judge(json.dumps(request))
    return json.loads(judge(json.dumps(request | {"submissions": submissions})))


def for_each(function):
    @functools.wraps(function)
    def reward(completions, **_):
        return list(map(function, completions))

    return reward


@for_each
def is_a(text):
    return numpy.isclose(ord(text), ord("a"))


async def halves(completions, scale):
    await asyncio.sleep(0)
    return numpy.array([scale / 2, numpy.nan])


def test_functions_may_be_wrapped_partial_or_async_even_in_a_running_loop():
    async def in_a_notebook():
        return scores_of(is_a, functools.partial(halves, scale=3), is_a)

    assert [it["rewards"] for it in asyncio.run(in_a_notebook())] == [
        {"is_a": 1, "halves": 1.5, "is_a_2": 1},
        {"is_a": 0, "halves": None, "is_a_2": 0},
    ]


@pytest.mark.parametrize(
    ("value", "logged"),
    [
        (7, 7),
        (10**400, str(10**400)),
        (numpy.inf, "inf"),
        ("\ud800", "?"),
        ({(1,): 2}, "{(1,): 2}"),
    ],
    ids=["number", "huge", "infinite", "surrogate", "object"],
)
def test_any_value_can_be_logged(value, logged):
    def reward(log_extra):
        log_extra("seen", [value] * 2)
        return [0, 0]

    assert scores_of(reward)[0]["extra"] == {"seen": logged}


@pytest.mark.parametrize("result", [None, 1, [1], ["1", "1"], [[1, 2], [1, 2]], [1, numpy.inf]])
def test_anything_but_a_number_for_each_is_refused(result):
    with pytest.raises(WorkerError, match="a finite number or None for each"):
        scores_of(lambda: result)
