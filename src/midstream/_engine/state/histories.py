"""A state as a `History`, and back. A child's history is held by its call."""

from __future__ import annotations

import json
from datetime import datetime
from typing import TYPE_CHECKING

from midstream._core.history import HeldCall, History, PausedRun
from midstream._core.messages import GadgetResult, Message, Text, copied
from midstream._engine.context.conversation import MessageList, with_results_joined
from midstream._engine.state.accounts import abridged
from midstream._engine.state.entries import Loaded
from midstream._engine.state.records import CallRecord, OpenStep, ScriptRecord
from midstream._engine.state.spending import Spending

if TYPE_CHECKING:
    from midstream._engine.state.state import State

_DAMAGED_SCRIPT = "The script's stored form is damaged. It may have done part of its work."


def history_of(state: State) -> History:
    """For a state in which no call is running."""
    conversation, step = state.conversation, state.step
    messages = (*conversation.system, *conversation.messages)
    if step is None and not state.is_running:
        return History((*messages, *state.queued), handoffs=state.handoffs)
    if step and state.script:
        messages = _script_messages(state.script, step)
    elif step:
        messages = (*messages, *step.messages())
    totals, spending = state.totals, state.totals.spending
    run = PausedRun(
        step.key if step else "",
        totals.steps,
        totals.steps_with_calls,
        totals.repairs,
        spending.usage,
        spending.cost(),
        tuple(map(abridged, state.effects)) if state.parent else (),
    )
    held = tuple(filter(None, map(_held_call, step.unfinished()))) if step else ()
    return History(messages, held, state.closing_words, tuple(state.queued), state.handoffs, run)


def load(state: State, entry: Loaded) -> None:
    history = entry.history
    messages = with_results_joined(history.messages)
    step = state.step = _take_open_step(messages, entry)
    state.conversation = MessageList(messages, step.calls if step else ())
    state.handoffs, state.queued, state.answered = history.handoffs, [*history.queued], dict(entry.answered)
    state.closing_words, state.models_failed = history.closing_words if step else None, entry.models_failed
    # Before format 3, a pause kept no totals.
    run = history.run or PausedRun(steps=int(step is not None), effects=_possible_effects(history))
    totals, state.effects = state.totals, [*run.effects] if state.parent else []
    totals.steps, totals.steps_with_calls, totals.repairs = run.steps, run.steps_with_calls, run.repairs
    totals.spending = Spending(run.usage, run.cost)
    state.is_running = entry.unreported is not None or (history.run is not None and step is None)
    state.stop_reason = "paused" if step and not state.is_running else None
    if step:
        step.key = run.key
        for held in history.held:
            _hold(state, step.calls[held.call.invocation_id], held)


def _take_open_step(messages: list[Message], entry: Loaded) -> OpenStep | None:
    """Remove the last reply from the messages, if some of its calls have no result."""
    results = {result.invocation_id: result for result in messages[-1].results} if messages else {}
    start = len(messages) - (2 if results else 1)
    if start < 0 or (len(messages[start].calls) == len(results) and not entry.unreported):
        return None
    reply = messages[start]
    del messages[start:]
    calls = {c.invocation_id: CallRecord(c, result=results.get(c.invocation_id)) for c in reply.calls}
    step = OpenStep(parts=list(reply.parts), calls=calls, ending="done", is_live=False, reported=set(results))
    if entry.unreported:
        (step.ending, step.usage), step.is_live, step.reported = entry.unreported, True, None
    return step


def _hold(state: State, record: CallRecord, held: HeldCall) -> None:
    record.prepared, record.edited = held.call, held.edited
    if held.state != "paused":
        record.wait = held.state
        return
    assert held.history
    record.kind, child, first = "parent", state.at(held.call.invocation_id), held.history.messages[:1]
    if not (first and first[0].role == "system"):  # a sub-agent's history has no system message
        load(child, Loaded(held.history))
        return
    # Even if all its calls have results, a script's step stays open.
    has_calls = any(message.calls for message in held.history.messages)
    load(child, Loaded(held.history, unreported=("done", OpenStep().usage) if has_calls else None))
    child.step = child.step or OpenStep(ending="done")
    for inner in child.step.calls.values():
        inner.is_json = True
    try:
        data = json.loads(first[0].text)
        clock, seed, line = datetime.fromisoformat(data["clock"]), int(data["seed"]), int(data["line"])
        child.script = ScriptRecord(clock, seed, line, bool(data["whole"]), bool(data["unexpected"]))
    except (ValueError, TypeError, LookupError):
        record.refusal = record.call.outcome("error", _DAMAGED_SCRIPT)


def _held_call(record: CallRecord) -> HeldCall | None:
    call = copied(record.prepared or record.call)
    if child := record.own_child:
        return HeldCall(call, "paused", history_of(child), record.edited)
    return HeldCall(call, record.wait, edited=record.edited) if record.wait else None


def _script_messages(script: ScriptRecord, step: OpenStep) -> tuple[Message, ...]:
    data = {"clock": script.clock.isoformat(), "seed": script.seed, "line": script.line}
    data |= {"whole": script.is_whole, "unexpected": script.unexpected}
    results = (record.json_result for record in step.calls.values())
    messages = (
        Message("system", (Text(json.dumps(data)),)),
        Message("assistant", tuple(step.parts)),
        Message("gadget", tuple(filter(None, results))),
    )
    return tuple(message for message in messages if message.parts)


def _possible_effects(history: History) -> tuple[GadgetResult, ...]:
    results = (result for message in history.messages for result in message.results)
    return tuple(result for result in results if result.status not in ("denied", "skipped"))
