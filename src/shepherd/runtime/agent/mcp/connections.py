"""Connections to MCP servers. A session's branches share them, and they end with the session."""

from __future__ import annotations

import asyncio
import os
import tempfile
from contextlib import AsyncExitStack
from typing import IO, Any

import httpx2
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.types import CONNECTION_CLOSED, CallToolResult, Tool

from shepherd.errors import ShepherdError, explained
from shepherd.runtime.agent.mcp.settings import McpUnavailable, Server, Settings
from shepherd.workspace.resources import Resources

_START_SECONDS, _CALL_SECONDS = 120, 600
_MAX_PAGES = 100


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return explained(error)


class Connection:
    """One server. An asyncio task of its own holds the client, which has to be closed where it was opened."""

    def __init__(self, name: str, settings: Settings, directory: str) -> None:
        """`directory` is where the server's command starts."""
        self.redact = settings.redact
        self._name = name
        self._directory = directory
        self._client: Client | None = None
        self._problem = ""
        self._started, self._closing = asyncio.Event(), asyncio.Event()
        self._task = asyncio.create_task(self._hold(settings.servers[name]))

    @property
    def is_closed(self) -> bool:
        return self._closing.is_set()

    async def _transport(self, server: Server, stack: AsyncExitStack, log: Any) -> Any:
        if server.command:
            env = {name: str(value) for name, value in server.env.items()}
            cwd = os.path.join(self._directory, server.cwd or "")
            return stdio_client(
                StdioServerParameters(command=server.command, args=server.args, env=env, cwd=cwd), log
            )
        if server.type == "sse":
            return sse_client(server.url, server.headers)
        http = httpx2.AsyncClient(headers=server.headers, timeout=httpx2.Timeout(30, read=_CALL_SECONDS))
        return streamable_http_client(server.url, http_client=await stack.enter_async_context(http))

    async def _hold(self, server: Server) -> None:
        with tempfile.TemporaryFile() as log:
            try:
                async with AsyncExitStack() as stack:
                    client = Client(
                        await self._transport(server, stack, log), read_timeout_seconds=_CALL_SECONDS
                    )
                    self._client = await stack.enter_async_context(client)
                    self._started.set()
                    await self._closing.wait()
            except Exception as error:
                self._problem = self.redact(_cause(error)) + self._last_words(log)
            finally:
                self._client = None
                self._closing.set()
                self._started.set()

    def _last_words(self, log: IO[bytes]) -> str:
        log.seek(max(log.seek(0, os.SEEK_END) - 100_000, 0))
        text = " ".join(self.redact(log.read().decode(errors="replace")).split())
        return f"; it printed: {text[-500:]}" if text else ""

    def _unavailable(self, problem: str) -> McpUnavailable:
        return McpUnavailable(
            f"The MCP server {self._name} cannot be used ({problem}).",
            hint="Check its settings, then resume.",
        )

    async def client(self) -> Client:
        try:
            await asyncio.wait_for(self._started.wait(), _START_SECONDS)
        except TimeoutError:
            await self.close()
            raise self._unavailable(f"it did not answer within {_START_SECONDS} s") from None
        if self._client is None:
            raise self._unavailable(self._problem or "it has stopped")
        return self._client

    async def tools(self) -> list[Tool]:
        client, found, cursor = await self.client(), [], None
        if client.server_capabilities.tools is None:
            return []
        try:
            for _ in range(_MAX_PAGES):
                page = await client.list_tools(cursor=cursor)
                found += page.tools
                if not (cursor := page.next_cursor):
                    return found
        except Exception as error:
            raise self._unavailable(self.redact(_cause(error))) from None
        raise self._unavailable(f"its list of tools has over {_MAX_PAGES} pages")

    async def call(self, tool: str, arguments: dict[str, Any]) -> CallToolResult:
        client = await self.client()
        try:
            return await client.call_tool(tool, arguments)
        except Exception as error:
            if not isinstance(error, MCPError) or error.code == CONNECTION_CLOSED:
                self._closing.set()  # The next call starts the server again.
            raise ShepherdError(f"The MCP server {self._name} failed: {self.redact(_cause(error))}") from None

    async def close(self) -> None:
        self._closing.set()
        if not self._started.is_set():
            self._task.cancel()
        await asyncio.wait([self._task])


class Connections:
    def __init__(self, resources: Resources) -> None:
        self._resources = resources
        self._open: dict[tuple[str, str], Connection] = {}

    def get(self, path: str, name: str) -> Connection:
        """The connection to the server of that name in a settings file. It may still be starting."""
        if (path, name) not in self._open or self._open[path, name].is_closed:
            settings = Settings(path)
            if name not in settings.servers:
                raise McpUnavailable(
                    f"{path} no longer has the server {name}.", hint="Put it back, then resume."
                )
            self._open[path, name] = Connection(name, settings, self._resources.store.graph.layout.project)
            self._resources.exits.push_async_callback(self._open[path, name].close)
        return self._open[path, name]
