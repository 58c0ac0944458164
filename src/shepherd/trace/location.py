"""Where a store and its cache lie."""

from __future__ import annotations

import os

STORE_NAME = ".shepherd"


class Location:
    def __init__(self, store: str, project: str) -> None:
        self.store = store
        self.cache = os.path.join(store, "cache")
        self.private: tuple[str, ...] = (store,)
        """The directories that are neither imported nor shown to a sandbox."""
        self.follows_project = os.path.dirname(store) == project
        """Whether the store serves this project alone, wherever the project is moved."""
