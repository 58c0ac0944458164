"""What the supervisor knows of a worker, from the commits of its attempts."""

from __future__ import annotations

import asyncio
import json
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

import shepherd as sp
from shepherd.meta.supervisor.footprint import Footprint
from shepherd.meta.supervisor.records import Action, Finding, Status, WorkerSummary

# The bounds on a worker's summary.
_TASK_CHARACTERS = 350
_CALLS = 25
_CALL_CHARACTERS = 100
_FILES = 15

_ERRORS = 5
"""This many failed calls in a row are a finding."""
_REPEATS = 4
_LONGEST_CYCLE = 3
"""A cycle of up to this many calls is a loop once it has come `_REPEATS` times."""


def clipped(text: str, length: int) -> str:
    line = " ".join(text[: length * 4].split())
    return line if len(line) <= length else line[: length - 1] + "…"


def own_texts(tasks: Mapping[str, sp.Task]) -> dict[str, str]:
    """What each task was given as text, less the lines that all were given, which tell nothing about it."""
    lines = {
        name: [
            line for value in task.arguments.values() if isinstance(value, str) for line in value.splitlines()
        ]
        for name, task in tasks.items()
    }
    shared = set.intersection(*map(set, lines.values()))
    own = {name: " ".join(line for line in given if line not in shared) for name, given in lines.items()}
    return {name: clipped(text, _TASK_CHARACTERS) for name, text in own.items()}


class _Call(NamedTuple):
    text: str
    failed: bool
    fingerprint: int
    """Two calls have the same fingerprint if they had the same intent and outcome, and left the same files."""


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
    """One conversation of a worker, on a branch of its own. `head` is the last commit that `take` has seen."""

    def __init__(self, worker: Worker, scope: sp.Scope, base: sp.Commit) -> None:
        self.worker = worker
        self.scope = scope
        self.branch = scope.name
        self.head = self.start = scope.head
        self.status: Status = "running"
        self.error: str | None = None
        self.footprint = Footprint(base, self.head)
        self.watching: asyncio.Task[None] | None = None
        self._idle_seconds, self._idle_index = 0.0, self.head.index
        self.note_pending = False
        """Whether a note has been sent that `take` has not seen yet. Until it has, no loop or errors are reported."""
        self._base = base
        self._open_intents: dict[str, Any] = {}
        self._calls: deque[_Call] = deque(maxlen=_CALLS)
        self._consecutive_errors = 0
        self._calls_since_reset = 0
        """The calls since the last note or reported loop. Only those can form a new loop."""
        self._last_call_index = 0

    def take(self, commit: sp.Commit) -> bool:
        """Update the attempt with its next commit. Returns whether that changed the project's own files."""
        before, patch, event = self.head, self.footprint.patch, commit.event
        self.head = commit
        if commit.tree != before.tree:
            self.footprint = Footprint(self._base, commit)
        if isinstance(event, sp.events.TaskStart) and not self.worker.purpose:
            given = " ".join(value for value in event.args.values() if isinstance(value, str))
            self.worker.purpose = clipped(given or self.worker.task.__doc__ or event.name, _TASK_CHARACTERS)
        elif isinstance(event, sp.events.Injected):
            self.note_pending, self._calls_since_reset = False, 0
        elif _described(event):
            self._open_intents[event.at] = event
        elif isinstance(event, sp.events.Outcome) and (intent := self._open_intents.pop(event.at, None)):
            failed = event.error is not None or bool(getattr(event, "exit_code", 0))
            # A wrapped agent may write a log of its own at every step, so only the project counts for its calls.
            files = self.footprint.patch if intent.kind == "tool.intent" else commit.tree
            fingerprint = hash(repr((intent.replace(at=""), event.replace(at=""), files)))
            self._calls.append(
                _Call(clipped(_described(intent) or "", _CALL_CHARACTERS), failed, fingerprint)
            )
            self._last_call_index = commit.index
            self._consecutive_errors = self._consecutive_errors + 1 if failed else 0
            self._calls_since_reset += 1
        # A patch does not show how a binary file changed, so with one, any new tree counts.
        return self.footprint.patch != patch or (commit.tree != before.tree and "\nBinary files " in patch)

    def stalled(self, seconds: float, limit: float) -> Finding | None:
        """Count `seconds` more of idleness, and report a stall at `limit`.

        Ticks are counted in place of clock time, so that the time between a crash and a resume is no stall.
        """
        index = self.scope.head.index
        self._idle_seconds = self._idle_seconds + seconds if index == self._idle_index else 0
        self._idle_index = index
        if self._idle_seconds < limit:
            return None
        self._idle_seconds = 0
        return self.finding("stall", f"nothing has happened for {limit:g} s")

    def trouble(self) -> Finding | None:
        """A loop or a run of errors that the last commit has completed."""
        if self._last_call_index != self.head.index or self.note_pending:
            return None
        recent = [call.fingerprint for call in self._calls]
        for period in range(1, min(_LONGEST_CYCLE, self._calls_since_reset // _REPEATS) + 1):
            if recent[-period * _REPEATS :] == recent[-period:] * _REPEATS:
                self._calls_since_reset = self._consecutive_errors = 0
                cycle = "; ".join(call.text for call in list(self._calls)[-period:])
                return self.finding("loop", f"{_REPEATS} times over, to the same effect: {cycle}")
        if self._consecutive_errors and self._consecutive_errors % _ERRORS == 0:
            return self.finding(
                "errors",
                f"{self._consecutive_errors} calls in a row failed, the last: {self._calls[-1].text}",
            )
        return None

    def finding(self, kind: Any, detail: str, **more: Any) -> Finding:
        return Finding(kind, self.worker.name, self.head.index, self.head.id, detail, **more)

    def summary(self, now: float) -> WorkerSummary:
        worker, paths = self.worker, self.footprint.paths
        files = [clipped(path, _CALL_CHARACTERS) for path in paths[:_FILES]]
        if len(paths) > _FILES:
            files.append(f"and {len(paths) - _FILES} more")
        action, when = worker.last_action or (None, now)
        return WorkerSummary(
            name=worker.name,
            task=worker.purpose,
            status=self.status,
            events=self.head.index - self.start.index,
            consecutive_errors=self._consecutive_errors,
            changed_files=files,
            changed_lines=self.footprint.lines,
            recent_calls=[f"{call.text} (failed)" if call.failed else call.text for call in self._calls],
            follows=list(worker.follows),
            last_action=action.kind if action else None,
            seconds_since_action=round(now - when) if action else None,
        )


class Worker:
    """A named task, its current attempt, and what is remembered from one attempt to the next."""

    attempt: Attempt

    def __init__(self, name: str, task: sp.Task) -> None:
        self.name = name
        self.task = task
        self.purpose = ""
        self.follows: list[str] = []
        self.abandoned: list[str] = []
        self.restarts = 0
        self.last_action: tuple[Action, float] | None = None
