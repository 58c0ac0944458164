"""One scope's overlay: mount a snapshot's layers, and turn the upper directory into the next layer."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext
from typing import TYPE_CHECKING

from shepherd.errors import StorageError
from shepherd.sandbox.capture import Captured, StatCache
from shepherd.sandbox.channel import Channel
from shepherd.sandbox.config import BackendConfig
from shepherd.sandbox.helper.messages import Mount
from shepherd.sandbox.overlay.checkpoint_cache import CheckpointCache
from shepherd.sandbox.overlay.holders import Holders
from shepherd.sandbox.overlay.layer_cache import Layer
from shepherd.sandbox.overlay.layers import Layers, Upper
from shepherd.sandbox.overlay.network import outbound
from shepherd.sandbox.overlay.spares import SparePool
from shepherd.sandbox.protocol import BaseCandidates, Finished, Job
from shepherd.sandbox.shell import Shell
from shepherd.sandbox.supervised import SupervisedSandbox
from shepherd.sandbox.threads import in_thread
from shepherd.trace.causes import remedy
from shepherd.trace.commits import ShellState, State
from shepherd.trace.directory.scan import Progress
from shepherd.trace.images import Account

if TYPE_CHECKING:
    from shepherd.sandbox.proxy.server import Proxy


async def hold_layer(
    config: BackendConfig, layers: Layers, snapshot: bytes, base_candidates: BaseCandidates
) -> Layer:
    """The snapshot's layer, written first if it is not cached. It is held until the caller releases it."""
    made: list[Layer] = []

    def obtain(progress: Progress) -> None:
        made.append(layers.obtain(snapshot, base_candidates, progress))

    try:
        if (found := layers.hold(snapshot)) is not None:
            return found
        await in_thread(obtain, config.progress)
        return made.pop()
    except OSError as error:
        raise StorageError(
            f"Cannot write the commit's files under {config.cache.path}: {error}.", hint=remedy(error)
        ) from error
    finally:
        for abandoned in made:
            layers.release(abandoned)


class OverlaySandbox(SupervisedSandbox):
    """After a command that changed files the overlay is unmounted, and its upper directory becomes a layer.

    While a background process holds the mount that cannot be done, so the changes are read and left in place.
    """

    top = "view"

    def __init__(
        self,
        config: BackendConfig,
        layers: Layers,
        spares: SparePool,
        holders: Holders,
        checkpoints: CheckpointCache,
        shell_for: Callable[[bytes], Shell],
        scratch: str,
        single_user: Account | None,
        proxy: Proxy | None,
    ) -> None:
        """`shell_for` gives the shell of a snapshot, and `scratch` is where the upper directories lie."""
        super().__init__(config)
        self._layers = layers
        self._spares = spares
        self._holders, self._checkpoints = holders, checkpoints
        self._pool = spares
        """The pool that the supervisor came from."""
        self._uncounted = ""
        """The latest checkpoint, which may not have been written yet."""
        self._shell_for = shell_for
        self._scratch = scratch
        self._single_user = single_user
        self._proxy = proxy
        self._channel: Channel | None = None
        self._network = AsyncExitStack()
        self._upper = ""
        self._mounted: tuple[Layer, bytes] | None = None
        """The top lower layer, which is held, and its snapshot."""
        self._stat_cache: StatCache = {}

    async def run(self, state: State, base_candidates: BaseCandidates, job: Job) -> Finished:
        if job.resume and state.memory:  # Each takes a core for a while, the first time.
            await asyncio.gather(
                self._holders.pool(state.memory.checkpoint),
                self._write_layer(state.snapshot, base_candidates),
            )
        with self._proxy.during(job) if self._proxy else nullcontext():
            return await super().run(state, base_candidates, job)

    async def _write_layer(self, snapshot: bytes, base_candidates: BaseCandidates) -> None:
        self._layers.release(await hold_layer(self.config, self._layers, snapshot, base_candidates))

    def unblock_egress(self) -> None:
        if self._proxy:
            self._proxy.blocked = False

    def _explanation(self, stderr: bytes) -> bytes:
        reasons = self._proxy.refusals.values() if self._proxy else ()
        return "".join(f"[{reason}]\n" for reason in reasons).encode()

    async def _enter(
        self, snapshot: bytes, base_candidates: BaseCandidates, job: Job
    ) -> tuple[Channel, Shell, Mount | None]:
        shell = self._shell_for(snapshot)
        mount: Mount | None = None
        if self._mounted is None:
            layer = await hold_layer(self.config, self._layers, snapshot, base_candidates)
            self._mounted, self._stat_cache = (layer, snapshot), {}
            layers = [f"{self._layers.name}/{each.directory}" for each in layer.stack()]
            mount = {
                "layers": layers,
                "project": shell.project,
                "excluded_paths": self.config.excluded_paths(snapshot),
            }
        return self._channel or await self._take(self._spares), shell, mount

    async def _take(self, pool: SparePool) -> Channel:
        self._pool = pool
        name, self._channel = pool.take()
        self._upper = os.path.join(self._scratch, name)
        if self.config.network is True:
            await self._network.enter_async_context(outbound(await self._channel.sender()))
        if self._proxy:
            await self._network.enter_async_context(self._proxy.serving(self._channel))
        return self._channel

    async def _load(self, checkpoint: str) -> str:
        pool = await self._holders.pool(checkpoint)
        if isinstance(pool, str):
            return pool
        await self._take(pool)
        return ""

    async def _saved(self, checkpoint: str) -> None:
        finished, self._uncounted = self._uncounted, checkpoint
        if finished and self._checkpoints.count(finished):
            await in_thread(lambda _: self._checkpoints.trim())

    def _has_own_loopback(self) -> bool:
        return self.config.network != "host"

    def _after_command(self, shell: ShellState) -> None:
        pool, self._pool = self._pool, self._spares
        pool.refill_soon(shell)

    def _capture(self, progress: Progress, mapped: list[str] | None) -> Captured:
        assert self._mounted is not None
        upper = Upper(self._upper, *self._mounted, self.busy, self._stat_cache, mapped, self._single_user)
        captured, self._stat_cache = self._layers.capture(upper, progress)
        if not self.busy:
            self._unmounted()
        return captured

    def _unmounted(self) -> None:
        mounted, self._mounted = self._mounted, None
        if mounted is not None:
            self._layers.release(mounted[0])

    async def _leave(self, *, clean: bool) -> None:
        channel, self._channel = self._channel, None
        try:
            if channel is not None:
                await channel.close(wait=not clean)
        finally:
            self._unmounted()
            if self._uncounted:
                self._checkpoints.count(self._uncounted)
                self._uncounted = ""
            await self._network.aclose()
