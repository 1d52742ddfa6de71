"""The `number` reward: whether a completion ends on the same mathematical value as the answer.

math-verify reads formulas and compares them. Finding the value in prose is done here, because it
misreads much that GSM8K and its like hold: `#### 42` before another number, `-$5` and `1{,}200`.
"""

import functools
import logging
import re
from decimal import Decimal
from typing import Any

import math_verify

# It logs each formula that it gives up on, and a model that is learning writes many.
logging.getLogger("math_verify").setLevel(logging.CRITICAL)

MAX_FORMULA_CHARACTERS = 400

DECIMAL = r"(?:\d+(?:\.\d+)?|(?<![\w).])\.\d+)(?:[eE][-+]?\d{1,4}(?!\d))?"
GROUP = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*\}"
COMMAND = (
    rf"\\(?:[dt]?frac ?(?:(?:{GROUP}|\d) ?(?:{GROUP}|\d))|sqrt(?:\[\d+\])?(?:{GROUP}|\d)|pi\b)"
)
FACTOR = rf"(?:{DECIMAL}|{COMMAND})(?:\^(?:{GROUP}|-?\d+))?"
# A sign counts unless it follows something to subtract from, and a unit's exponent is no value.
VALUE = re.compile(
    rf"[a-zA-Z}}]\^(?:{GROUP}|-?\d+)"
    rf"|(?P<value>(?:(?<![\w).}}])-)?"
    rf"{FACTOR}(?:(?:[/:]-?| ?\\(?:times|cdot) ?| ?(?:[-+] ?)?(?=\\)){FACTOR})*(?:\\?%)?)"
)
THOUSANDS = re.compile(r"(?<![\d.])\d{1,3}(?:(?:,\\!|,|\{,\}|\\,)\d{3}(?!\d))+")
# A few letters after a digit are a product, as in 4ac.
WORD = re.compile(
    r"(?<![\\a-zA-Z\d])[a-zA-Z]{2,}|\d(?:[a-zA-Z]{4,}|(?:st|nd|rd|th)\b)|[^\x00-\x7f]"
)
WITH_UNIT = re.compile(rf"(-?{DECIMAL})(?: +[a-zA-Z]{{2,}})+")
# What may stand before a result: "x = ", "48/2 = ", or both.
WORKING = re.compile(r"(?:[a-zA-Z] *=)?(?:(?:\\[a-z]+|[^a-zA-Z\\])*=)? *")
# "#### 2. Add them" is a heading.
MARKED = re.compile(
    rf"\\boxed ?(?P<boxed>{GROUP})"
    r"|<answer>(?P<tagged>[^<]{1,400})</answer>"
    r"|#### *(?!\d+\. )(?P<line>[-\d.\\].*)"
    r"|(?i:answer)(?: is:?|:)[ *]*(?:\\[(\[] ?)?(?=(?P<stated>[-\d.\\].{0,400}))"
)


def final_value(text: str) -> str | None:
    """The last value that `text` marks as its answer, or else its last one, as LaTeX."""
    text = text.replace("\u2212", "-").replace("\\$", "").replace("$", "")
    text = THOUSANDS.sub(lambda number: re.sub(r"\D", "", number[0]), text)
    for mark in reversed(list(MARKED.finditer(text))):
        if mark["boxed"]:
            value = _result(mark["boxed"][1:-1].strip())
        elif mark["stated"]:
            first = VALUE.match(mark["stated"])
            is_sum = re.match(r"[-+*/\d., ]*=", mark["stated"])
            value = first["value"] if first and not is_sum else None
        else:
            value = _last_value(mark["tagged"] or mark["line"])
        if value:
            return value
    return _last_value(text)


def is_right(completion: str, answer: str) -> bool:
    """Whether both have the same final value."""
    given, expected = final_value(completion), final_value(answer)
    if given is None or expected is None:
        return False
    # math-verify would round small numbers, and take a time of day for a ratio.
    if all(re.fullmatch(f"-?{DECIMAL}", value) for value in (given, expected)):
        return Decimal(given) == Decimal(expected)
    if given == expected or ":" in given + expected:
        return re.sub(r"\b0+\B", "", given) == re.sub(r"\b0+\B", "", expected)
    return bool(math_verify.verify(_parsed(expected), _parsed(given)))


def _last_value(text: str) -> str | None:
    text = text.strip().rstrip(".")
    if _is_formula(text):
        return _result(text)
    values = [found["value"] for found in VALUE.finditer(text) if found["value"]]
    return values[-1][:MAX_FORMULA_CHARACTERS] if values else None


def _is_formula(text: str) -> bool:
    has_prose = WORD.search(text) or re.search(r'[*#"!?\n]|^\[.*\]$', text.replace("\\!", ""))
    return not has_prose and re.search(r"[\d\\]", text) is not None


def _result(formula: str) -> str | None:
    """Without its working or its unit."""
    if len(formula) > MAX_FORMULA_CHARACTERS:
        return None
    if (working := WORKING.match(formula)) and "=" not in formula[working.end() :]:
        formula = formula[working.end() :]
    if measured := WITH_UNIT.fullmatch(formula):
        return measured[1]
    if re.fullmatch(r"-?\d{1,3}(?: \d{3})+", formula):
        return formula.replace(" ", "")
    return re.sub(r"^(\d+) (\d+/\d+)$", r"\1+\2", formula) or None


@functools.lru_cache(maxsize=4096)
def _parsed(formula: str) -> Any:
    return math_verify.parse(f"\\boxed{{{formula}}}", [math_verify.LatexExtractionConfig()])
