"""Every query of the store, the same for each database. Each runs in one of the database's threads."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeAlias

from midstream._core.errors import StoreError
from midstream._store.database import Session

Status: TypeAlias = Literal["new", "running", "paused", "unfinished", "idle"]

_KEYS_AT_ONCE = 500


class Name(NamedTuple):
    owner: str  # empty for none
    id: str


class Head(NamedTuple):
    """A conversation's row. `resting` is its status while nobody holds it."""

    key: int
    owner: str
    id: str
    title: str
    notes: str
    updated: int
    resting: Status
    epoch: int
    takes_messages: bool
    posts: int
    batches: int
    snapshot: int  # the batch from which its state can be read
    run_start: int  # the position just before its latest run's first event
    is_held: bool

    @property
    def status(self) -> Status:
        return "running" if self.is_held else self.resting

    @property
    def can_be_steered(self) -> bool:
        """Whether it has a run that would read a message sent now."""
        return self.takes_messages if self.is_held else self.resting in ("paused", "unfinished")


class Post(NamedTuple):
    number: int
    message: bytes | None  # None for a cancel


@dataclass(slots=True)
class Append:
    """Batches for the log, the last of which has the number `end`. Doing it twice is harmless."""

    key: int
    epoch: int
    end: int
    batches: Sequence[bytes]
    lease: int  # microseconds
    posts_taken: int
    closing: bool
    changes: dict[str, Any] = field(default_factory=dict)  # of other columns
    releases: bool = False


_HEAD = (
    "SELECT key, owner, id, title, notes, updated, status, epoch, takes_messages, posts, batches, snapshot, "
    "run_start, holder, expires > NOW FROM midstream_conversations"
)


def head(session: Session, name: Name, *, lock: bool = False) -> Head | None:
    rows = session.query(f"{_HEAD} WHERE owner = ? AND id = ?{' FOR UPDATE' * lock}", *name)
    return _head(session, rows[0]) if rows else None


def heads(
    session: Session, owner: str | None, status: Status | None, before: tuple[int, int], limit: int
) -> list[Head]:
    where, values = "status <> 'new'", list[object]()
    if owner is not None:
        where, values = f"{where} AND owner = ?", [owner]
    if status == "running":
        where += " AND holder IS NOT NULL"
    elif status:
        where, values = f"{where} AND status = ?", [*values, status]
    found: list[Head] = []
    cursor = before
    while len(found) < limit:
        sql = f"{_HEAD} WHERE {where} AND (updated, key) < (?, ?) ORDER BY updated DESC, key DESC LIMIT ?"
        page = [_head(session, row) for row in session.query(sql, *values, *cursor, limit)]
        found += (one for one in page if status in (None, one.status))
        if len(page) < limit:
            break
        cursor = page[-1].updated, page[-1].key
    return found[:limit]


def ensure(session: Session, name: Name) -> Head:
    """The conversation's row, locked, and made if there is none."""
    while not (found := head(session, name, lock=True)):
        session.query(
            "INSERT INTO midstream_conversations (owner, id) VALUES (?, ?) ON CONFLICT DO NOTHING", *name
        )
    return found


def claim(session: Session, key: int, lease: int) -> None:
    session.query(
        "UPDATE midstream_conversations SET epoch = epoch + 1, holder = ?, expires = NOW + ?, "
        "takes_messages = 1 WHERE key = ?",
        *(session.holder(), lease, key),
    )


def append(session: Session, new: Append) -> list[Post] | None:
    """Gives the posts that have not been taken. None, with nothing written, if the claim has been lost."""
    sql = "SELECT batches, posts, holder FROM midstream_conversations WHERE key = ? AND epoch = ? FOR UPDATE"
    if not (rows := session.query(sql, new.key, new.epoch)):
        return None
    stored, posted, holder = rows[0]
    if stored < new.end - len(new.batches):  # the database has been set back, as by a failover
        return None
    if stored > new.end or holder is None:  # it was given up for lost, and a later one has overtaken it
        return []
    for number, data in enumerate(new.batches, new.end - len(new.batches) + 1):
        if number > stored:
            session.query(
                "INSERT INTO midstream_log VALUES (?, ?, ?, ?)", new.key, number, zlib.crc32(data), data
            )
    if new.posts_taken:
        taken = "DELETE FROM midstream_posts WHERE conversation = ? AND number <= ?"
        session.query(taken, new.key, new.posts_taken)
    if posted and new.changes.get("status") == "idle":  # a cancel has been carried out, or came too late
        session.query("DELETE FROM midstream_posts WHERE conversation = ? AND message IS NULL", new.key)
    waiting = posts(session, new.key) if posted else []
    columns = {"batches": new.end, "takes_messages": int(bool(waiting) or not new.closing), **new.changes}
    columns["holder"] = None if new.releases else session.holder()
    dated = ", updated = NOW" if "status" in columns and "updated" not in columns else ""
    assignments = ", ".join(f"{column} = ?" for column in columns)
    session.query(
        f"UPDATE midstream_conversations SET {assignments}{dated}, expires = NOW + ? WHERE key = ?",
        *(*columns.values(), new.lease, new.key),
    )
    if new.releases and not new.end:
        session.query("DELETE FROM midstream_conversations WHERE key = ? AND notes = '{}'", new.key)
    return waiting


