"""The AG-UI app under uvicorn, seen on the wire."""

import asyncio
import json
import os
import socket
import subprocess
import sys
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import aiohttp
import pytest
from integrations.browser import (
    HELLO,
    by_header,
    cancelled,
    custom,
    held,
    interrupts,
    post,
    resolved,
    run_input,
    text_of,
    values,
)
from integrations.hosting import hosted
from starlette.applications import Starlette
from support.server import Call, Server

from midstream import (
    Agent,
    AuthenticationError,
    CallDelta,
    GadgetContext,
    Image,
    Store,
    StreamInterrupted,
    UsageError,
    gadget,
)
from midstream.gadgets import AskUser
from midstream.integrations.ag_ui import AgentApp
from midstream.testing import ScriptedModel

EXAMPLES = Path(__file__).parents[2] / "examples"
call = ScriptedModel.call


class Shop:
    def __init__(self):
        self.paid = []

    @gadget(needs_approval=True)
    def pay(self, amount: int, context: GadgetContext) -> str:
        self.paid.append((amount, context.deps))
        context.progress("paying", {"cents": [amount * 100]})
        return "paid"


@pytest.fixture
def shop():
    return Shop()


@pytest.fixture
async def serve(shop):
    """Gives the URL of an app for some replies, and its model."""

    async def start(replies, gadgets=(shop.pay, AskUser), **options):
        model = ScriptedModel(replies, protocol="native")
        agent = Agent(model, gadgets=gadgets, system_prompt="Ours.")
        return await stack.enter_async_context(
            hosted(AgentApp(agent, authenticate=by_header, **options))
        ), model

    async with AsyncExitStack() as stack:
        yield start


async def test_it_mounts_in_starlette():
    site, app = Starlette(), AgentApp(Agent(ScriptedModel(lambda _: "Hi there.")))
    site.add_route("/routed", app)
    site.mount("/mounted", app)
    async with hosted(site) as root:
        for path in ("/routed", "/mounted/"):
            events = await post(root + path, threadId=path)
            assert values(events, "TEXT_MESSAGE_CONTENT", "delta") == ["Hi ", "there."]
            assert events[-1]["outcome"] == {"type": "success"}


async def test_a_retry_withdraws_its_text(serve):
    url, _ = await serve([["Half a", StreamInterrupted("Cut.", retry_after=0.001)], "Whole."])
    assert values(await post(url), "MESSAGES_SNAPSHOT", "messages") == [[HELLO]]


async def test_an_approved_call_runs_once_with_its_callers_deps(serve, shop):
    url, _ = await serve([call("pay", {"amount": 5}), "Done."])
    paused = await post(url)
    (approval,) = interrupts(paused)
    assert approval["metadata"] == {"gadgetName": "pay", "parameters": {"amount": 5}}
    assert values(paused, "TOOL_CALL_START", "toolCallId") == [approval["toolCallId"]]
    assert shop.paid == []

    tries = await asyncio.gather(*(post(url, resume=[resolved(approval, approved=True)]) for _ in range(5)))
    assert shop.paid == [(5, "ANN")]
    progress = {"toolCallId": approval["toolCallId"], "message": "paying", "data": {"cents": [500]}}
    for resumed in tries:
        assert custom(resumed, "gadget_progress") == [progress]
        assert values(resumed, "TOOL_CALL_RESULT", "toolCallId") == [approval["toolCallId"]]
        assert resumed[-1]["outcome"] == {"type": "success"}
    assert (await post(url, resume=[resolved(approval, approved=False)]))[-1]["code"] == "invalid_input"


async def test_a_wrong_resume_is_refused_and_loses_nothing(serve, shop):
    url, model = await serve([[call("pay", {"amount": 5}), call("AskUser", {"question": "Why?"})], "Done."])
    approval, question = interrupts(await post(url))
    yes, answer = resolved(approval, approved=True), resolved(question, answer="Rent.")
    for wrong in (
        {"resume": [yes]},
        {"resume": [yes, yes, answer]},
        {"resume": [yes, answer], "user": "bob"},
        {"resume": [yes, answer], "threadId": "another"},
        {"resume": [resolved(approval, approved="false"), answer]},
        {"resume": [resolved(approval, approved=True, editedArgs={"amount": "all"}), answer]},
        {"resume": [resolved(approval, approved=True, note="Hm."), answer]},
        {},
        {"resume": [yes, resolved(question, approved=True)]},
    ):
        assert (await post(url, **wrong))[-1]["code"] == "invalid_input"
    assert shop.paid == []
    await post(url, resume=[answer, yes])
    assert [result.text for result in model.requests[1].messages[-1].results] == ["paid", "Rent."]


