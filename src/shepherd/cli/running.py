"""run, resume and replay: the commands that drive a task."""

from __future__ import annotations

import os
import re
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from shepherd.cli import terminal
from shepherd.cli.narrator import JsonLines, Narrator, Reporter
from shepherd.cli.sessions import command, image_of, reopen, scratch_branch, session_for
from shepherd.cli.terminal import say, say_json, warn
from shepherd.errors import Diverged, Interruption, InvalidValue, ShepherdError
from shepherd.runtime import code
from shepherd.runtime.branch import LiveBranch
from shepherd.runtime.defined import prompted_agent
from shepherd.runtime.references import find_code
from shepherd.runtime.replay import Replay, last_task
from shepherd.runtime.session import Session
from shepherd.runtime.task import Task, as_task
from shepherd.trace import codec, events, history
from shepherd.trace.branches import check_name
from shepherd.trace.commits import Commit
from shepherd.trace.summary import summary

_TASK_IN_FILE = re.compile(r"(.+\.py):([^\W\d][\w.]*)")
_OPTIONS = (
    "system",
    "text_mode",
    "max_turns",
    "max_tokens",
    "max_output_tokens",
    "temperature",
    "seed",
    "timeout",
)


def from_file(spec: str, what: str = "function") -> Any:
    if not (parts := _TASK_IN_FILE.fullmatch(spec)):
        raise InvalidValue(f"{spec!r} names no {what}. Write it as FILE.py:{what.upper()}.")
    if not os.path.isfile(parts[1]):
        raise ShepherdError(f"There is no file {parts[1]}. Give its path from the current directory.")
    module = code.load_file(parts[1])
    if not hasattr(module, parts[2]):
        tasks = ", ".join(name for name, value in vars(module).items() if isinstance(value, Task))
        advice = f"Its tasks are: {tasks}." if tasks else "Define one with @sp.task."
        raise ShepherdError(
            f"There is no {what} {parts[2]} in {parts[1]}. {advice if what == 'task' else 'Define it.'}"
        )
    return getattr(module, parts[2])


def load_task_file(spec: str) -> Task:
    return as_task(from_file(spec, "task"))


def named_task(text: str | None) -> Task | str | None:
    """The task in FILE.py:TASK. Any other text is a name, for the caller to know."""
    return load_task_file(text) if text and _TASK_IN_FILE.fullmatch(text) else text


def _argument(task: Task, given: str) -> tuple[str, Any]:
    """A value is text where the parameter is a string, a task where it names one, and else JSON if it can be."""
    name, equals, text = given.partition("=")
    if not equals or name not in task.signature.parameters:
        names = ", ".join(task.signature.parameters) or "none"
        raise InvalidValue(
            f"Cannot use --arg {given}. Write NAME=VALUE; the names that {task.name} takes: {names}."
        )
    kind = task.signature.parameters[name]
    if kind.annotation is Task:
        return name, load_task_file(text)
    try:
        return name, text if kind.annotation in (str, str | None) else codec.decode(text.encode())
    except ValueError:
        return name, text


def task_options(args: Namespace) -> Any:
    return {name: value for name in _OPTIONS if (value := getattr(args, name, None)) is not None}


def _task_to_run(args: Namespace) -> Task:
    if _TASK_IN_FILE.fullmatch(args.what) and (
        " " not in args.what or os.path.isfile(args.what.rpartition(":")[0])
    ):
        task = load_task_file(args.what)
        task = task.bind(**dict(_argument(task, given) for given in args.arg))
        task.signature.decode({}, task.arguments)
    elif args.arg or not args.what.strip():
        raise InvalidValue("Give a prompt that says what to do, or FILE.py:TASK with its --arg values.")
    else:
        task = prompted_agent().bind(args.what)
    return task.options(**task_options(args))


def _edited(args: Namespace, log: list[Commit]) -> Task | None:
    """The task that the flags ask for in place of the recorded one, if they do."""
    if args.task:
        return load_task_file(args.task).options(**task_options(args))
    source = next((commit.info for commit in reversed(log) if "task" in commit.info), None)
    if source is None or not task_options(args):
        return None
    return as_task(find_code(source["task"], source.get("files", {}))).options(**task_options(args))


