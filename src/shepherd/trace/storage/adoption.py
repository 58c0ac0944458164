"""Giving a project a store that exists already, by moving that to the project's place in the data home."""

from __future__ import annotations

import errno
import os
import shutil

from shepherd.errors import ShepherdError, StorageError
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.storage import datahome, inuse
from shepherd.trace.storage.location import STORE_NAME
from shepherd.trace.storage.tokens import random_token
from shepherd.trace.store import is_store


def adopt(store: str, project: str) -> str | None:
    """Make `store` the project's. A store that the project had in the data home is kept, and its new path returned.

    A kill at any moment leaves the store whole, in its old place or its new one.
    """
    stores = datahome.stores_directory()
    if stores is None or not datahome.make_writable(stores):
        raise StorageError(
            "The data home cannot be written to.", hint="Set XDG_DATA_HOME to a directory that can."
        )
    with datahome.locked(stores):
        _check(store, project)
        with inuse.exclusive(store):
            target, displaced = datahome.reserve(stores, project), None
            if target != store and os.path.isdir(target):
                with inuse.exclusive(target):
                    displaced = os.path.join(stores, random_token())
                    os.rename(target, displaced)
            _move(store, target)
            datahome.record_project(target, project)
    return displaced


def _check(store: str, project: str) -> None:
    if not is_store(store):
        raise ShepherdError(f"{store} is not a store.", hint="`shepherd store --all` lists the stores.")
    inside = os.path.join(project, STORE_NAME)
    if store == inside:
        return
    if os.path.isdir(inside):
        raise ShepherdError(
            f"This project's store is {inside}, and would hide any other.", hint="Move it away first."
        )
    if owner := datahome.present_project(store):
        raise ShepherdError(
            f"That store belongs to {owner}, which is still there.", hint="Use it from that directory."
        )
    if datahome.recorded_project(store) is None and store not in datahome.all_stores():
        raise ShepherdError(
            f"{store} is neither a store of a data home nor this project's {STORE_NAME}.",
            hint="Set SHEPHERD_STORE to use it where it is.",
        )


def _move(store: str, target: str) -> None:
    try:
        os.rename(store, target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        _copy(store, target)
        _remove(store)


def _copy(store: str, target: str) -> None:
    """Copy a store durably, without its cache, which is rebuilt."""
    draft = os.path.join(os.path.dirname(target), "arriving")
    remove_tree(draft)
    try:
        shutil.copytree(store, draft, ignore=shutil.ignore_patterns("cache"))
    except OSError:
        remove_tree(draft)
        raise
    for directory, _, names in os.walk(draft):
        for name in (*names, "."):
            force_to_disk(os.path.join(directory, name))
    os.rename(draft, target)
    force_to_disk(os.path.dirname(target))


def _remove(store: str) -> None:
    """Remove a store. It leaves its place in one step, since half a store would hide the whole copy.

    The directory keeps its name meanwhile, by which imports recognise and skip it.
    """
    leaving = f"{store}-moved"
    remove_tree(leaving)
    os.mkdir(leaving)
    os.rename(store, os.path.join(leaving, os.path.basename(store)))
    remove_tree(leaving)


def force_to_disk(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)
