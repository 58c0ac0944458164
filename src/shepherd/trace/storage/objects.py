"""Content-addressed, compressed bytes: file contents, directory nodes and commit bodies."""

from __future__ import annotations

import os
import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import zstandard
from blake3 import blake3

from shepherd.errors import StoreCorrupt
from shepherd.trace.storage.database import Database, Transaction, blob
from shepherd.trace.storage.writers import Writers

T = TypeVar("T")

CHUNK = 1 << 20
"""A file longer than this is stored as a list of pieces of this size."""

_ID_BYTES = 32
_COMPRESS_FROM = 256
_BUFFER_BYTES, _LEFT_BUFFERED = 8 << 20, 1 << 16
_OVERHEAD_BYTES = 200
"""Roughly the memory that a buffered object takes besides its data."""
_MAX_FOREIGN_BYTES = 256 << 20
# Storing an object again marks it as in use, and mends it if it was damaged.
_STORE = """INSERT INTO objects (id, compressed, data, writer) VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE
SET writer = excluded.writer, compressed = excluded.compressed, data = excluded.data WHERE writer < excluded.writer"""


def digest(data: bytes) -> bytes:
    return blake3(data).digest()


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress
        self.batch: object = None


def put_stream(put: Callable[[bytes], bytes], read: Callable[[int], bytes]) -> tuple[bytes, int]:
    """Hand a stream to `put` in bounded memory; give its id and size. `read` falls short only at the end."""
    pieces: list[bytes] = []
    size = 0
    while True:
        data = read(CHUNK)
        size += len(data)
        if data or not pieces:
            pieces.append(put(data))
        if len(data) < CHUNK:
            return (pieces[0] if size <= CHUNK else put(b"".join(pieces))), size


