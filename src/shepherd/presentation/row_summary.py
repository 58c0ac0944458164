"""What a row says: what was said, done and changed in it. The text is not yet safe for a terminal."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from shepherd.presentation.overview import went_wrong
from shepherd.presentation.rows import Row, reply_of, typed_text
from shepherd.presentation.summary import call, summary
from shepherd.trace import events, history
from shepherd.trace.commits import Commit
from shepherd.trace.messages import Usage
from shepherd.trace.position import Position

_MAIN_ARGUMENTS = ("command", "cmd", "file_path", "path", "pattern", "description", "message", "input")
"""A call of a tool is told by the first of these arguments that it has."""
_CODEX_COMMAND = re.compile(r"""exec_command\(\{\s*"?cmd"?:\s*("(?:[^"\\]|\\.)*")""")
"""Codex runs its commands from JavaScript, and shows its user only the commands."""
_COMMIT_ID = re.compile(r"\b([0-9a-f]{10})[0-9a-f]{54}\b")


@dataclass(frozen=True)
class Effect:
    """An effect in a row, or what befell one, such as a refused connection. `outcome` is None until there is one."""

    intent: events.Event
    outcome: Commit | None

    @property
    def went_wrong(self) -> bool:
        return self.outcome is not None and went_wrong(self.outcome.event)

    @property
    def asked(self) -> str:
        return _asked(self.intent)

    def __str__(self) -> str:
        if self.outcome is not None and self.went_wrong:
            # A wrapped agent's tool says only that it failed, and the type of that error is Shepherd's own.
            return f"{self.asked} ({summary(self.outcome.event).removeprefix('RuntimeError: ')})"
        return self.asked


@dataclass(frozen=True)
class RowSummary:
    label: str
    """The turn's number, as in t3, or else a word for what the row is."""
    said: str
    effects: list[Effect]
    changed: list[str]
    usage: Usage
    went_wrong: bool


def short_ids(text: str) -> str:
    return _COMMIT_ID.sub(r"\1", text)


def _asked(intent: events.Event) -> str:
    if isinstance(intent, events.ToolIntent):
        given: Iterator[Any] = (intent.args.get(name) for name in _MAIN_ARGUMENTS)
        main = next((value for value in given if isinstance(value, str)), None)
        if main is None:
            return summary(intent)
        if commands := _CODEX_COMMAND.findall(main):
            return "; ".join("$ " + re.sub(r'\\(["\\])', r"\1", each[1:-1]) for each in commands)
        return (
            f"$ {main}"
            if intent.name in ("Bash", "bash", "shell", "exec_command")
            else f"{intent.name} {main}"
        )
    if isinstance(intent, events.ScopeIntent):
        if intent.op == "emit" and "command" in intent.args:
            return f"$ {intent.args['command']}"
        return short_ids(call(intent.op, intent.args))
    if isinstance(intent, events.ReadIntent | events.WriteIntent | events.EditIntent | events.SleepIntent):
        return f"{intent.kind.partition('.')[0]} {summary(intent)}"
    return summary(intent)


def _effects(row: Row) -> list[Effect]:
    """Its effects, without model calls, and without what a tool or subtask did within."""
    ended = {asked.commit.seq: (asked.event, seq) for seq, asked in history.intents(row.commits).items()}
    by_seq = {commit.seq: commit for commit in row.commits}
    effects: dict[str, Effect] = {}
    for commit in row.commits:
        event = commit.event
        if not isinstance(event, events.Intent) or isinstance(event, events.ModelIntent):
            continue
        if isinstance(event, events.WrapIntent) or Position(event.at).task not in effects:
            intent, seq = ended.get(commit.seq, (event, 0))
            effects[event.at] = Effect(intent, by_seq.get(seq))
    return list(effects.values())


def _opening(row: Row, effects: list[Effect]) -> tuple[str, str]:
    """The row's label, and what was said in it."""
    event = row.commits[0].event
    if row.kind == "prompt" and isinstance(event, events.ModelIntent):
        return "asked" if row.depth else "user", typed_text(event)
    if row.kind == "turn":
        reply = reply_of(row)
        label = f"t{row.number}" if row.number else "sub" if row.depth else "call"
        if reply is None:
            return label, "" if effects else "(no reply yet)"
        if isinstance(reply.event, events.ModelOutcome) and not reply.event.error:
            return label, reply.event.message.content
        return label, f"({summary(reply.event)})"
    if ends := [each.event for each in row.commits if isinstance(each.event, events.TaskEnd) and not effects]:
        result = ends[0].result if isinstance(ends[0].result, str) and not ends[0].error else summary(ends[0])
        drew_screen = isinstance(event, events.WrapOutcome) and "\x1b[" in result
        return "failed" if ends[0].error else "done", summary(event) if drew_screen else result
    label = "note" if isinstance(event, events.Injected) else event.kind.partition(".")[0]
    return label, row.scope_name and f"on {row.scope_name}" if effects else summary(event)


def summarise(row: Row) -> RowSummary:
    effects = _effects(row)
    if any(isinstance(each.intent, events.WrapIntent) for each in effects):
        effects = [each for each in effects if isinstance(each.intent, events.WrapIntent)]
    label, said = _opening(row, effects)
    for event in (commit.event for commit in row.commits):
        if isinstance(event, events.Restarted | events.Refused):
            effects.append(Effect(event, None))
    changed = (path for before, after in row.changes for path in after.diff(before).own_paths())
    usage = sum((commit.usage for commit in row.commits if "usage" in commit.info), Usage())
    is_wrong = any(went_wrong(commit.event) for commit in row.commits)
    return RowSummary(label, said, effects, list(dict.fromkeys(changed)), usage, is_wrong)
