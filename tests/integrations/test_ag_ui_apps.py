"""What applications need, through the AG-UI app: media, checks, hand-offs, summaries and steering."""

import asyncio
import base64
import json
from contextlib import AsyncExitStack, asynccontextmanager

import pytest
from integrations.browser import (
    HELLO,
    by_header,
    cancelled,
    custom,
    held,
    interrupts,
    message,
    opened,
    post,
    resolved,
    steer,
    values,
)
from integrations.hosting import hosted

from midstream import (
    Agent,
    AuthenticationError,
    Citation,
    Document,
    GadgetContext,
    GadgetError,
    HostedCall,
    Image,
    InvalidOutput,
    Store,
    StreamInterrupted,
    ThinkingDelta,
    gadget,
)
from midstream.integrations.ag_ui import AgentApp
from midstream.testing import ScriptedModel

PDF = b"%PDF-1.4 An invoice."
DOT = Image("data:image/png;base64,AAAA")
call = ScriptedModel.call


def scripted(replies):
    return ScriptedModel(replies, protocol="native")


@pytest.fixture
async def serve():
    async def start(agent, **options):
        return await stack.enter_async_context(hosted(AgentApp(agent, authenticate=by_header, **options)))

    async with AsyncExitStack() as stack:
        yield start


def texts(messages):
    return [each["content"] for each in messages if each["role"] != "tool" and each.get("content")]


@gadget(needs_approval=True)
def pay() -> str:
    return "paid"


def connect(*_) -> str:
    raise ConnectionError("postgres://shop:hunter2@db")


def query() -> str:
    return connect()


async def test_of_all_exceptions_only_a_gadget_errors_words_reach_the_browser(serve, caplog):
    def refuse() -> str:
        raise GadgetError("No such order.")

    async def both() -> str:
        raise ExceptionGroup("Two.", [GadgetError("Out of stock."), OSError("hunter2")])

    gadgets = [
        query,
        refuse,
        both,
        pay,
        pay.with_options(name="guarded", needs_approval=connect),
        Agent(scripted([call("query"), "Not found."]), gadgets=[query]).as_gadget(name="clerk"),
        Agent(scripted([AuthenticationError("hunter2 is refused.")])).as_gadget(name="broken"),
    ]
    calls = [call(name) for name in ("query", "refuse", "both", "guarded", "pay")]
    calls += [call(name, {"task": "Look."}) for name in ("clerk", "broken")]
    cut = ["So", StreamInterrupted("hunter2", retry_after=0.001)]  # for a snapshot
    model = scripted([calls, [call("query"), call("unknown")], cut, "Sorry."])
    url = await serve(Agent(model, gadgets=gadgets))
    events = await post(url)
    events += await post(url, *held(events, HELLO), resume=[resolved(*interrupts(events), approved=True)])
    results = [
        each["content"]
        for each in values(events, "MESSAGES_SNAPSHOT", "messages")[-1]
        if each["role"] == "tool"
    ]
    assert (len(results), sum("went wrong" in text for text in results)) == (9, 5)
    assert ("No such order." in results, "hunter2" in json.dumps(events)) == (True, False)
    assert all(text in caplog.text for text in ("shop:hunter2@db", "hunter2 is refused"))
    assert "hunter2" not in repr(model.requests)


async def test_a_model_cannot_repeat_an_exception_even_after_a_hand_off_to_a_sub_agent(serve):
    model = scripted(lambda request: "".join(r.text for r in request.messages[-1].results) or call("query"))
    clerk = Agent(model, gadgets=[query]).as_gadget(name="clerk")
    desk = Agent(scripted([call("clerk", {"task": "Look."}), "Sorry."]), gadgets=[clerk]).as_handoff(
        name="desk"
    )
    events = await post(await serve(Agent(scripted([call("desk")]), gadgets=[desk])))
    assert "went wrong" in values(events, "TOOL_CALL_RESULT", "content")[-1]


