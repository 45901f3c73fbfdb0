"""PostgreSQL, for processes on many machines. Only a store that uses it imports this."""

from __future__ import annotations

import os
import secrets
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict

from midstream._core.errors import UsageError
from midstream._store import schema
from midstream._store.database import LOCK_SECONDS, Database, Session

_CREATING_TABLES = 0x6D69_6473_7472_6561  # the advisory lock's number: "midstrea"
_DEFAULTS = {"connect_timeout": 5, "keepalives_idle": 5, "tcp_user_timeout": 15_000}


class Postgres(Database):
    """A process shows that it is alive by an advisory lock, which the server drops with its connections."""

    writers = 4
    is_remote = True
    shares_commits = False  # two processes could lock the same rows in opposite orders

    def __init__(self, url: str, takeover_after: float) -> None:
        try:
            self._settings: dict[str, Any] = {**_DEFAULTS, **conninfo_to_dict(url)}
        except psycopg.Error:  # its message could quote the password
            raise UsageError(
                "The store's URL cannot be read. Write postgresql://user:password@host:port/database, "
                "with any special character in the password percent-encoded."
            ) from None
        # Where a password has an "@" that is not encoded, its end is read as part of the host.
        if "@" in str(self._settings.get("host", "")):
            raise UsageError("The store's URL has two '@'. Write the one in the password as %40.")
        self.name = f"{self._settings.get('dbname', '')!r} on {self._settings.get('host', 'this machine')}"
        self._patience = f"{round(max(takeover_after, 1) * 1_000)}ms"
        self._salt = secrets.randbits(62)
        super().__init__()

    def connect(self) -> Session:
        session = _Session(self, psycopg.connect(autocommit=True, **self._settings))
        try:
            # A process that freezes inside a transaction must not keep a conversation's row locked.
            session.query(
                "SELECT set_config('lock_timeout', ?, false), "
                "set_config('idle_in_transaction_session_timeout', ?, false), "
                "set_config('default_transaction_isolation', 'read committed', false)",
                f"{LOCK_SECONDS}s",
                self._patience,
            )
            if not schema.has_tables(session, session.tables()):
                session.transact([_create_tables], durable=True)
        except BaseException:
            session.close()
            raise
        return session

    def explain(self, error: Exception) -> str:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, psycopg.errors.DiskFull):
            return f"is full ({cause}). Free some space, and go on."
        if isinstance(error, psycopg.errors.LockNotAvailable):
            return f"stayed locked by another process for {LOCK_SECONDS} s ({cause})."
        return f"{'cannot be reached' if self.is_worth_reconnecting(error) else 'failed'} ({cause})."

    def is_worth_reconnecting(self, error: Exception) -> bool:
        code = getattr(error, "sqlstate", None) or "08"
        return isinstance(error, psycopg.Error) and code.startswith(("08", "57P", "25P03"))

    @property
    def holder(self) -> int:
        return self._salt ^ os.getpid()


class _Session:
    def __init__(self, database: Postgres, connection: psycopg.Connection[Any]) -> None:
        self._database = database
        self._connection = connection
        self._is_holding = False

    def query(self, sql: str, *parameters: object) -> list[Any]:
        cursor = self._connection.execute(_dialect(sql), parameters)
        return cursor.fetchall() if cursor.description else []

    def transact(self, works: Sequence[Callable[[Session], Any]], *, durable: bool) -> list[Any]:
        # Each commit waits for the disk: the server can crash and come back while this process goes on.
        self._connection.execute("BEGIN")
        outcomes = [work(self) for work in works]  # after a failure, the session is closed
        self._connection.execute("COMMIT")
        return outcomes

    def close(self) -> None:
        self._connection.close()

    def holder(self) -> str:
        if not self._is_holding:
            self.query("SELECT pg_advisory_lock_shared(?)", self._database.holder)
            self._is_holding = True
        return str(self._database.holder)

    def is_alive(self, holder: str, claim: tuple[int, int]) -> bool:
        if int(holder) == self._database.holder:
            return claim in self._database.held
        locks = (
            "SELECT 1 FROM pg_locks WHERE locktype = 'advisory' AND classid::bigint = ? AND objid::bigint = ?"
        )
        return bool(self.query(locks, *divmod(int(holder), 1 << 32)))

    def tables(self) -> list[str]:
        names = "SELECT tablename FROM pg_tables WHERE schemaname = current_schema()"
        return [name for (name,) in self.query(names)]


@lru_cache(maxsize=128)
def _dialect(sql: str) -> bytes:
    now = "(extract(epoch FROM clock_timestamp()) * 1000000)::bigint"
    return sql.replace("?", "%s").replace("NOW", now).encode()


def _create_tables(session: Any) -> None:
    session.query("SELECT pg_advisory_xact_lock(?)", _CREATING_TABLES)
    if not schema.has_tables(session, session.tables()):  # another process may have been quicker
        schema.create_tables(session, key="BIGINT GENERATED ALWAYS AS IDENTITY PRIMARY KEY", bytes="BYTEA")
