"""The one state of a run. It changes only in `apply`, which gives the events that tell of the change."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from midstream._core.events import (
    Event,
    GadgetCallEvent,
    GadgetResultEvent,
    HandoffEvent,
    StepFinishEvent,
    UserMessageEvent,
)
from midstream._core.messages import GadgetCall, GadgetResult, Message, Text, copied
from midstream._core.results import Step, StopReason
from midstream._engine.context.conversation import MessageList
from midstream._engine.state import entries as e
from midstream._engine.state.answers import Answer
from midstream._engine.state.histories import load
from midstream._engine.state.records import CallRecord, OpenStep, ScriptRecord
from midstream._engine.state.spending import Spending


@dataclass(slots=True)
class Totals:
    """What counts against a run's limits. It carries over a pause and a crash."""

    steps: int = 0
    steps_with_calls: int = 0
    repairs: int = 0
    replies_with_no_answer: int = 0  # in a row
    spending: Spending = field(default_factory=Spending)


@dataclass(slots=True)
class Work:
    """What the next result will tell of. It carries over a crash, and starts afresh after a pause."""

    steps: list[Step] = field(default_factory=list)
    results: list[GadgetResult] = field(default_factory=list)
    messages: list[Message] = field(default_factory=list)
    text: str = ""
    object: Any = None


