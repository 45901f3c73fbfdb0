"""What a run has used and spent. The price library is imported only when a figure is asked for."""

from __future__ import annotations

import threading
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from midstream._core.errors import UsageError
from midstream._core.model import ModelInfo
from midstream._core.usage import Prices, Usage


@dataclass(frozen=True, slots=True)
class Charge:
    """One request. `usage` is None if the provider answered in full and reported none."""

    model: ModelInfo
    prices: Prices | None
    usage: Usage | None

    def dollars(self) -> float | None:
        usage, prices = self.usage, self.prices
        if usage is None:
            return None
        if prices is None:
            return _library_price(self.model, usage)
        fresh = max(0, usage.input_tokens - usage.cached_input_tokens - usage.cache_write_tokens)
        return (
            fresh * prices.input
            + usage.cached_input_tokens
            * (prices.input if prices.cached_input is None else prices.cached_input)
            + usage.cache_write_tokens * (prices.input if prices.cache_write is None else prices.cache_write)
            + usage.output_tokens * prices.output
        ) / 1_000_000


_pricing = threading.Lock()


class Ledger:
    """A run's charges. A sub-agent's count toward every run above it, and so do their budgets."""

    def __init__(self, max_cost: float | None, parent: Ledger | None) -> None:
        self.usage = Usage()
        self.charges: list[Charge] = []
        self._totals: list[float | None] = []
        self._max_cost = max_cost
        self._chain: list[Ledger] = [*parent._chain, parent] if parent else []

    def add(self, charge: Charge) -> None:
        for ledger in (self, *self._chain):
            ledger.charges.append(charge)
            ledger.usage += charge.usage or Usage()

    def cost(self, count: int) -> float | None:
        """The cost of the first `count` charges."""
        with _pricing:  # a result can be read from any thread
            for charge in self.charges[len(self._totals) : count]:
                before = self._totals[-1] if self._totals else 0.0
                dollars = None if before is None else charge.dollars()
                self._totals.append(None if before is None or dollars is None else before + dollars)
        return self._totals[count - 1] if count else None

    def require_price(self, model: ModelInfo, prices: Prices | None) -> None:
        has_budget = any(ledger._max_cost is not None for ledger in (self, *self._chain))
        if has_budget and Charge(model, prices, Usage(1, 1)).dollars() is None:
            raise UsageError(
                f"max_cost needs a price, and none is known for {model.name!r}. "
                "Drop max_cost, or choose another model. In Python, you can give "
                "prices=Prices(input=..., output=...), in dollars for a million tokens."
            )

    def is_spent(self) -> bool:
        for ledger in (self, *self._chain):
            if ledger._max_cost is None:
                continue
            spent = ledger.cost(len(ledger.charges)) if ledger.charges else 0.0
            if spent is None:
                raise UsageError("max_cost cannot be kept, because the provider reported no usage. Drop it.")
            if spent >= ledger._max_cost:
                return True
        return False


@lru_cache(maxsize=256)
def known_context_window(model: ModelInfo) -> int | None:
    calculation = _calculate(model, Usage(1, 1))
    window: int | None = calculation.model.context_window if calculation else None
    return window


def _library_price(model: ModelInfo, usage: Usage) -> float | None:
    calculation = _calculate(model, usage)
    return float(calculation.total_price) if calculation else None


def _calculate(model: ModelInfo, usage: Usage) -> Any:
    if model.provider in ("local", "custom"):
        return None
    import genai_prices

    tokens = genai_prices.Usage(
        input_tokens=max(usage.input_tokens, usage.cached_input_tokens + usage.cache_write_tokens),
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cached_input_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        return genai_prices.calc_price(tokens, model.name, provider_id=model.provider)
    except LookupError:
        return None
