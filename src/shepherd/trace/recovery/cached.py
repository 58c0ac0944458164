"""Taking file contents back from a cache, which may hold the only other copy of what an agent wrote."""

from __future__ import annotations

import os
import stat
from contextlib import suppress

from shepherd.errors import StoreCorrupt
from shepherd.trace.directory.scan import Progress
from shepherd.trace.storage.objects import Objects, digest, put_stream


def refill_from(cache: str, objects: Objects, progress: Progress) -> None:
    """Store every cached file that the store lacks. Objects are named by hash, so a changed file can do no harm."""

    def put_if_lacking(data: bytes) -> bytes:
        key = digest(data)
        try:
            objects.get(key)
        except StoreCorrupt:
            objects.put(data)
        return key

    paths = (os.path.join(directory, name) for directory, _, names in os.walk(cache) for name in names)
    for count, path in enumerate(paths):
        with suppress(OSError):
            if stat.S_ISREG(os.lstat(path).st_mode):
                with open(path, "rb") as file:
                    put_stream(put_if_lacking, file.read)
        progress("Reading the cache", count)
    objects.flush()
