"""The edits that take a running command's files to those of another snapshot."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator

from shepherd.sandbox.helper.messages import Edit
from shepherd.trace.storage.trees import Entry, Trees, as_dir

Path = tuple[bytes, ...]
Spared = Callable[[Path, Entry | None], bool]
"""Says whether a path is to stay as it is, given what it would become."""


def edits(
    trees: Trees, top: str, old: Entry, new: Entry, spared: Spared | None, above: Path = ()
) -> Iterator[Edit]:
    """`top` is where the helper finds the snapshot's top directory. Without `spared`, all of it is edited."""
    for name, was, now in trees.differences(old, new):
        path = (*above, name)
        is_dir = now is not None and now.is_dir
        # At the top, only directories are the command's.
        if spared and (spared(path, now) or not (above or is_dir)):
            continue
        place = os.path.join(os.fsencode(top), *path)
        if was and (now is None or was.is_link or stat.S_IFMT(was.mode) != stat.S_IFMT(now.mode)):
            yield {"op": "remove", "path": place}
            was = None
        if now is None:
            continue
        if now.is_link:
            yield {"op": "symlink", "path": place, "target": now.ref}
        else:
            yield {"op": "make_writable", "path": place, "mode": now.mode}
        if now.is_dir:
            yield from edits(trees, top, as_dir(was), now, spared, path)
        elif now.is_file and (was is None or was.ref != now.ref):
            offset = 0
            for piece in trees.objects.pieces(now.ref, now.size) if now.size else [b""]:
                yield {"op": "write", "path": place, "offset": offset, "data": bytes(piece)}
                offset += len(piece)
        yield attributes(place, was, now)


def attributes(place: bytes, was: Entry | None, now: Entry) -> Edit:
    xattrs: dict[bytes, bytes | None] = dict(now.xattrs)
    if was and was.xattrs:
        xattrs = {**{key: None for key, _ in was.xattrs}, **xattrs}
    owner = now.owner or ((0, 0) if was and was.owner else None)
    return {
        "op": "set_attributes",
        "path": place,
        "mode": now.mode,
        "mtime": now.mtime,
        "owner": owner,
        "xattrs": xattrs,
    }
