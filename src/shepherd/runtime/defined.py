"""A docstring task made at run time. The trace holds its whole definition."""

from __future__ import annotations

import inspect
import keyword
from typing import Any

from shepherd.errors import InvalidValue
from shepherd.runtime.references import ReferenceCodec
from shepherd.runtime.task import Task
from shepherd.trace import codec

TYPES: dict[str, Any] = {
    "string": str,
    "integer": int,
    "number": float,
    "boolean": bool,
    "array": list[Any],
    "object": dict[str, Any],
}


class DefinedTask(Task):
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
        self.is_agent = True
        self._definition = [name, instructions, parameters, returns]

    def _code(self, table: ReferenceCodec) -> dict[str, Any]:
        return {"ref": self.name, "definition": self._definition}

    def source(self) -> str:
        return codec.encode(self._definition).decode()


def prompted_agent() -> Task:
    """The built-in agent, which does what its one argument says."""
    return DefinedTask("agent", "", {"task": "string"}, "string")
