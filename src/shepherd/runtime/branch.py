"""A branch that this process has open for writing."""

from __future__ import annotations

import asyncio
import shlex
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from shepherd.errors import ShepherdError
from shepherd.runtime.controls import Controls
from shepherd.sandbox.protocol import Finished, Job, Sandbox
from shepherd.trace import history
from shepherd.trace.branches import Branch
from shepherd.trace.commits import Commit, ShellState, State
from shepherd.trace.events import Event, Restarted

if TYPE_CHECKING:
    from shepherd.runtime.run import Run
    from shepherd.runtime.scope import Scope
    from shepherd.runtime.session import Session


class Feed:
    """The commits that one watcher has yet to see. The branch only ever appends to it."""

    def __init__(self, backlog: list[Commit], ended: bool) -> None:
        self._commits = deque(backlog)
        self._ended = ended
        self._arrival = asyncio.Event()

    def push(self, commit: Commit | None) -> None:
        if commit is None:
            self._ended = True
        else:
            self._commits.append(commit)
        self._arrival.set()

    async def next(self) -> Commit | None:
        while not self._commits and not self._ended:
            self._arrival.clear()
            await self._arrival.wait()
        return self._commits.popleft() if self._commits else None


class LiveBranch:
    def __init__(self, session: Session, row: Branch, head: Commit, controls: Controls) -> None:
        self.session = session
        self.store = session.store
        self.id, self.name, self.start = row.id, row.name, row.start
        self.head = head
        self.controls = controls
        self.runs: set[Run] = set()
        self.files = asyncio.Lock()
        """Held from reading the head's state until the commit that follows from it."""
        self.closed = ""
        """Why the branch can no longer be written through this object, if so."""
        self._feeds: WeakSet[Feed] = WeakSet()
        self._sandbox: Sandbox | None = None
        self._log: list[Commit] | None = None
        self._notes: list[str] | None = None

    @cached_property
    def scope(self) -> Scope:
        from shepherd.runtime.scope import Scope

        return Scope(self.session, self.controls, self)

    def check_open(self) -> None:
        if self.closed:
            raise ShepherdError(self.closed)

    def append(
        self,
        event: Event,
        state: State | None = None,
        *,
        info: Mapping[str, Any] | None = None,
        other: Commit | None = None,
        also: Callable[[int], None] | None = None,
    ) -> Commit:
        self.check_open()
        graph = self.store.graph
        self.head = commit = graph.append(
            self.head, event, state, info=info, other=other, branch=self.id, also=also
        )
        if self._log is not None:
            self._log.append(commit)
        if self._notes is not None:
            history.track_notes(self._notes, event)
        for feed in self._feeds or ():  # Walking a weak set is slow even when it is empty.
            feed.push(commit)
        self.session.observer.commit(self.name, commit)
        return commit

    def move(self, head: Commit, *, remember: bool = True) -> None:
        """Without `remember`, the move is forward along a record, and so no revert."""
        (self.store.refs.move if remember else self.store.refs.advance)(self.id, head.seq)
        self.head, self._log, self._notes = head, None, None

    def log(self) -> list[Commit]:
        if self._log is None:
            self._log = self.store.graph.log(self.head.seq)
        return self._log

    def notes(self) -> list[str]:
        """The injected notes that no model call has carried yet."""
        if self._notes is None:
            self._notes = []
            for commit in self.log():
                history.track_notes(self._notes, commit.event)
        return self._notes

    def feed(self, since: Commit) -> Feed:
        """The commits after `since`; if that is not in the log, those after the point where the two part."""
        backlog = (
            [] if since.seq == self.head.seq else history.after(self.log(), self.store.graph.log(since.seq))
        )
        self._feeds.add(feed := Feed(backlog, bool(self.closed)))
        return feed

    def _nearby(self) -> Iterator[bytes]:
        yield from self.store.graph.snapshots(self.head.seq)
        if self.session.last_import:
            yield self.session.last_import

    async def prepare(self) -> None:
        await (await self.session.backend.get()).prepare(self.head.snapshot, self._nearby)

    async def execute(self, job: Job, *, plain_shell: bool = False) -> Finished:
        """Run a command on the head's state, or on its files with the default shell. The caller holds `files`."""
        if self._sandbox is None:
            self._sandbox = (await self.session.backend.get()).sandbox()
        state = self.head.state
        if plain_shell:
            state = State(state.snapshot, state.tree, ShellState(processes=state.shell.processes))
        done = await self._sandbox.run(state, self._nearby, job)
        if done.restarted:
            self.append(Restarted(tuple(shlex.join(process.argv) for process in done.restarted)))
        return done

    async def halt(self, why: str) -> None:
        """Stop every task, which stays resumable, and end every process."""
        while self.runs or self._sandbox:
            for run in list(self.runs):
                await run.stop(
                    ShepherdError(f"The task was stopped, because its scope {self.name} was {why}.")
                )
            sandbox, self._sandbox = self._sandbox, None
            if sandbox is not None:
                await sandbox.stop()

    def release(self, why: str) -> None:
        self.closed = self.closed or why
        self._log = None
        self.store.refs.unlock(self.id)
        self.session.live.pop(self.id, None)
        for feed in self._feeds:
            feed.push(None)

    async def close(self) -> None:
        try:
            await self.halt("closed")
        finally:
            self.release(
                f"The scope {self.name} is closed. Open it again with sp.open(branch={self.name!r})."
            )
