"""Passing a call on to the provider, with the key that the agent never sees, and its answer back."""

from __future__ import annotations

import asyncio
import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

import aiohttp
from yarl import URL

from shepherd.errors import ModelError
from shepherd.models import streams
from shepherd.models.dialects.base import Dialect
from shepherd.models.dialects.table import DIALECTS
from shepherd.models.faults import detail_of
from shepherd.models.protocol import Reply
from shepherd.models.streams import StreamCut
from shepherd.models.wire import Json, parsed
from shepherd.runtime.wrapped.gateway import EVENT_STREAM, MALFORMED, Call, error_body, error_in
from shepherd.runtime.wrapped.logins import Logins
from shepherd.runtime.wrapped.lookups import Lookup
from shepherd.runtime.wrapped.setup.login import Login
from shepherd.trace import codec

_OWN_HEADERS = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|(transfer|content|accept)-encoding|content-length"
    r"|(proxy-)?authorization|(x-|x-goog-)?api-key|(set-)?cookie",
    re.IGNORECASE,
)
"""Those that belong to one connection, or say who is calling."""
_UNREACHABLE = (aiohttp.ClientError, TimeoutError)


@dataclass
class Answer:
    """What is left to send to the agent, and what it amounts to: a `reply`, or a `problem`."""

    status: int
    headers: dict[str, str] = field(default_factory=dict)
    data: bytes = b""
    response: Json = field(default_factory=dict)
    reply: Reply | None = None
    problem: str = ""
    cut: bool = False
    """Whether the reply had begun and did not end."""
    broken: bool = False
    """Whether the connection broke."""
    text: str = ""
    """As much of the reply's text as came."""

    @classmethod
    def refusal(cls, status: int, problem: str) -> Answer:
        return cls(
            status, {"content-type": "application/json"}, error_body(problem, "api_error"), problem=problem
        )


class Upstream:
    def __init__(self, logins: Logins) -> None:
        self._logins = logins
        self._client: aiohttp.ClientSession | None = None

    async def close(self) -> None:
        if self._client is not None:
            await self._client.close()

    def _session(self) -> aiohttp.ClientSession:
        if self._client is None:
            self._client = aiohttp.ClientSession(
                timeout=aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=3600),
                cookie_jar=aiohttp.DummyCookieJar(),
                trust_env=any(name.lower() in ("http_proxy", "https_proxy") for name in os.environ),
            )
        return self._client

    @asynccontextmanager
    async def _request(
        self, dialect: Dialect, asked: Call | Lookup, method: str, path: str, body: bytes
    ) -> AsyncIterator[tuple[Login, aiohttp.ClientResponse]]:
        """Raises _NotSent, also if the connection fails within the block."""
        try:
            login = await asyncio.to_thread(self._logins.find, dialect)
        except ModelError as error:
            raise _NotSent(401, str(error)) from None
        base, _, query = login.url.partition("?")
        kept = [each for each in asked.query.split("&") if not each.startswith("key=")]  # It is the stand-in.
        url = URL(base.rstrip("/") + path).with_query("&".join(filter(None, (query, *kept))))
        headers = {
            **_passed_on(asked.headers),
            "content-type": "application/json",
            **login.headers,
        }
        try:
            async with self._session().request(
                method, url, data=body or None, headers=headers, allow_redirects=False
            ) as response:
                yield login, response
        except _UNREACHABLE as error:
            reason = str(getattr(error, "os_error", "") or type(error).__name__)
            advice = f"Check that the server is up and that {login.source} is right"
            raise _NotSent(502, f"{login.address} cannot be reached ({reason}). {advice}.") from None

    async def send(
        self,
        call: Call,
        path: str,
        body: bytes,
        *,
        relay: bool,
        guarded: bool,
        on_text: Callable[[str], None],
    ) -> Answer:
        """With `relay`, a stream goes to the agent as it comes, all but its end, unless the call is `guarded`."""
        try:
            async with self._request(call.dialect, call, "POST", path, body) as (login, response):
                return await _Reader(call, login, response, relay and not guarded, guarded).read(on_text)
        except _NotSent as error:
            return Answer.refusal(*error.args)

    async def look_up(self, lookup: Lookup) -> Answer:
        request = self._request(DIALECTS[lookup.api], lookup, lookup.method, lookup.path, lookup.data)
        try:
            async with request as (login, response):
                return Answer(
                    response.status, _headers(login, response), _clean(login, await response.read())
                )
        except _NotSent as error:
            return Answer.refusal(*error.args)


class _NotSent(Exception):
    """The provider gave no answer. The arguments are a status for the agent, and the problem."""


def _passed_on(headers: Mapping[str, str]) -> dict[str, str]:
    return {name.lower(): value for name, value in headers.items() if not _OWN_HEADERS.fullmatch(name)}


def _headers(login: Login, response: aiohttp.ClientResponse) -> dict[str, str]:
    return {name: login.redact(value) for name, value in _passed_on(response.headers).items()}


def _clean(login: Login, data: bytes) -> bytes:
    """A provider may quote the key in an error."""
    return login.redact(data.decode("latin-1")).encode("latin-1")


