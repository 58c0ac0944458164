"""`.shepherdignore`: large paths of the project that sandboxes see read-only, and that are never recorded.

A snapshot holds an empty file or directory in the place of each, and a list of them beside the project.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable

from shepherd.errors import LimitExceeded, StorageError
from shepherd.trace.layout import is_within
from shepherd.trace.merging.byproducts import as_text, ignore_rules

FILE_NAME = ".shepherdignore"
MAX_PATHS = 1000
_MAX_BYTES = 1 << 16

Rule = Callable[[str, bool], bool]
"""Given a path from the top of the project and whether it is a directory, says whether it is left out."""


def rule(project: str, store: str) -> Rule | None:
    path = os.path.join(project, FILE_NAME)
    if not os.path.lexists(path):
        return None
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            data = file.read(_MAX_BYTES + 1) or b""
    except OSError as error:
        raise StorageError(
            f"Cannot read {path}: {error.strerror}.", hint="Make it a readable file, or remove it."
        ) from error
    if len(data) > _MAX_BYTES:
        raise LimitExceeded(
            f"{path} is over {_MAX_BYTES >> 10} KiB long.", hint="Name directories rather than their files."
        )
    if data.startswith((b"\xff\xfe", b"\xfe\xff")) or b"\0" in data:
        raise StorageError(f"{path} is not UTF-8 text.", hint="Save it as that, with one pattern a line.")
    rules = ignore_rules(data.replace(b"\r\n", b"\n").replace(b"\r", b"\n"))

    def matches(relative: str, is_dir: bool) -> bool:
        holds_store = is_within(store, os.path.join(project, relative))
        return (
            relative != FILE_NAME
            and not holds_store
            and rules.match_file(as_text(os.fsencode(relative), is_dir))
        )

    return matches


def listing(paths: Iterable[str]) -> bytes:
    return b"\0".join(sorted(map(os.fsencode, paths)))


def still_named(project: str, store: str, listed: bytes) -> list[str]:
    """The listed paths that the project's `.shepherdignore` names today. The list itself may come from anywhere."""
    matches = rule(project, store)
    if matches is None:
        return []

    def allowed(relative: str) -> bool:
        path = f"{project}/{relative}"
        plain = os.path.realpath(path) == path and not is_within(path, store)
        return (
            plain and (os.path.isdir(path) or os.path.isfile(path)) and matches(relative, os.path.isdir(path))
        )

    return list(filter(allowed, map(os.fsdecode, listed.split(b"\0")[:MAX_PATHS])))
