"""Reading a directory of the host as a root filesystem, or as files for one."""

from __future__ import annotations

import os
import stat
import time
from collections.abc import Collection

from blake3 import blake3
from msgspec.structs import replace

from shepherd.trace.directory.scan import OPEN_DIR, TICK_NS, Progress, Scanner, check_depth, stamp
from shepherd.trace.images import Owner, text_file
from shepherd.trace.storage.location import STORE_NAME
from shepherd.trace.storage.trees import EMPTY, Entry, Trees


def fingerprint(path: str, excluded: Collection[str]) -> str:
    """A digest that changes whenever anything at or under the path does, except stores and `excluded` directories."""
    hasher, newest, todo = blake3(os.fsencode(path)), 0, [path]
    while todo:
        here = todo.pop()
        status = os.lstat(here)
        if stat.S_ISDIR(status.st_mode):  # A directory's times say nothing that its names do not.
            if here in excluded or os.path.basename(here) == STORE_NAME:
                continue
            hasher.update(ascii((here, status.st_mode, status.st_uid, status.st_gid)).encode())
            todo += [f"{here}/{name}" for name in sorted(_names(here))]
        else:
            hasher.update(ascii((here, stamp(status))).encode())
            newest = max(newest, status.st_ctime_ns)
    # Another write within the same tick of the clock would leave no trace, so that tick is waited out.
    time.sleep(min(max(newest + TICK_NS - time.time_ns(), 0), TICK_NS) / 1e9)
    return hasher.hexdigest()


def _names(directory: str) -> list[str]:
    return os.listdir(directory) if os.access(directory, os.R_OK | os.X_OK) else []


class DirectoryReader(Scanner):
    """Reads a directory into a tree, in which the user's own files belong to root.

    What the user may not read is imported empty, and listed in `unreadable`.
    """

    def __init__(self, trees: Trees, progress: Progress | None, excluded: Collection[str] = ()) -> None:
        super().__init__(trees, progress)
        self.unreadable: list[str] = []
        self._excluded = excluded

    def read(self, path: str, parent: int | None = None, name: str = "", prefix: str = "") -> Entry | None:
        """The entry for a path, or None for a device, a socket or an excluded directory."""
        name = name or path
        status = os.lstat(name, dir_fd=parent)
        is_dir = stat.S_ISDIR(status.st_mode)
        bare = Entry(status.st_mode, status.st_mtime_ns, owner=self._owner(status))
        if is_dir and (path in self._excluded or (prefix and name == STORE_NAME)):
            return None
        try:
            if not is_dir:
                return self.leaf(parent, name, status.st_mode, prefix)
            check_depth(prefix)
            fd = os.open(f"{name}/.", OPEN_DIR, dir_fd=parent)
        except PermissionError:
            if parent is None:
                raise
            if status.st_size:
                self.unreadable.append(f"/{prefix[:-1]}")
            return bare if is_dir else replace(bare, ref=text_file(self.trees, b"").ref)
        try:
            entries = {
                os.fsencode(each): self.read(f"{path}/{each}", fd, each, f"{prefix}{each}/")
                for each in os.listdir(fd)
            }
            return self.directory(fd, self.trees.update(EMPTY, entries))
        finally:
            os.close(fd)

    def _owner(self, status: os.stat_result) -> Owner:
        own_uid, own_gid = self._user
        uid = 0 if status.st_uid == own_uid else status.st_uid
        gid = 0 if status.st_gid == own_gid else status.st_gid
        return (uid, gid) if uid or gid else None
