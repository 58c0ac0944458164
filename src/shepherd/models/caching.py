"""Keeping a provider's prompt cache warm across forks."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager

from shepherd.models.protocol import Request
from shepherd.models.wire import Json
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolSpec
from shepherd.trace.storage.objects import digest

_MIN_SHARED_BYTES = 2048
"""The shortest shared prefix that is worth waiting for. No hosted model caches fewer than 512 tokens."""


def family_key(messages: Sequence[Message], tools: Sequence[ToolSpec]) -> str:
    """A name for a conversation's opening, which every fork of it has too, in any process."""
    prompt = next((n for n, message in enumerate(messages) if message.role != "system"), 0)
    return digest(codec.encode((tools, messages[: prompt + 1]))).hex()[:32]


def _last_reply(messages: Sequence[Message]) -> int | None:
    return next((n for n in reversed(range(len(messages))) if messages[n].role == "assistant"), None)


def breakpoints(request: Request) -> set[int]:
    """The messages, four at most, after which a cache entry is wanted.

    Any turn may become a fork point, so each request marks its own end, and the end before injected notes,
    which is where siblings part. The end of the previous request is marked again because a marker looks back
    only so far, and the system text because other conversations start with it.
    """
    messages = request.messages
    system = next((n for n, message in enumerate(messages) if message.role != "system"), 0)
    ends = {system, _last_reply(messages) or 0, len(messages) - request.notes, len(messages)}
    return {end - 1 for end in ends if end > 0 and messages[end - 1].role != "assistant"}


def markers(request: Request, marker: Json) -> list[Json | None]:
    """For each message, the fields that mark it: none, or None if the model takes no markers at all."""
    marked = breakpoints(request)
    return [(marker if n in marked else {}) if marker else None for n in range(len(request.messages))]


class Warmup:
    """Staggers concurrent requests that share a prefix: one goes first, and the rest once it has filled the cache."""

    def __init__(self) -> None:
        self._leaders: dict[bytes, asyncio.Event] = {}

    @asynccontextmanager
    async def turn(self, request: Request) -> AsyncIterator[Callable[[], None]]:
        """Wait for this request's turn. Yields the function that releases the others, to call when the reply begins.

        Leaving the block releases them too.
        """
        messages = request.messages
        shared = codec.encode(
            (request.tools, messages[: _last_reply(messages) or len(messages) - request.notes])
        )
        key = digest(shared)
        if leader := self._leaders.get(key):
            await leader.wait()
        if leader or len(shared) < _MIN_SHARED_BYTES:
            yield lambda: None
            return
        self._leaders[key] = begun = asyncio.Event()
        try:
            yield begun.set
        finally:
            begun.set()
            del self._leaders[key]
