"""What a user can do about a system call that failed."""

from __future__ import annotations

import errno

_REMEDIES = {
    errno.ENOSPC: "Free some disk space.",
    errno.EDQUOT: "Free some disk space, or raise your quota.",
    errno.EMFILE: "Raise the limit on open files with `ulimit -n`.",
    errno.EACCES: "Check its permissions.",
    errno.EROFS: "Use a filesystem that can be written to.",
}


def remedy(error: BaseException, otherwise: str = "Mend that, then try again.") -> str:
    """The next step for the error's real cause."""
    return _REMEDIES.get(getattr(error, "errno", 0), otherwise)
