"""Content that no commit holds: shared memory, /dev/shm, System V segments, memfds, and deleted files that are open.

Any process can write to these in many ways, so changes are found by comparing hashes. Each fork gets its own copy.
"""

from __future__ import annotations

import errno
import fcntl
import os
import re
import stat
import struct

from shepherd.sandbox.checkpoint import abi, paths, procfs, ranges
from shepherd.sandbox.checkpoint.abi import PAGE, SYS
from shepherd.sandbox.checkpoint.refusal import Refusal

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from shepherd.sandbox.checkpoint.archive import Reader
    from shepherd.sandbox.checkpoint.memory import Area, Memory
    from shepherd.sandbox.checkpoint.parking import Parked
    from shepherd.sandbox.checkpoint.paths import Paths
    from shepherd.sandbox.checkpoint.records import Blob, Ranges, Record
    from shepherd.sandbox.checkpoint.tracee import Tracee

SHARED_DIRECTORY = "/dev/shm"
_CHUNK = 16 * PAGE
_MINCORE_PAGES = 1 << 17
_F_ADD_SEALS, _F_GET_SEALS = 1033, 1034
_MFD_CLOEXEC, _MFD_ALLOW_SEALING = 1, 2
_IPC_CREAT, _IPC_EXCL, _IPC_RMID, _IPC_SET, SHM_RDONLY, _SHM_DEST = 0o1000, 0o2000, 0, 1, 0o10000, 0o1000
_SHMID_DS = struct.Struct("iIIIII88x")


class _Source:
    """Where a blob can be read: parts of it, each with its reader and the shift from offsets to addresses."""

    def __init__(self, size: int, place: Record) -> None:
        self.size, self.place = size, place
        self.parts: list[tuple[int, int, Reader, int]] = []
        self.pages: Ranges = []
        self.is_whole = False

    def read_into(self, space: memoryview, offset: int) -> None:
        for start, end, read, shift in self.parts:
            low, high = max(start, offset), min(end, offset + len(space))
            if low < high:
                read(space[low - offset : high - offset], low + shift)


