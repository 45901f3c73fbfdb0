"""SQLite: one file for any number of processes on one machine, or memory for one."""

from __future__ import annotations

import glob
import os
import sqlite3
import sys
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from midstream._core.open_databases import add_database
from midstream._store import schema
from midstream._store.database import LOCK_SECONDS, Database, Session

_ADVICE = {
    "SQLITE_BUSY": f"stayed locked by another process for {LOCK_SECONDS} s",
    "SQLITE_FULL": "is full. Free some space on its disk, and go on",
    "SQLITE_IOERR": "could not be written or read. See whether its disk is full, and go on",
    "SQLITE_NOTADB": "is damaged, or is no SQLite database. It was not changed. Name another file",
    "SQLITE_CORRUPT": "is damaged. Restore a backup",
    "SQLITE_READONLY": "cannot be written. It and its folder must be writable",
    "SQLITE_CANTOPEN": "cannot be opened. It must be a file, in a folder that is writable",
}


# A fork inherits SQLite's record of its locks and not the locks, and would lose what it wrote.
_connected: weakref.WeakSet[SQLite] = weakref.WeakSet()
_forking = threading.local()


def _before_fork() -> None:
    _forking.paused = list(_connected)
    for database in _forking.paused:
        database.pause()


def _after_fork() -> None:
    for database in _forking.__dict__.pop("paused", ()):
        database.resume()


if sys.platform != "win32":
    os.register_at_fork(before=_before_fork, after_in_parent=_after_fork)


class SQLite(Database):
    """A process shows that it is alive by holding the lock of an empty file beside the database."""

    def __init__(self, path: Path) -> None:
        self.path, self.name = path, repr(str(path))
        self._holding = threading.Lock()
        self._holder: tuple[str, weakref.finalize[..., Any], int] | None = None
        super().__init__()

    def connect(self) -> Session:
        add_database(self.path)
        _connected.add(self)
        with suppress(FileExistsError):
            os.close(os.open(self.path, os.O_CREAT | os.O_EXCL, 0o600))
        session = _Session(self, sqlite3.connect(self.path, timeout=LOCK_SECONDS, isolation_level=None))
        try:
            if not schema.has_tables(session, session.tables()):
                _use_write_ahead_log(session)
                session.transact([_create_tables], durable=True)
            # A short log keeps the files small. What is deleted is overwritten.
            for setting in ("wal_autocheckpoint = 100", "journal_size_limit = 500000", "secure_delete = ON"):
                session.query(f"PRAGMA {setting}")
        except BaseException:
            session.close()
            raise
        return session

    def explain(self, error: Exception) -> str:
        if isinstance(error, OSError):
            return f"cannot be opened: {error.strerror}. Its folder must exist and be writable."
        kind = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        return f"{_ADVICE.get(kind, 'failed')} ({error})."

    def holder(self) -> str:
        """Called in a write, so that no other process looks at the new file before it is locked."""
        with self._holding:
            if not (self._holder and self._holder[2] == os.getpid()):
                for stale in self.path.parent.glob(f"{glob.escape(self.path.name)}-holder-*"):
                    if not self.is_alive(stale.name.rpartition("-")[2]):
                        stale.unlink(missing_ok=True)
                name = os.urandom(8).hex()
                lock = sqlite3.connect(self._lock_file(name), isolation_level=None, check_same_thread=False)
                lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
                unlock = weakref.finalize(self, _unlock, lock, self._lock_file(name), os.getpid())
                self._holder = name, unlock, os.getpid()
            return self._holder[0]

    def is_ours(self, holder: str) -> bool:
        return self._holder is not None and self._holder[0] == holder and self._holder[2] == os.getpid()

    def is_alive(self, holder: str) -> bool:
        file = self._lock_file(holder)
        try:
            with closing(sqlite3.connect(f"{file.as_uri()}?mode=ro", timeout=0, uri=True)) as probe:
                probe.execute("PRAGMA schema_version")
        except sqlite3.Error:
            return file.exists()
        return False

    def stop_holding(self) -> None:
        with self._holding:
            if self._holder and not self.held:
                self._holder[1]()
                self._holder = None

    def _lock_file(self, holder: str) -> Path:
        return self.path.with_name(f"{self.path.name}-holder-{holder}")


class Memory(SQLite):
    readers = 0

    def __init__(self) -> None:
        super().__init__(Path())
        self.name = "in memory"
        self._session: _Session | None = None

    def connect(self) -> Session:
        if self._session is None:
            connection = sqlite3.connect(":memory:", isolation_level=None, check_same_thread=False)
            weakref.finalize(self, connection.close).atexit = False
            self._session = _Session(weakref.proxy(self), connection, is_kept=True)
            self._session.transact([_create_tables], durable=False)
        return self._session

    def holder(self) -> str:
        return "memory"

    def is_ours(self, holder: str) -> bool:
        return True


class _Session:
    def __init__(self, database: SQLite, connection: sqlite3.Connection, *, is_kept: bool = False) -> None:
        connection.create_function("now", 0, lambda: time.time_ns() // 1_000)
        self._database = database
        self._connection = connection
        self._is_kept = is_kept
        self._durable: bool | None = None

    def query(self, sql: str, *parameters: object) -> list[Any]:
        return self._connection.execute(_dialect(sql), parameters).fetchall()

    def transact(self, works: Sequence[Callable[[Session], Any]], *, durable: bool) -> list[Any]:
        if durable is not self._durable:
            self._connection.execute(f"PRAGMA synchronous = {'FULL' if durable else 'NORMAL'}")
            self._durable = durable
        self._connection.execute("BEGIN IMMEDIATE")
        with self._connection:
            return [work(self) for work in works]

    def close(self) -> None:
        if not self._is_kept:
            self._connection.close()
            self._database.stop_holding()

    def holder(self) -> str:
        return self._database.holder()

    def is_alive(self, holder: str, claim: tuple[int, int]) -> bool:
        database = self._database
        return claim in database.held if database.is_ours(holder) else database.is_alive(holder)

    def tables(self) -> list[str]:
        return [name for (name,) in self.query("SELECT name FROM sqlite_master")]


@lru_cache(maxsize=128)
def _dialect(sql: str) -> str:
    return sql.replace("NOW", "now()").replace(" FOR UPDATE", "")


def _create_tables(session: Any) -> None:
    if not schema.has_tables(session, session.tables()):  # another process may have been quicker
        schema.create_tables(session, key="INTEGER PRIMARY KEY AUTOINCREMENT", bytes="BLOB")


def _use_write_ahead_log(session: Session) -> None:
    """SQLite does not wait for this lock by itself, and other processes may be starting too."""
    deadline = time.monotonic() + LOCK_SECONDS
    while True:
        try:
            session.query("PRAGMA journal_mode = WAL")
            return
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith("SQLITE_BUSY") or time.monotonic() > deadline:
                raise
            time.sleep(0.01)


def _unlock(lock: sqlite3.Connection, file: Path, pid: int) -> None:
    if pid == os.getpid():  # a fork must leave its parent's file alone
        lock.close()
        with suppress(OSError):
            file.unlink()
