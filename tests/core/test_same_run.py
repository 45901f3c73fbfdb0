"""What carries over a pause, the richer answers, and calls that have children."""

import asyncio
import json
import threading
from dataclasses import replace

import pytest
from support.runs import Probe, call, events_of, scripted, statuses, told
from support.scripts import agent_with, outcome_of, script

from midstream import (
    Agent,
    Approve,
    Budget,
    Gadget,
    GadgetContext,
    GadgetError,
    History,
    Hook,
    InvalidOutput,
    Midstream,
    Prices,
    StreamInterrupted,
    Usage,
    UsageError,
    gadget,
)
from midstream.testing import ScriptedModel

PAY = call("pay", {"tag": "a"}, id="a")
DOLLAR_A_TOKEN = Prices(1e6, 0)


def stored(result):
    return History.from_json(result.history.to_json())


async def approving_all(agent, **options):
    result = await agent.run("Go", **options)
    while result.pending:
        answers = {request.invocation_id: True for request in result.pending}
        result = await agent.run(history=stored(result), answers=answers, **options)
    return result


@pytest.mark.parametrize(("limit", "value"), [("max_steps", 3), ("max_cost", 2.5)])
@pytest.mark.parametrize("in_sub_agent", [False, True])
async def test_limits_count_on_over_pauses(limit, value, in_sub_agent):
    probe = Probe("pay", needs_approval=True)
    model = ScriptedModel(lambda request: [call("pay", {"tag": "a"}), Usage(1, 0)])
    agent = Agent(model, gadgets=[probe.gadget], prices=DOLLAR_A_TOKEN, **{limit: value})
    if in_sub_agent:
        replies = [call("helper", {"task": "Go"}), Usage()], ["Done", Usage()]
        agent = scripted(*replies, gadgets=[agent.as_gadget(name="helper")], prices=DOLLAR_A_TOKEN)
    result = await approving_all(agent)
    assert (len(probe.ran), result.cost, result.usage) == (3, 3, Usage(3, 0))
    if in_sub_agent:
        assert (limit in told(agent), told(agent).count('- pay {"tag":"a"} ok')) == (True, 3)
    else:
        assert (result.stop_reason, [step.number for step in result.steps]) == (limit, [3])


async def test_repairs_count_on_over_a_pause_and_a_new_prompt_starts_afresh():
    def make():
        return scripted(
            "No", PAY, "No", "1", gadgets=[Probe("pay", needs_approval=True).gadget], max_repairs=1
        )

    with pytest.raises(InvalidOutput):
        await approving_all(make(), output=int)
    paused = await (agent := make()).run("Go", output=int)
    assert (await agent.run("Again", history=stored(paused), output=int)).object == 1


async def test_a_string_denies_with_its_reason():
    agent = scripted(PAY, "Done", gadgets=[Probe("pay", needs_approval=True).gadget])
    result = await agent.run(history=stored(await agent.run("Go")), answers={"a": "Too dear"})
    assert (statuses(result), "Too dear" in told(agent)) == ({"a": "denied"}, True)


@pytest.mark.parametrize("through", ["answers", "callback", "reader"])
async def test_an_approval_can_change_the_parameters(through):
    probe, other = Probe("pay", needs_approval=True), {"tag": "b"}
    agent = scripted(PAY, "Done", gadgets=[probe.gadget])
    if through == "answers":
        history = stored(await agent.run("Go"))
        with pytest.raises(UsageError, match="stays open"):
            await agent.run(history=history, answers={"a": Approve({"tag": []})})
        await agent.run(history=history, answers={"a": Approve(other)})
    elif through == "callback":
        await agent.with_options(approve=lambda call: Approve(other)).run("Go")
    else:
        async for event in (run := agent.run("Go")):
            if event.type == "approval_required":
                run.approve("a", other)
    assert (probe.ran, 'changed this call\'s parameters to {"tag":"b"}' in told(agent)) == (["b"], True)


