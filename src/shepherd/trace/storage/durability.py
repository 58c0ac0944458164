"""Carrying the costly parts of a cache over a reboot.

A power cut can mangle whatever was not yet on the disk, and nothing tells it from a clean shutdown. So a manifest
names the layers that existed before the filesystem was synced, and it counts only once that has ended. The directory
of the manifest also has a link to each stat cache of that time.
"""

from __future__ import annotations

import os
import time
from contextlib import suppress
from pathlib import Path

from shepherd.trace.directory.checkout import remove_tree

STAT_CACHE = "stat-"
"""The prefix of the files in which imports keep their stat caches."""
_PENDING, _SYNCED, _MANIFEST = "pending-", "synced-", "manifest"
_LAYERS = ("layers", "mapped")
_CHECKED_ON_USE = ("pool",)


def _links(cache: Path) -> dict[Path, str]:
    """The links that publish layers, and their texts."""
    found = {}
    for link in (each for name in _LAYERS for each in (cache / name).glob("*")):
        with suppress(OSError):
            found[link] = os.readlink(link)
    return found


def _latest(cache: Path) -> tuple[Path | None, set[str]]:
    latest = max(cache.glob(f"{_SYNCED}*"), default=None)
    with suppress(OSError):
        return latest, set((latest / _MANIFEST).read_text("latin-1").splitlines()) if latest else set()
    return None, set()


def synced_layers(cache: str) -> set[str]:
    """The directories of the layers that are known to be on the disk."""
    return {text.partition(":")[0] for text in _latest(Path(cache))[1]}


def prepare(cache: str) -> tuple[str, str]:
    """Write a manifest. The caller has the cache and the project synced, and then renames one path to the other."""
    top, now = Path(cache), f"{time.time_ns():020}"
    latest, _ = _latest(top)
    for old in {*top.glob(f"{_PENDING}*"), *top.glob(f"{_SYNCED}*")} - {latest}:
        remove_tree(str(old))
    (pending := top / f"{_PENDING}{now}").mkdir()
    (pending / _MANIFEST).write_text("".join(f"{text}\n" for text in _links(top).values()))
    for file in top.glob(f"{STAT_CACHE}*"):
        if not file.suffix:
            os.link(file, pending / file.name)
    return str(pending), str(top / f"{_SYNCED}{now}")


def carry_over(old: str, new: str) -> None:
    """Move what can be trusted from the cache of an earlier boot into a new one."""
    source, target = Path(old), Path(new)
    latest, texts = _latest(source)
    for link, text in _links(source).items():
        if text not in texts:
            link.unlink()  # Its directory goes with the next eviction.
    for name in (*_CHECKED_ON_USE, *(_LAYERS if latest else ())):
        with suppress(FileNotFoundError):
            (source / name).rename(target / name)
    if latest:
        for file in latest.glob(f"{STAT_CACHE}*"):
            os.link(file, target / file.name)
        latest.rename(target / latest.name)
