"""A model is an object with one async method, `complete`, from a request to a reply."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from shepherd.errors import ContextFull
from shepherd.trace.messages import Message, ToolSpec, Usage


@dataclass(frozen=True, slots=True)
class Request:
    messages: tuple[Message, ...]
    tools: tuple[ToolSpec, ...] = ()
    temperature: float | None = None
    seed: int | None = None
    max_output_tokens: int | None = None
    cache_key: str = ""
    """A key for the provider's prompt cache, which a conversation shares with all its forks."""
    notes: int = 0
    """How many of the last messages were injected, and so may differ between sibling forks."""
    on_text: Callable[[str], None] | None = field(default=None, compare=False)
    """To be called with each piece of the reply's text as it arrives, by a model that streams."""
    forced: str | None = None
    """For training: a model that gives token ids is to reply with this text, and put `forced` in its `info`."""
    effort: str | None = None
    """How hard the model is to reason, in its provider's own words, such as "low" or "high"."""
    extra: dict[str, Any] = field(default_factory=dict)
    """More fields for the request's body. None removes one."""
    on_notice: Callable[[str], None] | None = field(default=None, compare=False)
    """To be called with what the user should know of the call, such as that it waits for a rate limit."""
    on_outage: Callable[[str], None] | None = field(default=None, compare=False)
    """To be called with the cause when an attempt has failed, and the model waits to make another."""

    @property
    def turn(self) -> int:
        """How many replies the conversation holds already."""
        return sum(message.role == "assistant" for message in self.messages)


@dataclass(frozen=True, slots=True)
class Reply:
    message: Message
    usage: Usage = Usage(calls=1)  # noqa: RUF009 - it is immutable
    stop: str = ""
    """Empty for a complete reply, else "length" or "refusal"."""
    info: dict[str, Any] = field(default_factory=dict)
    """JSON values to keep with the execution, unhashed: a response id, token ids, logprobs."""


class Model(Protocol):
    """A model may also have a `name` for the trace, and an async `close`."""

    async def complete(self, request: Request) -> Reply: ...


class Notices:
    """Tells the user, once for each thing, what a model does not get."""

    def __init__(self, model: str) -> None:
        self._model = model
        self._told: set[str] = set()

    def left_out(self, request: Request, what: str, why: str) -> None:
        if request.on_notice and what not in self._told:
            self._told.add(what)
            request.on_notice(f"{self._model} does not get {what} ({why}).")


def context_full(model: str, detail: str) -> ContextFull:
    return ContextFull(
        f"The conversation no longer fits the context of {model} ({detail}).",
        hint="Resume with a larger model, or fork at an earlier step.",
    )
