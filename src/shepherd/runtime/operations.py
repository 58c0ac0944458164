"""A task's operations on other scopes. Each is an effect of the task, so a meta-agent replays like any body."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from shepherd.engine import failures
from shepherd.engine.run import Run, Step
from shepherd.engine.scheduler import TaskContext, current_lane
from shepherd.runtime.references import SELF
from shepherd.runtime.resume import record_of, started_for
from shepherd.trace.commits import Commit
from shepherd.trace.events import Observed, ScopeIntent, ScopeOutcome
from shepherd.workspace.branch import LiveBranch

if TYPE_CHECKING:
    from shepherd.runtime.scope import Scope


@dataclass(frozen=True, slots=True)
class OperationResult:
    """Where an operation left the scope, and its result as JSON. `step` is there only if it ran just now."""

    head: Commit
    result: Any = None
    step: Step | None = None


Action = Callable[[Step | None], Awaitable[OperationResult]]
"""Does the operation for real. It gets the calling task's step, if there is one."""


def own_context(scope: Scope) -> TaskContext | None:
    """The running body's lane, if that body belongs to this scope."""
    context = current_lane.get()
    return context if context is not None and context.run.branch is scope._attached else None


async def operate(
    scope: Scope, op: str, args: dict[str, Any], action: Action, *, version: str = ""
) -> OperationResult:
    if (context := current_lane.get()) is None:
        return await action(None)

    async def act(step: Step) -> None:
        try:
            step.value = done = await action(step)
        except Exception as error:
            if failures.interrupts(error) or op == "fork" or scope._attached is None:
                raise
            step.fail(error, other=scope._attached.head)
        else:
            step.finish(ScopeOutcome(done.head.id, done.result), other=done.head)

    intent = ScopeIntent(op, context.run.references.handle(scope), args, version)
    step = await context.run.perform(context, intent, act)
    assert step.result is not None and step.result.other_seq is not None
    return step.value or OperationResult(
        scope._session.store.graph.get(step.result.other_seq), step.outcome.result
    )


def observe(scope: Scope, name: str, look: Callable[[LiveBranch], Any]) -> tuple[Any, Commit]:
    """A value read from a scope, and its head. A body gets both as they were when it first looked."""
    context = current_lane.get()
    if context is None:
        return look(scope._branch), scope._branch.head
    if (handle := context.run.references.handle(scope)) == SELF:
        return look(scope._branch), context.run.last
    commit = context.run.observe(
        context, Observed(name, handle), lambda: (look(scope._branch), scope._branch.head)
    )
    assert isinstance(commit.event, Observed) and commit.other_seq is not None
    return commit.event.value, scope._session.store.graph.get(commit.other_seq)


def start(scope: Scope, work: Callable[[TaskContext], Coroutine[Any, Any, Step]]) -> Action:
    """The action that does `work` as a run of its own. Asked again after a crash, it carries that run on."""

    async def action(caller: Step | None) -> OperationResult:
        branch, origin = scope._branch, caller.commit.seq if caller else None
        begun = started_for(branch, origin) if caller and caller.resumed else None
        run = Run(branch, record_of(branch, begun) if begun else (), origin=origin)
        run.unknown = caller.run.unknown if caller else None
        return finished(await run.drive(work))

    return action


def finished(step: Step) -> OperationResult:
    assert step.result is not None
    return OperationResult(step.result, step=step)
