"""What both backends do to run a command through a supervisor, whatever holds the files."""

from __future__ import annotations

import asyncio
import os
from abc import ABC, abstractmethod
from typing import Any

from msgspec.structs import replace

from shepherd.errors import StorageError
from shepherd.sandbox.background import Background
from shepherd.sandbox.channel import Channel
from shepherd.sandbox.protocol import Console, Finished, Job, Nearby
from shepherd.sandbox.shell import Shell
from shepherd.sandbox.threads import in_thread
from shepherd.trace.commits import ShellState, State
from shepherd.trace.layout import shown
from shepherd.trace.scan import Progress
from shepherd.trace.trees import Entry


class SupervisedSandbox(ABC):
    """Takes its processes on first use, so a fork that runs nothing costs nothing."""

    def __init__(self) -> None:
        self._showing = b""
        self._background: Background | None = None
        self._secrets: set[str] = set()
        """The names of those that any command here was given."""
        self.busy = False

    @abstractmethod
    async def _enter(
        self, snapshot: bytes, nearby: Nearby, job: Job
    ) -> tuple[Channel, Shell, dict[str, Any]]:
        """Have a supervisor ready on these files. Also gives what to add to its request."""

    @abstractmethod
    def _capture(self, progress: Progress, mapped: list[str] | None) -> tuple[Entry, list[str]]:
        """Read the files, and name those that were skipped. Runs in a thread, while every process is stopped."""

    @abstractmethod
    async def _leave(self, *, clean: bool) -> None:
        """End every process. `clean` says that there was none, and that the files are as last captured."""

    def _answered(self, shell: ShellState) -> None:  # noqa: B027 - optional
        """The command has ended, and left the shell like this."""

    async def run(self, state: State, nearby: Nearby, job: Job) -> Finished:
        try:
            return await self._run(state, nearby, job)
        except BaseException:
            self.busy = True
            await self.stop()
            raise

    async def stop(self) -> None:
        clean, self._showing, self._background, self.busy = not self.busy, b"", None, False
        await self._leave(clean=clean)

    def _recordable(self, env: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in env.items() if name not in self._secrets}

    async def _run(self, state: State, nearby: Nearby, job: Job) -> Finished:
        running = self._background.running if self._background else ()
        if self._showing and (state.snapshot != self._showing or state.shell.processes != running):
            await self.stop()
        channel, shell, extra = await self._enter(state.snapshot, nearby, job)
        restart = () if self._background else state.shell.processes
        self._background = background = self._background or Background(shell)
        self._showing, self.busy = state.snapshot, True
        argv, env = shell.launch(state.shell)
        self._secrets.update(job.secrets)
        await channel.send(
            **extra,
            shell=shell.bash,
            argv=argv,
            env={**env, **job.secrets},
            account=shell.credentials(job.account),
            restart=[shell.relaunch(each) for each in restart],
            command=os.fsencode(job.command),
            stdin=job.stdin,
            timeout=job.timeout,
            relay=job.console is not None,
            terminal=job.console.size if job.console else None,
        )
        reply = await (_attend(channel, job.console) if job.console else channel.receive())
        self.busy = bool(reply["processes"])
        after, jobs, skipped = shell.parse(reply["state"])
        self._answered(after := after or state.shell)
        if self._secrets:
            after = replace(after, env=self._recordable(after.env))
            for facts in reply["processes"]:
                facts["env"] = self._recordable(facts["env"])
        skipped += background.update(reply, restart, jobs, after.cwd, after.env)
        snapshot, tree = state.snapshot, state.tree
        if reply["changed"]:
            try:
                root, left = await in_thread(lambda progress: self._capture(progress, reply["mapped"]))
            except OSError as error:
                raise StorageError(
                    f"The command's changes could not be recorded ({error}), so they were dropped and the branch "
                    "has its files from before. Mend that, or check the free disk space, then run it again."
                ) from error
            skipped += tuple(sorted(shown(os.fsencode(path).split(b"/")) for path in left))
            snapshot, tree = root.ref, root.tree
            self._showing = snapshot
        if self.busy:
            await channel.send(thaw=True)
        state = State(snapshot, tree, replace(after, processes=background.running))
        output = reply["stdout"], reply["stderr"]
        return Finished(reply["exit_code"], *output, reply["timed_out"], state, skipped, restart)


async def _attend(channel: Channel, console: Console) -> dict[str, Any]:
    """Pass keys in and output out until the command ends."""
    outbox: asyncio.Queue[dict[str, object] | None] = asyncio.Queue()

    async def forward() -> None:
        while (message := await outbox.get()) is not None:
            await channel.send(**message)

    console.attach(
        lambda keys: outbox.put_nowait({"input": keys}), lambda *size: outbox.put_nowait({"size": size})
    )
    forwarding = asyncio.create_task(forward())
    try:
        while "stream" in (message := await channel.receive()):
            console.show(message["stream"], message["data"])
        outbox.put_nowait(None)
        await forwarding  # A message that was cut off would garble the next one.
        return message
    finally:
        forwarding.cancel()
