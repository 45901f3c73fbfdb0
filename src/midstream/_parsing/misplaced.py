"""Finding values that a model put in the wrong place, where defaults would silently stand in for them."""

from __future__ import annotations

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from midstream._parsing.schemas import Json, children
from midstream._parsing.shapes import Shape

_NAMES_SHOWN = 20


def root_place(schema: Json, *, is_deep: bool) -> Place | None:
    """None for a schema with no optional field, where validation itself refuses misplaced values."""
    return Place(Shape.of(schema), is_deep=is_deep) if _has_optional_fields(schema) else None


def _has_optional_fields(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    is_optional = any(name not in schema.get("required", ()) for name in schema.get("properties", ()))
    return is_optional or any(map(_has_optional_fields, children(schema)))


class Place:
    """A place in a schema. `is_deep` also looks inside an object's fields."""

    def __init__(self, shape: Shape, *, is_deep: bool) -> None:
        self._shape, self._is_deep = shape, is_deep
        self._inner: dict[str | int, Place] = {}
        self._fixed_items = max((len(branch.get("prefixItems", ())) for branch in shape.branches), default=0)

    def misplaced(self, value: Any) -> Iterator[tuple[tuple[str | int, ...], str]]:
        """The path of each object that is wrapped or has the wrong keys, and what to tell the model."""
        entries: Any = ()
        if isinstance(value, list):
            entries = enumerate(value)
        elif isinstance(value, dict):
            if not value.keys() <= self._fields.keys() and (problem := self._problem(value)):
                yield (), f"{problem}. Put the values directly in the fields {_names(self._fields)}"
                return
            entries = value.items() if self._is_deep else ()
        for key, item in entries:
            if isinstance(item, dict | list):
                for path, problem in self._inside(key).misplaced(item):
                    yield (key, *path), problem

    @cached_property
    def _fields(self) -> Json:
        return {name: None for branch in self._shape.branches for name in branch.get("properties", ())}

    def _problem(self, value: Json) -> str | None:
        branches = self._shape.branches
        if not self._fields or any(map(_is_mapping, branches)):
            return None
        absent = self._fields.keys() - value.keys()
        others = {key: item for key, item in value.items() if key not in self._fields}
        for key, item in others.items():
            if isinstance(item, dict) and item.keys() <= self._fields.keys() and item.keys() & absent:
                return f"the values are wrapped in {key[:80]!r}"
        if any(branch.get("additionalProperties") for branch in branches):
            return None
        if len(others) == len(value):
            return f"none of the keys {_names(value)} is a field"
        spellings = set(map(_letters, absent)) if self._is_deep else ()
        return next((f"{key!r} is not a field" for key in others if _letters(key) in spellings), None)

    def _inside(self, key: str | int) -> Place:
        if isinstance(key, int):
            key = min(key, self._fixed_items)
        elif key not in self._fields:  # a mapping's keys are without number, so their places are not kept
            return Place(self._shape.field(key), is_deep=self._is_deep)
        if key not in self._inner:
            shape = self._shape.item(key) if isinstance(key, int) else self._shape.field(key)
            self._inner[key] = Place(shape, is_deep=self._is_deep)
        return self._inner[key]


def _is_mapping(branch: Json) -> bool:
    """Whether it describes an object whose keys are the writer's own."""
    if branch.get("patternProperties") or isinstance(branch.get("additionalProperties"), dict):
        return True
    is_bare = not branch.keys() & {"properties", "$ref", "allOf", "anyOf", "oneOf"}
    return not branch or (is_bare and "object" in branch.get("type", ()))


def _letters(name: str) -> str:
    return re.sub(r"[-_ ]", "", name).casefold()


def _names(names: Json) -> str:
    return ", ".join(repr(name[:80]) for name in list(names)[:_NAMES_SHOWN])
