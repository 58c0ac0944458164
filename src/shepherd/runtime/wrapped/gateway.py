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

from shepherd.models.dialects.base import Dialect, fingerprint
from shepherd.models.dialects.chat import Chat
from shepherd.models.dialects.messages import Messages
from shepherd.models.dialects.responses import Responses
from shepherd.models.wire import Json
from shepherd.runtime.wrapped.connections import Connections
from shepherd.trace import codec

DIALECTS = {each.name: each for each in (Chat(), Responses(), Messages())}
MALFORMED = (LookupError, TypeError, ValueError, AttributeError, RecursionError)
"""What reading JSON of the wrong shape raises."""
_ROUTES = {each.path.removeprefix("/v1"): each for each in DIALECTS.values()}
_MAX_REQUEST = 256 << 20
_STAND_IN = "shepherd-gateway"
_QUIET = logging.Logger("gateway", logging.CRITICAL)
"""What the server would log is the agent's bad HTTP, of which the agent is told."""


def error_body(message: str, kind: str) -> bytes:
    """In the shape that all three APIs share."""
    return codec.encode({"type": "error", "error": {"type": kind, "message": f"Shepherd: {message}"}})


class Call:
    """One request of the agent's, and the way back to it."""

    def __init__(self, request: web.BaseRequest, dialect: Dialect, data: bytes) -> None:
        self.dialect = dialect
        self.data = data
        self.query, self.headers = request.rel_url.raw_query_string, request.headers
        self.body: Json = codec.decode(data)
        self.items, self.parameters = dialect.split(self.body)
        self.keys = [fingerprint(item) for item in self.items]
        self.response: web.StreamResponse | None = None
        self._request = request

    @property
    def relayed(self) -> bool:
        """Whether the agent has been sent any of the model's reply."""
        return self.response is not None

    @property
    def gone(self) -> bool:
        return (transport := self._request.transport) is None or transport.is_closing()

    async def write(self, status: int, headers: Mapping[str, str], data: bytes) -> None:
        """Send a piece of the response. The first begins it."""
        with suppress(ConnectionError):
            if self.response is None:
                self.response = web.StreamResponse(status=status, headers=headers)
                await self.response.prepare(self._request)
            await self.response.write(data)

    async def finish(
        self, status: int, headers: Mapping[str, str], data: bytes, *, cut: bool = False
    ) -> None:
        """Send the rest of it. With `cut`, the connection then breaks off, as the provider's did."""
        if self.response is None and not cut:
            self.response = web.Response(status=status, headers=headers, body=data)
            return
        await self.write(status, headers, data)
        if cut and self._request.transport is not None:
            self._request.transport.close()

    async def answer(self, response: Json) -> None:
        if self.parameters.get("stream"):
            kind, data = "text/event-stream", self.dialect.stream(response, self.parameters)
        else:
            kind, data = "application/json", codec.encode(response)
        await self.finish(200, {"content-type": kind}, data)


class Gateway:
    def __init__(self, handle: Callable[[Call], Awaitable[None]], warn: Callable[[str], None]) -> None:
        """What `handle` or `warn` raises ends up in `failure`."""
        self.failure: asyncio.Future[BaseException] = asyncio.get_running_loop().create_future()
        self._handle = handle
        self._warn = warn
        self._token = ""
        self._refused: set[str] = set()
        self._handlers: set[asyncio.Task[object]] = set()
        self._http = web.Server(self._serve, access_log=None, logger=_QUIET, keepalive_timeout=86400)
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
            **dict.fromkeys(("ANTHROPIC_BASE_URL", "ANTHROPIC_API_BASE"), url),
            **dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), _STAND_IN),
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
            await self._handle(call)
            return call.response or web.Response(status=499)
        except Exception as error:
            if not self.failure.done():
                self.failure.set_result(error)
            return await asyncio.Future()  # The agent is about to be stopped, and must not act on an answer.
        finally:
            self._handlers.discard(task)
            self.connections.answered(request.transport)

    async def _read(self, request: web.BaseRequest) -> Call | web.Response:
        start, path = request.path[: len(self._token)], request.path[len(self._token) :]
        if not secrets.compare_digest(start.encode(errors="replace"), self._token.encode()):
            return _refusal(403, "This gateway serves one sandbox. Use the base URL in its environment.")
        dialect = _ROUTES.get(re.sub(r"^(/+v1)*/+", "/", path).rstrip("/"))
        if dialect is None or request.method != "POST":
            known = ", ".join(f"/v1{route}" for route in _ROUTES)
            asked = f"{request.method} {path[:200]}"
            problem = f"The gateway refused {asked}, as it cannot record that. It serves POST to {known}."
            if asked not in self._refused and len(self._refused) < 10:
                self._refused.add(asked)
                self._warn(problem)
            return _refusal(404, problem)
        try:
            if "100-continue" in request.headers.get("expect", "").lower():
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
                request.writer.output_size = 0
            call = Call(request, dialect, await request.clone(client_max_size=_MAX_REQUEST).read())
            codec.encode(
                (
                    dialect.messages(call.items[-2:]),
                    dialect.tools(call.items),
                    dialect.metered(call.parameters),
                )
            )
        except (*MALFORMED, web.HTTPException, web.RequestPayloadError, ConnectionError) as error:
            problem = f"{type(error).__name__}: {str(error)[:200]}"
            return _refusal(
                400, f"The request is not in the format of {path} ({problem}). Send it as that API's JSON."
            )
        return call


def _refusal(status: int, message: str) -> web.Response:
    body = error_body(message, "invalid_request_error")
    return web.Response(status=status, body=body, content_type="application/json")
