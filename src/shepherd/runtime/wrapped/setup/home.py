"""Choosing the files of the user's home that an agent gets, as they are to look in the sandbox."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from shepherd.errors import InvalidValue
from shepherd.runtime.wrapped.setup import documents
from shepherd.runtime.wrapped.setup.documents import Document
from shepherd.runtime.wrapped.setup.secrets import REDACTED, Scrubber, is_credential_file
from shepherd.sandbox.hostview import HostView
from shepherd.trace.layout import Layout, is_within, prefix_of
from shepherd.workspace.branch import LiveBranch

MAX_BYTES, MAX_FILES = 64 << 20, 10_000
_MAX_IMPORT_DEPTH = 5
_SKIPPED = (".git", "__pycache__")
_PLUGIN_SETTINGS = (".mcp.json", "mcp.json", "plugin.json", "gemini-extension.json")
_IMPORT = re.compile(r"(?<!\S)@((?:[^\s\\#]|\\ )+)")
_PATH = re.compile(r"""(?<=["'])[~/][^"']*(?=["'])|(?<![^\s=])[~/][^\s"';|&)]*""")
_NAMES_FILES = re.compile(r"command|args|notify|_file$|_json$")
"""The settings that name scripts, prompts and further settings."""
_PACKAGE_MARKS = ("package.json", "pyproject.toml", "pyvenv.cfg")
_AGENTS_DIRECTORIES = (".claude", ".codex", ".gemini")
_SCRIPT_SUFFIXES = (".sh", ".bash", ".py", ".js", ".mjs", ".cjs", ".ts", ".rb", ".pl", ".md")


@dataclass(frozen=True)
class File:
    data: bytes
    is_executable: bool = False


