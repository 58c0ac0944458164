"""The findings: those that stand, those that the policy has yet to hear of, and all that there have been."""

from __future__ import annotations

from dataclasses import replace

import shepherd as sp
from shepherd.meta.supervisor import records
from shepherd.meta.supervisor.pool import Crew
from shepherd.meta.supervisor.records import Check, Finding
from shepherd.meta.supervisor.trials import Heads, Moment, Trials
from shepherd.meta.supervisor.worker import Attempt

_DETAIL_CHARACTERS = 20_000


class Board:
    def __init__(self, crew: Crew, trials: Trials, *, live: bool) -> None:
        """Unless it is `live`, nothing is merged before the end."""
        self._live = live
        self.history: list[Finding] = []
        self.fresh = False
        """Whether there is news for the policy."""
        self.era = 0
        """Counts the restarts. A check that began before the last one is about work that is gone."""
        self._crew = crew
        self._trials = trials
        self._conflicts: dict[frozenset[str], tuple[Finding, dict[str, int]]] = {}
        self._contacts: dict[frozenset[str], frozenset[object]] = {}
        """What each pair had in common when it was last tried."""
        self._failure: Finding | None = None
        """Of the merge as a whole."""
        self._untold: list[Finding] = []
        self._moments: list[Moment] = []
        """The steps since the last that was checked."""

    @property
    def blocking(self) -> bool:
        return bool(self._conflicts or self._failure)

    def _heads(self) -> Heads:
        """Leaders come first, so that a change is blamed on who made it, not on who was handed it."""
        live = [each for each in self._crew.attempts if each.status != "crashed"]
        live.sort(key=lambda each: len(each.worker.follows))
        return {each.worker.name: each.head for each in live if each.footprint.paths}

    async def _record(self, finding: Finding) -> None:
        self.history.append(finding)
        self.fresh = True
        await records.found(finding)

    async def add(self, finding: Finding) -> None:
        """One that concerns a single worker, and is told once."""
        self.forget(finding.worker)
        self._untold.append(finding)
        await self._record(finding)

    def forget(self, worker: str) -> None:
        """What the policy has not heard of this worker is out of date."""
        self._untold = [each for each in self._untold if each.worker != worker]

    def take_findings(self) -> list[Finding]:
        standing = [finding for finding, _ in self._conflicts.values()] + [*filter(None, [self._failure])]
        untold, self._untold, self.fresh = self._untold, [], False
        return standing + untold

    async def changed(self, attempt: Attempt) -> None:
        """Try the worker's new files against those of each other worker."""
        if not self._live:
            return
        name = attempt.worker.name
        self._moments.append(Moment(name, self._heads()))
        for other in self._crew.attempts:
            if other is attempt:
                continue
            pair, crashed = frozenset((name, other.worker.name)), "crashed" in (attempt.status, other.status)
            contact = frozenset() if crashed else attempt.footprint.contact(other.footprint)
            if contact == self._contacts.get(pair, frozenset()):
                continue
            self._contacts[pair] = contact
            known, before = self._conflicts.pop(pair, (None, {}))
            if not contact:
                continue
            regions, text = await self._trials.clash({other.worker.name: other.head, name: attempt.head})
            if not regions:
                continue
            sides = {"other": other.worker.name, "other_commit": other.head.id}
            finding = attempt.finding("conflict", text[:_DETAIL_CHARACTERS], paths=list(regions), **sides)
            if known is None or any(count > before.get(path, 0) for path, count in regions.items()):
                await self._record(known := finding)
            self._conflicts[pair] = replace(known, detail=finding.detail, paths=finding.paths), regions

    async def restarted(self, attempt: Attempt) -> None:
        """The worker has other files now, or none that count."""
        name = attempt.worker.name
        self.era, self._failure = self.era + 1, None
        self._moments = [
            Moment(worker, {each: head for each, head in heads.items() if each != name})
            for worker, heads in self._moments
            if worker != name
        ]
        await self.changed(attempt)

    def worth_checking(self) -> bool:
        """Only a merge that is new, clean and of more than one worker's changes can tell more than they can."""
        return bool(self._moments) and not self._conflicts and len(self._moments[-1].heads) > 1

    def unchecked(self) -> list[Moment]:
        return self._moments[-1:] if self._failure else list(self._moments)

    async def checked(self, moments: list[Moment], finding: Finding | None) -> None:
        done = next((n for n, each in enumerate(self._moments) if each is moments[-1]), -1)
        del self._moments[: done + 1]
        if finding is None or self._failure is None or self._failure.kind != finding.kind:
            self._failure = finding
            if finding is not None:
                await self._record(finding)

    async def conclude(self) -> tuple[sp.Commit | None, Check | None]:
        """With every worker at an end: the merge of their work, and its check."""
        done = [each for each in self._crew.attempts if each.status == "done"]
        if not done or self._conflicts:
            return None, None
        heads = {each.worker.name: each.head for each in done}
        last = Moment(self._moments[-1].worker if self._moments else done[-1].worker.name, self._heads())
        moments = [*self.unchecked(), last]
        if misfit := await self._trials.combine(heads):  # Outside the project, say, where no trial looks.
            attempt, paths = self._crew.workers[misfit[0]].attempt, misfit[1].paths
            other = await self._clashing_with(attempt, done[: done.index(attempt)])
            sides = {"other": other.worker.name, "other_commit": other.head.id}
            await self.checked(moments, attempt.finding("conflict", str(misfit[1]), paths=paths, **sides))
            return None, None
        result = self._trials.scratch.head
        check, finding = await self._trials.check(heads, combined=True), None
        if check is not None and not check.passed:
            finding = await self._trials.regression(moments)
            attempt = await self._failing_alone(done)
            finding = finding or attempt.finding("failure", check.output, tests=check.failures)
        await self.checked(moments, finding)
        return result, check

    async def _failing_alone(self, attempts: list[Attempt]) -> Attempt:
        """A follower before its leader: it was the one to bring the two together."""
        for attempt in sorted(attempts, key=lambda each: -len(each.worker.follows)):
            if (check := await self._trials.check({attempt.worker.name: attempt.head})) and not check.passed:
                return attempt
        return attempts[-1]

    async def _clashing_with(self, attempt: Attempt, others: list[Attempt]) -> Attempt:
        for other in others[:-1]:
            if (
                await self._trials.clash({other.worker.name: other.head, attempt.worker.name: attempt.head})
            ).regions:
                return other
        return others[-1]
