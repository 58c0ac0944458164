"""The branches as tools of an MCP server, so that any MCP client can be the meta-agent.

It has no tool that writes to the project's own directory: that stays with `shepherd apply`.
"""

from __future__ import annotations

import asyncio
import os
import socket
import sys
import threading
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, redirect_stdout, suppress
from functools import wraps
from itertools import count
from typing import Any, Literal

import msgspec
from mcp.server import MCPServer
from mcp.server.mcpserver import Context
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import CallToolResult, InputRequiredResult, ToolAnnotations

from shepherd import __version__
from shepherd.bridges.mcp_pages import PAGE_BYTES, file_page, fitted, page
from shepherd.bridges.mcp_work import Work, Workload
from shepherd.engine.run import Run
from shepherd.errors import ModelError, explained
from shepherd.models.wire import Json
from shepherd.presentation import overview
from shepherd.presentation.summary import summary
from shepherd.presentation.text import shortened
from shepherd.runtime import effects
from shepherd.runtime.leases import BranchLeases
from shepherd.runtime.scope import scope_of
from shepherd.trace import codec
from shepherd.trace.events import ShellOutcome
from shepherd.trace.layout import is_within
from shepherd.workspace.branch import LiveBranch

_INSTRUCTIONS = """\
Each branch is a sandboxed copy of the project, with the history of every command and model call on it. Fork to try \
something, exec to work on a fork, and merge what works. A ref is a branch, a commit id, or BRANCH@N for step N. \
Nothing here changes the user's own files: they take a branch's changes with `shepherd apply BRANCH`. \
A long result comes in parts: pass the `next_offset` of one as the `offset` of the next."""
_READING = ("list", "log", "read", "diff", "wait")
_ONLY_ADDING = ("fork",)
_REACHING_OUT = ("exec", "resume")
_LINE = 200
_PROGRESS_SECONDS = 1
_NO_VARIABLES = (
    "This server has no provider's key or address, as an MCP client may pass on only a few of its variables. "
    "Name them in the client's settings for this server, under `env`."
)


class _Tools:
    """Each public method is a tool, and its docstring is what the client's model reads."""

    def __init__(self, leases: BranchLeases, workload: Workload) -> None:
        self._leases, self._store = leases, leases.store
        self._workload = workload

    async def list(self, offset: int = 0) -> Json:
        """List the branches, each with its head, its number of steps and the state of its task."""
        return page(
            offset, branches=[overview.branch_data(self._store, each) for each in self._store.refs.all()]
        )

    async def log(self, ref: str, last: int = 50, offset: int = 0) -> Json:
        """The last steps that lead to a ref, oldest first. Step N is the ref BRANCH@N."""
        head = self._store.commit(ref)
        log = self._store.graph.log(head.seq, max(head.index + 1 - max(last, 1), 0))
        steps = [
            {"step": c.index, "id": c.id[:12], "kind": c.event.kind, "summary": summary(c.event)[:_LINE]}
            for c in log
        ]
        return page(offset, steps=steps)

    async def read(self, ref: str, path: str | None = None, offset: int = 0) -> Json:
        """Read a file or list a directory as it is at a ref. Without a path, read the step itself and the \
conversation up to it. A long result comes in parts: pass the `next_offset` of one as the `offset` of the next."""
        commit, graph = self._store.commit(ref), self._store.graph
        if path is None:
            messages = [
                {"role": m.role, "content": m.content, "tool_calls": msgspec.to_builtins(m.tool_calls)}
                for m in self._store.messages(commit)
            ]
            event = codec.encode(commit.event).decode()
            return {"kind": commit.event.kind, **page(offset, event=event, messages=messages)}
        layout = graph.layout.of(graph.trees, commit.root)
        entry = layout.resolve(graph.trees, commit.root, path)[1]
        if entry and entry.is_dir:
            entries = graph.trees.entries(entry).items()
            names = sorted(os.fsdecode(name) + ("/" if each.is_dir else "") for name, each in entries)
            return page(offset, entries=names)
        entry = layout.file(graph.trees, commit.root, path)
        offset = max(offset, 0)
        data = graph.objects.part(entry.ref, entry.size, offset, PAGE_BYTES)
        if b"\0" in data:
            return {"binary": True, "size": entry.size}
        return file_page(data, offset, entry.size)

    async def diff(
        self, ref: str, against: str | None = None, path: str | None = None, offset: int = 0
    ) -> Json:
        """The changes that lead to a ref: from where its branch began, or from the ref `against`. With `path`, only \
those to that file or directory. A long result comes in parts, the paths first: pass `next_offset` as `offset`."""
        diff = self._store.diff(ref, against)
        wanted = os.path.normpath(path or ".")
        changes = (
            diff.own if wanted == "." else [each for each in diff.changes if is_within(each.path, wanted)]
        )
        paths = [*dict.fromkeys(each.path for each in changes)]
        return page(offset, paths=paths, patch="".join(map(diff.patch_of, changes)))

    async def exec(
        self, branch: str, command: str, timeout: float = 600, wait_seconds: float | None = None
    ) -> Json:
        """Run a bash command in a branch's sandbox, and record it. Files, the directory and exported variables \
carry over to the next command. If it may take over a minute, pass `wait_seconds`: after that long you get \
`running`, and the command goes on. If output is cut, `read` the ref BRANCH@step for all of it."""
        intent = effects.shell_intent(command, timeout)

        async def act(live: LiveBranch, work: Work) -> Json:
            step = await Run(live).drive(
                lambda context: effects.perform(context, intent, console=work, expire=work.stopping)
            )
            done = step.outcome(ShellOutcome)
            output = {"stdout": done.stdout, "stderr": done.stderr, "timed_out": done.timed_out}
            return fitted({"exit_code": done.exit_code, **output, "step": live.head.index})

        return await self._workload.run(branch, act, wait_seconds, is_command=True)

    async def fork(self, ref: str | None = None, name: str | None = None, note: str | None = None) -> Json:
        """Make a branch at a ref, or without one from the project's directory as it is now. `note` is a message \
for the agent that was running there, if you then resume it."""
        branch = await self._leases.fork(ref, name, None, note)
        return {"name": branch.name, "head": branch.head.id, "step": branch.head.index}

    async def resume(self, branch: str, wait_seconds: float | None = None) -> Json:
        """Carry on the unfinished agent or task of a branch, and wait for its result. An agent takes minutes, so \
pass `wait_seconds`: after that long you get `running`, and it goes on. With 0 you can start several at once."""

        async def act(live: LiveBranch, work: Work) -> Json:
            await scope_of(live).resume()
            return fitted({"result": summary(live.head.event), "step": live.head.index})

        return await self._workload.run(branch, act, wait_seconds, is_command=False)

    async def wait(self, branch: str, seconds: float = 30) -> Json:
        """The result of the latest `exec` or `resume` on a branch, or `running` if it has not ended in this time."""
        return await self._workload.wait(branch, seconds)

    async def cancel(self, branch: str) -> Json:
        """Stop the `exec` or `resume` that is running on a branch. A command keeps its files and its output so far, \
and a task can be resumed."""
        return await self._workload.cancel(branch)

    async def revert(self, branch: str, to: str) -> Json:
        """Move a branch's files, shell and agent to a ref. Reverting to the id in `previous` undoes that."""
        async with self._workload.branch(branch) as live:
            return _fields(await scope_of(live).revert(to))

    async def merge(
        self, ref: str, into: str, on_conflict: Literal["raise", "ours", "theirs", "mark"] = "raise"
    ) -> Json:
        """Merge the changes of a ref into a branch, whole or not at all."""
        async with self._workload.branch(into) as live:
            return _fields(await scope_of(live).merge(ref, on_conflict=on_conflict))

    async def discard(self, branch: str) -> Json:
        """Drop a branch. Forking the id in `previous` brings it back."""
        async with self._workload.branch(branch) as live:
            return _fields(await scope_of(live).discard())


