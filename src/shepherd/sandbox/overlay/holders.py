"""Holders: forks of the zygote that each have one checkpoint loaded, so that the sandboxes forked from one share it."""

from __future__ import annotations

import asyncio
import logging
import time
from collections import OrderedDict

from shepherd.errors import SandboxUnavailable
from shepherd.sandbox.channel import Channel
from shepherd.sandbox.helper.messages import Loaded
from shepherd.sandbox.overlay.spares import SparePool

_log = logging.getLogger(__name__)

_MOST_HOLDERS = 4
_IDLE_SECONDS = 120


class _Holder:
    def __init__(self, channel: Channel, spares: SparePool) -> None:
        self.channel, self.spares = channel, spares
        self.loaded = asyncio.ensure_future(self._load())
        self.timer: asyncio.TimerHandle | None = None

    async def _load(self) -> str:
        try:
            return (await self.channel.expect(Loaded))["problem"]
        except SandboxUnavailable:
            return "loading its image failed, perhaps for lack of memory"

    def close(self) -> None:
        """Its sandboxes go on, and keep the pages that they use."""
        if self.timer is not None:
            self.timer.cancel()
        self.spares.close()
        self.channel.hang_up()


class Holders:
    """The few that were used last, each until it has been idle for a while."""

    def __init__(self, zygote: SparePool) -> None:
        self._zygote = zygote
        self._holders: OrderedDict[str, _Holder] = OrderedDict()

    async def pool(self, checkpoint: str) -> SparePool | str:
        """Where to take a sandbox that has the checkpoint loaded, or else why it cannot be loaded."""
        started = time.monotonic()
        while (holder := self._holders.get(checkpoint)) is None or not holder.loaded.done():
            if holder is None:
                channel = self._zygote.request({"op": "fork_holder", "checkpoint": checkpoint})
                self._holders[checkpoint] = holder = _Holder(channel, self._zygote.of_holder(channel))
            if problem := await asyncio.shield(holder.loaded):
                self._drop(checkpoint)
                return problem
            _log.debug(
                "Waited %.1f ms for a process image to be loaded.", (time.monotonic() - started) * 1000
            )
        if problem := holder.loaded.result():
            self._drop(checkpoint)
            return problem
        self._holders.move_to_end(checkpoint)
        if holder.timer is not None:
            holder.timer.cancel()
        holder.timer = asyncio.get_running_loop().call_later(_IDLE_SECONDS, self._drop, checkpoint)
        for name in [name for name, each in self._holders.items() if each.timer][:-_MOST_HOLDERS]:
            self._drop(name)
        return holder.spares

    def _drop(self, checkpoint: str) -> None:
        if holder := self._holders.pop(checkpoint, None):
            holder.close()

    async def close(self) -> None:
        for holder in self._holders.values():
            holder.loaded.cancel()
        await asyncio.gather(*(holder.loaded for holder in self._holders.values()), return_exceptions=True)
        for checkpoint in list(self._holders):
            self._drop(checkpoint)
