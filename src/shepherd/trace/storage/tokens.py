"""The token that names a project's store. It belongs to the project's directory, and is no file in it."""

from __future__ import annotations

import fcntl
import os
import re
import struct
import sys
from contextlib import suppress

from blake3 import blake3

ATTRIBUTE = "user.shepherd.store"
_TOKEN_BYTES = 8
_FS_IOC_GETVERSION = 0x80087601
_AT_EMPTY_PATH, _STATX_BTIME = 0x1000, 0x800


def is_token(text: str) -> bool:
    return re.fullmatch(r"[0-9a-f]{16}", text) is not None


def random_token() -> str:
    return os.urandom(_TOKEN_BYTES).hex()


def written_token(directory: str) -> str | None:
    """The token in the directory's extended attribute, which `mv` and `cp -a` carry along."""
    try:
        token = os.getxattr(directory, ATTRIBUTE).decode("ascii", "replace")
    except (OSError, AttributeError):
        return None
    return token if is_token(token) else None


def write_token(directory: str, token: str) -> bool:
    """Mark the directory. Returns False if it is read-only, or if its filesystem has no extended attributes."""
    try:
        os.setxattr(directory, ATTRIBUTE, token.encode())
    except (OSError, AttributeError):
        return False
    with suppress(OSError):
        fd = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(fd)
        finally:
            os.close(fd)
    return True


def derived_token(directory: str) -> str | None:
    """The token for a directory that cannot be given one. None if there is no such directory.

    Inode numbers are used again, so the token also covers what tells one use of the number from the next.
    Where the filesystem keeps no such thing, the path has to do.
    """
    try:
        fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    except OSError:
        return None
    try:
        identity = (os.fstat(fd).st_ino, _generation(fd) or _birth_time(fd) or directory)
    finally:
        os.close(fd)
    return blake3(ascii(identity).encode()).hexdigest(_TOKEN_BYTES)


def _generation(fd: int) -> int:
    try:
        return int.from_bytes(fcntl.ioctl(fd, _FS_IOC_GETVERSION, bytes(8)))
    except OSError:
        return 0


def _birth_time(fd: int) -> float:
    if sys.platform != "linux":
        return getattr(os.fstat(fd), "st_birthtime", 0)
    import ctypes  # Python has no statx, and most filesystems never get here.

    statx = getattr(ctypes.CDLL(None), "statx", None)
    result = ctypes.create_string_buffer(256)
    if statx is None or statx(fd, b"", _AT_EMPTY_PATH, _STATX_BTIME, result) != 0:
        return 0
    mask, seconds, nanoseconds = struct.unpack_from("=I76xqI", result)
    return int(seconds * 10**9 + nanoseconds) if mask & _STATX_BTIME else 0
