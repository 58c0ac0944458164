"""Pieces that more than one wire format needs."""

from __future__ import annotations

from typing import Any

import msgspec
from msgspec.structs import replace

from shepherd.trace.messages import Message, ToolCall, Usage

Json = dict[str, Any]


def usage_of(input: int | None, output: int | None, cached: int | None, written: int | None) -> Usage:
    return Usage(input or 0, output or 0, cached or 0, written or 0, calls=1)


def openai_usage(response: Json, input: str, output: str) -> Usage:
    """OpenAI's two APIs differ only in what they call the two kinds of token."""
    usage = response.get("usage") or {}
    details = usage.get(f"{input}_tokens_details") or {}
    counts = (usage.get(f"{input}_tokens"), usage.get(f"{output}_tokens"))
    return usage_of(*counts, details.get("cached_tokens"), details.get("cache_write_tokens"))


def parsed(arguments: str) -> Json:
    """A call's arguments, or none if the model wrote no JSON object."""
    try:
        return msgspec.json.decode(arguments, type=dict)
    except ValueError:
        return {}


def valid_arguments(call: ToolCall) -> str:
    """A call's arguments, or "{}" if they are broken. Servers parse earlier calls, and would reject every request."""
    return call.arguments if parsed(call.arguments) else "{}"


def with_raw(message: Message, format: str, received: object, rebuilt: object) -> Message:
    """The message with what the provider sent, unless its plain fields are enough to rebuild that."""
    return message if received == rebuilt else replace(message, raw={format: received})


def merged(base: Json, patch: Json) -> Json:
    """A JSON merge patch (RFC 7386): objects are merged, null removes a field, and other values replace."""
    result = dict(base)
    for name, value in patch.items():
        if value is None:
            result.pop(name, None)
        elif isinstance(value, dict):
            result[name] = merged(result[name] if isinstance(result.get(name), dict) else {}, value)
        else:
            result[name] = value
    return result


def nested(path: str, value: object) -> Json:
    """The object that has the value at this dotted path."""
    name, _, rest = path.partition(".")
    return {name: nested(rest, value) if rest else value}


def with_marker(blocks: list[Json], marker: Json | None) -> list[Json]:
    """The blocks, with a cache marker's fields on the last."""
    return [*blocks[:-1], {**blocks[-1], **marker}] if marker else blocks
