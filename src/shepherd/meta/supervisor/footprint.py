"""Where a worker's changes lie, so that the many merges which cannot conflict need not be tried."""

from __future__ import annotations

import re
from typing import NamedTuple

import shepherd as sp

_HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? .*\n((?:[^@].*\n)*)", re.M)
_SECTION = re.compile(r"^diff --git ", re.M)


class _Hunk(NamedTuple):
    """The lines of the original that it changes or has as context, and its text."""

    start: int
    end: int
    text: str


class Footprint:
    def __init__(self, base: sp.Commit, head: sp.Commit) -> None:
        diff = head.diff(base)
        self.paths, self.patch = diff.own_paths(), diff.patch()
        self.lines = len(re.findall(r"^[-+](?!-- |\+\+ )", self.patch, re.M))
        self._tree = head.tree
        self._hunks: dict[str, list[_Hunk]] = {}
        """Of each text file that is edited, and neither made, removed nor given another mode."""
        for section in _SECTION.split(self.patch):
            if edited := re.match(r"a/(.+) b/\1\n--- ", section):
                found = _HUNK.findall(section)
                self._hunks[edited[1]] = [
                    _Hunk(int(at), int(at) + int(count or 1), text) for at, count, text in found
                ]
        self._above = {path[:end] for path in self.paths for end, char in enumerate(path) if char == "/"}

    def contact(self, other: Footprint) -> frozenset[object]:
        """Where the two meet. If nowhere they cannot conflict, and while it stays the same so do their conflicts."""
        whole = frozenset((self._tree, other._tree, ""))
        if not self._above.isdisjoint(other.paths) or not other._above.isdisjoint(self.paths):
            return whole
        met: set[object] = set()
        for path in set(self.paths).intersection(other.paths):
            if not (ours := self._hunks.get(path)) or not (theirs := other._hunks.get(path)):
                return whole
            pairs = (
                (one, two) for one in ours for two in theirs if one.start <= two.end and two.start <= one.end
            )
            met.update((path, frozenset(pair)) for pair in pairs)
        return frozenset(met)
