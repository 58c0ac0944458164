"""A checkpoint's file: pages, then their index, then the description, then a trailer.

A file holds only the pages that changed since its parent. A page belongs to a *stream*, which is a process's memory or
a blob, and its content is in the newest file of the chain that has it. Pages are compressed in *frames*. The writer
locks the file until it is whole. If nothing has changed, a symbolic link to the parent takes the file's place.
"""

from __future__ import annotations

import fcntl
import json
import os
import struct
import zlib
from contextlib import suppress

from shepherd.sandbox.checkpoint import ranges, zstd
from shepherd.sandbox.checkpoint.refusal import Refusal
from shepherd.sandbox.helper import renames
from shepherd.sandbox.helper.linux import AT_FDCWD

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Container
    from typing import Any

    from shepherd.sandbox.checkpoint.records import Checkpoint, Ranges

    Reader = Callable[[memoryview, int], object]
    """Fills a buffer with a stream's content from an address on."""
    Frame = tuple[str, Ranges, int, int, int]
    """A stream and some of its pages, then the offset, size and CRC of what the file holds for them."""

DIRECTORY = "processes"
"""In the cache."""
FRAME_BYTES = 1 << 19
_MAGIC = b"shepckp2"
_TRAILER = struct.Struct("8s16sQQ")
"""The magic, the parent's name, and the sizes of the index and the description."""
DAMAGED = "its image is damaged"
GONE = "its image is no longer in the cache"


def new_name() -> str:
    return os.urandom(8).hex()


def _packed(value: object) -> bytes:
    return zlib.compress(json.dumps(value, separators=(",", ":")).encode(), 1)


class Writer:
    def __init__(self, directory: str) -> None:
        self.name = new_name()
        self._path = f"{directory}/{self.name}"
        if not os.path.isdir(directory):
            os.makedirs(directory, 0o700, exist_ok=True)
        self.fd = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        fcntl.flock(self.fd, fcntl.LOCK_EX)
        self.size = 0
        self.page_bytes = 0
        """The size of its pages before compression."""
        self._frames: list[Frame] = []

    def _write(self, data: bytes | memoryview) -> None:
        while data:
            written = os.pwrite(self.fd, data, self.size)
            self.size, data = self.size + written, data[written:]

    def add(self, stream: str, pages: Ranges, read: Reader) -> None:
        longest = min(ranges.size(pages), FRAME_BYTES)
        content, space = memoryview(bytearray(longest)), memoryview(bytearray(longest))
        for frame in ranges.batches(pages, FRAME_BYTES):
            size = 0
            for start, end in frame:
                read(content[size : size + end - start], start)
                size += end - start
            stored = zstd.compress(content[:size], space)
            self._frames.append((stream, frame, self.size, len(stored), zlib.crc32(stored)))
            self.page_bytes += size
            self._write(stored)

    def become_link(self, name: str) -> None:
        os.symlink(name, link := f"{self._path}.link")
        renames.own_rename(AT_FDCWD, os.fsencode(link), AT_FDCWD, os.fsencode(self._path))
        os.close(self.detach())

    def give_up(self, why: str) -> None:
        """Leave only the reason, if there is room for that."""
        if self.fd >= 0:
            with suppress(OSError):
                os.ftruncate(self.fd, 0)
                self.size, self._frames = 0, []
                self.finish(why, "")
            os.close(self.detach())

    def detach(self) -> int:
        fd, self.fd = self.fd, -1
        return fd

    def finish(self, checkpoint: Checkpoint | str, parent: str) -> None:
        """The shared lock that is left keeps the file from eviction until `fd` is closed."""
        index, description = _packed(self._frames), _packed(checkpoint)
        self._write(
            index + description + _TRAILER.pack(_MAGIC, parent.encode(), len(index), len(description))
        )
        fcntl.flock(self.fd, fcntl.LOCK_SH)


def resolve(directory: str, name: str) -> str:
    """The name of the file itself. While a checkpoint is being written, that is not yet certain."""
    try:
        return os.readlink(f"{directory}/{name}")
    except OSError:
        return name


def _open_when_written(path: str) -> int:
    while True:
        fcntl.flock(fd := os.open(path, os.O_RDONLY), fcntl.LOCK_SH)
        if os.fstat(fd).st_nlink:
            return fd
        os.close(fd)  # A link has taken its place, or it has been evicted.


class File:
    """An open checkpoint file. Opening it waits for its writer."""

    def __init__(self, directory: str, name: str) -> None:
        try:
            self.fd = _open_when_written(f"{directory}/{name}")
        except FileNotFoundError:
            raise Refusal(GONE) from None
        self.name = resolve(directory, name)
        self.size = os.fstat(self.fd).st_size
        if (trailer := read_trailer(self.fd)) is None:
            os.close(self.fd)
            raise Refusal("its image is damaged, or was not written to its end")
        self.parent, self._index_size, self._description_size = trailer

    def _section(self, size: int, after: int) -> Any:
        try:
            return json.loads(
                zlib.decompress(os.pread(self.fd, size, self.size - _TRAILER.size - after - size))
            )
        except (zlib.error, ValueError):
            raise Refusal(DAMAGED) from None

    def description(self) -> Checkpoint:
        found: Checkpoint | str = self._section(self._description_size, 0)
        if isinstance(found, str):
            raise Refusal(found)
        return found

    def frames(self) -> list[Frame]:
        found: list[Frame] = self._section(self._index_size, self._description_size)
        return found

    def read(self, frame: Frame, into: memoryview, space: memoryview) -> None:
        """`into` has the size of the frame's pages. `space` is for their compressed form."""
        _, _, offset, size, crc = frame
        stored = into if size == len(into) else space[:size]
        if os.preadv(self.fd, [stored], offset) != size or zlib.crc32(stored) != crc:
            raise Refusal(DAMAGED)
        if stored is not into and not zstd.decompress(stored, into):
            raise Refusal(DAMAGED)


def chain(directory: str, name: str, until: Container[str]) -> list[str]:
    """The file and those that it rests on, newest first, as far as one that is among `until`."""
    names: list[str] = []
    while name and not (names and names[-1] in until):
        os.close((file := File(directory, name)).fd)
        if file.name in names:
            raise Refusal(DAMAGED)
        names.append(file.name)
        name = file.parent
    return names


def read_trailer(fd: int) -> tuple[str, int, int] | None:
    """The parent's name, and the sizes of the index and the description. None if the file is not whole."""
    rest = os.fstat(fd).st_size - _TRAILER.size
    if rest < 0:
        return None
    magic, parent, index, description = _TRAILER.unpack(os.pread(fd, _TRAILER.size, rest))
    if magic != _MAGIC or index + description > rest or not (parent.isalnum() or not any(parent)):
        return None
    return parent.rstrip(b"\0").decode(), index, description
