"""Token counts, and what they cost."""

from __future__ import annotations

from dataclasses import dataclass

from midstream._core.errors import UsageError
from midstream._core.frozen import quick


@quick
@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts with one meaning on every provider.

    `input_tokens` includes the cached and the cache-write tokens; `output_tokens` includes reasoning.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_input_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0

    def __add__(self, other: Usage) -> Usage:
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_input_tokens + other.cached_input_tokens,
            self.cache_write_tokens + other.cache_write_tokens,
            self.reasoning_tokens + other.reasoning_tokens,
        )


@dataclass(frozen=True, slots=True)
class Bill:
    """What a reply costs beyond its `Usage`. `dollars` is the whole cost, where the host states one."""

    dollars: float | None = None
    searches: int = 0
    long_cache_write_tokens: int = 0  # those of `cache_write_tokens` that are kept for an hour
    tier: str | None = None  # the service tier, such as "flex" or "priority", unless it was the standard one


@dataclass(frozen=True, slots=True)
class Prices:
    """US dollars for a million tokens. Cache reads and writes cost as much as `input` unless given."""

    input: float
    output: float
    cached_input: float | None = None
    cache_write: float | None = None

    def __post_init__(self) -> None:
        given = [price for price in (self.cached_input, self.cache_write) if price is not None]
        if not all(
            isinstance(price, int | float) and price >= 0 for price in (self.input, self.output, *given)
        ):
            raise UsageError(f"Prices are dollars for a million tokens, 0 or more; got {self!r}.")
