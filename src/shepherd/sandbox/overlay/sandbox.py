"""One scope's overlay: mounting a snapshot's layers, and making layers of what its commands change."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Callable
from contextlib import AsyncExitStack, nullcontext, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shepherd.errors import ShepherdError, StorageError
from shepherd.sandbox.capture import Captured
from shepherd.sandbox.channel import Channel
from shepherd.sandbox.config import BackendConfig
from shepherd.sandbox.helper.messages import Changes, Mount, Ready
from shepherd.sandbox.overlay.checkpoint_cache import CheckpointCache
from shepherd.sandbox.overlay.costs import Usage
from shepherd.sandbox.overlay.holders import Holders
from shepherd.sandbox.overlay.layer_cache import Layer
from shepherd.sandbox.overlay.layers import Layers, Upper
from shepherd.sandbox.overlay.network import outbound
from shepherd.sandbox.overlay.spares import SparePool
from shepherd.sandbox.protocol import BaseCandidates, Finished, Job
from shepherd.sandbox.shell import Shell
from shepherd.sandbox.stat_cache import StatCache
from shepherd.sandbox.supervised import SupervisedSandbox
from shepherd.sandbox.threads import in_thread
from shepherd.trace.causes import remedy
from shepherd.trace.commits import ShellState, State
from shepherd.trace.directory.scan import Progress
from shepherd.trace.images import Account

if TYPE_CHECKING:
    from shepherd.sandbox.proxy.server import Proxy

_FEW_NAMES, _FEW_BYTES = 64, 1 << 20
"""An upper directory with no more than this stays mounted, since it is quick to look at and to copy."""
_BYTES_WORTH_A_NAME, _MANY_NAMES = 1 << 20, 500
"""Each name costs a look in every step, which a large file that need not be copied up again makes up for.
From this many on, the helper watches for changes."""
_IDLE_SECONDS, _MOST_STEPS_WITHOUT_LAYER = 0.005, 32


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
        await config.idle.share(snapshot)
        await in_thread(obtain, config.progress)
        return made.pop()
    except OSError as error:
        raise StorageError(
            f"Cannot write the commit's files under {config.cache.path}: {error}.", hint=remedy(error)
        ) from error
    finally:
        for abandoned in made:
            layers.release(abandoned)


async def write_layer(
    config: BackendConfig, layers: Layers, snapshot: bytes, base_candidates: BaseCandidates
) -> None:
    layers.release(await hold_layer(config, layers, snapshot, base_candidates))


@dataclass
class _Overlay:
    """A mount, as of its last capture."""

    below: Layer
    """The top lower layer, which is held."""
    base: bytes
    snapshot: bytes
    """What the lower layers show, and what the whole does."""
    has_layer: bytes
    """The latest of its snapshots that has been given a layer."""
    stat_cache: StatCache = field(default_factory=StatCache)
    usage: Usage = field(default_factory=Usage)
    is_exact: bool = True
    """False if it has files that the snapshot could not hold."""

    @property
    def is_light(self) -> bool:
        return self.usage.cost.size <= _FEW_BYTES

    @property
    def is_worth_keeping(self) -> bool:
        cost, names, copied = self.usage
        most_names = min(_FEW_NAMES + copied // _BYTES_WORTH_A_NAME, _MANY_NAMES)
        return self.is_exact and names <= most_names and cost.size - copied <= _FEW_BYTES + copied


class OverlaySandbox(SupervisedSandbox):
    """The overlay stays mounted from one command to the next, which keeps the kernel's caches warm.

    Forks need layers. After a small change, one is written from the store while the sandbox is idle. An upper
    directory that has grown large is then unmounted and becomes a layer itself, unless processes are using it. If it is
    large only through files that it took from below, such as a database, that waits until a fork asks for it.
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
        on_layer: Callable[[State], None],
    ) -> None:
        """`shell_for` gives the shell of a snapshot, and `scratch` is where the upper directories lie.

        `on_layer` is told of each state that is given a layer while the sandbox is idle.
        """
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
        self._on_layer = on_layer
        self._channel: Channel | None = None
        self._network = AsyncExitStack()
        self._upper = ""
        self._overlay: _Overlay | None = None
        self._next_shell: ShellState | None = None
        """The state in which the next command will probably start. None before a supervisor's first command."""
        self._timer: asyncio.TimerHandle | None = None
        self._writing: asyncio.Task[None] | None = None
        self._unmounting: asyncio.Task[None] | None = None
        self._steps_without_layer = 0

    async def run(self, state: State, base_candidates: BaseCandidates, job: Job) -> Finished:
        self._cancel_timer()
        if job.resume and state.memory:  # Each takes a core for a while, the first time.
            await asyncio.gather(
                self._holders.pool(state.memory.checkpoint),
                write_layer(self.config, self._layers, state.snapshot, base_candidates),
            )
        with self._proxy.during(job) if self._proxy else nullcontext():
            return await super().run(state, base_candidates, job)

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
        if self._overlay is None:
            layer = await hold_layer(self.config, self._layers, snapshot, base_candidates)
            self._overlay = _Overlay(layer, snapshot, snapshot, snapshot)
            mount = {
                "layers": self._layers.paths(layer),
                "project": shell.project,
                "excluded_paths": self.config.excluded_paths(snapshot),
            }
        return self._channel or await self._take(self._spares, mount), shell, mount

    async def _take(self, pool: SparePool, mount: Mount | None = None) -> Channel:
        self._pool = pool
        name, self._channel = pool.take(mount)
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

    async def _capture(self, mapped: list[str] | None, changes: Changes | None) -> Captured:
        overlay, channel = self._overlay, self._channel
        assert overlay is not None and channel is not None
        upper = Upper(self._upper, overlay.base, overlay.stat_cache, mapped, changes, self._single_user)
        captured, usage = await in_thread(lambda progress: self._layers.capture(upper, progress))
        overlay.snapshot = captured.root.ref
        if usage is not None:
            overlay.usage, overlay.is_exact = usage, not captured.skipped
            if self.busy and usage.names > _MANY_NAMES:
                await channel.send({"op": "watch"})
        return captured

    async def _after_command(self, job: Job, state: State) -> None:
        overlay, channel = self._overlay, self._channel
        assert overlay is not None and channel is not None
        is_leaving = not self.busy and not overlay.is_worth_keeping
        if is_leaving:
            self._unmounting = self._start_chore(self._unmount_or_stop)
        elif not self.busy and overlay.is_light and overlay.has_layer != overlay.snapshot:
            self._write_layer_soon(overlay, state)
        # Many forks run a single command, so a shell is started ahead only from the second on.
        is_first = self._next_shell is None
        self._next_shell = shell = self._next_shell if self._next_shell and job.stdin else state.shell
        standby = self._shell_for(state.snapshot).standby(shell) if not (is_leaving or is_first) else None
        if standby:
            await channel.send({"op": "standby", "mount": None, "launch": standby})
        pool, self._pool = self._pool, self._spares
        pool.refill_soon(shell)

    def _write_layer_soon(self, overlay: _Overlay, state: State) -> None:
        async def write(snapshot: bytes, nearby: list[bytes]) -> None:
            with suppress(ShepherdError):  # A fork that needs the layer tries again.
                await write_layer(self.config, self._layers, snapshot, lambda: nearby)
                self._on_layer(state)

        def start() -> None:
            if self._writing is None or self._writing.done():
                self._writing = asyncio.create_task(
                    write(overlay.snapshot, [overlay.has_layer, overlay.base])
                )
                overlay.has_layer, self._steps_without_layer = overlay.snapshot, 0

        self._steps_without_layer += 1
        if self._steps_without_layer >= _MOST_STEPS_WITHOUT_LAYER:
            start()
        else:
            self._timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, start)

    def _cancel_timer(self) -> None:
        if self._timer is not None:
            self._timer.cancel()

    def _disk_load(self) -> float:
        """Upper directories cannot be evicted, so together they may take a quarter of the cache's limit."""
        overlay = self._overlay
        if overlay is None or not overlay.is_worth_keeping:
            return 0
        return 4 * overlay.usage.cost.size / max(self._layers.limit, 1)

    async def share(self, snapshot: bytes) -> None:
        overlay = self._overlay
        if overlay and overlay.snapshot == snapshot and not overlay.is_light and self in self.config.idle:
            self._unmounting = self._start_chore(self._unmount_or_stop)
        if self._unmounting is not None:
            await asyncio.wait([self._unmounting])

    async def _unmount_or_stop(self) -> None:
        try:
            await self._unmount()
        except BaseException:
            self.busy = True
            await self._stop()
            raise

    async def _unmount(self) -> None:
        """Make the upper directory a layer. One that would show what the commit does not hold is left to be removed."""
        overlay, self._overlay = self._overlay, None
        if overlay is None or self._channel is None:
            return
        try:
            await self._channel.send({"op": "unmount"})
            await self._channel.expect(Ready)
            if overlay.is_exact:
                arguments = (self._upper, overlay.snapshot, overlay.below, overlay.usage.cost)
                with suppress(OSError):  # The store has the files, so the layer can be written again.
                    await in_thread(lambda progress: self._layers.adopt(*arguments, progress))
        finally:
            self._layers.release(overlay.below)

    async def _leave(self, *, clean: bool) -> None:
        self._cancel_timer()
        try:
            if self._writing is not None:
                await asyncio.wait([self._writing])
            if clean and self._overlay and not self._overlay.is_light:
                with suppress(ShepherdError):
                    await self._unmount()
        finally:
            await self._hang_up(wait=not clean)

    async def _hang_up(self, *, wait: bool) -> None:
        channel, overlay = self._channel, self._overlay
        self._channel = self._overlay = self._next_shell = self._writing = None
        try:
            if channel is not None and wait:
                await channel.close(wait=True)
            elif channel is not None:
                self._spares.dispose(channel)
        finally:
            if overlay is not None:
                self._layers.release(overlay.below)
            if self._uncounted:
                self._checkpoints.count(self._uncounted)
                self._uncounted = ""
            await self._network.aclose()
