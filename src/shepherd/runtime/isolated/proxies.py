"""What `import shepherd` means inside a guest. Each of these forwards to the host."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Coroutine, Iterator
from dataclasses import replace
from datetime import UTC, datetime
from functools import cached_property
from random import Random
from typing import Any, Protocol, cast

from shepherd.errors import InvalidValue
from shepherd.runtime import effects, scope
from shepherd.runtime import tool as tools
from shepherd.runtime.agent.task import FunctionTask
from shepherd.runtime.isolated.remote import LENT, Access
from shepherd.runtime.isolated.signatures import schema_of
from shepherd.runtime.task import as_task
from shepherd.runtime.values import Handle, Type
from shepherd.trace import commits
from shepherd.trace.merging import diff

REPLACED = (
    "Commit",
    "Scope",
    "Task",
    "Tool",
    "ask",
    "current",
    "now",
    "random",
    "sh",
    "sleep",
    "task",
    "tool",
    "wrap",
)


class Connection(Protocol):
    async def ask(self, op: str, *arguments: object) -> Any: ...
    def ask_now(self, op: str, *arguments: object) -> Any: ...
    def refer(self, value: Any) -> dict[str, Any]: ...
    def arguments(self, callee: Task | Tool, given: dict[str, Any]) -> Any: ...
    def pack(self, value: object) -> Any: ...
    def unpack(self, data: Any) -> Any: ...
    def marshal(self, value: Any) -> list[Any]: ...
    def unmarshal(self, data: Any) -> Any: ...


guest = cast(Connection, None)
"""Set when the process starts."""


class Task(FunctionTask[Any]):
    number: int | None = None
    """What the host knows it by, if it is one of the host's."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return Scope(None).run(self, *args, **kwargs)


class Tool(tools.Tool[Any, Any]):
    number: int | None = None

    def __class_getitem__(cls, _: object) -> type[Tool]:
        return cls

    def __call__(self, *args: Any, **kwargs: Any) -> ToolUse:
        return ToolUse(self, self.signature.bind(args, kwargs, {}))


class ToolUse(tools.ToolUse[Any]):
    @cached_property
    def _coroutine(self) -> Coroutine[Any, Any, Any]:
        return Scope(None).emit(self)


def task(function: Any = None, /, **given: Any) -> Any:
    names = tools.local_names(1)

    def decorate(function: Callable[..., Awaitable[Any]]) -> Task:
        tools.check_async(function, "task")
        return Task(function, names, given)  # type: ignore[arg-type]

    return decorate if function is None else decorate(function)


def tool(function: Any = None, /, *, tier: tools.Tier = "irreversible", compensate: object = None) -> Any:
    names = tools.local_names(1)
    if compensate is not None:
        raise InvalidValue(
            "A loaded tool cannot be compensated: its process ends with the task.", hint="Pass the tool in."
        )

    def decorate(function: Callable[..., Awaitable[Any]]) -> Tool:
        tools.check_async(function, "tool")
        return Tool(function, tier, None, names)

    return decorate if function is None else decorate(function)


class Remote:
    """An object of the host's. A subclass gets a forwarding member for each that `LENT` lists for its kind."""

    def __init__(self, number: int | None) -> None:
        self.number = number

    def __init_subclass__(cls, kind: type) -> None:
        for name, access in LENT[kind].items():
            if name not in vars(cls):
                setattr(cls, name, _forwarder(name, access))
        PROXIES[kind.__name__] = cls

    def _request(self, name: str, /, *args: object, **kwargs: object) -> tuple[object, ...]:
        if name in ("__exit__", "__aexit__"):
            args = ()  # An exception stays here, and goes on its way.
        target = None if self.number is None else guest.refer(self)
        return target, name, guest.marshal(args), guest.marshal(kwargs)


PROXIES: dict[str, type[Remote]] = {}


def _forwarder(name: str, access: Access) -> Any:
    def method(self: Remote, /, *args: object, **kwargs: object) -> Any:
        return guest.unmarshal(guest.ask_now("use", *self._request(name, *args, **kwargs)))

    async def coroutine(self: Remote, /, *args: object, **kwargs: object) -> Any:
        return guest.unmarshal(await guest.ask("use", *self._request(name, *args, **kwargs)))

    return {"value": property(method), "method": method, "async": coroutine}[access]


class Commit(Remote, kind=commits.Commit):
    id: str

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Commit) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)


class Diff(Remote, kind=diff.Diff):
    changes: list[diff.Change]

    def __iter__(self) -> Iterator[diff.Change]:
        return iter(self.changes)


class Scope(Remote, Handle, kind=scope.Scope):
    """With no number, it is the scope of the running task. The methods here give results their own types."""

    async def run(self, task: Task, /, *args: Any, **kwargs: Any) -> Any:
        bound = as_task(task).bind(*args, **kwargs)
        return task.signature.result.decode(await guest.ask("run", *self._request("run", bound)))

    async def resume(self, task: Task | None = None, **more: Any) -> Any:
        data = await guest.ask("run", *self._request("resume", task, **more))
        return task.signature.result.decode(data) if task else guest.unpack(data)

    async def step(self, task: Task | None = None, /, *args: Any, **kwargs: Any) -> Any:
        given = (None, *args, *kwargs.values()) if task is None else (as_task(task).bind(*args, **kwargs),)
        return await _forwarder("step", "async")(self, *given)

    async def replay(self, task: Task | None = None, **more: Any) -> Any:
        done = await _forwarder("replay", "async")(self, task, **more)
        return replace(done, result=task.signature.result.decode(guest.pack(done.result))) if task else done

    async def emit(self, effect: object) -> Any:
        if not isinstance(effect, ToolUse):
            return await _forwarder("emit", "async")(self, effect)
        tool = cast(Tool, effect.tool)
        target, arguments = self._request("emit")[0], guest.arguments(tool, effect.arguments)
        return tool.signature.result.decode(await guest.ask("tool", target, guest.refer(tool), arguments))


for _kind in LENT:
    if _kind.__name__ not in PROXIES:
        type(_kind.__name__, (Remote,), {}, kind=_kind)


def current() -> Any:
    return guest.unmarshal(guest.ask_now("current"))


async def sh(command: str, *, timeout: float | None = 600) -> Any:
    return await Scope(None).emit(effects.shell_intent(command, timeout))


async def sleep(seconds: float) -> None:
    await Scope(None).emit(effects.sleep_intent(seconds))


async def ask(prompt: str, /, returns: Any = str, **given: object) -> Any:
    kind = Type(returns, "The reply")
    return kind.decode(await guest.ask("ask", prompt, schema_of(kind), guest.pack(given)))


def wrap(command: object) -> Any:
    raise InvalidValue(
        "A loaded task cannot wrap a program, which would get the user's logins.",
        hint="Pass the wrapped task in as an argument. To optimise its files, give `optimize` that task itself.",
    )


def now() -> datetime:
    return datetime.fromtimestamp(guest.ask_now("observe", "now"), UTC)


def random() -> Random:
    return Random(guest.ask_now("observe", "random"))
