"""The gateway's connections, with the requests on them that a restored agent would still be waiting on."""

from __future__ import annotations

import asyncio
from collections.abc import Callable


class _Connection(asyncio.Protocol):
    """Passes everything on to the HTTP server's protocol, and keeps the bytes of the unanswered request."""

    def __init__(self, http: asyncio.Protocol, registry: dict[asyncio.BaseTransport, _Connection]) -> None:
        self._http, self._registry = http, registry
        self.request = bytearray()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport
        self._registry[transport] = self
        self._http.connection_made(transport)

    def data_received(self, data: bytes) -> None:
        self.request += data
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
