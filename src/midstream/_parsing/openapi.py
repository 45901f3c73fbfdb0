"""OpenAPI 3.0's and Swagger's own keywords, as JSON Schema writes them.

They are read as their authors mean them. By the letter of OpenAPI 3.0.3, `nullable` does nothing beside a
reference, an enum or a union, but real documents put it there, and their servers take the null.
"""

import re
from collections.abc import Callable
from typing import Any, TypeAlias

Json: TypeAlias = dict[str, Any]

_NULLABLE = ("nullable", "x-nullable")
_NOTES = {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
_CAN_REFUSE_NULL = {"enum", "const", "$ref", "allOf", "anyOf", "oneOf", "not", "if"}
# What is pasted along with a schema so that its references resolve, and what only documentation tools read.
_NO_RULES = {
    "openapi",
    "swagger",
    "info",
    "servers",
    "paths",
    "components",
    "xml",
    "externalDocs",
    *_NULLABLE,
}


def from_openapi(given: Json) -> Json:
    """The node without OpenAPI's keywords. `takes_null` tells what `nullable` said."""
    node = {keyword: value for keyword, value in given.items() if keyword not in _NO_RULES}
    if "example" in node:
        node.setdefault("examples", [node.pop("example")])
    if node.get("type") == "file":
        node["type"] = "string"
    if isinstance(discriminator := node.get("discriminator"), dict):
        # A tag chooses the branch, so authors let the branches overlap.
        if "oneOf" in node and "anyOf" not in node:
            node["anyOf"] = node.pop("oneOf")
        if isinstance(mapping := discriminator.get("mapping"), dict):
            moved = {
                tag: re.sub("^#/components/schemas/", "#/$defs/", str(to)) for tag, to in mapping.items()
            }
            node["discriminator"] = {**discriminator, "mapping": moved}
    for union in ("anyOf", "oneOf"):
        if branches := _members(node, union):
            node[union] = [{"type": "null"} if _only_says_nullable(one) else one for one in branches]
    if parts := _members(node, "allOf"):
        node["allOf"] = [one for one in parts if not _only_says_nullable(one)] or [{}]
    return node


def takes_null(given: Json, resolved: Callable[[Any], Any]) -> bool:
    """Whether the node is nullable as a whole. `resolved` gives what a member refers to."""
    branches = [one for one in _members(given, "oneOf") if _is_nullable(one) or _is_nullable(resolved(one))]
    # A null that fits two branches would fail `oneOf`.
    return _is_nullable(given) or any(map(_is_nullable, _members(given, "allOf"))) or len(branches) > 1


def or_null(node: Json) -> Json:
    if "type" in node and not node.keys() & _CAN_REFUSE_NULL:
        kinds = node["type"] if isinstance(node["type"], list) else [node["type"]]
        return node if "null" in kinds else {**node, "type": [*kinds, "null"]}
    notes = {keyword: value for keyword, value in node.items() if keyword in _NOTES}
    rules = {keyword: value for keyword, value in node.items() if keyword not in _NOTES}
    if rules.get("enum") == [None]:
        return {**notes, "type": "null"}
    if isinstance(rules.get("enum"), list):
        rules["enum"] = [choice for choice in rules["enum"] if choice is not None]
    return {**notes, "anyOf": [rules, {"type": "null"}]} if rules else node


def as_request(node: Json) -> Json:
    """A `readOnly` field is the server's to fill in, so only a response requires it."""
    if "required" in node:
        fields = node.get("properties", {})
        filled = [name for name, field in fields.items() if isinstance(field, dict) and field.get("readOnly")]
        node["required"] = [name for name in node["required"] if name not in filled]
    return node


def _members(node: Json, keyword: str) -> list[Any]:
    members = node.get(keyword)
    return members if isinstance(members, list) else []


def _is_nullable(node: Any) -> bool:
    return isinstance(node, dict) and any(node.get(keyword) is True for keyword in _NULLABLE)


def _only_says_nullable(node: Any) -> bool:
    return _is_nullable(node) and node.keys() <= {*_NULLABLE, *_NOTES}
