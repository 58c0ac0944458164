"""A process's mappings, and the pages in them that are its own."""

from __future__ import annotations

import os
import re
from functools import cache

from shepherd.sandbox.checkpoint import abi, procfs, ranges, tracking
from shepherd.sandbox.checkpoint.abi import MADV, MAP, PAGE, PROT, SYS, words
from shepherd.sandbox.checkpoint.paths import DELETED
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.checkpoint.tracee import SYSCALL_INSTRUCTION, MayFail, Tracee
from shepherd.sandbox.checkpoint.tracking import PageMap, Tracker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from shepherd.sandbox.checkpoint.records import Mapping, Ranges
    from shepherd.sandbox.checkpoint.tracee import Call

_HEADER = re.compile(r"^([0-9a-f]+)-([0-9a-f]+) (....) (\w+) (\w+):(\w+) (\d+) *(.*)$", re.MULTILINE)
_DETAILS = re.compile(
    r"^Anonymous: +(\d+).*?^Swap: +(\d+).*?(?:^ProtectionKey: +(\d+).*?)?^VmFlags:([^\n]*)",
    re.MULTILINE | re.DOTALL,
)
KERNEL_MAPPINGS = ("[vvar]", "[vvar_vclock]", "[vdso]")
_UNSUPPORTED = {
    "io": "a device's memory",
    "pf": "a device's memory",
    "mm": "a device's memory",
    "ht": "hugetlbfs",
}
_ADVICE = {
    "dc": MADV.DONTFORK,
    "wf": MADV.WIPEONFORK,
    "hg": MADV.HUGEPAGE,
    "nh": MADV.NOHUGEPAGE,
    "dd": MADV.DONTDUMP,
}
_KEPT_FLAGS = {*_ADVICE, "gd", "mw", "sl", "lo"}
_MLOCK_ONFAULT = 1
_MOST_IOVECS = 1024


class Area:
    """A mapping, with the facts about it that are not saved."""

    def __init__(self, header: tuple[str, ...], details: tuple[str, ...] = ("0", "0", "", "")) -> None:
        start, end, permissions, offset, major, minor, inode, self.name = header
        anonymous, swapped, key, flags = details
        self.flags = flags.split()
        self.inode = f"{os.makedev(int(major, 16), int(minor, 16))}:{inode}"
        self.is_swapped = swapped != "0"
        self.has_pages = anonymous != "0" or self.is_swapped
        is_file = self.name.startswith("/") or self.name in KERNEL_MAPPINGS
        self.mapping: Mapping = {
            "start": int(start, 16),
            "end": int(end, 16),
            "protection": sum(1 << bit for bit, letter in enumerate(permissions[:3]) if letter != "-"),
            "is_shared": permissions[3] == "s",
            "offset": int(offset, 16),
            "path": self.name.replace("\\012", "\n") if is_file else "",
            "blob": "",
            "flags": [flag for flag in self.flags if flag in _KEPT_FLAGS],
            "protection_key": int(key or 0),
            "pages": [],
            "guards": [],
        }

    @property
    def is_outside_commits(self) -> bool:
        """Whether it shows a file that a fork would not have."""
        return self.name.endswith(DELETED) or self.name.startswith(("/dev/shm/", "[anon_shmem:"))


def outline(pid: int | str) -> list[Mapping]:
    """Where the mappings lie, which is much quicker to read than `areas`."""
    found = [Area(header).mapping for header in _HEADER.findall(procfs.read(f"{pid}/maps"))]
    return [mapping for mapping in found if mapping["end"] <= abi.USER_END]


def areas(pid: int) -> list[Area]:
    text = procfs.read(f"{pid}/smaps")
    found = [Area(*pair) for pair in zip(_HEADER.findall(text), _DETAILS.findall(text), strict=True)]
    found = [area for area in found if area.mapping["end"] <= abi.USER_END]
    for area in found:
        if area.name not in KERNEL_MAPPINGS:
            if area.name.startswith(("anon_inode:", "socket:", "/[aio]")):
                raise Refusal(f"it has mapped {area.name.removesuffix(DELETED).removeprefix('anon_inode:')}")
            for flag in _UNSUPPORTED.keys() & area.flags:
                raise Refusal(f"it has mapped {_UNSUPPORTED[flag]} ({area.name})")
    return found


def _vdso(pid: int | str) -> tuple[int, int]:
    if not (found := re.search(r"^(\w+)-(\w+) .* \[vdso]$", procfs.read(f"{pid}/maps"), re.MULTILINE)):
        raise Refusal("it has unmapped its vDSO")
    return int(found[1], 16), int(found[2], 16)


@cache
def _syscall_offset() -> int:
    start, end = _vdso("self")
    return abi.memory_at(start, end - start).tobytes().index(SYSCALL_INSTRUCTION)


def syscall_instruction(pid: int, vdso: int = 0) -> int:
    """The address of one in the process's vDSO, whose code is the same in every process."""
    return (vdso or _vdso(pid)[0]) + _syscall_offset()


