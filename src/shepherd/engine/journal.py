"""Replay: handing a body its recorded outcomes, in the order in which they first came."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Callable, Sequence

import msgspec

from shepherd.trace.commits import Commit
from shepherd.trace.events import (
    Aborted,
    Event,
    Intercepted,
    ModelIntent,
    Observed,
    Outcome,
    ScopeIntent,
    TaskEnd,
    TaskStart,
    ToolOutcome,
    WrapIntent,
    WrapOutcome,
)

_END = sys.maxsize
_PATIENCE = 2.0


def _is_under(position: str, ancestor: str) -> bool:
    return position == ancestor or position.startswith(ancestor + ".")


def _is_cancellation(event: Event) -> bool:
    return isinstance(event, Aborted) and event.error is None


def _is_failure(event: Event) -> bool:
    if isinstance(event, WrapOutcome):
        return event.exit_code != 0
    return isinstance(event, Aborted) or (isinstance(event, TaskEnd) and event.error is not None)


def effective(log: Sequence[Commit], root: str, *, retry: bool) -> list[Commit]:
    """The commits of one run that its body will meet again.

    A task that failed and was resumed went on from just before the failure, so that failure is left out; with
    `retry`, a final one is too. So is what happened inside a tool that has finished, as it will not run again,
    and what happened inside a wrapped agent, which follows its own record.
    """
    own = [commit for commit in log if _is_under(commit.event.at, root)]
    kept: list[Commit] = []
    for commit in own:
        kept.append(commit)
        if commit.event.at == root and _is_failure(commit.event) and (retry or commit is not own[-1]):
            while kept and _is_failure(kept[-1].event):
                kept.pop()
    last = {c.event.at: c for c in kept if isinstance(c.event, Outcome)}
    tasks = {c.event.at for c in kept if isinstance(c.event, TaskStart)}
    closed = {at for at, c in last.items() if isinstance(c.event, ToolOutcome | Aborted) and at not in tasks}
    closed.update(c.event.at for c in kept if isinstance(c.event, WrapIntent))

    def met(commit: Commit) -> bool:
        position = commit.event.at
        if isinstance(commit.event, Outcome) and last[position] is not commit:
            return False  # It arrived, but the body cancelled the effect before it was handed over.
        while position := position.rpartition(".")[0]:
            if position in closed:
                return False
        return True

    return list(filter(met, kept))


def comparable(event: Event, *, exact: bool) -> object:
    """What must be equal for a body to be asking the same. A resumed one may run under another model."""
    if isinstance(event, TaskStart):
        event = event.replace(options={})
    elif isinstance(event, TaskEnd) and event.error:
        return event.error.types[0]
    elif isinstance(event, Observed):
        event = event.replace(value=None)
    elif isinstance(event, ModelIntent) and not exact:
        event = event.replace(model="", settings={})
    elif isinstance(event, WrapIntent) and not exact:
        event = event.replace(model="")
    elif isinstance(event, ScopeIntent) and not exact:
        event = event.replace(version="")
    return msgspec.to_builtins(event.replace(at=""))


class Record:
    """A cursor over recorded commits. Each waits for its turn; what was never recorded waits for the end.

    `on_divergence` gets the recorded commit and what the body did instead (None if it did nothing). It either
    raises, or lets the body go on live from there, in which case the rest of the record is dropped.
    """

    def __init__(
        self,
        commits: Sequence[Commit],
        lanes: Callable[[], int],
        on_divergence: Callable[[Commit, Event | None], None],
        *,
        exact: bool = False,
    ) -> None:
        self.commits = [commit for commit in commits if not isinstance(commit.event, Intercepted)]
        self._decisions = {c.event.at: c for c in commits if isinstance(c.event, Intercepted)}
        self._index = {(c.event.at, isinstance(c.event, Outcome)): n for n, c in enumerate(self.commits)}
        self._lanes = lanes
        self._on_divergence = on_divergence
        self._exact = exact
        self._cursor = 0
        self._early: set[int] = set()
        self._waiting: dict[int, list[tuple[asyncio.Future[None], Event | None]]] = {}
        self._watchdog: asyncio.TimerHandle | None = None

    @property
    def exhausted(self) -> bool:
        return self._cursor >= len(self.commits)

    def _find(self, position: str, outcome: bool) -> int:
        index = self._index.get((position, outcome), _END)
        return index if index < len(self.commits) else _END

    def peek(self, position: str, *, outcome: bool = False) -> Commit | None:
        index = self._find(position, outcome)
        return None if index == _END else self.commits[index]

    def decisions(self, position: str) -> Intercepted | None:
        event = self._decisions[position].event if position in self._decisions else None
        return event if isinstance(event, Intercepted) else None

    def fits(self, event: Event, position: str) -> bool:
        commit = self.peek(position, outcome=isinstance(event, Outcome))
        if commit is None:
            return False
        # With no model at hand, as when a run is only being checked, the recorded one is meant.
        recorded = commit.event
        if isinstance(event, ModelIntent | WrapIntent) and type(recorded) is type(event) and not event.model:
            recorded = recorded.replace(model="")
        elif (
            isinstance(event, ScopeIntent) and isinstance(recorded, ScopeIntent) and event.version[-1:] == "/"
        ):
            recorded = recorded.replace(version=recorded.version.partition("/")[0] + "/")
        return comparable(recorded, exact=self._exact) == comparable(event, exact=self._exact)

    async def match(self, event: Event) -> Commit | None:
        """The recorded commit for what the body did, in its turn. None once the record has run out."""
        await self._turn(self._find(event.at, isinstance(event, Outcome)), event)
        return self.match_now(event)

    def match_now(self, event: Event) -> Commit | None:
        index = self._find(event.at, isinstance(event, Outcome))
        if index == _END:
            return None
        if not self.fits(event, event.at):
            self._diverge(self.commits[index], event)
            return None
        self._done(index)
        return self.commits[index]

    def insist(self, event: Event) -> None:
        """The body does something unrecorded that cannot wait. With no other lane, that is a divergence."""
        if not self.exhausted and self._lanes() == 1:
            self._diverge(self.commits[self._cursor], event)

    async def outcome(self, position: str) -> Commit | None:
        """The recorded outcome, in its turn; `consume` it once handed over. None once the record has run out.

        An effect that was cancelled waits to be cancelled again.
        """
        index = self._find(position, True)
        cancelled = index != _END and _is_cancellation(self.commits[index].event)
        await self._turn(index + cancelled, None)
        return self.peek(position, outcome=True)

    async def cancellation(self, position: str) -> None:
        """If a task was cancelled between its end and the handing over of its result, wait for that again."""
        if (commit := self.peek(position, outcome=True)) and _is_cancellation(commit.event):
            await self.outcome(position)

    async def end(self) -> None:
        await self._turn(_END, None)

    def consume(self, position: str) -> None:
        if (index := self._find(position, True)) != _END:
            self._done(index)

    def skip(self, position: str) -> None:
        """The body gave up this effect, so it will not meet what is recorded at or under it."""
        for index in range(self._cursor, len(self.commits)):
            if _is_under(self.commits[index].event.at, position):
                self._done(index)

    def _done(self, index: int) -> None:
        self._early.add(index)
        if index != self._cursor:
            return
        while self._cursor in self._early:
            self._early.remove(self._cursor)
            self._cursor += 1
            self._wake(self._cursor)
        if self.exhausted:
            self._wake(*self._waiting)
        self.stop_watching()
        self._watch()

    def _wake(self, *turns: int) -> None:
        for turn in turns:
            for future, _ in self._waiting.pop(turn, ()):
                if not future.done():
                    future.set_result(None)

    async def _turn(self, index: int, event: Event | None) -> None:
        if self._cursor >= min(index, len(self.commits)):
            return
        expected = self.commits[self._cursor]
        if self._lanes() == 1 and not _is_cancellation(expected.event):  # Nobody else could move the cursor.
            self._diverge(expected, event)
            return
        entry = (asyncio.get_running_loop().create_future(), event)
        self._waiting.setdefault(index, []).append(entry)
        self._watch()
        try:
            await entry[0]
        finally:
            if entry in self._waiting.get(index, ()):
                self._waiting[index].remove(entry)

    def _watch(self) -> None:
        if self._watchdog is None and any(self._waiting.values()):
            self._watchdog = asyncio.get_running_loop().call_later(_PATIENCE, self._overdue, True)

    def stop_watching(self) -> None:
        if self._watchdog is not None:
            self._watchdog.cancel()
            self._watchdog = None

    def _overdue(self, first: bool) -> None:
        """Lanes are waiting for one that has not come. It may be asleep, so it gets twice the time it took."""
        self._watchdog = None
        waiting = [entry for entries in self._waiting.values() for entry in entries]
        if self.exhausted or not waiting:
            return
        expected = self.commits[self._cursor]
        if first:
            since = next(
                (
                    commit.time
                    for commit in reversed(self.commits[: self._cursor])
                    if _is_under(expected.event.at, commit.event.at.rpartition(".")[0] or commit.event.at)
                ),
                expected.time,
            )
            delay = 2 * (expected.time - since) + 0.1
            self._watchdog = asyncio.get_running_loop().call_later(delay, self._overdue, False)
            return
        try:
            self._diverge(expected, next((event for _, event in waiting if event), None))
        except Exception as error:
            for future, _ in waiting:
                if not future.done():
                    future.set_exception(error)

    def leftover(self) -> list[tuple[Commit, bool]]:
        """The commits from the cursor on, and for each whether the body has met it already."""
        return [(self.commits[n], n in self._early) for n in range(self._cursor, len(self.commits))]

    def _diverge(self, expected: Commit, instead: Event | None) -> None:
        self._on_divergence(expected, instead)
        limit = self.commits[self._cursor].seq
        self._decisions = {at: commit for at, commit in self._decisions.items() if commit.seq < limit}
        del self.commits[self._cursor :]
        self._wake(*self._waiting)
