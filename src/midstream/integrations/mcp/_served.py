"""Gadgets as an MCP server's tools: each call is checked, ordered and run as a model's is."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import AsyncExitStack, asynccontextmanager, contextmanager, suppress
from importlib.metadata import version
from itertools import count
from typing import Any, TypeVar
from urllib.parse import quote

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from midstream import (
    Agent,
    Document,
    Gadget,
    GadgetCall,
    GadgetResult,
    History,
    Image,
    Message,
    Text,
    UsageError,
)
from midstream._core.awaiting import awaited
from midstream._core.media import split_data_url
from midstream._gadget.invocation import given_deps
from midstream.integrations._serving import HIDDEN, Caller, HideExceptions
from midstream.integrations.mcp._content import Json, field
from midstream.testing import ScriptedModel

K = TypeVar("K")
V = TypeVar("V")

logger = logging.getLogger("midstream.serving")

CALLER = "midstream.caller"  # its key in a request's ASGI scope

_MOST_REMEMBERED = 500  # clients, and memos for each
_NEEDS_A_PERSON = "Not run: this call needs a person's approval or answer, and the server has nobody to ask."


class ServedGadgets:
    def __init__(self, gadgets: Iterable[Callable[..., Any]], deps: Any) -> None:
        # Whether to defer a tool is for the client to decide.
        self._gadgets = [gadget.with_options(deferred=False) for gadget in Agent(gadgets=gadgets).gadgets]
        self._deps = deps
        self._unfinished: dict[asyncio.Event, Gadget] = {}
        self._memos: dict[tuple[str, str], dict[str, Json]] = {}  # for each client, the least recent first

    def server(self, name: str) -> Server[Any]:
        return Server(
            name,
            version=version("midstream"),
            lifespan=self._lifespan,
            on_list_tools=self._list,
            on_call_tool=self._call,
        )

    @asynccontextmanager
    async def _lifespan(self, server: object) -> AsyncIterator[None]:
        """Each call is a run of its own, so a workspace's background commands would end with it."""
        async with AsyncExitStack() as stack:
            for gadget in self._gadgets:
                keep = getattr(getattr(gadget.execute, "__self__", None), "keep_commands", None)
                if keep and "background" in gadget.schema.get("properties", ()):
                    with suppress(UsageError):  # they are being kept already
                        await stack.enter_async_context(keep())
            yield

    def _caller(self, context: ServerRequestContext[Any]) -> Caller:
        caller: Caller = context.request.scope[CALLER] if context.request else Caller("")
        return Caller(caller.id, self._deps) if caller.deps is None else caller

    def _memos_of(self, context: ServerRequestContext[Any]) -> dict[str, Json]:
        """What built-ins have noted for this client, such as the files that it has read."""
        session = context.request.headers.get("mcp-session-id", "") if context.request else ""
        client = self._caller(context).id, session
        return _remember(self._memos, client, self._memos.get(client, {}))

    async def _list(self, context: ServerRequestContext[Any], page: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=[_as_tool(gadget) for gadget in await self._enabled(context)])

    async def _enabled(self, context: ServerRequestContext[Any]) -> list[Gadget]:
        deps = self._caller(context).deps
        with _exceptions_hidden():
            return [
                gadget
                for gadget in self._gadgets
                if (await awaited(given_deps(rule, deps)()) if callable(rule := gadget.enabled) else rule)
            ]

    async def _call(
        self, context: ServerRequestContext[Any], request: types.CallToolRequestParams
    ) -> types.CallToolResult:
        offered = {gadget.name: gadget for gadget in await self._enabled(context)}
        gadget = offered.get(request.name)
        if gadget is None:
            known = ", ".join(offered)
            raise MCPError(types.INVALID_PARAMS, f"There is no tool {request.name!r}. There are: {known}.")
        async with self._turn(gadget):
            with _exceptions_hidden():
                result = await self._run(gadget, request.arguments, context)
        if result is None:
            return types.CallToolResult(content=[types.TextContent(text=_NEEDS_A_PERSON)], is_error=True)
        words = result.whole or result.text  # the client has no `ReadResult` to get the rest with
        text = [types.TextContent(text=words)] if words or not result.attachments else []
        return types.CallToolResult(
            content=[*text, *map(_block, result.attachments)], is_error=result.status != "ok"
        )

    async def _run(
        self, gadget: Gadget, arguments: dict[str, Any] | None, context: ServerRequestContext[Any]
    ) -> GadgetResult | None:
        """A run of one scripted call, so it passes the same gates as a model's. It pauses for a person."""
        model = ScriptedModel([ScriptedModel.call(gadget.name, arguments)], protocol="native")
        agent = Agent(model, gadgets=[gadget], hooks=[HideExceptions()], max_steps=1)
        memos = self._memos_of(context)
        run = agent.run("Call it.", history=_history(memos.values()), deps=self._caller(context).deps)
        reports = count(1)
        try:
            async for event in run:
                if event.type == "gadget_progress" and event.message:
                    await context.session.report_progress(next(reports), message=event.message)
        finally:
            run.cancel()
            with anyio.CancelScope(shield=True):  # the SDK cancels every await, and the gadget must clean up
                await run
        result = next(iter(run.result.gadget_results), None)
        if result and result.memo:
            _remember(memos, repr(result.memo), result.memo)
        return result

    @asynccontextmanager
    async def _turn(self, gadget: Gadget) -> AsyncIterator[None]:
        """An exclusive gadget runs alone, across requests and clients, in order of arrival."""
        earlier = [ended for ended, other in self._unfinished.items() if gadget.exclusive or other.exclusive]
        self._unfinished[own := asyncio.Event()] = gadget
        try:
            for ended in earlier:
                await ended.wait()
            yield
        finally:
            del self._unfinished[own]
            own.set()


