"""The gateway's connections, with the requests on them that a restored agent would still be waiting on."""

from __future__ import annotations

import asyncio
import select
import socket
import struct
from collections.abc import Callable

from shepherd.sandbox.helper.messages import Unanswered

_WRITTEN = struct.Struct("144xI52xQ")
"""Of Linux's `struct tcp_info`: the bytes that are not yet sent, and those that have been."""
_QUIET_TURNS, _MOST_TURNS = 3, 1000
"""asyncio takes three turns of its loop from accepting a connection to reading it."""


class _Connection(asyncio.Protocol):
    """Passes everything on to the HTTP server's protocol, and keeps the bytes of the unanswered request."""

    def __init__(self, http: asyncio.Protocol, registry: dict[asyncio.BaseTransport, _Connection]) -> None:
        self._http, self._registry = http, registry
        self.request = bytearray()
        self.received = 0
        self._written_before = 0

    @property
    def socket(self) -> socket.socket:
        found: socket.socket = self._transport.get_extra_info("socket")
        return found

    def _written(self) -> int:
        if not hasattr(socket, "TCP_INFO"):  # No process is kept on such a system.
            return 0
        info = self.socket.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _WRITTEN.size)
        return int(sum(_WRITTEN.unpack(info)))

    def is_answering(self) -> bool:
        """Whether an answer has begun and not ended."""
        assert isinstance(self._transport, asyncio.WriteTransport)
        if self._transport.is_closing() or self._transport.get_write_buffer_size():
            return True
        return bool(self.request) and self._written() != self._written_before

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self.port: int = (transport.get_extra_info("peername") or ("", 0))[1]
        self._registry[transport] = self
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        if not self.request:
            self._written_before = self._written()
        self.request += data
        self.received += len(data)
        self._http.data_received(data)

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def connection_lost(self, error: Exception | None) -> None:
        del self._registry[self._transport]
        self._http.connection_lost(error)

    def pause_writing(self) -> None:
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._http.resume_writing()


class Connections:
    def __init__(self, http: Callable[[], asyncio.Protocol]) -> None:
        self._http = http
        self._open: dict[asyncio.BaseTransport, _Connection] = {}

    def accept(self) -> asyncio.Protocol:
        return _Connection(self._http(), self._open)

    def answered(self, transport: asyncio.BaseTransport | None) -> None:
        if transport in self._open:
            self._open[transport].request.clear()

    async def unanswered(self, listener: socket.socket) -> Unanswered:
        """The agent is stopped, so this first reads all that it has sent."""
        quiet = 0
        for _ in range(_MOST_TURNS):
            waiting = select.poll()
            for each in (listener, *(connection.socket for connection in self._open.values())):
                waiting.register(each, select.POLLIN)
            quiet = 0 if waiting.poll(0) else quiet + 1
            if quiet > _QUIET_TURNS:
                break
            await asyncio.sleep(0)
        intact = (each for each in self._open.values() if not each.is_answering())
        return {each.port: (each.received, bytes(each.request)) for each in intact}
