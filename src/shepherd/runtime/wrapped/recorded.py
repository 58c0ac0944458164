"""What the log holds of a wrapped agent, and following that with the agent as it runs again."""

from __future__ import annotations

import asyncio
import re
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import pairwise

from shepherd.errors import Diverged
from shepherd.models.dialects.base import fingerprint
from shepherd.presentation.summary import contrasted
from shepherd.runtime.wrapped.exchange import Exchange, Recorded, reply_key
from shepherd.runtime.wrapped.gateway import DIALECTS, Call
from shepherd.trace import events
from shepherd.trace.commits import Commit, State
from shepherd.trace.merging.merge import merge_trees
from shepherd.trace.messages import Message, Usage
from shepherd.trace.storage.trees import Trees

REQUEST, SNAPSHOT, UNDELIVERED = "request", "snapshot", "undelivered"
"""In a commit's info: a request that arrived, that the files were read, and that an answer never reached the agent."""

_PATIENCE = 1.0
_NOISE = re.compile(
    r"/tmp/\S+|\btmp[\w.-]{6,}|[\w.+=:-]*(?:\d|\b[a-f]{4,}\b)[\w.+=:-]*"
    r"|\b(?:(?:Mon|Tues?|Wed(?:nes)?|Thu(?:rs)?|Fri|Sat(?:ur)?|Sun)(?:day)?"
    r"|(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)(?:r?uary|ch|il|e|y|ust|t?ember|ober)?|[AP]M)\b"
)
"""Temporary names, words that have a digit or could be hexadecimal, and the words of a date."""
_WORD = re.compile(r"\S{200,}")
_ADVICE = "Restore the agent and its settings, or fork before that step."


def _mask_volatile(text: str) -> list[str]:
    return _NOISE.sub("#", _WORD.sub("#", text)).split()


def _shape(messages: Sequence[Message]) -> list[object]:
    """What has to be the same for two requests to be one. What the agent observed after a reply need not be."""
    opening = next(
        (n for n, each in enumerate(messages) if each.role in ("assistant", "tool")), len(messages)
    )
    return [
        (
            each.role,
            _mask_volatile(each.content)
            if n < opening
            else reply_key(each)
            if each.role == "assistant"
            else each.tool_call_id,
        )
        for n, each in enumerate(messages)
    ]


