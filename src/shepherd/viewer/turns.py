"""A branch's rows: its turns, and what else was done on it. See `presentation.rows`."""

from __future__ import annotations

import threading
from collections import OrderedDict
from typing import NamedTuple

from shepherd.errors import StoreCorrupt
from shepherd.presentation.overview import usage_data
from shepherd.presentation.row_summary import Effect, summarise
from shepherd.presentation.rows import Row, reply_of, rows_of
from shepherd.trace import events
from shepherd.trace.commits import Commit, Graph
from shepherd.trace.turns import before_call
from shepherd.viewer.details import clipped, diff_data, texts_of
from shepherd.viewer.outline import STRETCH, Json, Outline, line

_KEPT_LOGS, _EFFECTS, _NAMED_FILES, _OUTPUT = 6, 100, 5, 4000


class Grouped(NamedTuple):
    log: list[Commit]
    rows: list[Row]


class Logs:
    """The logs that were last looked at. Of one that has grown, only the new commits are read."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._kept: OrderedDict[int, Grouped] = OrderedDict()
        self._lock = threading.Lock()

    def get(self, head: int) -> Grouped:
        with self._lock:
            if head not in self._kept:
                log = self._read(head)
                self._kept[head] = Grouped(log, rows_of(log))
                if len(self._kept) > _KEPT_LOGS:
                    self._kept.popitem(last=False)
            self._kept.move_to_end(head)
            return self._kept[head]

    def _read(self, head: int) -> list[Commit]:
        depth = self._graph.depth(head)
        for known, _ in reversed(self._kept.values()):
            if depth < len(known) and known[depth].seq == head:
                return known[: depth + 1]
            if depth >= len(known) and self._graph.ancestor(head, len(known) - 1).seq == known[-1].seq:
                return known + self._graph.log(head, len(known))
        return self._graph.log(head)


def _shown_step(row: Row) -> int:
    """The step that stands for a row: a turn's last, or else the outcome of what was done."""
    if row.kind == "turn":
        return row.commits[-1].index
    outcomes = [each for each in row.commits if isinstance(each.event, events.Outcome)]
    return (outcomes[-1] if outcomes else row.commits[0]).index


def _effect_data(effect: Effect) -> Json:
    texts = texts_of(effect.outcome.event) if effect.outcome else []
    output = "\n".join(text.rstrip() for title, text in texts if title != "Status")
    if exit_code := getattr(effect.outcome and effect.outcome.event, "exit_code", 0):
        output = f"{output}\n(exit {exit_code})".lstrip()
    return {
        "text": clipped(effect.asked, _OUTPUT),
        "output": clipped(output, _OUTPUT),
        "step": effect.outcome and effect.outcome.index,
        "wrong": effect.went_wrong,
    }


class Turns:
    def __init__(self, graph: Graph, logs: Logs, outline: Outline) -> None:
        self._graph, self._logs, self._outline = graph, logs, outline

    def layout(self, head: int) -> list[Json]:
        """The steps of each row. In a log that is damaged, each step is a row."""
        try:
            rows = self._logs.get(head).rows
        except StoreCorrupt:
            return [{"steps": [step], "step": step} for step in range(self._graph.depth(head) + 1)]
        return [
            {
                "steps": [commit.index for commit in row.commits],
                "step": _shown_step(row),
                **({"turn": row.number} if row.kind != "other" else {}),
            }
            for row in rows
        ]

    def rows(self, head: int, stretch: int) -> list[Json]:
        """One stretch of the rows, each in a few words."""
        try:
            rows = self._logs.get(head).rows[stretch * STRETCH : (stretch + 1) * STRETCH]
            return [self._brief(row) for row in rows]
        except StoreCorrupt:
            return [
                {**each, "label": "", "said": each["text"]} for each in self._outline.steps(head, stretch)
            ]

    def _brief(self, row: Row) -> Json:
        story = summarise(row)
        more = len(story.changed) - _NAMED_FILES
        return {
            "label": story.label,
            "kind": "model" if row.kind == "turn" else row.commits[0].event.kind,
            "seq": row.commits[-1].seq,
            "depth": row.depth,
            "said": line(story.said),
            "did": line("; ".join(str(effect)[:400] for effect in story.effects[:_EFFECTS])),
            "changed": ", ".join(story.changed[:_NAMED_FILES]) + (f" and {more} more" if more > 0 else ""),
            "wrong": story.went_wrong,
        }

    def row(self, head: int, place: int) -> Json:
        """A turn or a prompt in full. `before` is the commit to fork at to have the model answer again."""
        log, rows = self._logs.get(head)
        row = rows[place]
        story, reply = summarise(row), reply_of(row)
        before = row.call and before_call(log, row.call.index)
        return {
            "label": story.label,
            "kind": row.kind,
            "said": clipped(story.said),
            "effects": [_effect_data(effect) for effect in story.effects[:_EFFECTS]],
            "more": max(len(story.effects) - _EFFECTS, 0),
            "diff": diff_data(row.changes[-1][1].diff(row.changes[0][0])) if story.changed else None,
            "usage": usage_data(story.usage),
            "model": reply and reply.info.get("model"),
            "before": before and {"seq": before.seq, "step": before.index},
        }
