"""The `mcpServers` file that MCP clients share. Nothing in it is recorded."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator
from typing import Any, Literal
from urllib.parse import parse_qsl, urlsplit

import msgspec
from msgspec import Struct

from shepherd.errors import Interruption
from shepherd.sandbox.shell import is_secret

_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
_PUBLIC_HEADERS = frozenset({"accept", "content-type", "user-agent"})
_MIN_SECRET = 6
"""A shorter value would be found in ordinary text too."""
_FORM = 'Write it as {"mcpServers": {"NAME": {"command": "PROGRAM", "args": []}}}, or with a "url".'


class McpUnavailable(Interruption):
    """An MCP server's settings cannot be read, or the server cannot be started or reached."""


class Server(Struct):
    command: str = ""
    args: list[str] = []
    env: dict[str, str | int | float] = {}
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = {}
    type: Literal["", "stdio", "http", "streamable-http", "streamableHttp", "sse"] = ""

    def secrets(self) -> Iterator[str]:
        """The values in these settings that may be credentials."""
        for name, value in self.headers.items():
            if name.lower() not in _PUBLIC_HEADERS:
                yield from (value, *value.split()[-1:])
        options = [word.partition("=")[::2] for word in self.args]
        named = [*self.env.items(), *options, *zip(["", *self.args], self.args, strict=False)]
        for name, given in named:
            if is_secret(name.replace("-", "_"), value := str(given)):
                yield value
                yield from re.findall(r"://[^:/@]*:([^@]+)@", value)
        yield from (value for _, value in parse_qsl(urlsplit(self.url).query))
        yield from (urlsplit(self.url).password or "", self.url)


class Settings:
    """The servers of one file, with `${NAME}` and `${NAME:-DEFAULT}` taken from the environment."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._secrets: set[str] = set()
        self.servers = {name: self._server(name, data) for name, data in self._entries().items()}
        self._secrets.update(secret for server in self.servers.values() for secret in server.secrets())

    def _entries(self) -> dict[str, Any]:
        try:
            with open(self._path, "rb") as file:
                data = json.load(file)
        except OSError as error:
            raise McpUnavailable(
                f"Cannot read the MCP settings {self._path}: {error.strerror}.", hint="Check the path."
            ) from None
        except (ValueError, RecursionError) as error:
            raise McpUnavailable(f"{self._path} is not valid JSON: {error}.", hint=_FORM) from None
        entries = data.get("mcpServers", data.get("servers")) if isinstance(data, dict) else None
        if not isinstance(entries, dict):
            raise McpUnavailable(f'{self._path} has no "mcpServers".', hint=_FORM)
        return {
            name: each
            for name, each in entries.items()
            if not (isinstance(each, dict) and each.get("disabled"))
        }

    def _server(self, name: str, data: Any) -> Server:
        try:
            server = msgspec.convert(self._expanded(data), Server)
            urlsplit(server.url)
        except ValueError as error:
            raise McpUnavailable(
                f"The server {name} in {self._path} is not valid: {error}.", hint=_FORM
            ) from None
        if bool(server.command) == bool(server.url):
            raise McpUnavailable(
                f'The server {name} in {self._path} needs either a "command" or a "url".', hint=_FORM
            )
        return server

    def _expanded(self, data: Any) -> Any:
        if isinstance(data, dict):
            return {key: self._expanded(value) for key, value in data.items() if value is not None}
        if isinstance(data, list):
            return [self._expanded(value) for value in data]
        return _VARIABLE.sub(self._variable, data) if isinstance(data, str) else data

    def _variable(self, match: re.Match[str]) -> str:
        name, default = match.groups()
        value: str | None = os.environ.get(name) or default
        if value is None:
            raise McpUnavailable(f"{self._path} uses ${{{name}}}, which is not set.", hint="Export it.")
        if is_secret(name, value):
            self._secrets.add(value)
        return value

    def redact(self, data: Any) -> Any:
        """Text or JSON from a server, without the credentials that it may have repeated."""
        if isinstance(data, dict):
            return {self.redact(key): self.redact(value) for key, value in data.items()}
        if isinstance(data, list):
            return [self.redact(value) for value in data]
        if isinstance(data, str):
            for secret in sorted(self._secrets, key=len, reverse=True):
                if len(secret) >= _MIN_SECRET:
                    data = data.replace(secret, "[secret]")
        return data
