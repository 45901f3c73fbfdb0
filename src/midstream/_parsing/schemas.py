"""The one form that every JSON Schema is brought to, so that no other code need know the drafts.

It is draft 2020-12 with no ids or anchors, in which every reference is `#/$defs/NAME`.
"""

import json
import math
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import suppress
from importlib import import_module
from typing import Any, TypeAlias

from midstream._parsing.openapi import from_openapi, or_null, takes_null

Json: TypeAlias = dict[str, Any]

_MAPS = {"properties", "patternProperties", "dependentSchemas", "$defs", "definitions"}
_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems"}
_SINGLES = {"items", "contains", "additionalProperties", "propertyNames", "not", "if", "then", "else"}
_SINGLES |= {"unevaluatedItems", "unevaluatedProperties", "contentSchema"}
_ANNOTATIONS: dict[str, type] = {"title": str, "description": str, "format": str, "default": object}
_ANNOTATIONS |= {"examples": list, "deprecated": bool, "readOnly": bool, "writeOnly": bool}
_ROOT_REFUSES = ("anyOf", "oneOf", "allOf", "enum", "const", "not")
_DEFS = "#/$defs/"
# Anthropic refuses a whole request for one parameter whose name is not like this.
_PORTABLE_NAME = re.compile(r"[A-Za-z0-9_.-]{1,64}")


def with_children(node: Json, change: Callable[[Any], Any]) -> Json:
    """A copy in which `change` has replaced each schema that is directly inside."""
    copy = dict(node)
    for keyword, value in node.items():
        if keyword in _MAPS and isinstance(value, dict):
            copy[keyword] = {name: change(child) for name, child in value.items()}
        elif keyword in _LISTS and isinstance(value, list):
            copy[keyword] = [change(child) for child in value]
        elif keyword in _SINGLES:
            copy[keyword] = change(value)
    return copy


def children(node: Json) -> list[Any]:
    found: list[Any] = []
    with_children(node, found.append)
    return found


def rewritten(schema: Json, adapt: Callable[[Json], Json]) -> Json:
    """A copy in which `adapt` has changed every node, outermost first. It may change what it is given."""
    node = adapt(dict(schema))
    return with_children(node, lambda child: rewritten(child, adapt) if isinstance(child, dict) else child)


def referred(node: Json, root: Json) -> Any:
    """What the node's reference names, or None."""
    return root.get("$defs", {}).get(node.get("$ref", "").removeprefix(_DEFS))


def normalized(schema: Json) -> Json:
    """Definitions that nothing uses are left out. A LookupError holds a reference that leads nowhere."""
    from referencing import Registry
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import lookup_recursive_ref

    declared = re.search(r"draft-0(\d)", str(schema.get("$schema")))
    old_draft = int(declared[1]) if declared else None
    resource = _specification(old_draft).create_resource
    is_dynamic = bool(re.search(r'"\$(dynamic|recursive)Ref"', json.dumps(schema)))
    names: dict[object, str] = {}
    targets: list[tuple[str, Any]] = []

    def name_of(reference: str, target: Any) -> str:
        # What a dynamic reference means depends on the way to it, so each way gets a definition.
        way = [uri for uri, _ in target.resolver.dynamic_scope()] if is_dynamic else []
        key = id(target.contents), *dict.fromkeys(reversed(way))
        if key not in names:
            name = re.sub(r"[^A-Za-z0-9_.-]", "_", re.split("[/#]", reference)[-1]) or "root"
            while name in names.values():
                name += f"_{len(names)}"
            names[key] = name
            targets.append((name, target))
        return names[key]

    def convert(given: Any, resolver: Any) -> Any:
        if not isinstance(given, dict):
            return given
        node = from_openapi(_modern(given, old_draft))
        node = {k: v for k, v in node.items() if k[:1] != "$" and k not in ("definitions", "id")}
        for keyword in sorted(given.keys() & {"$ref", "$dynamicRef", "$recursiveRef"}):
            try:
                recursive = keyword == "$recursiveRef"
                target = lookup_recursive_ref(resolver) if recursive else resolver.lookup(given[keyword])
            except (Unresolvable, AttributeError, TypeError, ValueError):
                raise LookupError(given[keyword]) from None
            if old_draft:  # these ignore a rule that is beside a reference
                node = {k: v for k, v in node.items() if k in _ANNOTATIONS}
            node = {"$ref": _DEFS + name_of(given[keyword], target), **node}
        node = with_children(sendable(node), lambda one: convert(one, resolver.in_subresource(resource(one))))
        return or_null(node) if takes_null(given, lambda member: resolved(member, resolver)) else node

    def resolved(member: Any, resolver: Any) -> Any:
        with suppress(Unresolvable, LookupError, TypeError):
            return resolver.lookup(member["$ref"]).contents

    # Crawled now, or each look-up of an anchor would crawl it all again.
    base = resource(schema).id() or ""
    root: Json = convert(schema, Registry[Any]().with_resource(base, resource(schema)).crawl().resolver(base))
    definitions = {name: convert(target.contents, target.resolver) for name, target in targets}
    return {**root, "$defs": definitions} if definitions else root


