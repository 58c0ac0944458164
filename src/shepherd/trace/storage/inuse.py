"""Whether a store is in use: all who have it open share a lock, which moving or repairing it takes alone."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from shepherd.errors import ShepherdError
from shepherd.trace.storage.locks import Locks

_LOCK = 1 << 47
"""The lock's number, which is clear of the branches' and the writers' locks in the same file."""


def share(store: str) -> Locks:
    """The store counts as in use until the result is closed."""
    locks = Locks(os.path.join(store, "locks"))
    with suppress(OSError):  # A read-only store can still be read.
        if not locks.take(_LOCK, shared=True):
            locks.close()
            raise ShepherdError(
                f"The store {store} is being repaired, moved or removed.", hint="Let that finish."
            )
    return locks


@contextmanager
def exclusive(store: str) -> Iterator[None]:
    path = os.path.join(store, "locks")
    with closing(Locks(path)) as locks:
        if _has_any_lock(path) or not locks.take(_LOCK):
            raise ShepherdError(
                f"The store {store} is in use.",
                hint="Stop the runs, viewers and programs that have it open, and try again.",
            )
        yield


def _has_any_lock(path: str) -> bool:
    """Earlier releases hold only the locks of their branches and writers."""
    with open(path, "ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            return True
    return False
