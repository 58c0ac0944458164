"""The supervisor's body: one loop that takes events in order, while checks and the policy run in the background.

It resumes by replay, so it waits only for effects and for its own queue, and never reads a clock of its own.
"""

from __future__ import annotations

import asyncio
import heapq
from collections.abc import Coroutine, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import shepherd as sp
from shepherd.engine.run import current_context
from shepherd.meta.supervisor.findings import Findings
from shepherd.meta.supervisor.policies import Policy, ask_model, by_rules, rules
from shepherd.meta.supervisor.pool import Ended, Stepped, WorkerPool, explained, spent
from shepherd.meta.supervisor.records import (
    Action,
    Check,
    Finding,
    Situation,
    SupervisionReport,
    WorkerReport,
)
from shepherd.meta.supervisor.review import Progress, review
from shepherd.meta.supervisor.trials import HeadsSnapshot, Trials
from shepherd.meta.supervisor.worker import Attempt, own_texts

_SETTLE_SECONDS = 0.25
"""Steps come in bursts. A check waits this long first, so that it covers a whole burst and slows no trial merge."""
_CHECK_COOLDOWN_FACTOR = 2
"""After a check, this many times its duration goes by before the next, so that checks leave the cores to the work."""
_MAX_FAILURES = 3
"""A policy that fails this many times in a row is not asked again. An outage does not count."""
_OUTAGE_SECONDS = 15.0
"""How long after an outage the policy is asked again."""
_REVIEWS_SINCE = 4
"""The version of a recorded task from which there are `review`, retries after an outage and `own_texts`."""


@dataclass(frozen=True)
class Terms:
    """A supervision's configuration. Stores pin this name, in the key and the source text of `supervisor`."""

    check: str | None
    check_timeout: float
    stall: float
    max_restarts: int
    max_calls: int
    max_cost: float | None


@sp.tool(tier="reversible")
async def wait(seconds: float) -> None:
    """A sleep that a replay skips."""
    await asyncio.sleep(seconds)


class _Checked(NamedTuple):
    generation: int
    snapshots: list[HeadsSnapshot]
    finding: Finding | None


class _Decided(NamedTuple):
    actions: list[Action]
    error: str | None
    is_outage: bool = False


class _CooldownOver(NamedTuple):
    """The "check" or the "policy" may run again."""

    what: str


