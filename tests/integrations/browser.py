"""The client's side of AG-UI, as far as the tests need it."""

import json
from contextlib import asynccontextmanager
from copy import deepcopy

import aiohttp

from midstream.integrations.ag_ui import Caller

HELLO = {"id": "u1", "role": "user", "content": "Hello."}


def run_input(*messages, **fields):
    return {"threadId": "thread", "runId": "run", "messages": messages or [HELLO], **fields}


class Stream:
    """`events` has what has been read so far, and `ids` their ids."""

    def __init__(self, response):
        self.events, self.ids, self._response = [], [], response

    async def until(self, kind=None):
        """Reads up to an event of that type, or to the end."""
        while line := (await self._response.content.readline()).decode():
            if line.startswith("id: "):
                self.ids.append(line[4:].strip())
            elif line.startswith("data: {"):
                self.events.append(json.loads(line[6:]))
                if self.events[-1]["type"] == kind:
                    return self.events
        assert kind is None, self.events
        return self.events


@asynccontextmanager
async def connected(method, url, body=None, user="ann", after=None, **headers):
    """Leaving the block disconnects."""
    headers |= {"authorization": user} | ({"last-event-id": after} if after else {})
    async with aiohttp.request(
        method, url, json=body, headers=headers, raise_for_status=True, read_bufsize=2**24
    ) as response:
        yield Stream(response)


def opened(url, *messages, user="ann", after=None, **fields):
    return connected("POST", url, run_input(*messages, **fields), user, after)


async def post(url, *messages, **fields):
    async with opened(url, *messages, **fields) as stream:
        return await stream.until()


async def follow(url, **fields):
    return await post(url, forwardedProps={"follow": True}, **fields)


async def fetch(url, method="GET", body=None, user="ann", **query):
    """The JSON of a 200, or else the status."""
    async with aiohttp.request(
        method, url, json=body, params=query, headers={"authorization": user}
    ) as response:
        return await response.json() if response.status == 200 else response.status


async def cancel(url, **fields):
    return await fetch(url, "POST", run_input(forwardedProps={"cancel": True}), **fields)


def text_of(events):
    return "".join(values(events, "TEXT_MESSAGE_CONTENT", "delta"))


async def steer(url, *messages, user="ann", **fields):
    body = run_input(*messages, forwardedProps={"steer": True}, **fields)
    async with aiohttp.request("POST", url, json=body, headers={"authorization": user}) as response:
        assert (await response.json()).keys() == {"messageId" if response.ok else "error"}
        return response.status


def values(events, kind, field):
    return [event[field] for event in events if event["type"] == kind]


def interrupts(events):
    return events[-1]["outcome"]["interrupts"]


def resolved(interrupt, **payload):
    return {"interruptId": interrupt["id"], "status": "resolved", "payload": payload}


def cancelled(interrupt):
    return {"interruptId": interrupt["id"], "status": "cancelled"}


async def by_header(scope):
    user = dict(scope["headers"]).get(b"authorization", b"").decode()
    return Caller(user, deps=user.upper()) if user else None


def message(id, content="And now?"):
    return {"id": id, "role": "user", "content": content}


def held(events, *earlier):
    """The messages that a client has after these events."""
    messages = {each["id"]: deepcopy(each) for each in earlier}
    calls = {}
    for event in events:
        id = event.get("parentMessageId") or event.get("messageId")
        match event["type"]:
            case "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT":
                role = "assistant" if event["type"].startswith("TEXT") else "reasoning"
                reply = messages.setdefault(id, {"id": id, "role": role})
                reply["content"] = reply.get("content", "") + event["delta"]
            case "TOOL_CALL_START":
                function = calls[event["toolCallId"]] = {"name": event["toolCallName"], "arguments": ""}
                reply = messages.setdefault(id, {"id": id, "role": "assistant"})
                others = [call for call in reply.get("toolCalls", ()) if call["id"] != event["toolCallId"]]
                described = {"metadata": event["metadata"]} if "metadata" in event else {}
                call = {"id": event["toolCallId"], "type": "function", "function": function, **described}
                reply["toolCalls"] = [*others, call]
            case "TOOL_CALL_ARGS":
                calls[event["toolCallId"]]["arguments"] += event["delta"]
            case "TOOL_CALL_RESULT":
                fields = {name: event[name] for name in ("role", "toolCallId", "content", "metadata")}
                messages[id] = {"id": id, **fields}
            case "MESSAGES_SNAPSHOT":
                messages = {each["id"]: deepcopy(each) for each in event["messages"]}
                calls = {c["id"]: c["function"] for m in messages.values() for c in m.get("toolCalls", ())}
    return list(messages.values())


def custom(events, name):
    return [event["value"] for event in events if event["type"] == "CUSTOM" and event["name"] == name]
