"""All that a worker needs to continue a run, and its form as the journal's cells."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal, Self

from pydantic import BaseModel, Field, PrivateAttr
from pydantic_core import from_json

from midstream import (
    ApprovalRequiredEvent,
    Event,
    GadgetCall,
    GadgetResult,
    GadgetResultEvent,
    History,
    HistoryError,
    HumanInputRequiredEvent,
    Message,
    RetryEvent,
    Step,
    StepFinishEvent,
    StreamInterrupted,
    Usage,
)
from midstream.integrations.temporal._journal import Cells

Request = ApprovalRequiredEvent | HumanInputRequiredEvent
Ending = Literal["done", "length", "refusal", "continue", "interrupted"]


class OpenStep(BaseModel):
    """The history's last reply, while it has calls and is not yet announced as a finished step."""

    usage: Usage = Usage()
    ending: Ending = "interrupted"
    unannounced: list[str] = []  # calls whose outcome stands only if this turn is lost
    pending: list[Request] = []
    takeovers: int = 0


class Checkpoint(BaseModel):
    """A call with no result in `history` is one that the next turn may run."""

    history: Any = Field(exclude=True)
    answers: dict[str, str | bool] = Field(default={}, exclude=True)
    deps: Any = None
    open_step: OpenStep | None = None
    steps: int = 0
    steps_with_calls: int = 0
    usage: Usage = Usage()
    cost: float | None = None
    text: str = ""
    unkept: int = 0  # characters that followers were given, and that the history lacks
    stop_reason: str | None = None
    object_json: str | None = None
    error: dict[str, Any] | None = None
    _encoded: dict[int, tuple[Message, Cells]] = PrivateAttr(default_factory=dict)  # each message, once

    @classmethod
    def from_cells(cls, cells: Cells) -> Self:
        if "history" not in cells:
            raise HistoryError(
                "The run's journal has expired, because no worker came for it within the namespace's "
                "retention period. Start a new run."
            )
        places = sorted((*map(int, key.split("/")[1:]), key) for key in cells if key.startswith("part/"))
        messages: dict[object, Any] = {}
        for index, *_, key in places:
            role, part = cells[str(key)]
            messages.setdefault(index, {"role": role, "parts": []})["parts"].append(part)
        history = History.from_json(json.dumps({**cells["history"], "messages": [*messages.values()]}))
        checkpoint = cls.model_validate({**cells, "history": history})
        prefix = checkpoint.answer_key("")
        checkpoint.answers = {k.removeprefix(prefix): v for k, v in cells.items() if k.startswith(prefix)}
        return checkpoint

    def to_cells(self) -> Cells:
        cells: Cells = self.model_dump(mode="json")
        cells["history"] = from_json(replace(self.history, messages=()).to_json())
        encoded = self._encoded
        for index, message in enumerate(self.history.messages):
            if index not in encoded or encoded[index][0] is not message:
                (data,) = from_json(History((message,)).to_json())["messages"]
                parts = {f"part/{index}/{n}": [message.role, part] for n, part in enumerate(data["parts"])}
                encoded[index] = message, parts
            cells |= encoded[index][1]
        return cells | {self.answer_key(id): answer for id, answer in self.answers.items()}

    def answer_key(self, invocation_id: str) -> str:
        """It names the step, because an id is free again once compaction has removed its call."""
        return f"answer/{self.steps}/{invocation_id}"

    def unanswered(self) -> list[Request]:
        pending = self.open_step.pending if self.open_step and not self.stop_reason else []
        return [request for request in pending if request.invocation_id not in self.answers]

    def take_over(self) -> list[Event]:
        """Accept what a lost turn left. Gives the events that tell followers of it."""
        events: list[Event] = []
        if self.unkept:
            events.append(RetryEvent(1, 0.0, StreamInterrupted("The run's worker was lost."), self.unkept))
        self.unkept = 0
        if step := self.open_step:
            results = last_step(self.history.messages)[2]
            events += [GadgetResultEvent(r) for r in results if r.invocation_id in step.unannounced]
            step.unannounced = []
            if not open_calls(self.history):
                events.append(self.finish_open_step())
        return events

    def finish_open_step(self) -> StepFinishEvent:
        """Announce a step as one, however many turns it took."""
        assert self.open_step
        _, reply, results = last_step(self.history.messages)
        return self.finish_step(
            Step(0, reply.text, reply.calls, results, self.open_step.usage, self.open_step.ending)
        )

    def finish_step(self, step: Step) -> StepFinishEvent:
        self.steps += 1
        self.steps_with_calls += bool(step.calls) or step.finish_reason == "continue"
        self.open_step, self.answers, self.text = None, {}, step.text
        return StepFinishEvent(replace(step, number=self.steps))

    def abandon(self) -> list[Event]:
        """End the run where it stands, because no turn will follow."""
        if self.open_step:
            self.open_step.unannounced += [call.invocation_id for call in open_calls(self.history)]
        self.history = closed(self.history, "The run stopped before this call had a result.")
        self.stop_reason = self.stop_reason or "cancelled"
        return self.take_over()


def last_step(messages: Sequence[Message]) -> tuple[list[Message], Message, tuple[GadgetResult, ...]]:
    """The earlier messages, the last one that is not results, and the results after it."""
    results = messages[-1].results
    *earlier, last = messages[:-1] if results else messages
    return earlier, last, results


def with_step(earlier: list[Message], reply: Message, results: Sequence[GadgetResult]) -> tuple[Message, ...]:
    return (*earlier, reply, Message("gadget", tuple(results))) if results else (*earlier, reply)


def open_calls(history: History) -> list[GadgetCall]:
    _, reply, results = last_step(history.messages)
    finished = {result.invocation_id for result in results}
    return [call for call in reply.calls if call.invocation_id not in finished]


def closed(history: History, why: str) -> History:
    """The history with an `interrupted` result for each call that has none."""
    earlier, reply, results = last_step(history.messages)
    finished = {result.invocation_id: result for result in results}
    outcomes = [finished.get(call.invocation_id) or call.outcome("interrupted", why) for call in reply.calls]
    return History(with_step(earlier, reply, outcomes))
