"""One face for the two kinds of schema: a type that pydantic validates, and a JSON Schema."""

from __future__ import annotations

import asyncio
import json
import math
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from datetime import date
from functools import cache
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from pydantic_core import ValidationError, from_json

from midstream._core.errors import UsageError
from midstream._core.excerpts import shorten
from midstream._core.limits import MAX_NESTING
from midstream._gadget.scopes import callers_names
from midstream._parsing.misplaced import root_place
from midstream._parsing.openapi import as_request
from midstream._parsing.schemas import normalized, rewritten, rooted, sendable

if TYPE_CHECKING:
    from pydantic.json_schema import GenerateJsonSchema, JsonSchemaMode

T = TypeVar("T")

_PROBLEMS_SHOWN = 10
_SECONDS_ON_THE_LOOP = 0.005
_SECONDS_PER_VALUE = 10
_SECONDS_PER_MEGABYTE = 60


@dataclass
class _Cutoff:
    """When a check must give way: soon on the event loop, and at once when nobody waits for it."""

    at: float = math.inf


class _Interrupted(Exception):
    pass


_cutoff: ContextVar[_Cutoff] = ContextVar("cutoff")


class TypeValidator:
    """Raises a TypeError for a type that has no JSON Schema. `names` are the local ones that it needed."""

    def __init__(
        self, annotation: Any, names: dict[str, Any] | None = None, mode: JsonSchemaMode = "validation"
    ) -> None:
        from pydantic import PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter

        try:
            self._adapter: TypeAdapter[Any] = TypeAdapter(annotation)
            self.names = names
            if not self._adapter.pydantic_complete:
                self.names = names or callers_names()
                self._adapter.rebuild(_types_namespace=self.names)
            schema = self._adapter.json_schema(mode=mode, schema_generator=_untitled_generator())
            self.schema = rooted(rewritten(schema, sendable))
        except (PydanticUserError, PydanticUndefinedAnnotation) as error:
            raise TypeError(error.message.split(". ")[0].rstrip(".")) from error
        self._root = root_place(self.schema, is_deep=True)

    def validate(self, text: str | bytes) -> Any:
        try:
            value = self._adapter.validate_json(text)
        except ValidationError as error:
            problems = error.errors(include_url=False, include_input=False)
            raise ValueError(_listed((problem["loc"], problem["msg"]) for problem in problems)) from None
        misplaced = self._root and _listed(self._root.misplaced(from_json(text)))
        if misplaced and not self._reads_every_key(text):
            raise ValueError(misplaced)
        return value

    def _reads_every_key(self, text: str | bytes) -> bool:
        """Through an alias or a validator, a type can read keys that its schema does not name."""
        try:
            self._adapter.validate_json(text, extra="forbid")
        except ValidationError:
            return False
        return True


class SchemaValidator:
    """Raises a UsageError that names the place, for a schema that is invalid or points outside itself."""

    def __init__(self, schema: dict[str, Any], what: str, *, is_answer: bool = False) -> None:
        from midstream._gadget import keywords

        check_schema_nesting(schema, what)
        try:
            schema = json.loads(json.dumps(schema, default=_date_as_text))
        except (TypeError, ValueError) as error:
            raise UsageError(f"{what} is not JSON: {error}. Name types as strings, like 'string'.") from None
        try:
            self.schema = normalized(schema)
        except LookupError as error:
            is_openapi = str(error.args[0]).startswith("#/components/")
            fix = (
                "give the schema your document's 'components'"
                if is_openapi
                else "put the definition under $defs"
            )
            raise UsageError(
                f"{what} has the $ref {error.args[0]!r}, which is not in it. Nothing is ever fetched: {fix}."
            ) from None
        except (AttributeError, TypeError, ValueError) as error:
            raise UsageError(f"{what} is not a valid JSON Schema: {error}.") from None
        for path, message in keywords.schema_problems(self.schema):
            place = "/".join(map(str, path)) or "its root"
            raise UsageError(f"{what} is not a valid JSON Schema at {place}: {message}.")
        if not is_answer:
            self.schema = rewritten(self.schema, as_request)
        self._problems = keywords.checker(self.schema)
        # A JSON Schema drops no key, so only an answer's outermost objects are held to more than it says.
        self._root = root_place(self.schema, is_deep=False) if is_answer else None

    def validate(self, text: str | bytes) -> Any:
        value = from_json(text, allow_inf_nan=False)
        limit = time.monotonic() + _SECONDS_PER_VALUE + _SECONDS_PER_MEGABYTE * len(text) / 1e6
        cutoff = _cutoff.get(_Cutoff())
        try:
            problems = _listed(self._problems(value, lambda: min(limit, cutoff.at) - time.monotonic()))
        except RecursionError:
            raise ValueError("the value is nested too deeply for its schema to be checked") from None
        except TimeoutError as error:
            if cutoff.at < limit:
                raise _Interrupted from None
            raise ValueError(f"{error}. Give a shorter or simpler value") from None
        if self._root and not problems:
            problems = _listed(self._root.misplaced(value))
        if problems:
            raise ValueError(problems)
        return value


# Each has a `schema`, and gives the value in a JSON text. A ValueError lists what is wrong, for a model.
Validator: TypeAlias = TypeValidator | SchemaValidator


async def unblocking(validate: Callable[[Any], T], given: object) -> T:
    """Validate here, which is cheapest. If a JSON Schema proves slow, start again in a thread."""
    token = _cutoff.set(cutoff := _Cutoff(time.monotonic() + _SECONDS_ON_THE_LOOP))
    try:
        with suppress(_Interrupted):
            return validate(given)
        cutoff.at = math.inf
        return await asyncio.to_thread(validate, given)
    finally:
        cutoff.at = 0
        _cutoff.reset(token)


def check_schema_nesting(schema: object, what: str) -> None:
    level = [schema]
    for _ in range(MAX_NESTING):
        containers = {id(node): node for node in level if isinstance(node, dict | list | tuple)}.values()
        level = [item for node in containers for item in (node.values() if isinstance(node, dict) else node)]
        if not level:
            return
    raise UsageError(f"{what} is nested more than {MAX_NESTING} deep. Use $ref for a recursive shape.")


def _date_as_text(value: object) -> str:
    """A YAML loader makes a date of `example: 2027-01-31`."""
    if isinstance(value, date):
        return value.isoformat()
    raise TypeError(f"Object of type {type(value).__name__} is not JSON serializable")


def _listed(problems: Iterable[tuple[Iterable[object], str]]) -> str:
    lines = []
    for path, message in islice(problems, _PROBLEMS_SHOWN):
        place = shorten("/".join(map(str, path)), 200)
        brief = shorten(message, 300, keep_end=True)
        lines.append(f"{place}: {brief}" if place else brief)
    return "; ".join(lines)


@cache
def _untitled_generator() -> type[GenerateJsonSchema]:
    from pydantic.json_schema import GenerateJsonSchema

    class Untitled(GenerateJsonSchema):
        """A field's title only repeats its name, and would be paid for in every request."""

        def field_title_should_be_set(self, schema: Any) -> bool:
            return False

        def sort(self, value: Any, parent_key: str | None = None) -> Any:
            return value

    return Untitled
