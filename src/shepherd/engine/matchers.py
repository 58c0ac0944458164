"""The ways of finding a request in a record."""

from __future__ import annotations

from collections import OrderedDict, deque
from collections.abc import Sequence
from typing import NamedTuple, Protocol, TypeVar

import msgspec

from shepherd.engine.journal import Entry, Journal
from shepherd.engine.scheduler import TaskNode
from shepherd.trace import codec, events
from shepherd.trace.commits import Commit, Graph
from shepherd.trace.events import Event
from shepherd.trace.messages import Message, ToolSpec
from shepherd.trace.position import Position
from shepherd.trace.storage.objects import digest

Request = TypeVar("Request", contravariant=True)
Found = TypeVar("Found", covariant=True)


class Matcher(Protocol[Request, Found]):
    def match(self, request: Request) -> Found | None:
        """The part of the record that this request repeats, if any. Each part is handed out once."""


def is_same(recorded: Event, asked: Event, *, exact: bool) -> bool:
    """Whether a body is asking for the same again. Unless `exact`, it may do so under another model."""
    if type(recorded) is not type(asked):
        return False
    match recorded, asked:
        case events.TaskEnd(error=one), events.TaskEnd(error=other) if one and other:
            return one.types[0] == other.types[0]
        case events.TaskStart(), _:
            free = ["options"]
        case events.Observed(), _:
            free = ["value"]
        case events.ModelIntent(), events.ModelIntent() if not exact:
            free = ["model", "settings"]
        case _, events.ModelIntent(model=model) | events.WrapIntent(model=model):
            # With no model at hand, as when a run is only being checked, the recorded one is meant.
            free = [] if exact and model else ["model"]
        case events.ScopeIntent(), events.ScopeIntent():
            free = ["version"] if not exact or _is_same_version(recorded, asked) else []
        case _:
            free = []
    recorded = recorded.replace(**{name: getattr(asked, name) for name in ("at", *free)})
    old, new = msgspec.to_builtins(recorded), msgspec.to_builtins(asked)
    # A tuple comes back from the store as a list.
    return bool(old == new or old == codec.decode(codec.encode(new)))


def _is_same_version(recorded: Event, asked: events.ScopeIntent) -> bool:
    """The source of Shepherd's own tasks does not count, as it changes from one release to the next."""
    assert isinstance(recorded, events.ScopeIntent)
    (old_code, _, old_model), (code, slash, model) = (
        each.version.partition("/") for each in (recorded, asked)
    )
    is_own = str(asked.args.get("task", {}).get("ref")).startswith("shepherd.") if slash else False
    return (is_own or old_code == code) and model in ("", old_model)


class Asked(NamedTuple):
    node: TaskNode
    event: Event
    """With the position that it would have in a new run."""


class ByPosition:
    """Finds a request at its own position, or else among the equal ones of the same task.

    The second way is for a body whose asyncio tasks are numbered otherwise than they were: `as_completed`
    starts them in the order of a set, and a library or an earlier release may have made one more.
    """

    def __init__(self, journal: Journal, *, exact: bool) -> None:
        self.unmet = OrderedDict(journal.entries)
        self.has_shifted = False
        """Whether any request has been found at another position than its own."""
        self._exact = exact

    def match(self, request: Asked) -> Entry | None:
        node, event = request
        best: tuple[int, Entry] | None = None
        task = None
        for at, entry in self.unmet.items():
            rank = 1 if at == event.at else self._rank_elsewhere(node, Position(at))
            if rank is None or (best and best[0] <= rank):
                continue
            task = task or Position(event.at).task
            if Position(at).task == task and is_same(entry.request.event, event, exact=self._exact):
                best = rank, entry
                if rank <= (0 if node.stands_for else 1):
                    break
        if best is None:
            return None
        found = Position(best[1].request.event.at)
        self.has_shifted |= found != event.at
        if not found.is_under(node.position):
            node.stands_for = found.parent
        return self.unmet.pop(found)

    def _rank_elsewhere(self, node: TaskNode, position: Position) -> int | None:
        """How likely it is that this node made the request at another position. Lower is likelier."""
        owner = position.parent
        if owner == node.position:
            return None
        if owner == node.stands_for:
            return 0
        if owner not in node.scheduler.nodes:
            return 1 if owner.is_under(node.position) else 2
        return 2 if not node.effects and not node.stands_for else None


def conversation_key(parts: Sequence[Message | ToolSpec], earlier: bytes = b"") -> bytes:
    for part in parts:
        earlier = digest(earlier + codec.encode(part))
    return earlier


def inputs_key(intent: Event, before: Commit, conversation: bytes = b"") -> bytes:
    """A model call's inputs are its whole conversation, a command's the files and shell, a tool's its arguments."""
    if isinstance(intent, events.ModelIntent):
        return digest(codec.encode((intent.model, intent.settings)) + conversation)
    state = (before.tree, before.shell) if isinstance(intent, events.ShellIntent) else ()
    return digest(codec.encode((intent.replace(at=""), state)))


class ByContent:
    """Finds an outcome from the execution `since` on by its `inputs_key`, wherever it lies in the record."""

    def __init__(self, graph: Graph, journal: Journal, since: int) -> None:
        self._pool: dict[bytes, deque[Commit]] = {}
        conversations: dict[str, bytes] = {}
        for outcome in journal.commits:
            event, entry = outcome.event, journal.entries[outcome.event.at]
            if (
                not isinstance(event, events.ModelOutcome | events.ShellOutcome | events.ToolOutcome)
                or event.error
            ):
                continue
            intent, asked = entry.performed, b""
            if isinstance(intent, events.ModelIntent) and isinstance(event, events.ModelOutcome):
                earlier = conversations.get(intent.after) or conversation_key(intent.tools)
                asked = conversation_key(intent.messages, earlier)
                conversations[event.at] = conversation_key([event.message], asked)
            if outcome.seq >= since and outcome.parent_seq and not (entry.decided and entry.decided.prevents):
                key = inputs_key(intent, graph.get(outcome.parent_seq), asked)
                self._pool.setdefault(key, deque()).append(outcome)

    def match(self, request: bytes) -> Commit | None:
        found = self._pool.get(request)
        return found.popleft() if found else None
