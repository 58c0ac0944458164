"""Saving one live process, and telling whether it has run since."""

from __future__ import annotations

import os
import re

from shepherd.sandbox.checkpoint import (
    abi,
    attributes,
    blobs,
    credentials,
    memory,
    procfs,
    ranges,
    signals,
    threads,
    timers,
)
from shepherd.sandbox.checkpoint.abi import PAGE, PR, SYS
from shepherd.sandbox.checkpoint.memory import Memory, Pages
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.checkpoint.tracking import PageMap

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from shepherd.sandbox.checkpoint.credentials import Helper
    from shepherd.sandbox.checkpoint.memory import Area
    from shepherd.sandbox.checkpoint.paths import Paths
    from shepherd.sandbox.checkpoint.records import Process, Ranges
    from shepherd.sandbox.checkpoint.tracee import Tracee

_SCRATCH_BYTES = 2 << 20
_OWN_MEMORY = re.compile(rb"RssAnon:.*")


class Visit:
    """A held process, for the length of one checkpoint. `close` leaves it as it was."""

    def __init__(self, held: list[Tracee], helper: Helper) -> None:
        self.threads, self.leader, self.pid = held, held[0], held[0].tid
        self._helper = helper
        self.pidfd = abi.call(SYS.pidfd_open, self.pid, 0)
        self._memory: Memory | None = None
        self._instruction = 0
        self._was_hidden = False
        self.statuses: list[dict[str, str]] = []

    def check(self) -> None:
        """Before any call is injected: a seccomp filter of its own could kill the process for one."""
        if not self.statuses:
            statuses = [credentials.status_of(f"{self.pid}/task/{thread.tid}") for thread in self.threads]
            for thread, status in zip(self.threads, statuses, strict=True):
                self._helper.check_inherited(status)
                threads.check(self.pid, thread)
            self.statuses = statuses

    def _syscall(self) -> int:
        if not self._instruction:
            self.check()
            for thread in self.threads:
                threads.abort_critical_section(thread)
            self._instruction = memory.syscall_instruction(self.pid)
        return self._instruction

    def reveal(self) -> None:
        """The files in /proc of a process that is not dumpable can belong to the host's root."""
        if not os.access(f"/proc/{self.pid}/mem", os.R_OK, effective_ids=True):
            self.leader.call_at(self._syscall(), SYS.prctl, PR.SET_DUMPABLE, 1)
            self._was_hidden = True

    def prepare(self) -> None:
        """Make its threads ready for `run`."""
        if not self.leader.scratch[1]:
            self.leader.map_scratch(self._syscall(), _SCRATCH_BYTES)
            for thread in self.threads:
                thread.scratch = self.leader.scratch

    def is_dumpable(self) -> bool:
        return not self._was_hidden and self.leader.run([(SYS.prctl, PR.GET_DUMPABLE)])[0] == 1

    @property
    def memory(self) -> Memory:
        self._memory = self._memory or Memory(self.pid)
        return self._memory

    def leave(self) -> None:
        self.leader.unmap_scratch(self._instruction)
        self.leader.scratch = 0, 0

    def close(self) -> None:
        os.close(self.pidfd)
        if self._memory is not None:
            self._memory.close()
        try:
            self.leave()
            if self._was_hidden:
                self.leader.call_at(self._instruction, SYS.prctl, PR.SET_DUMPABLE, 0)
        except ProcessLookupError:
            return


