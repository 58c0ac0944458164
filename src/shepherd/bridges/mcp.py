"""The branches as tools of an MCP server, so that any MCP client can be the meta-agent.

It has no tool that writes to the project's own directory: that stays with `shepherd apply`.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable
from functools import wraps
from typing import Any, Literal

import msgspec
from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import ToolAnnotations

from shepherd import __version__
from shepherd.errors import explained
from shepherd.models.wire import Json
from shepherd.presentation import overview
from shepherd.presentation.summary import summary
from shepherd.runtime.agent.actions import shorten
from shepherd.runtime.leases import BranchLeases
from shepherd.runtime.scope import scope_of
from shepherd.trace import codec

_INSTRUCTIONS = """\
Each branch is a sandboxed copy of the project, with the history of every command and model call on it. Fork to try \
something, exec to work on a fork, and merge what works. A ref is a branch, a commit id, or BRANCH@N for step N. \
Nothing here changes the user's own files: they take a branch's changes with `shepherd apply BRANCH`."""
_READING = ("list", "log", "read", "diff")
_LINE = 200
_PART_BYTES = 50_000


class _Tools:
    """Each public method is a tool, and its docstring is what the client's model reads."""

    def __init__(self, leases: BranchLeases) -> None:
        self._leases, self._store = leases, leases.store

    async def list(self) -> Json:
        """List the branches, each with its head, its number of steps and the state of its task."""
        return {"branches": [overview.branch_data(self._store, each) for each in self._store.refs.all()]}

    async def log(self, ref: str, last: int = 50) -> Json:
        """The last steps that lead to a ref, oldest first. Step N is the ref BRANCH@N."""
        head = self._store.commit(ref)
        log = self._store.graph.log(head.seq, max(head.index + 1 - max(last, 1), 0))
        return {
            "steps": [
                {"step": c.index, "id": c.id[:12], "kind": c.event.kind, "summary": summary(c.event)[:_LINE]}
                for c in log
            ]
        }

    async def read(self, ref: str, path: str | None = None, offset: int = 0) -> Json:
        """Read a file or list a directory as it is at a ref. Without a path, read the step itself and the \
conversation up to it. A long file comes in parts: pass the `next_offset` of one as the `offset` of the next."""
        commit, graph = self._store.commit(ref), self._store.graph
        if path is None:
            messages = [
                {"role": m.role, "content": shorten(m.content), "tool_calls": m.tool_calls}
                for m in self._store.messages(commit)
            ]
            return {
                "kind": commit.event.kind,
                "event": shorten(codec.encode(commit.event).decode()),
                "messages": messages,
            }
        layout = graph.layout.of(graph.trees, commit.root)
        entry = layout.resolve(graph.trees, commit.root, path)[1]
        if entry and entry.is_dir:
            entries = graph.trees.entries(entry).items()
            return {
                "entries": sorted(os.fsdecode(name) + ("/" if each.is_dir else "") for name, each in entries)
            }
        entry = layout.file(graph.trees, commit.root, path)
        offset = max(offset, 0)
        data = graph.objects.part(entry.ref, entry.size, offset, _PART_BYTES)
        if b"\0" in data:
            return {"binary": True, "size": entry.size}
        end = offset + len(data)
        more = {"next_offset": end} if end < entry.size else {}
        return {"text": data.decode(errors="replace"), "size": entry.size, **more}

    async def diff(self, ref: str, against: str | None = None) -> Json:
        """The changes that lead to a ref: from where its branch began, or from the ref `against`."""
        changes = self._store.diff(ref, against)
        return {"paths": changes.own_paths(), "patch": shorten(changes.patch())}

    async def exec(self, branch: str, command: str, timeout: float = 600) -> Json:
        """Run a bash command in a branch's sandbox, and record it. Files, the directory and exported variables \
carry over to the next command."""
        async with self._leases.branch(branch) as live:
            done = await scope_of(live).sh(command, timeout=timeout)
        output = {"stdout": shorten(done.stdout), "stderr": shorten(done.stderr)}
        return {"exit_code": done.exit_code, **output, "timed_out": done.timed_out, "step": live.head.index}

    async def fork(self, ref: str | None = None, name: str | None = None, note: str | None = None) -> Json:
        """Make a branch at a ref, or without one from the project's directory as it is now. `note` is a message \
for the agent that was running there, if you then resume it."""
        branch = await self._leases.fork(ref, name, None, note)
        return {"name": branch.name, "head": branch.head.id, "step": branch.head.index}

    async def resume(self, branch: str) -> Json:
        """Carry on the unfinished agent or task of a branch, and wait for its result."""
        async with self._leases.branch(branch) as live:
            await scope_of(live).resume()
        return {"result": shorten(summary(live.head.event)), "step": live.head.index}

    async def revert(self, branch: str, to: str) -> Json:
        """Move a branch's files, shell and agent to a ref. Reverting to the id in `previous` undoes that."""
        async with self._leases.branch(branch) as live:
            return msgspec.structs.asdict(await scope_of(live).revert(to))

    async def merge(
        self, ref: str, into: str, on_conflict: Literal["raise", "ours", "theirs", "mark"] = "raise"
    ) -> Json:
        """Merge the changes of a ref into a branch, whole or not at all."""
        async with self._leases.branch(into) as live:
            return msgspec.structs.asdict(await scope_of(live).merge(ref, on_conflict=on_conflict))

    async def discard(self, branch: str) -> Json:
        """Drop a branch. Forking the id in `previous` brings it back."""
        async with self._leases.branch(branch) as live:
            return msgspec.structs.asdict(await scope_of(live).discard())


def _reporting(tool: Callable[..., Awaitable[Json]]) -> Callable[..., Awaitable[Json]]:
    """Wrap a tool so that its errors become `ToolError`, the only kind whose text the SDK passes to the client."""

    @wraps(tool)
    async def call(**arguments: Any) -> Json:
        try:
            result: Json = codec.encodable(msgspec.to_builtins(await tool(**arguments)))
        except Exception as error:
            raise ToolError(codec.encodable(explained(error))) from error
        return result

    return call


def server(leases: BranchLeases) -> MCPServer:
    made = MCPServer("shepherd", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING")
    tools = _Tools(leases)
    for name in (name for name in vars(_Tools) if not name.startswith("_")):
        made.add_tool(
            _reporting(getattr(tools, name)), annotations=ToolAnnotations(read_only_hint=name in _READING)
        )
    return made
