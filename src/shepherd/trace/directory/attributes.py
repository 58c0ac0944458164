"""Changing the attributes of one of the user's files, while keeping all those that were not meant to change.

A tree holds only some of a file's attributes: no ACL, no label, and for an ordinary user no owner or group.
"""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager

from shepherd.trace.directory.scan import xattr_names
from shepherd.trace.storage.trees import Entry

_CONTENT_XATTRS = ("security.ima", "security.evm")
"""The kernel computes these attributes from a file's content, so they must not be copied to other content."""
_LABELS = "security."


def changed_owner(was: Entry, now: Entry) -> tuple[int, int]:
    """The user and group to give a file, each -1 if it stays. Only root can give a file away."""
    if os.geteuid() != 0:
        return -1, -1
    (old_user, old_group), (user, group) = (each.owner or (0, os.getegid()) for each in (was, now))
    return user if user != old_user else -1, group if group != old_group else -1


def change(fd: int, was: Entry, now: Entry) -> None:
    """Make the changes of owner, extended attributes and mode that lead from `was` to `now`, and no others."""
    mode = now.mode if now.mode != was.mode else os.fstat(fd).st_mode
    owner = changed_owner(was, now)
    if owner != (-1, -1):
        try_chown(fd, *owner)
    if was.xattrs != now.xattrs and hasattr(os, "setxattr"):
        old, new = dict(was.xattrs), dict(now.xattrs)
        with writable(fd):
            for name in (old.keys() - new.keys()) & set(map(os.fsencode, xattr_names(fd))):
                os.removexattr(fd, name)
            for name, value in new.items() - old.items():
                os.setxattr(fd, name, value)
    set_mode(fd, mode)  # A change of owner clears the set-id bits, so this comes last.


def try_chown(fd: int, user: int, group: int) -> bool:
    """Set the owner and group, where -1 is for one that stays. Says whether that was allowed."""
    status = os.fstat(fd)
    try:
        if user not in (-1, status.st_uid) or group not in (-1, status.st_gid):
            os.fchown(fd, user, group)
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.EINVAL):  # EINVAL: this namespace has no such id.
            raise
        return False
    return True


def set_mode(fd: int, mode: int) -> None:
    """Set a file's mode, unless the file has it already: only the owner may call chmod."""
    if stat.S_IMODE(os.fstat(fd).st_mode) != stat.S_IMODE(mode):
        os.fchmod(fd, stat.S_IMODE(mode))


@contextmanager
def writable(fd: int) -> Iterator[None]:
    """Within the block, a read-only file or directory of this user's own can be written to."""
    status = os.fstat(fd)
    # The chmod of someone outside its group would clear its set-group-id bit for good.
    keeps_bits = not status.st_mode & stat.S_ISGID or status.st_gid in (os.getegid(), *os.getgroups())
    is_hindered = not status.st_mode & stat.S_IWUSR and os.geteuid() != 0
    if not (is_hindered and status.st_uid == os.geteuid() and keeps_bits):
        yield
        return
    set_mode(fd, status.st_mode | stat.S_IWUSR)
    try:
        yield
    finally:
        set_mode(fd, status.st_mode)


def copy(source: int, target: int) -> None:
    """Give a new file the mode and all the extended attributes of another, ACL included."""
    wanted, inherited = _xattrs(source), _xattrs(target)
    for name in inherited.keys() - wanted.keys():
        if not name.startswith(_LABELS):
            os.removexattr(target, name)
    # An ACL can take away the write permission that the others need, so it is set last.
    for name, value in sorted(
        wanted.items() - inherited.items(), key=lambda pair: pair[0].startswith("system.")
    ):
        try:
            os.setxattr(target, name, value)
        except PermissionError:
            if name != "security.capability":  # Any write by an ordinary user drops that one.
                raise
    set_mode(target, os.fstat(source).st_mode)


def _xattrs(fd: int) -> dict[str, bytes]:
    return {name: os.getxattr(fd, name) for name in xattr_names(fd) if name not in _CONTENT_XATTRS}
