"""A run as the chunks of the AI SDK's UI message stream."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from midstream import GadgetResult
from midstream.integrations._web.http import Json, as_json
from midstream.integrations._web.items import Aside, Call, Item, Request, Said, Speech
from midstream.integrations._web.screen import Screen
from midstream.integrations.ai_sdk import _parts as parts

_FINISH_REASONS = {
    "done": "stop",
    "paused": "tool-calls",
    "length": "length",
    "refusal": "content-filter",
    "cancelled": "interrupted",
}


class ChunkStream(Screen):
    """If it `continues` a message, the client has the turn so far, with the user's messages in `held`."""

    def __init__(self, address: str, *, continues: bool, held: Collection[str]) -> None:
        super().__init__()
        self._address = address
        self._continues = continues
        self._held = held
        self._step: list[Item] | None = None  # what the client's last step has, if this stream began it
        self._calls: set[Call] = set()  # that this stream began
        self._is_in_step = False

    def begin(self, *, is_replay: bool) -> None:
        self.put("start", messageId=None if self._continues else self.view.turn.id or None)

    def rejoin(self, had: Sequence[str]) -> None:
        self.begin(is_replay=True)

    def end(self, totals: Json, failure: str) -> None:
        view, reason = self.view, self.view.turn.stop_reason
        self._set_apart({request.call for request in view.pending})
        for request in view.pending:
            if request.call in self._calls or not request.is_repeated:
                self._ask(request)
        if reason == "error" and not view.pending:
            self.put(
                "message-metadata",
                messageMetadata=totals | {"error": view.turn.error and view.turn.error.code},
            )
            self.fail("", failure)
            return
        if reason == "cancelled":
            self.put("abort")
        self.put(
            "finish", finishReason=_FINISH_REASONS.get(reason or "done", "other"), messageMetadata=totals
        )
        self.frames.append("[DONE]")

    def fail(self, code: str, message: str) -> None:
        self.put("error", errorText=message)
        self.frames.append("[DONE]")

    def said(self, said: Said) -> None:
        if not (self._continues and said.id in self._held):
            self._add(said)
            self._send(parts.steering_part(said, self._address))

    def step_began(self) -> None:
        self._step, self._is_in_step = [], True
        self.put("start-step")

    def step_ended(self) -> None:
        if self._is_in_step:
            self.put("finish-step")
        self._is_in_step = False

    def speech_began(self, speech: Speech) -> None:
        if speech.kind != "output":
            self._add(speech)
            self.put(f"{speech.kind}-start", id=speech.id)

    def speech_grew(self, speech: Speech, text: str) -> None:
        if speech.kind != "output":
            self.frames.append(f'{{"type":"{speech.kind}-delta","id":"{speech.id}","delta":{quoted(text)}}}')

    def speech_ended(self, speech: Speech) -> None:
        if speech.kind != "output":
            self.put(f"{speech.kind}-end", id=speech.id)

    def call_began(self, call: Call) -> None:
        if call.turn is self.view.turn:
            self._add(call)
            self._calls.add(call)
            self.put("tool-input-start", toolName=call.name, **parts.call_fields(call))

    def call_grew(self, call: Call, delta: str) -> None:
        if call in self._calls:
            self.put("tool-input-delta", toolCallId=call.id, inputTextDelta=delta)

    def call_closed(self, call: Call) -> None:
        if call in self._calls:
            self.put(
                "tool-input-available", toolName=call.name, input=call.parameters, **parts.call_fields(call)
            )

    def call_reported(self, call: Call, message: str, data: Any) -> None:
        if message:
            self.put(
                "data-progress-message", data={"toolCallId": call.id, "message": message}, transient=True
            )
        if data is not None:
            self._send(parts.progress_part(call))

    def call_ended(self, call: Call) -> None:
        if call.turn is self.view.turn:  # a new message has denied those of the message before
            state, fields = parts.outcome(call)
            self._send({"type": f"tool-{state}", **parts.call_fields(call), **fields})
            for attachment in call.attachments:
                self._send(parts.file_part(attachment, self._address))

    def script_called(self, script: Call, result: GadgetResult) -> None:
        data = {"toolCallId": script.id, "name": result.gadget_name, "status": result.status}
        self.put("data-script-call", data=data, transient=True)

    def aside(self, aside: Aside) -> None:
        self._add(aside)
        self._send(parts.aside_part(aside))

    def output(self, value: Any) -> None:
        self._send(parts.output_part(value))

    def settled(self, *, was_revised: bool) -> None:
        if was_revised and self._step is not None:
            standing = set(self.view.turn.items)
            self._rewrite([item for item in self._step if item in standing])

    def _send(self, chunk: Json) -> None:
        self.frames.append(as_json(chunk))

    def _add(self, item: Item) -> None:
        if self._step is not None:
            self._step.append(item)

    def _rewrite(self, items: Sequence[Item]) -> None:
        """The only way to take something back is to clear the last step."""
        self._step = []
        self.put("reset-step")
        self._write(items)

    def _write(self, items: Sequence[Item]) -> None:
        for item in items:
            match item:
                case Said():
                    self.said(item)
                case Aside():
                    self.aside(item)
                case Speech() if item.pieces:
                    self.speech_began(item)
                    self.speech_grew(item, item.text)
                    self.speech_ended(item)
                case Call():
                    self.call_began(item)
                    if item.parameters is None:
                        self.call_grew(item, "".join(item.arguments))
                    else:
                        self.call_closed(item)
                    self.call_reported(item, "", item.data)
                    if item.result:
                        self.call_ended(item)

    def _set_apart(self, waiting: set[Call]) -> None:
        """`useChat` sends answers by itself only when no other call of the last step is open."""
        step = self._step or []
        others = [item for item in step if item not in waiting]
        if waiting and any(isinstance(item, Call) and not item.result for item in others):
            self._rewrite(others)
            self.step_began()
            self._write([item for item in step if item in waiting])
            self.step_ended()

    def _ask(self, request: Request) -> None:
        """A call is shown exactly as it will run. One that the page answers reaches `onToolCall` only now."""
        call, is_approval = request.call, request.wait == "approval"
        if not is_approval or (call in self._calls and call.parameters != request.written.parameters):
            fields = parts.call_fields(call) | {"providerExecuted": is_approval}
            self.put("tool-input-available", toolName=call.name, input=request.written.parameters, **fields)
        if is_approval:
            self.put(
                "tool-approval-request",
                approvalId=request.id,
                toolCallId=call.id,
                approvalDescriptor=request.detail,
            )
