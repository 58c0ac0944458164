"""Confining this process and its descendants without namespaces."""

from __future__ import annotations

import errno
import os
import stat
import struct

from shepherd.sandbox.helper import linux

_CREATE, _ADD_RULE, _RESTRICT = 444, 445, 446
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _MAKE_CHAR, _MAKE_BLOCK = 1, 2, 4, 8, 1 << 6, 1 << 11
_TRUNCATE = 1 << 14
_ALL = (1 << 15) - 1
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE
_IO_URING_SETUP = 425
LEAST_VERSION = 3
"""Before it (Linux 6.2), any file could still be truncated."""
SIGNALS_VERSION = 6


def version() -> int:
    try:
        return linux.syscall("landlock", _CREATE, 0, 0, 1) if linux.CALLS else 0
    except OSError:
        return 0


def confine(readable: list[str], writable: list[str], hidden: list[str], *, sockets: bool) -> None:
    scoped = 3 if version() >= SIGNALS_VERSION else 0  # no signal or abstract socket reaches outside
    ruleset = linux.syscall("landlock", _CREATE, struct.pack("3Q", _ALL, 0, scoped), 24, 0)
    for path in readable:
        _allow(ruleset, os.path.realpath(path), _EXECUTE | _READ_FILE | _READ_DIR, hidden)
    for path in writable:
        _allow(ruleset, path, _ALL & ~_MAKE_CHAR & ~_MAKE_BLOCK, [])
    linux.restrict_children()
    linux.forbid_tracing()
    linux.syscall("landlock", _RESTRICT, ruleset, 0)
    os.close(ruleset)
    if not sockets:
        _forbid_sockets()


def _allow(ruleset: int, path: str, rights: int, hidden: list[str]) -> None:
    """A rule covers all under its path, so a directory that holds something hidden is allowed piece by piece."""
    if path in hidden or not os.path.exists(path):
        return
    if inside := [each for each in hidden if each.startswith(path + "/")]:
        for name in os.listdir(path) if os.access(path, os.R_OK | os.X_OK) else ():
            _allow(ruleset, f"{path}/{name}", rights, inside)
        rights &= _READ_DIR
    fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
    try:
        mode = os.fstat(fd).st_mode
        if not stat.S_ISLNK(mode):
            rule = struct.pack("=Qi", rights if stat.S_ISDIR(mode) else rights & _FOR_FILES, fd)
            linux.syscall("landlock", _ADD_RULE, ruleset, 1, rule, 0)
    finally:
        os.close(fd)


def _forbid_sockets() -> None:
    """Landlock lets UDP and the host's Unix sockets through, so no socket may be made, bar a connected pair."""
    linux.add_filter(
        [
            (linux.LOAD, 0, 0, 4),  # the architecture: another one numbers its calls differently
            (linux.JUMP_IF_EQUAL, 0, 5, linux.CALLS["audit"]),
            (linux.LOAD, 0, 0, 0),  # the call's number
            (linux.JUMP_IF_AT_LEAST, 3, 0, 0x40000000),  # x32
            (linux.JUMP_IF_EQUAL, 2, 0, linux.CALLS["socket"]),
            (linux.JUMP_IF_EQUAL, 1, 0, _IO_URING_SETUP),
            (linux.FINISH, 0, 0, linux.ALLOW),
            (linux.FINISH, 0, 0, 0x50000 | errno.EACCES),
        ]
    )
