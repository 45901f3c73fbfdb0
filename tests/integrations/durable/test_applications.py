"""Documents, deps, checks, fall-back, several agents and summaries, over pauses and lost workers."""

import pytest
from integrations.durable.agents import (
    call,
    double,
    durable,
    first,
    follow,
    mortal,
    only,
    refund,
    run_to_end,
    same_as_local,
    script,
    stuck_once,
)
from pydantic import BaseModel
from support.runs import assert_continuable, shown_text

from midstream import (
    Agent,
    AuthenticationError,
    Citation,
    Document,
    GadgetContext,
    Hook,
    HostedCall,
    Image,
    InvalidOutput,
    Prices,
    Usage,
    gadget,
)
from midstream.gadgets import AskUser
from midstream.testing import ScriptedModel

pytestmark = [pytest.mark.real, pytest.mark.timeout(240)]

PDF = Document.from_bytes(b"%PDF-1.4 an invoice", "invoice.pdf")
PICTURE = Image.from_bytes(b"\x89PNG a chart")
DOLLAR = Usage(1_000_000, 0)
PRICES = {"scripted": Prices(1, 1)}


class Finding(BaseModel):
    total: int


async def test_media_and_citations_outlast_a_pause(client):
    source, search = Citation("https://example.com/a", "A"), HostedCall("web_search", {"query": "a"})

    def make():
        chart = gadget(lambda: ["A chart.", PICTURE, PDF], name="chart")
        calls = [call("chart"), call("refund", {"n": 1})]
        return Agent(script([search, "Found.", source, *calls], "Done."), gadgets=[chart, refund])

    events = await same_as_local(client, make, ["Read this.", PDF])
    result = events[-1].result
    assert result.new_messages[0].parts[1] == PDF
    assert only(events, "gadget_result")[0].result.attachments == (PICTURE, PDF)
    assert (only(events, "hosted_call", "citation"), result.citations) == ([search, source], [source])
    assert [(event.content, event.step) for event in only(events, "text")] == [("Found.", 1), ("Done.", 2)]


async def test_deps_reach_prompts_gadgets_hooks_and_checks_in_every_turn(client):
    class Signing(Hook):
        def after_call(self, result, deps):
            return result.with_text(f"{result.text} for {deps['user']}")

    def check(answer, deps):
        if answer.total > deps["most"]:
            raise InvalidOutput("Too much.")

    model = script(call("refund", {"n": 1}), '{"total": 9}', '{"total": 2}')
    plain = Agent(
        model,
        gadgets=[refund, gadget(double, enabled=lambda deps: deps["user"] == "staff")],
        system_prompt=lambda deps: f"You serve {deps['user']}.",
        hooks=[Signing()],
        check=check,
    )
    agent = durable(plain, output=Finding)
    async with agent.worker(client):
        events = await follow(await agent.start(client, "Go.", deps={"user": "Ito", "most": 5}))
    result = events[-1].result
    assert (result.object, result.gadget_results[0].text) == (Finding(total=2), "2 for Ito")
    assert all(r.system.startswith("You serve Ito.") and len(r.gadgets) == 1 for r in model.requests)
    assert [event.discarded for event in only(events, "retry")] == [len('{"total": 9}')]
    assert [m.by_library for m in result.new_messages if m.role == "user"] == [False, True]


async def test_an_answer_that_was_being_checked_is_withdrawn_when_its_worker_is_lost(client):
    stuck, starts = stuck_once("check")
    agent = durable(Agent(script("Unchecked.", "Checked."), check=lambda answer, deps: stuck.execute()))
    async with mortal(agent, client):
        run = await agent.start(client, "Go.")
        await starts.get()
    async with agent.worker(client):
        events = await follow(run)
    assert shown_text(events) == "Checked."
    assert [message.text for message in events[-1].result.history.messages] == ["Go.", "Checked."]


async def test_an_answer_that_was_being_checked_does_not_stand_if_the_run_is_terminated(client):
    stuck, starts = stuck_once("check")
    agent = durable(Agent(script("Unchecked."), check=lambda answer, deps: stuck.execute()))
    async with mortal(agent, client):
        run = await agent.start(client, "Go.")
        await starts.get()
    await client.get_workflow_handle(run.id).terminate()
    events = await follow(run)
    assert (shown_text(events), [m.text for m in events[-1].result.history.messages]) == ("", ["Go."])


