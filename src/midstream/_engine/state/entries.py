"""The entries of a run's log. Each is applied to the state of a run, of a sub-agent or of a script."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime
from typing import Annotated, Any, Literal, TypeAlias

from midstream._core.encoding import ByType
from midstream._core.events import CompactionEvent
from midstream._core.history import History, Wait
from midstream._core.messages import GadgetResult, Message, Part, Status
from midstream._core.results import FinishReason, StopReason
from midstream._core.usage import Usage
from midstream._engine.state.answers import Answer
from midstream._models.prices import Charge

# What was wrong: the request failed, the reply was no answer, or the answer failed its type or a check.
Fault: TypeAlias = Literal["request", "no_answer", "type", "check"]

# What a call that has started may have done. A `parent` does nothing but make calls of its own.
CallKind: TypeAlias = Literal["effects", "idempotent", "read_only", "parent"]


@dataclass(slots=True)
class Loaded:
    """The state starts from this history. In a store it is a snapshot: nothing before it need be read.

    `unreported` is how the open step's reply ended and what it used, if no result has told of that step yet.
    """

    history: History
    answered: dict[str, Answer] = field(default_factory=dict)
    unreported: tuple[FinishReason, Usage] | None = None
    models_failed: int = 0


@dataclass(slots=True)
class Opened:
    """A process takes the run up. `key` is random, and makes the idempotency keys of its calls."""

    key: str
    prompt: Message | None = None
    answers: dict[str, Answer] = field(default_factory=dict)
    has_output_type: bool = False


@dataclass(slots=True)
class Queued:
    """A message was sent to the run."""

    message: Message


@dataclass(slots=True)
class Delivered:
    """The queued messages join the conversation."""


@dataclass(slots=True)
class Noted:
    """The library says something to the model."""

    note: Message


@dataclass(slots=True)
class Rerouted:
    """The way to the agent that has the conversation is shorter than its hand-offs were."""

    handoffs: tuple[str, ...]


@dataclass(slots=True)
class Compacted:
    """The new messages, where a pair is a slice of the old ones. It is `on_trial` until a model replies."""

    pieces: list[tuple[int, int] | Message]
    event: CompactionEvent
    on_trial: bool = True


@dataclass(slots=True)
class Charged:
    """A request that is no step, such as for a summary."""

    charge: Charge


@dataclass(slots=True)
class Began:
    """A step begins, or the open one is taken up. `handoffs` names the gadgets that would hand it off."""

    handoffs: tuple[str, ...] = ()


@dataclass(slots=True)
class Wrote:
    """More of the reply. A call is the last part, and `label` is the model's own id for it."""

    parts: tuple[Annotated[Part, ByType], ...]
    label: str = ""


@dataclass(slots=True)
class Replied:
    ending: FinishReason
    charge: Charge | None = None


@dataclass(slots=True)
class Withdrawn:
    """The reply broke off before any call started, and leaves nothing in the history."""


@dataclass(slots=True)
class Grew:
    """A script begins, with the clock and the seed that a replay needs, or it has more closed `code`."""

    id: str
    line: int = 1
    code: str = ""
    beginning: tuple[str, datetime, int] | None = None  # its gadget's name, its clock and its seed


@dataclass(slots=True)
class Refused:
    """A call must not run. Hooks have yet to see this outcome."""

    id: str
    status: Status
    text: str


@dataclass(slots=True)
class Held:
    """A call waits for a person, or has been approved. `parameters` are given if they are not as written."""

    id: str
    wait: Wait
    parameters: dict[str, Any] | None = None
    edited: bool = False


@dataclass(slots=True)
class Started:
    id: str
    kind: CallKind = "effects"
    parameters: dict[str, Any] | None = None


@dataclass(slots=True)
class Postponed:
    """A call did not start after all."""

    id: str


@dataclass(slots=True)
class Finished:
    """`is_json` says that the text is a value's JSON. `closing_words` are what the gadget gave `finish`."""

    result: GadgetResult
    is_json: bool = False
    closing_words: str | None = None


@dataclass(slots=True)
class Judgement:
    """What an answer came to. With a `fault`, `note` asks the model for a better one."""

    accepted: bool = False
    object: Any = None
    fault: Fault | None = None
    note: Message | None = None


@dataclass(slots=True)
class StepEnded:
    """None of the step's calls is running. If some are held, the step stays open.

    `broken_text` is what a reply had said whose breaking off ends the run.
    """

    judgement: Judgement | None = None
    fell_back: bool = False
    broken_text: str = ""


@dataclass(slots=True)
class Concluded:
    """What a gadget gave `finish` is the answer. No model wrote it, so it is no step."""

    judgement: Judgement


@dataclass(slots=True)
class Ended:
    reason: StopReason
    error: dict[str, Any] | None = None


CallEntry: TypeAlias = Refused | Held | Started | Postponed
Entry: TypeAlias = (
    Loaded
    | Opened
    | Queued
    | Delivered
    | Noted
    | Rerouted
    | Compacted
    | Charged
    | Began
    | Wrote
    | Replied
    | Withdrawn
    | Grew
    | CallEntry
    | Finished
    | StepEnded
    | Concluded
    | Ended
)
