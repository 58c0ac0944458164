"""Renaming a directory that lies in a lower layer.

In a user namespace overlayfs answers EXDEV, which breaks even `git mv`. So seccomp holds each rename call,
the directory is rebuilt in the upper layer, and the call goes on as the program made it.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import stat
import struct

from shepherd.sandbox.helper import linux

_RECEIVE, _SEND = 0xC0502100, 0xC0182101
_NOTIFICATION = struct.Struct("QIIiIQ6q")
_RESPONSE = struct.Struct("QqiI")
_CONTINUE = 1
_EXCHANGE = 2
_OWN_CALL = 0x53485044
"""Put in the unused sixth argument, it lets the helper's own renames past the filter."""
_OPEN_DIR = os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW


def install() -> int:
    """Trap the renames of this process and its descendants. Gives the descriptor on which they arrive."""
    load, jump_if_equal, finish = linux.LOAD, linux.JUMP_IF_EQUAL, linux.FINISH
    calls = [number for name, number in linux.CALLS.items() if name.startswith("rename")]
    count = len(calls)
    program = [
        (load, 0, 0, 4),  # the architecture
        (jump_if_equal, 0, count + 1, linux.CALLS["audit"]),
        (load, 0, 0, 0),  # the call's number
        *((jump_if_equal, count - index, 0, number) for index, number in enumerate(calls)),
        (finish, 0, 0, linux.ALLOW),
        (load, 0, 0, 56),  # the sixth argument
        (jump_if_equal, 0, 1, _OWN_CALL),
        (finish, 0, 0, linux.ALLOW),
        (finish, 0, 0, 0x7FC00000),  # notify
    ]
    listener, uninterrupted = 8, 32  # The second came in Linux 5.19.
    try:
        return linux.add_filter(program, listener | uninterrupted)
    except OSError:
        return linux.add_filter(program, listener)


def serve(listener: int, device: int | None) -> None:
    """Handle one held call. Whatever goes wrong here, the call goes on and gets the kernel's own answer."""
    buffer = bytearray(_NOTIFICATION.size)
    try:
        fcntl.ioctl(listener, _RECEIVE, buffer)
    except OSError:  # The caller has died meanwhile.
        return
    ticket, pid, _, number, _, _, *arguments = _NOTIFICATION.unpack(buffer)
    if number == linux.CALLS.get("rename"):
        paths = [(linux.AT_FDCWD, arguments[0])]
    else:
        paths = [(arguments[0], arguments[1])]
        if number == linux.CALLS["renameat2"] and arguments[4] & _EXCHANGE:
            paths.append((arguments[2], arguments[3]))
    try:
        try:
            for directory, address in paths:
                _prepare(_path(pid, ctypes.c_int(directory).value, address), device)
        finally:
            fcntl.ioctl(listener, _SEND, _RESPONSE.pack(ticket, 0, 0, _CONTINUE))
    except (OSError, OverflowError, RecursionError):
        pass


def _path(pid: int, directory: int, address: int) -> bytes:
    memory = os.open(f"/proc/{pid}/mem", os.O_RDONLY)
    try:
        path = os.pread(memory, 4096, address).partition(b"\0")[0]
    finally:
        os.close(memory)
    start = b"/proc/%d/cwd" % pid if directory == linux.AT_FDCWD else b"/proc/%d/fd/%d" % (pid, directory)
    return os.path.join(start, path).rstrip(b"/")


def _prepare(path: bytes, device: int | None) -> None:
    above, name = os.path.split(path)
    if name in (b"", b".", b"..") or not stat.S_ISDIR(os.lstat(path).st_mode):
        return
    parent = os.open(above, os.O_RDONLY | os.O_DIRECTORY)
    try:
        status = os.fstat(parent)
        if status.st_dev != device:  # The path is the command's word, and may lead anywhere.
            return
        aside = _spare_name()
        _move(parent, name, parent, aside)
        _rename(parent, aside, parent, name)
        os.utime(parent, ns=(status.st_atime_ns, status.st_mtime_ns))
    finally:
        os.close(parent)


def _spare_name() -> bytes:
    return b".shepherd-rename-" + os.urandom(6).hex().encode()


def _rename(source: int, old: bytes, target: int, new: bytes) -> None:
    linux.syscall("rename", linux.CALLS["renameat2"], source, old, target, new, 0, _OWN_CALL)


def _move(source: int, old: bytes, target: int, new: bytes) -> None:
    """Rename, rebuilding a lower directory entry by entry. On failure every entry is moved back."""
    try:
        _rename(source, old, target, new)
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
                _move(original, name, copy, name)
            for attribute in os.listxattr(original):
                if attribute.startswith("user."):
                    os.setxattr(copy, attribute, os.getxattr(original, attribute))
            os.fchown(copy, status.st_uid, status.st_gid)
            os.fchmod(copy, stat.S_IMODE(status.st_mode))
            os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
            os.rmdir(old, dir_fd=source)
        except (OSError, RecursionError):
            for name in map(os.fsencode, os.listdir(copy)):
                _rename(copy, name, original, name)
            os.rmdir(new, dir_fd=target)
            raise
        finally:
            os.close(copy)
    finally:
        os.close(original)
