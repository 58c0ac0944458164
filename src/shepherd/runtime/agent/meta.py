"""The extra tools of an agent whose task takes tasks or scopes. They use the same calls as any meta-agent."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from typing import Any, Self

from shepherd.engine.current import current_branch
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.presentation.summary import summary
from shepherd.runtime.agent.actions import Action, Turn, as_text, builtin, open_parameters, shown_output
from shepherd.runtime.scope import Scope, scope_of
from shepherd.runtime.task import Task
from shepherd.runtime.tool import Tool
from shepherd.trace.commits import Commit

TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list[Any],
    "object": dict[str, Any],
}
"""Those that a task made at run time can take and return."""
_SHOWN_STEPS = 60
_ACTIONS = ("shell.outcome", "tool.outcome", "write.outcome", "edit.outcome")


def plain(value: Any) -> Any:
    from pydantic_core import to_jsonable_python

    return to_jsonable_python(value, bytes_mode="base64", fallback=lambda each: f"<{type(each).__name__}>")


_TOOLS = {
    "fork": (
        "fork",
        "Make a new scope: a copy of the files and conversation of a scope (by default self, yours), "
        "as they are now or were at a step.",
        "",
        "scope:string step:integer",
    ),
    "start": (
        "start",
        "Start a task in the background, in a scope or else in a new fork of self. Without a task, carry on "
        "the scope's unfinished one. Tasks still running when you finish are stopped.",
        "",
        "task:string scope:string arguments:object",
    ),
    "wait": (
        "wait",
        "Wait until a scope's task has ended, or has taken that many more actions.",
        "scope:string",
        "actions:integer",
    ),
    "read": (
        "read",
        "Show a scope's steps (by default the latest), its status and its changes.",
        "scope:string",
        "from_step:integer",
    ),
    "bash_in": (
        "bash_in",
        "Run a bash command in another scope.",
        "scope:string command:string",
    ),
    "inject": (
        "inject",
        "Add a message to the next turn of the agent in a scope.",
        "scope:string text:string",
    ),
    "revert": (
        "revert",
        "Stop a scope's task, and move its files and conversation back to a step.",
        "scope:string step:integer",
    ),
    "merge": (
        "merge",
        "Merge a scope's changes into another, by default self.",
        "scope:string",
        "into:string",
    ),
    "discard": (
        "discard",
        "Stop a scope's task and drop the scope.",
        "scope:string",
    ),
    "define": (
        "define_task",
        f"Define a task for a new agent. parameters maps names to types. The types are: {', '.join(TYPES)}.",
        "name:string instructions:string",
        "parameters:object returns:string",
    ),
}
"""By method: the tool's name, its description, and its required and optional parameters."""


