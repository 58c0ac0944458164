"""Where histories meet, following merges as well as first parents."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from shepherd.trace.commits import Graph

_LEFT, _RIGHT, _BELOW = 1, 2, 4


def merge_bases(graph: Graph, left: Iterable[int], right: Iterable[int]) -> list[int]:
    """The latest executions that both sides include, none an ancestor of another, latest first.

    A parent is always numbered below its child, so going down the numbers sees each execution's marks whole.
    """
    marks: dict[int, int] = {}
    queue: list[int] = []

    def mark(seq: int, flags: int) -> None:
        if seq not in marks:
            heapq.heappush(queue, -seq)
        marks[seq] = marks.get(seq, 0) | flags

    for side, flag in ((left, _LEFT), (right, _RIGHT)):
        for seq in side:
            mark(seq, flag)
    bases = []
    while any(not marks[-seq] & _BELOW for seq in queue):
        flags = marks[seq := -heapq.heappop(queue)]
        if flags == _LEFT | _RIGHT:
            bases.append(seq)
            flags |= _BELOW
        rows = graph.database.rows(
            "SELECT parent, iif(kind = 'merge', other, NULL) FROM executions WHERE seq = ?", (seq,)
        )
        for parent in filter(None, rows[0] if rows else ()):
            mark(parent, flags)
    return bases
