"""The SQLite file: its transactions and its durability."""

from __future__ import annotations

import os
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from shepherd.errors import ShepherdError, StorageError, StoreCorrupt, UnknownRef
from shepherd.trace.schema import FORMAT, UPGRADES

FILE_NAME = "store.db"
_APPLICATION_ID = 0x53485044
_BUSY_SECONDS = 60.0
_SYNC_DELAY = 0.05
"""Short enough that a checkpoint, which makes its writer wait for the disk, finds little left to force there."""
_SHRINK_PAGES = 4096


def check_present(db: sqlite3.Connection, seq: int) -> None:
    """For the transaction that makes a new link to an execution which no branch may have kept."""
    if not db.execute("SELECT 1 FROM executions WHERE seq = ?", (seq,)).fetchone():
        raise UnknownRef("That commit was on no branch, and `shepherd gc` has pruned it. Use another.")


class Database:
    """One connection, shared by the threads of a process.

    A transaction is in the write-ahead log when it returns, so it survives the death of the process. A timer
    forces the log to disk soon afterwards, which bounds what a power cut can take.
    """

    def __init__(self, directory: str) -> None:
        self.path = os.path.join(directory, FILE_NAME)
        self.lock = threading.RLock()
        self._timer: threading.Timer | None = None
        self._connection: sqlite3.Connection | None = None
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def _connect(self) -> sqlite3.Connection:
        """The connection, opened again if need be: commits stay readable after their scope has closed."""
        if self._connection is None:
            self._connection = db = sqlite3.connect(
                self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA cache_size = -16384")
            # A checkpoint makes its writer wait for the disk twice, so they are few, and the log's blocks are reused.
            db.execute("PRAGMA wal_autocheckpoint = 8000")
            db.execute("PRAGMA journal_size_limit = 33554432")
        return self._connection

    def _prepare(self) -> None:
        if (found := self._format()) == 0:
            self._use_wal()
        if found < FORMAT:
            with self.transaction() as db:
                for statement in ";".join(UPGRADES[self._format() :]).split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT}")

    def _format(self) -> int:
        found: int = self.rows("PRAGMA user_version")[0][0]
        if found > FORMAT:
            raise StorageError(
                f"The store {self.path} has format {found}, newer than this release reads ({FORMAT}). "
                "Upgrade shepherd-substrate; the store was not changed."
            )
        return found

    def _use_wal(self) -> None:
        # SQLite does not wait for this one lock, and several processes may be creating the store together.
        deadline = time.monotonic() + _BUSY_SECONDS
        while True:
            try:
                self._connect().execute("PRAGMA auto_vacuum = INCREMENTAL")
                self._connect().execute("PRAGMA journal_mode = WAL")
                return
            except sqlite3.Error as error:
                if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                    raise self._explain(error) from error
                time.sleep(0.005)

    def rows(self, sql: str, parameters: Sequence[object] = ()) -> list[Any]:
        with self.lock:
            try:
                return self._connect().execute(sql, parameters).fetchall()
            except sqlite3.Error as error:
                raise self._explain(error) from error

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """All or nothing. A transaction opened inside another is part of it."""
        with self.lock:
            try:
                db = self._connect()
                if db.in_transaction:
                    yield db
                    return
                db.execute("BEGIN IMMEDIATE")
                try:
                    yield db
                    db.execute("COMMIT")
                except BaseException:
                    db.rollback()
                    raise
            except sqlite3.Error as error:
                raise self._explain(error) from error
            if self._timer is None:
                self._timer = threading.Timer(_SYNC_DELAY, self._sync_late)
                self._timer.daemon = True
                self._timer.start()

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Within the block, the store is seen as of one instant. Nothing may be written."""
        with self.lock:
            self.rows("BEGIN")
            try:
                yield
            finally:
                self._connect().rollback()

    def shrink(self) -> None:
        """Give free pages back to the filesystem, a few at a time so that other writers get their turns."""
        for _ in range(0, self.rows("PRAGMA freelist_count")[0][0], _SHRINK_PAGES):
            with self.lock:
                try:
                    self._connect().executescript(f"PRAGMA incremental_vacuum({_SHRINK_PAGES})")
                except sqlite3.Error as error:
                    raise self._explain(error) from error
        self.rows("PRAGMA wal_checkpoint(PASSIVE)")

    def sync(self) -> None:
        """Return once every finished transaction is on the disk itself."""
        try:
            log = os.open(self.path + "-wal", os.O_RDONLY)
            try:
                getattr(os, "fdatasync", os.fsync)(log)
            finally:
                os.close(log)
        except OSError as error:
            raise self._explain(error) from error

    def _sync_late(self) -> None:
        self._timer = None
        with suppress(StorageError):  # Nobody waits here; the next write meets the same fault and reports it.
            self.sync()

    def close(self) -> None:
        with self.lock:
            if (timer := self._timer) is not None:
                timer.cancel()
                self._sync_late()
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def _explain(self, error: Exception) -> ShepherdError:
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return StoreCorrupt(
                f"The store {self.path} is damaged ({error}). Restore it from a backup, or move it aside."
            )
        return StorageError(
            f"Cannot use the store {self.path}: {error}. Check its permissions and the free disk space."
        )
