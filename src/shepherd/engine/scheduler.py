"""Positions in the task tree.

A lane is one strand of a body: the body itself, or an asyncio task that it spawned. It numbers its effects,
so `7.2.t1.0` is the first effect of the second asyncio task inside the third effect (a subtask) of the task
that began at step 7. No position depends on timing.
"""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import Context, ContextVar, copy_context
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from shepherd.engine.options import Options
    from shepherd.engine.run import Run

current_lane: ContextVar[TaskContext | None] = ContextVar("lane", default=None)


class TaskContext:
    def __init__(self, run: Run, name: str | None, options: Options, *, in_tool: bool = False) -> None:
        """`name` is the position of the task or tool that the lane runs; None for the lane that starts a run."""
        self.run = run
        self.options = options
        self.in_tool = in_tool
        self._name = name
        self._parent: TaskContext | None = None
        self._effects = 0
        self._spawned = 0
        self._unused: dict[str | None, TaskContext] = {}

    @property
    def prefix(self) -> str:
        if self._name is None:
            return self.run.root
        return f"{self._parent.prefix}.{self._name}" if self._parent else self._name

    @property
    def upcoming(self) -> str:
        """The position of the next effect."""
        return self.run.root if self._name is None else f"{self.prefix}.{self._effects}"

    def claim(self, fits: Callable[[str], bool] | None = None) -> str:
        """Take the next position. `fits` says whether the record has this effect at a position.

        `asyncio.as_completed` spawns its tasks in the order of a set. So a lane that has done nothing yet, and
        does not fit its own position, changes places with an unused sibling whose position it fits.
        """
        lane, fitting = self, fits is None or fits(self.upcoming)
        while (parent := lane._parent) is not None and parent._unused.get(lane._name) is lane:
            for sibling in () if fitting or fits is None else list(parent._unused.values()):
                lane._swap(sibling)
                if fitting := fits is not None and fits(self.upcoming):
                    break
                lane._swap(sibling)
            del parent._unused[lane._name]
            lane = parent
        position = self.upcoming
        self._effects += 1
        return position

    def _swap(self, sibling: TaskContext) -> None:
        assert self._parent is not None
        self._name, sibling._name = sibling._name, self._name
        self._parent._unused.update({self._name: self, sibling._name: sibling})

    def spawn(self) -> TaskContext:
        child = TaskContext(self.run, f"t{self._spawned}", self.options, in_tool=self.in_tool)
        child._parent = self
        self._spawned += 1
        self._unused[child._name] = child
        return child


@contextmanager
def in_context(lane: TaskContext | None) -> Iterator[None]:
    token = current_lane.set(lane)
    try:
        yield
    finally:
        current_lane.reset(token)


class _TaskFactory:
    """Gives a lane to each asyncio task that a body spawns, and is otherwise the factory it replaced."""

    def __init__(self, previous: Any) -> None:
        self.previous = previous
        self.users = 0

    def __call__(
        self, loop: asyncio.AbstractEventLoop, coroutine: Any, context: Context | None = None, **options: Any
    ) -> asyncio.Future[Any]:
        lane = current_lane.get() if context is None else context.get(current_lane)
        if lane is not None:
            context = context.copy() if context else copy_context()
            context.run(current_lane.set, lane.spawn())
        if context is not None:
            options["context"] = context
        task: asyncio.Future[Any] = (
            self.previous(loop, coroutine, **options)
            if self.previous
            else asyncio.Task(coroutine, loop=loop, **options)
        )
        if lane is not None:
            lane.run.count_lane(task)
        return task


@contextmanager
def tracking_tasks() -> Iterator[None]:
    loop = asyncio.get_running_loop()
    present = loop.get_task_factory()
    factory = present if isinstance(present, _TaskFactory) else _TaskFactory(present)
    loop.set_task_factory(factory)
    factory.users += 1
    try:
        yield
    finally:
        factory.users -= 1
        if not factory.users and loop.get_task_factory() is factory:
            loop.set_task_factory(factory.previous)
