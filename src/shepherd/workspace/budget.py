"""A limit on what a scope and all its forks spend on models."""

from __future__ import annotations

from typing import Self

from shepherd.errors import InvalidValue, LimitExceeded
from shepherd.models import user_models
from shepherd.trace.messages import Usage


class Budget:
    """`spent` counts the live calls made since the block began. Replayed, reused and failed ones are free.

    It is checked before each call, so calls already under way can overshoot a limit on tokens or cost.
    """

    def __init__(self, *, cost: float | None, tokens: int | None, calls: int | None) -> None:
        self._limits = {"dollars": cost, "tokens": tokens, "calls": calls}
        given = [limit for limit in self._limits.values() if limit is not None]
        if not given or not all(isinstance(limit, int | float) and limit >= 0 for limit in given):
            raise InvalidValue(
                "A budget needs a limit.", hint="Give cost, tokens or calls, as a number from 0 up."
            )
        self.spent = Usage()
        self.exceeded = False
        """Whether it has refused a call for being used up."""
        self.active = False
        self._under_way = 0
        self._unpriced = ""

    def check(self) -> None:
        calls = self.spent.calls + self._under_way
        used = {"dollars": self.spent.cost or 0.0, "tokens": self.spent.total_tokens, "calls": calls}
        for unit, limit in self._limits.items():
            if limit is not None and used[unit] >= limit:
                self.exceeded = True
                raise LimitExceeded(
                    f"The budget of {limit:,} {unit} is used up ({round(used[unit], 6):,}).",
                    hint="Resume under a larger one.",
                )
        if self._unpriced and self._limits["dollars"] is not None:
            raise LimitExceeded(
                f"A budget in dollars cannot be kept: {self._unpriced} has no known price.",
                hint=f"Limit tokens instead, or put the price in {user_models.path()} and resume: under "
                f'["{self._unpriced}"], write price = {{ input = 1.0, output = 5.0 }} in dollars for a million tokens.',
            )

    def start(self) -> None:
        self._under_way += 1

    def settle(self, model: str, usage: Usage) -> None:
        """End a call that was started."""
        self._under_way -= 1
        self.spent += usage
        if usage.cost is None and usage.total_tokens:
            self._unpriced = model

    def __enter__(self) -> Self:
        self.active = True
        return self

    def __exit__(self, *exception: object) -> None:
        self.active = False