class BlobSaver:
    """Collects the blobs of one checkpoint. `defer` takes what is to be done once it has been written."""

    def __init__(self, defer: Callable[[Callable[[], object]], None]) -> None:
        self.sources: dict[str, _Source] = {}
        self._defer = defer

    def add_file(self, fd: int, place: Record) -> str:
        """Returns the blob's key."""
        status = os.fstat(fd)
        key = f"{status.st_dev}:{status.st_ino}"
        if key not in self.sources or not self.sources[key].is_whole:
            own = paths.reopen(fd, os.O_RDONLY)
            self._defer(lambda: os.close(own))
            place = {**place, "owner": paths.owner_of(status), "seals": _seals(own)}
            self.sources[key] = source = _Source(status.st_size, place)
            source.parts = [(0, status.st_size, lambda space, offset: os.preadv(own, [space], offset), 0)]
            source.pages, source.is_whole = _data_in(own, status.st_size), True
        return key

    def add_mapping(self, area: Area, memory: Memory, resident: Callable[[int, int], Ranges]) -> None:
        """Anonymous shared memory has no file that we may open, so it is read through a process that maps it."""
        mapping = area.mapping
        is_segment = re.fullmatch(r"/SYSV[0-9a-f]{8} \(deleted\)", area.name)
        mapping["path"], mapping["blob"] = (
            "",
            f"segment:{area.inode.partition(':')[2]}" if is_segment else area.inode,
        )
        source = self.sources.setdefault(mapping["blob"], _Source(0, {"name": "shared"}))
        first, shift = mapping["offset"], mapping["start"] - mapping["offset"]
        last = mapping["end"] - shift
        if is_segment and (first or last < source.size):
            raise Refusal("it has mapped only a part of a System V segment")
        if not source.is_whole and not any(
            start <= first and last <= end for start, end, _, _ in source.parts
        ):
            whole = [[mapping["start"], mapping["end"]]]
            present = whole if area.is_swapped else resident(mapping["start"], mapping["end"])
            source.size = max(source.size, last)
            source.parts.append((first, last, memory.read_into, shift))
            source.pages = ranges.union(
                [*source.pages, *([start - shift, end - shift] for start, end in present)]
            )

    def add_sandbox_wide(self) -> None:
        """What any process could open by name."""
        for kind, name in (("sem", "semaphores"), ("msg", "message queues")):
            if _sysv_rows(kind):
                raise Refusal(f"the sandbox has System V {name}")
        for row in _sysv_rows("shm"):
            self._add_segment(row)
        self._add_directory(SHARED_DIRECTORY)

    def _add_directory(self, directory: str) -> None:
        for name in sorted(os.listdir(directory)):
            status = os.lstat(path := f"{directory}/{name}")
            if stat.S_ISDIR(status.st_mode):
                self.sources[path] = _Source(0, {"directory": path, "owner": paths.owner_of(status)})
                self._add_directory(path)
            elif stat.S_ISREG(status.st_mode):
                fd = os.open(path, os.O_PATH | os.O_NOFOLLOW)
                try:
                    self.sources[self.add_file(fd, {"paths": []})].place["paths"].append(path)
                finally:
                    os.close(fd)
            elif not stat.S_ISSOCK(status.st_mode):
                raise Refusal(f"{path} is a link or a FIFO")

    def _add_segment(self, row: dict[str, str]) -> None:
        id, size = int(row["shmid"]), int(row["size"])
        address = abi.call(SYS.shmat, id, 0, SHM_RDONLY)
        self._defer(lambda: abi.call(SYS.shmdt, address))

        def read(space: memoryview, at: int) -> None:
            space[:] = abi.memory_at(at, len(space))

        owner = [int(row["uid"]), int(row["gid"]), int(row["perms"], 8)]
        source = _Source(size, {"segment": id, "key": int(row["key"]), "owner": owner})
        vector = abi.buffer(-(-size // PAGE))
        abi.call(SYS.mincore, address, size, vector)
        present = [[0, size]] if row["swap"] != "0" else _resident_ranges(vector.raw, 0)
        source.parts, source.is_whole = [(0, size, read, address)], True
        source.pages = [[start, min(end, size)] for start, end in present]
        self.sources[f"segment:{id}"] = source

    def describe(self) -> tuple[dict[str, Blob], dict[str, dict[tuple[int, int], int]]]:
        """The blobs, and the hash of each chunk of each."""
        blobs: dict[str, Blob] = {}
        hashes: dict[str, dict[tuple[int, int], int]] = {}
        for key, source in self.sources.items():
            space, hashes[key] = memoryview(bytearray(min(_CHUNK, source.size))), {}
            for start, end in source.pages:
                for at in range(start - start % _CHUNK, end, _CHUNK):
                    low, high = max(at, start), min(at + _CHUNK, end)
                    source.read_into(space[: high - low], low)
                    hashes[key][low, high] = hash(space[: high - low].tobytes())
            digest = hash(tuple(hashes[key].values()))
            blobs[key] = {"size": source.size, "pages": source.pages, "digest": digest, "place": source.place}
        return blobs, hashes


def resident_in(leader: Tracee, start: int, end: int) -> Ranges:
    """The pages of a shared mapping that exist. Reading the others would create them."""
    found: Ranges = []
    for first, last in ranges.pieces([[start, end]], _MINCORE_PAGES * PAGE):
        (result,) = leader.run([(SYS.mincore, first, last - first, bytes((last - first) // PAGE))])
        found += _resident_ranges(result.data, first)
    return found


def _resident_ranges(vector: bytes, start: int) -> Ranges:
    return [[start + run.start() * PAGE, start + run.end() * PAGE] for run in re.finditer(b"[^\0]+", vector)]


def _sysv_rows(kind: str) -> list[dict[str, str]]:
    try:
        header, *rows = map(str.split, procfs.read(f"sysvipc/{kind}").splitlines())
    except FileNotFoundError:
        return []
    return [dict(zip(header, row, strict=False)) for row in rows]


def _seals(fd: int) -> int:
    try:
        return fcntl.fcntl(fd, _F_GET_SEALS)
    except OSError:
        return 0


def _data_in(fd: int, size: int) -> Ranges:
    found: Ranges = []
    end = 0
    while end < size:
        try:
            start = os.lseek(fd, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno != errno.ENXIO:
                raise
            break
        found.append([start, end := os.lseek(fd, start, os.SEEK_HOLE)])
    return found


class BlobRestorer:
    """Makes each blob when it is first needed. `undo` takes what removes it again, and `defer` what closes it."""

    def __init__(
        self,
        parked: Parked,
        opener: Paths,
        set_kernel_value: Callable[[str, int], None],
        defer: Callable[[Callable[[], object]], None],
        undo: Callable[[Callable[[], object]], None],
    ) -> None:
        self._parked, self._blobs = parked, parked.checkpoint["blobs"]
        self._paths, self._set_kernel_value = opener, set_kernel_value
        self._defer, self._undo = defer, undo
        self._fds: dict[str, int] = {}

    def _content(self, key: str) -> list[tuple[int, memoryview]]:
        pages = ranges.pieces(self._blobs[key]["pages"], 1 << 30)
        return [
            (start, abi.memory_at(self._parked.addresses[key, 0] + start, end - start))
            for start, end in pages
        ]

    def segment_id(self, key: str) -> int | None:
        found: int | None = self._blobs[key]["place"].get("segment")
        return found

    def fd(self, key: str) -> int:
        if key not in self._fds:
            place = self._blobs[key]["place"]
            if "paths" in place:
                first, *others = place["paths"]
                fd = self._paths.open(first, os.O_RDWR | os.O_CREAT | os.O_EXCL, mode=0o600)
                for other in others:
                    os.link(first, other)
                self._undo(lambda: list(map(os.unlink, place["paths"])))
            else:
                fd = abi.call(
                    SYS.memfd_create, os.fsencode(place["name"])[:200], _MFD_CLOEXEC | _MFD_ALLOW_SEALING
                )
            self._fds[key] = fd
            self._defer(lambda: os.close(fd))
            os.ftruncate(fd, self._blobs[key]["size"])
            for offset, content in self._content(key):
                if os.pwrite(fd, content, offset) != len(content):
                    raise Refusal("there is no room for its shared memory")
            if "owner" in place:
                paths.set_owner(fd, place["owner"])
        return self._fds[key]

    def read_only(self, key: str) -> int:
        return paths.reopen(self.fd(key), os.O_RDONLY)

    def make_sandbox_wide(self) -> None:
        for key, blob in self._blobs.items():
            place = blob["place"]
            if "directory" in place:
                os.makedirs(place["directory"], exist_ok=True)
                fd = self._paths.open(place["directory"], os.O_PATH)
                paths.set_owner(fd, place["owner"])
                os.close(fd)
            elif "paths" in place:
                self.fd(key)
            elif "segment" in place:
                self._make_segment(key, blob["size"], place)

    def _make_segment(self, key: str, size: int, place: Record) -> None:
        uid, gid, mode = place["owner"]
        self._set_kernel_value("shm_next_id", place["segment"])
        id = abi.call(SYS.shmget, place["key"], size, _IPC_CREAT | _IPC_EXCL | 0o600)
        self._undo(lambda: abi.call(SYS.shmctl, id, _IPC_RMID))
        if id != place["segment"]:
            raise Refusal("this kernel cannot give a System V segment its old id")
        address = abi.call(SYS.shmat, id, 0, 0)
        for offset, content in self._content(key):
            abi.memory_at(address + offset, len(content))[:] = content
        abi.call(SYS.shmdt, address)
        abi.call(SYS.shmctl, id, _IPC_SET, _SHMID_DS.pack(0, uid, gid, 0, 0, mode & 0o777))

    def finish(self) -> None:
        """Once every mapping exists: seal the memfds, and mark the segments that go with their last user."""
        for key, blob in self._blobs.items():
            place = blob["place"]
            if key in self._fds and place.get("seals") and "paths" not in place:
                fcntl.fcntl(self._fds[key], _F_ADD_SEALS, place["seals"])
            if "segment" in place and place["owner"][2] & _SHM_DEST:
                abi.call(SYS.shmctl, place["segment"], _IPC_RMID)
