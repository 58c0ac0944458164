"""A model that follows a script, for tests and demonstrations."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from msgspec.structs import replace

from shepherd.errors import ModelError
from shepherd.models.protocol import Reply, Request
from shepherd.trace import codec
from shepherd.trace.messages import Message, ToolCall

Line = str | ToolCall | Message | Reply | Sequence[str | ToolCall]


class ScriptedModel:
    """Replies as a function of the request alone, so that forks and resumed runs share no cursor.

    The script is a function, plain or async, or a list whose Nth item answers a conversation with N replies
    in it. A reply is text, a tool call from `ScriptedModel.call`, a list of those, or a full `Reply`.
    """

    def __init__(
        self, script: Callable[[Request], Line | Awaitable[Line]] | Sequence[Line], *, name: str = "scripted"
    ) -> None:
        self._script = [script] if isinstance(script, str) else script
        self.name = name

    @staticmethod
    def call(name: str, /, **arguments: Any) -> ToolCall:
        return ToolCall(name, codec.encode(arguments).decode())

    async def complete(self, request: Request) -> Reply:
        if callable(self._script):
            line = self._script(request)
            return as_reply(await line if inspect.isawaitable(line) else line, request.turn)
        if request.turn >= len(self._script):
            raise ModelError(
                f"The script has no reply for turn {request.turn + 1}.", hint="Add one to the list."
            )
        return as_reply(self._script[request.turn], request.turn)


def as_reply(line: object, turn: int) -> Reply:
    if isinstance(line, Reply):
        return line
    if isinstance(line, Message):
        return Reply(line)
    parts = line if isinstance(line, list | tuple) else [line]
    if not all(isinstance(part, str | ToolCall) for part in parts):
        raise ModelError(
            f"The model replied with {line!r}.", hint="Return text, tool calls, a Message or a Reply."
        )
    calls = [part for part in parts if isinstance(part, ToolCall)]
    numbered = tuple(replace(call, id=call.id or f"call_{turn}_{n}") for n, call in enumerate(calls))
    return Reply(Message("assistant", "\n".join(part for part in parts if isinstance(part, str)), numbered))
