"""What a request costs, and a model's window. The price library is imported only when it is needed."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, NamedTuple

from midstream._core.model import ModelInfo
from midstream._core.usage import Bill, Prices, Usage
from midstream._models.families import family_of

_LONG_CACHE_WRITE_FACTOR = 2
_LIBRARY_PROVIDERS = {"bedrock": "aws", "vertex": "google"}
_UNPRICED_PROVIDERS = ("local", "custom")
_PRICED_TIERS = ("flex", "priority", "fast", "ultrafast")
_TIER_FACTORS = {("google", "flex"): 0.5, ("google", "priority"): 1.8, ("groq", "flex"): 1.0}

_loaded = False


class Charge(NamedTuple):
    """One request. `usage` is None if the provider answered in full and reported none."""

    model: ModelInfo
    prices: Prices | None
    usage: Usage | None
    bill: Bill | None = None

    def dollars(self) -> float | None:
        """The user's prices come first, then the host's own bill, then the price library."""
        bill = self.bill or Bill()
        if self.prices is None and bill.dollars is not None:
            return bill.dollars
        if self.usage is None:
            return None
        tokens = self._tokens(self.usage, bill)
        # The library gives 0 for searches whose fee it does not know.
        fees = (_library_price(self.model, web_searches=bill.searches) or None) if bill.searches else 0.0
        return bill.dollars if tokens is None or fees is None else tokens + fees

    def needs_library(self) -> bool:
        """Whether `dollars` would look a price up."""
        bill = self.bill or Bill()
        if self.usage is None or self.model.provider in _UNPRICED_PROVIDERS:
            return False
        return bool(bill.searches) if self.prices else bill.dollars is None

    def _tokens(self, usage: Usage, bill: Bill) -> float | None:
        long = bill.long_cache_write_tokens
        prices, read, written = self.prices, usage.cached_input_tokens, max(usage.cache_write_tokens, long)
        fresh = max(0, usage.input_tokens - read - written)
        if prices is None:
            return _library_price(
                self.model,
                bill.tier,
                input_tokens=fresh + read + written,
                output_tokens=usage.output_tokens,
                cache_read_tokens=read,
                cache_write_tokens=written,
                cache_write_1h_tokens=long,
            )
        return (
            (fresh + long * _LONG_CACHE_WRITE_FACTOR) * prices.input
            + read * (prices.input if prices.cached_input is None else prices.cached_input)
            + (written - long) * (prices.input if prices.cache_write is None else prices.cache_write)
            + usage.output_tokens * prices.output
        ) / 1_000_000


async def load_prices(charges: Iterable[Charge] | None = None) -> None:
    """Import the price library in a thread, so that no later look-up holds the event loop.

    With `charges`, it does so only if one of them needs the library.
    """
    if not _loaded and (charges is None or any(charge.needs_library() for charge in charges)):
        await asyncio.to_thread(_calculate, ModelInfo("gpt-4o", "openai"), None, {})


@lru_cache(maxsize=256)
def known_context_window(model: ModelInfo) -> int | None:
    calculation = _calculate(model, None, {})
    window: int | None = calculation.model.context_window if calculation else None
    return window or family_of(model.like or model.name).window


def _library_price(model: ModelInfo, tier: str | None = None, **counts: int) -> float | None:
    calculation = _calculate(model, tier, counts)
    if calculation is None:
        return None
    price, provider = float(calculation.total_price), calculation.provider
    if tier not in _PRICED_TIERS:
        return price
    is_own = any(calculation.model is one for one in provider.models)
    if is_own and any(tier in variant.when.values() for variant in calculation.model.price_variants or ()):
        return price
    # The library has given the standard price, which may be half or twice the true one.
    factor = _TIER_FACTORS.get((provider.id, tier))
    return None if factor is None else price * factor


def _calculate(model: ModelInfo, tier: str | None, counts: dict[str, int]) -> Any:
    global _loaded
    if model.provider in _UNPRICED_PROVIDERS:
        return None
    import genai_prices

    genai_prices.data_snapshot.get_snapshot()
    _loaded = True
    provider = _LIBRARY_PROVIDERS.get(model.provider, model.provider)
    if provider == "azure" and tier in _PRICED_TIERS:  # The library lists tiers only under the model's maker.
        provider = family_of(model.like or model.name).maker or provider
    # Anthropic calls its fast tier a speed.
    context = {"service_tier": tier, "speed": tier} if tier else None
    # A private name may stand for a model of another provider than its gateway's prefix.
    for owner in (provider, None) if model.like else (provider,):
        with suppress(LookupError):
            usage, name = genai_prices.Usage(**counts), model.like or model.name
            return genai_prices.calc_price(usage, name, provider_id=owner, price_context=context)
    return None
