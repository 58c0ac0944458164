"""Where a worker's changes lie, so that the many merges which cannot conflict need not be tried."""

from __future__ import annotations

import re
from typing import NamedTuple

import shepherd as sp

_HUNK = re.compile(r"^@@ -(\d+)(?:,(\d+))? .*\n((?:[^@].*\n)*)", re.M)
_SECTION = re.compile(r"^diff --git ", re.M)


class _Hunk(NamedTuple):
    """A hunk's range of lines in the original file, context included, and its text."""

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
        """The hunks of each text file that is only edited: not created, removed or given another mode."""
        for section in _SECTION.split(self.patch):
            if edited := re.match(r"a/(.+) b/\1\n--- ", section):
                found = _HUNK.findall(section)
                self._hunks[edited[1]] = [
                    _Hunk(int(at), int(at) + int(count or 1), text) for at, count, text in found
                ]
        self._directories = {
            path[:end] for path in self.paths for end, char in enumerate(path) if char == "/"
        }

    def overlap(self, other: Footprint) -> frozenset[object]:
        """A value that stands for where the two sets of changes overlap.

        If it is empty, they cannot conflict. While it stays the same, so do their conflicts.
        """
        whole = frozenset((self._tree, other._tree, ""))
        if not self._directories.isdisjoint(other.paths) or not other._directories.isdisjoint(self.paths):
            return whole
        overlapping: set[object] = set()
        for path in set(self.paths).intersection(other.paths):
            ours, theirs = self._hunks.get(path), other._hunks.get(path)
            if not ours or not theirs:
                return whole
            pairs = (
                (one, two) for one in ours for two in theirs if one.start <= two.end and two.start <= one.end
            )
            overlapping.update((path, frozenset(pair)) for pair in pairs)
        return frozenset(overlapping)
