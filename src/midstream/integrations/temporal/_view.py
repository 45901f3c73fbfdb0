"""A run as far as its journal has been read, by a worker or by a client."""

from __future__ import annotations

from collections.abc import Iterable

from midstream._core.errors import HistoryError, StreamInterrupted
from midstream._core.events import Event, OpenRequest, RetryEvent
from midstream._core.results import StopReason
from midstream._engine.state.answers import Answer
from midstream._engine.state.encoding import Json
from midstream._engine.state.state import State
from midstream._engine.state.stops import pending
from midstream._store.batches import Batch
from midstream.integrations.temporal._checkpoints import Checkpoint
from midstream.integrations.temporal._posts import Posts, step_prefix
from midstream.integrations.temporal._records import Record, Snapshot, unpacked
from midstream.integrations.temporal._signals import Failure, Item, Post
from midstream.integrations.temporal._timeline import Timeline


class RunView:
    def __init__(self, *, followed: bool = False) -> None:
        self.posts = Posts()
        self.checkpoint: Checkpoint | None = None  # while the latest record is an earlier release's
        self._followed = followed
        self._timeline: Timeline | None = None
        self._asked: set[str] = set()
        self._failure: Failure | None = None

    @classmethod
    def of(cls, items: Iterable[Item]) -> RunView:
        view = cls()
        for item in items:
            view.read(item)
        view.catch_up()
        return view

    @property
    def timeline(self) -> Timeline:
        if not self._timeline:
            raise HistoryError(
                "The run's journal has expired, because no worker came for it within the namespace's "
                "retention period. Start a new run."
            )
        return self._timeline

    @property
    def state(self) -> State:
        return self.timeline.state

    @property
    def stop_reason(self) -> StopReason | None:
        """None if there is work for a turn. An answer is the end only if no message has come after it."""
        state = self.state
        if self._failure:
            return "error"
        if state.is_running:
            return "done" if state.ending == "done" and not (state.queued or self.posts.messages()) else None
        return None if state.stop_reason == "paused" and self.answers() else state.stop_reason

    @property
    def error(self) -> Json | None:
        """The log has the fields of our own errors, and only the workflow has the text of others."""
        logged = self.state.error
        return self._failure._asdict() if self._failure and "fields" not in (logged or ()) else logged

    def read(self, item: Item) -> list[Event]:
        if isinstance(item, Post):
            self.posts.add(item)
        elif isinstance(item, Failure):
            self._failure = item
        elif isinstance(record := unpacked(item), Record):
            return self._read_record(record)
        else:
            self.checkpoint = self.checkpoint or Checkpoint(self.posts)
            return self.checkpoint.read(record)
        return []

    def catch_up(self) -> list[Event]:
        """Call it after the last item, since a checkpoint becomes a state only once it is whole."""
        if not self.checkpoint or self._timeline:
            return []
        self._timeline, events = self.checkpoint.taken_over(followed=self._followed)
        self._asked = {*self._timeline.snapshot.asked}
        return events

    def withdrawal(self) -> list[Event]:
        """Of the text that followers were given by a turn that was lost."""
        count = self.timeline.replay.chars_to_withdraw
        return [RetryEvent(1, 0.0, StreamInterrupted("The run's worker was lost."), count)] if count else []

    def unanswered(self) -> dict[str, OpenRequest]:
        """The requests that have been announced and can be answered, by their keys."""
        requests = self._requests().items()
        return {key: r for key, r in requests if key in self._asked and key not in self.posts.values}

    def answers(self) -> dict[str, Answer]:
        """Those that no call has used yet."""
        found = {r.invocation_id: self.posts.answer_to(r, self.state) for r in pending(self.state)}
        return {id: answer for id, answer in found.items() if answer}

    async def snapshot(self) -> tuple[Snapshot, Batch]:
        snapshot, batch = await self.timeline.shortened()
        return snapshot._replace(
            chars_to_withdraw=self.timeline.replay.chars_to_withdraw,
            asked=[key for key in self._asked if key.startswith(step_prefix(self.state))],
            posts=self.posts.still_needed(self.state),
        ), batch

    def _read_record(self, record: Record) -> list[Event]:
        if record.snapshot:
            events, earlier = self.catch_up(), self._timeline
            self._timeline = Timeline(record.snapshot, record.batch, followed=self._followed)
            self._asked, self.checkpoint = {*record.snapshot.asked}, None
            self.posts.values.update(record.snapshot.posts or {})
            if earlier:
                self._timeline.continue_from(earlier)
            else:
                events = self._timeline.first_events
        else:
            events = self.timeline.read(record.batch)
            self.posts.values.update(dict.fromkeys(record.taken))
        if self.state.stop_reason == "paused":
            new = {key: request for key, request in self._requests().items() if key not in self._asked}
            self._asked.update(new)
            events += new.values()
        return events

    def _requests(self) -> dict[str, OpenRequest]:
        return {self.posts.key_of(request, self.state): request for request in pending(self.state)}
