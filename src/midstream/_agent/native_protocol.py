"""Native tool calls: a call closes when its JSON does, whatever the wire says later."""

from __future__ import annotations

from collections import deque
from dataclasses import dataclass, field
from io import StringIO
from typing import Any

from midstream._agent.reply import Draft, Reply
from midstream._core.model import CallDelta
from midstream._parsing.json_values import JsonEnd, parse_json


@dataclass(slots=True)
class _Call:
    draft: Draft
    arguments: StringIO = field(default_factory=lambda: StringIO(newline=""))
    end: JsonEnd = field(default_factory=JsonEnd)
    closed: bool = False


class NativeReader:
    def __init__(self, reply: Reply) -> None:
        self._reply = reply
        self._calls: dict[int, _Call] = {}
        # Fragments of several calls can interleave, and calls must be announced in written order.
        self._unannounced: deque[_Call] = deque()

    def feed(self, delta: CallDelta) -> None:
        call = self._calls.get(delta.index)
        if call is None:
            call = self._calls[delta.index] = _Call(self._reply.open_call(delta.name, delta.id))
            self._unannounced.append(call)
        if call.closed or not delta.arguments:
            return
        end = call.end.feed(delta.arguments)
        call.arguments.write(delta.arguments[:end])
        self._reply.write_call(call.draft, delta.arguments[:end])
        call.closed = end is not None
        while self._unannounced and self._unannounced[0].closed:
            self._announce(self._unannounced.popleft())

    def finish(self) -> None:
        """The reply has ended cleanly, so what is still open has no arguments or malformed ones."""
        while self._unannounced:
            self._announce(self._unannounced.popleft())

    def _announce(self, call: _Call) -> None:
        text = call.arguments.getvalue().strip()
        call.arguments.close()
        try:
            parameters = _parameters(text)
        except ValueError as error:
            shown = text if len(text) <= 400 else f"{text[:200]}...{text[-200:]}"
            problem = f"The arguments are not a JSON object ({error}): {shown}\nWrite the call again."
            self._reply.close_call(call.draft, {}, problem)
            return
        gadget = self._reply.scheduler.gadgets.get(call.draft.name)
        self._reply.close_call(call.draft, gadget._respell(parameters) if gadget else parameters)


def _parameters(text: str) -> dict[str, Any]:
    value = parse_json(text or "null")
    if value is not None and not isinstance(value, dict):
        raise ValueError("the parameters must be given by name")
    return value or {}
