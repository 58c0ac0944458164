"""Importing a bundle. Nothing in it is trusted, and none of it becomes visible until all of it is verified."""

from __future__ import annotations

import sqlite3
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, BinaryIO

import msgspec
from msgspec import Struct

from shepherd.errors import LimitExceeded, ShepherdError, StoreCorrupt
from shepherd.trace import codec
from shepherd.trace.branches import check_name
from shepherd.trace.commits import ADD_EXECUTION, FOREIGN, Graph
from shepherd.trace.directory.scan import Progress
from shepherd.trace.exchange import bundle
from shepherd.trace.exchange.bundle import Execution, Header, damaged
from shepherd.trace.exchange.verify import Verifier
from shepherd.trace.messages import Usage
from shepherd.trace.storage import reach
from shepherd.trace.store import Store


class Imported(Struct):
    name: str
    head: str
    commits: int
    """How many commits were new to this store."""


class _Info(Struct):
    """The parts of an execution's record that Shepherd itself reads."""

    seconds: float = 0
    usage: Usage = Usage()
    task: dict[str, Any] = {}
    options: dict[str, Any] = {}
    requires: list[str] = []
    left_out: list[str] = []
    scopes: dict[str, bundle.Place] = {}


def unbundle(store: Store, file: BinaryIO, name: str | None, progress: Progress) -> Imported:
    """Make the branch, or move one of that name forward."""
    graph, records = store.graph, bundle.read_records(file)
    header = next(records, None)
    if not isinstance(header, Header) or header.format < 1:
        raise damaged("it has no header")
    executions: list[Execution] = []
    for count, record in enumerate(records):
        progress("Reading records", count)
        if isinstance(record, Execution):
            executions.append(record)
            if len(executions) > bundle.MAX_EXECUTIONS:
                raise LimitExceeded(
                    f"The bundle has over {bundle.MAX_EXECUTIONS:,} commits.", hint="Export it in parts."
                )
        elif isinstance(record, Header):
            raise damaged("it has two headers")
        elif not graph.objects.put_stored(record.id, record.compressed, record.data):
            raise damaged(f"object {record.id.hex()} is not intact")
    if name is None:
        name = header.name
    check_name(name)
    graph.objects.flush()

    def point(seqs: list[int]) -> None:
        if max(header.head, header.start) >= len(seqs):
            raise damaged("its branch points at no commit")
        _point(store, name, seqs[header.head], seqs[header.start])

    try:
        seqs, new = insert(graph, Verifier(graph), header.needs, executions, {}, point)
    except bundle.DamagedBundle:
        raise
    except StoreCorrupt as error:
        raise damaged(error.cause.removesuffix(".")) from None
    return Imported(name, graph.get(seqs[header.head]).id, new)


def insert(
    graph: Graph,
    verifier: Verifier,
    needs: list[tuple[bytes, float]],
    executions: list[Execution],
    files: Mapping[str, str],
    also: Callable[[list[int]], None] | None = None,
) -> tuple[list[int], int]:
    """Add all the executions or none. Returns the `seq` of each `Place` in this store, and how many were added.

    Of their tasks' code, only `files` may ever be loaded. `also` is called with those numbers inside the transaction.
    """
    find_needed(graph, needs)  # Fail early. Only the check in the transaction is safe from gc.
    for snapshot in {each.snapshot for each in executions}:  # The slow part, before other writers must wait.
        verifier.snapshot(snapshot)
    with graph.objects.transaction() as db:
        seqs = find_needed(graph, needs)
        new = _add(db, graph, verifier, seqs, executions, {**files, **FOREIGN})
        if also is not None:
            also(seqs)
    return seqs, new


def find_needed(graph: Graph, needs: list[tuple[bytes, float]]) -> list[int]:
    found = []
    for key, when in needs:
        rows = graph.database.rows(
            "SELECT min(seq) FROM executions WHERE commit_id = ? AND time = ?", (key, when)
        )
        if rows[0][0] is None:
            raise ShepherdError(
                f"The bundle builds on commit {key.hex()[:10]}, which this store lacks.",
                hint="Import the bundle that has it first, or export again without --base.",
            )
        found.append(rows[0][0])
    return found


def _add(
    db: sqlite3.Connection,
    graph: Graph,
    verifier: Verifier,
    seqs: list[int],
    executions: list[Execution],
    files: Mapping[str, str],
) -> int:
    get, new = lru_cache(maxsize=4096)(graph.get), 0
    for each in executions:
        try:
            parent, other = (None if place is None else seqs[place] for place in (each.parent, each.other))
            info, labels = _info(each, seqs), msgspec.convert(codec.decode(each.annotations), dict[str, Any])
            if not 0 <= each.time < 1e11:
                raise ValueError("its time is impossible")
        except (ValueError, IndexError, RecursionError) as error:
            raise damaged(f"the record of commit {each.id.hex()} is not valid ({error})") from None
        same = "SELECT min(seq) FROM executions WHERE commit_id = ? AND time = ? AND parent IS ? AND snapshot = ?"
        (seq,) = db.execute(same, (each.id, each.time, parent, each.snapshot)).fetchone()
        if seq is None:
            kind, depth = graph.event(each.id).kind, get(parent).index + 1 if parent else 0
            row = (
                each.id,
                parent,
                other,
                depth,
                kind,
                each.snapshot,
                each.time,
                codec.encode({**info, "files": files}),
            )
            seq = db.execute(ADD_EXECUTION, row).lastrowid
            verifier.commit(get(seq), get(parent) if parent else None, get(other) if other else None)
            new += 1
        rows = [(seq, label, codec.encode(value)) for label, value in labels.items() if label.isprintable()]
        db.executemany("INSERT OR IGNORE INTO annotations VALUES (?, ?, ?)", rows)
        seqs.append(seq)
    return new


def _info(execution: Execution, seqs: list[int]) -> dict[str, Any]:
    given = msgspec.convert(codec.decode(execution.info), dict[str, Any])
    msgspec.convert(given, _Info)  # Raises if a part has the wrong type.
    return bundle.carried(given, seqs.__getitem__)


def _point(store: Store, name: str, head: int, start: int) -> None:
    branch = store.refs.get(name)
    if branch is None:
        branch = store.refs.create(name, "", start, {})
    else:
        branch = store.refs.lock(branch)
        if head in reach.ancestry(store.graph, [branch.head]):
            head = branch.head
        elif branch.head not in (commit.seq for commit in store.graph.log(head)):
            store.refs.unlock(branch.id)
            raise ShepherdError(
                f"The branch {name} exists, and has gone another way.", hint="Import under another --name."
            )
    try:
        store.refs.advance(branch.id, head)
    finally:
        store.refs.unlock(branch.id)
