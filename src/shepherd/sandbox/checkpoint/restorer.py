"""Bringing a loaded checkpoint's processes back, in a sandbox that has no others.

The helper forks once, and empties that process of all but the parked pages. Every process of the checkpoint is a clone
of it, and is made to move its own pages into place. None runs an instruction of its own until all are whole.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import ctypes
import os
from contextlib import ExitStack
from functools import partial
from itertools import count

from shepherd.sandbox.checkpoint import (
    abi,
    attributes,
    descriptors,
    memory,
    signals,
    sqlite,
    threads,
    timers,
    tracking,
    tree,
)
from shepherd.sandbox.checkpoint.abi import CLONE, MAP, PR, PROT, SYS
from shepherd.sandbox.checkpoint.blobs import SHM_RDONLY, BlobRestorer
from shepherd.sandbox.checkpoint.headroom import more_descriptors
from shepherd.sandbox.checkpoint.objects import terminals
from shepherd.sandbox.checkpoint.objects.context import Restoring
from shepherd.sandbox.checkpoint.process import LiveProcess
from shepherd.sandbox.checkpoint.refusal import Blame, Refusal
from shepherd.sandbox.checkpoint.saver import Chain, reason_for, spread
from shepherd.sandbox.checkpoint.tracee import Tracee, clone_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from shepherd.sandbox.checkpoint.parking import Parked
    from shepherd.sandbox.checkpoint.records import Command, Mapping, Member
    from shepherd.sandbox.checkpoint.saver import Saver
    from shepherd.sandbox.checkpoint.tracee import Call


class Outcome:
    def __init__(self) -> None:
        self.restored: list[int] = []
        self.refused: dict[int, str] = {}
        self.losses: list[tuple[int, str]] = []
        """By top process: those that are back, why others are not, and what those that are back have lost."""
        self.drained: list[int] = []
        """The descriptors that the helper has to read from now on."""
        self.names: dict[int, str] = {}
        """The name of each top process."""
        self.command: Command | None = None
        """The command that was under way, with descriptors for its `ends` if it is back."""

    def why_not_resumed(self) -> str:
        ended = "it was ending when its image was taken"
        return (
            self.refused.get(self.command["pid"], ended)
            if self.command
            else next(iter(self.refused.values()), ended)
        )


def restore(parked: Parked, saver: Saver, writable_proc: int, changed: list[str] | None) -> Outcome:
    """Restore all that can be. After a refusal everything is killed, and the rest is tried without the one at fault.

    Nothing is restored without the command that was under way, if one was.
    """
    checkpoint, outcome = parked.checkpoint, Outcome()
    refused, tops = dict(checkpoint["refused"]), checkpoint["tops"]
    outcome.command = command = checkpoint["command"]
    outcome.names = {each["pid"]: each["name"] for each in checkpoint["tree"] if each["parent"] == tree.INIT}
    has_clocks = False
    while members := [each for each in checkpoint["tree"] if str(tops[str(each["pid"])]) not in refused]:
        if command and all(each["pid"] != command["pid"] for each in members):
            break
        try:
            with Blame(0), more_descriptors(), ExitStack() as afterwards, ExitStack() as on_failure:
                if not has_clocks:
                    timers.hold_clocks(checkpoint["clocks"], writable_proc)
                    has_clocks = True
                attempt = _Attempt(parked, members, saver, writable_proc, afterwards, on_failure, changed)
                held = attempt.run()
                if command:
                    ends = {name: os.dup(attempt.files.sources[at]) for name, at in command["ends"].items()}
                    outcome.command = {**command, "ends": ends}
                on_failure.pop_all()
            for thread in held:
                thread.release()
        except Refusal as refusal:
            culprit = next((each for each in members if each["pid"] == refusal.pid), None)
            for each in [culprit] if culprit else members:
                top = tops[str(each["pid"])]
                refused.setdefault(str(top), reason_for(each, top, refusal))
            spread(refused, checkpoint["joined"])
            continue
        outcome.restored = [each["pid"] for each in members if each["parent"] == tree.INIT]
        outcome.losses = [(tops[str(pid)], loss) for pid, loss in attempt.files.losses]
        outcome.drained = attempt.restoring.drained
        saver.chain = Chain(parked.file.name, os.dup(parked.file.fd), parked.depth, parked.chain_bytes)
        break
    parked.unload()
    outcome.refused = {int(top): why for top, why in refused.items()}
    return outcome


def _kill_all() -> None:
    try:
        os.kill(-1, _signal.SIGKILL)
        while True:
            os.waitpid(-1, abi.WAIT_ALL)
    except (ProcessLookupError, ChildProcessError):
        return


class _Attempt:
    def __init__(
        self,
        parked: Parked,
        members: list[Member],
        saver: Saver,
        writable_proc: int,
        afterwards: ExitStack,
        on_failure: ExitStack,
        changed: list[str] | None,
    ) -> None:
        def defer(action: Callable[[], object]) -> None:
            afterwards.callback(action)

        def undo(action: Callable[[], object]) -> None:
            on_failure.callback(action)

        self._parked, self._members, self._saver, self._writable_proc = parked, members, saver, writable_proc
        saved = parked.checkpoint["processes"]
        self._processes = {each["pid"]: saved[str(each["pid"])] for each in members if each["status"] is None}
        self._blobs = BlobRestorer(parked, saver.paths, self._set_kernel_value, defer, undo)
        self.restoring = Restoring(
            [],
            saver.helper,
            saver.paths,
            self._blobs,
            defer,
            undo,
            saver.watched,
            changed,
        )
        self.files = descriptors.Restorer(parked.checkpoint, list(self._processes), self.restoring)
        self._opened: dict[tuple[str | None, int], int] = {}
        self._own_kernel_mappings = [
            each for each in memory.outline("self") if each["path"] in memory.KERNEL_MAPPINGS
        ]
        undo(saver.reset)
        undo(lambda: list(map(os.close, self.restoring.drained)))
        undo(_kill_all)

    def _set_kernel_value(self, name: str, value: int) -> None:
        fd = os.open(f"sys/kernel/{name}", os.O_WRONLY, dir_fd=self._writable_proc)
        try:
            os.write(fd, b"%d" % value)
        finally:
            os.close(fd)

    def run(self) -> list[Tracee]:
        """Returns every thread, still held."""
        checked: set[str] = set()
        for pid, process in self._processes.items():
            with Blame(pid):
                for path in process["files"].keys() - checked:
                    self._saver.paths.check(path, process["files"][path])
                    checked.add(path)
        self._blobs.make_sandbox_wide()
        self.files.open_before_processes()
        leaders = self._build_tree()
        self.files.open_after_processes()
        groups = {each["group"] for each in self._members}
        held: dict[int, list[Tracee]] = {}
        for member in self._members:
            if (pid := member["pid"]) in self._processes:
                with Blame(pid):
                    self._restore_memory(leaders[pid])
                    in_front = (
                        terminals.foreground_calls(self.restoring, member, groups)
                        if member["session"] == pid
                        else []
                    )
                    held[pid] = self._restore_process(leaders[pid], in_front)
        self.files.set_flags()
        self._blobs.finish()
        for step in self.restoring.last:
            step()
        for pid, own in held.items():
            with Blame(pid):
                self._finish(pid, own)
        self._set_kernel_value("ns_last_pid", self._parked.checkpoint["last_pid"])
        for step in self.restoring.on_success:
            step()
        return [thread for own in held.values() for thread in own]

    def _build_tree(self) -> dict[int, Tracee]:
        used = {thread["tid"] for process in self._processes.values() for thread in process["threads"]}
        for each in self._members:
            used.update((each["pid"], each["group"], each["session"]))
        spare = (pid for pid in count(2) if pid not in used)
        take_terminal = partial(terminals.take_calls, self.restoring)
        builder = tree.Builder(self._make_stem(next(spare)), self._members, spare, take_terminal)
        builder.build()
        return builder.made

    def _aside(self, address: int) -> int:
        """Where an address of the helper's own vDSO lies in the stem."""
        return address - self._own_kernel_mappings[0]["start"] + self._parked.kernel_mappings

    def _make_stem(self, pid: int) -> Tracee:
        number, describe, size = clone_call(CLONE.FILES, pid, _signal.SIGCHLD)
        assert isinstance(number, int) and callable(describe)
        arguments = abi.buffer(len(describe(0)))
        arguments.raw = describe(ctypes.addressof(arguments))
        if abi.call(number, arguments, size) == 0:
            try:
                abi.call(SYS.pause)
            finally:
                os._exit(1)
        stem, parked = Tracee(pid, self._parked.scratch), self._parked
        stem.seize()
        stem.wait()
        calls: list[Call] = [(SYS.prctl, PR.SET_DUMPABLE, 1), *threads.unregister_rseq(stem)]
        for each in self._own_kernel_mappings:
            length = each["end"] - each["start"]
            calls.append(
                (SYS.mremap, each["start"], length, length, MAP.REMAP_TO, self._aside(each["start"]))
            )
        stem.run([*calls, (SYS.munmap, 0, parked.start), (SYS.munmap, parked.end, abi.USER_END - parked.end)])
        return stem

    def _open(self, path: str | None, flags: int) -> int:
        """None stands for a deleted directory."""
        if (path, flags) not in self._opened:
            fd = attributes.deleted_directory() if path is None else self._saver.paths.open(path, flags)
            self._opened[path, flags] = self.restoring.hold(fd)
        return self._opened[path, flags]

    def _source(self, mapping: Mapping) -> Call | int:
        may_write = mapping["is_shared"] and "mw" in mapping["flags"]
        if key := mapping["blob"]:
            if (segment := self._blobs.segment_id(key)) is not None:
                return (
                    SYS.shmat,
                    segment,
                    mapping["start"],
                    0 if mapping["protection"] & PROT.WRITE else SHM_RDONLY,
                )
            return self._blobs.fd(key) if may_write else self.restoring.hold(self._blobs.read_only(key))
        if mapping["is_shared"] and not may_write:
            self._saver.paths.copy_up(mapping["path"])
        return self._open(mapping["path"], os.O_RDWR if may_write else os.O_RDONLY)

    def _restore_memory(self, leader: Tracee) -> None:
        pid, parked = leader.tid, self._parked
        process = self._processes[pid]
        calls = attributes.protection_key_calls(process["attributes"])
        own = {each["path"]: each["start"] for each in self._own_kernel_mappings}
        for mapping in process["mappings"]:
            if mapping["path"] in own:
                size = mapping["end"] - mapping["start"]
                calls.append(
                    (
                        SYS.mremap,
                        self._aside(own[mapping["path"]]),
                        size,
                        size,
                        MAP.REMAP_TO,
                        mapping["start"],
                    )
                )
            else:
                at = parked.addresses.get((str(pid), mapping["start"]), 0)
                calls += memory.restore_calls(pid, mapping, at, self._source)
        calls += [(SYS.munmap, parked.scratch[1], parked.end - parked.scratch[1]), tracking.NEW_TRACKER]
        tracker = leader.run(calls)[-1]
        self._saver.live[pid] = live = LiveProcess(self._saver.paths)
        live.pages.tracker = tracking.Tracker(tracker) if tracker >= 0 else None
        live.pages.watch_restored(pid, process["mappings"])
        for address, index in parked.inode_uses.get(str(pid), ()):
            sqlite.update(leader, address, self.files.sources[index])

    def _restore_process(self, leader: Tracee, first: list[Call]) -> list[Tracee]:
        pid = leader.tid
        process = self._processes[pid]
        others = [thread["tid"] for thread in process["threads"][1:]]
        leader.run(
            [
                *first,
                *attributes.restore_calls(process["attributes"], self._open),
                *self.files.install_calls(pid),
                *signals.action_calls(process["actions"]),
                *(clone_call(threads.SHARED | CLONE.PTRACE, tid) for tid in others),
                *timers.restore_calls(process["timers"]),
                *signals.queue_calls(process["pending"], pid),
                *attributes.limit_calls(process["attributes"]),
            ]
        )
        return [leader, *map(leader.adopt, others)]

    def _finish(self, pid: int, held: list[Tracee]) -> None:
        process, helper, leader = self._processes[pid], self._saver.helper, held[0]
        for thread, saved in zip(held, process["threads"], strict=True):
            thread.run(threads.restore_calls(pid, saved, helper))
            helper.verify(thread.tid, saved["credentials"])
        leader.run([(SYS.prctl, PR.SET_DUMPABLE, process["attributes"]["is_dumpable"])])
        self.files.open_own(leader)
        vdso = next(each["start"] for each in process["mappings"] if each["path"] == "[vdso]")
        leader.unmap_scratch(memory.syscall_instruction(pid, vdso))
        for thread, saved in zip(held, process["threads"], strict=True):
            threads.restore_registers(thread, saved)
        if process["attributes"]["is_stopped"]:
            os.kill(pid, _signal.SIGSTOP)
