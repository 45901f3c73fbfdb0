"""A block's arguments are paths and text. The gadget's schema says what each value is."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator
from typing import Any

from pydantic_core import from_json, to_json

from midstream._core.limits import MAX_NESTING
from midstream._parsing.json_values import parse_json
from midstream._parsing.shapes import Shape, json_type

_PYTHON_WORDS = {"true": True, "false": False, "null": None, "none": None}
_LOOSE_NUMBER = re.compile(r"[+-]?(?:(?P<whole>[0-9]{1,300})|(?:[0-9]+\.[0-9]*|\.[0-9]+))")


def read_parameters(arguments: Iterable[tuple[str, str]], schema: dict[str, Any]) -> dict[str, Any]:
    """The parameters that a block's arguments spell. A ValueError says what the model must mend."""
    shape = Shape.of(schema)
    tree: dict[str, Any] = {}
    for path, text in arguments:
        keys = [path] if path in schema.get("properties", ()) else path.split("/")
        if "" in keys:
            raise ValueError(f"The argument path {path[:200]!r} has an empty name in it.")
        if len(keys) > MAX_NESTING:
            raise ValueError(f"An argument path is nested more than {MAX_NESTING} deep.")
        node = tree
        for key in keys[:-1]:
            node = node.setdefault(key, {})
            if isinstance(node, str):
                break
        if isinstance(node, str) or keys[-1] in node:
            raise ValueError(f"The argument {path[:200]!r} is given twice. Give each value once.")
        node[keys[-1]] = text
    return {name: _build(node, shape.field(name), name) for name, node in tree.items()}


def write_parameters(parameters: dict[str, Any], schema: dict[str, Any]) -> Iterator[tuple[str, str]]:
    """The arguments that `read_parameters` turns back into `parameters`."""
    shape = Shape.of(schema)
    for name, value in parameters.items():
        verbatim = isinstance(value, str) and not _is_ambiguous(value, shape.field(name).types)
        yield name, value if verbatim else to_json(value).decode()


def _build(node: str | dict[str, Any], shape: Shape, path: str) -> Any:
    if isinstance(node, str):
        return _read_value(node, shape.types)
    wants_object = "object" in shape.types and "array" not in shape.types
    if wants_object or not all(key.isascii() and key.isdigit() for key in node):
        return {key: _build(child, shape.field(key), f"{path}/{key}") for key, child in node.items()}
    for index in range(len(node)):
        if str(index) not in node:
            raise ValueError(f"The list {path!r} has no item {index}. Number its items 0, 1, 2 with no gap.")
    return [_build(node[str(index)], shape.item(index), f"{path}/{index}") for index in range(len(node))]


def _read_value(text: str, types: frozenset[str]) -> Any:
    if "string" in types:
        return from_json(text) if _is_ambiguous(text, types) else text
    try:
        return parse_json(text)
    except ValueError:
        pass
    word = text.strip().lower()
    if word in _PYTHON_WORDS:
        return _PYTHON_WORDS[word]
    if number := _LOOSE_NUMBER.fullmatch(word):
        value = int(word) if number["whole"] else float(word)
        return value if math.isfinite(value) else text
    return text  # validation tells the model what was wanted


def _is_ambiguous(text: str, types: frozenset[str]) -> bool:
    """Whether `text` is JSON for another type that is allowed here, or such a text in JSON quotes.

    That is how `null` and `"null"` differ for an optional string, while other quotes stay verbatim.
    """
    if types <= {"string"}:
        return False
    value: Any = text
    while isinstance(value, str):
        try:
            value = parse_json(value)
        except ValueError:
            return False
    return json_type(value) in types
