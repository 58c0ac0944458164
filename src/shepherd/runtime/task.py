"""A task: a typed async function whose start and end are recorded, and whose body is replayed."""

from __future__ import annotations

import asyncio
import copy
import inspect
from collections.abc import Awaitable, Callable, Collection, Coroutine, Mapping
from functools import cache
from typing import Any, Generic, Self, Unpack

from typing_extensions import TypeVar

from shepherd.engine import failures, options
from shepherd.engine.code import Definition
from shepherd.engine.current import on_current
from shepherd.engine.options import Options
from shepherd.engine.run import VERSION, Step, TaskContext
from shepherd.engine.scheduler import InContext
from shepherd.errors import InvalidValue
from shepherd.runtime.references import ReferenceCodec
from shepherd.runtime.values import REFERENCE, Handle, Signature
from shepherd.trace.events import TaskEnd, TaskStart
from shepherd.trace.info import Info

R = TypeVar("R", default=Any)


class Task(Definition, Handle, Generic[R]):
    """Run it with `scope.run`, or await a call of it inside another task. `R` is the type of its result."""

    def __init__(self, function: Callable[..., Awaitable[R]], names: dict[str, Any], given: Options) -> None:
        super().__init__(function)
        self.is_agent = False
        self.arguments: dict[str, Any] = {}
        self.settings = options.combine({}, given)
        self.unset: frozenset[str] = frozenset()
        """The options that were last given as None, which a resume takes off."""
        self._signature = cache(lambda: Signature(function, names))
        self._origin = self  # A copy keeps the original alive, so that it can still be found by name.

    @property
    def signature(self) -> Signature:
        return self._signature()

    def bind(self, /, *args: Any, **kwargs: Any) -> Self:
        """A new task with these arguments filled in."""
        return self.with_arguments(self.signature.bind(args, kwargs, self.arguments))

    def with_arguments(self, arguments: dict[str, Any]) -> Self:
        bound = copy.copy(self)
        bound.arguments = arguments
        return bound

    def options(self, **changes: Unpack[Options]) -> Self:
        """A new task that runs with these options. Given to a resume or a replay, it takes off those that are None."""
        changed = copy.copy(self)
        changed.settings = options.combine(self.settings, changes)
        nones = {name for name, value in changes.items() if value is None}
        changed.unset = self.unset - changes.keys() | nones
        return changed

    def without(self, names: Collection[str]) -> Self:
        changed = copy.copy(self)
        changed.settings = options.without(self.settings, names)
        return changed

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, R]:
        bound = self.bind(*args, **kwargs)

        async def subtask() -> Any:
            return (await on_current(f"Awaiting the task {self.name}", bound.perform)).value

        return subtask()

    def _reference(self, codec: ReferenceCodec) -> dict[str, Any]:
        return {
            REFERENCE: "task",
            **self._code(codec),
            "args": self.signature.record_each(self.arguments)[0],
            "options": codec.encode_options(self.settings),
        }

    def _restored(self, reference: Mapping[str, Any], codec: ReferenceCodec) -> Self:
        bound = {
            name: self.signature.parameters[name].decode(data) for name, data in reference["args"].items()
        }
        return self.with_arguments(bound).options(**codec.decode_options(reference["options"]))

    def _code(self, codec: ReferenceCodec) -> dict[str, Any]:
        """What finds the task's code again."""
        return {"ref": codec.code(self)}

    def source(self) -> str:
        try:
            return inspect.getsource(self.function)
        except OSError:
            return f"{self.__doc__}{self.function.__code__.co_code!r}"

    async def perform(self, context: TaskContext) -> Step[TaskStart]:
        """Run as the context's next effect. The step's `value` is the result."""
        run = context.run
        info: Info = {"version": VERSION}
        with ReferenceCodec(run.handles) as codec:
            data, arguments = self.signature.record(self.arguments)
            start = TaskStart(self.name, data, codec.encode_options(self.settings))
            if not context.position:
                info |= {"task": self._code(codec), **codec.info()}
        run.task_name = run.task_name or self.name

        async def work(step: Step[TaskStart]) -> None:
            if not context.position:
                known, seq = run.branch.session.objects, step.commit.seq
                known[seq, "task"], known[seq, "arguments"] = self, codec.objects
                for handle, ref in codec.arguments.items():
                    run.handles.link(handle, ref.branch)
            await self.carry_out(arguments, step)

        return await run.attempt(context, start, work, info)

    async def carry_out(self, arguments: dict[str, Any], step: Step[TaskStart]) -> None:
        """Everything after the task's start."""
        run, outer = step.run, step.context
        settings: Options = {**options.inherited(outer.options), **self.settings}
        version = step.commit.info.get("version", 1)
        inner = TaskContext(run, step.at, settings, version, is_ordered=outer.is_ordered)
        inner.task, outer.is_joining = asyncio.current_task(), True
        run.scheduler.enter(inner)
        try:
            try:
                with InContext(inner):
                    result = await self._body(step, inner, arguments)
            finally:
                run.scheduler.leave(inner)
                outer.is_joining = False
            with ReferenceCodec(run.handles) as codec:
                data, step.value = self.signature.result.record(result)
        except Exception as error:
            if not failures.interrupts(error):
                await run.end(step, TaskEnd(error=failures.describe(error)))
            raise
        await run.end(step, TaskEnd(data), codec.info())

    async def _body(self, step: Step[TaskStart], context: TaskContext, arguments: dict[str, Any]) -> object:
        return await self.signature.call(self.function, arguments)

    def __repr__(self) -> str:
        return f"<Task {self.name}>"


def as_task(value: object) -> Task:
    if inspect.iscoroutine(value):
        value.close()
        raise InvalidValue(
            "That is a call, not a task.", hint="Pass the task and its arguments: run(task, argument)."
        )
    if not isinstance(value, Task):
        raise InvalidValue(
            f"{getattr(value, '__name__', value)!r} is not a task.", hint="Decorate it with @sp.task."
        )
    return value
