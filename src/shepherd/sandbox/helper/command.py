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

    def saved(self) -> list[Any]:
        return [self._start.decode("latin-1"), self._end.decode("latin-1"), self._total]

    def load(self, saved: list[Any]) -> None:
        start, end, self._total = saved
        self._start, self._end = bytearray(start, "latin-1"), bytearray(end, "latin-1")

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
    """A running shell, with the helper's ends of its pipes or terminal.

    `streams` maps each descriptor that is still open for reading to the output that it feeds.
    """

    def __init__(self, pid: int, ends: dict[str, int], output_limit: int) -> None:
        """`ends` may have a "terminal", or else a "stdin", a "stdout" and a "stderr"."""
        self.pid = pid
        self.deadline = float("inf")
        self.status: int | None = None
        self.earlier_sessions: set[int] = set()
        """Those of the processes that were there before it."""
        self.outputs = stdout, stderr = Output(1, output_limit), Output(2, output_limit)
        fed = {"terminal": stdout, "stdout": stdout, "stderr": stderr}
        self.streams = {fd: fed[name] for name, fd in ends.items() if name in fed}
        self.ends = ends
        self.pending_input = bytearray()
        self._has_input_ended = False

    def saved(self) -> dict[str, Any]:
        """What a checkpoint needs besides the processes and `ends`, as JSON."""
        return {
            "outputs": [each.saved() for each in self.outputs],
            "earlier_sessions": sorted(self.earlier_sessions),
            "pending_input": self.pending_input.decode("latin-1"),
            "has_input_ended": self._has_input_ended,
        }

    def load(self, saved: dict[str, Any]) -> None:
        for output, each in zip(self.outputs, saved["outputs"], strict=True):
            output.load(each)
        self.earlier_sessions = set(saved["earlier_sessions"])
        self.pending_input = bytearray(saved["pending_input"], "latin-1")
        self._has_input_ended = saved["has_input_ended"]

    def stream_ended(self, fd: int) -> None:
        del self.streams[fd]
        self.ends = {name: each for name, each in self.ends.items() if each != fd}

    def type_in(self, data: bytes) -> None:
        """No bytes end the input, unless it is a terminal."""
        if not self._has_input_ended:
            self.pending_input += data
            self._has_input_ended = not data and "terminal" not in self.ends
        self.feed()

    def feed(self) -> None:
        """Give the command as much of its input as it has room for."""
        fd = self.ends.get("terminal", self.ends.get("stdin"))
        try:
            taken = len(self.pending_input) if fd is None else os.write(fd, self.pending_input)
        except BlockingIOError:
            return
        except OSError:
            taken = len(self.pending_input)
        del self.pending_input[:taken]
        if self._has_input_ended and not self.pending_input:
            self._close_input()

    def _close_input(self) -> None:
        if "stdin" in self.ends:
            os.close(self.ends.pop("stdin"))

    def hides_input(self) -> bool:
        """Whether its terminal reads lines without showing them."""
        if "terminal" not in self.ends:
            return False
        local_modes: int = termios.tcgetattr(self.ends["terminal"])[3]
        return local_modes & (termios.ICANON | termios.ECHO) == termios.ICANON

    def resize(self, columns: int, rows: int) -> None:
        if "terminal" in self.ends:
            _set_size(self.ends["terminal"], columns, rows)

    def close(self) -> bytes:
        """Returns what the shell wrote about itself as it ended. That is unknown if it was restored."""
        self._close_input()
        return b""


def _set_size(terminal: int, columns: int, rows: int) -> None:
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))


class NewCommand(Command):
    """A new shell, which waits until `start` gives it its command."""

    def __init__(self, launch: Launch, output_limit: int, shell_fds: tuple[int, int, int]) -> None:
        gate_fd, command_fd, state_fd = shell_fds
        self.launch = launch
        self._state = _memory_file(b"")
        self._text = _memory_file(b"")
        given = {command_fd: os.dup(self._text)}
        given[gate_fd], self._gate = os.pipe()
        ends: dict[str, int] = {}
        actions: list[tuple[Any, ...]] = []
        if launch["terminal"]:
            ends["terminal"], given[1] = os.openpty()
            os.set_blocking(ends["terminal"], False)
            _set_size(ends["terminal"], *launch["terminal"])
            # The shell leads a new session, so opening the terminal by name makes it the controlling terminal.
            actions = [
                (os.POSIX_SPAWN_OPEN, 0, os.ttyname(given[1]), os.O_RDWR, 0),
                (os.POSIX_SPAWN_DUP2, 0, 2),
            ]
        else:
            stdin = launch["stdin"]
            if stdin is None:
                given[0], ends["stdin"] = os.pipe()
                os.set_blocking(ends["stdin"], False)
            else:
                given[0] = _memory_file(stdin) if stdin else os.open("/dev/null", os.O_RDONLY)
            ends["stdout"], given[1] = os.pipe()
            ends["stderr"], given[2] = os.pipe()
        actions += [
            (os.POSIX_SPAWN_DUP2, fd, number) for number, fd in (*given.items(), (state_fd, self._state))
        ]
        try:
            pid = spawn(launch["shell"], launch["argv"], launch["env"], actions)
        finally:
            for fd in given.values():
                os.close(fd)
        super().__init__(pid, ends, output_limit)

    def start(self, text: bytes, timeout: float | None) -> None:
        self.deadline = time.monotonic() + (timeout or float("inf"))
        wire.write_all(self._text, text)
        os.lseek(self._text, 0, os.SEEK_SET)
        os.close(self._text)
        os.close(self._gate)

    def abandon(self) -> None:
        """End a shell that was never started."""
        if self.status is None:
            # The shell may be waiting in an intercepted system call, which nobody would answer meanwhile.
            os.kill(self.pid, _signal.SIGKILL)
            os.waitpid(self.pid, 0)
        for fd in (self._text, self._gate, *self.streams):
            os.close(fd)
        self.close()

    def close(self) -> bytes:
        super().close()
        try:
            return os.pread(self._state, min(os.fstat(self._state).st_size, _STATE_BYTES), 0)
        finally:
            os.close(self._state)
