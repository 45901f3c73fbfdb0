"""Promises 1 to 5: text is live, calls start early, and a broken reply does no harm."""

import asyncio
import threading

import pytest
from support.runs import Probe, assert_continuable, call, events_of, scripted, settle, statuses, told, types
from support.server import block

from midstream import (
    BadRequestError,
    CallDelta,
    IncompleteRun,
    Midstream,
    Stop,
    StreamInterrupted,
    ThinkingDelta,
    collect_events,
    collect_text,
)

BROKEN = StreamInterrupted("The stream broke.", retry_after=0)
WHOLE = {"blocks": block("work", {"tag": "a"}, "a").rstrip(), "native": call("work", {"tag": "a"}, id="a")}
HALF = {
    "blocks": "\n!!!GADGET_START:work:b\n!!!ARG:tag\nb",
    "native": CallDelta(9, '{"tag": "b"', "work", "b"),
}

protocols = pytest.mark.parametrize("protocol", ["blocks", "native"])


async def test_text_leaves_before_the_line_or_the_reply_ends():
    more = asyncio.Event()
    agent = scripted(["Hello!", "\nNext", "\n!!!GAD", more, "FLY"], gadgets=[Probe().gadget])
    seen = ""
    async for event in agent.run("Go"):
        if event.type == "text":
            seen += event.content
            if seen == "Hello!\nNext\n":
                more.set()
    assert seen == "Hello!\nNext\n!!!GADFLY"


@protocols
async def test_a_call_starts_while_the_reply_is_open(protocol):
    probe = Probe()
    result = await scripted([WHOLE[protocol], probe.started("a")], "Done", gadgets=[probe.gadget]).run("Go")
    assert (result.stop_reason, probe.ran) == ("done", ["a"])


async def test_a_result_is_announced_while_the_stream_is_silent():
    announced = asyncio.Event()
    run = scripted([WHOLE["blocks"], announced], "Done", gadgets=[Probe().gadget]).run("Go")
    async for event in run:
        if event.type == "gadget_result":
            announced.set()
    assert run.result.text == "Done"


async def test_a_sync_gadget_never_blocks_the_stream():
    text_arrived = threading.Event()

    def blocking() -> bool:
        return text_arrived.wait(10)

    run = scripted([call("blocking"), "still writing"], "Done", gadgets=[blocking]).run("Go")
    async for event in run:
        if event.type == "text":
            text_arrived.set()
    assert run.result.gadget_results[0].result == "true"


@protocols
@pytest.mark.parametrize("ending", [Stop("length"), Stop("refusal"), BROKEN])
async def test_a_half_written_call_never_runs(protocol, ending):
    probe = Probe()
    events = await events_of(scripted([HALF[protocol], ending], "Done", gadgets=[probe.gadget]).run("Go"))
    assert probe.ran == []
    assert types(events, "gadget_call", "gadget_result") == []


async def test_a_clean_end_closes_an_open_block():
    probe = Probe()
    await scripted([HALF["blocks"]], "Done", gadgets=[probe.gadget]).run("Go")
    assert probe.ran == ["b"]


@protocols
async def test_a_break_after_a_call_started_goes_on_from_it(protocol):
    probe = Probe()
    first = ["Kept.\n", WHOLE[protocol], probe.started("a"), "\nLost", HALF[protocol], BROKEN]
    agent = scripted(first, "Done", gadgets=[probe.gadget])
    run = agent.run("Go")
    assert await collect_text(run) == "Kept.\nDone"
    assert probe.ran == ["a"]
    assert "did a" in told(agent)
    assert "Lost" not in told(agent)
    assert [step.finish_reason for step in run.result.steps] == ["interrupted", "done"]


async def test_a_call_that_is_running_at_a_break_is_left_to_finish():
    probe = Probe(held={"a"})
    run = scripted([WHOLE["blocks"], probe.started("a"), BROKEN], "Done", gadgets=[probe.gadget]).run("Go")
    async for event in run:
        if event.type == "retry":
            await settle()
            probe.release("a").set()
    assert (statuses(run.result), probe.ran) == ({"a": "ok"}, ["a"])


