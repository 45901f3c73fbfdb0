"""What a store's conversations share in this process."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from typing import Any

from midstream._engine.state.state import State
from midstream._store.database import Database
from midstream._store.tables import Name
from midstream._store.watcher import Watchers

_LONGEST_WAIT = 10
_TURNS_TO_BEGIN = 4  # of the event loop, in which a run in a task that was just made asks for its claim


class Site:
    def __init__(self, database: Database, takeover_after: float) -> None:
        self.database = database
        self.takeover_after = takeover_after
        self.lease = round(takeover_after * 1_000_000)
        self.watchers = Watchers(database, takeover_after)
        self.journals: dict[int, Any] = {}  # those of this process, by their conversations' keys
        self.claims: dict[Name, Any] = {}  # the same by name, from the moment that they ask for the claim
        # A few states that paused here, by key, each with the epoch of its claim. They save a replay.
        self.paused: dict[int, tuple[int, State]] = {}

    async def wait_while(self, name: Name, condition: Callable[[Any], bool]) -> None:
        """For a run in this process that is just beginning or ending, on any thread. It gives up in time."""
        for _ in range(_TURNS_TO_BEGIN):
            await asyncio.sleep(0)
        deadline = time.monotonic() + _LONGEST_WAIT
        while (journal := self.claims.get(name)) and condition(journal) and time.monotonic() < deadline:
            await asyncio.sleep(0.002)
