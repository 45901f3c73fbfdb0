"""A view's items as AG-UI's messages and interrupts."""

from __future__ import annotations

from midstream import Document
from midstream._core.media import split_data_url
from midstream.integrations._web.http import Json, as_json
from midstream.integrations._web.items import (
    Aside,
    Attachment,
    Call,
    Request,
    Said,
    Speech,
    Step,
    Turn,
    milliseconds,
)
from midstream.integrations._web.view import View

_ANSWER = {
    "type": "object",
    "properties": {"answer": {"type": "string"}},
    "required": ["answer"],
    "additionalProperties": False,
}
_DECISION = {
    "type": "object",
    "properties": {
        "approved": {"type": "boolean"},
        "editedArgs": {
            "type": "object",
            "description": "With an approval: all the arguments to run it with.",
        },
        "reason": {"type": "string", "description": "With a denial: why, for the model."},
    },
    "required": ["approved"],
    "additionalProperties": False,
}


def is_shown(call: Call) -> bool:
    """An interrupt names a sub-agent's call itself. Only one that the page must run has to be a tool call."""
    return call.relays in (None, "result")


def shown_id(call: Call) -> str:
    return call.id if is_shown(call) or not call.parent else shown_id(call.parent)


def messages(view: View, address: str) -> list[Json]:
    found: dict[str, Json] = {}
    calls: dict[str, list[Call]] = {}
    for item in (item for turn in view.turns for item in (turn.prompt, *turn.items)):
        if isinstance(item, Said):
            found[item.id] = {"id": item.id, "role": "user", "content": _content(item.parts, address)}
        elif isinstance(item, Speech) and item.pieces:
            role = "reasoning" if item.kind == "reasoning" else "assistant"
            found[item.id] = {"id": item.id, "role": role, "content": item.text}
        elif isinstance(item, Call) and is_shown(item):
            reply = found.setdefault(item.reply_id, {"id": item.reply_id, "role": "assistant"})
            reply.setdefault("toolCalls", []).append(_tool_call(item))
            calls.setdefault(item.reply_id, []).append(item)
    ordered = []
    for id, message in found.items():
        ended = sorted((c for c in calls.get(id, ()) if c.result), key=lambda c: (c.ended or 0, c.children))
        ordered += [message, *({"id": result_id(call), **result_fields(call, address)} for call in ended)]
    return ordered


def result_id(call: Call) -> str:
    return f"{call.id}:result"


def result_fields(call: Call, address: str) -> Json:
    assert call.result
    return {
        "role": "tool",
        "toolCallId": call.id,
        "content": _content([call.result.text, *call.attachments], address),
        "metadata": {"status": call.result.status},
    }


def call_metadata(call: Call) -> Json | None:
    return {"parentToolCallId": shown_id(call.parent)} if call.parent else None


def citation(aside: Aside) -> Json:
    return {"messageId": aside.speech and aside.speech.id, **aside.value}


def interrupts(view: View) -> list[Json]:
    return [_interrupt(request) for request in view.pending if request.wait != "result"]


def pending_calls(view: View) -> list[str]:
    return [request.call.id for request in view.pending if request.wait == "result"]


def turn_summary(turn: Turn, totals: Json) -> Json:
    """What messages do not tell: how it ended, what it cost, and when the model wrote and each call ran."""
    return {
        "id": turn.id,
        "messageId": turn.prompt and turn.prompt.id,
        **_span(turn.started, turn.ended),
        **totals,
        "error": turn.error and turn.error.code,
        "output": turn.output,
        "sources": [citation(i) for i in turn.items if isinstance(i, Aside) and i.kind == "citation"],
        "writing": [_span(i.started, i.ended) for i in turn.items if isinstance(i, Step) and i.started],
        "calls": [_timed(item) for item in turn.items if isinstance(item, Call) and is_shown(item)],
    }


def _timed(call: Call) -> Json:
    result = call.result
    started = call.ended - result.seconds if result and call.ended else None
    return {
        "toolCallId": call.id,
        "name": call.name,
        **_span(started, call.ended),
        "status": result and result.status,
    }


def _span(started: float | None, ended: float | None) -> Json:
    return {"startedAt": milliseconds(started), "endedAt": milliseconds(ended)}


def _interrupt(request: Request) -> Json:
    shared, call = {"id": request.id, "toolCallId": shown_id(request.call)}, request.written
    if request.wait == "question":
        return {**shared, "reason": "input_required", "message": request.question, "responseSchema": _ANSWER}
    detail = {} if request.detail is None else {"detail": request.detail}
    return {
        **shared,
        "reason": "tool_call",
        "message": f"Allow {call.gadget_name}?",
        "responseSchema": _DECISION,
        "metadata": {"gadgetName": call.gadget_name, "parameters": call.parameters, **detail},
    }


def _tool_call(call: Call) -> Json:
    arguments = "".join(call.arguments) if call.parameters is None else as_json(call.parameters)
    shown = {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
    return {**shown, "metadata": call_metadata(call)} if call.parent else shown


def _content(parts: list[str | Attachment], address: str) -> str | list[Json]:
    if len(parts) == 1 and isinstance(parts[0], str):
        return parts[0]
    return [{"type": "text", "text": p} if isinstance(p, str) else _media(p, address) for p in parts if p]


def _media(attachment: Attachment, address: str) -> Json:
    media, (media_type, data) = attachment.media, split_data_url(attachment.media.url)
    source = {"type": "url", "value": attachment.url(address)}
    if media_type:
        source = ({"type": "data", "value": data} if attachment.is_inline else source) | {
            "mimeType": media_type
        }
    named = {"metadata": {"filename": media.name}} if isinstance(media, Document) else {}
    return {"type": media.type, "source": source, **named}