def _specification(old_draft: int | None) -> Any:
    """Where ids and anchors are. Real schemas mix the drafts, so this knows the keywords of them all."""
    referencing: Any = import_module("referencing")
    id_keyword = "id" if old_draft in (3, 4) else "$id"

    def id_of(node: Any) -> str | None:
        name = node.get(id_keyword) if isinstance(node, dict) and not (old_draft and "$ref" in node) else None
        return name.partition("#")[0] or None if isinstance(name, str) else None

    def anchors_in(specification: Any, node: Json) -> Iterator[Any]:
        yield from referencing.jsonschema.DRAFT202012.anchors_in(node)
        if fragment := str(node.get(id_keyword)).partition("#")[2]:
            yield referencing.Anchor(fragment, specification.create_resource(node))

    return referencing.Specification(
        name="any draft",
        id_of=id_of,
        anchors_in=anchors_in,
        subresources_of=lambda node: [n for n in children(_modern(node, old_draft)) if isinstance(n, dict)],
        maybe_in_subresource=lambda segments, resolver, subresource: resolver.in_subresource(subresource),
    )


def _modern(given: Json, old_draft: int | None) -> Json:
    """The node with an older draft's keywords as draft 2020-12 writes them."""
    node = {k: v for k, v in given.items() if v is not None or k in ("const", "default")}
    if old_draft == 3:
        node = _from_draft_3(node)
    if "any" in _listed(node.get("type")):
        del node["type"]
    rest = node.pop("additionalItems", None)
    if isinstance(node.get("items"), list):
        if fixed := node.pop("items"):
            node["prefixItems"] = fixed
        if rest is not None:
            node["items"] = rest
    if isinstance(node.get("dependencies"), dict):
        for name, rule in node.pop("dependencies").items():
            keyword = "dependentRequired" if isinstance(rule, list) else "dependentSchemas"
            node[keyword] = {**node.get(keyword, {}), name: rule}
    for exclusive, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(exclusive), bool) and node.pop(exclusive) and bound in node:
            node[exclusive] = node.pop(bound)
    if isinstance(node.get("required"), bool):
        del node["required"]
    if isinstance(fields := node.get("properties"), dict):
        flagged = [k for k, v in fields.items() if isinstance(v, dict) and v.get("required") is True]
        if flagged:
            node["required"] = list(dict.fromkeys([*node.get("required", ()), *flagged]))
    return node


def _from_draft_3(node: Json) -> Json:
    def any_of(kinds: Any) -> Json:
        choices = [{"type": kind} if isinstance(kind, str) else kind for kind in _listed(kinds)]
        return {"anyOf": choices or [False]}

    if any(isinstance(kind, dict) for kind in _listed(node.get("type"))):
        node |= any_of(node.pop("type"))
    if "disallow" in node:
        node["not"] = any_of(node.pop("disallow"))
    if bases := node.pop("extends", None):
        node["allOf"] = _listed(bases)
    if "divisibleBy" in node:
        node["multipleOf"] = node.pop("divisibleBy")
    if isinstance(rules := node.get("dependencies"), dict):
        node["dependencies"] = {name: [one] if isinstance(one, str) else one for name, one in rules.items()}
    return node


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def sendable(node: Json) -> Json:
    """Without what would spoil a request and checks nothing, such as an infinite default or bound."""

    def spoils(keyword: str, value: Any) -> bool:
        if keyword in _MAPS or keyword in _LISTS or keyword in _SINGLES:
            return False
        try:
            text = json.dumps(value, allow_nan=False)
        except ValueError:
            return True
        misleads = '"$ref":' in text and keyword not in ("const", "enum")
        return misleads or not isinstance(value, _ANNOTATIONS.get(keyword, object))

    if isinstance(node.get("enum"), list):
        node = node | {"enum": [v for v in node["enum"] if not isinstance(v, float) or math.isfinite(v)]}
    return {keyword: value for keyword, value in node.items() if not spoils(keyword, value)}