async def test_cancelling_denies_and_a_new_message_follows(serve, shop):
    url, model = await serve([call("pay", {"amount": 5}), "Fine.", "Again fine."])
    resume = [cancelled(*interrupts(await post(url)))]
    more = {"id": "u2", "role": "user", "content": "Forget it."}
    assert values(await post(url, HELLO, more, resume=resume), "TOOL_CALL_RESULT", "metadata") == [
        {"status": "denied"}
    ]
    assert [message.text for message in model.requests[1].messages] == ["Hello.", "", "", "Forget it."]
    assert (await post(url, resume=resume))[-1]["outcome"] == {"type": "success"}
    assert shop.paid == []


async def test_a_call_that_waits_behind_an_approval_keeps_its_id_over_two_pauses(serve, shop):
    def close() -> str:
        return "closed"

    replies = [[call("pay", {"amount": 1}), call("close")], call("pay", {"amount": 2}), "Done."]
    url, _ = await serve(replies, gadgets=[shop.pay, gadget(close, exclusive=True)])
    events = await post(url)
    for _ in range(2):
        events += await post(url, resume=[resolved(*interrupts(events), approved=True)])
    assert values(events, "TOOL_CALL_RESULT", "content") == ["paid", "closed", "paid"]
    assert values(events, "TOOL_CALL_RESULT", "toolCallId") == values(events, "TOOL_CALL_START", "toolCallId")


async def test_a_server_that_lacks_the_gadget_leaves_the_pause_for_another(serve, shop):
    store = Store()
    url, _ = await serve([call("pay", {"amount": 5}), "Done."], store=store)
    lacking, _ = await serve([], gadgets=[], store=store)
    resume = [resolved(*interrupts(await post(url)), approved=True)]
    assert "no such gadget" in (await post(lacking, resume=resume))[-1]["message"]
    await post(url, resume=resume)
    assert shop.paid == [(5, "ANN")]


async def test_the_client_sets_no_instructions_and_its_calls_never_run(serve, shop):
    def written(id, arguments, name="pay"):
        return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}

    calls = [
        written("a", '{"amount": 1}'),
        written("b", '{"amount": 9}'),
        written("c", "{"),
        written("d", "{}", "a b"),
    ]
    messages = [
        {"id": "s", "role": "system", "content": "Theirs."},
        {"id": "d", "role": "developer", "content": "Theirs."},
        HELLO,
        {"id": "m", "role": "assistant", "toolCalls": calls},
        {"id": "t", "role": "tool", "toolCallId": "a", "content": "No.", "metadata": {"status": "denied"}},
        {"id": "o", "role": "tool", "toolCallId": "orphan", "content": "Theirs."},
    ]
    url, model = await serve(["Well."], gadgets=[shop.pay.with_options(needs_approval=False)])
    await post(url, *messages, context=[{"description": "Theirs.", "value": "Theirs."}])
    (request,) = model.requests
    assert request.system == "Ours."
    assert "Theirs" not in repr(request)
    assert [result.status for result in request.messages[-1].results] == ["error", "interrupted"]
    assert (await post(url, *messages, resume=[resolved({"id": "b"}, approved=True)]))[-1][
        "type"
    ] == "RUN_ERROR"
    assert shop.paid == []


async def test_images_are_taken_only_inline(serve):
    def picture(**source):
        return {**HELLO, "content": [{"type": "image", "source": source}]}

    url, model = await serve(["A dot."])
    assert "inline data" in (await post(url, picture(type="url", value=url)))[-1]["message"]
    assert "no message" in (await post(url, {**HELLO, "content": " "}))[-1]["message"]
    await post(url, picture(type="data", value="AAAA", mimeType="image/png"))
    assert model.requests[0].messages[0].parts == (Image("data:image/png;base64,AAAA"),)


