"""A log as people think of it: a row for each turn, with subagents nested, and one for each other thing done.

Each commit is in exactly one row. Grouping reads only the events, and what a row says is worked out when asked.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal

from shepherd.trace import events
from shepherd.trace.commits import Commit
from shepherd.trace.events import Intent, ModelIntent, Outcome, TaskEnd, WrapIntent
from shepherd.trace.position import Position
from shepherd.trace.turns import asks_aside, own_calls, replies_to

_HARNESS_TEXT = re.compile(
    r"<([a-z]+[_-][a-z_-]+)>.*?</\1>|\A# AGENTS\.md instructions.*|\AMessage Type: (?!NEW_TASK)[A-Z_]+\n.*",
    re.DOTALL,
)
"""What Claude Code and Codex put into the user's messages, such as <system-reminder> or a subagent's report."""
_SPAWNING_TOOL = re.compile(r"^task$|agent$", re.IGNORECASE)
_MINOR_EVENTS = (events.Observed, events.Restarted, events.Refused, events.Typed)


@dataclass(eq=False)
class Row:
    kind: Literal["turn", "prompt", "other"]
    """A turn is a model call with its effects, and a prompt is the request in which a wrapped agent was told one."""
    commits: list[Commit] = field(default_factory=list)
    number: int | None = None
    """The N of BRANCH@tN. A subagent's turn has none, and nor has a call without a reply."""
    depth: int = 0
    call: Commit | None = None
    """A turn's request."""
    changes: list[tuple[Commit, Commit]] = field(default_factory=list)
    """The commits in which its work changed files, each after its parent."""
    subagents: list[list[Row]] = field(default_factory=list)
    scope_name: str = ""
    """For a meta-agent's operation on a fork of its own, that fork's branch."""

    def with_subagents(self) -> Iterator[Row]:
        yield self
        for row in (row for subagent in self.subagents for row in subagent):
            yield from row.with_subagents()


def typed_text(request: ModelIntent) -> str:
    """What a wrapped agent's user, or a subagent's parent, has just said in a request. Notes have their own rows."""
    own = request.messages[: len(request.messages) - request.notes]
    fresh = own[max((n + 1 for n, message in enumerate(own) if message.role == "assistant"), default=0) :]
    texts = (_HARNESS_TEXT.sub("", each.content).strip() for each in fresh if each.role == "user")
    return next((text for text in reversed(list(texts)) if text), "")


