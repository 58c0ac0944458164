"""optimize and compress: better workflows, and shorter runs."""

from __future__ import annotations

import asyncio
import os
import sys
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec

from shepherd import meta
from shepherd.cli import estimates, flags
from shepherd.cli.datasets import splits_of, workflow_of
from shepherd.cli.printers import Reporter
from shepherd.cli.project import project_directory
from shepherd.cli.sessions import command, executor_for, session_for
from shepherd.cli.tasks import from_file, load_task_file, task_options
from shepherd.cli.terminal import say, say_json, warn
from shepherd.errors import InvalidValue
from shepherd.meta import Candidate, OptimizationReport, Run
from shepherd.meta.cases import Case
from shepherd.meta.optimizer.start import PROPOSERS, source_of
from shepherd.meta.optimizer.workspace import in_project
from shepherd.models import registry
from shepherd.presentation import overview
from shepherd.presentation.text import one_line
from shepherd.runtime.scope import scope_of
from shepherd.runtime.task import Task
from shepherd.suites.example import usable
from shepherd.suites.harbor import HarborSuite
from shepherd.trace.branches import check_name
from shepherd.trace.storage.objects import digest
from shepherd.workspace.branch import LiveBranch


def _progress(reporter: Reporter) -> Callable[[Candidate | Run], None]:
    counts: dict[str, int] = {}

    def show(event: Candidate | Run) -> None:
        if isinstance(event, Run):
            stage = f"candidate {event.candidate}, {event.split} runs"
            counts[stage] = counts.get(stage, 0) + 1
            reporter.progress(stage, counts[stage])
            return
        reporter.clear()
        verdict = event.reason if event.dev is None else f"dev {event.dev:.3f}."
        warn(
            one_line(
                f"[{event.seconds:,.0f} s] {event.number} {event.status}: {verdict} {event.hypothesis}", 300
            )
        )

    return show


def _json_report(branch: str, report: OptimizationReport) -> dict[str, Any]:
    return {
        "branch": branch,
        "name": report.name,
        "path": report.path,
        "best": report.best.number,
        **{name: asdict(getattr(report, name)) for name in ("test", "baseline_test", "gain")},
        **{
            name: getattr(report, name)
            for name in ("diff", "lineage", "curve", "seconds", "stopped", "provenance")
        },
        "reuse": report.reuse(),
        "usage": overview.usage_data(report.usage),
        "candidates": msgspec.to_builtins(report.candidates),
        "runs": msgspec.to_builtins(report.runs),
    }


def _branch_name(workflow: Task, *settings: object) -> str:
    """A name that changes only with the settings, the workflow's file or the modules imported from beside it."""
    beside = os.path.dirname(workflow.file) if source_of(workflow)[0] else ""
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    own = sorted(file for file in files if file and beside and os.path.dirname(file) == beside)
    code = [Path(file).read_bytes() for file in own] or (
        workflow.source() if beside or not workflow.file else workflow.arguments
    )
    return f"optimize-{workflow.name}-{digest(ascii((code, settings)).encode()).hex()[:6]}"


def declare_optimize(parser: ArgumentParser) -> None:
    parser.add_argument(
        "workflow",
        metavar="WORKFLOW",
        help="FILE.py:TASK; the baseline of math, ifbench, hover or livecodebench; or with --edit, "
        "claude, codex, wrap:COMMAND or agent",
    )
    parser.add_argument(
        "--edit",
        metavar="PATH",
        action="append",
        default=[],
        help="a file that may be edited, or a directory of them",
    )
    parser.add_argument(
        "--allow-model",
        metavar="M",
        action="append",
        default=[],
        help="another model that a candidate may use; * is a wildcard",
    )
    flags.add_estimate(parser)
    parser.add_argument(
        "--data", metavar="FILE", required=True, help="JSONL, JSON or CSV, or a directory of Harbor tasks"
    )
    parser.add_argument("--dev", metavar="FILE", help="the dev split (default: a part of the data)")
    parser.add_argument("--test", metavar="FILE", help="the test split (default: a part of the data)")
    parser.add_argument(
        "--metric",
        metavar="M",
        help="exact (the default), contains, f1, number, a suite, or FILE.py:FUNCTION",
    )
    parser.add_argument(
        "--column",
        metavar="NAME=HEADING",
        action="append",
        default=[],
        help="where the data has an argument or the answer",
    )
    parser.add_argument("--corpus", metavar="FILE", help="for hover: the documents to search")
    parser.add_argument(
        "--examples", metavar="N", type=flags.count, help="use at most this many of each split"
    )
    parser.add_argument(
        "--proposer",
        metavar="P",
        default="reflective",
        help="reflective (the default), rewrite, few-shot or FILE.py:FUNCTION",
    )
    parser.add_argument(
        "--proposer-model", metavar="M", help="the proposer's model (default: the workflow's)"
    )
    parser.add_argument(
        "--max-candidates",
        metavar="N",
        type=flags.count,
        default=20,
        help="how many edits to try (default: 20)",
    )
    parser.add_argument(
        "--max-cost", metavar="DOLLARS", type=float, help="end the search once it has spent this"
    )
    parser.add_argument(
        "--max-time", metavar="TIME", type=flags.duration, help="end the search after this long, as in 30m"
    )
    parser.add_argument(
        "--name", metavar="BRANCH", help="the branch that takes the result; a new one searches afresh"
    )
    flags.add_harbor_image(parser)
    flags.add_executor(parser)
    flags.add_text_mode(parser)
    flags.add_model(parser)
    flags.add_sampling(parser)
    flags.add_timeout(parser)
    flags.add_json(parser)
    flags.add_sandbox(parser)
    parser.set_defaults(run=optimize)
    parser.epilog = "Example: shepherd optimize flow.py:answer --data questions.csv"


