"""Running an effect or task on a scope: as the body's own, as an operation on another, or from outside."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from functools import partial
from time import time
from typing import Any

import msgspec

from shepherd.engine import code
from shepherd.engine.journal import Journal
from shepherd.engine.run import Approve, Mode, Run, Step, Stopped, TaskContext, current_context
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.models import registry
from shepherd.runtime import conversation, effects, stepping
from shepherd.runtime.operations import Caller, OperationResult, operate, own_context
from shepherd.runtime.references import ReferenceCodec
from shepherd.runtime.resume import awaiting_follow_up, rerun, started_for, unfinished
from shepherd.runtime.task import Task, as_task
from shepherd.runtime.tool import Tool, ToolUse
from shepherd.runtime.values import Handle, Type
from shepherd.trace import codec, events, history
from shepherd.trace.commits import Commit
from shepherd.trace.position import Position
from shepherd.trace.storage.objects import digest
from shepherd.trace.turns import Turn, turns_of
from shepherd.workspace.branch import BranchRef, LiveBranch

Work = Callable[[TaskContext], Coroutine[Any, Any, Step[Any]]]


async def emit(ref: BranchRef, effect: events.Intent | ToolUse[Any]) -> Any:
    if isinstance(effect, events.ToolIntent):
        tool = code.named(effect.name, Tool)
        effect = ToolUse(tool, tool.signature.decode(effect.args))
    context = own_context(ref)
    if isinstance(effect, ToolUse):
        tool, arguments = effect.tool, effect.arguments
        work: Work = partial(tool.perform, arguments=arguments)
        if context:
            return (await work(context)).value
        args = _described(lambda: {"tool": tool.name, **tool.signature.record(arguments)[0]})
        return _value(await operate(ref, "emit", args, partial(_drive, ref, work)), tool.signature.result)
    if isinstance(effect, events.ModelIntent):
        work = partial(conversation.emit, intent=effect)
    else:
        effects.check(effect)
        work = partial(effects.perform, intent=effect)
    if context:
        return (await work(context)).result.event
    args = _described(lambda: msgspec.to_builtins(effect.replace(at="")))
    return (await operate(ref, "emit", args, partial(_drive, ref, work))).head.event


async def run(ref: BranchRef, task: Task) -> Any:
    if context := own_context(ref):
        return (await task.perform(context)).value
    return (await _on_task(ref, "run", task, partial(_drive, ref, task.perform)))[0]


async def resume(ref: BranchRef, task: Task | None, unknown: str | None) -> Any:
    if unknown not in (None, "retry", "skip"):
        raise InvalidValue(f"unknown cannot be {unknown!r}.", hint='Use "retry" or "skip".')
    action = partial(
        _drive,
        ref,
        partial(rerun, task),
        otherwise=unfinished,
        unknown=unknown,
        follow_up=partial(awaiting_follow_up, supplied=task),
    )
    return (await _on_task(ref, "resume", task, action))[0]


async def step(ref: BranchRef, task: Task | None) -> Turn:
    async def action(caller: Caller) -> OperationResult:
        branch = ref.branch
        taken = stepping.turns_before(branch, caller.commit.seq if caller else None)
        drive = partial(_drive, ref, caller=caller, stops_at=stepping.ends_turn(branch, taken))
        with suppress(Stopped):
            if task is None or stepping.is_under_way(branch.log(), task.name):
                await drive(partial(rerun, task), otherwise=unfinished, follow_up=awaiting_follow_up)
            else:
                await drive(task.perform)
        turns, (start, _) = turns_of(branch.log()), history.tasks(branch.log())[-1]
        if not turns or turns[-1].after.index < start.index:
            raise ShepherdError(
                "The task ended without a model call, so it has no turn.", hint="Use run for it."
            )
        return OperationResult(branch.head, min(taken + 1, len(turns)))

    done = await _operate_with(ref, "step", task, action)
    return turns_of(ref.session.store.graph.log(done.head.seq))[int(done.result) - 1]


async def replay(
    fork: BranchRef,
    log: list[Commit],
    journal: Journal,
    task: Task | None,
    reuse: bool,
    approve: Approve | None,
    of: Commit | None,
) -> tuple[Any, Commit | None, int]:
    """The result, where it diverged, and how much it reused. Without `of`, `fork` lies at the task's start."""

    async def action(caller: Caller) -> OperationResult:
        branch, start = fork.branch, journal.start
        if of and branch.head in log[: start.index + 1]:
            await branch.follow(start)
        elif of and not (caller and caller.resumed):
            raise ShepherdError(
                f"{branch.name} does not lie before the task to replay.",
                hint="Fork at an earlier step of that run.",
            )
        if branch.head.seq != start.seq:  # The meta-agent was interrupted after the replay went live.
            left = history.after(journal.commits, Journal.read(branch.log(), start, retry=False).commits)
            done = await _drive(fork, partial(rerun, task), None, otherwise=unfinished)
            return OperationResult(done.head, [left[0].index if left else None, 0], done.step)
        run = Run(branch, journal, Mode.REPLAY, reuse=reuse, approve=approve)
        try:
            step = await run.drive(partial(rerun, task))
        except Exception as error:
            error.add_note(f"The replay is on the branch {branch.name}.")
            raise
        return OperationResult(
            step.result, [run.diverged_at.index if run.diverged_at else None, run.reused], step
        )

    value, (index, reused) = await _on_task(
        fork, "replay", task, action, {"reuse": reuse, **({"of": of.id} if of else {})}
    )
    return value, None if index is None else log[index], reused


