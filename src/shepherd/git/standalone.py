"""Reading a Git directory as one that stands alone, whatever it shares with or borrows from others.

A sandbox can then write to it freely, at any path, while the real ones stay as they are.
"""

from __future__ import annotations

import os
import re
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from shepherd.git import config, sandbox_config
from shepherd.git.command import GitFailed, git, line
from shepherd.git.config import ConfigEntry
from shepherd.trace.directory.importer import Filter, Reader
from shepherd.trace.images import text_file
from shepherd.trace.layout import is_within
from shepherd.trace.storage.trees import Entry

_PER_WORK_TREE = re.compile(
    r"[A-Z_]+|index|sharedindex\..*|config\.worktree|rebase-.*|sequencer|logs/HEAD|info/sparse-checkout"
    r"|(logs/)?refs/(bisect|worktree|rewritten)"
)
"""What a linked worktree does not take from the common directory, as gitrepository-layout(5) lists it."""
_OF_OTHER_WORK_TREES = ("worktrees", "modules", "commondir", "gitdir", "locked")
_INDEXES_OF_OBJECTS = re.compile(r"info|pack/multi-pack-index.*")
_MAX_ALTERNATES_DEPTH = 6
"""Git follows alternates no deeper than this."""


class StandaloneReader:
    """Reads one work tree's Git directory into a tree. `settings` are the settings in force in that work tree."""

    def __init__(self, reader: Reader, work_tree: str, settings: list[ConfigEntry]) -> None:
        self._reader = reader
        self._trees = reader.trees
        self._work_tree = work_tree
        self._settings = settings

    def read(self, git_dir: str) -> Entry:
        if is_within(git_dir, self._reader.project):
            entry = self._read_directory(git_dir, lambda _: True)
        else:
            entry = self._read_directory(git_dir, lambda path: path not in _OF_OTHER_WORK_TREES)
        common = git_dir
        with suppress(FileNotFoundError):
            common = os.path.realpath(os.path.join(git_dir, _lines(f"{git_dir}/commondir")[0]))
        if common != git_dir:
            shared = self._read_directory(
                common, lambda path: not (path in _OF_OTHER_WORK_TREES or _PER_WORK_TREE.fullmatch(path))
            )
            entry = self._trees.overlaid(shared, entry)
            if self._trees.get(entry, b"reftable"):
                entry = self._with_refs_as_files(entry, git_dir)
        storage = os.path.join(
            common, os.path.expanduser(config.last(self._settings, "lfs.storage") or "lfs")
        )
        if storage != f"{common}/lfs" and os.path.isdir(storage):
            lfs = self._reader.read(os.path.realpath(storage), lambda _: True)
            entry = self._trees.update(entry, {b"lfs": lfs})
        return entry

    def _read_directory(self, git_dir: str, wanted: Filter) -> Entry:
        """Read one real Git directory, with the Git directories of its submodules."""
        configs: list[str] = []

        def is_read_as_it_is(path: str) -> bool:
            above, name = os.path.split(path)
            if (
                wanted(path)
                and name in ("config", "config.worktree")
                and _is_git_dir(os.path.join(git_dir, above))
            ):
                configs.append(path)
                return False
            return wanted(path) and path not in ("credentials", ".git-credentials")

        entry = self._reader.read(git_dir, is_read_as_it_is)
        for name, link in self._trees.entries(entry).items():
            real = os.path.realpath(os.path.join(git_dir, os.fsdecode(name))) if link.is_link else git_dir
            if link.is_link and name != b"HEAD" and not is_within(real, self._reader.project):
                entry = self._trees.update(entry, {name: self._followed(real)})
        for path in configs:
            entry = self._trees.put(entry, os.fsencode(path).split(b"/"), self._config(git_dir, path), None)
        for inner in (os.path.dirname(path) for path in configs if os.path.basename(path) == "config"):
            entry = self._with_borrowed_objects(entry, git_dir, os.path.join(inner, "objects"))
        return entry

    def _followed(self, real: str) -> Entry | None:
        if os.path.isdir(real):
            return self._reader.read(real, lambda _: True)
        return self._reader.leaf(None, real, os.stat(real).st_mode, "") if os.path.isfile(real) else None

    def _config(self, git_dir: str, path: str) -> Entry | None:
        """A config file without its logins and host paths. None, to leave the file out, if Git cannot read it."""
        file, is_top = os.path.join(git_dir, path), "/" not in path
        settings = config.read(self._work_tree, "--file", file, git_dir=os.path.dirname(file))
        kept = [
            each for each in config.without_logins(settings) if not (is_top and self._points_outside(each))
        ]
        if not settings:
            return None
        # A comment may hold an old login, so a file with comments is written anew.
        is_plain = not re.search(rb"(?m)^\s*[#;]", Path(file).read_bytes())
        if kept == settings and is_plain:
            return self._followed(os.path.realpath(file))
        return text_file(self._trees, config.as_file(kept))

    def _points_outside(self, setting: ConfigEntry) -> bool:
        if setting.key == "core.bare":
            return config.is_true([setting], setting.key)
        is_own_path = setting.key in ("core.worktree", "lfs.storage")
        return is_own_path or sandbox_config.names_host_file(setting, self._reader.project)

    def _with_borrowed_objects(self, entry: Entry, git_dir: str, objects: str) -> Entry:
        path = tuple(os.fsencode(objects).split(b"/"))
        alternates = _alternates(os.path.realpath(os.path.join(git_dir, objects)), _MAX_ALTERNATES_DEPTH)
        own = self._trees.find(entry, path)
        if not alternates or own is None:
            return entry
        for alternate in dict.fromkeys(alternates):
            borrowed = self._reader.read(alternate, lambda inner: not _INDEXES_OF_OBJECTS.fullmatch(inner))
            own = self._trees.overlaid(borrowed, own)
        return self._trees.put(entry, path, self._trees.update(own, {b"info": None}), None)

    def _with_refs_as_files(self, entry: Entry, git_dir: str) -> Entry:
        """The two stacks of reftables of a linked worktree cannot be made one, so their refs are written out."""
        refs = git(self._work_tree, "for-each-ref", "--format=%(objectname) %(refname)", git_dir=git_dir)
        try:
            head = "ref: " + line(self._work_tree, "symbolic-ref", "HEAD", git_dir=git_dir)
        except GitFailed:
            head = line(self._work_tree, "rev-parse", "HEAD", git_dir=git_dir)
        local = [each for each in config.without_logins(self._settings) if each.scope == "local"]
        kept = [
            each for each in local if each.key != "extensions.refstorage" and not self._points_outside(each)
        ]
        files = {b"HEAD": os.fsencode(f"{head}\n"), b"packed-refs": refs, b"config": config.as_file(kept)}
        changes: dict[bytes, Entry | None] = {
            name: text_file(self._trees, text) for name, text in files.items()
        }
        changes[b"refs"] = replace(entry, size=0, ref=b"", tree=b"")
        return self._trees.update(entry, {**changes, b"reftable": None})


def _is_git_dir(path: str) -> bool:
    return any(os.path.exists(os.path.join(path, name)) for name in ("objects", "commondir"))


def _lines(path: str) -> list[str]:
    return [os.fsdecode(each) for each in Path(path).read_bytes().splitlines()] or [""]


def _alternates(objects: str, depth: int) -> list[str]:
    try:
        lines = _lines(f"{objects}/info/alternates") if depth else []
    except (FileNotFoundError, NotADirectoryError):
        return []
    paths = (os.path.realpath(os.path.join(objects, each)) for each in lines if each and each[0] != "#")
    return [each for path in filter(os.path.isdir, paths) for each in (path, *_alternates(path, depth - 1))]
