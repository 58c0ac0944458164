"""What a sandbox's supervisor uses of this package."""

from __future__ import annotations

import os
import zlib
from contextlib import ExitStack, suppress

from shepherd.sandbox.checkpoint import abi, archive, descriptors, procfs, restorer, tracee, tracking
from shepherd.sandbox.checkpoint.abi import SYS
from shepherd.sandbox.checkpoint.freezer import Freezer, release_straggler
from shepherd.sandbox.checkpoint.objects import inet, inotify, io_uring, sockets
from shepherd.sandbox.checkpoint.objects.context import PausedCommand, unread
from shepherd.sandbox.checkpoint.parking import Parked
from shepherd.sandbox.checkpoint.refusal import Blame, Refusal, explain
from shepherd.sandbox.checkpoint.saver import DIRECTORY, Saver

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from shepherd.sandbox.checkpoint.records import Record
    from shepherd.sandbox.helper.messages import Unanswered
    from shepherd.sandbox.helper.seccomp_notify import Handler


def _obstacle() -> str:
    if os.uname().machine != "x86_64":
        return "keeping processes needs x86-64"
    if not tracking.is_available():
        return "keeping processes needs Linux 6.7"
    if not os.path.exists("/proc/sys/kernel/ns_last_pid"):
        return "this kernel was built without CONFIG_CHECKPOINT_RESTORE"
    return ""


def _host() -> str:
    """All that a checkpoint depends on outside its files. Programs choose their code by the processor's features."""
    with open("/proc/cpuinfo", "rb") as file:
        features = next(line for line in file if line.startswith(b"flags"))
    users = procfs.read_bytes("self/uid_map") + procfs.read_bytes("self/gid_map")
    return f"{os.uname().release} {os.uname().version} {zlib.crc32(features):x} {zlib.crc32(users):x}"


class Keeping:
    """The zygote's part, which its holders and sandboxes inherit."""

    def __init__(self, limit: int | None) -> None:
        """`limit` is the most bytes in one checkpoint, or None if none is to be taken."""
        self.limit = limit or 0
        self.parked: Parked | None = None
        try:
            self.obstacle = 'it was started with processes="restart"' if limit is None else _obstacle()
            """Why no process can be kept, if so."""
            if not self.obstacle:
                self.host = _host()
                tracee.stop_at_marker()
        except OSError as error:
            self.obstacle = f"this host cannot keep processes, as {explain(error)}"

    def load(self, name: str) -> str:
        """Put a checkpoint into this process's memory. Returns why that failed, or nothing."""
        try:
            with Blame(0):
                self.parked = None if self.obstacle else Parked(DIRECTORY, name, self.host, self.parked)
        except Refusal as refusal:
            return str(refusal)
        return self.obstacle


class Keeper:
    """A sandbox's part."""

    def __init__(self, keeping: Keeping, on_exit: Callable[[int, int], None]) -> None:
        self.freezer = Freezer(on_exit)
        self._host, self._limit = keeping.host, keeping.limit
        self._saver: Saver | None = None
        self._writer: archive.Writer | None = None

    @property
    def saver(self) -> Saver:
        """Made at first use, which most sandboxes never come to."""
        self._saver = self._saver or Saver(self.freezer, self._host, self._limit)
        return self._saver

    def intercepted(self) -> dict[int, Handler]:
        """The calls whose effect cannot be read afterwards, or cannot be kept."""

        def add_watch(pid: int, _: int, arguments: list[int]) -> None:
            inotify.note_watch(self.saver.watched, self.saver.paths, pid, arguments)

        def restrict_self(*_: object) -> None:
            self.saver.may_have_landlock = True

        return {
            SYS.inotify_add_watch: add_watch,
            SYS.landlock_restrict_self: restrict_self,
            SYS.io_uring_setup: io_uring.refuse_libuv,
        }

    def restore(self, parked: Parked, writable_proc: int, changed: list[str] | None) -> restorer.Outcome:
        return restorer.restore(parked, self.saver, writable_proc, changed)

    def begin(self) -> str:
        """Name the next checkpoint, which others can wait for from now on. Empty if no file can be made."""
        try:
            self._writer = archive.Writer(DIRECTORY)
        except OSError:
            return ""
        return self._writer.name

    def save(self, outputs: set[str], command: PausedCommand | None = None) -> None:
        """Take the checkpoint that was begun, if any. `outputs` are the pipes that the helper drains."""
        writer, self._writer = self._writer, None
        if writer is not None:
            self.saver.save(writer, outputs, command)
        elif self._saver is not None:
            self._saver.reset()

    def pause(
        self, pid: int, ends: dict[str, int], state: Record, service_port: int, unanswered: Unanswered
    ) -> PausedCommand:
        """What `save` needs of a command under way. This has to be asked before the service goes on."""
        command = PausedCommand(pid, ends, state, service_port)
        for link, fd in self._sockets_and_watchers():
            if link != inotify.LINK:
                with sockets.Borrowed(fd) as socket:
                    if inet.leads_to_service(socket, service_port):
                        command.requests |= inet.request_on(socket, unanswered)
        return command

    def release(self, tid: int, status: int) -> None:
        release_straggler(tid, status)

    def is_settled(self, service_port: int) -> bool:
        """False while a held process has yet to take something that a checkpoint cannot hold.

        That is a connection to accept, a notification, or an answer from the service at this port.
        """
        return not any(_is_waiting(link, fd, service_port) for link, fd in self._sockets_and_watchers())

    def _sockets_and_watchers(self) -> Iterator[tuple[str, int]]:
        """Those of the held processes: what /proc calls each, and a duplicate that is open until the next."""
        for pid in self.freezer.held:
            with suppress(OSError), ExitStack() as stack:
                links = descriptors.links_of(pid).items()
                if found := [each for each in links if each[1].startswith(("socket:", inotify.LINK))]:
                    stack.callback(os.close, pidfd := abi.call(SYS.pidfd_open, pid, 0))
                for fd, link in found:
                    own = abi.call(SYS.pidfd_getfd, pidfd, fd, 0)
                    try:
                        yield link, own
                    finally:
                        os.close(own)


def _is_waiting(link: str, fd: int, service_port: int) -> bool:
    if not sockets.is_readable(fd):
        return False
    if link == inotify.LINK:
        return True
    with sockets.Borrowed(fd) as socket:
        return sockets.is_listening(socket) or (
            inet.leads_to_service(socket, service_port) and unread(fd) > 0
        )
