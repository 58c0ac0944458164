"""supervise: several agents on the current directory at once, with a live view of them."""

from __future__ import annotations

import sys
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, dataclass

from rich.live import Live
from rich.table import Column, Table

from shepherd import meta
from shepherd.cli import flags, terminal
from shepherd.cli.printers import Reporter
from shepherd.cli.sessions import command, image_of, session_for
from shepherd.cli.tasks import agent_of, named_task
from shepherd.cli.terminal import Part, say, say_json, styled, warn
from shepherd.errors import InvalidValue
from shepherd.meta import Action, Finding, SupervisionReport
from shepherd.meta.supervisor.policies import chosen_policy
from shepherd.presentation.summary import summary
from shepherd.presentation.text import excerpt, one_line
from shepherd.runtime.scope import scope_of
from shepherd.runtime.task import Task
from shepherd.suites.example import instructed
from shepherd.trace import events
from shepherd.trace.branches import check_name
from shepherd.trace.commits import Commit
from shepherd.trace.messages import Usage

_DETAIL_LINES = 12


@dataclass
class _WorkerLine:
    branch: str
    step: int = 0
    doing: str = "starting"
    usage: Usage = Usage()  # noqa: RUF009 - it is immutable


class LiveView(Reporter):
    """Prints findings and actions. A terminal also gets a status line for each worker, and a log each step."""

    def __init__(self) -> None:
        super().__init__()
        self.supervisor = ""
        self._workers: dict[str, _WorkerLine] = {}
        self._status = Live(
            console=terminal.console(),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )

    def clear(self) -> None:
        super().clear()
        self._status.stop()

    def track_workers(self, log: list[Commit]) -> None:
        """Follow the workers whose starts are among these commits of the supervisor."""
        for event in (commit.event for commit in log):
            if isinstance(event, events.ToolIntent) and event.name == "started":
                self._workers[event.args["worker"]] = _WorkerLine(event.args["branch"])

    def commit(self, branch: str, commit: Commit) -> None:
        event = commit.event
        if isinstance(event, events.Imported):
            super().commit(branch, commit)
        elif branch == self.supervisor and isinstance(event, events.ToolIntent):
            self.track_workers([commit])
            self._draw(self._intervention(event))
        elif name := next((name for name, worker in self._workers.items() if worker.branch == branch), None):
            self._draw(self._step(name, commit))

    def _intervention(self, event: events.ToolIntent) -> list[Part]:
        width = terminal.columns() - 1
        if event.name == "found":
            finding = Finding(**event.args["finding"])
            detail = excerpt(finding.detail, _DETAIL_LINES) if finding.paths or finding.tests else []
            return [
                (one_line(f"! {finding}", width), "yellow"),
                *((f"    {line}", "dim") for line in detail),
            ]
        if event.name == "acted":
            action = Action(**event.args["action"])
            source = f" from {action.source}" if action.source else ""
            return [(one_line(f"> {action.kind} {action.worker}{source}: {action.reason}", width), "green")]
        return []

    def _step(self, name: str, commit: Commit) -> list[Part]:
        worker, event = self._workers[name], commit.event
        worker.step, worker.usage = commit.index, worker.usage + commit.usage
        if isinstance(event, events.ModelIntent):
            worker.doing = "thinking"
            return []
        if isinstance(event, events.TaskEnd) and "." not in event.at:
            worker.doing = f"crashed: {event.error}" if event.error else "done"
        elif isinstance(event, events.Intent) and not isinstance(event, events.TaskStart):
            worker.doing = (
                summary(event)
                if event.kind == "shell.intent"
                else f"{event.kind.partition('.')[0]} {summary(event)}"
            )
        else:
            return []
        return (
            [] if terminal.is_terminal() else [one_line(f"{worker.branch}@{worker.step} {worker.doing}", 200)]
        )

    def _draw(self, lines: list[Part]) -> None:
        super().clear()
        for line in lines:
            say(line)
        if terminal.is_terminal():
            doing = Column(no_wrap=True, ratio=1)
            table = Table.grid(
                Column(), Column(), Column(justify="right"), doing, padding=(0, 2), expand=True
            )
            for name, worker in self._workers.items():
                ref, tokens = f"{worker.branch}@{worker.step}", f"{worker.usage.total_tokens:,} tokens"
                table.add_row(*map(styled, (name, ref, tokens, one_line(worker.doing, 400))), style="cyan")
            self._status.start()
            self._status.update(table, refresh=True)
        sys.stdout.flush()


