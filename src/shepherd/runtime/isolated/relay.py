"""A guest's asyncio tasks, timers and threads are relayed to the host's scheduler, so it replays like any body."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from itertools import count

from shepherd.engine.scheduler import Scheduler, TaskNode, Wake, current_node
from shepherd.runtime.isolated.peer import Message, check_room
from shepherd.trace.position import Position

Send = Callable[[Message], None]


class GuestScheduler(Scheduler):
    """Takes in the host's messages one at a time, each once the guest is idle, and says when none is left."""

    def __init__(self, send: Send, receive: Callable[[Message], None]) -> None:
        super().__init__()
        self.inbox: deque[Message] = deque()
        self.taken = 0
        """How many messages have left the inbox."""
        self.on_idle = self._next
        self._send, self._receive = send, receive
        self._numbers = count(1)

    def enter(self, node: TaskNode) -> None:
        self.nodes[node.position] = node
        self._send(Message("spawn", context=node.position))

    def leave(self, node: TaskNode) -> None:
        del self.nodes[node.position]
        self._send(Message("exit", context=node.position))

    def expect(self, wake: Wake) -> None:
        wake.id = str(next(self._numbers))
        self.held[wake.id] = wake
        self._send(Message("expect", context=wake.node.position, value=[wake.id, wake.kind, wake.seconds]))

    def due(self, wake: Wake) -> None:
        self._send(Message("due", value=wake.id))

    def _next(self) -> None:
        if self.inbox:
            message = self.inbox.popleft()
            self.taken += 1
            if message.op != "fire":
                self._receive(message)
            elif message.value in self.held:
                self.release(self.held[message.value])
            self.poke()
            return
        cancelled = [id for id, wake in self.held.items() if wake.is_cancelled()]
        for id in cancelled:
            del self.held[id]
        joining = [name for name, node in self.nodes.items() if node.awaits_tasks()]
        self._send(Message("idle", value=[self.taken, cancelled, joining]))


class Mirror:
    """The host's picture of a guest: a context for each of its bodies and asyncio tasks, and its wakes."""

    def __init__(self, send: Send) -> None:
        self.contexts: dict[str, Context] = {}
        self.sent = 0
        self._send = send
        self._nodes: dict[str, TaskNode] = {}
        self._spawned: set[str] = set()
        self._joining: set[TaskNode] = set()
        self._wakes: dict[str, Wake] = {}
        self._busy: set[Scheduler] = set()
        self._numbers = count(1)

    @contextmanager
    def lend_context(self) -> Iterator[str]:
        """A name under which the guest acts as the running code would."""
        name = f"h{next(self._numbers)}"
        self._add(name, copy_context())
        try:
            yield name
        finally:
            self._remove(name)

    def _add(self, name: str, context: Context) -> None:
        self.contexts[name] = context
        if node := context.get(current_node):
            self._nodes[name] = node

    def _remove(self, name: str) -> None:
        del self.contexts[name]
        node = self._nodes.pop(name, None)
        if node and name in self._spawned:
            node.scheduler.leave(node)
        self._spawned.discard(name)

    def set_busy(self) -> None:
        """The guest has been sent a message, and so no run that it has a part in is idle until it says so."""
        self.sent += 1
        for name in self._nodes.keys() - self._spawned:
            self._busy.add(scheduler := self._nodes[name].scheduler)
            scheduler.set_busy(self, True)

    def _set_idle(self) -> None:
        while self._busy:
            self._busy.pop().set_busy(self, False)

    def take(self, message: Message) -> bool:
        """Whether the message was a notice, which has now been dealt with."""
        name = message.context
        match message.op, message.value:
            case "spawn", _:
                self._spawn(name)
            case "exit", _:
                if name in self._spawned:
                    self._remove(name)
            case "expect", [str(id), "sleep" | "timer" | "thread" as kind, int() | float() as seconds]:
                check_room(len(self._wakes), "timers and threads")
                if node := self._nodes.get(name):
                    fire, is_cancelled = lambda: self._fire(id), lambda: id not in self._wakes
                    self._wakes[id] = wake = Wake(node, node.wake_id(kind), kind, seconds, fire, is_cancelled)
                    node.scheduler.expect(wake)
            case "due", str(id):
                if id not in self._wakes:
                    self._fire(id)
                elif not self._wakes[id].is_due:
                    self._wakes[id].node.scheduler.due(self._wakes[id])
            case "idle", [taken, list(cancelled), list(joining)]:
                for id in cancelled:
                    self._wakes.pop(id, None)
                for each in self._joining:
                    each.is_joining = False
                self._joining = {self._nodes[each] for each in self._nodes.keys() & joining}
                for each in self._joining:
                    each.is_joining = True
                if taken == self.sent:
                    self._set_idle()
            case _:
                if (node := self._nodes.get(name)) and node in self._joining:
                    self._joining.remove(node)
                    node.is_joining = False
                return False
        return True

    def _spawn(self, name: str) -> None:
        check_room(len(self.contexts), "asyncio tasks")
        parent = Position(name).parent
        if parent in self.contexts and name not in self.contexts:
            context = self.contexts[parent].copy()
            if parent in self._nodes:
                context.run(current_node.set, node := self._nodes[parent].spawn())
                node.scheduler.enter(node)
            self._add(name, context)
            self._spawned.add(name)

    def _fire(self, id: str) -> None:
        self._wakes.pop(id, None)
        self._send(Message("fire", value=id))

    def close(self) -> None:
        for name in list(self._spawned):
            self._remove(name)
        self._wakes.clear()
        self._set_idle()
