"""This process's end: serves a guest, and keeps what it may name."""

from __future__ import annotations

import asyncio
from typing import Any, Self, cast

import msgspec

from shepherd.engine import options
from shepherd.engine.options import Options
from shepherd.engine.run import OUT_OF_TIME, Step
from shepherd.engine.scheduler import TaskContext, in_context
from shepherd.errors import InvalidValue, LimitExceeded, ShepherdError
from shepherd.runtime.isolated.peer import MAX_OPEN, Message, Peer
from shepherd.runtime.isolated.process import GuestProcess
from shepherd.runtime.isolated.services import Services
from shepherd.runtime.isolated.signatures import Shape, shape_of
from shepherd.runtime.task import Task
from shepherd.runtime.tool import Tool
from shepherd.runtime.values import Handle


class Host(Peer):
    """Talks to one guest. Nothing that arrives is trusted."""

    trusted = False

    def __init__(self, step: Step, source: str, timeout: float | None) -> None:
        super().__init__(lambda data: self._process.write(data))
        self.source = source
        self._step = step
        self._timeout = timeout
        self._objects: list[Handle] = []
        self._lanes: dict[str, TaskContext] = {}
        self._spawned: dict[str, asyncio.Future[None]] = {}
        self._services = Services(self)

    async def __aenter__(self) -> Self:
        branch = self._step.run.branch
        self._process: GuestProcess = await branch.session.guests.take(
            self._step.commit, branch.policy.offline
        )
        self._process.on_output = self._read
        self._process.ended.add_done_callback(lambda task: task.cancelled() or self.end(task.result()))
        self._alarm = self._timeout and asyncio.get_running_loop().call_later(
            self._timeout, self.end, LimitExceeded(OUT_OF_TIME)
        )
        return self

    async def __aexit__(self, *exception: object) -> None:
        self.end(ShepherdError("The loaded task that defined this has ended.", hint="Load its source again."))
        if self._alarm:
            self._alarm.cancel()
        self._process.ended.cancel()
        for future in self._spawned.values():
            future.set_result(None)
        self._spawned.clear()
        await self.stop_serving()
        await asyncio.wait([self._process.ended])

    def _read(self, data: bytes) -> None:
        for message in () if self.ended else self.split(data):
            if message.op == "spawn":
                self._spawn(self._lanes.get(message.context), str(message.value))
            elif message.op == "exit":
                if future := self._spawned.pop(message.context, None):
                    del self._lanes[message.context]
                    future.set_result(None)
            else:
                self.receive(message)

    def _spawn(self, parent: TaskContext | None, name: str) -> None:
        """Each asyncio task of the guest gets a lane here, so its effects have the positions of any body's."""
        if len(self._lanes) >= MAX_OPEN:
            raise LimitExceeded(
                f"A loaded task has over {MAX_OPEN:,} asyncio tasks.", hint="Start fewer at once."
            )
        if parent is not None and name not in self._lanes and name.startswith("g"):
            self._lanes[name] = parent.spawn()
            self._spawned[name] = asyncio.get_running_loop().create_future()
            parent.run.count_lane(self._spawned[name])

    async def serve(self, message: Message) -> Any:
        if (context := self._lanes.get(message.context)) is None:
            raise ShepherdError("Effects work only inside a task that is still running.")
        with in_context(context):
            return await self._services.serve(message.op, context, message.value)

    async def load(self, name: str) -> tuple[int, Options]:
        """Run the source. Gives the number of the task, and the options that its decorator declares."""
        number, declared = await self.call("load", "", [self.source, name], patient=False)
        return int(number), self.options(declared)

    async def run(
        self, number: int, context: TaskContext, arguments: dict[str, Any], *, patient: bool = True
    ) -> Any:
        self._lanes[name := f"h{next(self._numbers)}"] = context
        try:
            return self.unpack(await self.call("run", name, [number, self.pack(arguments)], patient=patient))
        finally:
            del self._lanes[name]

    def options(self, data: Any) -> Options:
        given = cast(Options, self.unpack(dict(data)))
        self.check_model(given.get("model"))
        return options.combine({}, given)

    def check_model(self, model: object) -> None:
        if isinstance(model, str) and model.startswith("hf:") and model != self._step.run.branch.policy.model:
            raise InvalidValue(
                f"A loaded task cannot have {model} loaded outside its sandbox.",
                hint="Use the scope's model.",
            )

    def refer(self, value: Handle) -> dict[str, Any]:
        if value not in self._objects:
            self._objects.append(value)
        reference: dict[str, Any] = {"$handle": "scope", "host": self._objects.index(value)}
        if isinstance(value, Task | Tool):
            reference["$handle"] = "task" if isinstance(value, Task) else "tool"
            reference["shape"] = msgspec.to_builtins(shape_of(value.function, value.signature))
            reference["bound"] = list(getattr(value, "arguments", ()))
        return reference

    def follow(self, reference: dict[str, Any]) -> Handle:
        from shepherd.runtime.isolated.task import LoadedTask, LoadedTool

        found: Handle
        if "host" in reference:
            found = self._objects[reference["host"]]
        elif reference["$handle"] == "task":
            shape = msgspec.convert(reference["shape"], Shape)
            found = LoadedTask(self.source, shape, (self, int(reference["guest"])))
        else:
            tier: Any = reference["tier"] if reference["tier"] in ("pure", "reversible") else "irreversible"
            found = LoadedTool(
                msgspec.convert(reference["shape"], Shape), tier, self, int(reference["guest"])
            )
        if isinstance(found, Task):
            arguments = {**found.arguments, **self.unpack(dict(reference["args"]))}
            return found.with_arguments(arguments).options(**self.options(reference["options"]))
        return found
