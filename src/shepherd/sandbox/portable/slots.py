"""Directories that are reused: each is brought from the snapshot that it holds to the one that is wanted."""

from __future__ import annotations

import fcntl
import logging
import os
import stat
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from shepherd.errors import StorageError
from shepherd.sandbox.capture import Capture, Captured
from shepherd.sandbox.portable import clones
from shepherd.sandbox.stat_cache import Listing, StatCache
from shepherd.trace.directory.checkout import remove_tree, set_attributes, write_leaf
from shepherd.trace.directory.scan import OPEN_DIR, Progress, Scanner, stamp
from shepherd.trace.layout import HOME, PROJECT, TMP
from shepherd.trace.storage.cache import lock_directory
from shepherd.trace.storage.trees import EMPTY, Entry, Trees

_log = logging.getLogger(__name__)

_KEPT = 4
"""How many slots outlast a session, so that the next one has less to write."""


class Pool:
    def __init__(self, trees: Trees, cache: str, scratch: str) -> None:
        self._trees = trees
        self._root = os.path.join(cache, "pool")
        self._originals = _Originals(trees, os.path.join(cache, scratch))
        self._free: list[Slot] = []
        self._held: set[str] = set()

    def take(self) -> Slot:
        if self._free:
            return self._free.pop()
        for path in (os.path.join(self._root, str(number)) for number in count()):
            if path not in self._held:
                # Unlike makedirs, this does not bring back the directories of a store that has been moved.
                for directory in (self._root, path):
                    with suppress(FileExistsError):
                        os.mkdir(directory)
                with suppress(BlockingIOError, FileNotFoundError):
                    slot = Slot(self._trees, path, self._originals)
                    self._held.add(path)
                    return slot
        raise AssertionError("the numbers never end")

    def give_back(self, slot: Slot) -> None:
        self._free.append(slot)

    def close(self) -> None:
        while self._free:
            slot = self._free.pop()
            if int(os.path.basename(slot.path)) >= _KEPT:
                with suppress(OSError):
                    remove_tree(slot.path)
            os.close(slot.lock)


class _Originals:
    """Where the filesystem can clone files, one copy of each content, which the slots' files share blocks with."""

    def __init__(self, trees: Trees, scratch: str) -> None:
        self._trees = trees
        self._directory = os.path.join(scratch, "originals")
        os.makedirs(self._directory, exist_ok=True)
        self._usable = clones.supported(self._directory)
        self._writing = threading.Lock()

    def write(self, parent: int, name: bytes, entry: Entry) -> None:
        if not (self._usable and entry.is_file and entry.size > clones.MIN_BYTES):
            write_leaf(self._trees, parent, name, entry)
            return
        original = os.path.join(self._directory, entry.ref.hex())
        with self._writing:
            if not os.path.exists(original):
                partial = f"{original}.partial"
                remove_tree(partial)
                write_leaf(
                    self._trees,
                    parent,
                    os.fsencode(partial),
                    Entry(stat.S_IFREG | 0o600, 0, entry.size, entry.ref),
                )
                os.rename(partial, original)
        fd = clones.clone(original, parent, name)
        try:
            set_attributes(fd, entry)
        finally:
            os.close(fd)


