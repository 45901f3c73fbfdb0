"""A quicker constructor for the frozen values that each step or chunk makes."""

import dataclasses
from typing import Any, TypeVar

Kind = TypeVar("Kind", bound=type)


def quick(kind: Kind) -> Kind:
    """For a frozen dataclass with slots. Its own `__init__` sets each field by name, at twice the cost."""
    given, names, lines = vars(kind)["__init__"], list[str](), list[str]()
    scope: dict[str, Any] = {}
    for field in dataclasses.fields(kind):
        scope[f"set_{field.name}"], value = vars(kind)[field.name].__set__, field.name
        if field.default_factory is not dataclasses.MISSING:
            scope[f"new_{field.name}"] = field.default_factory
            scope["unset"] = (given.__kwdefaults__ or {}).get(field.name)
            value = f"new_{field.name}()" + f" if {field.name} is unset else {field.name}" * field.init
        names += [field.name] * field.init
        lines.append(f"set_{field.name}(self, {value})")
    star = "*, " * bool(given.__code__.co_kwonlyargcount)
    exec(f"def __init__(self, {star}{', '.join(names)}): {'; '.join(lines)}", scope)
    for name in ("__defaults__", "__kwdefaults__", "__annotations__", "__qualname__", "__module__"):
        setattr(scope["__init__"], name, getattr(given, name))
    kind.__init__ = scope["__init__"]  # type: ignore[misc]
    return kind
