"""How many tokens fit in a model's context, from the list that genai-prices ships. Nothing is fetched."""

from __future__ import annotations

from functools import cache

from shepherd.models.providers import profile_of
from shepherd.models.registry import ModelLike


def context_window(model: ModelLike | None) -> int | None:
    """None if it is not known. A model object may say with an attribute of this name."""
    if isinstance(model, str):
        profile = profile_of(model)
        found = (_listed(model.partition(":")[2], each) for each in (profile.price_lists if profile else ()))
        return next(filter(None, found), None)
    return getattr(model, "context_window", None)


@cache
def _listed(name: str, price_list: str) -> int | None:
    from genai_prices.data_snapshot import get_snapshot

    try:
        return getattr(
            get_snapshot().find_provider_model(name, None, price_list, None)[1], "context_window", None
        )
    except LookupError:
        return None
