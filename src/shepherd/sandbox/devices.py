"""The host's devices that a user passes into sandboxes, such as a GPU."""

from __future__ import annotations

import glob
import os
import stat
from collections.abc import Sequence

from shepherd.errors import InvalidValue
from shepherd.trace.layout import PathLike

_OWN = ("/dev/pts", "/dev/ptmx", "/dev/shm", "/dev/fd", "/dev/std")
"""The starts of the paths that each sandbox has of its own."""


def _nodes(path: str) -> list[str]:
    if os.path.isdir(path):
        return [node for name in sorted(os.listdir(path)) for node in _nodes(os.path.join(path, name))]
    mode = os.stat(path).st_mode if os.path.exists(path) else 0
    return [path] if stat.S_ISCHR(mode) or stat.S_ISBLK(mode) else []


def checked_devices(given: Sequence[PathLike]) -> tuple[str, ...]:
    """The device files behind some paths in /dev, each of which may be a directory or have wildcards."""
    if isinstance(given, str | bytes | os.PathLike):
        raise InvalidValue("devices takes a list of paths.", hint=f"Write [{given!r}].")
    found: list[str] = []
    for pattern in (os.path.normpath(os.fsdecode(each)) for each in given):
        is_allowed = pattern.startswith("/dev/") and "\0" not in pattern
        paths = (
            [path for path in sorted(glob.glob(pattern)) if not path.startswith(_OWN)] if is_allowed else []
        )
        if not (nodes := [node for path in paths for node in _nodes(path)]):
            raise InvalidValue(
                f"There is no device {pattern!r} to pass in.",
                hint="Give a path in /dev, such as /dev/dri or /dev/nvidia*.",
            )
        found += nodes
    return tuple(dict.fromkeys(found))
