"""Stopping processes by ptrace. Unlike SIGSTOP, that is seen neither by their parents nor, mostly, by themselves."""

from __future__ import annotations

import errno
import os
import time

from shepherd.sandbox.checkpoint import abi, procfs
from shepherd.sandbox.checkpoint.abi import REG, SYS
from shepherd.sandbox.checkpoint.tracee import PTRACE, Tracee

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

ERESTARTNOHAND, ERESTART_RESTARTBLOCK = 514, 516
"""The kernel's own results: make the call again unless a handler runs, or go on with it by `restart_syscall`."""
_STOP_SECONDS = 1.0
_SPINS = 50
_TIMEOUTS = {
    SYS.epoll_wait: (3, -1),
    SYS.epoll_pwait: (3, -1),
    SYS.epoll_pwait2: (3, 0),
    SYS.rt_sigtimedwait: (2, 0),
}
"""For the calls that any stop ends with EINTR: which argument is the timeout, and its value for none."""


class Freezer:
    def __init__(self, on_exit: Callable[[int, int], None]) -> None:
        """`on_exit` is told the pid and status of a process that ends while it is waited for."""
        self.held: dict[int, list[Tracee]] = {}
        """The threads of each stopped process, its leader first."""
        self.escaped: dict[int, str] = {}
        """Why a process could not be held."""
        self._on_exit = on_exit
        self._interrupted: dict[int, tuple[int, int]] = {}
        """By thread, the call that `restart_syscall` stands for, and the address that made it."""

    def hold(self, pid: int) -> bool:
        """Stop every thread. Hold a parent before its child, since it cannot stop until the child of a vfork execs."""
        threads: list[Tracee] = []
        tried: set[int] = set()
        try:
            while new := [tid for tid in procfs.numbers(f"{pid}/task") if tid not in tried]:
                tried.update(new)
                seized = [thread for thread in map(Tracee, new) if self._seize(pid, thread)]
                threads += [thread for thread in seized if self._await_stop(pid, thread)]
        except (FileNotFoundError, ProcessLookupError):
            pass
        threads.sort(key=lambda thread: thread.tid != pid)
        if not threads or threads[0].tid != pid:
            self.escaped.setdefault(pid, "its main thread has ended")
        self.held[pid] = threads
        return pid not in self.escaped

    def _seize(self, pid: int, thread: Tracee) -> bool:
        try:
            thread.seize()
        except OSError:
            try:
                if procfs.fields(procfs.read(f"{thread.tid}/status"))["TracerPid"] != "0":
                    self.escaped[pid] = "a debugger is attached to it"
            except OSError:
                pass
            return False
        return True

    def _await_stop(self, pid: int, thread: Tracee) -> bool:
        deadline, spins = time.monotonic() + _STOP_SECONDS, 0
        while time.monotonic() < deadline:
            try:
                found, status = os.waitpid(thread.tid, abi.WAIT_ALL | os.WNOHANG)
                if found and not os.WIFSTOPPED(status):
                    self._on_exit(found, status)
                    return False
                if found and thread.stopped(status):
                    self._hide_interruption(thread)
                    return True
            except ChildProcessError:  # An exec has given it the leader's id.
                return False
            except ProcessLookupError:  # It was killed, which the next wait reports.
                pass
            spins += 1
            if spins < _SPINS:
                os.sched_yield()
            else:
                time.sleep(0.0001)
        self.escaped[pid] = "it is stuck in the kernel"
        return False

    def _hide_interruption(self, thread: Tracee) -> None:
        registers = thread.registers
        number, result = registers[REG.ORIG_RAX], registers[REG.RAX]
        if result == -errno.EINTR and number in _TIMEOUTS:
            index, never = _TIMEOUTS[number]
            timeout = registers[REG.ARGUMENTS[index]]
            if (timeout & 0xFFFFFFFF == 0xFFFFFFFF) if never else not timeout:
                registers[REG.RAX] = -ERESTARTNOHAND
                thread.go_on_with(registers)
        elif result == -ERESTART_RESTARTBLOCK and number != SYS.restart_syscall:
            self._interrupted[thread.tid] = number, registers[REG.RIP]
        elif number == SYS.restart_syscall and result == -ERESTART_RESTARTBLOCK:
            earlier, address = self._interrupted.get(thread.tid, (number, 0))
            if address == registers[REG.RIP]:
                registers[REG.ORIG_RAX] = earlier

    def thaw(self) -> None:
        held, self.held, self.escaped = self.held, {}, {}
        alive = {thread.tid for threads in held.values() for thread in threads}
        self._interrupted = {tid: call for tid, call in self._interrupted.items() if tid in alive}
        for threads in held.values():
            for thread in threads:
                try:
                    thread.release()
                except ProcessLookupError:
                    continue


def release_straggler(tid: int, status: int) -> None:
    """Let go of a thread that has stopped only after `hold` gave it up."""
    try:
        Tracee(tid).ptrace(PTRACE.DETACH, 0, 0 if status >> 16 else os.WSTOPSIG(status))
    except ProcessLookupError:
        return
