"""Bounds the interpreters of all runs in this process, whichever event loops they are on."""

from __future__ import annotations

import asyncio
import threading
import time
from collections import OrderedDict
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar

from midstream._scripts import limits
from midstream._scripts.interpreter import ScriptError


class _Places:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._tickets: set[Future[None]] = set()  # of the scripts that have a place
        self._waiting: OrderedDict[Future[None], None] = OrderedDict()
        self._last_freed = 0.0

    @asynccontextmanager
    async def take(self) -> AsyncIterator[None]:
        ticket = Future[None]()
        ticket.set_running_or_notify_cancel()  # so that a wait that is cancelled leaves it alone
        try:
            with self._lock:
                self._waiting[ticket] = None
                self._admit()
            if not ticket.done():
                await self._wait(ticket)
            yield
        finally:
            with self._lock:
                self._waiting.pop(ticket, None)
                if ticket in self._tickets:
                    self._tickets.remove(ticket)
                    self._last_freed = time.monotonic()
                    self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._tickets) < limits.MAX_PROCESSES:
            ticket, _ = self._waiting.popitem(last=False)
            self._tickets.add(ticket)
            ticket.set_result(None)

    async def _wait(self, ticket: Future[None]) -> None:
        """For as long as the queue moves. If it stands, those ahead may be waiting for this very script."""
        arrived, admitted = time.monotonic(), asyncio.wrap_future(ticket)
        while not ticket.done():
            left = max(arrived, self._last_freed) + limits.SECONDS_FOR_PROCESS - time.monotonic()
            if left <= 0:
                raise ScriptError(
                    f"{limits.MAX_PROCESSES} other scripts are running, which is the limit, so this one "
                    "could not start. Call the tools directly, or try again later."
                )
            await asyncio.wait([admitted], timeout=left)


# A script that waits for a sub-agent keeps its place, so the sub-agent's scripts have places of their own.
_OUTER, _INNER = _Places(), _Places()
_places: ContextVar[_Places] = ContextVar("places", default=_OUTER)


@asynccontextmanager
async def place() -> AsyncIterator[None]:
    """Held while a script has a process. Raises `ScriptError` if none comes free."""
    async with _places.get().take():
        token = _places.set(_INNER)
        try:
            yield
        finally:
            with suppress(ValueError):  # a task that is dropped with its loop ends in another context
                _places.reset(token)
