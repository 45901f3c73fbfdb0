"""A store that is locked, full, restarted, damaged or newer."""

import asyncio
import sqlite3
import stat
from contextlib import closing

import psycopg
import pytest
from support.postgres import Postgres
from support.runs import Probe, call, scripted
from support.server import Server

from midstream import Agent, Midstream, Store, StoreError
from midstream._store import sqlite

PAY = call("pay", {"tag": "a"}, id="a")


async def fails_and_goes_on(chat, other, spoil, mend, words):
    """The store fails just before a call with effects, while another is running."""
    probe, gate = Probe("pay", held=["first"]), asyncio.Event()
    agent = scripted([call("pay", {"tag": "first"}), gate, PAY], "Done", gadgets=[probe.gadget])
    run = agent.run("Pay", conversation=chat)
    with pytest.raises(StoreError, match=words):
        async with run:
            await probe.started("first").wait()
            await asyncio.to_thread(spoil)
            gate.set()
            while not run._driver.suspension.error:
                await asyncio.sleep(0.01)
            await asyncio.to_thread(mend)
            probe.release("first").set()
            await run
    assert (probe.log, await other.status()) == (["+first", "-first"], "unfinished")
    result = await agent.run(conversation=other)
    assert ([r.text for r in result.gadget_results], probe.ran) == (["did first", "did a"], ["first", "a"])


async def test_a_locked_file_starts_no_call(tmp_path, monkeypatch):
    monkeypatch.setattr(sqlite, "LOCK_SECONDS", 0.2)
    path = tmp_path / "chats.db"
    with Store(path) as one, Store(path) as other:
        await one.conversations()
        with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False)) as locker:
            chats = one.conversation("t"), other.conversation("t")
            await fails_and_goes_on(
                *chats, lambda: locker.execute("BEGIN IMMEDIATE"), locker.rollback, "locked"
            )


async def test_a_full_disk_starts_no_call(tmp_path):
    probe = Probe("pay")
    agent = scripted(["x" * 500_000 + "\n", PAY], "Done", gadgets=[probe.gadget])
    with Store(tmp_path / "chats.db") as store:
        chat = store.conversation("t")
        await store._site.database.write(lambda session: session.query("PRAGMA max_page_count = 30"))
        with pytest.raises(StoreError, match="is full"):
            async for event in agent.run("Pay", conversation=chat):
                if event.type == "text":  # it connects afresh after each failure
                    store._site.database.connect = small(store._site.database.connect)
    with Store(tmp_path / "chats.db") as store:
        assert ((await agent.run(conversation=store.conversation("t"))).text, probe.ran) == ("Done", [])


def small(connect):
    def connect_small():
        session = connect()
        session.query("PRAGMA max_page_count = 30")
        return session

    return connect_small


@pytest.mark.real
async def test_postgres_stops_and_starts():
    with Postgres() as server, Store(url := server.new_database()) as one, Store(url) as other:
        chats = one.conversation("t"), other.conversation("t")
        await fails_and_goes_on(*chats, server.stop, server.start, "cannot be reached")

        probe = Probe("pay", held="a")  # a restart between two writes goes unnoticed
        async with scripted(PAY, "Done", gadgets=[probe.gadget]).run("Pay", conversation=chats[0]) as run:
            await probe.started("a").wait()
            server.stop()
            server.start()
            probe.release("a").set()
            assert (await run).text == "Done"


def execute(location, sql):
    is_postgres = location.startswith("postgresql:")
    with closing((psycopg.connect if is_postgres else sqlite3.connect)(location)) as connection:
        cursor = connection.execute(sql)
        rows = cursor.fetchall() if cursor.description else None
        connection.commit()
        return rows


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        ("UPDATE midstream_version SET version = 2", "version 2.*Upgrade"),
        ("DROP TABLE midstream_posts", "damaged"),
        ("UPDATE midstream_log SET checksum = 1 WHERE number = 2", "damaged"),
        ("DELETE FROM midstream_log WHERE number = 1", "damaged"),
    ],
)
async def test_a_newer_or_damaged_store_is_not_changed(location, damage, words):
    with Store(location) as store:
        await scripted("Hello").run("Hi", conversation=store.conversation("t"))
    execute(location, damage)
    before = [execute(location, f"SELECT * FROM midstream_{name}") for name in ("conversations", "log")]
    with Store(location) as store:
        for attempt in (
            scripted("Again").run("Hi", conversation=store.conversation("t")),
            store.conversation("t").history(),
        ):
            with pytest.raises(StoreError, match=words):
                await attempt
    assert [
        execute(location, f"SELECT * FROM midstream_{name}") for name in ("conversations", "log")
    ] == before


async def test_a_file_that_is_no_database_is_left_alone(tmp_path):
    (path := tmp_path / "notes.txt").write_text("A week of notes\n" * 100)
    for location, words in ((path, "no SQLite database"), (tmp_path / "gone" / "a.db", "folder must exist")):
        with Store(location) as store, pytest.raises(StoreError, match=words):
            await scripted("Hello").run("Hi", conversation=store.conversation("t"))
    assert (path.read_text(), list(tmp_path.iterdir())) == ("A week of notes\n" * 100, [path])


async def test_a_new_file_is_private_and_holds_no_key_or_deps(tmp_path):
    def fail(answer, deps):
        raise RuntimeError(deps)

    with Server(["Hello"]) as server, Store(tmp_path / "chats.db") as store:
        agent = Agent("haiku", client=Midstream(base_url=server.url, api_key="made-up-key"), check=fail)
        with pytest.raises(RuntimeError):
            await agent.run("Hi", conversation=store.conversation("t"), deps="made-up-deps")
        data = [file for file in tmp_path.iterdir() if file.stat().st_size]
        assert {stat.S_IMODE(file.stat().st_mode) for file in data} == {0o600}
    assert [file.name for file in tmp_path.iterdir()] == ["chats.db"]
    assert (b"Hello" in (stored := data[0].with_name("chats.db").read_bytes()), b"made-up" in stored) == (
        True,
        False,
    )
