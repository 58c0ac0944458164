"""Reading a project together with the repository that it belongs to, wherever that lies."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path, PurePath
from typing import NamedTuple

import msgspec

from shepherd.git import config
from shepherd.git.command import GitFailed, git, line
from shepherd.git.standalone import StandaloneReader
from shepherd.trace.directory.importer import Reader, WorkTree
from shepherd.trace.images import text_file
from shepherd.trace.layout import can_be_work_tree, is_within
from shepherd.trace.merging.gitdir import GIT, NOTES_FILE, Notes, pointer_target
from shepherd.trace.storage.trees import Entry

_RULE_FILES = (".gitignore", ".gitattributes")


class Repository(NamedTuple):
    work_tree: str
    git_dir: str


def enclosing(project: str) -> Repository | None:
    """The repository that Git finds from the project, unless that repository ignores the project."""
    if "GIT_DIR" not in os.environ and not any(os.path.lexists(up / ".git") for up in _upwards(project)):
        return None
    try:
        found = Repository(
            *(line(project, "rev-parse", flag) for flag in ("--show-toplevel", "--absolute-git-dir"))
        )
    except GitFailed:
        return None
    if found.work_tree == project:
        return found
    if not is_within(project, found.work_tree):
        return None
    try:
        git(project, "check-ignore", "--no-index", "-q", "--", project)
    except GitFailed:  # Git fails unless the path is ignored.
        return found
    way = os.path.relpath(project, found.work_tree)
    return found if any(is_within(os.fsdecode(path), way) for path in _tracked(found)) else None


def _upwards(path: str) -> list[PurePath]:
    return [PurePath(path), *PurePath(path).parents]


def read(reader: Reader) -> WorkTree:
    """Each repository gets a Git directory that needs nothing outside the tree, and that holds no login.

    Around a subfolder, the work tree has the files that Git tracks, which is all that Git needs to work there.
    """
    trees, project = reader.trees, reader.project
    content = reader.read_project()
    has_own = "" in reader.repositories and "GIT_DIR" not in os.environ
    around = None if has_own else enclosing(project)
    for prefix in reader.repositories:
        if f"{prefix}.git" not in reader.left_out and (prefix or not around):
            work_tree = os.path.normpath(os.path.join(project, prefix))
            if (git_dir := _git_dir_to_read(work_tree, project)) is not None:
                entry = _git_directory(reader, Repository(work_tree, git_dir))
                content = trees.put(content, os.fsencode(f"{prefix}.git").split(b"/"), entry, None)
    if around is None or (around.work_tree != project and not can_be_work_tree(around.work_tree)):
        return WorkTree(content)
    if around.work_tree == project:
        return WorkTree(trees.update(content, {GIT: _git_directory(reader, around)}))
    way = os.path.relpath(project, around.work_tree)
    wanted = {str(each) for path in (*map(os.fsdecode, _tracked(around)), way) for each in _upwards(path)}
    wanted |= {str(above / name) for above in PurePath(way).parents for name in _RULE_FILES}
    top = reader.read(around.work_tree, (wanted - {way}).__contains__)
    top = trees.update(top, {GIT: _git_directory(reader, around)})
    names = tuple(os.fsencode(way).split(b"/"))
    return WorkTree(trees.put(top, names, content, None), names)


def _git_dir_to_read(work_tree: str, project: str) -> str | None:
    """A work tree's Git directory. None if its .git points at nothing, or into the project as a submodule's does."""
    path = os.path.join(work_tree, ".git")
    if os.path.isdir(path) and not os.path.islink(path):
        return path if os.access(path, os.R_OK | os.X_OK) else None
    if os.path.isfile(path):
        with open(path, "rb") as file:
            path = os.path.join(work_tree, os.fsdecode(pointer_target(file.read(8192)) or b".git"))
    if "\0" in path:
        return None
    path = os.path.realpath(path)
    if is_within(path, project):
        return None
    return path if os.path.lexists(os.path.join(path, "HEAD")) else None


def _tracked(repository: Repository) -> list[bytes]:
    work_tree, git_dir = repository
    # To expand a sparse index, Git would write objects.
    is_sparse = config.is_true(config.read(work_tree, git_dir=git_dir), "index.sparse")
    command = ["-c", "core.fsmonitor=false", "ls-files", "-z", *(["--sparse"] if is_sparse else [])]
    try:
        listing = git(work_tree, f"--work-tree={work_tree}", *command, git_dir=git_dir)
    except GitFailed:
        return []
    return listing.split(b"\0")[:-1]


def _git_directory(reader: Reader, repository: Repository) -> Entry:
    settings = config.read(repository.work_tree, git_dir=repository.git_dir)
    entry = StandaloneReader(reader, repository.work_tree, settings).read(repository.git_dir)
    notes = Notes(ignores_case=config.is_true(settings, "core.ignorecase"))
    with suppress(OSError):
        notes.excludes = Path(
            repository.work_tree, config.user_file(settings, "core.excludesfile", "ignore")
        ).read_bytes()
    is_split = any(name.startswith(b"sharedindex.") for name in reader.trees.entries(entry))
    if (
        is_split
        or config.is_true(settings, "index.sparse")
        or config.last(settings, "extensions.objectformat")
    ):
        notes.tracked = _tracked(repository)
    if notes == Notes():
        return entry
    return reader.trees.update(entry, {NOTES_FILE: text_file(reader.trees, msgspec.msgpack.encode(notes))})
