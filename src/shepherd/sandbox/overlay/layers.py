"""The layer cache: directories that, stacked by overlayfs, show a snapshot.

A layer is either the upper directory of a finished command, or is written from the store as the difference
between two snapshots. It never changes once published. The link `layers/KEY` publishes it for a snapshot,
and its text gives the layer's directory, its weight and the key of the layer below.
"""

from __future__ import annotations

import os
import stat
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from shepherd.sandbox.protocol import Nearby
from shepherd.trace.checkout import remove_tree, set_attributes, write_leaf
from shepherd.trace.scan import OPEN_DIR, Progress
from shepherd.trace.trees import Entry, Trees, as_dir

_FAN = 8
_WEIGHT_BYTES = 1 << 16
_KEY_BYTES = 16


@dataclass(frozen=True, slots=True)
class Layer:
    snapshot: bytes
    """The start of the snapshot's id."""
    directory: str
    weight: int
    """Roughly what writing it again would cost, in small files."""
    below: Layer | None

    def stack(self) -> Iterator[Layer]:
        layer: Layer | None = self
        while layer is not None:
            yield layer
            layer = layer.below


def weigh(entry: Entry | None) -> int:
    return 1 + (entry.size // _WEIGHT_BYTES if entry and entry.is_file else 0)


def _squashable(below: Layer | None, weight: int) -> tuple[Layer | None, int] | None:
    """If a new layer should absorb some under it: the layer that it would then lie on, and its weight.

    Layers are merged with others of their own order of magnitude. So a stack stays logarithmically deep, and
    a file is written again only a logarithmic number of times.
    """
    count, level = 1, 1
    while below is not None and below.below is not None:
        if max(below.weight, weight // count) >= _FAN**level:
            if count >= _FAN * level:
                break
            level += 1
        else:
            count, weight, below = count + 1, weight + below.weight, below.below
    return (below, weight) if count >= _FAN * level else None


class Layers:
    def __init__(self, trees: Trees, cache: str, scratch: str) -> None:
        self._trees = trees
        self._root = os.path.join(cache, "layers")
        self._scratch = os.path.join(cache, scratch)
        self._building = threading.Lock()
        os.makedirs(self._root, exist_ok=True)

    def find(self, snapshot: bytes) -> Layer | None:
        try:
            directory, weight, key = os.readlink(f"{self._root}/{snapshot[:_KEY_BYTES].hex()}").split(":")
        except FileNotFoundError:
            return None
        below = self.find(bytes.fromhex(key)) if key else None
        return Layer(snapshot[:_KEY_BYTES], directory, int(weight), below) if below or not key else None

    def obtain(self, snapshot: bytes, nearby: Nearby, progress: Progress) -> Layer:
        """The layer for a snapshot, written on top of the nearest cached one if there is none yet."""
        with self._building:
            return self.find(snapshot) or self._write(
                snapshot, next(filter(None, map(self.find, nearby())), None), progress
            )

    def adopt(self, upper: str, snapshot: bytes, below: Layer, weight: int, progress: Progress) -> None:
        """Make an unmounted upper directory the layer of the snapshot that was captured from it."""
        if self.find(snapshot):
            remove_tree(upper)
        else:
            self._publish(upper, snapshot, below, weight, progress)

    def _write(self, snapshot: bytes, below: Layer | None, progress: Progress, weight: int = 0) -> Layer:
        directory = os.path.join(self._scratch, os.urandom(6).hex())
        writer = _Writer(self._trees, progress)
        os.mkdir(directory)
        fd = os.open(directory, OPEN_DIR)
        try:
            old = self._trees.objects.complete(below.snapshot) if below else b""
            writer.write(fd, self._trees.root(old), self._trees.root(snapshot))
        except BaseException:
            remove_tree(directory)
            raise
        finally:
            os.close(fd)
        return self._publish(directory, snapshot, below, max(weight, writer.weight), progress)

    def _publish(
        self, source: str, snapshot: bytes, below: Layer | None, weight: int, progress: Progress
    ) -> Layer:
        if (squashed := _squashable(below, weight)) is not None:
            remove_tree(source)
            return self._write(snapshot, squashed[0], progress, squashed[1])
        self._trees.objects.flush()  # A later layer may be written as a difference from this one.
        name, link = os.urandom(6).hex(), f"{self._root}/{snapshot[:_KEY_BYTES].hex()}"
        os.rename(source, f"{self._root}/{name}")
        try:
            os.symlink(f"{name}:{weight}:{below.snapshot.hex() if below else ''}", link)
        except FileExistsError:
            if (first := self.find(snapshot)) is not None:
                remove_tree(f"{self._root}/{name}")
                return first
        return Layer(snapshot[:_KEY_BYTES], name, weight, below)


class _Writer:
    def __init__(self, trees: Trees, progress: Progress) -> None:
        self._trees = trees
        self._progress = progress
        self._files = 0
        self.weight = 0

    def write(self, fd: int, old: Entry, new: Entry) -> None:
        for name, was, now in self._trees.differences(old, new):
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
            self.weight += weigh(now)
            self._files += 1
            if self._files % 64 == 0:
                self._progress("Preparing", self._files)
