"""A request of the agent's, from its first asking until it is answered, and what goes upstream for it.

The agent and the model can come to know different conversations: a note or a denied call is the model's alone,
and after a fork the model keeps the recorded tool output. So each of the agent's items has an upstream form,
which later requests inherit wherever they repeat the item.
"""

from __future__ import annotations

import operator
from collections import Counter, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from shepherd.engine.journal import Entry
from shepherd.models.dialects.base import FIELD, Dialect, fingerprint, marked_like
from shepherd.models.wire import Json
from shepherd.runtime.conversation import notes_of
from shepherd.trace.commits import Commit
from shepherd.trace.events import ModelIntent, ModelOutcome
from shepherd.trace.messages import Message

_REMEMBERED = 32
"""How many of the latest exchanges a request is compared with."""


@dataclass(eq=False)
class Exchange:
    number: int
    """-1 until its request is recorded."""
    dialect: Dialect
    items: list[Json]
    """The conversation, as the agent first sent it."""
    parameters: Json
    arrival: Commit | None = None
    """The commit that recorded the request."""
    recorded: deque[Entry] = field(default_factory=deque)
    """The effects that are yet to be gone through again."""
    effects: int = 0
    stored_keys: list[bytes] = field(default_factory=list)
    """The fingerprints of its items when it was recorded. They are the running agent's, which `items` may not be."""

    keys: list[tuple[bytes, int]] = field(default_factory=list)
    """For each item as the running agent sent it, its fingerprint and how many like it came before."""
    upstream_items: list[list[Json]] = field(default_factory=list)
    """For each of the agent's items, its upstream form: the items that the model gets in its place."""
    base: Exchange | None = None
    fresh: list[Message] = field(default_factory=list)
    """The messages that no earlier request had."""
    after: str = ""
    unsent: list[Message] = field(default_factory=list)
    """With `after`, what the next model intent holds."""
    unsent_from: tuple[int, int] = (0, 0)
    """Where the unsent messages begin: an item, and a place in its form."""
    sent_from: tuple[int, int] = (0, 0)
    """Where the messages of the latest intent begin."""
    response: Json | None = None
    """What the agent was given."""
    unheard: list[str] = field(default_factory=list)
    """The notes that it has carried, until the model replies."""

    def append(self, items: list[Json], messages: Sequence[Message]) -> None:
        """Add to the conversation behind the agent's back."""
        self.upstream_items[-1] = [*self.upstream_items[-1], *items]
        self.unsent += messages

    def has_note(self, text: str) -> bool:
        (item,) = self.dialect.items([Message("user", text)])
        return any(item in form[1:] for form in self.upstream_items)

    def carry(self, asked: ModelIntent, performed: ModelIntent) -> None:
        """Bring the upstream form up to a model intent."""
        self.unheard += notes_of(asked)
        notes = [Message("user", text) for text in notes_of(asked)]
        self.append(self.dialect.items(notes), notes)
        self.after, self.unsent = asked.at, []
        self.sent_from, self.unsent_from = (
            self.unsent_from,
            (len(self.upstream_items) - 1, len(self.upstream_items[-1])),
        )
        if performed.messages != asked.messages:
            self.rewrite(performed.messages)

    def withhold(self, response: Json, results: Sequence[Message]) -> None:
        """The model's reply is answered here, and never reaches the agent."""
        self.append(said := self.dialect.said(response), ())
        self.unsent_from = len(self.upstream_items) - 1, len(self.upstream_items[-1])
        self.append(self.dialect.items(results, said), results)

    def rewrite(self, messages: Sequence[Message]) -> None:
        """Put these in place of the messages of the latest intent."""
        index, offset = self.sent_from
        self.upstream_items[index:] = [
            form[:offset] if n == 0 else [] for n, form in enumerate(self.upstream_items[index:])
        ]
        fields = [n for n, item in enumerate(self.items) if FIELD in item and n >= index]
        for n in fields:
            is_prompt = self.items[n][FIELD] in ("system", "instructions")
            if is_prompt and messages and messages[0].role == "system":
                self.upstream_items[n], messages = (
                    [{**self.items[n], "content": messages[0].content}],
                    messages[1:],
                )
            elif not is_prompt:
                self.upstream_items[n] = [self.items[n]]
        self.append(self.dialect.items(messages), ())
        self.unsent_from = len(self.upstream_items) - 1, len(self.upstream_items[-1])

    def upstream(self, own: Sequence[Json]) -> list[Json]:
        """`own` is the items of the request at hand, which has the cache markers where the agent wants them."""
        found = []
        for (key, _), item, form in zip(self.keys, own, self.upstream_items, strict=True):
            for first in form[:1]:
                found.append(item if first == item or fingerprint(first) == key else marked_like(first, item))
            found += form[1:]
        return found

    def stored(self) -> Json:
        """The request, less the start that it shares with an earlier one."""
        base = self.base if self.base and self.base.number >= 0 else None
        self.stored_keys = [key for key, _ in self.keys]
        kept = _shared_start(base.items if base else [], self.items, operator.is_)
        kept_keys = _shared_start(base.stored_keys if base else [], self.stored_keys, operator.eq)
        return {
            "number": self.number,
            "api": self.dialect.name,
            "base": base.number if base else None,
            "kept": kept,
            "items": self.items[kept:],
            "kept_keys": kept_keys,
            "keys": [key.hex() for key in self.stored_keys[kept_keys:]],
            "parameters": self.parameters,
        }


