"""Passing bytes and HTTP messages between two connections."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Iterable
from contextlib import suppress

import h11

_CHUNK = 1 << 16
_HOP_HEADERS = (b"connection", b"keep-alive", b"proxy-authorization", b"proxy-connection", b"te", b"upgrade")
Headers = list[tuple[bytes, bytes]]
BROKEN = (OSError, h11.ProtocolError)
"""What is raised when the other end goes away, or does not speak HTTP."""


class Peer:
    """One connection of the proxy's: to a client in the sandbox, or to a server."""

    def __init__(
        self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, *, is_client: bool
    ) -> None:
        self._reader, self._writer = reader, writer
        self.http = h11.Connection(h11.SERVER if is_client else h11.CLIENT)

    async def receive(self) -> object:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(await self._reader.read(_CHUNK))
        return event

    async def send(self, event: h11.Event) -> None:
        await self._write(self.http.send(event) or b"")

    async def _write(self, data: bytes) -> None:
        self._writer.write(data)
        await self._writer.drain()

    async def copy_bytes(self, to: Peer) -> None:
        try:
            await to._write(self.http.trailing_data[0])
            while data := await self._reader.read(_CHUNK):
                await to._write(data)
        finally:
            if to._writer.can_write_eof():
                with suppress(OSError):
                    to._writer.write_eof()

    async def copy_body(self, to: Peer) -> None:
        while isinstance(event := await self.receive(), h11.Data):
            await to.send(event)
        await to.send(h11.EndOfMessage())

    async def copy_response(self, to: Peer) -> None:
        while isinstance(head := await self.receive(), h11.InformationalResponse):
            await to.send(h11.InformationalResponse(status_code=head.status_code, headers=[]))
        assert isinstance(head, h11.Response), "h11 raises if the connection ends first"
        headers = for_next_hop(head.headers.raw_items())
        await to.send(h11.Response(status_code=head.status_code, headers=headers, reason=head.reason))
        await self.copy_body(to)

    async def flush(self) -> None:
        self._writer.transport.set_write_buffer_limits(0)
        await self._writer.drain()

    def close(self) -> None:
        self._writer.transport.abort()


def for_next_hop(headers: Iterable[tuple[bytes, bytes]]) -> Headers:
    """The headers of a message that is the last on its connection."""
    return [*(each for each in headers if each[0].lower() not in _HOP_HEADERS), (b"Connection", b"close")]


async def both_ways(upload: Awaitable[None], download: Awaitable[None]) -> None:
    """Run both until the download ends. A server may answer without reading all that it is sent."""
    uploading = asyncio.ensure_future(upload)
    try:
        await download
    finally:
        uploading.cancel()
        await asyncio.gather(uploading, return_exceptions=True)


async def tunnel(client: Peer, server: Peer) -> None:
    await both_ways(client.copy_bytes(server), server.copy_bytes(client))
