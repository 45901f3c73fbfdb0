"""One session with a server, from its handshake to its end, and what the server offers in it."""

from __future__ import annotations

import asyncio
import logging
import math
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

import anyio
from mcp import Client, MCPError, types
from mcp.client import ClientRequestContext, MCPMessage, NotificationFilter, SendNext
from mcp.client.subscriptions import SubscriptionLost
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from midstream.integrations.mcp._content import Json, field
from midstream.integrations.mcp._elicitation import Person
from midstream.integrations.mcp._transports import DELIVERY, Command, Endpoint

T = TypeVar("T")

logger = logging.getLogger("midstream.mcp")

_AS_SENT = "midstream/as-sent"
_MOST_PAGES = 10_000
_SECONDS_FOR_EXTRAS = 2  # a server that is slow to subscribe, or to list resources, still has tools to offer
_LONGEST_PAUSE = 30
_KINDS = ("tools", "resources", "prompts")
_CHANGES = {f"notifications/{kind}/list_changed": kind for kind in _KINDS}

_PERSON: ContextVar[Person | None] = ContextVar("person", default=None)


class Listing(NamedTuple):
    """What a server offers."""

    name: str | None
    instructions: str
    tools: list[Json]
    readable: frozenset[str]  # "resources" and "prompts", if it has any


class Session:
    def __init__(self, transport: Command | Endpoint, timeout: float | None) -> None:
        self.listing = Listing(None, "", [], frozenset())
        self.lost = False
        self.client = Client(
            transport.open(self),
            cache=None,
            validate_tool_results=False,
            middleware=[_unjudged, NotificationFilter(self._notice)],
            elicitation_callback=self._elicit,
        )
        self._over_http = isinstance(transport, Endpoint)
        self._modern = self._listening = False
        self._stale = set(_KINDS)
        self._tools_expire = math.inf
        self._listing_lock = asyncio.Lock()
        self._waiting: list[Person] = []  # one for each request in flight
        self._settled = asyncio.Event()
        self._error: Exception | None = None
        self._scope = anyio.CancelScope()
        self.task = asyncio.create_task(self._hold(timeout))

    @property
    def is_open(self) -> bool:
        return self._settled.is_set() and not self.lost

    @property
    def is_up_to_date(self) -> bool:
        return self.is_open and not (self._stale or self._has_expired() or self._listing_lock.locked())

    async def opened(self) -> None:
        await self._settled.wait()
        if self._error:
            raise self._error

    def close(self) -> None:
        self._scope.cancel()

    def lose(self) -> None:
        """Requests in flight keep it open, since each may yet learn that it was never run."""
        self.lost = True
        if self._settled.is_set() and not self._waiting:
            self.close()

    def doubt(self) -> None:
        self._stale.add("tools")

    @contextmanager
    def in_use(self, person: Person) -> Iterator[None]:
        _PERSON.set(person)
        self._waiting.append(person)
        try:
            yield
        finally:
            self._waiting.remove(person)
            if self.lost:
                self.lose()

    async def call(self, name: str, arguments: Json, progress: Any) -> Json:
        try:
            result = await self.client.call_tool(name, arguments, progress_callback=progress)
        finally:
            # Word of a change that this call made comes on another stream, maybe after the next step begins.
            if (self._over_http or self._modern) and self._announces_changes("tools"):
                self.doubt()
        return field(result.meta or {}, _AS_SENT)

    async def refresh(self) -> Listing:
        async with self._listing_lock:
            if "tools" in self._stale or self._has_expired():
                await self._list_tools()
            kinds = [kind for kind in ("resources", "prompts") if kind in self._stale]
            with self._renewing(*kinds):
                found = await asyncio.gather(*map(self._has_any, kinds))
            readable = self.listing.readable.union(k for k, has in zip(kinds, found, strict=True) if has)
            self.listing = self.listing._replace(readable=readable)
            return self.listing

    async def resources(self) -> list[types.Resource]:
        return await self._all("resources", self.client.list_resources, lambda page: page.resources)

    async def resource_templates(self) -> list[types.ResourceTemplate]:
        fetch = self.client.list_resource_templates
        return await self._all("resources", fetch, lambda page: page.resource_templates)

    async def prompts(self) -> list[types.Prompt]:
        return await self._all("prompts", self.client.list_prompts, lambda page: page.prompts)

    async def _hold(self, timeout: float | None) -> None:
        # This task began in some caller's context, but what the server sends it is no part of that call.
        _PERSON.set(None)
        DELIVERY.set(None)
        try:
            with self._scope:
                self._scope.deadline = anyio.current_time() + (timeout or math.inf)
                async with self.client, anyio.create_task_group() as tasks:
                    self._modern = self.client.protocol_version in MODERN_PROTOCOL_VERSIONS
                    if self._modern and any(map(self._announces_changes, _KINDS)):
                        tasks.start_soon(self._listen, tried := anyio.Event())
                        with anyio.move_on_after(_SECONDS_FOR_EXTRAS):
                            await tried.wait()
                    about, instructions = self.client.server_info, self.client.instructions or ""
                    self.listing = Listing(
                        about.name if about else None, instructions.strip(), [], frozenset()
                    )
                    await self._list_tools()
                    self._scope.deadline = math.inf
                    self._settled.set()
                    await anyio.sleep_forever()
            raise TimeoutError(f"it gave no answer in {timeout} s. If it starts slowly, raise timeout")
        except Exception as error:
            if not self._settled.is_set():
                self._error = error
        finally:
            self.lost = True
            self._settled.set()

    async def _listen(self, tried: anyio.Event) -> None:
        """Since protocol 2026-07-28, a server tells of changes only while it is asked to."""
        wanted: dict[str, Any] = {f"{kind}_list_changed": self._announces_changes(kind) for kind in _KINDS}
        pause = 1
        while True:
            try:
                async with self.client.listen(**wanted) as changes:
                    self._listening = bool(changes.honored.tools_list_changed)
                    self._stale.update(_KINDS)
                    tried.set()
                    with suppress(SubscriptionLost):
                        async for _ in changes:  # `_notice` has seen it already
                            pause = 1
                    self._stale.update(_KINDS)
            except Exception:
                logger.debug("Cannot subscribe to the server's changes", exc_info=True)
            self._listening = False
            tried.set()
            await anyio.sleep(pause)
            pause = min(pause * 2, _LONGEST_PAUSE)

    def _notice(self, message: MCPMessage[Any]) -> MCPMessage[Any]:
        """A filter, since it runs before any later result is delivered. A handler might run after."""
        if kind := _CHANGES.get(message.method):
            self._stale.add(kind)
        return message

    def _announces_changes(self, kind: str) -> bool:
        return bool(getattr(getattr(self.client.server_capabilities, kind), "list_changed", False))

    def _has_expired(self) -> bool:
        return not self._listening and time.monotonic() >= self._tools_expire

    @contextmanager
    def _renewing(self, *kinds: str) -> Iterator[None]:
        self._stale.difference_update(kinds)  # first, so that a change during the listing is not forgotten
        try:
            yield
        except BaseException:
            self._stale.update(kinds)
            raise

    async def _list_tools(self) -> None:
        def read(page: types.ListToolsResult) -> list[types.Tool]:
            lifetimes.append(page.ttl_ms / 1000 if self._modern else math.inf)
            return page.tools

        lifetimes = [math.inf]
        with self._renewing("tools"):
            tools = await self._all("tools", self.client.list_tools, read)
        self._tools_expire = time.monotonic() + min(lifetimes)
        self.listing = self.listing._replace(tools=[field(tool.meta or {}, _AS_SENT) for tool in tools])

    async def _has_any(self, kind: str) -> bool:
        """Many servers declare resources and prompts, and have none."""
        if kind in self.listing.readable:
            return True
        with anyio.move_on_after(_SECONDS_FOR_EXTRAS), suppress(MCPError, ValueError):
            if kind == "prompts":
                return bool(await self.prompts())
            return bool(await self.resources() or await self.resource_templates())
        return True  # it has too many to list quickly, or the model will be told what is wrong

    async def _all(
        self, kind: str, fetch: Callable[..., Awaitable[Any]], items: Callable[[Any], list[T]]
    ) -> list[T]:
        """Every page's items, each once. A cursor may be empty, or the same for page after page."""
        found: dict[str, T] = {}
        cursor, followed = None, set[str]()
        if getattr(self.client.server_capabilities, kind) is None:
            return []
        for _ in range(_MOST_PAGES):
            try:
                page = await fetch(cursor=cursor)
            except MCPError as error:
                # Some servers mean "no more" by an empty cursor, and some list resources but no templates.
                is_last = cursor == "" and type(error) is MCPError
                if is_last or (kind != "tools" and error.code == types.METHOD_NOT_FOUND):
                    return list(found.values())
                raise
            known = len(found)
            found.update((_identity(item), item) for item in items(page))
            cursor = page.next_cursor
            if cursor is None or (cursor in followed and len(found) == known):
                if cursor and not found:
                    raise ValueError(f"its pages of {kind} go round in a circle")
                return list(found.values())
            followed.add(cursor)
        raise ValueError(f"it has more than {_MOST_PAGES:,} pages of {kind}")

    async def _elicit(
        self, context: ClientRequestContext, params: types.ElicitRequestParams
    ) -> types.ElicitResult:
        person = _PERSON.get()
        if person is None:  # before protocol 2026-07-28, a question need not say which call it is for
            asked = [one for one in self._waiting if one.run is not None]
            if len({id(one.run) for one in asked}) != 1:  # one user must never get another's question
                logger.warning("An MCP server's question was dismissed: it is not clear which run it is for.")
                return types.ElicitResult(action="cancel")
            person = asked[-1]
        return await person.elicit(params)


