"""How many tokens fit in a model's context, from the list that genai-prices ships. Nothing is fetched."""

from __future__ import annotations

from functools import cache

from shepherd.models.registry import ModelLike


def context_window(model: ModelLike | None) -> int | None:
    """None if it is not known. A model object may say with an attribute of this name."""
    if isinstance(model, str):
        return _listed(model.partition(":")[2])
    return getattr(model, "context_window", None)


@cache
def _listed(name: str) -> int | None:
    from genai_prices.data_snapshot import get_snapshot

    try:
        return getattr(get_snapshot().find_provider_model(name, None, None, None)[1], "context_window", None)
    except LookupError:
        return None
