"""What the providers behind an HTTP API have in common: keys, streams, retries and errors."""

from __future__ import annotations

import asyncio
import os
import re
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable
from types import ModuleType
from typing import Any, ClassVar

from shepherd.errors import LimitExceeded, ModelError, ShepherdError
from shepherd.models.protocol import Reply, Request
from shepherd.trace import codec
from shepherd.trace.messages import Usage

Json = dict[str, Any]

RETRIES = 4
"""The SDKs retry connection faults, 408, 409, 429 and 5xx, with backoff, and honour Retry-After."""
_STREAM_ATTEMPTS = 3
_CONTEXT_FULL = re.compile(
    r"context[_ ](length|size|window)|prompt is too long|maximum context|exceed_context", re.IGNORECASE
)


class StreamCut(Exception):
    """The response began, but ended early or with an error."""


def usage_of(input: int | None, output: int | None, cached: int | None, written: int | None) -> Usage:
    return Usage(input or 0, output or 0, cached or 0, written or 0, calls=1)


class Hosted(ABC):
    provider: ClassVar[str]
    variables: ClassVar[str]
    """The prefix of the provider's `_API_KEY` and `_BASE_URL`."""

    def __init__(self, model: str, sdk: ModuleType, client: Callable[..., Any]) -> None:
        self.model = model
        self.name = f"{self.provider}:{model}"
        self._sdk = sdk
        self._key = os.environ.get(f"{self.variables}_API_KEY", "").strip()
        url = os.environ.get(f"{self.variables}_BASE_URL")
        if not self._key and not url:
            raise ModelError(
                f"{self.name} needs a key, and {self.variables}_API_KEY is not set. Export it, or set "
                f"{self.variables}_BASE_URL to a server that needs none."
            )
        if url and not re.match(r"https?://[^/\s]", url):
            raise ModelError(f"{self.variables}_BASE_URL is not a URL. Start it with http:// or https://.")
        self.client = client(api_key=self._key or "none", max_retries=RETRIES)

    @abstractmethod
    def send(self, request: Request) -> Any:
        """The SDK's context manager for a streaming response."""

    @abstractmethod
    async def gather(self, events: AsyncIterator[Json], on_text: Callable[[str], None]) -> Json:
        """The response as it would have come in one piece. Raises StreamCut."""

    @abstractmethod
    def read(self, response: Json) -> Reply: ...

    async def complete(self, request: Request) -> Reply:
        attempt = 1
        while True:
            try:
                return self.read(await self._fetch(request))
            except StreamCut as error:
                if attempt == _STREAM_ATTEMPTS:
                    raise self._error(
                        f"broke off its reply {attempt} times ({error})", "Check the server"
                    ) from None
                await asyncio.sleep(0.25 * attempt)
                attempt += 1
            except self._sdk.APIStatusError as error:
                raise self._rejected(error) from None
            except self._sdk.APIConnectionError as error:
                raise self._error(
                    f"cannot be reached ({error.__cause__ or error})",
                    f"Check that the server is up and that {self.variables}_BASE_URL is right",
                ) from None
            except (LookupError, TypeError, ValueError, AttributeError) as error:
                raise self._error(
                    f"sent a reply that is not in this API's format ({error!r})",
                    f"Check that {self.variables}_BASE_URL is right",
                ) from None

    async def _fetch(self, request: Request) -> Json:
        async with self.send(request) as response:
            if "event-stream" not in response.headers.get("content-type", ""):  # Some servers never stream.
                whole: Json = codec.decode(await response.read())
                return whole
            return await self.gather(_events(response), request.on_text or (lambda _: None))

    def _rejected(self, error: Any) -> ShepherdError:
        body = error.body.get("error", error.body) if isinstance(error.body, dict) else error.body
        detail = str(body.get("message", body) if isinstance(body, dict) else body or "no detail")[:500]
        status = error.status_code
        if status in (400, 413) and _CONTEXT_FULL.search(str(error.body)):
            return LimitExceeded(
                f"The conversation no longer fits the context of {self.name}: {self._redact(detail)} "
                "Resume with a larger model, or fork at an earlier step."
            )
        advice = {
            401: f"Check {self.variables}_API_KEY",
            403: f"Check {self.variables}_API_KEY",
            404: f"Check the model's name and {self.variables}_BASE_URL",
        }.get(status, "Wait a while" if status == 429 or status >= 500 else "Check the task's options")
        return self._error(f"answered {status} ({detail})", advice)

    def _error(self, problem: str, advice: str) -> ModelError:
        url = self.client.base_url.copy_with(username=None, password=None, query=None)
        return ModelError(self._redact(f"{self.name} at {url} {problem}. {advice}, then resume."))

    def _redact(self, text: str) -> str:
        return text.replace(self._key, "[key]") if len(self._key) >= 8 else text

    async def close(self) -> None:
        await self.client.close()


async def _events(response: Any) -> AsyncIterator[Json]:
    """The stream's events as plain JSON: the SDKs' own types would drop or reorder what they do not know."""
    try:
        async for line in response.iter_lines():
            if line.startswith("data:") and (data := line[5:].strip()) not in ("", "[DONE]"):
                event = codec.decode(data.encode())
                if event.get("error") or event.get("type") == "error":
                    raise StreamCut(event.get("error") or event)
                yield event
    except StreamCut:
        raise
    except Exception as error:  # The HTTP library's errors come through the SDKs unwrapped here.
        raise StreamCut(repr(error)) from error
