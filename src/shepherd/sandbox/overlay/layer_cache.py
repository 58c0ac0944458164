"""The cached layers on disk: finding, holding, publishing and evicting them, among many processes.

The link `layers/KEY` publishes a directory for a snapshot. Its text gives the directory, the layer's cost, and the
key and directory below; its time is that of the last use. A layer in use has a shared lock, numbered like its name.
"""

from __future__ import annotations

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from shepherd.errors import InvalidValue
from shepherd.sandbox.overlay.costs import Cost
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.storage.locks import Locks
from shepherd.trace.storage.sizes import parse_size

_KEY_BYTES, _NAME_BYTES = 16, 6
_TALLY_BYTES = 1 << 14
"""How many added bytes each byte of the tally file stands for."""
_DEFAULT_LIMIT = "8G"
_LIGHT_WEIGHT, _LIGHT_LAYERS_KEPT = 16, 16
_COSTLY_WEIGHT = 3000


@dataclass(frozen=True, slots=True)
class Layer:
    snapshot: bytes
    """The start of the snapshot's id."""
    directory: str
    cost: Cost
    below: Layer | None

    def stack(self) -> Iterator[Layer]:
        layer: Layer | None = self
        while layer is not None:
            yield layer
            layer = layer.below


class _Link(NamedTuple):
    directory: str
    cost: Cost
    below: bytes
    below_directory: str


def cache_limit() -> int:
    try:
        return parse_size(os.environ.get("SHEPHERD_CACHE_LIMIT") or _DEFAULT_LIMIT)
    except InvalidValue as error:
        raise InvalidValue(f"SHEPHERD_CACHE_LIMIT: {error.cause}", hint=error.hint) from None


