"""The tools that a request offers, in any of the formats."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from shepherd.models.wire import Json, parsed
from shepherd.trace.messages import ToolSpec

_DEFAULT_NAMESPACE = "functions"


def qualified(namespace: str | None, name: str) -> str:
    """A tool's name for a model that knows no namespaces."""
    return name if namespace in (None, "", _DEFAULT_NAMESPACE) else f"{namespace}__{name}"


def free_text(arguments: str) -> str:
    """The input of a custom tool, from the arguments of a model that was offered it as a function."""
    return str(parsed(arguments).get("input", ""))


@dataclass(frozen=True, slots=True)
class OfferedTool:
    kind: str
    """It is "function", "custom" for a tool that takes free text, or the type of one of the provider's own."""
    definition: Json
    namespace: str | None = None

    @property
    def own_name(self) -> str:
        return str(self.definition.get("name") or self.kind)

    @property
    def name(self) -> str:
        return qualified(self.namespace, self.own_name)

    @property
    def schema(self) -> Json | None:
        """The JSON schema of its arguments, or None if only the provider's own models know them."""
        if given := self.definition.get("parameters") or self.definition.get("input_schema"):
            return dict(given)
        if self.kind == "custom":
            text = {"type": "string", "description": _described(self.definition.get("format") or {})}
            return {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return {"type": "object"} if self.kind == "function" else None

    @property
    def spec(self) -> ToolSpec:
        return ToolSpec(
            self.name, str(self.definition.get("description") or ""), self.schema or {"type": "object"}
        )


def _described(format: Json) -> str:
    grammar = format.get("grammar") or format
    if "definition" not in grammar:
        return "The tool's whole input, as plain text."
    return f"The tool's whole input, as plain text in this {grammar.get('syntax')} grammar:\n{grammar['definition']}"


def read_tools(tools: Iterable[Json], namespace: str | None = None) -> Iterator[OfferedTool]:
    for tool in tools:
        kind = tool.get("type") or "function"
        if kind == "namespace":
            yield from read_tools(tool["tools"], tool["name"])
        else:
            yield OfferedTool(kind, tool.get("function") or tool.get("custom") or tool, namespace)
