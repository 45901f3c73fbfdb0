"""Each user's context, fall-back, steering, hand-offs and the tools for testing."""

import asyncio
import threading

import pytest
from support.runs import (
    Probe,
    assert_continuable,
    call,
    events_of,
    scripted,
    shown_text,
    statuses,
    told,
    types,
)
from support.server import MODELS, Call, Drop, HttpError, Server, Tokens, block

from midstream import (
    Agent,
    AuthenticationError,
    BadRequestError,
    GadgetContext,
    History,
    Hook,
    InvalidOutput,
    Midstream,
    OverloadedError,
    Prices,
    QuotaError,
    Usage,
    UsageError,
    gadget,
)
from midstream.testing import ScriptedModel, override

WORK, PAY = call("work", {"tag": "a"}), call("pay", {"tag": "p"}, id="p")


async def test_the_prompt_and_the_gadgets_follow_deps_at_each_step():
    def log_in(context: GadgetContext[dict]) -> None:
        context.deps["name"] = "Sam"

    async def prompt(deps):
        return f"You serve {deps['name'] or 'a guest'}."

    probe = Probe(enabled=lambda deps: deps["name"])
    agent = scripted(
        [WORK, call("log_in")],
        WORK,
        "Done",
        gadgets=[log_in, probe.gadget],
        system_prompt=prompt,
        native=True,
    )
    result = await agent.run("Go", deps={"name": None})
    seen = [(request.system, len(request.gadgets)) for request in agent.model.requests[:2]]
    assert seen == [("You serve a guest.", 1), ("You serve Sam.", 2)]
    assert [outcome.status for outcome in result.gadget_results] == ["error", "ok", "ok"]


async def test_an_approved_call_does_not_run_once_its_gadget_is_disabled():
    probe = Probe("pay", needs_approval=True, enabled=lambda deps: deps)
    agent = scripted(PAY, "Done", gadgets=[probe.gadget])
    paused = await agent.run("Go", deps=True)
    result = await agent.run(history=paused.history, answers={"p": True}, deps=False)
    assert (statuses(result), probe.ran) == ({"p": "error"}, [])


async def test_hooks_predicates_and_callbacks_get_deps_by_name():
    seen = []

    class Audit(Hook):
        def before_call(self, call, deps):
            seen.append(("hook", deps))

    probe = Probe("pay", needs_approval=lambda parameters, deps: not seen.append(("rule", deps)))
    approve = lambda call, *, deps: not seen.append(("approve", deps))  # noqa: E731
    await scripted(PAY, "Done", gadgets=[probe.gadget], hooks=[Audit()], approve=approve).run("Go", deps=7)
    assert seen == [("hook", 7), ("rule", 7), ("approve", 7)]


def test_forgetting_deps_gets_a_warning_that_names_the_gadget():
    def orders(context: GadgetContext[dict]) -> None: ...

    with pytest.warns(UserWarning, match="orders") as caught:
        scripted(gadgets=[orders]).run("Go")
    assert caught[0].filename == __file__


async def test_so_does_forgetting_them_for_the_agent_of_a_hand_off():
    def orders(context: GadgetContext[dict]) -> None: ...

    handoff = scripted("Here.", gadgets=[orders]).as_handoff(name="to_shop")
    with pytest.warns(UserWarning, match="orders"):
        await scripted(call("to_shop"), gadgets=[handoff]).run("Go")


async def test_a_prompt_callable_that_raises_leaves_a_usable_history():
    run = scripted(system_prompt=lambda deps: deps.name).run("Go")
    with pytest.raises(AttributeError):
        await run
    assert (await scripted("Hi").run(history=run.result.history)).text == "Hi"


