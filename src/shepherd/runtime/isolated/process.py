"""A guest's process in its sandbox. Starting Python takes a while, so repeated runs fork one that has started."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable
from functools import partial

from shepherd.engine.scheduler import InContext
from shepherd.errors import ShepherdError
from shepherd.runtime.isolated.start import READY, Start, WarmUp
from shepherd.sandbox.protocol import BaseCandidates, Finished, Job, NotResumed
from shepherd.trace.commits import Commit, ShellState, State
from shepherd.trace.directory.importer import without_project
from shepherd.trace.images import settings_of
from shepherd.workspace.policy import ScopePolicy
from shepherd.workspace.resources import Resources

_log = logging.getLogger(__name__)

_MOST_IMAGES = 4


class GuestProcess:
    """The console of the guest's command. `ended` gives the reason, once it has."""

    size: tuple[int, int] | None = None

    def __init__(
        self, session: Resources, start: Start, image: Awaitable[State | None] | None = None
    ) -> None:
        self._early: list[bytes] = []
        self._type_in: Callable[[bytes], None] = self._early.append
        self.on_output: Callable[[bytes], None] = lambda _: None
        with InContext(None):
            self.ended = asyncio.create_task(self._keep(session, start, image))

    async def _run(self, session: Resources, start: Start, image: Awaitable[State | None] | None) -> Finished:
        if image and (state := await asyncio.shield(image)):
            try:
                return await start.run(
                    session, Job("python", None, stdin=None, console=self, resume=True), state
                )
            except NotResumed as error:
                _log.debug("A loaded task starts Python afresh, since %s.", error)
        return await start.run(session, Job(start.command(), None, stdin=None, console=self))

    async def _keep(
        self, session: Resources, start: Start, image: Awaitable[State | None] | None
    ) -> ShepherdError:
        try:
            done = await self._run(session, start, image)
        except ShepherdError as error:
            return error
        except Exception as error:
            return ShepherdError(f"The loaded task sent something that is not a request: {error!r:.200}.")
        last_words = done.stderr.decode(errors="replace").replace(READY, "").strip()[-1000:]
        return ShepherdError(f"The loaded task's process ended with status {done.exit_code}. {last_words}")

    def attach(self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None]) -> None:
        self._type_in = type_in
        for data in self._early:
            type_in(data)

    def show(self, stream: int, data: bytes) -> None:
        if stream == 1:
            self.on_output(data)

    def write(self, data: bytes) -> None:
        self._type_in(data)

    async def stop(self) -> None:
        self.ended.cancel()
        await asyncio.wait([self.ended])


class Guests:
    """Each process serves one task. When a start comes again, an image is taken for it, and a spare is kept ready."""

    def __init__(self, session: Resources) -> None:
        self._session = session
        _ = session.backends  # They are made first, and so closed after the spare process.
        session.exits.push_async_callback(self.close)
        self._images: dict[str, asyncio.Task[State | None] | None] = {}
        """For each of the latest starts, its image. One that has come only once has none."""
        self._spare: GuestProcess | None = None

    async def take(self, commit: Commit, policy: ScopePolicy, imports: str) -> GuestProcess:
        """It sees the files of `commit`, in a copy whose changes are dropped. Of an image it sees none."""
        session, graph = self._session, self._session.store.graph
        state = State(commit.snapshot, commit.state.tree, ShellState(env=commit.shell.env))
        nearby: BaseCandidates = partial(graph.snapshots, commit.seq)
        if settings_of(graph.trees, commit.root):  # The guest needs the host's Python.
            state, nearby = State((bare := without_project(graph.trees)).ref, bare.tree), tuple
        start = Start(state, policy.offline, policy.allow, imports, nearby)
        key, spare, self._spare = start.key(), self._spare, None
        is_known, is_latest = key in self._images, list(self._images)[-1:] == [key]
        image = self._images.pop(key, None)
        if is_known and image is None and session.settings["processes"] == "keep":
            with InContext(None):
                image = asyncio.create_task(WarmUp().image(session, start))
        self._images[key] = image
        for old in [each for each, task in self._images.items() if not task or task.done()][:-_MOST_IMAGES]:
            del self._images[old]
        if is_latest:
            self._spare = GuestProcess(session, start, image)
        if spare and is_latest and not spare.ended.done():
            return spare
        if spare:
            await spare.stop()
        return GuestProcess(session, start, image)

    async def close(self) -> None:
        if self._spare is not None:
            await self._spare.stop()
        for image in (images := list(filter(None, self._images.values()))):
            image.cancel()
        await asyncio.gather(*images, return_exceptions=True)
