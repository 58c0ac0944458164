"""Numbered locks between processes, which the kernel frees when their holder dies. All share one descriptor."""

from __future__ import annotations

import fcntl
import os
import struct
import sys

_DARWIN = sys.platform == "darwin"
_SET, _GET = getattr(fcntl, "F_OFD_SETLK", 90), getattr(fcntl, "F_OFD_GETLK", 92)
_FLOCK = struct.Struct("qqihh" if _DARWIN else "hhqqi4x")


class Locks:
    """Each lock is one byte of a file. Two of these objects exclude each other, even in one process."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd: int | None = None

    def _control(self, command: int, kind: int, number: int) -> int:
        if self._fd is None:
            self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        fields = (number, 1, 0, kind, os.SEEK_SET) if _DARWIN else (kind, os.SEEK_SET, number, 1, 0)
        return int(_FLOCK.unpack(fcntl.fcntl(self._fd, command, _FLOCK.pack(*fields)))[3 if _DARWIN else 0])

    def take(self, number: int, *, shared: bool = False) -> bool:
        try:
            self._control(_SET, fcntl.F_RDLCK if shared else fcntl.F_WRLCK, number)
        except (BlockingIOError, PermissionError):
            if self._fd is None:
                raise
            return False
        return True

    def release(self, number: int) -> None:
        self._control(_SET, fcntl.F_UNLCK, number)

    def held_elsewhere(self, number: int) -> bool:
        return self._control(_GET, fcntl.F_WRLCK, number) != fcntl.F_UNLCK

    def close(self) -> None:
        if self._fd is not None:
            os.close(self._fd)
            self._fd = None
