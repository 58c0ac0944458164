"""A log as an agent's turns: each is one reply of the model, and what was done about it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from shepherd.trace.commits import Commit
from shepherd.trace.events import (
    Detached,
    Event,
    Intent,
    ModelIntent,
    ModelOutcome,
    Outcome,
    TaskEnd,
    WrapIntent,
)
from shepherd.trace.messages import Message
from shepherd.trace.position import Position

if TYPE_CHECKING:
    from shepherd.trace.merging.diff import Diff

ASIDE_PROMPTS = (
    "[SUGGESTION MODE",
    "CRITICAL: Respond with TEXT ONLY",
    "Generate a concise, single-line task title",
)
"""How the prompts begin with which Claude Code and Codex ask for the next prompt, a summary or a title."""


@dataclass(frozen=True)
class Turn:
    """One reply of the model and its effects. Get turns from `Scope.turns` or `Scope.step`."""

    number: int
    """The first is 1."""
    before: Commit
    """Where to fork to have the model answer again."""
    after: Commit
    """Where to fork to go on from this turn."""
    message: Message
    results: list[Outcome] = field(default_factory=list)
    """The outcomes of the commands, file operations, tools and subtasks that followed the reply."""
    done: bool = False
    """Whether the task ended with this turn."""

    @property
    def diff(self) -> Diff:
        """What the turn changed in the project."""
        return self.after.diff(self.before)


def asks_aside(request: ModelIntent) -> bool:
    """Whether a wrapped agent's call is known to be on the side, though it may offer tools or go on from a turn."""
    return any(
        each.role == "user" and each.content.startswith(ASIDE_PROMPTS) for each in request.messages[-2:]
    )


def own_calls(events: Sequence[Event]) -> list[int]:
    """The places of the agent's own model calls, answered or not.

    That leaves out the calls made inside its tools and subagents, and those of a wrapped agent that offer no tools
    though others do, such as one for a title. A fork that a task made of its own scope starts afresh.
    """
    wrapped = {event.at for event in events if isinstance(event, WrapIntent)}
    offering_tools = [event for event in events if isinstance(event, ModelIntent) and event.tools]
    with_tools = {Position(call.at).parent.parent for call in offering_tools}
    with_main_agent = {Position(call.at).parent.parent for call in offering_tools if not call.subagent}
    places: list[int] = []
    own: set[str] = set()
    acting, under_way = "", set[str]()
    """The task that is running the tool calls of the latest own reply, and those that have not ended."""
    for place, event in enumerate(events):
        at = Position(event.at)
        if isinstance(event, Detached):
            places.clear()
        elif isinstance(event, ModelIntent):
            if at.parent.parent in wrapped and asks_aside(event):
                continue
            if event.subagent and at.parent.parent in with_main_agent:  # A review may be all a subagent's.
                continue
            is_aside = at.parent.parent in wrapped & with_tools and not event.tools
            if event.after in own if event.after else not (under_way or is_aside):
                places.append(place)
                own.add(at)
                acting, under_way = "", set()
        elif isinstance(event, ModelOutcome) and at in own:
            acting = at.task if event.message.tool_calls else ""
        elif isinstance(event, Intent) and acting and at.task == acting:
            under_way.add(at)
        elif isinstance(event, Intent) and at.is_root:
            acting, under_way = "", set()
        elif isinstance(event, Outcome):
            under_way.discard(at)
    return places


def replies_to(calls: Sequence[int], events: Sequence[Event]) -> dict[int, int]:
    """The place of the reply to each call that makes a turn. A summary of the conversation makes none."""
    answered = {
        event.at: place
        for place, event in enumerate(events)
        if isinstance(event, ModelOutcome) and not event.error
    }
    return {
        place: answered[events[place].at]
        for place in calls
        if events[place].at in answered and not getattr(events[place], "compaction", None)
    }


def before_call(log: Sequence[Commit], place: int) -> Commit:
    """A wrapped agent's files are read when its call arrives, and may be recorded with the call itself."""
    return log[place if "snapshot" in log[place].info else place - 1]


def turns_of(log: Sequence[Commit]) -> list[Turn]:
    events = [commit.event for commit in log]
    places, turns = own_calls(events), list[Turn]()
    replies = replies_to(places, events)
    for place, following in zip(places, [*places[1:], None], strict=False):
        if (answered := replies.get(place)) is None:
            continue
        at, reply = Position(events[place].at), events[answered]
        assert isinstance(reply, ModelOutcome)
        end = len(log) if following is None else before_call(log, following).index - log[0].index + 1
        rest = [
            each
            for each in log[answered : max(end, answered + 1)]
            if Position(each.event.at).is_under(at.root)
        ]
        results: list[Outcome] = [
            event
            for commit in rest[1:]
            if isinstance(event := commit.event, Outcome)
            and not isinstance(event, ModelOutcome)
            and Position(event.at).task == at.task
        ]
        is_done = isinstance(rest[-1].event, TaskEnd) and rest[-1].event.at == at.root
        turns.append(Turn(len(turns) + 1, before_call(log, place), rest[-1], reply.message, results, is_done))
    return turns
