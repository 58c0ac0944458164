"""Where Codex would send its calls outside Shepherd, and with which login."""

from __future__ import annotations

import base64
import json
import os
from functools import cached_property
from pathlib import Path
from time import time
from urllib.parse import urlencode

from shepherd.errors import ModelError
from shepherd.runtime.wrapped.setup import documents
from shepherd.runtime.wrapped.setup.clients import Invocation
from shepherd.runtime.wrapped.setup.documents import Document, table
from shepherd.runtime.wrapped.setup.login import Login, expired, printed_key

_LOCAL_PROVIDERS = {
    "ollama": {"base_url": "http://localhost:11434/v1"},
    "lmstudio": {"base_url": "http://localhost:1234/v1"},
}
_ACCOUNT_HEADERS = {
    "OPENAI_ORGANIZATION": "openai-organization",
    "OPENAI_ORG_ID": "openai-organization",
    "OPENAI_PROJECT": "openai-project",
    "OPENAI_PROJECT_ID": "openai-project",
}


def _claims(token: object) -> Document:
    """What a JSON Web Token says of itself. Any other token says nothing."""
    try:
        return dict(json.loads(base64.urlsafe_b64decode(str(token).split(".")[1] + "==")))
    except (IndexError, TypeError, ValueError):
        return {}


def _variable(name: object) -> str:
    return os.environ.get(str(name), "").strip()


class CodexAccount:
    """The user's settings as they are now."""

    def __init__(self, invocation: Invocation) -> None:
        self.directory = Path(os.path.abspath(os.path.expanduser(os.environ.get("CODEX_HOME") or "~/.codex")))
        self.config = documents.read(self.directory / "config.toml")
        """With the profile and the `-c` of the command."""
        for profile in map(os.path.basename, invocation.values("-p", "--profile")):
            self.config = documents.merged(
                self.config, documents.read(self.directory / f"{profile}.config.toml")
            )
        for setting in invocation.values("-c", "--config"):
            key, _, value = (part.strip(" \"'") for part in setting.partition("="))
            if key in ("model_provider", "sandbox_mode"):
                self.config[key] = value
        self._name = str(self.config.get("model_provider", "openai"))
        self._provider = table(self.config, "model_providers", self._name) or _LOCAL_PROVIDERS.get(
            self._name, {}
        )

    @cached_property
    def credentials(self) -> Document:
        return documents.read(self.directory / "auth.json")

    @cached_property
    def _chosen_key(self) -> str:
        """A key that comes before the stored login, as OPENAI_API_KEY does for the server in OPENAI_BASE_URL."""
        is_paired = _variable("OPENAI_BASE_URL") and not (
            self._provider or self.config.get("openai_base_url")
        )
        return _variable("CODEX_API_KEY") or (_variable("OPENAI_API_KEY") if is_paired else "")

    @cached_property
    def _subscription(self) -> Document:
        """The tokens of the login with ChatGPT, unless a key comes before it."""
        if self._chosen_key or (self._provider and not self._provider.get("requires_openai_auth")):
            return {}
        mode = self.credentials.get("auth_mode") or (
            "apikey" if self.credentials.get("OPENAI_API_KEY") else "chatgpt"
        )
        tokens = table(self.credentials, "tokens")
        return tokens if mode != "apikey" and tokens.get("access_token") else {}

    def login(self) -> Login:
        provider = self._provider
        if self._name.startswith("amazon-") or "aws" in provider:
            raise ModelError(
                f"The gateway cannot sign in to Codex's provider {self._name}.",
                hint="Name a provider that takes a key, such as a proxy that speaks OpenAI's Responses API.",
            )
        url = str(
            provider.get("base_url") or self.config.get("openai_base_url") or _variable("OPENAI_BASE_URL")
        )
        headers = (
            self._own_key() if provider and not provider.get("requires_openai_auth") else self._openai_login()
        )
        headers |= {name: str(value) for name, value in table(provider, "http_headers").items()}
        headers |= {
            name: _variable(each)
            for name, each in table(provider, "env_http_headers").items()
            if _variable(each)
        }
        if not url and "authorization" not in headers:
            raise ModelError(
                "Codex has no login.", hint="Run `codex login` outside Shepherd, or export OPENAI_API_KEY."
            )
        if not url and self._subscription:
            url = (
                str(self.config.get("chatgpt_base_url", "https://chatgpt.com/backend-api")).rstrip("/")
                + "/codex"
            )
        url = url or "https://api.openai.com/v1"
        if query := urlencode(table(provider, "query_params")):
            url += f"&{query}" if "?" in url else f"?{query}"
        return Login(url, headers, "Codex's base URL")

    def _own_key(self) -> dict[str, str]:
        """The key of a provider other than OpenAI, which never gets the login with OpenAI."""
        key = self._provider.get("experimental_bearer_token")
        if (name := self._provider.get("env_key")) and not (key := _variable(name)):
            raise ModelError(
                f"Codex's provider {self._name} needs a key, and {name} is not set.", hint="Export it."
            )
        if auth := table(self._provider, "auth"):
            command = [text for _, text in documents.strings([auth.get("command", ""), auth.get("args")])]
            key = printed_key(command, f"model_providers.{self._name}.auth")
        return {"authorization": f"Bearer {key}"} if key else {}

    def _openai_login(self) -> dict[str, str]:
        if tokens := self._subscription:
            ends = _claims(tokens["access_token"]).get("exp")
            if isinstance(ends, int | float) and ends < time():
                raise expired("ChatGPT", "codex")
            account = str(tokens.get("account_id") or "")
            return {"authorization": f"Bearer {tokens['access_token']}", "chatgpt-account-id": account}
        headers = {header: _variable(name) for name, header in _ACCOUNT_HEADERS.items() if _variable(name)}
        if key := self._chosen_key or self.credentials.get("OPENAI_API_KEY") or _variable("OPENAI_API_KEY"):
            headers["authorization"] = f"Bearer {key}"
        return headers | self._own_key()