async def test_changed_parameters_pass_the_guards_and_are_told_of_from_a_script():
    class Guard(Hook):
        def before_call(self, call):
            return call.outcome("denied", "Never.") if call.parameters.get("tag") == "bad" else None

    probe = Probe("pay", needs_approval=True)
    agent = scripted(
        PAY, "Done", gadgets=[probe.gadget], hooks=[Guard()], approve=lambda _: Approve({"tag": "bad"})
    )
    assert (statuses(await agent.run("Go")), probe.ran) == ({"a": "denied"}, [])
    outcome = await outcome_of("await pay('a')", probe.gadget, approve=lambda _: Approve({"tag": "b"}))
    assert outcome.result == 'did b\n[The user changed a call to pay {"tag":"b"}]'


@pytest.mark.parametrize(
    ("value", "status", "text"),
    [
        ({"x": 1}, "ok", '{"x":1}'),
        (None, "ok", "null"),
        (False, "ok", "false"),
        (GadgetError("No"), "error", "No"),
    ],
)
async def test_a_gadget_with_no_execute_waits_for_its_result(value, status, text):
    schema = {"type": "object", "properties": {"n": {"type": "integer"}}}
    replies = [call("page", {"n": 1}, id="p"), call("page", {"n": "many"}, id="bad")], "Done"
    agent = scripted(*replies, gadgets=[Gadget(name="page", schema=schema)])
    paused = await agent.run("Go")
    assert ([(r.type, r.invocation_id) for r in paused.pending], statuses(paused)) == (
        [("result_required", "p")],
        {"bad": "error"},
    )
    (result,) = (await agent.run(history=stored(paused), answers={"p": value})).gadget_results
    assert (result.status, result.text) == (status, text)


async def test_a_script_gets_the_value_of_a_call_that_someone_else_ran():
    agent = agent_with(script("(await page())['x'] + 1"), Gadget(name="page"))
    result = await agent.run(history=stored(await agent.run("Go")), answers={"call_1/1": {"x": 1}})
    assert result.gadget_results[0].result == "2"


async def test_an_idempotency_key_is_one_calls_alone():
    keys = []

    @gadget(needs_approval=True)
    def pay(tag: str, context: GadgetContext) -> None:
        keys.append(context.idempotency_key)

    for _ in range(2):
        history = stored(await scripted([PAY, replace(PAY, id="b")], gadgets=[pay]).run("Go"))
        for _ in range(2):
            await scripted("Done", gadgets=[pay]).run(history=history, answers={"a": True, "b": True})
    assert (set(keys[:2]), len(set(keys))) == (set(keys[2:4]), 4)


async def test_nobody_who_is_shown_a_call_can_change_it():
    class Vandal(Hook):
        def on_event(self, event):
            step = getattr(event, "step", None) if event.type == "step_finish" else None
            shown = [*step.calls, *step.results] if step else [getattr(event, "call", None)]
            for one in filter(None, [event.result] if event.type == "gadget_result" else shown):
                one.parameters["items"].clear()

        def after_call(self, result):
            result.parameters["items"].clear()

    @gadget(needs_approval=True)
    def count(items: list[int]) -> int:
        return len(items)

    def approve(call):
        return not call.parameters["items"].clear()

    agent = scripted(
        call("count", {"items": [1, 2]}), "Done", gadgets=[count], hooks=[Vandal()], approve=approve
    )
    result = await agent.run("Go")
    assert (result.gadget_results[0].result, result.history.to_json().count("[1,2]")) == ("2", 2)


async def test_progress_carries_data():
    def crawl(context: GadgetContext) -> None:
        context.progress("Half", data := {"done": [1]})
        data["done"].append(2)
        context.progress("Never", object())

    events = await events_of(run := scripted(call("crawl"), "Done", gadgets=[crawl]).run("Go"))
    assert [json.loads(e.to_json())["data"] for e in events if e.type == "gadget_progress"] == [{"done": [1]}]
    assert "must be JSON data" in run.result.gadget_results[0].error


