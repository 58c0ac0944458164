"""What both backends do to run a command through a supervisor, whatever holds the files."""

from __future__ import annotations

import asyncio
import logging
import os
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Collection, Coroutine
from contextlib import suppress
from functools import partial
from typing import Any

from msgspec.structs import replace

from shepherd.errors import SandboxUnavailable, ShepherdError, StorageError
from shepherd.sandbox import revival
from shepherd.sandbox.background import Background
from shepherd.sandbox.capture import Captured
from shepherd.sandbox.channel import Channel
from shepherd.sandbox.command_session import CommandSession
from shepherd.sandbox.config import BackendConfig
from shepherd.sandbox.helper.messages import (
    Changes,
    Exited,
    Frozen,
    Launch,
    LinksSeparated,
    Mount,
    Reported,
    Revived,
    Saving,
    Unanswered,
)
from shepherd.sandbox.protocol import BaseCandidates, Finished, Job, NotResumed
from shepherd.sandbox.restoring import Path, edits
from shepherd.sandbox.shell import Shell
from shepherd.trace.causes import LIMITS, remedy
from shepherd.trace.commits import Memory, State
from shepherd.trace.layout import PROJECT, shown
from shepherd.trace.storage.trees import Entry

_log = logging.getLogger(__name__)

_SERVICE_PORT = 47800
"""The service's port where the loopback is private. It is fixed, since a command may write it into a file."""
_SNAPSHOT_ID_BYTES = 9