class State:
    """A run's, or that of a call's child: a sub-agent, or a script, which is one step with only calls."""

    def __init__(self, parent: State | None = None, name: str = "") -> None:
        self.parent = parent
        self.name = name
        self.path: str = f"{parent.path}/{name}" if parent and parent.path else name
        self.script: ScriptRecord | None = None
        self.conversation = MessageList(())
        self.handoffs: tuple[str, ...] = ()
        self.models_failed = 0
        self.queued: list[Message] = []
        self.prompt: Message | None = None
        self.answered: dict[str, Answer] = {}
        self.earlier_answers: frozenset[str] = frozenset()  # the ids answered before the latest prompt
        self.key = ""
        self.has_output_type = False
        self.step: OpenStep | None = None
        self.totals = Totals()
        self.work = Work()
        self.effects: list[GadgetResult] = []  # of calls at any depth that started, and were not read-only
        self.closing_words: str | None = None
        self.ending: StopReason | None = None  # that the last step calls for
        self.continues_reply = False  # the model asked for its last reply to be sent back
        self.is_running = False  # from `Opened` to `Ended`
        self.is_abandoned = False  # the call that it belongs to has its result
        self.stop_reason: StopReason | None = None
        self.error: dict[str, Any] | None = None

    @property
    def owner(self) -> State:
        """The run whose events tell of this state."""
        return self.parent if self.script and self.parent else self

    def at(self, path: str) -> State:
        """A child's state, which is made when it is first named. Raises KeyError if its call is unknown."""
        state = self
        for name in filter(None, path.split("/")):
            children = (state.step or OpenStep()).record(name.partition("#")[0]).children
            state = children.get(name) or children.setdefault(name, State(state, name))
        return state

    def records(self, prefix: str = "") -> Iterator[tuple[str, CallRecord]]:
        """The calls with no result, at any depth and in written order, each with its full id."""
        for record in self.step.unfinished() if self.step else ():
            id = prefix + record.call.invocation_id
            yield id, record
            if child := record.own_child:
                yield from child.records(f"{id}/")

    def apply(self, entry: e.Entry) -> Sequence[Event]:
        """Raises KeyError for an entry that does not fit, as in a damaged log."""
        return _HANDLERS[type(entry)](self, entry) or ()

    def copy(self, parent: State | None = None) -> State:
        """A state to which a stop's entries can be applied, with no effect on this one."""
        other, work = copy.copy(self), self.work
        other.parent, other.conversation, other.totals = (
            parent,
            self.conversation.copy(),
            replace(self.totals),
        )
        other.queued, other.effects, other.answered = list(self.queued), list(self.effects), {}
        other.work = replace(work, steps=[*work.steps], results=[*work.results], messages=[*work.messages])
        other.script = self.script and replace(self.script)
        if step := self.step:
            calls, unwritten = (
                {
                    id: replace(record, children={n: c.copy(other) for n, c in [*record.children.items()]})
                    for id, record in records.items()
                }
                for records in (step.calls, step.unwritten)
            )
            other.step = replace(step, parts=[*step.parts], calls=calls, unwritten=unwritten, labels={})
        return other

    def _open_step(self) -> OpenStep:
        if self.step is None:
            raise KeyError("No step is open.")
        return self.step

    def _opened(self, entry: e.Opened) -> Sequence[Event]:
        step, has_ended = self.step, self.stop_reason is not None
        if has_ended:
            self.work, self.ending, self.continues_reply, self.models_failed = Work(), None, False, 0
            self.effects = self.effects if self.parent else []
        if entry.prompt or (has_ended and not step):
            self.totals = Totals(steps=1 if step and step.reported is not None else 0)
        self.is_running, self.stop_reason, self.error, self.key = True, None, None, entry.key
        self.has_output_type = entry.has_output_type
        if entry.prompt:
            self.prompt, self.earlier_answers = entry.prompt, frozenset(self.answered)
            self.queued.append(entry.prompt)
        self.conversation.answer_latest(self.queued)
        if not step:
            return self._deliver()
        self.answered.update(entry.answers)
        for id, record in self.records() if entry.answers else ():
            record.answer = entry.answers.get(id, record.answer)
        step.key, step.was_resumed = step.key or entry.key, True
        step.moved_on |= entry.prompt is not None
        step.has_answers = any(record.answer for _, record in self.records())
        return ()

    def _ended(self, entry: e.Ended) -> Sequence[Event]:
        self.is_running, self.stop_reason, self.error = False, entry.reason, entry.error
        self.conversation.undo_compaction()
        if not self.step:
            self.closing_words = None
            return self._deliver()
        # A run that never took the open step up leaves it as it was, so that it can be given the same again.
        self.queued = [message for message in self.queued if message is not self.prompt]
        self.step.moved_on = False
        for id, record in self.records():
            if record.answer:
                record.answer = None
                self.answered.pop(id, None)
        return ()

    def _noted(self, entry: e.Noted) -> None:
        self._add([entry.note])

    def _queued(self, entry: e.Queued) -> None:
        self.queued.append(entry.message)

    def _rerouted(self, entry: e.Rerouted) -> None:
        self.handoffs = entry.handoffs

    def _compacted(self, entry: e.Compacted) -> Sequence[Event]:
        self.conversation.compact(entry.pieces, on_trial=entry.on_trial)
        return (entry.event,)

    def _began(self, entry: e.Began) -> None:
        self.step = self.step or OpenStep(self.key)
        self.step.handoffs, self.step.is_live = entry.handoffs, True

    def _replied(self, entry: e.Replied) -> None:
        step = self._open_step()
        step.ending = entry.ending
        if entry.charge:
            step.usage = entry.charge.usage or step.usage
            self._charged(entry)

    def _withdrawn(self, entry: e.Withdrawn) -> None:
        self._open_step().is_withdrawn = True

    def _call_changed(self, entry: e.CallEntry) -> None:
        self._open_step().record(entry.id).apply(entry)

    def _concluded(self, entry: e.Concluded) -> None:
        text, self.closing_words = self.closing_words or "", None
        self._add([Message("assistant", (Text(text),))] if text.strip() else [])
        self.work.text = text
        self._judged(entry.judgement)

    def _wrote(self, entry: e.Wrote) -> Sequence[Event]:
        step, call = self._open_step(), entry.parts[-1]
        step.parts += entry.parts
        if not isinstance(call, GadgetCall):
            return ()
        id = call.invocation_id
        if script := step.unwritten.pop(id, None):
            script.call = script.prepared = call
        step.calls[id] = script or CallRecord(call)
        if self.script:
            return (GadgetCallEvent(copied(call, f"{self.name}/")),)
        step.labels[entry.label] = id
        self.conversation.ids.take(id)
        return (GadgetCallEvent(copied(call)),)

    def _grew(self, entry: e.Grew) -> None:
        step = self._open_step()
        if entry.beginning:
            name, clock, seed = entry.beginning
            if entry.id not in step.calls:
                step.unwritten[entry.id] = CallRecord(GadgetCall(name, {"code": entry.code}, entry.id))
            child = self.at(entry.id)
            child.script, child.step = ScriptRecord(clock, seed), OpenStep(ending="done")
        if script := self.at(entry.id).script:
            script.line = max(script.line, entry.line)
            script.code += [entry.code] if entry.code else []

    def _finished(self, entry: e.Finished) -> Sequence[Event]:
        record = self._open_step().calls[entry.result.invocation_id]
        result = record.result = entry.result
        record.is_json, record.closing_words = entry.is_json, entry.closing_words
        for child in record.children.values():
            child.is_abandoned = True
        if record.kind == "effects" or record.kind == "idempotent":
            state, effect = self, result
            state.effects.append(effect)
            while state.parent:
                state, effect = state.parent, copied(effect, f"{state.name.partition('#')[0]}/")
                state.effects.append(effect)
        if not self.script:
            return (GadgetResultEvent(copied(result)),)
        self.script.unexpected |= result.unexpected
        if result.status == "ok" and self.closing_words is None:
            self.closing_words = entry.closing_words
        return (GadgetResultEvent(copied(result, f"{self.name}/")),)

    def _step_ended(self, entry: e.StepEnded) -> Sequence[Event]:
        step = self._open_step()
        totals, work, conversation, is_new = self.totals, self.work, self.conversation, step.reported is None
        if entry.fell_back:
            self.models_failed += 1
            conversation.undo_compaction()  # the next model has a window of its own
        report = step.report(totals.steps + is_new)
        work.results += report.results
        if step.is_withdrawn or not (report.text or report.calls or report.finish_reason != "interrupted"):
            self.step, work.text = None, entry.broken_text or work.text
            return ()

        messages, is_paused = step.messages(), bool(step.unfinished())
        conversation.keep_compaction()
        conversation.labels.update(step.labels)
        totals.steps += is_new
        totals.steps_with_calls += is_new and bool(step.calls or step.ending == "continue")
        work.steps.append(report)
        if is_new or report.results:
            work.messages += messages if is_new else [Message("gadget", report.results)]
        work.text = entry.broken_text or report.text
        succeeded = [r for r in step.calls.values() if r.result and r.result.status == "ok"]
        for record in succeeded:
            self.closing_words = record.closing_words if self.closing_words is None else self.closing_words
        events: list[Event] = [StepFinishEvent(report._copied())]
        if is_paused:
            step.is_live = False
            step.reported = {id for id, record in step.calls.items() if record.result}
            return events

        self.step, self.continues_reply = None, step.ending == "continue"
        conversation.extend(messages)
        self._judged(entry.judgement or _NO_JUDGEMENT)
        if step.ending == "length" or step.ending == "refusal":
            self.ending = step.ending
        for record in succeeded:
            if (name := record.call.gadget_name) in step.handoffs:
                self.handoffs, self.models_failed = (*self.handoffs, name), 0
                events.append(HandoffEvent(name))
                break
        if step.was_resumed and self.queued:  # the user has said more since a gadget called `finish`
            self.closing_words = None
            events += self._deliver()
        return events

    def _judged(self, judgement: e.Judgement) -> None:
        totals, fault = self.totals, judgement.fault
        totals.replies_with_no_answer = totals.replies_with_no_answer + 1 if fault == "no_answer" else 0
        totals.repairs += fault == "type" or fault == "check"
        self.work.object, self.ending = judgement.object, "done" if judgement.accepted else None
        if fault == "check":
            self.work.text = ""
        if judgement.note:
            self._add([judgement.note])

    def _deliver(self, entry: e.Delivered | None = None) -> Sequence[Event]:
        queued, self.queued = self.queued, []
        if queued:
            if self.ending == "done":  # a new question gets its own repairs
                self.totals.repairs = 0
            self.ending = None
            self.conversation.current.update((id(message), message) for message in queued)
            self._add(queued)
        return [UserMessageEvent(message) for message in queued if message is not self.prompt]

    def _add(self, messages: Sequence[Message]) -> None:
        self.conversation.extend(messages)
        self.work.messages += messages

    def _charged(self, entry: e.Charged | e.Replied) -> None:
        state: State | None = self
        while state and entry.charge:
            state.totals.spending.add(entry.charge)
            state = state.parent


_NO_JUDGEMENT = e.Judgement()
_HANDLERS: dict[type, Callable[[State, Any], Sequence[Event] | None]] = {
    e.Loaded: load,
    e.Opened: State._opened,
    e.Queued: State._queued,
    e.Delivered: State._deliver,
    e.Noted: State._noted,
    e.Rerouted: State._rerouted,
    e.Compacted: State._compacted,
    e.Charged: State._charged,
    e.Began: State._began,
    e.Wrote: State._wrote,
    e.Replied: State._replied,
    e.Withdrawn: State._withdrawn,
    e.Grew: State._grew,
    e.Refused: State._call_changed,
    e.Held: State._call_changed,
    e.Started: State._call_changed,
    e.Postponed: State._call_changed,
    e.Finished: State._finished,
    e.StepEnded: State._step_ended,
    e.Concluded: State._concluded,
    e.Ended: State._ended,
}
