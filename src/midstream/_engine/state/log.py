"""The one way to change a run: an entry is applied, told to the reader, and kept if there is a journal."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Mapping
from typing import Protocol

from midstream._core.errors import UsageError
from midstream._core.events import Event
from midstream._core.messages import Message
from midstream._engine.state.answers import Answer
from midstream._engine.state.entries import Ended, Entry, Opened, Queued
from midstream._engine.state.state import State
from midstream._engine.state.stops import Entries, after_crash, after_stop


class Holder(Protocol):
    """The run, as its journal can steer it."""

    stopping: bool

    def send(self, message: Message) -> None: ...
    def stop(self, failure: BaseException | None = None) -> None: ...


class Journal(Protocol):
    """Keeps a run's entries and events beyond its process. Failures are raised as `StoreError`."""

    @property
    def is_current(self) -> bool:
        """Whether a call with no effects may start unrecorded: the claim stands, and results are kept."""

    async def open(self, holder: Holder) -> tuple[State, list[Message], bool]:
        """Claim the run. Gives its state, the messages that wait for it, and whether it was cancelled."""

    def add_entry(self, state: State, entry: Entry) -> None:
        """Called in any thread, just before the entry is applied."""

    def add_event(self, event: Event) -> None: ...

    async def sync(self, *, durable: bool = False, closing: bool = False) -> None:
        """Write all so far, and pass on what was posted. Nothing is written before the first `sync`.

        `durable` waits for the disk. After `closing`, no message is accepted until the next `sync`.
        """

    async def before_reading(self) -> None:
        """A reader that is told of a result may end the process, so this can wait until that is kept."""

    async def opened(self) -> int | None:
        """Wait for the first `sync`. Gives the position before the run's events, or else None."""

    async def close(self, *, keep: bool) -> None:
        """Let go of the run. Unless `keep`, a journal that was never synced writes nothing."""


class Log:
    """A run's. That of a sub-agent writes to the same journal, under the same lock."""

    def __init__(self, state: State, put: Callable[[Event], None], outer: Log | None) -> None:
        self.state = state
        self.journal: Journal | None = outer.journal if outer else None
        # Messages are sent, and results are read, from any thread.
        self.lock: threading.RLock = outer.lock if outer else threading.RLock()
        self._put = put
        self._takes_messages = True

    def write(self, entry: Entry, state: State | None = None) -> None:
        """`state` is that of a child, if the entry is not for the run itself."""
        state = state or self.state
        if state.parent and _is_abandoned(state):  # it has outlasted a stop
            return
        with self.lock:
            if self.journal:
                self.journal.add_entry(state, entry)
            events = state.apply(entry)
        if events and state.owner is self.state:
            for event in events:
                self._put(event)

    def write_all(self, entries: Entries) -> None:
        for state, entry in entries:
            self.write(entry, state)

    def open(
        self,
        prompt: Message | None,
        answers: Mapping[str, object],
        *,
        has_output_type: bool,
        cancelled: bool = False,
    ) -> bool:
        """Take the run up from wherever it stands. False if it has ended, and nothing new is asked of it."""
        state = self.state
        new = _new_answers(state, answers) if answers else {}
        if cancelled and (state.is_running or state.step):
            self.cancel()
            new = {}
        elif state.is_running:
            self.write_all(after_crash(state))
            if prompt and not state.step:
                self.write(Ended("cancelled"))
        if not (prompt or state.step or state.queued):
            if not state.conversation.messages:
                raise UsageError("There is no prompt. Pass one, or a history to continue.")
            # After a failure, only this run's own answers try again. An earlier turn's are just late.
            may_retry = state.stop_reason == "error" and not state.earlier_answers.issuperset(answers)
            is_repeat = bool(answers or cancelled) and state.stop_reason is not None and not may_retry
            if state.stop_reason == "done" or is_repeat:
                return False
        if state.has_output_type and not (has_output_type or prompt) and (state.is_running or state.step):
            raise UsageError("This run was begun with an output type. Give the same output= to take it up.")
        self.write(Opened(os.urandom(16).hex(), prompt, new, has_output_type))
        return True

    def cancel(self) -> None:
        """End a run that no process is working on."""
        if not self.state.is_running:
            self.write(Opened(""))
        self.write_all(after_crash(self.state))  # which withdraws an answer that was not yet checked
        self.write_all(after_stop(self.state))
        self.write(Ended("cancelled"))

    def send(self, message: Message) -> None:
        with self.lock:
            if not self._takes_messages:
                raise UsageError(
                    "The run has ended, so the message was not sent. Give it as the prompt of a new run, "
                    "on the same conversation or with history=run.result.history."
                )
            self.write(Queued(message))

    def close_inbox(self, *, only_if_empty: bool = False) -> bool:
        """Refuse messages from now on. Gives whether it does."""
        with self.lock:
            if not (only_if_empty and self.state.queued):
                self._takes_messages = False
            return not self._takes_messages


def _is_abandoned(state: State | None) -> bool:
    return state is not None and (state.is_abandoned or _is_abandoned(state.parent))


def _new_answers(state: State, given: Mapping[str, object]) -> dict[str, Answer]:
    """Those that settle an open request. One that was given before is left out if it is the same."""
    waiting = {id: record.wait for id, record in state.records() if record.is_waiting}
    answers = {}
    for id, value in given.items():
        wait, earlier = waiting.get(id), state.answered.get(id)
        if wait and not (earlier and earlier.to != wait and value is True):  # a question's own approval
            answers[id] = Answer.of(wait, id, value)
        elif earlier is None:
            raise UsageError(
                f"answers has {id!r}, but there is no open request with that id: it is unknown, or "
                f"already answered. Open: {', '.join(map(repr, waiting)) or 'none'}."
            )
        elif Answer.of(earlier.to, id, value) != earlier:
            raise UsageError(f"The request {id!r} was already given another answer, which stands.")
    return answers
