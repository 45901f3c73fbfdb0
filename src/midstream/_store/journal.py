"""One claim on a conversation: a run's entries go to the store through it, and posts come back."""

from __future__ import annotations

import asyncio
import json
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

from midstream._core.errors import ConversationBusy, StoreError, StreamInterrupted, UsageError
from midstream._core.events import Event, RetryEvent
from midstream._core.excerpts import shorten
from midstream._core.messages import Message
from midstream._engine.state import entries
from midstream._engine.state.encoding import Json, entry_data, reader_of
from midstream._engine.state.histories import history_of
from midstream._engine.state.log import Holder
from midstream._engine.state.state import State
from midstream._engine.state.stops import pending
from midstream._store import tables
from midstream._store.batches import (
    EPOCH_BITS,
    FROM_ENTRIES,
    Batch,
    Followed,
    Replay,
    encode,
    is_kept,
    length_of,
)
from midstream._store.database import Session
from midstream._store.site import Site
from midstream._store.tables import Head, Name, Post, Status
from midstream._store.watcher import Watch

_WRITE_SECONDS = 0.2  # what nobody waits for, such as text, is written this often
# Each write costs as much as several chunks, so a process with many runs writes their text less often.
_TEXT_WRITES_A_SECOND, _LONGEST_WRITE_SECONDS = 500, 2.0
# What a crash must not lose. The run often writes it sooner, with a call's start or the end of a step.
_URGENT, _URGENT_SECONDS = (entries.Finished, entries.Replied, entries.Started, entries.Held), 0.002
_PAUSED_STATES_KEPT = 16
_TITLE_CHARACTERS = 100
_ANSWERS_KEPT = 1_000
# A snapshot is written once it would halve the reading of a log that is longer than this.
_SHORT_LOG_BYTES = 32_000


