"""The SQLite file: its transactions and its durability."""

from __future__ import annotations

import errno
import os
import resource
import sqlite3
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from shepherd.errors import ShepherdError, StorageError, StoreCorrupt, UnknownRef
from shepherd.trace.causes import outermost_missing, remedy
from shepherd.trace.storage.delayed_call import DelayedCall
from shepherd.trace.storage.schema import FORMAT, UPGRADES

FILE_NAME = "store.db"
APPLICATION_ID = 0x53485044
_BUSY_SECONDS = 60.0
_SYNC_DELAY = 0.05
"""Seconds from a transaction to its fsync. It is short, so that a checkpoint finds little left to wait for."""
_SHRINK_PAGES = 4096
_NEARLY_FULL_BYTES = 1 << 20

blob = bytearray
"""Wraps a parameter on a hot path. sqlite3 binds a bytearray at once, but first looks for an adapter for bytes."""


def check_present(db: sqlite3.Connection, seq: int) -> None:
    """Raise if gc has pruned the execution. Call this in the transaction that makes a new link to it."""
    if not db.execute("SELECT 1 FROM executions WHERE seq = ?", (seq,)).fetchone():
        raise UnknownRef(
            "That commit was on no branch, and `shepherd gc` has pruned it.", hint="Use another."
        )


