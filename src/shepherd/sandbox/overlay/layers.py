"""Making layers: directories that, stacked by overlayfs, show a snapshot.

A layer is either the upper directory of finished commands, or is written from the store as the difference
between two snapshots. It never changes once published.
"""

from __future__ import annotations

import logging
import os
import stat
import sys
import threading
import time
from itertools import groupby
from typing import NamedTuple

from shepherd.errors import StoreCorrupt
from shepherd.sandbox.capture import Capture, Captured
from shepherd.sandbox.helper.messages import Changes
from shepherd.sandbox.overlay.costs import Cost, Usage, cost_between, usage_of
from shepherd.sandbox.overlay.layer_cache import Layer, LayerCache
from shepherd.sandbox.protocol import BaseCandidates
from shepherd.sandbox.stat_cache import StatCache
from shepherd.trace.directory.checkout import remove_tree, set_attributes, write_leaf
from shepherd.trace.directory.scan import OPEN_DIR, Progress
from shepherd.trace.images import Account
from shepherd.trace.storage.trees import Entry, Trees, as_dir

_log = logging.getLogger(__name__)

_FANOUT = 8


def _squashable(below: Layer | None, weight: int) -> tuple[Layer | None, int] | None:
    """If a new layer should absorb some under it, the layer that it would then lie on and its weight. Else None.

    Layers are merged with others of their own order of magnitude. So a stack stays logarithmically deep, and
    a file is written again only a logarithmic number of times.
    """
    count, level = 1, 1
    while below is not None and below.below is not None:
        if max(below.cost.weight, weight // count) >= _FANOUT**level:
            if count >= _FANOUT * level:
                break
            level += 1
        else:
            count, weight, below = count + 1, weight + below.cost.weight, below.below
    return (below, weight) if count >= _FANOUT * level else None


def _depth(layer: Layer | None) -> int:
    return len(list(layer.stack())) if layer else 0


class Upper(NamedTuple):
    """What commands left on top of the snapshot `base`. The rest is as for `Capture`."""

    path: str
    base: bytes
    stat_cache: StatCache
    mapped: list[str] | None
    changes: Changes | None
    single_user: Account | None


class Layers(LayerCache):
    def __init__(self, trees: Trees, cache: str, scratch: str, name: str = "layers") -> None:
        super().__init__(cache, scratch, name)
        self.trees = trees
        self._building = threading.Lock()

    def obtain(self, snapshot: bytes, base_candidates: BaseCandidates, progress: Progress) -> Layer:
        """Hold the layer for a snapshot, written on top of the nearest cached one if there is none yet."""
        with self._building:
            if (found := self.hold(snapshot)) is not None:
                return found
            _log.debug("The layer of snapshot %.12s is not in the cache.", snapshot.hex())
            below = self.hold_base(snapshot, base_candidates)
            try:
                return self._write(snapshot, below, progress)
            finally:
                if below is not None:
                    self.release(below)

    def hold_base(self, snapshot: bytes, base_candidates: BaseCandidates) -> Layer | None:
        """The first candidate that is cached, or the second if that differs less, as after a merge it may."""
        cached = filter(None, (self.hold(each) for each, _ in groupby(base_candidates())))
        best = next(cached, None)
        if (
            best
            and (weight := self._cost_on(best, snapshot).weight) > _FANOUT**2
            and (other := next(cached, None))
        ):
            if self._cost_on(other, snapshot).weight < weight:
                best, other = other, best
            self.release(other)
        return best

    def _cost_on(self, below: Layer, snapshot: bytes) -> Cost:
        try:
            old = self.trees.root(self.trees.objects.complete(below.snapshot))
            return cost_between(self.trees, old, self.trees.root(snapshot), Cost())
        except StoreCorrupt:  # The layer may be of a pruned commit.
            return Cost(sys.maxsize, sys.maxsize)

    def capture(self, upper: Upper, progress: Progress) -> tuple[Captured, Usage | None]:
        """Read an upper directory. What it holds is known only if all of it was looked at."""
        capture = Capture(self.trees, progress, upper.stat_cache, upper.mapped, single_user=upper.single_user)
        captured = capture.read(upper.path, upper.base, upper.changes)
        return captured, usage_of(self.trees, upper.stat_cache) if upper.changes is None else None

    def adopt(self, upper: str, snapshot: bytes, below: Layer, cost: Cost, progress: Progress) -> None:
        """Make an upper directory, which is no longer mounted, the layer of the snapshot that it showed."""
        self.release(self._publish_or_squash(upper, snapshot, below, cost, progress))

    def _write(self, snapshot: bytes, below: Layer | None, progress: Progress, weight: int = 0) -> Layer:
        directory = os.path.join(self._scratch, os.urandom(6).hex())
        started = time.monotonic()
        writer = _Writer(self.trees, progress)
        os.mkdir(directory)
        fd = os.open(directory, OPEN_DIR)
        try:
            old = self.trees.objects.complete(below.snapshot) if below else b""
            writer.write(fd, self.trees.root(old), self.trees.root(snapshot))
        except BaseException as error:
            remove_tree(directory)
            if below is None or not isinstance(error, StoreCorrupt):
                raise
            return self._write(snapshot, None, progress)  # The layer below may be of a pruned commit.
        finally:
            os.close(fd)
        _log.debug(
            "Wrote the layer of snapshot %.12s from the store: %d files, %d bytes, %.1f ms.",
            snapshot.hex(),
            writer.files,
            writer.size,
            (time.monotonic() - started) * 1000,
        )
        return self._publish_or_squash(
            directory, snapshot, below, Cost(max(weight, writer.cost.weight), writer.cost.size), progress
        )

    def _mostly_hidden(self, snapshot: bytes, below: Layer | None, cost: Cost) -> tuple[Layer, int] | None:
        """As `_squashable`, for a large stack that is mostly old versions. While in use, it cannot be evicted."""
        if below is None or below.below is None:
            return None
        *middle, base = below.stack()
        before, step = sum(each.cost.size for each in middle), self.limit // 8 + 1
        if (before + cost.size) // step <= max(before // step, 1):
            return None
        needed = self._cost_on(base, snapshot)
        return (base, needed.weight) if 2 * needed.size <= before + cost.size else None

    def _publish_or_squash(
        self, source: str, snapshot: bytes, below: Layer | None, cost: Cost, progress: Progress
    ) -> Layer:
        squashed = self._mostly_hidden(snapshot, below, cost) or _squashable(below, cost.weight)
        if squashed is not None:
            base, weight = squashed
            merged = _depth(below) - _depth(base) + 1
            _log.debug("Squashing %d layers into one, for snapshot %.12s.", merged, snapshot.hex())
            remove_tree(source)
            return self._write(snapshot, base, progress, weight)
        return self.publish(source, snapshot, below, cost)


class _Writer:
    def __init__(self, trees: Trees, progress: Progress) -> None:
        self._trees = trees
        self._progress = progress
        self.files = 0
        self.size = 0
        self.cost = Cost()

    def write(self, fd: int, old: Entry, new: Entry) -> None:
        for name, was, now in self._trees.differences(old, new):
            self.cost = self.cost.plus(now)
            if now is not None and now.is_dir:
                os.mkdir(name, 0o700, dir_fd=fd)
                inner = os.open(name, OPEN_DIR, dir_fd=fd)
                try:
                    self.write(inner, as_dir(was), now)
                    set_attributes(inner, now)
                finally:
                    os.close(inner)
                continue
            if now is None:
                os.mknod(name, stat.S_IFCHR, dir_fd=fd)  # a whiteout
            else:
                write_leaf(self._trees, fd, name, now)
                self.size += now.size
            self.files += 1
            if self.files % 64 == 0:
                self._progress("Preparing files", self.files)