@pytest.mark.parametrize("option", ["system_prompt", "check"])
async def test_a_callback_that_raises_is_logged_and_not_shown(serve, option):
    events = await post(await serve(Agent(scripted(["Hi."]), **{option: connect})))
    assert (events[-1]["code"], "hunter2" in json.dumps(events)) == ("ConnectionError", False)


async def test_deps_reach_the_prompt_and_the_choice_of_gadgets(serve, recwarn):
    @gadget(enabled=lambda deps: deps == "ANN")
    def whoami(context: GadgetContext[str]) -> str:
        return context.deps

    model = scripted(lambda _: "Hi.")
    url = await serve(Agent(model, gadgets=[whoami], system_prompt=lambda deps: f"Serve {deps}."))
    for user in ("ann", "bob"):
        await post(url, user=user)
    assert [(r.system, len(r.gadgets)) for r in model.requests] == [("Serve ANN.", 1), ("Serve BOB.", 0)]
    assert not recwarn


def document(data=PDF, **source):
    source = {
        "type": "data",
        "value": base64.b64encode(data).decode(),
        "mimeType": "application/pdf",
    } | source
    return {"type": "document", "source": source, "metadata": {"filename": "may.pdf"}}


async def test_media_go_both_ways_and_come_back_on_the_next_turn(serve):
    may, remote = Document.from_bytes(PDF, "may.pdf"), Image("https://example.com/a.png")

    def scan() -> list:
        return ["Three things.", DOT, may, remote]

    model = scripted([call("scan"), "Seen.", "Still seen."])
    url, first = await serve(Agent(model, gadgets=[scan])), message("u1", [document()])
    events = await post(url, first)
    assert model.requests[0].messages[0].parts == (may,)
    assert values(events, "TOOL_CALL_RESULT", "content") == [
        [
            {"type": "text", "text": "Three things."},
            {"type": "image", "source": {"type": "data", "value": "AAAA", "mimeType": "image/png"}},
            document(),
            {"type": "image", "source": {"type": "url", "value": remote.url}},
        ]
    ]
    await post(url, *held(events, first), message("u2"))
    (result,) = model.requests[2].messages[2].results
    assert (result.text, result.attachments) == ("Three things.", (DOT, may, remote))


async def test_a_document_that_cannot_be_used_is_refused_with_its_cause(serve, monkeypatch):
    monkeypatch.setattr("midstream._core.media.MAX_MEDIA_BYTES", 100)
    url = await serve(Agent(scripted([])))
    for part, cause in [
        (document(b"PK a Word file"), "not a PDF"),
        (document(PDF * 10), "larger than 100 bytes"),
        (document(value="é"), "base64"),
        (document(type="url", value=url), "inline data"),
        (document() | {"metadata": {"filename": 7}}, "name is a string"),
    ]:
        error = (await post(url, message("u1", [part])))[-1]
        assert (error["code"], cause in error["message"]) == ("invalid_input", True)


async def test_text_that_fails_its_check_is_withdrawn_even_at_the_end(serve):
    def polite(answer):
        if "Go away" in answer:
            raise InvalidOutput("Rule 7.")

    def look() -> str:
        return "seen"

    rude = ["Go ", ThinkingDelta("Hm."), "away."]
    model = scripted([["Looking.", call("look")], rude, "Welcome.", rude, rude])
    url = await serve(Agent(model, gadgets=[look], check=polite, max_repairs=1))
    assert texts(m for m in held(await post(url)) if m["role"] != "reasoning") == [
        "Hello.",
        "Looking.",
        "Welcome.",
    ]
    events = await post(url)
    assert texts(m for m in held(events) if m["role"] != "reasoning") == ["Hello."]
    assert (events[-1]["code"], "Rule 7" in json.dumps(events)) == ("InvalidOutput", False)


