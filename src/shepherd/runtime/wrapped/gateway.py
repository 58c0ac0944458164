"""The HTTP server that a wrapped agent takes for its provider."""

from __future__ import annotations

import asyncio
import logging
import re
import secrets
import socket
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress

from aiohttp import web

from shepherd.models.dialects.base import PATH, Dialect, fingerprint
from shepherd.models.dialects.table import DIALECTS
from shepherd.models.faults import detail_of
from shepherd.models.wire import Json
from shepherd.runtime.wrapped.connections import Connections
from shepherd.runtime.wrapped.decoding import decompressed
from shepherd.runtime.wrapped.lookups import Lookup, locate
from shepherd.trace import codec

MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
"""What reading JSON of the wrong shape raises."""
EVENT_STREAM = "text/event-stream"
PING_SECONDS = 15.0
"""How long a stream may be silent. Until its first ping, a failure can still have its own status and headers."""
_MAX_REQUEST = 256 << 20
_STAND_IN = "shepherd-gateway"
_QUIET = logging.Logger("gateway", logging.CRITICAL)
"""What the server would log is the agent's bad HTTP, of which the agent is told."""


def error_body(message: str, kind: str) -> bytes:
    """In the shape that the APIs share."""
    return codec.encode({"type": "error", "error": {"type": kind, "message": f"Shepherd: {message}"}})


def error_in(data: bytes) -> Json:
    """The error that a response's body or an event tells of, with a `message` whatever its shape."""
    try:
        body = codec.decode(data)
    except ValueError:
        body = data.decode(errors="replace")
    match body:
        case {"error": {"message": str()} as error} | {"response": {"error": {"message": str()} as error}}:
            return dict(error)
        case {"code": code, "message": str(message)}:
            return {"code": code, "message": message}
    return {"message": detail_of(body)}


class Call:
    """One request of the agent's, and the way back to it."""

    def __init__(self, request: web.BaseRequest, dialect: Dialect, data: bytes, from_path: Json) -> None:
        self.dialect = dialect
        self.data = data
        self.query, self.headers = request.rel_url.raw_query_string, request.headers
        self.body: Json = codec.decode(data)
        if PATH in self.body:
            raise ValueError(f"it has a field {PATH}")
        self.items, self.parameters = dialect.split({**self.body, **from_path})
        self.keys = [fingerprint(item) for item in self.items]
        self.response: web.StreamResponse | None = None
        self.relayed = False
        """Whether the agent has been sent any of the model's reply. A ping is not part of that."""
        self._request = request

    def replace_items(self, items: list[Json]) -> None:
        """Take the request as if the agent had sent these."""
        self.items, self.keys = items, [fingerprint(item) for item in items]
        self.body = self.dialect.join(items, self.parameters)
        self.data = codec.encode(codec.encodable(self.body))

    @property
    def gone(self) -> bool:
        return (transport := self._request.transport) is None or transport.is_closing()

    async def keep_alive(self) -> None:
        """Ping an agent that waits for a stream, until its reply begins."""
        while self.parameters.get("stream"):
            await asyncio.sleep(PING_SECONDS)
            if self.relayed:
                return
            await self._send(200, {"content-type": EVENT_STREAM}, self.dialect.ping(self.headers))

    async def _send(self, status: int, headers: Mapping[str, str], data: bytes) -> None:
        with suppress(ConnectionError):
            if self.response is None:
                self.response = web.StreamResponse(status=status, headers=headers)
                await self.response.prepare(self._request)
            await self.response.write(data)

    async def write(self, status: int, headers: Mapping[str, str], data: bytes) -> None:
        """Send a piece of the response. The first begins it, unless a ping has."""
        self.relayed = True
        await self._send(status, headers, data)

    async def finish(
        self, status: int, headers: Mapping[str, str], data: bytes, *, cut: bool = False
    ) -> None:
        """Send the rest of it. With `cut`, the connection then breaks off, as the provider's did."""
        if self.response is None and not cut:
            self.response, self.relayed = web.Response(status=status, headers=headers, body=data), True
            return
        if self.response is not None and (
            status != 200 or EVENT_STREAM not in headers.get("content-type", "")
        ):
            data = self.dialect.stream_error(max(status, 400), error_in(data))  # It is too late for a status.
        await self.write(status, headers, data)
        if cut and self._request.transport is not None:
            self._request.transport.close()

    def encoded(self, response: Json) -> tuple[str, bytes]:
        """The content type and the bytes of a response, in the form that the agent asked for."""
        if self.parameters.get("stream"):
            return EVENT_STREAM, self.dialect.stream(response, self.parameters)
        return "application/json", codec.encode(response)

    async def answer(self, response: Json) -> None:
        kind, data = self.encoded(response)
        await self.finish(200, {"content-type": kind}, data)