async def test_a_break_before_any_call_started_sends_the_same_request_again():
    probe = Probe(eager=False)
    agent = scripted(["Lost\n", WHOLE["blocks"], BROKEN], "Done", gadgets=[probe.gadget])
    run = agent.run("Go")
    collected = await collect_events(run)
    assert collected.text == ["Done"]
    assert [result.status for result in collected.gadget_results] == ["interrupted"]
    assert probe.ran == []
    assert agent.model.requests[0] == agent.model.requests[1]
    assert [message.text for message in run.result.history.messages] == ["Go", "Done"]


async def test_when_retries_run_out_the_error_holds_the_finished_work():
    probe = Probe()
    replies = [[WHOLE["blocks"], probe.started("a"), BROKEN], *[["half", BROKEN]] * 3]
    events = []
    with pytest.raises(StreamInterrupted) as raised:
        async for event in scripted(*replies, gadgets=[probe.gadget]).run("Go"):
            events.append(event)
    result = raised.value.result
    assert [event.attempt for event in events if event.type == "retry"] == [1, 2, 3]
    assert events[-1].result is result
    assert (result.stop_reason, result.text, statuses(result)) == ("error", "half", {"a": "ok"})
    assert_continuable(result.history)
    assert (await scripted("Done").run(history=result.history)).text == "Done"


async def test_a_complete_reply_renews_the_retries():
    replies = [*[BROKEN] * 3, WHOLE["blocks"], *[BROKEN] * 3, "Done"]
    assert (await scripted(*replies, gadgets=[Probe().gadget]).run("Go")).text == "Done"


async def test_a_bad_request_is_not_retried():
    agent = scripted(BadRequestError("No."), "Done")
    with pytest.raises(BadRequestError):
        await agent.run("Go")
    assert len(agent.model.requests) == 1


async def test_a_bad_finish_holds_back_only_calls_that_have_not_started():
    early, late = Probe(held=["a"]), Probe("late", eager=False)
    reply = [WHOLE["native"], call("late", {"tag": "b"}, id="b"), early.started("a"), Stop("length")]
    run = scripted(reply, gadgets=[early.gadget, late.gadget]).run("Go")
    async for event in run:
        if event.type == "gadget_call" and event.call.invocation_id == "b":
            await settle()
            early.release("a").set()
    assert (run.result.stop_reason, statuses(run.result)) == ("length", {"a": "ok", "b": "interrupted"})
    assert_continuable(run.result.history)


@pytest.mark.parametrize("reason", ["length", "refusal"])
async def test_a_cut_off_reply_is_not_an_answer(reason):
    with pytest.raises(IncompleteRun) as raised:
        await scripted(["The answer is", Stop(reason)]).ask_and_collect("Go")
    assert (raised.value.result.stop_reason, raised.value.text) == (reason, "The answer is")


async def test_a_stream_that_ends_with_no_stop_was_cut():
    class Cutting:
        info = scripted().model.info

        async def stream(self, request):
            yield ["The answer is"]

    agent = scripted(client=Midstream(max_retries=0)).with_model(Cutting())
    with pytest.raises(StreamInterrupted, match="before the reply had finished"):
        await agent.run("Go")


async def test_a_reply_that_asks_to_continue_is_sent_back():
    agent = scripted(["One", Stop("continue")], "Two")
    assert await agent.ask_and_collect("Go") == "One\nTwo"
    assert agent.model.requests[1].messages[-1].text == "One"


async def test_events_come_in_order_and_end_once():
    reply = [ThinkingDelta("Hm"), "Look:", CallDelta(0, '{"tag"', "work"), CallDelta(0, ': "a"}')]
    events = await events_of(scripted(reply, "Done", gadgets=[Probe().gadget]).run("Go"))
    assert [event.type for event in events] == [
        *["thinking", "text", "gadget_arguments", "gadget_arguments", "gadget_arguments", "gadget_call"],
        *["gadget_result", "step_finish", "text", "step_finish", "finish"],
    ]
    assert "".join(e.delta for e in events if e.type == "gadget_arguments") == '{"tag": "a"}'


async def test_interleaved_native_calls_are_announced_in_written_order():
    reply = [CallDelta(0, '{"tag"', "work"), CallDelta(1, '{"tag": "b"}', "work"), CallDelta(0, ': "a"}')]
    probe = Probe()
    await scripted(reply, "Done", gadgets=[probe.gadget]).run("Go")
    assert probe.ran == ["a", "b"]
