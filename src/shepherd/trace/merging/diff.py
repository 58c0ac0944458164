"""What changed in the project between two commits."""

from __future__ import annotations

import os
import stat
from collections.abc import Callable, Iterator
from functools import cached_property

from msgspec import Struct

from shepherd.trace.display import to_html
from shepherd.trace.layout import project_of
from shepherd.trace.merging.byproducts import ByProducts, Path
from shepherd.trace.storage.trees import Entry, Trees, as_dir

_MAX_TEXT_BYTES = 8 << 20


class Change(Struct, frozen=True):
    """One file, link or empty directory. `by_product` names the ignored path or cache that holds it."""

    path: str
    old: Entry | None
    new: Entry | None
    by_product: str | None = None

    @property
    def status(self) -> str:
        if self.old is None:
            return "added"
        return "deleted" if self.new is None else "modified"


def describe(change: Change) -> str:
    """The change's status, with all about it that its lines of text do not show."""
    old, new = change.old, change.new
    if new is None:
        return "deleted"
    facts = []
    if new.is_link:
        facts.append(f"link to {os.fsdecode(new.ref)}")
    elif old and old.is_link:
        facts.append("was a link")
    elif old and old.mode != new.mode:
        facts.append(f"mode {stat.S_IMODE(old.mode):o} to {stat.S_IMODE(new.mode):o}")
    elif not old and not new.is_file:
        facts.append("directory" if new.is_dir else "FIFO")
    elif not old and new.mode & 0o111:
        facts.append(f"mode {stat.S_IMODE(new.mode):o}")
    if old and old.owner != new.owner:
        facts.append("owner")
    if old and old.xattrs != new.xattrs:
        facts.append("attributes")
    return ", ".join([change.status, *facts])


def changed(
    trees: Trees, old: Entry, new: Entry, above: Path = (), skip: Callable[[Path, bool], bool] | None = None
) -> Iterator[tuple[Path, Entry | None, Entry | None]]:
    """The leaves that differ in content, and the directories that are empty or differ in themselves."""
    for name, was, now in trees.differences(old, new):
        path = (*above, name)
        if was and now and was.identity() == now.identity():
            continue
        if skip and skip(path, any(entry.is_dir for entry in (was, now) if entry)):
            continue
        if was and now and was.is_dir == now.is_dir:
            if not was.is_dir or (was.mode, was.owner, was.xattrs) != (now.mode, now.owner, now.xattrs):
                yield path, was, now
        else:
            if was and not (was.is_dir and was.size):
                yield path, was, None
            if now and not (now.is_dir and now.size):
                yield path, None, now
        yield from changed(trees, as_dir(was), as_dir(now), path, skip)