async def test_a_fall_back_keeps_the_calls_and_withdraws_what_followed_them(serve):
    ran = asyncio.Event()

    async def look() -> str:
        ran.set()
        return "seen"

    first = scripted([["Looking.", call("look"), ran, "It is", AuthenticationError("hunter2")]])
    events = await post(await serve(Agent(first, gadgets=[look], fallbacks=[scripted(["It is there."])])))
    assert texts(held(events)) == ["Hello.", "Looking.", "It is there."]
    assert (values(events, "TOOL_CALL_RESULT", "content"), "hunter2" in json.dumps(events)) == (
        ["seen"],
        False,
    )


async def test_searches_and_their_sources_are_told(serve):
    search, source = HostedCall("web_search", {"query": "tides"}), Citation("https://example.com", "Tides")
    broken = [search, "Low", source, StreamInterrupted("Cut.", retry_after=0.001)]
    events = await post(await serve(Agent(scripted([broken, [search, "High at six.", source]]))))
    assert custom(events, "hosted_call") == 2 * [{"name": "web_search", "input": {"query": "tides"}}]
    standing = {each["id"] for each in held(events)}
    assert [(c["url"], c["title"], c["messageId"] in standing) for c in custom(events, "citation")] == [
        (source.url, "Tides", False),
        (source.url, "Tides", True),
    ]


def desk(billing=lambda _: "Billing.", **options):
    """An agent that hands the conversation off when it is told to."""
    front = scripted(lambda r: call("billing") if r.messages[-1].text == "Transfer me." else "Front.")
    back = Agent.as_handoff(lambda: agent, name="front")
    handoff = Agent(scripted(billing), gadgets=[pay, back]).as_handoff(name="billing", **options)
    agent = Agent(front, gadgets=[handoff])
    return agent


TRANSFER = message("u1", "Transfer me.")


async def answer_to(url, *messages, **fields):
    return "".join(values(await post(url, *messages, **fields), "TEXT_MESSAGE_CONTENT", "delta"))


async def test_a_hand_off_holds_for_its_caller_and_thread_on_any_server(serve):
    store = Store()
    url, other = await serve(desk(), store=store), await serve(desk(), store=store)
    events = await post(url, TRANSFER)
    assert custom(events, "handoff") == [{"name": "billing"}]
    messages = [*held(events, TRANSFER), message("u2")]
    assert await answer_to(other, *messages) == "Billing."
    assert await answer_to(url, *messages) == "Billing."  # the same turn, asked for again
    assert await answer_to(url, *messages, user="bob") == "Front."
    assert await answer_to(url, *messages, threadId="another") == "Front."
    assert await answer_to(url, message("u1", "Hello instead.")) == "Front."
    assert await answer_to(url, *messages) == "Front."


async def test_a_hand_off_that_awaits_approval_cannot_be_claimed_by_the_client(serve):
    url = await serve(desk(needs_approval=True))
    events = await post(url, TRANSFER)
    (approval,) = interrupts(events)
    claim = {"id": "t", "role": "tool", "toolCallId": approval["toolCallId"], "content": "Handed off."}
    assert (
        await answer_to(url, *held(events, TRANSFER), claim, message("u2"), resume=[cancelled(approval)])
        == "Front."
    )


async def test_a_hand_off_outlasts_a_pause_and_ends_when_it_is_handed_back(serve):
    store = Store()
    url = await serve(desk([call("pay"), "Paid.", call("front")]), store=store)
    paused = await post(url, TRANSFER)
    messages = held(paused, TRANSFER)
    events = await post(url, *messages, resume=[resolved(*interrupts(paused), approved=True)])
    assert values(events, "TOOL_CALL_RESULT", "content") == ["paid"]
    assert await answer_to(url, *held(events, *messages), message("u3")) == "Front."


async def test_a_resumed_run_that_fails_before_its_calls_leaves_the_pause(serve):
    store = Store()
    url = await serve(desk([call("pay"), "Paid."]), store=store)
    lacking = await serve(Agent(scripted([])), store=store)
    resume = [resolved(*interrupts(await post(url, TRANSFER)), approved=True)]
    assert (await post(lacking, TRANSFER, resume=resume))[-1]["type"] == "RUN_ERROR"
    assert await answer_to(url, TRANSFER, resume=resume) == "Paid."