def _fields(result: msgspec.Struct) -> Json:
    return fitted(msgspec.to_builtins(msgspec.structs.asdict(result)))


def _reporting(tool: Callable[..., Awaitable[Json]]) -> Callable[..., Awaitable[Json]]:
    """Wrap a tool so that its errors become `ToolError`, the only kind whose text the SDK passes to the client."""

    @wraps(tool)
    async def call(**arguments: Any) -> Json:
        try:
            result: Json = codec.encodable(msgspec.to_builtins(await tool(**arguments)))
        except Exception as error:
            text = shortened(explained(error), PAGE_BYTES // 4)
            if isinstance(error, ModelError) and not any(
                n.endswith(("_API_KEY", "_BASE_URL")) for n in os.environ
            ):
                text += f" {_NO_VARIABLES}"
            raise ToolError(codec.encodable(text)) from error
        return result

    return call


class _Server(MCPServer):
    async def call_tool(
        self, name: str, arguments: dict[str, Any], context: Context[Any, Any] | None = None
    ) -> CallToolResult | InputRequiredResult:
        """Reports progress, on which a client may put off its timeout.

        The SDK cancels every wait of a cancelled call, those of its clean-up too. So the tool has a task of its own,
        which is cancelled once.
        """
        task = asyncio.create_task(super().call_tool(name, arguments, context))
        try:
            for seconds in count(_PROGRESS_SECONDS, _PROGRESS_SECONDS):
                await asyncio.wait([task], timeout=_PROGRESS_SECONDS)
                if task.done():
                    break
                if context is not None:
                    await context.report_progress(seconds, message=f"{name} has run for {seconds} s.")
            return task.result()
        finally:
            task.cancel()


def _server(leases: BranchLeases) -> MCPServer:
    workload = Workload(leases)

    @asynccontextmanager
    async def lifespan(_: MCPServer) -> AsyncIterator[None]:
        with redirect_stdout(
            sys.stderr
        ):  # What a task prints would wait in a buffer, and reach the client at exit.
            try:
                yield
            finally:
                await workload.close()

    made = _Server(
        "shepherd", instructions=_INSTRUCTIONS, version=__version__, log_level="WARNING", lifespan=lifespan
    )
    tools = _Tools(leases, workload)
    for name in (name for name in vars(_Tools) if not name.startswith("_")):
        hints = ToolAnnotations(
            read_only_hint=name in _READING,
            destructive_hint=name not in (*_READING, *_ONLY_ADDING),
            open_world_hint=name in _REACHING_OUT,
        )
        made.add_tool(_reporting(getattr(tools, name)), annotations=hints)
    return made


async def serve(leases: BranchLeases) -> None:
    """Serve on standard input and output, until the input ends or this is cancelled."""
    end_input = _relay_input()
    serving = asyncio.create_task(_server(leases).run_stdio_async())
    try:
        await asyncio.shield(serving)
    except asyncio.CancelledError:
        end_input()
        await serving
        raise


def _relay_input() -> Callable[[], None]:
    """Put a socket in the place of standard input, and give a function that ends it.

    The SDK reads in a thread that nothing can cancel, so only the end of its input stops it.
    """
    real, (near, far) = os.dup(0), socket.socketpair()
    with far:
        os.dup2(far.fileno(), 0)

    def end() -> None:
        near.shutdown(socket.SHUT_WR)

    def relay() -> None:
        with suppress(OSError):
            while data := os.read(real, 1 << 16):
                near.sendall(data)
        end()

    threading.Thread(target=relay, daemon=True).start()
    return end
