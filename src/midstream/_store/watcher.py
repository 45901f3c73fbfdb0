"""One task for each store and event loop. It renews leases, and wakes those who wait for a change."""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from midstream._core.errors import StoreError
from midstream._store import tables
from midstream._store.database import Database

_POLL_SECONDS = 0.1
# A poll reads a row for each conversation, so a process that watches many polls less often.
_ROWS_A_SECOND, _LONGEST_POLL_SECONDS = 1_000, 1.0
_RENEWALS_IN_A_LEASE = 4


@dataclass(eq=False, slots=True)
class Watch:
    """A follower waits for the log to grow. A holder, whose claim has an `epoch`, waits for posts."""

    key: int
    wake: Callable[[], None]
    epoch: int | None = None
    seen: object = None
    confirmed: float = 0.0  # when the claim was last known to stand


class Watchers:
    """All that changed is found with one query, however many runs and followers there are."""

    def __init__(self, database: Database, takeover_after: float) -> None:
        self._database = database
        self._takeover_after = takeover_after
        self._loops: dict[asyncio.AbstractEventLoop, tuple[dict[int, set[Watch]], asyncio.Task[None]]] = {}

    def add(self, watch: Watch) -> None:
        loop = asyncio.get_running_loop()
        if loop not in self._loops or self._loops[loop][1].done():
            watches = self._loops[loop][0] if loop in self._loops else {}
            self._loops[loop] = watches, loop.create_task(self._run(watches), context=contextvars.Context())
        self._loops[loop][0].setdefault(watch.key, set()).add(watch)

    def remove(self, watch: Watch) -> None:
        for loop, (watches, task) in list(self._loops.items()):
            if watch in watches.get(watch.key, ()):
                watches[watch.key].remove(watch)
                if not watches[watch.key]:
                    del watches[watch.key]
                if not watches:
                    del self._loops[loop]
                    with suppress(RuntimeError):  # its loop has closed
                        task.cancel()

    def nudge(self, key: int, *, holder: bool) -> None:
        """This process has made a change, so those here need not wait for a poll."""
        for loop, (watches, _) in list(self._loops.items()):
            for watch in list(watches.get(key, ())):
                if (watch.epoch is not None) == holder:
                    with suppress(RuntimeError):  # its loop has closed
                        loop.call_soon_threadsafe(watch.wake)

    async def _run(self, watches: dict[int, set[Watch]]) -> None:
        # Apart, so that a write which waits for a lock holds up no follower.
        async with asyncio.TaskGroup() as group:
            group.create_task(self._renew(watches))
            while True:
                await asyncio.sleep(
                    min(max(len(watches) / _ROWS_A_SECOND, _POLL_SECONDS), _LONGEST_POLL_SECONDS)
                )
                with suppress(StoreError):  # a run learns of it when it next has to write
                    await self._poll([watch for same in watches.values() for watch in same])

    async def _poll(self, watches: list[Watch]) -> None:
        marks = await self._database.read(partial(tables.marks_of, keys=[*{watch.key for watch in watches}]))
        for watch in watches:
            now = marks.get(watch.key)
            seen = (now.posts, now.epoch) if now and watch.epoch else now
            if seen != watch.seen or now is None:
                watch.seen = seen
                watch.wake()

    async def _renew(self, watches: dict[int, set[Watch]]) -> None:
        period, lease = self._takeover_after / _RENEWALS_IN_A_LEASE, round(self._takeover_after * 1e6)
        while True:
            await asyncio.sleep(min(period, 1.0))
            began = time.monotonic()
            due = [
                w for same in watches.values() for w in same if w.epoch and w.confirmed < began - period / 2
            ]
            if not due:
                continue
            with suppress(StoreError):
                work = partial(tables.renew, keys=sorted(watch.key for watch in due), lease=lease)
                standing = await self._database.write(work, durable=False)
                for watch in due:
                    if (watch.key, watch.epoch) in standing:
                        watch.confirmed = began
