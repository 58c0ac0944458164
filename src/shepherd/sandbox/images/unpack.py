"""Applying one layer of an image, a tar stream, to a tree. Nothing is ever extracted to the disk."""

from __future__ import annotations

import os
import stat
import tarfile
from typing import IO

from msgspec.structs import replace

from shepherd.trace.directory.scan import MAX_DEPTH, Progress
from shepherd.trace.images import MAX_ID
from shepherd.trace.storage.trees import EMPTY, Entry, Trees

_WHITEOUT, _OPAQUE = b".wh.", b".wh..wh..opq"
_XATTR = "SCHILY.xattr."
_MAX_LINKS = 40


class InvalidArchive(Exception):
    """An archive cannot be used. The message says why, and the caller adds the archive's name."""


def parts_of(name: str) -> list[bytes]:
    """A member's path from the root."""
    parts: list[bytes] = []
    for part in os.fsencode(name).split(b"/"):
        if part == b"..":
            if not parts:
                raise InvalidArchive(f"the path {name!r} escapes its root")
            parts.pop()
        elif len(part) > 255 or b"\0" in part:
            raise InvalidArchive(f"the path {name!r:.80} is not a possible one")
        elif part not in (b"", b"."):
            parts.append(part)
    return parts


class _Directory:
    """A directory being changed: the entry that it had, and the names that this layer has set or removed."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        self.changes: dict[bytes, _Directory | Entry | None] = {}
        self.is_listed = False
        """Whether this layer has a member for it."""

    @property
    def is_in_layer(self) -> bool:
        """Whether this layer has it or anything in it, as opposed to having only looked into it."""
        return self.is_listed or any(
            each.is_in_layer if isinstance(each, _Directory) else each is not None
            for each in self.changes.values()
        )


class Unpacker:
    def __init__(self, trees: Trees, root: Entry, progress: Progress) -> None:
        self._trees = trees
        self._root = _Directory(root)
        self._progress = progress
        self._files = 0

    def _report(self) -> None:
        self._progress("Importing the image's files", self._files)

    def unpack(self, stream: IO[bytes]) -> Entry:
        with tarfile.open(fileobj=stream, mode="r|", bufsize=1 << 16) as archive:
            for member in iter(archive.next, None):
                archive.members.clear()  # type: ignore[attr-defined]
                if parts := parts_of(member.name):
                    self._add(archive, member, self._parent(member.name, parts), parts[-1])
                self._files += 1
                self._report()
        return self._saved(self._root)

    def _saved(self, directory: _Directory) -> Entry:
        changes = {
            name: self._saved(each) if isinstance(each, _Directory) else each
            for name, each in directory.changes.items()
        }
        return self._trees.update(directory.entry, changes) if changes else directory.entry

    def _child(self, directory: _Directory, name: bytes) -> _Directory | Entry | None:
        if name in directory.changes:
            return directory.changes[name]
        found = self._trees.get(directory.entry, name)
        return directory.changes.setdefault(name, _Directory(found)) if found and found.is_dir else found

    def _parent(self, path: str, parts: list[bytes]) -> _Directory:
        """The directory that holds a path, made if it is missing. Links are followed as inside the image."""
        way = [self._root]
        todo = list(reversed(parts[:-1]))
        links = 0
        while todo:
            name = todo.pop()
            if name in (b"", b"."):
                continue
            if name == b"..":
                if len(way) == 1:
                    raise InvalidArchive(f"the path {path!r} escapes its root through a link")
                way.pop()
                continue
            found = self._child(way[-1], name)
            if isinstance(found, _Directory):
                way.append(found)
            elif found is None:
                way[-1].changes[name] = made = _Directory(EMPTY)
                way.append(made)
            elif found.is_link and links < _MAX_LINKS:
                links += 1
                way = way[:1] if found.ref.startswith(b"/") else way
                todo += reversed(found.ref.split(b"/"))
            else:
                raise InvalidArchive(f"the path {path!r} leads through something that is no directory")
        if len(way) >= MAX_DEPTH:
            raise InvalidArchive(f"the path {path!r:.80} is nested more than {MAX_DEPTH} deep")
        return way[-1]

    def _add(
        self, archive: tarfile.TarFile, member: tarfile.TarInfo, parent: _Directory, name: bytes
    ) -> None:
        if name == _OPAQUE:
            self._hide_below(parent)
        elif name.startswith(_WHITEOUT):
            hidden = name.removeprefix(_WHITEOUT)
            found = parent.changes.get(hidden)
            if (
                isinstance(found, _Directory) and found.is_in_layer
            ):  # A whiteout applies to earlier layers alone.
                self._hide_below(found)
            elif not isinstance(found, Entry):
                parent.changes[hidden] = None
        elif member.isdir():
            was = self._child(parent, name)
            directory = parent.changes[name] = was if isinstance(was, _Directory) else _Directory(EMPTY)
            held, directory.is_listed = directory.entry, True
            directory.entry = replace(
                _bare(member, stat.S_IFDIR), size=held.size, ref=held.ref, tree=held.tree
            )
        else:
            parent.changes[name] = self._leaf(archive, member)

    def _hide_below(self, directory: _Directory) -> None:
        """Drop what earlier layers put here, but not what this one has."""
        directory.entry = replace(directory.entry, size=0, ref=b"", tree=b"")
        for each in directory.changes.values():
            if isinstance(each, _Directory):
                self._hide_below(each)

    def _leaf(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> Entry | None:
        """The entry for a member, or None for a device: a tree cannot hold one, and a sandbox has its own."""
        if member.islnk():
            parts = parts_of(member.linkname)
            target = self._child(self._parent(member.linkname, parts), parts[-1]) if parts else None
            if not isinstance(target, Entry):
                raise InvalidArchive(
                    f"{member.name!r} is a hard link to {member.linkname!r}, which is no file in it"
                )
            return target
        if member.issym():
            link = os.fsencode(member.linkname)
            if not 0 < len(link) < 4096 or b"\0" in link:
                raise InvalidArchive(f"the link {member.name!r} has an impossible target")
            bare = _bare(member, stat.S_IFLNK)
            return replace(bare, mode=stat.S_IFLNK | 0o777, size=len(link), ref=link, xattrs=())
        if member.isfifo():
            return replace(_bare(member, stat.S_IFIFO), xattrs=())
        if not member.isreg() or (content := archive.extractfile(member)) is None:
            return None

        def read(count: int) -> bytes:
            self._report()
            return content.read(min(count, member.size))

        ref, size = self._trees.objects.put_file(read)
        return replace(_bare(member, stat.S_IFREG), size=size, ref=ref)


def _bare(member: tarfile.TarInfo, kind: int) -> Entry:
    owner = (member.uid, member.gid)
    if not all(0 <= id <= MAX_ID for id in owner) or not abs(member.mtime) < 1 << 33:
        raise InvalidArchive(f"{member.name!r} has an impossible owner or time")
    xattrs = sorted(
        (os.fsencode(name.removeprefix(_XATTR)), os.fsencode(value))
        for name, value in member.pax_headers.items()
        if name.startswith(f"{_XATTR}user.") and not name.startswith(f"{_XATTR}user.overlay.")
    )
    mode, mtime = kind | member.mode & 0o7777, int(member.mtime) * 1_000_000_000
    return Entry(mode, mtime, owner=owner if any(owner) else None, xattrs=tuple(xattrs))
