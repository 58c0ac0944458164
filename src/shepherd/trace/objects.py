"""Content-addressed, compressed bytes: file contents, directory nodes and commit bodies."""

from __future__ import annotations

import sqlite3
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import zstandard
from blake3 import blake3

from shepherd.errors import StoreCorrupt
from shepherd.trace.database import Database

CHUNK = 1 << 20
"""A file longer than this is stored as a list of pieces of this size."""

_ID_BYTES = 32
_COMPRESS_FROM = 256
_BUFFER_BYTES = 8 << 20


def digest(data: bytes) -> bytes:
    return blake3(data).digest()


class _Codecs(threading.local):
    def __init__(self) -> None:
        self.compress = zstandard.ZstdCompressor(level=1).compress
        self.decompress = zstandard.ZstdDecompressor().decompress


class Objects:
    """New objects wait in a bounded buffer, and are written with the next transaction that may need them."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._codecs = _Codecs()
        self._pending: dict[bytes, tuple[bytes, bool, bytes]] = {}
        self._pending_bytes = 0

    def put(self, data: bytes) -> bytes:
        key = digest(data)
        if key in self._pending or (len(data) > 65536 and self._stored(key)):
            return key
        packed = self._codecs.compress(data) if len(data) >= _COMPRESS_FROM else data
        compressed = len(packed) < len(data)
        with self._database.lock:
            self._pending[key] = (key, compressed, packed if compressed else data)
            self._pending_bytes += len(packed) + 200
        if self._pending_bytes > _BUFFER_BYTES:
            self.flush()
        return key

    def _stored(self, key: bytes) -> bool:
        return bool(self._database.rows("SELECT 1 FROM objects WHERE id = ?", (key,)))

    @contextmanager
    def transaction(self) -> Iterator[sqlite3.Connection]:
        """A transaction that also stores the buffered objects. If it fails, they stay buffered."""
        with self._database.lock:
            with self._database.transaction() as db:
                db.executemany("INSERT OR IGNORE INTO objects VALUES (?, ?, ?)", self._pending.values())
                yield db
            self._pending.clear()
            self._pending_bytes = 0

    def flush(self) -> None:
        if self._pending:
            with self.transaction():
                pass

    def get(self, key: bytes) -> bytes:
        if (waiting := self._pending.get(key)) is not None:
            return self.unpack(*waiting)
        rows = self._database.rows("SELECT compressed, data FROM objects WHERE id = ?", (key,))
        return self.unpack(key, *(rows[0] if rows else (False, None)))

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
            content = self._codecs.decompress(data) if compressed else data
            if digest(content) == key:
                return content
        except (zstandard.ZstdError, TypeError):
            pass
        raise self._corrupt(key, "damaged in")

    def _corrupt(self, key: bytes, state: str) -> StoreCorrupt:
        return StoreCorrupt(
            f"Object {key.hex()} is {state} the store {self._database.path}. "
            "Restore the store from a backup; commits that do not need this object still work."
        )

    def put_file(self, read: Callable[[int], bytes]) -> tuple[bytes, int]:
        """Store a stream in bounded memory; give its id and size. `read` falls short only at the end."""
        pieces: list[bytes] = []
        size = 0
        while True:
            data = read(CHUNK)
            size += len(data)
            if data or not pieces:
                pieces.append(self.put(data))
            if len(data) < CHUNK:
                return (pieces[0] if size <= CHUNK else self.put(b"".join(pieces))), size

    def pieces(self, key: bytes, size: int) -> Iterator[bytes]:
        """The content of a file, piece by piece."""
        data = self.get(key)
        if size <= CHUNK:
            yield data
            return
        for offset in range(0, len(data), _ID_BYTES):
            yield self.get(data[offset : offset + _ID_BYTES])

    def get_file(self, key: bytes, size: int) -> bytes:
        return b"".join(self.pieces(key, size))
