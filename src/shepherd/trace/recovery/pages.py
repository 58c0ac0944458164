"""Reading an SQLite file page by page, for when SQLite itself refuses it. See sqlite.org/fileformat.html."""

from __future__ import annotations

import os
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

INDEX_INTERIOR, TABLE_INTERIOR, INDEX_LEAF, TABLE_LEAF = 2, 5, 10, 13
"""The kinds of b-tree page. A table WITHOUT ROWID is laid out as an index."""
ROOT, FREE, FIRST_OVERFLOW, LATER_OVERFLOW, CHILD = 1, 2, 3, 4, 5
"""The roles that the pointer map gives to pages."""

_MAGIC = b"SQLite format 3\0"
_HEADER_BYTES, _LOG_HEADER_BYTES, _FRAME_HEADER_BYTES = 100, 32, 24
_DEFAULT_PAGE_BYTES = 4096
_LOCK_OFFSET = 1 << 30
# The codes by which a record's header gives the type of each value.
_FLOAT_CODE, _FIRST_BLOB_CODE = 7, 12
_NUMBER_BYTES = {1: 1, 2: 2, 3: 3, 4: 4, 5: 6, 6: 8, _FLOAT_CODE: 8}
_CONSTANTS = {0: None, 8: 0, 9: 1}
_GARBLED = (IndexError, KeyError, ValueError, struct.error)


class Row(NamedTuple):
    rowid: int | None
    values: list[Any]


