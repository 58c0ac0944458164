"""Whether a file's timestamps can be relied on, given that a write through `mmap` need not change them.

The kernel sets the times only when a clean page of a mapping is first written. Later writes to that page leave no
trace until it has been written to disk, and on tmpfs, which has no disk, even the first may leave none.
"""

from __future__ import annotations

import ctypes
import fcntl
import os
import signal
import sys
import time

_IN_MEMORY = (0x01021994, 0x858458F6, 0x958458F6)
"""The numbers by which statfs(2) names tmpfs, ramfs and hugetlbfs."""
NETWORK_FILESYSTEMS = (0x6969, 0xFF534D42, 0xFE534D42)
"""The numbers for NFS and SMB."""
_WITHOUT_LEASES = (0x794C7630, *NETWORK_FILESYSTEMS)
"""The numbers for overlayfs, whose leases overlook mappings, and for NFS and SMB, which refuse most."""
_WRITEBACK_NS = 60 * 1_000_000_000
"""By default the kernel writes a changed page to disk well within this time."""


class MmapDetector:
    """Tells which files may be written through `mmap`. It caches filesystem types, so use it for only one scan."""

    def __init__(self) -> None:
        self._filesystems: dict[int, int] = {}

    def can_hide_writes(self, fd: int, status: os.stat_result) -> bool:
        """Whether the open file could change from now on and keep its times. Ask before reading it."""
        if status.st_dev not in self._filesystems:
            self._filesystems[status.st_dev] = filesystem_type(fd)
        filesystem = self._filesystems[status.st_dev]
        if filesystem in _IN_MEMORY:
            return True
        if sys.platform == "linux" and filesystem not in _WITHOUT_LEASES:
            try:
                return _is_open_for_writing(fd)
            except OSError:  # Only a file's owner gets a lease.
                pass
        if status.st_ctime_ns > time.time_ns() - _WRITEBACK_NS:
            return True  # Reading it again next time is cheaper than waiting for the disk now.
        try:
            getattr(os, "fdatasync", os.fsync)(fd)  # This makes every page clean.
        except OSError:
            return not os.fstatvfs(fd).f_flag & os.ST_RDONLY
        return False


def filesystem_type(fd: int) -> int:
    """The `f_type` that statfs(2) gives, or zero if it is unknown."""
    statfs = (ctypes.c_ulong * 32)()
    if sys.platform == "linux":
        ctypes.CDLL(None).fstatfs(fd, statfs)
    return int(statfs[0])


def _is_open_for_writing(fd: int) -> bool:
    """The kernel refuses a read lease exactly while a process has the file open or mapped for writing."""
    # A writer that comes during the lease has this process signalled, by default with SIGIO, which would end it.
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGURG)
    try:
        fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_RDLCK)
    except BlockingIOError:
        return True
    fcntl.fcntl(fd, fcntl.F_SETLEASE, fcntl.F_UNLCK)
    return False
