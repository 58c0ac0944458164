"""Merging the lines of one file, with libgit2."""

from __future__ import annotations

import tempfile
from functools import cached_property
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import pygit2

MAX_BYTES = 64 << 20

Side = Literal["ours", "theirs"]


class TextMerger:
    """libgit2 merges only what is in a repository, so this keeps a scratch one until it is closed."""

    def __init__(self) -> None:
        self._scratch: tempfile.TemporaryDirectory[str] | None = None

    @cached_property
    def _repository(self) -> pygit2.Repository:
        import pygit2

        self._scratch = tempfile.TemporaryDirectory(prefix="shepherd-merge-")
        repository = pygit2.Repository()  # Only objects: making a whole one takes longer than most merges.
        repository.set_odb(pygit2.Odb(self._scratch.name))
        return repository

    def merge(self, base: bytes, ours: bytes, theirs: bytes, prefer: Side | None) -> tuple[bytes, bool]:
        """The merged text, and whether it is clean. If not, it has conflict markers, unless `prefer` settles them."""
        import pygit2
        from pygit2.enums import FileMode, MergeFavor

        repository = self._repository
        # pygit2 gives the result as UTF-8 text, so each byte travels as one character.
        blobs = [repository.create_blob(text.decode("latin-1").encode()) for text in (base, ours, theirs)]
        names = ("base", "ours", "theirs")
        entries = [
            pygit2.IndexEntry(name, blob, FileMode.BLOB) for name, blob in zip(names, blobs, strict=True)
        ]
        result = repository.merge_file_from_index(entries[0], entries[1], entries[2])
        if result.automergeable or prefer is None:
            return result.contents.encode("latin-1"), result.automergeable
        trees = []
        for blob in blobs:
            builder = repository.TreeBuilder()
            builder.insert("file", blob, FileMode.BLOB)
            trees.append(builder.write())
        index = repository.merge_trees(
            trees[0], trees[1], trees[2], favor=MergeFavor.OURS if prefer == "ours" else MergeFavor.THEIRS
        )
        return repository[index["file"].id].read_raw().decode().encode("latin-1"), False

    def close(self) -> None:
        if self._scratch is not None:
            self._repository.free()
            self._scratch.cleanup()
