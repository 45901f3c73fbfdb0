"""Gadgets as a script's functions: their names, their arguments, and what the model is taught of them."""

from __future__ import annotations

import keyword
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import Any

from midstream._gadget import Gadget
from midstream._parsing.schemas import Json, referred

_INSTRUCTIONS = """\
Run a Python script that calls the other tools. Use it when a call needs another's result, or to loop, \
filter or add up. You read only what it prints and its last expression.
Each tool is an async function: await it at the top level, or use asyncio.gather. A failed \
call raises RuntimeError. Statements run as you write them, so put slow calls first.
It is a subset of Python, with json, re, math, statistics, decimal, datetime, collections, itertools, \
functools and csv, and no files, network, yield or subclasses of built-ins. Nothing is kept between \
scripts."""

_TYPES = {"string": "str", "integer": "int", "number": "float", "boolean": "bool", "null": "None"}
_DEEPEST_TYPE = 7
_MOST_CHOICES = 12


def by_python_name(gadgets: Iterable[Gadget]) -> dict[str, Gadget]:
    named = {gadget.name: gadget for gadget in gadgets}
    return {name: named[given] for name, given in _python_names(tuple(named)).items()}


def description(functions: Mapping[str, Gadget]) -> str:
    """The parameters' types and meanings are left out, since each gadget is also offered by itself."""
    return "\n".join([_INSTRUCTIONS, *(signature(name, gadget) for name, gadget in functions.items())])


def signature(name: str, gadget: Gadget) -> str:
    parameters = ", ".join(_python_names(tuple(gadget.schema.get("properties", ()))))
    returns = gadget._return_schema
    return f"{name}({parameters}) -> {_type(returns, returns or {})}"


def parameters(name: str, gadget: Gadget, arguments: Sequence[Any], keywords: Json) -> Json:
    """A call's parameters. A ValueError says what to write."""
    names = _python_names(tuple(gadget.schema.get("properties", ())))
    given = dict(zip(names.values(), arguments, strict=False))
    given.update((names.get(key, key), value) for key, value in keywords.items())
    if len(given) < len(arguments) + len(keywords):
        written = ", ".join(f"{parameter}=..." for parameter in names)
        raise ValueError(f"there are too many, or one is given twice. Write {name}({written})")
    return gadget._respell(given)


@lru_cache(maxsize=1024)
def _python_names(names: tuple[str, ...]) -> dict[str, str]:
    """For each name, in order, one that Python can write: `get-order` is `get_order`, and `from` `from_`."""
    given = dict.fromkeys(names)
    found: dict[str, str] = {}
    for name in given:
        written = "".join(c if f"_{c}".isidentifier() else "_" for c in name)
        written = written if written.isidentifier() else f"_{written}"
        while keyword.iskeyword(written) or written in found or (written != name and written in given):
            written += "_"
        found[written] = name
    return found


def _type(schema: Any, root: Json, depth: int = 0) -> str:
    """A schema in few tokens: `list[{'id': int, 'note': str | None}]`."""
    if not isinstance(schema, dict) or depth > _DEEPEST_TYPE:
        return "Any"
    if "$ref" in schema:
        return _type(referred(schema, root), root, depth + 1)
    choices = [schema["const"]] if "const" in schema else schema.get("enum")
    if choices and len(choices) <= _MOST_CHOICES:
        return " | ".join(map(repr, choices))
    kind = schema.get("type")
    kinds = [{**schema, "type": one} for one in kind] if isinstance(kind, list) else ()
    if union := kinds or schema.get("anyOf") or schema.get("oneOf"):
        return " | ".join(dict.fromkeys(_type(one, root, depth + 1) for one in union))
    if fields := schema.get("properties"):
        return "{" + ", ".join(f"{key!r}: {_type(of, root, depth + 1)}" for key, of in fields.items()) + "}"
    if kind == "array":
        return f"list[{_type(schema.get('items'), root, depth + 1)}]"
    if kind == "object":
        return f"dict[str, {_type(schema.get('additionalProperties'), root, depth + 1)}]"
    return _TYPES.get(str(kind), "Any")
