"""`Store`: where conversations are kept."""

from __future__ import annotations

import os
import re
from datetime import UTC, datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Self, get_args

from midstream._core.checks import check_kind, check_names, check_number
from midstream._core.errors import UsageError
from midstream._engine.background import blocking
from midstream._store import tables
from midstream._store.conversation import Conversation, checked_name
from midstream._store.database import Database, Session
from midstream._store.site import Site
from midstream._store.tables import Name, Status

_END_OF_TIME = 1 << 62
_PRUNED_AT_ONCE = 100


class Store:
    """Any number of threads, event loops and processes can use one. It connects on first use.

    Args:
        location: A SQLite file, or a "postgresql://" URL. Unless given, memory.
        takeover_after: Seconds for which a holder that has fallen silent keeps a conversation.
    """

    def __init__(self, location: str | os.PathLike[str] | None = None, *, takeover_after: float = 30) -> None:
        check_number("takeover_after", takeover_after, optional=False)
        if takeover_after > 86_400:
            raise UsageError(f"takeover_after is at most 86,400 seconds; got {takeover_after!r}.")
        self._site = Site(_database(location, takeover_after), takeover_after)

    def __repr__(self) -> str:
        return f"<Store {self._site.database.name}>"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def conversation(self, id: str, *, owner: str | None = None) -> Conversation:
        """The conversation that this owner has under this id. Its first run makes it."""
        return Conversation(self._site, id, owner)

    async def conversations(
        self,
        owner: str | None = None,
        status: Status | None = None,
        limit: int | None = 50,
        before: Conversation | datetime | None = None,
    ) -> list[Conversation]:
        """Newest first, of one owner or else of all. For the next page, give the last one as `before`."""
        owner = None if owner is None else checked_name("owner", owner)
        check_names([] if status is None else [str(status)], get_args(Status), "status")
        check_number("limit", limit, whole=True)
        check_kind("before", before, Conversation | datetime | None, "a conversation, or a datetime")
        if isinstance(before, Conversation):
            last = before._listed or await before._head()
            cursor = (last.updated, last.key) if last else (0, 0)
        else:
            cursor = (round(before.timestamp() * 1e6) if before else _END_OF_TIME), 0
        work = partial(
            tables.heads,
            owner=owner,
            status=status,
            before=cursor,
            limit=min(limit or _END_OF_TIME, _END_OF_TIME),
        )
        heads = await self._site.database.read(work)
        return [Conversation(self._site, head.id, head.owner or None, head) for head in heads]

    async def prune(self, older_than: timedelta | float | datetime) -> int:
        """Delete the idle conversations that have not changed for so long. Gives how many."""
        if not isinstance(older_than, timedelta | datetime):
            check_number("older_than, in seconds,", older_than, zero=True, optional=False)
            older_than = timedelta(seconds=older_than)
        since = datetime.now(UTC) - older_than if isinstance(older_than, timedelta) else older_than
        before = round(since.timestamp() * 1e6)

        def prune_some(session: Session) -> int:
            old = tables.heads(session, None, "idle", (before, 0), _PRUNED_AT_ONCE)
            locked = (tables.head(session, Name(one.owner, one.id), lock=True) for one in sorted(old))
            keys = [head.key for head in locked if head and head.status == "idle" and head.updated < before]
            for key in keys:
                tables.delete(session, key)
            return len(keys)

        total = 0
        while count := await self._site.database.write(prune_some):
            total += count
        return total

    conversations_sync = blocking(conversations)
    prune_sync = blocking(prune)

    def close(self) -> None:
        """Close its connections now, and not after a few idle seconds. It can be used again."""
        self._site.database.close()


def _database(location: str | os.PathLike[str] | None, takeover_after: float) -> Database:
    if location is not None and not (isinstance(location, str | os.PathLike) and os.fspath(location)):
        raise UsageError(f"A store is a file's path or a postgresql:// URL; got {location!r}.")
    scheme = re.match(r"([A-Za-z][\w+]+):/", location) if isinstance(location, str) else None
    if scheme is None:
        from midstream._store.sqlite import Memory, SQLite

        return Memory() if location in (None, ":memory:") else SQLite(Path(location).expanduser().resolve())
    if scheme[1].lower().partition("+")[0] not in ("postgresql", "postgres"):
        raise UsageError(f"A store cannot be a {scheme[1]} URL. Give a file's path, or a postgresql:// URL.")
    try:
        from midstream._store.postgres import Postgres
    except ImportError as error:
        raise UsageError(
            f"A PostgreSQL store needs midstream's 'postgres' extra ({error}). "
            'In a checkout of midstream, run: pip install ".[postgres]"'
        ) from error
    return Postgres(f"postgresql{str(location)[scheme.end(1) :]}", takeover_after)
