"""The rows that can still be read from a damaged database, table by table.

A page is found from its parent, or where that is lost through the pointer map. If both are lost, the shape of its
rows may still tell which table it is part of.
"""

from __future__ import annotations

import sqlite3
from collections import defaultdict
from collections.abc import Iterator
from contextlib import closing
from typing import Any, NamedTuple

from shepherd.errors import StorageError
from shepherd.trace.recovery.pages import CHILD, ROOT, TABLE_INTERIOR, TABLE_LEAF, Pages, Row
from shepherd.trace.storage.schema import FORMAT, UPGRADES

_TYPES: dict[str, type | tuple[type, ...]] = {
    "INTEGER": int,
    "REAL": (int, float),
    "TEXT": str,
    "BLOB": bytes,
}


class Column(NamedTuple):
    name: str
    type: str
    required: bool
    key: int
    """The column's place in the primary key, from 1; or 0."""


class Table(NamedTuple):
    columns: list[Column]
    """The columns, in the order in which their values are stored."""
    rowid: str | None
    """The column that is the rowid, "rowid" if none is, or None for a table WITHOUT ROWID."""

    def named(self, row: Row | None) -> dict[str, Any] | None:
        """The row's values by column, if it is one of this table's. It lacks the columns that were added later."""
        if row is None or (row.rowid is None) != (self.rowid is None) or len(row.values) > len(self.columns):
            return None
        values = dict(zip((column.name for column in self.columns), row.values, strict=False))
        if self.rowid is not None:
            if values.get(self.rowid) is not None:
                return None
            values[self.rowid] = row.rowid
        for column in self.columns:
            value = values.get(column.name)
            if value is None and column.required:
                return None
            if value is not None and not isinstance(value, _TYPES.get(column.type, object)):
                return None
        return values


def create_tables(db: sqlite3.Connection, format: int) -> None:
    db.execute("PRAGMA auto_vacuum = INCREMENTAL")
    db.executescript(";".join(UPGRADES[:format]))


def tables_of(format: int) -> dict[str, Table]:
    with closing(sqlite3.connect(":memory:")) as db:
        create_tables(db, format)
        listed = db.execute("SELECT name, sql FROM sqlite_master WHERE type = 'table'").fetchall()
        return {name: _table(db, name, sql) for name, sql in listed}


def _roots(format: int, vacuumed_at: int = 0) -> dict[str, int]:
    """The root page of each table and index. They lie in the order of their making, which a VACUUM changes."""
    with closing(sqlite3.connect(":memory:")) as db:
        create_tables(db, vacuumed_at)
        db.executescript(";".join(["VACUUM", *UPGRADES[vacuumed_at:format]]))
        return dict(db.execute("SELECT name, rootpage FROM sqlite_master"))


def _table(db: sqlite3.Connection, name: str, sql: str) -> Table:
    described = db.execute('SELECT name, type, "notnull", pk FROM pragma_table_info(?)', (name,))
    columns = [Column(*each) for each in described]
    if sql.rstrip().endswith("WITHOUT ROWID"):
        return Table(sorted(columns, key=lambda column: column.key or len(columns) + 1), None)
    keys = [column for column in columns if column.key]
    return Table(columns, keys[0].name if [key.type for key in keys] == ["INTEGER"] else "rowid")


