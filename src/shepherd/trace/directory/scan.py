"""Reading single files and directories from disk into entries, without following links."""

from __future__ import annotations

import errno
import os
import stat
import time
from collections.abc import Callable, Iterable
from operator import attrgetter
from typing import Protocol

from shepherd.trace.directory.mappings import MmapDetector
from shepherd.trace.storage.objects import CHUNK, digest, put_stream
from shepherd.trace.storage.trees import Entry, Trees

Progress = Callable[[str, int], None]
"""A callback that takes the name of the stage under way, and how many files are done."""

Stamp = tuple[int, int, int, int, int]
"""The fields of a file's status by which a stat cache tells that the file is unchanged. See `stamp`."""

OPEN_DIR = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW
OPEN_FILE = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
MAX_DEPTH = 200
TICK_NS = 20_000_000
_SECOND_NS = 1_000_000_000
_BOOKKEEPING = ("user.overlay.", "user.shepherd.")
"""Extended attributes with which overlayfs and Shepherd mark a file. They are no part of its content."""


stamp: Callable[[os.stat_result], Stamp] = attrgetter(
    "st_ctime_ns", "st_mtime_ns", "st_size", "st_ino", "st_mode"
)
"""A value that changes whenever the file does: a program can put `mtime` back, but not `ctime`."""


def stamps_of(directory: int, names: Iterable[bytes]) -> list[Stamp]:
    lstat = os.lstat
    return [stamp(lstat(name, dir_fd=directory)) for name in names]


def check_depth(prefix: str) -> None:
    if prefix.count("/") > MAX_DEPTH:
        raise OSError(errno.ELOOP, f"directories are nested more than {MAX_DEPTH} deep", prefix[:60])


def _read(fd: int, count: int, expected: int) -> bytes:
    """`count` bytes, or all that are left. Asking for little more than expected saves a large allocation."""
    data = os.read(fd, min(count, expected + 1))
    while len(data) < count and len(data) != expected and (more := os.read(fd, count - len(data))):
        data += more
    return data


class Mirror(Protocol):
    """Makes a copy of a directory as it is read. Paths start at its top, whose own is empty."""

    def begin_directory(self, path: str) -> None: ...

    def write(self, path: str, offset: int, data: bytes) -> None:
        """A piece of a file. Each file has one at offset 0."""

    def finish(self, path: str, entry: Entry) -> None:
        """All of a file, link, FIFO or directory has been read."""

    def abandon(self) -> None:
        """The copy cannot be completed."""


class Scanner:
    """One pass over some files. `skipped` collects what a tree cannot hold, with the reason."""

    def __init__(
        self, trees: Trees, progress: Progress | None = None, *, store: bool = True, shared: bool = True
    ) -> None:
        """Without `store`, contents are only hashed. `shared` says that unknown processes may have the files mapped."""
        self.trees = trees
        self._put = trees.objects.put if store else digest
        self.skipped: list[str] = []
        self.files_read = 0
        self.mirror: Mirror | None = None
        self._progress = progress
        self._started = time.time_ns()
        self._user = (os.geteuid(), os.getegid())
        self._mappings = MmapDetector() if shared else None
        self._unreliable: set[Stamp] = set()

    def restart_clock(self) -> None:
        self._started = time.time_ns()

    def settled(self, seen: Stamp) -> bool:
        """Whether any later write must change this stamp, of a file that has been read.

        A write within the same clock tick would not, nor would one through a mapping.
        """
        tick = TICK_NS if seen[0] % _SECOND_NS else 2 * _SECOND_NS
        return seen[0] < self._started - tick and seen not in self._unreliable

    def leaf(
        self, parent: int | None, name: str, mode: int, prefix: str, before: Entry | None = None
    ) -> Entry | None:
        """The entry for anything but a directory. What it shares with its earlier version is not stored again."""
        if stat.S_ISREG(mode):
            return self._file(parent, name, prefix, before if before and before.is_file else None)
        if stat.S_ISLNK(mode) or stat.S_ISFIFO(mode):
            status = os.stat(name, dir_fd=parent, follow_symlinks=False)
            target = os.readlink(os.fsencode(name), dir_fd=parent) if stat.S_ISLNK(mode) else b""
            return Entry(mode, status.st_mtime_ns, len(target), target, owner=self._owner(status))
        self.skipped.append(f"{prefix}{name} ({'socket' if stat.S_ISSOCK(mode) else 'device'})")
        return None

    def _putter(self, before: Entry | None) -> Callable[[bytes], bytes]:
        if before is None or before.size <= CHUNK:
            return self._put
        stored = set(self.trees.objects.piece_ids(before.ref))
        return lambda piece: key if (key := digest(piece)) in stored else self._put(piece)

    def _file(self, parent: int | None, name: str, prefix: str, before: Entry | None) -> Entry:
        fd = os.open(name, OPEN_FILE, dir_fd=parent)
        try:
            status = os.fstat(fd)
            if not stat.S_ISREG(status.st_mode):
                raise OSError(errno.ESTALE, "it was replaced while being read", name)
            if self._mappings and self._mappings.can_hide_writes(fd, status):
                self._unreliable.add(stamp(status))
            offset = 0

            def read(count: int) -> bytes:
                nonlocal offset
                data = _read(fd, count, status.st_size)
                if self.mirror and (data or not offset):
                    self.mirror.write(prefix + name, offset, data)
                offset += len(data)
                return data

            ref, size = put_stream(self._putter(before), read)
            xattrs = _xattrs(fd)
        finally:
            os.close(fd)
        self.files_read += 1
        if self._progress and self.files_read % 64 == 0:
            self._progress("Importing files", self.files_read)
        return Entry(status.st_mode, status.st_mtime_ns, size, ref, b"", self._owner(status), xattrs)

    def directory(self, fd: int, content: Entry) -> Entry:
        """The entry for an open directory that holds what `content` does."""
        status = os.fstat(fd)
        owner = self._owner(status)
        return Entry(
            status.st_mode, status.st_mtime_ns, content.size, content.ref, content.tree, owner, _xattrs(fd)
        )

    def _owner(self, status: os.stat_result) -> tuple[int, int] | None:
        # Only root can give a file to someone else, so for other users every file is their own.
        owner = (status.st_uid, status.st_gid)
        return owner if self._user[0] == 0 and owner != self._user else None


def xattr_names(fd: int) -> list[str]:
    try:
        return os.listxattr(fd) if hasattr(os, "listxattr") else []
    except OSError as error:
        if error.errno != errno.ENOTSUP:
            raise
        return []


def _xattrs(fd: int) -> tuple[tuple[bytes, bytes], ...]:
    names = xattr_names(fd)
    if not names:
        return ()
    kept = (name for name in names if name.startswith("user.") and not name.startswith(_BOOKKEEPING))
    return tuple(sorted((os.fsencode(name), os.getxattr(fd, name)) for name in kept))
