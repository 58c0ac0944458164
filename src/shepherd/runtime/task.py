"""`@sp.task`: a typed async function. With a body, Python drives; with only a docstring, the agent loop does."""

from __future__ import annotations

import copy
import dis
import inspect
from collections.abc import Awaitable, Callable, Coroutine
from functools import cache
from typing import Any, Unpack, overload

from shepherd.engine import failures, options
from shepherd.engine.code import Definition
from shepherd.engine.current import on_current
from shepherd.engine.options import Options
from shepherd.engine.run import Step
from shepherd.engine.scheduler import TaskContext, in_context
from shepherd.errors import InvalidValue
from shepherd.runtime.references import ReferenceCodec
from shepherd.runtime.tool import check_async, local_names
from shepherd.runtime.values import Handle, Signature
from shepherd.trace.events import TaskEnd, TaskStart


async def _only_a_docstring() -> None:
    """The shape of a function without a body."""


def _instructions(function: Callable[..., Any]) -> list[tuple[str, object]]:
    return [(each.opname, each.argval) for each in dis.get_instructions(function) if each.opname != "NOP"]


class Task(Definition, Handle):
    """Run it with `scope.run`, or await a call of it inside another task."""

    def __init__(
        self, function: Callable[..., Awaitable[Any]], names: dict[str, Any], given: Options
    ) -> None:
        super().__init__(function)
        self.is_agent = bool(function.__doc__) and _instructions(function) == _instructions(_only_a_docstring)
        self.arguments: dict[str, Any] = {}
        self.settings = options.combine({}, given)
        self._signature = cache(lambda: Signature(function, names))
        self._origin = self  # A copy keeps the original alive, so that it can still be found by name.

    @property
    def signature(self) -> Signature:
        return self._signature()

    def bind(self, /, *args: Any, **kwargs: Any) -> Task:
        """A new task with these arguments filled in."""
        return self.with_arguments(self.signature.bind(args, kwargs, self.arguments))

    def with_arguments(self, arguments: dict[str, Any]) -> Task:
        bound = copy.copy(self)
        bound.arguments = arguments
        return bound

    def options(self, **changes: Unpack[Options]) -> Task:
        """A new task that runs with these options."""
        changed = copy.copy(self)
        changed.settings = options.combine(self.settings, changes)
        return changed

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        bound = self.bind(*args, **kwargs)

        async def subtask() -> Any:
            return (await on_current(f"Awaiting the task {self.name}", bound.perform)).value

        return subtask()

    def _reference(self, table: ReferenceCodec) -> dict[str, Any]:
        return {
            "$handle": "task",
            **self._code(table),
            "args": self.signature.record_each(self.arguments)[0],
            "options": table.encode_options(self.settings),
        }

    def _code(self, table: ReferenceCodec) -> dict[str, Any]:
        """What finds the task's code again."""
        return {"ref": table.code(self)}

    def source(self) -> str:
        try:
            return inspect.getsource(self.function)
        except OSError:
            return f"{self.__doc__}{self.function.__code__.co_code!r}"

    async def perform(self, context: TaskContext) -> Step:
        """Run as the lane's next effect. The step's `value` is the result."""
        run, top = context.run, not context.run.root
        with run.references.table() as table:
            data, arguments = self.signature.record(self.arguments)
            start = TaskStart(self.name, data, table.encode_options(self.settings))
            info = {"task": self._code(table), **table.info()} if top else {}
        run.task_name = run.task_name or self.name
        async with run.attempt(context, start, info) as step:
            if top:
                run.branch.session.started[step.commit.seq] = (self, table.objects)
                for handle, scope in table.arguments.items():
                    run.references.link(handle, scope._branch)
            return await self.carry_out(step, arguments)

    async def carry_out(self, step: Step, arguments: dict[str, Any]) -> Step:
        """Everything after the task's start."""
        run = step.run
        inner = TaskContext(
            run,
            step.at,
            {**options.inherited(step.context.options), **self.settings},
            in_tool=step.context.in_tool,
        )
        try:
            with in_context(inner):
                result = await self._body(step, inner, arguments)
            with run.references.table() as table:
                data, step.value = self.signature.result.record(result)
        except Exception as error:
            if not failures.interrupts(error):
                await run.end(step, TaskEnd(error=failures.describe(error)))
            raise
        step.result = await run.end(step, TaskEnd(data), table.info())
        return step

    async def _body(self, step: Step, context: TaskContext, arguments: dict[str, Any]) -> object:
        if not self.is_agent:
            return await self.signature.call(self.function, arguments)
        from shepherd.runtime.agent.loop import run_agent

        with context.run.references.table():
            data = self.signature.record_each(arguments)[0]
        return await run_agent(
            context, inspect.cleandoc(self.__doc__ or ""), arguments, data, self.signature.result
        )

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


@overload
def task(function: Callable[..., Awaitable[Any]], /) -> Task: ...
@overload
def task(**given: Unpack[Options]) -> Callable[[Callable[..., Awaitable[Any]]], Task]: ...
def task(function: Any = None, /, **given: Unpack[Options]) -> Any:
    """Make a typed async function a task. A body runs unconfined, in this process; only its effects are recorded."""
    names = local_names(1)

    def decorate(function: Any) -> Task:
        check_async(function, "task")
        made = Task(function, names, given)
        made.register()
        return made

    return decorate if function is None else decorate(function)
