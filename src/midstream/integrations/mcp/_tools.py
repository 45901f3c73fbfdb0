"""MCP tools as gadgets: their names, their schemas and their results."""

from __future__ import annotations

import json
import re
from collections.abc import Awaitable, Callable, Iterable
from itertools import count
from typing import Any, TypeAlias

from mcp import types
from mcp.shared.dispatcher import ProgressFnT

from midstream import Gadget, GadgetContext, GadgetError, UsageError

Caller: TypeAlias = Callable[[str, dict[str, Any], ProgressFnT], Awaitable[types.CallToolResult]]

_LONGEST_NAME = 64


def as_gadgets(
    tools: Iterable[types.Tool], call: Caller, prefix: str | None, timeout: float | None
) -> tuple[Gadget, ...]:
    by_name = {tool.name: tool for tool in tools}
    names = _gadget_names(by_name, f"{prefix}_" if prefix else "")
    return tuple(
        _as_gadget(tool, call).with_options(name=names[tool.name], timeout=timeout)
        for tool in by_name.values()
    )


def _gadget_names(tool_names: Iterable[str], prefix: str) -> dict[str, str]:
    """Distinct names that every provider takes. They do not depend on the order of the listing."""
    cleaned = {
        name: re.sub(r"[^A-Za-z0-9_-]|^(?![A-Za-z_])", "_", prefix + name)[:_LONGEST_NAME]
        for name in tool_names
    }
    owners: dict[str, str] = {}
    for name in sorted(cleaned, key=lambda name: (cleaned[name] != prefix + name, name)):
        candidate, numbers = cleaned[name], count(2)
        while candidate in owners:
            suffix = f"_{next(numbers)}"
            candidate = cleaned[name][: _LONGEST_NAME - len(suffix)] + suffix
        owners[candidate] = name
    return {name: candidate for candidate, name in owners.items()}


def _as_gadget(tool: types.Tool, call: Caller) -> Gadget:
    # Many tools have a parameter of their own called "context".
    async def execute(_midstream_context: GadgetContext, **arguments: Any) -> str:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            _midstream_context.progress(message or (f"{progress:g}/{total:g}" if total else f"{progress:g}"))

        result = await call(tool.name, arguments, report)
        if result.is_error:
            raise GadgetError(_result_text(result) or "The tool failed, and gave no reason.")
        return _result_text(result)

    hints = tool.annotations or types.ToolAnnotations()
    writes = bool(hints.destructive_hint) if hints.read_only_hint is None else not hints.read_only_hint
    description = tool.description or tool.title or ""
    try:
        return Gadget(execute=execute, description=description, schema=tool.input_schema, exclusive=writes)
    except UsageError:  # a model can still read a schema that we cannot check, and the server checks too
        description += f"\n\nIts parameters: {json.dumps(tool.input_schema)}"
        return Gadget(execute=execute, description=description, schema={}, exclusive=writes)


def _result_text(result: types.CallToolResult) -> str:
    pieces = [_block_text(block) for block in result.content]
    if result.structured_content is not None and not any(block.type == "text" for block in result.content):
        pieces.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(pieces)


def _block_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return f"[resource {resource.uri}]\n{resource.text}"
        case types.EmbeddedResource():
            return f"[binary resource {block.resource.uri}, not shown]"
        case types.ResourceLink():
            return f"[link to {block.name}: {block.uri}]"
        case _:
            return f"[{block.mime_type} content, not shown]"
