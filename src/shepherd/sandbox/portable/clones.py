"""Copying a file without copying its blocks, on Btrfs, XFS and APFS."""

from __future__ import annotations

import ctypes
import fcntl
import os
import sys
from contextlib import suppress

MIN_BYTES = 1 << 14
"""A file up to this size is written as quickly as it is cloned."""
_FICLONE = 0x40049409


def clone(source: str, parent: int, name: bytes) -> int:
    """Clone `source` as `name` in the directory `parent`. Returns a descriptor of the new file."""
    with open(source, "rb", buffering=0) as original:
        if sys.platform == "darwin":
            if ctypes.CDLL(None, use_errno=True).fclonefileat(original.fileno(), parent, name, 0):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
            return os.open(name, os.O_WRONLY | os.O_NOFOLLOW, dir_fd=parent)
        fd = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
        try:
            fcntl.ioctl(fd, _FICLONE, original.fileno())
        except OSError:
            os.close(fd)
            raise
        return fd


def supported(directory: str) -> bool:
    fd = os.open(directory, os.O_RDONLY)
    try:
        with suppress(OSError):
            probe = os.path.join(directory, "probe")
            with open(probe, "wb") as file:
                file.write(b"probe")
            os.close(clone(probe, fd, b"clone"))
            return True
        return False
    finally:
        os.close(fd)
