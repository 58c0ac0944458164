"""Starting the helper, and keeping sandboxes ready ahead of need."""

from __future__ import annotations

import asyncio
import os
import socket
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from itertools import count
from typing import Any

from shepherd.errors import StorageError
from shepherd.sandbox.channel import Channel, Helper
from shepherd.sandbox.config import BackendConfig
from shepherd.sandbox.helper import wire
from shepherd.sandbox.overlay import network
from shepherd.sandbox.overlay.layer_cache import Layer
from shepherd.sandbox.overlay.layers import Layers
from shepherd.sandbox.overlay.plan import GIT_CONFIG, host_plan
from shepherd.sandbox.overlay.sandbox import OverlaySandbox
from shepherd.sandbox.protocol import BaseCandidates
from shepherd.sandbox.shell import Shell, host_shell
from shepherd.sandbox.threads import in_thread
from shepherd.trace.causes import remedy
from shepherd.trace.commits import ShellState
from shepherd.trace.directory.scan import Progress
from shepherd.trace.images import Account

_SPARES = 2
_SOCKET_BYTES = 1 << 15
"""This much can be sent without waiting for a reader."""


class OverlayBackend(ABC):
    sole: Account | None = None
    """In an image, the one user that its sandboxes have, if owners are flattened."""

    def __init__(self, setting: BackendConfig) -> None:
        if setting.network is True:
            network.program()
        self.setting = setting
        self.cache = setting.cache
        self.scratch = f"{self.cache.scratch}/{os.urandom(3).hex()}"
        os.makedirs(os.path.join(self.cache.path, self.scratch, "skeleton"))
        self._spares: deque[tuple[str, Channel]] = deque()
        self._numbers = count()
        self._likely = ShellState()
        self._timer: asyncio.TimerHandle | None = None
        plan = self._plan()
        self.layers = self._layers()
        self._helper = Helper("zygote", plan)

    @abstractmethod
    def _plan(self) -> dict[str, Any]: ...

    @abstractmethod
    def shell(self, snapshot: bytes) -> Shell: ...

    def _standby(self, state: ShellState) -> dict[str, Any] | None:
        """How to start a shell in a spare sandbox, if one can start before its files are there."""
        return None

    def _layers(self) -> Layers:
        return Layers(self.setting.store.graph.trees, self.cache.path, self.scratch)

    async def start(self) -> None:
        await self._helper.channel.receive()
        self.refill()

    def expect(self, shell: ShellState) -> None:
        """Forks are likely to start as the last command ended. Their sandboxes come once the caller is answered."""
        self._likely = shell
        if len(self._spares) < _SPARES and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(0.001, self.refill)

    def refill(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        control, standby = self._helper.channel.socket, self._standby(self._likely)
        while len(self._spares) < _SPARES:
            name = f"{next(self._numbers):08x}"
            ours, theirs = socket.socketpair()
            if self.setting.network is True:
                ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
            with theirs, suppress(ConnectionError):  # If the helper is dead, the channel says so when used.
                control.setblocking(True)
                socket.send_fds(control, [name.encode()], [theirs.fileno()])
            control.setblocking(False)
            if standby and len(message := wire.pack({"standby": standby})) < _SOCKET_BYTES:
                with suppress(ConnectionError):
                    ours.sendall(message)
            self._spares.append((name, Channel(ours)))

    def take(self) -> tuple[str, Channel]:
        """The name and channel of an unused sandbox."""
        if not self._spares:
            self.refill()
        return self._spares.popleft()

    async def layer(self, snapshot: bytes, nearby: BaseCandidates) -> Layer:
        """The snapshot's layer, held until it is released."""
        made: list[Layer] = []

        def obtain(progress: Progress) -> None:
            made.append(self.layers.obtain(snapshot, nearby, progress))

        try:
            if (found := self.layers.hold(snapshot)) is not None:
                return found
            await in_thread(obtain, self.setting.progress)
            return made.pop()
        except OSError as error:
            raise StorageError(
                f"Cannot write the commit's files under {self.cache.path}: {error}.", hint=f"{remedy(error)}"
            ) from error
        finally:
            for abandoned in made:
                self.layers.release(abandoned)

    async def prepare(self, snapshot: bytes, nearby: BaseCandidates) -> None:
        self.layers.release(await self.layer(snapshot, nearby))

    def sandbox(self) -> OverlaySandbox:
        return OverlaySandbox(self)

    async def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        while self._spares:
            await self._spares.pop()[1].close(wait=False)
        await self._helper.close()
        self.layers.close()


class HostBackend(OverlayBackend):
    """A project on the host's own system."""

    def __init__(self, setting: BackendConfig) -> None:
        self._shell = host_shell(setting, {}, GIT_CONFIG)
        super().__init__(setting)

    def _plan(self) -> dict[str, Any]:
        return host_plan(self.setting, self.scratch)

    def shell(self, snapshot: bytes) -> Shell:
        return self._shell

    def _standby(self, state: ShellState) -> dict[str, Any] | None:
        return self._shell.standby(state)
