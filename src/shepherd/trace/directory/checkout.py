"""Writing entries from the store to disk, and removing directories whatever their modes."""

from __future__ import annotations

import errno
import os
import stat
from contextlib import suppress
from typing import Any

from shepherd.trace.directory.scan import OPEN_DIR
from shepherd.trace.storage.objects import CHUNK
from shepherd.trace.storage.trees import Entry, Trees

CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL
_MAX_RECURSION = 100


def write_leaf(trees: Trees, parent: int, name: bytes, entry: Entry, *, durable: bool = False) -> None:
    """Create the file, link or FIFO that `entry` describes."""
    if entry.is_file:
        fd = os.open(name, CREATE, 0o600, dir_fd=parent)
        try:
            write_content(trees, fd, entry)
            set_attributes(fd, entry)
            if durable:
                os.fsync(fd)
        finally:
            os.close(fd)
        return
    if entry.is_link:
        os.symlink(entry.ref, name, dir_fd=parent)
    else:
        os.mkfifo(name, dir_fd=parent)
    _set_owner(entry, name, dir_fd=parent, follow_symlinks=False)
    if not entry.is_link:
        os.chmod(name, stat.S_IMODE(entry.mode), dir_fd=parent)
    os.utime(name, ns=(entry.mtime, entry.mtime), dir_fd=parent, follow_symlinks=False)


def _set_owner(entry: Entry, file: int | bytes, **where: Any) -> None:
    try:
        if entry.owner and os.geteuid() == 0:
            os.chown(file, *entry.owner, **where)
    except OSError as error:
        if error.errno != errno.EINVAL:  # This user namespace has no such id.
            raise


def write_content(trees: Trees, fd: int, entry: Entry) -> None:
    for piece in trees.objects.pieces(entry.ref, entry.size):
        if len(piece) == CHUNK and piece.count(0) == CHUNK:
            os.ftruncate(fd, os.lseek(fd, CHUNK, os.SEEK_CUR))  # A hole stays a hole.
            continue
        while piece:
            piece = piece[os.write(fd, piece) :]


def set_attributes(fd: int, entry: Entry) -> None:
    # The order matters: attributes need write permission, and a change of owner clears set-id bits.
    for name, value in entry.xattrs if hasattr(os, "setxattr") else ():
        os.setxattr(fd, name, value)
    _set_owner(entry, fd)
    os.fchmod(fd, stat.S_IMODE(entry.mode))
    os.utime(fd, ns=(entry.mtime, entry.mtime))


def remove_tree(path: str, parent: int | None = None) -> None:
    """Like `rm -rf`, but neither a directory without permissions nor any depth is an obstacle."""
    with suppress(FileNotFoundError):
        if not _unlink_or_unlock(path, parent):
            top = os.open(path, OPEN_DIR, dir_fd=parent)
            try:
                while _empty(top, top, 0):
                    pass
            finally:
                os.close(top)
            os.rmdir(path, dir_fd=parent)


def _unlink_or_unlock(name: str, parent: int | None) -> bool:
    """Remove a file, or give a directory's owner every permission on it. Returns whether the name is gone."""
    mode = os.lstat(name, dir_fd=parent).st_mode
    if not stat.S_ISDIR(mode):
        os.unlink(name, dir_fd=parent)
    elif mode & 0o700 != 0o700:
        os.chmod(name, 0o700, dir_fd=parent)
    return not stat.S_ISDIR(mode)


def _empty(fd: int, top: int, depth: int) -> bool:
    """Empty a directory. What lies too deep to recurse into is moved to `top`. Returns whether anything was."""
    moved = False
    for name in os.listdir(fd):
        with suppress(FileNotFoundError):
            if _unlink_or_unlock(name, fd):
                continue
            if depth == _MAX_RECURSION:
                os.rename(name, os.urandom(8).hex(), src_dir_fd=fd, dst_dir_fd=top)
                moved = True
                continue
            inner = os.open(name, OPEN_DIR, dir_fd=fd)
            try:
                moved |= _empty(inner, top, depth + 1)
            finally:
                os.close(inner)
            os.rmdir(name, dir_fd=fd)
    return moved
