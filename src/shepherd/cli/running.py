"""run, wrap, resume and replay: the commands that drive a task."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

from shepherd.cli import flags
from shepherd.cli.printers import JsonLines, PassthroughPrinter, Reporter, StepPrinter
from shepherd.cli.project import open_store
from shepherd.cli.sessions import command, image_of, reopen, session_for
from shepherd.cli.tasks import load_task_file, task_options, task_to_run
from shepherd.cli.terminal import say, say_json, warn
from shepherd.engine.journal import Journal
from shepherd.engine.options import Options
from shepherd.engine.run import Mode, Run
from shepherd.errors import AgentFailed, Diverged, Interruption, InvalidValue
from shepherd.presentation.summary import spending, summary
from shepherd.presentation.text import one_line
from shepherd.runtime.agent.mcp.tools import mcp_tools
from shepherd.runtime.agent.task import prompted_agent
from shepherd.runtime.resume import finished_agent, last_task, rerun, with_options
from shepherd.runtime.scope import ref_of, scope_of
from shepherd.runtime.session import Session
from shepherd.runtime.task import Task
from shepherd.runtime.wrapped import task as wrapping
from shepherd.trace import events, history
from shepherd.trace.branches import check_name
from shepherd.trace.commits import Commit
from shepherd.workspace.branch import LiveBranch


def _changes(args: Namespace) -> Any:
    """The options that the flags set, and None for those that they take off."""
    changes = task_options(args)
    for name in (each.lstrip("-").replace("-", "_") for each in args.unset):
        if name not in Options.__annotations__:
            raise InvalidValue(
                f"There is no option {name} to take off.",
                hint=f"Name one of: {', '.join(Options.__annotations__)}.",
            )
        if changes.setdefault(name, None) is not None:
            raise InvalidValue(f"The option {name} is both set and taken off.", hint="Give one of the two.")
    return changes


def _edited(args: Namespace, session: Session, log: list[Commit]) -> Task | None:
    """The task that the flags ask for in place of the recorded one, if they do."""
    changes = _changes(args)
    if args.task:
        return load_task_file(args.task).options(**changes)
    return with_options(session, log, changes)


def _reporter(args: Namespace, *, wrapped: bool = False) -> Reporter:
    if args.json:
        return JsonLines()
    if args.quiet:
        return Reporter()
    return PassthroughPrinter() if wrapped else StepPrinter()


def _is_wrapped(name: str) -> bool:
    """Whether the branch's last task is a wrapped agent."""
    with open_store() as store:
        starts = store.graph.log(store.branch(name).head, kinds="task.start")
    tops = [commit.info["task"] for commit in starts if "task" in commit.info]
    return bool(tops) and tops[-1].get("ref") == wrapping.wrapped.ref


def _budget(args: Namespace, branch: LiveBranch) -> AbstractContextManager[object]:
    return nullcontext() if args.max_cost is None else scope_of(branch).budget(cost=args.max_cost)


@contextmanager
def _resumable(args: Namespace, reporter: Reporter, branch: LiveBranch) -> Iterator[None]:
    """Keep to the budget. If the task is cut short, say how to carry on."""
    try:
        with _budget(args, branch):
            yield
    except BaseException as error:
        tasks = history.tasks(branch.log())
        if (
            tasks
            and (tasks[-1][1] is None or isinstance(error, AgentFailed))
            and not isinstance(error, Diverged)
        ):
            network = {True: " --network", "host": " --host-network"}.get(args.network, "")
            advice = f"Nothing recorded is lost. Carry on with `shepherd resume {branch.name}{network}`."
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
    tell: Callable[[str], None] = say
    if isinstance(session.observer, PassthroughPrinter):  # Standard output is the agent's.
        tell = warn
    elif not isinstance(end.result, str):
        say_json(end.result)
    elif end.result != getattr(session.observer, "last_reply", None):
        say(end.result)
    if not args.quiet:
        name, changed = branch.name, len(session.store.diff(branch.head, branch.log()[0]).own_paths())
        spent = spending(session.store.usage(branch.head))
        files = "1 file" if changed == 1 else f"{changed} files"
        tell(f"\n{name}: {branch.head.index} steps, {files} changed. {spent}".rstrip())
        whole = name if branch.log()[0].seq == branch.start else f"{name}@0 {name}"
        next_steps = (
            f", `shepherd diff {whole}`, and `shepherd apply {name}` to take the changes" if changed else ""
        )
        tell(f"See `shepherd log {name}`{next_steps}.")


def declare_run(parser: ArgumentParser) -> None:
    parser.add_argument("what", metavar="PROMPT", help="what the agent is to do, or FILE.py:TASK")
    parser.add_argument(
        "--arg",
        metavar="NAME=VALUE",
        action="append",
        default=[],
        help="an argument of the task: text, or JSON",
    )
    flags.add_agent(parser)
    flags.add_name(parser)
    flags.add_prompting(parser)
    parser.add_argument(
        "--mcp", metavar="FILE", action="append", help="give the agent the tools of this file's MCP servers"
    )
    flags.add_estimate(parser)
    flags.add_image(parser)
    flags.add_model(parser)
    flags.add_running(parser)
    parser.set_defaults(run=run)
    parser.epilog = (
        'Example: shepherd run "Fix the failing test" --name fix --model anthropic:claude-haiku-5-5'
    )


