"""`@sp.task`. With a body, Python drives; with only a docstring, the agent loop does."""

from __future__ import annotations

import ast
import dis
import inspect
import keyword
import textwrap
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, Unpack, overload

from shepherd.engine.options import Options
from shepherd.engine.run import Step, TaskContext
from shepherd.errors import InvalidValue
from shepherd.runtime.agent import actions
from shepherd.runtime.agent.instructions import project_instructions
from shepherd.runtime.agent.loop import Agent
from shepherd.runtime.agent.mcp.tools import McpTools
from shepherd.runtime.agent.meta import TYPES, MetaTools
from shepherd.runtime.agent.prompts import prompts_of
from shepherd.runtime.agent.results import Expected
from shepherd.runtime.references import ReferenceCodec
from shepherd.runtime.task import Task
from shepherd.runtime.tool import check_async, local_names
from shepherd.runtime.values import Type
from shepherd.trace import codec
from shepherd.trace.events import TaskStart

R = TypeVar("R")


def docstring_alone(definition: ast.AsyncFunctionDef) -> str | None:
    """Its docstring, which may be empty, if it has nothing else but `pass` or `...`."""
    is_empty = all(
        isinstance(each, ast.Pass) or (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
        for each in definition.body
    )
    return ast.get_docstring(definition, clean=False) or "" if is_empty else None


def _does_nothing(function: Callable[..., Any]) -> bool:
    """By its bytecode, in which `return None` cannot be told from no body at all."""

    async def empty() -> None:
        """A function without a body."""

    one, other = (
        [(each.opname, each.argval) for each in dis.get_instructions(code) if each.opname != "NOP"]
        for code in (function, empty)
    )
    return one == other


def _instructions(function: Callable[..., Any]) -> str | None:
    """The docstring of a function that has no body. Under `python -OO`, only the source has it."""
    if not _does_nothing(function):
        return None
    try:
        source = "if 1:\n" + textwrap.indent(inspect.getsource(function), " ", lambda _: True)
        definition = compile(source, "<task>", "exec", ast.PyCF_ONLY_AST, optimize=0)
    except (OSError, SyntaxError):
        return function.__doc__
    found = next((each for each in ast.walk(definition) if isinstance(each, ast.AsyncFunctionDef)), None)
    if found is None or found.name != function.__code__.co_name:  # The file has changed since.
        return function.__doc__
    if (written := docstring_alone(found)) is None:
        return None
    return function.__doc__ or written.replace("\n ", "\n")


class FunctionTask(Task[R]):
    def __init__(self, function: Callable[..., Awaitable[R]], names: dict[str, Any], given: Options) -> None:
        super().__init__(function, names, given)
        if instructions := _instructions(function):
            self.is_agent, self.__doc__ = True, instructions

    def runs_as_agent(self, version: int) -> bool:
        """Version 1 took a docstring with `return None` for an agent too."""
        return self.is_agent or (version == 1 and bool(self.__doc__) and _does_nothing(self.function))

    async def _body(self, step: Step[TaskStart], context: TaskContext, arguments: dict[str, Any]) -> object:
        if not self.runs_as_agent(context.version):
            return await super()._body(step, context, arguments)
        with ReferenceCodec(context.run.handles):
            data = self.signature.record_each(arguments)[0]
        return await run_agent(
            context, inspect.cleandoc(self.__doc__ or ""), arguments, data, self.signature.result
        )


async def run_agent(
    context: TaskContext, instructions: str, arguments: dict[str, Any], data: dict[str, Any], result: Type
) -> Any:
    """`data` is the arguments as JSON."""
    prompts = prompts_of(context.version)
    guidance = project_instructions(context.run) if prompts.reads_instructions else ""
    async with MetaTools(arguments, data, DefinedTask) as meta:
        tools = [*actions.standard(prompts), *meta.actions()]
        for tool in context.options.get("tools") or ():
            tools += await tool.actions(context) if isinstance(tool, McpTools) else [actions.from_user(tool)]
        parts = [f"<{name}>\n{actions.as_text(value)}\n</{name}>" for name, value in meta.shown.items()]
        if not instructions and len(parts) == 1:  # The argument is the whole prompt, and needs no label.
            parts = [actions.as_text(value) for value in meta.shown.values()]
        prompt = "\n\n".join(filter(None, [instructions, *parts]))
        return await Agent(context, tools, Expected(result, context.version), prompt, guidance).run()


class DefinedTask(FunctionTask[Any]):
    """A docstring task made at run time. The trace holds its whole definition."""

    def __init__(self, name: str, instructions: str, parameters: dict[str, str], returns: str) -> None:
        if bad := [
            each for each in (name, *parameters) if not each.isidentifier() or keyword.iskeyword(each)
        ]:
            raise InvalidValue(
                f"{bad[0]!r} is not a valid name.", hint="Use letters, digits and underscores."
            )
        if bad := [
            kind for kind in (returns, *parameters.values()) if not (isinstance(kind, str) and kind in TYPES)
        ]:
            raise InvalidValue(f"There is no type {bad[0]!r}.", hint=f"Use one of: {', '.join(TYPES)}.")

        async def function() -> None:
            """Stands for the task; the agent loop is its body."""

        function.__name__ = function.__qualname__ = name
        function.__doc__ = instructions
        function.__annotations__ = {
            key: TYPES[kind] for key, kind in {**parameters, "return": returns}.items()
        }
        vars(function)["__signature__"] = inspect.Signature(
            [inspect.Parameter(key, inspect.Parameter.POSITIONAL_OR_KEYWORD) for key in parameters]
        )
        super().__init__(function, {}, {})
        self.is_agent, self.__doc__ = True, instructions
        self._definition = [name, instructions, parameters, returns]

    def _code(self, codec: ReferenceCodec) -> dict[str, Any]:
        return {"ref": self.name, "definition": self._definition}

    def source(self) -> str:
        return codec.encode(self._definition).decode()


def prompted_agent() -> Task:
    """The built-in agent, which does what its one argument says."""
    return DefinedTask("agent", "", {"task": "string"}, "string")


@overload
def task(function: Callable[..., Awaitable[R]], /) -> Task[R]: ...
@overload
def task(**given: Unpack[Options]) -> Callable[[Callable[..., Awaitable[R]]], Task[R]]: ...
def task(function: Any = None, /, **given: Unpack[Options]) -> Any:
    """Make a typed async function a task. A body runs unconfined, in this process; only its effects are recorded."""
    names = local_names(1)

    def decorate(function: Any) -> Task:
        check_async(function, "task")
        made = FunctionTask(function, names, given)
        made.register()
        return made

    return decorate if function is None else decorate(function)
