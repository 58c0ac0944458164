"""The branches that this process has open for writing."""

from __future__ import annotations

import asyncio
import dataclasses
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from time import time
from typing import Any, Protocol, cast
from weakref import WeakSet

from msgspec.structs import replace

from shepherd.errors import BranchBusy, ShepherdError, explained
from shepherd.sandbox.protocol import Backend, Finished, Job, Sandbox
from shepherd.sandbox.shell import secret_values
from shepherd.trace import history, stops
from shepherd.trace.branches import Branch
from shepherd.trace.commits import Commit, ShellState, State
from shepherd.trace.events import Event, Intent, Outcome, Refused
from shepherd.trace.info import Info
from shepherd.trace.store import Store
from shepherd.workspace.network import Access
from shepherd.workspace.policy import ScopePolicy
from shepherd.workspace.resources import Resources


class Stoppable(Protocol):
    """A run on a branch."""

    root: str

    async def stop(self, reason: ShepherdError | None = None) -> None: ...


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


class WorkspaceLock(asyncio.Lock):
    refusal = ""
    """Set by a holder that waits for interceptors and pauses, and so must not be waited for."""

    async def __aenter__(self) -> None:
        if self.refusal:
            raise BranchBusy(self.refusal)
        await self.acquire()


class LiveBranch:
    def __init__(self, session: OpenBranches, row: Branch, head: Commit, policy: ScopePolicy) -> None:
        self.session = session
        self.store = session.store
        self.row = row
        """As it was when the branch was opened."""
        self.id, self.name, self.start = row.id, row.name, row.start
        self.head = head
        self.policy = policy
        self.runs: set[Stoppable] = set()
        self.files = WorkspaceLock()
        """Held from reading the head's state until the commit that follows from it."""
        self.closed = ""
        """Why the branch can no longer be written through this object, if so."""
        self.outage = ""
        """What is wrong at the provider, from a model call's failed attempt until a call is answered."""
        self._feeds: WeakSet[Feed] = WeakSet()
        self._sandbox: Sandbox | None = None
        self._backend: Backend | None = None
        self._log: list[Commit] | None = None
        self._notes: list[str] | None = None

    @cached_property
    def ref(self) -> BranchRef:
        return BranchRef(self.session, self.policy, self)

    @cached_property
    def first(self) -> Commit:
        return self.store.graph.ancestor(self.head.seq, 0)

    @property
    def network(self) -> Access:
        if self.policy.offline:
            return False
        return self.session.settings["network"] or list(self.policy.allow) or False

    def check_open(self) -> None:
        if self.closed:
            raise ShepherdError(self.closed)

    def append(
        self,
        event: Event,
        state: State | None = None,
        *,
        info: Info | None = None,
        other: Commit | None = None,
        also: Callable[[int], None] | None = None,
    ) -> Commit:
        self.check_open()
        graph = self.store.graph
        if isinstance(event, Intent) and (access := self.network):
            info = cast(Info, {**(info or {}), "network": access})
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
        vars(self).pop("first", None)

    async def follow(self, head: Commit) -> None:
        """Move on to a later commit that was made elsewhere, as if those up to it had been made here."""
        await self.halt("moved")
        new = self.store.graph.log(head.seq, self.head.index + 1)
        is_forward = head.seq == self.head.seq or (new and new[0].parent_seq == self.head.seq)
        self.move(head, remember=not is_forward)
        for feed in self._feeds:
            for commit in new:
                feed.push(commit)

    def with_forks(self) -> list[LiveBranch]:
        """Itself, and the open branches that were forked from it, or from those."""
        return [
            self,
            *(each for each in self.session.live.values() if each.policy.descends_from(self.policy)),
        ]

    def log(self) -> list[Commit]:
        if self._log is None:
            self._log = self.store.graph.log(self.head.seq)
        return self._log

    def set_options(self, changes: Mapping[str, Any]) -> None:
        """Change the options that the branch keeps for its model calls. None takes one off."""
        options = {
            name: each for name, each in {**self.policy.options, **changes}.items() if each is not None
        }
        if options != self.policy.options:
            self.policy.options = options
            self.store.refs.configure(self.id, {**self.row.settings, "options": options})

    def note_stop(self, error: Exception, began: float) -> None:
        """Keep the cause of a run's end in the store, unless the head is that very failure."""
        event = self.head.event
        if not (isinstance(event, Outcome) and event.error and event.error.message == str(error)):
            self._record(stops.Stop(type(error).__name__, explained(error), began, time()))

    def note_outage(self, problem: str) -> None:
        self.outage = problem
        self._record(stops.Stop("ModelError", problem, time(), time(), is_retrying=True))

    def _record(self, stop: stops.Stop) -> None:
        cause = stop.cause
        for value in secret_values(os.environ):  # The error of a user's own model may repeat its key.
            cause = cause.replace(value, "[secret]")
        if not self.closed:
            with suppress(ShepherdError):  # The store itself may be what is wrong.
                stops.record(self.store.graph, self.head.seq, self.id, replace(stop, cause=cause[:4000]))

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

    def _image_snapshots(self) -> list[bytes]:
        """That of the image which the branch began from, then those of its layers."""
        image = self.first.other_seq
        return [] if image is None else list(self.store.graph.snapshots(image))

    def _nearby(self) -> Iterator[bytes]:
        yield from self.store.graph.snapshots(self.head.seq)
        yield from self._image_snapshots()
        if self.session.last_import:
            yield self.session.last_import

    async def backend(self) -> Backend:
        """The backend for an ordinary command at the head, once it is known to work."""
        return await self.session.backends.get(
            self.head.snapshot, offline=self.policy.offline, allow=self.policy.allow
        )

    async def prepare(self) -> None:
        """An image and its lowest layer are written out apart, so that other branches and images share them."""
        backend = await self.backend()
        image = self._image_snapshots()
        for snapshot in (*image[-1:], *image[:1]):
            await backend.prepare(snapshot, lambda: image)
        await backend.prepare(self.head.snapshot, self._nearby)

    @property
    def has_processes(self) -> bool:
        return self._sandbox is not None and self._sandbox.busy

    async def execute(
        self, job: Job, *, fresh_shell: ShellState | None = None, on: State | None = None
    ) -> Finished:
        """Run a command on the head's state, or `on` another. The caller holds `files`.

        With `fresh_shell`, it starts from that shell, and the branch keeps its own.
        """
        state = own = on or self.head.state
        backend = await self.session.backends.get(
            state.snapshot, job, offline=self.policy.offline, allow=self.policy.allow
        )
        if self.policy.allow:
            job = dataclasses.replace(job, on_refusal=self._record_refusal)
        if self._sandbox is None or backend is not self._backend:
            former, self._sandbox, self._backend = self._sandbox, backend.sandbox(), backend
            if former is not None:
                await former.stop()
        if fresh_shell is not None:
            state = replace(state, shell=replace(fresh_shell, processes=own.shell.processes))
        done = await self._sandbox.run(state, self._nearby, job)
        if done.revived:
            self.append(done.revived)
        if fresh_shell is None:
            return done
        shell = replace(own.shell, processes=done.state.shell.processes)
        return dataclasses.replace(done, state=replace(done.state, shell=shell))

    def _record_refusal(self, host: str) -> None:
        self.append(Refused(host))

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

    async def drop(self) -> None:
        """Close it and remove it, with nothing compensated."""
        await self.halt("closed")
        self.store.refs.move(self.id, None)
        await self.close()

    async def close(self) -> None:
        try:
            await self.halt("closed")
        finally:
            self.release(
                f"The scope {self.name} is closed. Open it again with sp.open(branch={self.name!r})."
            )


