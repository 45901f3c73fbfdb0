"""Which JSON types a schema allows at a place, through its references and unions."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any
from urllib.parse import unquote

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_ANY_TYPE = frozenset(_TYPE_NAMES.values())


def json_type(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "string")


class Shape:
    """A place in a schema. `branches` are the plain schemas that may describe it; none means anything."""

    def __init__(self, root: dict[str, Any], schemas: Iterable[Any]) -> None:
        self._root = root
        self.branches: list[dict[str, Any]] = []
        seen: set[int] = set()
        waiting = list(schemas)
        for schema in waiting:
            if not isinstance(schema, dict) or id(schema) in seen:
                continue
            seen.add(id(schema))
            inner = [*schema.get("anyOf", ()), *schema.get("oneOf", ()), *schema.get("allOf", ())]
            if "$ref" in schema:
                inner.append(self._follow(schema["$ref"]))
            waiting += inner
            if not inner or "type" in schema or "properties" in schema:
                self.branches.append(schema)
        self.types = frozenset(name for branch in self.branches for name in _types(branch)) or _ANY_TYPE

    @classmethod
    def of(cls, schema: dict[str, Any]) -> Shape:
        return cls(schema, [schema])

    def field(self, name: str) -> Shape:
        return Shape(
            self._root,
            (b.get("properties", {}).get(name, b.get("additionalProperties")) for b in self.branches),
        )

    def item(self, index: int) -> Shape:
        def item_schema(branch: dict[str, Any]) -> Any:
            fixed = branch.get("prefixItems", ())
            return fixed[index] if index < len(fixed) else branch.get("items")

        return Shape(self._root, map(item_schema, self.branches))

    def _follow(self, reference: str) -> Any:
        node: Any = self._root
        for key in unquote(reference).split("/")[1:]:
            node = node.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(node, dict) else None
        return node


def _types(schema: dict[str, Any]) -> Iterable[str]:
    if "type" in schema:
        named = [schema["type"]] if isinstance(schema["type"], str) else schema["type"]
        return [*named, "integer"] if "number" in named else named
    if "const" in schema:
        return [json_type(schema["const"])]
    if "enum" in schema:
        return map(json_type, schema["enum"])
    return ["object"] if "properties" in schema else _ANY_TYPE
