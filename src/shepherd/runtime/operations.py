"""A task's operations on other scopes. Each is an effect of the task, so a meta-agent replays like any body."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import msgspec

from shepherd.engine import failures
from shepherd.engine.run import Step, TaskContext, current_context
from shepherd.trace.commits import Commit
from shepherd.trace.events import Observed, ScopeIntent, ScopeOutcome
from shepherd.workspace.branch import BranchRef, LiveBranch
from shepherd.workspace.handles import SELF

Report = TypeVar("Report", bound=msgspec.Struct)


@dataclass(frozen=True, slots=True)
class OperationResult:
    """Where an operation left the scope, and its result as JSON. `step` is there only if it ran just now."""

    head: Commit
    result: Any = None
    step: Step[Any] | None = None


Caller = Step[ScopeIntent] | None
"""The step of the task that asked for an operation, if a task did."""


def own_context(ref: BranchRef) -> TaskContext | None:
    """The running body's context, if that body belongs to this scope."""
    context = current_context()
    return context if context is not None and context.run.branch is ref.attached else None


async def operate(
    ref: BranchRef,
    op: str,
    args: dict[str, Any],
    action: Callable[[Caller], Awaitable[OperationResult]],
    *,
    version: str = "",
) -> OperationResult:
    """`action` does the operation for real."""
    if (context := current_context()) is None:
        return await action(None)

    async def act(step: Step[ScopeIntent]) -> None:
        try:
            step.value = done = await action(step)
        except Exception as error:
            if failures.interrupts(error) or ref.attached is None:
                raise
            step.fail(error, ref.attached.head)
        else:
            step.finish(ScopeOutcome(done.head.id, done.result), other=done.head)

    step = await context.run.perform(
        context, ScopeIntent(op, context.run.handles.handle(ref), args, version), act
    )
    return step.value or OperationResult(_other(ref, step.result), step.outcome(ScopeOutcome).result)


async def report(
    ref: BranchRef,
    op: str,
    args: dict[str, Any],
    kind: type[Report],
    work: Callable[[LiveBranch, Commit | None], Awaitable[Report]],
) -> Report:
    """An operation whose result is a report.

    If a task is resumed at the operation, `work` gets its intent, since it may have taken effect before the crash.
    """

    async def action(caller: Caller) -> OperationResult:
        interrupted = caller.commit if caller and caller.resumed else None
        result = msgspec.to_builtins(await work(ref.branch, interrupted))
        return OperationResult(ref.branch.head, result)

    return msgspec.convert((await operate(ref, op, args, action)).result, kind)


def observe(ref: BranchRef, name: str, look: Callable[[LiveBranch], Any]) -> tuple[Any, Commit]:
    """A value read from a scope, and its head. A body gets both as they were when it first looked."""
    if (context := current_context()) is None:
        return look(ref.branch), ref.branch.head
    if (handle := context.run.handles.handle(ref)) == SELF:
        return look(ref.branch), context.run.last
    commit = context.run.observe(context, Observed(name, handle), lambda: (look(ref.branch), ref.branch.head))
    return getattr(commit.event, "value", None), _other(ref, commit)


def start_of(ref: BranchRef) -> Commit:
    """The commit that the branch began at. A body records even its own, since that differs after a fork."""

    def look() -> tuple[str, Commit]:
        start = ref.session.store.graph.get(ref.branch.start)
        return start.id, start

    context = current_context()
    return _other(ref, context.run.observe(context, Observed("start"), look)) if context else look()[1]


def _other(ref: BranchRef, commit: Commit) -> Commit:
    assert commit.other_seq is not None
    return ref.session.store.graph.get(commit.other_seq)
