"""One scope's overlay: mount a snapshot's layers, and turn the upper directory into the next layer."""

from __future__ import annotations

import os
from contextlib import AsyncExitStack
from typing import TYPE_CHECKING, Any

from shepherd.sandbox.capture import Captured, Known
from shepherd.sandbox.channel import Channel
from shepherd.sandbox.overlay.layer_cache import Layer
from shepherd.sandbox.overlay.layers import Upper
from shepherd.sandbox.overlay.network import outbound
from shepherd.sandbox.protocol import BaseCandidates, Job
from shepherd.sandbox.shell import Shell
from shepherd.sandbox.supervised import SupervisedSandbox
from shepherd.trace.commits import ShellState
from shepherd.trace.directory.scan import Progress

if TYPE_CHECKING:
    from shepherd.sandbox.overlay.backend import OverlayBackend


class OverlaySandbox(SupervisedSandbox):
    """After a command that changed files the overlay is unmounted, and its upper directory becomes a layer.

    While a background process holds the mount that cannot be done, so the changes are read and left in place.
    """

    top = "view"

    def __init__(self, backend: OverlayBackend) -> None:
        super().__init__(backend.setting)
        self._backend = backend
        self._channel: Channel | None = None
        self._network = AsyncExitStack()
        self._upper = ""
        self._mounted: tuple[Layer, bytes] | None = None
        """The top lower layer, which is held, and its snapshot."""
        self._known: Known = {}

    async def _enter(
        self, snapshot: bytes, nearby: BaseCandidates, job: Job
    ) -> tuple[Channel, Shell, dict[str, Any]]:
        backend, shell = self._backend, self._backend.shell(snapshot)
        mounts: dict[str, Any] = {"layers": None}
        if self._mounted is None:
            layer = await backend.layer(snapshot, nearby)
            self._mounted, self._known = (layer, snapshot), {}
            layers = [f"{backend.layers.name}/{each.directory}" for each in layer.stack()]
            mounts = {
                "layers": layers,
                "project": shell.project,
                "unrecorded": backend.setting.unrecorded(snapshot),
            }
        if self._channel is None:
            name, self._channel = backend.take()
            self._upper = os.path.join(backend.cache.path, backend.scratch, name)
            if backend.setting.network is True:
                await self._network.enter_async_context(outbound(await self._channel.sender()))
        return self._channel, shell, mounts

    def _has_own_loopback(self) -> bool:
        return self.setting.network != "host"

    def _answered(self, shell: ShellState) -> None:
        self._backend.expect(shell)

    def _capture(self, progress: Progress, mapped: list[str] | None) -> Captured:
        assert self._mounted is not None
        upper = Upper(self._upper, *self._mounted, self.busy, self._known, mapped, self._backend.sole)
        captured, self._known = self._backend.layers.capture(upper, progress)
        if not self.busy:
            self._unmounted()
        return captured

    def _unmounted(self) -> None:
        mounted, self._mounted = self._mounted, None
        if mounted is not None:
            self._backend.layers.release(mounted[0])

    async def _leave(self, *, clean: bool) -> None:
        channel, self._channel = self._channel, None
        try:
            if channel is not None:
                await channel.close(wait=not clean)
        finally:
            self._unmounted()
            await self._network.aclose()
