"""Where histories meet, following merges as well as first parents."""

from __future__ import annotations

import heapq
from collections.abc import Iterable

from shepherd.trace.commits import Graph

_LEFT, _RIGHT, _BELOW = 1, 2, 4
_PARENTS = """
WITH RECURSIVE line(seq) AS (
    VALUES (?) UNION ALL SELECT parent FROM executions JOIN line USING (seq) WHERE parent IS NOT NULL LIMIT 128
) SELECT seq, parent, iif(kind = 'merge', other, NULL) FROM line JOIN executions USING (seq)"""
"""Of an execution and of those just before it, which are likely to be wanted next."""


def merge_bases(graph: Graph, left: Iterable[int], right: Iterable[int]) -> list[int]:
    """The latest executions that both sides include, none an ancestor of another, latest first.

    A parent is always numbered below its child, so going down the numbers sees each execution's marks whole.
    """
    marks: dict[int, int] = {}
    queue: list[int] = []
    parents: dict[int, tuple[int | None, ...]] = {}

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
        if seq not in parents:
            parents.update((row[0], row[1:]) for row in graph.database.rows(_PARENTS, (seq,)))
        for parent in filter(None, parents.get(seq, ())):
            mark(parent, flags)
    return bases