def _reporter(args: Namespace) -> Reporter:
    return JsonLines() if args.json else Reporter() if args.quiet else Narrator()


@contextmanager
def _resumable(reporter: Reporter, branch: LiveBranch) -> Iterator[None]:
    """If the task is cut short, say how to carry on."""
    try:
        yield
    except BaseException as error:
        tasks = history.tasks(branch.log())
        if tasks and tasks[-1][1] is None and not isinstance(error, Diverged):
            advice = f"Nothing recorded is lost. Carry on with `shepherd resume {branch.name}`."
            if isinstance(error, Exception):
                error.add_note(advice)
            else:
                reporter.clear()
                warn(advice)
        raise


def _finish(args: Namespace, session: Session, branch: LiveBranch) -> None:
    end = history.tasks(branch.log())[-1][1]
    if args.json or end is None:
        return
    if not isinstance(end.result, str):
        say_json(end.result)
    elif end.result != getattr(session.observer, "last_reply", None):
        say(end.result)
    if not args.quiet:
        name, changed = branch.name, len(session.store.diff(branch.head, branch.log()[0]).own_paths())
        spent = terminal.spending(session.store.usage(branch.head))
        say(
            f"\n{name}: {branch.head.index} steps, {changed} file{'s' * (changed != 1)} changed. {spent}".rstrip()
        )
        whole = name if branch.log()[0].seq == branch.start else f"{name}@0 {name}"
        next_steps = f", `shepherd diff {whole}`, and `shepherd apply {name}` to take the changes" * bool(
            changed
        )
        say(f"See `shepherd log {name}`{next_steps}.")


@command
async def run(args: Namespace) -> None:
    image = image_of(args)
    if args.name is not None:
        check_name(args.name)
    task = _task_to_run(args)
    async with session_for(args, reporter := _reporter(args), create=True) as session:
        session.check_model(task, args.model, args.name)
        branch = await session.open(args.name, args.model, image, project=not args.no_project)
        with _resumable(reporter, branch):
            await branch.scope.run(task)
        _finish(args, session, branch)


@command
async def resume(args: Namespace) -> None:
    async with session_for(args, reporter := _reporter(args)) as session:
        branch = reopen(session, args.branch, args.model)
        task = _edited(args, branch.log())
        if args.note is not None:
            await branch.scope.inject(args.note)
        with _resumable(reporter, branch):
            await branch.scope.resume(task, unknown=args.unknown)
        _finish(args, session, branch)


@command
async def replay(args: Namespace) -> None:
    async with session_for(args, _reporter(args)) as session:
        log = session.store.log(args.ref)
        record, task = last_task(log), _edited(args, log)
        if task is None and not (args.model or args.reuse or args.name):
            await _verify(args, session, record)
            return
        async with scratch_branch(session, args.ref) as source:
            done = await source.scope.replay(
                task, reuse=args.reuse, approve=lambda _: bool(args.approve), model=args.model, name=args.name
            )
        branch = done.scope._branch
        row = session.store.branch(branch.name)
        session.store.refs.configure(row.id, {**row.settings, "from": args.ref.partition("@")[0]})
        if not args.json and not args.quiet:
            at = done.diverged_at
            say(
                f"Went live at step {at.index}, and reused {done.reused} later effects."
                if at
                else "Nothing differed."
            )
        _finish(args, session, branch)


async def _verify(args: Namespace, session: Session, record: list[Commit]) -> None:
    """Run the task's code against its record. No model is called, and no command or tool runs."""
    async with scratch_branch(session, f"{args.ref}@{record[0].index}") as branch:
        branch.controls.model = None
        check, end = Replay(branch, record, strict=True), record[-1].event
        try:
            await check.play(None)
        except Exception as error:
            failed_as_recorded = isinstance(end, events.TaskEnd) and end.error and check.record.exhausted
            if isinstance(error, Interruption) or not failed_as_recorded:
                raise
    if args.json:
        say_json({"verified": True, "steps": len(record), "head": record[-1].id})
    else:
        say(
            terminal.one_line(
                f"{args.ref} replays as recorded ({len(record)} steps). Result: {summary(end)}", 400
            )
        )