class RecordedCalls:
    def __init__(self, log: Sequence[Commit], task: str, warn: Callable[[str], None]) -> None:
        """`log` begins at the start of the task, whose position is `task`."""
        self._log = log
        self._warn = warn
        self._exchanges: dict[int, Exchange] = {}
        self._snapshots = [commit.index for commit in log if SNAPSHOT in commit.info]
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
        self._told = False

    def _read(self, task: str) -> None:
        effects: dict[str, Recorded] = {}
        void = []
        for commit in self._log:
            event = commit.event
            if not event.at.startswith(f"{task}.") or len(place := event.at[len(task) + 1 :].split(".")) != 3:
                continue
            if request := commit.info.get(REQUEST):
                earlier = self._exchanges[request["base"]].items[: request["kept"]] if request["kept"] else []
                self._exchanges[request["number"]] = Exchange(
                    request["number"],
                    DIALECTS[request["api"]],
                    earlier + request["items"],
                    request["parameters"],
                    commit,
                )
            if UNDELIVERED in commit.info:
                void.append(int(place[1]))
            elif isinstance(event, events.Intent):
                self._exchanges[int(place[1])].recorded.append(effects.setdefault(event.at, Recorded(commit)))
                self._exchanges[int(place[1])].effects += 1
            elif isinstance(event, events.Intercepted):
                effects[event.at].decided = event
            elif isinstance(event, events.Outcome):
                effects[event.at].outcome = commit
        for number in void:
            self._exchanges[number].recorded.clear()
        self._void = set(void)
        intents = [each.intent for each in effects.values()]
        self.requires: list[str] = intents[-1].info.get("requires", []) if intents else []
        self._ends = {
            n: max(
                c.index
                for each in exchange.recorded
                for c in (each.intent, each.outcome)
                if c and c.event.kind != "tool.outcome"
            )
            for n, exchange in self._exchanges.items()
            if exchange.recorded
        }

    def _at(self, index: int) -> Commit:
        return self._log[index - self._log[0].index]

    def first_files(self) -> State | None:
        """Those on which the agent starts again. None for the head's."""
        first = self._exchanges[0].arrival if self._exchanges else None
        return self._at(first.index - 1).state if first else None

    def last_files(self, trees: Trees) -> bytes:
        """Those on which it goes live: the head's, less what it did between its last answer and a failure."""
        files = self._log[-1].root
        for crash in self._crashes:
            files = merge_trees(trees, crash.root, files, self._at(crash.index - 1).root, "ours").root
        return files.ref

    def is_current(self, exchange: Exchange) -> bool:
        """Whether the log ends before the agent's next request, and before it ended well."""
        return self._ends.get(exchange.number, self._log[-1].index) >= self._snapshots[-1]

    def files(self, exchange: Exchange) -> bytes | None:
        """Those that the agent had when it got this answer, unless it has been given later ones."""
        if (end := self._ends.get(exchange.number, -1)) <= self._restored or self.is_current(exchange):
            return None
        self._restored = end
        return self._at(self._snapshots[bisect_right(self._snapshots, end)] - 1).snapshot

    def take(self, call: Call) -> Exchange | None:
        """The recorded exchange that this request repeats, if any."""
        same_size = [
            each
            for each in self._waiting
            if each.dialect is call.dialect
            and len(each.items) == len(call.items)
            and each.number not in self._void
        ]
        if not same_size:
            return None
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

        if (found := max(fitting, key=likeness) if fitting[1:] else next(iter(fitting), None)) is not None:
            self._waiting.remove(found)
            self._compare(found, asked)
        return found

    def _compare(self, exchange: Exchange, asked: list[Message]) -> None:
        """Tell of the first tool output that differs by more than noise."""
        for was, now in (
            () if self._told else zip(exchange.dialect.messages(exchange.items), asked, strict=True)
        ):
            if was.content != now.content and _mask_volatile(was.content) != _mask_volatile(now.content):
                self._told = True
                self._warn(
                    f"The agent diverged from the record at step {_step(exchange)}: a command gave other output this "
                    f"time.\n{contrasted(was.content, now.content)}\nThe recorded output and files are used."
                )
                return

    def _expected(self) -> Exchange:
        return next(each for each in self._waiting if each.number in self._replies)

    async def wait(self, call: Call) -> None:
        """Hold a request that goes beyond the record until the agent has asked for all that is in it."""
        while not self.reached.is_set():
            left = len(self._waiting)
            with suppress(TimeoutError):
                async with asyncio.timeout(self._patience()):
                    await self.reached.wait()
            if not self.reached.is_set() and len(self._waiting) == left:
                raise self.divergence(call)

    def _patience(self) -> float:
        """An agent that made one call at a time is not waited for. Another gets twice the time that it took."""
        arrivals = [each.arrival for each in self._exchanges.values() if each.arrival]
        ends = [self._ends.get(n, self._log[-1].index) for n in self._exchanges]
        if all(end <= arrival.index for end, arrival in zip(ends, arrivals[1:], strict=False)):
            return _PATIENCE
        return _PATIENCE + 2 * max(two.time - one.time for one, two in pairwise(arrivals))

    def divergence(self, call: Call | None, instead: str = "") -> Diverged:
        """The agent made this call, or did something else instead."""
        expected = (
            self._expected()
            if any(each.number in self._replies for each in self._waiting)
            else self._exchanges[self.last]
        )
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
        return Diverged(
            f"The agent diverged from the record at step {_step(expected)}.\n{contrasted(*texts)}\n{_ADVICE}"
        )


def _is_crash(event: events.Event) -> bool:
    return isinstance(event, events.WrapOutcome) and event.exit_code != 0


def _replies(exchange: Exchange) -> list[Commit]:
    return [each.outcome for each in exchange.recorded if each.is_reply and each.outcome]


def _names(request: Call | Exchange, items: Sequence[dict[str, object]]) -> list[str]:
    return sorted(tool.name for tool in request.dialect.tools(items))


def _step(exchange: Exchange) -> int:
    assert exchange.arrival is not None
    return exchange.recorded[0].intent.index if exchange.recorded else exchange.arrival.index


def _shown(messages: Sequence[Message]) -> str:
    return "".join(f"[{each.role}] {each.content}" for each in messages) or "no further message"
