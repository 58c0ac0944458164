"""Where histories meet, following first parents, merges, and the timeline of the real directory."""

from __future__ import annotations

import heapq
from collections.abc import Collection, Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple

from shepherd.trace import codec
from shepherd.trace.commits import Graph
from shepherd.trace.directory.timeline import Node, Timeline

_LEFT, _RIGHT, _BELOW = 1, 2, 4
"""The marks on a node: the left side includes it, the right side does, and it is an ancestor of a merge base."""
_LINKS = """
WITH RECURSIVE line(seq) AS (
    VALUES (?) UNION ALL SELECT parent FROM executions JOIN line USING (seq) WHERE parent IS NOT NULL LIMIT 128
) SELECT seq, parent, iif(kind = 'merge', other, NULL), iif(kind = 'merge', info, NULL)
FROM line JOIN executions USING (seq)"""
"""Selects the links of an execution and of those just before it, which are likely to be wanted next."""


class Links(NamedTuple):
    previous: Node | None
    source: Node | None = None
    """What a merge or an apply took in."""
    info: dict[str, Any] = {}  # noqa: RUF012 - never changed
    """A merge's `info`. A "graft" had no true base, so it took the source's changes but not the files beneath them."""


class MergeBases(NamedTuple):
    bases: list[Node]
    """The latest executions that both sides include, none an ancestor of another, latest first."""
    only_left: set[Node]
    only_right: set[Node]


class Ancestry:
    def __init__(self, graph: Graph, timeline: Timeline) -> None:
        self._graph = graph
        self._timeline = timeline
        self._executions: dict[int, Links] = {}

    @cached_property
    def directory(self) -> dict[Node, Links]:
        """The links of the real directory's own nodes."""
        sources = {each.node: Node(each.source) for each in self._timeline.standing}
        line = pairwise([None, *self._timeline.nodes])
        return {node: Links(previous, sources.get(node)) for previous, node in line if node}

    def links(self, node: Node, *, directory: bool = True) -> Links:
        if not node.apply and node.seq not in self._executions:
            for seq, parent, other, info in self._graph.database.rows(_LINKS, (node.seq,)):
                facts = codec.decode(info) if info else {}
                self._executions[seq] = Links(parent and Node(parent), other and Node(other), facts)
        own = Links(None) if node.apply else self._executions.get(node.seq, Links(None))
        return own if own.previous or not directory else self.directory.get(node, own)

    def includes(self, head: Node, node: Node, *, directory: bool = True) -> bool:
        return self.meet([head], [node], directory=directory).bases == [node]

    def meet(
        self,
        left: Iterable[Node],
        right: Iterable[Node],
        *,
        without: Collection[Node] = (),
        directory: bool = True,
        grafts: bool = False,
    ) -> MergeBases:
        """Find the merge bases of two sides, and the nodes that only one side includes.

        The sources of the nodes in `without` are not followed. Nor are the sources of grafts, except with `grafts`
        on the left side. A node sorts after all that it includes, so in descending order its marks are complete
        by the time it is visited.
        """
        marks: dict[Node, int] = {}
        queue: list[tuple[int, int, bool, Node]] = []
        undecided: set[Node] = set()

        def mark(node: Node, flags: int) -> None:
            if node not in marks:
                heapq.heappush(queue, (-node.seq, -node.apply, not node.is_undo, node))
            marks[node] = marks.get(node, 0) | flags
            if marks[node] & _BELOW:
                undecided.discard(node)
            else:
                undecided.add(node)

        for side, flag in ((left, _LEFT), (right, _RIGHT)):
            for node in side:
                mark(node, flag)
        merge_bases = MergeBases([], set(), set())
        while undecided:
            node = heapq.heappop(queue)[-1]
            undecided.discard(node)
            flags = marks[node]
            if flags == _LEFT | _RIGHT:
                if not node.apply:
                    merge_bases.bases.append(node)
                    flags |= _BELOW
                if not undecided and not node.apply:
                    break
            elif flags == _LEFT:
                merge_bases.only_left.add(node)
            elif flags == _RIGHT:
                merge_bases.only_right.add(node)
            previous, source, info = self.links(node, directory=directory)
            if previous:
                mark(previous, flags)
            if source and node not in without and (not info.get("graft") or (grafts and flags & _LEFT)):
                mark(source, flags)
        return merge_bases
