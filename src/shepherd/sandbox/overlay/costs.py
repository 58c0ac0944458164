"""What layers and upper directories cost, in work and on the disk."""

from __future__ import annotations

import stat
from typing import NamedTuple

from shepherd.sandbox.stat_cache import StatCache
from shepherd.trace.storage.trees import Entry, Trees, as_dir

_BLOCK, _WEIGHT_BYTES = 4096, 1 << 16
_LARGE_BYTES = 1 << 20


class Cost(NamedTuple):
    weight: int = 0
    """Roughly what writing some files again would take, in small files."""
    size: int = _BLOCK
    """The bytes that the files take on disk."""

    def with_file(self, size: int) -> Cost:
        blocks = (size + _BLOCK - 1) // _BLOCK
        return Cost(self.weight + 1 + size // _WEIGHT_BYTES, self.size + blocks * _BLOCK)

    def plus(self, entry: Entry | None) -> Cost:
        if entry and entry.is_dir:
            return Cost(self.weight, self.size + _BLOCK)
        return self.with_file(entry.size if entry and entry.is_file else 0)


def cost_between(trees: Trees, old: Entry, new: Entry, cost: Cost) -> Cost:
    """`cost` and that of a layer which makes one directory look like the other."""
    for _, was, now in trees.differences(old, new):
        cost = cost.plus(now)
        if now and now.is_dir:
            cost = cost_between(trees, as_dir(was), now, cost)
    return cost


class Usage(NamedTuple):
    """What an upper directory holds."""

    cost: Cost = Cost()
    names: int = 0
    copied: int = 0
    """The bytes of the large files that lie in a lower layer too. On a new mount they would be copied up again."""


def usage_of(trees: Trees, upper: StatCache) -> Usage:
    cost, names, copied = Cost(0, _BLOCK * len(upper.listings)), 0, 0
    for listing in upper.listings.values():
        names += len(listing.leaves) + len(listing.directories)
        for name, (_, _, size, _, mode) in listing.leaves.items():
            cost = cost.with_file(size if stat.S_ISREG(mode) else 0)
            if size >= _LARGE_BYTES and trees.get(listing.lower, name):
                copied += size
    return Usage(cost, names, copied)
