"""Who is writing to a store, so that collecting garbage never takes what one of them is about to use."""

from __future__ import annotations

import os
import sqlite3
from typing import NamedTuple

from shepherd.trace.storage.locks import Locks

_FIRST_LOCK = 1 << 48
"""The writers' locks are numbered from here, clear of the branches' locks in the same file."""

LAST_EXECUTION = """max(
    ifnull((SELECT max(seq) FROM executions), 0), ifnull((SELECT since FROM writers ORDER BY id DESC LIMIT 1), 0)
)"""
"""SQL for the highest number that an execution has ever had: none after the newest writer's `since` is pruned.
AUTOINCREMENT would keep that number too, but at the cost of writing one more page for each event."""


class Horizon(NamedTuple):
    """What was written by this writer or a later one, or after this execution, may still be in use."""

    writer: int
    seq: int


class Writers:
    """A process takes a number with its first write, and holds that number's lock until it closes the store."""

    def __init__(self, directory: str) -> None:
        self._locks = Locks(os.path.join(directory, "locks"))
        self.own: int | None = None

    def register(self, db: sqlite3.Connection) -> None:
        """Take a number. Use a transaction for this alone: a number that was rolled back would be given out again."""
        number = db.execute(f"INSERT INTO writers VALUES (NULL, {LAST_EXECUTION})").lastrowid
        assert number is not None
        self._locks.take(_FIRST_LOCK + number, shared=True)
        self.own = number

    def horizon(self, db: sqlite3.Connection) -> Horizon:
        """The horizon of the oldest living writer, which may be this one. The rows of older writers are deleted."""
        for number, seq in db.execute("SELECT id, since FROM writers ORDER BY id").fetchall():
            if number == self.own or self._locks.held_elsewhere(_FIRST_LOCK + number):
                db.execute("DELETE FROM writers WHERE id < ?", (number,))
                return Horizon(number, seq)
        raise AssertionError("the caller is a writer")

    def close(self) -> None:
        self.own = None
        self._locks.close()
