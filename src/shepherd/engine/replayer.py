"""Giving a body its recorded outcomes and wakes, in their recorded order, each once it is idle.

Whether a body has diverged is decided by what it waits for, and never by a clock. The one clock here only ends a
wait for something that the engine cannot see, and does so with an error of its own.
"""

from __future__ import annotations

import asyncio
import logging
import os
from collections.abc import Callable
from dataclasses import replace

from shepherd.engine.journal import Entry, Journal, is_cancellation
from shepherd.engine.matchers import Asked, ByPosition, is_same
from shepherd.engine.scheduler import Scheduler, TaskNode, Wake
from shepherd.errors import InvalidValue
from shepherd.trace.commits import Commit
from shepherd.trace.events import Aborted, Event, Outcome, TaskEnd
from shepherd.trace.position import Position

_log = logging.getLogger(__name__)
_STALL_SECONDS = 120.0


def stall_seconds() -> float:
    given = os.environ.get("SHEPHERD_REPLAY_TIMEOUT") or _STALL_SECONDS
    try:
        return float(given)
    except ValueError:
        raise InvalidValue(f"SHEPHERD_REPLAY_TIMEOUT cannot be {given!r}.", hint="Give seconds.") from None


class Replayer:
    """A cursor over a journal's script. A request is matched at once, and only its outcome waits for the cursor.

    `on_divergence` gets the commit that was due and what the body asked for instead, if anything. `on_stall` gets
    that commit too, and how long it was waited for.
    """

    def __init__(
        self,
        journal: Journal,
        scheduler: Scheduler,
        on_divergence: Callable[[Commit, Event | None], None],
        on_stall: Callable[[Commit, float], None],
        *,
        exact: bool,
    ) -> None:
        self.entries = dict(journal.entries)
        self._in_tools = {} if exact else dict(journal.in_tools)
        self._script = [*journal.script, *journal.last_wakes]
        self._in_log = len(journal.script)
        self._scheduler = scheduler
        self._on_divergence, self._on_stall = on_divergence, on_stall
        self._exact = exact
        self._matcher = ByPosition(journal, exact=exact)
        self._unmet_ends = {c.event.at for c in journal.commits if isinstance(c.event, TaskEnd)}
        self._wakes = {item.partition(" ")[0] for item in self._script if isinstance(item, str)}
        """The recorded wakes that are still to come."""
        self._has_wakes = bool(journal.commits) and "version" in journal.start.info
        self._cursor = self._delivered = 0
        self._passed: set[int] = set()
        """The executions ahead of the cursor that the body is done with."""
        self._turns: dict[str, asyncio.Future[None]] = {}
        self._waiting: dict[asyncio.Future[None], Event | None] = {}
        self._alarm: asyncio.TimerHandle | None = None
        self.is_done = not self._script
        if self._script:
            scheduler.on_idle = self._advance

    @property
    def expects_requests(self) -> bool:
        """If not, a request that is not in the record simply came after its end."""
        return not self.is_done and bool(self._matcher.unmet or self._unmet_ends)

    def match(self, node: TaskNode, request: Event) -> Entry | None:
        if self.is_done or (entry := self._matcher.match(Asked(node, request))) is None:
            return None
        self.skip(entry.request)
        return entry

    def match_in_tool(self, request: Event) -> Entry | None:
        """A tool that was cut short runs again, and need not repeat the effects that it had finished."""
        entry = self._in_tools.pop(request.at, None)
        if entry is None or not is_same(entry.request.event, request, exact=self._exact):
            return None
        is_aborted = entry.outcome and isinstance(entry.outcome.event, Aborted)
        self.entries[request.at] = replace(entry, outcome=None) if is_aborted else entry
        return entry

    def match_end(self, entry: Entry, end: TaskEnd) -> bool:
        if entry.outcome is None or not is_same(entry.outcome.event, end, exact=self._exact):
            return False
        self._unmet_ends.discard(end.at)
        if Position(end.at).is_root and not self.expects_requests:
            self.finish()  # Outcomes that its stray asyncio tasks never got are not delivered now either.
        return True

    def skip(self, commit: Commit) -> None:
        self._passed.add(commit.seq)
        if self._current() is None and self._scheduler.is_sequential:
            self.finish()
        self._scheduler.poke()

    def give_up(self, outcome: Commit) -> None:
        """The body has cancelled the effect, and so will not wait for its outcome."""
        self._unmet_ends.discard(outcome.event.at)
        self.skip(outcome)

    def undelivered(self) -> list[Commit]:
        rest = () if self.is_done else self._script[self._cursor :]
        return [item for item in rest if not isinstance(item, str) and isinstance(item.event, Outcome)]

    def has_delivered(self, outcome: Commit) -> bool:
        return outcome.seq <= self._delivered

    async def wait(self, node: TaskNode, outcome: Commit | None = None, instead: Event | None = None) -> None:
        """Return at the turn of a recorded outcome, or else when the record ends or is cut."""
        if self.is_done:
            return
        if outcome is not None and self._scheduler.is_sequential and self._current() is outcome:
            self.skip(outcome)
            return
        future: asyncio.Future[None] = self._scheduler.loop.create_future()
        self._waiting[future] = instead
        if outcome is not None:
            self._turns[outcome.event.at] = future
        node.waits_for_record += 1
        self._scheduler.poke()
        try:
            await future
        finally:
            node.waits_for_record -= 1
            del self._waiting[future]

    def _current(self) -> Commit | str | None:
        while not self.is_done and self._cursor < len(self._script):
            item = self._script[self._cursor]
            if isinstance(item, str) or item.seq not in self._passed:
                return item
            self._passed.remove(item.seq)
            self._step()
        return None

    def _step(self) -> None:
        if not isinstance(item := self._script[self._cursor], str):
            self._delivered = item.seq
        self._cursor += 1
        self.stop_clock()

    def stop_clock(self) -> None:
        if self._alarm is not None:
            self._alarm.cancel()
            self._alarm = None

    def finish(self) -> None:
        self.is_done = True
        self.stop_clock()
        self._scheduler.go_live()
        for future in self._waiting:
            if not future.done():
                future.set_result(None)

    @property
    def next_commit(self) -> Commit:
        return next(item for item in self._script[self._cursor :] if not isinstance(item, str))

    def cut(self) -> list[Commit]:
        """Drop the record from the cursor on. Gives the requests in that part that the body has made already."""
        first = self.next_commit
        rest = [item for item in self._script[self._cursor :] if not isinstance(item, str)]
        self._scheduler.notes += [
            each for each in first.info.get("wakes", ()) if each not in self._script[self._cursor :]
        ]
        for at, entry in list(self.entries.items()):
            if entry.request.seq >= first.seq:
                del self.entries[at]
            elif entry.outcome is None or entry.outcome.seq >= first.seq:
                decision = entry.decision if entry.decision and entry.decision.seq < first.seq else None
                self.entries[at] = Entry(entry.request, decision)
        return [c for c in rest if c.seq in self._passed and not isinstance(c.event, Outcome)]

    def _advance(self) -> None:
        """The body is idle, so give it the next thing. It goes live only once it has reacted to the last."""
        item = self._current()
        if item is None:
            self.finish()
        elif isinstance(item, str):
            if not self._fire(item):
                return
        else:
            turn = self._turns.pop(item.event.at, None) if isinstance(item.event, Outcome) else None
            if turn is None or turn.done():
                self._unblock(item)
                return
            turn.set_result(None)
            self._step()
        self._scheduler.poke()

    def _held(self, id: str) -> Wake | None:
        """Earlier releases recorded every wake under its node's own position, so that is tried too."""
        renumbered = self._scheduler.held.values() if self._matcher.has_shifted else ()
        return next((wake for wake in renumbered if wake.recorded_id == id), self._scheduler.held.get(id))

    def _fire(self, note: str) -> bool:
        """Whether the cursor has moved on. A sleep or thread takes as long as it takes, and a timeout no time."""
        id, _, seconds = note.partition(" ")
        wake = self._held(id)
        if wake is not None and not wake.is_cancelled():
            if wake.kind != "timer" and not wake.is_due:
                _log.debug("Waiting for the body's own %s %s.", wake.kind, id)
                return False
            if (
                self._exact
                and seconds
                and wake.seconds > 1.5 * float(seconds) + 0.1
                and self.expects_requests
            ):
                self._on_divergence(self.next_commit, None)  # The edit has lengthened this timeout.
                return False
            self._scheduler.release(wake)
        if self._cursor >= self._in_log:
            self._scheduler.notes.append(note)
        self._wakes.discard(id)
        self._step()
        return True

    def _unblock(self, expected: Commit) -> None:
        """The body has not made the next recorded request. It has diverged, or it needs something unrecorded."""
        held = self._scheduler.held
        for wake in [each for each in held.values() if each.is_cancelled()]:
            del held[wake.id]
        unrecorded = [wake for wake in held.values() if wake.recorded_id not in self._wakes]
        if self._has_diverged(expected, unrecorded):
            asked = [event for future, event in self._waiting.items() if event and not future.done()]
            instead = next((each for each in asked if each.at == expected.event.at), next(iter(asked), None))
            _log.debug("The body has diverged at step %d.", expected.index)
            self._on_divergence(expected, instead)
            return
        threads = [wake for wake in unrecorded if wake.kind == "thread"]
        if due := next((wake for wake in threads or unrecorded if wake.is_due), None):
            self._scheduler.release(due)
            self._scheduler.poke()
            return
        _log.debug("Waiting for the body to ask for step %d, at %s.", expected.index, expected.event.at)
        owner = Position(expected.event.at).parent
        if threads or any(wake.kind == "sleep" and wake.node.position == owner for wake in unrecorded):
            self.stop_clock()
        elif self._alarm is None and (self._waiting or self._wakes):
            earlier = (item for item in reversed(self._script[: self._cursor]) if not isinstance(item, str))
            seconds = stall_seconds() + 2 * (expected.time - next(earlier, expected).time)
            self._alarm = self._scheduler.loop.call_later(seconds, self._on_stall, expected, seconds)

    def _has_diverged(self, expected: Commit, unrecorded: list[Wake]) -> bool:
        """Whether it is certain that waiting cannot bring the expected commit."""
        scheduler = self._scheduler
        if is_cancellation(expected.event):
            if unrecorded and not self._has_wakes:  # An earlier release recorded no timeouts.
                return False
        elif not self._matcher.has_shifted:
            position = Position(expected.event.at)
            owner = position if isinstance(expected.event, TaskEnd) else position.parent
            node = scheduler.nodes.get(owner)
            if node.waits_for_record if node else owner in scheduler.ended:
                return True
        asleep = {
            wake.node
            for wake in scheduler.held.values()
            if wake.recorded_id in self._wakes and wake.kind != "timer"
        }
        return all(
            node.waits_for_record or node in asleep or node.awaits_tasks()
            for node in scheduler.nodes.values()
        )
