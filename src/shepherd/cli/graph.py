"""Laying out commits as a graph, oldest first, with each side branch next to where it left."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator

from shepherd.trace.commits import Commit, Graph


def _parents(commit: Commit) -> list[int]:
    merged = commit.other_seq if commit.event.kind == "merge" else None
    return [seq for seq in (commit.parent_seq, merged) if seq is not None]


def reachable(graph: Graph, heads: Iterable[int]) -> list[Commit]:
    """The heads and all that leads to them, merges included. The first head's log comes first."""
    found: dict[int, Commit] = {}
    todo = list(heads)
    for head in todo:
        log = graph.log(head) if not found else _until_known(graph, head, found)
        found.update((commit.seq, commit) for commit in log)
        for commit in log:
            todo += _parents(commit)[1:]
    return list(found.values())


def _until_known(graph: Graph, seq: int | None, known: dict[int, Commit]) -> list[Commit]:
    log = []
    while seq is not None and seq not in known:
        commit = graph.get(seq)
        log.append(commit)
        seq = commit.parent_seq
    return log[::-1]


def _ordered(commits: list[Commit]) -> Iterator[Commit]:
    """Parents before children. Of a commit's children, the one listed first is the trunk, and comes last."""
    children: dict[int, list[Commit]] = {commit.seq: [] for commit in commits}
    waiting = Counter[int]()
    for commit in commits:
        for parent in _parents(commit):
            if parent in children:
                children[parent].append(commit)
                waiting[commit.seq] += 1
    stack = [commit for commit in reversed(commits) if not waiting[commit.seq]]
    while stack:
        commit = stack.pop()
        yield commit
        following = children[commit.seq]
        for child in (*following[:1], *reversed(following[1:])):
            waiting[child.seq] -= 1
            if not waiting[child.seq]:
                stack.append(child)


def draw(commits: list[Commit]) -> Iterator[tuple[str, Commit | None]]:
    """Rows of the drawing, each with its commit, or with None if it only connects lanes."""
    pending = Counter(parent for commit in commits for parent in _parents(commit))
    lanes: list[int | None] = []  # In each lane, the commit whose children have yet to come.

    def free_lane(start: int) -> int:
        if None not in lanes[start:]:
            lanes.append(None)
        return lanes.index(None, start)

    def row(marks: dict[int, str]) -> str:
        low, high = min(marks), max(marks)
        cells = []
        for n, lane in enumerate(lanes):
            if n in marks:
                cell = marks[n]
            elif low < n < high:  # The connecting line crosses this lane.
                cell = "─" if lane is None else "┼"
            else:
                cell = " " if lane is None else "│"
            cells.append(cell + ("─" if low <= n < high else " "))
        return "".join(cells).rstrip()

    for commit in _ordered(commits):
        if commit.parent_seq is not None and commit.parent_seq in lanes:
            column = lanes.index(commit.parent_seq)
            pending[commit.parent_seq] -= 1
            if pending[commit.parent_seq]:
                trunk, column = column, free_lane(column)
                yield row({trunk: "├", column: "╮"}), None
        else:
            column = free_lane(0)
        lanes[column] = commit.seq
        for merged in _parents(commit)[1:]:
            if merged not in lanes:
                continue
            side = lanes.index(merged)
            pending[merged] -= 1
            if side > column:
                yield row({column: "├", side: "┤" if pending[merged] else "╯"}), None
            else:
                yield row({column: "┤", side: "├" if pending[merged] else "╰"}), None
            lanes[side] = merged if pending[merged] else None
        yield row({column: "●"}), commit
        if not pending[commit.seq]:
            lanes[column] = None