class Pages:
    """The pages of a database file, numbered from 1. A page that cannot be read is all zeros.

    Closing the file drops the locks of SQLite's own connections to it, so this process may have none.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._file = os.open(path, os.O_RDONLY)
        self._log = os.open(f"{path}-wal", os.O_RDONLY) if os.path.exists(f"{path}-wal") else None
        header = _read(self._file, _HEADER_BYTES, 0)
        size = int.from_bytes(header[16:18]) if header.startswith(_MAGIC) else 0
        self._size = size if size >= 512 and size.bit_count() == 1 else _DEFAULT_PAGE_BYTES
        self.count = (os.fstat(self._file).st_size + self._size - 1) // self._size
        self._logged: dict[int, int] = {}
        """For each page that has a newer version in the write-ahead log, where that is."""
        if self._log is not None:
            self._read_log(self._log)
        header = self.page(1)
        self.user_version = int.from_bytes(header[60:64]) if header.startswith(_MAGIC) else None

    def _read_log(self, log: int) -> None:
        salt, uncommitted = _read(log, _LOG_HEADER_BYTES, 0)[16:24], {}
        step = _FRAME_HEADER_BYTES + self._size
        for offset in range(_LOG_HEADER_BYTES, os.fstat(log).st_size - step + 1, step):
            number, count, frame_salt = struct.unpack(">II8s", _read(log, 16, offset))
            if frame_salt != salt or not number:
                break
            uncommitted[number] = offset + _FRAME_HEADER_BYTES
            if count:  # The last frame of a transaction gives the size of the database.
                self._logged |= uncommitted
                self.count, uncommitted = min(count, max(self.count, *uncommitted)), {}

    def checkpoint(self) -> None:
        """Move the write-ahead log into the file, so that the file stands alone."""
        with open(self._path, "r+b") as file:
            for number in self._logged:
                os.pwrite(file.fileno(), self.page(number), (number - 1) * self._size)
            os.fsync(file.fileno())
        for suffix in ("-wal", "-shm"):
            with suppress(FileNotFoundError):
                os.unlink(self._path + suffix)

    def page(self, number: int) -> bytes:
        if self._log is not None and number in self._logged:
            return _read(self._log, self._size, self._logged[number])
        return _read(self._file, self._size, (number - 1) * self._size)

    def pointers(self) -> dict[int, tuple[int, int]]:
        """The role and the parent of each page, from the pointer map that auto-vacuum keeps."""
        found = {}
        span = self._size // 5 + 1  # A page of the map, and the pages that its 5-byte entries describe.
        for start in range(2, self.count + 1, span):
            first = start + 1 if (start - 1) * self._size == _LOCK_OFFSET else start
            entries = struct.iter_unpack(">BI", self.page(first)[: 5 * (span - 1)])
            for number, (role, parent) in zip(range(first + 1, start + span), entries, strict=False):
                if ROOT <= role <= CHILD and number <= self.count and parent <= self.count:
                    found[number] = role, parent
        return found

    def _cells(self, number: int) -> tuple[int, bytes, list[int]]:
        """A b-tree page's kind, or else 0; its bytes; and where its cells begin."""
        page, start = self.page(number), _HEADER_BYTES if number == 1 else 0
        kind, count = struct.unpack_from(">B2xH", page, start)
        start += 12 if kind in (INDEX_INTERIOR, TABLE_INTERIOR) else 8
        is_b_tree = kind in (INDEX_INTERIOR, TABLE_INTERIOR, INDEX_LEAF, TABLE_LEAF)
        if not is_b_tree or start + 2 * count > len(page):
            return 0, page, []
        return kind, page, list(struct.unpack_from(f">{count}H", page, start))

    def kind(self, number: int) -> int:
        return self._cells(number)[0]

    def children(self, number: int) -> list[int]:
        kind, page, cells = self._cells(number)
        if kind not in (INDEX_INTERIOR, TABLE_INTERIOR):
            return []
        last = (_HEADER_BYTES if number == 1 else 0) + 8
        return [int.from_bytes(page[offset : offset + 4]) for offset in (*cells, last)]

    def rows(self, number: int) -> Iterator[Row | None]:
        """The rows on one page, with None for each that cannot be read."""
        kind, page, cells = self._cells(number)
        for offset in cells if kind != TABLE_INTERIOR else ():
            try:
                row = self._row(kind, page, offset + 4 if kind == INDEX_INTERIOR else offset)
            except _GARBLED:
                row = None
            yield row

    def _row(self, kind: int, page: bytes, offset: int) -> Row:
        length, offset = _varint(page, offset)
        rowid = None
        if kind == TABLE_LEAF:
            rowid, offset = _varint(page, offset)
        local = self._local_bytes(kind, length)
        parts, left = [page[offset : offset + local]], length - local
        following = int.from_bytes(page[offset + local : offset + local + 4])
        while left > 0 and 1 < following <= self.count and len(parts) <= self.count:
            overflow = self.page(following)
            parts.append(overflow[4 : 4 + left])
            following, left = int.from_bytes(overflow[:4]), left - len(parts[-1])
        record = b"".join(parts)
        if len(record) != length or (rowid or 0) >> 63:
            raise ValueError("the record is cut short")
        return Row(rowid, _values(record))

    def _local_bytes(self, kind: int, length: int) -> int:
        """How much of a record lies on its own page. The rest is on a chain of overflow pages."""
        most = self._size - 35 if kind == TABLE_LEAF else (self._size - 12) * 64 // 255 - 23
        if length <= most:
            return length
        least = (self._size - 12) * 32 // 255 - 23
        fitting = least + (length - least) % (self._size - 4)
        return fitting if fitting <= most else least

    def close(self) -> None:
        os.close(self._file)
        if self._log is not None:
            os.close(self._log)


def _read(fd: int, count: int, offset: int) -> bytes:
    try:
        return os.pread(fd, count, offset).ljust(count, b"\0")
    except OSError:  # A bad sector.
        return bytes(count)


def _varint(data: bytes, offset: int) -> tuple[int, int]:
    """The number at the offset, and the offset after it."""
    value = 0
    for place in range(offset, offset + 8):
        value = value << 7 | data[place] & 0x7F
        if data[place] < 0x80:
            return value, place + 1
    return value << 8 | data[offset + 8], offset + 9


def _values(record: bytes) -> list[Any]:
    header_end, place = _varint(record, 0)
    values: list[Any] = []
    offset = header_end
    while place < header_end:
        code, place = _varint(record, place)
        if code in _CONSTANTS:
            values.append(_CONSTANTS[code])
            continue
        size = (code - _FIRST_BLOB_CODE) // 2 if code >= _FIRST_BLOB_CODE else _NUMBER_BYTES[code]
        data, offset = record[offset : offset + size], offset + size
        if code >= _FIRST_BLOB_CODE:
            values.append(data.decode() if code % 2 else data)  # An odd code stands for text.
        elif code == _FLOAT_CODE:
            values.append(struct.unpack(">d", data)[0])
        else:
            values.append(int.from_bytes(data, signed=True))
    if offset != len(record):
        raise ValueError("the record is not as long as its values")
    return values
