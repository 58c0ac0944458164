"""Runs one scope's commands, and looks after the processes that they leave behind."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import errno
import os
import select
import sys
import time

from shepherd.sandbox.helper import editing, hardlinks, processes, wire
from shepherd.sandbox.helper.command import AsUser, Command, NewCommand, spawn

if sys.platform.startswith("linux"):
    from shepherd.sandbox.helper import egress, linux, seccomp_notify

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from shepherd.sandbox.checkpoint.keeper import Keeper
    from shepherd.sandbox.checkpoint.restorer import Outcome
    from shepherd.sandbox.helper.messages import (
        Changes,
        Exited,
        FileError,
        Launch,
        NotResumed,
        Request,
        Revived,
        Run,
        SupervisorConfig,
        Unanswered,
    )
    from shepherd.sandbox.helper.processes import Process

_LINGER_SECONDS = 0.05
"""How long a process that outlives its shell gets to close the shell's pipes, or to become its program."""
_STOP_SECONDS, _START_SECONDS, _LISTEN_SECONDS = 1.0, 1.0, 10.0
_LIMIT_CHECK_SECONDS = 0.1
_SETTLE_SECONDS = (0.001, 0.002, 0.005, 0.01, 0.03, 0.1, 0.3)
_NOT_WRITTEN = "its image could not be written to the cache"
_QUICK_POLLS = 4
"""How often to check without sleeping whether processes have stopped. They mostly stop faster than any sleep."""


