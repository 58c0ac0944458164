"""Commits and branches as JSON, the same for every front end."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import msgspec

from shepherd.errors import StoreCorrupt
from shepherd.presentation.summary import summary
from shepherd.trace import events, history
from shepherd.trace.branches import Branch
from shepherd.trace.commits import Commit
from shepherd.trace.merging.diff import Change
from shepherd.trace.messages import Usage
from shepherd.trace.store import Store


def usage_data(usage: Usage) -> dict[str, Any]:
    return msgspec.structs.asdict(usage)


def changes_data(changes: Iterable[Change]) -> list[dict[str, Any]]:
    return [{"path": each.path, "status": each.status, "by_product": each.by_product} for each in changes]


def commit_data(commit: Commit) -> dict[str, Any]:
    return {
        "id": commit.id,
        "parents": commit.parents,
        "tree": commit.tree,
        "kind": commit.event.kind,
        "step": commit.index,
        "time": commit.time,
        "event": {"kind": commit.event.kind, **msgspec.structs.asdict(commit.event)},
        "usage": usage_data(commit.usage) if "usage" in commit.info else None,
        "annotations": commit.annotations,
    }


def went_wrong(event: events.Event) -> bool:
    if isinstance(event, events.ShellOutcome) and event.exit_code:
        return True
    return isinstance(event, events.Outcome) and event.error is not None


def last_task(store: Store, head: int) -> tuple[Commit | None, str]:
    """The start of the latest task, and its status: "unfinished", "failed" or "done". Without a task, "idle"."""
    marks = [commit for kinds in ("task.*", "detach") for commit in store.graph.log(head, kinds=kinds)]
    marks.sort(key=lambda commit: commit.seq)
    if marks and isinstance(marks[-1].event, events.TaskEnd):  # A follow-up or a resume may have come since.
        marks += store.graph.log(head, marks[-1].index, kinds="model.intent")[-1:]
    tasks = history.tasks(marks)
    if not tasks:
        return None, "idle"
    start, end = tasks[-1]
    if end is None:
        return start, "unfinished"
    return start, "failed" if end.error else "done"


def branch_data(store: Store, branch: Branch) -> dict[str, Any]:
    try:
        return _intact_branch(store, branch)
    except StoreCorrupt as error:
        unknown = {"head": "-", "steps": 0, "from": None, "model": None, "usage": usage_data(Usage())}
        return {"name": branch.name, "status": "damaged", "task": str(error), **unknown}


def _intact_branch(store: Store, branch: Branch) -> dict[str, Any]:
    head = store.graph.get(branch.head)
    start, status = last_task(store, head.seq)
    if store.refs.is_live(branch.id):
        status = "running" if status == "unfinished" else "open"
    return {
        "name": branch.name,
        "head": head.id,
        "steps": head.index,
        "status": status,
        "from": branch.settings.get("from"),
        "model": branch.settings.get("model"),
        "task": summary(start.event) if start else None,
        "usage": usage_data(store.usage(head)),
    }
