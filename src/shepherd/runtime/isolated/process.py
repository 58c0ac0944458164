"""A guest's process in its sandbox. Starting Python takes a while, so repeated runs fork one that has started."""

from __future__ import annotations

import ast
import asyncio
import logging
import shlex
import site
import socket
import sys
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from shepherd.engine.scheduler import InContext
from shepherd.errors import ShepherdError
from shepherd.sandbox.helper.messages import Unanswered
from shepherd.sandbox.protocol import BaseCandidates, CommandEnded, Finished, Job, NotResumed, Running
from shepherd.trace.commits import Commit, ShellState, State
from shepherd.trace.directory.importer import without_project
from shepherd.trace.events import Restarted
from shepherd.trace.images import settings_of
from shepherd.workspace.policy import ScopePolicy
from shepherd.workspace.resources import Resources

_log = logging.getLogger(__name__)

_READY = "The guest is ready.\n"
_WARM_UP_SECONDS = 60
_MOST_IMAGES = 4
_LONGEST_IMPORTS = 10_000


def leading_imports(source: str) -> str:
    """The imports with which the source begins. Running them early changes nothing, as no other code precedes them."""
    module = ast.parse(source)
    body = module.body[ast.get_docstring(module) is not None :]
    text = "\n".join(
        map(ast.unparse, takewhile(lambda each: isinstance(each, ast.Import | ast.ImportFrom), body))
    )
    return text if len(text) <= _LONGEST_IMPORTS else ""


@dataclass(frozen=True)
class Start:
    """All that decides what a guest is like before it gets its source."""

    state: State
    offline: bool
    allow: tuple[str, ...]
    imports: str
    nearby: BaseCandidates = field(compare=False)

    def key(self) -> str:
        return repr((self.state, self.offline, self.allow, self.imports))

    def command(self, *, warm_up: bool = False) -> str:
        """The project comes last on the path, so that none of its files can stand in for the library's."""
        paths = [str(Path(__file__).parents[3]), *site.getsitepackages(), site.getusersitepackages()]
        arguments = f"{self.imports!a}, {_READY!a}" if warm_up else ""
        start = f"import gc, sys; gc.set_threshold(50_000); sys.path += {paths!a}; "
        start += f"from shepherd.runtime.isolated.guest import main; main({arguments})"
        return f'cd "$SHEPHERD_PROJECT"; exec {shlex.quote(sys.executable)} -I -B -c {shlex.quote(start)}'

    async def run(self, session: Resources, job: Job, state: State | None = None) -> Finished:
        sandbox = (await session.backends.get(offline=self.offline, allow=self.allow)).sandbox()
        try:
            return await sandbox.run(state or self.state, self.nearby, job)
        finally:
            await sandbox.stop()


class _WarmUp:
    """The console and the service of a guest that is started only to have its image taken."""

    size: tuple[int, int] | None = None

    def __init__(self) -> None:
        self._ready = asyncio.Event()
        self._said = b""

    async def start(self, listener: socket.socket, running: Running, *, private: bool) -> Mapping[str, str]:
        listener.close()
        self._running = running
        return {}

    def started(self, revived: Restarted | None) -> None:
        pass

    def attach(self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None]) -> None:
        self._type_in = type_in

    def show(self, stream: int, data: bytes) -> None:
        self._said = (self._said + data)[-len(_READY) :]
        if self._said == _READY.encode():
            self._ready.set()

    async def _take_image(self) -> State:
        async def nothing() -> Unanswered:
            return {}

        await self._ready.wait()
        try:
            return await self._running.snapshot(nothing)
        finally:
            self._type_in(b"")

    async def image(self, session: Resources, start: Start) -> State | None:
        """The state of a guest that waits for its source, if this host can keep processes."""
        job = Job(start.command(warm_up=True), _WARM_UP_SECONDS, stdin=None, console=self, service=self)
        taking = asyncio.create_task(self._take_image())
        try:
            with suppress(ShepherdError, CommandEnded):
                await start.run(session, job)
                if taking.done() and (memory := (state := taking.result()).memory) and memory.paused:
                    return replace(state, memory=replace(memory, checkpoint=memory.paused, paused=""))
            return None
        finally:
            taking.cancel()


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
        last_words = done.stderr.decode(errors="replace").replace(_READY, "").strip()[-1000:]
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
                image = asyncio.create_task(_WarmUp().image(session, start))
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
