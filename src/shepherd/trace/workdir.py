"""Changing the user's own directory from one tree to another. Only `apply` comes here.

Each file is replaced atomically and no link is followed. A path is changed only if it still holds what was
expected, so doing the same again after a crash finishes the job, and doing the reverse takes it back.
"""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress

from shepherd.trace.byproducts import Path
from shepherd.trace.checkout import set_attributes, write_leaf
from shepherd.trace.scan import OPEN_DIR, Scanner
from shepherd.trace.trees import Entry, Trees, as_dir

STAGING = b".shepherd-apply"


class Rewriter:
    """With `strict`, a path that holds something unexpected raises. Without, it is left and listed in `left`."""

    def __init__(self, trees: Trees, *, strict: bool) -> None:
        self._trees = trees
        self._scanner = Scanner(trees, store=False)
        self._strict = strict
        self.current: Path = ()
        self.left: list[Path] = []

    def rewrite(self, directory: str, old: Entry, new: Entry) -> None:
        fd = os.open(directory, OPEN_DIR)
        try:
            self._directory(fd, (), old, new)
        finally:
            os.close(fd)

    def _unexpected(self, path: Path) -> None:
        if self._strict:
            self.current = path
            raise OSError(errno.ESTALE, "it changed meanwhile, or holds files that are not recorded")
        self.left.append(path)

    def _directory(self, fd: int, above: Path, old: Entry, new: Entry) -> None:
        with suppress(FileNotFoundError):
            os.lstat(STAGING, dir_fd=fd)
            os.unlink(STAGING, dir_fd=fd)
        for name, was, now in self._trees.differences(old, new):
            if not (was and now and was.identity() == now.identity()):
                self.current = (*above, name)
                self._entry(fd, (*above, name), was, now)
        os.fsync(fd)

    def _entry(self, fd: int, path: Path, was: Entry | None, now: Entry | None) -> None:
        name = path[-1]
        try:
            mode = os.lstat(name, dir_fd=fd).st_mode
        except FileNotFoundError:
            mode = 0
        if stat.S_ISDIR(mode):
            if not ((was and was.is_dir) or (now and now.is_dir)):
                return self._unexpected(path)
            self._inside(fd, path, was, now, created=False)
            if now and now.is_dir:
                return None
            if not self._remove_directory(fd, path):
                return None
        elif mode:
            found = self._scanner.leaf(fd, os.fsdecode(name), mode, "")
            if found and now and _alike(found, now):
                return None
            if not (found and was and _alike(found, was)):
                return self._unexpected(path)
            if now is None or now.is_dir:
                os.unlink(name, dir_fd=fd)
        elif was and now and was.is_dir == now.is_dir:  # The user has deleted it.
            return self._unexpected(path)
        if now and now.is_dir:
            os.mkdir(name, dir_fd=fd)
            self._inside(fd, path, None, now, created=True)
        elif now:
            self._replace(fd, name, now)
        return None

    def _inside(
        self, parent: int, path: Path, was: Entry | None, now: Entry | None, *, created: bool
    ) -> None:
        fd = os.open(path[-1], OPEN_DIR, dir_fd=parent)
        try:
            before, after = as_dir(was), as_dir(now)
            self._directory(fd, path, before, after)
            attributes = [(each.mode, each.owner, each.xattrs) for each in (before, after)]
            if now and now.is_dir and (created or before is not was or attributes[0] != attributes[1]):
                set_attributes(fd, now)
        finally:
            os.close(fd)

    def _remove_directory(self, parent: int, path: Path) -> bool:
        try:
            os.rmdir(path[-1], dir_fd=parent)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            self._unexpected(path)
            return False
        return True

    def _replace(self, fd: int, name: bytes, entry: Entry) -> None:
        try:
            write_leaf(self._trees, fd, STAGING, entry, durable=True)
            with suppress(OSError):  # A tree does not hold the group of an ordinary user's file; keep it.
                if entry.owner is None and os.geteuid() != 0:
                    group = os.lstat(name, dir_fd=fd).st_gid
                    os.chown(STAGING, -1, group, dir_fd=fd, follow_symlinks=False)
            os.rename(STAGING, name, src_dir_fd=fd, dst_dir_fd=fd)
        except BaseException:
            with suppress(OSError):
                os.unlink(STAGING, dir_fd=fd)
            raise


def _alike(one: Entry, other: Entry) -> bool:
    return (one.mode, one.ref, one.xattrs) == (other.mode, other.ref, other.xattrs)
