"""All that a backend is told: the store, and what the user chose."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Literal

from shepherd.sandbox.limits import Limits
from shepherd.trace import unrecorded
from shepherd.trace.cache import Cache
from shepherd.trace.layout import UNRECORDED
from shepherd.trace.scan import Progress
from shepherd.trace.store import Store
from shepherd.trace.trees import Entry

Network = bool | Literal["host"]

# The user's own Git configuration may hold credentials, so a sandbox gets an identity of its own.
GIT_DEFAULTS = b"""[user]
name = Shepherd
email = shepherd@localhost
[safe]
directory = *
[include]
path = /etc/gitconfig
"""


@dataclass(frozen=True)
class Setting:
    store: Store
    cache: Cache
    secrets: Mapping[str, str]
    network: Network
    limits: Limits
    progress: Progress
    warn: Callable[[str], None]
    curfew: bool = False
    expose: tuple[str, ...] = ()
    """Those two are as in `Job`."""

    def unrecorded(self, snapshot: bytes) -> list[str]:
        """The project's real paths that a sandbox on this snapshot shows read-only."""
        trees = self.store.graph.trees
        listing = trees.get(trees.root(snapshot), UNRECORDED)
        return self._shown(listing) if listing else []

    @cached_property
    def _shown(self) -> Callable[[Entry], list[str]]:
        graph = self.store.graph

        def shown(listing: Entry) -> list[str]:
            return unrecorded.still_named(graph.layout.project, self.store.path, graph.trees.content(listing))

        return lru_cache(maxsize=16)(shown)
