"""A file through time: the steps that changed it, and the row that wrote each of its lines."""

from __future__ import annotations

import os
from collections.abc import Iterator
from functools import lru_cache
from itertools import groupby, pairwise

from shepherd.presentation.row_summary import summarise
from shepherd.trace.commits import Commit, Graph
from shepherd.trace.layout import project_of
from shepherd.trace.storage.trees import Entry
from shepherd.viewer.details import entry_data
from shepherd.viewer.outline import Json, line
from shepherd.viewer.turns import Logs

MOST_BYTES = 500_000
"""A larger file is shown without the origin of its lines."""

_Lines = dict[int, int]
"""For each line of some version of the file, the line that it has become."""


def _unchanged_lines(old: bytes, new: bytes) -> dict[int, int]:
    """For each line of `new` that `old` has too, its place there."""
    import pygit2

    patch = pygit2.Patch.create_from(old, new, context_lines=0, flag=pygit2.enums.DiffOption.FORCE_TEXT)
    changed = [each for hunk in patch.hunks for each in hunk.lines]
    removed = {each.old_lineno - 1 for each in changed if each.origin == "-"}
    added = {each.new_lineno - 1 for each in changed if each.origin == "+"}
    kept_before = (n for n in range(len(_split(old))) if n not in removed)
    kept_after = (n for n in range(len(_split(new))) if n not in added)
    return dict(zip(kept_after, kept_before, strict=False))


def _split(data: bytes) -> list[bytes]:
    return data.removesuffix(b"\n").split(b"\n") if data else []


class Blame:
    def __init__(self, graph: Graph, logs: Logs) -> None:
        self._graph, self._trees, self._logs = graph, graph.trees, logs
        self._at = lru_cache(maxsize=20_000)(self._find)

    def _find(self, snapshot: bytes, path: str) -> Entry | None:
        project = project_of(self._trees, self._trees.root(snapshot))
        return self._trees.find(project, os.fsencode(path).split(b"/"))

    def _content(self, commit: Commit, path: str) -> bytes | None:
        entry = self._at(commit.snapshot, path)
        return self._trees.content(entry) if entry and entry.is_file and entry.size <= MOST_BYTES else None

    def _differs(self, one: Commit, other: Commit, path: str) -> bool:
        if one.tree == other.tree:
            return False
        old, new = self._at(one.snapshot, path), self._at(other.snapshot, path)
        return (old and old.identity()) != (new and new.identity())

    def entry(self, seq: int, path: str) -> Json | None:
        """What lies at a path of the project, as a directory's listing gives it."""
        found = self._at(self._graph.get(seq).snapshot, path)
        return entry_data(os.fsencode(path.rpartition("/")[2]), found) if found else None

    def versions(self, head: int, path: str) -> list[int]:
        """The steps that made, changed or removed the file."""
        log = self._logs.get(head).log
        changes = [commit.index for parent, commit in pairwise(log) if self._differs(parent, commit, path)]
        return [0, *changes] if self._at(log[0].snapshot, path) else changes

    def blame(self, head: int, step: int, path: str) -> list[Json] | None:
        """The file in runs of lines, each with the row that wrote them. None if it is no text, or too large."""
        content = self._content(self._logs.get(head).log[step], path)
        if content is None or b"\0" in content:
            return None
        lines = _split(content)
        writers: dict[int, tuple[int, Commit]] = {}
        for own_head, commit, written in self._writers(head, step, path, {n: n for n in range(len(lines))}):
            writers |= dict.fromkeys(written, (own_head, commit))
        origins = {pair: self._origin(*pair) for pair in set(writers.values())}
        runs = groupby(range(len(lines)), key=writers.__getitem__)
        return [
            {
                **origins[pair],
                "is_merged": pair[0] != head,
                "lines": [lines[n].decode(errors="backslashreplace") for n in numbers],
            }
            for pair, numbers in runs
        ]

    def _writers(
        self, head: int, step: int, path: str, lines: _Lines
    ) -> Iterator[tuple[int, Commit, list[int]]]:
        """Walk back from a step, through renames and into merged branches, until each line has its commit."""
        log = self._logs.get(head).log
        for commit, parent in pairwise(log[step::-1]):
            if not lines:
                return
            if not self._differs(parent, commit, path):
                continue
            content, former_path = self._content(commit, path) or b"", self._former_path(parent, commit, path)
            earlier, lines = self._traced(lines, self._content(parent, former_path), content)
            if commit.event.kind == "merge" and commit.other_seq is not None:
                other = self._graph.get(commit.other_seq)
                merged, lines = self._traced(lines, self._content(other, path), content)
                yield from self._writers(other.seq, other.index, path, merged) if merged else ()
            yield head, commit, list(lines.values())
            lines, path = earlier, former_path
        yield head, log[0], list(lines.values())

    def _traced(self, lines: _Lines, old: bytes | None, new: bytes) -> tuple[_Lines, _Lines]:
        """The lines that `old` has, by their places there, and the rest."""
        unchanged = _unchanged_lines(old or b"", new)
        found = {unchanged[n]: final for n, final in lines.items() if n in unchanged}
        return found, {n: final for n, final in lines.items() if n not in unchanged}

    def _former_path(self, parent: Commit, commit: Commit, path: str) -> str:
        """A new file was renamed if the same commit removed one with its content."""
        entry = self._at(commit.snapshot, path)
        if entry is None or self._at(parent.snapshot, path):
            return path
        removed = (each for each in commit.diff(parent).own if each.new is None)
        return next((each.path for each in removed if each.old and each.old.ref == entry.ref), path)

    def _origin(self, head: int, commit: Commit) -> Json:
        rows = self._logs.get(head).rows
        row = next((row for row in rows if any(after.seq == commit.seq for _, after in row.changes)), rows[0])
        story = summarise(row)
        about = story.said or "; ".join(map(str, story.effects))
        return {"seq": row.commits[-1].seq, "step": commit.index, "label": story.label, "text": line(about)}
