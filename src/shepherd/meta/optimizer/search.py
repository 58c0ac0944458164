"""The loop: propose an edit, try it on the examples that it names, and promote it on dev if it passes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean
from typing import Any

import shepherd as sp
from shepherd.meta.optimizer import gate
from shepherd.meta.optimizer.evidence import Evidence, Proposer
from shepherd.meta.optimizer.ledger import Ledger
from shepherd.meta.optimizer.records import Candidate, Edit, Run, Split
from shepherd.meta.optimizer.runner import Runner
from shepherd.meta.validation import check_count


@dataclass(frozen=True)
class Budget:
    candidates: int
    cost: float | None
    seconds: float | None

    def spent(self, ledger: Ledger) -> str:
        """Which of cost and time has run out, if one has."""
        if self.seconds is not None and ledger.seconds >= self.seconds:
            return "time"
        if self.cost is None:
            return ""
        if (usage := ledger.usage).total_tokens and usage.cost is None:
            raise sp.LimitExceeded(
                "A budget in dollars cannot be kept: the model has no known price.",
                hint="Limit candidates or time.",
            )
        return "cost" if (usage.cost or 0) >= self.cost else ""


class _Spent(Exception):
    pass


@dataclass
class Search:
    runner: Runner
    proposer: Proposer
    model: str | sp.Model | None
    task: str
    budget: Budget
    seed: int
    on_candidate: Callable[[Candidate], None]

    @property
    def _ledger(self) -> Ledger:
        return self.runner.ledger

    async def run(self) -> str:
        """Gives what ended the search. The ledger has to hold the baseline."""
        ledger = self._ledger
        try:
            if ledger.candidates[0].status == "unfinished":
                await self._baseline(ledger.candidates[0])
            while (
                ledger.candidates[-1].status == "unfinished"
                or len(ledger.candidates) <= self.budget.candidates
            ):
                if ledger.candidates[-1].status != "unfinished" and not await self._propose():
                    return "proposer"
                if (candidate := ledger.candidates[-1]).status == "unfinished":
                    await self._judge(candidate)
        except _Spent:
            if ledger.candidates[0].status == "unfinished":
                raise sp.LimitExceeded(
                    f"The budget of {self.budget.spent(ledger)} ran out before the baseline was scored.",
                    hint="Run this again with a larger one: nothing is done twice.",
                ) from None
            return self.budget.spent(ledger)
        return "candidates"

    async def _runs(
        self, candidate: Candidate, split: Split, names: Iterable[str] | None = None
    ) -> dict[str, Run]:
        wanted = list(self.runner.splits[split] if names is None else names)
        runs = await self.runner.run(candidate, split, wanted, lambda: not self.budget.spent(self._ledger))
        if len(runs) < len(wanted):
            raise _Spent
        return runs

    def _settle(self, candidate: Candidate, **changes: Any) -> None:
        self._ledger.save(candidate := replace(candidate, seconds=self._ledger.seconds, **changes))
        self.on_candidate(candidate)

    async def _promote(self, candidate: Candidate) -> None:
        dev = await self._runs(candidate, "dev")
        self._settle(candidate, status="promoted", dev=fmean(run.score for run in dev.values()))

    async def _baseline(self, baseline: Candidate) -> None:
        names = list(self.runner.splits["train"])
        first = await self._runs(baseline, "train", names[: gate.MOST])
        if all(run.error and not run.score for run in first.values()):
            self._ledger.forget(first.values())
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
        ledger, number = self._ledger, len(self._ledger.candidates)
        await self._runs(ledger.best, "train")
        if self.budget.spent(ledger):
            raise _Spent
        runs: dict[int, dict[str, Run]] = {each.number: {} for each in ledger.candidates}
        for name in self.runner.splits["train"]:
            for candidate, own in runs.items():
                if run := ledger.runs.get((candidate, name)):
                    own[name] = run
        desk = await self.runner.workspace.fork(
            name=f"{self.runner.name}/{number}/proposal-*", model=self.model
        )
        random, start, problem = Random(f"{self.seed}/{number}"), desk.head, ""
        try:
            with desk.budget(calls=2**62) as budget:
                edit = await self.proposer(
                    Evidence(tuple(ledger.candidates), ledger.best, runs, self.task, desk, random)
                )
        except (sp.LimitExceeded, sp.InvalidValue) as error:
            if desk.head == start:  # No agent of its own failed, so the proposer itself has to be mended.
                raise
            edit, problem = Edit(ledger.best.number, ledger.best.source, ""), f"The proposer failed. {error}"
        finally:
            await (desk.discard() if desk.head == start else desk.close())
        if edit is None:
            return False
        if not isinstance(edit, Edit):
            raise sp.InvalidValue(
                f"The proposer gave {edit!r:.80}.", hint="Return an Edit, or None to end the search."
            )
        parent = edit.parent if edit.parent in range(number) else None
        made = Candidate(number, parent, edit.source, edit.hypothesis, usage=budget.spent)
        if problem := problem or self._flaw(edit):
            self._settle(made, status="failed", reason=problem)
            return True
        nearest = (
            self.runner.nearest(ledger.candidates[edit.parent], n) for n in self.runner.splits["train"]
        )
        scores = {run.example: run.score for run in nearest if run}
        fix, guard = gate.named_sets(edit.fix, edit.guard, scores, random)
        ledger.save(replace(made, fix=fix, guard=guard))
        return True

    def _flaw(self, edit: Edit) -> str:
        candidates = self._ledger.candidates
        if edit.parent not in [each.number for each in candidates if each.status == "promoted"]:
            return f"Its parent, {edit.parent}, is not a promoted candidate."
        if unknown := [n for n in (*edit.fix, *edit.guard) if n not in self.runner.splits["train"]]:
            return f"{unknown[0]!r:.60} is not a training example."
        if edit.source == candidates[edit.parent].source:
            return "It changes nothing."
        try:
            self.runner.load(edit.source)
        except sp.InvalidValue as error:
            return str(error)
        return ""

    async def _judge(self, candidate: Candidate) -> None:
        assert candidate.parent is not None
        names = (*candidate.fix, *candidate.guard)
        before = await self._runs(self._ledger.candidates[candidate.parent], "train", names)

        def crash() -> Run | None:
            own = (self._ledger.runs.get((candidate.number, name)) for name in names)
            return next(
                (r for r in own if r and r.error and not r.score and not before[r.example].error), None
            )

        after = await self.runner.run(
            candidate, "train", names, lambda: not crash() and not self.budget.spent(self._ledger)
        )
        if crashed := crash():
            self._settle(candidate, status="failed", reason=f"On {crashed.example}: {crashed.error}")
        elif len(after) < len(names):
            raise _Spent
        elif reason := gate.objection(candidate.fix, before, after):
            self._settle(candidate, status="rejected", reason=reason)
        else:
            await self._promote(candidate)


def checked_budget(candidates: int, cost: float | None, seconds: float | None) -> Budget:
    check_count("max_candidates", candidates, 0)
    for name, value in (("max_cost", cost), ("max_seconds", seconds)):
        if value is not None and not (isinstance(value, int | float) and 0 < value <= math.inf):
            raise sp.InvalidValue(f"{name} cannot be {value!r}.", hint="Give a positive number.")
    return Budget(candidates, cost, seconds)
