"""Finding the project that a command works on."""

from __future__ import annotations

import os

from shepherd.trace.storage import datahome
from shepherd.trace.storage.location import STORE_NAME, find_store
from shepherd.trace.store import Store


def project_directory() -> str:
    """The nearest directory with a store, looking no higher than the enclosing repository; else this one."""
    directory = here = os.getcwd()
    while not os.environ.get("SHEPHERD_STORE"):
        store = os.path.join(directory, STORE_NAME)
        if os.path.isdir(store) and os.stat(store).st_uid == os.geteuid():
            return directory
        if datahome.named_store(directory):
            return directory
        if os.path.lexists(os.path.join(directory, ".git")) or directory == "/":
            break
        directory = os.path.dirname(directory)
    return here


def has_store() -> bool:
    found = find_store(project_directory())
    return found is not None and os.path.isdir(found)


def open_store(*, create: bool = False) -> Store:
    return Store(project_directory(), create=create)
