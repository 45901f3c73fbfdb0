"""How our values become JSON, and text that JSON can carry."""

import dataclasses
from functools import lru_cache
from typing import Any, Literal, TypeAlias, get_args

from pydantic_core import core_schema, to_json

# Marks on fields. A sparse one is left out of JSON while it has its default. A transient one is always left
# out, and a stored one is left out of events and results, but kept in a history.
SPARSE = {"json": "sparse"}
TRANSIENT = {"json": "transient"}
STORED = {"json": "stored"}

# In a log, every field is sparse.
Form: TypeAlias = Literal["shown", "history", "log"]

_SCALARS = {str, int, float, bool, type(None), dict}
_ALWAYS = object()


class ByType:
    """Annotates a union whose members pydantic should tell apart by their `type`."""

    @staticmethod
    def __get_pydantic_core_schema__(union: Any, handler: Any) -> core_schema.CoreSchema:
        members = {kind.type: handler.generate_schema(kind) for kind in get_args(union)}
        return core_schema.tagged_union_schema(members, "type")


def plain(value: Any, form: Form = "shown") -> Any:
    """`value` as dicts and lists. A class with a `type` tag leads with it; private fields are left out."""
    if type(value) in _SCALARS:
        return value
    if isinstance(value, list | tuple):
        return [plain(item, form) for item in value]
    if isinstance(value, BaseException):
        return {"type": type(value).__name__, "message": str(value)}
    kind: type = type(value)
    if (layout := _layout(kind, form)) is None:
        return value
    data = {"type": value.type} if hasattr(kind, "type") else {}
    for name, default in layout:
        if (item := getattr(value, name)) is not default and (default is _ALWAYS or item != default):
            data[name] = item if type(item) in _SCALARS else plain(item, form)
    return data


@lru_cache(maxsize=512)
def _layout(kind: type, form: Form) -> list[tuple[str, object]] | None:
    """The fields of a dataclass that are written, each with the value at which it is left out."""
    if not dataclasses.is_dataclass(kind):
        return None
    if names := getattr(kind, "_json_fields", None):
        return [(name, _ALWAYS) for name in names]
    layout = []
    for field in dataclasses.fields(kind):
        mark = field.metadata.get("json")
        if not (field.name.startswith("_") or mark == "transient" or (mark, form) == ("stored", "shown")):
            layout.append((field.name, field.default if mark or form == "log" else _ALWAYS))
    return layout


class Serializable:
    __slots__ = ()

    def to_json(self) -> str:
        """This value as one line of JSON."""
        return to_json(plain(self), fallback=str, inf_nan_mode="null").decode()


def well_formed(text: str) -> str:
    """Replace lone surrogates, which undecodable file names bring and UTF-8 cannot carry."""
    return text if text.isascii() else text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
