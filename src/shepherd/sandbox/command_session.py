"""Following a command as it runs: passing on its input and output, and pausing it to read or edit its files."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from shepherd.sandbox import screen
from shepherd.sandbox.channel import Channel
from shepherd.sandbox.helper.messages import Exited, Frozen, Request
from shepherd.sandbox.protocol import CommandEnded, Console

T = TypeVar("T")
Work = Callable[[Frozen], Awaitable[T]]
"""Work to do while the command is paused. It takes the helper's `Frozen`, and has the channel to itself."""


class CommandSession:
    """The runtime's side of one running command."""

    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self._outbox: asyncio.Queue[Request | None] = asyncio.Queue()
        self._sending = asyncio.Lock()
        self._pending_pauses: deque[tuple[Work[Any], asyncio.Future[Any]]] = deque()
        self._ended = False
        self.hides_input = False

    def send(self, message: Request) -> None:
        self._outbox.put_nowait(message)

    async def while_paused(self, work: Work[T]) -> T:
        """Stop every process and do the work. The work runs in the task of `follow`, so it is cancelled with that."""
        if self._ended:
            raise CommandEnded
        result: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        self._pending_pauses.append((work, result))
        self.send({"op": "freeze"})
        return await result

    async def follow(self, console: Console, past: list[bytes], expire: asyncio.Event | None) -> Exited:
        """Handle the helper's messages until the command has ended. `past` is as in `Started`."""
        console.attach(self._send_input, self._resize)
        for stream, data in enumerate(past, 1):
            if data:
                console.show(stream, screen.drawing(data) if console.size else data)
        forwarding = asyncio.create_task(self._forward())
        expiring = asyncio.create_task(self._expire_on(expire or asyncio.Event()))
        try:
            while True:
                message = await self._channel.receive()
                if message["op"] == "exited":
                    break
                if message["op"] == "frozen":
                    await self._run_paused_work(message)
                elif message["op"] == "output":
                    self.hides_input = message["hides_input"]
                    console.show(message["stream"], message["data"])
            self._outbox.put_nowait(None)
            await forwarding  # A message that was cut off would garble the next one.
            return message
        finally:
            self._ended = True
            forwarding.cancel()
            expiring.cancel()
            for _, result in self._pending_pauses:
                if not result.done():
                    result.set_exception(CommandEnded())

    async def _expire_on(self, event: asyncio.Event) -> None:
        await event.wait()
        self.send({"op": "expire"})

    def _send_input(self, keys: bytes) -> None:
        self.send({"op": "input", "data": keys})

    def _resize(self, columns: int, rows: int) -> None:
        self.send({"op": "resize", "columns": columns, "rows": rows})

    async def _forward(self) -> None:
        while (message := await self._outbox.get()) is not None:
            async with self._sending:
                await self._channel.send(message)

    async def _run_paused_work(self, frozen: Frozen) -> None:
        work, result = self._pending_pauses[0]
        async with self._sending:
            value = await work(frozen)
            await self._channel.send({"op": "thaw"})
        self._pending_pauses.popleft()
        if not result.done():
            result.set_result(value)
