"""MATH, scored by math-verify."""

from __future__ import annotations

import threading
from typing import Any

from shepherd.extras import needed
from shepherd.runtime.scope import Scope
from shepherd.suites.data.question import DataSuite, Question
from shepherd.suites.example import Example, Score


class Problem(Question):
    async def score(self, result: Any, scratch: Scope) -> Score:
        library, answer = needed("math_verify", "suites"), self.data["answer"]
        # The library enforces its time limit with a signal, which works only in the main thread.
        seconds = 5 if threading.current_thread() is threading.main_thread() else None
        gold, given = (
            library.parse(text, parsing_timeout=seconds) for text in (rf"\boxed{{{answer}}}", str(result))
        )
        return Score(
            float(library.verify(gold, given, timeout_seconds=seconds)), output=f"Expected: {answer}"
        )


class MathSuite(DataSuite):
    name = "math"
    _question = Problem
    _required = ("problem", "answer")

    def examples(self) -> list[Example]:
        needed("math_verify", "suites")
        return super().examples()
