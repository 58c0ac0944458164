"""Telling a project's own files from its by-products: `.git`, ignored paths and well-known caches."""

from __future__ import annotations

import re
import warnings
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

from shepherd.trace.layout import Path as Path
from shepherd.trace.layout import prefix_of, work_tree_path
from shepherd.trace.merging.gitdir import GIT, GitDirectory
from shepherd.trace.storage.trees import Entry, Trees, as_dir

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

IGNORE_FILE = b".gitignore"
WELL_KNOWN = frozenset(
    b".git __pycache__ .pytest_cache .mypy_cache .ruff_cache .hypothesis .tox .nox .coverage .eslintcache "
    b".ipynb_checkpoints .gradle .parcel-cache node_modules".split()
)


def ignore_rules(data: bytes) -> GitIgnoreSpec:
    from pathspec import GitIgnoreSpec

    def valid(line: str) -> bool:
        try:
            GitIgnoreSpec.from_lines([line])
        except (ValueError, re.error):  # Git passes over a malformed pattern too.
            return False
        return True

    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # about patterns such as [[a]
        return GitIgnoreSpec.from_lines(
            filter(valid, data.decode("utf-8-sig", "surrogateescape").splitlines())
        )


def as_text(path: bytes, is_dir: bool) -> str:
    """A path as `ignore_rules` would spell it, whatever the locale."""
    text = path.decode("utf-8", "surrogateescape")
    return f"{text}/" if is_dir else text


class _Directory(NamedTuple):
    """What holds for the entries of one directory."""

    entry: Entry
    repository: GitDirectory | None = None
    depth: int = 0
    """The depth of the repository's work tree."""
    rules: tuple[tuple[int, GitIgnoreSpec], ...] = ()
    """The ignore rules, nearest first, each with the depth of its file."""
    is_ignored: bool = False


class GitView:
    """What Git ignores and tracks in one snapshot. Paths start at its work tree, or at `start` in that.

    A repository inside another, such as a submodule, has its own rules and index. `ignore_file` gives the
    text of a directory's .gitignore, if not the snapshot's own.
    """

    def __init__(
        self,
        trees: Trees,
        root: Entry,
        start: Path = (),
        ignore_file: Callable[[Path], bytes] | None = None,
    ) -> None:
        self._trees = trees
        self._top = as_dir(trees.find(root, work_tree_path(trees, root)))
        self._start = start
        self._ignore_file = ignore_file or self.ignore_file
        self._directory = cache(self._load)

    def has(self, path: Path) -> bool:
        return self._trees.find(self._top, (*self._start, *path)) is not None

    def ignores(self, path: Path, is_dir: bool) -> bool:
        """Whether a rule, or the name of a well-known cache, covers the path or a directory above it."""
        return self._ignores((*self._start, *path), is_dir)

    def tracks(self, path: Path) -> bool:
        """Whether the index has the path, or something under it."""
        path = (*self._start, *path)
        above = self._directory(path[:-1])
        return above.repository is not None and path[above.depth :] in above.repository.tracked

    def ignore_file(self, directory: Path) -> bytes:
        file = self._trees.find(self._top, (*directory, IGNORE_FILE))
        return self._trees.content(file) if file and file.is_file else b""

    def _ignores(self, path: Path, is_dir: bool) -> bool:
        above = self._directory(path[:-1])
        if above.is_ignored or path[-1] in WELL_KNOWN:
            return True
        for depth, rules in above.rules:
            text = as_text(_folded(b"/".join(path[depth:]), above.repository), is_dir)
            if (verdict := rules.check_file(text).include) is not None:
                return verdict
        return False

    def _load(self, path: Path) -> _Directory:
        here = _Directory(self._top)
        if path:
            above = self._directory(path[:-1])
            entry = as_dir(self._trees.get(above.entry, path[-1]))
            here = above._replace(entry=entry, is_ignored=self._ignores(path, True))
        texts = [self._ignore_file(path)]
        if self._trees.get(here.entry, GIT) and (repository := GitDirectory.of(self._trees, self._top, path)):
            here = _Directory(here.entry, repository, len(path))
            texts.append(repository.excludes)
        own = [(len(path), _cached_rules(_folded(text, here.repository))) for text in texts if text]
        return here._replace(rules=(*own, *here.rules))


_cached_rules = lru_cache(maxsize=256)(ignore_rules)


def _folded(text: bytes, repository: GitDirectory | None) -> bytes:
    return text.lower() if repository and repository.ignores_case else text


class ByProducts:
    """A path is a by-product if any of some views ignores it, unless one tracks it or something under it."""

    def __init__(self, views: Sequence[GitView]) -> None:
        self._views = views
        self._is_ignored = cache(self._any_ignores)

    @classmethod
    def of(cls, trees: Trees, *roots: Entry) -> ByProducts:
        """The by-products of these snapshots, for paths that start at the project."""
        return cls([GitView(trees, root, prefix_of(trees, root)) for root in roots])

    def unit(self, path: Path, is_dir: bool) -> Path | None:
        """The outermost by-product that is, or holds, this path."""
        for length in range(1, len(path) + 1):
            if self.matches(path[:length], is_dir or length < len(path)):
                return path[:length]
        return None

    def matches(self, path: Path, is_dir: bool) -> bool:
        """Whether the path is a by-product, given that no directory above it is one."""
        return path[-1] == GIT or (self._is_ignored(path, is_dir) and not self.is_tracked(path))

    def is_tracked(self, path: Path) -> bool:
        return any(view.tracks(path) for view in self._views)

    def _any_ignores(self, path: Path, is_dir: bool) -> bool:
        return any(view.ignores(path, is_dir) for view in self._views)


class ByProductsAfterApply(ByProducts):
    """Judges by the view that the user's directory will have, whose index an apply does not change.

    What the branch alone has added to its index counts as tracked only where it replaces nothing of the user's.
    """

    def __init__(self, directory: GitView, branch: GitView) -> None:
        super().__init__([directory])
        self._directory, self._branch = directory, branch

    def is_tracked(self, path: Path) -> bool:
        return self._directory.tracks(path) or (self._branch.tracks(path) and not self._directory.has(path))
