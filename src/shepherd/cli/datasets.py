"""From the flags of `optimize` to a workflow and its three splits."""

from __future__ import annotations

import os
from argparse import Namespace
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from shepherd.cli.tasks import agent_named, from_file, load_task_file
from shepherd.errors import InvalidValue
from shepherd.meta.optimizer.metrics import ANSWER, METRICS
from shepherd.meta.optimizer.rows import as_row, as_splits, chosen_metric
from shepherd.runtime.task import Task
from shepherd.runtime.values import Type
from shepherd.sandbox.images.source import parse_map
from shepherd.suites import HarborSuite, HoVerSuite, IFBenchSuite, LiveCodeBenchSuite, MathSuite
from shepherd.suites.data.question import DataSuite
from shepherd.suites.example import usable
from shepherd.suites.splits import divide
from shepherd.suites.tables import read_rows

_SUITES: dict[str, Any] = {
    each.name: each for each in (MathSuite, IFBenchSuite, HoVerSuite, LiveCodeBenchSuite)
}


def _columns(args: Namespace) -> dict[str, str]:
    if bad := [each for each in args.column if "=" not in each]:
        raise InvalidValue(f"Cannot use --column {bad[0]}.", hint="Write NAME=HEADING.")
    return dict(each.split("=", 1) for each in args.column)


def _suite(args: Namespace, name: str, file: str) -> DataSuite:
    if (name == "hover") != bool(args.corpus):
        raise InvalidValue("--corpus FILE goes with hover, which needs it: rows with a title and a text.")
    files = [file, args.corpus] if args.corpus else [file]
    suite: DataSuite = _SUITES[name](*files, columns=_columns(args))
    return suite


def workflow_of(args: Namespace) -> Task:
    if args.workflow in _SUITES:
        args.metric = args.metric or args.workflow
        return _suite(args, args.workflow, args.data).workflow()
    if args.workflow in ("agent", "claude", "codex") or args.workflow.startswith("wrap:"):
        return agent_named(None if args.workflow == "agent" else args.workflow)
    if ".py:" not in args.workflow:
        raise InvalidValue(
            f"{args.workflow!r} names no workflow.",
            hint=f"Write FILE.py:TASK, wrap:COMMAND, or one of claude, codex, agent, {', '.join(_SUITES)}.",
        )
    return load_task_file(args.workflow)


def _cases(args: Namespace, workflow: Task, file: str) -> list[Any]:
    if args.metric == "harbor" or (args.metric is None and os.path.isdir(file)):
        return usable(HarborSuite(file, image=args.image, map=parse_map(args.image_map)).examples())
    if args.metric in _SUITES:
        return _suite(args, args.metric, file).examples()
    name = args.metric or "exact"
    if name not in METRICS and ".py:" not in name:
        known = ", ".join([*METRICS, *_SUITES, "harbor"])
        raise InvalidValue(f"There is no metric {name!r}.", hint=f"Give one of {known}, or FILE.py:FUNCTION.")
    metric, signature = chosen_metric(METRICS.get(name) or from_file(name)), workflow.signature
    kinds = {each: kind for each, kind in signature.parameters.items() if each not in workflow.arguments}
    required = [each for each in kinds if each in signature.required or len(kinds) == 1]
    rows = read_rows(
        file,
        [*required, ANSWER] if name in METRICS else required,
        optional=[each for each in kinds if each not in required],
        structured=[each for each, kind in kinds.items() if not _takes_text(kind)],
        columns=_columns(args),
    )
    text_parameters = [each for each, kind in kinds.items() if kind.annotation is str]
    for row in rows:
        for (
            parameter
        ) in text_parameters:  # A number is text in a CSV file, so it has to be text from JSON too.
            if type(row.get(parameter)) in (int, float):
                row[parameter] = str(row[parameter])
    return [as_row(row, workflow, metric, row.origin) for row in rows]


def _takes_text(kind: Type) -> bool:
    hint = kind.annotation
    options = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
    return any(get_origin(each) is Literal or each in (str, Any) for each in options)


def splits_of(args: Namespace, workflow: Task) -> dict[str, list[Any]]:
    given = {name: _cases(args, workflow, file) for name in ("dev", "test") if (file := getattr(args, name))}
    rest = [name for name in ("train", "dev", "test") if name not in given]
    splits: Any = {**divide(_cases(args, workflow, args.data), args.seed or 0, rest), **given}
    # The splits are checked for overlap before --examples cuts them short, which could hide one.
    whole = as_splits(splits, workflow, METRICS["exact"])
    return {name: list(cases.values())[: args.examples] for name, cases in whole.items()}
