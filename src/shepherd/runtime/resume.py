"""Carrying on a recorded task: finding its code, and running it against the record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from shepherd.engine.journal import effective
from shepherd.engine.run import Run, Step
from shepherd.engine.scheduler import TaskContext
from shepherd.errors import BranchBusy, InvalidValue, ShepherdError
from shepherd.runtime.task import Task, as_task
from shepherd.trace import history
from shepherd.trace.commits import Commit
from shepherd.trace.events import Intent, TaskEnd, TaskStart
from shepherd.workspace.branch import LiveBranch


def record_of(branch: LiveBranch, start: Commit, *, retry: bool = True) -> list[Commit]:
    return effective(branch.log()[start.index :], start.event.at, retry=retry)


def _unfinished(branch: LiveBranch) -> Commit:
    """The start of the task to carry on: the latest one that has no result, or whose result is the head."""
    running = {run.root for run in branch.runs}
    tasks = history.tasks(branch.log())
    for start, end in reversed(tasks):
        is_last = start is tasks[-1][0]
        if start.event.at not in running and (
            end is None or (is_last and (end.error or end == branch.head.event))
        ):
            return start
    if any(start.event.at in running for start, _ in tasks):
        raise BranchBusy(
            f"The task on {branch.name} is running already.", hint="Wait for it, or resume a fork."
        )
    raise ShepherdError(
        f"There is no unfinished task at the head of {branch.name}.",
        hint="Fork at a step inside a task and resume that, or run a new task.",
    )


async def resume(
    branch: LiveBranch, task: Task | None, unknown: str | None, origin: int | None, again: bool
) -> Step:
    """`origin` is the meta-agent's intent that asks for this, and `again` whether it has asked before."""
    if unknown not in (None, "retry", "skip"):
        raise InvalidValue(f"unknown cannot be {unknown!r}.", hint='Use "retry" or "skip".')
    start = (started_for(branch, origin) if again else None) or _unfinished(branch)
    run = Run(branch, record := record_of(branch, start), origin=origin)
    run.unknown = unknown
    return await run.drive(lambda context: rerun(context, record, task))


def started_for(branch: LiveBranch, origin: int | None) -> Commit | None:
    """The start of the run that a meta-agent's intent set going here before the meta-agent was interrupted."""
    log = branch.log()
    found = next(
        (commit for commit in reversed(log) if commit.info.get("origin") == origin and commit.event.at), None
    )
    return found and log[int(found.event.at.partition(".")[0])]


async def rerun(context: TaskContext, record: Sequence[Commit], supplied: Task | None) -> Step:
    """Run the recorded task from the top, with its recorded arguments and options unless `supplied` has others."""
    run, first = context.run, record[0]
    start = first.event
    assert isinstance(start, TaskStart)
    ended = isinstance(record[-1].event, TaskEnd) and record[-1].event.at == start.at
    if (run.is_replay or not ended) and not run.is_check:
        latest = next(commit for commit in reversed(record) if isinstance(commit.event, Intent))
        run.branch.policy.check_requirements(latest.info.get("requires", []))
    # The code or options may have been replaced since the start, by an earlier resume or replay.
    source = next(commit for commit in reversed(record) if "task" in commit.info)
    started = run.branch.session.started
    objects = started.get(first.seq, (None, ()))[1]
    known = started.get(source.seq, (None, ()))[0]
    with run.references.table(objects, first.info) as table:
        table.files.update(source.info.get("files", {}))
        task = as_task(supplied or known or table.find(source.info["task"]))
        replaced = supplied.arguments if supplied else {}
        recorded = {name: value for name, value in start.args.items() if name not in replaced}
        arguments = task.signature.decode(recorded, task.signature.record_each(replaced)[1])
        options = {
            name: value
            for name, value in source.info.get("options", start.options).items()
            if name not in (supplied.settings if supplied else ())
        }
        earlier: Any = known.settings if known else table.decode_options(options)
    task = task.options(**earlier).options(**(supplied.settings if supplied else {}))
    if supplied is not None:
        with run.references.table(table.objects) as table:
            run.next_info |= {"task": task._code(table), "options": table.encode_options(task.settings)}
        run.next_info["files"] = table.files
        run.replacement = task
    run.task_name = task.name
    async with run.attempt(context, start) as step:
        return await task.carry_out(step, arguments)
