"""What `useChat` posts, as far as it is believed. System messages are left out."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, StrictBool
from pydantic.alias_generators import to_camel
from pydantic_core import to_json

from midstream import GadgetError
from midstream.integrations._web.ask import Ask, Content, File, Reply, UserTurn, WrittenCall, parsed


class _Data(BaseModel):
    model_config = ConfigDict(alias_generator=to_camel)


class _Approval(_Data):
    id: str
    approved: StrictBool | None = None
    reason: str | None = None


class _Part(_Data):
    """Of any type. A field that a type does not have keeps its default."""

    type: str
    id: str = ""
    text: str = ""
    url: str = ""
    filename: str | None = None
    parts: list[_Part] = []
    tool_call_id: str = ""
    tool_name: str = ""
    state: str = ""
    input: Any = None
    output: Any = None
    error_text: str | None = None
    approval: _Approval | None = None


class _Message(_Data):
    id: str = ""
    role: Literal["system", "user", "assistant"]
    parts: list[_Part]


class _Tool(_Data):
    name: str = ""
    description: str = ""
    parameters: Any = None


class _Body(_Data):
    id: str
    messages: list[_Message] = []
    message: _Message | None = None  # from a client that sends only its last
    trigger: str = ""
    message_id: str | None = None
    tools: list[_Tool] | dict[str, _Tool] = []
    steer: bool = False
    cancel: bool = False


def read_ask(raw: bytearray) -> Ask:
    body = parsed(_Body, raw, "a request of the AI SDK's chat")
    messages = [*body.messages, *filter(None, [body.message])]
    replies = [message for message in messages if message.role == "assistant"]
    # The client streams into the message that it names, which an old Approve button makes an earlier one.
    if named := next((message for message in replies if message.id == body.message_id), None):
        messages, replies = messages[: messages.index(named) + 1], [named]
    parts = replies[-1].parts if replies else []
    answers = {
        part.approval.id: part.approval.approved or part.approval.reason or False
        for part in parts
        if part.state == "approval-responded" and part.approval
    }
    results = {
        part.tool_call_id: GadgetError(part.error_text or "")
        if part.state == "output-error"
        else _output(part)
        for part in parts
        if part.state in ("output-available", "output-error")
    }
    tools = body.tools.items() if isinstance(body.tools, dict) else [(tool.name, tool) for tool in body.tools]
    return Ask(
        body.id,
        [turn for message in messages for turn in _turns(message)],
        lambda: answers,
        results,
        [tool.model_dump() | {"name": name} for name, tool in tools],
        steers=body.steer,
        cancels=body.cancel,
        regenerates=body.trigger == "regenerate-message",
    )


def _turns(message: _Message) -> Iterator[UserTurn | Reply]:
    """An assistant's message has all the steps of a turn, and the messages that steered it."""
    if message.role == "user":
        yield UserTurn(message.id, _content(message.parts))
    elif message.role == "assistant":
        step: list[_Part] = []
        for part in [*message.parts, _Part(type="step-start")]:
            if part.type in ("step-start", "steering-message"):
                text = "".join(each.text for each in step if each.type == "text")
                yield Reply(message.id, text, [_call(each) for each in step if each.tool_call_id])
                step = []
            if part.type == "steering-message":
                yield UserTurn(part.id, _content(part.parts))
            step.append(part)


def _content(parts: list[_Part]) -> Content:
    return [
        p.text if p.type == "text" else File(p.url, p.filename) for p in parts if p.type in ("text", "file")
    ]


def _call(part: _Part) -> WrittenCall:
    is_whole = isinstance(part.input, dict) and part.state != "input-streaming"
    name = part.tool_name or part.type.removeprefix("tool-")
    written = WrittenCall(part.tool_call_id, name, part.input if is_whole else None, None)
    if part.state == "output-available":
        return written._replace(output=_output(part))
    if part.state in ("output-error", "output-denied"):
        return written._replace(output=[part.error_text or "The user denied this call."], has_failed=True)
    return written


def _output(part: _Part) -> Content:
    return [part.output if isinstance(part.output, str) else to_json(part.output).decode()]
