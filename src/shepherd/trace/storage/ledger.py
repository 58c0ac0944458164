"""The ledger of tool calls whose effects outlast a branch: which are under way, done, or compensated."""

from __future__ import annotations

from typing import NamedTuple

from shepherd.trace.branches import Branches
from shepherd.trace.storage.database import Database

_INCLUDED = """
{name}(seq) AS (
    {seeds}
    UNION SELECT parent FROM executions JOIN {name} USING (seq) WHERE parent >= ?1
    UNION SELECT other FROM executions JOIN {name} USING (seq) WHERE kind = 'merge' AND other >= ?1
)"""
_ABANDONED = f"""
WITH RECURSIVE {_INCLUDED.format(name="old", seeds="VALUES (?2)")},
{_INCLUDED.format(name="kept", seeds="VALUES (?3) UNION SELECT head FROM branches WHERE id != ?4")}
SELECT * FROM lasting_effects WHERE outcome IN old AND outcome NOT IN kept ORDER BY outcome DESC"""


class ExternalEffect(NamedTuple):
    """A tool call that took effect. `outcome` and `intent` are the `seq` of its two executions."""

    outcome: int
    intent: int
    compensation: str
    """The state of the compensation: "", "started" or "done"."""


class Ledger:
    def __init__(self, database: Database, branches: Branches) -> None:
        self._database = database
        self._branches = branches

    def _change(self, sql: str, *parameters: object) -> bool:
        with self._database.transaction() as db:
            return db.execute(sql, parameters).rowcount > 0

    def mark_started(self, intent: int, branch: int) -> None:
        """Record durably that the branch is about to make this call."""
        self._change("INSERT OR IGNORE INTO in_flight VALUES (?, ?)", intent, branch)
        self._database.sync()

    def mark_finished(self, intent: int, branch: int, outcome: int | None) -> None:
        """Record that the call has ended. With an `outcome`, it took effect."""
        self._change("DELETE FROM in_flight WHERE intent = ? AND branch = ?", intent, branch)
        if outcome is not None:
            self._change("INSERT INTO lasting_effects (outcome, intent) VALUES (?, ?)", outcome, intent)

    def lost(self, intent: int, branch: int) -> bool:
        """Whether this branch, or one that nobody runs any more, made the call and saw no end."""
        rows = self._database.rows("SELECT branch FROM in_flight WHERE intent = ?", (intent,))
        return any(other == branch or not self._branches.is_live(other) for (other,) in rows)

    def unfinished(self, branch: int) -> list[int]:
        """The intents of the calls that the branch made and never saw the end of."""
        return [
            seq for (seq,) in self._database.rows("SELECT intent FROM in_flight WHERE branch = ?", (branch,))
        ]

    def abandoned(self, branch: int, old: int, new: int | None) -> list[ExternalEffect]:
        """The effects that no branch includes once this one has moved from `old` to `new`, latest first."""
        (earliest,) = self._database.rows("SELECT min(outcome) FROM lasting_effects")[0]
        if earliest is None or earliest > old:
            return []
        return [
            ExternalEffect(*row) for row in self._database.rows(_ABANDONED, (earliest, old, new or 0, branch))
        ]

    def compensated(self, head: int) -> list[ExternalEffect]:
        """The effects that `head` includes although their compensation has been run."""
        where = "FROM lasting_effects WHERE compensation != ''"
        (earliest,) = self._database.rows(f"SELECT min(outcome) {where}")[0]
        if earliest is None:
            return []
        included = _INCLUDED.format(name="kept", seeds="VALUES (?2)")
        rows = self._database.rows(
            f"WITH RECURSIVE {included} SELECT * {where} AND outcome IN kept", (earliest, head)
        )
        return [ExternalEffect(*row) for row in rows]

    def mark(self, outcome: int, was: str, now: str) -> bool:
        """Move a compensation on, durably. False if it was not in the state `was`, as another process ran it."""
        sql = "UPDATE lasting_effects SET compensation = ? WHERE outcome = ? AND compensation = ?"
        changed = self._change(sql, now, outcome, was)
        self._database.sync()
        return changed
