"""One scope's sandbox: run a command on a state, and turn what it leaves into the next state."""

from __future__ import annotations

import asyncio
import os
from typing import TYPE_CHECKING, Any

from shepherd.errors import StorageError
from shepherd.sandbox.overlay.capture import Capture
from shepherd.sandbox.overlay.channel import Channel
from shepherd.sandbox.overlay.helper.wire import COMMAND_FD, STATE_FD
from shepherd.sandbox.overlay.layers import Layer
from shepherd.sandbox.protocol import Console, Finished, Job, Nearby
from shepherd.sandbox.threads import in_thread
from shepherd.trace.checkout import remove_tree
from shepherd.trace.commits import State
from shepherd.trace.layout import shown
from shepherd.trace.scan import Progress, Stamp
from shepherd.trace.trees import Entry

if TYPE_CHECKING:
    from shepherd.sandbox.overlay.backend import OverlayBackend


class OverlaySandbox:
    """Takes its processes on first use, so a fork that runs nothing costs nothing.

    After a command that changed files the overlay is unmounted, and its upper directory becomes a layer. While
    a background process holds the mount that cannot be done, so the changes are read and left in place.
    """

    def __init__(self, backend: OverlayBackend) -> None:
        self._backend = backend
        self._channel: Channel | None = None
        self._upper = ""
        self._mounted: tuple[Layer, bytes] | None = None
        """The top lower layer and its snapshot."""
        self._showing = b""
        self._busy = False
        self._known: dict[Stamp, Entry] = {}

    async def run(self, state: State, nearby: Nearby, job: Job) -> Finished:
        try:
            return await self._run(state, nearby, job)
        except BaseException:
            await self.stop()
            raise

    async def _run(self, state: State, nearby: Nearby, job: Job) -> Finished:
        backend = self._backend
        if state.snapshot != self._showing:
            await self.stop()
        layers = None
        if self._mounted is None:
            layer = await backend.layer(state.snapshot, nearby)
            self._mounted, self._showing, self._known = (layer, state.snapshot), state.snapshot, {}
            layers = [f"layers/{each.directory}" for each in layer.stack()]
        if self._channel is None:
            name, self._channel = await backend.take()
            self._upper = os.path.join(backend.cache.path, backend.cache.scratch, name)
        argv, env = backend.shell.launch(state.shell, COMMAND_FD, STATE_FD)
        self._busy = True
        await self._channel.send(
            layers=layers,
            shell=backend.bash,
            argv=argv,
            env=env,
            command=os.fsencode(job.command),
            stdin=job.stdin,
            timeout=job.timeout,
            relay=job.console is not None,
            terminal=job.console.size if job.console else None,
        )
        reply = await (_attend(self._channel, job.console) if job.console else self._channel.receive())
        backend.refill()
        self._busy = reply["busy"]
        shell, skipped = backend.shell.parse(reply["state"])
        snapshot, tree = state.snapshot, state.tree
        if reply["changed"]:
            root, left_out = await in_thread(self._capture)
            snapshot, tree, skipped = root.ref, root.tree, skipped + left_out
            self._showing = snapshot
        after = State(snapshot, tree, shell or state.shell)
        return Finished(
            reply["exit_code"], reply["stdout"], reply["stderr"], reply["timed_out"], after, skipped
        )

    def _capture(self, progress: Progress) -> tuple[Entry, tuple[str, ...]]:
        assert self._mounted is not None
        below, base = self._mounted
        capture = Capture(self._backend.trees, progress, self._known if self._busy or self._known else None)
        try:
            root = capture.apply(self._upper, base)
            self._known = capture.seen
            if not self._busy:
                self._mounted = None
                if capture.skipped:  # As a layer, it would show what the commit does not hold.
                    remove_tree(self._upper)
                else:
                    self._backend.layers.adopt(self._upper, root.ref, below, capture.weight, progress)
        except (OSError, RecursionError) as error:
            raise StorageError(
                f"The command's changes could not be recorded ({error}), so they were dropped and the branch "
                "has its files from before. Check the free disk space, then run it again."
            ) from error
        return root, tuple(sorted(shown(os.fsencode(path).split(b"/")) for path in capture.skipped))

    async def stop(self) -> None:
        channel, busy = self._channel, self._busy
        self._channel, self._mounted, self._showing, self._busy = None, None, b"", False
        if channel is not None:
            await channel.close(wait=busy)


async def _attend(channel: Channel, console: Console) -> dict[str, Any]:
    """Pass keys in and output out until the command ends."""
    outbox: asyncio.Queue[dict[str, object]] = asyncio.Queue()

    async def forward() -> None:
        while True:
            await channel.send(**await outbox.get())

    console.attach(
        lambda keys: outbox.put_nowait({"input": keys}), lambda *size: outbox.put_nowait({"size": size})
    )
    forwarding = asyncio.create_task(forward())
    try:
        while "stream" in (message := await channel.receive()):
            console.show(message["stream"], message["data"])
        return message
    finally:
        forwarding.cancel()
