"""The images of a store. Each is imported once, and layers that images share are imported once for all.

An image is a commit on no branch, whose parents are its layers. A branch's first commit refers to it, which keeps it.
The `images` table finds it again by keys: the digests of its layers, a builder's id, a fingerprint of its files.
"""

from __future__ import annotations

import os
import re
import shutil
import tarfile
import tempfile
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from fnmatch import fnmatchcase
from typing import IO, cast

import zstandard

from shepherd.errors import ImageError, InvalidValue
from shepherd.sandbox.images import archive, builders
from shepherd.sandbox.images.builders import Builder, Failed
from shepherd.sandbox.images.directory import DirectoryReader, fingerprint
from shepherd.sandbox.images.source import Image
from shepherd.sandbox.images.unpack import InvalidArchive, Unpacker
from shepherd.trace import images
from shepherd.trace.causes import remedy
from shepherd.trace.commits import Commit, State
from shepherd.trace.directory.scan import Progress
from shepherd.trace.events import Imported
from shepherd.trace.images import ROOT, Settings
from shepherd.trace.layout import PathLike, is_within
from shepherd.trace.storage.cache import Cache
from shepherd.trace.storage.location import STORE_NAME
from shepherd.trace.storage.locks import Locks
from shepherd.trace.storage.objects import digest
from shepherd.trace.storage.trees import EMPTY, Entry, as_dir
from shepherd.trace.store import Store

_REFERENCE = re.compile(r"[A-Za-z0-9][\w.:/@-]*", re.ASCII)
_ARCHIVE_NAME = re.compile(r"\.(tar|tgz|tar\.\w+)$")
_DOCKERFILE_NAME = re.compile(r"(.*\.)?(docker|container)file(\..*)?", re.IGNORECASE)
_FROM = re.compile(r"^([ \t]*FROM[ \t]+(?:--\S+[ \t]+)*|[ \t]*COPY[ \t].*?--from=)(\S+)", re.I | re.M)
_STAGE = re.compile(r"^[ \t]*FROM[ \t].*[ \t]AS[ \t]+(\S+)", re.I | re.M)
_UNREADABLE = (tarfile.TarError, EOFError, zlib.error, zstandard.ZstdError)
_LISTED = 5
_MAP_HINT = (
    "Or name a local root directory or archive in its place, with --image-map NAME=PATH or sp.Image(map=)."
)


def _mapped_image(name: str, map: Mapping[str, PathLike]) -> PathLike | None:
    short = name.removeprefix("docker.io/").removeprefix("library/")
    spellings = {name, short, short.removesuffix(":latest"), short if ":" in short else f"{short}:latest"}
    fitting = (map[each] for each in map if any(fnmatchcase(spelling, each) for spelling in spellings))
    return map.get(name) or next(fitting, None)