class Objects:
    """New objects wait in a bounded buffer, and are written with the next transaction that may need them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self.writers = Writers(os.path.dirname(database.path))
        self._local = _PerThread()
        self._pending: dict[bytes, tuple[bytes, bool, bytes]] = {}
        self._pending_bytes = 0
        self._batches: dict[bytes, object] = {}
        """The batch that alone wants each buffered object, if one does."""

    def put(self, data: bytes) -> bytes:
        key = digest(data)
        with self._database.lock:
            if key in self._pending:
                if self._batches[key] is not self._local.batch:
                    self._batches[key] = None
                return key
        self._buffer(key, *self._pack(data))
        return key

    def _pack(self, data: bytes) -> tuple[bool, bytes]:
        """Whether the data is worth compressing, and the bytes to store."""
        if len(data) < _COMPRESS_FROM:
            return False, data
        packed = self._local.compress(data)
        return (True, packed) if len(packed) < len(data) else (False, data)

    def _buffer(self, key: bytes, compressed: bool, data: bytes) -> None:
        with self._database.lock:
            self._batches[key] = None if key in self._pending else self._local.batch
            self._pending[key] = (key, compressed, data)
            self._pending_bytes += len(data) + _OVERHEAD_BYTES
        if self._pending_bytes > _BUFFER_BYTES:
            self.flush()

    @contextmanager
    def batch(self) -> Iterator[None]:
        """If this thread's work fails, what it buffered is dropped, so that a full disk blocks no later step."""
        self._local.batch = mine = object()
        try:
            yield
            if self._pending_bytes > _LEFT_BUFFERED:
                self.flush()
        except BaseException:
            with self._database.lock:
                for key in [key for key, batch in self._batches.items() if batch is mine]:
                    del self._batches[key]
                    self._pending_bytes -= len(self._pending.pop(key)[2]) + _OVERHEAD_BYTES
            raise
        finally:
            self._local.batch = None

    def put_stored(self, key: bytes, compressed: bool, data: bytes) -> bool:
        """Take an object as another store holds it. False if it is not what its id says."""
        try:
            if compressed and not 0 <= zstandard.frame_content_size(data) <= _MAX_FOREIGN_BYTES:
                return False
            self.unpack(key, compressed, data)
        except (StoreCorrupt, zstandard.ZstdError):
            return False
        self._buffer(key, compressed, data)
        return True

    def stored(self, key: bytes) -> tuple[bool, bytes]:
        """Whether an object is compressed, and its bytes as they are kept, verified."""
        row = self._row(key)
        self.unpack(key, *row)
        return row

    def _row(self, key: bytes) -> tuple[bool, bytes]:
        rows = self._database.rows("SELECT compressed, data FROM objects WHERE id = ?", (key,))
        if not rows:
            raise self._corrupt(key, "missing from")
        return bool(rows[0][0]), rows[0][1]

    def transaction(self) -> Transaction:
        """A transaction that also stores the buffered objects. If it fails, they stay buffered."""
        return _StoringTransaction(self)

    def insert(self, db: sqlite3.Connection, data: bytes) -> bytes:
        """Store an object at once, inside a `transaction`. It is quicker than `put` for a single object."""
        key = digest(data)
        compressed, packed = self._pack(data)
        db.execute(_STORE, (blob(key), int(compressed), blob(packed), self.writers.own))
        return key

    def _register_writer(self) -> None:
        try:
            with self._database.transaction() as db:
                self.writers.register(db)
        except BaseException:
            self.writers.close()
            raise

    def flush(self) -> None:
        if self._pending:
            with self.transaction():
                pass

    def get(self, key: bytes) -> bytes:
        if (waiting := self._pending.get(key)) is not None:
            return self.unpack(*waiting)
        return self.unpack(key, *self._row(key))

    def complete(self, prefix: bytes) -> bytes:
        """The id that starts with these bytes, of which there must be enough to make it unique."""
        rows = self._database.rows("SELECT id FROM objects WHERE id >= ? ORDER BY id LIMIT 1", (prefix,))
        if not rows or not rows[0][0].startswith(prefix):
            raise self._corrupt(prefix, "missing from")
        return bytes(rows[0][0])

    def unpack(self, key: bytes, compressed: bool, data: bytes | None) -> bytes:
        """The verified content of a row of the objects table."""
        if data is None:
            raise self._corrupt(key, "missing from")
        try:
            content = self._local.decompress(data) if compressed else data
            if digest(content) == key:
                return content
        except (zstandard.ZstdError, TypeError, MemoryError):
            pass
        raise self._corrupt(key, "damaged in")

    def _corrupt(self, key: bytes, state: str) -> StoreCorrupt:
        return StoreCorrupt(
            f"Object {key.hex()} is {state} the store {self._database.path}.",
            hint="`shepherd fsck` names the branches that need it; the others still work.",
        )

    def put_file(self, read: Callable[[int], bytes]) -> tuple[bytes, int]:
        return put_stream(self.put, read)

    def pieces(self, key: bytes, size: int) -> Iterator[bytes]:
        """The content of a file, piece by piece."""
        return map(self.get, [key] if size <= CHUNK else self.piece_ids(key))

    def part(self, key: bytes, size: int, offset: int, count: int) -> bytes:
        """Some bytes of a file, without reading the rest."""
        ids = [key] if size <= CHUNK else self.piece_ids(key)
        data = b"".join(map(self.get, ids[offset // CHUNK : (offset + count) // CHUNK + 1]))
        return data[offset % CHUNK : offset % CHUNK + count]

    def piece_ids(self, key: bytes) -> list[bytes]:
        data = self.get(key)
        return [data[offset : offset + _ID_BYTES] for offset in range(0, len(data), _ID_BYTES)]

    def load(self, key: bytes, decode: Callable[[bytes], T], data: bytes | None = None) -> T:
        """An object as the structure that it is meant to be. `data` is its content, if that is at hand."""
        try:
            return decode(self.get(key) if data is None else data)
        except (ValueError, RecursionError):
            raise self._corrupt(key, "not what it should be in") from None

    def get_file(self, key: bytes, size: int) -> bytes:
        return b"".join(self.pieces(key, size))


class _StoringTransaction(Transaction):
    __slots__ = ("_objects",)

    def __init__(self, objects: Objects) -> None:
        super().__init__(objects._database)
        self._objects = objects

    def _begin(self, db: sqlite3.Connection) -> None:
        objects = self._objects
        if objects.writers.own is None:
            objects._register_writer()
        super()._begin(db)
        if objects._pending:
            writer = objects.writers.own
            db.executemany(_STORE, ((*row, writer) for row in objects._pending.values()))

    def _commit(self, db: sqlite3.Connection) -> None:
        super()._commit(db)
        objects = self._objects
        if objects._pending:
            objects._pending.clear()
            objects._batches.clear()
            objects._pending_bytes = 0
