"""Keeps a checkpoint, and a batch of events, up to date with a run."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from midstream import Agent, Event, GadgetCall, History, Message, Run, RunResult, Step, Usage
from midstream.integrations.temporal._checkpoint import Checkpoint, OpenStep, last_step, open_calls, with_step
from midstream.integrations.temporal._events import append_event
from midstream.integrations.temporal._journal import EventData

# After this many, an idempotent call is taken to be what kills the workers.
_MOST_REPEATS = 3


class Recorder:
    def __init__(self, checkpoint: Checkpoint, agent: Agent) -> None:
        self.checkpoint = checkpoint
        self.batch: list[EventData] = []
        self.started: set[str] = set()
        for event in checkpoint.take_over():
            append_event(self.batch, event)
        self._idempotent = {gadget.name for gadget in agent.gadgets if gadget.idempotent}
        self._usage_before, self._cost_before = checkpoint.usage, checkpoint.cost
        self._resumed = checkpoint.open_step is not None
        self._unsettled = {call.invocation_id for call in open_calls(checkpoint.history)}
        self._before_reply: Message | None = None
        self._latest_call: GadgetCall | None = None
        self._object: list[str] = []
        self._reply = OpenStep()

    def request_begins(self, run: Run[Any]) -> None:
        checkpoint = self.checkpoint
        self._before_reply, self._reply = run.result.history.messages[-1], OpenStep()
        self._resumed, checkpoint.open_step, checkpoint.unkept = False, None, 0
        self.started.clear()

    def reply_ends(self, reply: Step) -> None:
        self._reply.usage, self._reply.ending = reply.usage, reply.finish_reason
        if reply.calls and reply.finish_reason != "interrupted":
            self.checkpoint.unkept = 0

    def see(self, event: Event, run: Run[Any]) -> None:
        checkpoint = self.checkpoint
        if event.type == "text":
            checkpoint.unkept += len(event.content)
        elif event.type == "object":
            checkpoint.unkept += len(event.delta)
            self._object.append(event.delta)
        elif event.type == "retry":
            checkpoint.unkept, self._object = max(0, checkpoint.unkept - event.discarded), []
        elif event.type == "gadget_call":
            checkpoint.unkept, checkpoint.open_step = 0, self._reply
            self._unsettled.add(event.call.invocation_id)
            self._latest_call = event.call
        elif event.type == "gadget_result":
            self._unsettled.discard(event.result.invocation_id)
        elif event.type == "gadget_progress":
            if not event.message:
                return
            event = replace(event, event=None)
        elif event.type == "step_finish":
            if self._unsettled:  # it has paused
                return
            self._before_reply, checkpoint.history, checkpoint.unkept = None, run.result.history, 0
            event = checkpoint.finish_open_step() if self._resumed else checkpoint.finish_step(event.step)
        elif event.type in ("approval_required", "human_input_required", "finish"):
            return  # a request is announced once it can be answered, which is when the run has paused
        append_event(self.batch, event)

    def note(self, result: RunResult[Any]) -> bool:
        """Make the checkpoint what should stand if the worker died now. False if the run is about to end."""
        checkpoint, step = self.checkpoint, self.checkpoint.open_step
        messages, held = result.history.messages, checkpoint.history.held
        earlier, reply, results = last_step(messages)
        if not (self._resumed or self._latest_call in reply.calls):
            step = checkpoint.open_step = None  # if there was one, its request is sent again
        if step:
            if step.ending == "interrupted":
                last = max(n for n, part in enumerate(reply.parts) if isinstance(part, GadgetCall))
                reply = Message("assistant", reply.parts[: last + 1])
            again = {call.invocation_id for call in reply.calls if self._may_run_later(call, step)}
            messages = with_step(earlier, reply, [r for r in results if r.invocation_id not in again])
            held = tuple(h for h in result.history.held or held if h.call.invocation_id in again)
            step.unannounced = sorted(self._unsettled - again)
        elif reply.role == "assistant" and not results:
            if self._before_reply is None:
                return False
            if reply is not self._before_reply:
                messages = messages[:-1]
        closing_words = checkpoint.history.closing_words
        checkpoint.history = History(messages, held, closing_words) if step else History(messages)
        self._note_spending(result)
        return True

    def note_end(self, result: RunResult[Any]) -> None:
        checkpoint, step = self.checkpoint, self.checkpoint.open_step
        checkpoint.history, checkpoint.unkept = result.history, 0
        checkpoint.text = result.text if result.stop_reason == "done" else result.text or checkpoint.text
        self._note_spending(result)
        if result.stop_reason == "paused" and step:
            for request in result.pending:
                if request not in step.pending:
                    append_event(self.batch, request)
            step.pending, step.unannounced, step.takeovers = result.pending, [], 0
            return
        checkpoint.stop_reason = result.stop_reason
        if result.stop_reason == "done" and self._object:
            checkpoint.object_json = "".join(self._object)
        if step and not self._resumed:
            checkpoint.open_step = None  # a withdrawn reply's

    def _may_run_later(self, call: GadgetCall, step: OpenStep) -> bool:
        if call.invocation_id not in self._unsettled:
            return False
        if call.invocation_id in self.started:
            return call.gadget_name in self._idempotent and step.takeovers < _MOST_REPEATS
        return self._resumed or step.ending in ("done", "continue")

    def _note_spending(self, result: RunResult[Any]) -> None:
        if result.usage != Usage():
            before, cost = self._cost_before if self._usage_before != Usage() else 0.0, result.cost
            self.checkpoint.usage = self._usage_before + result.usage
            self.checkpoint.cost = None if before is None or cost is None else before + cost