class Gateway:
    def __init__(
        self,
        handle: Callable[[Call], Awaitable[None]],
        warn: Callable[[str], None],
        look_up: Callable[[Lookup], Awaitable[web.Response]],
    ) -> None:
        """What any of these raises ends up in `failure`."""
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._handle = handle
        self._warn = warn
        self._look_up = look_up
        self._token = ""
        self._refused: set[str] = set()
        self._handlers: set[asyncio.Task[object]] = set()
        self._http = web.Server(
            self._serve, access_log=None, logger=_QUIET, keepalive_timeout=86400, auto_decompress=False
        )
        self._listening: asyncio.Server | None = None
        self.connections = Connections(self._http)

    async def start(self, listener: socket.socket, *, private: bool) -> dict[str, str]:
        """Gives the variables that lead the usual clients here."""
        self._token = "" if private else f"/{secrets.token_hex(16)}"
        url = f"http://127.0.0.1:{listener.getsockname()[1]}{self._token}"
        self._listening = await asyncio.get_running_loop().create_server(
            self.connections.accept, sock=listener
        )
        return {
            **dict.fromkeys(("OPENAI_BASE_URL", "OPENAI_API_BASE"), f"{url}/v1"),
            **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE", "GOOGLE_GEMINI_BASE_URL"), url),
            "GEMINI_API_BASE": f"{url}/v1beta",
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "GEMINI_API_KEY"), _STAND_IN),
        }

    async def close(self) -> None:
        if self._listening is not None:
            self._listening.close()
        for task in (handlers := list(self._handlers)):
            task.cancel()
        await asyncio.gather(*handlers, return_exceptions=True)
        await self._http.shutdown(0.1)

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        task = asyncio.current_task()
        assert task is not None
        self._handlers.add(task)
        try:
            if isinstance(call := await self._read(request), web.Response):
                return call
            if isinstance(call, Lookup):
                return await self._look_up(call)
            pinging = asyncio.create_task(call.keep_alive())
            try:
                await self._handle(call)
            finally:
                pinging.cancel()
            return call.response or web.Response(status=499)
        except Exception as error:
            if not self.failure.done():
                self.failure.set_result(error)
            return await asyncio.Future()  # The agent is about to be stopped, and must not act on an answer.
        finally:
            self._handlers.discard(task)
            self.connections.answered(request.transport)

    async def _read(self, request: web.BaseRequest) -> Call | Lookup | web.Response:
        start, path = request.path[: len(self._token)], request.path[len(self._token) :]
        if not secrets.compare_digest(start.encode(errors="replace"), self._token.encode()):
            return _refusal(403, "This gateway serves one sandbox. Use the base URL in its environment.")
        route = re.sub(r"^(/+v1)*/+", "/", path).rstrip("/")
        if route == "/api/hello":  # Claude Code opens a connection ahead of its first call with this.
            return web.Response()
        if (
            request.headers.get("upgrade", "").lower() == "websocket"
        ):  # On this status, Codex turns to HTTP at once.
            return _refusal(426, "The gateway serves no WebSockets. Use HTTP.")
        try:
            if place := locate(request.method, route, request.headers):
                api, target = place
                query = request.rel_url.raw_query_string
                return Lookup(api, request.method, target, query, request.headers, await _body(request))
            for dialect in DIALECTS.values() if request.method == "POST" else ():
                if (from_path := dialect.route(route)) is not None:
                    return await _call(request, dialect, from_path)
        except (*MALFORMED, web.HTTPException, web.RequestPayloadError, ConnectionError) as error:
            problem = f"{type(error).__name__}: {str(error)[:200]}"
            return _refusal(
                400, f"The request is not in the format of {path} ({problem}). Send it as that API's JSON."
            )
        asked = f"{request.method} {path[:200]}"
        known = ", ".join(
            each.path if each.path.startswith("/v1") else f"/v1{each.path}" for each in DIALECTS.values()
        )
        problem = f"The gateway refused {asked}, as it cannot record that. It serves POST to {known}."
        if asked not in self._refused and len(self._refused) < 10:
            self._refused.add(asked)
            self._warn(problem)
        return _refusal(404, problem)


async def _body(request: web.BaseRequest) -> bytes:
    if "100-continue" in request.headers.get("expect", "").lower():
        await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        request.writer.output_size = 0
    data = await request.clone(client_max_size=_MAX_REQUEST).read()
    return decompressed(data, request.headers.get("content-encoding", ""), _MAX_REQUEST)


async def _call(request: web.BaseRequest, dialect: Dialect, from_path: Json) -> Call:
    """Raises one of MALFORMED, here and not halfway through recording it, if the request cannot be read."""
    if from_path.get("stream") and request.query.get("alt") != "sse":
        raise ValueError("a stream needs ?alt=sse")
    call = Call(request, dialect, await _body(request), from_path)
    codec.encode(
        (dialect.messages(call.items[-2:]), dialect.tools(call.items), dialect.metered(call.parameters))
    )
    return call


def _refusal(status: int, message: str) -> web.Response:
    body = error_body(message, "invalid_request_error")
    return web.Response(status=status, body=body, content_type="application/json")
