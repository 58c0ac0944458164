"""Where a store and its cache lie."""

from __future__ import annotations

import os
import stat
from contextlib import suppress
from functools import cached_property

from shepherd.trace.layout import PathLike, is_within
from shepherd.trace.storage import datahome
from shepherd.trace.storage.objects import digest

STORE_NAME = ".shepherd"


def find_store(project: str, chosen: PathLike | None = None) -> str | None:
    """The directory that was chosen, which need not exist yet, or else that of the store that the project has."""
    if chosen := chosen or os.environ.get("SHEPHERD_STORE"):
        return os.path.realpath(os.fsdecode(chosen))
    if os.path.isdir(inside := os.path.join(project, STORE_NAME)):
        return os.path.realpath(inside)
    return datahome.find(project)


def project_of_store(store: str) -> str:
    recorded = datahome.recorded_project(store)
    return recorded.path if recorded else os.path.dirname(store)


def cache_homes() -> list[str]:
    """The directories that hold the caches of stores which lie inside their projects, the preferred one first."""
    own = datahome.xdg_directory("XDG_CACHE_HOME", "~/.cache", "caches")
    spare = [f"{os.path.realpath(top)}/shepherd-caches-{os.geteuid()}" for top in ("/var/tmp", "/tmp")]
    return [own, *spare] if own else spare


def is_own_directory(path: str) -> bool:
    """Whether only this user can write to the directory. Under /tmp, another user may have taken its name first."""
    with suppress(OSError):
        status = os.lstat(path)
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and not status.st_mode & 0o022
    return False


class Location:
    def __init__(self, store: str, project: str) -> None:
        self.store = store
        self.project = project
        self.follows_project = project_of_store(store) == project
        """Whether the store serves this project alone, wherever the project is moved."""
        self.inner_cache = os.path.join(store, "cache")

    @cached_property
    def cache(self) -> str:
        """The cache's directory. Sandboxes trust its files, so it lies outside the project, where no tool edits it."""
        if is_within(self.store, self.project):
            for home in cache_homes():
                if (
                    not is_within(home, self.project)
                    and datahome.make_writable(home)
                    and is_own_directory(home)
                ):
                    return os.path.join(home, digest(os.fsencode(self.store)).hex()[:16])
        return self.inner_cache

    @cached_property
    def private(self) -> tuple[str, ...]:
        """The directories that are neither imported nor shown to a sandbox. None lies within another."""
        shared = filter(None, (datahome.stores_directory(), *cache_homes()))
        paths = {self.store, *(path for path in shared if not is_within(self.project, path))}
        outermost = (path for path in paths if not any(is_within(path, other) for other in paths - {path}))
        return tuple(sorted(outermost))
