"""Finding the paths that lead to a directory through symbolic links.

Virtual environments, build files and prompts hold whichever path their maker used, so a sandbox needs them all.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import PurePath

_VARIABLES = ("PWD", "VIRTUAL_ENV", "CONDA_PREFIX", "PATH")
_used: set[str] = set()


def note(path: str) -> None:
    """Remember a path that this process was given, and so may use in a command."""
    _used.add(os.path.abspath(path))


def find(directory: str, project: str, home: str) -> dict[str, str]:
    """Each path that names `directory`, or something in it, by way of a link; with its real path."""
    found: dict[str, str] = {}
    for link in sorted(set(_candidates(project, home))):
        if _holds(directory, link) or any(_holds(alias, link) for alias in found):
            continue
        real = os.path.realpath(link)
        if _holds(directory, real):
            found[link] = real
        elif real != "/" and _holds(real, directory):
            found[link + directory.removeprefix(real)] = directory
    return found


def _holds(directory: str, path: str) -> bool:
    return f"{path}/".startswith(f"{directory}/")


def _candidates(project: str, home: str) -> Iterator[str]:
    """The links in the home directory, above the project, and on the way to the paths that are in use."""
    for directory in {home, *map(str, PurePath(project).parents)}:
        with suppress(OSError), os.scandir(directory) as entries:
            yield from (entry.path for entry in entries if entry.is_symlink())
    in_use = {home, *_used, *(path for name in _VARIABLES for path in os.environ.get(name, "").split(":"))}
    for path in map(PurePath, filter(os.path.isabs, in_use)):
        yield from filter(os.path.islink, (os.path.normpath(each) for each in (path, *path.parents)))
