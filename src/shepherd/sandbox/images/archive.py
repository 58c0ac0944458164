"""Reading OCI and Docker archives, OCI directories and plain tar files of a root; and writing a Docker archive."""

from __future__ import annotations

import gzip
import hashlib
import io
import json
import os
import platform
import stat
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import IO, Any, NamedTuple, cast

import msgspec
import zstandard
from msgspec import Struct

from shepherd.sandbox.images.unpack import InvalidArchive, parts_of
from shepherd.trace.directory.scan import Progress
from shepherd.trace.images import Settings
from shepherd.trace.storage.trees import Entry, Trees

_ARCHITECTURE = {"x86_64": "amd64", "aarch64": "arm64"}.get(platform.machine(), platform.machine())
_MAX_JSON = 16 << 20
Opener = Callable[[], IO[bytes]]


class Config(Struct, rename="pascal"):
    env: list[str] | None = None
    user: str | None = None
    working_dir: str | None = None
    entrypoint: list[str] | None = None


class _RootFs(Struct):
    diff_ids: list[str] | None = None


class _Description(Struct):
    architecture: str = ""
    config: Config | None = None
    rootfs: _RootFs = msgspec.field(default_factory=_RootFs)


class _Blob(Struct):
    digest: str
    platform: dict[str, Any] = {}


class _Manifest(Struct):
    """An OCI manifest, or an index of manifests."""

    manifests: list[_Blob] = []
    config: _Blob | None = None
    layers: list[_Blob] = []


class _DockerManifest(Struct, rename="pascal"):
    config: str
    layers: list[str]


class Contents(NamedTuple):
    config: Config
    layers: list[tuple[str, Opener]]
    """The layers, lowest first, each with the SHA-256 that it has uncompressed, if the archive says."""


class Layer(io.RawIOBase):
    """A layer's bytes, uncompressed, and hashed as they are read."""

    def __init__(self, stored: IO[bytes]) -> None:
        start = stored.read(4)
        stored.seek(0)
        self._stream: Any = stored
        if start.startswith(b"\x1f\x8b"):
            self._stream = gzip.GzipFile(fileobj=stored)
        elif start == b"\x28\xb5\x2f\xfd":
            self._stream = zstandard.ZstdDecompressor().stream_reader(stored, read_across_frames=True)
        self._hash = hashlib.sha256()

    def read(self, size: int = -1) -> bytes:
        data = self._stream.read(size)
        self._hash.update(data)
        return bytes(data)

    def digest(self) -> str:
        while self.read(1 << 20):
            pass
        return f"sha256:{self._hash.hexdigest()}"


def is_oci_directory(path: str) -> bool:
    return all(os.path.isfile(os.path.join(path, name)) for name in ("oci-layout", "index.json"))


@contextmanager
def opened(path: str) -> Iterator[Contents]:
    if os.path.isdir(path):
        yield _read_oci(lambda name: open(os.path.join(path, name), "rb"))  # noqa: SIM115
        return
    with ExitStack() as stack:
        archive = stack.enter_context(tarfile.open(path))
        members = {os.fsdecode(b"/".join(parts_of(member.name))): member for member in archive}

        def member(name: str) -> IO[bytes]:
            try:
                file = archive.extractfile(members[os.fsdecode(b"/".join(parts_of(name)))])
            except KeyError:
                file = None
            if file is None:
                raise InvalidArchive(f"it lacks {name!r}")
            return file

        def whole() -> IO[bytes]:
            archive.fileobj.seek(0)
            return cast(IO[bytes], archive.fileobj)

        if "manifest.json" in members and not members.keys() & {"bin", "usr"}:
            yield _read_docker(member)
        elif {"oci-layout", "index.json"} <= members.keys():
            yield _read_oci(member)
        else:
            yield Contents(Config(), [("", whole)])


def _json(member: Callable[[str], IO[bytes]], name: str, kind: Any) -> Any:
    with member(name) as file:
        try:
            return msgspec.json.decode(file.read(_MAX_JSON), type=kind)
        except msgspec.DecodeError as error:
            raise InvalidArchive(f"its {name} is malformed ({error})") from None


def _read_docker(member: Callable[[str], IO[bytes]]) -> Contents:
    images = _json(member, "manifest.json", list[_DockerManifest])
    if len(images) != 1:
        raise InvalidArchive(f"it holds {len(images)} images, not one")
    return _contents(member, images[0].config, images[0].layers)


