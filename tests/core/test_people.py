"""Questions, approvals, pausing and resuming."""

import asyncio
import os
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.runs import Probe, assert_continuable, call, events_of, scripted, settle, statuses, told, types
from support.server import MODELS, Call, Server, block

from midstream import (
    Agent,
    GadgetContext,
    History,
    IncompleteRun,
    Midstream,
    Stop,
    StreamInterrupted,
    UsageError,
    gadget,
)
from midstream.gadgets import AskUser

ASK = call("AskUser", {"question": "Colour?"}, id="q")
PAY = call("pay", {"tag": "a"}, id="a")


async def interview(context: GadgetContext, question: str = "Name?") -> str:
    return await context.ask_human(question)


async def test_a_question_is_answered_by_the_reader():
    run = scripted(ASK, "Done", gadgets=[AskUser]).run("Go")
    async for event in run:
        if event.type == "human_input_required":
            assert (event.question, event.gadget_name) == ("Colour?", "AskUser")
            run.answer(event.invocation_id, "Red")
    assert run.result.gadget_results[0].result == "Red"


def test_a_sync_reader_answers_and_approves():
    run = scripted([ASK, PAY], "Done", gadgets=[AskUser, Probe("pay", needs_approval=True).gadget]).run("Go")
    for event in run:
        if event.type == "human_input_required":
            run.answer(event.invocation_id, "")
        elif event.type == "approval_required":
            run.approve(event.call.invocation_id)
    assert [result.result for result in run.result.gadget_results] == ["", "did a"]


async def test_a_blocking_handler_answers_while_other_calls_go_on():
    other_ran = threading.Event()

    def other() -> None:
        other_ran.set()

    agent = scripted([ASK, "text", call("other")], "Done", gadgets=[AskUser, other])
    result = await agent.ask_with("Go", on_human_input_required=lambda event: str(other_ran.wait(10)))
    assert result.gadget_results[0].result == "True"


async def test_with_several_open_each_answer_reaches_its_asker():
    both = asyncio.Barrier(2)

    async def ask_human(question):
        await both.wait()
        return question.upper()

    calls = [call("interview", {"question": question}) for question in ("one", "two")]
    run = scripted(calls, "Done", gadgets=[interview], ask_human=ask_human).run("Go")
    assert len(types(await events_of(run), "human_input_required")) == 2
    assert [result.result for result in run.result.gadget_results] == ["ONE", "TWO"]


async def test_a_sync_gadget_can_ask():
    def asks(context: GadgetContext) -> str:
        return context.ask_human_sync("Name?")

    result = await scripted(call("asks"), "Done", gadgets=[asks], ask_human=lambda question: "Ada").run("Go")
    assert result.gadget_results[0].result == "Ada"


async def test_waiting_for_a_person_does_not_count_against_a_timeout():
    async def slow_person(question):
        await asyncio.sleep(0.5)  # the passing of time is what is tested
        return "Ada"

    agent = scripted(
        call("interview"), "Done", gadgets=[gadget(interview, timeout=0.25)], ask_human=slow_person
    )
    assert (await agent.run("Go")).gadget_results[0].result == "Ada"


async def test_a_gadget_that_is_half_way_cannot_pause():
    result = await scripted(call("interview"), "Done", gadgets=[interview]).run("Go")
    assert result.stop_reason == "done"
    assert "Nobody is there" in result.gadget_results[0].error


@pytest.mark.parametrize(("answer", "status"), [(True, "ok"), (False, "denied"), ("Too dear", "denied")])
@pytest.mark.parametrize("through", ["callback", "handler"])
async def test_an_approval_is_given_or_denied(answer, status, through):
    probe = Probe("pay", needs_approval=True)
    agent = scripted(PAY, "Done", gadgets=[probe.gadget])
    if through == "callback":
        result = await agent.with_options(approve=lambda call: answer).run("Go")
    else:
        result = await agent.ask_with("Go", on_approval_required=lambda event: answer)
    assert (statuses(result), probe.ran) == ({"a": status}, ["a"] if answer is True else [])
    assert ("Too dear" in told(agent)) == (answer == "Too dear")


async def test_a_predicate_sees_the_parameters_as_they_will_be_used():
    @gadget(needs_approval=lambda parameters: parameters["amount"] > 100)
    def pay(amount: int = 500) -> int:
        return amount

    calls = [call("pay", parameters) for parameters in ({"amount": 5}, {"amount": "900"}, {})]
    result = await scripted(calls, "Done", gadgets=[pay], approve=lambda call: False).run("Go")
    assert list(statuses(result).values()) == ["ok", "denied", "denied"]


async def test_a_predicate_that_raises_lets_nothing_through():
    probe = Probe("pay", needs_approval=lambda parameters: parameters["missing"])
    result = await scripted(PAY, "Done", gadgets=[probe.gadget], approve=lambda call: True).run("Go")
    assert (statuses(result), probe.ran) == ({"a": "error"}, [])


