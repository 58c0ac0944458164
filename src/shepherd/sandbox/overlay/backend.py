"""The overlay backend: a zygote, its spare sandboxes and the layers that they mount."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from functools import cache
from typing import TYPE_CHECKING

from shepherd.sandbox.channel import Helper, code_to_run
from shepherd.sandbox.config import BackendConfig
from shepherd.sandbox.helper.messages import Launch, Ready, ZygotePlan
from shepherd.sandbox.overlay import network
from shepherd.sandbox.overlay.checkpoint_cache import CheckpointCache
from shepherd.sandbox.overlay.holders import Holders
from shepherd.sandbox.overlay.layers import Layers
from shepherd.sandbox.overlay.plan import GIT_CONFIG, host_plan
from shepherd.sandbox.overlay.sandbox import OverlaySandbox, hold_layer
from shepherd.sandbox.overlay.spares import SparePool
from shepherd.sandbox.protocol import BaseCandidates
from shepherd.sandbox.shell import Shell, host_shell
from shepherd.trace.commits import ShellState
from shepherd.trace.images import Account

if TYPE_CHECKING:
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
        self._helper = Helper(
            "ids", {"op": "enter_ids", "ids": plan["ids"], "then": code_to_run("zygote")}, plan
        )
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
        self.layers.release(await hold_layer(self.config, self.layers, snapshot, base_candidates))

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
        self.layers.close()
        self._checkpoints.trim()


class HostBackend(OverlayBackend):
    """A project on the host's own system."""

    def __init__(self, config: BackendConfig) -> None:
        self._shell = host_shell(config, {}, {"GIT_CONFIG_SYSTEM": GIT_CONFIG})
        super().__init__(config)

    def _plan(self) -> ZygotePlan:
        return host_plan(self.config, self.scratch)

    def shell(self, snapshot: bytes) -> Shell:
        return self._shell

    def _standby(self, state: ShellState) -> Launch | None:
        return self._shell.standby(state)
