"""What one suite asks of every store: memory, SQLite and PostgreSQL."""

import asyncio
from contextlib import aclosing
from datetime import timedelta

import pytest
from pydantic import BaseModel
from support.runs import Probe, assert_continuable, call, events_of, scripted, shown_text, statuses, told
from support.scripts import script

from midstream import (
    Agent,
    Approve,
    BadRequestError,
    ConversationBusy,
    GadgetContext,
    History,
    Image,
    InvalidOutput,
    Prices,
    Store,
    StreamInterrupted,
    Usage,
    UsageError,
)
from midstream.gadgets import AskUser
from midstream.testing import ScriptedModel

PAY = call("pay", {"tag": "a"}, id="a")
WORK = call("work", {"tag": "w"}, id="w")


def echo(**options):
    return Agent(ScriptedModel(lambda request: f"Re: {request.messages[-1].text}"), **options)


async def followed(chat, after=None):
    return [pair async for pair in chat.follow(after)]


async def test_a_chat_goes_on_in_another_store(chats):
    one, other = chats
    assert (await one.status(), await one.history(), await one.transcript()) == ("new", History(), [])
    await echo().run(["Hi \ud83d\0", Image.from_bytes(b"\x89PNG")], conversation=one)
    result = await echo().run("Again", conversation=other)
    assert [message.role for message in result.history.messages] == ["user", "assistant"] * 2
    assert [message.text for message in result.new_messages] == ["Again", "Re: Again"]
    assert (await one.status(), await one.history()) == ("idle", result.history)
    assert await one.transcript() == list(result.history.messages)


async def test_an_approval_runs_once_however_often_it_is_given(chats):
    one, other = chats
    probe = Probe("pay", needs_approval=True)
    agent = scripted(
        [PAY, Usage(10, 0)], ["Paid", Usage(5, 0)], gadgets=[probe.gadget], prices=Prices(1e6, 0)
    )
    paused = await agent.run("Pay", conversation=one)
    assert (await other.status(), await other.pending()) == ("paused", paused.pending)
    assert await other.history() == paused.history

    for chat in (other, one):
        done = await agent.run(conversation=chat, answers={"a": True})
        assert (done.text, done.stop_reason, done.cost, probe.ran) == ("Paid", "done", 15, ["a"])
    for different in (False, "No", Approve({"tag": "b"})):
        with pytest.raises(UsageError, match="another answer"):
            await agent.run(conversation=one, answers={"a": different})
    assert (await one.status(), await one.pending(), await one.history()) == ("idle", [], done.history)


async def test_a_refused_resumption_changes_nothing(chat):
    agent = scripted(PAY, "Paid", gadgets=[Probe("pay", needs_approval=True).gadget])
    await agent.run("Pay", conversation=chat)
    before = await followed(chat)
    for refused in (
        agent.run(conversation=chat, answers={"x": True}),
        agent.run(conversation=chat, answers={"a": Approve({"wrong": 1})}),
        scripted().run(conversation=chat, answers={"a": True}),
        agent.run("Hi", conversation=chat, history=History.from_messages([{"role": "user", "content": "x"}])),
    ):
        with pytest.raises(UsageError):
            await refused
    assert (await chat.status(), await followed(chat)) == ("paused", before)
    assert (await agent.run(conversation=chat, answers={"a": False})).text == "Paid"


async def test_a_first_run_that_is_refused_leaves_no_conversation(stores, chat):
    with pytest.raises(UsageError, match="no prompt"):
        await echo().run(conversation=chat)
    assert (await chat.status(), await stores[0].conversations()) == ("new", [])


async def test_an_object_that_was_finished_is_given_again_with_no_request(chats):
    class Sum(BaseModel):
        total: int

    agent = scripted('Sure: {"total": 5}')
    first = await agent.text_object("Add", structured_output=Sum, conversation=chats[0])
    again = await agent.text_object(structured_output=Sum, conversation=chats[1])
    assert first.object == again.object == Sum(total=5)
    events = [event for _, event in await followed(chats[1])]
    assert [e.partial for e in events if e.type == "object"][-1] == events[-1].result.object == {"total": 5}


