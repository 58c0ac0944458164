"""Keeping the cache of process checkpoints within its limit, among many processes."""

from __future__ import annotations

import fcntl
import os
import time
from collections import Counter
from collections.abc import Collection
from contextlib import suppress
from typing import NamedTuple

from shepherd.sandbox.checkpoint import archive
from shepherd.sandbox.overlay.layer_cache import cache_limit
from shepherd.trace.store import Store

_WHOLE_IMAGE_LIFE = 8
"""A whole image ages this many times slower than one of changes. So old history is thinned before it is gone."""


class _File(NamedTuple):
    parent: str
    size: int
    age: float


def checkpoint_limit() -> int:
    return cache_limit() // 2


def size_of(cache: str) -> int:
    total = 0
    with suppress(FileNotFoundError), os.scandir(os.path.join(cache, archive.DIRECTORY)) as entries:
        for entry in entries:
            with suppress(FileNotFoundError):
                total += entry.stat(follow_symlinks=False).st_size
    return total


def at_heads(store: Store) -> set[str]:
    memories = (store.graph.get(branch.head).memory for branch in store.refs.all())
    return {name for memory in memories if memory for name in (memory.checkpoint, memory.paused) if name}


def _read(directory: str) -> dict[str, _File]:
    files, now = {}, time.time()
    for name in [entry.name for entry in os.scandir(directory) if not entry.is_symlink()]:
        with suppress(FileNotFoundError), open(os.path.join(directory, name), "rb") as file:
            status, trailer = os.fstat(file.fileno()), archive.read_trailer(file.fileno())
            files[name] = _File(trailer[0] if trailer else "", status.st_size, now - status.st_mtime)
    return files


def _remove(path: str, *, in_use_too: bool) -> bool:
    with suppress(FileNotFoundError), open(path, "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not in_use_too:
                return False
        os.unlink(path)
    return True


def evict(cache: str, limit: int, precious: Collection[str] = ()) -> None:
    """Remove the oldest files that no other rests on, and the `precious` ones last, until `limit` bytes are left.

    A file that a live sandbox or a holder uses stays, unless the limit is 0.
    """
    directory = os.path.join(cache, archive.DIRECTORY)
    if not os.path.isdir(directory):
        return
    files, precious = _read(directory), {archive.resolve(directory, name) for name in precious}
    children = Counter(file.parent for file in files.values())
    leaves = {name for name in files if not children[name]}
    total = sum(file.size for file in files.values())

    def worth(name: str) -> tuple[bool, float]:
        file = files[name]
        return name in precious, -file.age / (1 if file.parent else _WHOLE_IMAGE_LIFE)

    while leaves and (total > limit or not limit):
        leaves.remove(name := min(leaves, key=worth))
        if _remove(os.path.join(directory, name), in_use_too=not limit):
            parent, size, _ = files[name]
            total, children[parent] = total - size, children[parent] - 1
            if parent in files and not children[parent]:
                leaves.add(parent)
    for link in [entry.path for entry in os.scandir(directory) if entry.is_symlink()]:
        if not os.path.exists(link):
            with suppress(FileNotFoundError):
                os.unlink(link)


class CheckpointCache:
    """Evicts whenever enough has been added. A file is counted once its sandbox has gone on to the next."""

    def __init__(self, store: Store, cache: str) -> None:
        self._store, self._cache = store, cache
        self._limit = checkpoint_limit()
        self._added = 0

    def count(self, checkpoint: str) -> bool:
        """Whether it is time to `trim`."""
        with suppress(FileNotFoundError):
            self._added += os.lstat(os.path.join(self._cache, archive.DIRECTORY, checkpoint)).st_size
        return self._added > self._limit // 10

    def trim(self) -> None:
        added, self._added = self._added, 0
        if added and size_of(self._cache) > (target := self._limit * 9 // 10):
            evict(self._cache, max(target, 1), at_heads(self._store))