class Diff:
    """A sequence of `Change`. As a string it is a patch in Git's format, without the by-products."""

    def __init__(self, trees: Trees, old_root: Entry, new_root: Entry) -> None:
        self._trees = trees
        self._roots = (old_root, new_root)
        self._projects = [project_of(trees, root) for root in (old_root, new_root)]

    @cached_property
    def changes(self) -> list[Change]:
        by_products = ByProducts.of(self._trees, *self._roots)
        found = []
        for path, old, new in changed(self._trees, self._projects[0], self._projects[1]):
            unit = by_products.unit(path, any(entry.is_dir for entry in (old, new) if entry))
            found.append(Change(_text(path), old, new, _text(unit) if unit else None))
        return sorted(found, key=lambda change: change.path)

    @property
    def paths(self) -> list[str]:
        return list(dict.fromkeys(change.path for change in self.changes))

    @cached_property
    def own(self) -> list[Change]:
        """The changes that are not to by-products, found without looking into those."""
        skip = ByProducts.of(self._trees, *self._roots).matches
        found = changed(self._trees, self._projects[0], self._projects[1], skip=skip)
        return sorted(
            (Change(_text(path), old, new) for path, old, new in found), key=lambda change: change.path
        )

    def own_paths(self) -> list[str]:
        return list(dict.fromkeys(change.path for change in self.own))

    def patch(self, *, by_products: bool = False, binary: bool = False) -> str:
        """The patch. Bytes that are not UTF-8 appear as surrogate escapes, so `os.fsencode` gives it exactly.

        With `binary`, the files that are not text are in it too, for `git apply`.
        """
        shown = self.changes if by_products else self.own
        return "".join(self.patch_of(change, binary=binary) for change in shown)

    def patch_of(self, change: Change, *, binary: bool = False) -> str:
        return os.fsdecode(self._patch(os.fsencode(change.path), change.old, change.new, binary))

    def _patch(self, path: bytes, old: Entry | None, new: Entry | None, binary: bool) -> bytes:
        modes = [git_mode(entry) for entry in (old, new)]
        if not any(modes):
            return b""
        old, new = (old if modes[0] else None), (new if modes[1] else None)
        if old and new and old.is_link != new.is_link:
            return self._patch(path, old, None, binary) + self._patch(path, None, new, binary)
        names = _quoted(b"a/" + path), _quoted(b"b/" + path)
        header = b""
        if not old or not new:
            header = b"new file mode %o\n" % modes[1] if new else b"deleted file mode %o\n" % modes[0]
        elif modes[0] != modes[1]:
            header = b"old mode %o\nnew mode %o\n" % (modes[0], modes[1])
        labels = (names[0] if old else b"/dev/null", names[1] if new else b"/dev/null")
        hunks = b"" if old and new and old.ref == new.ref else self._hunks(old, new)
        if hunks is None and binary:
            header += _literal(*(self._trees.content(entry) if entry else None for entry in (old, new)))
        elif hunks is None:
            header += b"Binary files %s and %s differ\n" % labels
        elif hunks:
            ends = [b"\t" if b" " in label else b"" for label in labels]
            header += b"--- %s%s\n+++ %s%s\n%s" % (labels[0], ends[0], labels[1], ends[1], hunks)
        return b"diff --git %s %s\n" % names + header if header else b""

    def _hunks(self, old: Entry | None, new: Entry | None) -> bytes | None:
        """The hunks between two files, or None if either is not text."""
        import pygit2

        if any(entry and entry.size > _MAX_TEXT_BYTES for entry in (old, new)):
            return None
        before, after = (self._trees.content(entry) if entry else b"" for entry in (old, new))
        if b"\0" in before or b"\0" in after:
            return None
        patch = pygit2.Patch.create_from(before, after, flag=pygit2.enums.DiffOption.FORCE_TEXT).data
        start = patch.find(b"\n@@ ")
        return patch[start + 1 :] if start >= 0 else b""

    def __iter__(self) -> Iterator[Change]:
        return iter(self.changes)

    def __len__(self) -> int:
        return len(self.changes)

    def __contains__(self, path: object) -> bool:
        return path in self.paths

    def __str__(self) -> str:
        return self.patch()

    def _repr_html_(self) -> str | None:
        return to_html(self)

    def __repr__(self) -> str:
        return f"<Diff {', '.join(f'{c.status} {c.path!r}' for c in self.changes[:20]) or 'empty'}>"


def _text(path: Path) -> str:
    return os.fsdecode(b"/".join(path))


def _literal(old: bytes | None, new: bytes | None) -> bytes:
    """A whole file in Git's form for binary patches, which needs the full ids of both sides."""
    import zlib
    from base64 import b85encode
    from hashlib import sha1
    from string import ascii_letters

    ids = [
        "0" * 40 if data is None else sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()
        for data in (old, new)
    ]
    packed, lengths = zlib.compress(new or b""), ascii_letters.swapcase().encode()
    pieces = (packed[start : start + 52] for start in range(0, len(packed), 52))
    lines = b"".join(b"%c%s\n" % (lengths[len(piece) - 1], b85encode(piece, pad=True)) for piece in pieces)
    return b"index %s\nGIT binary patch\nliteral %d\n%s\n" % ("..".join(ids).encode(), len(new or b""), lines)


def git_mode(entry: Entry | None) -> int:
    """The entry's mode as Git writes it, or zero for what a patch cannot express."""
    if entry and entry.is_file:
        return 0o100755 if entry.mode & 0o100 else 0o100644
    return 0o120000 if entry and entry.is_link else 0


def _quoted(name: bytes) -> bytes:
    def plain(byte: int) -> bool:
        return byte >= 32 and byte not in b'"\\\x7f'

    if all(map(plain, name)):
        return name
    return b'"%s"' % b"".join(bytes([byte]) if plain(byte) else b"\\%03o" % byte for byte in name)
