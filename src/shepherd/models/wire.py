"""Pieces that more than one wire format needs."""

from __future__ import annotations

import re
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


def takes_breakpoints(model: str) -> bool:
    """OpenAI's explicit cache breakpoints exist from GPT-5.6 on."""
    version = re.match(r"gpt-(\d)(?:\.(\d+))?(?!\d)", model)
    return version is not None and (int(version[1]), int(version[2] or 0)) >= (5, 6)


def openai_text(text: str, kind: str, marked: bool | None) -> str | list[Json]:
    """Content for either of OpenAI's APIs. `marked` is None for a model that takes no breakpoints."""
    if marked is None:
        return text
    return [
        {"type": kind, "text": text, **({"prompt_cache_breakpoint": {"mode": "explicit"}} if marked else {})}
    ]
