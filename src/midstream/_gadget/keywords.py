"""The `jsonschema` library, with our own rules for the keywords where its own are wrong or slow."""

import math
import re
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from fractions import Fraction
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, TypeAlias

import regex
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker, ValidationError, validators
from referencing import Registry

from midstream._parsing.schemas import Json, normalized, referred

Problem: TypeAlias = tuple[Iterable[Any], str]
Errors: TypeAlias = Iterator[ValidationError]

_SECONDS_PER_MATCH = 1
_ESCAPE = r"\\u\{\w+\}|\\c[A-Za-z]|\\k<|\\."
# The parts of an ECMA-262 pattern that mean something else in Python, or nothing.
_ECMA = {"$": r"\Z", "[]": "(?!)", "[^]": r"[\s\S]", r"\d": r"\p{posix_digit}", r"\D": r"\P{posix_digit}"}
_ECMA[r"\k<"] = r"\g<"


class _Check(NamedTuple):
    root: Json
    seconds_left: Callable[[], float]
    known: dict[tuple[str, int], list[Problem]]


_check: ContextVar[_Check] = ContextVar("check")


def checker(schema: Json, formats: FormatChecker | None = None) -> Callable[..., list[Problem]]:
    """Gives a value's first few problems, or raises TimeoutError when no time is left."""
    # An empty registry has no way to fetch anything.
    validator = _Validator(schema, registry=Registry(), format_checker=formats)

    def problems(value: Any, seconds_left: Callable[[], float] = lambda: math.inf) -> list[Problem]:
        token = _check.set(_Check(schema, seconds_left, {}))
        try:
            return _first(validator.iter_errors(value))
        finally:
            _check.reset(token)

    return problems


def _first(errors: Errors) -> list[Problem]:
    return [(tuple(error.path), error.message) for error in islice(errors, 10)]


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> regex.Pattern[str]:
    def translated(match: re.Match[str]) -> str:
        part = match[0]
        if part.startswith("[") and part not in _ECMA:
            return re.sub(_ESCAPE, translated, part)
        if part.startswith((r"\u{", r"\c")):
            return f"\\U{int(part[3:-1], 16) if part[1] == 'u' else ord(part[-1]) % 32:08x}"
        return _ECMA.get(part, part)

    return regex.compile(re.sub(rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*\]|\$", translated, pattern))


def _matches(pattern: str, text: str) -> bool:
    seconds = max(0, min(_check.get().seconds_left(), _SECONDS_PER_MATCH * (1 + len(text) / 1e6)))
    try:
        return bool(_compiled(pattern).search(text, timeout=seconds, concurrent=True))
    except TimeoutError:
        raise TimeoutError(f"{text[:80]!r} took too long to match against {pattern!r}") from None


def _pattern(validator: Any, pattern: str, value: Any, schema: Json) -> Errors:
    if isinstance(value, str) and not _matches(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: Any, patterns: Json, value: Any, schema: Json) -> Errors:
    for name in value if isinstance(value, dict) else ():
        for pattern, field in patterns.items():
            if _matches(pattern, name):
                yield from validator.descend(value[name], field, path=name)


def _additional_properties(validator: Any, rule: Any, value: Any, schema: Json) -> Errors:
    if isinstance(value, dict) and (patterns := schema.get("patternProperties")):
        value = {name: one for name, one in value.items() if not any(_matches(p, name) for p in patterns)}
    named = {"properties": schema.get("properties", {})}
    yield from _STOCK["additionalProperties"](validator, rule, value, named)


def _unevaluated_properties(validator: Any, rule: Any, value: Any, schema: Json) -> Errors:
    with suppress(re.error):  # the library reads patternProperties here with Python's `re`
        yield from _STOCK["unevaluatedProperties"](validator, rule, value, schema)


def _multiple_of(validator: Any, step: float, value: Any, schema: Json) -> Errors:
    """By the digits that were written, since 19.99 / 0.01 is not whole in floating point."""
    if validator.is_type(value, "number") and Fraction(str(value)) % Fraction(str(step)):
        yield ValidationError(f"{value!r} is not a multiple of {step}")


def _unique_items(validator: Any, wanted: bool, value: Any, schema: Json) -> Errors:
    def key(item: Any) -> Hashable:
        _check_clock()
        if isinstance(item, dict):
            return frozenset((name, key(field)) for name, field in item.items())
        return ("list", *map(key, item)) if isinstance(item, list) else (isinstance(item, bool), item)

    if wanted and isinstance(value, list) and len(set(map(key, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _any_of(validator: Any, branches: list[Any], value: Any, schema: Json) -> Errors:
    """For "this or null", say what is wrong with the value, and not only that no branch fits."""
    if branches[1:] != [{"type": "null"}]:
        yield from _STOCK["anyOf"](validator, branches, value, schema)
    elif value is not None:
        yield from validator.descend(value, branches[0])


def _reference(validator: Any, reference: str, value: Any, schema: Json) -> Errors:
    """Each value meets each definition once. Otherwise a tree of unions takes exponential time."""
    root, _, known = _check.get()
    if (reference, id(value)) not in known:
        known[reference, id(value)] = _first(validator.descend(value, referred(schema, root)))
    return (ValidationError(message, path=path) for path, message in known[reference, id(value)])


def _check_clock() -> None:
    if (check := _check.get(None)) and check.seconds_left() < 0:
        raise TimeoutError("it took too long to check against the schema")


def _keywords(schema: Any) -> Any:
    """The library asks for these at every step."""
    _check_clock()
    return schema.items()


_STOCK: dict[str, Any] = dict(Draft202012Validator.VALIDATORS)
_OURS: dict[str, Any] = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "multipleOf": _multiple_of,
    "uniqueItems": _unique_items,
    "anyOf": _any_of,
    "$ref": _reference,
}
_Validator: Any = validators.create(
    Draft202012Validator.META_SCHEMA,
    _STOCK | _OURS,
    type_checker=Draft202012Validator.TYPE_CHECKER,
    applicable_validators=_keywords,
)
_FORMATS = FormatChecker(())
_FORMATS.checks("regex", (regex.error, ValueError))(
    lambda text: not isinstance(text, str) or bool(_compiled(text))
)
# The library's own check for draft 2020-12 is several times slower, so we extend draft 7's by what is new.
_OLD = Draft7Validator.META_SCHEMA["properties"]
_NEW = {
    **dict.fromkeys(("items", "unevaluatedItems", "unevaluatedProperties", "contentSchema"), _OLD["not"]),
    **dict.fromkeys(("$defs", "dependentSchemas"), _OLD["properties"]),
    **dict.fromkeys(("minContains", "maxContains"), _OLD["maxItems"]),
    "prefixItems": _OLD["allOf"],
    "dependentRequired": {"type": "object", "additionalProperties": _OLD["required"]},
}
schema_problems = checker(normalized({**Draft7Validator.META_SCHEMA, "properties": _OLD | _NEW}), _FORMATS)
