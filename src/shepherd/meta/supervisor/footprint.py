"""Where a worker's changes lie, so that the many merges which cannot conflict need not be tried."""

from __future__ import annotations

import re

import shepherd as sp

_HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? ", re.M)
_SECTION = re.compile(r"^diff --git ", re.M)


class Footprint:
    def __init__(self, base: sp.Commit, head: sp.Commit) -> None:
        diff = head.diff(base)
        self.paths, self.patch = diff.own_paths(), diff.patch()
        self.lines = len(re.findall(r"^[-+](?!-- |\+\+ )", self.patch, re.M))
        self._ranges: dict[str, list[tuple[int, int]]] = {}
        """For a file that is only edited, the lines of its original that are changed or are context to a change."""
        for section in _SECTION.split(self.patch):
            if edited := re.match(r"a/(.+) b/\1\n--- ", section):
                hunks = ((int(start), int(count or 1)) for start, count in _HUNK.findall(section))
                self._ranges[edited[1]] = [(start, start + count) for start, count in hunks]
        self._above = {path[:end] for path in self.paths for end, char in enumerate(path) if char == "/"}

    def touches(self, other: Footprint) -> bool:
        if not self._above.isdisjoint(other.paths) or not other._above.isdisjoint(self.paths):
            return True
        for path in set(self.paths).intersection(other.paths):
            ours, theirs = self._ranges.get(path), other._ranges.get(path)
            if not ours or not theirs or any(a <= d and c <= b for a, b in ours for c, d in theirs):
                return True
        return False