class Supervisor:
    """The event loop of a helper, whose process must be a subreaper or process 1, so that it inherits orphans.

    Subclasses say what happens to the files before and after a command.
    """

    keeper: Keeper | None = None
    unkept = "the portable backend cannot keep processes"
    """What saves the processes with their memory, or else why nothing does."""

    def __init__(
        self, channel: int, config: SupervisorConfig, intercepted: dict[int, seccomp_notify.Handler]
    ) -> None:
        """`intercepted` has the handlers of the system calls to intercept, by their numbers."""
        self._channel = channel
        self._limits: dict[str, int] = config["limits"]
        self._shell_fds: tuple[int, int, int] = config["shell_fds"]
        if max(self._shell_fds) >= os.sysconf("SC_OPEN_MAX"):
            raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
        for number in self._shell_fds:  # Reserve these numbers, so that no other descriptor gets one.
            os.dup2(0, number, inheritable=False)
        signals, wakeup = os.pipe()
        os.set_blocking(wakeup, False)
        _signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
        for number in (_signal.SIGCHLD, _signal.SIGURG):
            _signal.signal(number, lambda *_: None)
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[int], None]] = {}
        self.on_readable(channel, self._receive)
        self.on_readable(signals, self._signalled)
        self._command: Command | None = None
        self._standby: NewCommand | None = None
        """A shell that was started ahead of the next command, in case it is the one wanted."""
        self._request: Run | None = None
        self._relay = False
        self._earlier: list[int] = []
        """The processes that were there before the command."""
        self._exiting = 0
        """The shell that is reported as ended while the kernel still takes it apart."""
        self._service_port = 0
        self._sessions: set[int] = set()
        self._frozen: list[int] = []
        self._notes: list[str] = []
        self._next_limit_check = 0.0
        self._pending_freezes = 0
        self._never_settles = False
        self._described: set[tuple[int, int]] = set()
        self._ports: dict[str, int] = {}
        self._egress_block = (
            egress.EgressBlock(own_loopback=config["network"] != "host") if config["block_egress"] else None
        )
        if self._egress_block:
            intercepted = {**intercepted, linux.CALLS["connect"]: self._egress_block.check}
        if intercepted:
            self.on_readable(
                seccomp_notify.install(list(intercepted)),
                lambda listener: seccomp_notify.serve(listener, intercepted),
            )

    def before(self, request: Run) -> Outcome | None:
        """Make the files ready, and restore a checkpoint if there is one."""
        return None

    def changes(self, stopped: list[Process]) -> Changes | None:
        """What may have changed since the last call, or None if anything may have."""
        return None

    def lose_track(self) -> None:
        """The next `changes` cannot be known."""

    def on_readable(self, fd: int, handler: Callable[[int], None]) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, select.POLLIN)

    def serve(self) -> None:
        """Run commands until the runtime hangs up, and then kill every process."""
        try:
            while True:
                self._step(_LIMIT_CHECK_SECONDS if self._sessions else None)
                if self._request is not None:
                    request, self._request = self._request, None
                    wire.send(self._channel, self._run(request))
                    if self._exiting:
                        os.waitpid(self._exiting, 0)
                        self._exiting = 0
                    self._save()
        except (EOFError, ConnectionError):
            kill_all(self._sessions)

    def _save(self) -> None:
        """Take the checkpoint, while the runtime reads the files and goes on with its own work."""
        if self.keeper is not None:
            self.keeper.save(self._drained())

    def _drained(self) -> set[str]:
        fds = [fd for fd, handler in self._handlers.items() if handler == self._drain]
        return {os.readlink(f"/proc/self/fd/{fd}") for fd in fds}

    def _save_running(self, unanswered: Unanswered) -> None:
        """Take a checkpoint that has the command in it, while the runtime goes on."""
        keeper, command = self.keeper, self._command
        if keeper is None or command is None:
            wire.send(self._channel, {"op": "saving", "checkpoint": "", "unkept": self.unkept})
            return
        paused = keeper.pause(command.pid, command.ends, command.saved(), self._service_port, unanswered)
        wire.send(self._channel, {"op": "saving", "checkpoint": keeper.begin(), "unkept": _NOT_WRITTEN})
        keeper.save(self._drained(), paused)

    def _step(self, timeout: float | None) -> None:
        """Wait for something to happen, and handle it."""
        fed = self._command if self._command and self._command.pending_input else None
        if timeout is not None:
            timeout = max(0, min(timeout, 0.001 if fed else _LIMIT_CHECK_SECONDS)) * 1000
        for fd, _ in self._poll.poll(timeout):
            self._handlers[fd](fd)
        if fed:
            fed.feed()
        if self._sessions and time.monotonic() >= self._next_limit_check:
            self._enforce_limits()

    def _wait_for(self, condition: Callable[[], object], seconds: float) -> None:
        deadline, pause = time.monotonic() + seconds, 0.001
        while not condition() and time.monotonic() < deadline:
            pause = min(pause * 1.2, 0.01)
            self._step(pause)

    def _receive(self, channel: int) -> None:
        self._handle_message(wire.receive(channel))

    def _handle_message(self, message: Request) -> None:
        if message["op"] == "run":
            self._request, self._pending_freezes = message, 0
        elif message["op"] == "standby":
            self.stand_by(message["launch"])
        elif message["op"] == "freeze":
            self._pending_freezes += 1
        elif message["op"] == "thaw":
            self._thaw()
        elif message["op"] == "listen":
            self._service_port = port = wire.send_listener(self._channel, message["port"])
            if self._egress_block:
                self._egress_block.active = True
                self._egress_block.port = port
        elif message["op"] == "allow_egress":
            if self._egress_block:
                self._egress_block.active = False
        elif message["op"] == "separate_links":
            self._separate(message["top"], message["paths"])
        elif message["op"] == "input":
            if self._command is not None:
                self._command.type_in(message["data"])
        elif message["op"] == "expire":
            if self._command is not None:
                self._command.deadline = 0
        elif message["op"] == "resize":
            if self._command is not None:
                self._command.resize(message["columns"], message["rows"])
        else:
            raise AssertionError(f"{message['op']} is allowed only while the command is frozen")

    def _new_shell(self, launch: Launch) -> NewCommand:
        with AsUser(launch["account"]):
            return NewCommand(launch, self._limits["output"], self._shell_fds)

    def stand_by(self, launch: Launch | None) -> None:
        if self._standby is not None and self._standby.launch == launch:
            return
        self.dismiss_standby()
        try:
            self._standby = launch and self._new_shell(launch)
        except OSError:  # The next command reports this, if it needs the same shell.
            return

    def dismiss_standby(self) -> None:
        standby, self._standby = self._standby, None
        if standby is not None:
            standby.abandon()

    def _separate(self, top: str, paths: list[str]) -> None:
        """Turn hard links into separate files, while every process is stopped."""
        left: list[str] = []
        failure: FileError | None = None
        try:
            left = hardlinks.separate(top, paths, processes.files_in_use(self._descendants()))
        except OSError as error:
            failure = (error.errno, error.strerror, error.filename)
        if left:
            self.lose_track()
        wire.send(self._channel, {"op": "links_separated", "error": failure, "still_linked": left})

    def _drain(self, fd: int) -> None:
        """Read some output. That of an earlier command's background process is dropped, so that it never blocks."""
        try:
            data = os.read(fd, 65536)
        except BlockingIOError:
            return
        except OSError:  # A terminal ends with EIO.
            data = b""
        command = self._command
        if not data:
            self._poll.unregister(fd)
            del self._handlers[fd]
            os.close(fd)
            if command is not None and fd in command.streams:
                command.stream_ended(fd)
        elif command is not None and (output := command.streams.get(fd)):
            output.add(data)
            if self._relay:
                self._send_output(output.number, data, hides_input=command.hides_input())

    def _send_output(self, stream: int, data: bytes, *, hides_input: bool = False) -> None:
        wire.send(self._channel, {"op": "output", "stream": stream, "data": data, "hides_input": hides_input})

    def _signalled(self, signals: int) -> None:
        has_succeeded, command = _signal.SIGURG in os.read(signals, 4096), self._command
        self._reap()
        if (
            has_succeeded
            and command
            and command.status is None
            and not self._relay
            and self._left_nothing(command)
        ):
            command.status, self._exiting = 0, command.pid

    def _left_nothing(self, command: Command) -> bool:
        """Whether no process but its shell is new. That is quick to tell only in a PID namespace of one's own."""
        if os.getpid() != 1:
            return False
        return processes.ids() <= {1, command.pid, *self._earlier}

    def _reap(self) -> bool:
        """Collect the processes that have ended, and say whether any others remain."""
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if self.keeper is not None and os.WIFSTOPPED(ended[1]):
                    self.keeper.release(*ended)
                else:
                    self.note_exit(*ended)
        except ChildProcessError:
            return not processes.HAS_PROC and bool(processes.descendants(self._sessions))
        return True

    def note_exit(self, pid: int, status: int) -> None:
        if pid == self._exiting:
            self._exiting = 0
        elif self._command is not None and pid == self._command.pid:
            self._command.status = os.waitstatus_to_exitcode(status)
        elif self._standby is not None and pid == self._standby.pid:
            self._standby.status = os.waitstatus_to_exitcode(status)
            self.dismiss_standby()

    def _descendants(self) -> list[Process]:
        if not self._reap():
            return []
        idle_shells = (self._exiting, self._standby.pid if self._standby else 0)
        return processes.descendants(self._sessions, idle_shells)

    def _enforce_limits(self) -> None:
        """Limits on a whole scope need cgroups, which an ordinary user rarely has, so they are polled."""
        descendants, limits = self._descendants(), self._limits
        if sum(each.threads for each in descendants) > limits["processes"]:
            self._note(f"the scope passed its limit of {limits['processes']} processes, so all were killed")
            while descendants:
                processes.kill(descendants)
                descendants = self._descendants()
        elif sum(each.memory for each in descendants) > limits["memory"]:
            shares = {each: processes.own_memory(each) for each in descendants}
            if sum(shares.values()) > limits["memory"]:
                self._note(
                    f"the scope passed its memory limit of {limits['memory']} bytes, so a process was killed"
                )
                processes.kill([max(shares, key=shares.__getitem__)])
        if not descendants and self._command is None:
            self._sessions.clear()
        self._next_limit_check = time.monotonic() + _LIMIT_CHECK_SECONDS

    def _note(self, text: str) -> None:
        if text not in self._notes:
            self._notes.append(text)

    def _restart(self, request: Run, restored: list[int]) -> list[int]:
        """Start a commit's processes, each once the one before is listening again and has gone quiet."""
        started = []
        shell = request["launch"]["shell"]
        for process in request["restart"]:
            if process["old_pid"] in restored:
                started.append(0)
                continue
            null = os.open(os.devnull, os.O_RDWR)
            try:
                with AsUser(process["account"]):
                    streams = [(os.POSIX_SPAWN_DUP2, null, fd) for fd in range(3)]
                    pid = spawn(shell, process["argv"], process["env"], streams)
            finally:
                os.close(null)
            started.append(pid)
            self._sessions.add(pid)
            self._await_start(pid, set(process["ports"]))
        return started

    def _await_start(self, session: int, ports: set[int]) -> None:
        def own() -> list[Process]:
            return [each for each in self._descendants() if each.session == session or each.pid > session]

        if ports:
            self._wait_for(lambda: ports <= set(processes.listening().values()) or not own(), _LISTEN_SECONDS)
        self._wait_for(lambda: not _any_running(own()), _START_SECONDS)

    def _freeze(self) -> list[Process]:
        """Stop every process, so that the files are read as a crash at this instant would leave them."""
        frozen: set[int] = set()
        descendants: list[Process] = []
        freezer = self.keeper.freezer if self.keeper else None

        def all_stopped() -> bool:
            descendants[:] = self._descendants()
            new = [each.pid for each in descendants if freezer and each.pid not in freezer.held]
            for pid in new:
                assert freezer is not None
                freezer.hold(pid)
            others = (each for each in descendants if not freezer or each.pid in freezer.escaped)
            moving = [each.pid for each in others if not processes.is_stopped(each)]
            processes.signal(moving, _signal.SIGSTOP)
            frozen.update(moving)
            return not moving and not new

        if not any(all_stopped() for _ in range(_QUICK_POLLS)):
            self._wait_for(all_stopped, _STOP_SECONDS)
        self._frozen = list(frozen)
        return descendants

    def _thaw(self) -> None:
        if self.keeper is not None:
            self.keeper.freezer.thaw()
        processes.signal(self._frozen, _signal.SIGCONT)
        self._frozen = []

    def _freeze_settled(self) -> list[Process]:
        """Freeze at a moment that a checkpoint can hold exactly, if one comes soon."""
        descendants = self._freeze()
        if self.keeper is None:
            return descendants
        pauses = [] if self._never_settles else list(_SETTLE_SECONDS)
        while not (is_settled := self.keeper.is_settled(self._service_port)) and pauses:
            self._thaw()
            self._wait_for(lambda: False, pauses.pop(0))
            descendants = self._freeze()
        self._never_settles = not is_settled
        return descendants

    def _serve_frozen(self) -> None:
        """Keep every process stopped while the runtime reads the files, and edit them as it says."""
        self._pending_freezes -= 1
        descendants = self._freeze_settled()
        failure: FileError | None = None
        assert self._command is not None
        earlier = self._command.earlier_sessions
        running = processes.leaves([each for each in descendants if each.session not in earlier])
        mapped, changes = processes.mapped_writable(descendants), self.changes(descendants)
        wire.send(self._channel, {"op": "frozen", "mapped": mapped, "changes": changes, "running": running})
        while True:
            message: Request = wire.receive(self._channel)
            if message["op"] in ("remove", "make_writable", "write", "symlink", "set_attributes"):
                try:
                    editing.apply(message)
                except OSError as error:
                    name = os.fsdecode(os.path.basename(message["path"]))
                    failure = failure or (error.errno, error.strerror, name)
            elif message["op"] == "report":
                open_files = processes.open_files(descendants)
                wire.send(self._channel, {"op": "reported", "error": failure, "open_files": open_files})
            elif message["op"] == "save":
                self._save_running(message["unanswered"])
            else:
                self._handle_message(message)
                if message["op"] == "thaw":
                    return

    def _follow(self, command: Command) -> None:
        self._command = command
        self._sessions.add(command.pid)
        for fd in command.streams:
            self.on_readable(fd, self._drain)

    def _start(self, request: Run) -> Command:
        """Only the ids of the earlier processes are read first. The rest is read while the command runs."""
        before = processes.ids() if self._sessions or not self._standby else set()
        standby, self._standby = self._standby, None
        self._command = command = standby or self._new_shell(request["launch"])
        before.discard(command.pid)
        command.start(request["command"], request["timeout"])
        earlier = [each for each in self._descendants() if each.pid in before] if before else []
        command.earlier_sessions = {each.session for each in earlier}
        self._earlier = [each.pid for each in earlier]
        if not command.earlier_sessions:
            self._next_limit_check = time.monotonic() + _LIMIT_CHECK_SECONDS
        self._follow(command)
        return command

    def _run(self, request: Run) -> Exited | NotResumed:
        started = time.time()  # A restore sets the monotonic clock back.
        outcome = self.before(request)
        for fd in outcome.drained if outcome else ():
            self.on_readable(fd, self._drain)
        if self._standby is not None and (request["restart"] or self._standby.launch != request["launch"]):
            self.dismiss_standby()
        restored = outcome.restored if outcome else []
        resumed: Command | None = None
        if request["resume"]:
            if outcome is None or (saved := outcome.command) is None or saved["pid"] not in restored:
                return {"op": "not_resumed", "reason": outcome.why_not_resumed() if outcome else self.unkept}
            resumed = Command(saved["pid"], saved["ends"], self._limits["output"])
            resumed.load(saved["state"])
            outcome.names[resumed.pid] = os.fsdecode(request["command"])
        revived: Revived = {
            "restarted": [],
            "restored": restored,
            "refused": outcome.refused if outcome else {},
            "losses": outcome.losses if outcome else [],
            "names": outcome.names if outcome and resumed else {},
            "restart_seconds": 0,
        }
        past = [each.value() for each in resumed.outputs] if resumed else []
        self._command = resumed  # It may end while the others start.
        revived["restarted"] = self._restart(request, restored)
        revived["restart_seconds"] = time.time() - started
        self._relay = request["relay"]
        if self._relay:
            wire.send(self._channel, {"op": "started", "past": past, **revived})
        if resumed:
            self._follow(resumed)
            resumed.earlier_sessions.update(revived["restarted"])
            # What the command itself has started is described when it ends, like anything new.
            known = {each["old_pid"] for each in request["restart"]}
            revived["restored"] = [pid for pid in restored if pid in known]
        return self._finish(resumed or self._start(request), revived)

    def _finish(self, command: Command, revived: Revived) -> Exited:
        """Serve the command until it ends, and freeze what it leaves behind."""

        def own() -> list[Process]:
            return [each for each in self._descendants() if each.session not in command.earlier_sessions]

        while command.status is None and (left := command.deadline - time.monotonic()) > 0:
            if self._pending_freezes:
                self._serve_frozen()
            else:
                self._step(left)
        timed_out = command.status is None
        while timed_out and (victims := own()):
            processes.kill(victims)
            self._step(0.001)
        is_alone = self._exiting and not self._earlier
        if self._exiting:
            while any(fd in command.streams for fd, _ in self._poll.poll(0)):
                self._step(0)
        else:
            self._wait_for(lambda: not command.streams and not _any_running(own()), _LINGER_SECONDS)
            while command.streams and not self._reap():
                self._step(_LINGER_SECONDS)
        descendants = self._freeze_settled() if not is_alone and self._reap() else []
        self._step(0)  # What the processes wrote before they stopped is still this command's output.
        self._command = None
        self._sessions = {each.session for each in descendants}
        known = self._described | {each.key for each in descendants if each.pid in revived["restored"]}
        described = processes.describe(descendants, known, self._ports)
        self._described = {info["key"] for info in described}
        status = 124 if timed_out or command.status is None else command.status
        notes = "".join(f"[{note}]\n" for note in self._notes).encode()
        self._notes = []
        if notes and self._relay:
            self._send_output(2, notes)
        return {
            "op": "exited",
            "exit_code": status if status >= 0 else 128 - status,
            "stdout": command.outputs[0].value(),
            "stderr": command.outputs[1].value() + notes,
            "timed_out": timed_out,
            "state": command.close(),
            **revived,
            "checkpoint": self.keeper.begin() if self.keeper and descendants else "",
            "unkept": self.unkept or _NOT_WRITTEN,
            "processes": described,
            "mapped": processes.mapped_writable(descendants),
            "changes": self.changes(descendants),
        }


def _any_running(descendants: list[Process]) -> bool:
    return any(each.state in "RD" for each in descendants)


def kill_all(sessions: set[int]) -> None:
    """Kill and collect every descendant."""
    while True:
        if os.getpid() == 1:  # In the sandbox's own PID namespace, one signal reaches all at once.
            processes.signal([-1], _signal.SIGKILL)
        elif descendants := processes.descendants(sessions):
            processes.kill(descendants)
            continue
        try:
            os.waitpid(-1, 0 if os.getpid() == 1 else os.WNOHANG)
        except ChildProcessError:
            return
