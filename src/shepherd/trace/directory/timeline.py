"""The history of the user's real directory: the imports that saw it, and the applies that changed it."""

from __future__ import annotations

import fcntl
import os
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from shepherd.trace import codec
from shepherd.trace.branches import Branch
from shepherd.trace.commits import Commit
from shepherd.trace.events import Imported
from shepherd.trace.images import settings_of
from shepherd.trace.storage.database import check_present
from shepherd.trace.storage.writers import LAST_EXECUTION
from shepherd.trace.store import Store


class Node(NamedTuple):
    """A point in history. A node sorts after all the nodes that it includes.

    An execution has its own `seq`. An apply, or its undoing, has that of the last execution before it.
    """

    seq: int
    apply: int = 0
    is_undo: bool = False


class Apply(NamedTuple):
    """A row of the applies table, which is also the journal that lets a killed apply be finished."""

    id: int
    source: int
    """The execution that was applied."""
    state: str
    """First "writing" and then "done". An undo makes it "undoing" and then "undone"."""
    before: bytes
    after: bytes
    """The directory's snapshots before and after the apply."""
    undo_from: bytes | None
    undo_to: bytes | None
    """The directory's snapshots before and after the undo."""
    branch: int | None
    name: str | None
    """The branch that was applied. It is unknown for a bare commit, and in a store from before format 3."""
    position: int
    undone_at: int | None
    replaced_by: int | None
    """The apply that took this one back, because its branch had been reverted."""
    left_out: bytes | None
    """The paths that were not written, as JSON. They are unknown in a store from before format 3."""
    ignored: bool

    @property
    def node(self) -> Node:
        return Node(self.position, self.id)

    @property
    def undo_node(self) -> Node | None:
        return None if self.undone_at is None else Node(self.undone_at, self.id, is_undo=True)


@contextmanager
def locked(store: Store, operation: int = fcntl.LOCK_EX) -> Iterator[None]:
    """Lock the directory. An apply locks it alone and imports share it, so that no import sees half an apply."""
    fd = os.open(store.path, os.O_RDONLY)
    try:
        fcntl.flock(fd, operation)
        yield
    finally:
        os.close(fd)


def is_of_a_directory(store: Store, first: Commit) -> bool:
    """Whether a history began with a user's directory, rather than an image alone or a fork without some paths."""
    image = settings_of(store.graph.trees, first.root)
    # An import gives a reason in brackets after each path that it skips. A fork gives none.
    as_found = isinstance(first.event, Imported) and all(path.endswith(")") for path in first.event.skipped)
    return as_found and (image is None or image.has_project)


class Timeline:
    """One directory's history, read once when first needed. A store that serves several directories has several.

    With `until`, the timeline ends at that import, whatever other processes have done since.
    """

    _OWN = "(project = ? OR inode = ?)"

    def __init__(self, store: Store, until: Commit | None = None) -> None:
        self._store = store
        self._end = Node(until.seq if until else sys.maxsize)
        self._database = store.graph.database

    @cached_property
    def _key(self) -> tuple[bytes, str | None]:
        """The directory's path, and its inode, by which it is known again after a move."""
        project = self._store.graph.layout.project
        if self._store.location.follows_project:
            return b"", None
        status = os.stat(project) if os.path.isdir(project) else None
        return os.fsencode(project), status and f"{status.st_dev}:{status.st_ino}"

    @cached_property
    def applies(self) -> list[Apply]:
        """The directory's applies, oldest first."""
        query = f"SELECT {', '.join(Apply._fields)} FROM applies WHERE {self._OWN} ORDER BY id"
        applies = (Apply(*row) for row in self._database.rows(query, self._key))
        return [each for each in applies if each.node <= self._end]

    @cached_property
    def standing(self) -> list[Apply]:
        """The applies whose changes the directory has had and Shepherd has not taken back."""
        done = {each.id for each in self.applies if each.state == "done"}
        return [each for each in self.applies if each.id in done and each.replaced_by not in done]

    @property
    def unfinished(self) -> list[Apply]:
        return [each for each in self.applies if each.state in ("writing", "undoing")]

    @cached_property
    def nodes(self) -> list[Node]:
        """The directory's imports, applies and undos, oldest first. Each includes the one before."""
        query = f"SELECT seq, project FROM directory_states WHERE project IS NULL OR {self._OWN}"
        states = [
            Node(seq)
            for seq, project in self._database.rows(query, self._key)
            if project is not None or is_of_a_directory(self._store, self._store.graph.get(seq))
        ]
        applies = [node for each in self.applies for node in (each.node, each.undo_node) if node]
        return sorted(node for node in (*states, *applies) if node <= self._end)

    def add_state(self, seq: int) -> None:
        """Record that this execution is an import of the directory as it is now."""
        with self._database.transaction() as db:
            db.execute("INSERT INTO directory_states VALUES (?, ?, ?)", (seq, *self._key))

    def begin_apply(
        self,
        source: int,
        branch: Branch | None,
        snapshots: tuple[bytes, bytes],
        left_out: list[str],
        replaces: list[Apply],
        *,
        ignored: bool,
    ) -> int:
        owner = (branch.id, branch.name) if branch else (None, None)
        with self._store.graph.objects.transaction() as db:
            check_present(db, source)
            id = db.execute(
                "INSERT INTO applies (project, inode, source, branch, name, before, after, left_out, ignored, "
                f"state, position) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?, 'writing', {LAST_EXECUTION})",
                (
                    *self._key,
                    source,
                    *owner,
                    *snapshots,
                    codec.encode(left_out),
                    ignored,
                ),
            ).lastrowid
            assert id is not None
            db.executemany(
                "UPDATE applies SET replaced_by = ? WHERE id = ?", [(id, old.id) for old in replaces]
            )
        return id

    def begin_undo(self, id: int, snapshots: tuple[bytes, bytes]) -> None:
        with self._store.graph.objects.transaction() as db:
            db.execute(
                "UPDATE applies SET state = 'undoing', undo_from = ?, undo_to = ? WHERE id = ?",
                (*snapshots, id),
            )

    def finish(self, id: int, state: str) -> None:
        with self._database.transaction() as db:
            db.execute("UPDATE applies SET state = ? WHERE id = ?", (state, id))
            if state == "undone":
                _mark_undone(db, id)


def _mark_undone(db: sqlite3.Connection, id: int) -> None:
    db.execute(f"UPDATE applies SET undone_at = {LAST_EXECUTION} WHERE id = ?", (id,))
    # The apply's id may be used again, once gc has removed the row.
    db.execute("UPDATE applies SET replaced_by = NULL WHERE replaced_by = ?", (id,))
