"""The store's tables. A change to them, or one that an older release would misread, takes a new version."""

from collections.abc import Collection

from midstream._core.errors import StoreError
from midstream._store.database import Session

VERSION = 1

_TABLES = {
    "midstream_version": "(version BIGINT NOT NULL)",
    "midstream_conversations": """(
        key {key},
        owner TEXT NOT NULL,
        id TEXT NOT NULL,
        title TEXT NOT NULL DEFAULT '',
        notes TEXT NOT NULL DEFAULT '{{}}',
        updated BIGINT NOT NULL DEFAULT 0,
        status TEXT NOT NULL DEFAULT 'new',
        epoch BIGINT NOT NULL DEFAULT 0,
        holder TEXT,
        expires BIGINT NOT NULL DEFAULT 0,
        takes_messages INTEGER NOT NULL DEFAULT 1,
        posts BIGINT NOT NULL DEFAULT 0,
        batches BIGINT NOT NULL DEFAULT 0,
        snapshot BIGINT NOT NULL DEFAULT 1,
        run_start BIGINT NOT NULL DEFAULT 0,
        UNIQUE (owner, id))""",
    "midstream_log": """(
        conversation BIGINT NOT NULL,
        number BIGINT NOT NULL,
        checksum BIGINT NOT NULL,
        data {bytes} NOT NULL,
        PRIMARY KEY (conversation, number))""",
    "midstream_posts": """(
        conversation BIGINT NOT NULL,
        number BIGINT NOT NULL,
        message {bytes},
        PRIMARY KEY (conversation, number))""",
}


def has_tables(session: Session, existing: Collection[str]) -> bool:
    """Raises `StoreError` unless the database has none of our tables, or all in this release's version."""
    if not any(name in existing for name in _TABLES):
        return False
    rows = session.query("SELECT version FROM midstream_version") if "midstream_version" in existing else []
    version = rows[0][0] if len(rows) == 1 else None
    if isinstance(version, int) and version > VERSION:
        raise StoreError(
            f"has tables of version {version}, and this release reads up to version {VERSION}. "
            "It was not changed. Upgrade midstream to open it."
        )
    if version != VERSION or not all(name in existing for name in _TABLES):
        raise StoreError(
            "is damaged: a table or its version is missing. It was not changed. Restore a backup."
        )
    return True


def create_tables(session: Session, *, key: str, bytes: str) -> None:
    """`key` and `bytes` are the dialect's column types. A key is never used twice."""
    for name, columns in _TABLES.items():
        session.query(f"CREATE TABLE {name} {columns.format(key=key, bytes=bytes)}")
    session.query("CREATE INDEX midstream_by_owner ON midstream_conversations (owner, updated)")
    session.query("CREATE INDEX midstream_by_time ON midstream_conversations (updated)")
    session.query("INSERT INTO midstream_version VALUES (?)", VERSION)