async def test_a_summary_is_written_once_and_stays_on_the_server(serve):
    model, writer = scripted(lambda _: "Yes."), scripted(lambda _: "They like trains.")
    url = await serve(Agent(model, summarize=writer, context_window=4_000))
    messages = []
    for n in range(12):
        messages += [message(f"u{n}"), {"id": f"a{n}", "role": "assistant", "content": "word " * 400}]
    for id in ("next", "last"):
        messages.append(message(id, f"The {id} question."))
        messages = held(await post(url, *messages), *messages)
    assert (len(writer.requests), len(messages), "trains" in json.dumps(messages)) == (1, 28, False)
    sent = [each.text for each in model.requests[1].messages]
    assert any("They like trains." in text for text in sent)
    assert sent[-3:] == ["The next question.", "Yes.", "The last question."]


@asynccontextmanager
async def held_at(url, gate, until="TEXT_MESSAGE_CONTENT"):
    """A run whose reply waits for the gate. Gives a list, which has its events once the block ends."""
    async with opened(url) as stream:
        yield await stream.until(until)
        gate.set()
        await stream.until()


async def test_only_its_own_caller_steers_a_run_and_the_message_takes_its_place(serve):
    gate = asyncio.Event()
    model = scripted([["In English.", gate], "En français."])
    url = await serve(Agent(model))
    french = message("u2", [{"type": "text", "text": "In French."}, document()])
    async with held_at(url, gate) as events:
        for stranger in ({"user": "bob"}, {"threadId": "another"}):
            assert await steer(url, message("u3"), **stranger) == 409
        assert await steer(url, french, user="") == 401
        for unusable in (message("u3", " "), message("u3", [document(b"")]), {**HELLO, "role": "system"}):
            assert await steer(url, unusable) == 400
        assert [await steer(url, HELLO, french) for _ in range(2)] == [202, 202]
    assert texts(held(events)) == ["Hello.", "In English.", french["content"], "En français."]
    assert [each.text for each in model.requests[1].messages] == ["Hello.", "In English.", "In French."]
    assert await steer(url, message("u3")) == 409


async def test_a_message_sent_as_the_run_pauses_is_shown_and_read_once(serve):
    gate = asyncio.Event()
    model = scripted([["Paying.", call("pay"), gate], "Here it is."])
    url = await serve(Agent(model, gadgets=[pay]))
    async with held_at(url, gate) as events:
        await steer(url, message("u2", "A receipt too."))
    assert texts(held(events)) == ["Hello.", "Paying.", "A receipt too."]
    await post(url, *held(events), resume=[resolved(*interrupts(events), approved=True)])
    assert [each.text for each in model.requests[1].messages] == ["Hello.", "Paying.", "", "A receipt too."]


async def test_a_run_that_fails_still_shows_each_message_that_it_accepted(serve):
    gate = asyncio.Event()
    url = await serve(Agent(scripted([["So", gate, AuthenticationError("No.")]])))
    async with held_at(url, gate) as events:
        assert [await steer(url, message(f"s{n}")) for n in range(21)] == [202] * 20 + [429]
    assert [each["id"] for each in held(events)[2:]] == [f"s{n}" for n in range(20)]
    assert events[-1]["type"] == "RUN_ERROR"


async def test_a_typed_answer_starts_over_after_a_message(serve):
    gate = asyncio.Event()
    url = await serve(Agent(scripted([["[1, 2, 3, ", gate, "4]"], ["[5", ", 6", "]"]])), output=list[int])
    async with held_at(url, gate, until="STATE_SNAPSHOT") as events:
        await steer(url, message("u2"))
    states = [state.get("output") for state in values(events, "STATE_SNAPSHOT", "snapshot")]
    assert [5] in states[states.index(None) :]
    assert events[-1]["result"] == [5, 6]
