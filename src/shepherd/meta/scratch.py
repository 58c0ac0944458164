"""Forks that are made to be thrown away."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import shepherd as sp


@asynccontextmanager
async def scratch_fork(
    scope: sp.Scope, at: sp.Commit | str | None = None, *, model: str | sp.Model | None = None
) -> AsyncIterator[sp.Scope]:
    scratch = await scope.fork(at, model=model)
    try:
        yield scratch
    finally:
        await scratch.discard()
