"""Calls in both directions over a pipe, as lines of JSON, with their errors and cancellations."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from itertools import count
from typing import Any

from msgspec import Struct

from shepherd.engine import failures
from shepherd.errors import LimitExceeded, ShepherdError
from shepherd.runtime.isolated.remote import Marshaller
from shepherd.trace import codec
from shepherd.trace.events import Failure

MAX_LINE_BYTES = 64 << 20
MAX_OPEN = 10_000


class Message(Struct, omit_defaults=True):
    """A call, which has an `id`, its "reply" or "cancel", or a notice for the other end's scheduler.

    `context` names the body or asyncio task that it concerns.
    """

    op: str
    id: int = 0
    context: str = ""
    value: Any = None
    error: Failure | None = None
    interrupts: bool = False


_decode: codec.Decoder[Message] = codec.Decoder(Message)


def check_room(used: int, what: str) -> None:
    if used >= MAX_OPEN:
        raise LimitExceeded(f"A loaded task has over {MAX_OPEN:,} {what}.", hint="Start fewer at once.")


class Peer(Marshaller):
    """One end of the pipe. A subclass serves calls."""

    trusted = True
    """Whether the other end may name any class for an exception."""

    def __init__(self, write: Callable[[bytes], None]) -> None:
        self._write = write
        self._numbers = count(1)
        self._unread = bytearray()
        self._waiting: dict[int, asyncio.Future[Message | None]] = {}
        self._serving: dict[int, asyncio.Task[None]] = {}
        self.ended: ShepherdError | None = None

    def serve(self, message: Message) -> Awaitable[Any]:
        raise NotImplementedError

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

    def receive(self, message: Message, context: Context) -> None:
        """A call is served in `context`."""
        if message.op == "reply":
            if (future := self._waiting.pop(message.id, None)) and not future.done():
                future.set_result(message)
        elif message.op == "cancel":
            if task := self._serving.get(message.id):
                task.cancel()
        elif message.id not in self._serving:
            check_room(len(self._serving), "effects under way")
            # Made directly, so that it is not counted as an asyncio task of the body.
            self._serving[message.id] = task = asyncio.Task(self._answer(message), context=context)
            task.add_done_callback(lambda task: self._served(message.id, task), context=context)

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

    async def call(self, op: str, context: str, value: Any, *, patience: float | None = None) -> Any:
        """If cancelled, it lets the other end wind up first, as an awaited coroutine would, for `patience` seconds."""
        number, loop = self.request(op, context, value), asyncio.get_running_loop()
        self._waiting[number] = future = loop.create_future()
        try:
            reply = await asyncio.shield(future)
        except asyncio.CancelledError:
            self.send(Message("cancel", number))
            if patience is not None:
                loop.call_later(patience, future.cancel, context=Context())
            with suppress(asyncio.CancelledError):
                await future
            raise
        finally:
            self._waiting.pop(number, None)
        if reply is None:
            assert self.ended is not None
            raise self.ended
        return self.result(reply)

    def result(self, reply: Message) -> Any:
        if reply.error is None:
            return reply.value
        error = failures.rebuild(reply.error, trusted=self.trusted)
        raise failures.interrupting(error) if reply.interrupts else error

    def end(self, why: ShepherdError) -> None:
        """The other end is gone: every call to it fails with this."""
        self.ended = self.ended or why
        for future in self._waiting.values():
            if not future.done():
                future.set_result(None)

    async def stop_serving(self) -> None:
        for task in (tasks := list(self._serving.values())):
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)
