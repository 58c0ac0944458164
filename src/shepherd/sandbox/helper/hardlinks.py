"""Turning hard links into separate files, as a commit holds them. No process may be running meanwhile.

A failure can leave a name missing, so the caller then drops the command's changes.
"""

from __future__ import annotations

import os
import stat

from shepherd.sandbox.helper import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    Name = tuple[int, int, str]
    """A directory's device and inode, and a name in it. Unlike a path, this is the same through every mount."""

_OPEN = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
_SEARCH = getattr(os, "O_PATH", os.O_RDONLY)
_CHUNK = 1 << 20


def separate(top: str, paths: list[str], in_use: dict[str, bool] | None = None) -> list[str]:
    """Replace each of these paths below `top` by a copy, until its file has one name left.

    `in_use` has the absolute paths that processes hold open, and says whether for writing. Those are the last to be
    replaced, so that a process keeps the file that it opened. A name that is open for writing is never replaced,
    since later writes would go to another name alone. Returns the paths that are still linked for that reason.
    """
    readers, writers = _names(in_use or {})
    # The third round drops from `paths` the writers' names whose other links went in the second.
    for spared in (readers | writers, writers, writers):
        if not paths:
            break
        fd = os.open(top, _SEARCH)
        try:
            paths = _separate_below(fd, _nested(paths), spared)
        finally:
            os.close(fd)
    return paths


def _names(in_use: dict[str, bool]) -> tuple[set[Name], set[Name]]:
    readers: set[Name] = set()
    writers: set[Name] = set()
    for path, for_writing in in_use.items():
        directory, name = os.path.split(path)
        try:
            status = os.stat(directory)
        except OSError:
            continue
        names = writers if for_writing else readers
        names.add((status.st_dev, status.st_ino, name))
    return readers, writers


def _nested(paths: list[str]) -> dict[str, Any]:
    """The paths as dictionaries within dictionaries, where a file's name leads to its whole path."""
    top: dict[str, Any] = {}
    for path in paths:
        *directories, name = path.split("/")
        level = top
        for directory in directories:
            level = level.setdefault(directory, {})
        level[name] = path
    return top


def _separate_below(parent: int, names: dict[str, Any], spared: set[Name]) -> list[str]:
    """Returns the spared paths that had other links."""
    here, left = os.fstat(parent), []
    for name, below in names.items():
        status = os.lstat(name, dir_fd=parent)
        if isinstance(below, dict):
            fd = _open(parent, name, status, stat.S_IRWXU)
            try:
                left += _separate_below(fd, below, spared)
                os.utime(fd, ns=(status.st_atime_ns, status.st_mtime_ns))
            finally:
                _close(fd, status)
        elif status.st_nlink > 1 and (here.st_dev, here.st_ino, name) in spared:
            left.append(below)
        elif status.st_nlink > 1:
            _replace_by_copy(parent, name, status)
    return left


def _open(parent: int, name: str, status: os.stat_result, needed: int) -> int:
    """Open a file or directory whatever its mode, by giving its owner the `needed` permissions until `_close`."""
    if status.st_mode & needed != needed:
        os.chmod(name, stat.S_IMODE(status.st_mode) | needed, dir_fd=parent)
    return os.open(name, _OPEN, dir_fd=parent)


def _close(fd: int, status: os.stat_result) -> None:
    try:
        if os.fstat(fd).st_mode != status.st_mode:
            os.fchmod(fd, stat.S_IMODE(status.st_mode))
    finally:
        os.close(fd)


def _replace_by_copy(parent: int, name: str, status: os.stat_result) -> None:
    if stat.S_ISREG(status.st_mode):
        original = _open(parent, name, status, stat.S_IRUSR)
        try:
            os.unlink(name, dir_fd=parent)
            _copy_file(original, parent, name)
        finally:
            _close(original, status)
    elif stat.S_ISLNK(status.st_mode):
        target = os.readlink(name, dir_fd=parent)
        os.unlink(name, dir_fd=parent)
        os.symlink(target, name, dir_fd=parent)
    else:
        os.unlink(name, dir_fd=parent)
        os.mkfifo(name, dir_fd=parent)
    copy = os.lstat(name, dir_fd=parent)
    if (copy.st_uid, copy.st_gid) != (status.st_uid, status.st_gid):
        os.chown(name, status.st_uid, status.st_gid, dir_fd=parent, follow_symlinks=False)
    if not stat.S_ISLNK(status.st_mode):
        os.chmod(name, stat.S_IMODE(status.st_mode), dir_fd=parent)
    os.utime(name, ns=(status.st_atime_ns, status.st_mtime_ns), dir_fd=parent, follow_symlinks=False)


def _copy_file(original: int, parent: int, name: str) -> None:
    copy = os.open(name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=parent)
    try:
        left = os.fstat(original).st_size
        while left and (data := os.read(original, min(left, _CHUNK))):
            left -= len(data)
            if data.count(0) == _CHUNK:
                os.ftruncate(copy, os.lseek(copy, _CHUNK, os.SEEK_CUR))  # A hole stays a hole.
            else:
                wire.write_all(copy, data)
        for attribute in os.listxattr(original) if hasattr(os, "listxattr") else ():
            if attribute.startswith("user.") and not attribute.startswith("user.overlay."):
                os.setxattr(copy, attribute, os.getxattr(original, attribute))
    finally:
        os.close(copy)