class BranchRef:
    """What a scope stands for: a branch, or for a replayed body the way to get one when it is first needed."""

    def __init__(
        self, session: OpenBranches, policy: ScopePolicy, source: LiveBranch | Callable[[], LiveBranch]
    ) -> None:
        self.session = session
        self.scope: object = None
        """The one public object for it, once there is one."""
        self._first_policy = policy
        self._source = source

    @property
    def attached(self) -> LiveBranch | None:
        return self._source if isinstance(self._source, LiveBranch) else None

    @property
    def branch(self) -> LiveBranch:
        if not isinstance(self._source, LiveBranch):
            self._source = self._source()
        return self._source

    @property
    def policy(self) -> ScopePolicy:
        return self.attached.policy if self.attached else self._first_policy


class OpenBranches(Resources):
    def __init__(self, store: Store, loaders: Mapping[str, Callable[..., Any]], **settings: Any) -> None:
        """`loaders` make the objects of the layers above from what a trace holds of them."""
        super().__init__(store, **settings)
        self.loaders = loaders
        self.live: dict[int, LiveBranch] = {}
        self.objects: dict[tuple[int, str], Any] = {}
        """By execution and role, the tasks, tools and arguments that it was given. They may have no importable name."""
        self._closing = False

    def _check_open(self) -> None:
        if self._closing:
            raise ShepherdError("The sp.open block of this scope has ended.", hint="Open the project again.")

    def _allowed(self, kept: Iterable[str]) -> tuple[str, ...]:
        """The hosts that a branch has kept, with the session's. A session that names none at all takes them away."""
        given = self.settings["allow"]
        return () if given == () else tuple(sorted({*kept, *(given or ())}))

    def attach(self, row: Branch, policy: ScopePolicy) -> LiveBranch:
        self._check_open()
        kept = tuple(row.settings.get("allow", ()))
        policy.allow = self._allowed((*kept, *policy.allow))
        if (branch := self.live.get(row.id)) is not None:
            policy.absorb(branch.policy)
            branch.policy = policy
            return branch
        row = self.store.refs.lock(row)
        try:
            head = self.store.graph.get(row.head)
        except ShepherdError:
            self.store.refs.unlock(row.id)
            raise
        if policy.allow != kept:
            row = replace(row, settings={**row.settings, "allow": list(policy.allow)})
            self.store.refs.configure(row.id, row.settings)
        self.live[row.id] = branch = LiveBranch(self, row, head, policy)
        return branch

    def create(
        self, name: str | None, head: Commit, policy: ScopePolicy, parent: str | None = None
    ) -> LiveBranch:
        self._check_open()
        policy.allow = self._allowed(policy.allow)
        settings = policy.settings()
        stem = "main" if parent is None else "fork-"
        row = self.store.refs.create(
            name, stem, head.seq, {**settings, **({"from": parent} if parent else {})}
        )
        self.live[row.id] = branch = LiveBranch(self, row, head, policy)
        return branch

    async def close_branches(self) -> None:
        self._closing = True
        while self.live:  # Oldest first, so that a meta-agent stops before it can see its workers stop.
            await next(iter(self.live.values())).close()
