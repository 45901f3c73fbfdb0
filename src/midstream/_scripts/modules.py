"""The text of the modules that the sandbox imports from the host."""

from __future__ import annotations

import builtins
import re
from collections import Counter, defaultdict, deque
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from functools import cache
from importlib.resources import files
from io import StringIO
from types import BuiltinFunctionType

PREFIX = "_script_"
REPLACED = frozenset({"asyncio", "io", "operator", "re"})  # a script that imports one of these gets ours
_OURS = REPLACED | {"calls", "iterators", "objects"}

_TYPES: list[type] = [
    str,
    bytes,
    int,
    float,
    bool,
    list,
    tuple,
    dict,
    set,
    frozenset,
    range,
    Decimal,
    StringIO,
]
_TYPES += [Counter, defaultdict, deque, date, datetime, time, timedelta, re.Match, re.Pattern]
ATTRIBUTES = {kind.__name__: dir(kind) for kind in _TYPES}
METHODS = frozenset(name for kind in _TYPES for name in dir(kind) if callable(getattr(kind, name)))


def source(path: str) -> str | None:
    name = path.removeprefix(f"/{PREFIX}").removesuffix(".py")
    return _facts_of_python() if name == "python" else _text(name) if name in _OURS else None


@cache
def _text(name: str) -> str:
    return files(__package__).joinpath("library", f"{name}.py").read_text("utf-8")


@cache
def _facts_of_python() -> str:
    """What Python's own types have, which Monty cannot list."""
    attributes: dict[str, dict[str, str]] = {}
    for kind in _TYPES:
        names = attributes[kind.__name__] = {"method": " ", "class method": " ", "data": " "}
        for name in dir(kind):
            value = getattr(kind, name)
            sort = "class method" if isinstance(value, BuiltinFunctionType) else "method"
            names[sort if callable(value) else "data"] += f"{name} "
    return f"ATTRIBUTES = {attributes!r}\nBUILTINS = {' '.join(dir(builtins))!r}.split()\n"
