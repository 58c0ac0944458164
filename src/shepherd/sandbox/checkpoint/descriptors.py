"""The table of descriptors of each process, the open files that they share, and the locks on those."""

from __future__ import annotations

import fcntl
import os
import re
import struct

from shepherd.sandbox.checkpoint import abi, procfs
from shepherd.sandbox.checkpoint.abi import CLONE, KCMP, SYS
from shepherd.sandbox.checkpoint.objects import epoll, events, files, inet, inotify, pipes, terminals, unix
from shepherd.sandbox.checkpoint.objects.context import OpenFile
from shepherd.sandbox.checkpoint.refusal import Blame, Refusal
from shepherd.sandbox.helper.linux import AT_FDCWD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from shepherd.sandbox.checkpoint.objects.context import Restoring, Saving
    from shepherd.sandbox.checkpoint.records import Checkpoint, Descriptor, Record
    from shepherd.sandbox.checkpoint.tracee import Call, Tracee

_KINDS: dict[str, Any] = {
    module.__name__.rpartition(".")[2]: module
    for module in (pipes, terminals, unix, inet, epoll, inotify, events, files)
}
"""In the order in which they are asked. `files` takes whatever else has a path."""
_LOCK = re.compile(r"^lock:\s*\d+: (\w+) +\w+ +(\w+) \S+ \S+ (\d+) (\w+)", re.MULTILINE)
_FLOCK = struct.Struct("hhqqi4x")
_LOCK_COMMANDS = {"POSIX": fcntl.F_SETLK, "OFDLCK": 37}
_F_SETSIG, _F_GETSIG, _F_SETOWN_EX, _F_GETOWN_EX = 10, 11, 15, 16
_STATUS_FLAGS = os.O_APPEND | os.O_NONBLOCK | os.O_ASYNC | os.O_DIRECT


def links_of(pid: int) -> dict[int, str]:
    return {fd: procfs.link(f"{pid}/fd/{fd}") for fd in procfs.numbers(f"{pid}/fd")}


class Saver:
    def __init__(self, saving: Saving) -> None:
        self.files: list[Record] = []
        self.tables: dict[str, list[Descriptor]] = {}
        self._saving = saving
        self._holders: list[tuple[int, int]] = []
        """For each file, the first process that has it, and its descriptor there."""
        self._by_link: dict[str, list[int]] = {}

    def add(self, pid: int, pidfd: int) -> None:
        table: list[Descriptor] = []
        first_new = len(self.files)
        for fd, link in self._saving.links[pid].items():
            info = procfs.read(f"{pid}/fdinfo/{fd}")
            locks = [[kind, mode, int(start), end] for kind, mode, start, end in _LOCK.findall(info)]
            if any(kind not in (*_LOCK_COMMANDS, "FLOCK") for kind, *_ in locks):
                raise Refusal(f"it has a lease on {link}")
            flags = int(info.split("flags:", 1)[1].split(None, 1)[0], 8)
            index = self._index(pid, pidfd, fd, link, info)
            table.append(
                {"fd": fd, "file": index, "closes_on_exec": bool(flags & os.O_CLOEXEC), "locks": locks}
            )
        own = {each["fd"]: each["file"] for each in table}
        for index in range(first_new, len(self.files)):
            if self.files[index]["kind"] == "epoll":
                epoll.resolve(self.files[index], self._holders[index], self._holders, own)
        self.tables[str(pid)] = table

    def add_own(self, fd: int) -> int:
        """Save one of the helper's own descriptors. Returns its index among the files."""
        link, info = procfs.link(f"self/fd/{fd}"), procfs.read(f"self/fdinfo/{fd}")
        self.files.append(self._describe(OpenFile(os.getpid(), fd, link, info, fd)))
        return len(self.files) - 1

    def _index(self, pid: int, pidfd: int, fd: int, link: str, info: str) -> int:
        for index in self._by_link.setdefault(link, []):
            holder, held = self._holders[index]
            if abi.is_shared(KCMP.FILE, holder, pid, held, fd):
                return index
        own = abi.call(SYS.pidfd_getfd, pidfd, fd, 0)
        try:
            self.files.append(self._describe(OpenFile(pid, fd, link, info, own)))
        finally:
            os.close(own)
        self._holders.append((pid, fd))
        self._by_link[link].append(len(self.files) - 1)
        return len(self.files) - 1

    def _describe(self, file: OpenFile) -> Record:
        for kind, module in _KINDS.items():
            if (record := module.save(file, self._saving)) is not None:
                record |= {"kind": kind, "flags": file.flags}
                if not file.flags & os.O_PATH and any(
                    (owner := fcntl.fcntl(file.own, _F_GETOWN_EX, bytes(8)))[4:]
                ):
                    record["signals_to"] = [owner.hex(), fcntl.fcntl(file.own, _F_GETSIG)]
                return dict(record)
        what = "a socket that is neither Unix, TCP nor UDP" if file.link.startswith("socket:") else file.link
        raise Refusal(f"it has {what.removeprefix('anon_inode:')} open")