def _identity(item: Any) -> str:
    return str(getattr(item, "uri", None) or getattr(item, "uri_template", None) or item.name)


async def _unjudged(message: MCPMessage[Any], call_next: SendNext) -> Json:
    """Carries tools and results past the SDK's checks, in `_meta`.

    The SDK would refuse a whole list for one odd tool, and a call that has run for one odd block.
    """
    result = await call_next(message)
    if message.method.endswith("/list") and isinstance(result.get("nextCursor"), int):
        result = {**result, "nextCursor": str(result["nextCursor"])}
    if message.method == "tools/list":
        named = [
            tool
            for tool in result.get("tools") or ()
            if isinstance(tool, dict) and isinstance(tool.get("name"), str)
        ]
        return {**result, "tools": [_stand_in(tool) for tool in named]}
    if message.method == "tools/call" and result.get("resultType", "complete") == "complete":
        return {"resultType": "complete", "content": [], "_meta": {_AS_SENT: result}}
    return result


def _stand_in(tool: Json) -> Json:
    """It keeps the properties, which tell the SDK what to copy into HTTP headers."""
    properties = field(field(tool, "inputSchema"), "properties")
    schema = {"type": "object", "properties": {name: field(properties, name) for name in properties}}
    return {"name": tool["name"], "inputSchema": schema, "_meta": {_AS_SENT: tool}}
