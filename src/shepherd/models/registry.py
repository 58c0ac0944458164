"""From `provider:NAME` to a model. A provider's SDK is imported only when it is first called."""

from __future__ import annotations

from importlib import import_module

from shepherd.errors import ModelError
from shepherd.models import user_models
from shepherd.models.protocol import Model
from shepherd.models.providers import PROVIDERS, kind_of, profile_of

ModelLike = str | Model


def check(model: object) -> None:
    if isinstance(model, str):
        provider, _, name = model.partition(":")
        if not name or kind_of(provider) is None:
            forms = ", ".join(f"{provider}:NAME" for provider in PROVIDERS)
            raise ModelError(
                f"{model!r} names no model.",
                hint=f"Write one of: {forms}. {user_models.path()} can define more providers.",
            )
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
            profile = profile_of(model)
            assert profile is not None
            module, _, kind = profile.client.partition(".")
            client = getattr(import_module(f"shepherd.models.{module}"), kind)
            self._made[model] = client.named(model, profile)
        return self._made[model]

    async def close(self) -> None:
        while self._made:
            if close := getattr(self._made.popitem()[1], "close", None):
                await close()