def _workers(args: Namespace) -> dict[str, Task]:
    if len(args.features) < 2 or not all(text.strip() for text in args.features):
        raise InvalidValue('Give two or more things to do, one for each worker: "feature A" "feature B".')
    agent = agent_of(args)
    names = (chr(ord("a") + n) if n < 26 else f"w{n + 1}" for n in range(len(args.features)))
    return {name: instructed(agent, text) for name, text in zip(names, args.features, strict=True)}


def declare_supervise(parser: ArgumentParser) -> None:
    parser.add_argument(
        "features", metavar="PROMPT", nargs="+", help="what each worker is to do; two or more"
    )
    flags.add_name(parser)
    flags.add_agent(parser)
    flags.add_supervising(parser)
    parser.add_argument(
        "--max-cost", metavar="DOLLARS", type=float, help="the most that the supervising model may spend"
    )
    flags.add_image(parser)
    flags.add_prompting(parser)
    flags.add_model(parser)
    flags.add_sampling(parser)
    parser.add_argument("-q", "--quiet", action="store_true", help="print only the report")
    flags.add_json(parser)
    flags.add_sandbox(parser)
    parser.set_defaults(run=supervise)
    parser.epilog = 'Example: shepherd supervise "Add a --json flag" "Add a --quiet flag" --check "pytest -q"'


@command
async def supervise(args: Namespace) -> int:
    workers, image, policy = _workers(args), image_of(args), named_task(args.policy)
    chosen_policy(policy, args.supervisor)  # A bad policy is refused before a branch is made.
    if args.name is not None:
        check_name(args.name)
    view = LiveView()
    async with session_for(args, Reporter() if args.json or args.quiet else view, create=True) as session:
        session.check_model(workers["a"], args.model, args.name)
        if args.supervisor:
            session.models.get(args.supervisor)
        branch = await session.open(args.name, args.model, image, project=not args.no_project)
        view.supervisor = branch.name
        view.track_workers(branch.log())
        try:
            options = {
                "model": args.supervisor,
                "check": args.check,
                "policy": policy,
                "max_cost": args.max_cost,
            }
            report = await meta.supervise(scope_of(branch), workers, **options)
        except BaseException:
            view.clear()
            warn(f"Nothing recorded is lost. Carry on with `shepherd resume {branch.name}`.")
            raise
    if args.json:
        say_json({"branch": branch.name, **asdict(report)})
    else:
        show_report(branch.name, report)
    return 0 if report.merged and not any(each.error for each in report.workers.values()) else 1


def show_report(name: str, report: SupervisionReport) -> None:
    print()
    rows = [
        (worker, each.status, each.branch, ", ".join(each.abandoned))
        for worker, each in report.workers.items()
    ]
    terminal.say_table([("WORKER", "STATUS", "BRANCH", "EARLIER ATTEMPTS"), *rows])
    for problem in report.problems:
        say(problem)
    check = "" if report.check is None else f"The check {'passes' if report.check.passed else 'fails'}. "
    cost = "" if report.cost is None else f", ${report.cost:.4f}"
    say(f"{check}{len(report.actions)} actions, {report.seconds:.1f} s, {report.tokens:,} tokens{cost}.")
    if report.merged:
        say(
            f"Merged into {name}. See `shepherd diff {name}`, and `shepherd apply {name}` to take the changes."
        )
    elif report.unmerged:
        say(f"{name} is unchanged. The combined work is on the branch {report.unmerged}.")
    else:
        say(f"{name} is unchanged. Each worker's changes are on its branch.")
