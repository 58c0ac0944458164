"""What a scope imposes on its effects: a model, interceptors, pauses and budgets."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from typing import TYPE_CHECKING, Any

from shepherd.errors import ShepherdError
from shepherd.models.registry import ModelLike
from shepherd.runtime import interception
from shepherd.runtime.budget import Budget
from shepherd.runtime.interception import Interceptor
from shepherd.trace.events import Intercepted, ScopeIntent

if TYPE_CHECKING:
    from shepherd.runtime.run import Step


class Controls:
    """A fork inherits all but the pauses. Interceptors and budgets lapse everywhere when their block ends."""

    def __init__(self, model: ModelLike | None) -> None:
        self.model = model
        self.offline = False
        """Whether commands go without the network that the session allows."""
        self.interceptors: list[Interceptor] = []
        self.budgets: list[Budget] = []
        self._inherited: dict[int, list[Budget]] = {}
        """Each ancestor's own list, so that a budget also covers the forks that were made before it."""
        self._pauses = 0
        self._acting = 0
        self._changed = asyncio.Event()

    def fork(self, model: ModelLike | None) -> Controls:
        child = Controls(self.model if model is None else model)
        child.offline = self.offline
        child.absorb(self)
        return child

    def absorb(self, other: Controls) -> None:
        self.interceptors += [
            each for each in other.interceptors if each.active and each not in self.interceptors
        ]
        self._inherited |= {**other._inherited, id(other.budgets): other.budgets}

    def descends_from(self, other: Controls) -> bool:
        return id(other.budgets) in self._inherited

    def active_budgets(self) -> list[Budget]:
        lists = (self.budgets, *self._inherited.values())
        return list(dict.fromkeys(budget for budgets in lists for budget in budgets if budget.active))

    def requirements(self) -> dict[str, Any]:
        names = [each.name for each in self.interceptors if each.active and each.required]
        return {"requires": names} if names else {}

    def check_requirements(self, names: list[str]) -> None:
        if missing := set(names) - {each.name for each in self.interceptors if each.active}:
            raise ShepherdError(
                f"This task ran under the required interceptor {', '.join(sorted(missing))}. "
                "Install it with scope.intercept before going on."
            )

    async def review(self, step: Step, decided: Intercepted | None) -> bool:
        """Whether the effect is to happen. If not, the step has been given its outcome."""
        if decided is None and self.interceptors:
            decided = await interception.consult(list(self.interceptors), step)
        return decided is None or interception.enact(decided, step)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def unpaused(self) -> None:
        while self._pauses:
            await self._changed.wait()

    @contextmanager
    def acting(self, step: Step) -> Iterator[None]:
        """An operation on another scope can last a whole run, so a pause does not wait for it."""
        counted = not isinstance(step.intent, ScopeIntent)
        self._acting += counted
        try:
            yield
        finally:
            self._acting -= counted
            self._notify()

    @asynccontextmanager
    async def paused(self) -> AsyncIterator[None]:
        self._pauses += 1
        try:
            while self._acting:
                await self._changed.wait()
            yield
        finally:
            self._pauses -= 1
            self._notify()
