"""Running a candidate on examples: by replay of its nearest ancestor's run, if there is one."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AsyncExitStack, nullcontext
from dataclasses import dataclass, field, replace

import shepherd as sp
from shepherd.meta.cases import Case, described, for_branch, log_of
from shepherd.meta.concurrency import all_of
from shepherd.meta.mishaps import NOT_ITS_FAULT, CutShort, Unscorable, mishap_in
from shepherd.meta.optimizer.files import write_all
from shepherd.meta.optimizer.guard import ModelGuard, default_model
from shepherd.meta.optimizer.records import Candidate, Run, Split
from shepherd.meta.optimizer.rows import Splits
from shepherd.meta.optimizer.state import SearchState
from shepherd.meta.scratch import scratch_fork
from shepherd.meta.transcripts import last_task, model_intents, shortened
from shepherd.meta.validation import key_of

MAX_CALLS = 1000
"""A run that makes this many model calls is taken to be looping."""
_EFFECTS = ("model.outcome", "shell.outcome", "tool.outcome")
_BAD_RESULT = (ValueError, TypeError, KeyError, IndexError, AttributeError, ArithmeticError, AssertionError)
"""What a metric raises when the result is not of the form that it expects. That is the candidate's fault."""
_AGAIN = "Mend the cause, and run this again: nothing finished is done twice."


class UnscorableRun(Unscorable):
    """The verifier or the metric could not do its work on this example."""

    candidate, example = 0, ""


def _requests(log: Sequence[sp.Commit]) -> list[str]:
    return [f"{each.model} {each.settings}" for each in model_intents(log)]


async def attempt(
    scope: sp.Scope,
    run: Run,
    case: Case,
    workflow: sp.Task,
    record: sp.Commit | None,
    known: Collection[str],
    guard: ModelGuard | None,
) -> Run:
    """Run one example, on whichever node, and score it. `known` holds the models and settings of the record."""
    started, start, error = time.monotonic(), scope.head.index, ""
    with (
        scope.budget(calls=MAX_CALLS) as budget,
        scope.intercept(guard, name="models") if guard else nullcontext(),
    ):
        try:
            task = case.task(workflow)
            await (scope.replay(task, reuse=True, of=record) if record else scope.run(task))
        except NOT_ITS_FAULT:
            raise
        except Exception as problem:
            asked = _requests(scope.log(start))[-1:]
            is_usual = bool(asked) and (not run.candidate or asked[0] in known)
            if isinstance(problem, sp.ModelError) and (is_usual or problem.is_rejection is False):
                raise  # An outage, as opposed to a model or setting of the candidate's own choosing.
            error = described(problem)
            if isinstance(problem, sp.LimitExceeded):
                error = problem.cause  # Its hint, to resume, does not apply here.
                if "budget" in error and not budget.exceeded:
                    raise  # The caller's budget ran out, which says nothing about the candidate.
    seconds = time.monotonic() - started
    if mishap := mishap_in(scope.log(start)):
        raise Unscorable(
            f"{run.branch} went on after a failure that was not its own ({mishap}).", hint=_AGAIN
        )
    effects = [commit for commit in scope.log(start) if commit.event.kind in _EFFECTS]
    reused = sum(bool(record and each.seq <= record.seq) or "reused" in each.info for each in effects)
    run = replace(run, effects=len(effects), reused=reused, usage=budget.spent, seconds=seconds, error=error)
    try:
        score = await case.verify(scope)
    except (*NOT_ITS_FAULT, sp.ModelError, CutShort):
        raise
    except _BAD_RESULT as problem:
        return replace(run, error=error or f"It could not be scored. {described(problem)}")
    except Exception as problem:
        unscorable = UnscorableRun(f"{run.branch} could not be scored. {described(problem)}\n", hint=_AGAIN)
        unscorable.candidate, unscorable.example = run.candidate, run.example
        raise unscorable from problem
    return replace(run, score=score.reward, feedback=shortened(score.output, 2000))


