"""Finding the scope that the running code belongs to."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from shepherd.engine.interception import handling
from shepherd.engine.run import Run
from shepherd.engine.scheduler import TaskContext, current_lane
from shepherd.errors import ShepherdError

if TYPE_CHECKING:
    from shepherd.runtime.scope import Scope

T = TypeVar("T")


def current_scope(what: str) -> Scope:
    if context := current_lane.get():
        return context.run.branch.scope
    if inside := handling.get():
        return inside[-1][1]
    raise ShepherdError(
        f"{what} works only inside a task.", hint="Start one with `await scope.run(task, ...)`."
    )


async def on_current(what: str, work: Callable[[TaskContext], Coroutine[Any, Any, T]]) -> T:
    """Do work in the running body. An interceptor has no body, so there it is a run of its own."""
    if context := current_lane.get():
        return await work(context)
    return await Run(current_scope(what)._branch).drive(work)


def actor() -> str:
    """Who is acting, for the record."""
    if context := current_lane.get():
        return context.run.task_name or "user"
    return inside[-1][0].name if (inside := handling.get()) else "user"
