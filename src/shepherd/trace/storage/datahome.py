"""The stores in the user's data home, and which project each belongs to.

A store is named by its project's token, and records where that project was last seen. The record is what tells a
project that has moved from a copy, which carries the same token.
"""

from __future__ import annotations

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from shepherd.trace.storage.tokens import derived_token, is_token, random_token, write_token, written_token

PROJECT_FILE = "project"


class Project(NamedTuple):
    path: str
    inode: int


def xdg_directory(variable: str, default: str, name: str) -> str | None:
    """`shepherd/NAME` in one of the user's base directories. None for a user without a home."""
    for base in (os.environ.get(variable, ""), os.path.expanduser(default)):
        if os.path.isabs(base):
            return os.path.realpath(os.path.join(base, "shepherd", name))
    return None


def stores_directory() -> str | None:
    return xdg_directory("XDG_DATA_HOME", "~/.local/share", "stores")


def make_writable(directory: str) -> bool:
    """Make the directory if it is missing, and say whether it can be written to."""
    with suppress(OSError):
        os.makedirs(directory, 0o700, exist_ok=True)
    return os.path.isdir(directory) and os.access(directory, os.W_OK | os.X_OK)


@contextmanager
def locked(stores: str) -> Iterator[None]:
    """Hold the lock under which one process at a time decides which project a store belongs to."""
    fd = os.open(os.path.join(stores, "lock"), os.O_RDWR | os.O_CREAT, 0o600)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


def recorded_project(store: str) -> Project | None:
    try:
        with open(os.path.join(store, PROJECT_FILE), "rb") as file:
            inode, _, path = file.read().partition(b"\n")
    except OSError:
        return None
    if not inode.isdigit() or not path.startswith(b"/") or b"\0" in path:
        return None
    return Project(os.fsdecode(path), int(inode))


def record_project(store: str, project: str) -> None:
    """Write down where the store's project is. The caller must hold `locked`."""
    draft = os.path.join(os.path.dirname(store), "draft")
    with open(draft, "wb") as file:
        file.write(b"%d\n%s" % (os.stat(project).st_ino, os.fsencode(project)))
        file.flush()
        os.fsync(file.fileno())
    os.replace(draft, os.path.join(store, PROJECT_FILE))


def present_project(store: str) -> str | None:
    """The store's project, if that is still where it was last seen."""
    if (recorded := recorded_project(store)) is None:
        return None
    is_there = os.path.basename(store) in (written_token(recorded.path), derived_token(recorded.path))
    return recorded.path if is_there else None


def all_stores() -> list[str]:
    if (stores := stores_directory()) is None or not os.path.isdir(stores):
        return []
    return [os.path.join(stores, name) for name in sorted(os.listdir(stores)) if is_token(name)]


def named_store(project: str) -> str | None:
    """The store that the directory's token names. For a copy of a project, that is the original's."""
    if (stores := stores_directory()) is None:
        return None
    for token in (derived_token(project), written_token(project)):
        if token and os.path.isdir(store := os.path.join(stores, token)):
            return store
    return None


def original_of(project: str, store: str) -> str | None:
    """The project that the store belongs to, if this one is only a copy of it."""
    recorded, other = recorded_project(store), present_project(store)
    if recorded is None or other is None or os.path.samefile(other, project):
        return None
    has_made_way_for_a_copy = os.stat(project).st_ino == recorded.inode != os.stat(other).st_ino
    return None if has_made_way_for_a_copy else other


def find(project: str) -> str | None:
    """The project's own store. If the project has moved, the store's record of it is updated."""
    if (store := named_store(project)) is None or original_of(project, store):
        return None
    if recorded_project(store) != (project, os.stat(project).st_ino):
        with suppress(OSError), locked(os.path.dirname(store)):  # A read-only store can still be read.
            if original_of(project, store):
                return None
            record_project(store, project)
    return store


def reserve(stores: str, project: str) -> str:
    """Give the project a token if it has none of its own, and say where its store belongs. Hold the lock."""
    store = named_store(project)
    if store is not None and not original_of(project, store):
        return store
    # A token that names no store here may name one in another data home, so it is kept.
    token = written_token(project) if store is None else None
    if token is None:
        token = random_token()
        if not write_token(project, token):
            token = derived_token(project) or token
    return os.path.join(stores, token)


def create(project: str) -> str | None:
    """A directory for the project's store. None if the data home cannot be written to."""
    if (stores := stores_directory()) is None or not make_writable(stores):
        return None
    with locked(stores):
        store = reserve(stores, project)
        os.makedirs(store, 0o700, exist_ok=True)
        record_project(store, project)
    return store


def _resembles(project: str, recorded: Project) -> bool:
    if os.path.basename(recorded.path) == os.path.basename(project):
        return True
    return os.path.isdir(project) and os.stat(project).st_ino == recorded.inode


def advice(project: str) -> str:
    """For a directory without a store: where the history that its user expects may be."""
    if (store := named_store(project)) and (original := original_of(project, store)):
        return f"This is a copy of {original}, which keeps the history."
    orphans = {
        store: recorded.path
        for store in all_stores()
        if (recorded := recorded_project(store))
        and _resembles(project, recorded)
        and not present_project(store)
    }
    if not orphans:
        return ""
    likeliest = max(orphans, key=lambda store: (orphans[store] == project, os.stat(store).st_mtime))
    return (
        f"The project that was at {orphans[likeliest]} has left a store: "
        f"`shepherd store --adopt {os.path.basename(likeliest)}` ties it to this one."
    )
