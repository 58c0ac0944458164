"""All that a backend is told: the store, and what the user chose."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from typing import Literal

from msgspec import structs

from shepherd.git import sandbox_config
from shepherd.sandbox.helper.messages import SupervisorConfig
from shepherd.sandbox.helper.wire import SHELL_FDS
from shepherd.sandbox.idle import IdleSandboxes
from shepherd.sandbox.limits import Limits
from shepherd.trace.directory import excluded
from shepherd.trace.directory.scan import Progress
from shepherd.trace.layout import EXCLUDED, Layout, Path
from shepherd.trace.storage.cache import Cache
from shepherd.trace.storage.trees import Entry
from shepherd.trace.store import Store

Network = bool | Literal["host"]
Processes = Literal["keep", "restart"]


@dataclass(frozen=True)
class BackendConfig:
    store: Store
    cache: Cache
    secrets: Mapping[str, str]
    network: Network
    limits: Limits
    progress: Progress
    warn: Callable[[str], None]
    processes: Processes = "keep"
    devices: tuple[str, ...] = ()
    allow: tuple[str, ...] = ()
    """The hosts that commands reach through the proxy. There are none while `network` is on."""
    block_egress: bool = False
    """As `Job.block_egress`."""
    expose: tuple[str, ...] = ()
    """As `Job.expose`."""
    prefix: Path = ()
    """The `Layout.prefix` of the snapshots that the backend runs."""
    idle: IdleSandboxes = field(default_factory=IdleSandboxes)
    """Those of all the session's backends."""

    @cached_property
    def layout(self) -> Layout:
        return self.store.graph.layout.with_prefix(self.prefix)

    def for_supervisor(self) -> SupervisorConfig:
        return {
            "network": self.network,
            "block_egress": self.block_egress,
            "limits": structs.asdict(self.limits),
            "shell_fds": SHELL_FDS,
        }

    def git_files(self, directory: str, visible: list[str]) -> dict[str, bytes]:
        """The user's Git settings, by their paths under a directory of the sandbox."""
        project = self.store.graph.layout.project
        return sandbox_config.files(project, directory, visible, keep_proxies=not self.allow)

    def excluded_paths(self, snapshot: bytes) -> list[str]:
        """The project's real paths that a sandbox on this snapshot shows read-only."""
        trees = self.store.graph.trees
        listing = trees.get(trees.root(snapshot), EXCLUDED)
        return self._shown(listing) if listing else []

    @cached_property
    def _shown(self) -> Callable[[Entry], list[str]]:
        graph = self.store.graph

        def shown(listing: Entry) -> list[str]:
            return excluded.still_named(graph.layout.project, self.store.path, graph.trees.content(listing))

        return lru_cache(maxsize=16)(shown)