class Salvage:
    def __init__(self, path: str) -> None:
        self.pages = Pages(path)
        self._pointers = self.pages.pointers()
        self._children: dict[int, list[int]] = defaultdict(list)
        for number, (role, parent) in self._pointers.items():
            if role == CHILD:
                self._children[parent].append(number)
        self.format = self.pages.user_version or self._format_by_roots()
        if self.format > FORMAT:
            self.close()
            raise StorageError(
                f"{path} has format {self.format}, which is newer than this release.", hint="Upgrade it."
            )
        self.tables = tables_of(self.format)
        self.unreadable: dict[int, str] = {}
        """The b-tree pages that are lost, each with its table or index."""
        self.incomplete: set[str] = set()
        """The tables that have lost rows, or may have. It is known for a table once its rows have been read."""
        self._seen: set[int] = set()
        roots = max((_roots(self.format, each) for each in range(self.format + 1)), key=self._fit)
        for row in self._rows(self._tree("the schema", 1)):
            match row:
                case Row(_, [_, str(name), _, int(root), _]) if name in roots:
                    roots[name] = root
        self._trees = {name: self._tree(name, root) for name, root in roots.items()}
        self._place_strays()

    def _format_by_roots(self) -> int:
        """For a file without its header. Each format has had more tables than the one before."""
        roots = sum(role == ROOT for role, _ in self._pointers.values())
        return next((each for each in range(FORMAT, 0, -1) if len(_roots(each)) == roots), FORMAT)

    def _fit(self, roots: dict[str, int]) -> int:
        """How many of these root pages suit their tables. It decides where the schema cannot be read."""
        suited = 0
        for name, table in self.tables.items():
            is_by_rowid = self.pages.kind(roots[name]) in (TABLE_INTERIOR, TABLE_LEAF)
            if is_by_rowid == bool(table.rowid) and all(map(table.named, self.pages.rows(roots[name]))):
                suited += 1
        return suited

    def _tree(self, name: str, root: int) -> list[int]:
        found, todo = [], [root]
        while todo:
            number = todo.pop()
            if number in self._seen:
                continue
            self._seen.add(number)
            if 0 < number <= self.pages.count and self.pages.kind(number):
                found.append(number)
                todo += self.pages.children(number)
            else:
                self.unreadable[number] = name
                todo += self._children[number]
                has_rows = not self._children[number] or (name in self.tables and not self.tables[name].rowid)
                if has_rows:
                    self.incomplete.add(name)
        return found

    def _place_strays(self) -> None:
        """Give each page that has no parent to the table that its rows fit.

        Such pages come last in their table, since they may be free pages that hold old rows.
        """
        if not self.unreadable:
            return
        for number in range(2, self.pages.count + 1):
            is_stray = number not in self._seen and self._pointers.get(number, (CHILD, 0))[0] == CHILD
            if is_stray and self.pages.kind(number) == TABLE_LEAF:
                rows = list(filter(None, self.pages.rows(number)))
                fitting = [
                    name for name, table in self.tables.items() if rows and all(map(table.named, rows))
                ]
                if len(fitting) == 1 and fitting[0] in self.incomplete:
                    self._trees[fitting[0]].append(number)

    def _rows(self, numbers: list[int]) -> Iterator[Row | None]:
        for number in numbers:
            yield from self.pages.rows(number)

    def rows(self, table: str) -> Iterator[dict[str, Any]]:
        for row in self._rows(self._trees[table]):
            if (values := self.tables[table].named(row)) is None:
                self.incomplete.add(table)
            else:
                yield values

    def _index(self, name: str, key_type: type) -> dict[int, Any]:
        """The keys of an index on one column, by rowid. They outlast the loss of the rows themselves."""
        entries = (row.values for row in self._rows(self._trees[name]) if row and len(row.values) == 2)
        return {rowid: key for key, rowid in entries if isinstance(key, key_type) and isinstance(rowid, int)}

    def branch_names(self) -> dict[int, str]:
        in_table = {row["id"]: row["name"] for row in self.rows("branches")}
        return dict(sorted((self._index("sqlite_autoindex_branches_1", str) | in_table).items()))

    def commit_ids(self) -> dict[int, bytes]:
        """The commit id of each execution, by its `seq`."""
        in_table = {row["seq"]: row["commit_id"] for row in self.rows("executions")}
        return dict(sorted((self._index("executions_by_commit", bytes) | in_table).items()))

    def close(self) -> None:
        self.pages.close()
