"""Telling a body one thing at a time, so that its course depends on the order of its inputs and not on timing.

A body's inputs are the outcomes of its effects, and its *wakes*: the ends of its own sleeps, timeouts and
threads. The scheduler gives it the next one only once it is idle, which is when none of its callbacks is left
in the event loop. The order is recorded, and a replay follows it.
"""

from __future__ import annotations

import asyncio
import copy
from collections import Counter, deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from contextvars import Context, ContextVar
from dataclasses import dataclass
from typing import Any, Literal, Self

from shepherd.trace.position import Position

WakeKind = Literal["sleep", "timer", "thread"]

_MOST_TURNS, _TURNS_WHEN_POLLING = 100_000, 24
"""A body that polls with `asyncio.sleep(0)` is never idle, and so gets only this many turns of the loop."""
_GRACE_SECONDS, _GRACE_IN_REPLAY = 1.0, 10.0
"""How long a timeout waits for a part of the body that is busy in another process."""

current_node: ContextVar[TaskNode | None] = ContextVar("current_node", default=None)


class TaskNode:
    """A task's body, a tool's, or an asyncio task that one of them spawned. It numbers what it asks for."""

    def __init__(self, scheduler: Scheduler, position: str, *, is_ordered: bool = True) -> None:
        self.scheduler = scheduler
        self.is_ordered = is_ordered
        """False inside a tool, whose course is not recorded."""
        self._reset(position, None)

    def _reset(self, position: str, parent: TaskNode | None) -> None:
        self.position = position
        self._parent = parent
        self.recorded_position = "" if parent else position
        """Its position in the record, which an asyncio task learns at its first request.

        The two differ if a resumed body has started its tasks in another order. The record keeps one numbering.
        """
        self._numbers_taken: set[int] = set()
        self.effects = 0
        self.task: asyncio.Task[Any] | None = None
        self.is_joining = False
        """Whether it is known to wait for its subtask, or for asyncio tasks in another process."""
        self.waits_for_record = 0
        self.stands_for: str | None = None
        """The node that made its requests when they were recorded, if that was another."""
        self._requests = self._spawned = 0
        self._wakes: Counter[str] | None = None

    @property
    def upcoming(self) -> str:
        """The position of its next effect."""
        return f"{self.position}.{self.effects}"

    def count_request(self) -> None:
        self._requests += 1
        self._wakes = None

    def settle_position(self, recorded: str = "") -> str:
        """Settle its recorded position and its parents'. `recorded` is the node that asked in the record, if any."""
        if self._parent is not None and not self.recorded_position:
            stem = f"{self._parent.settle_position(Position(recorded).parent)}.t"
            found = recorded.removeprefix(stem) if recorded.startswith(stem) else ""
            number = int(found if found.isdecimal() else self.position.rpartition(".t")[2])
            while number in self._parent._numbers_taken:
                number += 1
            self._parent._numbers_taken.add(number)
            self.recorded_position = f"{stem}{number}"
        return self.recorded_position

    def wake_id(self, kind: WakeKind) -> str:
        """Wakes are counted from each request, so that a library with one timer more shifts few others."""
        self._wakes = self._wakes or Counter()
        self._wakes[kind] += 1
        return f"{self.position}/{self._requests}/{kind}{self._wakes[kind]}"

    def spawn(self) -> Self:
        child = copy.copy(self)
        child._reset(f"{self.position}.t{self._spawned}", self)
        self._spawned += 1
        return child

    def awaits_tasks(self) -> bool:
        """Whether it is in `gather`, `wait`, a task group or the like, and so waits only for other nodes."""
        if self.is_joining or self.task is None:
            return self.is_joining
        awaited = getattr(self.task, "_fut_waiter", None)
        if isinstance(awaited, asyncio.Task) or type(awaited).__name__ == "_GatheringFuture":
            return True
        coroutine: Any = self.task.get_coro()
        while hasattr(inner := getattr(coroutine, "cr_await", None), "cr_code"):
            coroutine = inner
        code = getattr(coroutine, "cr_code", None)
        return code is not None and code.co_filename in _JOINING_FILES and code.co_name != "sleep"


_JOINING_FILES = (asyncio.wait.__code__.co_filename, asyncio.TaskGroup.__aexit__.__code__.co_filename)


class InContext:
    """Within the block, the running code belongs to this node; with None, to no body."""

    def __init__(self, node: TaskNode | None) -> None:
        self._node = node

    def __enter__(self) -> None:
        self._token = current_node.set(self._node)

    def __exit__(self, *exception: object) -> None:
        current_node.reset(self._token)


@contextmanager
def apart_from_body() -> Iterator[None]:
    """Around unrecorded work of Shepherd's own. Its timers are not the calling body's, and no input overtakes it."""
    node = current_node.get()
    with node.scheduler.busy() if node and node.is_ordered else nullcontext(), InContext(None):
        yield