async def test_a_second_run_is_refused_while_one_is_running(chats):
    probe = Probe(held="w")
    async with scripted(WORK, "Done", gadgets=[probe.gadget]).run("Go", conversation=chats[0]) as run:
        await probe.started("w").wait()
        for chat in chats:
            assert await chat.status() == "running"
            with pytest.raises(ConversationBusy):
                await echo().run("Me too", conversation=chat)
        probe.release("w").set()
        assert (await run).text == "Done"


async def test_a_follower_gets_the_runs_own_events_from_any_position(chats):
    def report(context: GadgetContext) -> str:
        context.progress("Half", {"done": 0.5})
        return "Reported"

    helper = scripted(["Looking. ", WORK], "Found it", gadgets=[Probe().gadget]).as_gadget(name="helper")
    replies = [
        ["Let me ", "see", StreamInterrupted("Cut.", retry_after=0)],
        ["One ", "moment.", call("report"), call("helper", {"task": "Look"})],
        script("await report()"),
        "All done now.",
    ]
    run = scripted(*replies, gadgets=[report, helper], scripts=True).run("Go", conversation=chats[0])
    own, pairs = await events_of(run), await followed(chats[1])
    events = [event for _, event in pairs]

    def facts(events):
        kinds = ("gadget_call", "gadget_result", "step_finish")
        return shown_text(events), [event.to_json() for event in events if event.type in kinds]

    assert facts(events) == facts(own)
    assert events[-1].result.to_json() == run.result.to_json()
    assert {"done": 0.5} in [event.data for event in events if event.type == "gadget_progress"]
    assert [position for position, _ in pairs] == sorted({position for position, _ in pairs})
    for place in (0, 3, len(pairs) // 2, len(pairs) - 1):
        rest = await followed(chats[1], pairs[place][0])
        assert [(p, e.to_json()) for p, e in rest] == [(p, e.to_json()) for p, e in pairs[place + 1 :]]


async def test_a_follower_keeps_up_and_leaving_stops_nothing(chats):
    gate = asyncio.Event()
    async with scripted(["Wait ", gate, "over"]).run("Go", conversation=chats[0]) as run:
        await run._driver.opened()
        async with aclosing(aiter(chats[1].follow())) as pairs:
            position, event = await anext(pairs)
        assert event.content == "Wait "
        rest = asyncio.create_task(followed(chats[1], position))
        gate.set()
        await run
    assert [event.type for _, event in await rest] == ["text", "step_finish", "finish"]


async def test_follow_gives_the_latest_run_or_all_since_a_position(chat):
    assert await followed(chat) == []
    await echo().run("One", conversation=chat)
    first = await followed(chat)
    await echo().run("Two", conversation=chat)
    assert shown_text(event for _, event in await followed(chat)) == "Re: Two"
    assert await followed(chat, first[-1][0]) == await followed(chat)
    assert await followed(chat, 0) == first + await followed(chat)


async def test_a_message_from_elsewhere_reaches_the_next_request(chats):
    probe = Probe(held="w")
    agent = scripted(WORK, "Done", gadgets=[probe.gadget])
    async with agent.run("Go", conversation=chats[0]) as run:
        await probe.started("w").wait()
        await chats[1].send("Hurry.")
        probe.release("w").set()
        await run
    assert told(agent).count("Hurry.") == 1
    with pytest.raises(UsageError, match="no run"):
        await chats[1].send("Late.")


async def test_a_message_during_the_last_reply_is_answered(chats):
    gate = asyncio.Event()
    async with scripted(["One", gate], "Two").run("Go", conversation=chats[0]) as run:
        await run._driver.opened()
        await chats[1].send("And?")
        gate.set()
        assert [m.text for m in (await run).history.messages] == ["Go", "One", "And?", "Two"]


async def test_a_paused_conversation_keeps_a_message_until_it_is_answered(chats):
    agent = scripted(call("AskUser", {"question": "Which?"}, id="q"), "Done", gadgets=[AskUser])
    await agent.run("Go", conversation=chats[0])
    await chats[1].send("Any news?")
    assert [message.text for message in (await chats[0].history()).queued] == ["Any news?"]
    assert (await agent.run(conversation=chats[0])).stop_reason == "paused"
    result = await agent.run(conversation=chats[0], answers={"q": "Red"})
    assert (result.gadget_results[0].result, told(agent).count("Any news?")) == ("Red", 1)


async def test_once_cancel_has_returned_no_call_starts(chats):
    probe, gate = Probe(held="w"), asyncio.Event()
    agent = scripted([WORK, gate, call("work", {"tag": "later"})], "Again", gadgets=[probe.gadget])
    run = asyncio.ensure_future(agent.run("Go", conversation=chats[0]))
    await probe.started("w").wait()
    await chats[1].cancel()
    gate.set()
    assert ((await run).stop_reason, probe.log, await chats[1].status()) == (
        "cancelled",
        ["+w", "-w"],
        "idle",
    )
    assert (await agent.run("Go on", conversation=chats[0])).text == "Again"


async def test_cancelling_a_pause_withdraws_its_requests(chats):
    probe = Probe("pay", needs_approval=True)
    agent = scripted(PAY, gadgets=[probe.gadget])
    await agent.run("Pay", conversation=chats[0])
    await chats[1].cancel()
    with pytest.raises(UsageError, match="no open request"):
        await agent.run(conversation=chats[0], answers={"a": True})
    assert (await chats[0].status(), probe.ran) == ("idle", [])
    assert (await followed(chats[0]))[-1][1].result.stop_reason == "cancelled"
    assert_continuable(await chats[0].history())


async def test_a_suspended_run_finishes_what_runs_and_begins_nothing(chats):
    probe = Probe(held="w")
    code = "await work('w')\nawait work('x')"
    helper = scripted(script(code), "Helped", gadgets=[probe.gadget], scripts=True)
    agent = scripted(call("helper", {"task": "Go"}), "Done", gadgets=[helper.as_gadget(name="helper")])
    async with agent.run("Go", conversation=chats[0]) as run:
        await probe.started("w").wait()
        run._driver.suspend()
        probe.release("w").set()
        await run
    assert (await chats[1].status(), probe.log) == ("unfinished", ["+w", "-w"])
    result = await agent.run(conversation=chats[1])
    assert (result.text, statuses(result), probe.ran) == ("Done", {"call_1": "ok"}, ["w", "x"])
    assert [effect.invocation_id for effect in result.effects] == ["call_1/call_1/1", "call_1/call_1/2"]


async def test_a_fork_has_the_turns_up_to_a_message(chats):
    chat, probe = chats[0], Probe("pay", needs_approval=True)
    for text in ("One", "Two"):
        await echo().run(text, conversation=chat)
    await scripted(PAY, gadgets=[probe.gadget]).run("Pay", conversation=chat)
    early, whole = await chats[1].fork("early", before=2), await chats[1].fork("whole")
    await echo().run("Other", conversation=early)
    assert [m.text for m in await early.transcript()] == ["One", "Re: One", "Other", "Re: Other"]
    assert (early.owner, await whole.status(), await chat.status()) == ("u1", "idle", "paused")
    assert_continuable(await whole.history())
    with pytest.raises(UsageError, match="user's message"):
        await chat.fork("odd", before=1)
    with pytest.raises(UsageError, match="already a conversation"):
        await chat.fork("early")


async def test_going_back_never_hides_a_call_that_had_effects(chat):
    await echo().run("One", conversation=chat)
    await scripted(WORK, "Done", gadgets=[Probe().gadget]).run("Two", conversation=chat)
    for _ in range(2):
        await chat._rewind(2 if len(await chat.transcript()) == 6 else 0)
        agent = scripted("Fine")
        await agent.run("Instead", conversation=chat)
        assert ("Two" in told(agent), told(agent).count('work {"tag":"w"} ok')) == (False, 1)


async def test_a_long_chat_is_compacted_and_its_transcript_is_not(chats):
    agent = echo(context_window=2_000)
    for turn in range(60):
        result = await agent.run(f"{turn} " + "words " * 60, conversation=chats[turn % 2])
    transcript = await chats[0].transcript()
    assert (len(transcript), await chats[0].history()) == (120, result.history)
    assert len(result.history.messages) < 40
    assert (await chats[0]._head()).snapshot > 1, "a turn would read the whole log"
    fork = await chats[0].fork("fork", before=100)
    assert (await fork.transcript(), len((await fork.history()).messages) < 40) == (transcript[:100], True)


async def test_owners_cannot_reach_each_others_conversations(stores):
    store, odd = stores[0], "x'; DROP TABLE midstream_log; -- %s ? NOW"
    mine, theirs, nobodys = (store.conversation(odd, owner=owner) for owner in (odd, "u2", None))
    await scripted(PAY, gadgets=[Probe("pay", needs_approval=True).gadget]).run(odd, conversation=mine)
    for other in (theirs, nobodys):
        assert (await other.status(), await other.pending(), await followed(other)) == ("new", [], [])
        await other.cancel()
        await other.delete()
    assert await store.conversations(owner="u2") == []
    assert [(c.id, c.owner, c.title) for c in await store.conversations(owner=odd)] == [(odd, odd, odd)]
    assert await mine.status() == "paused"


async def test_listing_is_newest_first_and_goes_page_by_page(stores):
    store, paying = stores[0], scripted(PAY, gadgets=[Probe("pay", needs_approval=True).gadget])
    for id in "abcde":
        await (paying if id == "c" else echo()).run(f"About\n{id}", conversation=store.conversation(id))
    await echo().run("More", conversation=store.conversation("a"))
    first = await stores[1].conversations(limit=2)
    assert [(chat.id, chat.title) for chat in first] == [("a", "About a"), ("e", "About e")]
    for before in (first[-1], first[-1].updated):
        assert [chat.id for chat in await store.conversations(before=before)] == ["d", "c", "b"]
    assert [chat.id for chat in await store.conversations(status="paused")] == ["c"]
    assert (await store.prune(timedelta(days=1)), await store.prune(0)) == (0, 4)
    assert [chat.id for chat in await store.conversations()] == ["c"]


async def test_deleting_stops_a_run_and_removes_all(chats):
    probe = Probe(held="w")
    run = asyncio.ensure_future(scripted(WORK, gadgets=[probe.gadget]).run("Go", conversation=chats[0]))
    await probe.started("w").wait()
    await chats[1].delete()
    with pytest.raises(ConversationBusy, match="deleted"):
        await run
    assert (await chats[0].status(), await chats[0].transcript()) == ("new", [])


def test_a_program_with_no_event_loop(stores, chat):
    agent = scripted(PAY, "Paid", gadgets=[Probe("pay", needs_approval=True).gadget])
    agent.run("Pay", conversation=chat).wait()
    chat.send_sync("Now.")
    assert (chat.status_sync(), len(chat.pending_sync())) == ("paused", 1)
    assert agent.run(conversation=chat, answers={"a": True}).wait().text == "Paid"
    assert [event.type for _, event in chat.follow()][-1] == "finish"
    assert chat.fork_sync("copy").transcript_sync() == list(chat.history_sync().messages)
    chat.delete_sync()
    assert [listed.id for listed in stores[1].conversations_sync()] == ["copy"]


async def test_many_runs_at_once(stores):
    def agent():
        return scripted(WORK, "Done", gadgets=[Probe().gadget])

    runs = [agent().run("Go", conversation=stores[n % 2].conversation(str(n))) for n in range(60)]
    assert {result.text for result in await asyncio.gather(*runs)} == {"Done"}
    assert len(await stores[0].conversations(status="idle", limit=100)) == 60


@pytest.mark.parametrize(
    "make",
    [
        lambda: Store("mysql://localhost/chats"),
        lambda: Store(""),
        lambda: Store(takeover_after=0),
        lambda: Store("postgresql://me:secret@word@host/db"),
        lambda: Store().conversation(7),
        lambda: Store().conversation("a", owner=""),
        lambda: Store().conversation("a\0"),
        lambda: echo().run("Hi", conversation="t1"),
    ],
)
def test_bad_input_is_refused(make):
    with pytest.raises(UsageError) as raised:
        make()
    assert "secret" not in str(raised.value)


async def test_the_next_turn_can_follow_a_break_at_once(chat):
    async for _ in scripted(["One", asyncio.Event()]).run("Go", conversation=chat):
        break
    assert [m.text for m in (await echo().run("Next", conversation=chat)).new_messages] == [
        "Next",
        "Re: Next",
    ]


async def test_a_run_that_was_just_started_is_the_one_that_is_followed_or_cancelled(chat):
    await echo().run("One", conversation=chat)
    second = asyncio.ensure_future(echo().run("Two", conversation=chat))
    assert shown_text(event for _, event in await followed(chat)) == (await second).text == "Re: Two"
    third = asyncio.ensure_future(scripted([asyncio.Event()]).run("Three", conversation=chat))
    await chat.cancel()
    assert (await third).stop_reason == "cancelled"


async def test_a_repeated_answer_gives_the_same_text_and_elements(chat):
    agent = scripted(PAY, "[1, 2]", gadgets=[Probe("pay", needs_approval=True).gadget])
    await agent.run("Pay", conversation=chat)
    for _ in range(2):
        stream = await agent.stream_object(
            structured_output=list[int], conversation=chat, answers={"a": True}
        )
        assert [item async for item in stream.element_stream] == await stream.object == [1, 2]
    assert await agent.ask_and_collect(conversation=chat, answers={"a": True}) == "[1, 2]"
    assert shown_text(event for _, event in await followed(chat)) == ""


async def test_an_earlier_turns_answer_does_not_restart_a_turn_that_failed(chat):
    probe = Probe("pay", needs_approval=True)
    agent = scripted(PAY, "Paid", BadRequestError("No."), gadgets=[probe.gadget])
    await agent.run("Pay", conversation=chat)
    await agent.run(conversation=chat, answers={"a": True})
    with pytest.raises(BadRequestError):
        await agent.run("More", conversation=chat)
    assert (await agent.run(conversation=chat, answers={"a": True})).stop_reason == "error"
    assert len(agent.model.requests) == 3


async def test_changing_a_result_does_not_change_the_call_that_waits(chat):
    probe = Probe("pay", needs_approval=True)
    agent = scripted(PAY, "Paid", gadgets=[probe.gadget])
    paused = await agent.run("Pay", conversation=chat)
    for shown in (paused.tool_calls[0], paused.history.held[0].call, paused.new_messages[1].calls[0]):
        shown.parameters["tag"] = "other"
    await agent.run(conversation=chat, answers={"a": True})
    assert probe.ran == ["a"]


async def test_many_pauses_go_on_in_turn_from_memory_and_from_snapshots(chats):
    probe = Probe("pay", needs_approval=True)
    replies = [["Some prose. " * 20, call("pay", {"tag": str(number)})] for number in range(60)]
    agent = scripted(*replies, "Done", gadgets=[probe.gadget], max_steps=100)
    result = await agent.run("Pay", conversation=chats[0])
    while result.pending:
        chat, answers = chats[len(probe.ran) // 2 % 2], {result.pending[0].invocation_id: True}
        result = await agent.run(conversation=chat, answers=answers)
    assert (probe.ran, result.steps[-1].number) == ([str(number) for number in range(60)], 61)
    assert await chats[0].transcript() == list(result.history.messages)


async def test_the_cost_is_that_of_every_run_and_the_result_is_the_latest(chats):
    agent = Agent(ScriptedModel(lambda request: ["No", Usage(1, 0)]), prices=Prices(1e6, 0))
    assert (await chats[1].cost(), await chats[1].result()) == (0, None)
    await agent.run("Hi", conversation=chats[0])
    with pytest.raises(InvalidOutput):
        await agent.run("Count", conversation=chats[0], output=int)
    latest = await chats[1].result()
    assert (await chats[1].cost(), latest.cost, latest.stop_reason) == (4, 3, "error")


async def test_a_typed_run_is_not_taken_up_without_its_type(chat):
    agent = scripted(PAY, "7", gadgets=[Probe("pay", needs_approval=True).gadget])
    await agent.run("Pay", conversation=chat, output=int)
    with pytest.raises(UsageError, match="output="):
        await agent.run(conversation=chat, answers={"a": True})
    assert (await agent.run(conversation=chat, answers={"a": True}, output=int)).object == 7