def renew(session: Session, keys: Sequence[int], lease: int) -> set[tuple[int, int]]:
    """Gives the keys and epochs of the claims that still stand."""
    renewed = set()
    for marks, some in _chunks(keys):
        sql = f"UPDATE midstream_conversations SET expires = NOW + ? WHERE holder = ? AND key IN ({marks})"
        session.query(sql, lease, session.holder(), *some)
        sql = f"SELECT key, epoch FROM midstream_conversations WHERE holder = ? AND key IN ({marks})"
        renewed |= {(key, epoch) for key, epoch in session.query(sql, session.holder(), *some)}
    return renewed


class Marks(NamedTuple):
    """What changes when anything happens to a conversation."""

    batches: int
    posts: int
    epoch: int
    has_holder: bool


def marks_of(session: Session, keys: Sequence[int]) -> dict[int, Marks]:
    columns = "key, batches, posts, epoch, holder IS NOT NULL"
    return {
        key: Marks(*rest)
        for marks, some in _chunks(keys)
        for key, *rest in session.query(
            f"SELECT {columns} FROM midstream_conversations WHERE key IN ({marks})", *some
        )
    }


def batches(session: Session, key: int, first: int, last: int) -> list[bytes] | None:
    """None if the conversation has been deleted."""
    sql = "SELECT checksum, data FROM midstream_log WHERE conversation = ? AND number BETWEEN ? AND ?"
    rows = session.query(f"{sql} ORDER BY number", key, first, last)
    if len(rows) == last - first + 1 and all(_is_intact(*row) for row in rows):
        return [data for _, data in rows]
    if not marks_of(session, [key]):
        return None
    raise StoreError("The conversation's log is damaged. It was not changed. Restore a backup, or delete it.")


def posts(session: Session, key: int) -> list[Post]:
    sql = "SELECT number, message FROM midstream_posts WHERE conversation = ? ORDER BY number"
    return [Post(*row) for row in session.query(sql, key)]


def post(session: Session, locked: Head, message: bytes | None) -> None:
    session.query("INSERT INTO midstream_posts VALUES (?, ?, ?)", locked.key, locked.posts + 1, message)
    session.query("UPDATE midstream_conversations SET posts = posts + 1 WHERE key = ?", locked.key)


def set_notes(session: Session, name: Name, changes: dict[str, Any]) -> None:
    found = ensure(session, name)
    notes = {key: value for key, value in (json.loads(found.notes) | changes).items() if value is not None}
    session.query("UPDATE midstream_conversations SET notes = ? WHERE key = ?", json.dumps(notes), found.key)


def delete(session: Session, key: int) -> None:
    session.query("DELETE FROM midstream_conversations WHERE key = ?", key)
    session.query("DELETE FROM midstream_log WHERE conversation = ?", key)
    session.query("DELETE FROM midstream_posts WHERE conversation = ?", key)


def _head(session: Session, row: Any) -> Head:
    *columns, holder, is_unexpired = row
    is_held = bool(holder and is_unexpired and session.is_alive(holder, (row[0], row[7])))
    return Head._make([*columns, is_held])


def _is_intact(checksum: int, data: object) -> bool:
    return isinstance(data, bytes) and zlib.crc32(data) == checksum


def _chunks(keys: Sequence[int]) -> Iterator[tuple[str, Sequence[int]]]:
    for start in range(0, len(keys), _KEYS_AT_ONCE):
        some = keys[start : start + _KEYS_AT_ONCE]
        yield ", ".join("?" * len(some)), some
