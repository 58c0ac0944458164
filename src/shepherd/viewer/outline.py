"""The shape of a store: its branches, and their steps a stretch at a time. Nothing here reads the whole of it."""

from __future__ import annotations

import time
from functools import lru_cache
from typing import Any

from shepherd.errors import StoreCorrupt
from shepherd.presentation.overview import went_wrong
from shepherd.presentation.row_summary import short_ids
from shepherd.presentation.summary import summary
from shepherd.trace import codec, events
from shepherd.trace.commits import Commit
from shepherd.trace.store import Store

Json = dict[str, Any]

STRETCH = 128
"""Steps are sent this many at a time."""
_LINE = 200
_BADGES = ("reward", "score", "advantage", "optimized", "candidate.0")
_SEARCH_SECONDS, _SEARCH_PAGE, _MATCHES = 0.5, 500, 50

_LANES = """
SELECT b.id, b.name, b.head, b.start, b.settings, h.depth, h.kind, s.depth, s.kind,
EXISTS (SELECT * FROM annotations WHERE seq = b.start AND name = 'trial.terms') FROM branches b
LEFT JOIN executions h ON h.seq = b.head LEFT JOIN executions s ON s.seq = b.start ORDER BY b.id"""
# The label candidate.0 marks a search. It holds a whole source file, so the JSON 1 (X'31') is read in its place.
_LABELS = f"""
SELECT b.id, a.name, iif(a.name = 'candidate.0', X'31', a.value) FROM branches b
JOIN annotations a ON a.seq = b.head AND a.name IN ({", ".join("?" * len(_BADGES))})"""


def line(text: str) -> str:
    return short_ids(" ".join(text[: _LINE * 4].split()))[:_LINE]


def _enclosing_branch(name: str, names: set[str]) -> str | None:
    """The branch that this one is named under, as the runs of a search are."""
    while "/" in name:
        name = name.rpartition("/")[0]
        if name in names:
            return name
    return None


def row_of(commit: Commit) -> Json:
    return {
        "seq": commit.seq,
        "id": commit.id,
        "step": commit.index,
        "parent": commit.parent_seq,
        "other": commit.other_seq,
        "kind": commit.event.kind,
        "tree": commit.tree[:16],
        "text": line(summary(commit.event)),
        "wrong": went_wrong(commit.event),
    }


