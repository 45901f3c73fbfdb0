"""The events of a run. `event.type` tells them apart, for a type checker too."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal, TypeAlias

from midstream._core.encoding import SPARSE, Serializable
from midstream._core.errors import MidstreamError
from midstream._core.frozen import quick
from midstream._core.history import Wait
from midstream._core.messages import Citation, GadgetCall, GadgetResult, Message, copied
from midstream._core.model import HostedCall
from midstream._core.results import RunResult, Step


@quick
@dataclass(frozen=True, slots=True)
class TextEvent(Serializable):
    """A piece of the model's prose. `step` is the number of the step that it belongs to."""

    type: ClassVar[Literal["text"]] = "text"
    content: str
    step: int = field(default=1, compare=False)

    @property
    def text(self) -> str:
        return self.content


@dataclass(frozen=True, slots=True)
class ThinkingEvent(Serializable):
    """A piece of the model's reasoning."""

    type: ClassVar[Literal["thinking"]] = "thinking"
    content: str

    @property
    def text(self) -> str:
        return self.content


@quick
@dataclass(frozen=True, slots=True)
class GadgetArgumentsEvent(Serializable):
    """A piece of a call that is being written, for display. A call that is cut off gets no further."""

    type: ClassVar[Literal["gadget_arguments"]] = "gadget_arguments"
    gadget_name: str
    invocation_id: str
    delta: str


@quick
@dataclass(frozen=True, slots=True)
class GadgetCallEvent(Serializable):
    """A call is complete. Exactly one result follows, unless the run pauses first."""

    type: ClassVar[Literal["gadget_call"]] = "gadget_call"
    call: GadgetCall


@dataclass(frozen=True, slots=True)
class GadgetProgressEvent(Serializable):
    """What a running gadget reports. From a sub-agent, `event` is its own event. `data` is JSON data."""

    type: ClassVar[Literal["gadget_progress"]] = "gadget_progress"
    gadget_name: str
    invocation_id: str
    message: str
    event: Event | None = None
    data: Any = field(default=None, metadata=SPARSE)


@quick
@dataclass(frozen=True, slots=True)
class GadgetResultEvent(Serializable):
    """A call has its outcome."""

    type: ClassVar[Literal["gadget_result"]] = "gadget_result"
    result: GadgetResult


@dataclass(frozen=True, slots=True)
class HumanInputRequiredEvent(Serializable):
    """A gadget has a question for a person. Answer it with `run.answer`."""

    type: ClassVar[Literal["human_input_required"]] = "human_input_required"
    _json_fields: ClassVar[tuple[str, ...]] = ("question", "gadget_name", "invocation_id", "call")
    question: str
    call: GadgetCall

    @property
    def gadget_name(self) -> str:
        return self.call.gadget_name

    @property
    def invocation_id(self) -> str:
        return self.call.invocation_id


@dataclass(frozen=True, slots=True)
class ApprovalRequiredEvent(Serializable):
    """A call waits for a person's decision. Give it with `run.approve` or `run.deny`."""

    type: ClassVar[Literal["approval_required"]] = "approval_required"
    call: GadgetCall

    @property
    def invocation_id(self) -> str:
        return self.call.invocation_id


@dataclass(frozen=True, slots=True)
class ResultRequiredEvent(Serializable):
    """A call of a gadget with no `execute` waits for someone to run it. Give its value to `run.answer`."""

    type: ClassVar[Literal["result_required"]] = "result_required"
    call: GadgetCall

    @property
    def invocation_id(self) -> str:
        return self.call.invocation_id


@dataclass(frozen=True, slots=True)
class ObjectEvent(Serializable):
    """A piece of the output's JSON text."""

    type: ClassVar[Literal["object"]] = "object"
    delta: str
    _partial: Callable[[], Any] = field(repr=False, compare=False)

    @property
    def partial(self) -> Any:
        """The object so far, as plain dicts and lists. It is made when first read."""
        return self._partial()


@dataclass(frozen=True, slots=True)
class RetryEvent(Serializable):
    """The last `discarded` characters of text and object deltas are withdrawn, and an object starts over.

    `model` is then asked, after `delay` seconds. With an `attempt` of 0, nothing is asked again.
    """

    type: ClassVar[Literal["retry"]] = "retry"
    attempt: int
    delay: float
    error: MidstreamError
    discarded: int
    model: str | None = field(default=None, compare=False)

    def withdraw(self, chunks: list[str]) -> None:
        """Take the discarded characters off the end of a list of the text and object deltas so far."""
        left = self.discarded
        while left > 0 and chunks:
            chunk = chunks.pop()
            if len(chunk) > left:
                chunks.append(chunk[:-left])
            left -= len(chunk)


@dataclass(frozen=True, slots=True)
class UserMessageEvent(Serializable):
    """A message that was given to `run.send` has joined the conversation."""

    type: ClassVar[Literal["user_message"]] = "user_message"
    message: Message

    @property
    def text(self) -> str:
        return self.message.text


@dataclass(frozen=True, slots=True)
class HandoffEvent(Serializable):
    """Another agent has the conversation from here on. `name` is that of its hand-off gadget."""

    type: ClassVar[Literal["handoff"]] = "handoff"
    name: str


@dataclass(frozen=True, slots=True)
class CompactionEvent(Serializable):
    """The history was shortened to fit the model's window. The token counts are estimates."""

    type: ClassVar[Literal["compaction"]] = "compaction"
    results_shortened: int
    steps_removed: int
    tokens_before: int
    tokens_after: int


@quick
@dataclass(frozen=True, slots=True)
class StepFinishEvent(Serializable):
    """A reply has ended, and none of its calls is running."""

    type: ClassVar[Literal["step_finish"]] = "step_finish"
    step: Step


@dataclass(frozen=True, slots=True)
class FinishEvent(Serializable):
    """The run has ended. This is always the last event."""

    type: ClassVar[Literal["finish"]] = "finish"
    result: RunResult[Any]


Event: TypeAlias = (
    TextEvent
    | ThinkingEvent
    | GadgetArgumentsEvent
    | GadgetCallEvent
    | GadgetProgressEvent
    | GadgetResultEvent
    | HostedCall
    | Citation
    | HumanInputRequiredEvent
    | ApprovalRequiredEvent
    | ResultRequiredEvent
    | ObjectEvent
    | RetryEvent
    | UserMessageEvent
    | HandoffEvent
    | CompactionEvent
    | StepFinishEvent
    | FinishEvent
)

# What a run can be waiting for.
OpenRequest: TypeAlias = ApprovalRequiredEvent | HumanInputRequiredEvent | ResultRequiredEvent

WAIT_OF_REQUEST: dict[str, Wait] = {
    "approval_required": "approval",
    "human_input_required": "question",
    "result_required": "result",
}


def request_for(wait: Wait, call: GadgetCall) -> OpenRequest:
    if wait == "question":
        return HumanInputRequiredEvent(str(call.parameters.get("question")), copied(call))
    return ResultRequiredEvent(copied(call)) if wait == "result" else ApprovalRequiredEvent(copied(call))
