"""Loading a checkpoint's pages into this process's own memory, from where every fork of it can take them.

Mapping the file privately would need no loading, but a page that a program gives back with MADV_DONTNEED would then
return with its old content in place of zeros. Anonymous memory behaves as it did, and forks share it all the same.
"""

from __future__ import annotations

import os
from bisect import bisect_right
from collections import deque
from itertools import groupby, pairwise

from shepherd.sandbox.checkpoint import abi, archive, memory, ranges, sqlite
from shepherd.sandbox.checkpoint.abi import HUGE_PAGE, MADV, MAP, PAGE, PROT, SYS
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.checkpoint.tracee import LOOP

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from shepherd.sandbox.checkpoint.archive import Frame
    from shepherd.sandbox.checkpoint.records import Checkpoint, Ranges

    Region = tuple[str, int, int, Ranges]
    """A mapping or blob that has pages: its stream, its start, its end, and those pages."""

_SCRATCH_BYTES = 64 << 20
_MARGIN = 1 << 30


def _round_up(address: int, unit: int) -> int:
    return -(-address // unit) * unit


class Parked:
    """A loaded checkpoint. Its memory, from `start` to `end`, lies where none of its processes has a mapping."""

    def __init__(self, directory: str, name: str, host: str, base: Parked | None) -> None:
        """`base` is what this process has loaded already. If that is an earlier file of the chain, it is built on."""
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
        self._regions = _regions_of(self.checkpoint)
        self._lay_out()
        names = archive.chain(directory, self.file.name, until=[base.file.name] if base else [])
        earlier = base if base and base.file.name == names[-1] else None
        self.depth: int = len(names) - 1 + (earlier.depth if earlier else 0)
        self.chain_bytes: int = earlier.chain_bytes if earlier else 0
        fresh = [region for region in self._regions if not (earlier and self._take_over(region, earlier))]
        large = [region for region in fresh if region[2] - region[1] >= HUGE_PAGE]
        for stream, start, end, pages in large:
            _prefer_huge_pages(self.addresses[stream, start], start, end, pages)
        for region in fresh if earlier else ():
            assert earlier is not None
            self._copy(region, earlier)
        self._load(directory, names[:-1] if earlier else names)
        for stream, start, end, _ in large:
            _advise(self.addresses[stream, start], end - start, MADV.NOHUGEPAGE)
        if base is not None:
            base.unload()
        self.inode_uses = sqlite.find_uses(self.checkpoint, self._present)

    def _lay_out(self) -> None:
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
        for stream, start, end, pages in self._regions:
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
        self._memory = abi.memory_at(self.start, self.end - self.start)

    def _take_over(self, region: Region, earlier: Parked) -> bool:
        """Move the region's pages here, if one of `earlier` holds them all. They stay shared with its forks."""
        stream, start, end, pages = region
        for other_stream, first, last, old_pages in earlier._regions:
            if other_stream == stream and first <= start and end <= last:
                source, target = (
                    earlier.addresses[stream, first] + start - first,
                    self.addresses[stream, start],
                )
                abi.call(SYS.mremap, source, end - start, end - start, MAP.REMAP_TO, target)
                outside = [[first, start], [end, last]]
                for low, high in ranges.subtract(old_pages, ranges.union([*pages, *outside])):
                    if low % PAGE == 0:  # The end of a blob need not be, and is never read.
                        abi.call(SYS.madvise, target + low - start, high - low, MADV.DONTNEED)
                return True
        return False

    def _overlaps(self, stream: str, start: int, end: int) -> Iterator[tuple[int, memoryview]]:
        """The present parts of a range: the address of each, and its parked memory."""
        present = self._present.get(stream, [])
        index = max(bisect_right(present, (start + 1,)) - 1, 0)
        while index < len(present) and present[index][0] < end:
            first, last, parked = present[index]
            low, high = max(first, start), min(last, end)
            if low < high:
                offset = parked - self.start - first
                yield low, self._memory[offset + low : offset + high]
            index += 1

    def _copy(self, region: Region, earlier: Parked) -> None:
        stream, start, _, pages = region
        for first, last in pages:
            for address, content in earlier._overlaps(stream, first, last):
                abi.memory_at(self.addresses[stream, start] + address - start, len(content))[:] = content

    def _load(self, directory: str, names: list[str]) -> None:
        """The files come newest first, so a frame whose pages are all out of date is never read."""
        loaded: dict[str, Ranges] = {}
        buffers = [memoryview(bytearray(archive.FRAME_BYTES)) for _ in range(2)]
        for name in names:
            file = archive.File(directory, name)
            try:
                for stream, group in groupby(file.frames(), key=lambda frame: frame[0]):
                    frames = list(group)
                    pages = [each for frame in frames for each in frame[1]]
                    current = deque(ranges.subtract(pages, loaded.get(stream, [])))
                    for frame in frames:
                        self._load_frame(file, frame, current, *buffers)
                    loaded[stream] = ranges.union([*loaded.get(stream, []), *pages])
            finally:
                os.close(file.fd)

    def _load_frame(
        self,
        file: archive.File,
        frame: Frame,
        current: deque[list[int]],
        content: memoryview,
        compressed: memoryview,
    ) -> None:
        """`current` has the file's pages that no newer file has. The frame's are taken from its front."""
        parts: list[tuple[int, memoryview]] = []  # Their offsets in the frame, and their places.
        size = 0
        for start, end in frame[1]:
            while current and current[0][0] < end:
                parts += [
                    (size + at - start, space) for at, space in self._overlaps(frame[0], *current.popleft())
                ]
            size += end - start
        self.chain_bytes += size
        if parts and len(parts[0][1]) == size:
            file.read(frame, parts[0][1], compressed)
        elif parts:
            file.read(frame, content[:size], compressed)
            for offset, space in parts:
                space[:] = content[offset : offset + len(space)]

    def unload(self) -> None:
        os.close(self.file.fd)
        abi.call(SYS.munmap, self.start, self.end - self.start)


def _regions_of(checkpoint: Checkpoint) -> list[Region]:
    regions = [
        (pid, mapping["start"], mapping["end"], mapping["pages"])
        for pid, process in checkpoint["processes"].items()
        for mapping in process["mappings"]
    ]
    regions += [
        (key, 0, _round_up(blob["size"], PAGE), blob["pages"]) for key, blob in checkpoint["blobs"].items()
    ]
    return [region for region in regions if region[3]]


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
