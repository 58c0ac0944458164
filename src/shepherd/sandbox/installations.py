"""Finding where a program is installed: the links to it, its interpreter, and the directories that it needs."""

from __future__ import annotations

import os
import re
from contextlib import suppress

_ENVIRONMENT_MARKS = ("pyvenv.cfg", "conda-meta", "pkg/tool", "lib/modules")
"""What lies at the top of a virtual environment, a conda environment, Go and a JDK."""
_PREFIX_PARTS = ("bin", "lib", "lib64", "libexec", "include", "share")
_VERSION = re.compile(r"\d\.\d")
_SHEBANG = re.compile(rb"#![ \t]*(/[^\s\0]+)")


def is_program(path: str) -> bool:
    return os.path.isfile(path) and os.access(path, os.X_OK)


def environment_of(directory: str) -> str | None:
    """The environment that a directory of programs belongs to, which is all of a piece."""
    if "/node_modules/" in f"{directory}/":  # The outermost, where a package finds those that it depends on.
        return f"{directory}/".partition("/node_modules/")[0] + "/node_modules"
    above = os.path.dirname(directory)
    return above if any(os.path.exists(f"{above}/{mark}") for mark in _ENVIRONMENT_MARKS) else None


def _installation(directory: str) -> list[str]:
    """The directories that the programs in this one need. None are known for one such as ~/Downloads."""
    above, name = os.path.split(directory)
    if name == "bin":  # ~/.local/share has every application's data, with its logins.
        return [
            os.path.join(above, part)
            for part in _PREFIX_PARTS
            if part != "share" or not above.endswith("/.local")
        ]
    is_release = _VERSION.search(name) or (name == "dist" and _VERSION.search(os.path.basename(above)))
    return [directory] if is_release else []


def _interpreter(program: str) -> str | None:
    with open(program, "rb", buffering=0) as file:
        found = _SHEBANG.match(file.read(256))
    return os.path.normpath(os.fsdecode(found[1])) if found else None


def _link_target(link: str) -> str:
    """As the link spells it, unless a `..` in it leaves a directory that is a link itself."""
    directory, target = os.path.dirname(link), os.readlink(link)
    spelt = os.path.normpath(os.path.join(directory, target))
    if os.path.lexists(spelt) and os.path.samefile(spelt, link):
        return spelt
    return os.path.normpath(os.path.join(os.path.realpath(directory), target))


class Installations:
    """All that some programs need of the host."""

    def __init__(self) -> None:
        self.directories: set[str] = set()
        self.files: set[str] = set()
        """Each program and interpreter, under every name by which it was reached."""
        self._examined: set[tuple[str, bool]] = set()

    def add_all(self, directory: str) -> None:
        self._examine(directory, has_program=False)
        with suppress(OSError):
            for name in os.listdir(directory):
                self.add(f"{directory}/{name}")

    def add(self, path: str) -> None:
        """Follow one program. A link to anything else, such as a file of keys, leads nowhere."""
        if path in self.files or not is_program(path):
            return
        self.files.add(path)
        is_link = os.path.islink(path)
        self._examine(os.path.dirname(path), has_program=not is_link)
        with suppress(OSError):
            if following := _link_target(path) if is_link else _interpreter(path):
                self.add(following)

    def _examine(self, directory: str, *, has_program: bool) -> None:
        """A directory that only has a link to the program matters if it is part of an environment."""
        if (directory, has_program) in self._examined:
            return
        self._examined.add((directory, has_program))
        if "/node_modules/" in directory:
            self._add_linked_package(directory)
        for spelling in {directory, os.path.realpath(directory)}:
            if environment := environment_of(spelling):
                self.directories.add(environment)
                self.add(f"{environment}/bin/python")  # A script may start it by way of /bin/sh.
            elif has_program:
                self.directories.update(_installation(spelling))

    def _add_linked_package(self, directory: str) -> None:
        """`npm link`, and `npm install -g .`, leave the package where it is and put a link in node_modules."""
        while "/node_modules/" in directory:
            if os.path.islink(directory) and os.path.isfile(f"{directory}/package.json"):
                self.directories.add(os.path.realpath(directory))
            directory = os.path.dirname(directory)
