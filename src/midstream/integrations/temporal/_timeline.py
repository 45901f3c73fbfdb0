"""A run's log from a snapshot on, told as one run. To the engine, each pause ends a run."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from midstream._core.events import Event, StepFinishEvent
from midstream._core.messages import Citation, GadgetResult, Message
from midstream._core.results import RunResult, Step
from midstream._engine.context.conversation import with_results_joined
from midstream._engine.state.encoding import Json
from midstream._engine.state.entries import Delivered, Loaded, Opened
from midstream._engine.state.histories import history_of
from midstream._engine.state.log import Log
from midstream._engine.state.records import OpenStep
from midstream._engine.state.state import State
from midstream._engine.state.stops import result_of
from midstream._models.prices import load_prices
from midstream._store.batches import Batch, Replay
from midstream.integrations.temporal._records import Snapshot


class Timeline:
    """Unless it is `followed`, the events that no entry implies are passed over."""

    def __init__(self, snapshot: Snapshot, batch: bytes, *, followed: bool = False) -> None:
        self.snapshot = snapshot
        self.replay = Replay(finishes=False)
        self.steps: list[Step] = []
        self.effects: list[GadgetResult] = []
        self.messages: list[Message] = []
        self.began_in_step = snapshot.began_in_step
        self.text = ""
        self._followed = followed
        self._batches: list[bytes] = []
        self._step: OpenStep | None = None
        self._records = 0
        self._last_step_start = 0  # as a number of records. The first step's does not count
        self._is_between_steps = False
        self.first_events = self.read(batch)
        self.replay.chars_to_withdraw = snapshot.chars_to_withdraw

    @property
    def state(self) -> State:
        return self.replay.state

    def read(self, batch: bytes) -> list[Event]:
        self._batches.append(batch)
        events: list[Event] = []
        of_record: list[Event] = []
        for followed in self.replay.read(batch, with_events=self._followed):
            if followed:
                of_record.append(followed.event)
            else:
                events += self._told(of_record)
                self._records, of_record = self._records + 1, []
        return events

    def continue_from(self, earlier: Timeline) -> None:
        """For a reader that has seen all that this one's snapshot stands for, and more."""
        self.steps, self.effects, self.text = earlier.steps, earlier.effects, earlier.text
        self.messages, self.began_in_step = earlier.messages, earlier.began_in_step

    def stop(self, messages: Iterable[Message]) -> list[Event]:
        """End the run where it stands, with these messages last, because no turn will follow."""
        events: list[Event] = []
        log = Log(self.state, events.append, None)
        for message in messages:
            log.send(message)
        if self.state.is_running or self.state.step:
            log.cancel()
        log.write(Delivered())
        return self._told(events)

    async def result(self) -> RunResult[Any]:
        """Once it has stopped."""
        await load_prices(self.state.totals.spending.unpriced())
        messages = self._new_messages()
        return replace(
            result_of(self.state),
            text=self.state.work.text or self.text,
            gadget_results=[result for step in self.steps for result in step.results],
            steps=self.steps,
            citations=[part for message in messages for part in message.parts if isinstance(part, Citation)],
            new_messages=messages,
            effects=self.effects,
        )

    async def shortened(self) -> tuple[Snapshot, Batch]:
        """A log that leads to the same state: the history before the latest step, and the entries since.

        A history alone cannot say which calls have started, or how far a sub-agent has come.
        """
        records = [record for batch in self._batches for record in json.loads(batch)["records"]]
        snapshot, batch = self.snapshot, Batch(0)
        if self._last_step_start:
            before = Timeline(snapshot, _batch_of(records[: self._last_step_start]).encoded())
            state = before.state
            await load_prices(state.totals.spending.unpriced())
            history = history_of(state)
            intact = _common_end(history.messages, before._new_messages())
            snapshot = Snapshot(snapshot.deps, len(history.messages) - intact)
            batch.add_entry(state, Loaded(history, models_failed=state.models_failed))
            batch.add_entry(state, Opened(state.key))
        batch.records += _batch_of(records[self._last_step_start :]).records
        return snapshot, batch

    def _told(self, events: list[Event]) -> list[Event]:
        """One change's events, as followers get them. What it adds to the result leaves the state."""
        state, told = self.state, list[Event]()
        if not self._records:
            step = state.step.messages() if state.step and state.step.reported is not None else []
            loaded = [*state.conversation.system, *state.conversation.messages, *step]
            self.messages = loaded[self.snapshot.first_new :]
        # A compaction belongs to the step after it, which can still undo it.
        if self._is_between_steps and (state.step or any(event.type == "compaction" for event in events)):
            self._last_step_start, self._is_between_steps = self._records, False
        for event in events:
            if event.type != "step_finish":
                told.append(event)
            elif not state.step:  # else it has only paused
                told.append(StepFinishEvent(self._whole(event.step)))
        self.messages += state.work.messages
        self.effects += state.effects
        state.work.messages, state.effects, self._step = [], [], state.step
        return told

    def _whole(self, last_part: Step) -> Step:
        step, self.text = last_part, self.state.work.text
        if self._step and self._step.reported is not None:
            step = replace(self._step, reported=None).report(last_part.number)._copied()
            self.text = step.text
        self.steps.append(step)
        self._is_between_steps = True
        return step

    def _new_messages(self) -> list[Message]:
        return with_results_joined(self.messages)[self.began_in_step :]


def _batch_of(records: list[Json]) -> Batch:
    """With their entries only."""
    batch = Batch(0)
    batch.records = [record for record in records if "entry" in record]
    return batch


def _common_end(first: tuple[Message, ...], second: list[Message]) -> int:
    pairs = enumerate(zip(reversed(first), reversed(second), strict=False))
    return next((n for n, (one, other) in pairs if one != other), min(len(first), len(second)))
