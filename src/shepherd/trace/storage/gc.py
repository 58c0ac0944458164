"""Pruning what no branch needs, while other processes go on writing.

Executions go first, in one transaction; whoever links to an old one checks in their own that it is still there.
Objects go afterwards, at leisure: each bears the number of the last writer that stored it, and only those from
before the oldest living writer are removed.
"""

from __future__ import annotations

import os
import sqlite3
import time
from contextlib import closing
from itertools import chain

from msgspec import Struct

from shepherd.errors import ShepherdError, StoreCorrupt
from shepherd.trace.commits import Graph
from shepherd.trace.directory.scan import Progress
from shepherd.trace.storage import reach
from shepherd.trace.storage.locks import Locks
from shepherd.trace.storage.writers import Horizon
from shepherd.trace.store import Store

_BATCH = 1000
_LOCK = 0
"""The number of gc's own lock. No branch has this id."""
_NEEDED = (
    "state != 'undone' OR EXISTS (SELECT 1 FROM directory_states WHERE seq > position AND seq <= undone_at)"
)
"""An apply that was undone still matters if the directory was imported while it stood."""
_ROOTS = f"""
SELECT head FROM branches UNION SELECT start FROM branches
UNION SELECT head FROM former_heads WHERE time > ?1
UNION SELECT seq FROM executions WHERE time > ?1 OR seq > ?2
UNION SELECT intent FROM in_flight WHERE branch IN (SELECT id FROM branches)
UNION SELECT source FROM applies WHERE {_NEEDED}"""
_SNAPSHOTS = f"""
SELECT snapshot FROM imports WHERE writer >= ?1 OR writer = (SELECT max(writer) FROM imports)
UNION SELECT before FROM applies WHERE {_NEEDED} UNION SELECT after FROM applies WHERE {_NEEDED}
UNION SELECT undo_from FROM applies WHERE state = 'undoing' UNION SELECT undo_to FROM applies WHERE state = 'undoing'"""
_LEFTOVERS = f"""
DELETE FROM directory_states WHERE seq NOT IN (SELECT seq FROM executions);
DELETE FROM applies WHERE NOT ({_NEEDED});
DELETE FROM annotations WHERE seq NOT IN (SELECT seq FROM executions);
DELETE FROM images WHERE seq NOT IN (SELECT seq FROM executions);
DELETE FROM former_heads WHERE head NOT IN (SELECT seq FROM executions);
DELETE FROM lasting_effects WHERE outcome NOT IN (SELECT seq FROM executions);
DELETE FROM in_flight WHERE intent NOT IN (SELECT seq FROM executions);
DELETE FROM handles WHERE branch NOT IN (SELECT id FROM branches)"""


class Pruned(Struct):
    commits: int = 0
    objects: int = 0
    size: int = 0
    """The bytes that those objects took."""


def collect(store: Store, grace: float, progress: Progress, *, dry_run: bool = False) -> Pruned:
    """What was made, reverted or discarded in the last `grace` seconds is kept, with all that it leads to."""
    with closing(Locks(os.path.join(store.path, "locks"))) as locks:
        if not locks.take(_LOCK):
            raise ShepherdError("Another gc is running on this store.", hint="Let it finish.")
        return _collect(store.graph, grace, progress, dry_run)


def _collect(graph: Graph, grace: float, progress: Progress, dry_run: bool) -> Pruned:
    with graph.objects.transaction() as db:
        horizon = graph.objects.writers.horizon(db)
        kept = reach.ancestry(
            graph, (seq for (seq,) in db.execute(_ROOTS, (time.time() - grace, horizon.seq)))
        )
        snapshots = [snapshot for (snapshot,) in db.execute(_SNAPSHOTS, (horizon.writer,))]
        unreachable = [row for row in db.execute("SELECT seq FROM executions") if row[0] not in kept]
        if not dry_run:
            _prune(db, unreachable, snapshots)
    pruned, used = Pruned(len(unreachable)), reach.Reach(graph)
    try:
        walks = chain(map(used.commit, reach.commits(graph, kept)), map(used.snapshot, snapshots))
        for count, _ in enumerate(chain.from_iterable(walks)):
            progress("Marking objects", count)
    except StoreCorrupt as error:
        error.add_note(
            "No object was removed, since it is unknown which are in use. `shepherd fsck` says more."
        )
        raise
    _sweep(graph, used.seen, horizon, pruned, dry_run)
    if not dry_run:
        graph.database.shrink()
    return pruned


def _prune(db: sqlite3.Connection, unreachable: list[tuple[int]], snapshots: list[bytes]) -> None:
    db.executemany("DELETE FROM executions WHERE seq = ?", unreachable)
    imports = [row for row in db.execute("SELECT snapshot FROM imports") if row[0] not in snapshots]
    db.executemany("DELETE FROM imports WHERE snapshot = ?", imports)
    for statement in _LEFTOVERS.split(";"):
        db.execute(statement)


def _sweep(graph: Graph, used: set[bytes], horizon: Horizon, pruned: Pruned, dry_run: bool) -> None:
    last = 0
    while rows := graph.database.rows(
        "SELECT rowid, id, length(data) FROM objects WHERE rowid > ? AND writer < ? ORDER BY rowid LIMIT ?",
        (last, horizon.writer, _BATCH),
    ):
        last = rows[-1][0]
        unused = [(key, size) for _, key, size in rows if key not in used]
        if not unused:
            continue
        with graph.database.transaction() as db:
            for key, size in unused:
                delete = "DELETE FROM objects WHERE id = ? AND writer < ?"
                if dry_run or db.execute(delete, (key, horizon.writer)).rowcount:
                    pruned.objects += 1
                    pruned.size += size
