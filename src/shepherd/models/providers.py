"""What differs between providers, servers and models, as data. No other module tests for one by name."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass, field, replace
from typing import Any

from shepherd.models import user_models
from shepherd.models.user_models import Price
from shepherd.models.wire import Json


@dataclass(frozen=True)
class Profile:
    """How to reach one model, and what its server accepts."""

    variables: str = ""
    """The prefix of the variables `_API_KEY` and `_BASE_URL`, unless the next two fields name others."""
    key_variables: tuple[str, ...] = ()
    url_variable: str = ""
    older_variables: str = ""
    """A prefix that is read in place of `variables` when neither of its two is set."""
    default_url: str = ""
    own_url: str = ""
    """The URL from the user's file. Only a key that the file names is sent there."""
    own_key_variable: str = ""
    """The variable that the user's file names."""
    url_suffix: str = ""
    """The path from the user's URL to the API."""
    needs_key: bool = True
    client: str = "hosted.Hosted"
    sdk: str = "openai"
    """The function of `sdks` that connects."""
    price_lists: tuple[str, ...] = ()
    """The lists of genai-prices in which to look for the model."""
    price: Price | None = None
    wait: float = 600
    """For how many seconds in all one call waits out a rate limit or an overload."""

    dialect: str = "openai"
    tools_dialect: str = ""
    """The wire format for a request that offers tools, if it has to be another."""
    tools_fields: Json = field(default_factory=dict)
    """More fields for a request that offers tools."""
    omitted: frozenset[str] = frozenset()
    """The request's fields that the server refuses."""
    max_output_tokens: int = 16_384
    """The limit on a reply when the task sets none and the wire format requires one."""
    cache_marker: Json = field(default_factory=dict)
    """What a block gets to end a cached prefix."""
    effort_field: str = ""
    """The dotted path of the reasoning effort, if it is not the wire format's usual one."""
    thinking_on: Json = field(default_factory=dict)
    """The fields that go with an effort."""
    thinking_off: Json = field(default_factory=dict)
    """The fields that stand for the effort "none"."""
    reply_fields: Json = field(default_factory=dict)
    call_fields: Json = field(default_factory=dict)
    """What each earlier reply and tool call has to carry. Those from another model get these values."""

    @property
    def key_names(self) -> tuple[str, ...]:
        if self.own_key_variable:
            return (self.own_key_variable,)
        return () if self.own_url else self.key_variables or (f"{self.variables}_API_KEY",)

    @property
    def url_name(self) -> str:
        if self.own_url:
            return f"base_url in {user_models.path()}"
        return self.url_variable or f"{self.variables}_BASE_URL"

    @property
    def chosen_url(self) -> str:
        """The URL that the user has set, if any."""
        return self.own_url or os.environ.get(self.url_name, "").strip()


_CACHE_CONTROL = {"cache_control": {"type": "ephemeral"}}
_NO_THINKING = {"thinking": {"type": "disabled"}}
SIGNED_CALLS = {"extra_content": {"google": {"thought_signature": "skip_thought_signature_validator"}}}
REASONED_REPLIES = {"reasoning_content": " "}
CUTS_PROMPTS = ("fp_ollama",)
"""The `system_fingerprint` of servers that shorten a prompt which does not fit, and answer as if it had."""

_OPENAI = Profile(
    "OPENAI",
    default_url="https://api.openai.com/v1",
    price_lists=("openai", "anthropic", "google", "deepseek"),
)
_CLAUDE = Profile(dialect="anthropic", cache_marker=_CACHE_CONTROL, thinking_off=_NO_THINKING)
_TOKENS = Profile(older_variables="OPENAI", default_url="http://127.0.0.1:8000/v1", needs_key=False, wait=240)

