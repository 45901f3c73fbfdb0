"""What a program holds of a server: `connect`, and the `Connection` that it gives."""

from __future__ import annotations

import asyncio
import base64
import os
import re
import tempfile
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from typing import TypeVar, Unpack, overload

import httpx2
from mcp import types

from midstream import Document, Gadget, Image, MidstreamError, UsageError
from midstream._gadget.gadget import GadgetOptions
from midstream._gadget.sets import GadgetSet
from midstream.integrations.mcp._link import Link
from midstream.integrations.mcp._oauth import OAuth
from midstream.integrations.mcp._readers import prompt_parts
from midstream.integrations.mcp._session import Session
from midstream.integrations.mcp._tools import Catalog, Members
from midstream.integrations.mcp._transports import Command, Endpoint, Headers

T = TypeVar("T")


@asynccontextmanager
async def connect(
    server: str | Sequence[str | os.PathLike[str]],
    *,
    prefix: str | None = None,
    env: Mapping[str, str] | None = None,
    cwd: str | os.PathLike[str] | None = None,
    headers: Headers | None = None,
    auth: OAuth | httpx2.Auth | None = None,
    timeout: float | None = 120,
    deferred: bool = False,
) -> AsyncIterator[Connection]:
    """An MCP server's tools as gadgets, which work until the block is left, even if the server restarts.

    Args:
        server: A command as a list of arguments, or the URL of a streamable HTTP endpoint.
        prefix: Goes before each name, with a "_", to keep two servers' tools apart.
        env: For a command. Beyond these, it inherits only a few variables such as PATH and HOME.
        cwd: For a command: the folder that it starts in.
        headers: For a URL. Sent with every request. A function, sync or async, is asked before each.
        auth: For a URL. An `OAuth`, or an `httpx2.Auth` such as those of `mcp.client.oauth`.
        timeout: Seconds for connecting, and for each call.
        deferred: Keeps the tools out of requests until the model has found them with `FindGadgets`.
    """
    if timeout is not None and not (isinstance(timeout, int | float) and timeout > 0):
        raise UsageError(f"timeout must be seconds above 0; got {timeout!r}.")
    if (env or cwd) if isinstance(server, str) else (headers or auth):
        raise UsageError(
            "env is only for an MCP server that is a command, as is cwd; auth and headers only for a URL."
        )
    if not isinstance(auth, OAuth | httpx2.Auth | None):
        raise UsageError(f"auth must be OAuth() or an httpx2.Auth; got {type(auth).__name__}.")
    async with AsyncExitStack() as stack:
        transport: Command | Endpoint
        if isinstance(server, str):
            if isinstance(auth, OAuth):  # a URL with a user and a password needs no login
                auth = None if re.match(r"\w+://[^/?#]*@", server) else auth._auth(server)
            transport = Endpoint(server, headers, auth)
        else:
            stderr = stack.enter_context(tempfile.TemporaryFile("a+b"))  # noqa: SIM115
            transport = Command(server, env, cwd, stderr)
        link = Link(transport, timeout)
        stack.push_async_callback(link.close)
        catalog = Catalog(link, prefix)
        connection = Connection(link, catalog, {}).with_options(deferred=deferred)
        await link.open()
        await asyncio.to_thread(catalog.update)
        yield connection


class Connection(GadgetSet, Sequence[Gadget]):
    """A server's tools, as a sequence of gadgets.

    An agent that is given the connection itself also follows changes to the tools, and can read the
    server's resources and prompts.
    """

    def __init__(self, link: Link, catalog: Catalog, options: GadgetOptions) -> None:
        self._link = link
        self._catalog = catalog
        self._options = options
        self._changed = (Members((), ()), Members((), ()))  # the catalog's, and the same with the options

    @property
    def name(self) -> str | None:
        """What the server calls itself."""
        return self._link.listing.name

    @property
    def connected(self) -> bool:
        """False once its session is lost, or a request has not got through. The next use tries again."""
        return self._link.connected

    def with_options(self, **options: Unpack[GadgetOptions]) -> Connection:
        """The same connection, with these options for each gadget, also those that come later."""
        if "name" in options:
            raise UsageError("A server's tools cannot share one name. Give connect a prefix.")
        Gadget(execute=lambda: None, name="MCP").with_options(**options)  # so that a bad option fails now
        return Connection(self._link, self._catalog, self._options | options)

    async def current(self) -> Sequence[Gadget]:
        """The tools as they are now, and the gadgets that read resources and prompts, if it has any."""
        await self._link.refresh()
        if self._link.listing is not self._catalog.listing:
            await asyncio.to_thread(self._catalog.update)
        return self._members().all

    async def resources(self) -> list[types.Resource]:
        return await self._read(Session.resources)

    async def resource_templates(self) -> list[types.ResourceTemplate]:
        return await self._read(Session.resource_templates)

    async def read_resource(self, uri: str) -> list[str | bytes]:
        """A resource's contents. Most have one."""

        async def read(session: Session) -> list[str | bytes]:
            return [
                one.text if isinstance(one, types.TextResourceContents) else base64.b64decode(one.blob)
                for one in (await session.client.read_resource(uri)).contents
            ]

        return await self._read(read)

    async def prompts(self) -> list[types.Prompt]:
        return await self._read(Session.prompts)

    async def get_prompt(
        self, name: str, arguments: Mapping[str, str] | None = None
    ) -> list[str | Image | Document]:
        """A prompt, filled in, as `Agent.run` takes it."""
        given = {key: str(value) for key, value in (arguments or {}).items()}
        return await self._read(lambda session: prompt_parts(session, name, given))

    def __iter__(self) -> Iterator[Gadget]:
        return iter(self._members().tools)

    def __len__(self) -> int:
        return len(self._members().tools)

    @overload
    def __getitem__(self, index: int) -> Gadget: ...
    @overload
    def __getitem__(self, index: slice) -> Sequence[Gadget]: ...
    def __getitem__(self, index: int | slice) -> Gadget | Sequence[Gadget]:
        return self._members().tools[index]

    def __repr__(self) -> str:
        return f"<Connection {[tool.name for tool in self]}>"

    def _members(self) -> Members:
        listed = self._catalog.members
        if listed is not self._changed[0]:
            changed = tuple(one.with_options(**self._options) for one in listed.all)
            self._changed = listed, Members(changed[: len(listed.tools)], changed)
        return self._changed[1]

    async def _read(self, send: Callable[[Session], Awaitable[T]]) -> T:
        try:
            async with asyncio.timeout(self._link.timeout):
                return await self._link.request(send)
        except TimeoutError:
            raise MidstreamError(f"The MCP server gave no answer in {self._link.timeout} s.") from None
