"""What a step and a run come to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Literal, TypeAlias

from typing_extensions import TypeVar

from midstream._core.encoding import Serializable
from midstream._core.errors import IncompleteRun
from midstream._core.frozen import quick
from midstream._core.history import History
from midstream._core.messages import Citation, GadgetCall, GadgetResult, Message, copied
from midstream._core.usage import Usage

if TYPE_CHECKING:
    from midstream._core.events import OpenRequest

Output = TypeVar("Output", covariant=True, default=Any)

StopReason: TypeAlias = Literal[
    "done", "max_steps", "max_cost", "length", "refusal", "paused", "cancelled", "error"
]
FinishReason: TypeAlias = Literal["done", "length", "refusal", "continue", "interrupted"]

_WHY_INCOMPLETE: dict[StopReason, str] = {
    "max_steps": "it used up its steps. Raise max_steps, or continue from .result.history",
    "max_cost": "it reached its budget. Raise max_cost, or continue from .result.history",
    "length": "the reply was cut off at the token limit. Raise max_tokens",
    "refusal": "the model refused. Its words are in .text",
    "paused": "it is waiting for a person. Give the agent an approve or ask_human callback, "
    "or continue from .result.history with answers for .result.pending",
    "cancelled": "it was cancelled",
}


@quick
@dataclass(frozen=True, slots=True)
class Step(Serializable):
    """One model reply and the calls that it made. The first has the `number` 1."""

    number: int
    text: str
    calls: tuple[GadgetCall, ...]
    results: tuple[GadgetResult, ...]
    usage: Usage
    finish_reason: FinishReason

    def _copied(self) -> Step:
        if not self.calls:
            return self
        calls, results = tuple([copied(c) for c in self.calls]), tuple([copied(r) for r in self.results])
        return Step(self.number, self.text, calls, results, self.usage, self.finish_reason)


@dataclass(frozen=True)
class RunResult(Serializable, Generic[Output]):
    """How a run ended, and all that it did. `text` is the final reply.

    `effects` has the result of every call that started and is not `read_only`, in scripts and sub-agents too.
    """

    _json_fields: ClassVar[tuple[str, ...]] = (
        "stop_reason",
        "text",
        "object",
        "gadget_results",
        "usage",
        "cost",
        "steps",
        "pending",
        "citations",
        "effects",
    )

    stop_reason: StopReason
    text: str
    object: Output
    gadget_results: list[GadgetResult] = field(repr=False)
    usage: Usage
    steps: list[Step] = field(repr=False)
    history: History = field(repr=False)
    pending: list[OpenRequest]
    _cost: Callable[[], float | None] = field(repr=False, compare=False)
    citations: list[Citation] = field(default_factory=list, repr=False)
    new_messages: list[Message] = field(default_factory=list, repr=False)
    effects: list[GadgetResult] = field(default_factory=list, repr=False)

    @property
    def cost(self) -> float | None:
        """US dollars, sub-agents included. None when a price or a token count is unknown."""
        return self._cost()

    @property
    def tool_calls(self) -> list[GadgetCall]:
        """The calls of every step, in written order."""
        return [call for step in self.steps for call in step.calls]


def require_done(result: RunResult[Output]) -> RunResult[Output]:
    if result.stop_reason != "done":
        why = _WHY_INCOMPLETE.get(result.stop_reason, "it failed")
        error = IncompleteRun(f"The run has no answer ({result.stop_reason}): {why}.")
        error.result = result
        raise error
    return result