@dataclass
class Runner:
    name: str
    workspace: sp.Scope
    splits: Splits
    state: SearchState
    executor: sp.Executor
    load: Callable[[str], sp.Task]
    """Makes the workflow from a candidate's source."""
    timeout: float
    on_run: Callable[[Run], None]
    exits: AsyncExitStack
    models: Sequence[str]
    """The models that a candidate may use besides the baseline's."""
    _ready: dict[str, tuple[Case, sp.Scope]] = field(default_factory=dict)
    _edited: dict[tuple[str, str], sp.Scope] = field(default_factory=dict)
    _guard: ModelGuard | None = None
    _preparing: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def run(
        self, candidate: Candidate, split: Split, names: Iterable[str], go_on: Callable[[], bool]
    ) -> dict[str, Run]:
        """Run the examples that have no run yet, for as long as `go_on` is true. Returns old and new runs alike."""
        runs, names, workflow = self.state.runs, list(names), self.load(candidate.source)
        todo = [name for name in names if (candidate.number, name) not in runs]
        waiting = iter(todo)
        if todo and candidate.number and self._guard is None:
            self._guard = ModelGuard((*await self.baseline_models(), *self.models))

        async def work() -> None:
            for name in waiting:
                if not go_on():
                    return
                run = await self._run_example(candidate, workflow, split, name)
                self.state.save(run)
                self.on_run(run)

        await all_of(work() for _ in range(min(self.executor.jobs, len(todo))))
        return {name: runs[candidate.number, name] for name in names if (candidate.number, name) in runs}

    async def baseline_models(self) -> list[str]:
        """Those that its training runs called, or if they called none, the scope's."""
        runs = [run for run in self.state.runs.values() if (run.candidate, run.split) == (0, "train")]
        logs = [last_task(await log_of(self.workspace, run.branch)) for run in runs]
        names = {intent.model for log in logs for intent in model_intents(log)}
        return sorted(names or [await default_model(self.workspace)])

    async def _with_files(self, ready: sp.Scope, files: Mapping[str, str]) -> sp.Scope:
        """Examples that start alike share one fork for each version of the files."""
        async with self._preparing:
            if (key := (ready.name, key_of(sorted(files.items())))) not in self._edited:
                self._edited[key] = await self.exits.enter_async_context(scratch_fork(ready))
                await write_all(self._edited[key], files)
        return self._edited[key]

    def nearest(self, candidate: Candidate, name: str) -> Run | None:
        """The candidate's own run of an example, or else that of its nearest ancestor that has one."""
        while (candidate.number, name) not in self.state.runs and candidate.parent is not None:
            candidate = self.state.candidates[candidate.parent]
        return self.state.runs.get((candidate.number, name))

    async def _run_example(self, candidate: Candidate, workflow: sp.Task, split: Split, name: str) -> Run:
        if name not in self._ready:
            preparing = self.splits[split][name].prepared(self.workspace)
            self._ready[name] = await self.exits.enter_async_context(preparing)
        case, ready = self._ready[name]
        branch = f"{self.name}/{candidate.number}/{split}/{for_branch(name)}"
        earlier = self.nearest(candidate, name)
        record = last_task(await log_of(ready, earlier.branch)) if earlier else []
        known = set(_requests(record))
        if earlier and self.state.candidates[earlier.candidate].files != candidate.files:
            record = []  # Any step may have read the files.
        if candidate.files:
            ready = await self._with_files(ready, candidate.files)
        if cut_short := await log_of(ready, branch):
            branch += "-*"
            if (not record or cut_short[-1].seq > record[-1].seq) and not mishap_in(last_task(cut_short)):
                record = last_task(cut_short)  # An interrupted run is replayed, so nothing is paid twice.
        scope = await ready.fork(record[0] if record else None, name=branch)
        try:
            run, limit = Run(candidate.number, split, name, scope.name), case.timeout or self.timeout
            head = record[-1] if record else None
            task, guard = workflow.options(timeout=limit), self._guard if candidate.number else None
            return await self.executor.run(scope, attempt, run, case, task, head, known, guard)
        finally:
            await scope.close()
