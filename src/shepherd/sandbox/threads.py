"""Running file work off the event loop, in a way that cancelling can stop."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from concurrent.futures import Executor
from contextlib import suppress
from typing import TypeVar

from shepherd.errors import SandboxUnavailable
from shepherd.trace.causes import remedy
from shepherd.trace.directory.scan import Progress

T = TypeVar("T")


class _Cancelled(Exception):
    pass


async def in_thread(
    work: Callable[[Progress], T], progress: Progress | None = None, pool: Executor | None = None
) -> T:
    """If cancelled, `work` is stopped at its next report and awaited, so none of it outlives the call."""
    cancelled = False

    def report(stage: str, files: int) -> None:
        if cancelled:
            raise _Cancelled
        if progress:
            progress(stage, files)

    try:
        future = asyncio.get_running_loop().run_in_executor(pool, work, report)
    except RuntimeError as error:
        raise SandboxUnavailable(f"Cannot start a thread: {error}.", hint=remedy(error)) from error
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        cancelled = True
        with suppress(Exception):
            await future
        raise
