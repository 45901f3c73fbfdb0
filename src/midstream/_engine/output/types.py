"""What a user can give as an output type: a type, a JSON Schema or the field shorthand."""

from __future__ import annotations

import asyncio
import inspect
import json
import re
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property, lru_cache
from typing import Annotated, Any, get_args, get_origin

from pydantic_core import to_json

from midstream._core.errors import UsageError, did_you_mean
from midstream._gadget.validation import (
    SchemaValidator,
    TypeValidator,
    Validator,
    check_schema_nesting,
    unblocking,
)
from midstream._parsing.shapes import Shape

_WHAT = "The output schema"
_TYPE_NAMES = ("string", "number", "integer", "boolean", "object", "array", "null")
_SCHEMA_MARKS = ("type", "properties", "$ref", "$schema", "$defs", "anyOf", "oneOf", "allOf", "enum", "const")
# The keywords whose values can look like a shorthand's fields.
_LOOK_ALIKES = {
    *_SCHEMA_MARKS,
    "items",
    "additionalProperties",
    "contains",
    "not",
    "propertyNames",
    "if",
    "then",
}
_LOOK_ALIKES |= {"else", "unevaluatedProperties", "unevaluatedItems", "title", "description", "default"}
_WHOLE_LIST_RULES = ("minItems", "maxItems", "contains", "minContains", "maxContains", "enum", "const")
_BETWEEN_ITEMS = re.compile(r"\s*([\[,\]])\s*")
_ITEMS_AT_ONCE = 200


class OutputType:
    def __init__(self, given: Any) -> None:
        self._given = given
        self.validator: Validator
        if isinstance(given, dict):
            check_schema_nesting(given, _WHAT)
            schema = _object(given, "") if _is_shorthand(given) else given
            self.validator = SchemaValidator(schema, _WHAT, is_answer=True)
        elif isinstance(given, str | list | None) or inspect.isroutine(given):
            raise UsageError(
                f"The output must be a type, a JSON Schema dict or a field shorthand; got {given!r}."
            )
        else:
            try:
                self.validator = TypeValidator(given)
            except TypeError as error:
                raise UsageError(f"{given!r} cannot be an output type: {error}.") from None
        self.schema = self.validator.schema
        self.types = Shape.of(self.schema).types
        self.instruction = (
            "Give your final answer as one JSON value, with no other text, that fits this JSON Schema:\n"
            + to_json(self.schema).decode()
        )

    async def validate(self, text: str, *, keep_elements: bool) -> Any:
        """The value in the JSON `text`. A list that is not kept is checked item by item, and is empty."""
        if keep_elements:
            return await unblocking(self.validator.validate, text)
        count = 0
        for count, item in enumerate(_items(text), 1):
            try:
                self.validate_item(item)
            except ValueError as error:
                raise ValueError(f"item {count}: {error}") from None
            if count % _ITEMS_AT_ONCE == 0:
                await asyncio.sleep(0)
        least, most = self.schema.get("minItems", 0), self.schema.get("maxItems", count)
        if not least <= count <= most:
            wanted = f"{least} or more" if count < least else f"{most} or fewer"
            raise ValueError(f"the list has {count} items, and needs {wanted}")
        return []

    def require_forgettable(self, *, has_check: bool) -> None:
        """Refuse `keep_elements=False` where something has to see the whole list."""
        if self.types != {"array"} or "prefixItems" in self.schema:
            raise UsageError("keep_elements=False needs a list as the output type.")
        rules = [rule for rule in ("uniqueItems", "contains", "enum", "const") if self.schema.get(rule)]
        if has_check or rules:
            raise UsageError(
                f"keep_elements=False never has the whole list, as {rules[0] if rules else 'check'} needs. "
                "Leave one of the two out, or validate in the items' type."
            )

    @cached_property
    def validate_item(self) -> Callable[[Any], Any]:
        """Validates one item of a list output. Raises ValueError."""
        if self.types != {"array"} or "prefixItems" in self.schema:
            raise UsageError(
                "element_stream needs a list as the output type. Use partial_stream for this one."
            )
        if not isinstance(self.validator, TypeValidator):
            loose = {k: v for k, v in self.schema.items() if k not in _WHOLE_LIST_RULES}
            validate_list = SchemaValidator(loose, _WHAT, is_answer=True).validate
            return lambda item: validate_list(json.dumps([item]))[0]
        validate = TypeValidator(_item_type(self._given), self.validator.names).validate
        return lambda item: validate(json.dumps(item))


def output_type(given: Any) -> OutputType:
    """A type's schema is built once. Unions compare equal in any order, so their spelling counts too."""
    if isinstance(given, OutputType):
        return given
    try:
        return _cached_output_type(given, repr(given)) if isinstance(given, Hashable) else OutputType(given)
    except TypeError:  # a generic alias with an unhashable argument
        return OutputType(given)


@lru_cache(maxsize=128)
def _cached_output_type(given: Any, spelling: str) -> OutputType:
    return OutputType(given)


def _items(text: str) -> Iterator[Any]:
    """The items of a JSON list, one at a time."""
    decode, position, allowed = json.JSONDecoder().raw_decode, 0, "["
    while (mark := _BETWEEN_ITEMS.match(text, position)) and mark[1] in allowed:
        if mark[1] == "]" or (mark[1] == "[" and text.startswith("]", mark.end())):
            return
        item, position = decode(text, mark.end())
        allowed = ",]"
        yield item
    raise ValueError(f"it is not a JSON list, from character {position}")


def _item_type(annotation: Any) -> Any:
    if get_origin(annotation) is Annotated:
        return _item_type(get_args(annotation)[0])
    if getattr(annotation, "__pydantic_root_model__", False):
        return _item_type(annotation.model_fields["root"].annotation)
    if hasattr(annotation, "__value__"):  # a `type` alias
        return _item_type(annotation.__value__)
    return next(iter(get_args(annotation)), Any)


def _is_field(value: object) -> bool:
    return isinstance(value, dict) and isinstance(value.get("type"), str)


def _is_shorthand(given: dict[str, Any]) -> bool:
    marks = [key for key in _SCHEMA_MARKS if key in given and not _is_field(given[key])]
    if marks == ["type"]:
        return any(
            _is_field(value) or value in _TYPE_NAMES
            for key, value in given.items()
            if key not in _LOOK_ALIKES
        )
    return not marks


def _object(fields: Any, place: str) -> dict[str, Any]:
    if not isinstance(fields, dict) or not fields:
        raise UsageError(f"{_WHAT} needs a dict of one or more fields at {place or 'its root'}.")
    return {
        "type": "object",
        "properties": {name: _field(field, f"{place}/{name}".lstrip("/")) for name, field in fields.items()},
        "required": list(fields),
        "additionalProperties": False,
    }


def _field(field: Any, place: str) -> dict[str, Any]:
    schema = dict(field) if isinstance(field, dict) else {"type": field}
    kind = schema.get("type")
    if not all(name in _TYPE_NAMES for name in (kind if isinstance(kind, list) and kind else [kind])):
        raise UsageError(
            f"{_WHAT} has the type {kind!r} at {place}.{did_you_mean(str(kind), _TYPE_NAMES)} "
            f"A field is {{'type': ...}} with one of: {', '.join(_TYPE_NAMES)}."
        )
    if "items" not in schema:
        return schema
    items = schema.pop("items")
    if kind == "object":
        return {**schema, **_object(items, place)}
    holds_fields = isinstance(items, dict) and _is_shorthand(items)
    return {**schema, "items": (_object if holds_fields else _field)(items, f"{place}/items")}
