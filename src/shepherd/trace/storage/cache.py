"""A store's cache directory. All in it can be rebuilt, and no step waits for it to reach the disk."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable
from contextlib import suppress
from glob import escape, glob

from shepherd.errors import StorageError
from shepherd.trace.causes import remedy
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.storage.durability import STAT_CACHE, carry_over
from shepherd.trace.storage.location import Location, cache_homes, is_own_directory
from shepherd.trace.storage.objects import digest

_LINK = ".store"
"""Beside a cache that lies apart from its store, the link with this suffix leads to that store."""

Remove = Callable[[str], None]


class Cache:
    """`path` is valid for one boot, user and copy of the store: a power cut or `cp` may have mangled others.

    It starts with what `durability` vouches for in that of the boot before.

    `scratch`, relative to it, is this object's own. Its lock tells others that the owner is still alive.
    """

    def __init__(self, location: Location) -> None:
        root = location.cache
        try:
            owner = os.path.join(root, _short(f"{os.geteuid()} {os.stat(location.store).st_ino}"))
            self.path = owner + _short(boot_id())
            self.scratch = f"run/{os.urandom(4).hex()}"
            if root != location.inner_cache:
                with suppress(FileExistsError):
                    os.symlink(location.store, root + _LINK)
                remove_cache(location.inner_cache)
            os.makedirs(root, 0o700, exist_ok=True)
            guard = lock_directory(root, fcntl.LOCK_EX)
            try:
                if not os.path.exists(self.path):
                    _start(self.path, earlier=glob(f"{escape(owner)}*"))
                os.makedirs(os.path.join(self.path, "run"), exist_ok=True)
                os.mkdir(os.path.join(self.path, self.scratch))
                self._lock = lock_directory(os.path.join(self.path, self.scratch), fcntl.LOCK_EX)
                self._share = lock_directory(self.path, fcntl.LOCK_SH)
            finally:
                os.close(guard)
            sweep(self.path)
            remove_abandoned()
        except OSError as error:
            raise StorageError(f"Cannot use {root}: {error}.", hint=remedy(error)) from error

    def close(self) -> None:
        with suppress(OSError):  # The next to open the cache tries again.
            remove_tree(os.path.join(self.path, self.scratch))
        os.close(self._lock)
        os.close(self._share)


def _short(text: str) -> str:
    return digest(text.encode()).hex()[:8]


def _start(cache: str, earlier: list[str]) -> None:
    os.mkdir(cache)
    for old in earlier[:1]:
        with suppress(OSError):
            os.close(lock_directory(old, fcntl.LOCK_EX | fcntl.LOCK_NB))
            carry_over(old, cache)


def sweep(cache: str) -> None:
    """Remove the scratch directories of dead processes, and the caches of other boots."""
    root = os.path.dirname(cache)
    guard = lock_directory(root, fcntl.LOCK_EX)
    try:
        remove_unused(os.path.join(cache, "run"))
        remove_unused(root)
    finally:
        os.close(guard)


def remove_cache(root: str, remove: Remove = remove_tree) -> None:
    """Remove the parts of a cache that are not in use. Failures are ignored."""
    with suppress(OSError):
        guard = lock_directory(root, fcntl.LOCK_EX)
        try:
            remove_unused(root, remove)
            os.rmdir(root)
        finally:
            os.close(guard)


def remove_abandoned(remove: Remove = remove_tree) -> None:
    """Remove the caches whose stores are gone."""
    for home in filter(is_own_directory, cache_homes()):
        for link in glob(f"{escape(home)}/*{_LINK}"):
            if not os.path.exists(link):
                root = link.removesuffix(_LINK)
                remove_cache(root, remove)
                if not os.path.exists(root):
                    with suppress(OSError):
                        os.unlink(link)


def forget_imports(location: Location) -> None:
    """Make the next import read every file, and so store anew whatever object of theirs is damaged."""
    for path in (
        each for depth in ("*", "*/*") for each in glob(f"{escape(location.cache)}/{depth}/{STAT_CACHE}*")
    ):
        if "." not in os.path.basename(path):  # One with a suffix is still being written.
            with suppress(FileNotFoundError):
                os.unlink(path)


def boot_id() -> str:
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


def remove_unused(parent: str, remove: Remove = remove_tree) -> None:
    for name in os.listdir(parent):
        path = os.path.join(parent, name)
        with suppress(OSError):
            os.close(lock_directory(path, fcntl.LOCK_EX | fcntl.LOCK_NB))
            remove(path)
