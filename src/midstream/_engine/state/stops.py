"""What stands if a run stops now: the one rule for a cancel, a crash and a result in mid-run.

Each function gives the entries that say so. Apply each before taking the next, which may build on it.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, TypeAlias

from midstream._core.events import OpenRequest, request_for
from midstream._core.limits import MAX_RESULT_CHARACTERS
from midstream._core.messages import Citation, GadgetResult, copied
from midstream._core.results import RunResult, StopReason
from midstream._engine.context.excerpts import head_and_tail
from midstream._engine.state.accounts import with_account, with_edit_noted
from midstream._engine.state.entries import Ended, Entry, Finished, Replied, StepEnded, Withdrawn, Wrote
from midstream._engine.state.histories import history_of
from midstream._engine.state.records import CallRecord, OpenStep
from midstream._engine.state.state import State

Entries: TypeAlias = Iterator[tuple[State, Entry]]

RUN_STOPPED = "the run stopped"
# After this many reruns, a call that may run again is taken to be what kills the process.
_MOST_RERUNS = 3


def result_of(
    state: State, reason: StopReason = "cancelled", unlogged: Iterable[Entry] = ()
) -> RunResult[Any]:
    """How the run ended or else, with no change to `state`, what it would come to if it stopped now."""
    if state.is_running:
        state = state.copy()
        for entry in unlogged:
            state.apply(entry)
        for target, entry in after_stop(state) if state.step and state.step.is_live else ():
            target.apply(entry)
        state.apply(Ended(reason))
    work, spending = state.work, state.totals.spending
    return RunResult(
        state.stop_reason or reason,
        work.text,
        work.object if state.stop_reason == "done" else None,
        [copied(result) for result in work.results],
        spending.usage,
        [step._copied() for step in work.steps],
        history_of(state),
        pending(state),
        partial(spending.cost, len(spending.charges)),
        [part for message in work.messages for part in message.parts if isinstance(part, Citation)],
        list(work.messages),
        [copied(result) for result in state.effects],
    )


def pending(state: State) -> list[OpenRequest]:
    return [
        request_for(record.wait, replace(record.prepared, invocation_id=id))
        for id, record in state.records()
        if record.is_waiting and record.wait and record.prepared
    ]


def after_stop(state: State, why: str = RUN_STOPPED, verdict: GadgetResult | None = None) -> Entries:
    """End the open step for good. Calls that wait for a person share the `verdict`, if there is one."""
    if step := state.step:
        yield from _close_reply(state, step)
        for record in step.unfinished():
            shared = verdict and record.is_waiting and record.call.outcome(verdict.status, verdict.text)
            yield from _finish(state, record, shared or interrupted(record, why), why, verdict)
        if not state.script:
            yield state, StepEnded()


def after_crash(state: State) -> Entries:
    """Give an outcome to each call that the next process must not run. The others stay open for it."""
    if not (step := state.step) or not step.is_live:
        return
    if not (step.calls or step.unwritten or state.script):
        yield state, Withdrawn()
        yield state, StepEnded()
        return
    yield from _close_reply(state, step)
    for record in step.unfinished():
        if not _may_go_on(record, step):
            yield from _finish(state, record, interrupted(record, RUN_STOPPED), RUN_STOPPED)
        else:
            for child in record.children.values():
                yield from after_crash(child) if child is record.own_child else after_stop(child)


def interrupted(record: CallRecord, why: str) -> GadgetResult:
    """A call's outcome if it gets no further."""
    call, child = record.prepared or record.call, record.own_child
    if record.refusal:
        return record.refusal
    if child and child.script and child.step and child.step.calls:
        text = f"The script got as far as line {child.script.line}, and then {why}."
    elif child and child.script:
        text = f"Not run: {why} before this script made a call."
    elif child:
        doing = "waiting for a person" if child.stop_reason == "paused" else "under way"
        text = f"It was {doing} when {why}, and may have done part of its work."
    elif record.kind:
        text = "The call was running when the run stopped, so its outcome is unknown."
    elif record.wait == "result":
        text = f"It had no result when {why}, so its outcome is unknown."
    else:
        text = f"Not run: {why} before this call started."
    return call.outcome("interrupted", text)


def _may_go_on(record: CallRecord, step: OpenStep) -> bool:
    child = record.own_child
    if record.refusal or step.is_withdrawn:
        return False
    if child and child.script:
        return step.is_whole and child.script.is_whole
    if record.kind == "parent":
        return child is None or child.stop_reason in (None, "paused", "done")
    if record.kind:
        return record.kind != "effects" and record.starts <= _MOST_RERUNS
    return step.is_whole


def _close_reply(state: State, step: OpenStep) -> Entries:
    """A script that was running while it was written becomes a call, with its closed statements."""
    for id, record in list(step.unwritten.items()):
        script = state.at(id).script
        yield (
            state,
            Wrote((replace(record.call, parameters={"code": "".join(script.code if script else ())}),)),
        )
    if step.ending is None:
        yield state, Replied("interrupted")


def _finish(
    state: State, record: CallRecord, result: GadgetResult, why: str, verdict: GadgetResult | None = None
) -> Entries:
    for child in record.children.values():
        yield from after_stop(child, why, verdict)
    if record.children:
        result = head_and_tail(with_account(result, record), MAX_RESULT_CHARACTERS)
    yield state, Finished(with_edit_noted(result) if record.edited and not state.script else result)
