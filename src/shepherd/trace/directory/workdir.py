"""Changing the user's own directory from one tree to another. Only `apply` comes here.

No link is followed, and what the two trees do not differ in is left as it is. A file is replaced atomically, unless
that would change its owner. A path is changed only if it still holds what was expected, or a change that was cut
short, so doing the same again after a crash finishes the job, and doing the reverse takes it back.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from shepherd.trace.directory import attributes
from shepherd.trace.directory.checkout import CREATE, write_content, write_leaf
from shepherd.trace.directory.scan import OPEN_DIR, OPEN_FILE, Scanner
from shepherd.trace.merging.byproducts import Path
from shepherd.trace.storage.trees import Entry, Trees

STAGING = b".shepherd-apply"
_TRANSIENT_BITS = stat.S_IWUSR | stat.S_ISUID | stat.S_ISGID
"""The bits of a mode that can be wrong for a moment, while a file is changed in place."""


class Rewriter:
    """Makes one change of the user's directory.

    With `strict`, a path that holds something unexpected raises. Without, the path is left and listed in `left`.

    `unlinked` lists the files that were hard links and are now separate, so that their other names did not change.
    """

    def __init__(self, trees: Trees, *, strict: bool) -> None:
        self._trees = trees
        self._scanner = Scanner(trees, store=False, shared=False)
        self._strict = strict
        self.current: Path = ()
        self.left: list[Path] = []
        self.unlinked: list[Path] = []

    def rewrite(self, directory: str, old: Entry, new: Entry) -> None:
        with _opened(None, os.fsencode(directory), OPEN_DIR) as fd:
            self._directory(fd, (), old, new)

    def _unexpected(self, path: Path) -> None:
        if self._strict:
            self.current = path
            raise OSError(errno.ESTALE, "it changed meanwhile, or holds files that are not recorded")
        self.left.append(path)

    def _directory(self, fd: int, above: Path, old: Entry, new: Entry) -> None:
        changes = [
            (name, was, now)
            for name, was, now in self._trees.differences(old, new)
            if not (was and now and was.identity() == now.identity())
        ]
        with suppress(FileNotFoundError):
            os.lstat(STAGING, dir_fd=fd)
            os.unlink(STAGING, dir_fd=fd)
        mode = os.fstat(fd).st_mode
        if not self._strict and mode == old.mode | stat.S_IWUSR and mode != new.mode:
            attributes.set_mode(fd, old.mode)  # A crash has left a read-only directory writable.
        with ExitStack() as stack:
            if not all(was and now and was.is_dir and now.is_dir for _, was, now in changes):
                stack.enter_context(attributes.writable(fd))
            for name, was, now in changes:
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
            self._inside(fd, path, was, now)
            if now and now.is_dir:
                return None
            if not self._remove_directory(fd, path):
                return None
        elif mode:
            found = self._scanner.leaf(fd, os.fsdecode(name), mode, "")
            if found and now and _alike(found, now) and (not was or now.owner in (was.owner, found.owner)):
                return None
            if not (
                found and was and (_alike(found, was) or self._is_half_changed(fd, name, found, was, now))
            ):
                return self._unexpected(path)
            if now and not now.is_dir:
                return self._change_leaf(fd, path, found, was, now)
            os.unlink(name, dir_fd=fd)
        elif was and now and was.is_dir == now.is_dir:  # The user has deleted it.
            return self._unexpected(path)
        if now and now.is_dir:
            os.mkdir(name, dir_fd=fd)
            self._inside(fd, path, None, now)
        elif now:
            with _staging(fd):
                write_leaf(self._trees, fd, STAGING, now, durable=True)
                os.rename(STAGING, name, src_dir_fd=fd, dst_dir_fd=fd)
        return None

    def _inside(self, parent: int, path: Path, was: Entry | None, now: Entry | None) -> None:
        with _opened(parent, path[-1], OPEN_DIR) as fd:
            before = was if was and was.is_dir else Entry(os.fstat(fd).st_mode)
            after = now if now and now.is_dir else Entry(before.mode)
            self._directory(fd, path, before, after)
            self.current = path
            if after is now:
                attributes.change(fd, before, after)
                if before is not was and os.fstat(fd).st_uid == os.geteuid():
                    os.utime(fd, ns=(after.mtime, after.mtime))

    def _remove_directory(self, parent: int, path: Path) -> bool:
        try:
            os.rmdir(path[-1], dir_fd=parent)
        except OSError as error:
            if error.errno != errno.ENOTEMPTY:
                raise
            self._unexpected(path)
            return False
        return True

    def _is_half_changed(self, parent: int, name: bytes, found: Entry, was: Entry, now: Entry | None) -> bool:
        """Whether a change in place between `was` and `now`, in either direction, may have been cut short here."""
        if self._strict or not (now and found.is_file and was.is_file and now.is_file):
            return False
        if (found.mode ^ was.mode) & (found.mode ^ now.mode) & ~_TRANSIENT_BITS:
            return False
        if not set(was.xattrs) & set(now.xattrs) <= set(found.xattrs) <= {*was.xattrs, *now.xattrs}:
            return False
        if was.ref == now.ref:
            return found.ref == now.ref
        status = os.lstat(name, dir_fd=parent)
        if (status.st_uid, status.st_gid) == (os.geteuid(), os.getegid()) and _allows_changes(parent):
            return False  # This file would have been replaced.
        return any(self._is_start_of(parent, name, each) for each in (was, now))

    def _is_start_of(self, parent: int, name: bytes, entry: Entry) -> bool:
        with _opened(parent, name, OPEN_FILE) as fd, open(fd, "rb", closefd=False) as file:
            for piece in self._trees.objects.pieces(entry.ref, entry.size):
                data = file.read(len(piece))
                if not bytes(piece).startswith(data):
                    return False
                if not data:
                    break
            return not file.read(1)

    def _change_leaf(self, parent: int, path: Path, found: Entry, was: Entry, now: Entry) -> None:
        name = path[-1]
        status = os.lstat(name, dir_fd=parent)
        is_linked = status.st_nlink > 1
        if found.is_file and now.is_file:
            # After a crash the file may be anywhere between the two. Only `was` says whether its owner is to change.
            start = Entry(found.mode, owner=was.owner, xattrs=found.xattrs)
            with _opened(parent, name, OPEN_FILE) as fd:
                if found.ref == now.ref and not is_linked:
                    attributes.change(fd, start, now)
                    os.fsync(fd)
                elif not self._replace(parent, name, fd, start, now, keep_time=found.ref == now.ref):
                    self._overwrite(parent, name, fd, start, now)
        else:
            self._change_special(parent, name, status, was, now)
        if is_linked:
            self.unlinked.append(path)

    def _replace(
        self, parent: int, name: bytes, old: int, was: Entry, now: Entry, *, keep_time: bool
    ) -> bool:
        """Put a new file in the place of the open one. Says whether that could be done without changing its owner."""
        if not _allows_changes(parent):
            return False
        status = os.fstat(old)
        with _staging(parent), _opened(parent, STAGING, CREATE) as new:
            if not attributes.try_chown(new, status.st_uid, status.st_gid):
                return False
            write_content(self._trees, new, now)
            attributes.copy(old, new)
            attributes.change(new, was, now)
            os.utime(
                new, ns=(status.st_atime_ns, status.st_mtime_ns) if keep_time else (now.mtime, now.mtime)
            )
            os.fsync(new)
            os.rename(STAGING, name, src_dir_fd=parent, dst_dir_fd=parent)
        return True

    def _overwrite(self, parent: int, name: bytes, old: int, was: Entry, now: Entry) -> None:
        """Write in place. The file always holds a prefix of its new content, by which a crash is recognised."""
        status = os.fstat(old)
        if status.st_nlink > 1:
            raise OSError(
                errno.EPERM, "it has other hard links, and a separate file could not be given its owner"
            )
        if status.st_uid != os.geteuid() and not os.access(name, os.W_OK, dir_fd=parent):
            raise OSError(errno.EACCES, "it belongs to another user, and you may not write to it")
        attributes.change(old, was, now)  # This comes first, so that a refusal leaves the content alone.
        with attributes.writable(old), _opened(parent, name, os.O_WRONLY | os.O_NOFOLLOW | os.O_TRUNC) as fd:
            write_content(self._trees, fd, now)
            os.fsync(fd)
        if status.st_uid == os.geteuid():  # Writing clears the set-id bits.
            attributes.set_mode(old, now.mode)

    def _change_special(
        self, parent: int, name: bytes, status: os.stat_result, was: Entry, now: Entry
    ) -> None:
        """Change a path that is or becomes a symbolic link or a FIFO."""
        user, group = attributes.changed_owner(was, now)
        owner = (status.st_uid if user == -1 else user, status.st_gid if group == -1 else group)
        if (stat.S_IFMT(was.mode), was.ref) == (stat.S_IFMT(now.mode), now.ref) and status.st_nlink == 1:
            _chown_if_allowed(parent, name, *owner)
            if was.mode != now.mode and not now.is_link:
                os.chmod(name, stat.S_IMODE(now.mode), dir_fd=parent)
            return
        with _staging(parent):
            write_leaf(self._trees, parent, STAGING, now, durable=True)
            _chown_if_allowed(parent, STAGING, *owner)
            if not now.is_link:
                os.chmod(STAGING, stat.S_IMODE(now.mode), dir_fd=parent)
            os.rename(STAGING, name, src_dir_fd=parent, dst_dir_fd=parent)


def _chown_if_allowed(parent: int, name: bytes, user: int, group: int) -> None:
    for ids in ((-1, group), (user, -1)):
        with suppress(OSError):
            os.chown(name, *ids, dir_fd=parent, follow_symlinks=False)


def _allows_changes(directory: int) -> bool:
    return os.access(".", os.W_OK, dir_fd=directory)


@contextmanager
def _opened(parent: int | None, name: bytes, flags: int) -> Iterator[int]:
    fd = os.open(name, flags, 0o600, dir_fd=parent)
    try:
        yield fd
    finally:
        os.close(fd)


@contextmanager
def _staging(parent: int) -> Iterator[None]:
    """The block makes the staging file, which is removed unless the block renames it."""
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(STAGING, dir_fd=parent)


def _alike(one: Entry, other: Entry) -> bool:
    return (one.mode, one.ref, one.xattrs) == (other.mode, other.ref, other.xattrs)
