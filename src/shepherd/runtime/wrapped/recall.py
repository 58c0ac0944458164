"""Working out from the record what the gateway knew of an exchange that the agent will not ask for again."""

from __future__ import annotations

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace

from shepherd.engine.journal import Entry
from shepherd.models.protocol import Reply
from shepherd.models.wire import Json
from shepherd.runtime.agent.actions import as_text
from shepherd.runtime.wrapped.exchange import Exchange
from shepherd.trace.commits import Commit
from shepherd.trace.events import Event, ModelIntent, ModelOutcome, ToolIntent
from shepherd.trace.messages import Message, ToolCall

_UNREPORTED = "[It ran, and its output was not kept.]"

_LOST = "[The session was restored while this ran. It may have done all, some or none of its work.]"


def tool_result(call: ToolCall, outcome: Event) -> Message:
    """What the model is told of a call whose result it does not get from the agent."""
    error, result = getattr(outcome, "error", None), getattr(outcome, "result", None)
    text = str(error) if error else _UNREPORTED if result is None else as_text(result)
    return Message("tool", text, tool_call_id=call.id, is_error=error is not None)


def as_delivered(exchange: Exchange, response: Json, intents: Sequence[tuple[Event, Event]]) -> Json:
    """The response with any arguments that an interceptor rewrote. `intents` are as asked, and as performed."""
    for number, (asked, performed) in enumerate(intents):
        if performed != asked and isinstance(performed, ToolIntent):
            response = deepcopy(response)
            exchange.dialect.set_arguments(response, number, performed.args)
    return response


def _response(exchange: Exchange, entry: Entry, outcome: Commit, event: ModelOutcome) -> Json:
    if "response" in outcome.info:
        return outcome.info["response"]
    reply = Reply(event.message, outcome.usage, event.stop)
    return exchange.dialect.response(reply, entry.request.id[:24], exchange.items, exchange.parameters)


def recall(exchange: Exchange) -> list[tuple[ToolCall, Entry]]:
    """Go through the exchange's recorded effects. Returns the tool calls of the reply that the agent got."""
    response: Json | None = None
    calls: tuple[ToolCall, ...] = ()
    tools: list[Entry] = []
    while exchange.recorded:
        entry = exchange.recorded.popleft()
        asked, performed = entry.request.event, entry.performed
        if not (isinstance(asked, ModelIntent) and isinstance(performed, ModelIntent)):
            tools.append(entry)
            continue
        if response is not None:
            outcomes = [each.outcome.event for each in tools if each.outcome]
            exchange.withhold(response, list(map(tool_result, calls, outcomes)))
        exchange.carry(asked, performed)
        response, calls, tools = None, (), []
        if entry.outcome and isinstance(event := entry.outcome.event, ModelOutcome) and not event.error:
            response, calls = _response(exchange, entry, entry.outcome, event), event.message.tool_calls
    if response is not None:
        intents = [(each.request.event, each.performed) for each in tools]
        exchange.response = as_delivered(exchange, response, intents)
    return list(zip(calls, tools, strict=False))


def is_at_work(exchange: Exchange) -> bool:
    """Whether the exchange offers tools, and the record ends before its reply or a tool call's result."""
    is_open = not exchange.recorded or any(entry.outcome is None for entry in exchange.recorded)
    return is_open and bool(exchange.dialect.tools(exchange.items))


def continued(exchange: Exchange, prompt: str) -> list[Json]:
    """The request that follows an answered one: with the results of the reply's tool calls, or else the prompt."""
    copy = replace(exchange, recorded=exchange.recorded.copy(), unheard=[], unsent=[])
    copy.upstream_items = [[item] for item in exchange.items]
    results = [
        tool_result(call, entry.outcome.event)
        if entry.outcome
        else Message("tool", _LOST, tool_call_id=call.id, is_error=True)
        for call, entry in recall(copy)
    ]
    said = exchange.dialect.said(copy.response) if copy.response else []
    return [*exchange.items, *said, *exchange.dialect.items(results or [Message("user", prompt)], said)]
