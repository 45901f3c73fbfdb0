"""Questions and approvals, which wait with no worker."""

import asyncio

import pytest
from integrations.durable.agents import (
    call,
    comparable,
    double,
    durable,
    first,
    follow,
    mortal,
    refund,
    script,
)
from pydantic import BaseModel, Field

from midstream import (
    Agent,
    Gadget,
    GadgetContext,
    GadgetError,
    InvalidOutput,
    LimitExceeded,
    Prices,
    Usage,
    UsageError,
    gadget,
)
from midstream.gadgets import AskUser
from midstream.testing import ScriptedModel

pytestmark = [pytest.mark.real, pytest.mark.timeout(240)]


async def test_requests_wait_with_no_worker_and_are_answered_with_none(client):
    calls = [call("refund", {"n": 1}, id="a"), call("refund", {"n": 2}, id="b")]
    model = script([*calls, call("AskUser", {"question": "Why?"}, id="q"), call("double", {"n": 5})], "Done.")
    agent = durable(Agent(model, gadgets=[refund, AskUser, double]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        assert (await first(run, "human_input_required")).question == "Why?"
    assert not (await client.get_workflow_handle(run.id).describe()).raw_description.pending_activities
    assert [request.type[:5] for request in await run.pending()] == ["appro", "appro", "human"]

    with pytest.raises(UsageError, match="Use approve or deny"):
        await run.answer("a", "yes")
    with pytest.raises(UsageError, match="Open: 'a', 'b', 'q'"):
        await run.approve("z")
    await run.approve("a")
    with pytest.raises(UsageError, match="already answered"):
        await run.deny("a")
    async with agent.worker(client):
        await run.deny("b")
        await run.answer("q", "Because.")
        events = [event async for event in run]
    result = events[-1].result
    assert [r.result or r.status for r in result.gadget_results] == ["2", "denied", "Because.", "10"]
    assert [len(step.calls) for step in result.steps] == [4, 0]
    assert [e.invocation_id for e in events if e.type.endswith("_required")] == ["a", "b", "q"]
    assert len(model.requests) == 2
    assert await run.pending() == []


async def test_of_two_answers_at_once_one_counts_and_the_other_is_refused(client):
    agent = durable(Agent(script([call("refund", {"n": 1}, id="a")], "Done."), gadgets=[refund]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await first(run, "approval_required")
        approved, denied = await asyncio.gather(run.approve("a"), run.deny("a"), return_exceptions=True)
        (outcome,) = (await run.result()).gadget_results
    assert {type(approved), type(denied)} == {type(None), UsageError}
    assert outcome.status == ("ok" if approved is None else "denied")


async def test_a_denial_has_its_reason_and_an_approval_its_parameters(client):
    model = script([call("refund", {"n": 1}, id="a"), call("refund", {"n": 2}, id="b")], "Done.")
    agent = durable(Agent(model, gadgets=[refund]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await first(run, "approval_required")
        with pytest.raises(UsageError, match="dict of JSON data"):
            await run.approve("a", [5])
        await run.approve("a", {"n": 5})
        await run.deny("b", "Too late.")
        edited, denied = (await run.result()).gadget_results
    assert (edited.parameters, edited.result.splitlines()[-1]) == ({"n": 5}, "10")
    assert denied.error == "The user denied this call: Too late."


async def test_a_gadget_with_no_execute_gets_its_result_from_a_client(client):
    locate = Gadget(name="locate", schema={"type": "object"}, needs_approval=True)
    model = script([call("locate", id="a"), call("locate", id="b")], "Done.")
    agent, given = durable(Agent(model, gadgets=[locate])), {"a": {"x": 1}, "b": GadgetError("No signal.")}
    async with agent.worker(client):
        run, asked = await agent.start(client, "Go."), []
        async for event in run:
            if event.type == "approval_required":
                await run.approve(
                    event.invocation_id, {"exact": True} if event.invocation_id == "b" else None
                )
            elif event.type == "result_required":
                asked.append(event.call.parameters)
                await run.answer(event.invocation_id, given[event.invocation_id])
    found, failed = event.result.gadget_results
    assert (asked, found.result, failed.error.splitlines()[-1]) == (
        [{}, {"exact": True}],
        '{"x":1}',
        "No signal.",
    )


async def test_an_answer_that_is_too_large_is_refused_and_can_be_given_again(client):
    calls = [call("refund", {"n": 1}, id="a"), call("AskUser", {"question": "Why?"}, id="q")]
    agent, huge = durable(Agent(script(calls, "Done."), gadgets=[refund, AskUser])), "ż" * 400_000
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await first(run, "approval_required")
        for answering in run.answer("q", huge), run.deny("a", huge), run.approve("a", {"n": huge}):
            with pytest.raises(LimitExceeded, match=r"The answer came to .* at most 1,900,000"):
                await answering
        await run.approve("a")
        await run.answer("q", "")
        assert [r.result for r in (await run.result()).gadget_results] == ["2", ""]


async def test_repairs_are_counted_across_a_pause(client):
    model = script("Wrong.", call("refund", {"n": 1}), "Wrong again.", "Never asked for.")
    agent = durable(Agent(model, gadgets=[refund], check=lambda answer: False, max_repairs=1))
    async with agent.worker(client):
        with pytest.raises(InvalidOutput) as raised:
            await follow(await agent.start(client, "Go."))
    assert (raised.value.text, raised.value.result.text, len(model.requests)) == ("Wrong again.", "", 3)


class Answer(BaseModel):
    total: int = Field(validation_alias="sum")


@pytest.mark.parametrize(
    ("limits", "output"),
    [({"max_steps": 3}, None), ({"max_cost": 2.5}, None), ({"max_steps": 2}, Answer)],
    ids=["steps", "cost", "output"],
)
async def test_limits_and_usage_hold_across_pauses(client, limits, output):
    def reply(request):
        return [call("refund", {"n": 1}) if request.allow_calls else '{"sum": 4}', Usage(1_000_000, 0)]

    plain = Agent(ScriptedModel(reply, protocol="native"), gadgets=[refund], prices=Prices(1, 1), **limits)
    agent = durable(plain, output=output)
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        partials = []
        async for event in run:
            if event.type == "approval_required":
                await run.approve(event.invocation_id)
            elif event.type == "object":
                partials.append(event.partial)
    local = await plain.with_options(approve=lambda _: True).run("Go.", output=output)
    assert comparable(event.result) == comparable(local)
    assert event.result.cost == 3
    assert event.result.object == local.object == (output and Answer(sum=4))
    assert partials == ([{"sum": 4}] if output else [])


async def test_a_history_that_paused_elsewhere_is_taken_up(client):
    plain = Agent(script([call("refund", {"n": 4}, id="a")], "Done."), gadgets=[refund])
    agent, paused = durable(plain), await plain.run("Refund.")
    async with agent.worker(client):
        run = await agent.start(client, history=paused.history)
        await run.approve((await first(run, "approval_required")).invocation_id)
        assert [r.result for r in (await run.result()).gadget_results] == ["8"]


@pytest.mark.parametrize("way", ["cancel", "terminate"])
async def test_a_paused_run_that_is_stopped_leaves_a_history_to_continue(client, way):
    plain = Agent(script([call("refund", {"n": 1}, id="a")], "Next."), gadgets=[refund])
    agent = durable(plain)
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await first(run, "approval_required")
        await (run.cancel() if way == "cancel" else client.get_workflow_handle(run.id).terminate())
        result = await run.result()
    assert (result.stop_reason, [r.status for r in result.gadget_results]) == ("cancelled", ["interrupted"])
    with pytest.raises(UsageError, match="Open: none"):
        await run.approve("a")
    assert (await plain.run("And?", history=result.history)).text == "Next."


async def test_a_gadgets_closing_words_outlast_a_pause_and_a_lost_worker(client):
    started = asyncio.Event()

    def wrap_up(context: GadgetContext) -> None:
        context.finish("That is all.")

    @gadget(needs_approval=True, idempotent=True)
    async def slow_at_first() -> None:
        if not started.is_set():
            started.set()
            await asyncio.Future()

    model = script([call("wrap_up"), call("slow_at_first", id="a")], "The model went on.")
    agent = durable(Agent(model, gadgets=[wrap_up, slow_at_first]))
    async with mortal(agent, client):
        run = await agent.start(client, "Go.")
        await first(run, "approval_required")
        await run.approve("a")
        await started.wait()
    async with agent.worker(client):
        assert (await run.result()).text == "That is all."