@dataclass(eq=False, slots=True)
class Wake:
    node: TaskNode
    id: str
    kind: WakeKind
    seconds: float
    fire: Callable[[], None]
    is_cancelled: Callable[[], bool]
    is_due: bool = False

    @property
    def recorded_id(self) -> str:
        node = self.node
        return (node.recorded_position or node.position) + self.id.removeprefix(node.position)

    @property
    def note(self) -> str:
        """As it is recorded. A timer's length is there to tell an edited timeout."""
        return f"{self.recorded_id} {self.seconds:.3g}" if self.kind == "timer" else self.recorded_id


class Scheduler:
    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self.nodes: dict[str, TaskNode] = {}
        self.notes: list[str] = []
        """The wakes that have been put in order since the last commit."""
        self.on_idle: Callable[[], None] | None = None
        """Set while a replay decides the order."""
        self.held: dict[str, Wake] = {}
        self.ended: set[str] = set()
        """The wakes that have not fired, and the nodes that have ended, while a replay decides the order."""
        self.outside = Context()
        """For callbacks that are no part of the body."""
        self._queue: deque[Callable[[], object]] = deque()
        self._busy: set[object] = set()
        self._activity = 0
        self._most_turns = _MOST_TURNS
        self._is_probing = self._is_closed = False
        self._is_reacting = False
        """Whether the body has been given an input, and has not been seen idle since."""

    def enter(self, node: TaskNode) -> None:
        if node.is_ordered:
            self.nodes[node.position] = node

    def leave(self, node: TaskNode) -> None:
        if self.nodes.pop(node.position, None) and self.on_idle:
            self.ended.add(node.position)

    def touch(self) -> None:
        """A callback of the body has been scheduled."""
        self._activity += 1
        if self.on_idle:
            self.poke()

    def set_busy(self, part: object, is_busy: bool) -> None:
        """A part of the body that lies outside this loop has begun or ended its work."""
        if is_busy:
            self._busy.add(part)
        else:
            self._busy.discard(part)
            self.poke()

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Around a wait of Shepherd's own inside a body, which must not let other inputs overtake it."""
        self.set_busy(part := object(), True)
        try:
            yield
        finally:
            self.set_busy(part, False)

    @property
    def is_sequential(self) -> bool:
        """Whether there is one node alone, and nothing else for it to hear of."""
        return len(self.nodes) <= 1 and not (self._queue or self._busy or self._is_reacting)

    def take_turn(self) -> asyncio.Future[None] | None:
        """For an outcome that has just been committed: a future for its delivery, or None if that can be now."""
        if self.is_sequential or self._is_closed:
            return None
        turn: asyncio.Future[None] = self.loop.create_future()
        self._enqueue(lambda: None if turn.done() else turn.set_result(None))
        return turn

    def expect(self, wake: Wake) -> None:
        if self.on_idle and wake.node.is_ordered:
            self.held[wake.id] = wake
            self.poke()

    def due(self, wake: Wake) -> None:
        wake.is_due = True
        if self._is_closed or not wake.node.is_ordered:
            wake.fire()
            return
        if wake.kind == "timer":
            grace = _GRACE_IN_REPLAY if self.on_idle else _GRACE_SECONDS
            self.loop.call_later(grace, self._preempt, wake, context=self.outside)
        if self.on_idle:
            self.held[wake.id] = self.held.pop(
                wake.id, wake
            )  # The due ones stay in the order that they came.
            self.poke()
        else:
            wake.node.settle_position()  # A timeout can be due before the first request under it.
            self.notes.append(wake.note)
            self._enqueue(lambda: self.release(wake))

    def release(self, wake: Wake) -> None:
        self.held.pop(wake.id, None)
        wake.is_due = False
        wake.fire()

    def _preempt(self, wake: Wake) -> None:
        if wake.is_due and self._busy and not wake.is_cancelled():
            self._busy.clear()
            self.poke()

    def go_live(self) -> None:
        held, self.held, self.ended, self.on_idle = self.held, {}, set(), None
        for wake in held.values():
            if wake.is_due and not wake.is_cancelled():
                self.due(wake)

    def close(self) -> None:
        """The run has ended. Whatever is left of its body is no longer held up."""
        self._is_closed = True
        self.go_live()
        while self._queue:
            self._queue.popleft()()

    def _enqueue(self, deliver: Callable[[], object]) -> None:
        self._queue.append(deliver)
        self.poke()

    def poke(self) -> None:
        """Look for the next thing to do, once the body is idle."""
        if not self._is_probing and (self._queue or self.on_idle or self._is_reacting):
            self._is_probing = True
            self.loop.call_soon(self._probe, self._activity, 0, context=self.outside)

    def _probe(self, activity: int, turns: int) -> None:
        """The loop runs callbacks in order, so the body is idle if it has scheduled none since this was."""
        if activity != self._activity:
            if turns < self._most_turns:
                self.loop.call_soon(self._probe, self._activity, turns + 1, context=self.outside)
                return
            self._most_turns = _TURNS_WHEN_POLLING
        self._is_probing = False
        if self._busy:
            return
        self._is_reacting = False
        if self.on_idle:
            self.on_idle()
        elif self._queue:
            self._is_reacting = True
            self._queue.popleft()()
            self.poke()
