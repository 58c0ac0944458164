"""One running command: its process, and its output kept within bounds."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import fcntl
import os
import struct
import sys
import termios
import time

from shepherd.sandbox.helper import wire
from shepherd.sandbox.helper.failure import StepError

_LINUX = sys.platform.startswith("linux")
if _LINUX:
    from shepherd.sandbox.helper import linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from shepherd.sandbox.helper.messages import Credentials, Launch

_STATE_BYTES = 8 << 20
_SIGNALS = (_signal.SIGPIPE, _signal.SIGXFSZ, _signal.SIGINT, _signal.SIGQUIT, _signal.SIGHUP)


class Output:
    """The start and the end of a stream."""

    def __init__(self, number: int, limit: int) -> None:
        self.number = number
        self._half = limit // 2
        self._start = bytearray()
        self._end = bytearray()
        self._total = 0

    def add(self, data: bytes) -> None:
        self._total += len(data)
        room = self._half - len(self._start)
        self._start += data[:room]
        self._end += data[room:]
        del self._end[: -self._half]

    def value(self) -> bytes:
        cut = self._total - len(self._start) - len(self._end)
        marker = b"\n[... %d bytes cut ...]\n" % cut if cut else b""
        return bytes(self._start + marker + self._end)


def _memory_file(data: bytes) -> int:
    if _LINUX:
        fd = linux.memory_file()
    else:
        import tempfile

        with tempfile.TemporaryFile() as file:
            fd = os.dup(file.fileno())
    wire.write_all(fd, data)
    os.lseek(fd, 0, os.SEEK_SET)
    return fd


class AsUser:
    """Within the block, files are made and programs started as this user, group and groups. None changes nothing."""

    def __init__(self, account: Credentials | None) -> None:
        self._account = account

    def __enter__(self) -> None:
        if self._account is not None:
            uid, gid, groups = self._account
            try:
                os.setgroups(groups)
                os.setresgid(gid, gid, 0)
                os.setresuid(uid, uid, 0)
            except OSError as error:
                raise StepError("switch_user", error.errno, error.strerror, f"become {uid}:{gid}") from None

    def __exit__(self, *exception: object) -> None:
        if self._account is not None:
            os.setresuid(0, 0, 0)
            os.setresgid(0, 0, 0)
            os.setgroups(())


def spawn(program: str, argv: list[str], env: dict[str, str], actions: list[tuple[Any, ...]]) -> int:
    """Start a program in a new session. It does not inherit the helper's directory, which leads to the layers."""
    here = os.open(".", getattr(os, "O_PATH", os.O_RDONLY))
    os.chdir("/")
    try:
        try:
            return os.posix_spawn(
                program, argv, env, file_actions=actions, setsid=True, setsigmask=(), setsigdef=_SIGNALS
            )
        except NotImplementedError:
            # A Python built for an old C library, as conda's is, cannot ask for a session.
            return _fork_and_exec(program, argv, env, actions)
    except OSError as error:
        raise StepError("start_shell", error.errno, error.strerror, program) from None
    finally:
        os.fchdir(here)
        os.close(here)


def _fork_and_exec(program: str, argv: list[str], env: dict[str, str], actions: list[tuple[Any, ...]]) -> int:
    report, failure = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            for number in _SIGNALS:
                _signal.signal(number, _signal.SIG_DFL)
            _signal.pthread_sigmask(_signal.SIG_SETMASK, ())
            for kind, *words in actions:
                if kind == os.POSIX_SPAWN_DUP2:
                    os.dup2(*words)
                else:
                    fd, path, flags, mode = words
                    os.dup2(os.open(path, flags, mode), fd)
            os.execve(program, argv, env)
        except OSError as error:
            os.write(failure, b"%d" % (error.errno or 0))
        finally:
            os._exit(127)
    os.close(failure)
    code = os.read(report, 16)
    os.close(report)
    if code:
        raise OSError(int(code), os.strerror(int(code)), program)
    return pid


class Command:
    """A shell, which waits until `start` gives it its command.

    `streams` maps each descriptor that is still open for reading to the output that it feeds.
    """

    def __init__(self, launch: Launch, output_limit: int, shell_fds: tuple[int, int, int]) -> None:
        gate_fd, command_fd, state_fd = shell_fds
        self.launch = launch
        self.deadline = float("inf")
        self.status: int | None = None
        self.terminal: int | None = None
        self._input: int | None = None
        self.outputs = (Output(1, output_limit), Output(2, output_limit))
        self._state = _memory_file(b"")
        self._text = _memory_file(b"")
        given = {command_fd: os.dup(self._text)}
        given[gate_fd], self._gate = os.pipe()
        actions: list[tuple[Any, ...]] = []
        if launch["terminal"]:
            self.terminal, given[1] = os.openpty()
            os.set_blocking(self.terminal, False)
            self.resize(*launch["terminal"])
            self.streams = {self.terminal: self.outputs[0]}
            # The shell leads a new session, so opening the terminal by name makes it the controlling terminal.
            actions = [
                (os.POSIX_SPAWN_OPEN, 0, os.ttyname(given[1]), os.O_RDWR, 0),
                (os.POSIX_SPAWN_DUP2, 0, 2),
            ]
        else:
            stdin = launch["stdin"]
            if stdin is None:
                given[0], self._input = os.pipe()
                os.set_blocking(self._input, False)
            else:
                given[0] = _memory_file(stdin) if stdin else os.open("/dev/null", os.O_RDONLY)
            out, given[1] = os.pipe()
            err, given[2] = os.pipe()
            self.streams = {out: self.outputs[0], err: self.outputs[1]}
        actions += [
            (os.POSIX_SPAWN_DUP2, fd, number) for number, fd in (*given.items(), (state_fd, self._state))
        ]
        try:
            self.pid = spawn(launch["shell"], launch["argv"], launch["env"], actions)
        finally:
            for fd in given.values():
                os.close(fd)

    def start(self, text: bytes, timeout: float | None) -> None:
        self.deadline = time.monotonic() + (timeout or float("inf"))
        wire.write_all(self._text, text)
        os.lseek(self._text, 0, os.SEEK_SET)
        os.close(self._text)
        os.close(self._gate)

    def abandon(self) -> None:
        """End a shell that was never started."""
        # The shell may be waiting in an intercepted system call, which nobody would answer meanwhile.
        os.kill(self.pid, _signal.SIGKILL)
        self.start(b"", None)
        for fd in self.streams:
            os.close(fd)
        os.waitpid(self.pid, 0)
        self.close()

    def feed(self, data: bytes) -> bytes:
        """Give the command some input. Returns what it has no room for yet."""
        fd = self._input if self.terminal is None else self.terminal
        try:
            return b"" if fd is None else data[os.write(fd, data) :]
        except BlockingIOError:
            return data
        except OSError:
            return b""

    def resize(self, columns: int, rows: int) -> None:
        if self.terminal is not None:
            fcntl.ioctl(self.terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

    def close(self) -> bytes:
        """Returns what the shell wrote about itself as it ended."""
        if self._input is not None:
            os.close(self._input)
        try:
            return os.pread(self._state, min(os.fstat(self._state).st_size, _STATE_BYTES), 0)
        finally:
            os.close(self._state)