def _remember(recent: dict[K, V], key: K, value: V) -> V:
    recent.pop(key, None)
    recent[key] = value
    if len(recent) > _MOST_REMEMBERED:
        del recent[next(iter(recent))]
    return value


def _history(memos: Iterable[Json]) -> History:
    """Gadgets find memos on the results of their conversation."""
    results = tuple(
        GadgetResult("earlier", {}, f"earlier_{number}", "ok", "", memo=memo)
        for number, memo in enumerate(memos)
    )
    if not results:
        return History()
    calls = tuple(GadgetCall("earlier", {}, result.invocation_id) for result in results)
    return History((Message("user", (Text("Go."),)), Message("assistant", calls), Message("gadget", results)))


@contextmanager
def _exceptions_hidden() -> Iterator[None]:
    """The SDK passes on the text of some kinds of exception."""
    try:
        yield
    except Exception:
        logger.exception("An MCP request failed")
        raise MCPError(types.INTERNAL_ERROR, HIDDEN) from None


def _as_tool(gadget: Gadget) -> types.Tool:
    # As it was written, and not as providers need it. Older clients refuse a property that is a bare bool.
    properties = {
        name: rules if isinstance(rules, dict) else {} if rules else {"not": {}}
        for name, rules in field(gadget.schema, "properties").items()
    }
    return types.Tool(
        name=gadget.name,
        description=gadget.description,
        input_schema={**gadget.schema, "type": "object", "properties": properties},
        annotations=types.ToolAnnotations(
            read_only_hint=gadget.read_only or (False if gadget.exclusive else None),
            idempotent_hint=gadget.idempotent,
        ),
    )


def _block(media: Image | Document) -> types.ContentBlock:
    name = media.name if isinstance(media, Document) else "image"
    kind, data = split_data_url(media.url)
    if not data:
        return types.ResourceLink(name=name, uri=media.url)
    if isinstance(media, Image):
        return types.ImageContent(data=data, mime_type=kind)
    blob = types.BlobResourceContents(uri=f"attachment:///{quote(name, safe='')}", mime_type=kind, blob=data)
    return types.EmbeddedResource(resource=blob)
