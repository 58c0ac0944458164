"""Telling SQLite the new inode numbers of its open databases.

A fork's overlay gives every file another device and inode. SQLite remembers that pair, to tell whether two
connections in one process have the same file: with the old pair, a later connection would not be excluded by the
earlier ones, and commits would be lost. So the 16 bytes of the pair are replaced wherever the memory holds them.
"""

from __future__ import annotations

import ctypes
import os
import stat

from shepherd.sandbox.checkpoint import abi
from shepherd.sandbox.checkpoint.abi import SYS

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

    from shepherd.sandbox.checkpoint.records import Checkpoint
    from shepherd.sandbox.checkpoint.tracee import Tracee

_HEADER = b"SQLite format 3\0"
_wmemchr = ctypes.CDLL(None)["wmemchr"]
"""Finds an aligned 32-bit word. `memmem` is twenty times slower on memory that is mostly zeros."""
_wmemchr.argtypes = (ctypes.c_void_p, ctypes.c_uint32, ctypes.c_size_t)
_wmemchr.restype = ctypes.c_void_p


def _pair(status: os.stat_result) -> bytes:
    return status.st_dev.to_bytes(8, "little") + status.st_ino.to_bytes(8, "little")


def identity(fd: int, status: os.stat_result, flags: int) -> str:
    """The pair of an open file that is a database, or that is empty and could become one. Else empty."""
    mode = flags & os.O_ACCMODE
    if (
        not stat.S_ISREG(status.st_mode)
        or mode == os.O_WRONLY
        or flags & (os.O_PATH | os.O_DIRECT | os.O_APPEND)
    ):
        return ""
    is_database = os.pread(fd, len(_HEADER), 0) == _HEADER if status.st_size else mode == os.O_RDWR
    return _pair(status).hex() if is_database else ""


def find_uses(
    checkpoint: Checkpoint, present: dict[str, list[tuple[int, int, int]]]
) -> dict[str, list[tuple[int, int]]]:
    """By process, each address that holds the pair of one of its files, with that file's index."""
    uses: dict[str, list[tuple[int, int]]] = {}
    for pid, descriptors in checkpoint["descriptors"].items():
        pairs = {checkpoint["files"][each["file"]].get("sqlite"): each["file"] for each in descriptors}
        needles = [(bytes.fromhex(pair), index) for pair, index in pairs.items() if pair]
        for start, end, parked in present.get(pid, []) if needles else ():
            for needle, index in needles:
                for found in _occurrences(needle, parked, parked + end - start):
                    uses.setdefault(pid, []).append((start + found - parked, index))
    return uses


def _occurrences(pair: bytes, start: int, end: int) -> Iterator[int]:
    """The addresses in this range that hold the pair. It is found by the lower half of its inode."""
    word, at = int.from_bytes(pair[8:12], "little"), start + 8
    while inode := _wmemchr(at, word, (end - at) // 4):
        if inode % 8 == 0 and inode + 8 <= end and ctypes.string_at(inode - 8, 16) == pair:
            yield inode - 8
        at = inode + 4


def update(leader: Tracee, address: int, fd: int) -> None:
    leader.copy(SYS.process_vm_writev, address, abi.buffer(_pair(os.fstat(fd))))