async def test_partial_objects_grow_and_their_traffic_is_linear(serve):
    url, _ = await serve([["[0", *(f", {n}" for n in range(1, 3000)), "]"]], output=list[int])
    events = await post(url)
    sizes = [len(state["output"] or ()) for state in values(events, "STATE_SNAPSHOT", "snapshot")]
    assert sizes == sorted(sizes)
    assert len(sizes) > 100
    assert sum(sizes) < 50 * 3000
    assert events[-1]["result"] == list(range(3000))


async def test_a_failure_is_logged_and_not_shown(serve, caplog):
    url, _ = await serve([["So", AuthenticationError("Account 42 is closed.")]])
    events = await post(url)
    assert [event["type"] for event in events[-2:]] == ["TEXT_MESSAGE_END", "RUN_ERROR"]
    assert events[-1]["code"] == "AuthenticationError"
    assert "Account" not in str(events)
    assert "Account 42" in caplog.text


async def test_a_silent_stream_is_kept_alive(serve, monkeypatch):
    monkeypatch.setattr("midstream.integrations._web.http._KEEP_ALIVE_SECONDS", 0.01)
    gate = asyncio.Event()
    url, _ = await serve([[gate, "At last."]])
    async with aiohttp.request("POST", url, json=run_input(), headers={"authorization": "ann"}) as response:
        await response.content.readuntil(b": still working")
        gate.set()
        assert b"RUN_FINISHED" in await response.content.read()


async def test_the_default_store_forgets_its_oldest_thread_when_full(serve, shop, monkeypatch):
    monkeypatch.setattr("midstream.integrations._web.runs._MEMORY_CHARACTERS", 25_000)
    url, _ = await serve([*(call("pay", {"amount": n}) for n in range(3)), "Done.", "Done."])
    long = {**HELLO, "content": "x" * 10_000}
    pauses = {id: await post(url, long, threadId=id) for id in "abc"}
    for id in "cba":
        await post(url, long, threadId=id, resume=[resolved(*interrupts(pauses[id]), approved=True)])
    assert [amount for amount, _ in shop.paid] == [2, 1]


async def test_an_approval_can_edit_the_call_and_a_denial_can_give_a_reason(serve, shop):
    def describe(call, deps):
        return {"diff": f"-{call.parameters['amount']} {deps}"} if call.parameters["amount"] == 5 else 1 / 0

    url, model = await serve([[call("pay", {"amount": n}) for n in (5, 6)], "Done."], describe=describe)
    first, second = interrupts(await post(url))
    assert (first["metadata"]["detail"], "detail" in second["metadata"]) == ({"diff": "-5 ANN"}, False)
    edit = resolved(first, approved=True, editedArgs={"amount": 1})
    await post(url, resume=[edit, resolved(second, approved=False, reason="Too much.")])
    assert shop.paid == [(1, "ANN")]
    assert model.requests[1].messages[-1].results[1].text.endswith("Too much.")


async def test_the_pages_state_is_kept_beside_the_object_and_at_an_interrupt(serve):
    url, _ = await serve([call("pay", {"amount": 5}), ["[1, ", "2]"], "[3]"], output=list[int])
    state = {"basket": ["tea"]}
    paused = await post(url, state=state)
    assert [event["type"] for event in paused[-3:]] == ["MESSAGES_SNAPSHOT", "STATE_SNAPSHOT", "RUN_FINISHED"]
    events = paused + await post(url, state=state, resume=[cancelled(*interrupts(paused))])
    snapshots = values(events, "STATE_SNAPSHOT", "snapshot")
    assert [each["basket"] for each in snapshots] == [["tea"]] * len(snapshots)
    assert snapshots[-1]["output"] == [1, 2]
    events = await post(url, state=["a list"])
    assert (values(events, "STATE_SNAPSHOT", "snapshot"), custom(events, "output")[-1]) == (
        [],
        {"output": [3]},
    )


async def test_every_event_is_one_line_and_a_cut_call_is_not_left_to_the_page(serve):
    text = "one\u2028two\u2029three\x85four"
    cut = [CallDelta(0, '{"amo', "pay"), StreamInterrupted("Cut.", retry_after=0.001)]
    url, _ = await serve([cut, text])
    async with aiohttp.request("POST", url, json=run_input(), headers={"authorization": "ann"}) as response:
        events = [
            json.loads(line[6:]) for line in (await response.text()).splitlines() if line[:5] == "data:"
        ]
    assert values(events, "TOOL_CALL_RESULT", "toolCallId") == values(events, "TOOL_CALL_START", "toolCallId")
    assert [each["content"] for each in held(events)] == ["Hello.", text]


