"""Building a new database from all that is whole in a damaged one.

The new one is made beside the old and takes its place in one step, so a kill at any moment changes nothing.
"""

from __future__ import annotations

import os
import shutil
import sqlite3
import time
from collections import Counter
from collections.abc import Callable
from contextlib import closing

from msgspec import Struct

from shepherd.errors import StorageError, StoreCorrupt
from shepherd.trace import codec
from shepherd.trace.causes import remedy
from shepherd.trace.commits import Graph
from shepherd.trace.directory.checkout import remove_tree
from shepherd.trace.directory.scan import Progress
from shepherd.trace.exchange.verify import Verifier
from shepherd.trace.recovery import executions
from shepherd.trace.recovery.heads import BranchRepair, HeadRepairer
from shepherd.trace.recovery.salvage import Salvage, create_tables
from shepherd.trace.storage import inuse
from shepherd.trace.storage.adoption import force_to_disk
from shepherd.trace.storage.cache import forget_imports
from shepherd.trace.storage.database import APPLICATION_ID, FILE_NAME
from shepherd.trace.storage.fsck import Checker, fsck
from shepherd.trace.storage.location import Location
from shepherd.trace.store import Store

_EXECUTION_COLUMNS = ("seq", "source", "head", "intent", "outcome")
_SNAPSHOT_COLUMNS = ("snapshot", "before", "after", "undo_from", "undo_to")
_NOT_COPIED = ("writers", "imports", "sqlite_sequence")
"""`writers` and `imports` describe processes and caches of the past, and `sqlite_sequence` is SQLite's own."""
_REPAIRED_SEPARATELY = ("objects", "executions", "branches")


class Repair(Struct):
    damaged_file: str = ""
    """Where the old database is kept."""
    saved_commits: int = 0
    lost_commits: int = 0
    rebuilt_commits: int = 0
    """How many of the saved commits had their executions made again, without their times, usage and labels."""
    whole_branches: list[str] = []
    changed_branches: list[BranchRepair] = []
    lost_heads: list[str] = []
    """The branches of which only the name was left."""
    recovered_branches: list[str] = []
    """New names for the ends of the lines that no branch leads to."""
    dropped_rows: dict[str, int] = {}
    """By table, the rows that were garbled, or named something that is lost. A branch loses only its settings."""
    incomplete_tables: list[str] = []
    """The tables that may have had rows on a lost page."""


def repair(location: Location, refill: Callable[[Store], None], progress: Progress) -> Repair:
    """`refill` is given the new store if commits lack objects, to put in what it can find elsewhere."""
    draft = os.path.join(location.store, "repairing")
    try:
        with (
            inuse.exclusive(location.store),
            closing(Salvage(os.path.join(location.store, FILE_NAME))) as old,
        ):
            try:
                remove_tree(draft)
                os.mkdir(draft, 0o700)
                garbled = _copy(old, os.path.join(draft, FILE_NAME), progress)
                forget_imports(location)
                with Store(location.project, store=draft) as new:
                    new.location = location
                    report = _mend(old, new, refill, progress)
                    dropped = garbled + _drop_dangling(new.graph)
                    report.dropped_rows = {
                        table: dropped[table] for table in dropped if table != "executions"
                    }
                    if problems := fsck(new, progress).problems:
                        raise StoreCorrupt(
                            f"The store could not be repaired, and is as it was. {problems[0]}"
                        )
                report.damaged_file = _replace(old, location.store, draft)
                return report
            finally:
                remove_tree(draft)
    except (OSError, sqlite3.Error) as error:
        raise StorageError(
            f"Cannot repair {location.store}: {error}. It takes as much free space as the store.",
            hint=remedy(error),
        ) from error


def _copy(old: Salvage, path: str, progress: Progress) -> Counter[str]:
    """Copy the readable rows to a new database, and return how many were garbled in each table.

    The copy has the old database's format, which opening it upgrades.
    """
    with closing(sqlite3.connect(path)) as db:
        create_tables(db, old.format)
        last_branch = max(old.branch_names(), default=0)
        for table in (name for name in old.tables if name not in _NOT_COPIED):
            for count, row in enumerate(old.rows(table)):
                if table == "objects":
                    row["writer"] = 0  # Older than any writer to come, who may thus mend it.
                last_branch = max(last_branch, row.get("branch") or 0)
                columns, marks = ", ".join(row), ", ".join("?" * len(row))
                db.execute(f"INSERT OR IGNORE INTO {table} ({columns}) VALUES ({marks})", list(row.values()))
                progress(f"Saving {table}", count)
        # Neither the number of a branch nor that of an execution is ever given out again.
        db.execute("DELETE FROM sqlite_sequence WHERE name = 'branches'")
        db.execute("INSERT INTO sqlite_sequence VALUES ('branches', ?)", (last_branch,))
        used = [0, *old.commit_ids(), *(row["since"] for row in old.rows("writers"))]
        used += [head for (head,) in db.execute("SELECT head FROM branches")]
        db.execute("INSERT INTO writers VALUES (NULL, ?)", (max(used),))
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        db.execute(f"PRAGMA user_version = {old.format}")
        garbled = _drop_garbled(db)
        db.commit()
        db.execute("PRAGMA journal_mode = WAL")
    return garbled