class MetaTools:
    """The model knows scopes and tasks by their arguments' names, and its forks as fork1, fork2 and so on.

    Branch names and commit ids stay out of the conversation, so that it is the same in every fork.
    """

    def __init__(
        self, arguments: dict[str, Any], recorded: dict[str, Any], define: Callable[..., Task]
    ) -> None:
        self._new_task = define
        self._scopes: dict[str, Scope] = {}
        self._tasks: dict[str, Task] = {}
        self._running: dict[str, asyncio.Future[Any]] = {}
        self._forks = 0
        self.shown = {name: self._describe(name, arguments[name], data) for name, data in recorded.items()}
        """The arguments as the prompt gives them."""

    def _describe(self, name: str, value: Any, data: Any) -> Any:
        if isinstance(value, Scope):
            self._scopes[name] = value
            return f"The scope named {name}."
        if isinstance(value, Task):
            self._tasks[name] = value
            schema = as_text(open_parameters(value.signature, value.arguments))
            return f"The task named {name}. {' '.join((value.__doc__ or '').split())} Arguments: {schema}"
        if isinstance(value, Tool):
            return f"The tool {value.name}."
        if isinstance(value, list | tuple) and isinstance(data, list):
            return [
                self._describe(f"{name}.{n}", *pair) for n, pair in enumerate(zip(value, data, strict=True))
            ]
        if isinstance(value, dict) and isinstance(data, dict):
            return {
                key: self._describe(f"{name}.{key}", item, data[key])
                for key, item in zip(data, value.values(), strict=True)
            }
        return data

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        for future in self._running.values():
            future.cancel()
        await asyncio.gather(*self._running.values(), return_exceptions=True)

    def actions(self) -> list[Action]:
        if not self._scopes and not self._tasks:
            return []
        self._scopes.setdefault("self", scope_of(current_branch("An agent")))
        return [builtin(*tool)(getattr(self, f"_{method}")) for method, tool in _TOOLS.items()]

    def _scope(self, name: str, *, other: bool = False) -> Scope:
        if name not in self._scopes:
            raise InvalidValue(f"There is no scope {name}. The scopes are: {', '.join(self._scopes)}.")
        if other and name == "self":
            raise InvalidValue("That cannot be done to self.", hint="Use a fork.")
        return self._scopes[name]

    def _step(self, scope: str, step: int) -> Commit:
        log = self._scope(scope).log()
        if not 0 <= step < len(log):
            raise InvalidValue(f"The steps of {scope} run from 0 to {len(log) - 1}.")
        return log[step]

    async def _new(self, scope: str, step: int | None) -> str:
        fork = await self._scope(scope).fork(None if step is None else self._step(scope, step))
        self._forks += 1
        self._scopes[name := f"fork{self._forks}"] = fork
        return name

    async def _fork(self, turn: Turn, scope: str = "self", step: int | None = None) -> str:
        return f"Made the scope {await self._new(scope, step)}."

    async def _start(
        self, turn: Turn, task: str = "", scope: str = "", arguments: dict[str, Any] | None = None
    ) -> str:
        if task not in self._tasks and (task or not scope):
            raise InvalidValue(f"Name a task. The tasks are: {', '.join(self._tasks) or 'none; define one'}.")
        if scope in self._running and not self._running[scope].done():
            raise InvalidValue(f"A task is running in {scope} already.", hint="Wait for it, or use a fork.")
        chosen = None
        if task:
            data = turn.prompts.data(arguments or {}, "Give a task or scope by its name.")
            chosen = self._with_arguments(self._tasks[task], data)
        scope = scope or await self._new("self", None)
        target = self._scope(scope, other=True)
        self._running[scope] = future = asyncio.ensure_future(
            target.run(chosen) if chosen else target.resume()
        )
        future.add_done_callback(lambda done: done.cancelled() or done.exception())
        return f"Started in {scope}."

    def _with_arguments(self, task: Task, data: dict[str, Any]) -> Task:
        known: dict[str, Any] = {**self._scopes, **self._tasks}
        kinds = task.signature.parameters
        named = {
            key: known[value]
            for key, value in data.items()
            if key in kinds
            and kinds[key].annotation in (Task, Scope)
            and isinstance(value, str)
            and value in known
        }
        rest = {key: value for key, value in data.items() if key not in named}
        return task.with_arguments(task.signature.decode(rest, {**task.arguments, **named}))

    def _status(self, scope: str) -> str:
        if (future := self._running.get(scope)) is None:
            return f"You have started no task in {scope}."
        if not future.done():
            return f"The task in {scope} is running."
        if (error := future.exception()) is not None:
            return f"The task in {scope} failed: {type(error).__name__}: {error}"
        return f"The task in {scope} returned: {as_text(plain(future.result()))}"

    async def _wait(self, turn: Turn, scope: str, actions: int = 0) -> str:
        target = self._scope(scope, other=True)

        async def count() -> None:
            seen = 0
            async for commit in target.watch():
                if (seen := seen + (commit.event.kind in _ACTIONS)) >= actions:
                    return

        if (future := self._running.get(scope)) is not None and not future.done():
            counting = [asyncio.ensure_future(count())] if actions > 0 else []
            try:
                await asyncio.wait([future, *counting], return_when=asyncio.FIRST_COMPLETED)
            finally:
                for each in counting:
                    each.cancel()
        return self._status(scope)

    async def _read(self, turn: Turn, scope: str, from_step: int | None = None) -> str:
        target = self._scope(scope, other=True)
        log = [commit for commit in target.log() if commit.event.kind not in ("value", "scope.outcome")]
        steps = (
            log[-_SHOWN_STEPS:]
            if from_step is None
            else [c for c in log if c.index >= from_step][:_SHOWN_STEPS]
        )
        lines = [
            f"{commit.index} {commit.event.kind} {' '.join(summary(commit.event).split())[:200]}"
            for commit in steps
        ]
        return "\n".join([self._status(scope), *lines, (await target.diff()).patch()[:6000] or "No changes."])

    async def _bash_in(self, turn: Turn, scope: str, command: str) -> str:
        return shown_output(await self._scope(scope).sh(command), 600)

    async def _inject(self, turn: Turn, scope: str, text: str) -> str:
        await self._scope(scope, other=True).inject(text)
        return "Injected."

    async def _revert(self, turn: Turn, scope: str, step: int) -> str:
        await self._scope(scope, other=True).revert(self._step(scope, step))
        return f"Reverted {scope} to step {step}. Use start to carry on from there."

    async def _merge(self, turn: Turn, scope: str, into: str = "self") -> str:
        report = await self._scope(into).merge(self._scope(scope))
        return f"Merged. Changed: {', '.join(report.paths) or 'nothing'}."

    async def _discard(self, turn: Turn, scope: str) -> str:
        await self._scope(scope, other=True).discard()
        del self._scopes[scope]
        return f"Discarded {scope}."

    async def _define(
        self,
        turn: Turn,
        name: str,
        instructions: str,
        parameters: dict[str, Any] | None = None,
        returns: str = "string",
    ) -> str:
        if name in self._tasks:
            raise ShepherdError(f"There is a task {name} already.", hint="Choose another name.")
        self._tasks[name] = self._new_task(name, instructions, parameters or {}, returns)
        return f"Defined the task {name}."
