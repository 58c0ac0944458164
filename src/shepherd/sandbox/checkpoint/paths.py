"""Opening the paths that a sandbox chose: with no more rights than a command has, and through no link."""

from __future__ import annotations

import os
import stat

from shepherd.sandbox.checkpoint import abi
from shepherd.sandbox.checkpoint.abi import SYS, words
from shepherd.sandbox.checkpoint.credentials import Helper
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.helper.linux import AT_FDCWD

NO_MAGIC_LINKS, NO_LINKS = 0x2, 0x4
DELETED = " (deleted)"


class Paths:
    def __init__(self, helper: Helper) -> None:
        self._helper = helper

    def open(self, path: str, flags: int, *, mode: int = 0, resolve: int = NO_LINKS) -> int:
        if not path.startswith("/"):  # This process's own directory leads to the layers.
            raise Refusal(f"it uses {path}, which is outside the sandbox")
        how = words(flags | os.O_CLOEXEC, mode, resolve)
        try:
            with self._helper:
                return abi.call(SYS.openat2, AT_FDCWD, os.fsencode(path), how, len(how))
        except OSError as error:
            raise OSError(error.errno, error.strerror, f"opening {path}") from None

    def status(self, path: str, resolve: int = NO_LINKS) -> os.stat_result | None:
        try:
            fd = self.open(path, os.O_PATH | os.O_NOFOLLOW, resolve=resolve)
        except (FileNotFoundError, NotADirectoryError):
            return None
        try:
            return os.fstat(fd)
        finally:
            os.close(fd)

    def leads_to(self, path: str, status: os.stat_result) -> bool:
        """/proc marks a deleted file by a suffix that a real name can have too."""
        found = self.status(path)
        if found is None:
            return False
        # An overlay can give a file another inode number when it copies it up.
        return os.path.samestat(found, status) or not path.endswith(DELETED)

    def stamp(self, path: str) -> list[int]:
        """What tells that a file is still the same. A commit keeps sizes and times, but not inodes."""
        return stamp(found) if (found := self.status(path)) else []

    def check(self, path: str, saved: list[int]) -> None:
        if self.stamp(path) != saved:
            raise Refusal(f"{path} has changed since")

    def copy_up(self, path: str) -> None:
        """Put a file in the overlay's upper layer now, so that readers see what later writers do to it."""
        try:
            os.close(self.open(path, os.O_WRONLY))
        except OSError:
            return


def stamp(status: os.stat_result) -> list[int]:
    is_regular = stat.S_ISREG(status.st_mode)
    return [status.st_size, status.st_mtime_ns] if is_regular else [stat.S_IFMT(status.st_mode)]


def set_owner(fd: int, owner: list[int]) -> None:
    """`owner` is as `owner_of` gave it."""
    if owner_of(os.fstat(fd)) != owner:
        os.chown(f"/proc/self/fd/{fd}", owner[0], owner[1])
        os.chmod(f"/proc/self/fd/{fd}", owner[2])


def owner_of(status: os.stat_result) -> list[int]:
    return [status.st_uid, status.st_gid, stat.S_IMODE(status.st_mode)]


def reopen(fd: int, flags: int) -> int:
    """Another open file for an object of this process's own."""
    return os.open(f"/proc/self/fd/{fd}", flags)
