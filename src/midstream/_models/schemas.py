"""JSON Schemas, adapted to what each provider accepts.

A constraint that a provider refuses moves into the description. We validate against the original anyway.
"""

from collections.abc import Callable, Iterator
from graphlib import CycleError, TopologicalSorter
from typing import Any, TypeAlias

from pydantic_core import to_json

Json: TypeAlias = dict[str, Any]

_MAPS = ("properties", "$defs")
_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
_SINGLES = ("items", "additionalProperties")
_ROOT_REFUSES = ("anyOf", "oneOf", "allOf", "enum", "const", "not")
_ANNOTATIONS = {"$schema", "$id", "$comment", "discriminator"}
_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}

_COMMON = {*_MAPS, *_SINGLES, "$ref", "type", "required", "enum", "anyOf", "title", "description", "format"}
_BOUNDS = {"minimum", "maximum", "minItems", "maxItems"}
_OPENAI = _COMMON | _BOUNDS | {"const", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_ANTHROPIC = _COMMON | {"const"}
_GEMINI = _COMMON | _BOUNDS | {"prefixItems", "$anchor", "propertyOrdering"}


class _Inexpressible(Exception):
    """A strict mode would forbid answers that the schema allows, or force ones that it does not ask for."""


def tool_schema(schema: Json) -> Json:
    """A gadget's parameters, for tools that are not strict: a plain object at the root, and typed arrays."""
    root = _rewritten(_rooted(schema), _with_items)
    for keyword in _ROOT_REFUSES:
        for branch in root.get(keyword, ()) if keyword in _LISTS else ():
            if isinstance(branch, dict):
                root["properties"] = {**branch.get("properties", {}), **root.get("properties", {})}
    root = _keeping(root, root.keys() - {*_ROOT_REFUSES, "$schema"})
    return {**root, "type": "object", "properties": root.get("properties", {})}


def openai_output(schema: Json) -> Json | None:
    """The schema for OpenAI's strict mode, or None if that cannot express it."""
    strict = _strict(schema, lambda node: _all_required(_closed(node, _OPENAI)))
    return strict if strict and strict.get("type") == "object" and "anyOf" not in strict else None


def anthropic_output(schema: Json) -> Json | None:
    """The schema for Anthropic's structured output, or None if that cannot express it."""
    strict = _strict(schema, lambda node: _closed(node, _ANTHROPIC))
    if strict is None or strict.get("type") != "object" or _is_recursive(strict):
        return None
    nodes = list(_nodes(strict))
    optional = sum(len(node.get("properties", {}).keys() - node.get("required", ())) for node in nodes)
    unions = sum("anyOf" in node or isinstance(node.get("type"), list) for node in nodes)
    return strict if optional <= 24 and unions <= 16 else None


def gemini_output(schema: Json) -> Json | None:
    """The schema for Gemini's structured output, or None if that cannot express it."""
    adapted = _strict(schema, _for_gemini)
    return None if adapted is None or _is_recursive(adapted) else adapted


def gemini_tool_schema(schema: Json) -> Json:
    return _rewritten(tool_schema(schema), _for_gemini)


def _for_gemini(node: Json) -> Json:
    if "const" in node:
        node["enum"] = [node.pop("const")]
    return _keeping(_plain_choice(node), _GEMINI)


def _strict(schema: Json, adapt: Callable[[Json], Json]) -> Json | None:
    try:
        strict = _rewritten(_rooted(schema), adapt)
    except _Inexpressible:
        return None
    return strict if _references(strict) <= {"#", *strict.get("$defs", ())} else None


def _rooted(schema: Json) -> Json:
    """With the root's `$ref`, which a recursive type has, replaced by what it names."""
    if "definitions" in schema and "$defs" not in schema:
        schema = _rewritten({"$defs" if k == "definitions" else k: v for k, v in schema.items()}, _modern_ref)
    named = schema.get("$defs", {}).get(str(schema.get("$ref")).removeprefix("#/$defs/"))
    if not isinstance(named, dict):
        return schema
    return {**named, **{keyword: value for keyword, value in schema.items() if keyword != "$ref"}}


def _modern_ref(node: Json) -> Json:
    if "$ref" in node:
        node["$ref"] = node["$ref"].replace("#/definitions/", "#/$defs/", 1)
    return node


def _rewritten(schema: Json, adapt: Callable[[Json], Json]) -> Json:
    """A copy in which `adapt` has changed every node, innermost first."""

    def child(value: Any) -> Any:
        return _rewritten(value, adapt) if isinstance(value, dict) else value

    node = dict(schema)
    for keyword, value in schema.items():
        if keyword in _MAPS:
            node[keyword] = {name: child(item) for name, item in value.items()}
        elif keyword in _LISTS:
            node[keyword] = [child(item) for item in value]
        elif keyword in _SINGLES:
            node[keyword] = child(value)
    return adapt(node)


def _children(node: Json) -> Iterator[Any]:
    for keyword, value in node.items():
        if keyword in _MAPS:
            yield from value.values()
        elif keyword in _LISTS:
            yield from value
        elif keyword == "items" or (keyword in _SINGLES and value is not False):
            yield value


def _nodes(schema: Any) -> Iterator[Json]:
    if isinstance(schema, dict):
        yield schema
        for child in _children(schema):
            yield from _nodes(child)


def _references(schema: Any) -> set[str]:
    return {node["$ref"].removeprefix("#/$defs/") for node in _nodes(schema) if "$ref" in node}


def _is_recursive(schema: Json) -> bool:
    uses = {name: _references(definition) for name, definition in schema.get("$defs", {}).items()}
    try:
        TopologicalSorter({**uses, "#": _references(schema)}).prepare()
    except CycleError:
        return True
    return False


def _keeping(node: Json, keywords: set[str]) -> Json:
    if "$ref" in node:
        return {keyword: value for keyword, value in node.items() if keyword in ("$ref", "$defs")}
    kept = {keyword: value for keyword, value in node.items() if keyword in keywords}
    if moved := {keyword: node[keyword] for keyword in node if keyword not in keywords | _ANNOTATIONS}:
        kept["description"] = f"{node.get('description', '')} {to_json(moved).decode()}".lstrip()
    return kept


def _with_items(node: Json) -> Json:
    return {"items": {}, **node} if node.get("type") == "array" else node


def _plain_choice(node: Json) -> Json:
    if "oneOf" in node and "anyOf" not in node:
        node["anyOf"] = node.pop("oneOf")
    if len(node.get("allOf", ())) == 1 and isinstance(node["allOf"][0], dict):
        return {**node.pop("allOf")[0], **node}
    return node


def _closed(node: Json, keywords: set[str]) -> Json:
    """The node for a strict mode, where every value has a type and every object a fixed set of keys."""
    node = _plain_choice(node)
    kind = node.get("type")
    kinds = kind if isinstance(kind, list) else [kind]
    if (
        not node.keys() & {"type", "anyOf", "$ref"}
        or node.keys() & {"allOf", "prefixItems", "patternProperties"}
        or not all(isinstance(child, dict) for child in _children(node))
        or ("array" in kinds and "items" not in node)
    ):
        raise _Inexpressible
    if "object" in kinds:
        properties = node.setdefault("properties", {})
        if node.get("additionalProperties", not properties) or node.get("required", ()) - properties.keys():
            raise _Inexpressible
        node["additionalProperties"] = False
    return _keeping(node, keywords if node.get("format") in _FORMATS else keywords - {"format"})


def _all_required(node: Json) -> Json:
    """Optional fields are not made nullable, as is usual, since a null would fail the original schema.

    So each must have a way of its own to say "nothing": a null, an empty list or a stated default.
    """
    for name, field in node.get("properties", {}).items():
        kinds = str([option.get("type") for option in field.get("anyOf", [field])])
        can_be_blank = "null" in kinds or "array" in kinds or '"default":' in field.get("description", "")
        if name not in node.get("required", ()) and not can_be_blank:
            raise _Inexpressible
    return {**node, "required": list(node["properties"])} if "properties" in node else node