async def test_words_after_a_replys_last_call_stand_when_its_worker_is_lost(client):
    slow, starts = stuck_once("slow", eager=False)
    agent = durable(Agent(script([call("slow"), "Kept. "], "Done."), gadgets=[slow]))
    async with mortal(agent, client):
        run = await agent.start(client, "Go.")
        await starts.get()
    async with agent.worker(client):
        events = await follow(run)
    assert shown_text(events) == "".join(step.text for step in events[-1].result.steps) == "Kept. Done."


async def test_a_fall_back_is_named_in_the_retry(client):
    def make():
        spare = script([call("double", {"n": 1}), DOLLAR], ["Done.", DOLLAR])
        refusing = script([AuthenticationError("No.")])
        return Agent(refusing, fallbacks=[spare], gadgets=[double], prices=PRICES)

    events = await same_as_local(client, make)
    assert ([event.model for event in only(events, "retry")], events[-1].result.cost) == (["scripted"], 2)


async def test_a_fall_back_outlasts_a_lost_worker_but_not_a_pause(client):
    slow, starts = stuck_once("slow")
    usual, spare = (
        script([AuthenticationError("No.")], "Back."),
        script(call("slow"), call("refund", {"n": 1})),
    )
    agent = durable(Agent(usual, fallbacks=[spare], gadgets=[slow, refund]))
    async with mortal(agent, client):
        run = await agent.start(client, "Go.")
        await starts.get()
    async with agent.worker(client):
        result = (await follow(run))[-1].result
    assert (result.text, len(usual.requests), len(spare.requests)) == ("Back.", 2, 2)


def researcher(**options):
    replies = [[call("refund", {"n": 1}), DOLLAR], [call("AskUser", {"question": "Why?"}), DOLLAR]]
    inner = Agent(script(*replies, ['{"total": 2}', DOLLAR]), gadgets=[refund, AskUser], prices=PRICES)
    model = script([call("research", {"task": "Look."}, id="r"), DOLLAR], ["Done.", DOLLAR])
    research = inner.as_gadget(name="research", output=Finding)
    return Agent(model, gadgets=[research], prices=PRICES, **options)


async def test_a_typed_sub_agent_pauses_twice_in_one_step(client):
    events = await same_as_local(client, researcher)
    requests = only(events, "approval_required", "human_input_required")
    assert [request.invocation_id.partition("/")[0] for request in requests] == ["r", "r"]
    assert (events[-1].result.gadget_results[0].text, events[-1].result.cost) == ('{"total":2}', 5)
    inner = [event.event for event in only(events, "gadget_progress")]
    assert [event.result.text for event in only(inner, "gadget_result")] == ["2", "Because."]


async def test_a_sub_agent_spends_from_the_one_budget_across_turns(client):
    result = (await same_as_local(client, lambda: researcher(max_cost=2.5)))[-1].result
    assert (result.stop_reason, result.cost) == ("max_cost", 3)


async def test_a_sub_agent_goes_on_from_its_own_steps_when_its_worker_is_lost(client):
    pay, starts = stuck_once("pay", needs_approval=True)
    model = script([call("double", {"n": 1}), DOLLAR], [call("pay"), DOLLAR], ["Perhaps paid.", DOLLAR])
    inner = Agent(model, gadgets=[double, pay]).as_gadget(name="clerk")
    agent = durable(Agent(script(call("clerk", {"task": "Pay."}, id="c"), "Done."), gadgets=[inner]))
    async with mortal(agent, client):
        run = await agent.start(client, "Go.")
        await run.approve((await first(run, "approval_required")).invocation_id)
        await starts.get()
    async with agent.worker(client):
        result = await run.result()
    (told,) = result.gadget_results
    assert told.result.startswith("Perhaps paid.")
    assert "pay {} interrupted" in told.result
    assert [(r.gadget_name, r.status) for r in result.effects] == [("double", "ok"), ("pay", "interrupted")]
    doubled, paid = (r.text for message in model.requests[-1].messages for r in message.results)
    assert (doubled, "unknown" in paid, len(model.requests), starts.empty()) == ("2", True, 3, True)
    assert result.usage.input_tokens >= 3 * DOLLAR.input_tokens


async def test_a_question_that_first_needs_approval_is_asked_after_it(client):
    def make():
        asking = AskUser.with_options(needs_approval=True)
        return Agent(script(call("AskUser", {"question": "Why?"}), "Done."), gadgets=[asking])

    assert (await same_as_local(client, make))[-1].result.gadget_results[0].text == "Because."


