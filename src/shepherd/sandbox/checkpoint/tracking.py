"""Finding the pages that a process has written, by a userfaultfd that write-protects them and PAGEMAP_SCAN."""

from __future__ import annotations

import ctypes
import errno
import os
import struct

from shepherd.sandbox.checkpoint import abi, headroom
from shepherd.sandbox.checkpoint.abi import SYS, words
from shepherd.sandbox.checkpoint.tracee import MayFail

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.checkpoint.records import Ranges

WRITTEN, _FILE, _PRESENT, SWAPPED, _ZERO, GUARD = 1 << 1, 1 << 2, 1 << 3, 1 << 4, 1 << 5, 1 << 8
"""The categories of a page."""
_PAGEMAP_SCAN, _PROTECT_MATCHING = 0xC0606610, 1
_SCAN_SIZE, _WALK_END_OFFSET, _REGIONS = 96, 32, 1024
_UFFDIO_API, _UFFDIO_REGISTER, _API, _MODE_WP = 0xC018AA3F, 0xC020AA00, 0xAA, 2
_FEATURE_WP_UNPOPULATED, _FEATURE_WP_ASYNC = 1 << 13, 1 << 15
_USER_MODE_ONLY = 1

NEW_TRACKER = MayFail((SYS.userfaultfd, os.O_CLOEXEC | _USER_MODE_ONLY))
"""For the process itself to call. Where that is forbidden, every page counts as written."""

_regions = abi.buffer(24 * _REGIONS)


class Tracker:
    """The kernel lifts the protection by itself at a page's first write, so the process never waits for us."""

    def __init__(self, fd: int) -> None:
        self._fd = fd = headroom.set_aside(fd)
        abi.call(
            SYS.ioctl,
            fd,
            _UFFDIO_API,
            abi.buffer(words(_API, _FEATURE_WP_ASYNC | _FEATURE_WP_UNPOPULATED, 0)),
        )

    def watch(self, start: int, end: int) -> bool:
        try:
            abi.call(
                SYS.ioctl, self._fd, _UFFDIO_REGISTER, abi.buffer(words(start, end - start, _MODE_WP, 0))
            )
        except OSError:
            return False
        return True

    def close(self) -> None:
        os.close(self._fd)


class PageMap:
    _reported = WRITTEN | SWAPPED | GUARD

    def __init__(self, pid: int | str) -> None:
        self._fd = os.open(f"/proc/{pid}/pagemap", os.O_RDONLY)

    def close(self) -> None:
        os.close(self._fd)

    def _walk(self, start: int, end: int, flags: int, masks: bytes) -> list[tuple[int, int, int]]:
        """`masks` are the categories to invert, to require, to require one of, and to report."""
        found: list[tuple[int, int, int]] = []
        while start < end:
            head = words(_SCAN_SIZE, flags, start, end, 0, ctypes.addressof(_regions), _REGIONS, 0)
            count = abi.call(SYS.ioctl, self._fd, _PAGEMAP_SCAN, request := abi.buffer(head + masks))
            found += struct.iter_unpack("3Q", memoryview(_regions).cast("B")[: 24 * count])
            (start,) = struct.unpack_from("Q", request, _WALK_END_OFFSET)
        return found

    def scan(self, start: int, end: int, *, protect: bool = False) -> list[tuple[int, int, int]]:
        """The process's own pages, as a start, an end and categories. With `protect`, they then count as unwritten."""
        others, flags = _FILE | _ZERO, _PROTECT_MATCHING if protect else 0
        try:
            return self._walk(start, end, flags, words(others, others, _PRESENT | SWAPPED, PageMap._reported))
        except OSError as error:
            if error.errno != errno.EINVAL or not PageMap._reported & GUARD:
                raise
        PageMap._reported &= ~GUARD  # That category came with Linux 6.15.
        return self.scan(start, end, protect=protect)

    def unprotected(self) -> Ranges:
        """Written pages, and absent ones too. The kernel answers this one question from its page tables alone."""
        return [
            [start, end] for start, end, _ in self._walk(0, abi.USER_END, 0, words(0, WRITTEN, 0, WRITTEN))
        ]


def is_available() -> bool:
    pages = PageMap("self")
    try:
        pages.scan(0, abi.PAGE)
    except OSError:
        return False
    finally:
        pages.close()
    return True
