"""What the modules of this package are given."""

from __future__ import annotations

import fcntl
import os
import termios

from shepherd.sandbox.checkpoint import abi, procfs

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from shepherd.sandbox.checkpoint.blobs import BlobRestorer, BlobSaver
    from shepherd.sandbox.checkpoint.credentials import Helper
    from shepherd.sandbox.checkpoint.paths import Paths
    from shepherd.sandbox.checkpoint.records import Record


class OpenFile:
    """A descriptor of a process. `own` is the helper's duplicate of it."""

    def __init__(self, pid: int, fd: int, link: str, info: str, own: int) -> None:
        self.pid, self.fd, self.link, self.info, self.own = pid, fd, link, info, own
        self.fields = procfs.fields(info)
        self.flags = int(self.fields["flags"], 8) & ~os.O_CLOEXEC
        self.status = os.fstat(own)


class PausedCommand:
    """A command that is saved in its middle. `pid`, `ends` and `state` are as in the record `Command`."""

    def __init__(self, pid: int, ends: dict[str, int], state: Record, service_port: int) -> None:
        self.pid, self.ends, self.state, self.service_port = pid, ends, state, service_port
        self.links = {procfs.link(f"self/fd/{fd}") for fd in ends.values()}
        self.requests: dict[int, bytes] = {}
        """By port, its connections to the service that can be made again, each with what awaits an answer."""


class Saving:
    def __init__(
        self,
        paths: Paths,
        blobs: BlobSaver,
        outputs: set[str],
        watched: dict[int, dict[str, int]],
        command: PausedCommand | None,
    ) -> None:
        self.paths, self.blobs, self.command = paths, blobs, command
        self.outputs = outputs
        """The pipes that the helper drains, as /proc names them."""
        self.watched = watched
        """See `inotify.note_watch`."""
        self.links: dict[int, dict[int, str]] = {}
        """What each descriptor of each process is, as /proc names it."""


class Restoring:
    def __init__(
        self,
        files: list[Record],
        helper: Helper,
        paths: Paths,
        blobs: BlobRestorer,
        defer: Callable[[Callable[[], object]], None],
        undo: Callable[[Callable[[], object]], None],
        watched: dict[int, dict[str, int]],
        changed: list[str] | None,
    ) -> None:
        """`defer` takes what is to be done after the restore, and `undo` what is to be done if it fails."""
        self.files, self.helper, self.paths, self.blobs = files, helper, paths, blobs
        self.defer, self.undo, self.watched = defer, undo, watched
        self.changed = changed
        """As in the message `Run`."""
        self.made: dict[Any, int] = {}
        """The objects that several open files share, each under a key of its module's."""
        self.later: list[Callable[[], object]] = []
        self.last: list[Callable[[], object]] = []
        """What is to be done once every file has been made, and once every process has."""
        self.on_success: list[Callable[[], object]] = []
        """What the outside would notice, and so is done only when nothing else can fail."""
        self.drained: list[int] = []
        """The descriptors that the helper has to read from now on, so that their writers never block."""
        self.losses: list[str] = []
        """What the process whose file is being made does not get back."""

    def hold(self, fd: int) -> int:
        """Close the descriptor after the restore."""
        self.defer(lambda: os.close(fd))
        return fd


def unread(fd: int, request: int = termios.FIONREAD) -> int:
    return abi.number_in(fcntl.ioctl(fd, request, bytes(4)))