async def test_hand_offs_there_and_back_outlast_a_pause(client):
    def make():
        back = Agent.as_handoff(lambda: desk, name="back")
        billing = Agent(script(call("refund", {"n": 1}), call("back")), gadgets=[refund, back])
        desk = Agent(script(call("billing"), "Done."), gadgets=[billing.as_handoff(name="billing")])
        return desk

    events = await same_as_local(client, make)
    assert [event.name for event in only(events, "handoff")] == ["billing", "back"]


async def test_a_hand_off_and_the_next_agents_idempotence_outlast_lost_workers(client):
    (slow, slow_starts), (pay, pay_starts) = stuck_once("slow"), stuck_once("work", idempotent=True)
    billing = Agent(script(call("work"), "From billing."), gadgets=[pay])
    gadgets = [slow, gadget(double, name="work"), billing.as_handoff(name="billing")]
    agent = durable(Agent(script([call("billing"), call("slow")]), gadgets=gadgets))
    run = await agent.start(client, "Go.")
    for starts in (slow_starts, pay_starts):
        async with mortal(agent, client):
            await starts.get()
    async with agent.worker(client):
        events = await follow(run)
    result = events[-1].result
    assert [outcome.status for outcome in result.gadget_results] == ["ok", "interrupted", "ok"]
    assert (result.text, result.history.handoffs) == ("From billing.", ("billing",))
    assert len(only(events, "handoff")) == 1


async def test_closing_words_outlast_a_worker_that_is_lost_in_their_step(client):
    def wrap_up(context: GadgetContext) -> None:
        context.finish("That is all.")

    slow, starts = stuck_once("slow", exclusive=True)
    agent = durable(Agent(script([call("wrap_up"), call("slow")]), gadgets=[wrap_up, slow]))
    async with mortal(agent, client):
        run = await agent.start(client, "Go.")
        await starts.get()
    async with agent.worker(client):
        assert (await run.result()).text == "That is all."


async def test_new_messages_are_whole_however_often_the_history_is_summarised(client):
    page = gadget(lambda: "x" * 1_500, name="page")
    pages = [
        [f"Page {n} says {'y' * 900}", call("refund", {"n": n}) if n % 5 == 4 else call("page")]
        for n in range(14)
    ]
    model, summariser = script("Hello.", *pages, "Done."), ScriptedModel(lambda _: ["In short.", DOLLAR])
    plain = Agent(model, gadgets=[page, refund], context_window=6_000, summarize=summariser)
    agent, earlier = durable(plain), await plain.run("Hi.")
    async with agent.worker(client):
        events = await follow(await agent.start(client, "Read.", history=earlier.history))
    result = events[-1].result
    assert len(only(events, "compaction")) >= len(summariser.requests) > 1
    assert result.usage.input_tokens >= len(summariser.requests) * DOLLAR.input_tokens
    assert [m.by_library for m in result.history.messages if "In short." in m.text] == [True]
    assert [m.text[:7] for m in result.new_messages if m.text] == [
        "Read.",
        *(p[0][:7] for p in pages),
        "Done.",
    ]
    assert [r for message in result.new_messages for r in message.results] == result.gadget_results
    assert_continuable(result.history)


@pytest.mark.parametrize("prompt", [None, "Never mind."])
async def test_new_messages_complete_a_history_that_paused_elsewhere(client, prompt):
    model = script([call("double", {"n": 1}), call("refund", {"n": 2}, id="a")], "Done.")
    plain = Agent(model, gadgets=[double, refund])
    paused = plain.run("Refund.")
    async for event in paused:
        if event.type == "approval_required":
            paused.send("Quickly.")
    agent = durable(plain)
    async with agent.worker(client):
        result = (await follow(await agent.start(client, prompt, history=paused.result.history)))[-1].result
    assert result.new_messages == list(result.history.messages[2:])
    assert [m.text for m in result.new_messages] == ["", "Quickly.", *filter(None, [prompt]), "Done."]


async def test_a_prompt_function_that_raises_leaves_a_history_to_continue(client):
    agent = durable(Agent(script(), system_prompt=lambda deps: deps["user"]))
    with pytest.raises(Exception, match="KeyError") as raised:
        await run_to_end(client, agent, deps={})
    assert [message.text for message in raised.value.result.history.messages] == ["Go."]
