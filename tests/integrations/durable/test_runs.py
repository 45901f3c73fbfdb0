"""Durable runs on a real development server, with the worker in this process."""

import asyncio

import pytest
from integrations.durable.agents import (
    call,
    comparable,
    double,
    durable,
    first,
    mortal,
    refund,
    run_to_end,
    script,
)
from temporalio import activity
from temporalio.client import WorkflowExecutionStatus

from midstream import (
    Agent,
    GadgetContext,
    Hook,
    MidstreamError,
    Prices,
    StreamInterrupted,
    Usage,
    gadget,
)

pytestmark = [pytest.mark.real, pytest.mark.timeout(240)]


async def test_a_durable_run_comes_to_what_a_local_one_does(client):
    def agent():
        model = script(
            ["Lost. ", StreamInterrupted("cut")],
            ["Two at once. ", call("double", {"n": 1}), call("nothing"), " Wait.", Usage(10, 2)],
            [call("double", {"n": "x"}), Usage(20, 3)],
            ["It is ", "2 — dwa.", Usage(30, 4)],
        )
        return Agent(model, gadgets=[double], prices=Prices(1, 2)).ask("Go.")

    remote = durable(agent())
    async with remote.worker(client):
        run = await remote.start(client)
        events = [event async for event in run]
    local = await agent().run()
    assert comparable(events[-1].result) == comparable(local)
    assert "".join(e.content for e in events if e.type == "text") == "Lost. Two at once.  Wait.It is 2 — dwa."
    (retry,) = (event for event in events if event.type == "retry")
    assert (retry.discarded, type(retry.error)) == (6, StreamInterrupted)
    assert [(e.message, e.data) for e in events if e.type == "gadget_progress"] == [("doubling", {"n": 1})]
    # With no worker left, another client still gets all of it.
    assert comparable(await remote.attach(client, run.id).result()) == comparable(local)


async def test_calls_start_and_text_arrives_while_the_model_is_writing(client):
    ran, read = asyncio.Event(), asyncio.Event()

    async def early() -> str:
        ran.set()
        return "ok"

    agent = durable(Agent(script([call("early"), ran], ["Live", read, "."]), gadgets=[early]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        assert (await first(run, "text")).content == "Live"
        read.set()
        assert (await run.result()).text == "Live."


async def test_deps_and_an_earlier_history_reach_the_run(client):
    def whose(context: GadgetContext) -> str:
        context.deps["scratch"] = object()
        return context.deps["user"]

    model = script([call("refund", {"n": 1})], [call("whose")], "Done.")
    plain = Agent(model, gadgets=[whose, refund])
    paused = await plain.run("Refund.")
    result = await run_to_end(client, durable(plain), "No, who?", history=paused.history, deps={"user": "u7"})
    assert [r.result or r.status for r in result.gadget_results] == ["denied", "u7"]
    assert [m.text for m in result.history.messages if m.role == "user"] == ["Refund.", "No, who?"]


async def test_cancelling_stops_a_running_call(client):
    started, stopped = asyncio.Event(), asyncio.Event()

    async def forever() -> None:
        started.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    agent = durable(Agent(script([call("forever")]), gadgets=[forever]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await started.wait()
        await run.cancel()
        result = await run.result()
        assert stopped.is_set()
    assert (result.stop_reason, [r.status for r in result.gadget_results]) == ("cancelled", ["interrupted"])
    assert (await client.get_workflow_handle(run.id).describe()).status == WorkflowExecutionStatus.CANCELED


async def test_a_worker_that_shuts_down_hands_over_between_steps(client):
    started, ran = asyncio.Event(), []

    async def slow() -> str:
        started.set()
        await activity.wait_for_worker_shutdown()
        ran.append("slow")
        return "finished"

    model = script([call("slow")], "Done.")
    agent = durable(Agent(model, gadgets=[slow]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await started.wait()
    assert len(model.requests) == 1
    async with agent.worker(client):
        result = await run.result()
    assert (result.text, [r.result for r in result.gadget_results], ran) == ("Done.", ["finished"], ["slow"])


async def test_an_idempotent_call_that_outlasts_every_worker_is_given_up(client):
    starts = asyncio.Queue()

    @gadget(idempotent=True)
    async def fatal() -> None:
        starts.put_nowait(None)
        await asyncio.Future()

    agent = durable(Agent(script([call("fatal")], "Done."), gadgets=[fatal]))
    run = await agent.start(client, "Go.")
    for _ in range(4):
        async with mortal(agent, client):
            await starts.get()
    async with agent.worker(client):
        (outcome,) = (await run.result()).gadget_results
    assert "unknown" in outcome.error
    assert starts.empty()


async def test_a_hook_that_raises_fails_the_run_once(client):
    class Broken(Hook):
        def before_request(self, request):
            raise ValueError("no file \udc80")

    with pytest.raises(MidstreamError, match="ValueError: no file"):
        await run_to_end(client, durable(Agent(script(), hooks=[Broken()])))


async def test_an_object_that_goes_wrong_keeps_its_partial_until_it_is_repaired(client):
    read = asyncio.Event()
    agent = durable(Agent(script(["[1, ", read, "oops]"], "[1, 2]")), output=list[int])
    async with agent.worker(client):
        run, partials = await agent.start(client, "Go."), []
        async for event in run:
            if event.type == "object":
                partials.append(event.partial)
                read.set()
    assert (partials, event.result.object) == ([[1], [1], [1, 2]], [1, 2])