async def _drive(
    ref: BranchRef,
    work: Work,
    caller: Caller,
    *,
    otherwise: Callable[[LiveBranch], Commit] | None = None,
    follow_up: Callable[[LiveBranch], Commit | None] | None = None,
    unknown: str | None = None,
    stops_at: Callable[[events.Intent], bool] | None = None,
) -> OperationResult:
    """Do `work` as a run of its own.

    That is the one that the caller began before a crash, or `follow_up`, or `otherwise`, or a new one.
    """
    branch = ref.branch
    start = started_for(branch, caller.commit.seq) if caller and caller.resumed else None
    reopened = follow_up(branch) if follow_up and not start else None
    start = start or reopened or (otherwise(branch) if otherwise else None)
    journal = Journal.read(branch.log(), start, retry=True, follow_up=bool(reopened)) if start else None
    if journal and journal.commits[-1].seq == branch.head.seq:
        journal.lead_to(branch.store.graph.successor(branch.head.seq))
    origin, unknown = (caller.commit.seq, unknown or caller.run.unknown) if caller else (None, unknown)
    run = Run(branch, journal, origin=origin, unknown=unknown)
    run.stops_at = stops_at or run.stops_at
    run.is_repeat |= bool(caller and caller.run.is_repeat)
    began = time()
    try:
        step = await run.drive(work)
    except Exception as error:
        if not isinstance(error, Stopped):
            branch.note_stop(error, began)
        raise
    return OperationResult(step.result, step=step)


async def _operate_with(
    ref: BranchRef,
    op: str,
    task: Task | None,
    action: Callable[[Caller], Awaitable[OperationResult]],
    more: dict[str, Any] | None = None,
) -> OperationResult:
    """An operation whose outcome depends on a task's code and on the scope's model."""
    args = _described(lambda: {"task": Type(Handle, "The task").record(task)[0]} if task else {})
    version = ""
    if current_context():
        version = (
            f"{digest(codec.encode(task and task.source())).hex()[:16]}/{registry.name_of(ref.policy.model)}"
        )
        if ref.policy.options:
            version += f"/{codec.encode(ref.policy.options).decode()}"
    return await operate(ref, op, {**args, **(more or {})}, action, version=version)


async def _on_task(
    ref: BranchRef,
    op: str,
    task: Task | None,
    action: Callable[[Caller], Awaitable[OperationResult]],
    more: dict[str, Any] | None = None,
) -> tuple[Any, Any]:
    """An operation that ends with a task's end. Gives the task's result, and the operation's own."""
    done = await _operate_with(ref, op, task, action, more)
    value = (
        done.step.value
        if done.step
        else _value(done, (task or _recorded_task(ref, done.head)).signature.result)
    )
    return value, done.result


def _recorded_task(ref: BranchRef, end: Commit) -> Task:
    root = Position(end.event.at)
    log = ref.session.store.graph.log(end.seq, root.step)
    source = next(
        each for each in reversed(log) if "task" in each.info and Position(each.event.at).root == root
    )
    return as_task(ref.session.objects.get((source.seq, "task")) or _codec(source).find(source.info["task"]))


def _codec(commit: Commit | None = None) -> ReferenceCodec:
    context = current_context()
    assert context is not None, "only a body records or reads the values of an operation"
    return ReferenceCodec(
        context.run.handles, info=commit.info if commit else None, foreign=commit is not None
    )


def _described(describe: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The arguments of an operation as they are recorded. Outside a task nothing is, so nothing is computed."""
    if current_context() is None:
        return {}
    with _codec():
        return describe()


def _value(done: OperationResult, kind: Type) -> Any:
    """The result of a task or tool that ran in another scope, just now or in the record."""
    if done.step is not None:
        return done.step.value
    assert isinstance(done.head.event, events.TaskEnd | events.ToolOutcome)
    with _codec(done.head):
        return kind.decode(done.head.event.result)
