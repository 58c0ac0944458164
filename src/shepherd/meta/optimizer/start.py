"""`optimize`: checking what it is given, finding or starting the search, and the final test score."""

from __future__ import annotations

import inspect
import os
import re
import tokenize
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import shepherd as sp
from shepherd.meta import provenance
from shepherd.meta.optimizer import workspace
from shepherd.meta.optimizer.evidence import Proposer
from shepherd.meta.optimizer.fewshot import few_shot
from shepherd.meta.optimizer.files import Editable, write_all
from shepherd.meta.optimizer.metrics import Metric
from shepherd.meta.optimizer.records import Candidate, Run
from shepherd.meta.optimizer.reflective import reflective
from shepherd.meta.optimizer.report import OptimizationReport
from shepherd.meta.optimizer.rewrite import rewrite
from shepherd.meta.optimizer.rows import Data, Row, Splits, as_splits, chosen_metric
from shepherd.meta.optimizer.runner import Runner
from shepherd.meta.optimizer.search import Search, checked_budget
from shepherd.meta.optimizer.state import SearchState
from shepherd.meta.validation import close_if_coroutine, key_of

PROPOSERS: dict[str, Proposer] = {"reflective": reflective, "rewrite": rewrite, "few-shot": few_shot}


def source_of(workflow: sp.Task) -> tuple[str, Any]:
    """The text of the workflow's file, and the options that it was given apart from that.

    A task of Shepherd's own, such as a wrapped agent, has no text.
    """
    if not isinstance(workflow, sp.Task):
        close_if_coroutine(workflow)
        raise sp.InvalidValue(
            f"{workflow!r:.60} is not a task.", hint="Give one made with @sp.task or sp.load_task."
        )
    if workflow.file.startswith(os.path.dirname(sp.__file__) + os.sep):
        return "", workflow.settings
    if not os.path.isfile(workflow.file):
        source = workflow.source()
        if re.search(r"^\s*(import|from) shepherd\b", source, re.M):
            return source, workflow.settings
        raise sp.InvalidValue(
            f"{workflow.name} has no file to edit.", hint="Put it in one, or use sp.load_task."
        )
    declared = getattr(getattr(inspect.getmodule(workflow.function), workflow.name, None), "settings", {})
    options = {name: value for name, value in workflow.settings.items() if declared.get(name) != value}
    return _read(workflow.file)[0], options


def _read(file: str) -> tuple[str, str]:
    """A Python file's text, and the encoding that it declares."""
    with open(file, "rb") as stream:
        encoding, _ = tokenize.detect_encoding(stream.readline)
    return Path(file).read_bytes().decode(encoding), encoding


def _cases(splits: Splits) -> list[tuple[Any, ...]]:
    return [
        (split, name, sorted(case.data.items()), case.metric) if isinstance(case, Row) else (split, case)
        for split, named in splits.items()
        for name, case in named.items()
    ]


def _key(source: str, workflow: sp.Task, options: Any, splits: Splits, seed: int, editable: Editable) -> str:
    return key_of(
        (source, workflow.name, workflow.arguments, options, _cases(splits), seed, *editable.paths)
    )[:6]


async def _baseline_files(project: sp.Scope, editable: Editable) -> dict[str, str]:
    found = await editable.read(project)
    if missing := [
        path for path in editable.paths if not any(f"{each}/".startswith(f"{path}/") for each in found)
    ]:
        raise sp.InvalidValue(
            f"There is no text file to edit at {missing[0]}.", hint="Create one; it may be empty."
        )
    return found


async def _fork_if_exists(scope: sp.Scope, branch: str) -> sp.Scope | None:
    with suppress(sp.UnknownRef):
        return await scope.fork(branch)
    return None


