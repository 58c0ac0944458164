"""`sp.mcp_tools`. The list of tools and each call are recorded effects, so a replay starts no server."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import msgspec
from msgspec import Struct

from shepherd.engine.code import Definition
from shepherd.engine.run import Step, TaskContext
from shepherd.errors import ShepherdError
from shepherd.runtime.agent.actions import Action, Illustrated, Turn, as_text, shown_image
from shepherd.runtime.agent.mcp.settings import McpUnavailable, Settings
from shepherd.runtime.references import ReferenceCodec
from shepherd.runtime.tool import Tool
from shepherd.runtime.values import REFERENCE, Handle
from shepherd.trace.events import ToolIntent, ToolOutcome
from shepherd.trace.layout import PathLike
from shepherd.trace.messages import ToolSpec, media_type_of
from shepherd.trace.storage.objects import digest

if TYPE_CHECKING:
    from shepherd.runtime.agent.mcp.connections import Connection

_MAX_NAME = 64


class _Listed(Struct):
    """A server's tool, as the trace has it."""

    server: str
    name: str
    description: str
    parameters: dict[str, Any]
    read_only: bool

    @property
    def full_name(self) -> str:
        """A name that every provider takes."""
        name = f"mcp__{self.server}__{self.name}"
        plain = re.sub(r"[^A-Za-z0-9_-]", "_", name)
        if plain == name and len(name) <= _MAX_NAME:
            return name
        return f"{plain[: _MAX_NAME - 7]}_{digest(name.encode()).hex()[:6]}"


class McpTools(Definition, Handle):
    """The tools of the servers in one settings file. The trace holds only where that file is."""

    def __init__(self, ref: str, file: str) -> None:
        self.name = self.ref = ref
        self.file = file

    @classmethod
    def load(cls, reference: Mapping[str, Any]) -> McpTools:
        return cls(reference["ref"], reference["file"])

    def _reference(self, codec: ReferenceCodec) -> dict[str, Any]:
        return {REFERENCE: "tool", "ref": codec.code(self), "mcp": True}

    def _path(self) -> str:
        if not self.file:
            raise McpUnavailable(
                "This branch was imported, so its MCP servers are not started for it.",
                hint="If you trust them, supply them: scope.resume(task.options(tools=[sp.mcp_tools(FILE)])).",
            )
        return self.file

    def connection(self, step: Step[ToolIntent], server: str) -> Connection:
        from shepherd.runtime.agent.mcp.connections import Connections  # The library is slow to import.

        return step.branch.session.shared(Connections).get(self._path(), server)

    async def _list(self, step: Step[ToolIntent]) -> None:
        connections = {name: self.connection(step, name) for name in Settings(self._path()).servers}
        listed = []
        for server, connection in connections.items():
            for tool in await connection.tools():
                read_only = bool(tool.annotations and tool.annotations.read_only_hint)
                description, schema = connection.redact([tool.description or "", tool.input_schema])
                listed.append(
                    _Listed(server, tool.name, description, {"properties": {}, **schema}, read_only)
                )
        step.finish(ToolOutcome(msgspec.to_builtins(listed)))

    async def actions(self, context: TaskContext) -> list[Action]:
        step = await context.run.perform(context, ToolIntent("mcp_list_tools", {}, "reversible"), self._list)
        listed = msgspec.convert(step.outcome(ToolOutcome).result, list[_Listed])
        # A server has a state, as a browser's page, so the calls of one reply keep their order.
        return [
            Action(
                ToolSpec(each.full_name, each.description, each.parameters), _McpTool(self, each).show, True
            )
            for each in listed
        ]


class _McpTool(Tool[..., Illustrated]):
    """One tool of a server. It is irreversible unless the server says that it only reads."""

    def __init__(self, source: McpTools, listed: _Listed) -> None:
        super().__init__(self._call, "reversible" if listed.read_only else "irreversible", None, {})
        self.name = listed.full_name
        self._source = source
        self._listed = listed
        self._connection: Connection

    async def show(self, turn: Turn, arguments: dict[str, Any]) -> Illustrated:
        intent, context = ToolIntent(self.name, arguments, self.tier), turn.context
        step = await context.run.perform(context, intent, self._act, seconds=turn.seconds)
        outcome = turn.count(step).outcome(ToolOutcome)
        return Illustrated(as_text(outcome.result), outcome.images)

    async def _act(self, step: Step[ToolIntent]) -> None:
        self._connection = self._source.connection(step, self._listed.server)
        await (
            self._connection.client()
        )  # A server that does not start leaves no doubt whether the call happened.
        await self._run(step, step.intent.args, [])

    async def _call(self, arguments: dict[str, Any]) -> Illustrated:
        result = await self._connection.call(self._listed.name, arguments)
        parts = [_shown(block) for block in result.content]
        text = "\n".join(part.text for part in parts)
        if not text and result.structured_content is not None:
            text = as_text(result.structured_content)
        text = self._connection.redact(text) or "[no output]"
        if result.is_error:
            raise ShepherdError(text)
        return Illustrated(text, tuple(image for part in parts for image in part.images))

    def _outcome(self, result: Any) -> ToolOutcome:
        return ToolOutcome(result.text, result.images)


def _shown(block: Any) -> Illustrated:
    """One block of a result's content."""
    block = getattr(block, "resource", block)
    if isinstance(text := getattr(block, "text", None), str):
        return Illustrated(text)
    encoded = getattr(block, "data", None) or getattr(block, "blob", None)
    if encoded is None:
        return Illustrated(f"[a link to {getattr(block, 'uri', 'nothing')}]")
    data = base64.b64decode(encoded)
    if media_type_of(data):
        return shown_image("The result", data)
    return Illustrated(f"[{len(data)} bytes of {block.mime_type}, which cannot be shown]")


def mcp_tools(path: PathLike) -> McpTools:
    """The tools of the MCP servers in a JSON file with `mcpServers`, to put in an agent's `tools`.

    The servers run unconfined, on this machine. Their settings are never recorded.
    """
    file = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
    Settings(file)  # A mistake in it is reported now.
    return McpTools(f"mcp:{os.path.relpath(file)}", file)