def rooted(schema: Json) -> Json:
    """With a reference at the root replaced by what it names, since providers want the fields there."""
    named = referred(schema, schema)
    if not isinstance(named, dict):
        return schema
    own = {keyword: value for keyword, value in schema.items() if keyword != "$ref"}
    if "$ref" in named or (named.keys() & own.keys()) - {"type", *_ANNOTATIONS}:
        return {**own, "allOf": [{"$ref": schema["$ref"]}, *own.get("allOf", ())]}
    root = {**named, **own}
    if json.dumps(schema["$ref"]) not in json.dumps(root):
        root["$defs"] = {name: one for name, one in root["$defs"].items() if one is not named}
    return {keyword: value for keyword, value in root.items() if value or keyword != "$defs"}


def flattened(schema: Json) -> Json:
    """A plain object, as a tool's parameters must be. It has the fields of every branch of a union."""
    root = rooted(schema)
    known: dict[int, tuple[Json, list[str]]] = {}

    def fields(node: Any) -> tuple[Json, list[str]]:
        if not isinstance(node, dict):
            return {}, []
        if id(node) in known:
            return known[id(node)]
        known[id(node)] = properties, required = dict(node.get("properties", {})), [*node.get("required", ())]
        parts = [fields(part) for part in (referred(node, root), *node.get("allOf", ()))]
        for union in ("anyOf", "oneOf"):
            if branches := [fields(one) for one in node.get(union, ()) if one != {"type": "null"}]:
                parts.append(_either(branches))
        for more, needed in parts:
            properties |= {name: more[name] for name in more if properties.get(name, True) in (True, {})}
            required += [name for name in needed if name not in required]
        return properties, required

    properties, required = fields(root)
    flat = described(root, root.keys() - set(_ROOT_REFUSES)) | {"type": "object", "properties": properties}
    return flat | {"required": required} if required else flat


def _either(branches: list[tuple[Json, list[str]]]) -> tuple[Json, list[str]]:
    choices: dict[str, dict[str, Any]] = {}
    for properties, _ in branches:
        for name, field in properties.items():
            choices.setdefault(name, {})[json.dumps(field)] = field
    options = {name: list(distinct.values()) for name, distinct in choices.items()}
    return (
        {name: {"anyOf": fields} if len(fields) > 1 else fields[0] for name, fields in options.items()},
        [name for name in branches[0][1] if all(name in required for _, required in branches)],
    )


def described(node: Json, keywords: set[str]) -> Json:
    """With only `keywords`. The others go into the description, where a model can still read them."""
    kept = {keyword: value for keyword, value in node.items() if keyword in keywords}
    unread = {*keywords, "$schema", "$id", "$comment", "discriminator"}
    if moved := {keyword: value for keyword, value in node.items() if keyword not in unread}:
        text = json.dumps(moved, ensure_ascii=False, separators=(",", ":"))
        kept["description"] = f"{node.get('description', '')} {text}".lstrip()
    return kept


def shown(schema: Json) -> tuple[Json, dict[str, str]]:
    """The schema that a model is shown, and the real name of each parameter that has another there."""
    flat = flattened(schema)
    real_names: dict[str, str] = {}
    properties = {}
    for name, field in flat["properties"].items():
        alias = name
        if not _PORTABLE_NAME.fullmatch(name):
            letters = "".join(c for c in unicodedata.normalize("NFKD", name) if not unicodedata.combining(c))
            alias = re.sub(r"[^A-Za-z0-9_.-]+", "_", letters).strip("_")[-56:] or "parameter"
            while alias in flat["properties"] or alias in real_names:
                alias += f"_{len(real_names) + 2}"
            real_names[alias] = name
            if isinstance(field, dict):
                field = {**field, "description": f"({name}) {field.get('description', '')}".rstrip()}
        properties[alias] = field
    if "required" in flat:
        aliases = {name: alias for alias, name in real_names.items()}
        flat["required"] = [aliases.get(name, name) for name in flat["required"]]
    return {**flat, "properties": properties}, real_names
