"""The supervisor's findings: the unresolved ones, those that the policy has not been told, and their history."""

from __future__ import annotations

from dataclasses import replace

import shepherd as sp
from shepherd.meta.supervisor import records
from shepherd.meta.supervisor.pool import WorkerPool
from shepherd.meta.supervisor.records import Check, Finding
from shepherd.meta.supervisor.trials import Heads, HeadsSnapshot, Trials
from shepherd.meta.supervisor.worker import Attempt

_DETAIL_CHARACTERS = 20_000


class Findings:
    def __init__(self, pool: WorkerPool, trials: Trials, *, live: bool) -> None:
        """With `live`, workers' files are merged on trial as they change. Otherwise that waits for the end."""
        self._live = live
        self.history: list[Finding] = []
        self.fresh = False
        """Whether there is news for the policy."""
        self.generation = 0
        """Counts the restarts. A check that began before the latest restart is about work that is gone."""
        self._pool = pool
        self._trials = trials
        self._conflicts: dict[frozenset[str], tuple[Finding, dict[str, int]]] = {}
        """For each pair of workers in conflict, the finding and the number of conflicting regions in each path."""
        self._overlaps: dict[frozenset[str], frozenset[object]] = {}
        """For each pair of workers, the overlap of their changes at their last trial merge."""
        self._failure: Finding | None = None
        """Why the merge of all workers fails its check, if it does."""
        self._unreported: list[Finding] = []
        self._snapshots: list[HeadsSnapshot] = []
        """The workers' heads after each change since the last check."""

    @property
    def blocking(self) -> bool:
        return bool(self._conflicts or self._failure)

    def _heads(self) -> Heads:
        """The heads that have changes. Leaders come first, so a change is blamed on its author, not on a follower."""
        live = [each for each in self._pool.attempts if each.status != "crashed"]
        live.sort(key=lambda each: len(each.worker.follows))
        return {each.worker.name: each.head for each in live if each.footprint.paths}

    async def _record(self, finding: Finding) -> None:
        self.history.append(finding)
        self.fresh = True
        await records.found(finding)

    async def add(self, finding: Finding) -> None:
        """Add a finding about a single worker. The policy is told of it once."""
        self.forget(finding.worker)
        self._unreported.append(finding)
        await self._record(finding)

    def forget(self, worker: str) -> None:
        """Drop the unreported findings about a worker, which are out of date."""
        self._unreported = [each for each in self._unreported if each.worker != worker]

    def take_findings(self) -> list[Finding]:
        """The unresolved findings and the unreported ones, which count as reported from now on."""
        findings = [finding for finding, _ in self._conflicts.values()]
        if self._failure:
            findings.append(self._failure)
        findings += self._unreported
        self._unreported, self.fresh = [], False
        return findings

    async def changed(self, attempt: Attempt) -> None:
        """Try the worker's new files against those of each other worker."""
        if not self._live:
            return
        name = attempt.worker.name
        self._snapshots.append(HeadsSnapshot(name, self._heads()))
        for other in self._pool.attempts:
            if other is attempt:
                continue
            pair = frozenset((name, other.worker.name))
            crashed = "crashed" in (attempt.status, other.status)
            overlap = frozenset() if crashed else attempt.footprint.overlap(other.footprint)
            if overlap == self._overlaps.get(pair, frozenset()):
                continue
            self._overlaps[pair] = overlap
            known, before = self._conflicts.pop(pair, (None, {}))
            if not overlap:
                continue
            regions, text = await self._trials.conflict({other.worker.name: other.head, name: attempt.head})
            if not regions:
                continue
            sides = {"other": other.worker.name, "other_commit": other.head.id}
            finding = attempt.finding("conflict", text[:_DETAIL_CHARACTERS], paths=list(regions), **sides)
            if known is None or any(count > before.get(path, 0) for path, count in regions.items()):
                known = finding
                await self._record(finding)
            self._conflicts[pair] = replace(known, detail=finding.detail, paths=finding.paths), regions

    async def restarted(self, attempt: Attempt) -> None:
        """Note that a worker has restarted on other files, or has crashed so that its files no longer count."""
        name = attempt.worker.name
        self.generation += 1
        self._failure = None
        self._snapshots = [
            HeadsSnapshot(worker, {each: head for each, head in heads.items() if each != name})
            for worker, heads in self._snapshots
            if worker != name
        ]
        await self.changed(attempt)

    def worth_checking(self) -> bool:
        """Whether there is an unchecked merge that has no conflict and combines the changes of several workers."""
        return bool(self._snapshots) and not self._conflicts and len(self._snapshots[-1].heads) > 1

    def unchecked(self) -> list[HeadsSnapshot]:
        return self._snapshots[-1:] if self._failure else list(self._snapshots)

    async def checked(self, snapshots: list[HeadsSnapshot], finding: Finding | None) -> None:
        done = next((n for n, each in enumerate(self._snapshots) if each is snapshots[-1]), -1)
        del self._snapshots[: done + 1]
        if finding is None or self._failure is None or self._failure.kind != finding.kind:
            self._failure = finding
            if finding is not None:
                await self._record(finding)

    async def conclude(self) -> tuple[sp.Commit | None, Check | None]:
        """Once all workers have ended: the merge of their work, and the result of its check."""
        done = [each for each in self._pool.attempts if each.status == "done"]
        if not done or self._conflicts:
            return None, None
        heads = {each.worker.name: each.head for each in done}
        last = HeadsSnapshot(
            self._snapshots[-1].worker if self._snapshots else done[-1].worker.name, self._heads()
        )
        snapshots = [*self.unchecked(), last]
        if refused := await self._trials.combine(heads):  # Trials miss some, as those outside the project.
            name, conflict = refused
            attempt, paths = self._pool.workers[name].attempt, conflict.paths
            other = await self._conflicting_with(attempt, done[: done.index(attempt)])
            sides = {"other": other.worker.name, "other_commit": other.head.id}
            await self.checked(snapshots, attempt.finding("conflict", str(conflict), paths=paths, **sides))
            return None, None
        result = self._trials.scratch.head
        check, finding = await self._trials.check(heads, combined=True), None
        if check is not None and not check.passed:
            finding = await self._trials.regression(snapshots)
            attempt = await self._failing_alone(done)
            finding = finding or attempt.finding("failure", check.output, tests=check.failures)
        await self.checked(snapshots, finding)
        return result, check

    async def _failing_alone(self, attempts: list[Attempt]) -> Attempt:
        """The attempt whose own files fail the check. Followers are tried first, since they combined the work."""
        for attempt in sorted(attempts, key=lambda each: -len(each.worker.follows)):
            if (check := await self._trials.check({attempt.worker.name: attempt.head})) and not check.passed:
                return attempt
        return attempts[-1]

    async def _conflicting_with(self, attempt: Attempt, others: list[Attempt]) -> Attempt:
        for other in others[:-1]:
            heads = {other.worker.name: other.head, attempt.worker.name: attempt.head}
            if (await self._trials.conflict(heads)).regions:
                return other
        return others[-1]
