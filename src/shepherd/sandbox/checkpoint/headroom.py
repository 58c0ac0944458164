"""Room for the helper's descriptors, without raising the limit that commands inherit."""

from __future__ import annotations

import fcntl
import os
import resource
from contextlib import contextmanager

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator

_USUAL_LIMIT = 1024


@contextmanager
def more_descriptors() -> Iterator[None]:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def set_aside(fd: int) -> int:
    """Move a descriptor that is to outlast `more_descriptors` out of the way of later commands, once there are many."""
    if fd < _USUAL_LIMIT // 4:
        return fd
    try:
        return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, _USUAL_LIMIT)
    finally:
        os.close(fd)
