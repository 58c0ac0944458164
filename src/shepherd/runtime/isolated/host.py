"""The host's end: serves a guest, and keeps what it may name."""

from __future__ import annotations

import asyncio
from collections.abc import Callable
from contextvars import Context
from typing import Any, Self

import msgspec

from shepherd.engine.options import Options
from shepherd.engine.run import VERSION, Step, current_context, out_of_time
from shepherd.errors import ShepherdError
from shepherd.runtime.isolated.peer import Message, Peer
from shepherd.runtime.isolated.process import GuestProcess, Guests
from shepherd.runtime.isolated.relay import Mirror
from shepherd.runtime.isolated.remote import COMMIT_FIELDS, LENT
from shepherd.runtime.isolated.services import Services
from shepherd.runtime.isolated.signatures import shape_of
from shepherd.runtime.task import Task
from shepherd.runtime.tool import Tool
from shepherd.runtime.values import REFERENCE
from shepherd.trace.commits import Commit
from shepherd.trace.events import TaskStart

_CANCEL_SECONDS = 5.0


class Host(Peer):
    """Talks to one guest. Nothing that arrives is trusted."""

    trusted = False

    def __init__(
        self,
        step: Step[TaskStart],
        timeout: float | None,
        define: Callable[[Host, dict[str, Any]], Task | Tool[Any, Any]],
        imports: str,
    ) -> None:
        """`define` makes the stand-in for one of the guest's own tasks or tools. `imports` may be run ahead."""
        super().__init__(lambda data: self._process.write(data))
        self._step = step
        self._timeout = timeout
        self._define = define
        self._imports = imports
        self._objects: list[object] = []
        self._numbered: dict[object, int] = {}
        self._mirror = Mirror(self.send)
        self._services = Services(self, step.branch.policy)

    async def __aenter__(self) -> Self:
        branch, scheduler = self._step.branch, self._step.run.scheduler
        with scheduler.busy():
            guests = branch.session.shared(Guests)
            self._process: GuestProcess = await guests.take(self._step.commit, branch.policy, self._imports)
        self._process.on_output = self._read
        self._process.ended.add_done_callback(lambda task: task.cancelled() or self.end(task.result()))
        self._alarm = self._timeout and asyncio.get_running_loop().call_later(
            self._timeout, lambda: self.end(out_of_time(branch)), context=Context()
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.end(ShepherdError("The loaded task that defined this has ended.", hint="Load its source again."))
        if self._alarm:
            self._alarm.cancel()
        self._process.ended.cancel()
        with self._step.run.scheduler.busy():
            await asyncio.wait([self._process.ended])
        await self.stop_serving()
        await self._services.close()

    def end(self, why: ShepherdError) -> None:
        super().end(why)
        self._mirror.close()

    def send(self, message: Message) -> None:
        if not self.ended:
            self._mirror.set_busy()
            super().send(message)

    def _read(self, data: bytes) -> None:
        for message in () if self.ended else self.split(data):
            if not self._mirror.take(message):
                self.receive(message, self._mirror.contexts.get(message.context, Context()).copy())

    async def serve(self, message: Message) -> Any:
        if message.context not in self._mirror.contexts:
            raise ShepherdError("Effects work only inside a task that is still running.")
        return await self._services.serve(message.op, message.value)

    async def _ask(self, op: str, *arguments: object, patience: float = _CANCEL_SECONDS) -> Any:
        """Have the guest run something in place of the running code."""
        context = current_context()
        task = context.task if context else None
        with self._mirror.lend_context() as name:
            try:
                if context:
                    context.task = None  # What it waits for is now for the guest to say.
                is_ordered = bool(context and context.is_ordered)
                return await self.call(op, name, [is_ordered, *arguments], patience=patience)
            finally:
                if context:
                    context.task, context.is_joining = task, False

    async def load(self, source: str, name: str) -> tuple[int, Options]:
        """Run the source. Gives the number of the task, and the options that its decorator declares."""
        number, declared = await self._ask("load", source, name, patience=0)
        return int(number), self._services.options(declared)

    async def run(self, number: int, arguments: dict[str, Any], *, patience: float = _CANCEL_SECONDS) -> Any:
        packed = {name: self.pack(value) for name, value in arguments.items()}
        version = context.version if (context := current_context()) else VERSION
        return self.unpack(await self._ask("run", number, packed, version, patience=patience))

    def _callback(self, number: int, name: str) -> Callable[..., Any]:
        async def callback(*arguments: object) -> Any:
            return self.unmarshal(await self._ask("callback", number, self.marshal(arguments)))

        callback.__name__ = name
        return callback

    def check(self, copied: object) -> None:
        self._services.check_model(getattr(copied, "model", None))

    def crosses_by_reference(self, value: object) -> bool:
        return isinstance(value, (Task, Tool, *LENT))

    def refer(self, value: Any) -> dict[str, Any]:
        key = ("commit", value.seq) if isinstance(value, Commit) else id(value)
        if key not in self._numbered:
            self._numbered[key] = len(self._objects)
            self._objects.append(value)
        reference: dict[str, Any] = {"host": self._numbered[key]}
        if isinstance(value, Task | Tool):
            reference["shape"] = msgspec.to_builtins(shape_of(value.function, value.signature))
            reference["bound"] = list(getattr(value, "arguments", ()))
            return {REFERENCE: "task" if isinstance(value, Task) else "tool", **reference}
        if isinstance(value, Commit):
            reference["fields"] = self.marshal({name: getattr(value, name) for name in COMMIT_FIELDS})
        return {REFERENCE: next(kind.__name__ for kind in LENT if isinstance(value, kind)), **reference}

    def follow(self, reference: dict[str, Any]) -> Any:
        if reference[REFERENCE] == "function":
            return self._callback(int(reference["guest"]), str(reference["name"]))
        found = self._objects[reference["host"]] if "host" in reference else self._define(self, reference)
        if isinstance(found, Task):
            given = {name: self.unpack(value) for name, value in reference["args"].items()}
            chosen = self._services.options(reference["options"])
            return found.with_arguments({**found.arguments, **given}).options(**chosen)
        return found
