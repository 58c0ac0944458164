"""Metrics that compare a result with a row's `answer`."""

from __future__ import annotations

import json
import math
import re
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from shepherd.meta.cases import Score

Metric = Callable[[Any, Mapping[str, Any]], float | Score | Awaitable[float | Score]]
"""From a workflow's result and the row to a score. Higher is better, and 1 is a pass."""

ANSWER = "answer"
_NUMBER = re.compile(r"(?<![\w.])-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?")


def _text(value: object) -> str:
    """A result or an answer in the form in which they are compared."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value)
    return " ".join(text.casefold().split()).removesuffix(".")


def _scored(reward: float, row: Mapping[str, Any]) -> Score:
    return Score(float(reward), output=f"Expected: {row[ANSWER]}")


def exact(result: Any, row: Mapping[str, Any]) -> Score:
    """1 if the result equals the answer, apart from letter case, spacing and a final full stop."""
    return _scored(_text(result) == _text(row[ANSWER]), row)


def contains(result: Any, row: Mapping[str, Any]) -> Score:
    """1 if the answer is in the result, as whole words."""
    return _scored(bool(re.search(rf"(?<!\w){re.escape(_text(row[ANSWER]))}(?!\w)", _text(result))), row)


def f1(result: Any, row: Mapping[str, Any]) -> Score:
    """The F1 score of the result's words against the answer's."""
    given, wanted = (Counter(re.findall(r"\w+", _text(each))) for each in (result, row[ANSWER]))
    return _scored(2 * (given & wanted).total() / max(given.total() + wanted.total(), 1), row)


def number(result: Any, row: Mapping[str, Any]) -> Score:
    """1 if the last number in the result is the answer."""
    if not _NUMBER.fullmatch(wanted := _text(row[ANSWER])):
        raise ValueError(f"the answer {row[ANSWER]!r} is not a number such as 1234.5")
    found = _NUMBER.findall(_text(result))
    if not found:
        return _scored(0, row)
    return _scored(math.isclose(float(found[-1].replace(",", "")), float(wanted.replace(",", ""))), row)


METRICS: dict[str, Metric] = {"exact": exact, "contains": contains, "f1": f1, "number": number}
