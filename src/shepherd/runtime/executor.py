"""The seam for running many rollouts: here, or with another executor on other machines."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from shepherd.errors import InvalidValue
from shepherd.runtime.scope import Scope

P = ParamSpec("P")
T = TypeVar("T")


class Executor:
    """Does work on scopes, `jobs` at a time: by default one for each core. Use it as an async context manager."""

    is_remote = False
    """Whether the work runs in other processes, which a model that lives in this one cannot serve."""

    def __init__(self, jobs: int | None = None) -> None:
        if jobs is not None and (not isinstance(jobs, int) or jobs < 1):
            raise InvalidValue(f"jobs cannot be {jobs!r}.", hint="Give a whole number from 1 up.")
        self._wanted = jobs
        self._resize(os.cpu_count() or 1)

    def _resize(self, cores: int) -> None:
        self.jobs = self._wanted or cores
        self._turns = asyncio.Semaphore(self.jobs)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        pass

    async def run(
        self,
        scope: Scope,
        work: Callable[Concatenate[Scope, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Await `work(scope, ...)`. Wherever that runs, its commits end up on the scope's branch."""
        async with self._turns:
            result: T = await self._run(scope, work, args, kwargs)
            return result

    async def _run(self, scope: Scope, work: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return await work(scope, *args, **kwargs)