@pytest.mark.parametrize("approve", [lambda call: 1 / 0, lambda call: 1])
async def test_a_callback_that_fails_lets_nothing_through(approve):
    probe = Probe("pay", needs_approval=True)
    run = scripted(PAY, "Done", gadgets=[probe.gadget], approve=approve).run("Go")
    with pytest.raises((ZeroDivisionError, UsageError)):
        await run
    assert (statuses(run.result), probe.ran) == ({"a": "interrupted"}, [])


async def test_changing_a_shown_call_does_not_change_what_runs():
    def approve(call):
        call.parameters["tag"] = "other"
        return True

    probe = Probe("pay", needs_approval=True)
    await scripted(PAY, "Done", gadgets=[probe.gadget], approve=approve).run("Go")
    assert probe.ran == ["a"]


async def test_a_wrong_answer_from_the_reader_is_refused_and_the_request_stays_open():
    run = scripted(PAY, "Done", gadgets=[Probe("pay", needs_approval=True).gadget]).run("Go")
    async for event in run:
        if event.type == "approval_required":
            with pytest.raises(UsageError, match="'nope'"):
                run.approve("nope")
            with pytest.raises(UsageError, match=r"Use run\.approve"):
                run.answer("a", "yes")
            run.approve("a")
            with pytest.raises(UsageError, match="once"):
                run.deny("a")
    assert statuses(run.result) == {"a": "ok"}


async def test_a_break_while_a_person_decides_interrupts_the_call():
    asked, never = asyncio.Event(), asyncio.Event()

    async def approve(call):
        asked.set()
        await never.wait()

    reply = [PAY, asked, StreamInterrupted("Broke.", retry_after=0)]
    agent = scripted(reply, "Done", gadgets=[Probe("pay", needs_approval=True).gadget], approve=approve)
    assert statuses(await agent.run("Go")) == {"a": "interrupted"}


@pytest.mark.parametrize("ending", [StreamInterrupted("Broke.", retry_after=0), Stop("length")])
async def test_an_approval_that_lapsed_while_the_reader_decided_can_be_given_and_runs_nothing(ending):
    asked, probe = asyncio.Event(), Probe("pay", needs_approval=True)
    run = scripted([PAY, asked, ending], "Done", gadgets=[probe.gadget]).run("Go")
    async for event in run:
        if event.type == "approval_required":
            asked.set()
            await settle()
            run.approve("a")
    assert (statuses(run.result), probe.ran) == ({"a": "interrupted"}, [])


async def test_a_late_answer_does_not_reach_the_gadgets_next_question():
    shown = asyncio.Event()

    async def impatient(context: GadgetContext) -> str:
        first = asyncio.ensure_future(context.ask_human("Name?"))
        await shown.wait()
        first.cancel()
        return await context.ask_human("Age?")

    run = scripted(call("impatient"), "Done", gadgets=[impatient]).run("Go")
    async for event in run:
        if event.type == "human_input_required":
            shown.set()
            await settle()
            run.answer(event.invocation_id, f"To {event.question}")
    assert run.result.gadget_results[0].result == "To Age?"


@pytest.fixture
async def paused():
    probe = Probe()
    gadgets = [probe.gadget, Probe("pay", log=probe.log, needs_approval=True).gadget, AskUser]
    reply = [
        PAY,
        ASK,
        "\n",
        block("work", {"tag": "after"}, "after", ["a"]),
        block("work", {"tag": "free"}, "free"),
    ]
    run = scripted(reply, gadgets=gadgets).run("Go")
    await events_of(run)
    return run.result, scripted("Done", gadgets=gadgets), probe


async def test_a_reader_that_moves_on_leaves_the_run_paused(paused):
    result, _, probe = paused
    assert (result.stop_reason, probe.ran) == ("paused", ["free"])
    assert [request.call.invocation_id for request in result.pending] == ["a", "q"]


async def test_collecting_a_paused_run_raises():
    with pytest.raises(IncompleteRun, match="waiting for a person"):
        await scripted(ASK, gadgets=[AskUser]).ask_and_collect("Go")


async def test_answers_can_come_one_at_a_time(paused):
    result, agent, probe = paused
    result = await agent.run(history=History.from_json(result.history.to_json()), answers={"a": True})
    assert (result.stop_reason, [r.call.invocation_id for r in result.pending]) == ("paused", ["q"])
    result = await agent.run(history=History.from_json(result.history.to_json()), answers={"q": "Red"})
    assert (result.text, probe.ran) == ("Done", ["free", "a", "after"])
    assert_continuable(result.history)


async def test_a_new_prompt_denies_what_is_pending(paused):
    result, agent, probe = paused
    result = await agent.run("Never mind", history=result.history)
    assert statuses(result) == {"a": "denied", "q": "denied", "after": "skipped"}
    assert probe.ran == ["free"]
    assert agent.model.requests[0].messages[-1].text == "Never mind"
    assert_continuable(result.history)