class LiveProcess:
    """What the helper remembers of a process from one checkpoint to the next."""

    def __init__(self, opener: Paths) -> None:
        self.pages = Pages()
        self.record: Process | None = None
        self.shared: list[Area] = []
        """Its mappings of blobs."""
        self._paths = opener
        self._outside: object = None
        self._changeable_files: list[str] = []
        self._volatile: Ranges = []
        self._volatile_pages: dict[int, bytearray] = {}
        """The bytes that a stop and start may change, and their pages without those."""

    def _look(self, visit: Visit) -> object:
        return (
            [(threads.outside(thread), thread.is_stopped) for thread in visit.threads],
            signals.pending(visit.leader, shared=True),
            [procfs.read_bytes(f"{visit.pid}/{name}") for name in ("maps", "limits")],
            procfs.link(f"{visit.pid}/cwd"),
            _OWN_MEMORY.findall(
                procfs.read_bytes(f"{visit.pid}/status")
            ),  # A debugger can write to a new page.
            [self._paths.stamp(path) for path in self._changeable_files],
        )

    def _steady_part(self, visit: Visit, page: int) -> bytearray:
        content = visit.memory.read(page, PAGE)
        for start, end in self._volatile:
            if start < page + PAGE and page < end:
                low, high = max(start - page, 0), min(end - page, PAGE)
                content[low:high] = bytes(high - low)
        return content

    def is_unchanged(self, visit: Visit) -> bool:
        """Whether it has the registers and memory that were saved. No program can run without changing either."""
        if self.record is None or self._look(visit) != self._outside:
            return False
        page_map = PageMap(visit.pid)
        try:
            unprotected = page_map.unprotected()
        finally:
            page_map.close()
        volatile = ranges.union([page, page + PAGE] for page in self._volatile_pages)
        if ranges.subtract(self.pages.present, ranges.subtract(unprotected, volatile)) != self.pages.present:
            return False
        return all(self._steady_part(visit, page) == saved for page, saved in self._volatile_pages.items())

    def save(self, visit: Visit, helper: Helper, check_thread: Callable[[Tracee], None]) -> None:
        """Set `record`, and note in `pages` what is to be written."""
        pid, leader = visit.pid, visit.leader
        self.record = None
        visit.check()
        for thread in visit.threads:
            helper.check_namespaces(thread.tid)
        areas = memory.areas(pid)
        visit.prepare()
        for thread in visit.threads:
            check_thread(thread)
        self.pages.ensure_tracker(leader, visit.pidfd, areas)
        record: Process = {
            "threads": [
                threads.save(thread, status, procfs.read(f"{pid}/task/{thread.tid}/comm")[:-1])
                for thread, status in zip(visit.threads, visit.statuses, strict=True)
            ],
            "mappings": [area.mapping for area in areas],
            "files": self._stamps(areas),
            "attributes": attributes.save(leader, visit.statuses[0], self._paths),
            "actions": signals.save_actions(leader),
            "pending": signals.pending(leader, shared=True),
            "timers": timers.save(leader, len(visit.threads)),
        }
        record["attributes"] |= {"is_dumpable": visit.is_dumpable(), "is_stopped": leader.is_stopped}
        visit.leave()
        self.pages.scan(pid, areas)
        self.shared = [area for area in areas if area.mapping["is_shared"] and area.is_outside_commits]
        self._volatile = [each for thread in visit.threads for each in threads.written_by_kernel(thread)]
        pages = {at - at % PAGE for start, end in self._volatile for at in (start, end - 1)}
        self._volatile_pages = {page: self._steady_part(visit, page) for page in pages}
        self._outside, self.record = self._look(visit), record

    def _stamps(self, areas: list[Area]) -> dict[str, list[int]]:
        names = {area.mapping["path"] for area in areas if not area.is_outside_commits}
        stamps = {path: self._paths.stamp(path) for path in sorted(names) if path.startswith("/")}
        for path, stamp in stamps.items():
            if len(stamp) < 2 and path != "/dev/zero":
                raise Refusal(f"it has mapped {path}, which is no file of the sandbox's")
        self._changeable_files = [path for path in stamps if not os.statvfs(path).f_flag & os.ST_RDONLY]
        return stamps

    def add_blobs(self, visit: Visit, saver: blobs.BlobSaver) -> None:
        def resident(start: int, end: int) -> Ranges:
            visit.prepare()
            return blobs.resident_in(visit.leader, start, end)

        for area in self.shared:
            saver.add_mapping(area, visit.memory, resident)
