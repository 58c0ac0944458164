"""The times of a merge's files, such that no build product looks newer than a source it was not built from.

A by-product keeps its time, and any other file that the merge writes gets a time after it. A product that is not
ignored can only be guessed at: a binary file is the likeliest, and then a new one, so those get earlier times.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from time import time_ns

from msgspec.structs import replace

from shepherd.trace.layout import Path
from shepherd.trace.merging.byproducts import WELL_KNOWN, ByProducts
from shepherd.trace.merging.diff import changed
from shepherd.trace.storage.trees import Entry, Trees, as_dir

_STEP_NS = 1000
_SNIFFED_BYTES = 8000
"""As many as Git looks at, to tell binary files from text."""


class MergeTimes:
    """Chooses the times of the files of one merge. Paths start at the top of the snapshot."""

    def __init__(self, trees: Trees, work_tree: Path, by_products: ByProducts) -> None:
        self.now = time_ns()
        self._trees = trees
        self._work_tree = work_tree
        self._by_products = by_products
        self._products: list[Path] = []
        self._took_new_file = False

    def took_by_product(self, path: Path) -> None:
        # The well-known caches compare their sources' exact times or contents, so no order can mislead them.
        if self._inside(path) is not None and path[-1] not in WELL_KNOWN:
            self._products.append(path)

    def stamped(self, path: Path, base: Entry | None, entry: Entry) -> Entry:
        """The file as the merge writes it."""
        time = self.now
        inner = self._inside(path)
        if inner is not None and entry.is_file:
            time = self._time(base, entry)
            if time != self.now and not self._by_products.is_tracked(inner):
                self._took_new_file = True
                if self._is_binary(entry):
                    self._products.append(path)
        return replace(entry, mtime=time)

    def renew_ours(self, base: Entry, ours: Entry, theirs: Entry, merged: Entry) -> Entry:
        """Give the files that only we changed new times, since their side's products were built without them."""
        if not self._products and not self._took_new_file:
            return merged
        times = {
            path: self._time(was, now)
            for path, was, now in self._only_ours(base, ours, theirs)
            if self._trees.find(merged, path) == now
        }
        return self._retimed(merged, times)

    def age_products(self, base: Entry, ours: Entry, theirs: Entry, merged: Entry) -> Entry:
        """Date the products back to before the user's earliest change, since the user's files keep their times."""
        if not self._products:
            return merged
        earliest = min((now.mtime for _, _, now in self._only_ours(base, ours, theirs)), default=self.now)
        times = dict(pair for path in self._products for pair in self._written(ours, merged, path))
        shift = max(times.values(), default=0) - earliest + _STEP_NS
        if shift <= 0:
            return merged
        return self._retimed(merged, {path: time - shift for path, time in times.items()})

    def _inside(self, path: Path) -> Path | None:
        depth = len(self._work_tree)
        return path[depth:] if path[:depth] == self._work_tree else None

    def _is_binary(self, entry: Entry) -> bool:
        return b"\0" in self._trees.objects.part(entry.ref, entry.size, 0, _SNIFFED_BYTES)

    def _time(self, base: Entry | None, entry: Entry) -> int:
        if self._is_binary(entry):
            return self.now - 2 * _STEP_NS
        return self.now if base else self.now - _STEP_NS

    def _only_ours(
        self, base: Entry, ours: Entry, theirs: Entry
    ) -> Iterator[tuple[Path, Entry | None, Entry]]:
        """The files that we changed and they do not have, by-products aside."""
        old, new = (as_dir(self._trees.find(root, self._work_tree)) for root in (base, ours))
        for inner, was, now in changed(self._trees, old, new, skip=self._by_products.matches):
            path = (*self._work_tree, *inner)
            other = self._trees.find(theirs, path)
            if now and now.is_file and (other is None or other.ref != now.ref):
                yield path, was, now

    def _written(self, ours: Entry, merged: Entry, path: Path) -> Iterator[tuple[Path, int]]:
        was, now = self._trees.find(ours, path), self._trees.find(merged, path)
        for each, _, entry in [(path, was, now), *changed(self._trees, as_dir(was), as_dir(now), path)]:
            if entry and entry.is_file:
                yield each, entry.mtime

    def _retimed(self, directory: Entry, times: Mapping[Path, int]) -> Entry:
        if () in times:
            return replace(directory, mtime=times[()])
        groups: dict[bytes, dict[Path, int]] = {}
        for path, time in times.items():
            groups.setdefault(path[0], {})[path[1:]] = time
        entries = ((name, self._trees.get(directory, name)) for name in groups)
        changes = {name: self._retimed(entry, groups[name]) for name, entry in entries if entry}
        return self._trees.update(directory, changes) if changes else directory
