"""One top-level task or effect on a branch: the machine that records, replays and delivers its effects."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Mapping, Sequence
from contextlib import asynccontextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

from shepherd.engine import failures
from shepherd.engine.journal import Record
from shepherd.engine.scheduler import TaskContext, in_context
from shepherd.errors import Diverged, LimitExceeded, ShepherdError
from shepherd.presentation.summary import contrast
from shepherd.runtime.references import References
from shepherd.trace.commits import Commit, State
from shepherd.trace.events import Aborted, Event, Intent, Intercepted, Observed, Outcome, TaskEnd

if TYPE_CHECKING:
    from shepherd.workspace.branch import LiveBranch

T = TypeVar("T")
E = TypeVar("E", bound=Event)

OUT_OF_TIME = "The task has used up its time. Resume it with a higher timeout."
SETTLE_TURNS = 24
"""Turns of the event loop that a body gets to react to one outcome before the next is handed over."""


class Step:
    """An effect under way. `intent` is what is to happen, after any rewrite; `commit` holds what was asked."""

    def __init__(self, context: TaskContext, commit: Commit, *, resumed: bool) -> None:
        self.resumed = resumed
        """Whether the intent was in the record already."""
        self.context = context
        self.run = context.run
        self.commit = commit
        self.intent: Any = commit.event
        self.at = commit.event.at
        self.decided: Intercepted | None = None
        """What the interceptors did, once they have done anything."""
        self.approved = False
        self.also: Callable[[int], None] | None = None
        """To be done in the transaction that records the outcome."""
        self.result: Commit | None = None
        self.value: Any = None
        """For a task or tool, the result as the caller gets it."""
        self.error: BaseException | None = None
        self.started = time.perf_counter()

    def finish(
        self, outcome: Outcome, state: State | None = None, *, other: Commit | None = None, **info: Any
    ) -> None:
        info["seconds"] = round(time.perf_counter() - self.started, 6)
        self.result = self.run.commit(
            outcome.replace(at=self.at), state, info=info, other=other, also=self.also
        )

    def fail(self, error: Exception, *, other: Commit | None = None) -> None:
        self.error = error
        self.finish(self.intent.outcome(error=failures.describe(error)), other=other)

    @property
    def outcome(self) -> Any:
        assert self.result is not None
        return self.result.event


Act = Callable[[Step], Awaitable[None]]
"""Does the effect for real, and ends with `step.finish`."""


class Run:
    is_replay = False
    """Whether the run may leave the record, as opposed to having to follow it."""
    is_check = False
    """Whether it only compares the body with the record, and so performs nothing."""

    def __init__(
        self, branch: LiveBranch, record: Sequence[Commit] = (), *, origin: int | None = None
    ) -> None:
        """`origin` is the execution of the meta-agent's intent, if one asked for this run."""
        self.branch = branch
        self.root = record[0].event.at if record else ""
        self.record = Record(record, lambda: self._lanes, self.diverge, exact=self.is_replay)
        self.references = References(self)
        self.last = branch.head
        """The head as the body knows it, which is the same live and in replay."""
        self.task_name = ""
        """Empty if the run is a single effect."""
        self.unknown: str | None = None
        """What to do about a tool whose outcome was lost: "retry" or "skip"."""
        self.next_info: dict[str, Any] = {} if origin is None else {"origin": origin}
        """To be kept with the next commit."""
        self.replacement: object = None
        """The task, if it is not the recorded one."""
        self._lanes = 1
        self._turnstile = asyncio.Lock()
        self._abandoned: list[Aborted] = []
        self._inside: Counter[asyncio.Task[Any] | None] = Counter()
        self._task: asyncio.Task[Any] | None = None
        self._stopping = False
        self._fatal: ShepherdError | None = None

    async def drive(self, work: Callable[[TaskContext], Coroutine[Any, Any, T]]) -> T:
        """Do the work in an asyncio task of its own, so that stopping it differs from a body's own cancelling."""
        self.branch.check_open()
        with in_context(None):
            self._task = task = asyncio.create_task(work(TaskContext(self, None, {})))
        self.branch.runs.add(self)
        try:
            await asyncio.wait([task])
        finally:
            await self.stop()
        if self._fatal is not None:
            raise self._fatal
        return task.result()

    async def stop(self, reason: ShepherdError | None = None) -> None:
        """End it as a crash would: nothing more is asked for, and it can be resumed."""
        assert self._task is not None
        if not self._task.done():
            self._fatal = self._fatal or reason
        left = {task for task in (self._task, *self._inside) if task and not task.done()}
        if not self._stopping:
            self._stopping = True
            self.record.stop_watching()
            for task in left:
                task.cancel()
        try:
            if left:
                await asyncio.wait(left)
        finally:
            if self._task.done():
                self.branch.runs.discard(self)
                if not self._task.cancelled():
                    self._task.exception()  # Whoever wants it has it; asyncio need not complain.

    def count_lane(self, task: asyncio.Future[Any]) -> None:
        def ended(_: object) -> None:
            self._lanes -= 1

        self._lanes += 1
        task.add_done_callback(ended)

    def diverge(self, recorded: Commit, instead: Event | None) -> None:
        self._fatal = self._fatal or Diverged(
            f"The task no longer does what was recorded at step {recorded.index}.\n"
            f"{contrast(recorded.event, instead)}\n"
            "Restore its code, fork before that step, or use replay to go on from the difference."
        )
        raise self._fatal

    def _check(self) -> None:
        if self._stopping:
            raise asyncio.CancelledError
        if self._fatal is not None:  # The body caught it, but must not go on.
            raise self._fatal

    def commit(
        self, event: Event, state: State | None = None, *, info: Mapping[str, Any] = {}, **links: Any
    ) -> Commit:
        # An abandoned effect is recorded only now that the body has carried on. Had the run ended with that
        # error instead, resuming would try the effect again.
        while self._abandoned and not self._stopping:
            self.branch.append(self._abandoned.pop(0))
        commit = self.branch.append(event, state, info={**self.next_info, **info}, **links)
        if "task" in self.next_info:
            self.branch.session.started[commit.seq] = (self.replacement, ())
        self.next_info = {}
        return commit

    async def ready(self, context: TaskContext) -> None:
        """Return when the lane may do something new: the record has run out, and the scope is not paused."""
        await self.record.end()
        if self.task_name and not context.in_tool:
            await self.branch.policy.unpaused()
        self._check()

    def _place(self, context: TaskContext, event: E) -> E:
        self._check()
        return event.replace(
            at=context.claim(None if self.record.exhausted else partial(self.record.fits, event))
        )

    @asynccontextmanager
    async def attempt(
        self, context: TaskContext, intent: Intent, info: Mapping[str, Any] = {}
    ) -> AsyncIterator[Step]:
        """Record the intent, or meet it in the record. The block then brings about the outcome."""
        intent = self._place(context, intent)
        task, step = asyncio.current_task(), None
        self._inside[task] += 1
        try:
            recorded = await self.record.match(intent)
            if recorded is None:
                await self.ready(context)
                if not self.root:
                    self.root = str(self.branch.head.index + 1)
                    intent = intent.replace(at=self.root)
            self.last = recorded or self.commit(intent, info={**info, **self.branch.policy.requirements()})
            yield (step := Step(context, self.last, resumed=recorded is not None))
        except BaseException as error:
            if failures.interrupts(error) and not self._stopping:
                self.record.skip(intent.at)
                if step is not None and self.record.peek(step.at, outcome=True) is None:
                    cause = failures.describe(error) if isinstance(error, Exception) else None
                    self._abandoned.append(Aborted(at=step.at, error=cause))
            raise
        finally:
            self._inside[task] -= 1
            if not self._inside[task]:
                del self._inside[task]

    async def end(self, step: Step, outcome: TaskEnd, info: Mapping[str, Any] = {}) -> Commit:
        """Record how a task ended, or check that against the record."""
        self._check()
        outcome = outcome.replace(at=step.at)
        await self.record.cancellation(step.at)
        recorded = await self.record.match(outcome)
        self._check()
        ended = recorded or self.commit(outcome, info=info)
        if step.at != self.root:  # A subtask's result is an outcome like any other, and may be in a race.
            await self._pass_turnstile()
        self.last = ended
        return ended

    def observe(
        self, context: TaskContext, what: Observed, look: Callable[[], tuple[Any, Commit | None]]
    ) -> Commit:
        """Record what a body sees without awaiting. `look` gives the value, and a commit that it refers to."""
        what = self._place(context, what)
        if (commit := self.record.match_now(what)) is None:
            self.record.insist(what)
            value, other = look()
            commit = self.commit(what.replace(value=value), other=other)
        self.references.saw(what, commit)
        return commit

    async def perform(
        self,
        context: TaskContext,
        intent: Intent,
        act: Act,
        *,
        seconds: float | None = None,
        info: Mapping[str, Any] = {},
    ) -> Step:
        """One whole effect; its error, if any, is raised. Past `seconds`, it is given up with LimitExceeded."""
        async with self.attempt(context, intent, info) as step:
            step.result = await self.record.outcome(step.at)
            step.decided = decided = self.record.decisions(step.at)
            step.intent = (decided and decided.rewritten) or step.intent
            if step.result is None:
                with in_context(None):
                    await asyncio.sleep(0)  # Effects that never wait must not starve the loop, or Ctrl-C.
                    if step.resumed:  # A replay's branch must be at the intent before a handler looks at it.
                        await self.ready(context)
                    if await self.branch.policy.review(step):
                        await self.ready(context)
                        await self._act_within(seconds, step, act)
            await self._pass_turnstile()
        assert step.result is not None
        self.record.consume(step.at)
        self.last = step.result
        self.references.saw(step.commit.event, step.result)
        if step.outcome.error is None:
            return step
        error = step.error or failures.rebuild(step.outcome.error)
        raise failures.interrupting(error) if isinstance(step.outcome, Aborted) else error

    async def _act_within(self, seconds: float | None, step: Step, act: Act) -> None:
        step.started = time.perf_counter()
        limit = None if seconds is None else asyncio.timeout(seconds)
        try:
            async with limit or nullcontext():
                with self.branch.policy.acting(step):
                    await act(step)
        except Exception as error:
            if limit and limit.expired():
                raise LimitExceeded(OUT_OF_TIME) from None
            if failures.interrupts(error):
                raise
            step.fail(error)

    def reuse(self, step: Step, *inputs: Any) -> bool:
        """Give the step an earlier run's outcome for the same inputs, if there is one. Only a replay has any."""
        return False

    async def may_repeat(self, step: Step) -> None:
        """Raise if an irreversible tool must not run. Only a replay objects."""

    async def _pass_turnstile(self) -> None:
        """Outcomes go to a concurrent body one at a time, live and in replay alike, so a race ends the same."""
        if self._lanes > 1 or self._turnstile.locked():
            await self._turnstile.acquire()
            _after_turns(SETTLE_TURNS, self._turnstile.release)


def _after_turns(turns: int, callback: Callable[[], None]) -> None:
    if turns:
        asyncio.get_running_loop().call_soon(_after_turns, turns - 1, callback)
    else:
        callback()
