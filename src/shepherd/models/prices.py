"""What a call cost: at the user's price, as the server says, or by the list in genai-prices. Nothing is fetched."""

from __future__ import annotations

from contextlib import suppress
from functools import cache

from msgspec.structs import replace

from shepherd.models.providers import Profile, profile_of
from shepherd.models.user_models import Price
from shepherd.models.wire import Json
from shepherd.trace.messages import Usage


def priced(model: str, usage: Usage, response: Json | None = None) -> Usage:
    """The usage with its cost, if that can be known. `response` is the provider's own."""
    if usage.cost is not None or not usage.total_tokens or (profile := profile_of(model)) is None:
        return usage
    if profile.price:
        return replace(usage, cost=_at_price(profile.price, usage))
    response = response or {}
    match response.get("usage"):
        case {"cost": int(cost) | float(cost)} if cost >= 0:
            return replace(usage, cost=float(cost))
        case {"cache_creation": {"ephemeral_1h_input_tokens": int(written_for_an_hour)}}:
            pass
        case _:
            written_for_an_hour = 0
    # A deployment or an alias has a name of its own, and the response names the model behind it.
    names = [name for name in (response.get("model"), model.partition(":")[2]) if isinstance(name, str)]
    return replace(usage, cost=_at_list_price(profile, names, usage, written_for_an_hour))


@cache
def load_price_lists() -> None:
    """Do ahead of time what makes the first price take a quarter of a second."""
    import genai_prices

    genai_prices.data_snapshot.get_snapshot()


def _at_price(price: Price, usage: Usage) -> float:
    plain = usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens
    return (
        plain * price.input
        + usage.cached_tokens * (price.input if price.cached is None else price.cached)
        + usage.cache_write_tokens * (price.input if price.cache_write is None else price.cache_write)
        + usage.output_tokens * price.output
    ) / 1e6


def _at_list_price(
    profile: Profile, names: list[str], usage: Usage, written_for_an_hour: int
) -> float | None:
    if not profile.price_lists:
        return None
    import genai_prices

    for name in names:
        for price_list in profile.price_lists:
            with suppress(LookupError, ValueError):
                counts = genai_prices.Usage(
                    input_tokens=usage.input_tokens,
                    output_tokens=usage.output_tokens,
                    cache_read_tokens=usage.cached_tokens,
                    cache_write_tokens=usage.cache_write_tokens,
                    cache_write_1h_tokens=written_for_an_hour,
                )
                return float(genai_prices.calc_price(counts, name, provider_id=price_list).total_price)
    return None
