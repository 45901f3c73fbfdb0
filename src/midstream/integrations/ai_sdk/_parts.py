"""A view's items as the parts of the AI SDK's messages."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from pydantic_core import from_json

from midstream import Document
from midstream.integrations._web.http import Json
from midstream.integrations._web.items import Aside, Attachment, Call, Item, Request, Said, Speech, Step
from midstream.integrations._web.view import View


def messages(view: View, address: str) -> list[Json]:
    found: list[Json] = []
    for turn in view.turns:
        if turn.prompt:
            found.append({"id": turn.prompt.id, "role": "user", "parts": user_parts(turn.prompt, address)})
        pending = view.pending if turn is view.turn else []
        waiting = {request.call for request in pending}
        parts = [part for item in turn.items if item not in waiting for part in _parts(item, address)]
        if pending:  # `useChat` sends answers by itself only when the last step has nothing else open
            parts += [{"type": "step-start"}, *map(_waiting_call, pending)]
        if turn.output is not None:
            parts.append(output_part(turn.output))
        if parts:
            found.append({"id": turn.id, "role": "assistant", "parts": parts, "metadata": turn.totals()})
    return found


def user_parts(said: Said, address: str) -> list[Json]:
    return [{"type": "text", "text": p} if isinstance(p, str) else file_part(p, address) for p in said.parts]


def steering_part(said: Said, address: str) -> Json:
    return {"type": "steering-message", "id": said.id, "parts": user_parts(said, address)}


def file_part(attachment: Attachment, address: str) -> Json:
    named = {"filename": attachment.media.name} if isinstance(attachment.media, Document) else {}
    return {
        "type": "file",
        "mediaType": attachment.media_type or "image/*",
        "url": attachment.url(address),
        **named,
    }


def aside_part(aside: Aside) -> Json:
    if aside.kind != "citation":
        return {"type": f"data-{aside.kind.replace('_', '-')}", "id": aside.id, "data": aside.value}
    titled = {"title": aside.value["title"]} if aside.value["title"] else {}
    return {"type": "source-url", "sourceId": aside.id, "url": aside.value["url"], **titled}


def progress_part(call: Call) -> Json:
    return {"type": "data-progress", "id": call.id, "data": {"toolCallId": call.id, "data": call.data}}


def output_part(value: Any) -> Json:
    return {"type": "data-output", "id": "output", "data": value}


def call_fields(call: Call) -> Json:
    """`providerExecuted` keeps the page from running the call, and from posting when it has its result."""
    nested = {"toolMetadata": {"parentToolCallId": call.parent.id}} if call.parent else {}
    return {"toolCallId": call.id, "providerExecuted": True, **nested}


def outcome(call: Call) -> tuple[str, Json]:
    """The state of a call that has its result, and the fields of that state."""
    assert call.result
    status, text = call.result.status, call.result.text
    if status != "ok":
        return ("output-denied", {}) if status == "denied" else ("output-error", {"errorText": text})
    with suppress(ValueError):
        if text.startswith(("{", "[")):
            return "output-available", {"output": from_json(text, allow_inf_nan=False)}
    return "output-available", {"output": text}


def _parts(item: Item, address: str) -> Iterator[Json]:
    match item:
        case Step():
            yield {"type": "step-start"}
        case Said():
            yield steering_part(item, address)
        case Speech(kind="text" | "reasoning") if item.pieces:
            yield {"type": item.kind, "text": item.text, "state": "done"}
        case Aside():
            yield aside_part(item)
        case Call():
            yield _call_part(item)
            if item.data is not None:
                yield progress_part(item)
            yield from (file_part(attachment, address) for attachment in item.attachments)


def _call_part(call: Call) -> Json:
    part = {"type": f"tool-{call.name}", **call_fields(call), "input": call.parameters}
    if not call.result:
        return part | {"state": "input-streaming" if call.parameters is None else "input-available"}
    state, fields = outcome(call)
    if state == "output-denied":
        fields = {"approval": {"id": f"approval-{call.id}", "approved": False}}
    return part | {"state": state, **fields}


def _waiting_call(request: Request) -> Json:
    part = _call_part(request.call) | {"input": request.written.parameters}
    if request.wait != "approval":
        return part | {"providerExecuted": False}
    described = {} if request.detail is None else {"descriptor": request.detail}
    return part | {"state": "approval-requested", "approval": {"id": request.id, **described}}