@command
async def run(args: Namespace) -> None:
    task = task_to_run(args)
    if args.estimate:
        from shepherd.cli import estimates  # Only now, as it imports the meta-agents.

        estimates.show(args, [estimates.Item("agent", args.model, 1, estimates.agent_run(args.max_turns))])
        return
    if args.mcp:
        if not task.is_agent:
            raise InvalidValue(
                f"--mcp is for the built-in agent, which does not drive {task.name}.",
                hint="Give sp.mcp_tools(FILE) to an agent's tools, or use a wrapped agent's own settings.",
            )
        task = task.options(tools=[*(task.settings.get("tools") or ()), *map(mcp_tools, args.mcp)])
    await _start(args, task)


def declare_wrap(parser: ArgumentParser) -> None:
    flags.add_words(parser)
    flags.add_name(parser)
    parser.add_argument(
        "--model", metavar="M", help="a model to answer in place of the agent's own, as in openai:NAME"
    )
    flags.add_image(parser)
    flags.add_running(parser)
    parser.set_defaults(run=wrap)
    parser.epilog = "Example: shepherd wrap --name fix -- claude"


@command
async def wrap(args: Namespace) -> None:
    await _start(args, wrapping.wrap(args.words).options(**task_options(args)))


async def _start(args: Namespace, task: Task) -> None:
    image, reporter = image_of(args), _reporter(args, wrapped=task.ref == wrapping.wrapped.ref)
    if args.name is not None:
        check_name(args.name)
    async with session_for(args, reporter, create=True) as session:
        session.check_model(task, args.model, args.name)
        branch = await session.open(args.name, args.model, image, project=not args.no_project)
        with _resumable(args, reporter, branch), reporter.attached():
            if _is_follow_up(task, branch):
                await scope_of(branch).inject(args.what)
                await scope_of(branch).resume(prompted_agent().options(**task.settings))
            else:
                await scope_of(branch).run(task)
        _finish(args, session, branch)


def _is_follow_up(task: Task, branch: LiveBranch) -> bool:
    """Whether a prompt goes to the finished agent of an earlier one. A conversation's opening cannot be changed."""
    prompted, tasks = prompted_agent(), history.tasks(branch.log())
    if not tasks or task.ref != prompted.ref or tasks[-1][0].info.get("task", {}).get("ref") != prompted.name:
        return False
    found = finished_agent(branch)
    if found is None or found[1].source() != prompted.source():
        return False
    earlier = getattr(found[0].event, "options", {})
    earlier = {**earlier, "tools": [tool["ref"] for tool in earlier.get("tools", ())]}
    asked = {**task.settings, "tools": [tool.ref for tool in task.settings.get("tools") or ()]}
    return all(
        asked[name] == earlier.get(name) for name in ("system", "text_mode", "tools") if asked.get(name)
    )


def declare_resume(parser: ArgumentParser) -> None:
    flags.add_branch(parser)
    flags.add_note(parser)
    flags.add_task(parser)
    parser.add_argument(
        "--unknown",
        metavar="HOW",
        choices=("retry", "skip"),
        help="retry or skip a tool call whose outcome was lost",
    )
    flags.add_unset(parser)
    flags.add_model(parser)
    flags.add_running(parser)
    parser.set_defaults(run=resume)
    parser.epilog = "Example: shepherd resume fix --max-turns 100"


@command
async def resume(args: Namespace) -> None:
    async with session_for(args, reporter := _reporter(args, wrapped=_is_wrapped(args.branch))) as session:
        branch = reopen(session, args.branch, args.model)
        task = _edited(args, session, branch.log())
        if args.note is not None:
            await scope_of(branch).inject(args.note)
        with _resumable(args, reporter, branch), reporter.attached():
            await scope_of(branch).resume(task, unknown=args.unknown)
        _finish(args, session, branch)


def declare_replay(parser: ArgumentParser) -> None:
    flags.add_ref(parser)
    flags.add_task(parser)
    parser.add_argument(
        "--reuse",
        action="store_true",
        help="after the first difference, still reuse effects whose inputs are unchanged",
    )
    parser.add_argument("--approve", action="store_true", help="allow irreversible tools to run again")
    parser.add_argument("--name", metavar="BRANCH", help="a name for the new branch")
    flags.add_unset(parser)
    flags.add_model(parser)
    flags.add_running(parser)
    parser.set_defaults(run=replay)
    parser.epilog = "Example: shepherd replay fix --task agent.py:fix --name edited"


@command
async def replay(args: Namespace) -> None:
    async with session_for(args, _reporter(args)) as session:
        log = session.store.log(args.ref)
        journal, task = last_task(log), _edited(args, session, log)
        if task is None and not (args.model or args.reuse or args.name):
            await _verify(args, session, journal)
            return
        async with session.scratch(args.ref) as source:
            with _budget(args, source):
                done = await scope_of(source).replay(
                    task,
                    reuse=args.reuse,
                    approve=lambda _: bool(args.approve),
                    model=args.model,
                    name=args.name,
                )
        branch = ref_of(done.scope).branch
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


async def _verify(args: Namespace, session: Session, journal: Journal) -> None:
    """Run the task's code against its record. No model is called, and no command or tool runs."""
    record = journal.commits
    async with session.scratch(f"{args.ref}@{record[0].index}") as branch:
        branch.policy.model = branch.policy.named = None
        check, end = Run(branch, journal, Mode.CHECK), record[-1].event
        try:
            await check.drive(partial(rerun, None))
        except Exception as error:
            failed_as_recorded = isinstance(end, events.TaskEnd) and end.error and check.replayer.is_done
            if isinstance(error, Interruption) or not failed_as_recorded:
                raise
    if args.json:
        say_json({"verified": True, "steps": len(record), "head": record[-1].id})
    else:
        say(one_line(f"{args.ref} replays as recorded ({len(record)} steps). Result: {summary(end)}", 400))
