"""Reading what a command left into a tree: an overlay's upper directory, or a whole directory."""

from __future__ import annotations

import os
import stat
from collections.abc import Collection
from typing import Any, NamedTuple

from msgspec.structs import replace

from shepherd.trace.directory.scan import OPEN_DIR, Progress, Scanner, Stamp, check_depth, stamp
from shepherd.trace.images import Account
from shepherd.trace.storage.trees import EMPTY, Entry, Trees, as_dir

_BLOCK, _WEIGHT_BYTES = 4096, 1 << 16
_NEEDED_TO_READ = {stat.S_IFDIR: stat.S_IRUSR | stat.S_IXUSR, stat.S_IFREG: stat.S_IRUSR}


StatCache = dict[Any, Any]
"""What a capture learned: entries and listings by their `Stamp`, and each directory's changes and result by path."""


class Cost(NamedTuple):
    weight: int = 0
    """Roughly what writing some files again would take, in small files."""
    size: int = _BLOCK
    """The bytes that the files take on disk."""

    def plus(self, entry: Entry | None) -> Cost:
        if entry and entry.is_dir:
            return Cost(self.weight, self.size + _BLOCK)
        size = entry.size if entry and entry.is_file else 0
        blocks = (size + _BLOCK - 1) // _BLOCK
        return Cost(self.weight + 1 + size // _WEIGHT_BYTES, self.size + blocks * _BLOCK)


class Captured(NamedTuple):
    root: Entry
    skipped: list[str]
    linked: list[str]
    """The paths that are still hard links on disk, although the tree holds each as a file of its own."""


class Capture(Scanner):
    """One reading of a directory into a tree.

    Pass `seen` as the `stat_cache` of the next capture of the same directory, which then skips what did not change.
    A file that is mapped writable changes without a new timestamp, so files with the `mapped` names (all files, if
    that is None) are never cached.

    With `whole`, the directory is a full copy and not an upper directory, so a name that is absent was deleted.
    `untouched` paths are not read. With a `single_user`, the disk knows no owners: old files keep their recorded
    owners, and new files belong to that user.
    """

    def __init__(
        self,
        trees: Trees,
        progress: Progress,
        stat_cache: StatCache | None,
        mapped: Collection[str] | None,
        *,
        whole: bool = False,
        untouched: Collection[str] = (),
        single_user: Account | None = None,
    ) -> None:
        super().__init__(trees, progress, shared=False)
        self.seen: StatCache = {}
        self.linked: list[str] = []
        self.cost = Cost()
        self._stat_cache = stat_cache
        self._mapped = mapped
        self._whole = whole
        self._untouched = untouched
        self._single_user = single_user

    def apply(self, upper: str, base: bytes) -> Entry:
        fd = os.open(upper, OPEN_DIR)
        try:
            with self.trees.objects.batch():
                return self._walk(fd, self.trees.root(base), "", os.listdir(fd))
        finally:
            os.close(fd)

    def _walk(self, fd: int, lower: Entry, prefix: str, names: list[str]) -> Entry:
        check_depth(prefix)
        before = self.trees.entries(lower) if self._whole else {}
        changes: dict[bytes, Entry | None] = {}
        for name in names:
            raw = os.fsencode(name)
            was = before.pop(raw, None)
            if self._untouched and prefix + name in self._untouched:
                continue
            now = self._entry(fd, name, lower, prefix)
            if now and self._single_user:
                now = replace(now, owner=(self.trees.get(lower, raw) or self._single_user).owner)
            if not self._whole:
                self.cost = self.cost.plus(now)
            if now != was or not self._whole:
                changes[raw] = now
        changes.update(dict.fromkeys(before))
        if not changes and prefix:
            return lower
        if self._stat_cache is None or self._whole:
            return self.trees.update(lower, changes)
        # An upper directory that stays mounted holds its earlier changes too, which are in the last result.
        earlier, made = self._stat_cache.get((prefix, lower), ({}, lower))
        new_changes = {name: self.trees.get(lower, name) for name in earlier.keys() - changes.keys()}
        new_changes |= {name: now for name, now in changes.items() if earlier.get(name, False) != now}
        made = self.trees.update(made, new_changes) if new_changes or not prefix else made
        self.seen[prefix, lower] = changes, made
        return made

    def _entry(self, parent: int, name: str, lower: Entry, prefix: str) -> Entry | None:
        status = os.lstat(name, dir_fd=parent)
        mode = status.st_mode
        if stat.S_ISCHR(mode) and status.st_rdev == 0:  # a whiteout
            return None
        needed = _NEEDED_TO_READ.get(stat.S_IFMT(mode), 0)
        if mode & needed == needed or os.geteuid() == 0:
            return self._read(parent, name, status, lower, prefix)
        # The owner may not read this file, but may change its mode. No process runs that could put a link there.
        os.chmod(name, stat.S_IMODE(mode) | needed, dir_fd=parent)
        try:
            entry = self._read(parent, name, status, lower, prefix)
        finally:
            os.chmod(name, stat.S_IMODE(mode), dir_fd=parent)
        return entry and replace(entry, mode=mode)

    def _listing(self, fd: int, seen: Stamp) -> tuple[list[str], bool, Entry]:
        """A directory's names, whether it hides the lower layers, and its own entry without any content."""
        found: tuple[list[str], bool, Entry] | None = (self._stat_cache or {}).get(seen)
        found = found or (os.listdir(fd), not self._whole and _is_opaque(fd), self.directory(fd, EMPTY))
        if self._stat_cache is not None and not self._whole and self.settled(seen):
            self.seen[seen] = found
        return found

    def _read(
        self, parent: int, name: str, status: os.stat_result, lower: Entry, prefix: str
    ) -> Entry | None:
        if stat.S_ISDIR(status.st_mode):
            fd = os.open(name, OPEN_DIR, dir_fd=parent)
            try:
                names, is_opaque, own = self._listing(fd, stamp(status))
                below = EMPTY if is_opaque else as_dir(self.trees.get(lower, os.fsencode(name)))
                content = self._walk(fd, below, f"{prefix}{name}/", names)
                return replace(own, size=content.size, ref=content.ref, tree=content.tree)
            finally:
                os.close(fd)
        seen = stamp(status)
        entry = (self._stat_cache or {}).get(seen) or self.leaf(parent, name, status.st_mode, prefix)
        is_linked = status.st_nlink > 1
        if entry is not None and is_linked:
            self.linked.append(prefix + name)
        steady = self._mapped is not None and name not in self._mapped and not is_linked
        if self._stat_cache is not None and entry is not None and steady and self.settled(seen):
            self.seen[seen] = entry
        return entry


def _is_opaque(fd: int) -> bool:
    return "user.overlay.opaque" in os.listxattr(fd) and os.getxattr(fd, "user.overlay.opaque") == b"y"
