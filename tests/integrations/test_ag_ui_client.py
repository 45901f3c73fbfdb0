"""The official TypeScript client, which checks the events and their order, against the app under uvicorn."""

import asyncio
import json
from contextlib import asynccontextmanager

import pytest
from integrations.browser import held as messages_after
from integrations.browser import message, opened, steer
from integrations.clients import driven
from integrations.hosting import hosted
from support.server import Arguments, Call, Drop, Finish, Gate, HttpError, Server, Thinking, block

from midstream import Agent, Document, GadgetContext, Midstream, gadget
from midstream.gadgets import AskUser
from midstream.integrations.ag_ui import AgentApp

pytestmark = [pytest.mark.real, pytest.mark.timeout(180)]


@pytest.fixture
def chat(node_modules):
    @asynccontextmanager
    async def start(script, output=None, gadgets=(add, pay, AskUser), **options):
        with Server(script) as server:
            client = Midstream(base_url=server.url, api_key="key")
            agent = Agent("haiku", client=client, gadgets=gadgets, **options)
            async with (
                hosted(AgentApp(agent, output=output)) as url,
                driven("ag_ui_client.mjs", node_modules) as tell,
            ):

                async def turn(say=None, **more):
                    return await tell(url=url, say=say, **more)

                turn.url = url
                yield turn, server

    return start


def add(a: int, b: int, context: GadgetContext) -> int:
    context.progress("adding")
    return a + b


@gadget(needs_approval=True)
def pay(amount: int) -> str:
    return f"paid {amount}"


def shown(held):
    """Each message as its role, its text and its calls' arguments."""
    return [
        (
            m["role"],
            m.get("content") or "",
            *(json.loads(c["function"]["arguments"]) for c in m.get("toolCalls", ())),
        )
        for m in held["messages"]
    ]


@pytest.mark.parametrize("protocol", ["native", "blocks"])
async def test_reasoning_text_and_calls_over_two_turns(chat, protocol):
    call = (
        [Call("add", '{"a": 2,'), Arguments(' "b": 3}')]
        if protocol == "native"
        else [block("add", {"a": 2, "b": 3})]
    )
    script = [[Thinking("Sum."), "Adding.\n", *call], "Five.", call, "Still five."]
    async with chat(script, protocol=protocol) as (turn, server):
        await turn("2 + 3?")
        held = await turn("Sure?")
    assert shown(held) == [
        ("user", "2 + 3?"),
        ("reasoning", "Sum."),
        ("assistant", "Adding.\n", {"a": 2, "b": 3}),
        ("tool", "5"),
        ("assistant", "Five."),
        ("user", "Sure?"),
        ("assistant", "", {"a": 2, "b": 3}),
        ("tool", "5"),
        ("assistant", "Still five."),
    ]
    assert "Five." in server.requests[2].text


async def test_a_retry_leaves_no_double_text_and_no_half_call(chat):
    started = Gate()

    def add(a: int, b: int) -> int:
        started.open()
        return a + b

    script = [
        ["Let me ", Call("add", '{"a": 1,'), Drop()],
        ["Let me add. 😀", Call("add", {"a": 1, "b": 1}), "It will", started, Drop()],
        "Two.",
    ]
    async with chat(script, gadgets=[add]) as (turn, _):
        held = await turn("1 + 1?")
    assert held["pending"] == []
    assert shown(held)[1:] == [
        ("assistant", "Let me add. 😀", {"a": 1, "b": 1}),
        ("tool", "2"),
        ("assistant", "Two."),
    ]


async def test_an_approval_and_a_question_pause_and_resume(chat):
    script = [
        [Call("pay", {"amount": 5}), Call("AskUser", {"question": "Receipt?"})],
        ["Pa", Drop()],
        "Paid.",
    ]
    async with chat(script) as (turn, _):
        approval, question = (await turn("Pay."))["interrupts"]
        held = await turn(
            resume=[
                {"interruptId": approval["id"], "status": "resolved", "payload": {"approved": True}},
                {"interruptId": question["id"], "status": "resolved", "payload": {"answer": "No."}},
            ]
        )
    results = {m["toolCallId"]: m["content"] for m in held["messages"] if m["role"] == "tool"}
    assert results == {approval["toolCallId"]: "paid 5", question["toolCallId"]: "No."}
    assert (shown(held)[4:], held["interrupts"]) == ([("assistant", "Paid.")], [])


async def test_an_object_that_is_repaired(chat):
    async with chat([["[1, ", '"two"]'], ["[1, ", "2]"]], output=list[int]) as (turn, _):
        held = await turn("Count.", state={"page": 2})
    assert (held["state"], held["result"]) == ({"page": 2, "output": [1, 2]}, [1, 2])
    assert shown(held)[1:] == [("assistant", "[1,2]")]


