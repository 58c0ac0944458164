"""Importing the user's directory. It is only read, and a stat cache spares the files that did not change."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

import msgspec
from msgspec import Struct

from shepherd.errors import LimitExceeded, StorageError
from shepherd.trace.causes import remedy
from shepherd.trace.directory import excluded
from shepherd.trace.directory.scan import (
    OPEN_DIR,
    Mirror,
    Progress,
    Scanner,
    Stamp,
    check_depth,
    stamp,
    stamps_of,
)
from shepherd.trace.images import text_file
from shepherd.trace.layout import EXCLUDED, HOME, PREFIX, PROJECT, TMP, Path
from shepherd.trace.storage.durability import STAT_CACHE
from shepherd.trace.storage.location import STORE_NAME, Location
from shepherd.trace.storage.objects import digest
from shepherd.trace.storage.trees import EMPTY, Entry, Trees

Filter = Callable[[str], bool]
"""Says whether a path, from the top of what is being read, is wanted."""

_EMPTY_TMP_AND_HOME = {TMP: Entry(stat.S_IFDIR | 0o1777), HOME: Entry(stat.S_IFDIR | 0o700)}


class _Listing(Struct, array_like=True, gc=False):
    """A directory as last seen: its names, the stamp of each (encoded, to compare at once), its content."""

    names: bytes
    stamps: bytes
    subdirectories: dict[bytes, Entry]
    """The entries of the subdirectories, and the placeholders of excluded paths."""
    content: Entry
    own: Stamp | None = None
    """The directory's stamp, if it has no other names than these for as long as it keeps that."""


class _Cache(Struct, array_like=True):
    snapshot: bytes = b""
    listings: dict[bytes, _Listing] = {}


class Import(NamedTuple):
    root: Entry
    skipped: tuple[str, ...]
    previous: bytes
    """The snapshot of the import before this one, if any."""


class WorkTree(NamedTuple):
    """The project, or the Git work tree in which `prefix` leads to it."""

    top: Entry
    prefix: Path = ()


def without_project(trees: Trees) -> Entry:
    return trees.update(EMPTY, {PROJECT: EMPTY, **_EMPTY_TMP_AND_HOME})


def import_project(
    trees: Trees,
    project: str,
    location: Location,
    cache_directory: str,
    read: Callable[[Reader], WorkTree],
    progress: Progress | None = None,
    mirror: Mirror | None = None,
) -> Import:
    """The `mirror` gets the project less its Git directories, unless a stat cache spares reading it all."""
    if not os.path.isdir(project):
        raise StorageError(
            f"The project {project} has been moved or removed.", hint="Open it again where it is now."
        )
    path = os.path.join(cache_directory, STAT_CACHE + digest(os.fsencode(project)).hex()[:20])
    try:
        with open(path, "rb") as file:
            cache = msgspec.msgpack.decode(file.read(), type=_Cache)
    except (FileNotFoundError, msgspec.DecodeError):
        cache = _Cache()
    # Tell gc that the cache's snapshot is in use. If gc has pruned it already, its objects may be gone.
    with trees.objects.transaction() as db:
        writer = trees.objects.writers.own
        keep = "UPDATE imports SET writer = max(writer, ?) WHERE snapshot = ?"
        cache = cache if db.execute(keep, (writer, cache.snapshot)).rowcount else _Cache()
    reader = Reader(trees, project, location, progress, cache.listings)
    reader.mirror = None if cache.listings else mirror
    try:
        with trees.objects.batch():
            top, prefix = read(reader)
        parts = {PROJECT: top, **_EMPTY_TMP_AND_HOME}
        if prefix:
            parts[PREFIX] = text_file(trees, b"/".join(prefix), 0o600)
        if reader.left_out:
            parts[EXCLUDED] = text_file(trees, excluded.listing(reader.left_out), 0o600)
        root = trees.update(EMPTY, parts)
        with trees.objects.transaction() as db:
            db.execute("INSERT OR IGNORE INTO imports VALUES (?, ?)", (root.ref, writer))
            db.execute(keep, (writer, root.ref))
        if reader.listings != cache.listings:
            scratch = f"{path}.{os.urandom(4).hex()}"
            with open(scratch, "wb") as file:
                file.write(msgspec.msgpack.encode(_Cache(root.ref, reader.listings)))
            os.replace(scratch, path)
    except OSError as error:
        raise StorageError(
            f"Cannot import {os.path.join(project, reader.current)}: {error.strerror}.",
            hint=f"{remedy(error)} To leave a path out, name it in .shepherdignore.",
        ) from error
    return Import(root, tuple(sorted(reader.skipped)), cache.snapshot)


