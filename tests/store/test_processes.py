"""The promises across real processes, which are killed, frozen and raced."""

import asyncio
import json
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
from store.worker import desk

from midstream import ConversationBusy, Store

pytestmark = pytest.mark.real


async def no_wait():
    pass


@pytest.fixture
def start(location, tmp_path):
    """Starts a worker, which has opened the store and runs once it is sent a line."""
    with ExitStack() as stack:

        def start(takeover_after=30, **action):
            arguments = [location, tmp_path, "t1", str(takeover_after), json.dumps(action)]
            command = [sys.executable, Path(__file__).with_name("worker.py"), *arguments]
            pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "bufsize": 1}
            worker = stack.enter_context(subprocess.Popen(command, **pipes))
            stack.callback(worker.kill)
            return worker

        yield start


@pytest.fixture
def chat(location):
    with Store(location) as store:
        yield store.conversation("t1")


def release(*workers):
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * len(workers)
    for worker in workers:
        worker.stdin.write("\n")


def ran(folder):
    return (
        [line.split() for line in (folder / "ran").read_text().splitlines()]
        if (folder / "ran").exists()
        else []
    )


async def until(condition):
    """For what another process does, and cannot signal."""
    while not await condition():
        await asyncio.sleep(0.01)


async def until_running(chat, folder, count, finished):
    async def is_so():
        results = [result for message in await chat.transcript() for result in message.results]
        return len(ran(folder)) == count and sum(result.status == "ok" for result in results) == finished

    await until(is_so)


async def test_a_killed_run_is_taken_up_at_once_by_the_rules(start, chat, tmp_path):
    calls = [("act", "quick"), ("act", "slow"), ("again", "slow-again"), ("alone", "last")]
    release(worker := start(prompt=json.dumps(calls)))
    await until_running(chat, tmp_path, 3, finished=1)
    follower = asyncio.ensure_future(events_followed(chat))
    await until(lambda: reply_has_ended(chat))
    assert await chat.status() == "running"
    worker.kill()
    worker.wait()
    await until(lambda: has_status(chat, "unfinished"))  # PostgreSQL takes a moment to see the socket close

    told = json.loads((await desk(tmp_path, no_wait).run(conversation=chat)).text)
    assert "outcome is unknown" in told.pop("slow")
    assert told == {"quick": "did quick", "slow-again": "did slow-again", "last": "did last"}
    starts = ran(tmp_path)
    assert [tag for tag, _ in starts] == ["quick", "slow", "slow-again", "slow-again", "last"]
    assert (starts[2], len({key for _, key in starts})) == (starts[3], 4)
    kinds = [event.type for event in await follower]
    assert (kinds.count("gadget_call"), kinds.count("gadget_result"), kinds[-1]) == (4, 4, "finish")


async def events_followed(chat):
    return [event async for _, event in chat.follow()]


async def has_status(chat, status):
    return await chat.status() == status


async def reply_has_ended(chat):
    return b'"Replied"' in b"".join((await chat._batches(whole=True))[0])


async def test_a_frozen_holder_is_replaced_and_then_starts_and_writes_nothing(start, chat, tmp_path):
    release(worker := start(2, prompt=json.dumps([("act", "slow"), ("alone", "last")])))
    await until_running(chat, tmp_path, 1, finished=0)
    await until(lambda: reply_has_ended(chat))
    agent = desk(tmp_path, no_wait)
    while True:  # SQLite is locked for as long as a process is frozen inside a commit
        worker.send_signal(signal.SIGSTOP)
        try:
            await asyncio.wait_for(chat._set_notes(), 2)
            break
        except TimeoutError:
            worker.send_signal(signal.SIGCONT)
    await until(lambda: has_status(chat, "unfinished"))
    result = await agent.run(conversation=chat)

    worker.stdin.write("\n")
    worker.send_signal(signal.SIGCONT)
    assert worker.stdout.readline() == "ConversationBusy\n"
    assert [tag for tag, _ in ran(tmp_path)] == ["slow", "last"]
    assert (await chat.history(), await chat.status()) == (result.history, "idle")


