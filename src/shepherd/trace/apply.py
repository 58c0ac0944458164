"""`apply`: a three-way merge of a commit into the user's directory, journalled so that it can be finished or undone."""

from __future__ import annotations

import fcntl
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from shepherd.errors import ShepherdError, StorageError
from shepherd.trace.byproducts import Path
from shepherd.trace.commits import Commit
from shepherd.trace.images import settings_of
from shepherd.trace.layout import PROJECT, shown
from shepherd.trace.location import STORE_NAME
from shepherd.trace.merge import LeaveOut, Merged, base_of, merge_trees, transplant
from shepherd.trace.store import Store
from shepherd.trace.textmerge import Side
from shepherd.trace.trees import Entry, as_dir
from shepherd.trace.workdir import Rewriter

_NEVER_WRITTEN = (b".git", STORE_NAME.encode())


class _Journal(NamedTuple):
    """`state` goes "writing", "done", and with an undo "undoing" and "undone". `source` is the applied execution.

    `before` and `after` are the snapshots of the change; `undo_from` and `undo_to` those of its undoing.
    """

    id: int
    project: bytes
    source: int
    ignored: bool
    state: str
    before: bytes
    after: bytes
    undo_from: bytes | None
    undo_to: bytes | None


def _journals(store: Store, *states: str) -> list[_Journal]:
    marks = ", ".join("?" * len(states))
    rows = store.graph.database.rows(
        f"SELECT * FROM applies WHERE project = ? AND state IN ({marks}) ORDER BY id",
        (_project_key(store), *states),
    )
    return [_Journal(*row) for row in rows]


def _project_key(store: Store) -> bytes:
    """A store inside its project moves with it."""
    project = store.graph.layout.project
    return b"" if os.path.dirname(store.path) == project else os.fsencode(project)


def interrupted(store: Store) -> bool:
    """Whether the directory is half changed, by an apply that nobody is running."""
    if not _journals(store, "writing", "undoing"):
        return False
    with _exclusive(store):
        return bool(_journals(store, "writing", "undoing"))


@contextmanager
def _exclusive(store: Store) -> Iterator[None]:
    fd = os.open(store.path, os.O_RDONLY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX)
        yield
    finally:
        os.close(fd)


class Applier:
    """`scan` imports the directory as it is. `decide` sees the merge before it is written, and may raise."""

    def __init__(self, store: Store, scan: Callable[[], Entry], decide: Callable[[Merged], None]) -> None:
        self._store = store
        self._graph = store.graph
        self._scan = scan
        self._decide = decide

    def plan(self, source: Commit, prefer: Side | None = None, ignored: bool = False) -> tuple[Entry, Merged]:
        """As `apply`, with nothing written."""
        if (image := settings_of(self._graph.trees, source.root)) and not image.has_project:
            raise ShepherdError(
                "This branch holds an image and no directory of yours, so there is nothing to apply it to. "
                "Take its changes with `shepherd diff`."
            )
        store = tuple(self._graph.layout.locate(self._store.path) or ())

        def leave_out(path: Path, by_product: bool) -> bool:
            return (by_product and not ignored) or path[-1].lower() in _NEVER_WRITTEN or path == store

        return self._merge(self._base(source, ignored), source.root, prefer, leave_out)

    def apply(self, source: Commit, prefer: Side | None, ignored: bool) -> tuple[Entry, Merged]:
        """Gives the directory's tree from before, and the merge that it now holds."""
        with _exclusive(self._store):
            self._finish_interrupted()
            before, merged = self.plan(source, prefer, ignored)
            if merged.root.ref == before.ref:
                return before, merged
            with self._graph.objects.transaction() as db:
                id = db.execute(
                    "INSERT INTO applies VALUES (NULL, ?, ?, ?, 'writing', ?, ?, NULL, NULL)",
                    (_project_key(self._store), source.seq, ignored, before.ref, merged.root.ref),
                ).lastrowid
            self._write(id or 0, before.ref, merged.root.ref, done="done", failed="undone")
            return before, merged

    def _base(self, source: Commit, ignored: bool) -> Entry:
        """What the directory has had from this history so far. Ignored paths came only when asked for."""

        def after(journals: list[_Journal]) -> Entry:
            applied = [journal.source for journal in journals]
            return base_of(self._graph, applied, [source.seq]) or self._graph.ancestor(source.seq, 0).root

        done = _journals(self._store, "done")
        if not ignored:
            return after(done)
        whole = after([journal for journal in done if journal.ignored])
        return merge_trees(
            self._graph.trees, whole, whole, after(done), leave_out=lambda _, by_product: by_product
        ).root

    def undo(self, prefer: Side | None) -> tuple[Entry, Merged]:
        """Take back the latest apply, keeping what the user has changed since."""
        with _exclusive(self._store):
            half_undone = _journals(self._store, "undoing")
            self._finish_interrupted()
            root = self._graph.trees.root
            if half_undone:
                return root(half_undone[-1].undo_from or b""), Merged(root(half_undone[-1].undo_to or b""))
            if not (done := _journals(self._store, "done")):
                raise ShepherdError("There is no apply to undo in this directory.")
            journal = done[-1]
            now, merged = self._merge(root(journal.after), root(journal.before), prefer, None)
            with self._graph.objects.transaction() as db:
                db.execute(
                    "UPDATE applies SET state = 'undoing', undo_from = ?, undo_to = ? WHERE id = ?",
                    (now.ref, merged.root.ref, journal.id),
                )
            self._write(journal.id, now.ref, merged.root.ref, done="undone", failed="done")
            return now, merged

    def _merge(
        self, base: Entry, theirs: Entry, prefer: Side | None, leave_out: LeaveOut | None
    ) -> tuple[Entry, Merged]:
        trees, ours = self._graph.trees, self._scan()
        base, theirs = (transplant(trees, root, ours) for root in (base, theirs))
        merged = merge_trees(trees, base, ours, theirs, prefer, leave_out)
        self._decide(merged)
        return ours, merged

    def _finish_interrupted(self) -> None:
        for journal in _journals(self._store, "writing", "undoing"):
            undoing = journal.state == "undoing"
            old, new = (journal.undo_from, journal.undo_to) if undoing else (journal.before, journal.after)
            self._rewrite(Rewriter(self._graph.trees, strict=False), old or b"", new or b"")
            self._mark(journal.id, "undone" if undoing else "done")

    def _write(self, id: int, old: bytes, new: bytes, *, done: str, failed: str) -> None:
        self._graph.database.sync()
        try:
            self._rewrite(Rewriter(self._graph.trees, strict=True), old, new)
        except Exception:
            with suppress(ShepherdError):  # If this fails too, the journal still says what was under way.
                self._rewrite(Rewriter(self._graph.trees, strict=False), new, old)
                self._mark(id, failed)
            raise
        self._mark(id, done)

    def _rewrite(self, rewriter: Rewriter, old: bytes, new: bytes) -> None:
        trees = self._graph.trees
        projects = [as_dir(trees.get(trees.root(snapshot), PROJECT)) for snapshot in (old, new)]
        try:
            rewriter.rewrite(self._graph.layout.project, *projects)
        except OSError as error:
            raise StorageError(
                f"Cannot change {shown((PROJECT, *rewriter.current))}: {error.strerror}. "
                "What was written is taken back. Mend that, then apply again."
            ) from error

    def _mark(self, id: int, state: str) -> None:
        with self._graph.database.transaction() as db:
            db.execute("UPDATE applies SET state = ? WHERE id = ?", (state, id))
