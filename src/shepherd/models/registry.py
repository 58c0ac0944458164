"""From `provider:NAME` to a model. A provider's SDK is imported only when it is first called."""

from __future__ import annotations

from importlib import import_module

from shepherd.errors import ModelError
from shepherd.models.protocol import Model

_PROVIDERS = {
    "anthropic": ("anthropic_messages", "AnthropicMessages"),
    "openai": ("openai_chat", "OpenAIChat"),
    "openai-responses": ("openai_responses", "OpenAIResponses"),
    "gemini": ("dialects.gemini", "GeminiApi"),
    "hf": ("hf", "HuggingFace"),
    "vllm": ("token_servers", "VLLM"),
    "sglang": ("token_servers", "SGLang"),
    "llamacpp": ("token_servers", "LlamaCpp"),
}

ModelLike = str | Model


def check(model: object) -> None:
    if isinstance(model, str):
        provider, _, name = model.partition(":")
        if provider not in _PROVIDERS or not name:
            forms = ", ".join(f"{provider}:NAME" for provider in _PROVIDERS)
            raise ModelError(f"{model!r} names no model.", hint=f"Write one of: {forms}.")
    elif model is not None and not callable(getattr(model, "complete", None)):
        raise ModelError(
            f"{model!r} is not a model.",
            hint="Give a name, sp.ScriptedModel(function), or an object with an "
            "async method complete(request).",
        )


def name_of(model: ModelLike | None) -> str:
    if model is None or isinstance(model, str):
        return model or ""
    return str(getattr(model, "name", type(model).__name__))


class Models:
    """The clients of one session, each made once."""

    def __init__(self) -> None:
        self._made: dict[str, Model] = {}

    def get(self, model: ModelLike | None) -> Model:
        if model is None:
            raise ModelError(
                "This task needs a model and none is set.",
                hint="Pass model= or --model, as in openai:NAME, or set SHEPHERD_MODEL.",
            )
        if not isinstance(model, str):
            return model
        if model not in self._made:
            check(model)
            provider, _, name = model.partition(":")
            module, kind = _PROVIDERS[provider]
            self._made[model] = getattr(import_module(f"shepherd.models.{module}"), kind)(name)
        return self._made[model]

    async def close(self) -> None:
        while self._made:
            if close := getattr(self._made.popitem()[1], "close", None):
                await close()
