"""One top-level task or effect on a branch, and the path of each effect: match, commit, intercept, act, commit."""

from __future__ import annotations

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import nullcontext, suppress
from enum import Enum, auto
from typing import Any, Generic, NamedTuple, TypeVar

from shepherd.engine import failures, interception
from shepherd.engine.journal import Entry, Journal, is_cancellation
from shepherd.engine.matchers import ByContent, Matcher, inputs_key
from shepherd.engine.options import Options
from shepherd.engine.replayer import Replayer
from shepherd.engine.scheduler import InContext, Scheduler, TaskNode, current_node
from shepherd.errors import (
    Denied,
    Diverged,
    Interruption,
    LimitExceeded,
    ModelError,
    ReplayStalled,
    ShepherdError,
)
from shepherd.presentation.summary import contrast, summary
from shepherd.trace.commits import Commit, State
from shepherd.trace.events import (
    Aborted,
    Event,
    Injected,
    Intent,
    Intercepted,
    Observed,
    Outcome,
    ShellIntent,
    TaskEnd,
    ToolIntent,
)
from shepherd.trace.info import Info
from shepherd.trace.position import Position
from shepherd.workspace.branch import LiveBranch
from shepherd.workspace.handles import ScopeHandles

T = TypeVar("T")
AnIntent = TypeVar("AnIntent", bound=Intent)
AnOutcome = TypeVar("AnOutcome", bound=Outcome)
Approve = Callable[[ToolIntent], Awaitable[bool] | bool]

VERSION = 4
"""Recorded with each task's start. Version 1 recorded no wakes. The agent's texts and the supervisor go by it too."""
_YIELD_SECONDS = 0.002


def out_of_time(branch: LiveBranch) -> LimitExceeded | ModelError:
    """Time that went on waiting for a provider is not the task's doing."""
    if outage := next(filter(None, (each.outage for each in branch.with_forks())), None):
        return ModelError(f"The task's time ran out while {outage}.", hint="Resume it later.")
    return LimitExceeded("The task has used up its time.", hint="Resume it with a higher timeout.")


class Stopped(ShepherdError):
    """The run came to the intent at which it was to stop."""


class Mode(Enum):
    RESUME = auto()
    """The body has to follow the record, which is empty for a new run, and then goes on live."""
    REPLAY = auto()
    """The body may leave the record. Its branch waits at the task's start until then."""
    CHECK = auto()
    """The body has to follow the record, and nothing is performed."""


class TaskContext(TaskNode):
    """Where running code stands in a run, and the options that hold there."""

    def __init__(
        self, run: Run, position: str, options: Options, version: int = VERSION, *, is_ordered: bool = True
    ) -> None:
        """The position is empty for the context that starts the run."""
        super().__init__(run.scheduler, position, is_ordered=is_ordered)
        self.run = run
        self.options = options
        self.version = version


def current_context() -> TaskContext | None:
    node = current_node.get()
    return node if isinstance(node, TaskContext) else None


class Step(Generic[AnIntent]):
    """An effect under way. `asked` is what its commit holds, and `intent` what is to happen after any rewrite."""

    def __init__(self, context: TaskContext, entry: Entry, *, resumed: bool) -> None:
        self.context = context
        self.run = context.run
        self.branch = context.run.branch
        self.resumed = resumed
        """Whether the intent was in the record already."""
        self.take(entry)
        self.approved = False
        self.also: Callable[[int], None] | None = None
        """To be done in the transaction that records the outcome."""
        self.ended: Commit | None = None
        self.value: Any = None
        """For a task or tool, the result as the caller gets it."""
        self.error: BaseException | None = None
        self.started = time.perf_counter()

    def take(self, entry: Entry) -> None:
        asked: Any = entry.request.event
        performed: Any = entry.performed
        self.commit = entry.request
        self.at: str = asked.at
        self.asked: AnIntent = asked
        self.intent: AnIntent = performed
        self.decided: Intercepted | None = entry.decided

    def finish(
        self,
        outcome: Outcome,
        state: State | None = None,
        info: Info | None = None,
        other: Commit | None = None,
    ) -> None:
        timed: Info = {**(info or {}), "seconds": round(time.perf_counter() - self.started, 6)}
        self.ended = self.run.commit(outcome.replace(at=self.at), state, timed, other, self.also)

    def fail(self, error: Exception, other: Commit | None = None) -> None:
        self.error = error
        self.finish(self.intent.outcome(error=failures.describe(error)), other=other)

    @property
    def result(self) -> Commit:
        assert self.ended is not None, "the effect has not ended"
        return self.ended

    def outcome(self, kind: type[AnOutcome]) -> AnOutcome:
        event = self.result.event
        assert isinstance(event, kind)
        return event


