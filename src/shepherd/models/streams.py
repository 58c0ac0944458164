"""Server-sent events, read and written. The SDKs' own parsers would drop or reorder what they do not know."""

from __future__ import annotations

import re
from collections.abc import AsyncIterable, AsyncIterator

from shepherd.models.wire import Json
from shepherd.trace import codec

DONE: Json = {"$done": True}
"""The event for `data: [DONE]`."""
_BLOCK_END = re.compile(rb"\r?\n\r?\n")


class StreamCut(Exception):
    """The response began, but ended early, with an error, or because the server gave up."""


def framed(event: Json) -> bytes:
    if event is DONE:
        return b"data: [DONE]\n\n"
    name = b"event: %s\n" % event["type"].encode() if "type" in event else b""
    return name + b"data: %s\n\n" % codec.encode(event)


async def blocks(chunks: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """The stream's bytes, cut after each blank line."""
    rest = b""
    async for chunk in chunks:
        rest, start = rest + chunk, 0
        for end in _BLOCK_END.finditer(rest):
            yield rest[start : end.end()]
            start = end.end()
        rest = rest[start:]
    if rest:
        yield rest


def _event(data: bytes) -> Json:
    if data == b"[DONE]":
        return DONE
    event = codec.decode(data)
    if not isinstance(event, dict):
        raise ValueError("an event is not a JSON object")
    return event


def events_in(block: bytes) -> list[Json]:
    """A comment holds none, and a server that leaves out the blank lines sends several. Raises ValueError."""
    if block.lstrip().startswith(b"{"):  # Gemini's errors come so.
        return [_event(block)]
    lines = [line[5:].strip() for line in block.splitlines() if line.startswith(b"data:")]
    if not (lines := list(filter(None, lines))):
        return []
    try:
        return [_event(b"\n".join(lines))]
    except ValueError:
        return list(map(_event, lines))


def is_error(event: Json) -> bool:
    return bool(event.get("error")) or event.get("type") in ("error", "response.failed")
