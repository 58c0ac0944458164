"""Passing a call on to the provider, with the key that the agent never sees, and its answer back."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass, field

import aiohttp
from yarl import URL

from shepherd.errors import ModelError
from shepherd.models.endpoint import Endpoint
from shepherd.models.hosted import StreamCut, detail_of
from shepherd.models.protocol import Reply
from shepherd.models.wire import Json
from shepherd.runtime.wrapped.gateway import MALFORMED, Call, error_body
from shepherd.runtime.wrapped.logins import endpoint_for
from shepherd.trace import codec

_OWN_HEADERS = re.compile(
    r"host|connection|keep-alive|te|trailer|upgrade|expect|(transfer|content|accept)-encoding|content-length"
    r"|(proxy-)?authorization|(x-)?api-key|(set-)?cookie",
    re.IGNORECASE,
)
"""Those that belong to one connection, or say who is calling."""
_EVENT_END = re.compile(rb"\r?\n\r?\n")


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
    def __init__(self) -> None:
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

    async def send(self, call: Call, body: bytes, *, relay: bool, on_text: Callable[[str], None]) -> Answer:
        """With `relay`, a stream goes to the agent as it comes, all but its end."""
        try:
            endpoint, own = endpoint_for(call.dialect)
        except ModelError as error:
            return Answer.refusal(401, str(error))
        base, _, query = endpoint.url.partition("?")
        query = "&".join(filter(None, (query, call.query)))
        url = URL(base.rstrip("/") + call.dialect.path).with_query(query)
        headers = {
            name.lower(): value for name, value in call.headers.items() if not _OWN_HEADERS.fullmatch(name)
        }
        headers |= {
            "content-type": "application/json",
            **{name.lower(): value for name, value in own.items()},
        }
        try:
            async with self._session().post(
                url, data=body, headers=headers, allow_redirects=False
            ) as response:
                return await _Reader(call, endpoint, response, relay).read(on_text)
        except (aiohttp.ClientError, TimeoutError) as error:
            reason = str(getattr(error, "os_error", "") or type(error).__name__)
            advice = f"Check that the server is up and that {call.dialect.api.variables}_BASE_URL is right"
            return Answer.refusal(502, f"{endpoint.address} cannot be reached ({reason}). {advice}.")


class _Reader:
    def __init__(self, call: Call, endpoint: Endpoint, response: aiohttp.ClientResponse, relay: bool) -> None:
        self._call, self._endpoint, self._response, self._relay = call, endpoint, response, relay
        kept = ((name, value) for name, value in response.headers.items() if not _OWN_HEADERS.fullmatch(name))
        self._answer = Answer(response.status, {name.lower(): endpoint.redact(value) for name, value in kept})
        self._held: list[bytes] = []
        self._errors: list[bytes] = []
        self._error: object = None

    def _clean(self, data: bytes) -> bytes:
        """A provider may quote the key in an error."""
        return self._endpoint.redact(data.decode("latin-1")).encode("latin-1")

    async def read(self, on_text: Callable[[str], None]) -> Answer:
        answer, dialect, address = self._answer, self._call.dialect, self._endpoint.address

        def heard(piece: str) -> None:
            answer.text += piece
            on_text(piece)

        try:
            if answer.status == 200 and "event-stream" in self._response.content_type:
                await self._stream(heard)
            else:
                answer.data = self._clean(await self._response.read())
                if answer.status != 200:
                    answer.problem = f"{address} answered {answer.status} ({_said(answer.data)})."
                    return answer
                answer.response = codec.decode(answer.data)
            answer.reply = dialect.reply(answer.response)
        except StreamCut as error:
            answer.cut, answer.problem = (
                True,
                f"The reply was cut ({detail_of(self._error or error.args[0])}).",
            )
        except aiohttp.ClientPayloadError:
            answer.cut, answer.broken, answer.problem = (
                True,
                True,
                "The reply was cut (the connection broke).",
            )
        except MALFORMED as error:
            answer.problem = (
                f"{address} sent a reply that is not in this API's format ({type(error).__name__})."
            )
        return answer

    async def _stream(self, on_text: Callable[[str], None]) -> None:
        events, answer = self._events(), self._answer
        try:
            answer.response = await self._call.dialect.gather(events, on_text)
            answer.broken = False
        finally:
            await events.aclose()
            # The calls in a broken reply have not been reviewed, so an agent under review gets none of it.
            answer.data = b"".join(self._held if answer.response or self._relay else self._errors)

    async def _blocks(self) -> AsyncIterator[bytes]:
        rest = b""
        try:
            async for chunk in self._response.content.iter_any():
                if self._call.gone:
                    raise StreamCut("the agent hung up")
                rest, start = rest + chunk, 0
                for end in _EVENT_END.finditer(rest):
                    yield rest[start : (start := end.end())]
                rest = rest[start:]
        except (aiohttp.ClientError, TimeoutError):
            self._answer.broken, self._error = True, self._error or "the connection broke"
        else:
            if rest:
                yield rest

    async def _events(self) -> AsyncGenerator[Json, None]:
        call, answer, passing = self._call, self._answer, self._relay
        unasked = call.dialect.metered(call.parameters) is not call.parameters
        async for block in self._blocks():
            block = self._clean(block)
            data = b"\n".join(line[5:].strip() for line in block.splitlines() if line.startswith(b"data:"))
            event: Json = {}
            with suppress(ValueError, TypeError):
                event = dict(codec.decode(data))
            if event.get("error") or event.get("type") in ("error", "response.failed"):
                self._error = event.get("response", event)
                self._errors.append(block)
            passing = passing and not self._error and not call.dialect.is_ending(event)
            if passing:
                await call.write(answer.status, answer.headers, block)
            elif not (unasked and event.get("usage") and not event.get("choices")):
                self._held.append(block)
            if event:
                yield event


def _said(data: bytes) -> str:
    try:
        return detail_of(codec.decode(data))
    except ValueError:
        return detail_of(data.decode(errors="replace"))
