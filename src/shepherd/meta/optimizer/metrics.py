"""Metrics that compare a result with a row's `answer`."""

from __future__ import annotations

import json
import math
import operator
import re
import unicodedata
from collections import Counter
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import Any

from shepherd.meta.cases import Score

Metric = Callable[[Any, Mapping[str, Any]], float | Score | Awaitable[float | Score]]
"""From a workflow's result and the row to a score. Higher is better, and 1 is a pass."""

ANSWER = "answer"
EXPECTED = "Expected: "
"""What these metrics' feedback starts with."""
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u2e80-\u9fff\uf900-\ufaff\U00020000-\U0003ffff"
"""The scripts that put no spaces between words, such as Chinese, Japanese and Thai."""
_LETTER = rf"[^\W{_UNSPACED}]"
_NUMBER = re.compile(rf"(?<!{_LETTER})(?<!\.)" + r"-?(?:\d{1,3}(?:,\d{3})+|\d+)(?:\.\d+)?(?:[eE][-+]?\d+)?")
_WORD = re.compile(rf"{_LETTER}+|\w")
_ZEROS_AFTER_POINT = re.compile(r"(?<![\d.])(\d+)(?:\.0+|(\.\d*[1-9])0+)(?!\.?\d)")


def _text(value: object) -> str:
    """A result or an answer in the form in which they are compared."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = unicodedata.normalize("NFC", text.casefold()).replace("\N{MINUS SIGN}", "-")
    return _ZEROS_AFTER_POINT.sub(r"\1\2", " ".join(text.split()).removesuffix("."))


def _answers(result: object, row: Mapping[str, Any]) -> list[str]:
    """A list of answers gives alternatives, unless the result is a list too. In CSV it is written as JSON."""
    answer = row[ANSWER]
    if isinstance(answer, str) and answer.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            answer = json.loads(answer)
    alternatives = answer if isinstance(answer, list) and not isinstance(result, list) else []
    return [_text(each) for each in (row[ANSWER], answer, *alternatives)]


def _best(result: object, row: Mapping[str, Any], compare: Callable[[str, str], float]) -> Score:
    reward = max(compare(_text(result), answer) for answer in _answers(result, row))
    return Score(float(reward), output=f"{EXPECTED}{row[ANSWER]}")


def exact(result: Any, row: Mapping[str, Any]) -> Score:
    """1 if the result equals the answer, apart from letter case, spacing and a final full stop."""
    return _best(result, row, operator.eq)


def _holds(text: str, answer: str) -> bool:
    before = "" if re.match(f"[{_UNSPACED}]", answer) else f"(?<!{_LETTER})"
    after = "" if re.match(f"[{_UNSPACED}]", answer[-1:]) else f"(?!{_LETTER})"
    before += r"(?<!\d[.,])(?<!(?<!\w)-)" if answer[:1].isdigit() else ""
    after += r"(?!\.\d|,\d{3}\b)" if answer[-1:].isdigit() else ""
    return bool(re.search(before + re.escape(answer) + after, text))


def contains(result: Any, row: Mapping[str, Any]) -> Score:
    """1 if the answer is in the result, as whole words and whole numbers."""
    return _best(result, row, _holds)


def _overlap(text: str, answer: str) -> float:
    given, wanted = (Counter(_WORD.findall(each)) for each in (text, answer))
    return 2 * (given & wanted).total() / max(given.total() + wanted.total(), 1)


def f1(result: Any, row: Mapping[str, Any]) -> Score:
    """The F1 score of the result's words against the answer's. In a script without spaces, a character is a word."""
    return _best(result, row, _overlap)


def _ends_with_number(text: str, answer: str) -> bool:
    found = _NUMBER.findall(text)
    if not (found and _NUMBER.fullmatch(answer)):
        return False
    return math.isclose(float(found[-1].replace(",", "")), float(answer.replace(",", "")))


def number(result: Any, row: Mapping[str, Any]) -> Score:
    """1 if the last number in the result is the answer."""
    if not any(map(_NUMBER.fullmatch, _answers("", row))):
        raise ValueError(f"the answer {row[ANSWER]!r} is not a number such as 1234.5")
    return _best(result, row, _ends_with_number)


METRICS: dict[str, Metric] = {"exact": exact, "contains": contains, "f1": f1, "number": number}
