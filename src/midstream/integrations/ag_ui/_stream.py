"""A run as AG-UI's events."""

from __future__ import annotations

import json
from collections.abc import Sequence
from json.encoder import encode_basestring_ascii as quoted
from typing import Any

from ag_ui import core as ui

from midstream import GadgetResult
from midstream.integrations._web.http import Json, as_json
from midstream.integrations._web.items import Aside, Call, Said, Speech, milliseconds
from midstream.integrations._web.screen import Screen
from midstream.integrations.ag_ui import _shapes as shapes

_STOPPED_SHORT = {
    "max_steps": "The agent used up its steps.",
    "max_cost": "The agent reached its budget.",
    "length": "The reply was cut off at the token limit.",
    "refusal": "The model refused to answer.",
}
# A client refuses what goes on with one of these, unless the same stream has opened it.
_OPENERS = ("TEXT_MESSAGE", "REASONING", "REASONING_MESSAGE", "TOOL_CALL")


class EventStream(Screen):
    def __init__(self, request: ui.RunAgentInput, address: str) -> None:
        super().__init__()
        self.output_overhead = len(as_json(request.state)) if request.state else 0
        self._request = request
        self._address = address
        self._state = request.state
        # A result under the id of the page's own message for it replaces that message.
        self._own_results = {m.tool_call_id: m.id for m in request.messages if m.role == "tool"}
        self._has_begun = self._has_snapshot = self._is_stale = False

    def begin(self, *, is_replay: bool) -> None:
        self._start()
        if self.view.turns and (is_replay or self._is_out_of_date()):
            self._snapshot()

    def rejoin(self, had: Sequence[str]) -> None:
        self._start()
        still_open: dict[tuple[str, str], list[Json]] = {}
        for event in map(json.loads, had):
            kind, _, phase = event["type"].rpartition("_")
            key = kind, event.get("toolCallId") or event.get("messageId")
            if phase == "START" and kind in _OPENERS:
                still_open[key] = [event]
            elif phase == "END":
                still_open.pop(key, None)
            elif phase == "ARGS":  # a client forgets them when their call starts again
                still_open[key].append(event)
        for start, *pieces in still_open.values():
            self.put(**start)
            if pieces:
                self.put(**pieces[0] | {"delta": "".join(piece["delta"] for piece in pieces)})

    def end(self, totals: Json, failure: str) -> None:
        view, request = self.view, self._request
        reason, interrupts = view.turn.stop_reason, shapes.interrupts(view)
        metadata = {"turn": shapes.turn_summary(view.turn, totals)} if view.turns else None
        if interrupts or any(not each.is_inline for each in self._attachments_sent()):
            self._snapshot()
        if reason in _STOPPED_SHORT or (reason == "error" and not view.pending):
            code = view.turn.error.code if view.turn.error else reason
            self._tell("RUN_ERROR", message=_STOPPED_SHORT.get(code, failure), code=code, metadata=metadata)
            return
        outcome: Json = {"type": "cancelled" if reason == "cancelled" else "success"}
        if interrupts:
            outcome = {"type": "interrupt", "interrupts": interrupts}
            if self._state:
                self._tell("STATE_SNAPSHOT", snapshot=self._state)
        elif calls := shapes.pending_calls(view):
            outcome["pendingToolCallIds"] = calls
        result = view.turn.output if reason == "done" else None
        ids = {"threadId": request.thread_id, "runId": request.run_id}
        self._tell("RUN_FINISHED", **ids, outcome=outcome, result=result, metadata=metadata)

    def fail(self, code: str, message: str) -> None:
        if not self._has_begun:
            self._start()
        self.put("RUN_ERROR", message=message, code=code)

    def said(self, said: Said) -> None:
        self._is_stale = True  # no other event can carry a user's pictures

    def speech_began(self, speech: Speech) -> None:
        if speech.kind == "reasoning":
            self._tell("REASONING_START", messageId=speech.id)
            self._tell("REASONING_MESSAGE_START", messageId=speech.id, role="reasoning")
        else:
            self._tell("TEXT_MESSAGE_START", messageId=speech.id, role="assistant")

    def speech_grew(self, speech: Speech, text: str) -> None:
        kind = "REASONING" if speech.kind == "reasoning" else "TEXT"
        self.frames.append(
            f'{{"type":"{kind}_MESSAGE_CONTENT","messageId":"{speech.id}","delta":{quoted(text)}}}'
        )

    def speech_ended(self, speech: Speech) -> None:
        for kind in ("REASONING_MESSAGE", "REASONING") if speech.kind == "reasoning" else ("TEXT_MESSAGE",):
            self.put(f"{kind}_END", messageId=speech.id, timestamp=milliseconds(speech.ended))

    def call_began(self, call: Call) -> None:
        if shapes.is_shown(call):
            fields = {"toolCallName": call.name, "parentMessageId": call.reply_id}
            self._tell("TOOL_CALL_START", toolCallId=call.id, **fields, metadata=shapes.call_metadata(call))

    def call_grew(self, call: Call, delta: str) -> None:
        if shapes.is_shown(call):
            self.put("TOOL_CALL_ARGS", toolCallId=call.id, delta=delta)

    def call_closed(self, call: Call) -> None:
        if shapes.is_shown(call):
            self._is_stale |= not _reads_as("".join(call.arguments), call.parameters)
            self._tell("TOOL_CALL_END", toolCallId=call.id)

    def call_started(self, call: Call) -> None:
        self._custom("gadget_start", {"toolCallId": call.id})

    def writing(self, *, is_active: bool) -> None:
        self._custom("writing", {"active": is_active})

    def call_cut(self, call: Call) -> None:
        """With no result, a client would take it for one that the page must run, whatever a snapshot says."""
        self._tell("TOOL_CALL_END", toolCallId=call.id)
        fields = {"content": "Not run: the call was cut off.", "metadata": {"status": "interrupted"}}
        self._tell(
            "TOOL_CALL_RESULT", messageId=shapes.result_id(call), role="tool", toolCallId=call.id, **fields
        )

    def call_reported(self, call: Call, message: str, data: Any) -> None:
        value = {"toolCallId": shapes.shown_id(call), "message": message}
        self._custom("gadget_progress", value if data is None else value | {"data": data})

    def call_ended(self, call: Call) -> None:
        if shapes.is_shown(call):
            id = self._own_results.get(call.id) or shapes.result_id(call)
            self._tell("TOOL_CALL_RESULT", messageId=id, **shapes.result_fields(call, self._address))

    def script_called(self, script: Call, result: GadgetResult) -> None:
        self._custom(
            "script_call", {"toolCallId": script.id, "name": result.gadget_name, "status": result.status}
        )

    def aside(self, aside: Aside) -> None:
        self._custom(aside.kind, shapes.citation(aside) if aside.kind == "citation" else aside.value)

    def output(self, value: Any) -> None:
        if self._state is None or isinstance(self._state, dict):
            self._state = {**(self._state or {}), "output": value}
            self._tell("STATE_SNAPSHOT", snapshot=self._state)
        else:  # it has no place for the object
            self._custom("output", {"output": value})

    def settled(self, *, was_revised: bool) -> None:
        if was_revised or self._is_stale:
            self._snapshot()

    def _tell(self, type: str, **fields: Any) -> None:
        self.put(type, **fields, timestamp=milliseconds(self.view.time) or None)

    def _custom(self, name: str, value: Json) -> None:
        self._tell("CUSTOM", name=name, value=value)

    def _start(self) -> None:
        request, self._has_begun = self._request, True
        began = milliseconds(self.view.time) if hasattr(self, "view") else None
        ids = {"threadId": request.thread_id, "runId": request.run_id}
        self.put("RUN_STARTED", **ids, protocolVersion=ui.PROTOCOL_VERSION, timestamp=began or None)

    def _attachments_sent(self) -> list[Any]:
        """Those of the prompt, which the client holds inline until a snapshot gives it their URLs."""
        prompt = self.view.turn.prompt
        return [part for part in prompt.parts if not isinstance(part, str)] if prompt else []

    def _is_out_of_date(self) -> bool:
        """A client that sends no reply is taken to keep its own account, and to send only what is new."""
        given = self._request.messages
        if not any(message.role == "assistant" for message in given):
            return False
        theirs = {m.id: m.content or "" for m in given if m.role == "assistant"}
        ours = shapes.messages(self.view, self._address)
        ids = {m.id for m in given if m.role == "user"} | {m.tool_call_id for m in given if m.role == "tool"}
        return theirs != {m["id"]: m.get("content", "") for m in ours if m["role"] == "assistant"} or not all(
            m.get("toolCallId", m["id"]) in ids for m in ours if m["role"] in ("user", "tool")
        )

    def _snapshot(self) -> None:
        given = self._request.messages
        own = [
            m.model_dump(mode="json", by_alias=True, exclude_none=True)
            for m in given
            if m.role in ("system", "developer")
        ]
        messages = shapes.messages(self.view, self._address)
        if not self._has_snapshot:
            # A client leaves the messages that it has in their places, and adds the others after them.
            ids = [message["id"] for message in messages if message["role"] != "tool"]
            known = set(ids)
            kept = [message.id for message in given if message.id in known]
            if kept != ids[: len(kept)]:
                self._tell("MESSAGES_SNAPSHOT", messages=own)
        self._tell("MESSAGES_SNAPSHOT", messages=[*own, *messages])
        self._has_snapshot, self._is_stale = True, False


def _reads_as(text: str, value: object) -> bool:
    try:
        return bool(json.loads(text) == value)
    except (ValueError, RecursionError):
        return False