async def test_a_thread_goes_on_after_a_cut_reply_and_a_failure(chat):
    script = [["Well", Call("add", '{"a"'), Finish("length")], HttpError(400), "Yes."]
    async with chat(script) as (turn, _):
        assert (await turn("One"))["errors"] == ["length"]
        assert (await turn("Two"))["errors"] == ["BadRequestError"]
        held = await turn("Three")
    assert [text for _, text in shown(held)] == ["One", "Well", "Two", "Three", "Yes."]


async def test_a_document_and_a_steering_message_stay_in_the_thread(chat):
    def receipt() -> Document:
        return Document.from_bytes(b"%PDF-1.4", "receipt.pdf")

    gate = Gate()
    async with chat([[Call("receipt", {}), gate], "Voici.", "Oui."], gadgets=[receipt]) as (turn, server):
        first = asyncio.create_task(turn("My receipt?"))
        await gate.reached
        assert await steer(turn.url, message("steering", "In French.")) == 202
        gate.open()
        await first
        held = await turn("Sure?")
    assert [text for _, text, *_ in shown(held)[3:]] == ["In French.", "Voici.", "Sure?", "Oui."]
    assert held["messages"][2]["content"][0]["metadata"] == {"filename": "receipt.pdf"}
    assert [server.requests[2].text.count(text) for text in ("In French.", "JVBERi0xLjQ=")] == [1, 1]


@pytest.mark.parametrize("protocol", ["native", "blocks"])
async def test_a_scripts_calls_arrive_while_it_is_written_and_it_pauses(chat, protocol):
    gate = Gate()

    def price() -> int:
        gate.open()
        return 5

    code = {"code": "n = await price()\nawait pay(amount=n)"}
    whole = json.dumps(code) if protocol == "native" else block("RunScript", code)
    start, rest = whole[: whole.index("(amount")], whole[whole.index("(amount") :]
    reply = [Call("RunScript", start), gate, Arguments(rest)] if protocol == "native" else [start, gate, rest]
    script = [reply, ["Pa", Drop()], "Paid."]
    async with chat(script, gadgets=[price, pay], scripts=True, protocol=protocol) as (turn, _):
        (approval,) = (await turn("Pay."))["interrupts"]
        yes = {"interruptId": approval["id"], "status": "resolved", "payload": {"approved": True}}
        held = await turn(resume=[yes])
    outer, *inner = held["messages"][1]["toolCalls"]
    assert [call["metadata"] for call in inner] == 2 * [{"parentToolCallId": outer["id"]}]
    assert shown(held)[1] == ("assistant", "", code, {}, {"amount": 5})
    assert [text for _, text in shown(held)[2:]] == ["5", "paid 5", "paid 5", "Paid."]


async def test_a_client_that_comes_back_at_any_event_or_with_nothing_ends_with_the_same_messages(chat):
    script = [
        [Thinking("Su"), Thinking("m."), "Add", "ing.", Call("add", '{"a": 2,'), Arguments(' "b": 3}')],
        "Five.",
    ]
    async with chat(script) as (turn, _):
        asked = message("u1", "2 + 3?")
        async with opened(turn.url, asked) as stream:
            events = await stream.until()
        whole = await turn(messages=[], forwardedProps={"follow": True})
        assert [text for _, text, *_ in shown(whole)] == ["2 + 3?", "Sum.", "Adding.", "5", "Five."]
        for count, id in enumerate(stream.ids, 1):
            had = messages_after(events[:count], asked)
            assert shown(await turn(messages=had, after=id, forwardedProps={"follow": True})) == shown(whole)


async def test_the_pages_tool_and_a_resume_that_is_sent_again_after_a_failure(chat):
    tools = [{"name": "locate", "description": "Where the user is.", "parameters": {"type": "object"}}]
    async with chat([Call("locate", {}), Call("pay", {"amount": 5}), HttpError(400), "Paid."]) as (turn, _):
        (id,) = (await turn("Pay here.", tools=tools))["pending"]
        held = await turn(add={"id": "t", "role": "tool", "toolCallId": id, "content": "Oslo"}, tools=tools)
        yes = [
            {"interruptId": held["interrupts"][0]["id"], "status": "resolved", "payload": {"approved": True}}
        ]
        assert (await turn(resume=yes))["errors"] == ["BadRequestError"]
        held = await turn(resume=yes)
    assert [text for _, text, *_ in shown(held)] == ["Pay here.", "", "Oslo", "", "paid 5", "Paid."]


async def test_a_client_that_has_only_the_last_turn_is_given_the_others_in_order(chat):
    async with chat(["One.", "Two.", "Three."]) as (turn, _):
        await turn("a")
        await turn("b", messages=[])
        held = await turn("c")
    assert [text for _, text in shown(held)] == ["a", "One.", "b", "Two.", "c", "Three."]