class LayerCache:
    def __init__(self, cache: str, scratch: str, name: str = "layers") -> None:
        self.name = name
        self.limit = cache_limit()
        self._root = os.path.join(cache, name)
        self._scratch = os.path.join(cache, scratch)
        self._tally = os.path.join(cache, f"{name}.added")
        os.makedirs(self._root, exist_ok=True)
        self._locks = Locks(os.path.join(cache, f"{name}.locks"))
        self._holders = Counter[str]()
        self._mutex = threading.RLock()

    def _link(self, snapshot: bytes) -> str:
        return f"{self._root}/{snapshot[:_KEY_BYTES].hex()}"

    def _read(self, snapshot: bytes) -> _Link | None:
        try:
            directory, weight, size, below, below_directory = os.readlink(self._link(snapshot)).split(":")
        except FileNotFoundError:
            return None
        return _Link(directory, Cost(int(weight), int(size)), bytes.fromhex(below), below_directory)

    def _links(self, names: list[str]) -> dict[bytes, _Link]:
        keys = (bytes.fromhex(name) for name in names if len(name) == 2 * _KEY_BYTES)
        return {key: link for key in keys if (link := self._read(key))}

    def _pin(self, directory: str) -> bool:
        """Keep a directory from eviction until `_unpin`. Returns False if it is being evicted."""
        with self._mutex:
            if not self._holders[directory] and not self._locks.take(int(directory, 16), shared=True):
                return False
            self._holders[directory] += 1
            return True

    def _unpin(self, directory: str) -> None:
        with self._mutex:
            self._holders[directory] -= 1
            if not self._holders[directory]:
                del self._holders[directory]
                self._locks.release(int(directory, 16))

    def hold(self, snapshot: bytes, directory: str | None = None) -> Layer | None:
        """The snapshot's layer, if it and all under it are cached. None of them is evicted before `release`."""
        link = self._read(snapshot)
        if link is None or directory not in (None, link.directory) or not self._pin(link.directory):
            return None
        is_current = self._read(snapshot) == link  # The layer may have been evicted before it was pinned.
        below = self.hold(link.below, link.below_directory) if is_current and link.below else None
        if not is_current or (link.below and below is None):
            self._unpin(link.directory)
            return None
        if directory is None:
            with suppress(FileNotFoundError):
                os.utime(self._link(snapshot), follow_symlinks=False)
        return Layer(snapshot[:_KEY_BYTES], link.directory, link.cost, below)

    def paths(self, layer: Layer) -> list[str]:
        """Those of its stack, relative to the cache."""
        return [f"{self.name}/{each.directory}" for each in layer.stack()]

    def release(self, layer: Layer) -> None:
        for each in layer.stack():
            self._unpin(each.directory)

    def publish(self, source: str, snapshot: bytes, below: Layer | None, cost: Cost) -> Layer:
        """Move a directory in, as the snapshot's layer on top of one that is held. The result is held too."""
        if (first := self.hold(snapshot)) is not None:
            remove_tree(source)
            return first
        layer = Layer(snapshot[:_KEY_BYTES], os.urandom(_NAME_BYTES).hex(), cost, below)
        for each in layer.stack():
            self._pin(each.directory)
        try:
            os.rename(source, f"{self._root}/{layer.directory}")
            under = f"{below.snapshot.hex()}:{below.directory}" if below else ":"
            os.symlink(f"{layer.directory}:{cost.weight}:{cost.size}:{under}", source)
            os.replace(source, self._link(snapshot))  # What it displaces goes with the next eviction.
            self._count(cost.size)
        except BaseException:
            self.release(layer)
            raise
        return layer

    def _count(self, size: int) -> None:
        """Count added bytes, and evict when enough have come. All processes share the tally, as a file's length."""
        fd = os.open(self._tally, os.O_WRONLY | os.O_CREAT, 0o600)
        try:
            added = os.fstat(fd).st_size + size // _TALLY_BYTES + 1
            due = added * _TALLY_BYTES > self.limit // 10
            os.ftruncate(fd, 0 if due else added)
        finally:
            os.close(fd)
        if due:
            self.evict(self.limit * 9 // 10)

    def _last_uses(self, links: dict[bytes, _Link]) -> tuple[dict[bytes, float], set[bytes]]:
        """When each layer was last used, and which ones lack a layer under them."""
        used, broken = dict.fromkeys(links, 0.0), set()
        for top, link in links.items():
            with suppress(FileNotFoundError):
                when = os.lstat(self._link(top)).st_mtime
                used[top] = max(used[top], when)
                while (lower := links.get(link.below)) and lower.directory == link.below_directory:
                    when += 1e-6  # A layer must outlast the layers above it.
                    used[link.below] = max(used[link.below], when)
                    link = lower
                if link.below:
                    broken.add(top)
        return used, broken

    def evict(self, limit: int) -> None:
        """Remove what is of no use, then the layers that were used longest ago, until `limit` bytes are left."""
        names = os.listdir(self._root)
        links = self._links(names)
        used, broken = self._last_uses(links)
        total = sum(link.cost.size for link in links.values())
        for key in sorted(links, key=lambda key: (key not in broken, used[key])):
            if (key in broken or total > limit) and self._remove(links[key].directory, key):
                total -= links[key].cost.size
        linked = {link.directory for link in links.values()}
        for name in names:
            if len(name) == 2 * _NAME_BYTES and name not in linked:
                self._remove(name, None)

    def _remove(self, directory: str, key: bytes | None) -> bool:
        with self._mutex:
            if self._holders[directory] or not self._locks.take(int(directory, 16)):
                return False
            try:
                if key is None and self._is_linked(directory):
                    return False
                if key is not None and (link := self._read(key)) and link.directory == directory:
                    os.unlink(self._link(key))
                with suppress(FileNotFoundError):
                    os.rename(f"{self._root}/{directory}", f"{self._scratch}/{directory}")
            finally:
                self._locks.release(int(directory, 16))
        remove_tree(f"{self._scratch}/{directory}")
        return True

    def drop_light(self) -> None:
        """Remove all but the latest of the layers that take a millisecond or two to write again.

        Each of those takes several blocks of the disk, which is mostly more than the store needs for its files.
        """
        links = self._links(os.listdir(self._root))
        light = [key for key, link in links.items() if link.below and link.cost.weight <= _LIGHT_WEIGHT]
        if len(light) <= _LIGHT_LAYERS_KEPT:
            return
        used, _ = self._last_uses(links)
        spare = set(sorted(light, key=used.__getitem__)[:-_LIGHT_LAYERS_KEPT])
        for key in links.keys() - spare:
            while (key := links[key].below) in spare:
                spare.remove(key)
        for key in sorted(spare, key=used.__getitem__):
            self._remove(links[key].directory, key)

    def costly(self) -> set[str]:
        """The directories of the layers that would take more than a moment to write again."""
        links = self._links(os.listdir(self._root)).values()
        return {link.directory for link in links if link.cost.weight >= _COSTLY_WEIGHT}

    def _is_linked(self, directory: str) -> bool:
        """Whether a directory is published now, which it may have become since `evict` listed the cache."""
        return any(link.directory == directory for link in self._links(os.listdir(self._root)).values())

    def close(self) -> None:
        self._locks.close()
