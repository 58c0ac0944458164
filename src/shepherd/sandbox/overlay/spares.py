"""The warm pool: sandboxes that the zygote forks ahead of need."""

from __future__ import annotations

import asyncio
import logging
import os
import socket
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

from shepherd.sandbox.channel import Channel
from shepherd.sandbox.helper import wire
from shepherd.sandbox.helper.messages import ForkHolder, ForkSandbox, Launch, Mount, Standby
from shepherd.trace.commits import ShellState

_log = logging.getLogger(__name__)

_SPARES = 2
_DISPOSAL_SECONDS = 0.01
_SOCKET_BYTES = 1 << 15
"""The most that can be sent without waiting for a reader."""


@dataclass
class _Spare:
    name: str
    channel: Channel
    mount: Mount | None = None
    """What it has been told to mount."""

    def expect(self, message: Standby) -> None:
        if len(data := wire.pack(message)) < _SOCKET_BYTES:
            with suppress(ConnectionError):
                self.channel.socket.sendall(data)
                self.mount = message["mount"]


class SparePool:
    """The unused sandboxes of one zygote or holder.

    `standby` says how to start a shell in a sandbox before its files are there, if that can be done. With
    `pass_credentials`, a sandbox's channel can tell the id of its process.
    """

    def __init__(
        self,
        zygote: Channel,
        standby: Callable[[ShellState], Launch | None],
        *,
        pass_credentials: bool,
        size: int = _SPARES,
    ) -> None:
        self._control = zygote.socket
        self._standby = standby
        self._pass_credentials = pass_credentials
        self._spares: deque[_Spare] = deque()
        self._disposed: list[Channel] = []
        self._size = size
        self._likely_state = ShellState()
        self.expects_forks = False
        """Whether there has been a fork or a revert since the last `speculate`."""
        self._timer: asyncio.TimerHandle | None = None

    def refill_soon(self, state: ShellState) -> None:
        """Refill the pool once the caller has its reply. A fork will likely start in `state`."""
        self._likely_state = state
        if len(self._spares) < self._size and self._timer is None:
            self._timer = asyncio.get_running_loop().call_later(0.001, self.refill)

    def refill(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
            self._timer = None
        standby = self._standby(self._likely_state)
        while len(self._spares) < self._size:
            name = os.urandom(6).hex()
            spare = _Spare(name, self.request({"op": "fork_sandbox", "name": name}))
            if standby:
                spare.expect({"op": "standby", "mount": None, "launch": standby})
            self._spares.append(spare)

    def anticipate(self, message: Standby) -> None:
        """Have a spare get ready for a command. Each is told only once, since many forks run nothing."""
        self.expects_forks = True
        if not self._ready_for(message["mount"]) and (unmounted := self._ready_for(None)):
            unmounted.expect(message)

    def speculate(self, message: Standby) -> None:
        """As `anticipate`, for a fork that has not been asked for. One spare is left for other forks."""
        self.expects_forks = False
        if len(self._spares) > 1 and not self._ready_for(message["mount"]):
            guessed = (spare for spare in self._spares if spare.mount is not None)
            next(guessed, self._spares[-1]).expect(message)

    def _ready_for(self, mount: Mount | None) -> _Spare | None:
        return next((spare for spare in self._spares if spare.mount == mount), None)

    def request(self, message: ForkSandbox | ForkHolder) -> Channel:
        """The channel to a new fork of the zygote."""
        ours, theirs = socket.socketpair()
        if self._pass_credentials:
            ours.setsockopt(socket.SOL_SOCKET, socket.SO_PASSCRED, 1)
        with theirs, suppress(ConnectionError):  # If the zygote is dead, the channel says so when used.
            self._control.setblocking(True)
            socket.send_fds(self._control, [wire.pack(message)], [theirs.fileno()])
        self._control.setblocking(False)
        return Channel(ours)

    def of_holder(self, holder: Channel) -> SparePool:
        """A restore needs every pid free, so a holder's spare has no shell."""
        return SparePool(holder, lambda _: None, pass_credentials=self._pass_credentials, size=1)

    def take(self, mount: Mount | None = None) -> tuple[str, Channel]:
        """The name and channel of an unused sandbox: if possible one that has this mount, or else has none."""
        if not self._spares:
            _log.debug("No spare sandbox was ready, so the command waits for a new one.")
            self.refill()
        spare = self._ready_for(mount) or self._ready_for(None) or self._spares[0]
        self._spares.remove(spare)
        return spare.name, spare.channel

    def dispose(self, channel: Channel) -> None:
        """End a sandbox in which nothing runs, in a moment. At once, that would slow the one which takes its place."""
        self._disposed.append(channel)
        if len(self._disposed) == 1:
            asyncio.get_running_loop().call_later(_DISPOSAL_SECONDS, self._hang_up_disposed)

    def _hang_up_disposed(self) -> None:
        while self._disposed:
            self._disposed.pop().hang_up()

    def close(self) -> None:
        self._hang_up_disposed()
        self._size = 0
        if self._timer is not None:
            self._timer.cancel()
        while self._spares:
            self._spares.pop().channel.hang_up()