async def test_a_holder_that_is_busy_for_longer_than_its_lease_keeps_it(location, tmp_path):
    gate = asyncio.Event()
    with Store(location, takeover_after=2) as one, Store(location) as other:
        prompt = json.dumps([("act", "slow")])
        async with desk(tmp_path, gate.wait).run(prompt, conversation=one.conversation("t1")) as run:
            await asyncio.sleep(3)  # the passing of time is what is tested
            with pytest.raises(ConversationBusy):
                await desk(tmp_path, no_wait).run(conversation=other.conversation("t1"))
            gate.set()
            assert (await run).stop_reason == "done"


async def test_an_approval_given_by_several_processes_runs_once(start, chat, tmp_path):
    await desk(tmp_path, no_wait).run(json.dumps([("pay", "refund")]), conversation=chat)
    workers = [start(answers={"call_1": True}) for _ in range(3)]
    release(*workers)
    endings = {worker.stdout.readline() for worker in workers}
    assert {"done\n"} <= endings <= {"done\n", "ConversationBusy\n"}
    assert [tag for tag, _ in ran(tmp_path)] == ["refund"]


async def test_an_approved_call_that_is_killed_is_not_run_by_the_same_answer(start, chat, tmp_path):
    agent = desk(tmp_path, no_wait)
    await agent.run(json.dumps([("pay", "slow")]), conversation=chat)
    release(worker := start(answers={"call_1": True}))
    await until_running(chat, tmp_path, 1, finished=0)
    worker.kill()
    await until(lambda: has_status(chat, "unfinished"))
    assert "outcome is unknown" in (await agent.run(conversation=chat, answers={"call_1": True})).text
    assert len(ran(tmp_path)) == 1


async def test_another_process_cancels_a_run_and_a_dead_one(start, chat, tmp_path):
    for count, is_killed in ((1, False), (2, True)):
        release(worker := start(prompt=json.dumps([("act", "slow"), ("alone", "never")])))
        await until_running(chat, tmp_path, count, finished=0)
        if is_killed:
            worker.kill()
        await chat.cancel()
        assert (await chat.status(), (await events_followed(chat))[-1].result.stop_reason) == (
            "idle",
            "cancelled",
        )
    assert [tag for tag, _ in ran(tmp_path)] == ["slow", "slow"]


FORKS = """
import os, sys
from midstream import Agent, Store
from midstream.testing import ScriptedModel

store, agent = Store(sys.argv[1]), Agent(ScriptedModel(lambda request: "Done"))
agent.run("Go", conversation=store.conversation("parent")).wait()
opened, closed = os.pipe(), os.pipe()
if not (child := os.fork()):
    agent.run("Go", conversation=store.conversation("early")).wait()
    os.write(opened[1], b".")
    os.read(closed[0], 1)
    agent.run("Go", conversation=store.conversation("late")).wait()
    os._exit(0)
os.read(opened[0], 1)
store.close()
os.write(closed[1], b".")
os.waitpid(child, 0)
print(sorted(chat.id for chat in store.conversations_sync()))
"""


def test_a_forked_process_loses_nothing(location):
    done = subprocess.run([sys.executable, "-c", FORKS, location], capture_output=True, text=True)
    assert done.stdout == "['early', 'late', 'parent']\n", done.stderr


DIES = """
import os, sys
from midstream import Agent, Store, gadget
from midstream.testing import ScriptedModel

async def pay() -> str:
    return "Paid"

async def look() -> None:
    os._exit(3)

calls = [ScriptedModel.call("pay"), ScriptedModel.call("look")]
replies = lambda request: "Done" if len(request.messages) > 1 else calls
agent = Agent(ScriptedModel(replies), gadgets=[gadget(pay, exclusive=True), gadget(look, read_only=True)])
chat = Store(sys.argv[1]).conversation("t1")
result = agent.run("Go" if chat.status_sync() == "new" else None, conversation=chat).wait()
print([result.status for result in result.gadget_results])
"""


def test_a_read_that_kills_its_process_loses_no_result_and_is_given_up(tmp_path):
    command = [sys.executable, "-c", DIES, tmp_path / "chats.db"]
    printed = [subprocess.run(command, capture_output=True, text=True).stdout for _ in range(5)]
    assert printed == [""] * 4 + ["['ok', 'interrupted']\n"]
