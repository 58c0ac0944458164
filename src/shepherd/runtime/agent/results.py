"""Getting a typed result out of a model."""

from __future__ import annotations

import re
from typing import Any

from shepherd.errors import InvalidValue
from shepherd.runtime.agent.prompts import prompts_of
from shepherd.runtime.values import Type, object_schema
from shepherd.trace import codec
from shepherd.trace.messages import ToolSpec

FINISH = "finish"
RETRIES = 3


class Expected:
    """The result that a conversation has to end with. Text needs no particular form."""

    def __init__(self, kind: Type, version: int) -> None:
        self._prompts = prompts_of(version)
        self._kind = kind
        self._nothing = kind.annotation in (None, type(None))
        self.is_typed = not self._nothing and kind.annotation not in (str, Any)
        self._failures = 0

    def spec(self) -> ToolSpec:
        return ToolSpec(
            FINISH, "End the task with its result.", object_schema({"result": self._kind}, ["result"])
        )

    def instruction(self) -> str:
        schema = self.spec().parameters
        shown = {
            **schema["properties"]["result"],
            **({"$defs": schema["$defs"]} if "$defs" in schema else {}),
        }
        return f"Give the result as JSON alone, to this schema: {codec.encode(shown).decode()}"

    def from_json(self, data: Any) -> Any:
        return self._kind.decode(self._prompts.data(data, "A result cannot hold references."))

    def from_text(self, text: str) -> Any:
        """The value in a reply: JSON, bare or fenced or within prose, perhaps wrapped as `finish` takes it."""
        if not self.is_typed:
            return None if self._nothing else text
        fenced = re.findall(r"```(?:json)?\s*\n(.*?)```", text, re.DOTALL)
        readings: list[Any] = []
        for candidate in (text, *reversed(fenced), *re.findall(r"[\[{].*[\]}]", text, re.DOTALL)):
            try:
                readings.append(data := codec.decode(candidate.encode(errors="replace")))
            except ValueError:
                continue
            if isinstance(data, dict) and data.keys() == {"result"}:
                readings.append(data["result"])
        errors = []
        for data in (*readings, text.strip()):
            try:
                return self.from_json(data)
            except InvalidValue as error:
                errors.append(error)
        raise errors[0]

    def complaint(self, error: InvalidValue) -> str:
        """What to tell the model about an invalid result. Raises once it has had its retries."""
        self._failures += 1
        if self._failures > RETRIES:
            raise InvalidValue(
                f"The model gave no valid result in {self._failures} tries. The last: {error} "
                "Use a stronger model or a simpler type."
            )
        return f"Error: {error}"
