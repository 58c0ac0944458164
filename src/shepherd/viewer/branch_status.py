"""A branch's status: whether its task can go on, why it stopped, and where its head has been."""

from __future__ import annotations

from shepherd.presentation.overview import last_task
from shepherd.presentation.summary import summary
from shepherd.trace import events, stops
from shepherd.trace.directory.timeline import Timeline
from shepherd.trace.store import Store
from shepherd.viewer.outline import Json, row_of

_LIMITS = ("max_turns", "max_tokens", "timeout")
_FORMER_HEADS = "SELECT head, time FROM former_heads WHERE branch = ? ORDER BY rowid DESC LIMIT 100"


class BranchStatus:
    def __init__(self, store: Store) -> None:
        self._store, self._graph = store, store.graph

    def errors(self) -> dict[str, str]:
        """By branch, why its run stopped at the head, or what it is waiting for there."""
        found = {}
        for id, name, stop in stops.at_heads(self._graph):
            if not self._store.refs.is_live(id):
                found[name] = f"It was stopped while {stop.cause}." if stop.is_retrying else stop.cause
            elif stop.is_retrying:
                found[name] = f"Trying again, as {stop.cause}."
        return found

    def branch_status(self, branch: str) -> Json:
        if (row := self._store.refs.get(branch)) is None:
            return {}  # It was discarded while the page was asking.
        start, status = last_task(self._store, row.head)
        ends = self._graph.log(row.head, start.index, kinds="task.end") if start else []
        options = start.event.options if start and isinstance(start.event, events.TaskStart) else {}
        calls = self._graph.line(row.head, start.index, 1 << 62, kinds="model.intent") if start else []
        applies = Timeline(self._store).standing
        return {
            "status": status,
            "failure": summary(ends[-1].event) if status == "failed" and ends else None,
            "has_agent": bool(calls),
            "model": row.settings.get("model"),
            "limits": {name: options[name] for name in _LIMITS if name in options},
            "former_heads": len(self._store.refs.reflog(row.id)),
            "is_applied": any(each.branch == row.id and each.before != each.after for each in applies),
        }

    def former_heads(self, branch: str) -> list[Json]:
        """The heads that the branch was moved away from, newest first."""
        rows = self._graph.database.rows(_FORMER_HEADS, (self._store.branch(branch).id,))
        return [{**row_of(self._graph.get(head)), "time": time} for head, time in rows]
