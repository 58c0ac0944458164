"""The three-way merge of trees. It only computes: nothing changes until its result is committed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import cache
from io import BytesIO
from typing import Literal, NamedTuple, TypeVar

from msgspec.structs import replace

from shepherd.trace import images
from shepherd.trace.layout import (
    EXCLUDED,
    HOME,
    PROJECT,
    TMP,
    Path,
    project_of,
    project_path,
    shown,
    work_tree_path,
)
from shepherd.trace.merging import renames
from shepherd.trace.merging.byproducts import (
    IGNORE_FILE,
    WELL_KNOWN,
    ByProducts,
    ByProductsAfterApply,
    GitView,
)
from shepherd.trace.merging.diff import changed
from shepherd.trace.merging.freshness import MergeTimes
from shepherd.trace.merging.gitdir import GIT
from shepherd.trace.merging.textmerge import MAX_BYTES, Side, TextMerger
from shepherd.trace.storage.trees import EMPTY, Entry, Trees, as_dir

T = TypeVar("T")
MaybeEntry = Entry | None
LeaveOut = Callable[[Path, bool], bool]
"""Given a path and whether it is a by-product, says whether their changes to it are to be passed over."""
Target = Literal["branch", "directory", "base"]
"""What ours is: a branch, the user's real directory, or only a part of the base for another merge."""

_SCRATCH = {
    (images.ROOT, *path.split(b"/"))
    for path in b"tmp run var/tmp var/cache var/log var/lib/apt/lists".split()
}
"""The by-products of an image's system."""


@dataclass
class Merged:
    """`root` has the preferred side at each conflict, or else marked text and whichever side is not deleted."""

    root: Entry
    conflicts: dict[str, str] = field(default_factory=dict)
    """What is wrong at each path."""
    kept: list[str] = field(default_factory=list)
    """The by-products whose changes on their side were left out."""
    kept_in_work_tree: list[str] = field(default_factory=list)


class _Renames(NamedTuple):
    """What one side's renames mean for the other's paths, from the top of the project."""

    touched: dict[Path, Path]
    """The renamed files that the other side changed, moved or deleted."""
    additions: dict[Path, Path]
    """What the other side added to renamed directories."""


def merge_trees(
    trees: Trees,
    base: Entry,
    ours: Entry,
    theirs: Entry,
    prefer: Side | None = None,
    leave_out: LeaveOut | None = None,
    target: Target = "branch",
) -> Merged:
    """Merge whole snapshots. If they are laid out differently, only their projects are merged."""
    with closing(TextMerger()) as texts, trees.objects.batch():
        if len({project_path(trees, root) for root in (base, ours, theirs) if root.ref}) > 1:
            base, theirs = (transplant(trees, root, ours) for root in (base, theirs))
        return _Merger(trees, texts, (base, ours, theirs), prefer, leave_out, target).run()


def transplant(trees: Trees, source: Entry, target: Entry) -> Entry:
    """The snapshot `target` with the project of `source`, which then belongs to the user who works there.

    The work tree around the project comes too, if both have it.
    """
    place = project_path(trees, target)
    if place == project_path(trees, source) and place[0] == PROJECT:
        return trees.update(target, {PROJECT: as_dir(trees.get(source, PROJECT))})
    project = project_of(trees, source)
    if image := images.settings_of(trees, source):
        project = images.reowned(trees, project, image.account.owner, image.giver)
    if image := images.settings_of(trees, target):
        project = images.reowned(trees, project, image.giver, image.account.owner)
    return trees.put(target, place, project, None)


def _same(one: MaybeEntry, other: MaybeEntry) -> bool:
    return (one and one.identity()) == (other and other.identity())


