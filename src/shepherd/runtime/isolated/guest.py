"""The process in the sandbox: runs untrusted source, with `shepherd`'s names pointing at the host."""

from __future__ import annotations

import asyncio
import inspect
import linecache
import os
import sys
from collections import deque
from contextvars import Context, ContextVar, copy_context
from types import ModuleType
from typing import Any

import msgspec

import shepherd
from shepherd.engine.run import SETTLE_TURNS
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.runtime import values
from shepherd.runtime.isolated import proxies
from shepherd.runtime.isolated.peer import Message, Peer
from shepherd.runtime.isolated.signatures import OWN_DEFAULT, Shape, schema_of, shape_of
from shepherd.sandbox.helper.wire import write_all

MODULE = "loaded_task"

_lane: ContextVar[str] = ContextVar("lane", default="")


class Guest(Peer):
    def __init__(self) -> None:
        # The source may print and read as it likes: the pipes move out of its way.
        self._input, output = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        super().__init__(lambda data: write_all(output, data))
        self._inbox: deque[Message] = deque()
        self._arrival = asyncio.Event()
        self._defined: list[proxies.Task | proxies.Tool] = []
        self._scopes: dict[int, proxies.Scope] = {}

    async def work(self) -> None:
        loop = asyncio.get_running_loop()
        loop.set_task_factory(self._make_task)
        loop.add_reader(self._input, self._read)
        while True:
            await self._arrival.wait()
            self._arrival.clear()
            while self._inbox:
                self.receive(self._inbox.popleft())
                for _ in range(SETTLE_TURNS):  # One outcome at a time, so that a race ends as it did before.
                    await asyncio.sleep(0)

    def _read(self) -> None:
        os.set_blocking(self._input, False)
        try:
            self._take(os.read(self._input, 1 << 16))
        except BlockingIOError:
            return

    def _take(self, data: bytes) -> None:
        if not data:
            os._exit(0)
        self._inbox += self.split(data)
        self._arrival.set()

    def _make_task(
        self, loop: Any, coroutine: Any, context: Context | None = None, **more: Any
    ) -> asyncio.Task[Any]:
        context = copy_context() if context is None else context.copy()
        name = f"g{next(self._numbers)}"
        if parent := context.get(_lane):
            context.run(_lane.set, name)
            self.send(Message("spawn", context=parent, value=name))
        task: asyncio.Task[Any] = asyncio.Task(coroutine, loop=loop, context=context, **more)
        if parent:
            task.add_done_callback(lambda _: self.send(Message("exit", context=name)))
        return task

    async def ask(self, op: str, *arguments: object) -> Any:
        return await self.call(op, _lane.get(), arguments)

    def ask_now(self, op: str, *arguments: object) -> Any:
        """For what a body reads without awaiting. Whatever else arrives meanwhile keeps its place."""
        number = self.request(op, _lane.get(), arguments)
        os.set_blocking(self._input, True)
        while not (reply := next((m for m in self._inbox if (m.op, m.id) == ("reply", number)), None)):
            self._take(os.read(self._input, 1 << 16))
        self._inbox.remove(reply)
        return self.result(reply)

    async def serve(self, message: Message) -> Any:
        values.handles.set(self)
        if message.op == "load":
            task = _load(*message.value)
            return self._number(task), self.pack(task.settings)
        _lane.set(message.context)
        number, data = message.value
        callee = self._defined[number]
        signature = callee.signature
        arguments = signature.decode({name: value for name, value in data.items() if value != OWN_DEFAULT})
        if isinstance(callee, proxies.Task) and callee.is_agent:
            instructions, kind = inspect.cleandoc(callee.__doc__ or ""), signature.result
            shown = signature.record_each(arguments)[0]
            result = kind.decode(await self.ask("agent", instructions, shown, schema_of(kind), kind.what))
        else:
            result = await signature.call(callee.function, arguments)
        return signature.result.record(result)[0]

    def _number(self, definition: proxies.Task | proxies.Tool) -> int:
        functions = [each.function for each in self._defined]
        if definition.function not in functions:
            self._defined.append(definition)
        return [*functions, definition.function].index(definition.function)

    def refer(self, value: values.Handle) -> dict[str, Any]:
        if isinstance(value, proxies.Scope):
            return {"$handle": "scope", "host": value.number}
        if not isinstance(value, proxies.Task | proxies.Tool):
            raise InvalidValue("Make tasks and tools with sp.task and sp.tool.")
        reference: dict[str, Any] = {"host": value.number}
        if value.number is None:
            shape = msgspec.to_builtins(shape_of(value.function, value.signature))
            reference = {"guest": self._number(value), "shape": shape}
        if isinstance(value, proxies.Tool):
            return {"$handle": "tool", **reference, "tier": value.tier}
        arguments = self.arguments(value, value.arguments)
        return {"$handle": "task", **reference, "args": arguments, "options": self.pack(value.settings)}

    def arguments(self, callee: proxies.Task | proxies.Tool, given: dict[str, Any]) -> Any:
        """As JSON. The host checks those of its own tasks and tools itself."""
        return callee.signature.record_each(given)[0] if callee.number is None else self.pack(given)

    def follow(self, reference: dict[str, Any]) -> values.Handle:
        number = reference.get("host")
        if number is None:
            own = self._defined[int(reference["guest"])]
            if isinstance(own, proxies.Tool):
                return own
            bound = {name: own.signature.parameters[name].decode(v) for name, v in reference["args"].items()}
            return own.with_arguments(bound).options(**self.unpack(reference["options"]))
        if reference["$handle"] == "scope":
            return self._scopes.setdefault(number, proxies.Scope(number))
        shape = msgspec.convert(reference["shape"], Shape)
        shape.parameters = [each for each in shape.parameters if each.name not in reference["bound"]]
        found: proxies.Task | proxies.Tool = (
            proxies.Task(shape.function(), {}, {})
            if reference["$handle"] == "task"
            else proxies.Tool(shape.function(), "irreversible", None, {})
        )
        found.number = number
        return found


def _load(source: str, name: str) -> proxies.Task:
    sys.modules[MODULE] = module = ModuleType(MODULE)
    linecache.cache["<source>"] = (len(source), None, source.splitlines(keepends=True), "<source>")
    sys.path.append(os.getcwd())
    exec(compile(source, "<source>", "exec", dont_inherit=True), vars(module))
    if not isinstance(task := vars(module).get(name), proxies.Task):
        raise ShepherdError(f"{name} in the loaded source is not a task.", hint="Decorate it with @sp.task.")
    return task


def main() -> None:
    proxies.guest = guest = Guest()
    vars(shepherd).update({name: getattr(proxies, name) for name in proxies.REPLACED})
    guest.pack(None)  # Its import is done while a process that was started ahead waits for its task.
    asyncio.run(guest.work())