def _mend(old: Salvage, new: Store, refill: Callable[[Store], None], progress: Progress) -> Repair:
    graph, commit_ids = new.graph, old.commit_ids()
    checker = _checked(graph, progress)
    rebuilt = []
    if checker.problems or len(commit_ids) > graph.database.rows("SELECT count(*) FROM executions")[0][0]:
        refill(new)
        rebuilt = executions.rebuild(graph, commit_ids)
        checker = _checked(graph, progress)
    damaged = checker.damaged
    saved = {seq for (seq,) in graph.database.rows("SELECT seq FROM executions")} - damaged
    report = Repair("", len(saved), len(commit_ids.keys() - saved), len(saved.intersection(rebuilt)))

    present = [branch.name for branch in new.refs.all()]
    report.lost_heads = [name for name in old.branch_names().values() if name not in present]
    heads = HeadRepairer(new, damaged)
    has_gaps = bool(commit_ids.keys() - saved - damaged)
    if report.lost_heads or "branches" in old.incomplete or has_gaps:
        report.recovered_branches = heads.name_tips()
    report.changed_branches = heads.mend()
    changed = {each.branch for each in report.changed_branches}
    report.whole_branches = [name for name in present if name not in changed]

    with graph.database.transaction() as db:
        db.executemany("DELETE FROM executions WHERE seq = ?", [(seq,) for seq in damaged])
        db.execute("UPDATE executions SET other = NULL WHERE other NOT IN (SELECT seq FROM executions)")
    report.incomplete_tables = sorted(
        (old.incomplete & old.tables.keys()) - {*_NOT_COPIED, *_REPAIRED_SEPARATELY}
    )
    return report


def _checked(graph: Graph, progress: Progress) -> Checker:
    checker = Checker(graph, progress)
    checker.executions([seq for (seq,) in graph.database.rows("SELECT seq FROM executions ORDER BY seq")])
    checker.applies()
    return checker


def _is_json(data: bytes) -> bool:
    try:
        codec.decode(data)
    except ValueError:
        return False
    return True


def _drop_garbled(db: sqlite3.Connection) -> Counter[str]:
    """Drop JSON that a lost overflow page has cut off. Objects need no such check, since each read verifies them."""
    db.create_function("is_json", 1, _is_json)
    statements = {
        "executions": "DELETE FROM executions WHERE info IS NOT NULL AND NOT is_json(info)",
        "annotations": "DELETE FROM annotations WHERE NOT is_json(value)",
        "branches": "UPDATE branches SET settings = CAST('{}' AS BLOB) WHERE NOT is_json(settings)",
    }
    return Counter({table: db.execute(statement).rowcount for table, statement in statements.items()})


def _drop_dangling(graph: Graph) -> Counter[str]:
    """Drop the rows of the remaining tables that name a lost execution, or a snapshot that is not whole."""
    verifier, dropped = Verifier(graph), Counter[str]()
    columns = graph.database.rows(
        "SELECT t.name, c.name FROM sqlite_master t, pragma_table_info(t.name) c WHERE t.type = 'table'"
    )
    with graph.database.transaction() as db:
        for table, column in columns:
            if table in (*_REPAIRED_SEPARATELY, "sqlite_sequence"):
                continue
            if column in _EXECUTION_COLUMNS:
                delete = f"DELETE FROM {table} WHERE {column} NOT IN (SELECT seq FROM executions)"
                dropped[table] += db.execute(f"{delete} AND {column} IS NOT NULL").rowcount
            elif column in _SNAPSHOT_COLUMNS:
                for (key,) in graph.database.rows(
                    f"SELECT DISTINCT {column} FROM {table} WHERE {column} NOT NULL"
                ):
                    try:
                        verifier.snapshot(key)
                    except StoreCorrupt:
                        dropped[table] += db.execute(
                            f"DELETE FROM {table} WHERE {column} = ?", (key,)
                        ).rowcount
    return dropped


def _replace(old: Salvage, store: str, draft: str) -> str:
    path, new = os.path.join(store, FILE_NAME), os.path.join(draft, FILE_NAME)
    aside = os.path.join(store, f"damaged-{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}.db")
    force_to_disk(new)
    old.pages.checkpoint()  # SQLite would play the old file's log into the new file.
    try:
        os.link(path, aside)
    except OSError:  # The filesystem has no hard links.
        shutil.copyfile(path, aside)
    force_to_disk(store)
    os.replace(new, path)
    force_to_disk(store)
    return aside