def _shared_start(one: Sequence[Any], two: Sequence[Any], is_same: Callable[[Any, Any], bool]) -> int:
    return sum(1 for _ in takewhile(bool, map(is_same, one, two)))


def is_reply(entry: Entry) -> bool:
    event = entry.outcome and entry.outcome.event
    return isinstance(event, ModelOutcome) and event.error is None


def numbered(keys: Sequence[bytes]) -> list[tuple[bytes, int]]:
    counts = Counter[bytes]()
    found = []
    for key in keys:
        found.append((key, counts[key]))
        counts[key] += 1
    return found


class ConversationMatcher:
    """Finds which earlier exchange a request goes on from."""

    def __init__(self) -> None:
        self._recent: deque[tuple[Exchange, dict[tuple[bytes, int], int]]] = deque(maxlen=_REMEMBERED)

    def join(self, new: Exchange, keys: Sequence[bytes]) -> None:
        """Fill in what the exchange inherits. A recorded one knows its base already."""
        new.keys = numbered(keys)
        places = {key: n for n, key in enumerate(new.keys)}
        previous = new.parameters.get("previous_response_id")

        def closeness(entry: tuple[Exchange, dict[tuple[bytes, int], int]]) -> tuple[bool, int]:
            is_named = bool(previous) and previous == (entry[0].response or {}).get("id")
            return is_named, len(places.keys() & entry[1].keys())

        alike = [entry for entry in reversed(self._recent) if entry[0].dialect is new.dialect]
        recorded_base = [entry for entry in alike if entry[0] is new.base]
        base, known = recorded_base[0] if recorded_base else max(alike, key=closeness, default=(None, {}))
        matches = [known.get(key) for key in new.keys]
        if previous:  # The provider holds the conversation, so an item that is repeated is said again.
            matches = [old if FIELD in item else None for old, item in zip(matches, new.items, strict=True)]
        new.upstream_items = [[item] for item in new.items]
        for n, old in enumerate(matches):
            if base and old is not None:
                new.items[n], new.upstream_items[n] = base.items[old], base.upstream_items[old]
            elif base and matches[n + 1 : n + 2] == [n + 1]:  # It was edited, as to shorten old output.
                new.upstream_items[n] += base.upstream_items[n][1:]
        new.base = base
        new.fresh = new.dialect.messages(
            item for item, old in zip(new.items, matches, strict=True) if old is None
        )
        start = base and _continuation(base, new, matches)
        new.after, new.unsent_from = base.after if base and start is not None else "", (start or 0, 0)
        new.unsent = new.dialect.messages(item for form in new.upstream_items[start or 0 :] for item in form)
        self._recent.append((new, places))


def _continuation(base: Exchange, new: Exchange, matches: list[int | None]) -> int | None:
    """If the request is the earlier one, its reply and more: where the more begins."""
    if base.response is None:
        return None
    dialect = new.dialect
    if previous := new.parameters.get("previous_response_id"):
        return sum(FIELD in item for item in new.items) if previous == base.response.get("id") else None
    start = end = len(base.items)
    if matches[:start] != list(range(start)):
        return None
    while end < len(new.items) - 1 and all(m.role == "assistant" for m in dialect.read_item(new.items[end])):
        end += 1
    echoes = [reply_key(message) for message in dialect.messages(new.items[start:end])]
    return end if echoes == [reply_key(dialect.message(base.response))] else None


def reply_key(reply: Message) -> object:
    """What an agent keeps of a reply, however it spells the rest when it sends that back."""
    return reply.content.strip(), [(call.name, call.id) for call in reply.tool_calls]
