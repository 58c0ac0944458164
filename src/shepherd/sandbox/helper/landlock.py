"""Confining this process and its descendants without namespaces."""

from __future__ import annotations

import errno
import os
import stat
import struct

from shepherd.sandbox.helper import linux, seccomp

# System call numbers, which are the same on every processor.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_IO_URING_SETUP = 425
_X32_CALL_BIT = 0x40000000

_CREATE_RULESET_VERSION = 1
_RULE_PATH_BENEATH = 1
_SCOPE_ABSTRACT_UNIX_SOCKET, _SCOPE_SIGNAL = 1, 2

# Access rights.
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _MAKE_CHAR, _MAKE_BLOCK = 1, 2, 4, 8, 1 << 6, 1 << 11
_TRUNCATE = 1 << 14
_ALL = (1 << 15) - 1
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE

LEAST_VERSION = 3
"""Before this version (Linux 6.2), Landlock let any file be truncated."""
SIGNALS_VERSION = 6
"""From this version, Landlock can keep signals and abstract sockets from reaching outside."""


def version() -> int:
    try:
        return linux.syscall("landlock", _CREATE_RULESET, 0, 0, _CREATE_RULESET_VERSION) if linux.CALLS else 0
    except OSError:
        return 0


def confine(readable: list[str], writable: list[str], hidden: list[str], *, sockets: bool) -> None:
    scopes = (_SCOPE_ABSTRACT_UNIX_SOCKET | _SCOPE_SIGNAL) if version() >= SIGNALS_VERSION else 0
    attributes = struct.pack("3Q", _ALL, 0, scopes)  # The file rights, network rights and scopes to restrict.
    ruleset = linux.syscall("landlock", _CREATE_RULESET, attributes, len(attributes), 0)
    for path in readable:
        _allow(ruleset, os.path.realpath(path), _EXECUTE | _READ_FILE | _READ_DIR, hidden)
    for path in writable:
        _allow(ruleset, path, _ALL & ~_MAKE_CHAR & ~_MAKE_BLOCK, [])
    linux.restrict_children()
    linux.forbid_tracing()
    linux.syscall("landlock", _RESTRICT_SELF, ruleset, 0)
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
            linux.syscall("landlock", _ADD_RULE, ruleset, _RULE_PATH_BENEATH, rule, 0)
    finally:
        os.close(fd)


def _forbid_sockets() -> None:
    """Landlock lets UDP and the host's Unix sockets through, so no socket may be made, bar a connected pair."""
    seccomp.add_filter(
        [
            # Another architecture, or x32, numbers its calls differently.
            seccomp.load(seccomp.ARCHITECTURE),
            seccomp.jump_unless_equal(linux.CALLS["audit_arch"], "deny"),
            seccomp.load(seccomp.CALL_NUMBER),
            seccomp.jump_if_at_least(_X32_CALL_BIT, "deny"),
            seccomp.jump_if_equal(linux.CALLS["socket"], "deny"),
            seccomp.jump_if_equal(_IO_URING_SETUP, "deny"),  # io_uring can make sockets too.
            seccomp.finish(seccomp.ALLOW),
            "deny",
            seccomp.finish(seccomp.ERRNO | errno.EACCES),
        ]
    )
