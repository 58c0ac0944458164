"""optimize and compress: better workflows, and shorter runs."""

from __future__ import annotations

import asyncio
import os
import sys
from argparse import Namespace
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import msgspec

from shepherd import meta
from shepherd.cli.narrator import Reporter
from shepherd.cli.sessions import command, executor_for, session_for
from shepherd.cli.tasks import from_file, load_task_file, task_options
from shepherd.cli.terminal import say, say_json, warn
from shepherd.errors import InvalidValue
from shepherd.meta import Candidate, OptimizationReport, Run
from shepherd.meta.optimizer.metrics import ANSWER, METRICS
from shepherd.meta.optimizer.rows import as_row, as_splits, chosen_metric
from shepherd.meta.optimizer.start import PROPOSERS
from shepherd.meta.optimizer.workspace import in_project
from shepherd.runtime.task import Task
from shepherd.runtime.values import Type
from shepherd.sandbox.images.source import parse_map
from shepherd.suites import HarborSuite, HoVerSuite, IFBenchSuite, LiveCodeBenchSuite, MathSuite
from shepherd.suites.data.question import DataSuite
from shepherd.suites.example import usable
from shepherd.suites.splits import divide
from shepherd.suites.tables import read_rows
from shepherd.trace import overview
from shepherd.trace.branches import check_name
from shepherd.trace.objects import digest
from shepherd.trace.text import one_line

_SUITES: dict[str, Any] = {
    each.name: each for each in (MathSuite, IFBenchSuite, HoVerSuite, LiveCodeBenchSuite)
}


def _columns(args: Namespace) -> dict[str, str]:
    if bad := [each for each in args.column if "=" not in each]:
        raise InvalidValue(f"Cannot use --column {bad[0]}. Write NAME=HEADING.")
    return dict(each.split("=", 1) for each in args.column)


def _suite(args: Namespace, name: str, file: str) -> DataSuite:
    if (name == "hover") != bool(args.corpus):
        raise InvalidValue("--corpus FILE goes with hover, which needs it: rows with a title and a text.")
    suite: DataSuite = _SUITES[name](file, *[args.corpus] * bool(args.corpus), columns=_columns(args))
    return suite


def _workflow(args: Namespace) -> Task:
    if args.workflow in _SUITES:
        args.metric = args.metric or args.workflow
        return _suite(args, args.workflow, args.data).workflow()
    if ".py:" not in args.workflow:
        raise InvalidValue(
            f"{args.workflow!r} names no workflow. Write FILE.py:TASK, or one of {', '.join(_SUITES)}."
        )
    return load_task_file(args.workflow)


def _cases(args: Namespace, workflow: Task, file: str) -> list[Any]:
    if args.metric == "harbor" or (args.metric is None and os.path.isdir(file)):
        return usable(HarborSuite(file, image=args.image, map=parse_map(args.image_map)).examples())
    if args.metric in _SUITES:
        return _suite(args, args.metric, file).examples()
    if (name := args.metric or "exact") not in METRICS and ".py:" not in name:
        known = ", ".join([*METRICS, *_SUITES, "harbor"])
        raise InvalidValue(f"There is no metric {name!r}. Give one of {known}, or FILE.py:FUNCTION.")
    metric, signature = chosen_metric(METRICS.get(name) or from_file(name)), workflow.signature
    kinds = signature.parameters
    rows = read_rows(
        file,
        [*signature.required, *[ANSWER] * (name in METRICS)],
        optional=[each for each in kinds if each not in signature.required],
        structured=[each for each, kind in kinds.items() if not _takes_text(kind)],
        columns=_columns(args),
    )
    for row in rows:  # A question that is a number is text in a CSV file, and has to be so from JSON too.
        row.update(
            {
                k: str(v)
                for k, v in row.items()
                if k in kinds and kinds[k].annotation is str and type(v) in (int, float)
            }
        )
    return [as_row(row, workflow, metric, row.origin) for row in rows]


def _takes_text(kind: Type) -> bool:
    options = get_args(hint) if get_origin(hint := kind.annotation) in (Union, UnionType) else (hint,)
    return any(get_origin(each) is Literal or each in (str, Any) for each in options)


def _splits(args: Namespace, workflow: Task) -> dict[str, list[Any]]:
    given = {name: _cases(args, workflow, file) for name in ("dev", "test") if (file := getattr(args, name))}
    rest = [name for name in ("train", "dev", "test") if name not in given]
    splits: Any = {**divide(_cases(args, workflow, args.data), args.seed or 0, rest), **given}
    whole = as_splits(splits, workflow, METRICS["exact"])  # So that cutting them short hides no overlap.
    return {name: list(cases.values())[: args.examples] for name, cases in whole.items()}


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


def _data(branch: str, report: OptimizationReport) -> dict[str, Any]:
    return {
        "branch": branch,
        "name": report.name,
        "path": report.path,
        "best": report.best.number,
        **{name: asdict(getattr(report, name)) for name in ("test", "baseline_test", "gain")},
        **{name: getattr(report, name) for name in ("diff", "lineage", "curve", "seconds", "stopped")},
        "reuse": report.reuse(),
        "usage": overview.usage_data(report.usage),
        "candidates": msgspec.to_builtins(report.candidates),
        "runs": msgspec.to_builtins(report.runs),
    }


def _branch_name(workflow: Task, *terms: object) -> str:
    """The same for as long as the workflow's file, and the modules that it imported from beside it, are."""
    beside = os.path.dirname(workflow.file)
    files = {getattr(module, "__dict__", {}).get("__file__") for module in list(sys.modules.values())}
    own = sorted(file for file in files if file and beside and os.path.dirname(file) == beside)
    code = [Path(file).read_bytes() for file in own] or workflow.source()
    return f"optimize-{workflow.name}-{digest(ascii((code, terms)).encode()).hex()[:6]}"


@command
async def optimize(args: Namespace) -> None:
    workflow = _workflow(args)
    splits, options = _splits(args, workflow), task_options(args)
    timeout = options.pop("timeout", 600)
    options.pop("seed", None)  # It seeds the search.
    if args.proposer not in PROPOSERS and ".py:" not in args.proposer:
        raise InvalidValue(
            f"There is no proposer {args.proposer!r}. Give {', '.join(PROPOSERS)} or FILE.py:FUNCTION."
        )
    proposer = PROPOSERS.get(args.proposer) or from_file(args.proposer)
    model = args.model or os.environ.get("SHEPHERD_MODEL")
    check_name(name := args.name or _branch_name(workflow, model, options))
    async with (
        session_for(args, reporter := Reporter(), create=True) as session,
        executor_for(args) as executor,
    ):
        scope = (await session.open(name, model)).scope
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
                path=None if workflow.file else f"{args.workflow}_flow.py",
                hide=[os.path.abspath(file) for file in (args.data, args.dev, args.test) if file],
                on_progress=_progress(reporter),
            )
        except asyncio.CancelledError:
            reporter.clear()
            warn("Nothing recorded is lost. Run the same command to carry on.")
            raise
        applies = not workflow.file or in_project(scope, workflow.file)
    if args.json:
        say_json(_data(name, report))
        return
    say(report.markdown())
    if not report.diff:
        say("No candidate beat the baseline on dev.")
        return
    say(report.diff)
    say(
        f"`shepherd apply {name}` writes this to {report.path}."
        if applies
        else "Apply this with `patch -p1`."
    )


@command
async def compress(args: Namespace) -> None:
    task = load_task_file(args.task) if args.task else None
    async with session_for(args) as session:
        source = session.branch_at(args.ref, model=args.model)
        try:
            report = await meta.compress(
                source.scope,
                args.check,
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
