"""Branches: the only things in a store that move. Each has one writer at a time."""

from __future__ import annotations

import os
import re
from time import time
from typing import Any

from msgspec import Struct

from shepherd.errors import BranchBusy, ShepherdError
from shepherd.trace import codec
from shepherd.trace.storage.database import Database, check_present
from shepherd.trace.storage.locks import Locks

_NAME = re.compile(r"\w[\w./+-]{0,199}")


class Branch(Struct, frozen=True):
    """A row of the branches table. `head` and `start` are the `seq` of executions; an `id` is never used twice."""

    id: int
    name: str
    head: int
    start: int
    settings: dict[str, Any]


def check_name(name: str, *, numbered: bool = False) -> None:
    """Raise unless this is a valid branch name. With `numbered`, the name may end in `-*`."""
    if not isinstance(name, str) or not _NAME.fullmatch(
        name[:-1] if numbered and name.endswith("-*") else name
    ):
        raise ShepherdError(
            f"{name!r} is not a valid branch name.",
            hint="Use up to 200 letters, digits and _ . / + -, starting with a letter or digit.",
        )


class Branches:
    """The branches of a store. A branch's writer holds the lock whose number is the branch's id."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._locks = Locks(os.path.join(os.path.dirname(database.path), "locks"))
        self._held: set[int] = set()

    def _select(self, where: str, *parameters: object) -> list[Branch]:
        rows = self._database.rows(f"SELECT * FROM branches {where}", parameters)
        return [Branch(id, name, head, start, codec.decode(data)) for id, name, head, start, data in rows]

    def all(self) -> list[Branch]:
        return self._select("ORDER BY id")

    def get(self, name: str) -> Branch | None:
        return next(iter(self._select("WHERE name = ?", name)), None) if _NAME.fullmatch(name) else None

    def create(self, name: str | None, stem: str, head: int, settings: dict[str, Any]) -> Branch:
        """A new branch, already locked. Without a name it is called `stem`, and a number if that is taken.

        A name that ends in `-*` gets a number there.
        """
        with self._database.transaction() as db:
            if name is None or name.endswith("-*"):
                name = self._free_name(name[:-1] if name else stem)
            check_name(name)
            check_present(db, head)
            self.check_free(name)
            id = db.execute(
                "INSERT INTO branches VALUES (NULL, ?, ?, ?, ?)", (name, head, head, codec.encode(settings))
            ).lastrowid
            assert id is not None
            return self.lock(Branch(id, name, head, head, settings))

    def check_free(self, name: str) -> None:
        if self.get(name):
            raise ShepherdError(
                f"The branch {name} exists already.", hint="Choose another name, or discard it."
            )

    def _free_name(self, stem: str) -> str:
        if not stem.endswith("-") and not self.get(stem):
            return stem
        rows = self._database.rows("SELECT seq FROM sqlite_sequence WHERE name = 'branches'")
        number = rows[0][0] + 1 if rows else 1
        stem = stem.rstrip("-")
        while self.get(f"{stem}-{number}"):
            number += 1
        return f"{stem}-{number}"

    def configure(self, id: int, settings: dict[str, Any]) -> None:
        with self._database.transaction() as db:
            db.execute("UPDATE branches SET settings = ? WHERE id = ?", (codec.encode(settings), id))

    def move(self, id: int, head: int | None) -> None:
        """Point the branch elsewhere, or with None drop it. Its old head goes into the reflog."""
        with self._database.transaction() as db:
            db.execute("INSERT INTO former_heads SELECT id, head, ? FROM branches WHERE id = ?", (time(), id))
            db.execute("DELETE FROM handles WHERE owner = ?", (id,))
            if head is None:
                db.execute("DELETE FROM branches WHERE id = ?", (id,))
            else:
                check_present(db, head)
                db.execute("UPDATE branches SET head = ? WHERE id = ?", (head, id))

    def advance(self, id: int, head: int) -> None:
        with self._database.transaction() as db:
            db.execute("UPDATE branches SET head = ? WHERE id = ?", (head, id))

    def reflog(self, id: int, since: float = 0) -> list[int]:
        """The heads that the branch was moved away from, at or after a time, oldest first."""
        query = "SELECT head FROM former_heads WHERE branch = ? AND time >= ? ORDER BY rowid"
        return [head for (head,) in self._database.rows(query, (id, since))]

    def link(self, owner: int, handle: str, id: int) -> None:
        """Note which branch a task running on `owner` knows by this handle."""
        with self._database.transaction() as db:
            db.execute("INSERT OR REPLACE INTO handles VALUES (?, ?, ?)", (owner, handle, id))

    def linked(self, owner: int, handle: str) -> Branch | None:
        where = "WHERE id = (SELECT branch FROM handles WHERE owner = ? AND handle = ?)"
        return next(iter(self._select(where, owner, handle)), None)

    def lock(self, branch: Branch) -> Branch:
        """Become the branch's writer, and give the branch as it stands then."""
        if branch.id in self._held or not self._locks.take(branch.id):
            raise BranchBusy(
                f"The branch {branch.name} is open elsewhere, and a branch has one writer.",
                hint="Wait for it, or fork it.",
            )
        self._held.add(branch.id)
        current = self._select("WHERE id = ?", branch.id)
        if not current:
            self.unlock(branch.id)
            raise ShepherdError(
                f"The branch {branch.name} has just been discarded.", hint="See `shepherd ls`."
            )
        return current[0]

    def unlock(self, id: int) -> None:
        if id in self._held:
            self._held.remove(id)
            self._locks.release(id)

    def is_live(self, id: int) -> bool:
        return id in self._held or self._locks.held_elsewhere(id)

    def close(self) -> None:
        for id in list(self._held):
            self.unlock(id)
        self._locks.close()
