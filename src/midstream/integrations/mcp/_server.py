"""Gadgets as an MCP server."""

from __future__ import annotations

import asyncio
import logging
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any
from urllib.parse import quote

import anyio
from mcp import MCPError, stdio_server, types
from mcp.server import Server, ServerRequestContext
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from midstream import Agent, Document, Gadget, GadgetResult, Image
from midstream._gadget.invocation import awaited, given_deps
from midstream.integrations._serving import (
    HIDDEN,
    Authenticate,
    Caller,
    HideExceptions,
    Refusal,
    check_authenticate,
    identify,
)
from midstream.testing import ScriptedModel

logger = logging.getLogger("midstream.serving")

_CALLER = "midstream.caller"
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_NEEDS_A_PERSON = "Not run: this call needs a person's approval or answer, and the server has nobody to ask."


async def serve_stdio(
    gadgets: Iterable[Callable[..., Any]], *, name: str = "midstream", deps: Any = None
) -> None:
    """Serve gadgets on standard input and output, until the input ends. What they print goes to stderr."""
    server = _Tools(gadgets, deps).server(name)
    async with stdio_server(_input_lines()) as (incoming, outgoing):  # type: ignore[arg-type]
        await server.run(incoming, outgoing, server.create_initialization_options())


async def _input_lines() -> AsyncIterator[str]:
    """Read on a daemon thread. With the SDK's reader, a signal would wait for the input to end."""
    loop, lines, wire = asyncio.get_running_loop(), asyncio.Queue[str](), os.dup(0)
    with Path(os.devnull).open("rb") as nothing:  # so that a gadget cannot read the client's messages
        os.dup2(nothing.fileno(), 0)

    def read() -> None:
        with suppress(RuntimeError):  # the loop has closed
            with suppress(OSError), os.fdopen(wire, encoding="utf-8", errors="replace") as stream:
                for line in stream:
                    loop.call_soon_threadsafe(lines.put_nowait, line)
            loop.call_soon_threadsafe(lines.put_nowait, "")

    threading.Thread(target=read, name="midstream-mcp-input", daemon=True).start()
    while line := await lines.get():
        yield line


def http_app(
    gadgets: Iterable[Callable[..., Any]],
    *,
    name: str = "midstream",
    deps: Any = None,
    authenticate: Authenticate = None,
    hosts: Iterable[str] | None = None,
) -> Starlette:
    """An ASGI app that serves gadgets at /mcp, over streamable HTTP.

    Args:
        deps: For the gadgets, unless the `Caller` has its own.
        authenticate: Gets the request's ASGI scope, and returns a `Caller`, or None to refuse. Sync or async.
            "anyone" lets everyone in. Unless given, only this machine is answered, and not through a proxy.
        hosts: The only names to answer under, and the only sites whose web pages may call.
    """
    check_authenticate(authenticate)
    names = _LOOPBACK if hosts is None else [hosts] if isinstance(hosts, str) else hosts
    allowed = [host + port for host in names for port in ("", ":*")]
    security = TransportSecuritySettings(
        validate_host=hosts is not None,
        allowed_hosts=allowed,
        allowed_origins=[f"{scheme}://{host}" for host in allowed for scheme in ("http", "https")],
    )
    app = _Tools(gadgets, deps).server(name).streamable_http_app(transport_security=security)
    app.add_middleware(_Gate, authenticate)
    return app


class _Gate:
    def __init__(self, app: ASGIApp, authenticate: Authenticate) -> None:
        self._app = app
        self._authenticate = authenticate

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http":
            try:
                scope[_CALLER] = await identify(scope, self._authenticate)
            except Refusal as refusal:
                error = {"code": types.INVALID_REQUEST, "message": str(refusal)}
                challenge = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
                app = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, refusal.status, challenge)
        await app(scope, receive, send)


class _Tools:
    def __init__(self, gadgets: Iterable[Callable[..., Any]], deps: Any) -> None:
        # Whether to defer a tool is for the client to decide.
        self._gadgets = [gadget.with_options(deferred=False) for gadget in Agent(gadgets=gadgets).gadgets]
        self._deps = deps
        self._unfinished: dict[asyncio.Event, Gadget] = {}

    def server(self, name: str) -> Server[Any]:
        return Server(name, on_list_tools=self._list, on_call_tool=self._call)

    def _caller(self, context: ServerRequestContext[Any]) -> Caller:
        caller: Caller = context.request.scope[_CALLER] if context.request else Caller("")
        return Caller(caller.id, self._deps) if caller.deps is None else caller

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
        run = agent.run("Call it.", deps=self._caller(context).deps)
        reports = count(1)
        try:
            async for event in run:
                if event.type == "gadget_progress" and event.message:
                    await context.session.report_progress(next(reports), message=event.message)
        finally:
            run.cancel()
            with anyio.CancelScope(shield=True):  # the SDK cancels every await, and the gadget must clean up
                await run
        return next(iter(run.result.gadget_results), None)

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


@contextmanager
def _exceptions_hidden() -> Iterator[None]:
    """The SDK passes on the text of some kinds of exception."""
    try:
        yield
    except Exception:
        logger.exception("An MCP request failed")
        raise MCPError(types.INTERNAL_ERROR, HIDDEN) from None


def _as_tool(gadget: Gadget) -> types.Tool:
    return types.Tool(
        name=gadget.name,
        description=gadget.description,
        input_schema=gadget._spec.schema,
        annotations=types.ToolAnnotations(
            read_only_hint=gadget.read_only or (False if gadget.exclusive else None),
            idempotent_hint=gadget.idempotent,
        ),
    )


def _block(media: Image | Document) -> types.ContentBlock:
    name = media.name if isinstance(media, Document) else "image"
    if not media.url.startswith("data:"):
        return types.ResourceLink(name=name, uri=media.url)
    kind, _, data = media.url.removeprefix("data:").partition(";base64,")
    if isinstance(media, Image):
        return types.ImageContent(data=data, mime_type=kind)
    blob = types.BlobResourceContents(uri=f"attachment:///{quote(name, safe='')}", mime_type=kind, blob=data)
    return types.EmbeddedResource(resource=blob)
