"""The line to a server: it opens a new session when one is lost, and knows what became of a request."""

from __future__ import annotations

import asyncio
import logging
import sys
import threading
import time
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

import httpx2
from mcp import MCPError, types
from mcp.client.oauth import AuthorizationRequiredError, OAuthError
from mcp.shared.exceptions import UrlElicitationRequiredError

from midstream import MidstreamError
from midstream.integrations.mcp._elicitation import Person
from midstream.integrations.mcp._oauth import LoginRequired
from midstream.integrations.mcp._session import Listing, Session
from midstream.integrations.mcp._transports import (
    CALLERS_LOOP,
    DELIVERY,
    Command,
    Delivery,
    Endpoint,
    ReapingLoop,
    Refused,
)

T = TypeVar("T")

logger = logging.getLogger("midstream.mcp")
# The SDK logs a traceback for each stray line that a server prints. With no handler, Python would show it.
logging.getLogger("mcp.client").addHandler(logging.NullHandler())

_CLOSED = "The connection to the MCP server is closed."
_SECONDS_TO_REFRESH = 10
_UNSENT = (Refused, OAuthError, httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.ProxyError)
# The SDK gives these the same class and codes as a server's own errors, so only its words tell them apart.
_BROKEN_ANSWERS = (
    "Connection closed",
    "Failed to parse",
    "SSE stream",
    "Unexpected content type",
    "server answered a request with 202",
)


class NotRun(MidstreamError):
    """The server never began the request."""


class OutcomeUnknown(MidstreamError):
    """The server may have carried out the request, but its answer did not arrive."""


class Link:
    """Has a thread and a loop of its own.

    So the SDK's task groups never wrap or cancel the caller's code, a second Ctrl-C cannot cut short the
    killing of a server, and a sync run, which blocks the caller's loop, can still make calls.
    """

    def __init__(self, transport: Command | Endpoint, timeout: float | None) -> None:
        self.listing = Listing(None, "", [], frozenset())
        self.timeout = timeout
        self._transport = transport
        self._sessions: list[Session] = []  # the last is in use, and any others are ending
        self._refresh_after = 0.0
        self._closing = asyncio.Event()
        self._closed = False
        self._reachable = True  # as the last request found it
        self._submitting = threading.Lock()
        self._ended: Future[None] = Future()
        self._ended.set_running_or_notify_cancel()  # so that a cancelled `close` cannot cancel it
        self._loop = asyncio.new_event_loop() if sys.platform == "win32" else ReapingLoop()
        threading.Thread(target=self._run, name="midstream-mcp", daemon=True).start()

    @property
    def connected(self) -> bool:
        return not self._closed and self._reachable and any(session.is_open for session in self._sessions)

    async def open(self) -> None:
        self.listing = (await self._on_loop(self._session())).listing

    async def request(self, send: Callable[[Session], Awaitable[T]], person: Person | None = None) -> T:
        """Raises `NotRun`, `LoginRequired`, `OutcomeUnknown`, or else the server's own error."""
        return await self._on_loop(self._request(send, person or Person()))

    async def refresh(self) -> None:
        """Bring `listing` up to date. A server that is down keeps its last one, and delays no run much."""
        started = time.monotonic()
        if self._closed or started < self._refresh_after:
            return
        if (session := self._sessions[-1]).is_up_to_date:
            self.listing = session.listing
            return
        try:
            async with asyncio.timeout(min(self.timeout or _SECONDS_TO_REFRESH, _SECONDS_TO_REFRESH)):
                self.listing = await self.request(Session.refresh)
        except (MidstreamError, TimeoutError) as error:
            logger.warning(
                "Cannot list the tools of the MCP server %s again: %r", self._transport.label, error
            )
            if (waited := time.monotonic() - started) > 1:
                self._refresh_after = started + 10 * waited

    async def close(self) -> None:
        with self._submitting:
            self._closed = True
            self._loop.call_soon_threadsafe(self._closing.set)
        await asyncio.wrap_future(self._ended)

    def _run(self) -> None:
        try:
            with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
                runner.run(self._until_closed())
        finally:
            self._ended.set_result(None)

    async def _until_closed(self) -> None:
        await self._closing.wait()
        for session in self._sessions:
            session.close()
        await asyncio.gather(*(session.task for session in self._sessions))

    async def _on_loop(self, work: Coroutine[Any, Any, T]) -> T:
        with self._submitting:
            if self._closed:
                work.close()
                raise NotRun(_CLOSED)
            token = CALLERS_LOOP.set(asyncio.get_running_loop())
            outcome = asyncio.run_coroutine_threadsafe(work, self._loop)
            CALLERS_LOOP.reset(token)
        try:
            return await asyncio.wrap_future(outcome)
        except asyncio.CancelledError:
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            raise OutcomeUnknown("The connection to the MCP server was closed.") from None

    async def _session(self) -> Session:
        if self._closing.is_set():
            raise NotRun(_CLOSED)
        if not self._sessions or self._sessions[-1].lost:
            for old in self._sessions:
                old.lose()
            ending = [old for old in self._sessions if not old.task.done()]
            self._sessions = [*ending, Session(self._transport, self.timeout)]
        session = self._sessions[-1]
        try:
            await session.opened()
        except Exception as error:
            if self._closed:
                raise NotRun(_CLOSED) from None
            self._check_login(error)
            raise NotRun(
                f"Cannot connect to the MCP server {self._transport.label}: {_cause(error)}."
                + self._transport.last_words()
            ) from error
        return session

    async def _request(
        self, send: Callable[[Session], Awaitable[T]], person: Person, again: bool = True
    ) -> T:
        session = await self._session()
        DELIVERY.set(delivery := Delivery())
        self._reachable = True
        try:
            with session.in_use(person):
                return await send(session)
        except Exception as error:
            # A server does nothing for a session that it does not know, so this is not a second run.
            if again and delivery.session_unknown and (not delivery.accepted or send is Session.refresh):
                return await self._request(send, person, again=False)
            self._reachable = not isinstance(_root(error), httpx2.RequestError | OAuthError)
            if not delivery.accepted:
                self._check_login(error)
            raise _failure(error, delivery) from error

    def _check_login(self, error: Exception) -> None:
        if isinstance(_root(error), AuthorizationRequiredError):
            raise LoginRequired(f"The MCP server {self._transport.label} needs a login.") from error


def _failure(error: Exception, delivery: Delivery) -> MidstreamError:
    cause = _cause(error) + (f" (HTTP {delivery.status})" if delivery.status >= 400 else "")
    if not delivery.accepted and isinstance(_root(error), _UNSENT):
        return NotRun(f"Cannot reach the MCP server: {_cause(error)}.")
    if type(error) is not MCPError or delivery.status >= 500 or error.message.startswith(_BROKEN_ANSWERS):
        return OutcomeUnknown(f"The MCP server's answer was lost: {cause}.")
    if error.code == types.URL_ELICITATION_REQUIRED:
        with suppress(ValueError, AttributeError, TypeError):
            for page in UrlElicitationRequiredError.from_error(error.error).elicitations:
                cause += f". The user must first open {page.url} ({page.message})"
    return MidstreamError(f"The MCP call failed: {cause}.")


def _root(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    is_wrapped = isinstance(error, MCPError) and isinstance(error.__cause__, httpx2.RequestError)
    return error.__cause__ if is_wrapped and error.__cause__ else error


def _cause(error: BaseException) -> str:
    root = _root(error)
    return str(root).rstrip(".") or type(root).__name__