class StoreJournal:
    def __init__(self, site: Site, name: Name) -> None:
        self.position = 0
        self.listeners: list[Callable[[Followed | None], None]] = []  # get each event at once, and then None
        self.changes: dict[str, Any] = {}  # for the conversation's row, with the next write
        self.expected_batches: int | None = None  # the claim is refused if the log has another length
        self._site = site
        self._name = name
        self._claiming: asyncio.Future[tuple[list[bytes], list[Post]]] | None = None
        self._head: Head | None = None
        self._lock = threading.Lock()  # a message can be sent from any thread
        self._batch = Batch(0)
        self._unsent: list[bytes] = []
        self._snapshot: Json | None = None
        self._status_at_claim: Status | None = None
        self._posts_taken = self._posts_seen = self._batches = 0
        self._is_writing = self._is_closing = self._is_closed = self._is_lost = self._has_entries = False
        self._is_ending = self._may_have_posts = False
        self._results = self._results_stored = 0  # of calls that had effects
        self._paused: State | None = None
        self._has_begun = asyncio.Event()
        self._one_write = asyncio.Lock()
        self._timer: asyncio.TimerHandle | None = None
        self._background: set[asyncio.Task[None]] = set()
        self._state: State
        self._holder: Holder | None
        self._watch: Watch
        self.loop: asyncio.AbstractEventLoop

    @property
    def is_current(self) -> bool:
        is_fresh = time.monotonic() - self._watch.confirmed < self._site.takeover_after * 0.75
        return is_fresh and not self.owes_result

    @property
    def owes_result(self) -> bool:
        """Whether a call that had effects has a result which the store does not."""
        return self._results_stored < self._results

    @property
    def is_beginning(self) -> bool:
        return not self._has_begun.is_set()

    @property
    def is_leaving(self) -> bool:
        return self._is_closed or (self._holder is not None and self._holder.stopping)

    async def open(self, holder: Holder | None) -> tuple[State, list[Message], bool]:
        self._holder, self.loop = holder, asyncio.get_running_loop()
        if self._name in self._site.claims:  # as after a `break` out of the last run
            await self._site.wait_while(self._name, lambda other: other.is_leaving)
        self._site.claims.setdefault(self._name, self)
        began = time.monotonic()
        self._claiming = asyncio.ensure_future(self._site.database.write(self._claim, durable=False))
        batches, posts = await asyncio.shield(self._claiming)
        head = self._head
        assert head
        self._watch = Watch(head.key, self._look_for_posts, head.epoch, (head.posts, head.epoch), began)
        self._site.watchers.add(self._watch)
        replay = await asyncio.to_thread(self._replay, batches) if batches else Replay()
        replay.state = self._state = self._paused or replay.state
        self._status_at_claim = resting_status(self._state) if head.batches else None
        self.position = head.epoch << EPOCH_BITS
        self._batch = Batch(self.position)
        self._site.journals[head.key] = self
        if count := replay.state.is_running and replay.chars_to_withdraw:
            self.add_event(RetryEvent(1, 0.0, StreamInterrupted("The run's process was lost."), count))
        self._posts_taken = self._posts_seen = posts[-1].number if posts else 0
        return replay.state, messages_in(posts), any(post.message is None for post in posts)

    def add_entry(self, state: State, entry: entries.Entry, *, is_snapshot: bool = False) -> None:
        with self._lock:
            self._batch.add_entry(state, entry)
            self._has_entries = True
            if state.parent is None and isinstance(entry, entries.Opened | entries.Loaded):
                self._note(state, entry, is_snapshot)
        self._is_ending = isinstance(entry, entries.Ended) and state.parent is None
        if self._is_ending:
            self.position += 1  # its `finish`, which followers read from the store, after its other events
        elif isinstance(entry, _URGENT) and not _is_waited_for(entry):
            if isinstance(entry, entries.Finished) and state.step:
                self._results += state.step.calls[entry.result.invocation_id].kind in (
                    "effects",
                    "idempotent",
                )
            self._write_soon(_URGENT_SECONDS)
        elif isinstance(entry, entries.Queued):
            self.loop.call_soon_threadsafe(self._write_soon, 0)

    def add_event(self, event: Event) -> None:
        if self._is_closed or not (self._head and is_kept(event)):
            return
        self.position += length_of(event)
        if event.type not in FROM_ENTRIES:
            with self._lock:
                self._batch.add_event(event)
        if self._timer is None:
            spread = len(self._site.journals) / _TEXT_WRITES_A_SECOND
            self._write_soon(min(max(spread, _WRITE_SECONDS), _LONGEST_WRITE_SECONDS))
        for listener in self.listeners:
            listener(Followed(self.position - self._is_ending, event, time.time()))

    async def sync(self, *, durable: bool = False, closing: bool = False) -> None:
        self._is_closing = closing
        if not self._is_writing:
            self._begin_writing()
        await self._write(durable=durable)
        self._has_begun.set()

    async def opened(self) -> int | None:
        """Wait until the run is in the store, or is refused."""
        await self._has_begun.wait()
        return self._head.epoch << EPOCH_BITS if self._head and self._is_writing else None

    async def before_reading(self) -> None:
        if self.owes_result:
            await self.catch_up()

    async def catch_up(self) -> bool:
        """Write all so far, for a follower. False if that cannot be done now."""
        with suppress(StoreError):
            if self._is_writing and not self._is_closed:
                await asyncio.shield(self._write(durable=False))
                return True
        return False

    async def close(self, *, keep: bool) -> None:
        self._is_closed, site = True, self._site
        is_released = False
        try:
            if self._claiming:
                await asyncio.wait([self._claiming])
            # A claim that failed may have been rolled back, and its epoch given to another.
            if self._head and self._claiming and not self._claiming.exception():
                await self._release(self._head, keep=keep)
                is_released = True
        finally:
            if head := self._head:
                site.database.held.discard((head.key, head.epoch))
                if not is_released:
                    site.database.stop_holding()
                self._let_go(head)
            if site.claims.get(self._name) is self:
                del site.claims[self._name]
            self._has_begun.set()

    async def _release(self, head: Head, *, keep: bool) -> None:
        if self._has_entries and (keep or self._is_writing):
            self._begin_writing()
            self.changes["status"] = resting_status(self._state)
        else:
            self._batch, self._posts_taken = Batch(0), 0
            # Its last holder may have died between its last entry and saying so.
            self.changes = {"status": self._status_at_claim or head.resting, "updated": head.updated}
        is_paused, kept = self._is_writing and self.changes["status"] == "paused", self._site.paused
        await self._write(durable=self._is_writing, releases=True)
        if is_paused and not self._is_lost:
            kept[head.key] = head.epoch, self._state
            for key in list(kept)[:-_PAUSED_STATES_KEPT]:
                kept.pop(key, None)

    def _let_go(self, head: Head) -> None:
        if self._timer:
            self._timer.cancel()
        if hasattr(self, "_watch"):
            self._site.watchers.remove(self._watch)
        if self._site.journals.get(head.key) is self:
            del self._site.journals[head.key]
        for listener in self.listeners:
            listener(None)

    def _claim(self, session: Session) -> tuple[list[bytes], list[Post]]:
        if self._head:  # an earlier try, whose connection broke
            self._site.database.held.discard((self._head.key, self._head.epoch))
        head = tables.ensure(session, self._name)
        if head.is_held or self.expected_batches not in (None, head.batches):
            raise ConversationBusy(
                f"The conversation {head.id!r} is running. Follow it, send it a message, or wait for its end."
            )
        epoch, paused = self._site.paused.pop(head.key, (None, None))
        self._paused = paused if epoch == head.epoch else None
        batches = [] if self._paused else tables.batches(session, head.key, head.snapshot, head.batches) or []
        self._head, self._batches = head._replace(epoch=head.epoch + 1), head.batches
        self._site.database.held.add((head.key, head.epoch + 1))
        tables.claim(session, head.key, self._site.lease)
        return batches, tables.posts(session, head.key) if head.posts else []

    def _replay(self, batches: list[bytes]) -> Replay:
        replay, size = Replay().fold(*batches), sum(map(len, batches))
        state = replay.state
        if not state.is_running and size > max(_SHORT_LOG_BYTES, 2 * state.conversation.characters):
            answered = dict(list(state.answered.items())[-_ANSWERS_KEPT:])
            snapshot = entry_data(state, entries.Loaded(history_of(state), answered)) | {"snapshot": True}
            self._snapshot = snapshot if 2 * len(encode(snapshot)) < size else None
        return replay

    def _note(self, state: State, entry: entries.Opened | entries.Loaded, is_snapshot: bool) -> None:
        """Keep the conversation's row in step with its log."""
        assert self._head
        if isinstance(entry, entries.Opened):
            said = [entry.prompt] if entry.prompt else []
            if not state.is_running:
                self.changes["run_start"] = self.position
        else:
            said, self._snapshot = list(entry.history.messages), None
            self._batch.records[-1].update({"snapshot": True} if is_snapshot else {})
            self.changes |= {"snapshot": self._batches + 1, "run_start": self.position}
        if not (self._head.title or "title" in self.changes):
            texts = (m.text for m in said if m.role == "user" and not m.by_library and m.text)
            if text := next(texts, None):
                words = text[: 10 * _TITLE_CHARACTERS].replace("\0", " ").split()
                self.changes["title"] = shorten(" ".join(words), _TITLE_CHARACTERS)

    def _begin_writing(self) -> None:
        if self._snapshot and "run_start" in self.changes:
            self._batch.records.insert(0, self._snapshot)
            self.changes["snapshot"] = self._batches + 1
        self._is_writing, self._snapshot = True, None
        self.changes["status"] = "unfinished"

    def _write_soon(self, seconds: float) -> None:
        if self._timer is None or self._timer.when() > self.loop.time() + seconds:
            if self._timer:
                self._timer.cancel()
            self._timer = self.loop.call_later(seconds, self._write_now)

    def _look_for_posts(self) -> None:
        self._may_have_posts = True
        self._write_soon(0)

    def _write_now(self) -> None:
        self._timer = None
        if self._is_writing and not self._is_closed and len(self._background) < 2:
            self._background.add(task := self.loop.create_task(self._write_in_background()))
            task.add_done_callback(self._background.discard)

    async def _write_in_background(self) -> None:
        try:
            await self._write(durable=False, only_news=True)
        except StoreError:  # the run goes on until it has to wait for the store
            self._may_have_posts = True
            self._write_soon(1)

    async def _write(self, *, durable: bool, releases: bool = False, only_news: bool = False) -> None:
        async with self._one_write:
            head = self._head
            assert head
            if self._is_lost or (self._is_closed and not releases):
                return
            if only_news and not (self._batch.records or self._unsent or self._may_have_posts):
                return
            self._may_have_posts = False
            if self._timer:
                self._timer.cancel()
                self._timer = None
            with self._lock:
                if self._batch.records:
                    self._unsent.append(self._batch.encoded())
                    self._batch, self._batches = Batch(self.position), self._batches + 1
            changes, results, began = dict(self.changes), self._results, time.monotonic()
            new = tables.Append(
                *(head.key, head.epoch, self._batches, [*self._unsent], self._site.lease, self._posts_taken),
                closing=self._is_closing,
                changes=changes,
                releases=releases,
            )
            posts = await self._site.database.write(partial(tables.append, new=new), durable=durable)
            self._unsent, self._posts_taken, self._results_stored = [], 0, results
            self.changes = {name: value for name, value in self.changes.items() if changes.get(name) != value}
            self._site.watchers.nudge(head.key, holder=False)
        if posts is None:
            self._lose(releases)
        elif not releases:
            self._watch.confirmed = began
            self._take(posts)

    def _take(self, posts: list[Post]) -> None:
        for post in posts:
            if self._holder and post.number > self._posts_seen and not self._is_closed:
                if post.message is None:  # it stays until the run has ended, in case this process dies first
                    self._holder.stop()
                    return
                self._posts_seen = post.number
                with suppress(UsageError):  # the run has ended, and the post waits for the next one
                    self._holder.send(*messages_in([post]))
                    self._posts_taken = post.number

    def _lose(self, is_releasing: bool) -> None:
        self._is_lost = True
        error = ConversationBusy(
            f"The conversation {self._name.id!r} was deleted, or another process took it over while this one "
            "was silent. This run has stopped, and nothing more of it is stored."
        )
        if is_releasing or not self._holder:
            raise error
        self._holder.stop(error)


def _is_waited_for(entry: entries.Entry) -> bool:
    return isinstance(entry, entries.Started) and entry.kind in ("effects", "idempotent")


def messages_in(posts: list[Post]) -> list[Message]:
    return [reader_of(Message)(json.loads(post.message)) for post in posts if post.message]


def resting_status(state: State) -> Status:
    if state.is_running:
        return "unfinished"
    return "idle" if not state.step else "paused" if pending(state) else "unfinished"
