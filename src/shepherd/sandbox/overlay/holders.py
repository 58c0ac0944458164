"""Holders: forks of the zygote that each have one checkpoint loaded, so that the sandboxes forked from one share it."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections import OrderedDict
from contextlib import suppress

from shepherd.errors import SandboxUnavailable
from shepherd.sandbox.channel import Channel
from shepherd.sandbox.checkpoint import archive
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.helper.messages import Loaded
from shepherd.sandbox.overlay.spares import SparePool
from shepherd.sandbox.threads import in_thread

_log = logging.getLogger(__name__)

_MOST_HOLDERS = 4
_IDLE_SECONDS = 120


class _Holder:
    def __init__(self, channel: Channel, spares: SparePool) -> None:
        self.channel, self.spares = channel, spares
        self.loaded = asyncio.ensure_future(self._load())
        self.timer: asyncio.TimerHandle | None = None
        """Set once it is in use."""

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

    def __init__(self, zygote: SparePool, cache: str) -> None:
        self._directory = os.path.join(cache, archive.DIRECTORY)
        self._zygote = zygote
        self._holders: OrderedDict[str, _Holder] = OrderedDict()

    async def pool(self, checkpoint: str) -> SparePool | str:
        """Where to take a sandbox that has the checkpoint loaded, or else why it cannot be loaded."""
        started = time.monotonic()
        while (holder := self._holders.get(checkpoint)) is None or not holder.loaded.done():
            if holder is None:
                origin = await self._origin(checkpoint)
                if checkpoint not in self._holders:
                    channel = origin.request({"op": "fork_holder", "checkpoint": checkpoint})
                    self._holders[checkpoint] = _Holder(channel, self._zygote.of_holder(channel))
            elif await asyncio.shield(holder.loaded):
                break
            else:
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

    async def _origin(self, checkpoint: str) -> SparePool:
        """What to fork a new holder from. One that has an earlier file of the chain needs only the changes."""
        ready = {name for name, holder in self._holders.items() if holder.timer}
        with suppress(Refusal, OSError):  # The new holder will meet that too, and say so.
            names = (
                await in_thread(lambda _: archive.chain(self._directory, checkpoint, ready))
                if ready
                else [""]
            )
            if (nearest := self._holders.get(names[-1])) and nearest.timer:
                return nearest.spares
        return self._zygote

    def _drop(self, checkpoint: str) -> None:
        if holder := self._holders.pop(checkpoint, None):
            holder.close()

    async def close(self) -> None:
        for holder in self._holders.values():
            holder.loaded.cancel()
        await asyncio.gather(*(holder.loaded for holder in self._holders.values()), return_exceptions=True)
        for checkpoint in list(self._holders):
            self._drop(checkpoint)
