"""The commands and tasks that an MCP client has started, which may outlast the call that started them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from shepherd.errors import BranchBusy, InvalidValue
from shepherd.models.wire import Json
from shepherd.presentation.summary import summary
from shepherd.runtime.leases import BranchLeases
from shepherd.workspace.branch import LiveBranch

_TAIL_BYTES = 2000
_LINE = 200


class Work:
    """A command, or a resumed task, on one branch. It is a command's `Console`, to keep the end of its output."""

    size: tuple[int, int] | None = None

    def __init__(
        self,
        lease: AbstractAsyncContextManager[LiveBranch],
        act: Callable[[LiveBranch, Work], Awaitable[Json]],
        *,
        is_command: bool,
    ) -> None:
        self.is_command = is_command
        self.is_detached = False
        """Whether the call that started it has returned."""
        self.stopping = asyncio.Event()
        self.tail = b""
        self._has_begun = False
        self.task = asyncio.create_task(self._run(lease, act))
        # The client may never ask for the result, and asyncio logs an error that nobody has seen.
        self.task.add_done_callback(lambda task: task.cancelled() or task.exception())

    async def _run(
        self,
        lease: AbstractAsyncContextManager[LiveBranch],
        act: Callable[[LiveBranch, Work], Awaitable[Json]],
    ) -> Json:
        async with lease as branch:
            self._has_begun = True
            return await act(branch, self)

    def attach(self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None]) -> None:
        """A command gets no input."""

    def show(self, stream: int, data: bytes) -> None:
        self.tail = (self.tail + data)[-_TAIL_BYTES:]

    def stop(self) -> None:
        """A command ends as if its time were up, and so keeps its files and output. A task stays resumable."""
        if not self.stopping.is_set():
            self.stopping.set()
            if not (self.is_command and self._has_begun):
                self.task.cancel()


class Workload:
    """All the work of one server."""

    def __init__(self, leases: BranchLeases) -> None:
        self._leases = leases
        self._latest: dict[str, Work] = {}
        self._unfinished: set[Work] = set()

    async def _settled(self) -> None:
        """Wait for the work that is being stopped, since it holds its branch and that branch's forks until then."""
        if stopping := [work.task for work in self._unfinished if work.stopping.is_set()]:
            await asyncio.wait(stopping)

    def _running(self, name: str) -> Work | None:
        work = self._latest.get(name)
        return work if work and not work.task.done() and not work.stopping.is_set() else None

    def _check_free(self, name: str) -> None:
        """Calls on one branch take turns, but none waits for work that the client has left running."""
        if (work := self._running(name)) and work.is_detached:
            raise BranchBusy(f"Work is still running on {name}.", hint="Call wait or cancel, or use a fork.")

    @asynccontextmanager
    async def branch(self, name: str) -> AsyncIterator[LiveBranch]:
        """The branch, for a change that takes no time."""
        self._check_free(name)
        async with self._lease(name) as branch:
            yield branch

    @asynccontextmanager
    async def _lease(self, name: str) -> AsyncIterator[LiveBranch]:
        await self._settled()
        async with self._leases.branch(name) as branch:
            yield branch

    async def run(
        self,
        name: str,
        act: Callable[[LiveBranch, Work], Awaitable[Json]],
        seconds: float | None,
        *,
        is_command: bool,
    ) -> Json:
        """Start work, and wait for it for at most `seconds`. If this call is cancelled, the work is stopped."""
        _check_seconds(seconds)
        if not is_command and (work := self._running(name)) and not work.is_command:
            return await self.wait(name, seconds)  # The branch's task has been resumed already.
        self._check_free(name)
        work = self._latest[name] = Work(self._lease(name), act, is_command=is_command)
        self._unfinished.add(work)
        work.task.add_done_callback(lambda _: self._unfinished.discard(work))
        try:
            await asyncio.wait([work.task], timeout=seconds)
        except asyncio.CancelledError:
            work.stop()
            raise
        work.is_detached = True
        return self._report(name, work)

    async def wait(self, name: str, seconds: float | None) -> Json:
        _check_seconds(seconds)
        work = self._find(name)
        await asyncio.wait([work.task], timeout=seconds)
        return self._report(name, work)

    async def cancel(self, name: str) -> Json:
        work = self._find(name)
        if not work.task.done():
            work.stop()
        return await self.wait(name, None)

    async def close(self) -> None:
        for work in self._unfinished:
            work.stop()
        await self._settled()

    def _find(self, name: str) -> Work:
        if name not in self._latest:
            self._leases.store.branch(name)
            raise InvalidValue(
                f"This server has started no work on {name}.", hint="Call exec or resume first."
            )
        return self._latest[name]

    def _report(self, name: str, work: Work) -> Json:
        if work.task.done() and not work.task.cancelled():
            return work.task.result()
        head = self._leases.store.commit(name)
        state = {"step": head.index, "summary": summary(head.event)[:_LINE]}
        if work.task.cancelled():
            return {"cancelled": True, **state}
        output = {"output": work.tail.decode(errors="replace")} if work.is_command else {}
        return {"running": True, **state, **output, "hint": "Call wait for the result, or cancel."}


def _check_seconds(seconds: float | None) -> None:
    if seconds is not None and not seconds >= 0:
        raise InvalidValue(f"Cannot wait for {seconds} seconds.", hint="Give a number from 0 up.")
