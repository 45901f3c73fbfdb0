"""What a server offers, as gadgets: their names, schemas, hints and failures."""

from __future__ import annotations

import json
import logging
import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import count
from typing import Any, NamedTuple

from midstream import Gadget, GadgetContext, GadgetError, MidstreamError, UsageError
from midstream._gadget.context import RelayedError
from midstream.integrations.mcp import _readers
from midstream.integrations.mcp._content import Json, field, tool_value
from midstream.integrations.mcp._elicitation import Person
from midstream.integrations.mcp._link import Link, NotRun, OutcomeUnknown
from midstream.integrations.mcp._oauth import LoginRequired
from midstream.integrations.mcp._session import Listing

logger = logging.getLogger("midstream.mcp")

_LONGEST_NAME = 64


class Members(NamedTuple):
    tools: tuple[Gadget, ...]
    all: tuple[Gadget, ...]  # with those that read resources and prompts


class Catalog:
    """The gadgets for a server's latest listing."""

    def __init__(self, link: Link, prefix: str | None) -> None:
        self.members = Members((), ())
        self.listing: Listing | None = None
        self._link = link
        self._prefix = f"{prefix}_" if prefix else ""
        # A name is never given to another tool, since approvals and histories go by it.
        self._names: dict[object, str] = {}
        self._made: dict[str, tuple[Json, Gadget | None]] = {}
        self._updating = threading.Lock()

    def update(self) -> None:
        """It blocks: checking the schemas of hundreds of tools takes a while."""
        with self._updating:
            listing = self._link.listing
            if listing != self.listing:
                self.members = self._members(listing)
            self.listing = listing

    def _members(self, listing: Listing) -> Members:
        self._assign({tool["name"]: self._prefix + tool["name"] for tool in listing.tools})
        self._made = {tool["name"]: (tool, self._tool(tool)) for tool in listing.tools}
        tools = [gadget.with_options() for _, gadget in self._made.values() if gadget]
        gadgets = tools + self._readers(listing)
        if listing.instructions:
            some = ", ".join(sorted(gadget.name for gadget in tools or gadgets)[:3])
            for gadget in gadgets:
                gadget._instructions = (
                    f"The server whose tools include {some} says of them:\n{listing.instructions}"
                )
        return Members(tuple(tools), tuple(gadgets))

    def _tool(self, tool: Json) -> Gadget | None:
        known, gadget = self._made.get(tool["name"], (None, None))
        if tool == known:
            return gadget
        if field(tool, "execution").get("taskSupport") == "required":  # the SDK has no client for tasks
            logger.warning(
                "The MCP tool %r is left out, since it can only be called as a task.", tool["name"]
            )
            return None
        return _as_gadget(tool, self._names[tool["name"]], self._link)

    def _readers(self, listing: Listing) -> list[Gadget]:
        """They always have a prefix, or two servers' would clash."""
        prefix = self._prefix or f"{(listing.name or 'mcp')[:40]}_"
        readers = [reader for kind in sorted(listing.readable) for reader in _readers.BY_KIND[kind]]
        self._assign({reader: prefix + reader.__name__ for reader in readers})
        return [_as_reader(reader, self._names[reader], self._link) for reader in readers]

    def _assign(self, wanted: dict[Any, str]) -> None:
        """Distinct names that every provider takes. They do not depend on the order of the listing."""
        cleaned = {
            key: re.sub(r"[^A-Za-z0-9_-]|^(?![A-Za-z_])", "_", name)[:_LONGEST_NAME]
            for key, name in wanted.items()
            if key not in self._names
        }
        taken = set(self._names.values())
        for key in sorted(cleaned, key=lambda key: (cleaned[key] != wanted[key], wanted[key])):
            candidate, numbers = cleaned[key], count(2)
            while candidate in taken:
                suffix = f"_{next(numbers)}"
                candidate = cleaned[key][: _LONGEST_NAME - len(suffix)] + suffix
            taken.add(candidate)
            self._names[key] = candidate


def _as_gadget(tool: Json, name: str, link: Link) -> Gadget:
    schema, returns, hints = (field(tool, key) for key in ("inputSchema", "outputSchema", "annotations"))
    # A tool's structured content had to be an object, so servers wrap other values as {"result": value}.
    wrapped = list(field(returns, "properties")) == ["result"]
    if wrapped:
        definitions: Json = {key: returns[key] for key in ("$defs", "definitions") if key in returns}
        returns = {**field(returns["properties"], "result"), **definitions}

    # Many tools have a parameter of their own called "context".
    async def execute(_midstream_context: GadgetContext, **arguments: Any) -> Any:
        async def report(progress: float, total: float | None, message: str | None) -> None:
            _midstream_context.progress(message or (f"{progress:g}/{total:g}" if total else f"{progress:g}"))

        person = _person(_midstream_context)
        with _told_to_the_model(person):
            result = await link.request(lambda session: session.call(tool["name"], arguments, report), person)
            value = tool_value(result, wrapped=wrapped)
        if not person.unanswered:
            return value
        return value + _note(person) if isinstance(value, str) else [*value, _note(person)]

    description = str(tool.get("description") or tool.get("title") or "")
    try:
        gadget = Gadget(execute=execute, description=description, schema=schema)
    except (UsageError, RecursionError):  # a model can read what we cannot check, and the server checks too
        description += f"\n\nIts parameters: {json.dumps(schema)}"
        loose: Json = {"properties": {parameter: {} for parameter in field(schema, "properties")}}
        gadget = Gadget(execute=execute, description=description, schema=loose)
    gadget._return_schema = returns or None
    reads = hints.get("readOnlyHint") is True  # in the protocol, a tool that does not say so may write
    return gadget.with_options(name=name, timeout=link.timeout, exclusive=not reads, read_only=reads)


def _as_reader(reader: Callable[..., Any], name: str, link: Link) -> Gadget:
    async def execute(context: GadgetContext, **arguments: Any) -> Any:
        person = _person(context)
        with _told_to_the_model(person):
            return await link.request(lambda session: reader(session, **arguments), person)

    described = Gadget(execute=partial(reader, None))
    return Gadget(
        execute=execute,
        name=name,
        description=described.description,
        schema=described.schema,
        timeout=link.timeout,
        read_only=True,
    )


def _person(context: GadgetContext) -> Person:
    host = context._host
    return Person(context.ask_human, run=host.cleanup or host)  # all the calls of a run share its `cleanup`


def _note(person: Person) -> str:
    return (
        f"\n[The server asked, and nobody was there to answer: {person.unanswered}]"
        if person.unanswered
        else ""
    )


@contextmanager
def _told_to_the_model(person: Person) -> Iterator[None]:
    try:
        yield
    except OutcomeUnknown as error:
        # In our own words alone, since a served agent's model is given no exception's text.
        logger.warning("%s", error)
        raise GadgetError(
            "The MCP server's answer never came, so the outcome is unknown: the call may have done its work. "
            "It was not sent again. Check before you repeat it."
        ) from error
    except (NotRun, LoginRequired) as error:
        raise RelayedError(f"Not run. {error}") from error
    except MidstreamError as error:
        raise RelayedError(f"{error}{_note(person)}") from error
