"""A run as text, for a model to read."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence

import shepherd as sp

_CHARACTERS = 3000


def shortened(text: str, limit: int = _CHARACTERS) -> str:
    cut = len(text) - limit
    return text if cut <= 0 else f"{text[: limit // 2]}\n[{cut} characters left out]\n{text[-(limit // 2) :]}"


def model_calls(log: Sequence[sp.Commit]) -> list[sp.Commit]:
    """The intents of the model calls. Call N of a transcript is at index N - 1."""
    return [commit for commit in log if isinstance(commit.event, sp.events.ModelIntent)]


def restart_before(call: sp.Commit, turns: Sequence[sp.Turn]) -> sp.Commit | None:
    """Where to fork so that this model call is made again: before its turn, or the turn that it is part of."""
    return next((turn.before for turn in reversed(turns) if turn.before.index <= call.index), None)


def last_task(log: Sequence[sp.Commit]) -> list[sp.Commit]:
    """The log from the start of its last top-level task on. It is empty if no task ran."""
    starts = [n for n, c in enumerate(log) if c.event.kind == "task.start" and "." not in c.event.at]
    return list(log[starts[-1] :]) if starts else []


def _lines(log: Sequence[sp.Commit]) -> Iterator[str]:
    numbers: dict[str, int] = {}
    for event in (commit.event for commit in log):
        match event:
            case sp.events.Outcome() if event.error:
                yield f"[error] {event.error}"
            case sp.events.TaskStart() | sp.events.ToolIntent():
                yield f"[{event.kind} {event.name}] {json.dumps(event.args, ensure_ascii=False)}"
            case sp.events.TaskEnd() | sp.events.ToolOutcome():
                yield f"[result] {json.dumps(event.result, ensure_ascii=False)}"
            case sp.events.ModelIntent():
                numbers[event.at] = len(numbers) + 1
                yield f"== Call {numbers[event.at]} =="
                own = event.messages[len(event.messages) - event.notes :] if event.after else event.messages
                yield from (f"[{message.role}] {message.content}" for message in own)
            case sp.events.ModelOutcome(message=message):
                calls = (f"{call.name} {call.arguments}" for call in message.tool_calls)
                yield " ".join(filter(None, [f"[reply {numbers.get(event.at)}]", message.content, *calls]))
            case sp.events.ShellIntent():
                yield f"[command] {event.command}"
            case sp.events.ShellOutcome():
                yield f"[exit {event.exit_code}] {event.stdout}{event.stderr}".rstrip()


def transcript(log: Sequence[sp.Commit], limit: int = _CHARACTERS) -> str:
    """The log as text, with each entry cut to `limit` characters."""
    return "\n".join(shortened(line, limit) for line in _lines(log))
