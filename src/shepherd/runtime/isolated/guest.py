"""The process in the sandbox: runs untrusted source, with `shepherd`'s names pointing at the host."""

from __future__ import annotations

import asyncio
import gc
import inspect
import linecache
import os
import random
import sys
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from types import ModuleType
from typing import Any

import msgspec

import shepherd
from shepherd.engine import hooks
from shepherd.engine.interception import maybe_await
from shepherd.engine.scheduler import TaskNode, current_node
from shepherd.errors import InvalidValue, ShepherdError
from shepherd.runtime import values
from shepherd.runtime.isolated import proxies
from shepherd.runtime.isolated.peer import Message, Peer
from shepherd.runtime.isolated.relay import GuestScheduler
from shepherd.runtime.isolated.signatures import OWN_DEFAULT, Shape, schema_of, shape_of
from shepherd.runtime.values import REFERENCE
from shepherd.sandbox.helper.wire import write_all

MODULE = "loaded_task"


class Guest(Peer):
    def __init__(self) -> None:
        # The source may print and read as it likes: the pipes move out of its way.
        self._input, output = os.dup(0), os.dup(1)
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        os.dup2(2, 1)
        super().__init__(lambda data: write_all(output, data))
        self._defined: list[proxies.Task | proxies.Tool] = []
        self._callbacks: list[Callable[..., object]] = []
        self._lent: dict[int, proxies.Remote] = {}

    async def work(self, ready: str) -> None:
        self._scheduler = GuestScheduler(self.send, lambda message: self.receive(message, Context()))
        with hooks.installed():
            asyncio.get_running_loop().add_reader(self._input, self._read)
            write_all(2, ready.encode())
            await asyncio.Event().wait()

    def _read(self, *, blocking: bool = False) -> None:
        os.set_blocking(self._input, blocking)
        try:
            data = os.read(self._input, 1 << 16)
        except BlockingIOError:
            return
        if not data:
            os._exit(0)
        self._scheduler.inbox += self.split(data)
        self._scheduler.poke()

    async def ask(self, op: str, *arguments: object) -> Any:
        return await self.call(op, _own_name(), arguments)

    def ask_now(self, op: str, *arguments: object) -> Any:
        """For what a body reads without awaiting. Whatever else arrives meanwhile keeps its place."""
        number, inbox = self.request(op, _own_name(), arguments), self._scheduler.inbox
        while not (reply := next((m for m in inbox if (m.op, m.id) == ("reply", number)), None)):
            self._read(blocking=True)
        inbox.remove(reply)
        self._scheduler.taken += 1
        return self.result(reply)

    async def serve(self, message: Message) -> Any:
        is_ordered, *data = message.value
        values.handles.set(self)
        if message.op == "load":
            task = _load(*data)
            return self._number(task), self.pack(task.settings)
        self._scheduler.nodes[message.context] = node = TaskNode(
            self._scheduler, message.context, is_ordered=is_ordered
        )
        node.task = asyncio.current_task()
        current_node.set(node)
        try:
            if message.op == "callback":
                return self.marshal(await maybe_await(self._callbacks[data[0]](*self.unmarshal(data[1]))))
            return await self._run(self._defined[data[0]], *data[1:])
        finally:
            del self._scheduler.nodes[message.context]

    async def _run(self, callee: proxies.Task | proxies.Tool, data: dict[str, Any], version: int) -> Any:
        signature = callee.signature
        arguments = signature.decode({name: value for name, value in data.items() if value != OWN_DEFAULT})
        if isinstance(callee, proxies.Task) and callee.runs_as_agent(version):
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

    def crosses_by_reference(self, value: object) -> bool:
        return isinstance(value, proxies.Remote | values.Handle) or callable(value)

    def refer(self, value: Any) -> dict[str, Any]:
        if isinstance(value, proxies.Remote):
            return {REFERENCE: type(value).__name__, "host": value.number}
        if not isinstance(value, values.Handle):
            self._callbacks.append(value)
            name = getattr(value, "__name__", type(value).__name__)
            return {REFERENCE: "function", "guest": len(self._callbacks) - 1, "name": name}
        if not isinstance(value, proxies.Task | proxies.Tool):
            raise InvalidValue("Make tasks and tools with sp.task and sp.tool.")
        reference: dict[str, Any] = {"host": value.number}
        if value.number is None:
            shape = msgspec.to_builtins(shape_of(value.function, value.signature))
            reference = {"guest": self._number(value), "shape": shape}
        if isinstance(value, proxies.Tool):
            return {REFERENCE: "tool", **reference, "tier": value.tier}
        arguments = self.arguments(value, value.arguments)
        return {REFERENCE: "task", **reference, "args": arguments, "options": self.pack(value.settings)}

    def arguments(self, callee: proxies.Task | proxies.Tool, given: dict[str, Any]) -> Any:
        """As JSON. The host checks those of its own tasks and tools itself."""
        if callee.number is None:
            return callee.signature.record_each(given)[0]
        return {name: self.pack(value) for name, value in given.items()}

    def follow(self, reference: dict[str, Any]) -> Any:
        number, kind = reference.get("host"), reference[REFERENCE]
        if number is None:
            own = self._defined[int(reference["guest"])]
            if isinstance(own, proxies.Tool):
                return own
            bound = {name: own.signature.parameters[name].decode(v) for name, v in reference["args"].items()}
            return own.with_arguments(bound).options(**self.unpack(reference["options"]))
        if kind in proxies.PROXIES:
            lent = self._lent.setdefault(number, proxies.PROXIES[kind](number))
            if "fields" in reference:
                vars(lent).update(self.unmarshal(reference["fields"]))
            return lent
        shape = msgspec.convert(reference["shape"], Shape)
        shape.parameters = [each for each in shape.parameters if each.name not in reference["bound"]]
        found: proxies.Task | proxies.Tool = (
            proxies.Task(shape.function(), {}, {})
            if kind == "task"
            else proxies.Tool(shape.function(), "irreversible", None, {})
        )
        found.number = number
        return found


def _own_name() -> str:
    node = current_node.get()
    return node.position if node else ""


def _load(source: str, name: str) -> proxies.Task:
    sys.modules[MODULE] = module = ModuleType(MODULE)
    linecache.cache["<source>"] = (len(source), None, source.splitlines(keepends=True), "<source>")
    random.seed()  # Forks of one image would all draw the same.
    exec(compile(source, "<source>", "exec", dont_inherit=True), vars(module))
    if not isinstance(task := vars(module).get(name), proxies.Task):
        raise ShepherdError(f"{name} in the loaded source is not a task.", hint="Decorate it with @sp.task.")
    return task


def main(imports: str = "", ready: str = "") -> None:
    """For a process that is to be forked: it runs the `imports`, and then writes `ready` to its standard error."""
    proxies.guest = guest = Guest()
    vars(shepherd).update({name: getattr(proxies, name) for name in proxies.REPLACED})
    guest.pack(None)  # Its import is done while a process that was started ahead waits for its task.
    sys.path.append(os.getcwd())
    with suppress(Exception):  # Loading the source will meet the same error, and report it.
        exec(imports, {})
    gc.freeze()  # A collection in a fork would copy every page that it shares.
    asyncio.run(guest.work(ready))
