"""Checks on the arguments that users give. Each failure says what was wanted."""

from collections.abc import Iterable
from types import UnionType

from midstream._core.errors import UsageError, did_you_mean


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


def check_function(name: str, value: object) -> None:
    if value is not None and not callable(value):
        raise UsageError(f"{name} must be a function; got {type(value).__name__}.")