class Library:
    """Finds or imports the images of one store. The methods block, so call them in a thread."""

    def __init__(self, store: Store, cache: Cache, progress: Progress, warn: Callable[[str], None]) -> None:
        self._private = set(store.location.private)
        self._graph = store.graph
        self._trees = store.graph.trees
        self._cache = cache
        self._progress = progress
        self._warn = warn

    def get(self, image: Image) -> Commit:
        if isinstance(image.source, Commit):
            return image.source
        name = os.fsdecode(image.source)
        path = os.path.realpath(os.path.expanduser(name))
        if not os.path.exists(path):
            return self._named(name, image.map)
        with self._reading(name):
            if os.path.isdir(path) and not archive.is_oci_directory(path):
                return self._root_directory(path)
            if os.path.isfile(path) and _is_dockerfile(path):
                return self._dockerfile(os.path.abspath(os.path.expanduser(name)), image.map)
            key = f"archive:{fingerprint(path, ())}"
            return self._once(key, lambda: self._archive(path, os.path.basename(path)))

    def files(self, path: str | Commit) -> Commit:
        """Import any directory as the root of a commit, so that its files can be copied into branches."""
        if isinstance(path, Commit):
            return path
        with self._reading(path):
            return self._directory(os.path.realpath(path), self._private)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (InvalidArchive, InvalidValue) as problem:
            raise ImageError(
                f"{name} is refused: {str(problem).rstrip('.')}.", hint="Make the image again."
            ) from None
        except _UNREADABLE as error:
            raise ImageError(
                f"{name} is not a whole OCI, Docker or tar archive, nor a Dockerfile ({str(error).splitlines()[0]}).",
                hint="Save or download it again.",
            ) from None
        except OSError as error:
            raise ImageError(f"Cannot import {name}: {error}.", hint=remedy(error, "Check it.")) from error

    def _cached(self, key: str) -> Commit | None:
        rows = self._graph.database.rows("SELECT seq FROM images WHERE key = ?", (key,))
        return self._graph.get(rows[0][0]) if rows else None

    def _remember(self, key: str, commit: Commit) -> Commit:
        with self._graph.database.transaction() as db:
            db.execute("INSERT OR REPLACE INTO images VALUES (?, ?)", (key, commit.seq))
        return commit

    @contextmanager
    def _locked(self, key: str) -> Iterator[None]:
        """Hold the key's lock, which excludes all other threads and processes."""
        with closing(Locks(os.path.join(self._cache.path, "images.locks"))) as locks:
            started = time.monotonic()
            while not locks.take(int.from_bytes(digest(os.fsencode(key))[:7])):
                self._progress(
                    "Waiting for another import of the image, seconds", int(time.monotonic() - started)
                )
                time.sleep(0.05)
            yield

    def _once(self, key: str, make: Callable[[], Commit]) -> Commit:
        if (found := self._cached(key)) is not None:
            return found
        with self._locked(key):
            return self._cached(key) or self._remember(key, make())

    def _record(self, below: Commit | None, label: str, root: Entry, settings: Settings) -> Commit:
        top = images.snapshot(self._trees, root, settings)
        return self._graph.append(below, Imported(image=label), State(top.ref, top.tree))

    def _root_of(self, commit: Commit | None) -> Entry:
        return as_dir(self._trees.get(commit.root, ROOT)) if commit else EMPTY

    def _root_directory(self, path: str) -> Commit:
        if not any(os.path.lexists(os.path.join(path, name)) for name in ("bin", "usr")):
            candidates = (f"{path}/Dockerfile", f"{path}/Containerfile")
            files = [each for each in candidates if os.path.isfile(each)]
            advice = f"To build an image, give {files[0]}." if files else "Make one with debootstrap, say."
            raise ImageError(f"{path} is not a root filesystem: it has neither bin nor usr.", hint=advice)
        live = {os.path.join(path, name) for name in ("proc", "sys", "dev")}
        return self._directory(path, self._private | live)

    def _directory(self, path: str, excluded: set[str]) -> Commit:
        def make() -> Commit:
            reader = DirectoryReader(self._trees, self._progress, excluded)
            with self._trees.objects.batch():
                root = as_dir(reader.read(path))
            if lost := sorted(reader.unreadable):
                more = f" and {len(lost) - _LISTED:,} more" if len(lost) > _LISTED else ""
                self._warn(
                    f"In {path}, you may not read {', '.join(lost[:_LISTED])}{more}, so those are empty."
                )
            return self._record(None, os.path.basename(path), root, Settings())

        return self._once(f"directory:{fingerprint(path, excluded)}", make)

    def _archive(self, path: str, label: str) -> Commit:
        commit, chain = None, "layers:"
        with archive.opened(path) as (config, layers):
            for claimed, opener in layers:
                # The key names all layers so far. From the first layer without a digest, none is cached.
                chain = f"layers:{digest(f'{chain} {claimed}'.encode()).hex()}" if claimed and chain else ""
                commit = self._layer(commit, chain, claimed, opener)
        root = self._root_of(commit)
        env = {name: value for name, _, value in (each.partition("=") for each in config.env or ()) if name}
        account = images.account(self._trees, commit.root if commit else EMPTY, config.user or "")
        workdir = "/" + os.path.normpath(f"/{config.working_dir or ''}").lstrip("/")
        settings = Settings(workdir, account, env, entry_point=tuple(config.entrypoint or ()))
        return self._record(commit, label, root, settings)

    def _layer(self, below: Commit | None, key: str, claimed: str, opener: archive.Opener) -> Commit:
        def make() -> Commit:
            with opener() as stored, self._trees.objects.batch():
                layer = archive.Layer(stored)
                root = Unpacker(self._trees, self._root_of(below), self._progress).unpack(
                    cast(IO[bytes], layer)
                )
                found = layer.digest()
                if claimed and claimed != found:
                    raise InvalidArchive(f"its layer {claimed:.19} is damaged")
            return self._record(below, found[:19], root, Settings())

        return self._once(key, make) if key else make()

    @contextmanager
    def _scratch(self) -> Iterator[str]:
        with tempfile.TemporaryDirectory(dir=os.path.join(self._cache.path, self._cache.scratch)) as path:
            yield path

    def _fetch(self, builder: Builder, id: str, label: str) -> Commit:
        def make() -> Commit:
            with self._scratch() as scratch:
                path = os.path.join(scratch, "image.tar")
                builder.save(id, path)
                return self._archive(path, label)

        return self._once(f"id:{id}", make)

    def _named(self, name: str, map: Mapping[str, PathLike]) -> Commit:
        if (local := _mapped_image(name, map)) is not None:
            return self.get(Image(local))
        if not _REFERENCE.fullmatch(name) or _ARCHIVE_NAME.search(name) or _is_dockerfile(name):
            raise ImageError(
                f"There is no {name}.",
                hint="Give a root directory, an archive, a Dockerfile or a reference.",
            )
        key = f"name:{name}"
        try:
            with self._reading(name):
                for builder in builders.installed(self._progress):
                    if id := next(
                        filter(None, (builder.identify(each) for each in builder.spellings(name))), None
                    ):
                        return self._remember(key, self._fetch(builder, id, name))
                return self._once(key, lambda: self._pull(name))
        except Failed as failure:
            raise ImageError(
                f"{name} is no file here, and cannot be pulled. {failure}\n",
                hint=f"Check the name. {_MAP_HINT}",
            ) from None

    def _pull(self, name: str) -> Commit:
        builder, held = builders.holding([name], self._progress)
        return self._fetch(builder, builder.identify(held[name]) or held[name], name)

    def _dockerfile(self, path: str, map: Mapping[str, PathLike]) -> Commit:
        with open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read()
        own = {"scratch", *(name.lower() for name in _STAGE.findall(text))}
        names = [name for _, name in _FROM.findall(text) if name.lower() not in own and not name.isdecimal()]
        bases = {name: self.get(Image(local)) for name in names if (local := _mapped_image(name, map))}
        context = os.path.realpath(os.path.dirname(path))
        inputs = ascii([text, fingerprint(context, self._private), [each.tree for each in bases.values()]])

        def make() -> Commit:
            remote = [name for name in names if name not in bases and _REFERENCE.fullmatch(name)]
            builder, tags = builders.holding(remote, self._progress)
            tags |= {name: self._load_into(builder, base) for name, base in bases.items()}
            with self._scratch() as scratch:
                mapped = os.path.join(scratch, "Dockerfile")
                with open(mapped, "wb") as file:
                    file.write(
                        os.fsencode(_FROM.sub(lambda line: line[1] + tags.get(line[2], line[2]), text))
                    )
                id = builder.build(mapped, self._without_store(context, scratch), scratch)
            return self._fetch(builder, id, "/".join(path.split("/")[-3:]))

        try:
            return self._once(f"dockerfile:{digest(inputs.encode()).hex()}", make)
        except Failed as failure:
            hint = "Mend that, and try again."
            if set(names) != bases.keys():
                hint += f" If its base cannot be pulled, mend that. {_MAP_HINT}"
            raise ImageError(f"{path} cannot be built. {failure}\n", hint=hint) from None

    def _load_into(self, builder: Builder, base: Commit) -> str:
        """Give the builder one of the store's images, unless it has it already. Returns the image's tag there."""
        tag = f"localhost/shepherd-base:{base.tree[:24]}"
        with self._locked(tag):
            if not builder.identify(tag):
                settings = images.settings_of(self._trees, base.root) or Settings()
                with self._scratch() as scratch:
                    path = os.path.join(scratch, "base.tar")
                    layer = archive.write(
                        self._trees, self._root_of(base), settings, tag, path, self._progress
                    )
                    builder.load(path)
                self._remember(f"layers:{digest(f'layers: {layer}'.encode()).hex()}", base)
        return tag

    def _without_store(self, context: str, scratch: str) -> str:
        """A build must not see the trace, so a context that holds a store is copied without it."""
        held = [path for path in self._private if is_within(path, context) and os.path.exists(path)]
        if not held and not os.path.exists(f"{context}/{STORE_NAME}"):
            return context

        def stores(directory: str, names: list[str]) -> list[str]:
            return [name for name in names if name == STORE_NAME or f"{directory}/{name}" in held]

        return shutil.copytree(context, os.path.join(scratch, "context"), symlinks=True, ignore=stores)


def _is_dockerfile(path: str) -> bool:
    name = os.path.basename(path)
    if _DOCKERFILE_NAME.fullmatch(name) and not _ARCHIVE_NAME.search(name):
        return True
    if not os.path.isfile(path):
        return False
    with open(path, "rb") as file:
        start = file.read(1 << 16)
    return b"\0" not in start and bool(_FROM.search(start.decode("utf-8-sig", "replace")))
