"""The runtime's end of a socket to a helper."""

from __future__ import annotations

import asyncio
import socket
from contextlib import suppress
from typing import Any

from shepherd.errors import SandboxUnavailable
from shepherd.sandbox.overlay.helper import wire
from shepherd.sandbox.overlay.plan import explain


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._received = bytearray()

    async def send(self, **message: object) -> None:
        with suppress(ConnectionError):  # The helper's last words, read next, say more than this would.
            await asyncio.get_running_loop().sock_sendall(self.socket, wire.pack(message))

    async def receive(self) -> dict[str, Any]:
        """The next message. One that reports an error is raised."""
        while len(self._received) < (end := wire.HEADER + wire.length(bytes(self._received[: wire.HEADER]))):
            if not await self._fill():
                raise SandboxUnavailable(
                    "The sandbox's helper process died, perhaps for lack of memory. Nothing recorded is "
                    "lost: open the branch again, and run `shepherd doctor` if this repeats."
                )
        message = wire.unpack(bytes(self._received[wire.HEADER : end]))
        del self._received[:end]
        if "error" in message:
            raise explain(*message["error"])
        return message

    async def _fill(self) -> bool:
        try:
            data = await asyncio.get_running_loop().sock_recv(self.socket, 1 << 16)
        except ConnectionError:
            return False
        self._received += data
        return bool(data)

    async def close(self, *, wait: bool) -> None:
        """Hang up, which ends the helper. With `wait`, return only when it has ended."""
        try:
            if wait:
                self.socket.shutdown(socket.SHUT_WR)
                while await self._fill():
                    self._received.clear()
        finally:
            self.socket.close()
