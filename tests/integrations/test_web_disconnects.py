"""A disconnect tears nothing and starts nothing, and a client that comes back misses no event."""

import asyncio
import json

import pytest
from integrations.browser import (
    HELLO,
    by_header,
    cancel,
    fetch,
    follow,
    held,
    interrupts,
    message,
    opened,
    post,
    resolved,
    run_input,
    text_of,
    values,
)
from integrations.hosting import hosted

from midstream import Agent, CallDelta, Hook, Store, StreamInterrupted, ThinkingDelta, gadget
from midstream.integrations.ag_ui import AgentApp
from midstream.testing import ScriptedModel

call = ScriptedModel.call


class Desk(Hook):
    """Workers on one store. `refund` has two halves, with the gate `answered` between them."""

    def __init__(self, host, path):
        self.host, self.path, self.done = host, path, []
        self.sent, self.answered, self.left, self.let_go = (asyncio.Event() for _ in range(4))

    def on_event(self, event):
        if event.type == "finish":
            self.let_go.set()

    def app(self, replies=None, scripts=False, **options):
        async def refund() -> str:
            self.done.append("sent")
            self.sent.set()
            await self.answered.wait()
            self.done.append("booked")
            return "Refunded."

        def mail() -> str:
            self.done.append("mailed")
            return "Mailed."

        self.model = ScriptedModel(replies, protocol="native") if replies else self.model
        gadgets = [refund, mail, gadget(refund, name="guarded", needs_approval=True)]
        agent = Agent(self.model, gadgets=gadgets, hooks=[self], scripts=scripts)
        return AgentApp(agent, store=Store(self.path), authenticate=by_header, **options)

    async def serve(self, *replies, **options):
        app = self.served = self.app(*replies, **options)

        async def watched(scope, receive, send):
            await app(scope, receive, send)
            self.left.set()

        return await self.host(watched)

    async def leave(self, url, until, *messages, **fields):
        """Gives the stream, once the server knows that its client has gone."""
        async with opened(url, *messages, **fields) as stream:
            await stream.until(until)
            await self.sent.wait()
            self.left.clear()
        await self.left.wait()
        return stream


@pytest.fixture
def desk(host, tmp_path):
    return Desk(host, tmp_path / "chats.db")


@pytest.mark.parametrize("way_back", ["follow", "last event", "same request"])
async def test_the_reply_and_its_running_call_finish_and_the_rest_waits_for_the_client(desk, way_back):
    url = await desk.serve([["One. ", call("refund"), desk.answered, "Two. ", call("mail")], "Three."])
    stream = await desk.leave(url, "TOOL_CALL_START")
    desk.answered.set()
    await desk.let_go.wait()
    read = await fetch(url, id="thread")
    assert (desk.done, len(desk.model.requests), read["status"]) == (["sent", "booked"], 1, "unfinished")

    other = await desk.serve()
    if way_back == "last event":
        events = await follow(other, after=stream.ids[-1])
        assert text_of(stream.events + events) == "One. Two. Three."
    else:
        events = await (follow(other) if way_back == "follow" else post(other))
    shown = [each.get("content") for each in held(stream.events + events, HELLO)]
    assert sorted(shown) == sorted(["Hello.", "One. ", "Two. ", "Refunded.", "Mailed.", "Three."])
    assert (desk.done[2:], events[-1]["outcome"]) == (["mailed"], {"type": "success"})


@pytest.mark.parametrize(("ending", "outcome"), [("Two.", "success"), (call("guarded"), "interrupt")])
async def test_a_message_that_is_sent_again_gets_the_ending_that_its_client_missed(desk, ending, outcome):
    url = await desk.serve([call("refund"), ending], detached=True)
    await desk.leave(url, "TOOL_CALL_END")
    desk.answered.set()
    await desk.let_go.wait()
    await desk.served.aclose()  # until all is stored
    events = await post(await desk.serve())
    assert (events[-1]["outcome"]["type"], len(desk.model.requests)) == (outcome, 2)
    assert values(events, "TOOL_CALL_RESULT", "content") == ["Refunded."]


@pytest.mark.parametrize("way_back", ["read", "follow"])
async def test_once_its_client_has_seen_the_reply_the_same_message_asks_for_another(desk, way_back):
    url = await desk.serve([call("refund"), "First.", "Second."], detached=True)
    await desk.leave(url, "TOOL_CALL_END")
    desk.answered.set()
    await desk.let_go.wait()
    await desk.served.aclose()  # until all is stored
    await (fetch(url, id="thread") if way_back == "read" else follow(url))
    assert text_of(await post(url)) == "Second."


async def test_a_reload_during_an_approved_call_follows_it_to_the_end(desk):
    url = await desk.serve([call("guarded"), "Done."])
    resume = [resolved(*interrupts(await post(url)), approved=True)]
    await desk.leave(url, "RUN_STARTED", resume=resume)
    async with opened(url, resume=resume) as again:
        await again.until("MESSAGES_SNAPSHOT")
        desk.answered.set()
        assert text_of(await again.until()) == "Done."
    assert desk.done == ["sent", "booked"]


