"""Running a candidate on examples: by replay of its nearest ancestor's run, if there is one."""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace

import shepherd as sp
from shepherd.meta.cases import NOT_ITS_FAULT, Case, described, for_branch, log_of
from shepherd.meta.concurrency import all_of
from shepherd.meta.optimizer.records import Candidate, Run, Split
from shepherd.meta.optimizer.rows import Splits
from shepherd.meta.optimizer.state import SearchState
from shepherd.meta.transcripts import last_task, model_calls, shortened

MAX_CALLS = 1000
"""A run that makes this many model calls is taken to be looping."""
_EFFECTS = ("model.outcome", "shell.outcome", "tool.outcome")


def _requests(log: Sequence[sp.Commit]) -> list[str]:
    intents = (commit.event for commit in model_calls(log))
    return [f"{each.model} {each.settings}" for each in intents if isinstance(each, sp.events.ModelIntent)]


async def attempt(
    scope: sp.Scope, run: Run, case: Case, workflow: sp.Task, record: sp.Commit | None, known: Collection[str]
) -> Run:
    """Run one example, on whichever node, and score it. `known` holds the models and settings of the record."""
    started, start, error = time.monotonic(), scope.head.index, ""
    with scope.budget(calls=MAX_CALLS) as budget:
        try:
            task = case.task(workflow)
            await (scope.replay(task, reuse=True, of=record) if record else scope.run(task))
        except NOT_ITS_FAULT:
            raise
        except Exception as problem:
            asked = _requests(scope.log(start))[-1:]
            if isinstance(problem, sp.ModelError) and asked and (not run.candidate or asked[0] in known):
                raise  # An outage, as opposed to a model or setting of the candidate's own choosing.
            error = described(problem)
            if isinstance(problem, sp.LimitExceeded):
                error = problem.cause  # Its hint, to resume, does not apply here.
                if "budget" in error and not budget.exceeded:
                    raise  # The caller's budget ran out, which says nothing about the candidate.
    seconds = time.monotonic() - started
    effects = [commit for commit in scope.log(start) if commit.event.kind in _EFFECTS]
    reused = sum(bool(record and each.seq <= record.seq) or "reused" in each.info for each in effects)
    run = replace(run, effects=len(effects), reused=reused, usage=budget.spent, seconds=seconds, error=error)
    try:
        score = await case.verify(scope)
    except NOT_ITS_FAULT:
        raise
    except Exception as problem:
        return replace(run, error=error or f"It could not be scored. {described(problem)}")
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
    _ready: dict[str, tuple[Case, sp.Scope]] = field(default_factory=dict)

    async def run(
        self, candidate: Candidate, split: Split, names: Iterable[str], go_on: Callable[[], bool]
    ) -> dict[str, Run]:
        """Run the examples that have no run yet, for as long as `go_on` is true. Returns old and new runs alike."""
        runs, names, workflow = self.state.runs, list(names), self.load(candidate.source)
        todo = [name for name in names if (candidate.number, name) not in runs]
        waiting = iter(todo)

        async def work() -> None:
            for name in waiting:
                if not go_on():
                    return
                run = await self._run_example(candidate, workflow, split, name)
                self.state.save(run)
                self.on_run(run)

        await all_of(work() for _ in range(min(self.executor.jobs, len(todo))))
        return {name: runs[candidate.number, name] for name in names if (candidate.number, name) in runs}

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
        if cut_short := await log_of(ready, branch):
            branch += "-*"
            if not record or cut_short[-1].seq > record[-1].seq:
                record = last_task(cut_short)  # An interrupted run is replayed, so nothing is paid twice.
        scope = await ready.fork(record[0] if record else None, name=branch)
        try:
            run, limit = Run(candidate.number, split, name, scope.name), case.timeout or self.timeout
            head = record[-1] if record else None
            return await self.executor.run(
                scope, attempt, run, case, workflow.options(timeout=limit), head, known
            )
        finally:
            await scope.close()
