"""A turn's hold on its run: entries go to the workflow through it, and messages come back."""

from __future__ import annotations

import asyncio
import threading
from contextlib import suppress

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError

from midstream._core.events import WAIT_OF_REQUEST, Event
from midstream._core.messages import Message
from midstream._engine.driver import Driver
from midstream._engine.state.entries import Ended, Entry, Finished, Started
from midstream._engine.state.state import State
from midstream._store.batches import FROM_ENTRIES, Batch, is_kept
from midstream.integrations.temporal._signals import Reader, Writer
from midstream.integrations.temporal._view import RunView

_WRITE_SECONDS = 0.25  # what nobody waits for, such as text, is written this often
_WRITE_SECONDS_WHEN_FULL = 5
_SECONDS_AFTER_A_RESULT = 0.01  # in which the next call may start, and share its record
# A request is announced by whoever reads the pause, which is when it can be answered.
_UNWRITTEN = {*FROM_ENTRIES, *WAIT_OF_REQUEST}


class TurnJournal:
    is_current = False  # so that every call waits until its start is recorded

    def __init__(self, view: RunView, reader: Reader, writer: Writer) -> None:
        self.driver: Driver
        self.fault: Exception | None = None  # that kept a record from being written
        self.has_left = False  # the turn ends as if its worker had died, and records nothing more
        self._view = view
        self._reader = reader
        self._writer = writer
        self._lock = threading.Lock()  # a hook can send a message from any thread
        self._batch = Batch(0)
        self._taken: list[str] = []
        self._has_start = self._has_synced = self._is_closed = False
        self._starts_recorded = asyncio.Event()
        self._starts_recorded.set()
        self._is_due = asyncio.Event()
        self._writing: asyncio.Task[None] | None = None

    def interrupt(self, why: activity.ActivityCancellationDetails | None) -> None:
        self.has_left |= not (why and why.cancel_requested)
        self.driver.stop()

    async def open(self, holder: object) -> tuple[State, list[Message], bool]:
        self._writing = asyncio.create_task(self._keep_writing())
        for event in self._view.withdrawal():
            self.add_event(event)
        return self._view.state, self._take_messages(), False

    def add_entry(self, state: State, entry: Entry) -> None:
        # Only the workflow knows whether an answer is the end, since a message may be on its way.
        if self.has_left or (isinstance(entry, Ended) and entry.reason == "done" and not state.parent):
            return
        with self._lock:
            self._batch.add_entry(state, entry)
        if isinstance(entry, Started) and entry.kind != "parent" and not self._has_start:
            self._has_start, self._starts_recorded = True, asyncio.Event()
        elif isinstance(entry, Finished):
            asyncio.get_running_loop().call_later(_SECONDS_AFTER_A_RESULT, self._is_due.set)

    def add_event(self, event: Event) -> None:
        is_spared = event.type == "gadget_progress" and self._writer.is_full
        if not (self.has_left or is_spared or event.type in _UNWRITTEN) and is_kept(event):
            with self._lock:
                self._batch.add_event(event)

    async def sync(self, *, durable: bool = False, closing: bool = False) -> None:
        """It waits only for starts. A failure to record them stops the run."""
        if self._writer.is_full or activity.is_worker_shutdown():
            self.driver.suspend()
        if self._has_start:
            self._is_due.set()
        if self._view.state.step:
            await self._starts_recorded.wait()
        elif self._has_synced and not closing:
            await self._look_for_messages()
        self._has_synced = True

    async def before_reading(self) -> None:
        pass  # a worker reads no events

    async def opened(self) -> int | None:
        return None  # followers have no positions

    async def close(self, *, keep: bool) -> None:
        self._is_closed = True
        self._is_due.set()
        if self._writing:
            await self._writing

    async def _look_for_messages(self) -> None:
        try:
            posts = await self._reader.new_messages(activity.info().workflow_run_id)
        except Exception:  # of the server or of a codec, which is no reason for the run to fail
            self.driver.suspend()  # the next turn reads them with the rest
            return
        for post in posts:
            self._view.posts.add(post)
        for message in self._take_messages() if posts and not self.has_left else ():
            self.driver.send(message)

    def _take_messages(self) -> list[Message]:
        messages = self._view.posts.messages()
        self._view.posts.values.update(dict.fromkeys(messages))
        self._taken += () if self.has_left else messages
        return [*messages.values()]

    async def _keep_writing(self) -> None:
        """The one task that writes, so that no cancel cuts a record short."""
        is_last = False
        while not is_last:
            with suppress(TimeoutError):
                async with asyncio.timeout(
                    _WRITE_SECONDS_WHEN_FULL if self._writer.is_full else _WRITE_SECONDS
                ):
                    await self._is_due.wait()
            self._is_due.clear()
            is_last = self._is_closed
            try:
                await self._write()
            except Exception as error:
                self.fault = error
                self.interrupt(None)
                return

    async def _write(self) -> None:
        with self._lock:
            batch, self._batch, taken, self._taken = self._batch, Batch(0), self._taken, []
        has_start, recorded, self._has_start = self._has_start, self._starts_recorded, False
        if batch.records:
            await self._writer.write(batch, taken)
        if has_start:
            try:
                await self._writer.confirm()
            except AsyncActivityCancelledError as error:
                self.interrupt(error.details)
            recorded.set()
