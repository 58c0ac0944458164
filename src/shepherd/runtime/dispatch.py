"""Routing an effect or task to a scope: as the body's own, as an operation on another, or from outside."""

from __future__ import annotations

from collections.abc import Callable, Coroutine
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import msgspec

from shepherd.engine import code
from shepherd.engine.run import Run, Step
from shepherd.engine.scheduler import TaskContext, current_lane
from shepherd.errors import ShepherdError
from shepherd.models import registry
from shepherd.models.registry import ModelLike
from shepherd.runtime import conversation, effects
from shepherd.runtime import resume as resuming
from shepherd.runtime.operations import OperationResult, finished, operate, own_context, start
from shepherd.runtime.replay import Approve, Replay, Replayed, last_task
from shepherd.runtime.resume import record_of
from shepherd.runtime.task import Task, as_task
from shepherd.runtime.tool import Tool, ToolUse
from shepherd.runtime.values import Handle, Type
from shepherd.trace import codec, events, history
from shepherd.trace.commits import Commit
from shepherd.trace.storage.objects import digest

if TYPE_CHECKING:
    from shepherd.runtime.scope import Scope

Work = Callable[[TaskContext], Coroutine[Any, Any, Step]]


async def emit(scope: Scope, effect: events.Intent | ToolUse[Any]) -> Any:
    if isinstance(effect, events.ToolIntent):
        tool = code.named(effect.name, Tool)
        effect = ToolUse(tool, tool.signature.decode(effect.args))
    if isinstance(effect, ToolUse):
        work: Work = partial(effect.tool.perform, arguments=effect.arguments)
        if context := own_context(scope):
            return (await work(context)).value
        args = _described(
            lambda: {"tool": effect.tool.name, **effect.tool.signature.record(effect.arguments)[0]}
        )
        return _value(
            await operate(scope, "emit", args, start(scope, work)), lambda: effect.tool.signature.result
        )
    if isinstance(effect, events.ModelIntent):
        work = partial(conversation.emit, intent=effect)
    else:
        effects.check(effect)
        work = partial(effects.perform, intent=effect)
    if context := own_context(scope):
        return (await work(context)).outcome
    args = _described(lambda: msgspec.to_builtins(effect.replace(at="")))
    return (await operate(scope, "emit", args, start(scope, work))).head.event


async def run(scope: Scope, task: Task) -> Any:
    if context := own_context(scope):
        return (await task.perform(context)).value
    done = await operate(
        scope, "run", _task_args(task), start(scope, task.perform), version=_version(scope, task)
    )
    return _value(done, lambda: task.signature.result)


async def resume(scope: Scope, task: Task | None, unknown: str | None) -> Any:
    async def action(caller: Step | None) -> OperationResult:
        origin, again = (caller.commit.seq, caller.resumed) if caller else (None, False)
        return finished(
            await resuming.resume(
                scope._branch, task, unknown or (caller.run.unknown if caller else None), origin, again
            )
        )

    done = await operate(scope, "resume", _task_args(task), action, version=_version(scope, task))
    return _value(done, lambda: (task or recorded_task(scope, done)).signature.result)


async def replay(
    scope: Scope,
    task: Task | None,
    reuse: bool,
    approve: Approve | None,
    model: ModelLike | None,
    name: str | None,
    of: Commit | None,
) -> Replayed:
    """For a meta-agent this is two operations: a fork at the task's start, and a replay in that fork."""
    head = of or scope.head
    record = last_task(log := scope._session.store.graph.log(head.seq))
    fork = scope if of else await scope.fork(record[0], name=name, model=model)

    async def action(caller: Step | None) -> OperationResult:
        branch = fork._branch
        if of and branch.head in log[: record[0].index + 1]:
            await branch.follow(record[0])
        elif of and not (caller and caller.resumed):
            raise ShepherdError(
                f"{branch.name} does not lie before the task to replay.",
                hint="Fork at an earlier step of that run.",
            )
        if branch.head.seq != record[0].seq:  # The meta-agent was interrupted after the replay went live.
            left = history.after(record, record_of(branch, record[0], retry=False))
            step, diverged, reused = (
                await resuming.resume(branch, task, None, None, False),
                next(iter(left), None),
                0,
            )
        else:
            run = Replay(branch, record, reuse=reuse, approve=approve)
            try:
                step = await run.play(task)
            except Exception as error:
                error.add_note(f"The replay is on the branch {branch.name}.")
                raise
            diverged, reused = run.diverged_at, run.reused
        return replace(finished(step), result=[diverged.index if diverged else None, reused])

    args = {**_task_args(task), "reuse": reuse, **({"of": of.id} if of else {})}
    done = await operate(fork, "replay", args, action, version=_version(fork, task))
    index, reused = done.result
    result = _value(done, lambda: (task or recorded_task(scope, done)).signature.result)
    return Replayed(
        fork, result, None if index is None else scope._session.store.graph.ancestor(head.seq, index), reused
    )


def recorded_task(scope: Scope, done: OperationResult) -> Task:
    """The task that ended at `done.head`."""
    session = scope._session
    source = next(
        commit
        for commit in reversed(session.store.graph.log(done.head.seq, int(done.head.event.at)))
        if "task" in commit.info and commit.event.at.partition(".")[0] == done.head.event.at
    )
    with _reader().references.table(info=source.info) as table:
        return as_task(session.started.get(source.seq, [None])[0] or table.find(source.info["task"]))


def _reader() -> Run:
    context = current_lane.get()
    assert context is not None, "only a replayed body reads a result from the record"
    return context.run


def _described(describe: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """The arguments of an operation as they are recorded. Outside a task nothing is, so nothing is computed."""
    if (context := current_lane.get()) is None:
        return {}
    with context.run.references.table():
        return describe()


def _task_args(task: Task | None) -> dict[str, Any]:
    return _described(lambda: {"task": Type(Handle, "The task").record(task)[0]} if task else {})


def _version(scope: Scope, task: Task | None) -> str:
    if current_lane.get() is None:
        return ""
    return (
        f"{digest(codec.encode(task and task.source())).hex()[:16]}/{registry.name_of(scope._controls.model)}"
    )


def _value(done: OperationResult, kind: Callable[[], Type]) -> Any:
    """The result of a task or tool that ran in another scope, just now or in the record."""
    if done.step is not None:
        return done.step.value
    assert isinstance(done.head.event, events.TaskEnd | events.ToolOutcome)
    with _reader().references.table(info=done.head.info, foreign=True):
        return kind().decode(done.head.event.result)