def _read_oci(member: Callable[[str], IO[bytes]]) -> Contents:
    def name(blob: _Blob) -> str:
        return os.fsdecode(b"/".join([b"blobs", *parts_of(blob.digest.replace(":", "/"))]))

    manifest: _Manifest = _json(member, "index.json", _Manifest)
    for _ in range(4):
        if manifest.config is not None:
            return _contents(member, name(manifest.config), [name(each) for each in manifest.layers])
        fitting = {
            name(each)
            for each in manifest.manifests
            if each.platform.get("architecture", _ARCHITECTURE) == _ARCHITECTURE
            and each.platform.get("os", "linux") == "linux"
        }
        if len(fitting) != 1:
            raise InvalidArchive(f"it holds {len(fitting)} images for Linux on {_ARCHITECTURE}, not one")
        manifest = _json(member, fitting.pop(), _Manifest)
    raise InvalidArchive("its indexes lead to no image")


def _contents(member: Callable[[str], IO[bytes]], config: str, layers: list[str]) -> Contents:
    description: _Description = _json(member, config, _Description)
    digests = description.rootfs.diff_ids or []
    digests = digests if len(digests) == len(layers) else [""] * len(layers)
    openers = [partial(member, name) for name in layers]
    return Contents(description.config or Config(), list(zip(digests, openers, strict=True)))


class _Pieces(io.RawIOBase):
    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._left = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        self._left = self._left or memoryview(next(self._pieces, b""))
        count = min(len(buffer), len(self._left))
        buffer[:count] = self._left[:count]
        self._left = self._left[count:]
        return count


def write(trees: Trees, root: Entry, settings: Settings, tag: str, path: str, progress: Progress) -> str:
    """Write a Docker archive of one layer. Returns that layer's digest."""

    def add(archive: tarfile.TarFile, directory: Entry, prefix: str) -> None:
        for name, entry in sorted(trees.entries(directory).items()):
            member = tarfile.TarInfo(prefix + os.fsdecode(name))
            member.mode, member.mtime = stat.S_IMODE(entry.mode), entry.mtime // 1_000_000_000
            member.uid, member.gid = entry.owner or (0, 0)
            if entry.is_file:
                member.size = entry.size
                archive.addfile(
                    member, io.BufferedReader(_Pieces(trees.objects.pieces(entry.ref, entry.size)))
                )
            else:
                member.type = tarfile.DIRTYPE if entry.is_dir else tarfile.FIFOTYPE
                if entry.is_link:
                    member.type, member.linkname = tarfile.SYMTYPE, os.fsdecode(entry.ref)
                archive.addfile(member)
            if entry.is_dir:
                add(archive, entry, f"{member.name}/")
        progress("Handing the base image to the builder", len(archive.getmembers()))

    with tempfile.TemporaryFile(dir=os.path.dirname(path)) as layer, tarfile.open(path, "w") as outer:
        with tarfile.open(fileobj=layer, mode="w") as inner:
            add(inner, root, "")
        layer.seek(0)
        digest = f"sha256:{hashlib.file_digest(layer, 'sha256').hexdigest()}"
        owner = settings.account.owner
        config = {
            "Env": [f"{name}={value}" for name, value in settings.env.items()],
            "User": f"{owner[0]}:{owner[1]}" if owner else "",
            "WorkingDir": "" if settings.workdir == "/" else settings.workdir,
            "Entrypoint": settings.entry_point or None,
        }
        description = {
            "architecture": _ARCHITECTURE,
            "os": "linux",
            "config": config,
            "rootfs": {"type": "layers", "diff_ids": [digest]},
            "history": [{"created_by": "shepherd"}],
        }
        manifest = [{"Config": "config.json", "RepoTags": [tag], "Layers": ["layer.tar"]}]
        files = {"config.json": description, "manifest.json": manifest}
        texts = {name: io.BytesIO(json.dumps(value).encode()) for name, value in files.items()}
        for name, file in {"layer.tar": layer, **texts}.items():
            member = tarfile.TarInfo(name)
            member.size = file.seek(0, os.SEEK_END)
            file.seek(0)
            outer.addfile(member, file)
    return digest