async def optimize(
    scope: sp.Scope,
    workflow: sp.Task,
    *,
    train: Data,
    dev: Data,
    test: Data,
    metric: Metric | str = "exact",
    proposer: Proposer | str = "reflective",
    model: str | sp.Model | None = None,
    max_candidates: int = 20,
    max_cost: float | None = None,
    max_seconds: float | None = None,
    timeout: float = 600,
    executor: sp.Executor | None = None,
    seed: int = 0,
    path: str | None = None,
    hide: Sequence[str | os.PathLike[str]] = (),
    on_progress: Callable[[Candidate | Run], None] = lambda _: None,
    files: Sequence[str | os.PathLike[str]] = (),
    models: Sequence[str] = (),
) -> OptimizationReport:
    """Search for a better version of the workflow's file, and write it to `path` in `scope`.

    The splits hold rows, scored by `metric`, or a suite's examples. `model` is the proposer's; the workflow uses the
    scope's. `timeout` bounds each run. No candidate or proposer can read the paths in `hide`. If the same search ran
    on this branch before, it is carried on. `files` are other files, or directories of them, that may be edited, and
    `models` are patterns of the models that a candidate may use besides the baseline's.
    """
    source, options = source_of(workflow)

    editable = Editable.of(scope, files)
    if not source and not editable.paths:
        raise sp.InvalidValue(
            f"{workflow.name} has no source to edit.",
            hint="Name its files, such as CLAUDE.md, in files= or --edit.",
        )

    def load(text: str) -> sp.Task:
        if not source and not text:
            return workflow
        return sp.load_task(text, workflow.name).bind(**workflow.arguments).options(**options)

    budget = checked_budget(max_candidates, max_cost, max_seconds)
    load(source).options(timeout=timeout, model=model)  # Bad source or options are refused before any work.
    splits = as_splits({"train": train, "dev": dev, "test": test}, workflow, chosen_metric(metric))
    propose = PROPOSERS.get(proposer) if isinstance(proposer, str) else proposer
    if not callable(propose):
        raise sp.InvalidValue(
            f"There is no proposer {proposer!r}.",
            hint=f"Give {' or '.join(PROPOSERS)}, or an async function of the evidence.",
        )
    name = f"{scope.name}/{_key(source, workflow, options, splits, seed, editable)}"
    path = path or (workspace.in_project(scope, workflow.file) if workflow.file and source else None)
    async with AsyncExitStack() as exits:
        state_scope = await _fork_if_exists(scope, name)
        if state_scope is None:
            made = await workspace.create(
                scope, name, splits["test"].values(), [os.fspath(each) for each in hide]
            )
            await made.close()
            state_scope = await scope.fork(name)
        exits.push_async_callback(state_scope.discard)
        # `without` gives this fork a first commit of its own, so that candidates cannot read the state's labels.
        project = await state_scope.fork(without=())
        exits.push_async_callback(project.discard)
        state = SearchState(state_scope)
        if not state.candidates:
            state.save(
                Candidate(0, None, source, "The baseline.", files=await _baseline_files(project, editable))
            )
        runner = Runner(
            name, project, splits, state, executor or sp.Executor(), load, timeout, on_progress, exits, models
        )
        stopped = await Search(
            runner, propose, model, workflow.name, budget, seed, on_progress, editable
        ).run()
        best = state.best
        for candidate in (state.candidates[0], best):
            await runner.run(candidate, "test", splits["test"], lambda: True)
        given = {
            "proposer": proposer,
            "metric": metric,
            "seed": seed,
            "timeout": timeout,
            "files": editable.paths,
        }
        recorded = {
            "versions": provenance.versions(),
            "workflow": {**provenance.of_task(workflow), "code": key_of(source)},
            "models": provenance.plain(
                {"workflow": await runner.baseline_models(), "proposer": model, "allowed": models}
            ),
            "settings": provenance.plain({**given, "budget": asdict(budget)}),
            "data": {split: key_of(_cases({split: cases})) for split, cases in splits.items()},
        }
    report = OptimizationReport(
        name,
        (path or os.path.basename(workflow.file) or "workflow.py") if source else "",
        best,
        state.candidates,
        [run for _, run in sorted(state.runs.items())],
        state.usage,
        state.seconds,
        stopped,
        recorded,
    )
    if path is not None and source:
        encoding = _read(workflow.file)[1] if os.path.isfile(workflow.file) else "utf-8"
        await scope.write(path, best.source.encode(encoding, "backslashreplace"))
    await write_all(
        scope,
        {each: text for each, text in best.files.items() if text != state.candidates[0].files.get(each)},
    )
    scope.annotate(optimized={"search": name, "best": best.number, "test": report.test.mean, **recorded})
    return report
