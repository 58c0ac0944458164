"""What a call cost, from the price list that genai-prices ships. Nothing is fetched."""

from __future__ import annotations

from msgspec.structs import replace

from shepherd.trace.messages import Usage

_PRICED = {"openai": "openai", "openai-responses": "openai", "anthropic": "anthropic", "gemini": "google"}


def priced(model: str, usage: Usage) -> Usage:
    """The usage with its cost at list price, if the model has one."""
    provider, _, name = model.partition(":")
    if usage.cost is not None or provider not in _PRICED or not usage.total_tokens:
        return usage
    import genai_prices

    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        price = genai_prices.calc_price(counts, name, provider_id=_PRICED[provider])
    except (LookupError, ValueError):
        return usage
    return replace(usage, cost=float(price.total_price))