class _Grouping:
    """Of a stretch of log in which no task is cut off by a detach."""

    def __init__(self, log: Sequence[Commit], *, numbered: bool) -> None:
        own = own_calls(all_events := [commit.event for commit in log])
        answered = replies_to(own, all_events) if numbered else {}
        self._own = {log[place].seq for place in own}
        self._numbers = {log[place].seq: number for number, place in enumerate(answered, 1)}
        self.rows: list[Row] = []
        self._wrapped: set[str] = set()
        self._by_position: dict[str, Row] = {}
        self._acting: dict[str, Row] = {}
        """By task, or by a wrapped agent's exchange, the turn whose effects come next."""
        self._conversations: dict[str, list[Row]] = {}
        """By the position of a subagent's call, that subagent's rows."""
        self._forks: dict[str, str] = {}
        """By its handle, the branch of each fork that a task made."""
        self._spawns: list[tuple[Row, str]] = []
        """A wrapped agent's calls for subagents that have yet to start, each with its turn and its prompt."""
        self._turn: Row | None = None
        self._last: Row | None = None

    def add(self, parent: Commit | None, commit: Commit) -> None:
        event = commit.event
        writer = None
        if isinstance(event, ModelIntent):  # A wrapped agent's files are read when its next call arrives.
            writer = self._by_position.get(event.after) or self._turn
        elif isinstance(event, events.WrapOutcome | events.Aborted) and "snapshot" in commit.info:
            writer = self._turn
        self._last = row = self._row_for(commit)
        row.commits.append(commit)
        if isinstance(event, Intent):
            self._by_position.setdefault(event.at, row)
        if isinstance(event, WrapIntent):
            self._wrapped.add(event.at)
        elif isinstance(event, events.ScopeIntent):
            row.scope_name = row.scope_name or self._forks.get(event.scope, "")
        elif isinstance(event, events.ScopeOutcome) and "branch" in commit.info:
            self._forks[event.at] = commit.info["branch"]
        elif isinstance(event, events.ToolIntent) and _SPAWNING_TOOL.search(event.name):
            self._spawns.append((row, str(event.args.get("prompt", "")).strip()))
        if parent is not None and parent.tree != commit.tree:
            (writer or row).changes.append((parent, commit))

    def _new(self, row: Row, among: list[Row] | None = None) -> Row:
        (self.rows if among is None else among).append(row)
        return row

    def _row_for(self, commit: Commit) -> Row:
        event, at = commit.event, Position(commit.event.at)
        if isinstance(event, ModelIntent):
            return self._for_call(commit, event, at)
        if isinstance(event, TaskEnd) and self._last and self._last.commits[-1].event.kind == "wrap.outcome":
            return self._last
        if isinstance(event, events.WrapOutcome) or (isinstance(event, TaskEnd) and at.is_root):
            return self._new(Row("other"))
        if isinstance(event, Outcome | events.Intercepted) and at in self._by_position:
            return self._by_position[at]
        if isinstance(event, WrapIntent) and at.task in self._by_position:
            return self._by_position[at.task]
        if isinstance(event, Intent):
            return self._turn_around(at) or self._new(Row("other"))
        is_own_merge = (
            isinstance(event, events.Merge)
            and self._last
            and self._last.commits[-1].seq == commit.info.get("origin")
        )
        if self._last and (is_own_merge or isinstance(event, _MINOR_EVENTS)):
            return self._last
        return self._new(Row("other"))

    def _turn_around(self, at: Position) -> Row | None:
        """The turn that is acting in this effect's task, or in the nearest task around it."""
        while at := at.task:
            if at in self._acting:
                return self._acting[at]
        return None

    def _spawner(self, request: ModelIntent) -> Row | None:
        """The turn that asked for a wrapped agent's new subagent: by its prompt, or else the earliest to wait."""
        if not self._spawns:
            return self._turn
        text = typed_text(request)
        spawn = next((each for each in self._spawns if each[1] and each[1] in text), self._spawns[0])
        self._spawns.remove(spawn)
        return spawn[0]

    def _for_call(self, commit: Commit, request: ModelIntent, at: Position) -> Row:
        is_wrapped = at.parent.parent in self._wrapped
        if commit.seq in self._own:
            among, depth = self.rows, 0
        elif request.after in self._conversations:
            among = self._conversations[at] = self._conversations[request.after]
            depth = among[0].depth
        elif is_wrapped and (not request.tools or asks_aside(request)) and self._last:
            return self._last  # It asks for a title or the like, and the agent's user never saw it.
        elif parent := self._spawner(request) if is_wrapped else self._turn_around(at) or self._turn:
            among, depth = self._conversations.setdefault(at, []), parent.depth + 1
            parent.subagents.append(among)
        else:
            among, depth = self.rows, 0
        has_prompt = (is_wrapped or (depth and not request.after)) and typed_text(request)
        prompt = self._new(Row("prompt", depth=depth), among) if has_prompt else None
        turn = self._new(Row("turn", number=self._numbers.get(commit.seq), depth=depth, call=commit), among)
        self._by_position[at] = self._acting[at.task] = turn
        if not depth:
            self._turn = turn
        return prompt or turn


def rows_of(log: Sequence[Commit]) -> list[Row]:
    """In the order of their first commits, except that a subagent's rows follow the turn that started it."""
    starts = [place for place, commit in enumerate(log) if isinstance(commit.event, events.Detached)]
    rows: list[Row] = []
    for start, end in pairwise([0, *starts, len(log)]):
        grouping = _Grouping(log[start:end], numbered=end == len(log))
        for place in range(start, end):
            grouping.add(log[place - 1] if place else None, log[place])
        rows += (row for top in grouping.rows for row in top.with_subagents() if row.commits)
    return rows


def reply_of(row: Row) -> Commit | None:
    """The latest outcome of a turn's request."""
    at = row.call.event.at if row.call else None
    return next((c for c in reversed(row.commits) if isinstance(c.event, Outcome) and c.event.at == at), None)
