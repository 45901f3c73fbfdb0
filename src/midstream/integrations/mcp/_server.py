"""An MCP server on standard input and output, or over HTTP."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from mcp import stdio_server, types
from mcp.server.transport_security import TransportSecuritySettings
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from midstream.integrations._serving import (
    Authenticate,
    Refusal,
    check_authenticate,
    identify,
)
from midstream.integrations.mcp._served import CALLER, ServedGadgets

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")


async def serve_stdio(
    gadgets: Iterable[Callable[..., Any]], *, name: str = "midstream", deps: Any = None
) -> None:
    """Serve gadgets on standard input and output, until the input ends. What they print goes to stderr."""
    server = ServedGadgets(gadgets, deps).server(name)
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
    app = ServedGadgets(gadgets, deps).server(name).streamable_http_app(transport_security=security)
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
                scope[CALLER] = await identify(scope, self._authenticate)
            except Refusal as refusal:
                error = {"code": types.INVALID_REQUEST, "message": str(refusal)}
                challenge = {"WWW-Authenticate": "Bearer"} if refusal.status == 401 else None
                app = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, refusal.status, challenge)
        await app(scope, receive, send)
