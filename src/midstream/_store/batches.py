"""The log as it is stored: batches of entries, and of the events that no entry implies.

A position counts events, and the characters of streamed text, so it does not depend on how text was joined.
Each claim counts afresh from its epoch, so a position that a crash lost is never given to another event.
"""

from __future__ import annotations

import json
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple, Self

from midstream._core.errors import StoreError
from midstream._core.events import Event, FinishEvent
from midstream._core.messages import Message
from midstream._engine.output.finder import Partials
from midstream._engine.state import entries
from midstream._engine.state.encoding import Json, entry_data, event_data, read_entry, read_event
from midstream._engine.state.spending import Spending
from midstream._engine.state.state import State
from midstream._engine.state.stops import result_of

EPOCH_BITS = 32

FROM_ENTRIES = {
    "gadget_call",
    "gadget_result",
    "step_finish",
    "user_message",
    "handoff",
    "compaction",
    "finish",
}
_STREAMED = {"text": "content", "thinking": "content", "gadget_arguments": "delta", "object": "delta"}


_to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode


class Followed(NamedTuple):
    """An event, with the position just after it, and when it happened in seconds since 1970."""

    position: int
    event: Event
    time: float

    def after(self, position: int) -> Followed:
        """Without the start of its text, if `position` is inside that."""
        wanted = self.position - position
        return self if wanted >= length_of(self.event) else self._replace(event=_tail(self.event, wanted))

    def before(self, position: int) -> Followed:
        """Only the start of its text, up to a position inside that."""
        text = _stream_of(self.event)[1]
        return Followed(position, _with_text(self.event, text[: position - self.position]), self.time)


def length_of(event: Event) -> int:
    if name := _STREAMED.get(event.type):
        return len(getattr(event, name)) or 1
    if event.type == "gadget_progress" and event.event and event.event.type in _STREAMED:
        return length_of(event.event)
    return 1


def is_kept(event: Event) -> bool:
    """A sub-agent's reports of its steps and its end would repeat all that it did."""
    while event.type == "gadget_progress" and event.event:
        event = event.event
        if event.type in ("step_finish", "finish"):
            return False
    return True


class Batch:
    """Records on their way to the store. Pieces of the same text are joined."""

    def __init__(self, position: int) -> None:
        self.records: list[Json] = []
        self._position = position
        self._began = 0.0
        self._streaming: tuple[object, Event, Json, list[str]] | None = None

    def add_entry(self, state: State, entry: entries.Entry) -> None:
        self._add(entry_data(state, entry))

    def add_event(self, event: Event) -> None:
        stream, text = _stream_of(event)
        if text and self._streaming and self._streaming[0] == stream:
            self._streaming[3].append(text)
            return
        self._add(record := {} if text else event_data(event))
        self._streaming = (stream, event, record, [text]) if text else None

    def encoded(self) -> bytes:
        self._join()
        return encode({"position": self._position, "time": round(self._began, 3), "records": self.records})

    def _add(self, record: Json) -> None:
        self._join()
        now = time.time()
        if not self.records:
            self._began = now
        elif milliseconds := int((now - self._began) * 1_000):
            record["ms"] = milliseconds
        self.records.append(record)

    def _join(self) -> None:
        if self._streaming:
            _, first, record, pieces = self._streaming
            record.update(event_data(_with_text(first, "".join(pieces)) if len(pieces) > 1 else first))
            self._streaming = None


