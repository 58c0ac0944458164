"""Changing the files under processes that are stopped, and that must find their open files still in place.

The runtime has just read the files, so no directory on the way to a path is a link.
"""

from __future__ import annotations

import errno
import os
import stat

from shepherd.sandbox.helper import wire

TYPE_CHECKING = False
if TYPE_CHECKING:
    from shepherd.sandbox.helper.messages import Edit


def remove(path: str | bytes, parent: int | None = None) -> None:
    try:
        mode = os.lstat(path, dir_fd=parent).st_mode
    except FileNotFoundError:
        return
    if not stat.S_ISDIR(mode):
        os.unlink(path, dir_fd=parent)
        return
    if mode & 0o700 != 0o700:
        os.chmod(path, 0o700, dir_fd=parent)
    fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW, dir_fd=parent)
    try:
        for name in os.listdir(fd):
            remove(name, fd)
    finally:
        os.close(fd)
    os.rmdir(path, dir_fd=parent)


def _make_writable(path: bytes, kind: int) -> None:
    """Let this process change what is at the path. If nothing is, make the directory or FIFO that `kind` names."""
    if os.path.lexists(path):
        os.chmod(path, 0o700)
    elif stat.S_ISDIR(kind):
        os.mkdir(path, 0o700)
    elif stat.S_ISFIFO(kind):
        os.mkfifo(path, 0o600)


def _write(path: bytes, offset: int, data: bytes) -> None:
    flags = os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK | (0 if offset else os.O_TRUNC)
    try:
        fd = os.open(path, flags, 0o600)
    except OSError as error:
        if error.errno not in (errno.ETXTBSY, errno.ENXIO):  # a running program, or a socket
            raise
        os.unlink(path)
        fd = os.open(path, flags, 0o600)
    try:
        os.lseek(fd, offset, os.SEEK_SET)
        wire.write_all(fd, data)
    finally:
        os.close(fd)


def _set_attributes(
    path: bytes, mode: int, mtime: int, owner: tuple[int, int] | None, xattrs: dict[bytes, bytes | None]
) -> None:
    for name, value in xattrs.items():
        if value is None:
            os.removexattr(path, name)
        else:
            os.setxattr(path, name, value)
    if owner is not None:
        try:
            os.chown(path, *owner, follow_symlinks=False)
        except OSError as error:
            if error.errno not in (errno.EINVAL, errno.EPERM):  # This sandbox has no such user.
                raise
    if not stat.S_ISLNK(mode):
        os.chmod(path, stat.S_IMODE(mode))
    os.utime(path, ns=(mtime, mtime), follow_symlinks=False)


def apply(edit: Edit) -> None:
    path = edit["path"]
    if edit["op"] == "remove":
        remove(path)
    elif edit["op"] == "make_writable":
        _make_writable(path, edit["mode"])
    elif edit["op"] == "write":
        _write(path, edit["offset"], edit["data"])
    elif edit["op"] == "symlink":
        os.symlink(edit["target"], path)
    elif edit["op"] == "set_attributes":
        _set_attributes(path, edit["mode"], edit["mtime"], edit["owner"], edit["xattrs"])
