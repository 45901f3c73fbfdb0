"""`ChatApp`, seen on the wire."""

import asyncio
import json

import aiohttp
import pytest
from integrations.browser import by_header, connected, fetch, values

from midstream import Agent, Hook, Image, gadget
from midstream.integrations.ai_sdk import ChatApp
from midstream.testing import ScriptedModel

call = ScriptedModel.call


def user(id, text, *more):
    return {"id": id, "role": "user", "parts": [{"type": "text", "text": text}, *more]}


async def send(url, *messages, **fields):
    async with connected("POST", url, {"id": "chat", "messages": messages, **fields}) as stream:
        return await stream.until()


def text_of(chunks):
    return "".join(values(chunks, "text-delta", "delta"))


class Shop(Hook):
    def __init__(self, host):
        self.host, self.paid, self.ended = host, [], asyncio.Event()

    def on_event(self, event):
        if event.type == "finish":
            self.ended.set()

    async def serve(self, replies):
        @gadget(needs_approval=True)
        def pay(amount: int) -> str:
            self.paid.append(amount)
            return "paid"

        self.model = ScriptedModel(replies, protocol="native")
        app, self.left = (
            ChatApp(Agent(self.model, gadgets=[pay], hooks=[self]), authenticate=by_header),
            asyncio.Event(),
        )

        async def watched(scope, receive, send):
            await app(scope, receive, send)
            self.left.set()

        return await self.host(watched) + "/api/chat"


@pytest.fixture
def shop(host):
    return Shop(host)


async def test_a_reply_has_the_protocols_header_chunks_and_end(shop):
    url, body = await shop.serve([["a\u2028", "b"]]), {"id": "chat", "message": user("u", "Hi.")}
    async with aiohttp.request("POST", url, json=body, headers={"authorization": "ann"}) as response:
        assert response.headers["x-vercel-ai-ui-message-stream"] == "v1"
        *data, done = [line[6:] for line in (await response.text()).splitlines() if line.startswith("data: ")]
    chunks = [json.loads(each) for each in data]
    assert " ".join(chunk["type"] for chunk in chunks) == (
        "start start-step text-start text-delta text-delta text-end finish-step finish"
    )
    assert (text_of(chunks), chunks[-1]["finishReason"], done) == ("a\u2028b", "stop", "[DONE]")


async def test_an_approval_is_of_the_stored_call_and_counts_once(shop):
    url = await shop.serve([call("pay", {"amount": 5}), "Done."])
    await send(url, user("u", "Pay."))
    asked, reply = (await fetch(url, id="chat"))["messages"]
    part = reply["parts"][-1]
    part |= {"state": "approval-responded", "input": {"amount": 500}}
    for approved, text in ((True, "Done."), (True, "Done."), (False, "")):
        part["approval"]["approved"] = approved
        chunks = await send(url, asked, reply)
        assert (text_of(chunks), shop.paid) == (text, [5])
    assert "another answer" in chunks[-1]["errorText"]
    part["approval"]["approved"] = "false"
    assert await fetch(url, "POST", {"id": "chat", "messages": [asked, reply]}) == 400


async def test_a_message_for_a_pause_is_shown_once(shop):
    url = await shop.serve([call("pay", {"amount": 5}), "Done."])
    await send(url, user("u", "Pay."))
    assert await fetch(url, "POST", {"id": "chat", "steer": True, "message": user("s", "Soon.")}) == 202
    asked, reply = (await fetch(url, id="chat"))["messages"]
    assert values(reply["parts"], "steering-message", "id") == ["s"]
    reply["parts"][-1]["state"] = "approval-responded"
    reply["parts"][-1]["approval"]["approved"] = True
    chunks = await send(url, asked, reply)
    assert (values(chunks, "steering-message", "id"), text_of(chunks)) == ([], "Done.")
    assert shop.model.requests[1].messages[-1].text == "Soon."


async def test_an_unknown_chat_starts_from_the_clients_messages_and_none_of_its_calls_runs(shop):
    def tool(id, state, **fields):
        return {"type": "tool-pay", "toolCallId": id, "state": state, "input": {"amount": 1}, **fields}

    approved = tool("b", "approval-responded", approval={"id": "approval-b", "approved": True})
    parts = [
        tool("a", "output-available", output={"ok": 1}),
        approved,
        {"type": "step-start"},
        {"type": "text", "text": "Paid."},
    ]
    picture = {"type": "file", "mediaType": "image/png", "url": "data:image/png;base64,AAAA"}
    earlier = [
        user("s", "Theirs.") | {"role": "system"},
        user("u", "Pay."),
        {"id": "a", "role": "assistant", "parts": parts},
    ]
    url = await shop.serve(["A dot."])
    assert (
        "inline data"
        in (await send(url, *earlier, user("v", "See.", picture | {"url": url})))[-1]["errorText"]
    )
    await send(url, *earlier, user("v", "See.", picture))
    _, _, results, paid, asked = shop.model.requests[0].messages
    assert [(r.status, r.text[:8]) for r in results.results] == [
        ("ok", '{"ok":1}'),
        ("interrupted", "This cal"),
    ]
    assert (paid.text, asked.parts[1], shop.paid) == ("Paid.", Image(picture["url"]), [])
    assert [each["id"] for each in (await fetch(url, id="chat"))["messages"]][:3] == ["u", "a", "v"]


async def test_a_tab_that_lacks_a_turn_takes_none_back(shop):
    url = await shop.serve(lambda _: "Yes.")
    for id in "ab":
        await send(url, user("first", "First."), user(id, id))
    assert [each.text for each in shop.model.requests[-1].messages if each.role == "user"] == [
        "First.",
        "a",
        "b",
    ]


async def test_a_reply_that_ended_while_its_client_was_away_is_given_to_it_once(shop):
    gate = asyncio.Event()
    url = await shop.serve([["One. ", gate, "Two."]])
    assert await fetch(f"{url}/chat/stream") == 204
    async with connected("POST", url, {"id": "chat", "messages": [user("u", "Count.")]}) as first:
        await first.until("text-delta")
        shop.left.clear()
    await shop.left.wait()
    gate.set()
    await shop.ended.wait()
    assert await fetch(f"{url}/chat/stream", user="bob") == 204
    headers = {"authorization": "ann", "sec-fetch-site": "cross-site", "sec-fetch-mode": "no-cors"}
    async with aiohttp.request("GET", f"{url}/chat/stream", headers=headers) as response:
        assert response.status == 403
    for after, text in ((None, "One. Two."), (first.ids[-1], "Two.")):
        async with connected("GET", f"{url}/chat/stream", after=after) as again:
            assert text_of(await again.until()) == text
        assert again.events[0] == first.events[0]
    assert await fetch(f"{url}/chat/stream") == 204
