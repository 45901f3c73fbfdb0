"""Scripts, over pauses and lost workers."""

import asyncio
import json
from collections import Counter

import pytest
from integrations.durable.agents import (
    call,
    coded_client,
    durable,
    executions,
    first,
    follow,
    mortal,
    only,
    records,
    refund,
    script,
    statuses,
    stuck_once,
)
from integrations.durable.cluster import UNKNOWN
from support.runs import assert_continuable, shown_text
from support.server import Arguments, Call, Stall
from temporalio import activity

from midstream import Agent, gadget
from midstream.gadgets import AskUser
from midstream.integrations.temporal import _signals
from midstream.testing import ScriptedModel

pytestmark = [pytest.mark.real, pytest.mark.timeout(240)]


async def test_a_script_goes_on_when_its_worker_is_killed(cluster):
    code = """
import random
lot = random.random()
paid = await late(item=f"first-{lot}")
await look(item="safe", hold="x")
await pay(item=f"second-{lot}")
paid
"""
    cluster.serve([[Call("RunScript", {"code": code}, id="s")], "The end."])
    doomed = cluster.worker()
    run = await cluster.agent.start(cluster.client, "Go.")
    await cluster.until(lambda: "safe" in cluster.ledger("start"))
    doomed.kill()
    doomed.wait()
    cluster.release("x")
    events = await cluster.finish(run)

    paid, *rest = cluster.ledger("start")
    assert rest == ["safe", "safe", paid.replace("first", "second")]
    assert statuses(events) == [("s/1", "ok"), ("s/2", "ok"), ("s/3", "ok"), ("s", "ok")]
    assert [request.results for request in cluster.server.requests] == [[], [f"did {paid}"]]


async def test_a_script_starts_while_it_is_written_and_is_cut_off_with_its_worker(cluster):
    closed = 'await pay(item="done")\nawait pay(item="running", hold="x")\nawait pay(item="next")\n'
    opening = json.dumps({"code": closed})[:-2]
    cluster.serve([["Kept. ", Call("RunScript", opening, id="s"), Arguments("await pay("), Stall()], "End."])
    doomed = cluster.worker()
    run = await cluster.agent.start(cluster.client, "Go.")
    await cluster.until(lambda: "running" in cluster.ledger("start"))
    doomed.kill()
    events = await cluster.finish(run)

    assert cluster.ledger("start") == ["done", "running"]
    assert statuses(events) == [("s/1", "ok"), ("s/2", "interrupted"), ("s", "interrupted")]
    assert shown_text(events) == "Kept. End."
    (told,) = cluster.server.requests[1].results
    assert all(words in told for words in ("as far as line 2", '{"item":"done"} ok', UNKNOWN))
    assert events[-1].result.steps[0].calls[0].parameters == {"code": closed}


async def test_a_script_may_be_lost_at_any_record(address):
    """The first run loses its first record, the next its second, and so on until none is lost."""
    code = """
first = await read(item="a")
second = await read(item="b")
for item in first, second:
    await asking(item=f"asked-{item}")
    await write(item=f"wrote-{item}")
"""

    async def lose(record):
        ran = Counter()

        async def work(item: str) -> str:
            ran[item] += 1
            await asyncio.sleep(0)
            return item

        def model(request):
            return "Done." if request.messages[-1].results else call("RunScript", {"code": code}, id="s")

        gadgets = [
            gadget(work, name="read", read_only=True),
            gadget(work, name="asking", needs_approval=True),
            gadget(work, name="write"),
        ]
        client = await coded_client(address, failing={record})
        agent = durable(Agent(ScriptedModel(model, protocol="native"), gadgets=gadgets, scripts=True))
        async with agent.worker(client):
            run = await agent.start(client, "Go.")
            events = await follow(run)
        writes = [item for item in ran.elements() if "-" in item]
        assert writes == ["asked-a", "wrote-a", "asked-b", "wrote-b"][: len(writes)]
        (outcome,) = events[-1].result.gadget_results
        assert statuses(events)[-1] == ("s", outcome.status)
        if outcome.status == "ok":
            assert len(writes) == 4
        else:
            assert UNKNOWN in outcome.text
            assert all(item in outcome.text for item in writes)
        (history,) = await executions(client, run)
        return any(event.HasField("activity_task_failed_event_attributes") for event in history)

    lost = []
    while all(lost):
        lost += await asyncio.gather(*(lose(len(lost) + n) for n in range(1, 5)))
    assert sum(lost) > 6


