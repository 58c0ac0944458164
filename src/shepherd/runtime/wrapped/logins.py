"""Where a wrapped agent's calls go, and under whose name. None of this enters the sandbox."""

from __future__ import annotations

import os
from dataclasses import replace

from shepherd.errors import InvalidValue, ModelError
from shepherd.models.dialects.base import Dialect
from shepherd.models.endpoint import Endpoint
from shepherd.runtime.wrapped.setup.claude_login import ClaudeAccount
from shepherd.runtime.wrapped.setup.clients import invocation_in
from shepherd.runtime.wrapped.setup.codex_login import CodexAccount
from shepherd.runtime.wrapped.setup.home import host_layout
from shepherd.runtime.wrapped.setup.login import Login
from shepherd.workspace.branch import LiveBranch

_ACCOUNT_HEADERS = {"OPENAI_ORG_ID": "openai-organization", "OPENAI_PROJECT_ID": "openai-project"}


class Logins:
    """The logins of one command. A stored login serves only the agent that it belongs to."""

    def __init__(self, branch: LiveBranch, script: str) -> None:
        self._invocation = invocation_in(script)
        self._host = host_layout(branch)

    def find(self, dialect: Dialect) -> Login:
        """The settings are read anew each time, so a renewed login counts at once. This may run a command."""
        invocation, provider = self._invocation, dialect.api.variables
        try:
            if invocation and (invocation.client, provider) == ("claude", "ANTHROPIC"):
                return ClaudeAccount(invocation, self._host).login()
            if invocation and (invocation.client, provider) == ("codex", "OPENAI"):
                return CodexAccount(invocation).login()
        except InvalidValue as error:
            raise ModelError(error.cause, hint=error.hint) from None
        return _from_environment(dialect)


def _from_environment(dialect: Dialect) -> Login:
    provider = dialect.api.variables
    by_token = provider == "ANTHROPIC" and bool(os.environ.get("ANTHROPIC_AUTH_TOKEN"))
    profile = replace(dialect.api, key_variables=("ANTHROPIC_AUTH_TOKEN",)) if by_token else dialect.api
    endpoint = Endpoint("The agent's model", profile)
    key = endpoint.key or "none"
    if provider == "GEMINI":
        headers = {"x-goog-api-key": key}
    elif provider == "ANTHROPIC" and not by_token:
        headers = {"x-api-key": key}
    else:
        headers = {"authorization": f"Bearer {key}"}
    for name, header in _ACCOUNT_HEADERS.items():
        if name.startswith(provider) and os.environ.get(name):
            headers[header] = os.environ[name]
    return Login(endpoint.url, headers, profile.url_name)
