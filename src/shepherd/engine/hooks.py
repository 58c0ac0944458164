"""Hooks on the event loop, through which a scheduler learns of a body's tasks, callbacks, timers and threads.

Each hook looks at whose code is running. For any code but a body's, it is the loop's own method.
"""

from __future__ import annotations

import asyncio
import gc
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, copy_context
from types import FrameType
from typing import Any

from shepherd.engine.scheduler import InContext, TaskNode, Wake, WakeKind, current_node

_METHODS = ("call_soon", "call_soon_threadsafe", "call_at", "call_later", "run_in_executor")
_collecting_thread: int | None = None


def _note_collection(phase: str, _: object) -> None:
    """Setting `current_node` here instead could crash Python 3.11, which may collect while a context is changed."""
    global _collecting_thread
    _collecting_thread = threading.get_ident() if phase == "start" else None


def _unless_collecting(context: Context | None) -> Context | None:
    """The garbage collector runs finalizers in whichever code it interrupts. What they start is no part of that."""
    is_finalizer = _collecting_thread is not None and _collecting_thread == threading.get_ident()
    return Context() if context is None and is_finalizer else context


def _node_of(context: Context | None) -> TaskNode | None:
    return current_node.get() if context is None else context.get(current_node)


def _is_in_wait_for() -> bool:
    """Before Python 3.12, `wait_for` runs its coroutine as a task. Positions must not depend on that."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name in ("create_task", "_ensure_future", "ensure_future"):
        frame = frame.f_back
    return frame is not None and frame.f_code is asyncio.wait_for.__code__


class _BodyTask(asyncio.Task[Any]):
    """Task groups and `asyncio.wait` keep tasks in sets, whose order must not depend on addresses in memory."""

    def __init__(self, coroutine: Any, position: str, **options: Any) -> None:
        self._hash = zlib.crc32(position.encode())
        super().__init__(coroutine, **options)

    def __hash__(self) -> int:
        return self._hash


class _Hooks:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.users = 0
        self.factory: Any = loop.get_task_factory()
        self.overridden = {name: vars(loop)[name] for name in _METHODS if name in vars(loop)}
        self._loop = loop
        self._own: dict[str, Any] = {name: getattr(loop, name) for name in _METHODS}
        self._call_soon = loop.call_soon

    def __call__(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, context: Context | None = None, **options: Any
    ) -> asyncio.Future[Any]:
        """The task factory."""
        node = parent = _node_of(context := _unless_collecting(context))
        if parent is not None and not _is_in_wait_for():
            context = context.copy() if context else copy_context()
            context.run(current_node.set, node := parent.spawn())
            node.scheduler.enter(node)
        if context is not None:
            options["context"] = context
        task: asyncio.Task[Any]
        if self.factory:
            task = self.factory(loop, coroutine, **options)
        elif node is not None:
            task = _BodyTask(coroutine, node.position, loop=loop, **options)
        else:
            task = asyncio.Task(coroutine, loop=loop, **options)
        if node is not None and node is not parent:
            node.task = task
            task.add_done_callback(lambda _: node.scheduler.leave(node))
        elif node is not None:
            outer, node.task = node.task, task
            task.add_done_callback(lambda _: setattr(node, "task", outer))
        return task

    def call_soon(self, callback: Callable[..., object], *args: Any, context: Context | None = None) -> Any:
        if context is None:
            context = _unless_collecting(context)
        node = current_node.get() if context is None else context.get(current_node)
        if node is None or not node.is_ordered:
            return self._call_soon(callback, *args, context=context)
        if isinstance(getattr(callback, "__self__", None), asyncio.Timeout):
            return self.call_later(0, callback, *args, context=context)  # Its time was up before it began.
        handle = self._call_soon(callback, *args, context=context)
        node.scheduler.touch()
        return handle

    def call_soon_threadsafe(self, callback: Any, *args: Any, context: Context | None = None) -> Any:
        return self._own["call_soon_threadsafe"](callback, *args, context=_unless_collecting(context))

    def call_at(self, when: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        return self._timer("call_at", when, max(when - self._loop.time(), 0), callback, args, context)

    def call_later(self, delay: float, callback: Any, *args: Any, context: Context | None = None) -> Any:
        return self._timer("call_later", delay, delay, callback, args, context)

    def _timer(
        self,
        method: str,
        time: float,
        seconds: float,
        callback: Any,
        args: tuple[Any, ...],
        context: Context | None,
    ) -> Any:
        context = _unless_collecting(context)
        if (node := _node_of(context)) is None or not node.is_ordered:
            return self._own[method](time, callback, *args, context=context)
        own_context = context or copy_context()

        def run() -> None:
            if not handle.cancelled():
                handle.cancel()  # A replay fires a timeout ahead of its time.
                callback(*args)

        def fire() -> None:
            self._call_soon(run, context=own_context)
            node.scheduler.touch()

        is_sleep = getattr(callback, "__name__", "") == "_set_result_unless_cancelled"
        kind: WakeKind = "sleep" if is_sleep else "timer"
        wake = Wake(node, node.wake_id(kind), kind, seconds, fire, lambda: handle.cancelled())
        handle: asyncio.TimerHandle = self._own[method](
            time, node.scheduler.due, wake, context=node.scheduler.outside
        )
        node.scheduler.expect(wake)
        return handle

    def run_in_executor(self, executor: Any, function: Callable[..., object], *args: Any) -> Any:
        if (node := _node_of(_unless_collecting(None))) is None or not node.is_ordered:
            return self._own["run_in_executor"](executor, function, *args)
        with InContext(None):
            work: asyncio.Future[object] = self._own["run_in_executor"](executor, function, *args)
        result = self._loop.create_future()

        def fire() -> None:
            if result.done() or work.cancelled():
                result.cancel()
            elif (error := work.exception()) is not None:
                result.set_exception(error)
            else:
                result.set_result(work.result())

        def ended(_: object) -> None:
            if not work.cancelled():
                work.exception()  # If the body has stopped waiting, asyncio need not complain.
            if not result.cancelled():
                node.scheduler.due(wake)

        wake = Wake(node, node.wake_id("thread"), "thread", 0, fire, result.cancelled)
        work.add_done_callback(ended, context=node.scheduler.outside)
        result.add_done_callback(lambda _: work.cancel(), context=node.scheduler.outside)
        node.scheduler.expect(wake)
        return result


@contextmanager
def installed() -> Iterator[None]:
    """Several sessions can share one loop, and the last to end takes the hooks off."""
    loop = asyncio.get_running_loop()
    hooks = getattr(loop.call_soon, "__self__", None)
    if not isinstance(hooks, _Hooks):
        hooks = _Hooks(loop)
        loop.set_task_factory(hooks)
        gc.callbacks.append(_note_collection)
        vars(loop).update({name: getattr(hooks, name) for name in _METHODS})
    hooks.users += 1
    try:
        yield
    finally:
        hooks.users -= 1
        if not hooks.users:
            gc.callbacks.remove(_note_collection)
            _note_collection("stop", None)  # The collector itself ends a session that was dropped.
            for name in _METHODS:
                vars(loop).pop(name, None)
            vars(loop).update(hooks.overridden)
            factory: object = loop.get_task_factory()
            if factory is hooks:
                loop.set_task_factory(hooks.factory)