class Reader(Scanner):
    """Reads real directories. A directory called .git is left to the caller, since it may hold logins."""

    def __init__(
        self,
        trees: Trees,
        project: str,
        location: Location,
        progress: Progress | None,
        old: dict[bytes, _Listing],
    ) -> None:
        super().__init__(trees, progress)
        self.project = project
        self.listings: dict[bytes, _Listing] = {}
        self.current = ""
        self.left_out: list[str] = []
        self.repositories: list[str] = []
        """The directories of the project that have a .git of any kind, each as a prefix of paths."""
        self._old = old
        self._private = {
            (status.st_dev, status.st_ino) for status in map(os.stat, filter(os.path.isdir, location.private))
        }
        self._is_excluded = excluded.rule(project, location.store)
        self._elsewhere = ""
        self._wanted: Filter | None = None

    def read_project(self) -> Entry:
        self._elsewhere, self._wanted = "", None
        try:
            return self._walk(None, self.project, "")
        finally:
            self.mirror = None

    def read(self, directory: str, wanted: Filter) -> Entry:
        """Read a directory other than the project, by its real path."""
        self._elsewhere, self._wanted = f"{directory}/".removeprefix(f"{self.project}/"), wanted
        return self._walk(None, directory, self._elsewhere)

    def _walk(self, parent: int | None, name: str, prefix: str) -> Entry:
        check_depth(prefix)
        self.current = prefix
        fd = os.open(name, OPEN_DIR, dir_fd=parent)
        try:
            if self.mirror:
                self.mirror.begin_directory(prefix)
            entry = self.directory(fd, self._content(fd, prefix))
            if self.mirror:
                self.mirror.finish(prefix, entry)
            return entry
        except FileNotFoundError:
            if self.mirror:
                self.mirror.abandon()
            raise
        finally:
            os.close(fd)

    def _content(self, fd: int, prefix: str) -> Entry:
        key, own = os.fsencode(prefix), stamp(os.fstat(fd))
        old, is_filtered = self._old.get(key), bool(self._wanted or self._is_excluded)
        stamps: dict[str, Stamp] = {}
        subdirectories: dict[bytes, Entry] = {}
        unchanged = self._unchanged_leaves(fd, old) if old and old.own == own and not is_filtered else None
        names_here = (
            os.listdir(fd) if not old or unchanged is None else list(map(os.fsdecode, old.subdirectories))
        )
        if self._wanted:
            above = prefix.removeprefix(self._elsewhere)
            names_here = [name for name in names_here if self._wanted(above + name)]
        elif ".git" in names_here:
            self.repositories.append(prefix)
        for name in names_here:
            try:
                status = os.lstat(name, dir_fd=fd)
                is_dir = stat.S_ISDIR(status.st_mode)
                if is_dir and (name == STORE_NAME or (status.st_dev, status.st_ino) in self._private):
                    continue
                if self._is_excluded and (placeholder := self._placeholder(prefix + name, status.st_mode)):
                    subdirectories[os.fsencode(name)] = placeholder
                    self._mirror_empty(prefix + name, placeholder)
                elif not is_dir:
                    stamps[name] = stamp(status)
                elif name == ".git":
                    continue
                elif os.access(name, os.R_OK | os.X_OK, dir_fd=fd):
                    subdirectories[os.fsencode(name)] = self._walk(fd, name, f"{prefix}{name}/")
                else:
                    self.skipped.append(f"{prefix}{name} (unreadable directory)")
            except FileNotFoundError:
                continue
        is_whole = len(names_here) == len(stamps) + len(subdirectories) and ".git" not in stamps
        if old and unchanged is not None:
            if subdirectories == old.subdirectories:
                self.listings[key] = old
                return old.content
            stamps |= zip(os.fsdecode(old.names).split("/"), unchanged, strict=False)
        names, encoded = os.fsencode("/".join(stamps)), msgspec.msgpack.encode(list(stamps.values()))
        if old and (old.names, old.stamps, old.subdirectories) == (names, encoded, subdirectories):
            content = old.content
        else:
            entries, trusted = self._leaves(fd, prefix, stamps, old)
            encoded = msgspec.msgpack.encode(trusted)
            content = self.trees.update(EMPTY, {**entries, **subdirectories})
        is_known = is_whole and not is_filtered and self.settled(own)
        self.listings[key] = _Listing(names, encoded, subdirectories, content, own if is_known else None)
        return content

    def _unchanged_leaves(self, fd: int, old: _Listing) -> list[Stamp] | None:
        """The stamps of a directory's files, if all are as they were. This is the inner loop of a second import."""
        try:
            stamps = stamps_of(fd, old.names.split(b"/") if old.names else ())
        except FileNotFoundError:
            return None
        return stamps if msgspec.msgpack.encode(stamps) == old.stamps else None

    def _mirror_empty(self, path: str, entry: Entry) -> None:
        if self.mirror:
            if entry.is_dir:
                self.mirror.begin_directory(path)
            else:
                self.mirror.write(path, 0, b"")
            self.mirror.finish(path, entry)

    def _placeholder(self, path: str, mode: int) -> Entry | None:
        assert self._is_excluded is not None
        if os.path.isabs(path) or not (stat.S_ISDIR(mode) or stat.S_ISREG(mode)):
            return None
        if not self._is_excluded(path, stat.S_ISDIR(mode)):
            return None
        self.left_out.append(path)
        if len(self.left_out) > excluded.MAX_PATHS:
            raise LimitExceeded(
                f"{excluded.FILE_NAME} matches over {excluded.MAX_PATHS:,} paths.",
                hint="Name their directories.",
            )
        return EMPTY if stat.S_ISDIR(mode) else Entry(stat.S_IFREG | 0o444, ref=self.trees.objects.put(b""))

    def _leaves(
        self, fd: int, prefix: str, stamps: dict[str, Stamp], old: _Listing | None
    ) -> tuple[dict[bytes, Entry | None], list[Stamp | None]]:
        """The entries of these files, and their stamps for the stat cache: None for a stamp that is unreliable."""
        known: dict[bytes, Stamp | None] = {}
        before: dict[bytes, Entry] = {}
        if old is not None:
            old_stamps = msgspec.msgpack.decode(old.stamps, type=list[Stamp | None])
            known = dict(zip(old.names.split(b"/"), old_stamps, strict=False))
            before = self.trees.entries(old.content)
        entries: dict[bytes, Entry | None] = {}
        trusted: list[Stamp | None] = []
        for name, seen in stamps.items():
            raw = os.fsencode(name)
            entry = before.get(raw) if known.get(raw) == seen else None
            if entry is None:
                self.current = prefix + name
                with suppress(FileNotFoundError):
                    entry = self.leaf(fd, name, seen[4], prefix)
                if self.mirror and entry:
                    self.mirror.finish(prefix + name, entry)
            entries[raw] = entry
            trusted.append(seen if entry is not None and self.settled(seen) else None)
        return entries, trusted
