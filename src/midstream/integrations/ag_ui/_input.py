"""What is taken from a client, which is not trusted: its conversation, and nothing that could run."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

from ag_ui import core as ui
from pydantic import ValidationError
from pydantic_core import from_json

from midstream import GadgetCall, GadgetResult, History, Image, Message, Text, UsageError
from midstream.integrations.ag_ui._http import Refusal

_GADGET_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


def parse_input(body: bytes | bytearray) -> ui.RunAgentInput:
    try:
        return ui.RunAgentInput.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'/'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}"
        raise Refusal(400, f"This is not an AG-UI RunAgentInput ({problem[:300]}).") from None


def history_of(messages: Sequence[ui.Message]) -> History:
    """Without system and developer messages, and with a result for every call, so that none is run."""
    answers = {message.tool_call_id: message for message in messages if message.role == "tool"}
    ids = (f"call_{number}" for number in count(1))
    turns: list[Message] = []
    for message in messages:
        if message.role == "user" and (content := user_content(message)):
            turns.append(Message("user", tuple(Text(c) if isinstance(c, str) else c for c in content)))
        elif message.role == "assistant":
            turns += _reply(message, answers, ids)
    return History(tuple(turns))


def user_content(message: ui.UserMessage) -> list[str | Image]:
    given = [message.content] if isinstance(message.content, str) else map(_user_part, message.content)
    return [part for part in given if isinstance(part, Image) or part.strip()]


def _user_part(part: ui.ContentPart) -> str | Image:
    match part:
        case ui.TextPart():
            return part.text
        case ui.ImagePart(source=ui.DataSource() as source):  # a URL would be fetched from inside the network
            return Image(f"data:{source.mime_type};base64,{source.value}")
    raise UsageError("A user's message can hold only text, and images as inline data.")


def _reply(
    message: ui.AssistantMessage, answers: dict[str, ui.ToolMessage], ids: Iterator[str]
) -> list[Message]:
    calls, results = [], []
    for written in message.tool_calls or ():
        parameters = _json_object(written.function.arguments or "{}")
        if parameters is not None and _GADGET_NAME.fullmatch(written.function.name):
            calls.append(GadgetCall(written.function.name, parameters, next(ids)))
            results.append(_result(calls[-1], answers.pop(written.id, None)))
    text = [Text(message.content)] if message.content and message.content.strip() else []
    turns = [Message("assistant", (*text, *calls)), Message("gadget", tuple(results))]
    return [turn for turn in turns if turn.parts]


def _result(call: GadgetCall, answer: ui.ToolMessage | None) -> GadgetResult:
    if answer is None:
        return call.outcome("interrupted", "This call has no result, so whether it ran is unknown.")
    content = answer.content
    text = content if isinstance(content, str) else "".join(p.text for p in content if p.type == "text")
    failed = answer.error or (answer.metadata or {}).get("status", "ok") != "ok"
    return call.outcome("error" if failed else "ok", answer.error or text)


def _json_object(text: str) -> dict[str, Any] | None:
    try:
        value = from_json(text, allow_inf_nan=False)
    except ValueError:
        return None
    return value if isinstance(value, dict) else None