class Home:
    """Collects files by their paths on the host. `files` gives them by their paths in the sandbox."""

    def __init__(self, host: Layout, inside: Layout, given_secrets: Iterable[str]) -> None:
        self.host, self.inside = host, inside
        self.path, self.project = Path(host.home), Path(host.project)
        self.warnings: list[str] = []
        self.scrubber = Scrubber(self.warnings.append, given_secrets)
        self._moves = {host.home: inside.home, host.project: inside.project}
        """What to write in the sandbox for each way of spelling a path of the host's."""
        self._files: dict[Path, File] = {}
        self._stand_ins: dict[str, File] = {}
        self._size = 0

    def move(self, path: Path, name: str, variable: str = "") -> None:
        """Show `path` at `~/name` in the sandbox. `variable` is one that names it on the host."""
        spellings = [str(path), f"${variable}", f"${{{variable}}}"] if variable else [str(path)]
        if path.is_relative_to(self.path):
            spellings += [f"{home}/{path.relative_to(self.path)}" for home in ("~", "$HOME", "${HOME}")]
        if path != self.path / name:
            self._moves |= dict.fromkeys(spellings, f"{self.inside.home}/{name}")

    def translate(self, text: str) -> str:
        """The text with the sandbox's paths in place of the host's."""
        if all(old == new for old, new in self._moves.items()):
            return text
        choices = "|".join(map(re.escape, sorted(self._moves, key=len, reverse=True)))
        return re.sub(rf"(?<![\w.-])(?:{choices})(?![\w.-])", lambda match: self._moves[match[0]], text)

    def shown(self, path: Path) -> str:
        return f"~/{path.relative_to(self.path)}" if path.is_relative_to(self.path) else str(path)

    def add_stand_in(self, name: str, document: Document) -> None:
        """A file at `~/name` that is Shepherd's own, and holds nothing secret."""
        self._stand_ins[f"~/{name}"] = File(documents.encode(document, Path(name).suffix))

    def add_settings(self, path: Path, document: Document, own: Document | None = None) -> None:
        """A settings file less its secrets, and the files that it names. `own` settings are laid over it."""
        document = self.scrubber.settings(document, self.shown(path))
        self._files[path] = File(documents.encode(documents.merged(document, own or {}), path.suffix))
        for key, text in documents.strings(document):
            if _NAMES_FILES.search(key):
                self._add_named(path, key, text)

    def copy_settings(self, path: Path) -> None:
        if path not in self._files and path.is_file() and self._is_needed(path):
            self.add_settings(path, documents.read(path))

    def _add_named(self, settings: Path, key: str, text: str) -> None:
        """Of the files in a command, only scripts are taken. Any other may be where it keeps a secret."""
        if key.endswith(("_file", "_json")):
            path = absolute(text, settings.parent)
            (self.copy_settings if path.suffix == ".toml" else self.copy)(path)
            return
        text = re.sub(
            r'"?\$\{?(HOME|CLAUDE_CONFIG_DIR|CODEX_HOME)\b\}?"?', lambda m: os.getenv(m[1], m[0]), text
        )
        for path in {absolute(each, self.path) for each in (text, *_PATH.findall(text))}:
            if os.path.isfile(path) and (path.suffix in _SCRIPT_SUFFIXES or os.access(path, os.X_OK)):
                self._check_package(path)
                self.copy(path)

    def _check_package(self, script: Path) -> None:
        """A script arrives alone, which may not be enough if it is part of a package."""
        if script.suffix in (".sh", ".bash", ".md") or self._view is None or not self._is_needed(script):
            return
        if any(
            part in _AGENTS_DIRECTORIES for part in script.parts
        ):  # Skills and plugins there arrive whole.
            return
        for directory in script.parents:
            if self.path not in directory.parents:
                return
            if any((directory / mark).exists() for mark in _PACKAGE_MARKS):
                self.warnings.append(
                    f"{self.shown(script)} arrives without the rest of {self.shown(directory)}. "
                    "If it needs that, put the directory in SHEPHERD_EXPOSE."
                )
                return

    def copy_memory(self, path: Path, depth: int = 0) -> None:
        """A file of instructions, and those that it imports with `@path`."""
        if os.path.isfile(path) and path not in self._files and depth <= _MAX_IMPORT_DEPTH:
            self.copy(path)
            self.copy_imports(path, depth)

    def copy_imports(self, path: Path, depth: int = 0) -> None:
        if os.path.isfile(path) and os.access(path, os.R_OK):
            for name in _IMPORT.findall(path.read_text("utf-8-sig", "replace")):
                self.copy_memory(absolute(name.replace("\\ ", " "), path.parent), depth + 1)

    def copy_each(self, directory: Path) -> None:
        """What is in a directory, one by one, so that one large skill does not keep out the rest."""
        for path in sorted(directory.glob("[!.]*")):
            self.copy(path)

    def copy(self, top: Path) -> None:
        """A file or a directory, whole or not at all. Links are followed."""
        if not os.path.exists(top) or not self._is_needed(top):
            return
        paths, size = [], self._size
        try:
            for path in self._walk(top, ()):
                paths.append(path)
                size += path.stat().st_size
                if size > MAX_BYTES or len(self._files) + len(paths) > MAX_FILES:
                    limit = f"{MAX_BYTES >> 20} MB or {MAX_FILES:,} files"
                    self.warnings.append(f"{self.shown(top)} is left out, as the set-up would pass {limit}.")
                    return
            self._size = size
            for path in paths:
                self._read(path)
        except OSError as error:
            self.warnings.append(f"{self.shown(top)} did not all arrive: {error}.")

    def _is_needed(self, path: Path) -> bool:
        """Whether the sandbox lacks this path, and can be given it."""
        if is_within(str(path), self.host.work_tree):
            return False
        target = self.translate(str(path))
        if target == str(path) and self._view is not None and self._view.sees(target):
            return False
        if is_within(target, self.inside.home) or is_within(target, "/tmp"):
            return True
        if self._view is not None:
            self.warnings.append(f"{path} is outside your home. Put its directory in SHEPHERD_EXPOSE.")
        return False

    @cached_property
    def _view(self) -> HostView | None:
        """What the sandbox sees of the host. An image sees none of it."""
        return None if "/" in self.inside.places else HostView(self.host)

    def _walk(self, path: Path, above: tuple[Path, ...]) -> Iterator[Path]:
        if path.is_dir():
            real = path.resolve()
            if path.name not in _SKIPPED and not any(
                each.is_relative_to(real) for each in (self.path, *above)
            ):
                for child in sorted(path.iterdir()):
                    yield from self._walk(child, (*above, real))
        elif path.is_file() and path not in self._files:
            if is_credential_file(path):
                self.warnings.append(f"{self.shown(path)} is left out, as it may hold credentials.")
            else:
                yield path

    def _read(self, path: Path) -> None:
        if path.name not in _PLUGIN_SETTINGS:
            self._files[path] = File(path.read_bytes(), bool(path.stat().st_mode & 0o100))
            return
        try:
            document = documents.read(path)
        except InvalidValue as error:
            self.warnings.append(f"{error.cause} It is left out.")
            return
        if path.name.endswith("mcp.json") and "mcpServers" not in document:
            document = {"mcpServers": document}
        self.add_settings(path, document)

    def own_projects(self, projects: Document) -> Document:
        """Of an agent's settings by directory, those that bear on this project."""
        own = {
            path: settings
            for path, settings in projects.items()
            if is_within(self.host.project, path) or is_within(path, self.host.project)
        }
        if (main := main_work_tree(Path(self.host.work_tree))) in projects:
            own = {main: projects[main], self.host.work_tree: projects[main], **own}
        return own

    def files(self) -> dict[str, File]:
        """The files less their secrets, all of which are known by now. A path in the home starts with `~`."""
        files, changed = {}, []
        for path, file in self._files.items():
            data = self.scrubber.text(file.data)
            if data != file.data:
                changed.append(self.shown(path))
            if b"\0" not in data:
                data = os.fsencode(self.translate(os.fsdecode(data)))
            target = self.translate(str(path))
            if is_within(target, self.inside.home):
                target = "~" + target.removeprefix(self.inside.home)
            files[target] = File(data, file.is_executable)
        if changed:
            others = f" and {len(changed) - 3} more files" if len(changed) > 3 else ""
            self.warnings.append(
                f"What looks like a key is replaced with {REDACTED} in {', '.join(changed[:3])}{others}."
            )
        return files | self._stand_ins


def absolute(name: str, directory: Path) -> Path:
    """The path that a setting means, where it may start with `~` or be relative to `directory`."""
    return Path(os.path.normpath(directory / os.path.expanduser(name)))


def host_layout(branch: LiveBranch) -> Layout:
    """Where the real project and home are, even for a branch in an image."""
    graph = branch.store.graph
    return graph.layout.with_prefix(prefix_of(graph.trees, branch.head.root))


def main_work_tree(work_tree: Path) -> str:
    """The repository's first work tree, under which the agents file what the user said of all of them."""
    link = work_tree / ".git"
    found = (
        re.match(r"gitdir: (.*)/\.git/worktrees/", os.fsdecode(link.read_bytes())) if link.is_file() else None
    )
    return os.path.normpath(work_tree / found[1]) if found else str(work_tree)
