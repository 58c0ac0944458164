"""Making lost executions again from their commits, which name their parents and their files by hash."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from time import time

from msgspec import Struct

from shepherd.errors import StoreCorrupt
from shepherd.trace import codec
from shepherd.trace.commits import FOREIGN, Graph
from shepherd.trace.images import ROOT
from shepherd.trace.layout import PROJECT
from shepherd.trace.storage.trees import tree_id

_MAX_TOP_BYTES = 4096
"""The top directory of a snapshot has only a few entries."""


class _Body(Struct):
    parents: tuple[str, ...]
    tree: str


class _Execution(Struct):
    seq: int
    depth: int
    snapshot: bytes
    time: float


_decode_body: codec.Decoder[_Body] = codec.Decoder(_Body)


def rebuild(graph: Graph, commit_ids: Mapping[int, bytes]) -> list[int]:
    """Give each of these executions a row again if it has none, and list those that got one."""
    present = {seq for (seq,) in graph.database.rows("SELECT seq FROM executions")}
    rebuilder, rebuilt = _Rebuilder(graph), []
    with graph.database.transaction():
        for seq in sorted(commit_ids.keys() - present):
            with suppress(StoreCorrupt, LookupError):
                rebuilder.add(seq, commit_ids[seq])
                rebuilt.append(seq)
    return rebuilt


class _Rebuilder:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @cached_property
    def _snapshots(self) -> dict[bytes, bytes]:
        """The store's snapshots by tree id. Those of one tree differ only in their times, and the latest is taken."""
        found = {}
        small = "SELECT id FROM objects WHERE length(data) < ? ORDER BY rowid"
        for (key,) in self._graph.database.rows(small, (_MAX_TOP_BYTES,)):
            with suppress(StoreCorrupt):
                node = self._graph.trees.node(key)
                if PROJECT in node.entries or ROOT in node.entries:
                    found[tree_id(node)] = key
        return found

    def _latest(self, id: str, before: int) -> _Execution:
        rows = self._graph.database.rows(
            "SELECT seq, depth, snapshot, time FROM executions WHERE commit_id = ? AND seq < ? ORDER BY seq DESC",
            (bytes.fromhex(id), before),
        )
        return _Execution(*rows[0])

    def add(self, seq: int, key: bytes) -> None:
        """Make an execution's row again. Raises LookupError if a parent or the files are lost too."""
        graph = self._graph
        body = graph.objects.load(key, _decode_body)
        parent, other, *_ = [*(self._latest(id, seq) for id in body.parents), None, None]
        tree = bytes.fromhex(body.tree)
        unchanged = parent is not None and tree_id(graph.trees.node(parent.snapshot)) == tree
        row = (
            seq,
            key,
            parent.seq if parent else None,
            other.seq if other else None,
            parent.depth + 1 if parent else 0,
            graph.event(key).kind,
            parent.snapshot if parent and unchanged else self._snapshots[tree],
            parent.time if parent else time(),
            codec.encode({"files": FOREIGN}),  # It may have come in a bundle, so no code is loaded for it.
        )
        with graph.database.transaction() as db:
            db.execute("INSERT INTO executions VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)", row)
