"""What the log says of the step that is open, and of each of its calls."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from pydantic_core import to_json

from midstream._core.history import Wait
from midstream._core.messages import GadgetCall, GadgetResult, Message, Part, ProviderData, Text, copied
from midstream._core.results import FinishReason, Step
from midstream._core.usage import Usage
from midstream._engine.state.answers import Answer
from midstream._engine.state.entries import CallEntry, CallKind, Held, Postponed, Refused, Started

if TYPE_CHECKING:
    from midstream._engine.state.state import State

_NO_USAGE = Usage()


@dataclass(slots=True)
class ScriptRecord:
    """What a replay needs, besides the outcomes of the script's calls."""

    clock: datetime
    seed: int
    line: int = 1
    is_whole: bool = True  # the model did not break off in it
    unexpected: bool = False  # a call's error was, and the script may pass its text on
    code: list[str] = field(default_factory=list)  # what has closed, while its call is being written


@dataclass(eq=False, slots=True)
class CallRecord:
    call: GadgetCall  # as the model wrote it
    prepared: GadgetCall | None = None  # as it runs or was shown, once the hooks have seen it
    refusal: GadgetResult | None = None
    wait: Wait | None = None
    answer: Answer | None = None  # to what it waits for
    edited: bool = False  # a person changed its parameters
    kind: CallKind | None = None  # once it has started
    starts: int = 0
    result: GadgetResult | None = None
    is_json: bool = False
    closing_words: str | None = None
    # The state of its script or sub-agent has the call's id as its name. A gadget may also run sub-agents.
    children: dict[str, State] = field(default_factory=dict)

    @property
    def own_child(self) -> State | None:
        return self.children.get(self.call.invocation_id)

    @property
    def is_waiting(self) -> bool:
        return self.wait not in (None, "approved") and not (self.answer or self.result)

    @property
    def json_result(self) -> GadgetResult | None:
        """Its result as a script keeps it, with JSON as the text of an `ok` one."""
        result = self.result
        if result is None or self.is_json or result.status != "ok":
            return result
        return replace(result, result=to_json(result.result).decode())

    def apply(self, entry: CallEntry) -> None:
        match entry:
            case Started():
                self._prepare(entry.parameters)
                self.kind = entry.kind
                self.starts += 1
            case Held():
                self._prepare(entry.parameters)
                self.prepared = copied(self.prepared or self.call)  # what is approved is exactly what runs
                self.wait, self.answer, self.kind = entry.wait, None, None
                self.edited |= entry.edited
            case Postponed():
                self.starts -= 1
                self.kind = self.kind if self.starts else None
            case Refused():
                self.refusal = self.call.outcome(entry.status, entry.text)

    def changes_in(self, call: GadgetCall) -> dict[str, Any] | None:
        """The parameters that an entry must carry for `call` to be the prepared one."""
        return None if call.parameters == (self.prepared or self.call).parameters else call.parameters

    def _prepare(self, parameters: dict[str, Any] | None) -> None:
        call = self.prepared or self.call
        self.prepared = call if parameters is None else replace(call, parameters=parameters)


@dataclass(eq=False, slots=True)
class OpenStep:
    """A reply and its calls. They join the conversation once every call has its result."""

    key: str = ""
    handoffs: Collection[str] = ()
    parts: list[Part] = field(default_factory=list)
    calls: dict[str, CallRecord] = field(default_factory=dict)  # in written order
    unwritten: dict[str, CallRecord] = field(default_factory=dict)  # scripts that are still being written
    labels: dict[str, str] = field(default_factory=dict)
    ending: FinishReason | None = None
    usage: Usage = _NO_USAGE
    is_live: bool = True  # a run is working on it, or was when it crashed
    is_withdrawn: bool = False
    was_resumed: bool = False
    moved_on: bool = False  # it was resumed with a new prompt
    has_answers: bool = False
    reported: Collection[str] | None = None  # after a pause: the calls whose results were told then

    @property
    def is_whole(self) -> bool:
        """Whether the reply ended cleanly, so that a call which has not started still may."""
        return self.ending == "done" or self.ending == "continue"

    def record(self, id: str) -> CallRecord:
        return self.calls.get(id) or self.unwritten[id]

    def unfinished(self) -> list[CallRecord]:
        return [record for record in self.calls.values() if record.result is None]

    def messages(self) -> list[Message]:
        """As the history keeps it. Providers refuse an empty reply, and reasoning that leads nowhere."""
        parts = list(self.parts)
        while not self.is_whole and parts and isinstance(parts[-1], ProviderData):
            parts.pop()
        reply = Message("assistant", tuple(parts))
        if self.calls:
            results = tuple([record.result for record in self.calls.values() if record.result])
            return [reply, Message("gadget", results)] if results else [reply]
        has_words = any(isinstance(part, Text) and not part.text.isspace() for part in parts)
        return [reply] if has_words or (parts and self.ending == "continue") else []

    def report(self, number: int) -> Step:
        """The part of the step that no earlier result has told of."""
        told = self.reported
        records = [record for id, record in self.calls.items() if not told or id not in told]
        calls, results = tuple([r.call for r in records]), tuple([r.result for r in records if r.result])
        if told is not None:
            return Step(number, "", calls, results, _NO_USAGE, "done")
        text = "".join([part.text for part in self.parts if isinstance(part, Text)])
        return Step(number, text, calls, results, self.usage, self.ending or "interrupted")