@pytest.mark.parametrize(
    ("answers", "words"),
    [
        ({"x": True}, "unknown"),
        ({"free": True}, "already answered"),
        ({"a": 1}, "True or False"),
        ({"q": True}, "a string"),
    ],
)
async def test_a_bad_answer_leaves_the_stored_history_usable(paused, answers, words):
    result, agent, _ = paused
    with pytest.raises(UsageError, match=words):
        await agent.run(history=result.history, answers=answers)
    with pytest.raises(UsageError, match="no such gadget"):
        await agent.with_options(gadgets=[AskUser]).run(history=result.history, answers={"q": "Red"})
    assert (await agent.run(history=result.history, answers={"a": False, "q": "Red"})).text == "Done"


CALLS = st.lists(
    st.tuples(
        st.sampled_from(["work", "alone", "pay", "pay_alone", "AskUser"]),
        st.booleans(),
        st.sets(st.integers(0, 5), max_size=2),
        st.booleans(),
    ),
    min_size=1,
    max_size=7,
)


@settings(max_examples=150)
@given(CALLS, st.booleans())
def test_pausing_and_resuming_gives_the_same_outcomes_as_answering_at_once(calls, one_at_a_time):
    reply, answers = "", {}
    for index, (name, fails, after, approved) in enumerate(calls):
        tag = f"{'fail' if fails else 'ok'}{index}"
        parameters = {"question" if name == "AskUser" else "tag": tag}
        reply += block(
            name, parameters, f"c{index}", [f"c{earlier}" for earlier in sorted(after) if earlier < index]
        )
        answers[f"c{index}"] = f"answer to {tag}" if name == "AskUser" else approved

    async def outcomes(**callbacks):
        log = []
        options = {"work": {}, "alone": {"exclusive": True}, "pay": {"needs_approval": True}}
        options["pay_alone"] = options["alone"] | options["pay"]
        gadgets = [AskUser, *(Probe(name, log=log, **more).gadget for name, more in options.items())]
        agent = scripted([reply], "Done", gadgets=gadgets, **callbacks)
        result = await agent.run("Go")
        while result.stop_reason == "paused":
            ids = [request.call.invocation_id for request in result.pending][-1 if one_at_a_time else 0 :]
            history = History.from_json(result.history.to_json())
            result = await agent.run(history=history, answers={id: answers[id] for id in ids})
        started = [int(entry[-1]) for entry in log if entry[0] == "+"]
        for position, index in enumerate(started):
            if "alone" in calls[index][0]:
                assert max(started[:position], default=-1) < index < min(started[position + 1 :], default=9)
        return [(r.invocation_id, r.status, r.text) for r in result.history.messages[2].results], sorted(log)

    at_once = outcomes(
        approve=lambda call: answers[call.invocation_id], ask_human=lambda tag: f"answer to {tag}"
    )
    assert asyncio.run(at_once) == asyncio.run(outcomes())


RESUME = """
import sys
from midstream import Agent, History, gadget
from midstream.gadgets import AskUser

@gadget(needs_approval=True)
def pay(tag: str) -> str:
    sys.stdout.write(f"ran {tag}\\n")
    return "paid"

def work(tag: str) -> None:
    sys.stdout.write(f"ran {tag}\\n")

agent = Agent(sys.argv[1], gadgets=[pay, work, AskUser])
history = History.from_json(sys.stdin.read())
ids = [held.call.invocation_id for held in history.held]
print(agent.run(history=history, answers=dict(zip(ids, [True, True, "Red"]))).wait().text)
"""


async def test_a_paused_run_finishes_in_another_process_on_another_wire():
    probe = Probe()
    gadgets = [probe.gadget, Probe("pay", log=probe.log, needs_approval=True).gadget, AskUser]
    calls = [Call("pay", {"tag": "a"}), Call("pay", {"tag": "b"}), Call("AskUser", {"question": "Colour?"})]
    with Server([[*calls, Call("work", {"tag": "c"})], "Done"]) as server:
        result = await Agent(MODELS["anthropic"], client=Midstream(base_url=server.url), gadgets=gadgets).run(
            "Go"
        )
        other = subprocess.run(
            [sys.executable, "-c", RESUME, MODELS["gemini"]],
            input=result.history.to_json(),
            env=os.environ | server.env,
            capture_output=True,
            text=True,
        )
    assert (probe.ran, other.stderr) == (["c"], "")
    assert sorted(other.stdout.splitlines()) == ["Done", "ran a", "ran b"]
    assert server.requests[1].results == ["paid", "paid", "Red", "did c"]


async def test_a_finish_outlasts_a_pause_in_its_step():
    def submit(context: GadgetContext) -> None:
        context.finish("Submitted")

    agent = scripted([call("submit"), ASK], gadgets=[submit, AskUser])
    history = History.from_json((await agent.run("Go")).history.to_json())
    assert await agent.ask_and_collect(history=history, answers={"q": "Red"}) == "Submitted"
