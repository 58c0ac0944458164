"""What the providers behind an HTTP API have in common: keys, streams, retries and errors."""

from __future__ import annotations

import asyncio
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from types import ModuleType
from typing import Any, ClassVar

from shepherd.errors import ModelError, ShepherdError
from shepherd.models.caching import Warmup
from shepherd.models.endpoint import Endpoint
from shepherd.models.protocol import Reply, Request, context_full
from shepherd.models.wire import Json
from shepherd.trace import codec

RETRIES = 4
"""How often the SDKs retry connection faults, 408, 409, 429 and 5xx, with backoff and Retry-After."""
_STREAM_ATTEMPTS = 3
_CONTEXT_FULL = re.compile(
    r"context[_ ](length|size|window|limit)|prompt is too long|maximum context|exceed_context", re.IGNORECASE
)
_BEFORE_READING = ("ping", "response.created", "response.queued", "response.in_progress")
"""Events that a server may send before it has read the prompt."""


class StreamCut(Exception):
    """The response began, but ended early or with an error."""


class Api(ABC):
    """Where a provider's API is, and how its streams are read."""

    provider: ClassVar[str]
    variables: ClassVar[str]
    """The prefix of the provider's `_API_KEY` and `_BASE_URL`."""
    default_url: ClassVar[str]

    @staticmethod
    @abstractmethod
    async def gather(events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        """The response as it would have come in one piece. Raises StreamCut."""


class Hosted(Api):
    def __init__(self, model: str, sdk: ModuleType, client: Callable[..., Any]) -> None:
        self.model = model
        self.name = f"{self.provider}:{model}"
        self._sdk = sdk
        self._warmup = Warmup()
        self._endpoint = endpoint = Endpoint(self.name, self.variables, self.default_url)
        self.client = client(api_key=endpoint.key or "none", base_url=endpoint.url, max_retries=RETRIES)

    @abstractmethod
    def body(self, request: Request) -> Json:
        """The request in the API's format. Fields that are None are left out."""

    @abstractmethod
    def send(self, body: Json) -> Any:
        """The SDK's context manager for a streaming response.

        The body goes as `extra_body`, which the SDKs pass on untouched whatever fields their release knows.
        """

    @abstractmethod
    def read(self, response: Json, request: Request) -> Reply: ...

    async def complete(self, request: Request, extra: Json | None = None) -> Reply:
        """`extra` holds more fields for the request's body."""
        fields = {**self.body(request), **(extra or {})}
        body = codec.encodable({name: value for name, value in fields.items() if value is not None})
        async with self._warmup.turn(request) as begun:
            attempt = 1
            while True:
                try:
                    return await self._attempt(request, body, begun)
                except StreamCut as error:
                    detail = self._endpoint.redact(detail_of(error.args[0]))
                    if _CONTEXT_FULL.search(str(error)):
                        raise context_full(self.name, detail) from None
                    if attempt == _STREAM_ATTEMPTS:
                        problem = f"broke off its reply {attempt} times ({detail})"
                        raise self._error(problem, "Check the server") from None
                await asyncio.sleep(0.25 * attempt)
                attempt += 1

    async def _attempt(self, request: Request, body: Json, begun: Callable[[], None]) -> Reply:
        on_text = request.on_text or (lambda _: None)
        try:
            async with self.send(body) as response:
                if "event-stream" in response.headers.get("content-type", ""):
                    return self.read(await self.gather(_events(response, begun), on_text), request)
                reply = self.read(await _whole(response), request)  # Some servers never stream.
                on_text(reply.message.content)
                return reply
        except self._sdk.APIStatusError as error:
            raise self._rejected(error) from None
        except self._sdk.APIConnectionError as error:
            raise self._error(
                f"cannot be reached ({str(error.__cause__ or '') or error})",
                f"Check that the server is up and that {self.variables}_BASE_URL is right",
            ) from None
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise self._error(
                f"sent a reply that is not in this API's format ({type(error).__name__}: {detail_of(error)})",
                f"Check that {self.variables}_BASE_URL is right",
            ) from None

    def _rejected(self, error: Any) -> ShepherdError:
        status, detail = error.status_code, self._endpoint.redact(detail_of(error.body))
        if status == 413 or (status == 400 and _CONTEXT_FULL.search(str(error.body))):
            return context_full(self.name, detail)
        advice = {
            401: f"Check {self.variables}_API_KEY",
            403: f"Check {self.variables}_API_KEY",
            404: f"Check the model's name and {self.variables}_BASE_URL",
        }.get(status, "Wait a while" if status == 429 or status >= 500 else "Check the task's options")
        return self._error(f"answered {status} ({detail})", advice)

    def _error(self, problem: str, advice: str) -> ModelError:
        cause = self._endpoint.redact(f"{self.name} at {self._endpoint.address} {problem}.")
        return ModelError(cause, hint=f"{advice}, then resume.")

    async def close(self) -> None:
        await self.client.close()


def detail_of(error: object) -> str:
    """What a server said went wrong, on one line. It is cut between words, so that a key is never split."""
    for key in ("error", "message"):
        if isinstance(error, dict):
            error = error.get(key) or error
    text = " ".join(str(error or "no detail").split())
    return text if len(text) <= 500 else f"{text[:500].rpartition(' ')[0]} ..."


def _checked(data: bytes) -> Json:
    value: Json = codec.decode(data)
    if value.get("error") or value.get("type") == "error":
        raise StreamCut(value)
    return value


async def _whole(response: Any) -> Json:
    try:
        data = await response.read()
    except Exception as error:  # The HTTP library's errors come through the SDKs unwrapped here.
        raise StreamCut(error) from error
    return _checked(data)


async def _events(response: Any, begun: Callable[[], None]) -> AsyncIterator[Json]:
    """The stream's events as plain JSON: the SDKs' own types would drop or reorder what they do not know."""
    rest = b""
    try:
        async for chunk in response.iter_bytes():  # `iter_lines` would also split at U+2028 inside a string.
            *lines, rest = (rest + chunk).split(b"\n")
            for line in lines:
                if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                    event = _checked(data)
                    if event.get("type") not in _BEFORE_READING:
                        begun()
                    yield event
    except StreamCut:
        raise
    except Exception as error:
        raise StreamCut(str(error) or type(error).__name__) from error
