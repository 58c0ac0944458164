"""The providers' own SDKs, which sign and send each request. None of them retries: `retries` does."""

from __future__ import annotations

import asyncio
import os
from collections.abc import Awaitable, Callable
from types import ModuleType
from typing import Any, NamedTuple
from urllib.parse import parse_qsl

from shepherd.errors import ModelError
from shepherd.extras import advice
from shepherd.models.endpoint import Endpoint
from shepherd.models.providers import Profile
from shepherd.models.wire import Json

_NO_KEY = "none"
"""For a server that needs no key. Given none at all, an SDK would send it the provider's own."""
_ANTHROPIC_LOGINS = ("ANTHROPIC_PROFILE", "ANTHROPIC_FEDERATION_RULE_ID")
_ENTRA_SCOPE = "https://cognitiveservices.azure.com/.default"


class Connection(NamedTuple):
    sdk: ModuleType
    client: Any
    endpoint: Endpoint


def connect(model: str, profile: Profile) -> Connection:
    try:
        return _CONNECTORS[profile.sdk](model, profile)
    except ModelError:
        raise
    except ImportError as error:
        raise ModelError(f"{model} needs {error.name}.", hint=advice(profile.sdk)) from None
    except Exception as error:  # Each SDK has errors of its own for a missing region or a broken login.
        raise ModelError(
            f"{model} is not set up: {str(error).rstrip('.')}.", hint="Mend that, then resume."
        ) from None


def _settings(endpoint: Endpoint, suffix: str = "") -> Json:
    """The SDKs would join a route to the end of a base URL's query."""
    base, _, query = endpoint.url.partition("?")
    url = base.rstrip("/").removesuffix(suffix) + suffix
    return {"base_url": url or None, "default_query": dict(parse_qsl(query)), "max_retries": 0}


def _openai(model: str, profile: Profile) -> Connection:
    import openai

    endpoint = Endpoint(model, profile)
    client = openai.AsyncOpenAI(api_key=endpoint.key or _NO_KEY, **_settings(endpoint, profile.url_suffix))
    return Connection(openai, client, endpoint)


def _anthropic(model: str, profile: Profile) -> Connection:
    """With no key, the SDK looks for a profile or a workload identity."""
    import anthropic

    endpoint = Endpoint(model, profile, may_log_in=True)
    settings = _settings(endpoint)
    wants_login = any(map(os.environ.get, _ANTHROPIC_LOGINS)) and not profile.own_url
    if endpoint.key or (profile.chosen_url and not wants_login):
        settings["auth_token" if endpoint.key_name == "ANTHROPIC_AUTH_TOKEN" else "api_key"] = (
            endpoint.key or _NO_KEY
        )
    elif not profile.chosen_url:
        del settings["base_url"]  # A profile may have its own.
    client = anthropic.AsyncAnthropic(**settings)
    if not (client.api_key or client.auth_token or client.credentials):
        raise endpoint.missing_key(model)
    return Connection(anthropic, client, endpoint)


async def _unchanged(request: Any, call_next: Callable[[Any], Awaitable[Any]]) -> Any:
    return await call_next(request)


def _bedrock(model: str, profile: Profile) -> Connection:
    """The SDK turns AWS's binary stream into server-sent events for a client that has any middleware."""
    import anthropic
    import boto3  # noqa: F401 - the SDK would miss it only in the middle of a call

    endpoint = Endpoint(model, profile)
    client = anthropic.AsyncAnthropicBedrock(
        api_key=endpoint.key or None, middleware=[_unchanged], **_settings(endpoint)
    )
    return Connection(anthropic, client, endpoint)


def _vertex(model: str, profile: Profile) -> Connection:
    import anthropic

    endpoint = Endpoint(model, profile)
    if not endpoint.key:
        import google.auth  # noqa: F401 - the SDK would miss it only in the middle of a call
    client = anthropic.AsyncAnthropicVertex(access_token=endpoint.key or None, **_settings(endpoint))
    if not client.project_id:
        raise ModelError(f"{model} needs a project.", hint="Set ANTHROPIC_VERTEX_PROJECT_ID.")
    return Connection(anthropic, client, endpoint)


def _entra_tokens() -> Callable[[], Awaitable[str]]:
    """A function that gives a token, which is renewed before it expires."""
    from azure.identity import DefaultAzureCredential, get_bearer_token_provider

    token = get_bearer_token_provider(DefaultAzureCredential(), _ENTRA_SCOPE)
    return lambda: asyncio.to_thread(token)


def _azure(model: str, profile: Profile) -> Connection:
    """The v1 API, unless the URL or OPENAI_API_VERSION asks for a dated one."""
    import openai

    endpoint = Endpoint(model, profile)
    if not endpoint.url:
        raise ModelError(
            f"{model} needs an endpoint.",
            hint=f"Set {profile.url_name} to https://RESOURCE.openai.azure.com.",
        )
    settings = _settings(endpoint)
    resource = settings.pop("base_url").removesuffix("/openai/v1").removesuffix("/openai")
    key = endpoint.key or _entra_tokens()
    version = settings["default_query"].get("api-version") or os.environ.get("OPENAI_API_VERSION")
    if not version:
        client = openai.AsyncOpenAI(api_key=key, base_url=f"{resource}/openai/v1", **settings)
        return Connection(openai, client, endpoint)
    if callable(key):
        settings["azure_ad_token_provider"] = key
    else:
        settings["azure_ad_token" if endpoint.key_name == "AZURE_OPENAI_AD_TOKEN" else "api_key"] = key
    resource = resource.partition("/openai/deployments/")[0]
    return Connection(
        openai, openai.AsyncAzureOpenAI(azure_endpoint=resource, api_version=version, **settings), endpoint
    )


_CONNECTORS = {
    "openai": _openai,
    "anthropic": _anthropic,
    "bedrock": _bedrock,
    "vertex": _vertex,
    "azure": _azure,
}