class SupervisedSandbox(ABC):
    """A sandbox that takes its helper on first use, so that a fork which runs nothing costs nothing."""

    top: str
    """Where the helper finds the top directory of the snapshot."""

    def __init__(self, config: BackendConfig) -> None:
        self.config = config
        self._current_snapshot = b""
        self._background: Background | None = None
        self._memory: Memory | None = None
        self._secrets: set[str] = set()
        """The names of the secrets that any command here was given."""
        self.busy = False
        self._chore: asyncio.Task[None] | None = None
        """Work on the idle sandbox, which has to end before it is used again."""

    @abstractmethod
    async def _enter(
        self, snapshot: bytes, base_candidates: BaseCandidates, job: Job
    ) -> tuple[Channel, Shell, Mount | None]:
        """Have a supervisor ready on these files. Also returns what it has to mount first."""

    async def _load(self, checkpoint: str) -> str:
        """Have the next supervisor start with this checkpoint. Returns why it cannot, or nothing."""
        return "the portable backend cannot keep processes"

    async def _saved(self, checkpoint: str) -> None:  # noqa: B027 - optional
        """The helper has named a checkpoint, and so has finished those before it."""

    @abstractmethod
    async def _capture(self, mapped: list[str] | None, changes: Changes | None) -> Captured:
        """Read the files, while every process is stopped."""

    @abstractmethod
    async def _leave(self, *, clean: bool) -> None:
        """End every process. `clean` says that there was none, and that the files are as last captured."""

    @abstractmethod
    def _has_own_loopback(self) -> bool:
        """Whether the loopback is private rather than the host's. Raises SandboxUnavailable if there is none."""

    def _explanation(self, stderr: bytes) -> bytes:
        """What to add to the standard error of a command that has failed."""
        return b""

    async def _after_command(self, job: Job, state: State) -> None:  # noqa: B027 - optional
        """The command has ended and its files have been read. The next will probably start in this state."""

    def _disk_load(self) -> float:
        """The `load` of `IdleSandboxes.add`."""
        return 0

    async def share(self, snapshot: bytes) -> None:  # noqa: B027 - optional
        """As `IdleSandbox.share`."""

    def unblock_egress(self) -> None:  # noqa: B027 - optional
        """The job's `block_egress` has been lifted."""

    async def run(self, state: State, base_candidates: BaseCandidates, job: Job) -> Finished:
        database = self.config.store.graph.database
        await self._claim()
        try:
            database.check_in_place()
            finished = await self._run(state, base_candidates, job)
            if not self.busy:
                self.config.idle.add(self, self._current_snapshot, self._disk_load())
            return finished
        except BaseException as error:
            self.busy = True
            await self._stop()
            if isinstance(error, OSError | ShepherdError):
                database.check_in_place()  # Whatever failed, the store's absence would be the cause.
            if isinstance(error, OSError) and error.errno in LIMITS:
                raise SandboxUnavailable(
                    f"The command could not be run: {error.strerror}.", hint=remedy(error)
                ) from error
            raise

    async def _claim(self) -> None:
        self.config.idle.discard(self)
        while self._chore is not None and not self._chore.done():
            await asyncio.wait([self._chore])

    def _start_chore(self, work: Callable[[], Coroutine[Any, Any, None]]) -> asyncio.Task[None]:
        async def after(earlier: asyncio.Task[None] | None) -> None:
            if earlier is not None:
                await asyncio.wait([earlier])
            with suppress(OSError, ShepherdError):  # Nothing recorded depends on it.
                await work()

        self._chore = asyncio.create_task(after(self._chore))
        return self._chore

    def retire(self) -> None:
        self._start_chore(self._stop)

    async def stop(self) -> None:
        await self._claim()
        await self._stop()

    async def _stop(self) -> None:
        clean = not self.busy
        self._current_snapshot, self._background, self.busy = b"", None, False
        self._memory = None
        await self._leave(clean=clean)

    async def _prepare_memory(self, memory: Memory | None) -> str | None:
        """Returns the `problem` of `revival.account`."""
        if self.config.processes == "restart":
            return None
        if memory is None or not memory.checkpoint:
            return memory.unkept if memory else revival.NO_IMAGE
        return await self._load(memory.checkpoint)

    async def _new_memory(self, reply: Exited, background: Background, snapshot: bytes) -> Memory | None:
        if not self.busy or self.config.processes == "restart":
            return None
        await self._saved(checkpoint := reply["checkpoint"])
        unkept = "" if checkpoint else reply["unkept"]
        return Memory(checkpoint, snapshot[:_SNAPSHOT_ID_BYTES], background.pids, background.others, unkept)

    async def captured(self, channel: Channel, report: Frozen | Exited) -> tuple[Entry, list[str]]:
        """Read the files, and leave them as a fork would find them. Also names what the tree could not hold."""
        try:
            root, skipped, linked = await self._capture(report["mapped"], report["changes"])
            if linked:
                await channel.send({"op": "separate_links", "top": self.top, "paths": linked})
                reply = await channel.expect(LinksSeparated)
                if reply["error"]:
                    raise OSError(*reply["error"])
                skipped += [
                    f"{path} (hard link, kept while it is open for writing)" for path in reply["still_linked"]
                ]
            return root, skipped
        except OSError as error:
            raise StorageError(
                f"The command's changes could not be recorded ({error}), so they were dropped and the branch "
                f"has its files from before.",
                hint=remedy(error),
            ) from error

    def _account(self, state: State, reply: Revived, problem: str | None) -> revival.Revival:
        revived = revival.account(state, reply, problem)
        if revived.event:
            _log.debug(
                "Brought back %d background processes before the command, %d with their memory, in %.1f ms: %s.",
                len(revived.event.commands),
                len(revived.event.restored),
                reply["restart_seconds"] * 1000,
                ", ".join(command.partition(" ")[0] for command in revived.event.commands),
            )
        if revived.warning:
            self.config.warn(revived.warning)
        return revived

    async def save_running(self, channel: Channel, unanswered: Unanswered) -> tuple[str, str]:
        """Have a checkpoint taken of the frozen command. Returns its name, or else why there is none."""
        if not self._has_own_loopback():
            return "", "it shared the host's network, where a fork cannot have its ports"
        await channel.send({"op": "save", "unanswered": unanswered})
        reply = await channel.expect(Saving)
        await self._saved(reply["checkpoint"])
        return reply["checkpoint"], revival.NO_IMAGE if reply["checkpoint"] else reply["unkept"]

    async def _run(self, state: State, base_candidates: BaseCandidates, job: Job) -> Finished:
        alive = self._background.running if self._background else ()
        is_current = (state.snapshot, state.shell.processes, state.memory) == (
            self._current_snapshot,
            alive,
            self._memory,
        )
        if self._current_snapshot and (job.resume or not is_current):
            await self._stop()
        revives = self._background is None and bool(state.shell.processes or state.memory)
        problem = await self._prepare_memory(state.memory) if revives else None
        if job.resume and problem != "":
            raise NotResumed(problem)
        channel, shell, mount = await self._enter(state.snapshot, base_candidates, job)
        restart = list(map(shell.relaunch, state.shell.processes, revival.old_pids(state))) if revives else []
        self._background = background = self._background or Background(shell)
        self._current_snapshot, self.busy = state.snapshot, True
        argv, env = shell.launch(state.shell)
        running, secrets = _Running(self, channel, shell, state), job.secrets
        if job.service is not None:
            private = self._has_own_loopback()
            listener = await channel.listener(_SERVICE_PORT if private else 0)
            secrets = {**secrets, **await job.service.start(listener, running, private=private)}
        self._secrets.update(secrets)
        launch: Launch = {
            "shell": shell.bash,
            "argv": argv,
            "env": {**env, **secrets},
            "stdin": job.stdin,
            "terminal": job.console.size if job.console else None,
            "account": shell.credentials(job.account),
        }
        await channel.send(
            {
                "op": "run",
                "mount": mount,
                "restart": restart,
                "changed": revival.changed_paths(self.config.store.graph, state) if problem == "" else [],
                "launch": launch,
                "command": os.fsencode(job.command),
                "timeout": job.timeout,
                "relay": job.console is not None,
                "resume": job.resume,
            }
        )
        first = await channel.receive()
        if first["op"] == "not_resumed":
            raise NotResumed(first["reason"])
        assert first["op"] == "started" or first["op"] == "exited"
        revived = self._account(state, first, problem) if revives else revival.Revival(None, "", {})
        event = revived.event
        if job.service is not None:
            running.pids = tuple(revived.described) if revives else background.pids
            job.service.started(event)
            event = None
        if first["op"] == "exited":
            reply = first
        else:
            assert job.console is not None
            reply = await running.session.follow(job.console, first["past"], job.expire)
        self.busy = bool(reply["processes"])
        after, jobs, skipped = shell.parse(reply["state"])
        after = after or state.shell
        if self._secrets:
            after = replace(after, env=_without(after.env, secrets))
            for info in reply["processes"]:
                info["env"] = _without(info["env"], self._secrets)
        others = dict(state.memory.others) if state.memory else {}
        skipped += background.update(reply, revived.described, others, jobs, after.cwd, after.env)
        snapshot, tree = state.snapshot, state.tree
        if (
            reply["changes"] != {} or job.service is not None
        ):  # A service may have had the files read meanwhile.
            root, left = await self.captured(channel, reply)
            project = (PROJECT, *self.config.prefix)
            skipped += tuple(sorted(shown(os.fsencode(path).split(b"/"), project) for path in left))
            snapshot, tree = root.ref, root.tree
            self._current_snapshot = snapshot
        if self.busy:
            await channel.send({"op": "thaw"})
        self._memory = await self._new_memory(reply, background, snapshot)
        state = State(snapshot, tree, replace(after, processes=background.running), self._memory)
        await self._after_command(job, state)
        note = self._explanation(reply["stderr"]) if reply["exit_code"] else b""
        if note and job.console:
            job.console.show(2, note)
        output = reply["stdout"], reply["stderr"] + note
        return Finished(reply["exit_code"], *output, reply["timed_out"], state, skipped, event)


