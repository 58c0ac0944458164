"""Finding the step that broke something. It uses only forks, so a meta-agent can call it too."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from itertools import pairwise
from typing import Any

from shepherd.errors import ShepherdError
from shepherd.trace.commits import Commit

Check = str | Callable[[Any], Awaitable[bool]]
"""A command, or a function of a scope."""


async def bisect(scope: Any, check: Check, good: Commit | None, timeout: float | None) -> Commit | None:
    """Like Git's, it finds a step from passing to failing, which is the first if there is only one."""
    log: list[Commit] = scope.log()
    if good is not None and good not in log:
        raise ShepherdError(
            f"{good.id[:10]} is not in the branch's log.", hint="Give an earlier step of that branch."
        )
    log = log[good.index if good else 0 :]
    states = [
        log[0],
        *(
            now
            for was, now in pairwise(log)
            if (was.tree, was.shell, was.memory) != (now.tree, now.shell, now.memory)
        ),
    ]

    async def passes(commit: Commit) -> bool:
        scratch = await scope.fork(commit)
        try:
            if isinstance(check, str):
                # From the project's root, wherever the shell was at that step.
                return not (await scratch.sh(f'cd "$SHEPHERD_PROJECT"\n{check}', timeout=timeout)).exit_code
            return bool(await check(scratch))
        finally:
            await scratch.discard()

    if await passes(states[-1]):
        return None
    if len(states) == 1 or not await passes(states[0]):
        return states[0]
    low, high = 0, len(states) - 1
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if await passes(states[middle]) else (low, middle)
    return states[high]
