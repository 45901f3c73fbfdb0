"""A `RunAgentInput`, as far as it is believed. System and developer messages, and context, are left out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from ag_ui import core as ui
from pydantic_core import from_json

from midstream import Approve, GadgetError, UsageError
from midstream.integrations._web.ask import (
    Ask,
    Content,
    File,
    Reply,
    UserTurn,
    Withdrawal,
    WrittenCall,
    parsed,
)
from midstream.integrations._web.http import Json


def read_ask(body: bytearray) -> Ask:
    request = parsed(ui.RunAgentInput, body, "an AG-UI RunAgentInput")
    asked = request.forwarded_props if isinstance(request.forwarded_props, dict) else {}
    results = {message.tool_call_id: message for message in request.messages if message.role == "tool"}
    return Ask(
        request.thread_id,
        list(_turns(request.messages, results)),
        partial(_answers, request.resume or []),
        {id: GadgetError(m.error) if m.error else _content(m.content) for id, m in results.items()},
        [
            {"name": t.name, "description": t.description, "parameters": t.parameters}
            for t in request.tools or ()
        ],
        steers=bool(asked.get("steer")),
        cancels=bool(asked.get("cancel")),
        follows=bool(asked.get("follow")),
        edits=bool(asked.get("edit")),
        wants_timeline=bool(asked.get("timeline")),
        original=request,
    )


def _turns(messages: Sequence[ui.Message], results: dict[str, ui.ToolMessage]) -> Iterator[UserTurn | Reply]:
    for message in messages:
        if message.role == "user":
            yield UserTurn(message.id, _content(message.content))
        elif message.role == "assistant":
            calls = [_call(call, results.get(call.id)) for call in message.tool_calls or ()]
            yield Reply(message.id, message.content or "", calls)
    if messages and messages[-1].role == "tool":  # so that a message before it is not taken to be asked again
        yield Reply("", "", ())


def _call(call: ui.ToolCall, result: ui.ToolMessage | None) -> WrittenCall:
    written = WrittenCall(call.id, call.function.name, _json_object(call.function.arguments or "{}"), None)
    if result is None:
        return written
    has_failed = bool(result.error) or (result.metadata or {}).get("status", "ok") != "ok"
    return written._replace(output=_content(result.error or result.content), has_failed=has_failed)


def _content(content: str | Sequence[ui.ContentPart]) -> Content:
    return [content] if isinstance(content, str) else [_part(part) for part in content]


def _part(part: ui.ContentPart) -> str | File:
    match part:
        case ui.TextPart(text=text):
            return text
        case ui.ImagePart() | ui.DocumentPart():
            name = part.metadata.get("filename") if isinstance(part.metadata, dict) else None
            if isinstance(source := part.source, ui.DataSource):
                return File(f"data:{source.mime_type};base64,{source.value}", name)
            return File(source.value, name)
    return File("")


def _json_object(text: str) -> Json | None:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None


def _answers(entries: Sequence[ui.ResumeEntry]) -> dict[str, object]:
    answers = {entry.interrupt_id: _answer(entry) for entry in entries}
    if len(answers) < len(entries):
        raise UsageError("An interrupt is answered twice. Give each one entry in resume.")
    return answers


def _answer(entry: ui.ResumeEntry) -> object:
    is_question = entry.interrupt_id.startswith("question-")
    if entry.status == "cancelled":
        return Withdrawal("The user chose not to answer." if is_question else False)
    match entry.payload, is_question:  # anything more would be ignored in silence
        case {"answer": str(answer), **more}, True if not more:
            return answer
        case {"approved": bool(approved), **more}, False if not more:
            return approved
        case {"approved": True, "editedArgs": dict(parameters), **more}, False if not more:
            return Approve(parameters)
        case {"approved": False, "reason": str(reason), **more}, False if not more:
            return reason
    wanted = (
        '{"answer": "text"}'
        if is_question
        else '{"approved": true}, perhaps with "editedArgs", or {"approved": false}, perhaps with a "reason"'
    )
    raise UsageError(f"The payload for {entry.interrupt_id[:80]!r} must be {wanted}.")
