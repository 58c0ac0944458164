"""Telling a project's own files from its by-products: `.git`, ignored paths and well-known caches."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Sequence
from functools import cache
from typing import TYPE_CHECKING

from shepherd.trace.trees import Entry, Trees

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

Path = tuple[bytes, ...]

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
    return path.decode("utf-8", "surrogateescape") + "/" * is_dir


class ByProducts:
    """Judges paths by the ignore files of some versions of a project.

    A path is a by-product if any version ignores it, unless Git tracks it or something under it.
    """

    def __init__(self, trees: Trees, projects: Sequence[Entry]) -> None:
        self._trees = trees
        self._projects = projects
        self._rules = cache(self._load_rules)
        self._in_force = cache(self._load_in_force)
        self._tracked = cache(self._load_tracked)

    def unit(self, path: Path, is_dir: bool) -> Path | None:
        """The outermost by-product that is, or holds, this path."""
        for length in range(1, len(path) + 1):
            if self.matches(path[:length], is_dir or length < len(path)):
                return path[:length]
        return None

    def matches(self, path: Path, is_dir: bool) -> bool:
        """Whether the path is a by-product, given that no directory above it is one."""
        if path[-1] == b".git":
            return True
        if path[-1] in WELL_KNOWN or any(self._ignored(project, path, is_dir) for project in self._projects):
            return path not in self._tracked()
        return False

    def _ignored(self, project: Entry, path: Path, is_dir: bool) -> bool:
        for depth, rules in self._in_force(project, path[:-1])[1]:
            if (verdict := rules.check_file(as_text(b"/".join(path[depth:]), is_dir)).include) is not None:
                return verdict
        return False

    def _load_in_force(
        self, project: Entry, directory: Path
    ) -> tuple[Entry | None, list[tuple[int, GitIgnoreSpec]]]:
        """A directory's entry, and the rules that hold in it, nearest first, each with the depth of its file."""
        entry: Entry | None = project
        if directory:
            parent, above = self._in_force(project, directory[:-1])
            entry = parent and self._trees.find(parent, directory[-1:])
        else:
            excluded = self._rules(self._trees.find(project, (b".git", b"info", b"exclude")))
            above = [] if excluded is None else [(0, excluded)]
        own = self._rules(entry and self._trees.find(entry, (b".gitignore",)))
        return entry, above if own is None else [(len(directory), own), *above]

    def _load_rules(self, file: Entry | None) -> GitIgnoreSpec | None:
        return ignore_rules(self._trees.content(file)) if file and file.is_file else None

    def _load_tracked(self) -> frozenset[Path]:
        """The files in Git's index, and the directories above them."""
        import tempfile

        import pygit2

        tracked: set[Path] = set()
        for index in {self._trees.find(project, (b".git", b"index")) for project in self._projects}:
            if index is None or not index.is_file:
                continue
            with tempfile.NamedTemporaryFile() as copy:
                copy.write(self._trees.content(index))
                copy.flush()
                try:
                    paths = [os.fsencode(entry.path) for entry in pygit2.Index(copy.name)]
                except (pygit2.GitError, OSError, UnicodeError):
                    continue
            for path in paths:
                parts = tuple(path.split(b"/"))
                tracked.update(parts[:length] for length in range(1, len(parts) + 1))
        return frozenset(tracked)