@command
async def optimize(args: Namespace) -> None:
    workflow = workflow_of(args)
    with warnings.catch_warnings(record=True) as caught:  # Such as for a row that is left out.
        splits = splits_of(args, workflow)
    for warning in caught:
        warn(f"warning: {warning.message}")
    options = task_options(args)
    timeout = options.pop("timeout", 600)
    options.pop("seed", None)  # It seeds the search.
    if args.proposer not in PROPOSERS and ".py:" not in args.proposer:
        raise InvalidValue(
            f"There is no proposer {args.proposer!r}.",
            hint=f"Give {', '.join(PROPOSERS)} or FILE.py:FUNCTION.",
        )
    proposer = PROPOSERS.get(args.proposer) or from_file(args.proposer)
    source, _ = source_of(workflow)
    if args.estimate:
        estimates.show(args, estimates.for_optimize(args, source, splits))
        return
    model, files = args.model or os.environ.get("SHEPHERD_MODEL"), list(map(os.path.abspath, args.edit))
    name = args.name or _branch_name(workflow, model, options, *files)
    check_name(name)
    reporter = Reporter()
    async with (
        session_for(args, reporter, create=True) as session,
        executor_for(args) as executor,
    ):
        path = None if workflow.file else f"{args.workflow}_flow.py"
        if (
            path
            and not session.store.refs.get(name)
            and os.path.lexists(os.path.join(project_directory(), path))
        ):
            raise InvalidValue(
                f"The result would replace your {path}.",
                hint=f"Move that, or improve it: {path}:solve --metric {args.workflow}.",
            )
        scope = scope_of(await session.open(name, model))
        warn(f"{name}: {', '.join(f'{len(cases)} {split}' for split, cases in splits.items())} examples.")
        try:
            report = await meta.optimize(
                scope,
                workflow.options(**options),
                train=splits["train"],
                dev=splits["dev"],
                test=splits["test"],
                proposer=proposer,
                model=args.proposer_model,
                max_candidates=args.max_candidates,
                max_cost=args.max_cost,
                max_seconds=args.max_time,
                timeout=timeout,
                executor=executor,
                seed=args.seed or 0,
                path=path,
                hide=[os.path.abspath(file) for file in (args.data, args.dev, args.test) if file],
                on_progress=_progress(reporter),
                files=files,
                models=args.allow_model,
            )
        except asyncio.CancelledError:
            reporter.clear()
            warn("Nothing recorded is lost. Run the same command to carry on.")
            raise
        applies = not (workflow.file and source) or in_project(scope, workflow.file)
    if args.json:
        say_json(_json_report(name, report))
        return
    say(report.markdown())
    if not report.diff:
        say("No candidate beat the baseline on dev.")
        return
    say(report.diff)
    say(
        f"`shepherd apply {name}` writes this to {report.path if report.path and not files else 'your files'}."
        if applies
        else "Apply this with `patch -p1`."
    )


def _check(given: str, branch: LiveBranch) -> str | Case:
    """A command, or the Harbor task in that directory. Only its tests are needed, since the branch has its image."""
    if not os.path.isfile(os.path.join(given, "task.toml")):
        return given
    (example,) = usable(HarborSuite(given, image=given).examples())
    branch.policy.offline = example.offline
    return example


def declare_compress(parser: ArgumentParser) -> None:
    flags.add_ref(parser)
    parser.add_argument(
        "--check",
        metavar="CMD",
        required=True,
        help="a command that exits with 0 when all is well, or a Harbor task's directory",
    )
    flags.add_estimate(parser)
    parser.add_argument(
        "--advisor", metavar="M", help="the model that looks for shortcuts (default: the agent's)"
    )
    parser.add_argument(
        "-k",
        "--attempts",
        metavar="N",
        type=flags.count,
        default=1,
        help="how many shortcuts to try (default: 1)",
    )
    parser.add_argument("--name", metavar="BRANCH", help="a name for the shorter run")
    flags.add_task(parser)
    flags.add_model(parser)
    flags.add_timeout(parser)
    flags.add_json(parser)
    flags.add_sandbox(parser)
    parser.set_defaults(run=compress)
    parser.epilog = 'Example: shepherd compress fix --check "pytest -q"'


@command
async def compress(args: Namespace) -> None:
    task = load_task_file(args.task) if args.task else None
    async with session_for(args) as session:
        source = session.branch_at(args.ref, model=args.model)
        try:
            if args.estimate:
                model = registry.name_of(source.policy.model)
                estimates.show(args, estimates.for_compress(args, model, scope_of(source).usage))
                return
            check = _check(args.check, source)
            report = await meta.compress(
                scope_of(source),
                check,
                model=args.advisor,
                attempts=args.attempts,
                task=task,
                name=args.name or f"{args.ref.partition('@')[0]}-short-*",
                check_timeout=args.timeout or 600,
            )
        finally:
            await source.drop()
    if args.json:
        say_json({**msgspec.to_builtins(report), "usage": overview.usage_data(report.usage)})
        return
    for each in report.attempts:
        say(one_line(f"From call {each.shortcut.call}, {each.reason}. Hint: {each.shortcut.hint}", 400))
    if report.branch:
        say(
            f"{report.branch} passes in {report.calls_after} model calls, where {args.ref} took {report.calls_before}."
        )
    else:
        say(f"No shorter run was found. {args.ref} takes {report.calls_before} model calls.")
