"""Process 1 of a sandbox: mounts what it is told, runs commands, and takes every process with it at the end."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import os
import select
import time

from shepherd.sandbox.overlay.helper import linux, renames, rootfs, wire
from shepherd.sandbox.overlay.helper.command import Command

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_LINGER_SECONDS = 0.05
"""How long output is awaited after the shell has ended, while some other process holds its pipes."""


def main(channel: int, plan: dict[str, Any], name: str) -> None:
    assert os.getpid() == 1, "it signals every process that it can see, so it needs its own PID namespace"
    try:
        linux.unshare(
            linux.NEWNS | linux.NEWIPC | linux.NEWUTS | (0 if plan["host_network"] else linux.NEWNET)
        )
        rootfs.mount_private_parts()
        if not plan["host_network"]:
            linux.raise_loopback()
        _Init(channel, rootfs.View(plan, name)).serve()
    except OSError as error:
        wire.send(channel, error=(error.errno, error.strerror, error.filename))


def _sessions() -> dict[int, int]:
    """The session of every other process in the sandbox."""
    found = {}
    for pid in (int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1"):
        try:
            with open(f"/proc/{pid}/stat", "rb") as file:
                state, _, _, session, _ = file.read().rpartition(b") ")[2].split(b" ", 4)
        except (OSError, ValueError):
            continue
        if state != b"Z":
            found[pid] = int(session)
    return found


def _kill(pid: int) -> None:
    try:  # noqa: SIM105 - contextlib is not worth importing here
        os.kill(pid, _signal.SIGKILL)
    except ProcessLookupError:
        pass


class _Init:
    def __init__(self, channel: int, view: rootfs.View) -> None:
        self._channel = channel
        self._view = view
        self._listener = renames.install()
        self._signals, wakeup = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        _signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        _signal.signal(_signal.SIGCHLD, lambda *_: None)
        self._poll = select.poll()
        for fd in (channel, self._listener, self._signals):
            self._poll.register(fd, select.POLLIN)
        self._command: Command | None = None
        self._request: dict[str, Any] | None = None
        self._relay = False
        self._typed = b""

    def serve(self) -> None:
        try:
            while True:
                self._step(None)
                if self._request is not None:
                    request, self._request = self._request, None
                    wire.send(self._channel, **self._run(request))
        except (EOFError, ConnectionError):
            _kill(-1)
            while self._reap(0):
                pass
            self._view.clear()

    def _step(self, timeout: float | None) -> None:
        """Wait for something to happen, and handle it."""
        if self._typed and timeout is not None:
            timeout = min(timeout, 0.001)
        for fd, _ in self._poll.poll(None if timeout is None else min(max(timeout, 0), 3600) * 1000):
            if fd == self._listener:
                renames.serve(fd, self._view.device)
            elif fd == self._signals:
                os.read(fd, 4096)
                self._reap()
            elif fd == self._channel:
                self._take(wire.receive(fd))
            else:
                self._drain(fd)
        if self._typed and self._command:
            self._typed = self._command.feed(self._typed)

    def _take(self, message: dict[str, Any]) -> None:
        if "command" in message:
            self._request = message
        elif self._command is not None:
            self._typed += message.get("input", b"")
            if "size" in message:
                self._command.resize(*message["size"])

    def _drain(self, fd: int) -> None:
        """Output of an earlier command's background process is read and dropped, so that it never blocks."""
        try:
            data = os.read(fd, 65536)
        except BlockingIOError:
            return
        except OSError:  # A terminal ends with EIO.
            data = b""
        command = self._command
        if not data:
            self._poll.unregister(fd)
            os.close(fd)
            if command is not None and fd in command.streams:
                del command.streams[fd]
                command.terminal = None
        elif command is not None and (output := command.streams.get(fd)):
            output.add(data)
            if self._relay:
                wire.send(self._channel, stream=output.number, data=data)

    def _reap(self, flags: int = os.WNOHANG) -> bool:
        """Collect the processes that have ended, and say whether any others remain."""
        try:
            while (ended := os.waitpid(-1, flags))[0]:
                if self._command is not None and ended[0] == self._command.pid:
                    self._command.status = os.waitstatus_to_exitcode(ended[1])
        except ChildProcessError:
            return False
        return True

    def _run(self, request: dict[str, Any]) -> dict[str, Any]:
        if request["layers"] is not None:
            self._view.mount(request["layers"])
        earlier = set(_sessions().values()) if self._reap() else set()
        self._relay, self._typed = request["relay"], b""
        self._command = command = Command(request)
        for fd in command.streams:
            self._poll.register(fd, select.POLLIN)
        while command.status is None and (left := command.deadline - time.monotonic()) > 0:
            self._step(left)
        timed_out = command.status is None
        while timed_out and (doomed := [pid for pid, sid in _sessions().items() if sid not in earlier]):
            for pid in doomed:
                _kill(pid)
            self._step(0.001)
        patience = time.monotonic() + _LINGER_SECONDS
        while command.streams and (not self._reap() or time.monotonic() < patience):
            self._step(_LINGER_SECONDS / 5)
        self._command = None
        busy = self._reap()
        changed = self._view.changed()
        if changed and not busy:
            self._view.unmount()
        status = 124 if timed_out or command.status is None else command.status
        return {
            "exit_code": status if status >= 0 else 128 - status,
            "stdout": command.outputs[0].value(),
            "stderr": command.outputs[1].value(),
            "timed_out": timed_out,
            "state": command.close(),
            "changed": changed,
            "busy": busy,
        }