async def test_a_message_whose_client_leaves_at_once_is_stored_and_not_yet_answered(desk):
    app, inbox = desk.app(["Hi."]), asyncio.Queue()
    for received in (
        {"type": "http.request", "body": json.dumps(run_input()).encode()},
        {"type": "http.disconnect"},
    ):
        inbox.put_nowait(received)
    headers = [(b"content-type", b"application/json"), (b"authorization", b"ann")]
    await app({"type": "http", "method": "POST", "headers": headers}, inbox.get, asyncio.Queue().put)
    await desk.let_go.wait()
    assert desk.model.requests == []
    assert [each["content"] for each in held(await follow(await desk.serve()))] == ["Hello.", "Hi."]


async def test_a_suspended_sub_agent_goes_on_where_it_was(desk):
    clerk = (
        desk.app([call("refund"), call("mail"), "Clerk."])
        .agent.with_options(hooks=[])
        .as_gadget(name="clerk")
    )
    agent = Agent(ScriptedModel([call("clerk", {"task": "Go."}), "Done."]), gadgets=[clerk], hooks=[desk])
    desk.app = lambda: AgentApp(agent, store=Store(desk.path), authenticate=by_header)
    await desk.leave(await desk.serve(), "TOOL_CALL_END")
    desk.answered.set()
    await desk.let_go.wait()
    assert desk.done == ["sent", "booked"]
    events = await follow(await desk.serve())
    assert (values(events, "TOOL_CALL_RESULT", "content"), desk.done[2:]) == (["Clerk."], ["mailed"])


async def test_a_detached_run_goes_on_regardless(desk):
    url = await desk.serve([call("refund"), call("mail"), "Done."], detached=True)
    await desk.leave(url, "TOOL_CALL_END")
    desk.answered.set()
    await desk.let_go.wait()
    assert (desk.done[-1], (await fetch(url, id="thread"))["status"]) == ("mailed", "idle")


async def test_a_run_that_is_stopped_after_its_client_left_is_not_taken_up(desk):
    url = await desk.serve([call("refund"), "Never."])
    await desk.leave(url, "TOOL_CALL_END")
    desk.answered.set()
    await desk.let_go.wait()
    assert await cancel(url) == 202
    assert ((await follow(url))[-1]["outcome"], len(desk.model.requests)) == ({"type": "cancelled"}, 1)


async def test_a_new_message_waits_for_a_left_scripts_call_and_the_model_is_told_of_it(desk):
    written = [CallDelta(0, '{"code": "await refund()\\nprint(1', "RunScript"), asyncio.Event()]
    url = await desk.serve([written, "It is paid."], scripts=True)
    await desk.leave(url, "TOOL_CALL_END")
    going_on = asyncio.create_task(post(await desk.serve(scripts=True), HELLO, message("u2", "Go on.")))
    assert not (await asyncio.wait([going_on], timeout=0.3))[0]
    desk.answered.set()
    assert (text_of(await going_on), desk.done) == ("It is paid.", ["sent", "booked"])
    assert "refund {} ok" in desk.model.requests[1].messages[-2].results[0].text


async def test_a_server_that_shuts_down_lets_the_running_call_finish(desk):
    app = desk.app([call("refund"), "Done."], detached=True)
    async with hosted(app) as url, opened(url) as stream:
        await desk.sent.wait()
        closing = asyncio.create_task(app.aclose())
        asyncio.get_running_loop().call_soon(desk.answered.set)
        assert (await stream.until())[-1]["code"] == "shutdown"
        await closing
    assert (desk.done, len(desk.model.requests)) == (["sent", "booked"], 1)
    assert text_of(await follow(await desk.serve())) == "Done."


async def test_from_every_event_a_client_goes_on_to_the_same_messages(desk):
    cut = [ThinkingDelta("H"), ThinkingDelta("m."), "Wr", "ong", CallDelta(0, "{", "mail")]
    mail = [CallDelta(0, "{", "mail"), CallDelta(0, " "), CallDelta(0, "}")]
    replies = [[*cut, StreamInterrupted("Cut.", retry_after=0.001)], ["On", "e 😀 ", *mail], ["Tw", "o."]]
    url = await desk.serve(replies)
    async with opened(url) as stream:
        events = await stream.until()
    assert len(set(stream.ids)) == len(events) > 20
    for count, id in enumerate(stream.ids, 1):
        rest = await follow(url, after=id)
        assert held(events[:count] + rest, HELLO) == held(events, HELLO)
        assert text_of(events[:count] + rest) == text_of(events)
        assert (rest[0]["type"], rest[-1]["type"]) == ("RUN_STARTED", "RUN_FINISHED")
        for kind, key in (("TEXT_MESSAGE", "messageId"), ("TOOL_CALL", "toolCallId")):
            assert values(rest, f"{kind}_START", key) == values(rest, f"{kind}_END", key)
    for unknown in ("7", "99999999999999", "x"):
        assert held(await follow(url, after=unknown)) == held(events, HELLO)
