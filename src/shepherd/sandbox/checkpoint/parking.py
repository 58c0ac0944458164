"""Loading a checkpoint's pages into this process's own memory, from where every fork of it can take them.

Mapping the file privately would need no loading, but a page that a program gives back with MADV_DONTNEED would then
return with its old content in place of zeros. Anonymous memory behaves as it did, and forks share it all the same.
"""

from __future__ import annotations

import os
from bisect import bisect_right
from itertools import pairwise

from shepherd.sandbox.checkpoint import abi, archive, memory, ranges, sqlite
from shepherd.sandbox.checkpoint.abi import HUGE_PAGE, MADV, MAP, PAGE, PROT, SYS
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.checkpoint.tracee import LOOP

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.records import Checkpoint, Ranges

_SCRATCH_BYTES = 64 << 20
_MARGIN = 1 << 30


def _round_up(address: int, unit: int) -> int:
    return -(-address // unit) * unit


class Parked:
    """A loaded checkpoint. Its memory, from `start` to `end`, lies where none of its processes has a mapping."""

    def __init__(self, directory: str, name: str, host: str) -> None:
        self.file = archive.File(directory, name)
        """It stays open, which keeps it and its parents in the cache."""
        self.checkpoint: Checkpoint = self.file.description()
        if self.checkpoint["host"] != host:
            raise Refusal("its image was made under another kernel, processor or mapping of users")
        os.utime(self.file.fd)
        self.addresses: dict[tuple[str, int], int] = {}
        """By stream and start, where a mapping or a blob is parked."""
        self._present: dict[str, list[tuple[int, int, int]]] = {}
        """By stream: the start and end of each range of pages, and where it is parked."""
        self._lay_out()
        self.depth = self.chain_bytes = 0
        self._load_chain(directory)
        self.inode_uses = sqlite.find_uses(self.checkpoint, self._present)

    def _regions(self) -> list[tuple[str, int, int, Ranges]]:
        checkpoint = self.checkpoint
        regions = [
            (pid, mapping["start"], mapping["end"], mapping["pages"])
            for pid, process in checkpoint["processes"].items()
            for mapping in process["mappings"]
        ]
        regions += [
            (key, 0, _round_up(blob["size"], PAGE), blob["pages"])
            for key, blob in checkpoint["blobs"].items()
        ]
        return [region for region in regions if region[3]]

    def _lay_out(self) -> None:
        regions = self._regions()
        mappings = [each for process in self.checkpoint["processes"].values() for each in process["mappings"]]
        used = ranges.union([each["start"], each["end"]] for each in [*mappings, *memory.outline("self")])
        _, low = max((above[0] - below[1], below[1]) for below, above in pairwise(used))
        self.start = _round_up(low + 64 * _MARGIN, HUGE_PAGE)  # A heap may lie just below, and has to grow.
        self.scratch = self.start, self.start + _SCRATCH_BYTES
        _map(self.start, _SCRATCH_BYTES)
        abi.memory_at(self.start, len(LOOP))[:] = LOOP
        abi.call(SYS.mprotect, self.start, PAGE, PROT.READ | PROT.EXEC)
        self.kernel_mappings = self.scratch[1]
        """Room for the vDSO and its data, on their way from one address to another."""
        at = self.kernel_mappings + HUGE_PAGE
        for stream, start, end, pages in regions:
            if (
                end - start >= HUGE_PAGE
            ):  # Huge pages stay whole only if they move by a multiple of their size.
                at = _round_up(at, HUGE_PAGE) + start % HUGE_PAGE
            _map(at, end - start)
            self.addresses[stream, start] = at
            self._present.setdefault(stream, []).extend(
                (first, last, at + first - start) for first, last in pages
            )
            at += end - start + PAGE
        self.end = at

    def _load_chain(self, directory: str) -> None:
        names = [self.file.name]
        parent = self.file.parent
        while parent:
            if parent in names:
                raise Refusal(archive.DAMAGED)
            names.append(parent)
            file = archive.File(directory, parent)
            parent = file.parent
            os.close(file.fd)
        large = [region for region in self._regions() if region[2] - region[1] >= HUGE_PAGE]
        for stream, start, end, pages in large:
            _prefer_huge_pages(self.addresses[stream, start], start, end, pages)
        for name in reversed(names):
            file = archive.File(directory, name)
            try:
                self._load(file)
            finally:
                os.close(file.fd)
            self.chain_bytes += file.size
        self.depth = len(names) - 1
        for stream, start, end, _ in large:
            _advise(self.addresses[stream, start], end - start, MADV.NOHUGEPAGE)

    def _load(self, file: archive.File) -> None:
        """Later files overwrite these pages, and some are no longer present at all."""
        for run in file.runs():
            stream, start, size, _, _ = run
            present, end = self._present.get(stream, []), start + size
            index = max(bisect_right(present, start, key=lambda each: each[0]) - 1, 0)
            if present and present[index][0] <= start and end <= present[index][1]:
                first, _, parked = present[index]
                file.read(run, abi.memory_at(parked + start - first, size))
                continue
            content = None
            while index < len(present) and present[index][0] < end:
                first, last, parked = present[index]
                low, high = max(first, start), min(last, end)
                if low < high:
                    if content is None:
                        file.read(run, content := memoryview(bytearray(size)))
                    abi.memory_at(parked + low - first, high - low)[:] = content[low - start : high - start]
                index += 1

    def unmap(self) -> None:
        abi.call(SYS.munmap, self.start, self.end - self.start)


def _map(address: int, size: int) -> None:
    abi.call(SYS.mmap, address, size, PROT.READ_WRITE, MAP.FRESH | MAP.FIXED_NOREPLACE, -1, 0)


def _advise(address: int, size: int, advice: int) -> None:
    try:
        abi.call(SYS.madvise, address, size, advice)
    except OSError:  # This kernel has no huge pages.
        return


def _prefer_huge_pages(parked: int, start: int, end: int, pages: Ranges) -> None:
    """Forking memory in huge pages copies 512 times fewer entries. Only stretches that are wholly present get them."""
    _advise(parked, end - start, MADV.NOHUGEPAGE)
    # The advice splits the mapping. Its parts join again only if it has been written to before.
    abi.memory_at(parked + pages[0][0] - start, 1)[0] = 0
    for first, last in pages:
        low, high = _round_up(first, HUGE_PAGE), last // HUGE_PAGE * HUGE_PAGE
        if low < high:
            _advise(parked + low - start, high - low, MADV.HUGEPAGE)
