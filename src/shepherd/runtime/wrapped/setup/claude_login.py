"""Where Claude Code would send its calls outside Shepherd, and with which login."""

from __future__ import annotations

import os
import re
from functools import cached_property
from pathlib import Path
from time import time

from shepherd.errors import ModelError
from shepherd.runtime.wrapped.setup import documents
from shepherd.runtime.wrapped.setup.clients import Invocation
from shepherd.runtime.wrapped.setup.documents import Document, table
from shepherd.runtime.wrapped.setup.home import absolute, main_work_tree
from shepherd.runtime.wrapped.setup.login import Login, expired, printed_key
from shepherd.trace.layout import Layout, is_within

_CLOUD = re.compile(r"CLAUDE_CODE_USE_(BEDROCK|VERTEX|FOUNDRY|MANTLE|ANTHROPIC_\w+)")
ROUTING = re.compile(
    rf"{_CLOUD.pattern}|ANTHROPIC_(\w*BASE(_URL)?|API_KEY|AUTH_TOKEN|CUSTOM_HEADERS|UNIX_SOCKET)|CLAUDE_CODE_OAUTH_\w+"
    r"|(?i:(HTTPS?|ALL|NO)_PROXY)"
)
"""The variables that say where calls go, and under whose name."""
_LOGIN_SETTINGS = re.compile(r"apiKeyHelper|forceLogin\w+|otelHeadersHelper|(aws|gcp)(Auth|Credential)\w+")
_MANAGED = Path("/etc/claude-code/managed-settings.json")


def without_login(settings: Document) -> Document:
    """The settings less those that say where calls go, and under whose name."""
    settings = {key: value for key, value in settings.items() if not _LOGIN_SETTINGS.fullmatch(key)}
    if env := table(settings, "env"):
        settings["env"] = {name: value for name, value in env.items() if not ROUTING.fullmatch(name)}
    return settings


def _names_login(settings: Document) -> bool:
    return without_login(settings) != settings


class ClaudeAccount:
    """The user's settings as they are now."""

    def __init__(self, invocation: Invocation, host: Layout) -> None:
        self._invocation, self._host = invocation, host
        chosen = os.environ.get("CLAUDE_CONFIG_DIR")
        self.directory = Path(os.path.abspath(os.path.expanduser(chosen or "~/.claude")))
        self.state_file = Path(self.directory if chosen else host.home, ".claude.json")
        self.project_files = [
            Path(host.project, ".claude", f"settings{kind}.json") for kind in ("", ".local")
        ]
        self.ignored: list[str] = []
        """The settings that name a provider or a login, and are not trusted to."""
        layers = [
            documents.read(self.directory / "settings.json"),
            *map(self._of_project, self.project_files),
        ]
        layers += [*map(self._of_flag, invocation.values("--settings")), documents.read(_MANAGED)]
        self.settings: Document = {}
        for layer in layers:
            self.settings = documents.merged(self.settings, layer)
        self.env = {**os.environ, **{name: str(value) for name, value in table(self.settings, "env").items()}}

    @cached_property
    def state(self) -> Document:
        return documents.read(self.state_file)

    @cached_property
    def credentials(self) -> Document:
        return documents.read(self.directory / ".credentials.json")

    def has_agreed(self, flag: str) -> bool:
        """Whether the user has said yes to one of Claude Code's questions, for this project."""
        places = (self._host.project, main_work_tree(Path(self._host.work_tree)))
        projects = table(self.state, "projects")
        return any(
            table(projects, path).get(flag) for path in projects for place in places if is_within(place, path)
        )

    def _of_project(self, path: Path) -> Document:
        """A repository must not run a command on the host, or take the user's key, until the user trusts it."""
        settings = documents.read(path)
        if not _names_login(settings) or self.has_agreed("hasTrustDialogAccepted"):
            return settings
        self.ignored.append(os.path.relpath(path, self._host.project))
        return without_login(settings)

    def _of_flag(self, value: str) -> Document:
        """A command may come from an imported branch or from a model, so only the user's files can name a login."""
        if not value.lstrip().startswith("{"):
            path = absolute(value, Path(self._host.project))
            return (
                self._of_project(path) if path.is_relative_to(self._host.work_tree) else documents.read(path)
            )
        try:
            settings = documents.parse(value, ".json")
        except ValueError:  # Claude Code will say what is wrong with them.
            return {}
        if _names_login(settings):
            self.ignored.append("--settings")
        return without_login(settings)

    @cached_property
    def _api_key(self) -> str:
        """An interactive session does not use a key that the user has turned down."""
        key = self.env.get("ANTHROPIC_API_KEY", "").strip()
        if not key or self._invocation.has("-p", "--print"):
            return key
        return "" if key[-20:] in (table(self.state, "customApiKeyResponses").get("rejected") or ()) else key

    @cached_property
    def subscription(self) -> Document:
        """The login with claude.ai, unless a key comes before it."""
        if self._api_key or self.env.get("ANTHROPIC_AUTH_TOKEN") or self.settings.get("apiKeyHelper"):
            return {}
        if token := self.env.get("CLAUDE_CODE_OAUTH_TOKEN"):
            return {"accessToken": token}
        stored = table(self.credentials, "claudeAiOauth")
        return stored if stored.get("accessToken") else {}

    def login(self) -> Login:
        for name, value in self.env.items():
            if _CLOUD.fullmatch(name) and value.lower() in ("1", "true", "yes", "on"):
                raise ModelError(
                    f"{name} is set, and the gateway cannot sign in to that provider.",
                    hint="Unset it, and set ANTHROPIC_BASE_URL to a proxy that speaks Anthropic's Messages API.",
                )
        url = self.env.get("ANTHROPIC_BASE_URL", "").strip()
        headers = self._identity()
        for line in self.env.get("ANTHROPIC_CUSTOM_HEADERS", "").splitlines():
            name, colon, value = line.partition(":")
            if colon:
                headers[name.strip().lower()] = value
        if not url and not headers:
            raise ModelError(
                "Claude Code has no login.",
                hint="Log in with `claude` outside Shepherd, or export ANTHROPIC_API_KEY.",
            )
        return Login(url or "https://api.anthropic.com", headers, "ANTHROPIC_BASE_URL")

    def _identity(self) -> dict[str, str]:
        if self.subscription:
            ends = self.subscription.get("expiresAt")
            if isinstance(ends, int | float) and ends / 1000 < time():
                raise expired("Claude Code", "claude")
            return {"authorization": f"Bearer {self.subscription['accessToken']}"}
        key, token = self._api_key, self.env.get("ANTHROPIC_AUTH_TOKEN", "").strip()
        if not token and (helper := self.settings.get("apiKeyHelper")):
            token = printed_key(["sh", "-c", str(helper)], "apiKeyHelper")
            key = key or token
        if not key and not token:
            key = str(self.state.get("primaryApiKey") or "")
        headers = {"x-api-key": key, "authorization": token and f"Bearer {token}"}
        return {name: value for name, value in headers.items() if value}
