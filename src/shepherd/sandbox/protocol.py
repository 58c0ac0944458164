"""What the runtime needs from a sandbox backend."""

from __future__ import annotations

import asyncio
import socket
from collections.abc import Awaitable, Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from shepherd.sandbox.helper.messages import Unanswered
from shepherd.trace.commits import State
from shepherd.trace.events import Restarted
from shepherd.trace.images import Account

HOST_IN_IMAGE = "/dev/.shepherd/host"
"""The directory of an image under which it finds the paths of `Job.expose`."""

BaseCandidates = Callable[[], Iterable[bytes]]
"""Returns snapshots that probably differ little from the one wanted, the likeliest first."""


class Console(Protocol):
    """Someone following a command as it runs."""

    size: tuple[int, int] | None
    """Columns and rows, if the command is to have a terminal."""

    def attach(self, type_in: Callable[[bytes], None], resize: Callable[[int, int], None]) -> None:
        """The command has started. Typing no bytes ends its input."""

    def show(self, stream: int, data: bytes) -> None: ...


class CommandEnded(Exception):
    """The command ended before it could be paused."""


class NotResumed(Exception):
    """A paused command could not be restored. The text says why."""


class Running(Protocol):
    """What can be done to a command under way. Its processes are stopped meanwhile."""

    commands: list[str]
    """What it had running at the latest snapshot: the command line of each process that has no child."""

    @property
    def hides_input(self) -> bool:
        """Whether its terminal was last seen to be set as for a password."""

    async def snapshot(self, unanswered: Callable[[], Awaitable[Unanswered]]) -> State:
        """Its files, and as `Memory.paused` its processes. `unanswered` is asked while they are stopped."""

    async def restore(self, snapshot: bytes) -> None:
        """Put these files under the command. In the temporary and home directories, new and open files stay."""

    def connect(self) -> None:
        """Lift the job's `block_egress`."""


class Service(Protocol):
    """Something outside the sandbox that serves one command, on the loopback that the command has."""

    async def start(self, listener: socket.socket, running: Running, *, private: bool) -> Mapping[str, str]:
        """Returns variables for the command. Unless `private`, the host's other programs can connect too."""

    def started(self, revived: Restarted | None) -> None:
        """The command is running, and this became of the processes from before it."""


@dataclass(frozen=True, slots=True)
class Job:
    command: str
    timeout: float | None
    stdin: bytes | None = b""
    """None for a pipe that the console feeds."""
    console: Console | None = None
    expire: asyncio.Event | None = None
    """Setting it ends a command that has a console, as if its time were up."""
    account: Account | None = None
    """In an image, who runs the command if not the image's own user."""
    secrets: Mapping[str, str] = field(default_factory=dict)
    """Variables for this command alone, which are never recorded."""
    service: Service | None = None
    block_egress: bool = False
    """Whether connections to outside the sandbox are refused, until the service calls `Running.connect`."""
    expose: tuple[str, ...] = ()
    """More of the host's directories for the command to read. An image has them under `HOST_IN_IMAGE`."""
    on_refusal: Callable[[str], None] | None = None
    """Called with each host that the proxy refuses while the command runs."""
    resume: bool = False
    """Whether to go on with the command in the state's checkpoint, or else raise `NotResumed`.

    Events and warnings then use `command` as its name.
    """


@dataclass(frozen=True, slots=True)
class Finished:
    exit_code: int
    stdout: bytes
    stderr: bytes
    timed_out: bool
    state: State
    skipped: tuple[str, ...]
    revived: Restarted | None
    """What became of the state's processes, if they had to be brought back first. A service hears that earlier."""


class Sandbox(Protocol):
    """A place to run one command at a time. It holds nothing that the store does not, bar live processes."""

    busy: bool
    """Whether any process may be running."""

    async def run(self, state: State, base_candidates: BaseCandidates, job: Job) -> Finished:
        """Run on `state`. If it raises or is cancelled, the command is killed and its changes are dropped."""

    async def stop(self) -> None:
        """End every process. The sandbox can be used again."""


class Backend(Protocol):
    async def start(self) -> None:
        """Raise SandboxUnavailable unless commands can run here."""

    async def prepare(self, snapshot: bytes, base_candidates: BaseCandidates) -> None:
        """Do ahead of time what the first command on this snapshot would have to."""

    def anticipate(self, state: State) -> None:
        """A first command will probably come soon, in this state. Get ready for it, without waiting for anything."""

    def sandbox(self) -> Sandbox: ...

    async def close(self) -> None: ...
