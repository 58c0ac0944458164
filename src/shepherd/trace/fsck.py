"""Checking a whole store. It only reads, and sees the store as of one instant, so runs may go on meanwhile."""

from __future__ import annotations

from functools import lru_cache

from msgspec import Struct

from shepherd.errors import StoreCorrupt
from shepherd.trace.scan import Progress
from shepherd.trace.store import Store
from shepherd.trace.verify import Verifier


class Findings(Struct):
    commits: int = 0
    problems: list[str] = []
    damaged_branches: list[str] = []
    """Those with a problem somewhere in their log. Their other commits may still work."""


def fsck(store: Store, progress: Progress) -> Findings:
    """Everything that a commit or an undo needs is read and hashed. Unused objects are `gc`'s business."""
    graph, findings = store.graph, Findings()
    verifier, get = Verifier(graph), lru_cache(maxsize=4096)(graph.get)
    problems: dict[str, None] = {}
    damaged: set[int] = set()
    with graph.database.reading():
        for (line,) in graph.database.rows("PRAGMA integrity_check(20)"):
            if line != "ok":
                problems[f"The database is damaged: {line}"] = None
        links = graph.database.rows("SELECT seq, parent, other FROM executions ORDER BY seq")
        for seq, parent, other in links:
            try:
                verifier.commit(get(seq), get(parent) if parent else None, get(other) if other else None)
            except StoreCorrupt as error:
                problems[str(error)] = None
                damaged.add(seq)
            if parent in damaged:
                damaged.add(seq)
            findings.commits += 1
            progress("Checking commits", findings.commits)
        for branch in store.refs.all():
            try:
                get(branch.head), get(branch.start)
            except StoreCorrupt as error:
                problems[str(error)] = None
                damaged.add(branch.head)
            if branch.head in damaged:
                findings.damaged_branches.append(branch.name)
        for snapshots in graph.database.rows("SELECT before, after FROM applies WHERE state != 'undone'"):
            try:
                for snapshot in snapshots:
                    verifier.snapshot(snapshot)
            except StoreCorrupt as error:
                problems[str(error)] = None
    findings.problems = list(problems)
    return findings
