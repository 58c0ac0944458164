"""Comparing the cached layers with the snapshots that they stand for."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from shepherd.errors import StoreCorrupt
from shepherd.sandbox.overlay.layer_cache import LayerCache
from shepherd.trace.directory.scan import OPEN_DIR, Progress, Scanner
from shepherd.trace.storage.trees import EMPTY, Entry, Trees, as_dir

_COMPARED_MODE = ~(stat.S_ISUID | stat.S_ISGID)
"""The set-id bits are not compared, since the kernel drops them where it cannot give a file its owner."""


class Audit(LayerCache):
    """Checks the layer cache. It skips what the user may not read, which their commands cannot have changed."""

    def __init__(self, trees: Trees, cache: str, scratch: str, name: str) -> None:
        super().__init__(cache, scratch, name)
        self._trees = trees

    def withdraw_wrong(self, progress: Progress) -> list[str]:
        """Unpublish each layer that differs from its snapshot, and describe those. Eviction removes their files."""
        problems = []
        for count, (key, link) in enumerate(self._links(os.listdir(self._root)).items()):
            progress("Checking cached layers", count)
            if not self._pin(link.directory):
                continue
            try:
                if self._read(key) != link:
                    continue
                if path := self._difference(key, link.below, f"{self._root}/{link.directory}"):
                    problems.append(
                        f"The cached layer {self._root}/{link.directory} differed from its snapshot at {path}, "
                        "and was evicted. Commands that ran on it saw wrong files."
                    )
                    self._withdraw(key)
            except StoreCorrupt:  # The layer's commit was pruned, so there is nothing to compare it with.
                self._withdraw(key)
            finally:
                self._unpin(link.directory)
        return problems

    def _withdraw(self, key: bytes) -> None:
        with suppress(FileNotFoundError):
            os.unlink(self._link(key))

    def _difference(self, key: bytes, below: bytes, directory: str) -> str | None:
        trees = self._trees
        old = trees.root(trees.objects.complete(below) if below else b"")
        new = trees.root(trees.objects.complete(key))
        try:
            return _Comparison(trees, store=False).difference(None, directory, old, new, "")
        except FileNotFoundError:
            return "."


class _Comparison(Scanner):
    def difference(self, parent: int | None, name: str, old: Entry, new: Entry, prefix: str) -> str | None:
        """The first path at which a directory of a layer, laid over `old`, does not show `new`."""
        fd = os.open(name, OPEN_DIR, dir_fd=parent)
        try:
            if "user.overlay.opaque" in os.listxattr(fd) and os.getxattr(fd, "user.overlay.opaque") == b"y":
                old = EMPTY
            names = set(os.listdir(fd))
            for raw, _, _ in self.trees.differences(old, new):
                if os.fsdecode(raw) not in names:
                    return prefix + os.fsdecode(raw)
            for each in sorted(names):
                with suppress(PermissionError):
                    if path := self._entry_difference(fd, each, old, new, prefix):
                        return path
            return None
        finally:
            os.close(fd)

    def _entry_difference(self, fd: int, name: str, old: Entry, new: Entry, prefix: str) -> str | None:
        status, wanted = os.lstat(name, dir_fd=fd), self.trees.get(new, os.fsencode(name))
        if wanted is None:
            is_whiteout = stat.S_ISCHR(status.st_mode) and status.st_rdev == 0
            return None if is_whiteout else prefix + name
        if status.st_mode & _COMPARED_MODE != wanted.mode & _COMPARED_MODE:
            return prefix + name
        if wanted.is_dir:
            below = as_dir(self.trees.get(old, os.fsencode(name)))
            return self.difference(fd, name, below, wanted, f"{prefix}{name}/")
        found = self.leaf(fd, name, status.st_mode, prefix)
        return None if found is not None and found.ref == wanted.ref else prefix + name