class Restorer:
    """Opens the files in the helper, above every descriptor that a process needs, for each to take from there."""

    def __init__(self, checkpoint: Checkpoint, pids: list[int], restoring: Restoring) -> None:
        self._files, self._restoring = checkpoint["files"], restoring
        self._tables = {pid: checkpoint["descriptors"][str(pid)] for pid in pids}
        self._owners = {each["file"]: pid for pid in reversed(pids) for each in self._tables[pid]}
        """For each file, the first process that has it."""
        if (command := checkpoint["command"]) and command["pid"] in pids:
            self._owners |= dict.fromkeys(command["ends"].values(), command["pid"])
        restoring.files[:] = [self._files[index] for index in self._owners]
        numbers = [each["fd"] for table in self._tables.values() for each in table]
        numbers += [
            entry[0] for each in restoring.files if each["kind"] == "epoll" for entry in each["entries"]
        ]
        self._floor = max(numbers, default=0) + 1
        self.sources: dict[int, int] = {}
        self.losses: list[tuple[int, str]] = []

    def _needs_processes(self, index: int) -> bool:
        return self._files[index]["kind"] == "events" and events.needs_processes(self._files[index])

    def _create(self, indices: list[int]) -> None:
        def order(index: int) -> int:
            module = _KINDS[self._files[index]["kind"]]
            return int(module.rank(self._files[index])) if hasattr(module, "rank") else 0

        restoring = self._restoring
        steps: list[tuple[int, Any]] = []
        for index in sorted(indices, key=order):
            record, pid = self._files[index], self._owners[index]
            with Blame(pid):
                fd = _KINDS[record["kind"]].create(record, restoring)
                try:
                    self.sources[index] = restoring.hold(fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, self._floor))
                finally:
                    os.close(fd)
            self.losses += [(pid, loss) for loss in restoring.losses]
            steps += [(pid, step) for step in restoring.later]
            restoring.losses.clear()
            restoring.later.clear()
        for pid, step in steps:
            with Blame(pid):
                step()

    def open_before_processes(self) -> None:
        self._create(
            [
                each
                for each in self._owners
                if not self._needs_processes(each) and "own_path" not in self._files[each]
            ]
        )

    def open_after_processes(self) -> None:
        self._create(list(filter(self._needs_processes, self._owners)))

    def set_flags(self) -> None:
        """Once the threads exist too, which a file may signal."""
        for index, fd in self.sources.items():
            record = self._files[index]
            with Blame(self._owners[index]):
                if "signals_to" in record:
                    owner, number = record["signals_to"]
                    fcntl.fcntl(fd, _F_SETOWN_EX, bytes.fromhex(owner))
                    fcntl.fcntl(fd, _F_SETSIG, number)
                if not record["flags"] & os.O_PATH:
                    fcntl.fcntl(fd, fcntl.F_SETFL, record["flags"] & _STATUS_FLAGS)

    def install_calls(self, pid: int) -> list[Call]:
        """These end the process's share in the helper's descriptors."""
        table = [each for each in self._tables[pid] if each["file"] in self.sources]
        calls: list[Call] = [(SYS.unshare, CLONE.FILES), (SYS.close_range, 0, self._floor - 1, 0)]
        for index in {each["file"] for each in table}:
            if self._files[index]["kind"] == "epoll" and self._owners[index] == pid:
                calls += epoll.add_calls(self._files[index], self.sources[index], self.sources)
        for each in table:
            calls.append(
                (
                    SYS.dup3,
                    self.sources[each["file"]],
                    each["fd"],
                    os.O_CLOEXEC if each["closes_on_exec"] else 0,
                )
            )
        calls.append((SYS.close_range, self._floor, abi.LAST_FD, 0))
        # Closing any descriptor of a file drops the process's POSIX locks on it, so they come last.
        return calls + [_lock_call(each["fd"], *lock) for each in table for lock in each["locks"]]

    def open_own(self, leader: Tracee) -> None:
        """What the process has to open itself, once it has no more rights than it had."""
        for each in self._tables[leader.tid]:
            record = self._files[each["file"]]
            if "own_path" in record:
                path, on_exec = os.fsencode(record["own_path"]), os.O_CLOEXEC if each["closes_on_exec"] else 0
                (fd,) = leader.run([(SYS.openat, AT_FDCWD, path, files.open_flags(record) | on_exec)])
                calls: list[Call] = (
                    [] if fd == each["fd"] else [(SYS.dup3, fd, each["fd"], on_exec), (SYS.close, fd)]
                )
                if record["position"]:
                    calls.append((SYS.lseek, each["fd"], record["position"], os.SEEK_SET))
                leader.run(calls)


def _lock_call(fd: int, kind: str, mode: str, start: int, end: str) -> Call:
    is_exclusive = mode == "WRITE"
    if kind == "FLOCK":
        return SYS.flock, fd, (fcntl.LOCK_EX if is_exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB
    length = 0 if end == "EOF" else int(end) - start + 1
    lock = _FLOCK.pack(fcntl.F_WRLCK if is_exclusive else fcntl.F_RDLCK, os.SEEK_SET, start, length, 0)
    return SYS.fcntl, fd, _LOCK_COMMANDS[kind], lock
