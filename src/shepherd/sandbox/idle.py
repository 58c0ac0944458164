"""The sandboxes in which nothing runs. Each holds a process and some disk, so only the latest are kept."""

from __future__ import annotations

import resource
from typing import Protocol

_MOST = 256


class IdleSandbox(Protocol):
    def retire(self) -> None:
        """Start to stop. It can be used again."""

    async def share(self, snapshot: bytes) -> None:
        """If it alone has this snapshot's files on the disk, and they are costly to write, let others use them."""


class IdleSandboxes:
    def __init__(self) -> None:
        self._sandboxes: dict[IdleSandbox, tuple[bytes, float]] = {}
        """The snapshot and the load of each, in the order of their last use."""
        self._load = 0.0
        self._most = min(_MOST, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 4)

    def add(self, sandbox: IdleSandbox, snapshot: bytes, load: float) -> None:
        """`load` is its share of the disk that idle sandboxes may take. The latest stays, whatever that is."""
        self.discard(sandbox)
        self._sandboxes[sandbox], self._load = (snapshot, load), self._load + load
        while len(self._sandboxes) > (self._most if self._load <= 1 else 1):
            self.discard(oldest := next(iter(self._sandboxes)))
            oldest.retire()

    def __contains__(self, sandbox: IdleSandbox) -> bool:
        return sandbox in self._sandboxes

    def discard(self, sandbox: IdleSandbox) -> None:
        self._load -= self._sandboxes.pop(sandbox, (b"", 0))[1]

    async def share(self, snapshot: bytes) -> None:
        for sandbox in [each for each, (held, _) in self._sandboxes.items() if held == snapshot]:
            await sandbox.share(snapshot)
