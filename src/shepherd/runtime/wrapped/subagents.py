"""Telling the calls of subagents by the marks that Claude Code and Codex put on them."""

from __future__ import annotations

import json
from contextlib import suppress

from shepherd.models.wire import Json
from shepherd.runtime.wrapped.exchange import Exchange
from shepherd.runtime.wrapped.gateway import MALFORMED, Call


def codex_turn(request: Call | Exchange) -> Json:
    """What Codex says about a call beside the conversation. Any other agent's raises one of `MALFORMED`."""
    turn: Json = json.loads(request.parameters["client_metadata"]["x-codex-turn-metadata"])
    return turn


def is_from_subagent(request: Call | Exchange) -> bool:
    """A subagent in the background calls while its parent waits for the model, so the order of calls cannot tell."""
    with suppress(*MALFORMED):
        return bool(codex_turn(request)["thread_source"] == "subagent")
    with suppress(*MALFORMED):
        first = request.dialect.messages(request.items[:2])[0]
        return first.role == "system" and "cc_is_subagent=true" in first.content
    return False