class Replay:
    """A conversation's state, as far as its log has been read. Unless it `finishes`, no event ends a run."""

    def __init__(self, *, keeps_transcript: bool = False, finishes: bool = True) -> None:
        self.state = State()
        self.position = 0
        self.time = 0.0  # of the latest record
        self.chars_to_withdraw = 0  # that followers were shown of a reply, and that no entry has kept
        self.transcript: list[Message] | None = [] if keeps_transcript else None
        self._shown = 0  # of the whole reply
        self._partials = Partials()
        self.spending = Spending()  # of all the runs that were read
        self._finishes = finishes

    def fold(self, *batches: bytes) -> Self:
        for batch in batches:
            for _ in self.read(batch, with_events=False):
                pass
        return self

    def read(self, batch: bytes, *, with_events: bool = True) -> Iterator[Followed | None]:
        """Gives None after each entry, so that a reader can look at the state there."""
        try:
            data = json.loads(batch)
            self.position = data["position"]
            for record in data["records"]:
                self.time = data["time"] + record.get("ms", 0) / 1_000
                for event in (self._apply if "entry" in record else self._show)(record, with_events):
                    self.position += length_of(event)
                    yield Followed(self.position, event, self.time)
                yield None
        except (ValueError, LookupError, TypeError) as error:
            raise StoreError(
                f"The conversation's log cannot be read ({type(error).__name__}), and was not changed. "
                "If a newer release wrote it, upgrade midstream."
            ) from error

    def _apply(self, record: Json, with_events: bool) -> list[Event]:
        if record["entry"] == "Loaded" and "path" not in record:
            self.state = State()
        root = self.state
        state, entry = read_entry(root, record)
        work, had = root.work, len(root.work.messages)
        events = list(state.apply(entry))
        if isinstance(entry, entries.Replied | entries.Charged) and entry.charge:
            self.spending.add(entry.charge)
        if state is not root:
            return events if state.owner is root else []
        if self.transcript is not None:
            if isinstance(entry, entries.Loaded) and not record.get("snapshot"):
                self.transcript = list(entry.history.messages)
            self.transcript += root.work.messages[had if root.work is work else 0 :]
        if isinstance(entry, entries.Withdrawn):
            self.chars_to_withdraw = self._shown
        elif isinstance(entry, entries.StepEnded | entries.Concluded):
            self._shown = 0
        if isinstance(entry, entries.StepEnded | entries.Concluded) or _is_kept_in_a_crash(entry, root):
            self.chars_to_withdraw, self._partials = 0, Partials()
        if isinstance(entry, entries.Ended) and with_events and self._finishes:
            events.append(FinishEvent(result_of(root)))
        return events

    def _show(self, record: Json, with_events: bool) -> list[Event]:
        if record["type"] in ("text", "object"):
            count = len(record[_STREAMED[record["type"]]])
            self.chars_to_withdraw, self._shown = self.chars_to_withdraw + count, self._shown + count
        elif record["type"] == "retry":
            self.chars_to_withdraw = max(0, self.chars_to_withdraw - record["discarded"])
            self._shown = max(0, self._shown - record["discarded"])
            self._partials = Partials()
        return [read_event(record, self._partials.add)] if with_events else []


def encode(data: Any) -> bytes:
    return _to_json(data).encode(errors="surrogatepass")  # a chunk can end in half of a surrogate pair


def _is_kept_in_a_crash(entry: entries.Entry, state: State) -> bool:
    """What is written of a reply stands once the reply has a call."""
    return isinstance(entry, entries.Wrote) and bool(
        state.step and (state.step.calls or state.step.unwritten)
    )


def _stream_of(event: Event) -> tuple[object, str]:
    """What pieces that can be joined have in common, and this one's text."""
    if event.type == "text":
        return event.step, event.content
    if event.type == "gadget_progress" and event.event:
        stream, text = _stream_of(event.event)
        return (event.invocation_id, stream), text
    name = _STREAMED.get(event.type)
    return (event.type, getattr(event, "invocation_id", None)), getattr(event, name) if name else ""


def _with_text(event: Any, text: str) -> Event:
    if event.type == "gadget_progress":
        changes = {"event": _with_text(event.event, text), "message": event.message and text}
    else:
        changes = {_STREAMED[event.type]: text}
    changed: Event = replace(event, **changes)
    return changed


def _tail(event: Event, count: int) -> Event:
    return _with_text(event, _stream_of(event)[1][-count:])
