"""The journal of a run that 6118d34 or 84f21f2 began. Its records change the cells of a checkpoint.

A checkpoint is what stands if the worker dies: a call that must not run again already has its outcome.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from midstream._core.events import Event, GadgetCallEvent, GadgetResultEvent
from midstream._core.history import History, PausedRun
from midstream._core.messages import GadgetCall, GadgetResult, Message, copied
from midstream._core.results import FinishReason, Step
from midstream._core.usage import Usage
from midstream._engine.output.finder import Partials
from midstream._engine.state.encoding import Json, read_event, reader_of
from midstream._engine.state.entries import Concluded, Ended, Judgement, Loaded
from midstream._engine.state.state import State
from midstream._engine.state.stops import pending
from midstream._store.batches import Batch
from midstream.integrations.temporal._posts import ANSWERS, MESSAGES, Posts
from midstream.integrations.temporal._records import Snapshot
from midstream.integrations.temporal._timeline import Timeline

_LOST = "Its script stopped before this call had a result, so its outcome is unknown."


class Checkpoint:
    def __init__(self, posts: Posts) -> None:
        self.cells: Json = {}
        self._posts = posts
        self._compacted: list[Json] = []  # the run's own messages that its history no longer has
        self._steps: list[Step] = []
        self._results: list[GadgetResult] = []
        self._open_calls: dict[str, GadgetCall] = {}  # as far as the events tell
        self._partials = Partials()

    def read(self, record: Json) -> list[Event]:
        for key, cell in record["cells"].items():
            (self._posts.values if key.startswith((ANSWERS, MESSAGES)) else self.cells)[key] = cell
        for key in record["removed"]:
            self.cells.pop(key, None)
            self._posts.values.pop(key, None)
        self._compacted += record.get("compacted", ())
        return [*self._paired(map(self._event, record["events"]))]

    def taken_over(self, *, followed: bool) -> tuple[Timeline, list[Event]]:
        """The same run as a log, and the events for what stood only because its turn was lost."""
        cells, history = self.cells, self._history()
        step = cells["open_step"] or {}
        snapshot = Snapshot(cells["deps"], self._first_new(history), chars_to_withdraw=cells["unkept"])
        # The caller's reply is the first that compaction removes.
        snapshot = snapshot._replace(began_in_step=cells.get("began_in_step", False) and not self._compacted)
        timeline = Timeline(snapshot, self._log(history).encoded(), followed=followed)
        state = timeline.state
        asked = {(data["call"]["invocation_id"], "question" in data) for data in step.get("pending", ())}
        keys = [
            self._posts.key_of(request, state)
            for request in pending(state)
            if (request.invocation_id, request.type == "human_input_required") in asked
        ]
        timeline.snapshot = snapshot._replace(asked=keys)
        events = [*self._paired(self._unannounced(state, step))]
        timeline.messages[:0] = map(reader_of(Message), self._compacted[cells.get("began_in_step", False) :])
        timeline.steps, timeline.text = self._steps, cells["text"]
        # A checkpoint does not say which calls had effects, so these are all that may have.
        timeline.effects = [result for result in self._results if result.status not in ("denied", "skipped")]
        return timeline, events

    def _event(self, data: Json) -> Event:
        if data["type"] in ("retry", "user_message"):
            self._partials = Partials()
        event = read_event(data, self._partials.add)
        if event.type == "step_finish":
            self._steps.append(event.step)
        return event

    def _paired(self, events: Iterable[Event]) -> Iterator[Event]:
        """A script's calls that were lost with a worker get their results before the script's."""
        for event in events:
            if event.type == "gadget_call":
                self._open_calls[event.call.invocation_id] = event.call
            elif event.type == "gadget_result":
                id = event.result.invocation_id
                lost = [call for inner, call in self._open_calls.items() if inner.startswith(f"{id}/")]
                yield from self._paired(GadgetResultEvent(c.outcome("interrupted", _LOST)) for c in lost)
                self._open_calls.pop(id, None)
                self._results.append(event.result)
            yield event

    def _unannounced(self, state: State, step: Json) -> Iterator[Event]:
        for id, record in state.step.calls.items() if state.step else ():
            if id in step.get("unclosed", ()):
                yield GadgetCallEvent(copied(record.call))
            script = record.own_child
            for number, inner in script.step.calls.items() if script and script.step else ():
                if inner.result and f"{id}/{number}" in self._open_calls:
                    yield GadgetResultEvent(copied(inner.result, f"{id}/"))
            if record.result and id in step.get("unannounced", ()):
                yield GadgetResultEvent(copied(record.result))

    def _log(self, history: History) -> Batch:
        cells, batch, unreported = self.cells, Batch(0), None
        if step := cells["open_step"]:
            last = history.messages[-2:]
            is_open = sum(len(message.calls) for message in last) > len(last[-1].results)
            # Every call that is still open may run, as those of a whole reply may.
            ending: FinishReason = "done" if is_open and step["ending"] != "continue" else step["ending"]
            unreported = ending, reader_of(Usage)(step["usage"])
        usage = reader_of(Usage)(cells["usage"])
        run = PausedRun("", cells["steps"], cells["steps_with_calls"], usage=usage, cost=cells["cost"])
        loaded = Loaded(replace(history, run=run), {}, unreported, cells.get("models_failed", 0))
        batch.add_entry(State(), loaded)
        if cells["stop_reason"] == "done":
            batch.add_entry(State(), Concluded(Judgement(accepted=True)))
        elif cells["stop_reason"]:
            batch.add_entry(State(), Ended(cells["stop_reason"], cells["error"]))
        return batch

    def _history(self) -> History:
        # Cells with no `first_new` come from a release that did not mark its notes.
        version = 2 if "first_new" in self.cells else 1
        return History.from_json(json.dumps({**_history_data(self.cells), "version": version}))

    def _first_new(self, history: History) -> int:
        prompts = (n for n, m in enumerate(history.messages) if m.role == "user" and not m.by_library)
        first_new: int = self.cells.get("first_new", max(prompts, default=0))
        return first_new


def _history_data(cells: Json) -> Json:
    messages: dict[int, Any] = {}
    parts = {tuple(map(int, key.split("/"))): cell for key, cell in _under("part/", cells).items()}
    for (index, _), (role, part) in sorted(parts.items()):
        blank = {"role": role, "parts": [], "by_library": f"note/{index}" in cells}
        messages.setdefault(index, blank)["parts"].append(part)
    held = [dict(call) for call in cells["history"]["held"]]
    for call in held:
        if call["state"] == "paused":
            call["history"] = _history_data(_under(f"held/{call['call']['invocation_id']}/", cells))
    return {**cells["history"], "messages": [*messages.values()], "held": held}


def _under(prefix: str, cells: Json) -> Json:
    return {key.removeprefix(prefix): cell for key, cell in cells.items() if key.startswith(prefix)}