async def test_a_fall_back_goes_on_from_the_calls_that_ran_at_its_own_price():
    probe = Probe()
    script = [
        [Call("work", {"tag": "a"}), Tokens(input=1_000_000, output=0)],
        ["Half an ans", Drop()],
        ["Done", Tokens(input=1_000, output=0)],
    ]
    with Server(script) as server:
        client = Midstream(base_url=server.url, max_retries=0)
        options = {"prices": Prices(100, 0), "provider_options": {"top_k": 3}, "gadgets": [probe.gadget]}
        run = Agent(MODELS["anthropic"], client=client, fallbacks=[MODELS["chat"]], **options).run("Go")
        events = await events_of(run)
    assert [(request.wire, "top_k" in request.body) for request in server.requests[1:]] == [
        ("anthropic", True),
        ("chat", False),
    ]
    assert (shown_text(events), probe.ran, server.requests[2].results) == ("Done", ["a"], ["did a"])
    assert [event.model for event in events if event.type == "retry"] == ["gpt-4o"]
    assert run.result.cost == pytest.approx(100.0025, abs=0.002)


@pytest.mark.parametrize(
    "error", [AuthenticationError("No."), QuotaError("No."), OverloadedError("No.", retry_after=0)]
)
async def test_fall_backs_are_tried_in_order_and_then_kept(error):
    second, third = ScriptedModel(lambda request: error), ScriptedModel([WORK, "Done"])
    agent = Agent(ScriptedModel(lambda request: error), fallbacks=[second, third], gadgets=[Probe().gadget])
    assert (await agent.run("Go")).text == "Done"
    assert len(agent.model.requests) == len(second.requests) == (4 if error.retryable else 1)


async def test_a_bad_request_does_not_fall_back_and_a_misspelt_fall_back_is_found_at_once():
    with pytest.raises(BadRequestError):
        await scripted(BadRequestError("No."), fallbacks=[ScriptedModel(["Hi"])]).run("Go")
    with pytest.raises(UsageError, match="sonet"):
        await scripted("Hi", fallbacks=["sonet"]).run("Go")
    with Server([HttpError(401)] * 2) as server, pytest.raises(AuthenticationError):
        await Agent("haiku", fallbacks=["flash"], client=Midstream(base_url=server.url)).run("Go")


async def test_a_model_with_no_key_is_passed_over():
    assert (await Agent("haiku", fallbacks=[ScriptedModel(["Hi"])]).run("Go")).text == "Hi"


async def test_a_sent_message_reaches_the_next_request_and_is_stored():
    @gadget
    def work(tag: str) -> None:
        assert threading.current_thread() is not threading.main_thread()
        run.send("In French.")

    agent = scripted(["One. ", WORK], "Deux.", gadgets=[work])
    run = agent.run("Go")
    events = await events_of(run)
    assert told(agent).endswith("In French.")
    assert [(e.type, e.text) for e in events if e.type in ("text", "user_message")] == [
        ("text", "One. "),
        ("user_message", "In French."),
        ("text", "Deux."),
    ]
    assert [event.step for event in events if event.type == "text"] == [1, 2]
    assert run.result.new_messages == list(run.result.history.messages)
    with pytest.raises(UsageError, match="has ended"):
        run.send("Too late")


@pytest.mark.parametrize("moment", ["text", "step_finish"])
async def test_a_run_that_would_have_ended_answers_a_sent_message(moment):
    run, unsent = scripted("First.", "Second.").run("Go"), ["And?"]
    async for event in run:
        if event.type == moment and unsent:
            run.send(unsent.pop())
    assert [message.text for message in run.result.history.messages] == ["Go", "First.", "And?", "Second."]


@pytest.mark.parametrize("ending", ["max_steps", "cancelled", "paused"])
async def test_a_message_that_cannot_be_answered_now_is_kept_for_later(ending):
    probe = Probe("pay", needs_approval=ending == "paused")
    agent = scripted(PAY, "Done", gadgets=[probe.gadget], max_steps=2 if ending == "paused" else 1)
    run = agent.run("Go")
    async for event in run:
        if event.type == "gadget_call":
            run.send("Hurry.")
            if ending == "cancelled":
                run.cancel()
    assert run.result.stop_reason == ending
    history = History.from_json(run.result.history.to_json())
    result = await agent.run(history=history, answers={"p": True} if ending == "paused" else None)
    assert (told(agent).count("Hurry."), result.text) == (1, "Done")
    assert run.result.new_messages + result.new_messages == list(result.history.messages)


