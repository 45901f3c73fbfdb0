"""`ChatApp` under uvicorn, with the class behind `useChat`, which checks each chunk and each message."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from integrations.browser import fetch
from integrations.clients import driven
from starlette.applications import Starlette

from midstream import (
    Agent,
    AuthenticationError,
    CallDelta,
    Citation,
    Document,
    GadgetContext,
    GadgetError,
    HostedCall,
    StreamInterrupted,
    ThinkingDelta,
    gadget,
)
from midstream.gadgets import AskUser
from midstream.integrations.ai_sdk import ChatApp
from midstream.testing import ScriptedModel

pytestmark = [pytest.mark.real, pytest.mark.timeout(180)]

call = ScriptedModel.call
CUT = StreamInterrupted("Cut.", retry_after=0.001)


class Page:
    def __init__(self, host, tell):
        self.host, self.tell, self.paid = host, tell, []

    async def open(self, replies, *gadgets, scripts=False, body=None, **options):
        @gadget(needs_approval=True)
        def pay(amount: int) -> str:
            self.paid.append(amount)
            return f"paid {amount}"

        clerk = Agent(ScriptedModel([call("pay", {"amount": 9}), "Clerk paid."]), gadgets=[pay])
        self.model = ScriptedModel(replies, protocol="native")
        agent = Agent(self.model, gadgets=[pay, clerk.as_gadget(name="clerk"), *gadgets], scripts=scripts)
        site = Starlette()
        site.mount("/api/chat", ChatApp(agent, **options))
        self.api, self.body = f"{await self.host(site)}/api/chat", body
        await self.reload()

    async def reload(self):
        return await self.do("load", {"api": self.api, "body": self.body})

    async def do(self, action=None, given=None, until=None):
        self.held = await self.tell(action=action, given=given, until=until)
        return self.shown

    async def say(self, text, until=None, **more):
        return await self.do("sendMessage", {"text": text, **more}, until)

    async def decide(self, **decision):
        asked = next(part for part in self.parts if part.get("state") == "approval-requested")
        return await self.do("addToolApprovalResponse", {"id": asked["approval"]["id"], **decision})

    @property
    def parts(self):
        return [part for message in self.held["messages"] for part in message["parts"]]

    @property
    def shown(self):
        """Each part's text, or else its call's outcome or its type."""
        return [
            part.get("text") or part.get("output") or part.get("state") or part["type"]
            for part in self.parts
            if part["type"] != "step-start"
        ]


@pytest.fixture
async def page(host, node_modules):
    async with AsyncExitStack() as stack:
        yield Page(host, await stack.enter_async_context(driven("ai_sdk_client.mjs", node_modules)))


async def test_text_reasoning_calls_sources_data_and_files_are_the_same_after_a_reload(page):
    def weather(city: str, context: GadgetContext) -> dict:
        context.progress("Asking.", {"done": 0.5})
        return {"degrees": 3}

    def chart() -> list:
        return ["A chart.", Document.from_bytes(b"%PDF-1.4" + bytes(100_000), "chart.pdf")]

    def broken() -> str:
        raise GadgetError("No.")

    written = [CallDelta(0, '{"city": "Os', "weather"), CallDelta(0, 'lo"}')]
    source = [HostedCall("web_search", {"query": "Oslo"}), "Cold.", Citation("https://example.com")]
    await page.open(
        [[ThinkingDelta("Hm."), "Looking.", *written], call("chart"), call("broken"), source],
        weather,
        chart,
        broken,
    )
    shown = await page.say("Weather?")
    assert shown == [
        *("Weather?", "Hm.", "Looking.", {"degrees": 3}, "data-progress", "A chart.", "file", "output-error"),
        *("data-hosted-call", "Cold.", "source-url"),
    ]
    assert [part["data"].get("message") or part["data"]["data"] for part in page.held["data"][:2]] == [
        "Asking.",
        {"done": 0.5},
    ]
    assert (page.held["asked"], page.held["requests"], page.held["errors"]) == ([], 1, [])
    ids = [message["id"] for message in page.held["messages"]]
    assert (await page.reload(), [message["id"] for message in page.held["messages"]]) == (shown, ids)
    assert await page.do("resumeStream") == shown


async def test_withdrawn_text_and_a_cut_call_are_taken_out(page):
    ran = asyncio.Event()

    async def look() -> str:
        ran.set()
        return "seen"

    half = CallDelta(5, '{"amo', "pay")
    await page.open(
        [["Wrong", half, CUT], ["Looking.", call("look"), ran, "It is", half, CUT], "There."], look
    )
    assert await page.say("Where?") == ["Where?", "Looking.", "seen", "There."]


@pytest.mark.parametrize("reloads", [False, True])
async def test_approvals_are_sent_unasked_though_another_call_waits_behind_them(page, reloads):
    def close() -> str:
        return "closed"

    calls = ["Paying.", call("pay", {"amount": 1}), call("close"), call("pay", {"amount": 2})]
    await page.open([calls, "Done."], gadget(close, exclusive=True), describe=lambda call: {"sum": 1})
    await page.say("Pay.")
    if reloads:
        await page.reload()
    assert page.parts[-1]["approval"]["descriptor"] == {"sum": 1}
    await page.decide(approved=True)
    shown = await page.decide(approved=False, reason="Too much.")
    assert (shown, page.paid) == (["Pay.", "Paying.", "closed", "paid 1", "output-denied", "Done."], [1])
    assert page.model.requests[1].messages[-1].results[2].text.endswith("Too much.")


async def test_a_script_and_a_sub_agent_pause_again_and_again(page):
    code = "for n in (1, 2):\n    await pay(amount=n)\nawait clerk(task='Pay.')"
    await page.open([call("RunScript", {"code": code}), "Done."], scripts=True)
    await page.say("Pay.")
    for _ in range(3):
        shown = await page.decide(approved=True)
    assert (page.paid, page.held["errors"], len(page.held["messages"])) == ([1, 2, 9], [], 2)
    assert sorted(shown) == sorted(
        ["Pay.", "paid 1", "paid 2", "paid 9", "Clerk paid.", "Clerk paid.", "Done."]
    )


async def test_a_new_message_denies_an_approval_and_its_old_button_runs_nothing(page):
    await page.open([call("pay", {"amount": 1}), "Cancelled."])
    await page.say("Pay.")
    assert (await page.say("No, do not."))[-1] == "Cancelled."
    await page.decide(approved=True)
    await page.do("sendMessage")
    assert ("not open" in page.held["errors"][0], page.paid) == (True, [])


async def test_the_page_runs_its_own_tool_and_answers_a_question(page):
    tools = {"locate": {"description": "Where the user is.", "parameters": {"type": "object"}}}
    calls = [call("locate"), call("AskUser", {"question": "Why?"})]
    await page.open([[call("locate"), CUT], calls, "Done."], AskUser, body={"tools": tools})
    await page.say("Here?")
    locate, question = page.held["asked"]
    assert question["input"] == {"question": "Why?"}
    for asked, output in ((locate, {"city": "Oslo"}), (question, "Rent.")):
        shown = await page.do("addToolOutput", {"toolCallId": asked["toolCallId"], "output": output})
    assert (shown[-3:], page.held["requests"]) == ([{"city": "Oslo"}, "Rent.", "Done."], 2)
    assert [r.text for r in page.model.requests[-1].messages[-1].results] == ['{"city":"Oslo"}', "Rent."]


@pytest.mark.parametrize("reloads", [False, True])
async def test_a_stream_is_resumed_and_steered(page, reloads):
    gate = asyncio.Event()
    await page.open([["One. ", gate, "Two."], "Trois."])
    await page.say("Count.", until="One.")
    await page.do("stop")
    steering = {"id": "s", "role": "user", "parts": [{"type": "text", "text": "In French."}]}
    assert (
        await fetch(f"{page.api}/", "POST", {"id": "a chat/1", "steer": True, "messages": [steering]}) == 202
    )
    if reloads:
        await page.reload()
    gate.set()
    shown = await page.do("resumeStream")
    assert shown == ["Count.", "One. Two.", "steering-message", "Trois."]
    assert await page.reload() == shown


async def test_stop_a_new_message_a_failure_regenerate_and_edit(page):
    await page.open([["So", asyncio.Event()], AuthenticationError("hunter2"), "Again.", "Edited."])
    await page.say("One.", until="So")
    await page.do("stop")
    await page.say("Two.")
    assert page.held["errors"] == ["The agent failed. The server's log has the cause."]
    assert await page.do("regenerate") == ["One.", "So", "Two.", "Again."]
    shown = await page.say("Zero.", messageId=page.held["messages"][0]["id"])
    assert shown == await page.reload() == ["Zero.", "Edited."]
    assert [message.text for message in page.model.requests[-1].messages] == ["Zero."]


async def test_an_object_grows_and_is_repaired(page):
    await page.open([["[1, ", '"two"]'], ["[1, ", "2]"]], output=list[int])
    assert await page.say("Count.") == ["Count.", "data-output"]
    (output,) = (part["data"] for part in page.parts if part["type"] == "data-output")
    assert (output, page.held["messages"][-1]["metadata"]["stopReason"]) == ([1, 2], "done")
