"""Reading an overlay's upper directory into a tree, at the cost of what changed."""

from __future__ import annotations

import errno
import os
import stat

from msgspec.structs import replace

from shepherd.sandbox.overlay.layers import weigh
from shepherd.trace.scan import OPEN_DIR, Progress, Scanner, Stamp, stamp
from shepherd.trace.trees import EMPTY, Entry, Trees, as_dir


class Capture(Scanner):
    """`seen` spares the next capture of the same upper directory the files that did not change."""

    def __init__(self, trees: Trees, progress: Progress, known: dict[Stamp, Entry] | None) -> None:
        super().__init__(trees, progress)
        self.seen: dict[Stamp, Entry] = {}
        self.weight = 0
        self._known = known

    def apply(self, upper: str, base: bytes) -> Entry:
        fd = os.open(upper, OPEN_DIR)
        try:
            return self._walk(fd, self.trees.root(base), "")
        finally:
            os.close(fd)

    def _walk(self, fd: int, lower: Entry, prefix: str) -> Entry:
        changes: dict[bytes, Entry | None] = {}
        for name in os.listdir(fd):
            raw = os.fsencode(name)
            try:
                changes[raw] = self._entry(fd, name, lower, prefix)
            except FileNotFoundError:  # A background process removed it just now.
                changes[raw] = None
        return self.trees.update(lower, changes)

    def _entry(self, parent: int, name: str, lower: Entry, prefix: str) -> Entry | None:
        status = os.lstat(name, dir_fd=parent)
        mode = status.st_mode
        if stat.S_ISCHR(mode) and status.st_rdev == 0:  # a whiteout
            self.weight += 1
            return None
        needed = 0o500 if stat.S_ISDIR(mode) else 0o400 if stat.S_ISREG(mode) else 0
        if mode & needed == needed or os.geteuid() == 0:
            return self._read(parent, name, status, lower, prefix)
        # Its owner may not read it, but may change that. The handle pins the file, so no link is followed.
        handle = os.open(name, os.O_PATH | os.O_NOFOLLOW, dir_fd=parent)
        try:
            if not os.path.samestat(os.fstat(handle), status):
                raise OSError(errno.ESTALE, "it was replaced while being read", name)
            os.chmod(f"/proc/self/fd/{handle}", stat.S_IMODE(mode) | needed)
            try:
                entry = self._read(parent, name, status, lower, prefix)
            finally:
                os.chmod(f"/proc/self/fd/{handle}", stat.S_IMODE(mode))
            return entry and replace(entry, mode=mode)
        finally:
            os.close(handle)

    def _read(
        self, parent: int, name: str, status: os.stat_result, lower: Entry, prefix: str
    ) -> Entry | None:
        if stat.S_ISDIR(status.st_mode):
            fd = os.open(name, OPEN_DIR, dir_fd=parent)
            try:
                below = EMPTY if _is_opaque(fd) else as_dir(self.trees.get(lower, os.fsencode(name)))
                return self.directory(fd, self._walk(fd, below, f"{prefix}{name}/"))
            finally:
                os.close(fd)
        seen = stamp(status)
        entry = (self._known or {}).get(seen) or self.leaf(parent, name, status.st_mode, prefix)
        if self._known is not None and entry is not None and self.settled(seen):
            self.seen[seen] = entry
        self.weight += weigh(entry)
        return entry


def _is_opaque(fd: int) -> bool:
    return "user.overlay.opaque" in os.listxattr(fd) and os.getxattr(fd, "user.overlay.opaque") == b"y"
