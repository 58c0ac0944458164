"""Holders: forks of the zygote that each have one checkpoint loaded, so that the sandboxes forked from one share it."""

from __future__ import annotations

import asyncio
import logging
import os
import time
from collections import OrderedDict

from shepherd.errors import SandboxUnavailable
from shepherd.sandbox.channel import Channel
from shepherd.sandbox.checkpoint import archive
from shepherd.sandbox.checkpoint.refusal import Refusal, explain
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
        checkpoint = archive.resolve(self._directory, checkpoint)
        while (holder := self._holders.get(checkpoint)) is None or not holder.loaded.done():
            if holder is None:
                try:
                    checkpoint = await self._start(checkpoint)
                except (Refusal, OSError) as error:
                    return explain(error)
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

    async def _start(self, checkpoint: str) -> str:
        """Once the checkpoint is written, see that it has a holder. Returns the name of its file.

        A new holder is forked from one that has an earlier file of the chain, if any, and so loads only the changes.
        """
        ready = {name for name, holder in self._holders.items() if holder.timer}
        name, *earlier = await in_thread(lambda _: archive.chain(self._directory, checkpoint, ready))
        if name not in self._holders:
            nearest = self._holders.get(earlier[-1]) if earlier else None
            origin = nearest.spares if nearest and nearest.timer else self._zygote
            channel = origin.request({"op": "fork_holder", "checkpoint": name})
            self._holders[name] = _Holder(channel, self._zygote.of_holder(channel))
        return name

    def _drop(self, checkpoint: str) -> None:
        if holder := self._holders.pop(checkpoint, None):
            holder.close()

    async def close(self) -> None:
        for holder in self._holders.values():
            holder.loaded.cancel()
        await asyncio.gather(*(holder.loaded for holder in self._holders.values()), return_exceptions=True)
        for checkpoint in list(self._holders):
            self._drop(checkpoint)