class _Abandoned(NamedTuple):
    """An effect that the body has given up, and that is not yet recorded as such."""

    event: Aborted
    wakes: list[str]
    turn: asyncio.Future[None] | None


class Run:
    def __init__(
        self,
        branch: LiveBranch,
        journal: Journal | None = None,
        mode: Mode = Mode.RESUME,
        *,
        origin: int | None = None,
        unknown: str | None = None,
        reuse: bool = False,
        approve: Approve | None = None,
    ) -> None:
        """`origin` is the meta-agent's intent that asked for this run. The rest are as in `resume` and `replay`."""
        self.branch = branch
        self.journal = journal = journal or Journal()
        self.mode, self.unknown, self.approve = mode, unknown, approve
        self.root = journal.start.event.at if journal.commits else ""
        self.is_repeat = bool(journal.commits)
        """Whether it, or the meta-agent that started it, may have gone this way before, on any branch."""
        self.scheduler = Scheduler()
        self.replayer = Replayer(
            journal, self.scheduler, self._diverge, self._stall, exact=mode is not Mode.RESUME
        )
        self.handles = ScopeHandles(branch, lambda: self.root)
        self.last = branch.head
        """The head as the body knows it, which is the same live and in replay."""
        self.task_name = ""
        """Empty if the run is a single effect."""
        self.diverged_at: Commit | None = None
        self.reused = 0
        self.stops_at: Callable[[Intent], bool] = lambda intent: False
        """Says whether to end with `Stopped`, resumable, in place of performing a new intent."""
        self._wants_reuse = reuse
        self._reusable: Matcher[bytes, Commit] | None = None
        self._catch_up_with = None if mode is Mode.RESUME else journal.commits[-1]
        self._next_info: Info = {} if origin is None else {"origin": origin}
        self._on_next_commit: Callable[[Commit], None] | None = None
        self._abandoned: list[_Abandoned] = []
        self._open: dict[str, Step[Any]] = {}
        self._inside: Counter[asyncio.Task[Any] | None] = Counter()
        self._task: asyncio.Task[Any] | None = None
        self._is_stopping = False
        self._fatal: ShepherdError | None = None
        self._next_yield = 0.0

    # Starting and stopping

    async def drive(self, work: Callable[[TaskContext], Coroutine[Any, Any, T]]) -> T:
        """Do the work in an asyncio task of its own, so that stopping it differs from a body's own cancelling."""
        self.branch.check_open()
        with InContext(None):
            self._task = task = asyncio.create_task(work(TaskContext(self, "", {})))
        self.branch.runs.add(self)
        try:
            await asyncio.wait([task])
        finally:
            is_whole = self.replayer.is_done
            await self.stop()
            if is_whole and not self.branch.closed:
                self._catch_up()
        if self._fatal is not None:
            raise self._fatal
        return task.result()

    async def stop(self, reason: ShepherdError | None = None) -> None:
        """End it as a crash would: nothing more is asked for, and it can be resumed."""
        assert self._task is not None
        try:
            if left := self._cancel(reason):
                await asyncio.wait(left)
        finally:
            if self._task.done():
                self.branch.runs.discard(self)
                if not self._task.cancelled():
                    self._task.exception()  # Whoever wants it has it; asyncio need not complain.

    def _cancel(self, reason: ShepherdError | None, spared: object = None) -> set[asyncio.Task[Any]]:
        assert self._task is not None
        if not self._task.done():
            self._fatal = self._fatal or reason
        left = {task for task in (self._task, *self._inside) if task and not task.done()}
        if not self._is_stopping:
            self._is_stopping = True
            for task in left:
                if task is not spared:
                    task.cancel()
            self.scheduler.close()
            self.replayer.stop_clock()
        return left

    def _check(self) -> None:
        if self._is_stopping:
            raise asyncio.CancelledError

    # Leaving the record

    def _diverge(self, recorded: Commit, instead: Event | None) -> None:
        if self.mode is not Mode.REPLAY:
            cause = f"The task no longer does what was recorded at step {recorded.index}.\n"
            hint = "Restore its code, fork before that step, or use replay to go on from the difference."
            self._cancel(Diverged(f"{cause}{contrast(recorded.event, instead)}\n", hint=hint))
            return
        graph = self.branch.store.graph
        self.diverged_at = first = self.replayer.next_commit
        made_early = self.replayer.cut()
        self._catch_up_with = graph.get(first.parent_seq or first.seq)
        self._catch_up()
        for at, step in self._open.items():
            if entry := self.replayer.entries.get(at):
                step.take(entry)
        for commit in made_early:  # The new branch has to have these too.
            other = graph.get(commit.other_seq) if commit.other_seq else None
            again = self.commit(commit.event, None, {**commit.info, "wakes": []}, other)
            self.replayer.entries[again.event.at] = Entry(again)
            if early := self._open.get(again.event.at):
                early.take(Entry(again))
                early.resumed = False
        if self._wants_reuse:
            self._reusable = ByContent(graph, self.journal, first.seq)
        self.replayer.finish()

    def _stall(self, expected: Commit, seconds: float) -> None:
        cause = (
            f"For {seconds:.0f} s the task has waited for something other than its own effects, timers and threads, "
            f"and has not asked for step {expected.index} ({summary(expected.event)[:200]}). Nothing ran again."
        )
        self._cancel(
            ReplayStalled(cause, hint="Move that wait into a tool, or raise SHEPHERD_REPLAY_TIMEOUT.")
        )

    def _catch_up(self) -> None:
        if self._catch_up_with is not None:
            head, self._catch_up_with = self._catch_up_with, None
            self.branch.move(head, remember=False)

    def reuse(self, step: Step[Any], conversation: bytes = b"") -> bool:
        """Give the step an outcome that the replayed run had for the same inputs, if there is one."""
        found = self._reusable and self._reusable.match(
            inputs_key(step.intent, self.branch.head, conversation)
        )
        if found and isinstance(found.event, Outcome):
            own = ("usage", "task", "options", "origin", "wakes")
            info: Any = {name: value for name, value in found.info.items() if name not in own}
            step.finish(
                found.event,
                found.state if isinstance(step.intent, ShellIntent) else None,
                info | {"reused": True},
            )
            self.reused += 1
        return bool(found)

    @property
    def can_reuse(self) -> bool:
        return self._reusable is not None

    def would_repeat(self, tool: str) -> bool:
        """Whether the replayed run called this tool in the part of its record that was not followed."""
        since = self.diverged_at.seq if self.diverged_at else self.last.seq + 1
        return self.mode is Mode.REPLAY and tool in self.journal.tools_called_after(since)

    # Committing

    def add_to_next_commit(self, info: Info, then: Callable[[Commit], None]) -> None:
        self._next_info |= info
        self._on_next_commit = then

    def commit(
        self,
        event: Event,
        state: State | None = None,
        info: Info | None = None,
        other: Commit | None = None,
        also: Callable[[int], None] | None = None,
    ) -> Commit:
        self._catch_up()
        # An abandoned effect is recorded only now that the body has carried on. Had the run ended with that
        # error instead, resuming would try the effect again.
        while self._abandoned and not self._is_stopping:
            aborted, wakes, _ = self._abandoned.pop(0)
            self.branch.append(aborted, info={"wakes": wakes} if wakes else None)
        whole: Info = {**self._next_info, **(info or {})}
        whole.pop("wakes", None)
        if self.scheduler.notes:
            whole["wakes"] = self.scheduler.notes
        commit = self.branch.append(event, state, info=whole, other=other, also=also)
        if self._on_next_commit is not None:
            self._on_next_commit(commit)
        self.scheduler.notes, self._next_info, self._on_next_commit = [], {}, None
        return commit

    # The path of an effect

    async def perform(
        self,
        context: TaskContext,
        intent: AnIntent,
        act: Callable[[Step[AnIntent]], Awaitable[None]],
        *,
        seconds: float | None = None,
        info: Info | None = None,
    ) -> Step[AnIntent]:
        """One whole effect; its error, if any, is raised. `act` does it for real, and ends with `step.finish`."""

        async def work(step: Step[AnIntent]) -> None:
            recorded = self._recorded_outcome(step)
            # An effect that was cancelled waits to be cancelled again.
            await self._wait(context, None if recorded and is_cancellation(recorded.event) else recorded)
            if recorded := self._recorded_outcome(step):
                step.ended = recorded
                return
            with InContext(None):
                if (now := time.monotonic()) > self._next_yield:
                    await asyncio.sleep(0)  # Effects that never wait must not starve the loop, or Ctrl-C.
                    self._next_yield = now + _YIELD_SECONDS
                await self.carry_out(step, act, seconds)
            await self._take_turn(context)

        step = await self.attempt(context, intent, work, info)
        self.last = step.result
        self.handles.track_head(step.asked, step.result)
        outcome = step.outcome(Outcome)
        if outcome.error is None:
            return step
        error = step.error or failures.rebuild(outcome.error)
        raise failures.interrupting(error) if isinstance(outcome, Aborted) else error

    async def attempt(
        self,
        context: TaskContext,
        intent: AnIntent,
        work: Callable[[Step[AnIntent]], Awaitable[None]],
        info: Info | None = None,
    ) -> Step[AnIntent]:
        """Match the intent or commit it, and have `work` bring about its outcome."""
        self._check()
        self._inside[task := asyncio.current_task()] += 1
        step = None
        try:
            if entry := self._match(context, intent):
                step = Step[AnIntent](context, entry, resumed=True)
            else:
                if self.replayer.expects_requests:
                    await self._wait(context, instead=intent.replace(at=self._position(context)))
                await self._unpaused(context)
                self._catch_up()
                self.root = self.root or str(self.branch.head.index + 1)
                step = self.begin(context, intent.replace(at=self._claim(context)), info=info)
            self.last, self._open[step.at] = step.commit, step
            await work(step)
            return step
        except BaseException as error:
            if step is not None and failures.interrupts(error) and context.position:
                await self._abandon(step, error)
            raise
        finally:
            self._open.pop(step.at if step else "", None)
            self._inside[task] -= 1
            if not self._inside[task]:
                del self._inside[task]

    def begin(
        self, context: TaskContext, intent: AnIntent, state: State | None = None, info: Info | None = None
    ) -> Step[AnIntent]:
        """Commit a new intent, which has its position."""
        if self.stops_at(intent):
            if (state or info) and not self._is_stopping:  # What comes with it is the end of the work before.
                self.commit(intent, state, {**(info or {}), **self.branch.policy.requirements()})
            self._cancel(Stopped("The run has stopped."))
            raise asyncio.CancelledError
        commit = self.commit(intent, state, {**(info or {}), **self.branch.policy.requirements()})
        return Step(context, Entry(commit), resumed=False)

    async def review(self, step: Step[Any]) -> bool:
        """Ask the interceptors, and wait out any pause. If the effect is not to happen, it gets its outcome here."""
        self._check()
        self._catch_up()  # A replay's branch has to be at the intent before a handler looks at it.
        if step.decided is None and self.branch.policy.interceptors:
            step.decided, step.approved = await interception.consult(
                self.branch, step.intent, step.commit.index
            )
            if step.decided is not None:
                self.commit(step.decided)
                for each in step.decided.decisions:
                    if each.action == "rewrite" and each.reason:
                        self.branch.append(Injected(each.reason, each.by))
        if (decided := step.decided) is not None:
            step.intent, last = decided.rewritten or step.intent, decided.decisions[-1]
            if last.action == "deny":
                step.fail(Denied(last.reason))
            elif isinstance(last.event, Outcome):
                step.finish(last.event)
            if decided.prevents:
                return False
        await self._unpaused(step.context)
        return True

    async def carry_out(
        self,
        step: Step[AnIntent],
        act: Callable[[Step[AnIntent]], Awaitable[None]],
        seconds: float | None = None,
    ) -> None:
        """Take a committed intent through the interceptors and its act, to a committed outcome."""
        if not await self.review(step):
            return
        if self.mode is Mode.CHECK:
            cause = "The task matches the record as far as that goes, but is unfinished."
            self._cancel(Interruption(cause, hint="Resume it."))
            raise asyncio.CancelledError
        step.started = time.perf_counter()
        limit = None if seconds is None else asyncio.timeout(seconds)
        try:
            async with limit or nullcontext():
                with self.branch.policy.acting(step.intent):
                    await act(step)
        except Exception as error:
            if limit and limit.expired():
                raise out_of_time(self.branch) from None
            if failures.interrupts(error):
                raise
            step.fail(error)

    async def end(self, step: Step[Any], outcome: TaskEnd, info: Info | None = None) -> None:
        """Record how a task ended, or match that. A subtask's result is delivered like any outcome."""
        self._check()
        context, outcome = step.context, outcome.replace(at=step.at)
        recorded = self._recorded_outcome(step)
        if recorded and (
            not context.is_ordered or self.replayer.match_end(self.replayer.entries[step.at], outcome)
        ):
            await self._wait(context, recorded)
        elif recorded or self.replayer.expects_requests:
            await self._wait(context, instead=outcome)
        step.ended = self._recorded_outcome(step)
        if step.ended is None:
            if context.position:
                await self._wait(context)  # Its outcome goes after all that are recorded.
            else:
                self._drop_unheard()
            step.ended = self.commit(outcome, info=info)
            await self._take_turn(context)
        self.last = step.ended
        if not context.position:  # What the body has left running must record nothing after the end.
            self._cancel(None, spared=asyncio.current_task())

    def _drop_unheard(self) -> None:
        """The body has returned. Whether its stray asyncio tasks would have stopped by now is a matter of timing."""
        self.replayer.finish()
        while self._abandoned and self._abandoned[-1].turn and not self._abandoned[-1].turn.done():
            self.scheduler.notes[:0] = self._abandoned.pop().wakes

    def observe(
        self, context: TaskContext, what: Observed, look: Callable[[], tuple[Any, Commit | None]]
    ) -> Commit:
        """Record what a body sees without awaiting. `look` gives the value, and a commit that it refers to."""
        self._check()
        if entry := self._match(context, what):
            commit = entry.request
        else:
            if self.replayer.expects_requests and (self.scheduler.is_sequential or self.journal.is_finished):
                self._diverge(self.replayer.next_commit, what)
                self._check()
            for outcome in self.replayer.undelivered():  # The other scopes have got that far already.
                self.handles.track_head(self.journal.entries[outcome.event.at].request.event, outcome)
            value, other = look()
            commit = self.commit(what.replace(at=self._claim(context), value=value), other=other)
        self.handles.track_head(what, commit)
        return commit

    async def ready(self, context: TaskContext) -> None:
        """Return when the context may do something new: the record has run out, and the scope is not paused."""
        await self._wait(context)
        await self._unpaused(context)
        self._catch_up()

    def _position(self, context: TaskContext) -> str:
        return context.upcoming if context.position else self.root

    def _match(self, context: TaskContext, request: Event) -> Entry | None:
        context.count_request()
        if not self.journal.commits:
            return None
        request = request.replace(at=self._position(context))
        replayer = self.replayer
        entry = replayer.match(context, request) if context.is_ordered else replayer.match_in_tool(request)
        if entry is not None:
            context.settle_position(Position(entry.request.event.at).parent)
            if entry.request.event.at == request.at:
                context.effects += 1
        return entry

    def _claim(self, context: TaskContext) -> str:
        """The next position that the record has not used."""
        owner = context.settle_position()
        while owner and context.is_ordered and f"{owner}.{context.effects}" in self.replayer.entries:
            context.effects += 1
        position = f"{owner}.{context.effects}" if owner else self.root
        context.effects += 1
        return position

    def _recorded_outcome(self, step: Step[Any]) -> Commit | None:
        entry = self.replayer.entries.get(step.at) if step.resumed else None
        return entry.outcome if entry else None

    async def _wait(
        self, context: TaskContext, outcome: Commit | None = None, instead: Event | None = None
    ) -> None:
        if not self.replayer.is_done:
            await self.replayer.wait(context, outcome, instead)
            self._check()

    async def _unpaused(self, context: TaskContext) -> None:
        if self.task_name and context.is_ordered:
            await self.branch.policy.unpaused()
        self._check()

    async def _take_turn(self, context: TaskContext) -> None:
        if context.is_ordered and context.position and (turn := self.scheduler.take_turn()):
            await turn

    async def _abandon(self, step: Step[Any], error: BaseException) -> None:
        """The body hears that an effect was cancelled or interrupted in its turn, however long the stopping took."""
        if self._is_stopping or isinstance(error, KeyboardInterrupt | SystemExit | GeneratorExit):
            return
        recorded = self._recorded_outcome(step)
        if recorded is not None and not isinstance(recorded.event, Aborted):
            self.replayer.give_up(recorded)  # The record ends between the outcome and its cancellation.
            if step.context.version == 1:
                return
            recorded = None
        while not (
            self.replayer.is_done or self._is_stopping or (recorded and self.replayer.has_delivered(recorded))
        ):
            with suppress(asyncio.CancelledError):
                await self.replayer.wait(step.context, recorded)
        if self._is_stopping or (recorded and self._recorded_outcome(step)):
            return
        cause = failures.describe(error) if isinstance(error, Exception) else None
        turn = self.scheduler.take_turn() if step.context.is_ordered else None
        self._abandoned.append(_Abandoned(Aborted(at=step.at, error=cause), self.scheduler.notes, turn))
        self.scheduler.notes = []
        while turn is not None and not turn.done():
            with suppress(asyncio.CancelledError):
                await asyncio.shield(turn)