async def test_the_new_messages_of_a_pause_and_its_resumption_make_a_history():
    gadgets = [Probe().gadget, Probe("pay", needs_approval=True).gadget]
    agent = scripted([PAY, WORK], "Done", "Again", gadgets=gadgets, native=True)
    paused = await agent.run("Go")
    resumed = await agent.run(history=paused.history, answers={"p": True})
    stored = History.from_json(History((*paused.new_messages, *resumed.new_messages)).to_json())
    await agent.run("More", history=stored)
    assert agent.model.requests[-1].messages[:-1] == resumed.history.messages


def desk(triage_replies, billing_replies, **options):
    back = Agent.as_handoff(lambda: triage, name="to_triage")
    pay = Probe("pay", needs_approval=True)
    billing = scripted(*billing_replies, gadgets=[back, pay.gadget], system_prompt="Billing.", native=True)
    triage = scripted(*triage_replies, gadgets=[billing.as_handoff(name="to_billing")], **options)
    return triage, billing, pay


async def test_a_hand_off_passes_the_conversation_and_the_history_remembers():
    triage, billing, pay = desk([call("to_billing"), "Triage again."], [PAY, "Paid.", call("to_triage")])
    run = triage.run("Refund me")
    assert [event.name for event in await events_of(run) if event.type == "handoff"] == ["to_billing"]
    assert (billing.model.requests[0].system, "Refund me" in told(billing)) == ("Billing.", True)

    paid = await triage.run(history=History.from_json(run.result.history.to_json()), answers={"p": True})
    assert (paid.text, pay.ran) == ("Paid.", ["p"])
    back = await triage.run("Something else", history=paid.history)
    assert (back.text, back.history.handoffs) == ("Triage again.", ())


async def test_the_first_agents_limits_hooks_and_check_hold_after_a_hand_off():
    class Count(Hook):
        requests = 0

        def before_request(self, request):
            self.requests += 1

    count = Count()
    circle, *_ = desk([call("to_billing")] * 9, [call("to_triage")] * 9, max_steps=7, hooks=[count])
    result = await circle.run("Go")
    assert (result.stop_reason, count.requests, result.history.handoffs) == ("max_steps", 7, ("to_billing",))
    assert_continuable(result.history)

    checked, *_ = desk([call("to_billing")], ["No."] * 3, check=lambda answer: False)
    with pytest.raises(InvalidOutput):
        await checked.run("Go")


async def test_a_hand_off_beside_a_pause_happens_once_the_step_is_over():
    other = scripted("Other here.")
    gadgets = [
        other.as_handoff(name="one"),
        other.as_handoff(name="two"),
        Probe("pay", needs_approval=True).gadget,
    ]
    agent = scripted([call("one", id="1"), call("two", id="2"), PAY], gadgets=gadgets)
    paused = await agent.run("Go")
    assert statuses(paused) == {"1": "ok", "2": "skipped"}
    assert (await agent.run(history=paused.history, answers={"p": True})).text == "Other here."


async def test_a_history_whose_agent_is_gone(caplog):
    triage, *_ = desk([call("to_billing")], ["Hello.", PAY])
    chat = (await triage.run("Go")).history
    paused = (await triage.run("Pay", history=chat)).history
    assert (await scripted("Only me.").run("Hi", history=chat)).text == "Only me."
    assert "'to_billing', which is gone" in caplog.text
    with pytest.raises(UsageError, match="'pay'") as raised:
        await scripted().run(history=paused, answers={"p": True})
    assert raised.value.result.history == paused


def test_override_answers_for_every_agent():
    child = Agent("opus", fallbacks=["flash"])
    parent = Agent("haiku", gadgets=[child.as_gadget(name="child")], max_cost=1)
    with override(ScriptedModel([call("child", {"task": "Look"}), "Found", "Done"])):
        result = parent.run("Go").wait()
    assert (result.gadget_results[0].result, result.text) == ("Found", "Done")
    with pytest.raises(AuthenticationError):
        parent.run("Go").wait()


