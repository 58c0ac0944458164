"""Making the requests of an agent that was started from its session file go on from the recorded conversation.

Such a file lacks its last lines, and the agent adds a prompt and remarks of its own. So its first request is
compared with the recorded one, and wherever it later repeats an item that differed, the recorded items stand in.
"""

from __future__ import annotations

from collections.abc import Sequence
from difflib import SequenceMatcher

from shepherd.models.dialects.base import FIELD, fingerprint, marked_like, unmarked
from shepherd.models.wire import Json
from shepherd.runtime.wrapped.exchange import numbered
from shepherd.runtime.wrapped.gateway import Call

Splice = dict[str, list[Json]]
"""By the name of one of the agent's items, the items that take its place."""


def _names(call: Call) -> list[str]:
    return [f"{key.hex()}.{count}" for key, count in numbered(call.keys)]


def between(call: Call, wanted: Sequence[Json]) -> Splice:
    """The splice that turns the call's items into those wanted."""
    names = _names(call)
    found: Splice = {}
    matcher = SequenceMatcher(None, call.keys, list(map(fingerprint, wanted)), autojunk=False)
    for change, start, end, wanted_start, wanted_end in matcher.get_opcodes():
        missing = list(wanted[wanted_start:wanted_end])
        if change == "insert" and start:
            found[names[start - 1]] = [wanted[wanted_start - 1], *missing]
        elif change == "insert":
            found[names[0]] = [*missing, wanted[wanted_end]]
        elif change != "equal":
            for name in names[start : end - 1]:
                found[name], missing = missing[:1], missing[1:]
            found[names[end - 1]] = missing
    return found


def apply(splice: Splice, call: Call) -> None:
    """The agent's cache markers are kept, as a provider takes only a few."""
    items: list[Json] = []
    for name, own in zip(_names(call), call.items, strict=True):
        if name not in splice:
            items.append(own)
            continue
        items += [each if FIELD in each else unmarked(each) for each in splice[name]]
        if items and FIELD not in items[-1] and unmarked(own) != own:
            items[-1] = marked_like(items[-1], own)
    call.replace_items(items)
