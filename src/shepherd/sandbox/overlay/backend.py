"""The overlay backend: a zygote, its spare sandboxes and the layers that they mount."""

from __future__ import annotations

import os
import subprocess
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from typing import TYPE_CHECKING

from shepherd.errors import ShepherdError
from shepherd.sandbox.channel import Helper
from shepherd.sandbox.config import BackendConfig
from shepherd.sandbox.helper.messages import Launch, Mount, Ready, Standby, ZygotePlan
from shepherd.sandbox.interpreter import start_zygote
from shepherd.sandbox.overlay import network
from shepherd.sandbox.overlay.checkpoint_cache import CheckpointCache
from shepherd.sandbox.overlay.holders import Holders
from shepherd.sandbox.overlay.layers import Layers
from shepherd.sandbox.overlay.plan import GIT_CONFIG, host_plan
from shepherd.sandbox.overlay.sandbox import OverlaySandbox, write_layer
from shepherd.sandbox.overlay.spares import SparePool
from shepherd.sandbox.protocol import BaseCandidates
from shepherd.sandbox.shell import Shell, host_shell
from shepherd.trace.commits import ShellState, State
from shepherd.trace.images import Account
from shepherd.trace.storage import durability

if TYPE_CHECKING:
    from shepherd.sandbox.overlay.first_layer import FirstLayer
    from shepherd.sandbox.proxy.server import Proxy


class OverlayBackend(ABC):
    single_user: Account | None = None
    """In an image, the one user that its sandboxes have, if owners are flattened."""

    def __init__(self, config: BackendConfig) -> None:
        if config.network is True:
            network.program()
        self.config = config
        self.cache = config.cache
        self.scratch = f"{self.cache.scratch}/{os.urandom(3).hex()}"
        os.makedirs(os.path.join(self.cache.path, self.scratch, "skeleton"))
        plan = self._plan()
        self.layers = self._layers()
        self._helper = Helper(partial(start_zygote, plan["ids"]), plan)
        self._spares = SparePool(self._helper.channel, self._standby, pass_credentials=config.network is True)
        self._holders = Holders(self._spares, self.cache.path)
        self._checkpoints = CheckpointCache(config.store, self.cache.path)
        self._warn_once = cache(config.warn)

    @abstractmethod
    def _plan(self) -> ZygotePlan: ...

    @abstractmethod
    def shell(self, snapshot: bytes) -> Shell: ...

    def _standby(self, state: ShellState) -> Launch | None:
        """How to start a shell in a spare sandbox, if one can start before its files are there."""
        return None

    def _layers(self) -> Layers:
        return Layers(self.config.store.graph.trees, self.cache.path, self.scratch)

    async def start(self) -> None:
        await self._helper.channel.expect(Ready)
        self._spares.refill()

    async def prepare(self, snapshot: bytes, base_candidates: BaseCandidates) -> None:
        await write_layer(self.config, self.layers, snapshot, base_candidates)

    def anticipate(self, state: State) -> None:
        self._tell_spare(state, self._spares.anticipate)

    def _speculate(self, state: State) -> None:
        """A program that forks after one step will likely fork after the next, so mount that and start its shell."""
        if self._spares.expects_forks:
            self._tell_spare(state, self._spares.speculate)

    def _tell_spare(self, state: State, tell: Callable[[Standby], None]) -> None:
        """The layers need not stay held: if they are evicted, the command will name others."""
        if state.memory or state.shell.processes or self.config.excluded_paths(state.snapshot):
            return
        if (layer := self.layers.hold(state.snapshot)) is None:
            return
        try:
            shell = self.shell(state.snapshot)
            mount: Mount = {
                "layers": self.layers.paths(layer),
                "project": shell.project,
                "excluded_paths": [],
            }
            tell({"op": "standby", "mount": mount, "launch": shell.standby(state.shell)})
        finally:
            self.layers.release(layer)

    def sandbox(self) -> OverlaySandbox:
        scratch = os.path.join(self.cache.path, self.scratch)
        return OverlaySandbox(
            self.config,
            self.layers,
            self._spares,
            self._holders,
            self._checkpoints,
            self.shell,
            scratch,
            self.single_user,
            self._proxy(),
            self._speculate,
        )

    def _proxy(self) -> Proxy | None:
        if not self.config.allow:
            return None
        from shepherd.sandbox.proxy.server import Proxy  # Its HTTP parser takes a while to import.

        return Proxy(self.config.allow, self._warn_once)

    async def close(self) -> None:
        await self._holders.close()
        self._spares.close()
        await self._helper.close()
        with suppress(OSError, ShepherdError):  # These only save space and time.
            self.layers.drop_light()
            if self.layers.costly() - durability.synced_layers(self.cache.path):
                self._sync_in_background()
        self.layers.close()
        self._checkpoints.trim()

    def _sync_in_background(self) -> None:
        """Let the layers outlive a reboot. That can take seconds, which this process does not wait for."""
        script = '(sync -f -- "$1" "$3" && mv -T -- "$1" "$2") &'
        project = self.config.store.graph.layout.project
        paths = (
            *durability.prepare(self.cache.path),
            project if os.path.exists(project) else self.cache.path,
        )
        null = subprocess.DEVNULL
        subprocess.run(
            ["/bin/sh", "-c", script, "sh", *paths],
            stdin=null, stdout=null, stderr=null, cwd="/", env={"PATH": os.defpath}, start_new_session=True,
        )  # fmt: skip


class HostBackend(OverlayBackend):
    """A project on the host's own system."""

    def __init__(self, config: BackendConfig) -> None:
        self._shell = host_shell(config, {}, {"GIT_CONFIG_SYSTEM": GIT_CONFIG})
        super().__init__(config)

    def first_layer(self) -> FirstLayer:
        from shepherd.sandbox.overlay.first_layer import FirstLayer

        return FirstLayer(self.layers, os.path.join(self.cache.path, self.scratch))

    def _plan(self) -> ZygotePlan:
        return host_plan(self.config, self.scratch)

    def shell(self, snapshot: bytes) -> Shell:
        return self._shell

    def _standby(self, state: ShellState) -> Launch | None:
        return self._shell.standby(state)
