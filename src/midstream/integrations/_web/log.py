"""A conversation's log as a view needs it: its events, and marks for what no event tells."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from midstream import Conversation, Message
from midstream._core.events import FinishEvent, OpenRequest
from midstream._engine.state.answers import Answer
from midstream._engine.state.state import State
from midstream._engine.state.stops import pending
from midstream._store import tables
from midstream._store.batches import EPOCH_BITS, Followed, Replay
from midstream._store.database import Session
from midstream._store.journal import messages_in

# The note with the position of a run whose client left before its end.
LEFT = "web_left"

_SECONDS_BETWEEN_LOOKS = 0.05


class Opened(NamedTuple):
    """A run begins, or goes on after a pause. `queued` messages wait ahead of its prompt."""

    position: int
    time: float
    prompt: Message | None
    queued: Sequence[Message]


class Loaded(NamedTuple):
    """The conversation was imported, or went back to an earlier turn."""

    position: int
    time: float
    transcript: Sequence[Message]
    pending: Sequence[OpenRequest]


class Failed(NamedTuple):
    """The error that the run is about to end with. `code` is its class."""

    code: str
    message: str


Record: TypeAlias = Followed | Opened | Loaded | Failed


def claim_of(position: int) -> int:
    """It changes whenever a process takes the conversation up."""
    return position >> EPOCH_BITS


class Log:
    """What has been read so far. It is empty for a conversation that the store does not have."""

    def __init__(self, chat: Conversation) -> None:
        self.chat = chat
        self._posted: list[Message] = []
        self._clear()

    def _clear(self) -> None:
        self.head: tables.Head | None = None
        self.records: list[Record] = []
        self.batches = self.size = 0
        self._last_batch = b""
        self._replay = Replay(keeps_transcript=True)

    @property
    def status(self) -> tables.Status:
        return self.head.status if self.head else "new"

    @property
    def notes(self) -> dict[str, Any]:
        notes: dict[str, Any] = json.loads(self.head.notes) if self.head else {}
        return notes

    @property
    def waiting(self) -> list[Message]:
        """The messages that were sent to the run, and that its model has yet to read."""
        return [*self._replay.state.queued, *self._posted]

    @property
    def was_left(self) -> bool:
        """Whether the latest run's client has gone, and none has seen the run end."""
        return bool(self.head and claim_of(self.notes.get(LEFT, 0)) == self.head.epoch)

    @property
    def has_running_calls(self) -> bool:
        """Whether stopping now could tear a call that has effects."""
        return _has_running_calls(self._replay.state)

    @property
    def latest_run(self) -> int:
        """The index of the latest run's first record."""
        return self._after_last(with_prompt=False)

    @property
    def latest_turn(self) -> int:
        """The index of the first record that answers the latest prompt."""
        return self._after_last(with_prompt=True)

    def run_of(self, position: int) -> int:
        """The index of the first record of the run that was opened by the same claim as this position."""
        for index in reversed(range(len(self.records))):
            record = self.records[index]
            if isinstance(record, Opened) and claim_of(record.position) == claim_of(position):
                return index + 1
        return self.latest_run

    def was_answered(self, invocation_id: str, value: object) -> bool:
        given = self._replay.state.answered.get(invocation_id)
        return given is not None and Answer.of(given.to, invocation_id, value) == given

    async def update(self) -> None:
        """Read what is new. A run that has claimed the conversation is waited for until it has begun."""
        while True:
            head, batches, posts = await self.chat._site.database.read(self._read)
            if batches is None:
                self._clear()
                continue
            if batches:
                self.records += await asyncio.to_thread(list, self._fold(batches))
                self._last_batch = batches[-1]
                self.size += sum(map(len, batches))
            self.head, self.batches, self._posted = head, self.batches + len(batches), messages_in(posts)
            if self.status != "running" or self._replay.state.is_running:
                return
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    def _after_last(self, *, with_prompt: bool) -> int:
        for index in reversed(range(len(self.records))):
            record = self.records[index]
            if isinstance(record, Loaded) or (
                isinstance(record, Opened) and (record.prompt or not with_prompt)
            ):
                return index + 1
        return 0

    def _read(self, session: Session) -> tuple[tables.Head | None, list[bytes] | None, list[tables.Post]]:
        """No batches if what was read before is gone: it was deleted, or the database was set back."""
        if not (head := tables.head(session, self.chat._name)):
            return None, None if self.head else [], []
        if head.batches < self.batches:
            return head, None, []
        batches = tables.batches(session, head.key, self.batches or 1, head.batches) or []
        if self.batches and not (batches and batches.pop(0) == self._last_batch):
            return head, None, []
        return head, batches, tables.posts(session, head.key) if head.posts else []

    def _fold(self, batches: list[bytes]) -> Iterator[Record]:
        replay = self._replay
        state, transcript = replay.state, replay.transcript
        prompt, was_running = state.prompt, state.is_running
        for batch in batches:
            for one in replay.read(batch):
                if one:
                    if one.event.type == "finish" and state.error:
                        yield Failed(state.error["type"], state.error["message"])
                    yield _lightened(one)
                    continue
                if replay.state is not state:
                    state = replay.state
                    if replay.transcript is not transcript or state.step:  # else it is only a snapshot
                        transcript = replay.transcript
                        yield Loaded(replay.position, replay.time, [*(transcript or ())], pending(state))
                elif state.prompt is not prompt:
                    ahead = [message for message in state.queued if message is not state.prompt]
                    yield Opened(replay.position, replay.time, state.prompt, ahead)
                elif state.is_running and not was_running:
                    yield Opened(replay.position, replay.time, None, ())
                prompt, was_running = state.prompt, state.is_running


def _lightened(one: Followed) -> Followed:
    """Each run's result has the whole history, of which a view needs only what waits."""
    if one.event.type != "finish":
        return one
    result = one.event.result
    return one._replace(event=FinishEvent(replace(result, history=replace(result.history, messages=()))))


def _has_running_calls(state: State) -> bool:
    records = [*state.step.unfinished(), *state.step.unwritten.values()] if state.step else []
    return any(
        record.kind in ("effects", "idempotent") or any(map(_has_running_calls, record.children.values()))
        for record in records
    )
