"""Finding a recorded task and its code, and running it against its record."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from shepherd.engine.journal import Journal
from shepherd.engine.run import Mode, Step, TaskContext
from shepherd.errors import BranchBusy, ShepherdError
from shepherd.runtime.references import ReferenceCodec, find_code
from shepherd.runtime.task import Task, as_task
from shepherd.trace import history
from shepherd.trace.commits import Commit
from shepherd.trace.events import Intent, ModelIntent, TaskStart, WrapIntent
from shepherd.trace.info import Info
from shepherd.trace.position import Position
from shepherd.workspace import network
from shepherd.workspace.branch import LiveBranch, OpenBranches


def last_task(log: Sequence[Commit]) -> Journal:
    if not (tasks := history.tasks(log)):
        raise ShepherdError(
            "No task has run on this branch, so there is nothing to replay.", hint="Run one first."
        )
    return Journal.read(log, tasks[-1][0], retry=False)


def with_options(session: OpenBranches, log: Sequence[Commit], changes: Mapping[str, Any]) -> Task | None:
    """The log's latest task, if any, with only these options. The record has the others that are in force."""
    source = next((commit.info for commit in reversed(log) if "task" in commit.info), None)
    if source is None or not changes:
        return None
    task = as_task(find_code(source["task"], source.get("files", {}), session.loaders))
    return task.without(task.settings).options(**changes)


def finished_agent(branch: LiveBranch, supplied: Task | None = None) -> tuple[Commit, Task] | None:
    """The start and the code of the branch's last task, if that is a built-in or wrapped agent that has its result."""
    log = branch.log()
    start, end = (history.tasks(log) or [(log[0], None)])[-1]
    if end is None or end.error:
        return None
    source = next((commit for commit in reversed(log[start.index :]) if "task" in commit.info), None)
    if source is None or not any(isinstance(commit.event, ModelIntent) for commit in log[start.index :]):
        return None
    session = branch.session
    task = as_task(
        supplied
        or session.objects.get((source.seq, "task"))
        or find_code(source.info["task"], source.info.get("files", {}), session.loaders)
    )
    is_wrapped = any(
        isinstance(commit.event, WrapIntent) and Position(commit.event.at).parent == start.event.at
        for commit in log[start.index :]
    )
    return (start, task) if task.is_agent or is_wrapped else None


def awaiting_follow_up(branch: LiveBranch, supplied: Task | None = None) -> Commit | None:
    """The start of a finished agent that has a note to go on with."""
    found = finished_agent(branch, supplied) if branch.notes() else None
    return found[0] if found else None


def has_follow_up(branch: LiveBranch) -> bool:
    """Whether `resume` would go on with a finished agent. Code that cannot be loaded counts as none."""
    try:
        return awaiting_follow_up(branch) is not None
    except ShepherdError:
        return False


def unfinished(branch: LiveBranch) -> Commit:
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
        hint="Fork at a step inside a task and resume that, or run a new task. "
        "A finished agent goes on if it is given a note.",
    )


def started_for(branch: LiveBranch, origin: int) -> Commit | None:
    """The start of the run that a meta-agent's intent set going here before the meta-agent was interrupted."""
    log = branch.log()
    found = next(
        (commit for commit in reversed(log) if commit.info.get("origin") == origin and commit.event.at), None
    )
    return found and log[Position(found.event.at).step]


def _warn_of_network(branch: LiveBranch, record: Sequence[Commit]) -> None:
    had = next(commit for commit in reversed(record) if isinstance(commit.event, Intent)).info.get("network")
    restores = branch.head.state.memory is not None and branch.session.settings["processes"] == "keep"
    for warning in network.changes(had, branch.network, has_processes=restores):
        branch.session.observer.warn(warning)


async def rerun(supplied: Task | None, context: TaskContext) -> Step[TaskStart]:
    """Run the recorded task from the top, with its recorded arguments and options unless `supplied` has others."""
    run = context.run
    commits, first, known = run.journal.commits, run.journal.start, run.branch.session.objects
    start = first.event
    assert isinstance(start, TaskStart)
    if run.mode is Mode.REPLAY or (run.mode is Mode.RESUME and not run.journal.is_finished):
        latest = next(commit for commit in reversed(commits) if isinstance(commit.event, Intent))
        run.branch.policy.check_requirements(latest.info.get("requires", []))
    if run.mode is not Mode.CHECK:
        _warn_of_network(run.branch, commits)
    # The code or options may have been replaced since the start, by an earlier resume or replay.
    source = next(commit for commit in reversed(commits) if "task" in commit.info)
    at_hand = known.get((source.seq, "task"))
    given = supplied.settings if supplied else {}
    with ReferenceCodec(run.handles, known.get((first.seq, "arguments"), ()), first.info) as codec:
        codec.files.update(source.info.get("files", {}))
        task = as_task(supplied or at_hand or codec.find(source.info["task"]))
        replaced = supplied.arguments if supplied else {}
        recorded = {name: value for name, value in start.args.items() if name not in replaced}
        arguments = task.signature.decode(recorded, task.signature.record_each(replaced)[1])
        options = {
            name: value
            for name, value in source.info.get("options", start.options).items()
            if name not in given and not (supplied and name in supplied.unset)
        }
        earlier: Any = at_hand.settings if at_hand else codec.decode_options(options)
    unset = set(source.info.get("unset", ())) - given.keys() | (supplied.unset if supplied else set())
    task = task.options(**earlier).options(**given).without(unset)
    if supplied is not None and run.mode is not Mode.CHECK:
        run.branch.set_options(dict.fromkeys(supplied.unset))
    if supplied is not None:
        with ReferenceCodec(run.handles, codec.objects) as codec:
            info: Info = {"task": task._code(codec), "options": codec.encode_options(task.settings)}
        if unset:
            info["unset"] = sorted(unset)
        run.add_to_next_commit(
            {**info, "files": codec.files}, lambda commit: known.update({(commit.seq, "task"): task})
        )
    run.task_name = task.name
    return await run.attempt(context, start, partial(task.carry_out, arguments))
