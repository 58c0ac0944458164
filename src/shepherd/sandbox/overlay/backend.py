"""Starting the helper, and keeping sandboxes ready ahead of need."""

from __future__ import annotations

import asyncio
import os
import shutil
import socket
import subprocess
import sys
from collections import deque
from contextlib import suppress
from itertools import count

from shepherd.errors import SandboxUnavailable, StorageError
from shepherd.sandbox.overlay.channel import Channel
from shepherd.sandbox.overlay.helper import wire
from shepherd.sandbox.overlay.layers import Layer, Layers
from shepherd.sandbox.overlay.plan import make_plan
from shepherd.sandbox.overlay.sandbox import OverlaySandbox
from shepherd.sandbox.protocol import Nearby
from shepherd.sandbox.shell import Shell
from shepherd.sandbox.threads import in_thread
from shepherd.trace.cache import Cache
from shepherd.trace.scan import Progress
from shepherd.trace.store import Store

_SPARES = 2
_BOOTSTRAP = f"""\
import sys
sys.path.append({__file__.rsplit("/", 4)[0]!a})
from shepherd.sandbox.overlay.helper.zygote import main
main()"""


class OverlayBackend:
    """Creating one launches the helper, which gets ready while the caller does other work."""

    def __init__(
        self, store: Store, cache: Cache, shell: Shell, host_network: bool, progress: Progress | None
    ) -> None:
        bash = shutil.which("bash", path="/usr/bin:/bin:/usr/local/bin") or shutil.which("bash")
        if bash is None:
            raise SandboxUnavailable("Commands run in bash, which is not installed. Install it.")
        self.bash = bash
        self.shell = shell
        self.cache = cache
        self.trees = store.graph.trees
        self.layers = Layers(self.trees, cache.path, cache.scratch)
        self._progress = progress
        self._spares: deque[tuple[str, Channel]] = deque()
        self._numbers = count()
        self._starting = asyncio.Lock()
        self._ready = False
        plan = make_plan(store.graph.layout, store.path, cache.path, cache.scratch, host_network)
        ours, theirs = socket.socketpair()
        with theirs:
            self._helper = subprocess.Popen(
                [sys.executable, "-I", "-S", "-X", "utf8", "-c", _BOOTSTRAP],
                stdin=theirs.fileno(),
                stdout=subprocess.DEVNULL,
                env={name: os.environ[name] for name in ("LD_LIBRARY_PATH",) if name in os.environ},
                start_new_session=True,
            )
        with suppress(ConnectionError):
            ours.sendall(wire.pack(plan))
        self._control = Channel(ours)

    async def start(self) -> None:
        async with self._starting:
            if not self._ready:
                await self._control.receive()
                self._ready = True
                self.refill()

    def refill(self) -> None:
        while len(self._spares) < _SPARES:
            name = f"{next(self._numbers):08x}"
            ours, theirs = socket.socketpair()
            with theirs, suppress(ConnectionError):  # If the helper is dead, the channel says so when used.
                self._control.socket.setblocking(True)
                socket.send_fds(self._control.socket, [name.encode()], [theirs.fileno()])
            self._control.socket.setblocking(False)
            self._spares.append((name, Channel(ours)))

    async def take(self) -> tuple[str, Channel]:
        """The name and channel of an unused sandbox."""
        await self.start()
        if not self._spares:
            self.refill()
        return self._spares.popleft()

    async def layer(self, snapshot: bytes, nearby: Nearby) -> Layer:
        try:
            return self.layers.find(snapshot) or await in_thread(
                lambda progress: self.layers.obtain(snapshot, nearby, progress), self._progress
            )
        except OSError as error:
            raise StorageError(
                f"Cannot write the commit's files under {self.cache.path}: {error}. Check the free disk space."
            ) from error

    async def prepare(self, snapshot: bytes, nearby: Nearby) -> None:
        await self.layer(snapshot, nearby)

    def sandbox(self) -> OverlaySandbox:
        return OverlaySandbox(self)

    async def close(self) -> None:
        while self._spares:
            await self._spares.pop()[1].close(wait=False)
        # Shutting down works even if a child of this process has inherited the socket.
        with suppress(OSError):
            self._control.socket.shutdown(socket.SHUT_RDWR)
        self._control.socket.close()
        await in_thread(lambda _: self._helper.wait())
