"""The loop: propose an edit, try it on the examples that it names, and promote it on dev if it passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean
from typing import Any

import shepherd as sp
from shepherd.meta.mishaps import NOT_ITS_FAULT
from shepherd.meta.optimizer import gate
from shepherd.meta.optimizer.evidence import Evidence, Proposer
from shepherd.meta.optimizer.files import Editable
from shepherd.meta.optimizer.records import Candidate, Edit, Run, Split
from shepherd.meta.optimizer.runner import Runner, UnscorableRun
from shepherd.meta.optimizer.state import SearchState
from shepherd.meta.validation import check_count


@dataclass(frozen=True)
class SearchBudget:
    candidates: int
    cost: float | None
    seconds: float | None

    def spent(self, state: SearchState) -> str:
        """Which limit has been reached: "time" or "cost", or "" if neither has."""
        if self.seconds is not None and state.seconds >= self.seconds:
            return "time"
        if self.cost is None:
            return ""
        usage = state.usage
        if usage.total_tokens and usage.cost is None:
            raise sp.LimitExceeded(
                "A budget in dollars cannot be kept: the model has no known price.",
                hint="Limit candidates or time.",
            )
        return "cost" if (usage.cost or 0) >= self.cost else ""


class _BudgetSpent(Exception):
    """Ends the search from wherever the budget runs out."""


@dataclass
class Search:
    runner: Runner
    proposer: Proposer
    model: str | sp.Model | None
    task: str
    budget: SearchBudget
    seed: int
    on_candidate: Callable[[Candidate], None]
    editable: Editable

    @property
    def _state(self) -> SearchState:
        return self.runner.state

    async def run(self) -> str:
        """Search until something ends it, and return what did. The state has to hold the baseline."""
        state = self._state
        try:
            if state.candidates[0].status == "unfinished":
                await self._baseline(state.candidates[0])
            while (
                state.candidates[-1].status == "unfinished" or len(state.candidates) <= self.budget.candidates
            ):
                if state.candidates[-1].status != "unfinished" and not await self._propose():
                    await self._second_look()
                    return "proposer"
                if (candidate := state.candidates[-1]).status == "unfinished":
                    await self._judge_twice(candidate)
            await self._second_look()
        except _BudgetSpent:
            if state.candidates[0].status == "unfinished":
                raise sp.LimitExceeded(
                    f"The budget of {self.budget.spent(state)} ran out before the baseline was scored.",
                    hint="Run this again with a larger one: nothing is done twice.",
                ) from None
            return self.budget.spent(state)
        return "candidates"

    async def _runs(
        self, candidate: Candidate, split: Split, names: Iterable[str] | None = None
    ) -> dict[str, Run]:
        wanted = list(self.runner.splits[split] if names is None else names)
        runs = await self.runner.run(candidate, split, wanted, lambda: not self.budget.spent(self._state))
        if len(runs) < len(wanted):
            raise _BudgetSpent
        return runs

    def _settle(self, candidate: Candidate, **changes: Any) -> None:
        candidate = replace(candidate, seconds=self._state.seconds, **changes)
        self._state.save(candidate)
        self.on_candidate(candidate)

    async def _promote(self, candidate: Candidate) -> None:
        dev = await self._runs(candidate, "dev")
        self._settle(candidate, status="promoted", dev=fmean(run.score for run in dev.values()))

    async def _baseline(self, baseline: Candidate) -> None:
        names = list(self.runner.splits["train"])
        first = await self._runs(baseline, "train", names[: gate.MOST])
        if all(run.error and not run.score for run in first.values()):
            self._state.forget(first.values())
            run = first[names[0]]
            raise sp.ShepherdError(
                f"The workflow fails on each of its first {len(first)} examples. {run.error}\nCorrect it, or its "
                f"metric; its run is {run.branch}. It runs in a sandbox, which has this Python's packages and the "
                "project as it was when the search began.",
                hint="To take in later changes, start on a new branch.",
            )
        await self._runs(baseline, "train")
        await self._promote(baseline)

    async def _propose(self) -> bool:
        """Add the proposer's next edit as a candidate. Returns False if it has none."""
        state, number = self._state, len(self._state.candidates)
        await self._runs(state.best, "train")
        if self.budget.spent(state):
            raise _BudgetSpent
        runs: dict[int, dict[str, Run]] = {each.number: {} for each in state.candidates}
        for name in self.runner.splits["train"]:
            for candidate, own in runs.items():
                if run := state.runs.get((candidate, name)):
                    own[name] = run
        scope = await self.runner.workspace.fork(
            name=f"{self.runner.name}/{number}/proposal-*", model=self.model
        )
        random, start, problem = Random(f"{self.seed}/{number}"), scope.head, ""
        try:
            with scope.budget(calls=2**62) as budget:  # This budget only counts what is spent.
                known = (tuple(state.candidates), state.best, runs, self.task)
                edit = await self.proposer(Evidence(*known, scope, random, self.editable, self._flaw))
        except (*NOT_ITS_FAULT, sp.ModelError):
            raise
        except sp.ShepherdError as error:  # A limit, a refusal or no valid result. The next proposal is told.
            if scope.head == start:  # The proposer ran no agent, so the fault is in its own code.
                raise
            edit, problem = Edit(state.best.number, state.best.source, ""), f"The proposer failed. {error}"
        finally:
            await (scope.discard() if scope.head == start else scope.close())
        if edit is None:
            return False
        if not isinstance(edit, Edit):
            raise sp.InvalidValue(
                f"The proposer gave {edit!r:.80}.", hint="Return an Edit, or None to end the search."
            )
        parent = edit.parent if edit.parent in range(number) else None
        files = {**state.candidates[parent or 0].files, **edit.files}
        made = Candidate(number, parent, edit.source, edit.hypothesis, usage=budget.spent, files=files)
        problem = problem or self._flaw(edit)
        if problem:
            self._settle(made, status="failed", reason=problem)
            return True
        nearest = (self.runner.nearest(state.candidates[edit.parent], n) for n in self.runner.splits["train"])
        scores = {run.example: run.score for run in nearest if run}
        fix, guard = gate.aimed(*gate.named_sets(edit.fix, edit.guard, scores, random), scores)
        state.save(replace(made, fix=fix, guard=guard))
        return True

    def _flaw(self, edit: Edit) -> str:
        candidates = self._state.candidates
        if edit.parent not in [each.number for each in candidates if each.status == "promoted"]:
            return f"Its parent, {edit.parent}, is not a promoted candidate."
        if unknown := [n for n in (*edit.fix, *edit.guard) if n not in self.runner.splits["train"]]:
            return f"{unknown[0]!r:.60} is not a training example."
        if others := [path for path in edit.files if not self.editable.allows(path)]:
            return f"{others[0]!r:.80} is not among the files that may be edited."
        parent = candidates[edit.parent]
        if edit.source == parent.source and edit.files.items() <= parent.files.items():
            return "It changes nothing."
        try:
            self.runner.load(edit.source)
        except sp.InvalidValue as error:
            return str(error)
        return ""

    async def _second_look(self) -> None:
        """If no edit has passed the gate, let dev judge the one that gained most and did no harm."""
        state = self._state
        if any(each.status == "promoted" for each in state.candidates[1:]):
            return

        def gain(candidate: Candidate) -> float:
            names = (*candidate.fix, *candidate.guard)
            before, after = ({name: state.runs[n, name] for name in names} for n in (0, candidate.number))
            return gate.harmless_gain(before, after)

        nearest = max(
            (each for each in state.candidates if each.status == "rejected"), key=gain, default=None
        )
        if nearest is not None and gain(nearest) > 0:
            await self._promote(replace(nearest, reason=f"{nearest.reason} No edit did better."))

    async def _judge_twice(self, candidate: Candidate) -> None:
        """A run with no score stops the search. If that comes again when it is carried on, the candidate caused it."""
        try:
            await self._judge(replace(candidate, reason=""))
        except UnscorableRun as error:
            reason = f"On {error.example}, it could not be scored."
            if error.candidate != candidate.number:
                raise
            if candidate.reason != reason:
                self._state.save(replace(candidate, reason=reason))
                raise
            self._settle(candidate, status="failed", reason=f"{reason} {error.cause}")

    async def _judge(self, candidate: Candidate) -> None:
        assert candidate.parent is not None
        names = (*candidate.fix, *candidate.guard)
        before = await self._runs(self._state.candidates[candidate.parent], "train", names)

        def crash() -> Run | None:
            """The first run that failed outright on an example that the parent ran without an error."""
            for name in names:
                run = self._state.runs.get((candidate.number, name))
                if run and run.error and not run.score and not before[name].error:
                    return run
            return None

        after = await self.runner.run(
            candidate, "train", names, lambda: not crash() and not self.budget.spent(self._state)
        )
        if crashed := crash():
            self._settle(candidate, status="failed", reason=f"On {crashed.example}: {crashed.error}")
        elif len(after) < len(names):
            raise _BudgetSpent
        elif reason := gate.objection(candidate.fix, before, after):
            self._settle(candidate, status="rejected", reason=reason)
        else:
            await self._promote(candidate)


def checked_budget(candidates: int, cost: float | None, seconds: float | None) -> SearchBudget:
    check_count("max_candidates", candidates, 0)
    for name, value in (("max_cost", cost), ("max_seconds", seconds)):
        if value is not None and not (isinstance(value, int | float) and 0 < value <= math.inf):
            raise sp.InvalidValue(f"{name} cannot be {value!r}.", hint="Give a positive number.")
    return SearchBudget(candidates, cost, seconds)
