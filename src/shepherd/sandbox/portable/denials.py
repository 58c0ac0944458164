"""Saying why a program failed, where the cause is the portable backend and the program's own error does not show it."""

from __future__ import annotations

import re

_CAUSES = {
    rb"SemLock|sem_open|shm_open|/dev/shm": "/dev/shm is closed, as it is the host's, so multiprocessing cannot work",
    rb"pty devices|openpty|pseudo-terminal|/dev/ptmx": "no terminal can be opened, as /dev/pts holds your own",
    rb"pyvenv\.cfg|bad interpreter": (
        "the project lies at another path, and a virtual environment's scripts name the real one; "
        "run `.venv/bin/python -m NAME` in place of `.venv/bin/NAME`"
    ),
}
_DENIED = re.compile(rb"Permission denied|out of pty devices")
_TAIL_BYTES = 2000


def explanation(stderr: bytes) -> bytes:
    """A line to add to the standard error of a command that has failed, or nothing."""
    tail = stderr[-_TAIL_BYTES:]
    causes = (
        [cause for sign, cause in _CAUSES.items() if re.search(sign, tail)] if _DENIED.search(tail) else []
    )
    return b"".join(
        f"[on the portable backend {cause}; the overlay backend has no such limit]\n".encode()
        for cause in causes
    )
