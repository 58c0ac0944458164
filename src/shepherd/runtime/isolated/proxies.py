"""What `import shepherd` means inside a guest. Each of these forwards to the host."""

from __future__ import annotations

import base64
import os
from collections.abc import Awaitable, Callable, Coroutine
from dataclasses import dataclass
from datetime import UTC, datetime
from random import Random
from typing import TYPE_CHECKING, Any, cast

import msgspec

from shepherd.errors import InvalidValue, ShepherdError
from shepherd.runtime import task as tasks
from shepherd.runtime import tool as tools
from shepherd.runtime.compensation import UndoReport
from shepherd.runtime.isolated.signatures import schema_of
from shepherd.runtime.merging import MergeReport
from shepherd.runtime.values import Handle, Type
from shepherd.trace import events
from shepherd.trace.layout import PathLike
from shepherd.trace.messages import Message, Usage

if TYPE_CHECKING:
    from shepherd.runtime.isolated.guest import Guest

REPLACED = ("Commit", "Scope", "Task", "Tool", "ask", "current", "now", "random", "sh", "task", "tool")

guest = cast("Guest", None)
"""Set when the process starts."""


class Task(tasks.Task):
    number: int | None = None
    """What the host knows it by, if it is one of the host's."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Coroutine[Any, Any, Any]:
        return Scope(None).run(self, *args, **kwargs)


class Tool(tools.Tool[Any, Any]):
    number: int | None = None

    def __class_getitem__(cls, _: object) -> type[Tool]:
        return cls

    async def __call__(self, *args: Any, **kwargs: Any) -> Any:  # type: ignore[override]
        arguments = guest.arguments(self, self.signature.bind(args, kwargs, {}))
        return self.signature.result.decode(await guest.ask("tool", guest.refer(self), arguments))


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


class Commit(msgspec.Struct, frozen=True, eq=False):
    id: str
    index: int
    parents: tuple[str, ...]
    tree: str
    seq: int
    event: events.AnyEvent

    def read(self, path: PathLike) -> bytes:
        return base64.b64decode(guest.ask_now("commit.read", self.seq, os.fsdecode(path)))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Commit) and other.id == self.id

    def __hash__(self) -> int:
        return hash(self.id)


@dataclass(frozen=True)
class Diff:
    paths: list[str]
    text: str

    def patch(self) -> str:
        return self.text

    __str__ = patch

    def __len__(self) -> int:
        return len(self.paths)


def _at(ref: object) -> object:
    return ref.head.seq if isinstance(ref, Scope) else ref.seq if isinstance(ref, Commit) else ref


class Scope(Handle):
    """With no number, it is the scope of the running task."""

    def __init__(self, number: int | None) -> None:
        self.number = number

    def _now(self, method: str) -> Any:
        return guest.ask_now("scope", guest.refer(self), method)

    async def _do(self, method: str, *arguments: object) -> Any:
        return await guest.ask(
            "scope", None if self.number is None else guest.refer(self), method, *arguments
        )

    def __getattr__(self, name: str) -> Any:
        if name in (
            "annotate",
            "apply",
            "bisect",
            "budget",
            "emit",
            "intercept",
            "paused",
            "replay",
            "sync",
            "watch",
        ):
            raise ShepherdError(
                f"scope.{name} is not open to a loaded task.", hint="Call it from the code that loads it."
            )
        raise AttributeError(f"A scope has no attribute {name!r}")

    @property
    def name(self) -> str:
        return str(self._now("name"))

    @property
    def head(self) -> Commit:
        return msgspec.convert(self._now("head"), Commit)

    @property
    def usage(self) -> Usage:
        return msgspec.convert(self._now("usage"), Usage)

    def log(self) -> list[Commit]:
        return msgspec.convert(self._now("log"), list[Commit])

    def messages(self) -> list[Message]:
        return msgspec.convert(self._now("messages"), list[Message])

    async def sh(self, command: str, *, timeout: float | None = 600) -> events.ShellOutcome:
        return msgspec.convert(await self._do("sh", command, timeout), events.ShellOutcome)

    async def read(self, path: PathLike) -> bytes:
        return base64.b64decode(await self._do("read", os.fsdecode(path)))

    async def write(self, path: PathLike, data: bytes | str) -> None:
        content = data.encode(errors="surrogateescape") if isinstance(data, str) else data
        await self._do("write", os.fsdecode(path), base64.b64encode(content).decode())

    async def run(self, task: Task, /, *args: Any, **kwargs: Any) -> Any:
        bound = tasks.as_task(task).bind(*args, **kwargs)
        return task.signature.result.decode(await self._do("run", guest.refer(bound)))

    async def resume(self, task: Task | None = None) -> Any:
        data = await self._do("resume", task and guest.refer(task))
        return task.signature.result.decode(data) if task else guest.unpack(data)

    async def fork(
        self, at: Commit | None = None, *, name: str | None = None, model: str | None = None
    ) -> Any:
        return guest.unpack(await self._do("fork", _at(at), name, model))

    async def merge(self, child: Scope, *, on_conflict: str = "raise") -> MergeReport:
        return msgspec.convert(await self._do("merge", guest.pack(child), on_conflict), MergeReport)

    async def revert(self, to: Commit) -> UndoReport:
        return msgspec.convert(await self._do("revert", _at(to)), UndoReport)

    async def discard(self) -> UndoReport:
        return msgspec.convert(await self._do("discard"), UndoReport)

    async def inject(self, text: str) -> None:
        await self._do("inject", text)

    async def diff(self, other: Commit | Scope | None = None) -> Diff:
        return Diff(*await self._do("diff", _at(other)))


def current() -> Any:
    return guest.unpack(guest.ask_now("current"))


async def sh(command: str, *, timeout: float | None = 600) -> events.ShellOutcome:
    return await Scope(None).sh(command, timeout=timeout)


async def ask(prompt: str, /, returns: Any = str, **given: object) -> Any:
    kind = Type(returns, "The reply")
    return kind.decode(await guest.ask("ask", prompt, schema_of(kind), guest.pack(given)))


def now() -> datetime:
    return datetime.fromtimestamp(guest.ask_now("observe", "now"), UTC)


def random() -> Random:
    return Random(guest.ask_now("observe", "random"))
