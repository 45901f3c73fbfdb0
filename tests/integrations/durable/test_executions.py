"""Runs that continue as new again and again. Temporal's limits are scaled down 200 times."""

import asyncio

import pytest
from integrations.durable.agents import (
    call,
    double,
    durable,
    executions,
    first,
    mortal,
    only,
    refund,
    same_as_local,
    script,
    statuses,
    stuck_once,
)
from integrations.durable.server import PROMPT, dev_server
from support.runs import shown_text
from temporalio.client import Client

from midstream import Agent, AuthenticationError, GadgetContext, Prices, Usage, gadget
from midstream.gadgets import AskUser
from midstream.integrations.temporal import _signals

pytestmark = [pytest.mark.real, pytest.mark.timeout(240)]

DOLLAR = Usage(1_000_000, 0)


@pytest.fixture(scope="module")
def strict_address(address):  # for its skip
    limits = [
        "history.maximumSignalsPerExecution=50",
        "limit.historyCount.error=256",
        "limit.historyCount.suggestContinueAsNew=8",  # after every turn
    ]
    with dev_server(*PROMPT, *limits) as address:
        yield address


@pytest.fixture
async def client(strict_address):
    return await Client.connect(strict_address)


async def test_a_run_of_many_small_steps_stays_within_the_limits_on_events(client, monkeypatch):
    monkeypatch.setattr(_signals, "_FULL_SIGNALS", 5)
    model = script(*(call("double", {"n": n}) for n in range(60)), "Done.")
    agent = durable(Agent(model, gadgets=[double], max_steps=61))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        result = await run.result()
    histories = await executions(client, run)
    assert [r.result for r in result.gadget_results] == [str(2 * n) for n in range(60)]
    assert len(model.requests) == 61
    assert len(histories) > 2
    assert not any(event.HasField("activity_task_failed_event_attributes") for h in histories for event in h)


async def test_a_new_execution_can_begin_anywhere_in_a_run(client, monkeypatch):
    """Each turn ends once it has written a record: in a script, in a sub-agent, and between steps."""
    monkeypatch.setattr(_signals, "_FULL_SIGNALS", 0)

    def wrap_up(context: GadgetContext) -> None:
        context.finish("That is all.")

    def make():
        prices, asking = {"scripted": Prices(1, 1)}, AskUser.with_options(needs_approval=True)
        steps = [call("double", {"n": 1}), DOLLAR], [call("refund", {"n": 2}), DOLLAR], ["Paid.", DOLLAR]
        clerk = Agent(script(*steps), gadgets=[double, refund], prices=prices).as_gadget(name="clerk")
        code = 'a = await double(n=3)\nb = await clerk(task="Pay.")\n[a, b, await double(n=a)]'
        model = script(
            ["One. ", call("RunScript", {"code": code}), DOLLAR],
            ["Two. ", call("AskUser", {"question": "Why?"}), call("double", {"n": 4}), DOLLAR],
            [call("wrap_up"), call("alone", {"n": 5}), DOLLAR],
        )
        gadgets = [double, clerk, asking, wrap_up, gadget(double, name="alone", exclusive=True)]
        return Agent(model, gadgets=gadgets, scripts=True, prices=prices)

    events = await same_as_local(client, make)
    assert {status for _, status in statuses(events)} == {"ok"}
    assert len(only(events, "approval_required", "human_input_required")) == 3
    assert (shown_text(events), events[-1].result.cost) == ("One. Two. That is all.", 6)


async def test_a_fall_back_and_a_calls_key_outlast_new_executions(client, monkeypatch):
    monkeypatch.setattr(_signals, "_FULL_SIGNALS", 0)
    (stuck, starts), keys = stuck_once("stuck"), []

    @gadget(idempotent=True)
    async def pay(context: GadgetContext) -> str:
        keys.append(context.idempotency_key)
        return await stuck.execute()

    usual = script([AuthenticationError("No.")])
    spare = script(call("double", {"n": 1}), call("double", {"n": 2}), call("pay"), "Done.")
    agent = durable(Agent(usual, fallbacks=[spare], gadgets=[double, pay]))
    async with mortal(agent, client):
        run = await agent.start(client, "Go.")
        await starts.get()
    async with agent.worker(client):
        result = await run.result()
    assert (result.text, len(usual.requests), len(keys), len(set(keys))) == ("Done.", 1, 2, 1)


async def test_what_was_lost_or_posted_reaches_the_next_execution(client):
    calls = [call("refund", {"n": 1}, id="a"), call("refund", {"n": 2}, id="b")]
    model = script(calls, ["Lost.", asyncio.Event()], "Whole.")
    agent = durable(Agent(model, gadgets=[refund]))
    async with mortal(agent, client):
        run = await agent.start(client, "Go.")
        await first(run, "approval_required")
        await run.send("First.")
        await run.approve("b")
        await first(run, "gadget_result")
        assert [request.invocation_id for request in await run.pending()] == ["a"]
        await run.deny("a")
        await first(run, "text")
    await run.send("Second.")
    async with agent.worker(client):
        events = [event async for event in run]
    assert (statuses(events), shown_text(events)) == ([("b", "ok"), ("a", "denied")], "Whole.")
    assert [event.invocation_id for event in only(events, "approval_required")] == ["a", "b"]
    assert [m.text for m in events[-1].result.new_messages if m.text] == [
        "Go.",
        "First.",
        "Second.",
        "Whole.",
    ]
    assert len(await executions(client, run)) > 3
