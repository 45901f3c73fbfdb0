"""The support example as two processes, on one SQLite file and on PostgreSQL."""

import asyncio
import os
import socket
import sqlite3
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest
from integrations.browser import (
    HELLO,
    cancel,
    connected,
    fetch,
    follow,
    held,
    interrupts,
    message,
    opened,
    post,
    resolved,
    run_input,
    steer,
    text_of,
    values,
)
from support.postgres import Postgres
from support.server import Call, Gate, Server, Stall

pytestmark = [pytest.mark.real, pytest.mark.timeout(120)]

ROOT = Path(__file__).parents[2]
ANN, STAFF = "Bearer the-long-token-of-a-customer", "Bearer staff"


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


class Workers(ExitStack):
    """`replies` is what the model has yet to say."""

    def start(self, folder, location):
        self.folder, self.replies, self.processes, self.urls = folder, [], [], []
        self.provider = self.enter_context(Server(lambda _: self.replies.pop(0)))
        paths = os.pathsep.join([str(ROOT / "examples"), str(ROOT / "tests")])
        env = {**os.environ, **self.provider.env, "MIDSTREAM_MODEL": "haiku", "PYTHONPATH": paths}
        env |= {"STAFF_TOKEN": "staff", "CHATS": location}
        for _ in range(2):
            with socket.create_server(("127.0.0.1", 0)) as listener:
                fd = listener.fileno()
                command = [sys.executable, "-m", "uvicorn", "--fd", str(fd), "integrations.web_worker:app"]
                self.processes.append(
                    self.enter_context(subprocess.Popen(command, cwd=folder, env=env, pass_fds=[fd]))
                )
                self.callback(self.processes[-1].kill)
                self.urls.append(f"http://127.0.0.1:{listener.getsockname()[1]}")

    def refunds(self):
        with closing(sqlite3.connect(self.folder / "payments.sqlite")) as bank:
            return bank.execute("SELECT * FROM refunds").fetchall()


@pytest.fixture(params=["sqlite", "postgres"])
def workers(request, tmp_path):
    location = "chats.db" if request.param == "sqlite" else request.getfixturevalue("postgres").new_database()
    with Workers() as workers:
        workers.start(tmp_path, location)
        yield workers


async def test_either_worker_approves_follows_steers_cancels_and_takes_over(workers):
    await staff_approve_a_refund_once(workers)
    await the_other_follows_steers_and_cancels(workers)
    await use_chat_resumes_on_the_other(workers)
    await the_other_takes_over_from_one_that_is_killed(workers)


async def staff_approve_a_refund_once(workers):
    a, b = (f"{url}/agent" for url in workers.urls)
    refund = Call("refund", {"order": 7})
    workers.replies += [Call("billing", {}), refund, "It is on its way."]
    asked = await post(a, user=ANN)
    own = await post(b, user=ANN, resume=[resolved(*interrupts(asked), approved=True)])
    assert values(own, "RUN_ERROR", "code") == ["forbidden"]

    assert await fetch(f"{workers.urls[1]}/waiting", user=ANN) == 401
    (chat,) = await fetch(f"{workers.urls[1]}/waiting", user=STAFF)
    body = run_input(resume=[resolved(*interrupts(asked), approved=True)])

    async def click(url):
        async with connected("POST", url, body, STAFF, customer=chat["owner"]) as stream:
            return await stream.until()

    for events in await asyncio.gather(*map(click, (a, b, a, b))):
        assert (values(events, "TOOL_CALL_RESULT", "content"), text_of(events)) == (
            ["Refunded $250."],
            "It is on its way.",
        )
    assert (workers.refunds(), len(workers.provider.requests)) == ([(7, 250)], 3)
    assert "You handle a shop's refunds" in workers.provider.requests[2].text


async def the_other_follows_steers_and_cancels(workers):
    a, b = (f"{url}/agent" for url in workers.urls)
    gate, fields = Gate(), {"user": ANN, "threadId": "steered"}
    workers.replies += [["Good day.", gate], ["Bonjour.", Stall()]]
    async with opened(a, **fields) as first, opened(b, forwardedProps={"follow": True}, **fields) as second:
        await second.until("TEXT_MESSAGE_CONTENT")
        assert await steer(b, message("u2", "In French."), **fields) == 202
        gate.open()
        await second.until("TEXT_MESSAGE_CONTENT")
        assert (
            await fetch(b, "POST", run_input(threadId="steered", forwardedProps={"cancel": True}), ANN) == 202
        )
        for stream in (first, second):
            events = await stream.until()
            assert [each["content"] for each in held(events)] == [
                "Hello.",
                "Good day.",
                "In French.",
                "Bonjour.",
            ]
            assert events[-1]["outcome"] == {"type": "cancelled"}
    assert await cancel(b, user=ANN) == 409


async def use_chat_resumes_on_the_other(workers):
    a, b = (f"{url}/chat/" for url in workers.urls)
    gate, asked = Gate(), len(workers.provider.requests)
    workers.replies += [["One.", gate, Call("billing", {})], "Two."]
    body = {
        "id": "c",
        "messages": [{"id": "u", "role": "user", "parts": [{"type": "text", "text": "Count."}]}],
    }
    async with connected("POST", a, body, ANN) as stream:
        await stream.until("text-delta")
    async with connected("GET", f"{b}c/stream", user=ANN) as stream:
        await stream.until("text-delta")
        gate.open()
        assert values(await stream.until(), "text-delta", "delta") == ["One.", "Two."]
    assert (len(workers.provider.requests) - asked, await fetch(f"{a}c/stream", user=ANN)) == (2, 204)


async def the_other_takes_over_from_one_that_is_killed(workers):
    a, b = (f"{url}/agent" for url in workers.urls)
    fields = {"user": ANN, "threadId": "killed"}
    workers.replies += [["Half a", Stall()], "Whole."]
    async with opened(a, **fields) as first, opened(b, forwardedProps={"follow": True}, **fields) as second:
        for stream in (first, second):
            await stream.until("TEXT_MESSAGE_CONTENT")
        workers.processes[0].kill()
        assert [each["content"] for each in held(await second.until())] == ["Hello.", "Whole."]
    events = first.events + await follow(b, after=first.ids[-1], **fields)
    assert [each["content"] for each in held(events, HELLO)] == ["Hello.", "Whole."]


def test_the_benchmark_runs_at_a_tiny_size():
    command = [sys.executable, ROOT / "benchmarks" / "web.py", "--tiny", "--apps", "ChatApp, SQLite"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr, "| ChatApp, SQLite |" in done.stdout) == (0, "", True)