class Database:
    """One connection, shared by the threads of a process.

    A transaction is in the write-ahead log when it returns, so it survives the death of the process. A thread
    forces the log to disk soon afterwards, which bounds what a power cut can take.
    """

    def __init__(self, directory: str) -> None:
        self.path = os.path.join(directory, FILE_NAME)
        self.lock = threading.RLock()
        self._syncer = DelayedCall(self._sync_late, _SYNC_DELAY)
        self._connection: sqlite3.Connection | None = None
        self._file: os.stat_result | None = None
        """The file that was last opened, to tell it from another that has taken its path."""
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise

    def _connect(self) -> sqlite3.Connection:
        """The connection, opened again if need be: commits stay readable after their scope has closed."""
        if self._connection is None:
            self.check_in_place()  # SQLite would make an empty database in the place of a missing one.
            self._connection = db = sqlite3.connect(
                self.path, timeout=_BUSY_SECONDS, isolation_level=None, check_same_thread=False
            )
            self._file = os.stat(self.path)
            db.execute("PRAGMA synchronous = NORMAL")
            db.execute("PRAGMA cache_size = -16384")
            # A checkpoint makes its writer wait for the disk twice, so they are few, and the log's blocks are reused.
            db.execute("PRAGMA wal_autocheckpoint = 8000")
            db.execute("PRAGMA journal_size_limit = 33554432")
        return self._connection

    def check_in_place(self) -> None:
        """Raise if the store has been moved or removed since it was opened."""
        if self._file is None:
            return
        try:
            found = os.stat(self.path)
        except (FileNotFoundError, NotADirectoryError):
            cause = f"{outermost_missing(self.path)} was moved or removed."
            hint = "Put it back, or open the project where it is now."
        except OSError:  # It may well be there, and using it will say what is wrong.
            return
        else:
            if self._connection is None or os.path.samestat(found, self._file):
                return
            cause = "It was moved or removed, and another has taken its place."
            hint = "Open the project again."
        raise StorageError(f"The store {os.path.dirname(self.path)} is gone. {cause}", hint=hint) from None

    def _prepare(self) -> None:
        found = self._format()
        if found == 0:
            self._use_wal()
        if found < FORMAT:
            with self.transaction() as db:
                for statement in ";".join(UPGRADES[self._format() :]).split(";"):
                    db.execute(statement)
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {FORMAT}")

    def _format(self) -> int:
        found: int = self.rows("PRAGMA user_version")[0][0]
        if found > FORMAT:
            raise StorageError(
                f"The store {self.path} has format {found}, newer than this release reads ({FORMAT}).",
                hint="Upgrade shepherd-substrate; the store was not changed.",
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

    def transaction(self) -> Transaction:
        return Transaction(self)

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
        with suppress(StorageError):  # Nobody waits here; the next write meets the same fault and reports it.
            self.sync()

    def close(self) -> None:
        with self.lock:
            self._syncer.finish()
            if self._connection is not None:
                self._connection.close()
                self._connection = None

    def _explain(self, error: Exception) -> ShepherdError:
        try:
            self.check_in_place()
        except StorageError as gone:
            return gone
        name = getattr(error, "sqlite_errorname", "")
        if name.startswith(("SQLITE_CORRUPT", "SQLITE_NOTADB")):
            return StoreCorrupt(
                f"The store {self.path} is damaged ({error}).",
                hint="`shepherd fsck --repair` saves what is whole.",
            )
        if name.startswith("SQLITE_BUSY"):
            advice = "Another process keeps it locked. Let that one finish, or end it."
        else:
            advice = remedy(self._system_error(name) or error)
        return StorageError(f"Cannot use the store {self.path}: {error}.", hint=advice)

    def _system_error(self, name: str) -> OSError | None:
        """What probably lies behind an SQLite error of that name, since SQLite does not pass on `errno`.

        None of the store's files is opened here, as closing it would release SQLite's locks.
        """
        directory = os.path.dirname(self.path)
        try:
            disk = os.statvfs(directory)
            if name.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_PERM")):
                os.close(os.open(directory, os.O_RDONLY))  # This fails if no descriptor is left.
                files = [
                    directory,
                    *filter(os.path.exists, (self.path + end for end in ("", "-wal", "-shm"))),
                ]
                if disk.f_flag & os.ST_RDONLY:
                    return OSError(errno.EROFS, name)
                if not all(os.access(file, os.R_OK | os.W_OK) for file in files):
                    return OSError(errno.EACCES, name)
        except OSError as error:
            return error
        is_full = disk.f_bavail * disk.f_frsize < _NEARLY_FULL_BYTES or (disk.f_files and not disk.f_favail)
        if name == "SQLITE_FULL" or (is_full and name.startswith(("SQLITE_IOERR", "SQLITE_CANTOPEN"))):
            return OSError(errno.ENOSPC, name)
        if name.removeprefix("SQLITE_IOERR_") in ("WRITE", "TRUNCATE", "SHMOPEN", "SHMSIZE"):
            is_limited = resource.getrlimit(resource.RLIMIT_FSIZE)[0] != resource.RLIM_INFINITY
            return OSError(errno.EFBIG if is_limited else errno.EIO, name)
        return None


class Transaction:
    """A block that writes all or nothing, under the database's lock. One that is opened inside another is part of it.

    Every recorded event opens a transaction, so this is a class: a generator would cost several times as much.
    """

    __slots__ = ("_database", "_db", "_is_outermost")

    def __init__(self, database: Database) -> None:
        self._database = database
        self._is_outermost = False

    def _begin(self, db: sqlite3.Connection) -> None:
        """Start the block. A subclass may write here."""
        if not db.in_transaction:
            self._is_outermost = True
            db.execute("BEGIN IMMEDIATE")

    def _commit(self, db: sqlite3.Connection) -> None:
        """End a block that succeeded. The lock is still held."""
        if self._is_outermost:
            db.execute("COMMIT")
            self._database._syncer.request()

    def _abort(self, error: BaseException) -> None:
        """Roll back, and raise one of Shepherd's errors in place of one of SQLite's."""
        try:
            if self._is_outermost:
                self._db.rollback()
        except sqlite3.Error as rollback_error:
            error = rollback_error
        if isinstance(error, sqlite3.Error):
            raise self._database._explain(error) from error

    def __enter__(self) -> sqlite3.Connection:
        self._database.lock.acquire()
        try:
            self._db = self._database._connect()
            self._begin(self._db)
        except BaseException as error:
            self.__exit__(type(error), error, None)
            raise
        return self._db

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        try:
            if error is not None:
                self._abort(error)
                return
            try:
                self._commit(self._db)
            except BaseException as commit_error:
                self._abort(commit_error)
                raise
        finally:
            self._database.lock.release()
