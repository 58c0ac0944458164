"""Finding the branch that the running code belongs to: that of a body, or of an interceptor's handler."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from shepherd.engine.interception import handling
from shepherd.engine.run import Run, TaskContext, current_context
from shepherd.errors import ShepherdError
from shepherd.workspace.branch import LiveBranch

T = TypeVar("T")


def current_branch(what: str) -> LiveBranch:
    if context := current_context():
        return context.run.branch
    if inside := handling.get():
        return inside[-1][1]
    raise ShepherdError(
        f"{what} works only inside a task.", hint="Start one with `await scope.run(task, ...)`."
    )


async def on_current(what: str, work: Callable[[TaskContext], Coroutine[Any, Any, T]]) -> T:
    """Do work in the running body. An interceptor has no body, so there it is a run of its own."""
    if context := current_context():
        return await work(context)
    return await Run(current_branch(what)).drive(work)


def actor() -> str:
    """Who is acting, for the record."""
    if context := current_context():
        return context.run.task_name or "user"
    inside = handling.get()
    return inside[-1][0].name if inside else "user"
