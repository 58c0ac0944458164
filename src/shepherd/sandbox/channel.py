"""The runtime's end of a socket to a helper process."""

from __future__ import annotations

import asyncio
import errno
import socket
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar, cast, get_args

from shepherd.errors import SandboxUnavailable, ShepherdError, StorageError
from shepherd.sandbox.helper import failure, wire
from shepherd.sandbox.helper.failure import StepError
from shepherd.sandbox.helper.messages import Failed, Listening, Plan, Ready, Reply, Request
from shepherd.sandbox.interpreter import Started
from shepherd.sandbox.threads import in_thread
from shepherd.trace import causes

_CREDENTIALS = struct.Struct("iII")

R = TypeVar("R", bound=Reply)


_OPS = {kind: get_args(kind.__annotations__["op"])[0] for kind in get_args(Reply)}
"""The `op` of each type of reply."""


class Channel:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        self.socket = connection
        self._received = bytearray()

    async def send(self, message: Request) -> None:
        with suppress(ConnectionError):  # The helper's last message, which is read next, explains more.
            await asyncio.get_running_loop().sock_sendall(self.socket, wire.pack(message))

    async def receive(self) -> Reply:
        """The next message. A `Failed` is raised as one of Shepherd's errors."""
        while len(self._received) < self._message_end():
            if not await self._fill():
                raise SandboxUnavailable(
                    "The sandbox's helper process died, perhaps for lack of memory.",
                    hint="Nothing recorded is lost: open the branch again, and run `shepherd doctor` if this repeats.",
                )
        end = self._message_end()
        message: Reply = wire.unpack(bytes(self._received[wire.HEADER : end]))
        del self._received[:end]
        if message["op"] == "failed":
            raise _explain(message)
        return message

    def _message_end(self) -> int:
        """The length of the next message with its header, as far as the bytes received so far tell."""
        return wire.HEADER + wire.length(bytes(self._received[: wire.HEADER]))

    async def expect(self, kind: type[R]) -> R:
        """The next message, where the protocol allows only one type."""
        message = await self.receive()
        assert message["op"] == _OPS[kind], f"expected {_OPS[kind]} from the helper, not {message['op']}"
        return cast(R, message)

    async def sender(self) -> int:
        """Take the next message, and give the id of the process that sent it. The socket needs SO_PASSCRED."""
        return int(_CREDENTIALS.unpack(await self._receive_ancillary(Ready, socket.SCM_CREDENTIALS))[0])

    async def listener(self, port: int) -> socket.socket:
        """A socket that listens on the helper's loopback, at that port if it is free."""
        await self.send({"op": "listen", "port": port})
        made = socket.socket(
            fileno=int.from_bytes(await self._receive_ancillary(Listening, socket.SCM_RIGHTS), sys.byteorder)
        )
        made.set_inheritable(False)
        return made

    async def _receive_ancillary(self, reply: type[Reply], kind: int) -> bytes:
        """Take the next message, and give the ancillary data of that kind which came with it."""
        loop, readable = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(self.socket, readable.set)
        try:
            await readable.wait()
        finally:
            loop.remove_reader(self.socket)
        data, ancillary, _, _ = self.socket.recvmsg(1, 2 * socket.CMSG_SPACE(_CREDENTIALS.size))
        self._received += data
        await self.expect(reply)
        return next(content for _, found, content in ancillary if found == kind)

    async def _fill(self) -> bool:
        try:
            data = await asyncio.get_running_loop().sock_recv(self.socket, 1 << 16)
        except ConnectionError:
            return False
        self._received += data
        return bool(data)

    def hang_up(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)
        self.socket.close()

    async def close(self, *, wait: bool) -> None:
        """Hang up, which ends the helper. With `wait`, return only when the helper has ended."""
        try:
            with suppress(OSError):  # Unlike closing, this works even if a child has inherited the socket.
                self.socket.shutdown(socket.SHUT_WR)
            while wait and await self._fill():
                self._received.clear()
        finally:
            self.socket.close()


class Helper:
    """A helper process, as `start` gives it, which is sent these plans."""

    def __init__(self, start: Callable[[], Started], *plans: Plan) -> None:
        self._process, ours = explained(start)
        with suppress(ConnectionError):
            ours.sendall(b"".join(map(wire.pack, plans)))
        self.channel = Channel(ours)

    async def close(self) -> None:
        await self.channel.close(wait=False)
        await in_thread(lambda _: self._process.wait())


def explained(start: Callable[[], Started]) -> Started:
    """Start a process, or raise one of Shepherd's errors."""
    try:
        return start()
    except OSError as error:
        failed = StepError("new_process", error.errno, error.strerror, "new process")
        raise _explain(failure.report(failed)) from error


def _explain(failed: Failed) -> ShepherdError:
    """The error for a failed step of the helper, with the likely remedy."""
    step, code, reason = failed["step"], failed["errno"], failed["reason"]
    error = OSError(code, reason)
    if code in (errno.ENOSPC, errno.EDQUOT) and step not in ("new_namespace", "new_process"):
        return StorageError(
            f"The sandbox could not be set up on the store's disk: {reason}.", hint=causes.remedy(error)
        )
    if code in causes.LIMITS:
        remedy = causes.remedy(error)
    elif code == errno.ENOSPC and step == "new_process":
        remedy = "Raise `user.max_pid_namespaces` with sysctl, or keep fewer scopes open."
    elif code == errno.E2BIG:
        remedy = "The exported variables are too large. Revert the step that set them, or raise `ulimit -s`."
    elif step == "start_shell":
        remedy = "bash is missing from the commit, damaged, or made for another processor. Revert the step that did it."
    elif step == "intercept_calls":
        remedy = (
            "WSL2 takes it for mirrored networking: set networkingMode=nat in .wslconfig, and run `wsl --shutdown`. "
            "Elsewhere, start Shepherd outside the other sandbox."
        )
    elif step == "switch_user":
        remedy = "That is beyond your subordinate ids. Widen them in /etc/subuid and /etc/subgid."
    elif step == "new_namespace" or code in (errno.EPERM, errno.EACCES):
        remedy = (
            "This host denies or restricts user namespaces. On Ubuntu 24.04 and later, run "
            "`sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0`; elsewhere raise "
            "`user.max_user_namespaces`; in Docker, pass `--security-opt seccomp=unconfined "
            "--security-opt apparmor=unconfined --security-opt systempaths=unconfined`."
        )
    elif code == errno.ENODEV:
        remedy = "The kernel has no overlayfs. Run `sudo modprobe overlay`."
    elif step == "mount_overlay" and code != errno.ENOENT:
        remedy = (
            "Overlays need Linux 5.12 or later and a store on a local filesystem, not NFS or another overlay. "
            "Set SHEPHERD_STORE to a directory on ext4, XFS or Btrfs."
        )
    elif code in (errno.ENOSYS, errno.EINVAL):
        remedy = "Shepherd needs Linux 5.12 or later; `shepherd doctor` checks this host."
    else:
        remedy = causes.remedy(error, "Mend that, then try again; `shepherd doctor` checks this host.")
    return SandboxUnavailable(f"The sandbox cannot start ({failed['attempt']}: {reason}).", hint=remedy)
