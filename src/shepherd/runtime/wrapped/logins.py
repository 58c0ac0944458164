"""Where a wrapped agent's calls go, and under whose name. None of this enters the sandbox."""

from __future__ import annotations

import os
from urllib.parse import urlsplit

from shepherd.models.dialects.base import Dialect
from shepherd.models.endpoint import Endpoint

_ACCOUNT = {"OPENAI_ORG_ID": "OpenAI-Organization", "OPENAI_PROJECT_ID": "OpenAI-Project"}


def endpoint_for(dialect: Dialect) -> tuple[Endpoint, dict[str, str]]:
    """Also gives the headers that say who is calling."""
    api = dialect.api
    by_token = api.variables == "ANTHROPIC" and bool(os.environ.get("ANTHROPIC_AUTH_TOKEN"))
    key_name = "AUTH_TOKEN" if by_token else "API_KEY"
    endpoint = Endpoint("The agent's model", api.variables, api.default_url, key_name)
    own = {name: value for name, value in _ACCOUNT.items() if name.startswith(api.variables)}
    headers = {header: os.environ[name] for name, header in own.items() if os.environ.get(name)}
    if api.variables == "ANTHROPIC" and not by_token:
        headers["x-api-key"] = endpoint.key or "none"
    elif api.variables == "GEMINI":
        headers["x-goog-api-key"] = endpoint.key or "none"
    elif not urlsplit(endpoint.url).username:
        headers["authorization"] = f"Bearer {endpoint.key or 'none'}"
    return endpoint, headers
