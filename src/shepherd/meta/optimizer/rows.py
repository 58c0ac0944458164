"""Rows of data as cases, and the three splits."""

from __future__ import annotations

import inspect
import math
import re
from collections.abc import AsyncIterator, Iterable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import shepherd as sp
from shepherd.meta.cases import Case, Score, ending, name_for
from shepherd.meta.optimizer.metrics import ANSWER, METRICS, Metric, number
from shepherd.meta.optimizer.records import Split

Data = Iterable[Mapping[str, Any] | Case]
Splits = dict[Split, dict[str, Case]]


@dataclass(frozen=True)
class Row:
    """`inputs` are the columns that the workflow gets. Only the metric sees the others."""

    name: str
    inputs: dict[str, Any]
    data: dict[str, Any]
    metric: Metric
    origin: str
    timeout: float | None = None

    @asynccontextmanager
    async def prepared(self, scope: sp.Scope) -> AsyncIterator[tuple[Case, sp.Scope]]:
        yield self, scope

    def task(self, agent: sp.Task) -> sp.Task:
        return agent.bind(**self.inputs)

    async def verify(self, scope: sp.Scope) -> Score:
        if (end := ending(scope.head)) is None:
            return Score(0, output="The workflow gave no result.")
        given = self.metric(end.result, self.data)
        score = await given if inspect.isawaitable(given) else given
        score = score if isinstance(score, Score) else Score(float(score))
        if not math.isfinite(score.reward):
            raise ValueError(f"the metric gave {score.reward}")
        return score


def chosen_metric(metric: Metric | str) -> Metric:
    found = METRICS.get(metric) if isinstance(metric, str) else metric
    if not callable(found):
        raise sp.InvalidValue(
            f"There is no metric {metric!r}.",
            hint=f"Give one of {', '.join(METRICS)}, or a function of the result and the row.",
        )
    return found


def as_row(data: Mapping[str, Any], workflow: sp.Task, metric: Metric, origin: str) -> Row:
    open_names = [name for name in workflow.signature.parameters if name not in workflow.arguments]
    needed = [name for name in workflow.signature.required if name in open_names]
    if metric in METRICS.values():
        needed.append(ANSWER)
    if missing := [name for name in needed if name not in data]:
        raise sp.InvalidValue(
            f"{origin} has no {missing[0]}. It has: {', '.join(map(str, data))}.", hint="Add it."
        )
    inputs = {name: data[name] for name in open_names if name in data}
    if not inputs:
        raise sp.InvalidValue(
            f"{workflow.name} takes nothing from {origin}.", hint="Name a parameter after a column."
        )
    if metric is number:
        try:
            number("", data)
        except ValueError as error:
            raise sp.InvalidValue(f"In {origin}, {error}.", hint="Correct it.") from None
    return Row(name_for(inputs), inputs, dict(data), metric, origin)


def as_splits(given: Mapping[Split, Data], workflow: sp.Task, metric: Metric) -> Splits:
    """An example that is repeated within a split counts once. One that is in two splits is refused."""
    splits: Splits = {}
    for split, data in given.items():
        if isinstance(data, str | bytes | Mapping) or not isinstance(data, Iterable):
            raise sp.InvalidValue(f"{split} cannot be {data!r:.60}.", hint="Give a list of rows or examples.")
        cases: dict[str, Case] = {}
        for count, each in enumerate(data, 1):
            case = (
                as_row(each, workflow, metric, f"{split} row {count}") if isinstance(each, Mapping) else each
            )
            if not hasattr(case, "verify"):
                raise sp.InvalidValue(
                    f"{split} row {count} is {each!r:.60}.", hint="Give a dict, or a suite's example."
                )
            for other, earlier in splits.items():
                if case.name in earlier:
                    places = (getattr(one, "origin", one.name) for one in (earlier[case.name], case))
                    raise sp.InvalidValue(
                        f"The {other} and {split} splits overlap: {' and '.join(places)} are the same example.",
                        hint="Keep it in one of them.",
                    )
            cases.setdefault(case.name, case)
        if not cases:
            raise sp.InvalidValue(f"The {split} split is empty.", hint="Give it at least one example.")
        splits[split] = cases
    return splits


def fingerprint(case: Case) -> str:
    """The longest part of a case's input that JSON and CSV spell alike. Files are searched for it."""
    texts = case.inputs.values() if isinstance(case, Row) else [getattr(case, "instruction", "")]
    return max(
        (run.strip() for text in texts for run in re.findall(r"[\w ,.?!:()*+-]+", str(text), re.A)),
        key=len,
        default="",
    )
