"""What a scope imposes on its effects: a model, interceptors, pauses and budgets."""

from __future__ import annotations

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.models.registry import ModelLike
from shepherd.trace.events import Intent
from shepherd.trace.info import Info
from shepherd.trace.messages import Usage
from shepherd.workspace.budget import Budget

UNTRUSTED = "loaded:"
"""Begins the name of a loaded task's interceptor. These are asked first, so that the others see their rewrites."""


@dataclass(eq=False)
class Interceptor:
    handler: Callable[[Any], Any]
    name: str
    required: bool
    owner: object
    """The branch of the task that installed it, if one did. The handler's own effects happen there."""
    active: bool = True


class ScopePolicy:
    """A fork inherits all but the pauses. Interceptors and budgets lapse everywhere when their block ends."""

    def __init__(self, named: ModelLike | None, default: ModelLike | None = None) -> None:
        self.named = named
        """The model, if the user named it for this scope. Only then does it replace a wrapped agent's own."""
        self.model = named or default or os.environ.get("SHEPHERD_MODEL")
        self.options: dict[str, Any] = {}
        """The `effort` and `extra` of the model calls whose task sets none."""
        self.offline = False
        """Whether commands go without the network that the session allows."""
        self.allow: tuple[str, ...] = ()
        """The hosts that commands may reach, even where the session has no network."""
        self.interceptors: list[Interceptor] = []
        self.budgets: list[Budget] = []
        self._ancestors: set[ScopePolicy] = set()
        self._pauses = 0
        self._acting = 0
        self._changed = asyncio.Event()

    @classmethod
    def stored(cls, settings: Mapping[str, Any], named: ModelLike | None) -> ScopePolicy:
        model = settings.get("model")
        policy = cls(named or (model if settings.get("named") else None), model)
        policy.allow = tuple(settings.get("allow", ()))
        policy.options = dict(settings.get("options", {}))
        return policy

    def settings(self) -> dict[str, Any]:
        """What a branch keeps of them."""
        model = {"model": self.model, "named": bool(self.named)} if isinstance(self.model, str) else {}
        others = {"allow": list(self.allow), "options": self.options}
        return model | {name: value for name, value in others.items() if value}

    def fork(self, model: ModelLike | None) -> ScopePolicy:
        child = ScopePolicy(model or self.named, self.model)
        child.offline, child.allow, child.options = self.offline, self.allow, self.options
        child.absorb(self)
        return child

    def absorb(self, other: ScopePolicy) -> None:
        self.interceptors += [
            each for each in other.interceptors if each.active and each not in self.interceptors
        ]
        self._ancestors |= {*other._ancestors, other}

    def descends_from(self, other: ScopePolicy) -> bool:
        return other in self._ancestors

    def active_budgets(self) -> list[Budget]:
        """A budget also covers the forks that were made before it."""
        return [budget for each in {self, *self._ancestors} for budget in each.budgets if budget.active]

    @contextmanager
    def spending(self, model: str) -> Iterator[list[Usage]]:
        """Around a live model call, whose usage is to be added to the list."""
        budgets, spent = self.active_budgets(), list[Usage]()
        for budget in budgets:
            budget.check()
        for budget in budgets:
            budget.start()
        try:
            yield spent
        finally:
            for budget in budgets:
                budget.settle(model, sum(spent, Usage()))

    def requirements(self) -> Info:
        names = [each.name for each in self.interceptors if each.active and each.required]
        return {"requires": names} if names else {}

    def check_requirements(self, names: list[str]) -> None:
        if missing := set(names) - {each.name for each in self.interceptors if each.active}:
            raise ShepherdError(
                f"This task ran under the required interceptor {', '.join(sorted(missing))}.",
                hint="Install it with scope.intercept before going on.",
            )

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    async def unpaused(self) -> None:
        while self._pauses:
            await self._changed.wait()

    @contextmanager
    def acting(self, intent: Intent) -> Iterator[None]:
        """Around an effect that a pause has to wait for."""
        counted = 0 if intent.is_open_ended else 1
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
