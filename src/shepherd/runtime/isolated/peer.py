"""Calls in both directions over a pipe, as lines of JSON, with their errors and cancellations."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from itertools import count
from typing import Any

import msgspec
from msgspec import Struct

from shepherd.engine import failures
from shepherd.errors import LimitExceeded, ShepherdError
from shepherd.runtime import values
from shepherd.trace import codec
from shepherd.trace.events import Failure

MAX_LINE_BYTES = 64 << 20
MAX_OPEN = 10_000
_CANCEL_SECONDS = 5.0


class Message(Struct, omit_defaults=True):
    """`op` names a call, or is "reply" or "cancel". A call without an `id` gets no reply."""

    op: str
    id: int = 0
    context: str = ""
    value: Any = None
    error: Failure | None = None
    interrupts: bool = False


_decode: codec.Decoder[Message] = codec.Decoder(Message)


class Peer:
    """One end. A subclass serves calls, and turns tasks, tools and scopes into references and back."""

    trusted = True
    """Whether the other end may name any class for an exception."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._numbers = count(1)
        self._unread = bytearray()
        self._waiting: dict[int, asyncio.Future[Message]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self.ended: ShepherdError | None = None

    def refer(self, value: values.Handle) -> dict[str, Any]:
        raise NotImplementedError

    def follow(self, reference: dict[str, Any]) -> values.Handle:
        raise NotImplementedError

    def serve(self, message: Message) -> Awaitable[Any]:
        raise NotImplementedError

    def pack(self, value: object) -> Any:
        from pydantic_core import to_jsonable_python

        def other(each: object) -> object:
            return self.refer(each) if isinstance(each, values.Handle) else msgspec.to_builtins(each)

        return (
            value
            if isinstance(value, str)
            else to_jsonable_python(value, bytes_mode="base64", fallback=other)
        )

    def unpack(self, data: Any) -> Any:
        return values.revive(data, self)

    def send(self, message: Message) -> None:
        self._write(codec.encode(message) + b"\n")

    def split(self, data: bytes) -> list[Message]:
        """The messages that this piece of the stream completes."""
        self._unread += data
        if len(self._unread) > MAX_LINE_BYTES:
            raise LimitExceeded(
                f"A loaded task sent a value of over {MAX_LINE_BYTES >> 20} MB.", hint="Use a file."
            )
        if b"\n" not in data:
            return []
        *lines, self._unread = self._unread.split(b"\n")
        return [_decode(bytes(line)) for line in lines]

    def receive(self, message: Message) -> None:
        if message.op == "reply":
            if (future := self._waiting.pop(message.id, None)) and not future.done():
                future.set_result(message)
        elif message.op == "cancel":
            if task := self._serving.get(message.id):
                task.cancel()
        elif len(self._serving) >= MAX_OPEN or message.id in self._serving:
            raise LimitExceeded(
                f"A loaded task has over {MAX_OPEN:,} effects under way.", hint="Start fewer at once."
            )
        else:
            self._serving[message.id] = task = asyncio.create_task(self._answer(message), context=Context())
            task.add_done_callback(lambda task: self._served(message.id, task))

    async def _answer(self, message: Message) -> None:
        try:
            self.send(Message("reply", message.id, value=await self.serve(message)))
        except Exception as error:
            failure = failures.describe(error)
            self.send(Message("reply", message.id, error=failure, interrupts=failures.interrupts(error)))

    def _served(self, number: int, task: asyncio.Task[None]) -> None:
        del self._serving[number]
        if task.cancelled():
            error = ShepherdError("A loaded task's call was cancelled.")
            self.send(Message("reply", number, error=failures.describe(error), interrupts=True))

    def request(self, op: str, context: str, value: Any) -> int:
        if self.ended:
            raise self.ended
        self.send(Message(op, number := next(self._numbers), context, value))
        return number

    async def call(self, op: str, context: str, value: Any, *, patient: bool = True) -> Any:
        """If cancelled, a `patient` call lets the other end wind up first, as an awaited coroutine would."""
        number = self.request(op, context, value)
        self._waiting[number] = future = asyncio.get_running_loop().create_future()
        try:
            await asyncio.wait([future])
        except asyncio.CancelledError:
            self.send(Message("cancel", number))
            await asyncio.wait([future], timeout=_CANCEL_SECONDS if patient else 0)
            raise
        finally:
            self._waiting.pop(number, None)
        if self.ended and future.cancelled():
            raise self.ended
        return self.result(future.result())

    def result(self, reply: Message) -> Any:
        if reply.error is None:
            return reply.value
        error = failures.rebuild(reply.error, trusted=self.trusted)
        raise failures.interrupting(error) if reply.interrupts else error

    def end(self, why: ShepherdError) -> None:
        """The other end is gone: every call to it fails with this."""
        self.ended = self.ended or why
        for future in self._waiting.values():
            future.cancel()

    async def stop_serving(self) -> None:
        for task in (tasks := list(self._serving.values())):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)
