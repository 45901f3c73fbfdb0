"""Methods as values, `del`, and the methods that Monty lacks. It can only call those of a built-in type."""

import re
from collections import Counter, deque, namedtuple
from datetime import date, datetime, timedelta, timezone
from typing import Any

from _script_python import ATTRIBUTES, BUILTINS  # type: ignore[import-not-found]

UTC = timezone.utc  # noqa: UP017
_NO_DEFAULT: list[None] = []  # Monty has no object()
_UNSUPPORTED = (
    r"not yet support|Monty does not|cannot suspend|Error executing regex"
    r"|^re\.Match\.|'object' instances|timedelta' and 'float'"
)
_IsoCalendarDate = namedtuple("_IsoCalendarDate", "year week weekday")
_binders: dict[str, Any] = {}


def get_attribute(owner: Any, name: str, default: Any = _NO_DEFAULT) -> Any:
    is_type = isinstance(owner, type)
    sort = _sort(owner.__name__ if is_type else type(owner).__name__, name)
    if sort == "data":
        return getattr(owner, name)  # with no default, since Python would have it
    if not sort:
        return getattr(owner, name) if default is _NO_DEFAULT else getattr(owner, name, default)
    if name not in _MENDED and hasattr(owner, name):
        return getattr(owner, name)
    if name not in _binders:
        _binders[name] = _MENDED.get(name) or eval(f"lambda self, /, *a, **k: self.{name}(*a, **k)")
    method = _binders[name]
    if is_type and sort == "method":
        return method
    return lambda *arguments, **keywords: method(owner, *arguments, **keywords)


def has_attribute(owner: Any, name: str) -> bool:
    return get_attribute(owner, name, _binders) is not _binders


def is_callable(value: Any) -> bool:
    kind = type(value).__name__
    return isinstance(value, type) or "function" in kind or "method" in kind or hasattr(value, "__call__")  # noqa: B004


def delete_item(container: Any, key: Any) -> None:
    if isinstance(key, slice):
        gone = set(range(len(container))[key])
        container[:] = [item for place, item in enumerate(container) if place not in gone]
    elif isinstance(container, Counter):
        container.pop(key, None)
    elif isinstance(container, deque):
        items = list(container)
        items.pop(key)
        container.clear()
        container.extend(items)
    else:
        container.pop(key)


def make_slice(start: Any, stop: Any, step: Any) -> Any:
    return slice(start, stop, step)


def call_timedelta(function: Any, *arguments: Any, **keywords: Any) -> Any:
    """Monty's `timedelta` takes only whole numbers."""
    if function is not timedelta:
        return function(*arguments, **keywords)
    return _timedelta(*arguments, **keywords)


def is_unsupported(error: BaseException) -> bool:
    """Whether Python would not have raised it. Caught, it would turn into another answer."""
    if isinstance(error, AttributeError) and (lack := re.search(r"(\w+)'.* attribute '(\w+)'", str(error))):
        return bool(_sort(lack[1], lack[2])) or str(error).startswith("module '")
    if isinstance(error, NameError):
        return any([f"'{name}'" in str(error) for name in BUILTINS])  # noqa: C419
    if isinstance(error, RuntimeError) and not isinstance(error, NotImplementedError):
        return str(error).startswith("Internal error in monty")  # any other may hold a gadget's words
    is_from_monty = isinstance(error, (TypeError, NotImplementedError, re.error))
    return is_from_monty and bool(re.search(_UNSUPPORTED, str(error)))


def _sort(type_name: str, attribute: str) -> str:
    """Whether Python's type has it as a method, a class method or data. Empty if it has not."""
    for sort, names in ATTRIBUTES.get(type_name.rpartition(".")[2], {}).items():
        if f" {attribute} " in names:
            return str(sort)
    return ""


def _timedelta(
    days: float = 0,
    seconds: float = 0,
    microseconds: float = 0,
    milliseconds: float = 0,
    minutes: float = 0,
    hours: float = 0,
    weeks: float = 0,
) -> timedelta:
    seconds += ((weeks * 7 + days) * 24 + hours) * 3600 + minutes * 60
    rest = seconds % 1 * 1_000_000 + milliseconds * 1000 + microseconds
    return timedelta(seconds=int(seconds // 1), microseconds=round(rest))


def _strptime(kind: Any, text: str, format: str) -> Any:
    """Monty would take 3/5/24 for %m/%d/%Y, as the year 24."""
    moment = kind.strptime(text, format)
    if "%Y" in format and f"{moment.year:04}" not in text:
        raise ValueError(f"time data {text!r} does not match format {format!r}")
    return moment


def _isocalendar(day: date) -> Any:
    return _IsoCalendarDate(*map(int, day.strftime("%G %V %u").split()))


def _maketrans(kind: Any, old: Any, new: str = "", dropped: str = "") -> Any:
    if isinstance(old, dict):
        return {ord(key) if isinstance(key, str) else key: value for key, value in old.items()}
    return dict(zip(map(ord, old), map(ord, new), strict=True)) | dict.fromkeys(map(ord, dropped))


def _translate(text: str, table: Any) -> str:
    pieces = [table.get(ord(character), character) for character in text]
    return "".join([chr(piece) if isinstance(piece, int) else piece or "" for piece in pieces])


# The rewriter lists these too, and sends their calls here.
_MENDED: dict[str, Any] = {
    "__contains__": lambda container, item: item in container,
    "__getitem__": lambda container, key: container[key],
    "isocalendar": _isocalendar,
    "maketrans": _maketrans,
    "strptime": _strptime,
    "toordinal": lambda day: (date(day.year, day.month, day.day) - date(1, 1, 1)).days + 1,
    "translate": _translate,
    "utcfromtimestamp": lambda kind, seconds: datetime.fromtimestamp(seconds, UTC).replace(tzinfo=None),
    "utcnow": lambda kind: datetime.now(UTC).replace(tzinfo=None),
}
