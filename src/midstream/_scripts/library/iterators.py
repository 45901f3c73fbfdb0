"""Lazy iteration. Monty makes a list of a generator expression, and of `zip`, `enumerate` and `reversed`."""

from itertools import chain, count, takewhile
from typing import Any


def generate(step: Any, items: Any) -> Any:
    """One `for` clause of a generator expression. `step` gives a list of no value or one for each item."""

    def checked(item: Any) -> Any:
        try:
            return step(item)
        except StopIteration:
            raise RuntimeError("generator raised StopIteration") from None

    return flatten(map(checked, items))


def flatten(iterables: Any) -> Any:
    return chain.from_iterable(iterables)


class Search:
    """Stops a list comprehension at the value that decides `any`, `all` or `next`."""

    def __init__(self, function: str, items: Any) -> None:
        self.items = items
        self.value = None
        self._function = function
        self._is_over = False

    def over(self, items: Any) -> Any:
        return map(lambda _, item: item, iter(lambda: self._is_over, True), items)

    def ends_at(self, value: Any) -> bool:
        self.value = value
        self._is_over = self._function == "next" or bool(value) == (self._function == "any")
        return self._is_over


def first(values: Any, *default: Any) -> Any:
    return next(iter(values), *default)


def add_each(container: Any, method: str, items: Any) -> Any:
    """`extend` or `update` with a generator, which in Python sees the items that it has given so far."""

    def add(some: Any) -> Any:
        return container.extend(some) if method == "extend" else container.update(some)

    if not isinstance(container, (list, dict, set)):
        return add(items)
    for item in items:
        add([item])
    return None


def lazy_zip(*iterables: Any, strict: bool = False) -> Any:
    if strict or not iterables:
        return iter(zip(*iterables, strict=strict))
    return map(lambda *items: items, *iterables)


def lazy_enumerate(iterable: Any, start: int = 0) -> Any:
    return map(lambda item, number: (number, item), iterable, count(start))


def lazy_reversed(sequence: Any) -> Any:
    if not isinstance(sequence, list):
        return iter(reversed(sequence))
    places = takewhile(lambda place: place < len(sequence), range(len(sequence) - 1, -1, -1))
    return map(lambda place: sequence[place], places)  # noqa: C417
