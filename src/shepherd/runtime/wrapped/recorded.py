"""What the log holds of a wrapped agent, and following that with the agent as it runs again."""

from __future__ import annotations

import asyncio
import re
from bisect import bisect_right
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from itertools import pairwise

from shepherd.engine.journal import entries
from shepherd.engine.matchers import Matcher
from shepherd.engine.replayer import stall_seconds
from shepherd.errors import Diverged, ReplayStalled
from shepherd.models.dialects.base import fingerprint
from shepherd.models.dialects.table import DIALECTS
from shepherd.models.wire import Json
from shepherd.presentation.summary import contrasted
from shepherd.runtime.wrapped.exchange import Exchange, is_reply, reply_key
from shepherd.runtime.wrapped.gateway import Call
from shepherd.runtime.wrapped.splice import Splice
from shepherd.trace import events
from shepherd.trace.commits import Commit, State
from shepherd.trace.merging.merge import merge_trees
from shepherd.trace.messages import Message, Usage
from shepherd.trace.position import Position
from shepherd.trace.storage.trees import Entry, Trees

_GRACE_SECONDS = 1.0
_VOLATILE = re.compile(
    r"""
      /tmp/\S+ | \btmp[\w.-]{6,}                                # temporary names
    | \d+(?:\.[0-9a-f]+)+\b                                     # versions, which may end in a hash
    | (?<=[=:-])[0-9a-f]{4,}\b | \b[0-9a-f]{8,}\b | \b(?=[a-f]*\d)[0-9a-f]{4,}\b  # hashes and UUIDs
    | (?<![A-Za-z0-9])(?=[A-Za-z]*\d)[A-Za-z0-9]{16,}           # random ids
    | \d+
    | \b(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?\b | \b[AP]M\b
    | \b(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:r?uary|ch|il|e|y|ust|t?ember|ober)?\b
    """,
    re.VERBOSE,
)
_WORD = re.compile(r"\S{200,}")


def _mask_volatile(text: str) -> list[str]:
    return _VOLATILE.sub("#", _WORD.sub("#", text)).split()


def _opening(messages: Sequence[Message]) -> int:
    """How many messages come before the model's first reply."""
    return next((n for n, each in enumerate(messages) if each.role in ("assistant", "tool")), len(messages))


def _shape(messages: Sequence[Message]) -> list[object]:
    """What has to be the same for two requests to be one. What the agent observed after a reply need not be."""
    opening = _opening(messages)
    shape: list[object] = [(each.role, _mask_volatile(each.content)) for each in messages[:opening]]
    for each in messages[opening:]:
        shape.append((each.role, reply_key(each) if each.role == "assistant" else each.tool_call_id))
    return shape