class Slot:
    """One directory of the pool. `snapshot` is what it holds, or None if only reading the disk can tell."""

    def __init__(self, trees: Trees, path: str, originals: _Originals) -> None:
        self.path = path
        self.lock = lock_directory(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
        self.snapshot: bytes | None = None
        self.parts = [os.path.join(path, part.decode()) for part in (PROJECT, TMP, HOME)]
        for part in self.parts:
            os.makedirs(part, exist_ok=True)
        self._trees = trees
        self._originals = originals
        self._stat_cache = StatCache()
        self._links: dict[str, str] = {}
        """The links that stand in for excluded paths: each real path, by the link's path from the top of the slot."""
        self._has_unrecorded_files = False

    def capture(self, progress: Progress, mapped: list[str] | None) -> Captured:
        trees, base, self.snapshot = self._trees, self.snapshot or b"", None
        untouched = {
            path: trees.find(trees.root(base), os.fsencode(path).split(b"/")) for path in self._links
        }
        try:
            captured = Capture(trees, progress, self._stat_cache, mapped, untouched=untouched).read(self.path)
        except (OSError, StorageError):  # The disk may be full of what the command wrote.
            self._update(None, base, progress)
            raise
        self.snapshot, self._has_unrecorded_files = captured.root.ref, bool(captured.skipped)
        return captured

    def show(self, snapshot: bytes, links: dict[str, str], progress: Progress) -> None:
        old = None if self._has_unrecorded_files or self._links else self.snapshot
        self.snapshot = None
        self._update(old, snapshot, progress)
        for path, real in links.items():
            self._link(os.path.join(self.path, path), real)
        self.snapshot, self._links, self._has_unrecorded_files = snapshot, links, False

    def _update(self, old: bytes | None, new: bytes, progress: Progress) -> None:
        started = time.monotonic()
        known, self._stat_cache = self._stat_cache, StatCache()  # It is of no use if the update fails.
        updater = _Updater(self._trees, self._originals, known, progress)
        updater.update(
            self.lock, None if old is None else self._trees.root(old), self._trees.root(new), top=True
        )
        if old != new:
            _log.debug(
                "Updated the directory %s to snapshot %.12s, %s: %d files, %d bytes, %.1f ms.",
                self.path,
                new.hex(),
                "looking at every file" if old is None else "by difference",
                updater.files,
                updater.size,
                (time.monotonic() - started) * 1000,
            )
        updater.doubt_recent()
        self._stat_cache = known

    def _link(self, path: str, real: str) -> None:
        above = os.path.dirname(path)
        if os.path.realpath(above) == above and os.path.lexists(path) and not os.path.islink(path):
            status = os.stat(above)
            os.chmod(above, 0o700)
            remove_tree(path)
            os.symlink(real, path)
            os.chmod(above, stat.S_IMODE(status.st_mode))
            os.utime(above, ns=(status.st_atime_ns, status.st_mtime_ns))


class _Updater:
    def __init__(
        self, trees: Trees, originals: _Originals, stat_cache: StatCache, progress: Progress
    ) -> None:
        self._trees = trees
        self._originals = originals
        self._stat_cache = stat_cache
        self._progress = progress
        self._scanner = Scanner(trees, store=False, shared=False)
        self._written: list[tuple[Listing, bytes]] = []
        self.files = self.size = 0
        """How many files were written, and their bytes."""

    def update(self, fd: int, old: Entry | None, new: Entry, *, top: bool = False) -> None:
        """Change a directory from `old` to `new`. Without `old`, read the disk to learn what is there.

        The directories at the `top` are never replaced, since a helper's Landlock rules are tied to them.
        """
        inode = os.fstat(fd).st_ino
        known = self._stat_cache.listings.pop(inode, None) or Listing()
        is_current = old is not None and old.ref == known.entry.ref
        listing = known if is_current else Listing()
        if old is None:
            changes = self._differences_from_disk(fd, new, known, listing)
        else:
            changes = self._trees.differences(old, new)
        for name, was, now in changes:
            listing.forget(name)
            kept = False
            if was and now and was.is_dir and now.is_dir:
                kept = top or (was.xattrs, was.owner) == (now.xattrs, now.owner)
            if not kept and not (top and name in (PROJECT, TMP, HOME)):
                remove_tree(os.fsdecode(name), fd)
                if now and now.is_dir:
                    os.mkdir(name, 0o700, dir_fd=fd)
            if now and now.is_dir:
                content = None if old is None else was
                with _opened(fd, name) as inner:
                    self.update(inner, content if kept else EMPTY, now)
                    set_attributes(inner, now)
                listing.directories[name] = now
            elif now:
                self._originals.write(fd, name, now)
                self.files += 1
                self.size += now.size
                listing.leaves[name] = stamp(os.lstat(name, dir_fd=fd))
                self._written.append((listing, name))
                if self.files % 64 == 0:
                    self._progress("Preparing files", self.files)
        if is_current or old is None or not old.ref:
            listing.entry, listing.stamp = new, None
            self._stat_cache.listings[inode] = listing

    def doubt_recent(self) -> None:
        """Call this last. A command could change the files that were written just now, and keep their stamps."""
        self._scanner.restart_clock()
        for listing, name in self._written:
            if not self._scanner.settled(listing.leaves[name]):
                listing.doubtful.add(name)

    def _differences_from_disk(
        self, fd: int, new: Entry, known: Listing, listing: Listing
    ) -> Iterator[tuple[bytes, Entry | None, Entry | None]]:
        """As `Trees.differences`, from what is on the disk. Every directory counts as different.

        The files that are as wanted go into `listing`.
        """
        wanted = self._trees.entries(new)
        for text in os.listdir(fd):
            name = os.fsencode(text)
            status, now = os.lstat(text, dir_fd=fd), wanted.pop(name, None)
            if stat.S_ISDIR(status.st_mode):
                with _opened(fd, name) as inner:
                    was = self._scanner.directory(inner, EMPTY)
                yield name, was, now
            elif now is not None and self._matches(fd, name, status, now, known):
                listing.leaves[name] = stamp(status)
                self._written.append((listing, name))
            else:
                yield name, None, now
        yield from ((name, None, now) for name, now in wanted.items())

    def _matches(self, fd: int, name: bytes, status: os.stat_result, entry: Entry, known: Listing) -> bool:
        if status.st_nlink > 1:
            return False
        if (status.st_mode, status.st_mtime_ns, status.st_size) != (entry.mode, entry.mtime, entry.size):
            return False
        if known.vouches_for(name, stamp(status)):
            return self._trees.get(known.entry, name) == entry
        with suppress(PermissionError):
            return self._scanner.leaf(fd, os.fsdecode(name), status.st_mode, "") == entry
        return False


@contextmanager
def _opened(parent: int, name: bytes) -> Iterator[int]:
    os.chmod(name, 0o700, dir_fd=parent)
    fd = os.open(name, OPEN_DIR, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)