class _Reader:
    """Reads one response. If it is `guarded`, the agent gets only what was read, and none of the provider's bytes.

    An agent's parser may find a tool call where this one finds another, or none, and that call would not be reviewed.
    """

    def __init__(
        self, call: Call, login: Login, response: aiohttp.ClientResponse, relay: bool, guarded: bool
    ) -> None:
        self._call, self._login, self._response = call, login, response
        self._relay, self._guarded = relay, guarded
        self._answer = Answer(response.status, _headers(login, response))
        self._mend = call.dialect.mender()
        self._held: list[bytes] = []
        self._error: Json = {}

    async def read(self, on_text: Callable[[str], None]) -> Answer:
        answer, address = self._answer, self._login.address
        is_stream = answer.status == 200 and self._response.content_type == EVENT_STREAM

        def heard(piece: str) -> None:
            answer.text += piece
            on_text(piece)

        try:
            await (self._stream(heard) if is_stream else self._whole())
            if not answer.problem:
                self._accept(is_stream)
        except StreamCut as error:
            answer.cut, answer.problem = (
                True,
                f"The reply was cut ({detail_of(self._error or error.args[0])}).",
            )
            if not is_stream:
                return Answer.refusal(502, answer.problem)
            # The agent gets no part of a reply that was held, nor the end of one that the server gave up on.
            if not self._relay or answer.response:
                told = self._error or {"message": f"Shepherd: {answer.problem}"}
                answer.data = self._call.dialect.stream_error(502, told)
            return answer
        except aiohttp.ClientPayloadError:
            answer.cut, answer.broken, answer.problem = (
                True,
                True,
                "The reply was cut (the connection broke).",
            )
            return answer
        except MALFORMED as error:
            detail = f"{type(error).__name__}: {detail_of(error)}"
            answer.problem = f"{address} sent a reply that is not in this API's format ({detail})."
        if answer.problem and self._guarded and answer.status < 400:
            return Answer.refusal(
                502, f"{answer.problem} It cannot be reviewed, so the agent does not get it."
            )
        return answer

    def _accept(self, is_stream: bool) -> None:
        answer, call = self._answer, self._call
        reply = call.dialect.reply(answer.response)
        if self._guarded:
            if call.dialect.hides_calls(answer.response):
                raise ValueError("it has a call in a further choice, or in the old field function_call")
            for number, each in enumerate(reply.message.tool_calls):
                if not parsed(
                    each.arguments
                ):  # An interceptor sees no arguments, where an agent might repair them.
                    call.dialect.set_arguments(answer.response, number, {})
        if self._guarded or (call.parameters.get("stream") and not is_stream):
            answer.headers["content-type"], answer.data = call.encoded(answer.response)
        answer.reply = reply

    async def _whole(self) -> None:
        answer = self._answer
        answer.data = _clean(self._login, await self._response.read())
        if answer.status != 200:
            said = detail_of(error_in(answer.data))
            answer.problem = f"{self._login.address} answered {answer.status} ({said})."
            return
        answer.response = codec.decode(answer.data)
        if self._mend(answer.response):
            answer.data = codec.encode(answer.response)

    async def _stream(self, on_text: Callable[[str], None]) -> None:
        events, answer = self._events(), self._answer
        try:
            response = await self._call.dialect.gather(events, on_text)
            if self._error and not answer.broken:  # A server may end its stream as usual after an error.
                raise StreamCut(self._error)
            answer.response, answer.broken = response, False
        finally:
            await events.aclose()
            answer.data = b"".join(self._held)

    async def _chunks(self) -> AsyncIterator[bytes]:
        async for chunk in self._response.content.iter_any():
            if self._call.gone:
                raise StreamCut("the agent hung up")
            yield chunk

    async def _blocks(self) -> AsyncIterator[bytes]:
        try:
            async for block in streams.blocks(self._chunks()):
                yield _clean(self._login, block)
        except _UNREACHABLE:
            self._answer.broken = True
            self._error = self._error or {"message": "the connection broke"}

    def _events_in(self, block: bytes) -> list[Json]:
        """What cannot be read counts as no event, if nothing depends on reading it."""
        try:
            events = streams.events_in(block)
        except ValueError:
            if self._guarded:
                raise
            return []
        for event in filter(streams.is_error, events):
            self._error = error_in(codec.encode(event))
        return events

    async def _events(self) -> AsyncGenerator[Json, None]:
        call, answer, passing = self._call, self._answer, self._relay
        unasked = call.dialect.metered(call.parameters) is not call.parameters
        async for block in self._blocks():
            events = self._events_in(block)
            changes = [self._mend(event) for event in events]
            if any(changes):
                block = b"".join(map(streams.framed, events))
            passing = passing and not self._error and not any(map(call.dialect.is_ending, events))
            is_only_usage = len(events) == 1 and events[0].get("usage") and not events[0].get("choices")
            if passing:
                await call.write(answer.status, answer.headers, block)
            elif not (unasked and is_only_usage):
                self._held.append(block)
            for event in events:
                yield event
