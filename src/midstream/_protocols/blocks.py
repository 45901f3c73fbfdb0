"""Calls as blocks of text, which any model can write."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache
from itertools import groupby
from typing import Any

from pydantic_core import to_json

from midstream._core.messages import GadgetCall, GadgetResult, Message, Part, ProviderData, Text, each_derived
from midstream._core.model import GadgetSpec, Markers, Request, joined_gadgets
from midstream._parsing.block_values import read_parameters, write_parameters
from midstream._parsing.blocks import BlockEnd, BlockHeader, BlockItem, BlockParser, BlockText, write_block
from midstream._protocols.items import CallClosed, CallOpened, CallText, Item, Signature

_FORMAT = """\
You can call gadgets, which are tools. To call one, write a block, with each marker at the start of a line:

{start}GadgetName
{argument}parameter_name
the value, exactly as it is, with no quotes, over as many lines as it needs
{end}

- Write a number, boolean, list or object as JSON. Leave out optional parameters that you do not need.
- For several calls, write several blocks. To make one wait until others have succeeded, give them ids: \
{start}GadgetName:its_id:earlier_id,other_id
- If a line of a value would start with a marker, put a backslash before it.
- Results come in the next message: never write one yourself.
- If no gadget fits the request, just answer.

The gadgets:"""


class BlockReader:
    def __init__(self, gadgets: Mapping[str, Signature], markers: Markers) -> None:
        self._gadgets = gadgets
        self._markers = markers
        self._parser = BlockParser(markers)
        self.call: CallOpened | None = None

    @property
    def in_block(self) -> bool:
        return self._parser.in_block

    def feed(self, text: str, out: list[Item]) -> None:
        self._take(self._parser.feed(text), out)

    def finish(self, out: list[Item], *, clean: bool) -> None:
        self._take(self._parser.finish() if clean else self._parser.abandon(), out)

    def _take(self, items: Iterable[BlockItem], out: list[Item]) -> None:
        for item in items:
            if isinstance(item, str):
                out.append(item)
            elif isinstance(item, BlockHeader):
                self.call = CallOpened(item.name, item.id, item.dependencies)
                out.append(self.call)
            else:
                call = self.call
                assert call
                out.append(
                    CallText(call, item.text) if isinstance(item, BlockText) else self._close(call, item)
                )

    def _close(self, call: CallOpened, block: BlockEnd) -> CallClosed:
        gadget = self._gadgets.get(call.name)
        arguments = []
        for path, value in block.arguments:
            name, slash, rest = path.partition("/")
            arguments.append(((gadget._spelling(name) if gadget else name) + slash + rest, value))
        try:
            if block.stray:
                raise ValueError(f"The text {block.stray[:200]!r} belongs to no argument.")
            parameters = read_parameters(arguments, gadget._spec.schema if gadget else {})
        except ValueError as error:
            problem = (
                f"The block is malformed. {error} Write the call again, with each parameter as a line "
                f"{self._markers.argument}name and its value on the lines below."
            )
            return CallClosed(call, {}, problem)
        return CallClosed(call, gadget._respell(parameters) if gadget else parameters)


def as_text(request: Request, markers: Markers) -> Request:
    """The request with its gadgets described in the system prompt, and its calls and results as text."""
    writer = _writer(markers, request.gadgets, joined_gadgets(request))
    return replace(
        request,
        system="\n\n".join(filter(None, [request.system, writer.instructions])),
        messages=tuple(each_derived(request.messages, "blocks", writer, writer.write)),
    )


class _Writer:
    def __init__(
        self, markers: Markers, gadgets: tuple[GadgetSpec, ...], joined: tuple[GadgetSpec, ...]
    ) -> None:
        """Those that `joined` are described after their results, so that the system prompt stays the same."""
        rules = _FORMAT.format(start=markers.start, argument=markers.argument, end=markers.end)
        described = [_describe(gadget) for gadget in gadgets if gadget not in joined]
        self.instructions = "\n\n".join([rules, *described]) if gadgets else ""
        self._joiners = joined
        self._markers = markers
        self._schemas = {gadget.name: gadget.schema for gadget in gadgets}

    def write(self, message: Message) -> Message:
        if message.role == "gadget":
            media = [item for result in message.results for item in result.attachments]
            ids = {result.invocation_id for result in message.results}
            more = [_describe(gadget) for gadget in self._joiners if gadget.after in ids]
            text = "\n\n".join([_results(message.results), *(["More gadgets:", *more] if more else [])])
            return Message("user", (Text(text), *media))
        if message.role == "user":
            return replace(message)  # a copy, since a message that kept itself could never be freed at once
        parts: list[Part] = []
        for opaque, group in groupby(message.parts, key=lambda part: isinstance(part, ProviderData)):
            run = list(group)
            parts += run if opaque else [Text(self._joined(run))]
        return Message(message.role, tuple(parts))

    def _joined(self, parts: Iterable[Part]) -> str:
        pieces: list[str] = []
        for part in parts:
            if isinstance(part, GadgetCall):
                mid_line = bool(pieces) and not pieces[-1].endswith("\n")
                pieces.append(
                    "\n" * mid_line
                    + call_as_block(part, self._schemas.get(part.gadget_name, {}), self._markers)
                    + "\n"
                )
            elif isinstance(part, Text):
                pieces.append(part.text)
        return "".join(pieces)


def call_as_block(call: GadgetCall, schema: dict[str, Any], markers: Markers) -> str:
    header = BlockHeader(call.gadget_name, call.invocation_id, call.dependencies)
    return write_block(header, write_parameters(call.parameters, schema), markers)


def _results(outcomes: Iterable[GadgetResult]) -> str:
    return "\n\n".join(
        f"Result of {outcome.gadget_name} ({outcome.invocation_id}, {outcome.status}):\n{outcome.text}"
        + (f"\n[{len(outcome.attachments)} attached below]" if outcome.attachments else "")
        for outcome in outcomes
    )


def _describe(gadget: GadgetSpec) -> str:
    required = gadget.schema.get("required", ())
    lines = [f"{gadget.name}: {gadget.description}"]
    for name, schema in gadget.schema.get("properties", {}).items():
        lines.append(_parameter(name, schema, name in required))
    for keyword, value in gadget.schema.items():
        if keyword not in ("type", "properties", "required", "title") and value is not False:
            lines.append(f"{keyword}: {to_json(value).decode()}")
    return "\n".join(lines)


def _parameter(name: str, schema: Any, required: bool) -> str:
    rest = dict(schema) if isinstance(schema, dict) else {}
    description = rest.pop("description", "")
    rest.pop("title", None)
    facts = [rest.pop("type")] if isinstance(rest.get("type"), str) else []
    facts += [] if required else ["optional"]
    facts += [f"{keyword} {to_json(value).decode()}" for keyword, value in rest.items()]
    return f"- {name} ({', '.join(facts) or 'any value'}){': ' if description else ''}{description}"


_writer = lru_cache(maxsize=64)(_Writer)
