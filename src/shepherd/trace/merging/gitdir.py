"""Reading a Git directory that lies in a snapshot, as far as it decides what is tracked and ignored."""

from __future__ import annotations

import os
from collections.abc import Iterable
from functools import cached_property, lru_cache

import msgspec
from msgspec import Struct

from shepherd.trace.layout import Path
from shepherd.trace.storage.trees import Entry, Trees

GIT = b".git"
NOTES_FILE = b"shepherd-notes"


class Notes(Struct, omit_defaults=True):
    """What Git knew at the time of an import, and the Git directory does not show. It lies in NOTES_FILE there."""

    excludes: bytes = b""
    """The text of `core.excludesFile`."""
    ignores_case: bool = False
    tracked: list[bytes] = []
    """The paths in an index that libgit2 cannot read: a split or sparse one, or one with SHA-256."""


def pointer_target(text: bytes) -> bytes | None:
    """Where a .git that is a file says the Git directory is."""
    return text.removeprefix(b"gitdir: ").rstrip(b"\r\n") if text.startswith(b"gitdir: ") else None


class GitDirectory:
    def __init__(self, trees: Trees, entry: Entry) -> None:
        self._trees = trees
        self._entry = entry

    @classmethod
    def of(cls, trees: Trees, top: Entry, work_tree: Path) -> GitDirectory | None:
        """The Git directory of the work tree at this path under `top`, if it lies under `top` too."""
        entry = trees.find(top, (*work_tree, GIT))
        if entry and not entry.is_dir:
            target = entry.ref if entry.is_link else pointer_target(trees.content(entry)) or b"/"
            way = os.path.normpath(os.path.join(b".", *work_tree, target))
            entry = trees.find(top, way.split(b"/"))
        return cls(trees, entry) if entry and entry.is_dir else None

    def _read(self, *path: bytes) -> bytes:
        file = self._trees.find(self._entry, path)
        return self._trees.content(file) if file and file.is_file else b""

    @cached_property
    def _notes(self) -> Notes:
        try:
            return msgspec.msgpack.decode(self._read(NOTES_FILE), type=Notes)
        except msgspec.DecodeError:
            return Notes()

    @property
    def ignores_case(self) -> bool:
        return self._notes.ignores_case

    @property
    def excludes(self) -> bytes:
        """The rules that hold for the whole work tree, weakest first."""
        return b"\n".join(filter(None, (self._notes.excludes, self._read(b"info", b"exclude"))))

    @cached_property
    def tracked(self) -> frozenset[Path]:
        """The files in the index, and the directories above them."""
        found = _paths_in_index(self._read(b"index"))
        return _with_directories(self._notes.tracked) if found is None else found


def _with_directories(files: Iterable[bytes]) -> frozenset[Path]:
    paths = (tuple(path.split(b"/")) for path in files)
    return frozenset(path[:length] for path in paths for length in range(1, len(path) + 1))


@lru_cache(maxsize=4)
def _paths_in_index(data: bytes) -> frozenset[Path] | None:
    """None if libgit2 cannot read it. The sides of a merge mostly have the same one, and so do successive merges."""
    if not data:
        return frozenset()
    import tempfile

    import pygit2

    with tempfile.NamedTemporaryFile() as copy:
        copy.write(data)
        copy.flush()
        try:
            return _with_directories(os.fsencode(entry.path) for entry in pygit2.Index(copy.name))
        except (pygit2.GitError, OSError, UnicodeError):
            return None
