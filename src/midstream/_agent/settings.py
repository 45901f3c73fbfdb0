"""Checks on what users give an agent or a client, made before any request."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import UnionType
from typing import Any, TypeAlias

from midstream._core.errors import UsageError, did_you_mean
from midstream._core.usage import Prices
from midstream._gadget import Gadget

GadgetLike: TypeAlias = Gadget | Callable[..., Any]


def check_number(
    name: str, value: object, *, whole: bool = False, zero: bool = False, optional: bool = True
) -> None:
    if value is None and optional:
        return
    is_number = isinstance(value, int) or (isinstance(value, float) and not whole)
    if isinstance(value, bool) or not is_number or not (value >= 0 if zero else value > 0):  # type: ignore[operator]
        wanted = f"{'a whole' if whole else 'a'} number {'of 0 or more' if zero else 'above 0'}"
        raise UsageError(f"{name} must be {wanted}; got {value!r}.")


def check_kind(name: str, value: object, kind: type | UnionType, wanted: str) -> None:
    if not isinstance(value, kind):
        raise UsageError(f"{name} must be {wanted}; got {type(value).__name__}.")


def check_names(given: Iterable[str], known: Iterable[str], what: str) -> None:
    known = list(known)
    for name in given:
        if name not in known:
            hint = did_you_mean(name, known) or f" There are: {', '.join(known)}."
            raise UsageError(f"There is no {what} {name!r}.{hint}")


def as_prices(prices: Prices | Mapping[str, float] | None) -> Prices | None:
    if prices is None or isinstance(prices, Prices):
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
        for item in _flattened(given):
            gadget = item if isinstance(item, Gadget) else Gadget(execute=item)
            gadget._require_bound()
            if gadget.name in by_name:
                raise UsageError(
                    f"Two gadgets are named {gadget.name!r}. Leave one out, "
                    "or rename it with gadget(function, name=...)."
                )
            by_name[gadget.name] = gadget
        vars(agent)["gadgets"] = tuple(by_name.values())


def _flattened(given: Any) -> list[Any]:
    if callable(given) or isinstance(given, str) or not isinstance(given, Iterable):
        return [given]
    return [item for inner in given for item in _flattened(inner)]