class Outline:
    def __init__(self, store: Store) -> None:
        self._store, self._graph = store, store.graph
        self._row = lru_cache(maxsize=20_000)(self._load_row)
        self._marks = lru_cache(maxsize=64)(self._load_marks)

    def lanes(self) -> list[Json]:
        rows = self._graph.database.rows
        labels: dict[int, Json] = {}
        for id, name, value in rows(_LABELS, _BADGES):
            labels.setdefault(id, {})[name] = codec.decode(value)
        moves = dict(rows("SELECT branch, count(*) FROM former_heads GROUP BY branch"))
        found = rows(_LANES)
        names = {name for _, name, *_ in found}
        return [
            {
                "key": f"{id}.{moves.get(id, 0)}",
                "name": name,
                "head": head,
                "steps": steps,
                "start": start - 1 if start_kind in ("import", "detach") else start,
                "first": min(first or 0, steps),
                "from": _enclosing_branch(name, names) or codec.decode(settings).get("from"),
                "live": kind != "task.end" and self._store.refs.is_live(id),
                "is_trial": bool(is_trial),
                "labels": labels.get(id, {}),
            }
            for id, name, head, start, settings, steps, kind, first, start_kind, is_trial in found
            if steps is not None
        ]

    def _load_row(self, seq: int, step: int) -> Json:
        try:
            return row_of(self._graph.get(seq))
        except StoreCorrupt as error:
            return {"seq": seq, "id": "", "step": step, "kind": "damaged", "text": str(error), "wrong": True}

    def steps(self, head: int, stretch: int) -> list[Json]:
        """The rows of one stretch of a log."""
        first = stretch * STRETCH
        found = self._graph.line(head, first, first + STRETCH - 1)
        return [self._row(seq, first + n) for n, (seq, _) in enumerate(found)]

    def locate(self, ref: str) -> Json:
        """A ref's commit, and a branch that has it. `#N` is the commit with the sequence number N."""
        commit = self._graph.get(int(ref[1:])) if ref.startswith("#") else self._store.commit(ref)
        named = ref.partition("@")[0]
        later = [each for each in self._store.refs.all() if each.head >= commit.seq]
        later.sort(key=lambda each: (each.name != named, each.start >= commit.seq, -each.start))
        for branch in later:
            if self._graph.line(branch.head, commit.index, commit.index)[:1] == [(commit.seq, commit.id)]:
                return {"branch": branch.name, "seq": commit.seq, "step": commit.index}
        return {"branch": None, "seq": commit.seq, "step": commit.index, "id": commit.id}

    def marks(self, head: int) -> list[Json]:
        """The findings, actions and scores that the meta-agent at `head` recorded, each for a commit or a branch."""
        runs = (
            value
            for name, value in self._graph.annotations(head).items()
            if name.startswith("run.") and value
        )
        scores = [
            {"branch": run.get("branch"), "score": run.get("score")} for run in runs if isinstance(run, dict)
        ]
        return [*self._marks(head), *scores]

    def _load_marks(self, head: int) -> list[Json]:
        found: list[Json] = []
        waiting: dict[str, Json] = {}  # By worker, the action that will mark its next branch.
        for commit in self._graph.log(head, kinds="tool.intent"):
            match commit.event:
                case events.ToolIntent(name="started", args={"worker": str(worker), "branch": str(branch)}):
                    if worker in waiting:
                        found.append({"branch": branch, **waiting.pop(worker)})
                case events.ToolIntent(
                    name="found", args={"finding": {"commit": id, "kind": kind} as finding}
                ):
                    what = ", ".join(finding.get("paths") or finding.get("tests") or ()) or finding.get(
                        "detail", ""
                    )
                    found.append(
                        {"id": id, "label": str(kind), "text": line(f"{kind}: {what}"), "wrong": True}
                    )
                case events.ToolIntent(
                    name="acted", args={"action": {"worker": str(worker), "kind": kind} as action}
                ):
                    if kind != "inject":  # An injected note shows as the worker's own commit.
                        waiting[worker] = {
                            "label": str(kind),
                            "text": line(f"{kind}: {action.get('reason')}"),
                        }
        return found

    def search(self, text: str, before: int = 1 << 62) -> Json:
        """The newest commits whose events hold the text. If time runs out first, `next` is where to go on from."""
        wanted, deadline = text.casefold(), time.monotonic() + _SEARCH_SECONDS
        found: list[Json] = []
        wanted_as_json = codec.encode(text)[1:-1].decode().casefold()
        query = "SELECT seq, commit_id FROM executions WHERE seq < ? ORDER BY seq DESC LIMIT ?"
        while page := self._graph.database.rows(query, (before, _SEARCH_PAGE)):
            for before, key in page:
                try:
                    body = self._graph.objects.get(key).decode(errors="replace").casefold()
                    if wanted_as_json in body[body.find('"event":') :] or key.hex().startswith(wanted):
                        rows = matches(self._graph.get(before), wanted)
                        found += [{**row, **self.locate(f"#{before}")} for row in rows]
                except StoreCorrupt:
                    continue
                if len(found) == _MATCHES or time.monotonic() > deadline:
                    return {"rows": found, "next": before}
        return {"rows": found, "next": None}


def _texts(value: object) -> list[str]:
    if isinstance(value, dict):
        return [text for key, each in value.items() if key not in ("raw", "at") for text in _texts(each)]
    return [text for each in value for text in _texts(each)] if isinstance(value, list) else [str(value)]


def matches(commit: Commit, wanted: str) -> list[Json]:
    if len(wanted) >= 4 and commit.id.startswith(wanted):
        return [row_of(commit)]
    for text in _texts(codec.decode(codec.encode(commit.event))):
        if (at := text.casefold().find(wanted)) >= 0:
            return [{**row_of(commit), "text": line(text[max(at - 30, 0) : at + _LINE])}]
    return []
