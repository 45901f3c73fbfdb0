"""A conversation's events from a position, as any process writes them."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncGenerator, Iterable
from contextlib import aclosing, suppress
from functools import partial

from midstream._core.errors import UsageError
from midstream._store import tables
from midstream._store.batches import EPOCH_BITS, Followed, Replay
from midstream._store.journal import StoreJournal
from midstream._store.site import Site
from midstream._store.tables import Head, Name
from midstream._store.watcher import Watch

_BATCHES_AT_ONCE = 200
# A follower that is this far behind a run in its own process reads the store instead.
_LIVE_BACKLOG = 4_096
_SECONDS_BETWEEN_LOOKS = 1.0  # a holder's death changes nothing that could wake a follower


class LostPosition(UsageError):
    """The position is that of an event which a crash kept from being stored."""


class Follower:
    """With `live`, a run in this process is followed chunk by chunk, ahead of the store.

    Unless it `waits`, it also ends when the run is unfinished and nobody holds it.
    """

    def __init__(self, site: Site, name: Name, after: int | None, *, live: bool, waits: bool) -> None:
        self._site = site
        self._name = name
        self._after = after
        self._live = live
        self._waits = waits
        self._replay = Replay()
        self._changed = asyncio.Event()
        self._next_batch = self._position = self._run_start = 0
        self._has_ended = False

    async def events(self) -> AsyncGenerator[list[Followed], None]:
        if not (head := await self._head()):
            return
        watch = Watch(head.key, self._changed.set)
        self._site.watchers.add(watch)
        try:
            while head and head.is_held and head.resting != "unfinished":  # a run is about to begin
                head = await self._next_head(watch.key)
            if not head:
                return
            self._run_start = head.run_start
            self._position = head.run_start if self._after is None else self._after
            self._next_batch = head.snapshot if self._position >= head.run_start else 1
            while head:
                while self._next_batch <= head.batches and not self._has_ended:
                    if events := await self._read(head):
                        yield events
                if self._has_ended or not self._replay.state.is_running or not (head.is_held or self._waits):
                    return
                journal = self._site.journals.get(head.key) if self._live else None
                if journal and journal.loop is asyncio.get_running_loop():
                    self._site.watchers.remove(watch)
                    async with aclosing(self._listen(journal)) as heard:
                        async for events in heard:
                            yield events
                    self._site.watchers.add(watch)
                    self._changed.set()
                head = await self._next_head(watch.key)
        finally:
            self._site.watchers.remove(watch)

    async def _head(self) -> Head | None:
        return await self._site.database.read(partial(tables.head, name=self._name))

    async def _next_head(self, key: int) -> Head | None:
        """After the next change. None once the conversation has been deleted."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_SECONDS_BETWEEN_LOOKS):
                await self._changed.wait()
        self._changed.clear()
        head = await self._head()
        return head if head and head.key == key else None

    async def _read(self, head: Head) -> list[Followed]:
        first, last = self._next_batch, min(head.batches, self._next_batch + _BATCHES_AT_ONCE - 1)
        batches = await self._site.database.read(
            partial(tables.batches, key=head.key, first=first, last=last)
        )
        self._next_batch, self._has_ended = last + 1, batches is None
        return await asyncio.to_thread(self._new_events, batches or [])

    def _new_events(self, batches: list[bytes]) -> list[Followed]:
        events: list[Followed] = []
        for batch in batches:
            reached = self._replay.position
            for one in filter(None, self._replay.read(batch)):
                same_claim = reached >> EPOCH_BITS == self._position >> EPOCH_BITS
                if same_claim and reached < self._position < one.position >> EPOCH_BITS << EPOCH_BITS:
                    raise LostPosition(
                        f"The position {self._position} was never stored. Follow from the start."
                    )
                reached = one.position
                events += self._unseen([one])
                if one.event.type == "finish" and one.position > self._run_start:
                    self._has_ended = True
                    return events
        return events

    def _unseen(self, events: Iterable[Followed]) -> list[Followed]:
        unseen = []
        for one in events:
            if one.position > self._position:
                unseen.append(one.after(self._position))
                self._position = one.position
        return unseen

    async def _listen(self, journal: StoreJournal) -> AsyncGenerator[list[Followed], None]:
        """The journal's events until it closes, after those that it had before."""
        heard: list[Followed] = []
        arrival: asyncio.Future[None] | None = None
        is_over = False

        def listener(one: Followed | None) -> None:
            nonlocal is_over
            if one is None or len(heard) >= _LIVE_BACKLOG:
                is_over = True
            elif not is_over:
                heard.append(one)
            if arrival and not arrival.done():
                arrival.set_result(None)

        journal.listeners = [*journal.listeners, listener]
        try:
            joined_at = journal.position
            if self._position < joined_at and await journal.catch_up() and (head := await self._head()):
                while self._next_batch <= head.batches and not self._has_ended:
                    if events := await self._read(head):
                        yield events
            # An earlier claim's last position is just before the first of this one.
            is_first = joined_at >> EPOCH_BITS << EPOCH_BITS == joined_at
            while (
                (self._position >= joined_at or is_first) and not self._has_ended and (heard or not is_over)
            ):
                if not heard:
                    arrival = journal.loop.create_future()
                    await arrival
                events, heard[:] = self._unseen(heard), []
                if events:
                    yield events
        finally:
            journal.listeners = [other for other in journal.listeners if other is not listener]
