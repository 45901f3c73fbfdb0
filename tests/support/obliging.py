"""A script for `Server` that plays along with any agent: it calls each gadget once, and then answers."""

import json

from support.server import Call

SCHEMA_LEAD = "fits this JSON Schema:\n"


def obliging(request):
    if not request.results and (tools := _tools(request.body)):
        return ["Let me see. ", *(Call(name, sample(schema)) for name, schema in tools)]
    if SCHEMA_LEAD in request.text:
        schema, _ = json.JSONDecoder().raw_decode(request.text.partition(SCHEMA_LEAD)[2])
        answer = json.dumps(sample(schema))
        return [answer[start : start + 8] for start in range(0, len(answer), 8)]
    return ["Here is ", "the answer."]


def sample(schema, root=None):
    """A small value that fits a schema."""
    root = root or schema
    match schema:
        case {"$ref": reference}:
            return sample(root["$defs"][reference.rpartition("/")[2]], root)
        case {"anyOf": [first, *_]}:
            return sample(first, root)
        case {"enum": [first, *_]} | {"const": first}:
            return first
        case {"type": "array"}:
            return [sample(schema.get("items", {}), root)] * 2
        case {"type": "object"}:
            return {name: sample(schema["properties"][name], root) for name in schema.get("required", ())}
        case {"type": "integer" | "number"}:
            return schema.get("maximum", 250)
        case {"type": "boolean"}:
            return True
    return "sample"


def _tools(body):
    tools = []
    for tool in body.get("tools", ()):
        for function in tool.get("functionDeclarations") or [tool.get("function", tool)]:
            keys = ("input_schema", "parametersJsonSchema", "parameters")
            tools.append((function["name"], next((function[key] for key in keys if key in function), {})))
    return tools
