"""A guest's process in its sandbox. Starting Python takes a while, so repeated runs find the next one ready."""

from __future__ import annotations

import asyncio
import shlex
import site
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from shepherd.engine.scheduler import InContext
from shepherd.errors import ShepherdError
from shepherd.sandbox.protocol import BaseCandidates, Job
from shepherd.trace.commits import Commit, ShellState, State
from shepherd.trace.directory.importer import without_project
from shepherd.trace.images import settings_of
from shepherd.workspace.policy import ScopePolicy
from shepherd.workspace.resources import Resources


def _command() -> str:
    """The project comes last on the path, so that none of its files can stand in for the library's."""
    paths = [str(Path(__file__).parents[3]), *site.getsitepackages(), site.getusersitepackages()]
    start = f"import gc, sys; gc.set_threshold(50_000); sys.path += {paths!a}; "
    start += "from shepherd.runtime.isolated.guest import main; main()"
    return f'cd "$SHEPHERD_PROJECT"; exec {shlex.quote(sys.executable)} -I -B -c {shlex.quote(start)}'


class GuestProcess:
    """The console of the guest's command. `ended` gives the reason, once it has."""

    size: tuple[int, int] | None = None

    def __init__(
        self, session: Resources, state: State, nearby: BaseCandidates, offline: bool, allow: tuple[str, ...]
    ) -> None:
        self._early: list[bytes] = []
        self._type_in: Callable[[bytes], None] = self._early.append
        self.on_output: Callable[[bytes], None] = lambda _: None
        with InContext(None):
            self.ended = asyncio.create_task(self._keep(session, state, nearby, offline, allow))

    async def _keep(
        self, session: Resources, state: State, nearby: BaseCandidates, offline: bool, allow: tuple[str, ...]
    ) -> ShepherdError:
        try:
            sandbox = (await session.backends.get(offline=offline, allow=allow)).sandbox()
            try:
                done = await sandbox.run(state, nearby, Job(_command(), None, stdin=None, console=self))
            finally:
                await sandbox.stop()
        except ShepherdError as error:
            return error
        except Exception as error:
            return ShepherdError(f"The loaded task sent something that is not a request: {error!r:.200}.")
        last_words = done.stderr.decode(errors="replace").strip()[-1000:]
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
    """Each process serves one task. When two in a row start from the same state, a third is started for it."""

    def __init__(self, session: Resources) -> None:
        self._session = session
        _ = session.backends  # They are made first, and so closed after the spare process.
        session.exits.push_async_callback(self.close)
        self._latest: tuple[State, bool, tuple[str, ...]] | None = None
        self._spare: GuestProcess | None = None

    async def take(self, start: Commit, policy: ScopePolicy) -> GuestProcess:
        """It sees the files of `start`, in a copy whose changes are dropped. Of an image it sees none."""
        graph = self._session.store.graph
        state = State(start.snapshot, start.state.tree, ShellState(env=start.shell.env))
        nearby: BaseCandidates = partial(graph.snapshots, start.seq)
        if settings_of(graph.trees, start.root):  # The guest needs the host's Python.
            state, nearby = State((bare := without_project(graph.trees)).ref, bare.tree), tuple
        new = partial(GuestProcess, self._session, state, nearby, policy.offline, policy.allow)
        wanted = (state, policy.offline, policy.allow)
        again, self._latest = self._latest == wanted, wanted
        if not again:
            await self.close()
            return new()
        taken = self._spare if self._spare and not self._spare.ended.done() else new()
        self._spare = new()
        return taken

    async def close(self) -> None:
        spare, self._spare = self._spare, None
        if spare is not None:
            await spare.stop()
