"""What the captures of one directory have learned, so that the next reads only the files that changed."""

from __future__ import annotations

import os
from dataclasses import dataclass, field

from shepherd.trace.directory.scan import Stamp
from shepherd.trace.storage.trees import EMPTY, Entry


@dataclass(slots=True)
class Listing:
    """One directory on the disk, as it was last read."""

    lower: Entry = EMPTY
    """The directory that shows through it."""
    entry: Entry = EMPTY
    """What the two showed together."""
    stamp: Stamp | None = None
    """The directory's own, if its names and attributes are known to be the same for as long as that is."""
    is_opaque: bool = False
    leaves: dict[bytes, Stamp] = field(default_factory=dict)
    """All that is not a directory. While one keeps its stamp, `entry` has it right."""
    doubtful: set[bytes] = field(default_factory=set)
    """The leaves that could change and keep their stamps."""
    directories: dict[bytes, Entry] = field(default_factory=dict)

    def vouches_for(self, name: bytes, seen: Stamp) -> bool:
        return self.leaves.get(name) == seen and name not in self.doubtful

    def forget(self, name: bytes) -> None:
        self.leaves.pop(name, None)
        self.directories.pop(name, None)
        self.doubtful.discard(name)


@dataclass(slots=True)
class StatCache:
    listings: dict[int, Listing] = field(default_factory=dict)
    """By inode, so that a directory is still known after it has been renamed."""
    name: bytes = field(default_factory=lambda: os.urandom(8))
    captures: int = 0
    """With `name`, this lets another process tell whether its own copy is up to date."""
