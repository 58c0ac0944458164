"""What the supervisor knows of a worker, from the commits of its attempts."""

from __future__ import annotations

import asyncio
import json
from collections import deque
from typing import Any, NamedTuple

import shepherd as sp
from shepherd.meta.supervisor.footprint import Footprint
from shepherd.meta.supervisor.records import Action, Finding, Status, WorkerSummary

_TASK_CHARACTERS, _CALLS, _CALL_CHARACTERS, _FILES = 350, 25, 100, 15
_ERRORS, _REPEATS, _LONGEST_CYCLE = 5, 4, 3


def clipped(text: str, length: int) -> str:
    line = " ".join(text[: length * 4].split())
    return line if len(line) <= length else line[: length - 1] + "…"


class _Call(NamedTuple):
    text: str
    failed: bool
    likeness: int
    """Equal for two calls that did the same, got the same, and left the same changes."""


def _described(intent: Any) -> str | None:
    match intent.kind:
        case "shell.intent":
            return f"$ {intent.command}"
        case "read.intent" | "write.intent" | "edit.intent":
            return f"{intent.kind.partition('.')[0]} {intent.path}"
        case "tool.intent":
            return f"{intent.name} {json.dumps(intent.args)}"
    return None


class Attempt:
    """One conversation of a worker, on a branch of its own. `head` is the last commit that has been taken in."""

    def __init__(self, worker: Worker, scope: sp.Scope, base: sp.Commit) -> None:
        self.worker = worker
        self.scope = scope
        self.branch = scope.name
        self.head = self.start = scope.head
        self.status: Status = "running"
        self.error: str | None = None
        self.footprint = Footprint(base, self.head)
        self.watching: asyncio.Task[None] | None = None
        self._idle, self._idle_at = 0.0, self.head.index
        self.note_pending = False
        """Whether a note has been sent that is not among the commits taken in yet. Until then, it is given time."""
        self._base = base
        self._asked: dict[str, Any] = {}
        self._calls: deque[_Call] = deque(maxlen=_CALLS)
        self._errors = self._since_loop = self._last_call = 0

    def take(self, commit: sp.Commit) -> bool:
        """Says whether the commit changed the project's own files."""
        before, patch, event = self.head, self.footprint.patch, commit.event
        self.head = commit
        if commit.tree != before.tree:
            self.footprint = Footprint(self._base, commit)
        if isinstance(event, sp.events.TaskStart) and not self.worker.purpose:
            given = " ".join(value for value in event.args.values() if isinstance(value, str))
            self.worker.purpose = clipped(given or self.worker.task.__doc__ or event.name, _TASK_CHARACTERS)
        elif isinstance(event, sp.events.Injected):
            self.note_pending, self._since_loop = False, 0
        elif _described(event):
            self._asked[event.at] = event
        elif isinstance(event, sp.events.Outcome) and (intent := self._asked.pop(event.at, None)):
            failed = event.error is not None or bool(getattr(event, "exit_code", 0))
            # A wrapped agent may write a log of its own at every step, so only the project counts for its calls.
            files = self.footprint.patch if intent.kind == "tool.intent" else commit.tree
            likeness = hash(repr((intent.replace(at=""), event.replace(at=""), files)))
            self._calls.append(_Call(clipped(_described(intent) or "", _CALL_CHARACTERS), failed, likeness))
            self._last_call = commit.index
            self._errors, self._since_loop = (self._errors + 1) * failed, self._since_loop + 1
        return self.footprint.patch != patch or (commit.tree != before.tree and "\nBinary files " in patch)

    def stalled(self, seconds: float, limit: float) -> Finding | None:
        """`seconds` have passed since the last look. Unlike the clock, they leave out the time spent killed."""
        index = self.scope.head.index
        self._idle, self._idle_at = self._idle + seconds if index == self._idle_at else 0, index
        if self._idle < limit:
            return None
        self._idle = 0
        return self.finding("stall", f"nothing has happened for {limit:g} s")

    def trouble(self) -> Finding | None:
        """A loop or a run of errors that the last commit has completed."""
        if self._last_call != self.head.index or self.note_pending:
            return None
        recent = [call.likeness for call in self._calls]
        for period in range(1, min(_LONGEST_CYCLE, self._since_loop // _REPEATS) + 1):
            if recent[-period * _REPEATS :] == recent[-period:] * _REPEATS:
                self._since_loop = self._errors = 0
                cycle = "; ".join(call.text for call in list(self._calls)[-period:])
                return self.finding("loop", f"{_REPEATS} times over, to the same effect: {cycle}")
        if self._errors and self._errors % _ERRORS == 0:
            return self.finding(
                "errors", f"{self._errors} calls in a row failed, the last: {self._calls[-1].text}"
            )
        return None

    def finding(self, kind: Any, detail: str, **more: Any) -> Finding:
        return Finding(kind, self.worker.name, self.head.index, self.head.id, detail, **more)

    def summary(self, now: float) -> WorkerSummary:
        worker, paths = self.worker, self.footprint.paths
        files = [clipped(path, _CALL_CHARACTERS) for path in paths[:_FILES]]
        action, when = worker.last_action or (None, now)
        return WorkerSummary(
            name=worker.name,
            task=worker.purpose,
            status=self.status,
            events=self.head.index - self.start.index,
            consecutive_errors=self._errors,
            changed_files=files + [f"and {len(paths) - _FILES} more"] * (len(paths) > _FILES),
            changed_lines=self.footprint.lines,
            recent_calls=[call.text + " (failed)" * call.failed for call in self._calls],
            follows=list(worker.follows),
            last_action=action.kind if action else None,
            seconds_since_action=round(now - when) if action else None,
        )


class Worker:
    attempt: Attempt

    def __init__(self, name: str, task: sp.Task) -> None:
        self.name = name
        self.task = task
        self.purpose = ""
        self.follows: list[str] = []
        self.abandoned: list[str] = []
        self.restarts = 0
        self.last_action: tuple[Action, float] | None = None
