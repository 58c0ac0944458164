"""Renaming a directory that lies in a lower layer.

In a user namespace overlayfs answers EXDEV, which breaks even `git mv`. So seccomp intercepts each rename call,
the directory is rebuilt in the upper layer, and the call goes on as the program made it.
"""

from __future__ import annotations

import _thread
import ctypes
import errno
import os
import stat

from shepherd.sandbox.helper import linux, seccomp_notify

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

CALLS = [number for name, number in linux.CALLS.items() if name.startswith("rename")]
_EXCHANGE = 2
_LARGE = 200
_OPEN_DIR = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def prepare(pid: int, number: int, arguments: list[int], device: int | None) -> None:
    """Copy up the directories that one intercepted call renames. `device` is the overlay's device number."""
    if number == linux.CALLS.get("rename"):
        paths = [(linux.AT_FDCWD, arguments[0])]
    else:
        paths = [(arguments[0], arguments[1])]
        if number == linux.CALLS["renameat2"] and arguments[4] & _EXCHANGE:
            paths.append((arguments[2], arguments[3]))
    for directory, address in paths:
        _prepare(_path(pid, ctypes.c_int(directory).value, address), device)


def _path(pid: int, directory: int, address: int) -> bytes:
    path = seccomp_notify.read_memory(pid, address, 4096).partition(b"\0")[0]
    start = b"/proc/%d/cwd" % pid if directory == linux.AT_FDCWD else b"/proc/%d/fd/%d" % (pid, directory)
    return os.path.join(start, path).rstrip(b"/")


def _prepare(path: bytes, device: int | None) -> None:
    above, name = os.path.split(path)
    if name in (b"", b".", b"..") or not stat.S_ISDIR(os.lstat(path).st_mode):
        return
    parent = os.open(above, os.O_RDONLY | os.O_DIRECTORY)
    try:
        status = os.fstat(parent)
        if status.st_dev != device:  # The command chose the path, which may lead anywhere.
            return
        aside = _spare_name()
        with _CopyingAhead(parent, name) as count:
            _move(parent, name, parent, aside, count)
        own_rename(parent, aside, parent, name)
        os.utime(parent, ns=(status.st_atime_ns, status.st_mtime_ns))
    finally:
        os.close(parent)


class _CopyingAhead:
    """Once a directory proves large, a second thread copies its files up, starting from the other end."""

    def __init__(self, parent: int, name: bytes) -> None:
        self._parent, self._name = parent, name
        self._moved = 0
        self._running = _thread.allocate_lock()
        self._is_over = False

    def __enter__(self) -> Callable[[], None]:
        return self._count

    def __exit__(self, *exception: object) -> None:
        self._is_over = True
        self._running.acquire()

    def _count(self) -> None:
        self._moved += 1
        if self._moved == _LARGE and self._running.acquire():
            try:
                _thread.start_new_thread(self._run, ())
            except RuntimeError:
                self._running.release()

    def _run(self) -> None:
        try:
            self._copy_up(self._parent, os.fsdecode(self._name))
        except (OSError, RecursionError):  # The two have met, or the other will meet the same fault.
            pass
        finally:
            self._running.release()

    def _copy_up(self, parent: int, name: str) -> None:
        fd = os.open(name, _OPEN_DIR, dir_fd=parent)
        try:
            with os.scandir(fd) as found:
                entries = list(found)
            while entries and not self._is_over:
                if (entry := entries.pop()).is_dir(follow_symlinks=False):
                    self._copy_up(fd, entry.name)
                elif entry.is_file(follow_symlinks=False):
                    os.close(os.open(entry.name, os.O_WRONLY | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd))
        finally:
            os.close(fd)


def _spare_name() -> bytes:
    return b".shepherd-rename-" + os.urandom(6).hex().encode()


def own_rename(source: int, old: bytes, target: int, new: bytes) -> None:
    """For the helper, which would wait for ever if its own call were intercepted."""
    linux.syscall("rename", linux.CALLS["renameat2"], source, old, target, new, 0, seccomp_notify.OWN_CALL)


def _move(source: int, old: bytes, target: int, new: bytes, count: Callable[[], None]) -> None:
    """Rename, rebuilding a lower directory entry by entry. On failure every entry is moved back."""
    count()
    try:
        own_rename(source, old, target, new)
        return
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
    original = os.open(old, _OPEN_DIR, dir_fd=source)
    try:
        status = os.fstat(original)
        os.mkdir(new, 0o700, dir_fd=target)
        copy = os.open(new, _OPEN_DIR, dir_fd=target)
        try:
            for name in map(os.fsencode, os.listdir(original)):
                _move(original, name, copy, name, count)
            for attribute in os.listxattr(original):
                if attribute.startswith("user."):
                    os.setxattr(copy, attribute, os.getxattr(original, attribute))
            os.fchown(copy, status.st_uid, status.st_gid)
            os.fchmod(copy, stat.S_IMODE(status.st_mode))
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.rmdir(old, dir_fd=source)
        except (OSError, RecursionError):
            for name in map(os.fsencode, os.listdir(copy)):
                own_rename(copy, name, original, name)
            os.rmdir(new, dir_fd=target)
            raise
        finally:
            os.close(copy)
    finally:
        os.close(original)