class RecordedCalls(Matcher[Call, Exchange]):
    """Finds a request by its conversation, as a wrapped agent's calls have no positions of their own."""

    def __init__(self, log: Sequence[Commit], task: str, warn: Callable[[str], None]) -> None:
        """`log` begins at the start of the task, whose position is `task`."""
        self._log = log
        self._warn = warn
        self._exchanges: dict[int, Exchange] = {}
        self._snapshots = [commit.index for commit in log if "snapshot" in commit.info]
        self._read(task)
        self._crashes: list[Commit] = []
        """The failures since the agent's last request, newest first. Its last commands may have been cut short."""
        while self._snapshots and _is_crash(self._at(self._snapshots[-1]).event):
            self._crashes.append(self._at(self._snapshots.pop()))
        self.count = max(self._exchanges, default=-1) + 1
        self._replies = {n: replies for n, each in self._exchanges.items() if (replies := _replies(each))}
        self._waiting = list(self._exchanges.values())
        self.last = max(self._replies, default=-1)
        """The number of the last exchange in which the model replied."""
        self.reached = asyncio.Event()
        """Set once the agent has asked for that one."""
        if self.last < 0:
            self.reached.set()
        outcomes = [each for replies in self._replies.values() for each in replies]
        self.turns, self.usage = len(outcomes), sum((each.usage for each in outcomes), Usage())
        self._restored = -1
        self._pending: Collection[int] | None = None
        self._warned_of_output = self._warned_of_prompt = False

    def _read(self, task: str) -> None:
        own = [commit for commit in self._log if Position(commit.event.at).parent.parent.parent == task]
        for commit in own:
            if request := commit.info.get("request"):
                self._exchanges[request["number"]] = self._exchange(request, commit)
        self.look = next((commit for commit in reversed(own) if "pending" in commit.info), None)
        """The latest commit at which the agent was stopped in a call."""
        self.splice: Splice = next(
            (each.info["splice"] for each in reversed(own) if "splice" in each.info), {}
        )
        """That of the agent's process at `look`."""
        self._undelivered = {_exchange_of(commit) for commit in own if "undelivered" in commit.info}
        self.requires: list[str] = []
        for entry in entries(own).values():
            exchange = self._exchanges[_exchange_of(entry.request)]
            exchange.effects += 1
            if exchange.number not in self._undelivered:
                exchange.recorded.append(entry)
            self.requires = entry.request.info.get("requires", [])
        self._ends = {
            n: max(
                c.index
                for each in exchange.recorded
                for c in (each.request, each.outcome)
                if c and c.event.kind != "tool.outcome"
            )
            for n, exchange in self._exchanges.items()
            if exchange.recorded
        }

    def _exchange(self, request: Json, commit: Commit) -> Exchange:
        base = self._exchanges.get(request["base"])
        items = (base.items[: request["kept"]] if base else []) + request["items"]
        if "keys" in request:
            keys = (base.stored_keys[: request["kept_keys"]] if base else []) + list(
                map(bytes.fromhex, request["keys"])
            )
        else:
            keys = (base.stored_keys[: request["kept"]] if base else []) + list(
                map(fingerprint, request["items"])
            )
        dialect = DIALECTS[request["api"]]
        return Exchange(
            request["number"], dialect, items, request["parameters"], commit, stored_keys=keys, base=base
        )

    @property
    def exchanges(self) -> list[Exchange]:
        return list(self._exchanges.values())

    def skip(self, pending: Collection[int]) -> list[Exchange]:
        """The agent has got past all exchanges but these. Returns the others."""
        passed = [each for each in self._waiting if each.number not in pending]
        self._waiting = [each for each in self._waiting if each.number in pending]
        self._pending = pending
        self.reached.set()
        return passed

    def _at(self, index: int) -> Commit:
        return self._log[index - self._log[0].index]

    def first_files(self) -> State | None:
        """The state to restart the agent from, or None for the head's."""
        first = self._exchanges[0].arrival if self._exchanges else None
        return self._at(first.index - 1).state if first else None

    def last_files(self, trees: Trees) -> bytes:
        """The files to go live on: the head's, less what the agent did between its last answer and a failure."""
        return self._without(trees, self._crashes).ref

    def files_of_image(self, trees: Trees) -> Entry:
        """The files to restore the agent on: the head's, less what it did between its last call and any end."""
        assert self.look is not None
        return self._without(trees, [each for each in self.since_look()[::-1] if "snapshot" in each.info])

    def since_look(self) -> Sequence[Commit]:
        return self._log[self.look.index + 1 - self._log[0].index :] if self.look else ()

    def _without(self, trees: Trees, endings: Sequence[Commit]) -> Entry:
        files = self._log[-1].root
        for ending in endings:
            files = merge_trees(trees, ending.root, files, self._at(ending.index - 1).root, "ours").root
        return files

    def is_current(self, exchange: Exchange) -> bool:
        """Whether this is the last recorded exchange of an unfinished run, or one that the agent was restored in."""
        if self._pending is not None:
            return exchange.number in self._pending
        return self._ends.get(exchange.number, self._log[-1].index) >= self._snapshots[-1]

    def files(self, exchange: Exchange) -> bytes | None:
        """The files that the agent had when it got this answer, unless it has been given later ones."""
        if (end := self._ends.get(exchange.number, -1)) <= self._restored or self.is_current(exchange):
            return None
        self._restored = end
        return self._at(self._snapshots[bisect_right(self._snapshots, end)] - 1).snapshot

    def match(self, call: Call) -> Exchange | None:
        """The recorded exchange that this request repeats, if any."""
        same_size = [
            each
            for each in self._waiting
            if each.dialect is call.dialect
            and len(each.items) == len(call.items)
            and each.number not in self._undelivered
        ]
        if not same_size:
            return None
        for each in sorted(same_size, key=lambda each: each.number not in self._replies):
            if each.stored_keys == call.keys and each.parameters.get("model") == call.parameters.get("model"):
                self._waiting.remove(each)
                return each
        asked = call.dialect.messages(call.items)
        shape, tools = _shape(asked), _names(call, call.items)
        fitting = [
            each
            for each in same_size
            if _names(call, each.items) == tools and _shape(each.dialect.messages(each.items)) == shape
        ]

        def likeness(each: Exchange) -> tuple[int, bool, bool]:
            alike = sum(fingerprint(item) == key for item, key in zip(each.items, call.keys, strict=True))
            is_same_model = each.parameters.get("model") == call.parameters.get("model")
            return alike, is_same_model, each.number in self._replies

        if not fitting:
            return None
        found = max(fitting, key=likeness) if len(fitting) > 1 else fitting[0]
        self._waiting.remove(found)
        self._compare(found, asked)
        return found

    def _compare(self, exchange: Exchange, asked: list[Message]) -> None:
        """Tell of the first prompt that differs at all, and the first output that differs by more than noise."""
        if self._warned_of_prompt and self._warned_of_output:
            return
        opening = _opening(asked)
        for n, (was, now) in enumerate(zip(exchange.dialect.messages(exchange.items), asked, strict=True)):
            if was.content == now.content:
                continue
            if n < opening and not self._warned_of_prompt:
                self._warned_of_prompt = True
                self._warn(
                    f"The agent's prompt at step {_step(exchange)} differs from the record in a number, a date or an "
                    f"id.\n{contrasted(was.content, now.content)}\nThe model keeps the recorded prompt."
                )
            elif not self._warned_of_output and _mask_volatile(was.content) != _mask_volatile(now.content):
                self._warned_of_output = True
                self._warn(
                    f"The agent diverged from the record at step {_step(exchange)}: a command gave other output this "
                    f"time.\n{contrasted(was.content, now.content)}\nThe recorded output and files are used."
                )

    def _expected(self) -> Exchange:
        return next(
            (each for each in self._waiting if each.number in self._replies), self._exchanges[self.last]
        )

    async def wait(self, call: Call) -> None:
        """Hold a request that goes beyond the record until the agent has asked for all that is in it.

        Shepherd cannot see whether another program is idle. If the agent made one call at a time, and this one is
        of the kind that was due, it has diverged. Any other call may be one on the side, and is held for as long
        as a replay waits.
        """
        while not self.reached.is_set():
            left, expected = len(self._waiting), self._expected()
            takes_its_place = self._was_sequential() and _names(call, call.items) == _names(
                expected, expected.items
            )
            seconds = _GRACE_SECONDS if takes_its_place else stall_seconds() + 2 * self._longest_gap()
            with suppress(TimeoutError):
                async with asyncio.timeout(seconds):
                    await self.reached.wait()
            if self.reached.is_set() or len(self._waiting) != left:
                continue
            if takes_its_place:
                raise self.divergence(call)
            raise ReplayStalled(
                f"For {seconds:.0f} s the agent has not made the call of step {_step(expected)}, but another.\n"
                f"{self._contrast(call)}\n",
                hint="Restore the agent and its settings, or raise SHEPHERD_REPLAY_TIMEOUT.",
            )

    def _arrivals(self) -> list[Commit]:
        return [each.arrival for each in self._exchanges.values() if each.arrival]

    def _was_sequential(self) -> bool:
        ends = [self._ends.get(n, self._log[-1].index) for n in self._exchanges]
        return all(end <= arrival.index for end, arrival in zip(ends, self._arrivals()[1:], strict=False))

    def _longest_gap(self) -> float:
        return max((two.time - one.time for one, two in pairwise(self._arrivals())), default=0.0)

    def divergence(self, call: Call | None, instead: str = "") -> Diverged:
        """The agent made this call, or did something else instead."""
        return Diverged(
            f"The agent diverged from the record at step {_step(self._expected())}.\n{self._contrast(call, instead)}\n",
            hint="Restore the agent and its settings, or fork before that step.",
        )

    def _contrast(self, call: Call | None, instead: str = "") -> str:
        expected = self._expected()
        recorded = expected.dialect.messages(expected.items)
        texts = f"a model call after {_shown(recorded[-1:])}", instead
        if call is not None:
            asked = call.dialect.messages(call.items)
            pairs = enumerate(zip(_shape(recorded), _shape(asked), strict=False))
            at = next((n for n, (one, two) in pairs if one != two), min(len(recorded), len(asked)))
            texts = _shown(recorded[at : at + 1]), _shown(asked[at : at + 1])
            if texts[0] == texts[1]:
                texts = (
                    f"{expected.dialect.path} with the tools {_names(expected, expected.items)}",
                    f"{call.dialect.path} with the tools {_names(call, call.items)}",
                )
        return contrasted(*texts)


def _exchange_of(commit: Commit) -> int:
    return int(commit.event.at.split(".")[-2])


def _is_crash(event: events.Event) -> bool:
    return isinstance(event, events.WrapOutcome) and event.exit_code != 0


def _replies(exchange: Exchange) -> list[Commit]:
    return [each.outcome for each in exchange.recorded if is_reply(each) and each.outcome]


def _names(request: Call | Exchange, items: Sequence[dict[str, object]]) -> list[str]:
    return sorted(tool.name for tool in request.dialect.tools(items))


def _step(exchange: Exchange) -> int:
    assert exchange.arrival is not None
    return exchange.recorded[0].request.index if exchange.recorded else exchange.arrival.index


def _shown(messages: Sequence[Message]) -> str:
    return "".join(f"[{each.role}] {each.content}" for each in messages) or "no further message"