async def test_a_long_script_is_handed_over_between_its_calls(client, monkeypatch):
    monkeypatch.setattr(_signals, "_FULL_SIGNALS", 6)
    ran = []

    async def work(n: int) -> int:
        ran.append(n)
        return n

    model = script(call("RunScript", {"code": "sum([await work(n=n) for n in range(20)])"}), "Done.")
    agent = durable(Agent(model, gadgets=[work], scripts=True))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        result = await run.result()
    assert (ran, result.gadget_results[0].text) == ([*range(20)], "190")
    (history,) = await executions(client, run)
    assert sum(event.HasField("activity_task_scheduled_event_attributes") for event in history) > 2


async def test_a_paused_script_that_is_cancelled_tells_what_it_did(client):
    def pay(item: str) -> str:
        return "paid"

    code = 'await pay(item="a")\nawait refund(item="b")'
    gadgets = [pay, gadget(pay, name="refund", needs_approval=True)]
    agent = durable(Agent(script(call("RunScript", {"code": code}, id="s")), gadgets=gadgets, scripts=True))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await first(run, "approval_required")
    await client.get_workflow_handle(run.id).terminate()
    events = [event async for event in run]
    assert statuses(events) == [("s/1", "ok"), ("s/2", "interrupted"), ("s", "interrupted")]
    result = events[-1].result
    assert all(words in result.gadget_results[0].text for words in ("line 2", 'pay {"item":"a"} ok'))
    assert_continuable(result.history)


async def test_a_sub_agent_and_a_question_pause_a_script_whose_worker_is_then_lost(client):
    read, starts = stuck_once("read", read_only=True)
    clerk = Agent(script(call("refund", {"n": 1}, id="a"), "[2]"), gadgets=[refund])
    code = '[await clerk(task="Refund."), await AskUser(question="Why?"), await read()]'
    gadgets = [clerk.as_gadget(name="clerk", output=list[int]), AskUser, read]
    model = script(call("RunScript", {"code": code}, id="s"), "Done.")
    agent = durable(Agent(model, gadgets=gadgets, scripts=True))
    run = await agent.start(client, "Go.")
    following = asyncio.create_task(follow(run, AskUser="Because."))
    async with mortal(agent, client):
        await starts.get()
    async with agent.worker(client):
        events = await following
    requests = only(events, "approval_required", "human_input_required")
    assert [request.invocation_id for request in requests] == ["s/1/a", "s/2"]
    assert events[-1].result.gadget_results[0].text == "[[2], 'Because.', 'through']"


async def test_a_worker_that_shuts_down_finishes_a_scripts_call_and_hands_the_rest_over(client):
    started, ran = asyncio.Event(), []

    async def work(n: int) -> None:
        ran.append(activity.info().activity_id)
        started.set()
        if n == 0:
            await activity.wait_for_worker_shutdown()

    model = script(call("RunScript", {"code": "for n in 0, 1, 2:\n    await work(n=n)"}), "Done.")
    agent = durable(Agent(model, gadgets=[work], scripts=True))
    async with agent.worker(client, max_cached_workflows=0):
        run = await agent.start(client, "Go.")
        await started.wait()
    async with agent.worker(client):
        assert (await run.result()).gadget_results[0].status == "ok"
    assert ran == ["1", "2", "2"]


async def test_what_a_script_stores_is_linear_in_its_calls(client):
    async def work(n: int) -> int:
        return n

    async def stored(calls):
        model = script(call("RunScript", {"code": f"for n in range({calls}):\n    await work(n=n)"}), "Done.")
        agent = durable(Agent(model, gadgets=[work], scripts=True))
        async with agent.worker(client):
            run = await agent.start(client, "Go.")
            assert len((await run.result()).effects) == calls
        return sum(map(len, records(*await executions(client, run))))

    few, many = await asyncio.gather(stored(10), stored(60))
    assert many < 6 * few
