"""Reading what a command left into a tree: an overlay's upper directory, or a whole directory."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from shepherd.sandbox.helper.messages import Changes
from shepherd.sandbox.stat_cache import Listing, StatCache
from shepherd.trace.directory.scan import OPEN_DIR, Progress, Scanner, check_depth, stamp, stamps_of
from shepherd.trace.images import Account
from shepherd.trace.storage.objects import digest
from shepherd.trace.storage.trees import EMPTY, Entry, Trees, as_dir

_NEEDED_TO_READ = {stat.S_IFDIR: stat.S_IRUSR | stat.S_IXUSR, stat.S_IFREG: stat.S_IRUSR}


class Captured(NamedTuple):
    root: Entry
    skipped: list[str]
    linked: list[str]
    """The paths that are still hard links on disk, although the tree holds each as a file of its own."""


class Capture(Scanner):
    """One reading of a directory into a tree, while no process that could write to it is running.

    A file that is mapped writable changes without a new timestamp, so the stat cache does not vouch for files with
    the `mapped` names, nor for any if that is None.

    The `untouched` paths are not read, and stand for the entries given. With a `single_user`, the disk knows no owners:
    old files keep their recorded owners, and new files belong to that user.
    """

    def __init__(
        self,
        trees: Trees,
        progress: Progress,
        stat_cache: StatCache,
        mapped: Iterable[str] | None,
        *,
        untouched: Mapping[str, Entry | None] | None = None,
        single_user: Account | None = None,
    ) -> None:
        super().__init__(trees, progress, shared=False)
        self._linked: list[str] = []
        self._cache = stat_cache
        self._visited: dict[int, Listing] = {}
        self._recent: list[tuple[Listing, bytes | None]] = []
        """The leaves, or with None the directories, that had changed only just before they were read."""
        self._mapped = None if mapped is None else set(map(os.fsencode, mapped))
        self._untouched = untouched or {}
        self._single_user = single_user
        self._is_upper = False
        self._removed: list[Entry] = []
        self._stored: set[bytes] = set()
        """The directories that are gone, and the contents in those that have been looked into."""

    def read(self, top: str, base: bytes | None = None, changes: Changes | None = None) -> Captured:
        """Read the upper directory of an overlay on the snapshot `base`, or without that a plain directory.

        `changes` has all that may have changed since the stat cache's last capture, if that is known.
        """
        self._is_upper = base is not None
        fd = os.open(top, OPEN_DIR)
        try:
            with self.trees.objects.batch():
                content = self._directory(fd, os.fstat(fd), self.trees.root(base or b""), "", changes)
                root = self.trees.update(self.trees.root(content.ref), {}) if not content.tree else content
        except BaseException:
            self._cache.listings = {}  # What it refers to may have been dropped with the batch.
            raise
        finally:
            os.close(fd)
        self._doubt_recent()
        if changes is None:
            self._cache.listings = self._visited
        else:
            self._cache.listings |= self._visited
        self._cache.captures += 1
        return Captured(
            replace(EMPTY, size=root.size, ref=root.ref, tree=root.tree), self.skipped, self._linked
        )

    def _putter(self, before: Entry | None) -> Callable[[bytes], bytes]:
        """The files of a directory that was renamed, or removed and installed again, need not be stored again."""
        while self._removed:
            for entry in self.trees.entries(self._removed.pop()).values():
                if entry.is_dir:
                    self._removed.append(entry)
                elif entry.is_file:
                    self._stored.add(entry.ref)
        put, stored = super()._putter(before), self._stored
        return (lambda piece: key if (key := digest(piece)) in stored else put(piece)) if stored else put

    def _doubt_recent(self) -> None:
        """Nothing was written during the capture, so a stamp need only have settled by its end."""
        self.restart_clock()
        for listing, name in self._recent:
            if name is not None and not self.settled(listing.leaves[name]):
                listing.doubtful.add(name)
            elif name is None and listing.stamp and not self.settled(listing.stamp):
                listing.stamp = None

    def _directory(
        self, fd: int, status: os.stat_result, lower: Entry, prefix: str, changes: Changes | None
    ) -> Entry:
        listing, own = self._cache.listings.get(status.st_ino), stamp(status)
        is_same = listing is not None and listing.stamp == own
        is_opaque = listing.is_opaque if listing and is_same else self._is_upper and _is_opaque(fd)
        if is_opaque and not is_same:
            self._removed.append(lower)
        lower = EMPTY if is_opaque else lower
        if listing is None or listing.lower.ref != lower.ref:
            listing, is_same, changes = Listing(lower, lower), False, None
        self._visited[status.st_ino] = listing
        if not is_same:
            check_depth(prefix)
            listing.entry, listing.is_opaque = self.directory(fd, listing.entry), is_opaque
            listing.stamp = own
            if not self.settled(own):
                self._recent.append((listing, None))
        names: Collection[bytes]
        if changes is not None:
            names = changes.keys() | listing.doubtful
        elif is_same:
            names = self._suspects(fd, listing)
        else:
            with os.scandir(fd) as found:  # Whiteouts come before directories, for `_putter`.
                listed = sorted(found, key=lambda each: each.is_dir(follow_symlinks=False))
            present = (os.fsencode(each.name) for each in listed)
            names = dict.fromkeys((*present, *listing.leaves, *listing.directories))
        updates: dict[bytes, Entry | None] = {}
        for name in names:
            self._visit(fd, listing, name, prefix, None if changes is None else changes.get(name), updates)
        if updates:
            listing.entry = self.trees.update(listing.entry, updates)
        return listing.entry

    def _suspects(self, fd: int, listing: Listing) -> Collection[bytes]:
        """The names to look at in a directory that has the same names as before. This is the inner loop."""
        leaves, mapped = listing.leaves, self._mapped
        if mapped is None:
            return [*leaves, *listing.directories]
        now = stamps_of(fd, leaves)
        if not (listing.doubtful or mapped) and now == list(leaves.values()):
            return list(listing.directories)
        changed = {name for name, seen in zip(leaves, now, strict=True) if seen != leaves[name]}
        return changed | listing.doubtful | (mapped & leaves.keys()) | listing.directories.keys()

    def _visit(
        self,
        fd: int,
        listing: Listing,
        name: bytes,
        prefix: str,
        changes: Changes | None,
        updates: dict[bytes, Entry | None],
    ) -> None:
        """Bring the listing up to date for one name, and put its entry in `updates` if that is new."""
        try:
            status = os.lstat(name, dir_fd=fd)
        except FileNotFoundError:
            if name in listing.leaves or name in listing.directories:
                listing.forget(name)
                updates[name] = self.trees.get(listing.lower, name)
            return
        if stat.S_ISDIR(status.st_mode):
            entry = self._entry(fd, listing, name, status, prefix, changes)
            assert entry is not None
            if listing.directories.get(name) != entry:
                listing.forget(name)
                listing.directories[name] = updates[name] = entry
            return
        seen, is_linked = stamp(status), status.st_nlink > 1 and not stat.S_ISCHR(status.st_mode)
        is_mapped = self._mapped is None or name in self._mapped
        if listing.vouches_for(name, seen):
            if is_mapped:
                listing.doubtful.add(name)
            return
        skipped = len(self.skipped)
        entry = self._entry(fd, listing, name, status, prefix, None)
        if entry != self.trees.get(listing.entry, name):
            updates[name] = entry
        listing.forget(name)
        listing.leaves[name] = seen
        if is_linked and entry is not None:
            self._linked.append(prefix + os.fsdecode(name))
        if is_mapped or is_linked or len(self.skipped) > skipped:
            listing.doubtful.add(name)
        elif not self.settled(seen):
            self._recent.append((listing, name))

    def _entry(
        self,
        fd: int,
        listing: Listing,
        name: bytes,
        status: os.stat_result,
        prefix: str,
        changes: Changes | None,
    ) -> Entry | None:
        mode = status.st_mode
        if stat.S_ISCHR(mode) and status.st_rdev == 0:  # a whiteout
            self._removed.append(as_dir(self.trees.get(listing.lower, name)))
            return None
        if self._untouched and (path := prefix + os.fsdecode(name)) in self._untouched:
            return self._untouched[path]
        needed = _NEEDED_TO_READ.get(stat.S_IFMT(mode), 0)
        if mode & needed == needed or os.geteuid() == 0:
            entry = self._read(fd, listing, name, status, prefix, changes)
        else:
            # The owner may not read this file, but may change its mode. No process runs that could put a link there.
            os.chmod(name, stat.S_IMODE(mode) | needed, dir_fd=fd)
            try:
                entry = self._read(fd, listing, name, status, prefix, changes)
            finally:
                os.chmod(name, stat.S_IMODE(mode), dir_fd=fd)
            entry = entry and replace(entry, mode=mode)
        if entry and self._single_user:
            return replace(entry, owner=(self.trees.get(listing.lower, name) or self._single_user).owner)
        return entry

    def _read(
        self,
        fd: int,
        listing: Listing,
        name: bytes,
        status: os.stat_result,
        prefix: str,
        changes: Changes | None,
    ) -> Entry | None:
        text = os.fsdecode(name)
        if not stat.S_ISDIR(status.st_mode):
            return self.leaf(fd, text, status.st_mode, prefix, self.trees.get(listing.entry, name))
        lower = as_dir(self.trees.get(listing.lower, name)) if listing.lower.ref else EMPTY
        inner = os.open(name, OPEN_DIR, dir_fd=fd)
        try:
            return self._directory(inner, status, lower, f"{prefix}{text}/", changes)
        finally:
            os.close(inner)


def _is_opaque(fd: int) -> bool:
    return "user.overlay.opaque" in os.listxattr(fd) and os.getxattr(fd, "user.overlay.opaque") == b"y"
