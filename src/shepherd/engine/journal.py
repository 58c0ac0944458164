"""Reading a log as effects: each intent with its interceptors' decisions and its outcome."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from shepherd.trace.commits import Commit
from shepherd.trace.events import (
    Aborted,
    Event,
    Intent,
    Intercepted,
    Observed,
    Outcome,
    TaskEnd,
    ToolIntent,
    ToolOutcome,
    WrapIntent,
    WrapOutcome,
)
from shepherd.trace.position import Position


@dataclass(eq=False, slots=True)
class Entry:
    """One recorded effect or observation."""

    request: Commit
    decision: Commit | None = None
    outcome: Commit | None = None

    @property
    def decided(self) -> Intercepted | None:
        event = self.decision and self.decision.event
        return event if isinstance(event, Intercepted) else None

    @property
    def performed(self) -> Event:
        """The intent, after any rewrite."""
        return (self.decided and self.decided.rewritten) or self.request.event


def entries(log: Iterable[Commit]) -> dict[str, Entry]:
    """By position, in the order of their requests. Of two outcomes, the later counts."""
    found: dict[str, Entry] = {}
    for commit in log:
        event = commit.event
        if isinstance(event, Intent | Observed):
            found[event.at] = Entry(commit)
        elif isinstance(event, Intercepted) and event.at in found:
            found[event.at].decision = commit
        elif isinstance(event, Outcome) and event.at in found:
            found[event.at].outcome = commit
    return found


def is_cancellation(event: Event) -> bool:
    return isinstance(event, Aborted) and event.error is None


def _is_failure(event: Event) -> bool:
    if isinstance(event, WrapOutcome):
        return event.exit_code != 0
    return isinstance(event, Aborted) or (isinstance(event, TaskEnd) and event.error is not None)


@dataclass
class Journal:
    """What one run's body will meet again. An empty one is that of a new run."""

    commits: list[Commit] = field(default_factory=list)
    script: list[Commit | str] = field(default_factory=list)
    """The body's requests, outcomes and wakes, in the order in which they happened."""
    entries: dict[str, Entry] = field(default_factory=dict)
    in_tools: dict[str, Entry] = field(default_factory=dict)
    """The effects inside tools that did not finish, which have no place in that order."""
    last_wakes: Sequence[str] = ()
    """The wakes after the script, in a log that lacks only the task's end."""

    @classmethod
    def read(cls, log: Sequence[Commit], start: Commit, *, retry: bool, follow_up: bool = False) -> Journal:
        """The run that began with `start`.

        A task that failed and was resumed went on from just before the failure, so that failure is left out; with
        `retry`, a final one is too. An agent that was given a follow-up went on from just before its result, and with
        `follow_up` it is to do so now. Also left out is what happened inside a tool that has finished, as it will
        not run again, and inside a wrapped agent, which follows its own record.
        """
        root = start.event.at
        own = [commit for commit in log[start.index :] if Position(commit.event.at).is_under(root)]
        kept: list[Commit] = []
        for commit in own:
            event, is_last = commit.event, commit is own[-1]
            if _is_failure(event):
                goes_on = retry or not is_last
            else:
                goes_on = isinstance(event, TaskEnd) and (follow_up or not is_last)
            if event.at == root and goes_on:
                while kept and _is_failure(kept[-1].event):
                    kept.pop()
            else:
                kept.append(commit)
        journal, every = cls(), entries(kept)
        opaque = {
            at: each for at, each in every.items() if isinstance(each.request.event, ToolIntent | WrapIntent)
        }
        for commit in kept:
            journal.script += commit.info.get("wakes", ())
            event, entry = commit.event, every.get(commit.event.at)
            if entry is None or (isinstance(event, Outcome) and entry.outcome is not commit):
                continue  # It arrived, but the body cancelled the effect before it was delivered.
            if not (outer := _enclosing(opaque, event.at)):
                journal.commits.append(commit)
                journal.entries[event.at] = entry
                if not isinstance(event, Intercepted):
                    journal.script.append(commit)
            elif all(isinstance(each.request.event, ToolIntent) and not each.outcome for each in outer):
                journal.in_tools[event.at] = entry
        return journal

    def lead_to(self, successor: Commit | None) -> None:
        """A wake is stored with the next commit, so a fork just before the end finds its last ones in that end."""
        if successor and isinstance(successor.event, TaskEnd) and successor.event.at == self.start.event.at:
            self.last_wakes = successor.info.get("wakes", ())

    @property
    def start(self) -> Commit:
        return self.commits[0]

    @property
    def is_finished(self) -> bool:
        return bool(self.commits) and self.entries[self.start.event.at].outcome is not None

    def tools_called_after(self, seq: int) -> set[str]:
        """The tools whose recorded calls had no outcome before this execution."""
        answered = {c.event.at for c in self.commits if isinstance(c.event, ToolOutcome) and c.seq < seq}
        events = (commit.event for commit in self.commits)
        return {each.name for each in events if isinstance(each, ToolIntent) and each.at not in answered}


def _enclosing(opaque: dict[str, Entry], position: str) -> list[Entry]:
    found = []
    while opaque and (position := Position(position).parent):
        if position in opaque:
            found.append(opaque[position])
    return found
