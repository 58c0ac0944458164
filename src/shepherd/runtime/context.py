"""Finding the scope that the running code belongs to."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from typing import TYPE_CHECKING, Any, TypeVar

from shepherd.errors import ShepherdError
from shepherd.runtime.interception import handling
from shepherd.runtime.lanes import Lane, current_lane
from shepherd.runtime.run import Run

if TYPE_CHECKING:
    from shepherd.runtime.scope import Scope

T = TypeVar("T")


def current_scope(what: str) -> Scope:
    if lane := current_lane.get():
        return lane.run.branch.scope
    if inside := handling.get():
        return inside[-1][1]
    raise ShepherdError(f"{what} works only inside a task. Start one with `await scope.run(task, ...)`.")


async def on_current(what: str, work: Callable[[Lane], Coroutine[Any, Any, T]]) -> T:
    """Do work in the running body. An interceptor has no body, so there it is a run of its own."""
    if lane := current_lane.get():
        return await work(lane)
    return await Run(current_scope(what)._branch).drive(work)


def actor() -> str:
    """Who is acting, for the record."""
    if lane := current_lane.get():
        return lane.run.task_name or "user"
    return inside[-1][0].name if (inside := handling.get()) else "user"
