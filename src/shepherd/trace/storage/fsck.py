"""Checking a whole store. It only reads, and sees the store as of one instant, so runs may go on meanwhile."""

from __future__ import annotations

import os
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import lru_cache

from msgspec import Struct

from shepherd.errors import StorageError, StoreCorrupt
from shepherd.trace import codec
from shepherd.trace.branches import Branches
from shepherd.trace.commits import Graph
from shepherd.trace.directory.scan import Progress
from shepherd.trace.exchange.verify import Verifier
from shepherd.trace.recovery.salvage import Salvage, tables_of
from shepherd.trace.storage import reach
from shepherd.trace.storage.database import FILE_NAME
from shepherd.trace.storage.location import Location
from shepherd.trace.storage.schema import FORMAT
from shepherd.trace.store import Store

_LISTED_PAGES = 20


class Findings(Struct):
    commits: int = 0
    problems: list[str] = []
    damaged_branches: list[str] = []
    """The branches with a problem in their log, or in a commit that it refers to. Their other commits may work."""


@contextmanager
def _as_corruption(what: str) -> Iterator[None]:
    """Raise StoreCorrupt in place of the errors that garbled text, JSON or SQL causes."""
    try:
        yield
    except (ValueError, TypeError, AttributeError) as error:
        raise StoreCorrupt(f"The record of {what} is damaged.") from error
    except StorageError as error:
        cause = error.__cause__
        if (
            isinstance(cause, sqlite3.Error)
            and getattr(cause, "sqlite_errorname", "SQLITE_ERROR") == "SQLITE_ERROR"
        ):
            raise StoreCorrupt(f"The record of {what} is damaged ({cause}).") from error
        raise


class Checker:
    """Collects the problems of the parts that it is given. No damage stops it."""

    def __init__(self, graph: Graph, progress: Progress) -> None:
        self._graph = graph
        self._progress = progress
        self._verifier = Verifier(graph)
        self._get = lru_cache(maxsize=4096)(graph.get)
        self._whole: set[int] = set()
        self.damaged: set[int] = set()
        self.problems: dict[str, None] = {}

    @contextmanager
    def _noting(self, what: str) -> Iterator[None]:
        try:
            with _as_corruption(what):
                yield
        except StoreCorrupt as error:
            self.problems[str(error)] = None

    def executions(self, seqs: Iterable[int]) -> None:
        """Check these executions, which must come oldest first."""
        for count, seq in enumerate(seqs, 1):
            is_whole = False
            with self._noting(f"execution {seq}"):
                is_whole = self._execution(seq)
            if is_whole:
                self._whole.add(seq)
            else:
                self.damaged.add(seq)
            self._progress("Checking commits", count)

    def _execution(self, seq: int) -> bool:
        commit = self._get(seq)
        is_import = commit.event.kind == "import"  # It stands without the image or import that it refers to.
        parent = self._get(commit.parent_seq) if commit.parent_seq else None
        other = self._get(commit.other_seq) if commit.other_seq and not is_import else None
        self._verifier.commit(commit, parent, other)
        needed = [commit.parent_seq] if is_import else reach.links(commit)
        links = [link for link in needed if link is not None]
        for link in links:
            self._get(link)
        return self._whole.issuperset(links)

    def branches(self, refs: Branches, names: Iterable[str]) -> list[str]:
        """Check these branches, after `executions`. Returns the names of the damaged ones."""
        damaged = []
        for name in names:
            is_whole = False
            with self._noting(f"the branch {name}"):
                if (branch := refs.get(name)) is None:
                    raise StoreCorrupt(f"The branch {name} cannot be found by its name.")
                for seq in (branch.head, branch.start):
                    self._get(seq)  # Raises if the execution is missing or damaged.
                is_whole = branch.head in self._whole
            if not is_whole:
                damaged.append(name)
        return damaged

    def applies(self) -> None:
        with self._noting("the applies"):
            for snapshots in self._graph.database.rows(
                "SELECT before, after FROM applies WHERE state != 'undone'"
            ):
                with self._noting("an apply"):
                    for snapshot in snapshots:
                        self._verifier.snapshot(snapshot)

    def annotations(self) -> None:
        with self._noting("the annotations"):
            for seq, name, value in self._graph.database.rows("SELECT seq, name, value FROM annotations"):
                with self._noting(f"the annotation {name} of execution {seq}"):
                    codec.decode(value)


def fsck(store: Store, progress: Progress) -> Findings:
    """Everything that a commit or an undo needs is read and hashed. Unused objects are `gc`'s business.

    Raises StoreCorrupt if the database's own structure is damaged. `check` goes on from there.
    """
    database = store.graph.database
    with database.reading():
        verdict = database.rows("PRAGMA integrity_check(1)")[0][0]
        if verdict != "ok":
            raise StoreCorrupt(f"The database {database.path} is damaged: {verdict.splitlines()[-1]}.")
        for name, table in tables_of(FORMAT).items():
            columns = database.rows('SELECT name, type, "notnull", pk FROM pragma_table_info(?)', (name,))
            if set(columns) != set(table.columns):
                raise StoreCorrupt(
                    f"The database {database.path} is damaged: its table {name} has wrong columns."
                )
        seqs = [seq for (seq,) in database.rows("SELECT seq FROM executions ORDER BY seq")]
        names = [name for (name,) in database.rows("SELECT name FROM branches ORDER BY id")]
        return _check(store, seqs, names, progress)


def _check(store: Store, seqs: list[int], names: list[str], progress: Progress) -> Findings:
    checker = Checker(store.graph, progress)
    checker.executions(seqs)
    damaged = checker.branches(store.refs, names)
    checker.applies()
    checker.annotations()
    return Findings(len(seqs), list(checker.problems), damaged)


def check(location: Location, progress: Progress) -> Findings:
    """As `fsck`, for a store that SQLite may be unable to list or even open. This process may not have it open."""
    try:
        with _as_corruption("the tables"), Store(location.project, store=location.store) as store:
            return fsck(store, progress)
    except StoreCorrupt as error:
        problems = [str(error)]
    with closing(Salvage(os.path.join(location.store, FILE_NAME))) as salvage:
        seqs, names = list(salvage.commit_ids()), list(salvage.branch_names().values())
        for number, part in sorted(salvage.unreadable.items())[:_LISTED_PAGES]:
            problems.append(f"Page {number} of the database, which is part of {part}, cannot be read.")
    try:
        with _as_corruption("the tables"), Store(location.project, store=location.store) as store:
            found = _check(store, seqs, names, progress)
    except StoreCorrupt:
        return Findings(0, problems, names)
    return Findings(found.commits, list(dict.fromkeys(problems + found.problems)), found.damaged_branches)