PROVIDERS = {
    "anthropic": replace(
        _CLAUDE,
        variables="ANTHROPIC",
        key_variables=("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
        default_url="https://api.anthropic.com",
        sdk="anthropic",
        price_lists=("anthropic",),
    ),
    "openai": _OPENAI,
    "openai-responses": replace(_OPENAI, dialect="openai-responses"),
    "gemini": Profile(
        "GEMINI",
        url_variable="GOOGLE_GEMINI_BASE_URL",
        default_url="https://generativelanguage.googleapis.com",
        url_suffix="/v1beta/openai",
        price_lists=("google",),
    ),
    "deepseek": Profile(
        "DEEPSEEK",
        default_url="https://api.deepseek.com",
        price_lists=("deepseek",),
        thinking_on={"thinking": {"type": "enabled"}},
        thinking_off=_NO_THINKING,
    ),
    "openrouter": Profile("OPENROUTER", default_url="https://openrouter.ai/api/v1"),
    "azure": Profile(
        "AZURE_OPENAI",
        key_variables=("AZURE_OPENAI_API_KEY", "AZURE_OPENAI_AD_TOKEN"),
        url_variable="AZURE_OPENAI_ENDPOINT",
        needs_key=False,
        sdk="azure",
        price_lists=("azure",),
    ),
    "bedrock": replace(
        _CLAUDE,
        variables="ANTHROPIC_BEDROCK",
        key_variables=("AWS_BEARER_TOKEN_BEDROCK",),
        needs_key=False,
        sdk="bedrock",
        price_lists=("aws",),
    ),
    "vertex": replace(
        _CLAUDE,
        variables="ANTHROPIC_VERTEX",
        key_variables=("CLOUDSDK_AUTH_ACCESS_TOKEN",),
        needs_key=False,
        sdk="vertex",
        price_lists=("google",),
    ),
    "ollama": Profile("OLLAMA", default_url="http://127.0.0.1:11434/v1", needs_key=False),
    "local": Profile("LOCAL", default_url="http://127.0.0.1:8080/v1", needs_key=False),
    "hf": Profile(client="hf.HuggingFace", needs_key=False),
    "vllm": replace(_TOKENS, variables="VLLM", client="token_servers.VLLM"),
    "sglang": replace(_TOKENS, variables="SGLANG", client="token_servers.SGLang"),
    "llamacpp": replace(_TOKENS, variables="LLAMACPP", client="token_servers.LlamaCpp"),
    "tinker": Profile(
        "TINKER",
        default_url="https://tinker.thinkingmachines.dev/services/tinker-prod",
        client="tinker.Tinker",
        wait=240,
    ),
}

_AT_OPENAI = r"^(openai|openai-responses|azure):"
_RULES: tuple[tuple[str, dict[str, Any]], ...] = (
    # Each row whose pattern is found in "PROVIDER:NAME URL" sets its fields, and adds to `omitted`.
    (rf"{_AT_OPENAI}(gpt-\d|o\d)|^azure:|//api\.openai\.com", {"omitted": {"max_tokens"}}),
    (rf"{_AT_OPENAI}gpt-[34]", {"omitted": {"include"}}),
    (
        rf"{_AT_OPENAI}gpt-(5\.([6-9]|\d\d)|[6-9](?!\d))",
        {
            "tools_dialect": "openai-responses",
            "cache_marker": {"prompt_cache_breakpoint": {"mode": "explicit"}},
        },
    ),
    (r"claude-[a-z]+-(4[-.][5-9]|[5-9])", {"max_output_tokens": 64_000}),
    (
        r"^(anthropic|bedrock|vertex):\S*claude-[a-z]+-(4-[6-9]|[5-9])",
        {"thinking_on": {"thinking": {"type": "adaptive"}}},
    ),
    (
        r"^gemini:|^openai:(models/)?gemini-|//generativelanguage\.googleapis\.com",
        {"omitted": {"prompt_cache_key", "seed", "max_tokens"}, "call_fields": SIGNED_CALLS},
    ),
    (
        r"^deepseek:|:deepseek-(v[4-9]|flash|reasoner)|//api\.deepseek\.com",
        {"reply_fields": REASONED_REPLIES},
    ),
    (r"^deepseek:|//api\.deepseek\.com", {"omitted": {"max_completion_tokens"}}),
    (r"^(openai|azure):(deepseek|kimi)-", {"omitted": {"prompt_cache_key"}}),
    (
        r"^openrouter:|^openai:anthropic/|//openrouter\.ai",
        {
            "omitted": {"max_completion_tokens"},
            "effort_field": "reasoning.effort",
            "price_lists": ("openrouter",),
        },
    ),
    (r"^(openrouter|openai):~?anthropic/", {"cache_marker": _CACHE_CONTROL}),
    (r"^ollama:|:11434\b", {"omitted": {"max_completion_tokens"}, "price_lists": ()}),
)


def kind_of(provider: str) -> str | None:
    """The provider of the table that this name stands for, which may be one that the user has defined."""
    if provider in PROVIDERS:
        return provider
    entry = user_models.load(PROVIDERS).get(provider)
    return entry.provider if entry else None


def profile_of(model: str) -> Profile | None:
    """For a name of the form PROVIDER:NAME, with the settings of the environment and of the user's file."""
    provider, _, name = model.partition(":")
    if not name or (kind := kind_of(provider)) is None:
        return None
    profile, entries = PROVIDERS[kind], user_models.load(PROVIDERS)
    for entry in (entries[key] for key in (provider, model) if key in entries):
        if entry.base_url:
            profile = replace(profile, own_url=entry.base_url, own_key_variable="")
        if entry.key_variable:
            profile = replace(profile, own_key_variable=entry.key_variable)
        if entry.wait is not None:
            profile = replace(profile, wait=entry.wait)
        profile = replace(profile, price=entry.price or profile.price)
    if profile.older_variables and not (profile.chosen_url or any(map(os.environ.get, profile.key_names))):
        profile = replace(profile, variables=profile.older_variables)
    subject = f"{kind}:{name} {profile.chosen_url or profile.default_url}"
    for pattern, changes in _RULES:
        if re.search(pattern, subject, re.IGNORECASE):
            omitted = profile.omitted.union(changes.get("omitted", ()))
            profile = replace(profile, **{**changes, "omitted": omitted})
    return profile
