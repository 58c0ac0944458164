"""Checking that commits and trees are whole and well formed, be they from a damaged disk or from a stranger."""

from __future__ import annotations

import stat
from typing import NamedTuple

from shepherd.errors import StoreCorrupt
from shepherd.trace.commits import Commit, Graph
from shepherd.trace.events import blobs_of
from shepherd.trace.images import IMAGE, ROOT, settings_of
from shepherd.trace.layout import EXCLUDED, HOME, PREFIX, PROJECT, TMP, prefix_of
from shepherd.trace.storage.objects import CHUNK
from shepherd.trace.storage.trees import EMPTY, MAX_SPLITS, Entry, bucket, tree_id

MAX_DEPTH = 256
MAX_ENTRIES = 50_000_000
MAX_TREE_BYTES = 1 << 42
_MAX_NAME, _MAX_LINK = 255, 4095
_KINDS = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK, stat.S_IFIFO)


class _Summary(NamedTuple):
    """A verified node: its tree id and its number of names, and the entries, bytes and levels of all under it."""

    tree: bytes
    names: int
    entries: int
    size: int
    height: int


def _require(condition: object, key: bytes, problem: str) -> None:
    if not condition:
        raise StoreCorrupt(f"Object {key.hex()} is not valid: {problem}.", hint="Restore or export it again.")


def _is_name(name: bytes) -> bool:
    return (
        name not in (b"", b".", b"..") and b"/" not in name and b"\0" not in name and len(name) <= _MAX_NAME
    )


class Verifier:
    """Reads every object once. Each check raises StoreCorrupt, naming the object."""

    def __init__(self, graph: Graph, *, contents: bool = True) -> None:
        """Without `contents`, files are taken to be there, and are not read."""
        self._graph = graph
        self._contents = contents
        self._nodes: dict[tuple[bytes, bytes], _Summary] = {}
        self._files: set[tuple[bytes, int]] = set()

    def commit(self, commit: Commit, parent: Commit | None, other: Commit | None) -> None:
        key = bytes.fromhex(commit.id)
        linked = [each.id for each in (parent, other if commit.event.kind == "merge" else None) if each]
        _require(list(commit.parents) == linked, key, "its parents are not those that it is linked to")
        _require(commit.index == (parent.index + 1 if parent else 0), key, "it is out of place in its log")
        try:
            _ = commit.shell, commit.usage
            for blob, size in blobs_of(commit.event):
                self._file(blob, size)
        except ValueError as error:
            _require(False, key, str(error))
        _require(
            self.snapshot(commit.snapshot).hex() == commit.tree, key, "its files are not those that it names"
        )

    def snapshot(self, key: bytes) -> bytes:
        """Verify a snapshot, and return its tree id."""
        summary = self._node(key, b"", 0)
        _require(summary.names <= 5, key, "it is not the top of a tree")
        trees = self._graph.trees
        top = trees.entries(trees.root(key))
        fitting = (
            each.is_file if name in (EXCLUDED, IMAGE, PREFIX) else each.is_dir for name, each in top.items()
        )
        known = top.keys() - {EXCLUDED} in (
            {PROJECT, TMP, HOME},
            {PROJECT, TMP, HOME, PREFIX},
            {ROOT, IMAGE},
        )
        _require(known and all(fitting), key, "it is no snapshot")
        settings_of(trees, trees.root(key))
        _require(top.get(PREFIX, EMPTY).size <= _MAX_LINK, key, "its project lies too deep")
        _require(all(map(_is_name, prefix_of(trees, trees.root(key)))), key, "its project lies outside it")
        return summary.tree

    def _node(self, key: bytes, buckets: bytes, depth: int) -> _Summary:
        """Verify a node. In a split directory, `buckets` is the path from the directory's own node to this one."""
        if not key:
            return _Summary(b"", 0, 0, 0, 0)
        _require(depth <= MAX_DEPTH, key, f"it is nested more than {MAX_DEPTH} deep")
        if (summary := self._nodes.get((key, buckets))) is None:
            self._nodes[key, buckets] = summary = self._open(key, buckets, depth)
        _require(depth + summary.height <= MAX_DEPTH + 1, key, f"it is nested more than {MAX_DEPTH} deep")
        return summary

    def _open(self, key: bytes, buckets: bytes, depth: int) -> _Summary:
        node = self._graph.trees.node(key)
        _require(node.entries and not (node.split and len(buckets) >= MAX_SPLITS), key, "it is no directory")
        entries = size = height = 0
        for name, entry in node.entries.items():
            if node.split:
                _require(len(name) == 1 and entry.is_dir, key, "it is no directory")
            else:
                self._entry(key, name, entry)
                placed = all(bucket(name, n) == buckets[n : n + 1] for n in range(len(buckets)))
                _require(placed, key, "it has a name in the wrong place")
            entries += 1
            if entry.is_dir:
                inner = self._node(entry.ref, buckets + name if node.split else b"", depth + 1)
                _require(
                    (inner.tree, inner.names) == (entry.tree, entry.size), key, "it misdescribes a directory"
                )
                entries, size, height = entries + inner.entries, size + inner.size, max(height, inner.height)
            elif entry.is_file:
                size += entry.size
                _require(entry.size >= 0 and size <= MAX_TREE_BYTES, key, "it holds over 4 TiB")
                self._file(entry.ref, entry.size)
        _require(
            entries <= MAX_ENTRIES and size <= MAX_TREE_BYTES,
            key,
            f"it holds over {MAX_ENTRIES:,} files or 4 TiB",
        )
        names = sum(part.size for part in node.entries.values()) if node.split else len(node.entries)
        return _Summary(tree_id(node), names, entries, size, height + 1)

    def _entry(self, key: bytes, name: bytes, entry: Entry) -> None:
        _require(_is_name(name), key, f"it has a file called {name[:40]!r}")
        _require(
            0 <= entry.mode <= 0o177777 and stat.S_IFMT(entry.mode) in _KINDS,
            key,
            "it has a device or socket",
        )
        _require(entry.is_dir or entry.tree == EMPTY.tree, key, "it gives a file a directory's id")
        target = entry.ref if entry.is_link else b"."
        _require(0 < len(target) <= _MAX_LINK and b"\0" not in target, key, "it has an impossible link")
        _require(all(0 <= id < 0xFFFFFFFF for id in entry.owner or ()), key, "it has an impossible owner")
        _require(abs(entry.mtime) < 1 << 63, key, "it has an impossible time")
        for attribute, _ in entry.xattrs:
            own = attribute.startswith(b"user.") and not attribute.startswith(b"user.overlay.")
            _require(own and b"\0" not in attribute, key, f"it has the attribute {attribute[:40]!r}")

    def _file(self, key: bytes, size: int) -> None:
        if not self._contents or (key, size) in self._files:
            return
        if size <= CHUNK:
            _require(len(self._graph.objects.get(key)) == size, key, "it is not as long as its file")
        else:
            pieces = self._graph.objects.piece_ids(key)
            _require(len(pieces) == (size + CHUNK - 1) // CHUNK, key, "it is not as long as its file")
            for number, piece in enumerate(pieces):
                self._file(piece, min(CHUNK, size - number * CHUNK))
        self._files.add((key, size))
