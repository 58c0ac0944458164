"""Putting the user's files into a branch's home, around those that the agent has changed there."""

from __future__ import annotations

import os
import stat
from collections.abc import Mapping
from io import BytesIO
from pathlib import PurePath
from time import time_ns

import msgspec
from msgspec.structs import replace

from shepherd.runtime.wrapped.setup import documents
from shepherd.runtime.wrapped.setup.documents import Document
from shepherd.runtime.wrapped.setup.home import File
from shepherd.trace.commits import Graph, State
from shepherd.trace.images import settings_of
from shepherd.trace.storage.trees import EMPTY, Entry


class Record(msgspec.Struct):
    """The set-up that an agent was given. It is kept in the branch's home, so that forks inherit it."""

    files: dict[bytes, bytes] = {}
    """The hash of each file as it was put there, by its path. A path in the home starts with `~`."""
    env: dict[str, str] = {}
    warnings: list[bytes] = []


class BranchHome:
    """One agent's set-up in a snapshot. `state` has the changes that have been made to it."""

    def __init__(self, graph: Graph, state: State, client: str) -> None:
        self.state = state
        self._trees = graph.trees
        self._top = graph.trees.root(state.snapshot)
        self.layout = graph.layout.of(graph.trees, self._top)
        image = settings_of(graph.trees, self._top)
        self.is_in_image = image is not None
        self._owner = image.account.owner if image else None
        self._record_path = f"~/.shepherd-setup/{client}.msgpack"
        self.record = self._read_record()

    def _locate(self, path: str) -> tuple[bytes, ...]:
        absolute = self.layout.home + path[1:] if path.startswith("~") else path
        return tuple(self.layout.locate(os.path.normpath(absolute)) or ())

    def _find(self, path: str) -> Entry | None:
        parts = self._locate(path)
        return self._trees.find(self._top, parts) if parts else None

    def _content(self, path: str) -> bytes:
        entry = self._find(path)
        return self._trees.content(entry) if entry and entry.is_file else b""

    def _read_record(self) -> Record | None:
        try:
            return msgspec.msgpack.decode(self._content(self._record_path), type=Record)
        except msgspec.DecodeError:  # There is none, or the agent has spoilt it.
            return None

    def project_settings(self, name: str) -> Document:
        """A settings file of the branch's project. The agent will say what is wrong with one that cannot be read."""
        try:
            text = self._content(f"{self.layout.project}/{name}").decode("utf-8-sig")
            return documents.parse(text, PurePath(name).suffix)
        except ValueError:
            return {}

    def update(self, files: Mapping[str, File], env: dict[str, str], warnings: list[str]) -> list[str]:
        """Add, change and remove files to match, but for those that the agent has made, changed or removed.

        Gives the warnings that this branch has not had yet.
        """
        old, new = self.record or Record(), Record({}, env, list(dict.fromkeys(map(os.fsencode, warnings))))
        changes: dict[str, Entry | None] = {}
        with self._trees.objects.batch():
            for key in sorted({*map(os.fsencode, files), *old.files}):
                path = os.fsdecode(key)
                there, placed = self._find(path), old.files.get(key)
                is_the_agents = (there.ref if there else None) != placed
                if is_the_agents and placed is not None:
                    new.files[key] = placed
                    continue
                entry = self._entry(files[path]) if path in files else None
                if entry is not None:
                    new.files[key] = entry.ref
                if (entry and entry.identity()) != (there and there.identity()):
                    changes[path] = entry
            if new != self.record:
                changes[self._record_path] = self._entry(File(msgspec.msgpack.encode(new)))
            self._apply(changes)
        return [os.fsdecode(warning) for warning in new.warnings if warning not in old.warnings]

    def copy_from(self, other: BranchHome) -> None:
        """Take the set-up as it is in another snapshot."""
        if other.record is not None:
            paths = {*other.record.files, *(self.record.files if self.record else ())}
            self._apply({path: other._find(path) for path in (*map(os.fsdecode, paths), self._record_path)})

    def _entry(self, file: File) -> Entry:
        ref, size = self._trees.objects.put_file(BytesIO(file.data).read)
        mode = 0o700 if file.is_executable else 0o600
        return Entry(stat.S_IFREG | mode, time_ns(), size, ref, owner=self._owner)

    def _apply(self, changes: Mapping[str, Entry | None]) -> None:
        located = {self._locate(path): entry for path, entry in changes.items()}
        self._top = self._changed(self._top, located)
        self.state = replace(self.state, snapshot=self._top.ref, tree=self._top.tree)
        self.record = self._read_record()

    def _changed(self, directory: Entry, changes: Mapping[tuple[bytes, ...], Entry | None]) -> Entry:
        """Each directory is written once. A file or link that lies where one is needed is left alone."""
        here = {parts[0]: entry for parts, entry in changes.items() if len(parts) == 1}
        below: dict[bytes, dict[tuple[bytes, ...], Entry | None]] = {}
        for parts, entry in changes.items():
            if len(parts) > 1:
                below.setdefault(parts[0], {})[parts[1:]] = entry
        for name, inner in below.items():
            child = self._trees.get(directory, name) or Entry(EMPTY.mode, time_ns(), owner=self._owner)
            if child.is_dir:
                here[name] = self._changed(child, inner)
        return self._trees.update(directory, here)
