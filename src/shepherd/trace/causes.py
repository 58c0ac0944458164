"""What a user can do about a system call that failed."""

from __future__ import annotations

import errno
import os

LIMITS = {
    errno.EMFILE: "Raise the limit on open files with `ulimit -n`.",
    errno.ENFILE: "The whole system has too many files open. End some programs, or raise `fs.file-max`.",
    errno.EAGAIN: "Raise the limit on processes and threads with `ulimit -u`, or your cgroup's `pids.max`.",
    errno.EFBIG: "Raise the limit on the size of a file with `ulimit -f`.",
    errno.ENOMEM: "Free some memory, or raise the limit on it with `ulimit -v`.",
}
"""The remedies for errors that mean the same whatever was attempted: a limit on resources was reached."""

_REMEDIES = {
    **LIMITS,
    errno.ENOSPC: "Free some disk space.",
    errno.EDQUOT: "Free some disk space, or raise your quota.",
    errno.EACCES: "Check its permissions.",
    errno.EPERM: "Check its owner and permissions.",
    errno.EROFS: "Use a filesystem that can be written to.",
    errno.EIO: "Check the disk's health and your quota on it.",
}


def remedy(error: BaseException, otherwise: str = "Mend that, then try again.") -> str:
    """The next step for the error's real cause."""
    if isinstance(error, RuntimeError) and str(error) == "can't start new thread":
        return LIMITS[errno.EAGAIN]
    if isinstance(error, MemoryError):
        return LIMITS[errno.ENOMEM]
    return _REMEDIES.get(getattr(error, "errno", 0), otherwise)


def outermost_missing(path: str) -> str:
    """For an absolute path that used to exist, the outermost part of it that is gone."""
    while not os.path.isdir(os.path.dirname(path)):
        path = os.path.dirname(path)
    return path
