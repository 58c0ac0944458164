"""Questions about a log: what was said, and which task is under way."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from shepherd.trace.commits import Commit
from shepherd.trace.events import (
    Detached,
    Event,
    Injected,
    Intent,
    Intercepted,
    ModelIntent,
    ModelOutcome,
    Outcome,
    TaskEnd,
    TaskStart,
)
from shepherd.trace.messages import Message, ToolSpec
from shepherd.trace.position import Position


def conversation(log: Sequence[Commit], at: str | None = None) -> tuple[list[Message], tuple[ToolSpec, ...]]:
    """The messages and tools of the model call at position `at` (by default the latest), with its reply."""
    parts: list[Sequence[Message]] = []
    for commit in reversed(log):
        event = commit.event
        if isinstance(event, Detached) and at is None:
            break
        if isinstance(event, Intercepted) and event.rewritten:
            event = event.rewritten
        if not isinstance(event, ModelIntent | ModelOutcome) or at not in (None, event.at):
            continue
        if isinstance(event, ModelOutcome):
            at = event.at
            parts.append([] if event.error else [event.message])
            continue
        parts.append(event.messages)
        if not (at := event.after):
            return [message for part in reversed(parts) for message in part], event.tools
    return [], ()


def tasks(log: Sequence[Commit]) -> list[tuple[Commit, TaskEnd | None]]:
    """The start of each top-level task that belongs to this branch, with its end if it has one."""
    found: dict[str, tuple[Commit, TaskEnd | None]] = {}
    for commit in log:
        event = commit.event
        root, is_root = Position(event.at).root, Position(event.at).is_root
        if isinstance(event, Detached):
            found.clear()
        elif isinstance(event, TaskStart) and is_root:
            found[root] = (commit, None)
        elif root in found:  # A failed task that was resumed is under way again.
            found[root] = (found[root][0], event if isinstance(event, TaskEnd) and is_root else None)
    return list(found.values())


class Asked(NamedTuple):
    """An intent's commit, and the intent as any interceptor rewrote it."""

    commit: Commit
    event: Event


def intents(log: Sequence[Commit]) -> dict[int, Asked]:
    """What each outcome answers, by the outcome's execution."""
    latest: dict[str, Asked] = {}
    found = {}
    for commit in log:
        event = commit.event
        if isinstance(event, Intent):
            latest[event.at] = Asked(commit, event)
        elif isinstance(event, Intercepted) and event.rewritten and event.at in latest:
            latest[event.at] = latest[event.at]._replace(event=event.rewritten)
        elif isinstance(event, Outcome) and event.at in latest:
            found[commit.seq] = latest[event.at]
    return found


def track_notes(notes: list[str], event: Event) -> None:
    """Keep `notes` to the injected texts that no model call has carried yet."""
    if isinstance(event, Detached):
        notes.clear()
    elif isinstance(event, Injected):
        notes.append(event.text)
    elif isinstance(event, ModelIntent):
        del notes[: event.notes]


class Divergence(NamedTuple):
    """The last commit that two logs share, and the first of each after it. Any of them may be missing."""

    shared: Commit | None
    ours: Commit | None
    theirs: Commit | None


def divergence(ours: Sequence[Commit], theirs: Sequence[Commit]) -> Divergence | None:
    left, right = after(ours, theirs), after(theirs, ours)
    if not left and not right:
        return None
    shared = len(ours) - len(left)
    return Divergence(
        ours[shared - 1] if shared else None, left[0] if left else None, right[0] if right else None
    )


def after(log: Sequence[Commit], other: Sequence[Commit]) -> list[Commit]:
    """The part of `log` from the first commit at which it differs from `other`."""
    pairs = zip(log, other, strict=False)
    return list(log[next((n for n, (one, two) in enumerate(pairs) if one != two), len(other)) :])