async def test_a_stored_conversation_is_replayed():
    blocks = block("work:a", {"tag": "fail"}) + block("work:b:a", {"tag": "b"})
    first = await scripted(["Hm. ", WORK], blocks, "Done", gadgets=[Probe().gadget]).run("Go")
    probe = Probe()
    again = await Agent(ScriptedModel.from_history(first.history), gadgets=[probe.gadget]).run("Go")
    assert (again.tool_calls, statuses(again), again.text) == (first.tool_calls, statuses(first), "Done")
    assert probe.ran == ["a", "fail"]


async def test_a_typed_sub_agent_gives_its_validated_object():
    child = scripted("Many", "[1, 2]").as_gadget(name="count", output=list[int])
    result = await scripted(call("count", {"task": "Count"}), "Done", gadgets=[child]).run("Go")
    assert result.gadget_results[0].result == "[1,2]"


async def test_a_fan_out_passes_the_budget_by_one_request_at_most():
    prices = Prices(input=1, output=1)
    child = Agent(ScriptedModel(lambda request: ["Found", Usage(150_000, 0)]), prices=prices)
    fan_out = [*[call("child", {"task": "Look"})] * 20, Usage(1, 1)]
    parent = scripted(fan_out, gadgets=[child.as_gadget(name="child")], prices=prices, max_cost=0.20)
    result = await parent.run("Go")
    assert (result.stop_reason, round(result.cost, 2)) == ("max_cost", 0.30)
    assert_continuable(result.history)


async def test_an_ample_budget_lets_sub_agents_overlap():
    all_there = asyncio.Event()

    def reply(request):
        if len(child.model.requests) == 20:
            all_there.set()
        return [all_there, "Found", Usage(10, 10)]

    child = Agent(ScriptedModel(reply), prices=Prices(1, 1))
    replies = [*[call("child", {"task": "Look"})] * 20, Usage(1, 1)], ["Done", Usage(1, 1)]
    parent = scripted(*replies, gadgets=[child.as_gadget(name="child")], prices=Prices(1, 1), max_cost=10)
    assert types(await events_of(parent.run("Go")), "gadget_result") == ["gadget_result"] * 20


async def test_sub_agents_pause_at_any_depth_and_resume_one_answer_at_a_time():
    work, pay = Probe(), Probe("pay", needs_approval=True)
    inner = scripted(
        [WORK, PAY, call("pay", {"tag": "q"}, id="q")], "Paid", gadgets=[work.gadget, pay.gadget]
    )
    middle = scripted(
        call("inner", {"task": "Pay"}, id="i"), "All paid", gadgets=[inner.as_gadget(name="inner")]
    )
    agent = scripted(
        call("middle", {"task": "Pay"}, id="m"), "Done", gadgets=[middle.as_gadget(name="middle")]
    )
    result = await agent.run("Go")
    for waiting, answer in [(["m/i/p", "m/i/q"], True), (["m/i/q"], False)]:
        assert [request.invocation_id for request in result.pending] == waiting
        result = await agent.run(
            history=History.from_json(result.history.to_json()), answers={waiting[0]: answer}
        )
    assert (result.text, result.gadget_results[0].result, work.ran, pay.ran) == (
        "Done",
        "All paid",
        ["a"],
        ["p"],
    )


async def test_a_new_prompt_turns_a_paused_sub_agent_down():
    pay = Probe("pay", needs_approval=True)
    child = scripted(PAY, gadgets=[pay.gadget]).as_gadget(name="child")
    agent = scripted(call("child", {"task": "Pay"}, id="c"), "Fine", gadgets=[child])
    result = await agent.run("Forget it", history=(await agent.run("Go")).history)
    assert (statuses(result), pay.ran) == ({"c": "denied"}, [])


async def test_a_sub_agent_inside_another_gadget_cannot_pause():
    child = scripted(PAY, gadgets=[Probe("pay", needs_approval=True).gadget]).as_gadget()

    async def wrapper(context: GadgetContext) -> str:
        return await child("Pay", context)

    result = await scripted(call("wrapper"), "Done", gadgets=[wrapper]).run("Go")
    assert "needs an approve" in result.gadget_results[0].error
