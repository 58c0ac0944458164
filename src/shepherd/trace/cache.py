"""The store's cache directory. All in it can be rebuilt, and none of it is ever forced to disk."""

from __future__ import annotations

import fcntl
import os
from contextlib import suppress

from shepherd.errors import StorageError
from shepherd.trace.causes import remedy
from shepherd.trace.checkout import remove_tree
from shepherd.trace.location import Location
from shepherd.trace.objects import digest

STAT_CACHE = "stat-"
"""How the names of the files begin in which imports note what they have read."""


class Cache:
    """`path` is valid for one boot, user and copy of the store: a power cut or `cp` may have mangled others.

    `scratch`, relative to it, is this object's own. Its lock tells others that the owner is still alive.
    """

    def __init__(self, location: Location) -> None:
        root = location.cache
        try:
            identity = f"{_boot()} {os.geteuid()} {os.stat(location.store).st_ino}"
            self.path = os.path.join(root, digest(identity.encode()).hex()[:12])
            self.scratch = f"run/{os.urandom(4).hex()}"
            os.makedirs(os.path.join(self.path, "run"), exist_ok=True)
            guard = lock_directory(root, fcntl.LOCK_EX)
            try:
                os.mkdir(os.path.join(self.path, self.scratch))
                self._lock = lock_directory(os.path.join(self.path, self.scratch), fcntl.LOCK_EX)
                self._share = lock_directory(self.path, fcntl.LOCK_SH)
            finally:
                os.close(guard)
            sweep(self.path)
        except OSError as error:
            raise StorageError(f"Cannot use {root}: {error}. {remedy(error)}") from error

    def close(self) -> None:
        with suppress(OSError):  # The next to open the cache tries again.
            remove_tree(os.path.join(self.path, self.scratch))
        os.close(self._lock)
        os.close(self._share)


def sweep(cache: str) -> None:
    """Remove the scratch directories of the dead, and the caches of other boots."""
    guard = lock_directory(root := os.path.dirname(cache), fcntl.LOCK_EX)
    try:
        remove_unused(os.path.join(cache, "run"))
        remove_unused(root)
    finally:
        os.close(guard)


def _boot() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read()
    except FileNotFoundError:
        return str(os.stat("/dev").st_ino) + str(getattr(os.stat("/dev"), "st_birthtime", ""))


def lock_directory(directory: str, operation: int) -> int:
    fd = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(fd, operation)
    except OSError:
        os.close(fd)
        raise
    return fd


def remove_unused(parent: str) -> None:
    for name in os.listdir(parent):
        with suppress(OSError):
            os.close(lock_directory(path := os.path.join(parent, name), fcntl.LOCK_EX | fcntl.LOCK_NB))
            remove_tree(path)
