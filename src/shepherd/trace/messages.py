"""Conversations, in a form that belongs to no provider."""

from __future__ import annotations

from typing import Any, Literal

from msgspec import Struct


class ToolCall(Struct, frozen=True, omit_defaults=True):
    """A model's request to run a tool. `arguments` is JSON text, exactly as the model wrote it."""

    name: str
    arguments: str = "{}"
    id: str = ""


class ToolSpec(Struct, frozen=True):
    """A tool as it is offered to a model. `parameters` is a JSON schema."""

    name: str
    description: str
    parameters: dict[str, Any]


class Message(Struct, frozen=True, omit_defaults=True):
    """One message. `raw` maps a wire format to the provider's own blocks, which are sent back unchanged."""

    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str = ""
    is_error: bool = False
    raw: dict[str, Any] = {}


class Usage(Struct, frozen=True, omit_defaults=True):
    """Tokens and cost. `input_tokens` includes the cached ones; `cost` is in US dollars, if known."""

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    calls: int = 0
    cost: float | None = None

    @property
    def total_tokens(self) -> int:
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        costs = [cost for cost in (self.cost, other.cost) if cost is not None]
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.calls + other.calls,
            sum(costs) if costs else None,
        )
