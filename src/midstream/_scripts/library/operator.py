"""The part of `operator` that serves as keys and for `reduce`."""

from functools import reduce
from typing import Any


def itemgetter(*keys: Any) -> Any:
    return lambda row: row[keys[0]] if len(keys) == 1 else tuple([row[key] for key in keys])


def attrgetter(*paths: str) -> Any:
    pick = itemgetter(*range(len(paths)))
    return lambda owner: pick([reduce(getattr, path.split("."), owner) for path in paths])


def add(one: Any, other: Any) -> Any:
    return one + other


def mul(one: Any, other: Any) -> Any:
    return one * other
