"""The agent's settings that can be given in several forms, each brought to one."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from midstream._core.errors import UsageError
from midstream._core.usage import Prices
from midstream._gadget import Gadget
from midstream._gadget.sets import GadgetSet, members

GadgetLike: TypeAlias = Gadget | Callable[..., Any]


PriceList: TypeAlias = Prices | Mapping[str, float] | Mapping[str, Prices]


def prices_by_model(prices: PriceList | None) -> dict[str | None, Prices]:
    """The key None stands for the agent's own model."""
    if (
        isinstance(prices, Mapping)
        and prices
        and all(isinstance(p, Prices | Mapping) for p in prices.values())
    ):
        return {name: _as_prices(given) for name, given in prices.items()}
    return {} if prices is None else {None: _as_prices(prices)}


def _as_prices(prices: Any) -> Prices:
    if isinstance(prices, Prices):
        return prices
    try:
        return Prices(**prices)
    except TypeError:
        raise UsageError(
            f"prices must be Prices(input=..., output=...), in dollars for a million tokens; got {prices!r}."
        ) from None


class GadgetList:
    """The field `Agent.gadgets`. It takes gadgets, functions and collections of them, and holds gadgets."""

    def __get__(self, agent: object, owner: type) -> tuple[Gadget, ...]:
        gadgets: tuple[Gadget, ...] = () if agent is None else vars(agent)["gadgets"]
        return gadgets

    def __set__(self, agent: object, given: Iterable[GadgetLike | Iterable[GadgetLike]]) -> None:
        by_name: dict[str, Gadget] = {}
        sources = [
            item if isinstance(item, Gadget | GadgetSet) else Gadget(execute=item)
            for item in _flattened(given)
        ]
        for gadget in members(sources):
            gadget._require_bound()
            if by_name.setdefault(gadget.name, gadget) is not gadget:
                raise UsageError(
                    f"Two gadgets are named {gadget.name!r}. Leave one out, "
                    "or rename it with gadget(function, name=...)."
                )
        vars(agent).update(gadgets=tuple(by_name.values()), _sources=tuple(sources))


def _flattened(given: Any) -> list[Any]:
    if callable(given) or isinstance(given, str | GadgetSet) or not isinstance(given, Iterable):
        return [given]
    return [item for inner in given for item in _flattened(inner)]
