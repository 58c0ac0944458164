"""How a guest starts: afresh, or from the image of one that has done its imports."""

from __future__ import annotations

import ast
import asyncio
import shlex
import site
import socket
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile
from pathlib import Path

from msgspec.structs import replace

from shepherd.errors import ShepherdError
from shepherd.sandbox.helper.messages import Unanswered
from shepherd.sandbox.protocol import BaseCandidates, CommandEnded, Finished, Job, Running
from shepherd.trace.commits import State
from shepherd.trace.events import Restarted
from shepherd.workspace.resources import Resources

READY = "The guest is ready.\n"
_WARM_UP_SECONDS = 60
_LONGEST_IMPORTS = 10_000
# The package is loaded by its file, since in a checkout a sandbox may not list the directory around it.
_START = """\
import gc, importlib.util, sys
gc.set_threshold(50_000)
sys.path += {paths!a}
spec = importlib.util.spec_from_file_location("shepherd", {package!a})
spec.loader.exec_module(sys.modules.setdefault("shepherd", importlib.util.module_from_spec(spec)))
from shepherd.runtime.isolated.guest import main
main({arguments})
"""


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
        start = _START.format(
            paths=[str(Path(__file__).parents[3]), *site.getsitepackages(), site.getusersitepackages()],
            package=str(Path(__file__).parents[2] / "__init__.py"),
            arguments=f"{self.imports!a}, {READY!a}" if warm_up else "",
        )
        return f'cd "$SHEPHERD_PROJECT"; exec {shlex.quote(sys.executable)} -I -B -c {shlex.quote(start)}'

    async def run(self, session: Resources, job: Job, state: State | None = None) -> Finished:
        sandbox = (await session.backends.get(offline=self.offline, allow=self.allow)).sandbox()
        try:
            return await sandbox.run(state or self.state, self.nearby, job)
        finally:
            await sandbox.stop()


class WarmUp:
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
        self._said = (self._said + data)[-len(READY) :]
        if self._said == READY.encode():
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
