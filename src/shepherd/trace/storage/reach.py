"""Reachability: the other executions and the objects that an execution depends on.

An execution is one occurrence of a commit: a row of the executions table, numbered by its `seq`.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from shepherd.trace import codec
from shepherd.trace.commits import Commit, Graph
from shepherd.trace.events import blobs_of
from shepherd.trace.storage.objects import CHUNK
from shepherd.trace.storage.trees import as_dir

_PAGE = 5000


def ancestry(graph: Graph, roots: Iterable[int]) -> set[int]:
    """The roots and every execution that they lead to. A link always goes to a lower number."""
    kept = set(roots)
    below = max(kept, default=0) + 1
    while rows := graph.database.rows(
        """SELECT seq, parent, other, iif(instr(CAST(info AS TEXT), '"scopes":'), info, NULL) FROM executions
        WHERE seq < ? ORDER BY seq DESC LIMIT ?""",
        (below, _PAGE),
    ):
        for below, parent, other, info in rows:
            if below in kept:
                kept.update(filter(None, (parent, other)))
                kept.update(codec.decode(info).get("scopes", {}).values() if info else ())
    return kept


def links(commit: Commit) -> list[int]:
    return [*filter(None, (commit.parent_seq, commit.other_seq)), *commit.info.get("scopes", {}).values()]


def history(graph: Graph, heads: Iterable[Commit]) -> list[Commit]:
    """As `ancestry`, oldest first, for a part of the store that is small enough to hold."""
    found = {commit.seq: commit for commit in heads}
    todo = list(found.values())
    while todo:
        for seq in links(todo.pop()):
            if seq not in found:
                todo.append(found.setdefault(seq, graph.get(seq)))
    return [found[seq] for seq in sorted(found)]


def commits(graph: Graph, seqs: Collection[int]) -> Iterator[Commit]:
    return map(graph.get, sorted(seqs))


class Reach:
    """Walks the objects of commits and snapshots. It yields each object once, however many need it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.seen: set[bytes] = {b""}
        self._opened: set[tuple[bytes, bool]] = set()
        """The same bytes can be a file's content and a node, so being seen does not mean being followed."""

    def _new(self, key: bytes) -> Iterator[bytes]:
        if key not in self.seen:
            self.seen.add(key)
            yield key

    def commit(self, commit: Commit, known: bytes = b"") -> Iterator[bytes]:
        """The objects that a commit needs, less what the snapshot `known` has in the same place."""
        yield from self._new(bytes.fromhex(commit.id))
        yield from self._new(commit.shell_key)
        for key, size in blobs_of(commit.event):
            yield from self._file(key, size)
        yield from self.snapshot(commit.snapshot, known)

    def snapshot(self, key: bytes, known: bytes = b"") -> Iterator[bytes]:
        todo = [(key, known)]
        while todo:
            node, known = todo.pop()
            if node == known or (node, True) in self._opened:
                continue
            self._opened.add((node, True))
            yield from self._new(node)
            before = self._graph.trees.node(known).entries
            for name, entry in self._graph.trees.node(node).entries.items():
                if entry.is_dir:
                    todo.append((entry.ref, as_dir(before.get(name)).ref))
                elif entry.is_file and entry != before.get(name):
                    yield from self._file(entry.ref, entry.size)

    def _file(self, key: bytes, size: int) -> Iterator[bytes]:
        yield from self._new(key)
        if size > CHUNK and (key, False) not in self._opened:
            self._opened.add((key, False))
            for piece in self._graph.objects.piece_ids(key):
                yield from self._new(piece)
