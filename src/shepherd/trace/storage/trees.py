"""File trees as Merkle trees.

A directory has two hashes. `ref` names its stored node, which includes modification times. `tree` leaves the
times out, and is what a commit id covers. A large directory is split by the hash of its names, so that
changing one entry rewrites a few small nodes however many entries there are.
"""

from __future__ import annotations

import stat
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from zlib import crc32

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from shepherd.trace.storage.objects import Objects, digest

_LEAF_ENTRIES = 32
MAX_SPLITS = 8  # A CRC has eight hexadecimal digits.


class Entry(Struct, frozen=True, array_like=True, omit_defaults=True, gc=False):
    """A file, directory, link or FIFO."""

    mode: int
    mtime: int = 0
    size: int = 0
    """Bytes in a file, or entries in a directory."""
    ref: bytes = b""
    """A file's content, a directory's node (empty if it has no entries), or a link's target."""
    tree: bytes = b""
    owner: tuple[int, int] | None = None
    """None for the user who runs Shepherd."""
    xattrs: tuple[tuple[bytes, bytes], ...] = ()

    @property
    def is_dir(self) -> bool:
        return stat.S_ISDIR(self.mode)

    @property
    def is_file(self) -> bool:
        return stat.S_ISREG(self.mode)

    @property
    def is_link(self) -> bool:
        return stat.S_ISLNK(self.mode)

    def identity(self) -> tuple[object, ...]:
        """All that counts as content: everything but times."""
        return (self.mode, self.tree or self.ref, self.owner, self.xattrs)


EMPTY = Entry(stat.S_IFDIR | 0o755)


class Node(Struct, frozen=True, array_like=True, gc=False):
    split: bool
    entries: dict[bytes, Entry]


_NO_NODE = Node(False, {})
_decode = msgspec.msgpack.Decoder(Node).decode
_encode = msgspec.msgpack.encode


def bucket(name: bytes, depth: int) -> bytes:
    return b"%x" % (crc32(name) >> 4 * depth & 15)


def _grouped(entries: Mapping[bytes, Entry | None], depth: int) -> dict[bytes, dict[bytes, Entry | None]]:
    groups: dict[bytes, dict[bytes, Entry | None]] = {}
    for name, entry in entries.items():
        groups.setdefault(bucket(name, depth), {})[name] = entry
    return groups


def tree_id(node: Node) -> bytes:
    return digest(_encode((node.split, [(name, entry.identity()) for name, entry in node.entries.items()])))


def as_dir(entry: Entry | None) -> Entry:
    """The entry if it is a directory, else an empty one."""
    return entry if entry is not None and entry.is_dir else EMPTY


class Trees:
    def __init__(self, objects: Objects) -> None:
        self.objects = objects
        self.node = lru_cache(maxsize=4096)(self._load)

    def _load(self, ref: bytes) -> Node:
        return self.objects.load(ref, _decode) if ref else _NO_NODE

    def root(self, snapshot: bytes) -> Entry:
        """The top directory of a snapshot, for reading and updating."""
        return replace(EMPTY, ref=snapshot)

    def get(self, directory: Entry, name: bytes) -> Entry | None:
        node, depth = self.node(directory.ref), 0
        while node.split:
            node = self.node(node.entries.get(bucket(name, depth), EMPTY).ref)
            depth += 1
        return node.entries.get(name)

    def find(self, directory: Entry, parts: Sequence[bytes]) -> Entry | None:
        """The entry at a path, following no links."""
        entry: Entry | None = directory
        for part in parts:
            entry = self.get(as_dir(entry), part)
        return entry

    def entries(self, directory: Entry) -> dict[bytes, Entry]:
        node = self.node(directory.ref)
        if not node.split:
            return dict(node.entries)
        return {name: entry for part in node.entries.values() for name, entry in self.entries(part).items()}

    def content(self, entry: Entry) -> bytes:
        """A file's bytes, or a link's target."""
        return self.objects.get_file(entry.ref, entry.size) if entry.is_file else entry.ref

    def update(self, directory: Entry, changes: Mapping[bytes, Entry | None], depth: int = 0) -> Entry:
        """The directory with these entries set, or removed where None. The shape depends on names alone."""
        node = self.node(directory.ref)
        if node.split:
            parts = dict(node.entries)
            for key, group in _grouped(changes, depth).items():
                parts[key] = self.update(parts.get(key, EMPTY), group, depth + 1)
            if sum(part.size for part in parts.values()) > _LEAF_ENTRIES:
                return self._save(directory, True, {key: part for key, part in parts.items() if part.size})
            kept = {name: entry for part in parts.values() for name, entry in self.entries(part).items()}
        else:
            kept = {name: entry for name, entry in {**node.entries, **changes}.items() if entry is not None}
        if len(kept) <= _LEAF_ENTRIES or depth == MAX_SPLITS:
            return self._save(directory, False, kept)
        parts = {key: self.update(EMPTY, group, depth + 1) for key, group in _grouped(kept, depth).items()}
        return self._save(directory, True, parts)

    def put(self, directory: Entry, parts: Sequence[bytes], entry: Entry | None, now: int | None) -> Entry:
        """The directory with the entry at a path set, or removed if None. Missing directories are made.

        The directories on the way get the time `now`, or without it keep theirs.
        """
        if len(parts) > 1:
            entry = self.put(as_dir(self.get(directory, parts[0])), parts[1:], entry, now)
        updated = self.update(directory, {parts[0]: entry})
        return updated if now is None else replace(updated, mtime=now)

    def put_all(self, directory: Entry, entries: Mapping[tuple[bytes, ...], Entry | None], now: int) -> Entry:
        """As `put` for each path, the shorter ones first, but each directory is written once."""
        changes = {path[0]: entry for path, entry in entries.items() if len(path) == 1}
        deeper: dict[bytes, dict[tuple[bytes, ...], Entry | None]] = {}
        for path, entry in entries.items():
            if len(path) > 1:
                deeper.setdefault(path[0], {})[path[1:]] = entry
        for name, inner in deeper.items():
            before = changes[name] if name in changes else self.get(directory, name)
            changes[name] = self.put_all(as_dir(before), inner, now)
        return replace(self.update(directory, changes), mtime=now) if changes else directory

    def overlaid(self, old: Entry | None, new: Entry) -> Entry:
        """`new` copied onto `old`, as `cp -R` would leave it."""
        if not (old and old.is_dir and new.is_dir):
            return new
        added = self.differences(old, new)
        return self.update(old, {name: self.overlaid(was, now) for name, was, now in added if now})

    def _save(self, directory: Entry, split: bool, entries: dict[bytes, Entry]) -> Entry:
        if not entries:
            return replace(directory, size=0, ref=b"", tree=b"")
        node = Node(split, dict(sorted(entries.items())))
        return replace(
            directory,
            size=sum(part.size for part in entries.values()) if split else len(entries),
            ref=self.objects.put(_encode(node)),
            tree=tree_id(node),
        )

    def differences(self, old: Entry, new: Entry) -> Iterator[tuple[bytes, Entry | None, Entry | None]]:
        """The names in two directories whose entries differ, if only in time. Equal parts are not read."""
        if old.ref == new.ref:
            return
        left, right = self.node(old.ref), self.node(new.ref)
        if left.split and right.split:
            for key in sorted(left.entries.keys() | right.entries.keys()):
                yield from self.differences(left.entries.get(key, EMPTY), right.entries.get(key, EMPTY))
            return
        before, after = self.entries(old), self.entries(new)
        for name in sorted(before.keys() | after.keys()):
            was, now = before.get(name), after.get(name)
            if was != now:
                yield name, was, now
