"""Committing a wrapped agent's effects, and keeping track of those that have no outcome yet."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from shepherd.engine import failures
from shepherd.engine.journal import Entry
from shepherd.engine.run import AnIntent, Step
from shepherd.runtime.wrapped.exchange import Exchange
from shepherd.trace import events
from shepherd.trace.commits import State
from shepherd.trace.events import ToolIntent, Typed, WrapIntent
from shepherd.trace.info import Info


class Effects:
    """An effect's position is that of the wrap intent, then its exchange's number, then its own."""

    def __init__(self, wrap: Step[WrapIntent]) -> None:
        self._wrap = wrap
        self.open: dict[Step[Any], str] = {}
        """The effects without an outcome, and for a tool call its id."""
        self._attached: tuple[State | None, Info] = None, {}

    def attach(self, state: State | None, info: Info) -> None:
        """Have the next commit, whichever it is, hold this state and info."""
        self._attached = state, info

    def _take_attached(self) -> tuple[State | None, Info]:
        attached, self._attached = self._attached, (None, {})
        return attached

    def begin(self, exchange: Exchange, intent: AnIntent) -> Step[AnIntent]:
        position = f"{self._wrap.at}.{exchange.number}.{exchange.effects}"
        exchange.effects += 1
        return self._wrap.run.begin(self._wrap.context, intent.replace(at=position), *self._take_attached())

    def resumed(self, entry: Entry) -> Step[Any]:
        step = Step[Any](self._wrap.context, entry, resumed=True)
        step.ended = entry.outcome
        return step

    def record_input(self, exchange: Exchange, typed: Typed) -> None:
        self._wrap.run.commit(
            typed.replace(at=f"{self._wrap.at}.{exchange.number}.in"), *self._take_attached()
        )

    def record_results(self, exchange: Exchange) -> None:
        """Finish the tool calls whose results the request reports."""
        results = {each.tool_call_id: each for each in exchange.fresh if each.role == "tool"}
        # Some servers give the same ids in each conversation, so the calls of this one come first.
        own = f"{self._wrap.at}.{exchange.base and exchange.base.number}."
        for step, id in sorted(self.open.items(), key=lambda each: not each[0].at.startswith(own)):
            if isinstance(step.intent, ToolIntent) and (result := results.pop(id, None)):
                error = failures.describe(RuntimeError(result.content)) if result.is_error else None
                self._finish(step, events.ToolOutcome(None if error else result.content, error=error))

    def abort(self, *, but: Collection[str]) -> None:
        """Give up the open effects, except for the tool calls with these ids."""
        for step, id in list(self.open.items()):
            if id not in but:
                self._finish(step, events.Aborted())

    def conclude(self, outcome: events.WrapOutcome, state: State | None, replies: int) -> None:
        """The agent has ended. If it failed, the calls that are open stay so, to be made again on resuming."""
        self.attach(state, {"snapshot": True} if state else {})
        for step in () if outcome.exit_code else list(self.open):
            self._finish(
                step, events.ToolOutcome() if isinstance(step.intent, ToolIntent) else events.Aborted()
            )
        state, info = self._take_attached()
        self._wrap.finish(outcome, state, {**info, "replies": replies})

    def _finish(self, step: Step[Any], outcome: events.Outcome) -> None:
        step.finish(outcome, *self._take_attached())
        del self.open[step]
