"""Tasks and tools whose code is in a guest."""

from __future__ import annotations

from functools import cache
from typing import Any, Self

import msgspec

from shepherd.engine.run import Step, TaskContext
from shepherd.errors import InvalidValue
from shepherd.runtime.isolated.host import Host
from shepherd.runtime.isolated.signatures import Shape, shape_in
from shepherd.runtime.isolated.start import leading_imports
from shepherd.runtime.references import ReferenceCodec
from shepherd.runtime.task import Task
from shepherd.runtime.tool import Tier, Tool
from shepherd.runtime.values import REFERENCE, Handle
from shepherd.trace.events import TaskStart

MAX_SOURCE = 1_000_000


class LoadedTask(Task):
    """`inside` is a running guest and the task's number there. Without one, a run starts its own guest."""

    def __init__(self, source: str, shape: Shape, inside: tuple[Host, int] | None = None) -> None:
        super().__init__(shape.function(), {}, {})
        self.ref, self.file = shape.name, ""
        self._signature = cache(shape.signature)
        self._source = source
        self._inside = inside

    def with_arguments(self, arguments: dict[str, Any]) -> Self:
        """The guest has classes of its own, so the caller's dataclasses and models travel as JSON."""
        return super().with_arguments({name: _plain(value) for name, value in arguments.items()})

    def _code(self, codec: ReferenceCodec) -> dict[str, Any]:
        return {"ref": self.name, "source": self._source}

    def source(self) -> str:
        return self._source

    async def _body(self, step: Step[TaskStart], context: TaskContext, arguments: dict[str, Any]) -> object:
        if self._inside and not self._inside[0].ended:
            return await self._inside[0].run(self._inside[1], arguments)
        async with Host(
            step, context.options.get("timeout"), self._define, leading_imports(self._source)
        ) as host:
            number, declared = await host.load(self._source, self.name)
            context.options = {**context.options, **declared, **self.settings}
            return await host.run(number, arguments, patience=0)

    def _define(self, host: Host, reference: dict[str, Any]) -> Task | Tool[Any, Any]:
        """A task or tool that the running guest has made."""
        shape, number = msgspec.convert(reference["shape"], Shape), int(reference["guest"])
        if reference[REFERENCE] == "task":
            return LoadedTask(self._source, shape, (host, number))
        tier: Tier = reference["tier"] if reference["tier"] in ("pure", "reversible") else "irreversible"
        return LoadedTool(shape, tier, host, number)


class LoadedTool(Tool[Any, Any]):
    def __init__(self, shape: Shape, tier: Tier, host: Host, number: int) -> None:
        super().__init__(shape.function(), tier, None, {})
        self.ref, self.file = shape.name, ""
        self.signature = shape.signature()
        self._inside = host, number

    async def _call(self, arguments: dict[str, Any]) -> object:
        return await self._inside[0].run(self._inside[1], arguments)


def _plain(value: Any) -> Any:
    from pydantic_core import PydanticSerializationError, to_jsonable_python

    if isinstance(value, list | tuple):
        return [_plain(each) for each in value]
    if isinstance(value, dict) and all(isinstance(key, str) for key in value):
        return {key: _plain(each) for key, each in value.items()}
    try:
        return value if isinstance(value, Handle | str) else to_jsonable_python(value, bytes_mode="base64")
    except PydanticSerializationError:
        return value  # Recording it will say what is wrong, and with which argument.


def load_task(source: str, name: str) -> Task:
    """The task `name` in untrusted source text. The source is kept in the trace, and only ever runs in a sandbox."""
    if not isinstance(source, str) or not isinstance(name, str):
        raise InvalidValue("load_task takes Python source as text, and the name of a task in it.")
    if len(source) > MAX_SOURCE:
        raise InvalidValue(
            f"The source is over {MAX_SOURCE:,} characters long.", hint="Keep data in the project's files."
        )
    return LoadedTask(source, shape_in(source, name))