class _Merger:
    def __init__(
        self,
        trees: Trees,
        texts: TextMerger,
        roots: Sequence[Entry],
        prefer: Side | None,
        leave_out: LeaveOut | None,
        target: Target,
    ) -> None:
        self._trees = trees
        self._texts = texts
        self._roots = list(roots)
        self._prefer = prefer
        self._leave_out = leave_out
        self._target = target
        self._project = project_path(trees, roots[1])
        self._work_tree = work_tree_path(trees, roots[1])
        self._views = [GitView(trees, root) for root in roots]
        self._by_products = ByProducts(self._views[1:])
        if target == "directory":
            after = GitView(trees, roots[1], ignore_file=self._merged_ignore_file)
            self._by_products = ByProductsAfterApply(after, self._views[2])
        self._times = MergeTimes(trees, self._work_tree, self._by_products)
        self._now = self._times.now
        self._kept: list[Path] = []
        self._result = Merged(roots[1])

    def run(self) -> Merged:
        self._follow_renames()
        base, ours, theirs = self._roots
        self._result.root = self._directory((), base, ours, theirs)
        if self._target != "base":
            self._keep_moves_whole()
            settle = self._times.age_products if self._target == "directory" else self._times.renew_ours
            self._result.root = settle(base, ours, theirs, self._result.root)
        self._result.kept = [shown(path, self._project) for path in self._kept]
        self._result.kept_in_work_tree = [
            shown(path, self._project) for path in self._kept if self._in_work_tree(path)
        ]
        return self._result

    def _merged_ignore_file(self, directory: Path) -> bytes:
        base, ours, theirs = (view.ignore_file(directory) for view in self._views)
        if base in (ours, theirs) or ours == theirs:
            return theirs if base == ours else ours
        return self._texts.merge(base, ours, theirs, self._prefer)[0]

    def _in_work_tree(self, path: Path) -> bool:
        return path[: len(self._work_tree)] == self._work_tree

    def _is_unit(self, path: Path, is_dir: bool) -> bool:
        """Whether the path merges as a whole, given that nothing above it does."""
        if path == self._project[: len(path)]:
            return False
        if path in _SCRATCH:
            return True
        if self._in_work_tree(path):
            return self._by_products.matches(path[len(self._work_tree) :], is_dir)
        if path[0] == images.ROOT:
            at_home = path[1:-1] == (b"root",) or (path[1] == b"home" and len(path) == 4)
            return path[-1] in WELL_KNOWN or (at_home and path[-1].startswith(b"."))
        return path in ((TMP,), (EXCLUDED,), (images.IMAGE,)) or (path[0] == HOME and len(path) == 2)

    def _conflict(self, path: Path, why: str, ours: T, theirs: T) -> T:
        self._result.conflicts.setdefault(shown(path, self._project), why)
        return theirs if self._prefer == "theirs" or (self._prefer is None and ours is None) else ours

    def _directory(
        self, path: Path, base: Entry, ours: Entry, theirs: Entry, *, plain: bool = False
    ) -> Entry:
        changes: dict[bytes, MaybeEntry] = {}
        for name, was, now in self._trees.differences(base, theirs):
            if not _same(was, now):
                mine = self._trees.get(ours, name)
                merged = self._entry((*path, name), was, mine, now, plain)
                if merged is not mine:
                    changes[name] = merged
        return replace(self._trees.update(ours, changes), mtime=self._now) if changes else ours

    def _entry(
        self, path: Path, base: MaybeEntry, ours: MaybeEntry, theirs: MaybeEntry, plain: bool
    ) -> MaybeEntry:
        """Merge a path that their side changed. `plain` is set inside a by-product that is being taken whole."""
        if _same(ours, theirs):
            return ours
        present = [entry for entry in (base, ours, theirs) if entry]
        unit = not plain and self._is_unit(path, any(entry.is_dir for entry in present))
        if (unit and not _same(base, ours)) or (self._leave_out and self._leave_out(path, unit)):
            self._kept.append(path)
            return ours
        if unit:
            self._times.took_by_product(path)
        plain = plain or unit
        if any(entry.is_dir for entry in present):
            return self._with_directory(path, base, ours, theirs, plain)
        return self._leaf(path, base, ours, theirs, plain)

    def _with_directory(
        self, path: Path, base: MaybeEntry, ours: MaybeEntry, theirs: MaybeEntry, plain: bool
    ) -> MaybeEntry:
        """A directory and a file of one name are merged apart, and clash only if both remain."""
        leaves = [None if entry is None or entry.is_dir else entry for entry in (base, ours, theirs)]
        was, mine, yours = (entry if entry and entry.is_dir else None for entry in (base, ours, theirs))
        leaf = (
            leaves[1]
            if _same(leaves[0], leaves[2]) or _same(leaves[1], leaves[2])
            else self._leaf(path, leaves[0], leaves[1], leaves[2], plain)
        )
        content = self._directory(path, as_dir(was), as_dir(mine), as_dir(yours), plain=plain)
        exists = bool(yours) if bool(was) == bool(mine) else bool(mine)
        if not mine and yours and self._trees.get(yours, IGNORE_FILE):
            exists = False  # An empty result means that it ignores itself, as a virtual environment does.
        if not content.size and not exists:
            return leaf
        if mine and yours:
            directory = self._attributes(path, was or mine, content, yours)
        else:
            like = mine or yours or EMPTY
            directory = replace(like, size=content.size, ref=content.ref, tree=content.tree, mtime=self._now)
        directory = mine if mine is not None and directory == mine else directory
        if leaf is None:
            return directory
        sides = (directory, leaf) if mine else (leaf, directory)
        return self._conflict(path, "a file on one side and a directory on the other", *sides)

    def _leaf(
        self, path: Path, base: MaybeEntry, ours: MaybeEntry, theirs: MaybeEntry, plain: bool
    ) -> MaybeEntry:
        merged = theirs if _same(base, ours) else self._both_changed(path, base, ours, theirs)
        if _same(merged, ours):
            return ours
        return merged if merged is None or plain else self._times.stamped(path, base, merged)

    def _both_changed(self, path: Path, base: MaybeEntry, ours: MaybeEntry, theirs: MaybeEntry) -> MaybeEntry:
        if ours is None or theirs is None:
            side = self._conflict(path, "deleted on one side and changed on the other", ours, theirs)
        elif not (ours.is_file and theirs.is_file):
            side = self._conflict(path, "changed on both sides, and not a regular file", ours, theirs)
        else:
            base = base if base and base.is_file else None
            return self._attributes(path, base, self._content(path, base, ours, theirs), theirs)
        # As in Git, a base sides with neither, so that two sides which settled it differently conflict again.
        return base if self._target == "base" and self._prefer is None else side

    def _content(self, path: Path, base: MaybeEntry, ours: Entry, theirs: Entry) -> Entry:
        """Our entry, with the merged content."""
        taken = replace(ours, ref=theirs.ref, size=theirs.size)
        if ours.ref == theirs.ref or (base and base.ref == theirs.ref):
            return ours
        if base and base.ref == ours.ref:
            return taken
        if max(ours.size, theirs.size, base.size if base else 0) > MAX_BYTES:
            return self._conflict(path, "changed on both sides, and too large to merge", ours, taken)
        texts = [self._trees.content(entry) if entry else b"" for entry in (base, ours, theirs)]
        if any(b"\0" in text for text in texts):
            return self._conflict(path, "a binary file changed on both sides", ours, taken)
        text, clean = self._texts.merge(texts[0], texts[1], texts[2], self._prefer)
        if not clean:
            self._conflict(
                path, "the same lines changed on both sides" if base else "added on both sides", 0, 0
            )
        ref, size = self._trees.objects.put_file(BytesIO(text).read)
        return replace(ours, ref=ref, size=size)

    def _attributes(self, path: Path, base: MaybeEntry, ours: Entry, theirs: Entry) -> Entry:
        changes = {}
        for name in ("mode", "owner", "xattrs"):
            mine, yours = getattr(ours, name), getattr(theirs, name)
            if mine == yours or (base and getattr(base, name) == yours):
                continue
            if base and getattr(base, name) == mine:
                changes[name] = yours
            elif name == "mode" and base:  # Merge the two modes bit by bit.
                changes[name] = mine ^ ((base.mode ^ yours) & ~(base.mode ^ mine))
            elif name == "mode" and not (mine ^ yours) & 0o100:  # The two sides differ only by their umasks.
                continue
            else:
                changes[name] = self._conflict(path, f"a different {name} on each side", (mine,), (yours,))[0]
        return replace(ours, **changes) if changes else ours

    def _follow_renames(self) -> None:
        """Where one side renamed a file that the other touched, rename it in the other two trees as well.

        What one side added to a directory that the other renamed goes along with it, unless it is in the user's own
        directory: no branch has seen that, so none may move it.
        """
        base, *sides = (project_of(self._trees, root) for root in self._roots)
        if any(side.tree == base.tree for side in sides):
            return
        found = [self._renamed(base, side, other) for side, other in (sides, sides[::-1])]
        for index, (pairs, additions) in enumerate(found):
            other, own = self._roots[2 - index], found[1 - index].touched
            moves: list[dict[Path, Path | None]] = [{}, {}, {}]
            for old, new in pairs.items():
                source, target = (*self._project, *old), (*self._project, *new)
                if own.get(old) == new:
                    if index == 0:
                        moves[0][source] = target
                elif old in own or not _is_leaf(self._trees.find(other, source)):
                    why = (
                        f"renamed from {shown(source, self._project)}, which the other side moved or deleted"
                    )
                    self._conflict(target, why, 0, 0)
                    if self._prefer == ("theirs", "ours")[index]:
                        moves[1 + index][target] = None
                elif self._is_free(other, target):
                    moves[0][source] = moves[2 - index][source] = target
            taken, renamed = set(moves[2 - index].values()), set(own.values())
            for old, new in additions.items() if index == 0 or self._target != "directory" else ():
                source, target = (*self._project, *old), (*self._project, *new)
                if target not in taken and old not in renamed and self._is_free(other, target):
                    taken.add(target)
                    moves[2 - index][source] = target
            for which, each in enumerate(moves):
                self._move(which, each)

    def _renamed(self, base: Entry, side: Entry, other: Entry) -> _Renames:
        trees, prefix = self._trees, self._project[len(self._work_tree) :]
        gone: dict[Path, Entry] = {}
        new: dict[Path, Entry] = {}

        def skip(path: Path, is_dir: bool) -> bool:
            return self._by_products.matches((*prefix, *path), is_dir)

        @cache
        def is_gone(directory: Path) -> bool:
            return trees.find(side, directory) is None

        for path, was, now in changed(trees, base, side, skip=skip):
            if was and not was.is_dir and now is None:
                gone[path] = was
            elif now and not now.is_dir and was is None:
                new[path] = now
        if not gone or not new:
            return _Renames({}, {})
        touched = {path for path, was in gone.items() if not _same(was, trees.find(other, path))}
        stranded = [path for path in _added(trees, base, other, (), skip) if path[1:] and is_gone(path[:-1])]
        pairs = renames.match(trees, gone, new) if touched or stranded else {}
        moved, taken = renames.directories(pairs, is_gone), set(pairs.values())
        for path in sorted(touched - pairs.keys()):  # Such as an empty file, whose content says nothing.
            if (target := renames.carried(path, moved)) and target in new and target not in taken:
                pairs[path] = target
                taken.add(target)
        return _Renames(
            {old: new for old, new in pairs.items() if old in touched},
            {path: target for path in stranded if (target := renames.carried(path, moved))},
        )

    def _keep_moves_whole(self) -> None:
        """Where they moved a file into a path that is left out, taking only its removal would lose its content."""
        base, ours, theirs = self._roots
        result = self._result
        places = [path for path in self._kept if self._in_work_tree(path) and path[-1] != GIT]
        if not places:
            return

        def skip(path: Path, is_dir: bool) -> bool:
            return path[-1] == GIT or not (self._in_work_tree(path) or path == self._work_tree[: len(path)])

        def is_tracked(path: Path) -> bool:
            return self._views[1].tracks(path[len(self._work_tree) :])

        taken = changed(self._trees, ours, result.root, skip=skip)
        left_out = (change for path in places for change in _changed_at(self._trees, base, theirs, path))
        for source, target in renames.lost(self._trees, taken, left_out, is_tracked).items():
            why = f"moved to {shown(target, self._project)}, which is left out"
            can_write = target[: len(self._project)] == self._project and self._has_room(result.root, target)
            path, root = self._conflict(
                source, why, (source, ours), (target, theirs) if can_write else (source, ours)
            )
            result.root = self._trees.put(result.root, path, self._trees.find(root, path), self._now)

    def _has_room(self, root: Entry, path: Path) -> bool:
        return not any(_is_leaf(self._trees.find(root, path[:length])) for length in range(1, len(path)))

    def _is_free(self, root: Entry, path: Path) -> bool:
        return self._trees.find(root, path) is None and self._has_room(root, path)

    def _move(self, which: int, moves: dict[Path, Path | None]) -> None:
        root = self._roots[which]
        arrivals = {target: self._trees.find(root, source) for source, target in moves.items() if target}
        self._roots[which] = self._trees.put_all(root, {**dict.fromkeys(moves), **arrivals}, self._now)


def _added(
    trees: Trees, old: Entry, new: Entry, above: Path, skip: Callable[[Path, bool], bool]
) -> Iterator[Path]:
    """The new files and directories, but not what is in those."""
    for name, was, now in trees.differences(old, new):
        if now and not skip(path := (*above, name), now.is_dir):
            if was is None:
                yield path
            elif was.is_dir and now.is_dir:
                yield from _added(trees, was, now, path, skip)


def _changed_at(
    trees: Trees, old: Entry, new: Entry, path: Path
) -> Iterator[tuple[Path, MaybeEntry, MaybeEntry]]:
    was, now = trees.find(old, path), trees.find(new, path)
    yield path, was, now
    yield from changed(trees, as_dir(was), as_dir(now), path, lambda inner, _: inner[-1] == GIT)


def _is_leaf(entry: MaybeEntry) -> bool:
    return entry is not None and not entry.is_dir