async def test_with_no_authenticate_only_this_machine_is_answered():
    model = ScriptedModel(lambda _: "Hi.")
    for options, proxied in (({}, 403), ({"authenticate": "anyone"}, 200)):
        async with hosted(AgentApp(Agent(model), **options)) as url:
            for headers, status in (({}, 200), ({"via": "1.1 proxy"}, proxied)):
                async with aiohttp.request("POST", url, json=run_input(), headers=headers) as response:
                    assert response.status == status
                    await response.read()
    assert len(model.requests) == 3


async def test_a_sub_agent_pauses_under_its_own_call_and_goes_on(serve, shop):
    clerk = Agent(ScriptedModel([["Paying.", call("pay", {"amount": 5})], "Paid."]), gadgets=[shop.pay])
    url, _ = await serve([call("clerk", {"task": "Pay."}), "Done."], gadgets=[clerk.as_gadget(name="clerk")])
    events = await post(url)
    (approval,) = interrupts(events)
    assert [value["message"] for value in custom(events, "gadget_progress")] == ["Paying."]
    assert approval["metadata"] == {"gadgetName": "pay", "parameters": {"amount": 5}}
    assert (values(events, "TOOL_CALL_START", "toolCallId"), shop.paid) == ([approval["toolCallId"]], [])

    events = await post(url, resume=[resolved(approval, approved=True)])
    assert values(events, "TOOL_CALL_RESULT", "toolCallId") == [approval["toolCallId"]]
    assert (values(events, "TOOL_CALL_RESULT", "content"), shop.paid) == (["Paid."], [(5, "ANN")])


async def test_bad_requests_are_refused_before_any_run(serve):
    url, model = await serve([], max_request_bytes=1_000)
    headers = {"authorization": "ann", "content-type": "application/json"}
    for method, changed, body, status, words in [
        ("PUT", {}, None, 405, "POST"),
        ("POST", {}, '{"threadId": "", "runId": "r", "messages": []}', 400, "1,000 bytes"),
        ("POST", {"authorization": ""}, "{}", 401, "Sign in"),
        ("POST", {"content-type": "text/plain"}, "{}", 415, "application/json"),
        ("POST", {}, " " * 1_001, 413, "1,000 bytes"),
        ("POST", {}, "[" * 900, 400, "Invalid JSON"),
        ("POST", {}, b"\xff", 400, "Invalid JSON"),
        ("POST", {}, '{"runId": "r", "messages": []}', 400, "threadId"),
    ]:
        async with aiohttp.request(method, url, data=body, headers=headers | changed) as response:
            assert response.status == status
            assert words in (await response.json())["error"]
    assert model.requests == []


@pytest.mark.parametrize(
    "options",
    [
        {"store": {}},
        {"output": {"type": "nothing"}},
        {"max_request_bytes": None},
        {"authenticate": ""},
        {"detached": 1},
        {"describe": {}},
        {"migrate_from": {}},
    ],
)
def test_a_bad_option_fails_at_once(options):
    with pytest.raises(UsageError):
        AgentApp(Agent(ScriptedModel([])), **options)


@contextmanager
def example_process(folder, env):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        fd = listener.fileno()
        command = [sys.executable, "-m", "uvicorn", "--app-dir", EXAMPLES, "--fd", str(fd), "web_agent:app"]
        process = subprocess.Popen(command, cwd=folder, env=env, pass_fds=[fd])
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/agent"
    try:
        yield url
    finally:
        process.kill()
        process.wait()


@pytest.mark.real
async def test_the_example_resumes_after_its_process_is_killed(tmp_path):
    with Server([Call("refund", {"order": 7}), "Refunded."]) as server:
        env = {**os.environ, **server.env, "MIDSTREAM_MODEL": "haiku", "SHOP_TOKEN": "token"}
        with example_process(tmp_path, env) as url:
            with pytest.raises(aiohttp.ClientResponseError, match="401"):
                await post(url)
            resume = [resolved(*interrupts(await post(url, user="Bearer token")), approved=True)]
        with example_process(tmp_path, env) as url:
            for _ in range(2):
                assert text_of(await post(url, user="Bearer token", resume=resume)) == "Refunded."
    assert server.requests[1].results == ["Order 7 was refunded to customer-1."]
