"""What executions depend on: other executions, and objects."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator

from shepherd.trace import codec
from shepherd.trace.commits import Commit, Graph
from shepherd.trace.events import ReadOutcome
from shepherd.trace.objects import CHUNK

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


def commits(graph: Graph, seqs: Collection[int]) -> Iterator[Commit]:
    return map(graph.get, sorted(seqs))


class Reach:
    """Gives each object once, however many commits or snapshots need it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.seen: set[bytes] = {b""}
        self._opened: set[tuple[bytes, bool]] = set()
        """The same bytes can be a file's content and a node, so being seen does not mean being followed."""

    def _new(self, key: bytes) -> Iterator[bytes]:
        if key not in self.seen:
            self.seen.add(key)
            yield key

    def commit(self, commit: Commit) -> Iterator[bytes]:
        yield from self._new(bytes.fromhex(commit.id))
        yield from self._new(commit.shell_key)
        if isinstance(commit.event, ReadOutcome) and commit.event.blob:
            yield from self._file(bytes.fromhex(commit.event.blob), commit.event.size)
        yield from self.snapshot(commit.snapshot)

    def snapshot(self, key: bytes) -> Iterator[bytes]:
        todo = [key]
        while todo:
            if (node := todo.pop(), True) in self._opened:
                continue
            self._opened.add((node, True))
            yield from self._new(node)
            for entry in self._graph.trees.node(node).entries.values():
                if entry.is_dir:
                    todo.append(entry.ref)
                elif entry.is_file:
                    yield from self._file(entry.ref, entry.size)

    def _file(self, key: bytes, size: int) -> Iterator[bytes]:
        yield from self._new(key)
        if size > CHUNK and (key, False) not in self._opened:
            self._opened.add((key, False))
            for piece in self._graph.objects.piece_ids(key):
                yield from self._new(piece)