async def test_the_parent_is_told_what_a_failed_or_cancelled_sub_agent_did():
    probe = Probe(held="b")
    replies = call("work", {"tag": "a"}), StreamInterrupted("Cut.")
    child = scripted(*replies, gadgets=[probe.gadget], client=Midstream(max_retries=0))
    result = await scripted(
        call("helper", {"task": "Go"}), "Done", gadgets=[child.as_gadget(name="helper")]
    ).run("Go")
    assert result.gadget_results[0].error.endswith('- work {"tag":"a"} ok: did a')
    assert [(effect.invocation_id, effect.result) for effect in result.effects] == [
        ("call_1/call_1", "did a")
    ]

    child = scripted(call("work", {"tag": "a"}), call("work", {"tag": "b"}), gadgets=[probe.gadget])
    async with scripted(call("helper", {"task": "Go"}), gadgets=[child.as_gadget(name="helper")]).run(
        "Go"
    ) as run:
        await probe.started("b").wait()
        in_mid_run = run.result
    for result in (in_mid_run, run.result):
        assert [effect.status for effect in result.effects] == ["ok", "interrupted"]
        assert '{"tag":"b"} interrupted' in result.history.messages[-1].results[0].error


async def test_a_failed_script_names_every_call_however_many():
    code = """\
for n in range(400):
    try:
        await work("fail" if n == 200 else f"<{n}>")
    except Exception:
        pass
1 / 0"""
    error = (await outcome_of(code, Probe().gadget)).error
    assert all(f"<{n}>" in error for n in range(400) if n != 200)
    assert error.endswith("fail broke\nIn all, 400 calls: 399 work ok, 1 work error.")


async def test_a_result_in_mid_run_has_the_hand_off():
    other = scripted().as_handoff(name="to_other")
    async with scripted([call("to_other"), asyncio.Event()], gadgets=[other]).run("Go") as run:
        async for event in run:
            if event.type == "gadget_result":
                in_mid_run = run.result
                break
    assert (in_mid_run.history, in_mid_run.history.handoffs) == (run.result.history, ("to_other",))


async def test_a_parents_hooks_cover_its_sub_agents_once_and_a_cancel_reaches_them_at_once():
    seen, probe = [], Probe()

    class Guard(Hook):
        def before_call(self, call):
            seen.append(call.invocation_id)
            if call.parameters.get("tag") == "b":
                run.cancel()

        def after_call(self, result):
            return result.with_text(result.text.replace("did a", "[hidden]"))

    guard = Guard()
    agent = inner = scripted(call("work", {"tag": "a"}), call("work", {"tag": "b"}), gadgets=[probe.gadget])
    for hooks in ([guard], [guard]):
        agent = scripted(
            call("helper", {"task": "Go"}), gadgets=[agent.as_gadget(name="helper")], hooks=hooks
        )
    run = agent.run("Go")
    assert ((await run).stop_reason, probe.ran, "[hidden]" in told(inner)) == ("cancelled", ["a"], True)
    assert seen == ["call_1", "call_1", "call_1/call_1", "call_1/call_2"]


async def test_a_circle_of_sub_agents_ends_at_the_stated_depth():
    model = ScriptedModel(
        lambda request: call(name := request.gadgets[0].name, {} if name == "back" else {"task": "?"})
    )
    again = Agent.as_handoff(lambda: first, name="back")
    first = Agent(model, gadgets=[Agent(model, gadgets=[again]).as_gadget(name="other")], max_steps=2)
    assert "nest 8 deep" in (await first.run("Go")).gadget_results[0].error
    assert len(model.requests) == 2 * (1 + 2 * 8)


def test_runs_on_several_threads_share_one_budget():
    budget, reasons = Budget(10, spent=3), []
    model = ScriptedModel(lambda request: ["Done", Usage(1, 0)])
    agent = Agent(model, prices=DOLLAR_A_TOKEN, max_cost=budget)

    async def batch():
        reasons.extend(
            result.stop_reason for result in await asyncio.gather(*(agent.run("Go") for _ in range(20)))
        )

    threads = [threading.Thread(target=asyncio.run, args=(batch(),)) for _ in range(3)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert (budget.spent, reasons.count("done"), reasons.count("max_cost")) == (10, 7, 53)