def _without(env: dict[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in env.items() if name not in names}


class _Running:
    def __init__(self, sandbox: SupervisedSandbox, channel: Channel, shell: Shell, state: State) -> None:
        self.session = CommandSession(channel)
        self._sandbox = sandbox
        self._channel = channel
        self._shell = shell
        self._state = state
        self.pids: tuple[int, ...] = ()
        """The pid of each of the state's processes."""
        self.commands: list[str] = []

    @property
    def hides_input(self) -> bool:
        return self.session.hides_input

    async def snapshot(self, unanswered: Callable[[], Awaitable[Unanswered]]) -> State:
        async def save(frozen: Frozen) -> State:
            root, memory = await self._read(frozen), None
            self.commands = frozen["running"]
            if self._sandbox.config.processes == "keep":
                paused, unkept = await self._sandbox.save_running(self._channel, await unanswered())
                others = self._state.memory.others if self._state.memory else ()
                memory = Memory("", root.ref[:_SNAPSHOT_ID_BYTES], self.pids, others, unkept, paused)
            return replace(self._state, snapshot=root.ref, tree=root.tree, memory=memory)

        return await self.session.while_paused(save)

    async def restore(self, snapshot: bytes) -> None:
        await self.session.while_paused(partial(self._write, snapshot))

    def connect(self) -> None:
        self.session.send({"op": "allow_egress"})
        self._sandbox.unblock_egress()

    async def _read(self, frozen: Frozen) -> Entry:
        root, _ = await self._sandbox.captured(self._channel, frozen)
        return root

    async def _report(self) -> Reported:
        await self._channel.send({"op": "report"})
        return await self._channel.expect(Reported)

    async def _write(self, snapshot: bytes, frozen: Frozen) -> None:
        graph = self._sandbox.config.store.graph
        old, new = map(graph.trees.root, ((await self._read(frozen)).ref, snapshot))
        layout = graph.layout.of(graph.trees, new)
        in_use = {
            tuple(layout.locate(self._shell.inward(path)) or ())
            for path in (await self._report())["open_files"]
        }
        places = {tuple(layout.locate(place) or ()): place for place in ("/tmp", layout.home, layout.project)}

        def spared(path: Path, entry: Entry | None) -> bool:
            """Keep new and open files outside the project: this run may use names that the recorded one did not."""
            place = max((each for each in places if path[: len(each)] == each), key=len, default=None)
            return place is not None and places[place] != layout.project and (entry is None or path in in_use)

        for edit in edits(graph.trees, self._sandbox.top, old, new, spared):
            await self._channel.send(edit)
        if failure := (await self._report())["error"]:
            error = OSError(*failure)
            raise StorageError(f"The recorded files could not be put back ({error}).", hint=remedy(error))