class Supervisor:
    def __init__(self, tasks: Mapping[str, sp.Task], policy: Policy, terms: Terms, base: sp.Commit) -> None:
        self._policy, self._config, self._base = policy, terms, base
        self._events: asyncio.Queue[object] = asyncio.Queue()
        self._background: list[asyncio.Task[None]] = []
        self._is_current = (context := current_context()) is not None and context.version >= _REVIEWS_SINCE
        self._pool = WorkerPool(
            tasks, base, self._spawn, self._events.put_nowait, restates_task=self._is_current
        )
        self._reviews = self._is_current and policy.trial_merges and policy.decide.ref == ask_model.ref
        for name, text in own_texts(tasks).items() if self._is_current else ():
            self._pool.workers[name].purpose = text
        self._busy: dict[str, asyncio.Task[None]] = {}
        """The "check" or "policy" that is running, or in its cooldown."""
        self._actions: list[Action] = []
        self._problems: list[str] = []
        self._deciding = False
        """Whether the policy has been asked, and its answer is still wanted."""
        self._tick_is_due = False
        self._failures = 0
        self._seconds_since_asked = 0.0
        self._began, self._usage_before = sp.now().timestamp(), sp.current().usage

    def _spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        def ended(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self._events.put_nowait(error)

        task = asyncio.create_task(work)
        task.add_done_callback(ended)
        self._background = [each for each in self._background if not each.done()]
        self._background.append(task)
        return task

    async def run(self) -> SupervisionReport:
        here, terms = sp.current(), self._config
        checked: dict[frozenset[str], Check] = {}
        # Background checks have a scratch fork of their own, so that they do not hold up the trial merges.
        scratches = [await here.fork(self._base, name="trial-*") for _ in range(2)]
        self._trials, self._check_trials = (
            Trials(each, self._base, terms.check, terms.check_timeout, checked) for each in scratches
        )
        self._findings = Findings(self._pool, self._trials, live=self._policy.trial_merges)
        try:
            await self._pool.start()
            self._spawn(self._tick())
            while True:
                await self._until_all_end()
                result, check = await self._findings.conclude()
                if not await self._final_decision():
                    break
        finally:
            for task in self._background:
                task.cancel()
        await asyncio.gather(*self._background, return_exceptions=True)
        for scratch in scratches:
            await scratch.discard()
        return await self._finish(result, check)

    def _is_anyone_running(self) -> bool:
        return any(attempt.status == "running" for attempt in self._pool.attempts)

    async def _until_all_end(self) -> None:
        while self._is_anyone_running():
            self._start_background_work()
            await self._handle(await self._events.get())
        if not (self._deciding and self._findings.blocking):
            self._cancel("policy")
        self._cancel("check")
        while self._deciding:
            await self._handle(await self._events.get())
        if self._is_anyone_running():
            await self._until_all_end()

    def _cancel(self, what: str) -> None:
        if (task := self._busy.pop(what, None)) is not None:
            task.cancel()
        if what == "policy":
            self._deciding = False

    async def _handle(self, event: object) -> None:
        match event:
            case Stepped(attempt, commit) if attempt is attempt.worker.attempt:
                await self._stepped(attempt, commit)
            case Ended(attempt, error) if attempt is attempt.worker.attempt:
                await self._ended(attempt, error)
            case _Checked(generation, snapshots, finding) if generation == self._findings.generation:
                await self._findings.checked(snapshots, finding)
            case _Decided() if self._deciding:
                self._deciding = False
                await self._enact(event)
            case _CooldownOver(what):
                self._busy.pop(what, None)
            case float(seconds):
                await self._time_passed(seconds)
            case BaseException():
                raise event

    async def _stepped(self, attempt: Attempt, commit: sp.Commit) -> None:
        if commit.index <= attempt.head.index:
            return
        if commit.tree != attempt.head.tree:
            await self._catch_up()
            return
        for each in attempt.scope.log(attempt.head.index + 1)[: commit.index - attempt.head.index]:
            await self._take(attempt, each)

    async def _catch_up(self) -> None:
        """Take in every worker's new steps in the order in which they happened, not that of the queue."""
        running = (attempt for attempt in self._pool.attempts if attempt.status == "running")
        logs = [
            [(attempt, each) for each in attempt.scope.log(attempt.head.index + 1)] for attempt in running
        ]
        for attempt, commit in heapq.merge(*logs, key=lambda step: step[1].time):
            await self._take(attempt, commit)

    async def _take(self, attempt: Attempt, commit: sp.Commit) -> None:
        if attempt.take(commit):
            await self._findings.changed(attempt)
        if trouble := attempt.trouble():
            await self._findings.add(trouble)

    async def _ended(self, attempt: Attempt, error: str | None) -> None:
        assert attempt.watching is not None
        attempt.watching.cancel()
        await self._catch_up()
        log = attempt.scope.log()
        attempt.status, attempt.error = "crashed" if error else "done", error
        end = max((commit.index for commit in log if commit.event.kind != "inject"), default=0)
        late = [
            event.text for commit in log[end + 1 :] if isinstance(event := commit.event, sp.events.Injected)
        ]
        if late and not error:  # These notes arrived as the worker finished, so it has not read them.
            await self._pool.reopen(attempt.worker, late)
        elif error:
            await self._findings.restarted(attempt)
            await self._findings.add(attempt.finding("crash", error))
        if self._findings.blocking:
            self._findings.fresh = True

    async def _tick(self) -> None:
        period = float(min(self._policy.tick or self._config.stall, self._config.stall / 4))
        while True:
            await wait(period)
            self._events.put_nowait(period)

    async def _time_passed(self, seconds: float) -> None:
        self._seconds_since_asked += seconds
        tick = self._policy.tick
        if tick is not None and self._seconds_since_asked >= tick * 0.999:  # The sum may be rounded down.
            self._tick_is_due = True
        for attempt in self._pool.attempts:
            if attempt.status == "running" and (stall := attempt.stalled(seconds, self._config.stall)):
                await self._findings.add(stall)

    def _start_background_work(self) -> None:
        if not self._events.empty():
            return
        if "check" not in self._busy and self._config.check and self._findings.worth_checking():
            self._busy["check"] = self._spawn(self._check())
        wanted = self._tick_is_due or (self._findings.fresh and self._policy.trial_merges)
        if "policy" not in self._busy and wanted and (decide := self._decider(final=False)):
            self._deciding = True
            self._busy["policy"] = self._spawn(self._consult(decide, self._situation()))

    async def _check(self) -> None:
        await wait(_SETTLE_SECONDS)
        began, generation, snapshots = sp.now(), self._findings.generation, self._findings.unchecked()
        if self._findings.worth_checking():
            self._events.put_nowait(
                _Checked(generation, snapshots, await self._check_trials.regression(snapshots))
            )
        await wait(_CHECK_COOLDOWN_FACTOR * (sp.now() - began).total_seconds())
        self._events.put_nowait(_CooldownOver("check"))

    def _situation(self) -> Situation:
        """What the policy is told. This restarts the time to its next tick."""
        self._tick_is_due, self._seconds_since_asked = False, 0
        now = sp.now().timestamp()
        findings = self._findings.take_findings() if self._policy.trial_merges else []
        return Situation([attempt.summary(now) for attempt in self._pool.attempts], findings)

    def _own_usage(self) -> sp.Usage:
        now, before = sp.current().usage, self._usage_before
        cost = None if now.cost is None else now.cost - (before.cost or 0)
        return sp.Usage(now.total_tokens - before.total_tokens, calls=now.calls - before.calls, cost=cost)

    def _decider(self, *, final: bool) -> sp.Task | None:
        """The policy's task. Once it has failed too often or spent its budget, only `rules` is asked, at the end."""
        if self._failures < _MAX_FAILURES:
            usage, terms = self._own_usage(), self._config
            if usage.calls < terms.max_calls and (
                terms.max_cost is None or (usage.cost or 0) < terms.max_cost
            ):
                return self._policy.decide
            self._failures = _MAX_FAILURES
            self._problems.append(f"The supervisor's budget was used up after {usage.calls} model calls.")
        return rules if final else None

    async def _decide(self, decide: sp.Task, situation: Situation) -> _Decided:
        if self._reviews and decide is not rules:
            progress = {each.worker.name: Progress.of(each.scope.turns()) for each in self._pool.attempts}
            decide = review.bind(progress=progress).options(**decide.settings)
        try:
            actions = await decide(situation)
        except Exception as error:
            is_outage = isinstance(error, sp.ModelError) and not error.is_rejection
            return _Decided([], explained(error), is_outage and self._is_current)
        if isinstance(actions, list) and all(isinstance(each, Action) for each in actions):
            return _Decided(actions, None)
        return _Decided([], "its task has to be declared as returning list[Action]")

    async def _consult(self, decide: sp.Task, situation: Situation) -> None:
        self._events.put_nowait(decided := await self._decide(decide, situation))
        if seconds := max(self._policy.cooldown, _OUTAGE_SECONDS if decided.is_outage else 0):
            await wait(seconds)
        self._events.put_nowait(_CooldownOver("policy"))

    async def _enact(self, decided: _Decided) -> bool:
        """Take the policy's actions. Returns False if it failed, or gave only actions that cannot be taken."""
        actions, error, is_outage = decided
        if error is not None:
            problem = f"The supervising policy failed, and the workers carried on: {error}"
            if not (is_outage and problem in self._problems):
                self._problems.append(problem)
        if is_outage:
            self._tick_is_due = True
            return False
        taken: set[str] = set()
        for action in actions:
            objection = self._pool.objection(action, self._config.max_restarts)
            if objection is None and action.worker in taken:
                objection = "that worker had one already"
            problem = f"The policy's {action.kind} was not taken: {objection}."
            if objection is None:
                taken.add(action.worker)
                await self._act(replace(action, reason=action.reason or action.message or "none given"))
            elif problem not in self._problems:
                self._problems.append(problem)
        is_usable = error is None and (bool(taken) or not actions)
        if self._failures < _MAX_FAILURES:
            self._failures = 0 if is_usable else self._failures + 1
        return is_usable

    async def _act(self, action: Action) -> None:
        self._actions.append(action)
        worker = self._pool.workers[action.worker]
        revived = worker.attempt.status == "crashed"
        abandons = action.kind == "discard" or (
            action.kind == "handoff" and action.source not in (None, worker.name)
        )
        if abandons:  # Effects are compensated only once no branch includes them, not even a scratch fork.
            self._cancel("check")
            for trials in (self._trials, self._check_trials):
                await trials.scratch.revert(self._base)
        self._findings.forget(worker.name)
        await self._pool.take(action)
        if abandons or revived:
            await self._findings.restarted(worker.attempt)

    async def _final_decision(self) -> bool:
        """Once all workers have ended, let the policy act on the open findings. Returns whether any restarted."""
        self._cancel("policy")
        if self._policy.trial_merges and (self._findings.blocking or self._findings.fresh):
            situation, decide = self._situation(), self._decider(final=True) or rules
            is_usable = await self._enact(await self._decide(decide, situation))
            gave_up = self._reviews and not self._is_anyone_running() and bool(by_rules(situation))
            if (gave_up or not is_usable) and decide is not rules:
                self._problems.append("Rules decided in the policy's place at the end.")
                await self._enact(await self._decide(rules, situation))
        return self._is_anyone_running()

    async def _finish(self, result: sp.Commit | None, check: Check | None) -> SupervisionReport:
        here, usage = sp.current(), self._pool.usage
        merged, unmerged = False, None
        self._problems += [
            f"Not merged, for a {finding}"
            for finding in self._findings.take_findings()
            if finding.other or finding.kind == "failure"
        ]
        if result is not None and not self._findings.blocking:
            try:
                await here.merge(result)
                merged = True
            except sp.MergeConflict as conflict:
                self._problems.append(
                    f"Not merged, as the scope changed meanwhile in {', '.join(conflict.paths)}."
                )
        if result is not None and not merged:
            unmerged = (await here.fork(result, name="unmerged-*")).name
        workers = {}
        for attempt in self._pool.attempts:
            usage += spent(attempt, attempt.scope.log())
            worker = attempt.worker
            workers[worker.name] = WorkerReport(
                attempt.status, attempt.branch, attempt.head.id, attempt.error, worker.abandoned
            )
            if attempt.error:
                self._problems.append(f"{worker.name} crashed, so its work is left out: {attempt.error}")
        own = self._own_usage()
        usage += own
        seconds = sp.now().timestamp() - self._began
        for attempt in self._pool.attempts:
            await attempt.scope.close()
        return SupervisionReport(
            merged=merged,
            check=check,
            actions=self._actions,
            findings=self._findings.history,
            problems=self._problems,
            workers=workers,
            unmerged=unmerged,
            cost=usage.cost,
            supervisor_cost=own.cost,
            tokens=usage.total_tokens,
            seconds=seconds,
        )


@sp.task
async def supervisor(
    workers: dict[str, sp.Task], policy: Policy, terms: Terms, key: str
) -> SupervisionReport:
    origin = await sp.current().fork(name="trial-*")
    base = origin.head
    await origin.discard()
    return await Supervisor(workers, policy, terms, base).run()
