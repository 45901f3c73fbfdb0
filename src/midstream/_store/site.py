"""What a store's conversations share in this process."""

from __future__ import annotations

from typing import Any

from midstream._store.database import Database
from midstream._store.watcher import Watchers


class Site:
    def __init__(self, database: Database, takeover_after: float) -> None:
        self.database = database
        self.takeover_after = takeover_after
        self.lease = round(takeover_after * 1_000_000)
        self.watchers = Watchers(database, takeover_after)
        self.journals: dict[int, Any] = {}  # those of this process, by their conversations' keys
