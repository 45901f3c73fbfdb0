"""What all the calls of a run share, and how those of one step are treated."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from midstream._core.errors import StoreError
from midstream._core.events import OpenRequest
from midstream._core.messages import Message
from midstream._engine.calls.requests import Callbacks, Requests
from midstream._engine.feed import Feed
from midstream._engine.hooks import Hooks
from midstream._engine.ledger import Ledger
from midstream._engine.state.answers import Answer
from midstream._engine.state.log import Log
from midstream._gadget import Gadget


class StrayThread(NamedTuple):
    """The thread of a call that timed out, which Python cannot stop."""

    gadget_name: str
    ended: Future[Any]
    since: float


class Suspended(Exception):
    """The run has let go with its work unfinished, for another to take up from the log."""


@dataclass(eq=False, slots=True)
class Suspension:
    """Once it is `wanted`, replies and calls that are under way finish, and nothing more begins."""

    wanted: bool = False
    held_back: bool = False  # something would have begun
    error: StoreError | None = None


@dataclass(eq=False, slots=True)
class Family:
    """What a run shares with its sub-agents."""

    stray_threads: list[StrayThread] = field(default_factory=list)
    cleanup: AsyncExitStack | None = None
    sub_agents: int = 0  # that are running

    @contextmanager
    def counting_sub_agent(self) -> Iterator[None]:
        self.sub_agents += 1
        try:
            yield
        finally:
            self.sub_agents -= 1


class CallRules(NamedTuple):
    gadgets: Mapping[str, Gadget]
    hooks: Hooks
    callbacks: Callbacks
    eager: bool
    result_limit: int
    messages: Sequence[Message]  # that the model had read
    may_pause: bool = True  # if not, a request that nobody answers is denied


@dataclass(eq=False, slots=True)
class RunScope:
    log: Log
    feed: Feed
    requests: Requests
    ledger: Ledger
    slots: asyncio.Semaphore
    deps: Any
    # The run's own, so that a call's context is not that of the request during which it began.
    context: contextvars.Context
    fail: Callable[[BaseException], None]
    suspension: Suspension
    family: Family
    outer: RunScope | None

    @property
    def is_stopping(self) -> bool:
        """True from the moment that this run, or one above it, is told to stop."""
        if self.feed.stopping or self.log.state.is_abandoned:
            return True
        return self.outer is not None and self.outer.is_stopping

    async def may_go_on(self, *, durable: bool = False, closing: bool = False) -> bool:
        """Wait until the journal has all that has happened. False if the run is being suspended."""
        suspension = self.suspension
        if self.log.journal and (closing or not suspension.wanted):
            try:
                await self.log.journal.sync(durable=durable, closing=closing)
            except StoreError as error:
                suspension.wanted, suspension.error = True, error
        if self.is_stopping:
            await asyncio.sleep(0)  # a cancel that is on its way lands here, and not in a hook
            raise asyncio.CancelledError
        if suspension.error or (suspension.wanted and not closing):
            suspension.held_back = True
            return False
        return True

    async def ask(self, request: OpenRequest, rules: CallRules) -> Answer | None:
        answer = await self.requests.ask(request, rules.callbacks)
        return Answer("approval", ok=False) if answer is None and not rules.may_pause else answer
