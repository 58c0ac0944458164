"""Where the parts of a tree appear in a sandbox, and how a path finds its entry."""

from __future__ import annotations

import os
from collections.abc import Sequence
from functools import cached_property

from shepherd.errors import NoSuchFile, ShepherdError
from shepherd.trace.directory import aliases
from shepherd.trace.images import ROOT, Settings, settings_of
from shepherd.trace.storage.trees import Entry, Trees, as_dir

PROJECT, TMP, HOME = b"project", b"tmp", b"home"
EXCLUDED = b"unrecorded"
"""The name of the file at the top of a snapshot that lists the paths which `.shepherdignore` left out."""
PREFIX = b"prefix"
"""If the project is a subfolder of a Git work tree, PROJECT holds that tree, and this file the way to the project."""
_MAX_LINKS = 40
_NEVER_REPLACED = ("/tmp", "/usr", "/etc", "/dev", "/proc", "/run")

Path = tuple[bytes, ...]
PathLike = str | bytes | os.PathLike[str]


def is_within(path: str, directory: str) -> bool:
    return path == directory or path.startswith(directory.rstrip("/") + "/")


def prefix_of(trees: Trees, root: Entry) -> Path:
    file = trees.get(root, PREFIX)
    return tuple(trees.content(file).split(b"/")) if file else ()


def work_tree_path(trees: Trees, root: Entry) -> Path:
    """The way from the top of a snapshot to the directory that Git would see whole: the project, or one above it."""
    image = settings_of(trees, root)
    return image.project_path if image else (PROJECT,)


def project_path(trees: Trees, root: Entry) -> Path:
    """The way from the top of a snapshot to its project."""
    return (*work_tree_path(trees, root), *prefix_of(trees, root))


def project_of(trees: Trees, root: Entry) -> Entry:
    return as_dir(trees.find(root, project_path(trees, root)))


def shown(path: Sequence[bytes], project: Path = (PROJECT,)) -> str:
    """A path from the top of a tree, as a user would write it."""
    if path[0] == PROJECT == project[0] or tuple(path[: len(project)]) == project:
        return os.fsdecode(os.path.relpath(b"/".join((b"", *path)), b"/".join((b"", *project))))
    start = {TMP: [b"/tmp"], HOME: [b"~"], ROOT: [b""], EXCLUDED: [b".shepherdignore"]}.get(path[0], [])
    return os.fsdecode(b"/".join([*start, *path[1:]])) or "."


def _home() -> str:
    home = os.path.abspath(os.path.expanduser("~"))
    return "/home/user" if home == "/" else home


def can_be_work_tree(directory: str) -> bool:
    """Whether a sandbox can show a branch there and still have its home and the system."""
    kept = (_home(), os.path.realpath(_home()), *_NEVER_REPLACED)
    return not any(is_within(path, directory) for path in kept)


class Layout:
    """Maps a sandbox's paths to a snapshot's. `places` gives the top-level directory that is shown at each path."""

    def __init__(self, project: str, image: Settings | None = None, prefix: Path = ()) -> None:
        self.project = self.work_tree = project
        self.prefix = prefix
        self._image = image
        self._subfolders: dict[Path, Layout] = {}
        if image is not None:
            self.home, self.places = image.account.home, {"/": ROOT}
            return
        if prefix:
            way = "/" + os.fsdecode(b"/".join(prefix))
            if project.endswith(way) and can_be_work_tree(project.removesuffix(way) or "/"):
                self.work_tree = project.removesuffix(way)
            else:  # The project has moved since, or the branch is from elsewhere.
                self.project = project + way
        self.home = _home()
        around = {self.home: HOME, "/tmp": TMP}
        self.places = {path: part for path, part in around.items() if not is_within(path, project)}
        self.places[self.work_tree] = PROJECT

    def of(self, trees: Trees, root: Entry) -> Layout:
        """The layout of a snapshot. That of an image, or of a subfolder in its work tree, differs from this one."""
        if image := settings_of(trees, root):
            return Layout(image.workdir, image)
        return self.with_prefix(prefix_of(trees, root))

    def with_prefix(self, prefix: Path) -> Layout:
        if prefix == self.prefix:
            return self
        if prefix not in self._subfolders:
            self._subfolders[prefix] = Layout(self.project, prefix=prefix)
        return self._subfolders[prefix]

    @cached_property
    def aliases(self) -> dict[str, str]:
        """The other paths that lead into the work tree on the host, each with its real path."""
        return {} if self._image else aliases.find(self.work_tree, self.project, self.home)

    def locate(self, path: str) -> list[bytes] | None:
        for place in sorted(self.places, key=len, reverse=True):
            if is_within(path, place):
                return [self.places[place], *filter(None, os.fsencode(path[len(place) :]).split(b"/"))]
        return None

    def resolve(self, trees: Trees, root: Entry, path: PathLike) -> tuple[str, Entry | None]:
        """The absolute path that `path` leads to, and what is there. Links are followed within the tree.

        A relative path starts at the project. Of the host's links, only the project's `aliases` are followed.
        """
        name = os.fsdecode(path)
        if "\0" in name:
            raise ShepherdError(f"The path {name!r} contains a NUL character.", hint="Remove it.")
        todo = os.path.join(self.project, self.home + name[1:] if name[:2] == "~/" else name).split("/")[::-1]
        here, links = "/", 0
        while todo:
            there = os.path.normpath(os.path.join(here, todo.pop()))
            parts = self.locate(there)
            entry = trees.find(root, parts) if parts else None
            if entry is None and not is_within(there, self.work_tree):
                there = self.aliases.get(there, there)
            if entry is None or not entry.is_link:
                here = there
                continue
            links += 1
            if links > _MAX_LINKS:
                raise ShepherdError(f"{name} is a loop of symbolic links.", hint="Name the file itself.")
            if entry.ref.startswith(b"/"):
                here = "/"
            todo += os.fsdecode(entry.ref).split("/")[::-1]
        parts = self.locate(here)
        if parts is None:
            raise ShepherdError(
                f"{name} leads to {here}, outside the branch.", hint="Use a path in the project, /tmp or ~."
            )
        return here, trees.find(root, parts)

    def check_recorded(self, trees: Trees, root: Entry, target: str) -> None:
        listing = trees.get(root, EXCLUDED)
        for path in map(os.fsdecode, trees.content(listing).split(b"\0") if listing else ()):
            if is_within(target, os.path.join(self.project, path)):
                raise ShepherdError(
                    f"{path} is in .shepherdignore, so it is not recorded.", hint="Read it with a command."
                )

    def file(self, trees: Trees, root: Entry, path: PathLike) -> Entry:
        """The regular file at `path`."""
        layout = self.of(trees, root)
        target, entry = layout.resolve(trees, root, path)
        layout.check_recorded(trees, root, target)
        if entry is None:
            raise NoSuchFile(
                f"There is no file {os.fsdecode(path)}.", hint="Relative paths start at the project."
            )
        if not entry.is_file:
            what = "directory" if entry.is_dir else "FIFO"
            raise ShepherdError(f"{os.fsdecode(path)} is a {what}.", hint="Name a regular file.")
        return entry