class Pages:
    """One live process's own pages, and which of them the latest checkpoint lacks."""

    def __init__(self) -> None:
        self.tracker: Tracker | None = None
        self.present: Ranges = []
        self.unsaved: Ranges = []

    def close(self) -> None:
        if self.tracker is not None:
            self.tracker.close()
        self.tracker, self.present = None, []

    def ensure_tracker(self, leader: Tracee, pidfd: int, found: list[Area]) -> None:
        if self.tracker is not None and any("uw" in area.flags for area in found):
            return
        self.close()  # After an exec, the tracker is that of memory which is gone.
        (theirs,) = leader.run([tracking.NEW_TRACKER])
        if theirs >= 0:
            try:
                self.tracker = Tracker(abi.call(SYS.pidfd_getfd, pidfd, theirs, 0))
            finally:
                leader.run([(SYS.close, theirs)])

    def scan(self, pid: int, found: list[Area]) -> None:
        """Fill in the mappings' pages, and start to watch them anew."""
        page_map, written = PageMap(pid), []
        try:
            for area in found:
                mapping = area.mapping
                is_copied_whole = area.is_outside_commits and not mapping["is_shared"]
                may_have_guards = "gu" in area.flags or not mapping["path"]
                # The kernel may drop a droppable mapping's pages at any time, so a fork can do without them.
                if mapping["is_shared"] or "dp" in area.flags or area.name in KERNEL_MAPPINGS:
                    continue
                if area.has_pages or is_copied_whole or may_have_guards:
                    written += self._scan_area(page_map, area, is_copied_whole)
        finally:
            page_map.close()
        present = ranges.union(each for area in found for each in area.mapping["pages"])
        self.unsaved = ranges.union([*written, *ranges.subtract(present, self.present)])
        self.present = present

    def _scan_area(self, page_map: PageMap, area: Area, is_copied_whole: bool) -> Ranges:
        mapping = area.mapping
        whole = [mapping["start"], mapping["end"]]
        was_watched = "uw" in area.flags
        needs_watching = area.has_pages or is_copied_whole
        is_watched = was_watched or bool(needs_watching and self.tracker and self.tracker.watch(*whole))
        regions = page_map.scan(*whole, protect=is_watched)
        mapping["guards"] = ranges.union(
            [start, end] for start, end, kind in regions if kind & tracking.GUARD
        )
        regions = [region for region in regions if not region[2] & tracking.GUARD]
        mapping["pages"] = ranges.union([start, end] for start, end, _ in regions)
        if is_copied_whole:
            mapping["path"], mapping["pages"] = "", [whole]
        if not was_watched:
            return mapping["pages"]
        # A protected page that was dropped looks swapped out, so those are read again too.
        return [[start, end] for start, end, kind in regions if kind & (tracking.WRITTEN | tracking.SWAPPED)]

    def watch_restored(self, pid: int, mappings: list[Mapping]) -> None:
        page_map = PageMap(pid)
        try:
            for mapping in mappings:
                if mapping["pages"] and self.tracker and self.tracker.watch(mapping["start"], mapping["end"]):
                    page_map.scan(mapping["start"], mapping["end"], protect=True)
        finally:
            page_map.close()
        self.present = ranges.union(each for mapping in mappings for each in mapping["pages"])


class Memory:
    """Reads a process through /proc. `process_vm_readv` would end the sharing of its pages with its siblings."""

    def __init__(self, pid: int) -> None:
        self._fd = os.open(f"/proc/{pid}/mem", os.O_RDONLY)

    def close(self) -> None:
        os.close(self._fd)

    def read_into(self, space: memoryview, address: int) -> None:
        while space:
            try:
                count = os.preadv(self._fd, [space], address)
            except OSError:  # The page lies past the end of its file.
                count = min(PAGE, len(space))
                space[:count] = bytes(count)
            if not count:
                raise Refusal("it was killed while it was being saved")
            space, address = space[count:], address + count

    def read(self, address: int, size: int) -> bytearray:
        self.read_into(memoryview(found := bytearray(size)), address)
        return found


def restore_calls(
    pid: int, mapping: Mapping, parked: int, source: Callable[[Mapping], Call | int]
) -> list[Call]:
    """The calls that make a mapping. `parked` is where its pages wait.

    `source` gives the descriptor of a mapping's file, or else the call that maps it.
    """
    start, size, protection = mapping["start"], mapping["end"] - mapping["start"], mapping["protection"]
    flags, has_file = mapping["flags"], bool(mapping["path"] or mapping["blob"])
    at_first = PROT.READ_WRITE if mapping["pages"] else protection
    calls: list[Call]
    if mapping["pages"] and not has_file and "gd" not in flags:
        calls = [(SYS.mremap, parked, size, size, MAP.REMAP_TO, start)]
    else:
        fd = source(mapping) if has_file else -1
        kind = (MAP.SHARED if mapping["is_shared"] else MAP.PRIVATE) if has_file else MAP.FRESH
        kind |= MAP.FIXED | (MAP.GROWSDOWN if "gd" in flags else 0)
        offset = mapping["offset"] if has_file else 0
        calls = [(SYS.mmap, start, size, at_first, kind, fd, offset) if isinstance(fd, int) else fd]
        for first in range(0, len(mapping["pages"]), _MOST_IOVECS):
            part = mapping["pages"][first : first + _MOST_IOVECS]
            sources = b"".join(words(parked + at - start, end - at) for at, end in part)
            targets = b"".join(words(at, end - at) for at, end in part)
            calls.append((SYS.process_vm_writev, pid, sources, len(part), targets, len(part)))
    if mapping["protection_key"]:
        calls.append((SYS.pkey_mprotect, start, size, protection, mapping["protection_key"]))
    elif at_first != protection:
        calls.append((SYS.mprotect, start, size, protection))
    calls += [(SYS.madvise, at, end - at, MADV.GUARD_INSTALL) for at, end in mapping["guards"]]
    calls += [(SYS.madvise, start, size, _ADVICE[flag]) for flag in flags if flag in _ADVICE]
    if "lo" in flags:
        calls.append(MayFail((SYS.mlock2, start, size, _MLOCK_ONFAULT)))
    if "sl" in flags:
        calls.append((SYS.mseal, start, size))
    return calls
