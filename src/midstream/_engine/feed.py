"""Events on their way from a run's driver to its one reader."""

from __future__ import annotations

import asyncio
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from midstream._core.events import Event, GadgetProgressEvent, ObjectEvent

# A reader that is this far behind slows the model's stream.
_BACKLOG_EVENTS = 4_096
# Progress cannot be slowed, since gadgets report it without waiting. Past this it is dropped.
_BACKLOG_PROGRESS_CHARACTERS = 4_000_000
_CHARACTERS_PER_EVENT = 200


class Feed:
    def __init__(
        self,
        observers: Sequence[Callable[[Event], object]],
        fail: Callable[[BaseException], None],
        forward: Callable[[Event], object] | None,
    ) -> None:
        """`forward` passes a sub-agent's events to the run above, and a stored run's to its journal."""
        self.events: list[Event] = []
        self.wanted = True  # a reader is there, or may still come
        self.divert: Callable[[Event], bool] | None = None  # takes the events that need not wake the reader
        self.take_delta: Callable[[str], None] | None = None  # a reader that needs no event for these
        self.closed = False
        self.stopping = False
        self._forward = [forward] if forward else []
        self.observe_with(observers)
        self._fail = fail
        self._in_step = False
        self._progress = 0
        self._arrival: asyncio.Future[None] | None = None
        self._catching_up: asyncio.Future[None] | None = None

    @classmethod
    def unread(cls) -> Feed:
        feed = cls((), lambda _: None, None)
        feed.wanted = False
        return feed

    def observe_with(self, observers: Sequence[Callable[[Event], object]]) -> None:
        self._observers = [*self._forward, *observers]

    @contextmanager
    def unforwarded(self) -> Iterator[None]:
        """For events that the journal, or the run above, has had from an earlier process."""
        observers, self._observers = self._observers, self._observers[len(self._forward) :]
        try:
            yield
        finally:
            self._observers = observers

    def put(self, event: Event) -> None:
        if self.wanted and not (self.divert and self.divert(event)):
            self.events.append(event)
            if self._arrival is not None:
                wake(self._arrival)
                self._arrival = None
        for observe in self._observers:
            try:
                observe(event)
            except BaseException as error:
                self._fail(error)

    def put_object(self, delta: str, partial_after: Callable[[str], Callable[[], Any]]) -> None:
        if self.take_delta and not self._observers:
            self.take_delta(delta)
        else:
            self.put(ObjectEvent(delta, partial_after(delta)))

    def put_progress(self, event: GadgetProgressEvent) -> None:
        if not self.closed and self._progress < _BACKLOG_PROGRESS_CHARACTERS:
            size = 0 if event.data is None else len(str(event.data))
            self._progress += self.wanted * (len(event.message) + size + _CHARACTERS_PER_EVENT)
            self.put(event)

    def close(self) -> None:
        self.closed = True
        wake(self._arrival)

    @property
    def backed_up(self) -> bool:
        return len(self.events) > _BACKLOG_EVENTS

    async def reader_caught_up(self) -> None:
        """Wait until every event is handled, so that a `break` stops the run before its next request."""
        if self.backed_up or (self._in_step and self._arrival is None):
            self._catching_up = asyncio.get_running_loop().create_future()
            await self._catching_up

    async def checkpoint(self, *, wait: bool = True) -> None:
        """Let the reader see all that has happened, and let a stop that is on its way land here."""
        if wait:
            await self.reader_caught_up()
        if self.stopping:
            await asyncio.sleep(0)
            raise asyncio.CancelledError

    def attach_reader(self) -> None:
        self._in_step = True

    def take(self) -> list[Event]:
        events, self.events, self._progress = self.events, [], 0
        return events

    def arrival(self) -> asyncio.Future[None]:
        """For a reader that has handled all: done when there is more, or the feed closes."""
        wake(self._catching_up)
        self._arrival = asyncio.get_running_loop().create_future()
        return self._arrival

    def outpace_reader(self) -> None:
        """Go on from step to step without waiting for the reader."""
        self._in_step = False
        wake(self._catching_up)

    def drop_reader(self) -> None:
        self.wanted = False
        self.take()
        self.outpace_reader()


def wake(waiter: asyncio.Future[None] | None) -> None:
    if waiter is not None and not waiter.done():
        waiter.set_result(None)
