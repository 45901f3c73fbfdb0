"""The runs that this process holds. Each has a task of its own, so that it can outlast its request."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Coroutine, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from midstream import Agent, Conversation, ConversationBusy, Hook, Run, StoreError, UsageError
from midstream._engine.output.types import output_type
from midstream._store.batches import Followed
from midstream._store.journal import StoreJournal
from midstream.integrations._web.log import LEFT, Log
from midstream.integrations._web.moves import Move

T = TypeVar("T")

_SECONDS_TO_CLOSE = 10
_BACKLOG_EVENTS = 4_096  # a client that is this far behind reads the store instead
_MEMORY_CHARACTERS = 200_000_000


class Held:
    """A run of this process. `ended` gives what it raised, or None."""

    ended: asyncio.Task[Exception | None]

    def __init__(self, run: Run[Any], journal: StoreJournal) -> None:
        self.run = run
        self._heard: list[Followed] = []
        self._arrival: asyncio.Future[None] | None = None
        self._is_listening = True
        journal.listeners = [self._hear]

    @property
    def was_suspended(self) -> bool:
        return self.run._driver.is_suspended

    async def opened(self) -> int | None:
        """The position before its first event, once it is in the store. None if it never is."""
        return await self.run._driver.opened()

    async def events(self) -> list[Followed]:
        """The next, ahead of the store. Once there are none, the store has the rest."""
        if self._is_listening and not self._heard:
            self._arrival = asyncio.get_running_loop().create_future()
            await self._arrival
        events, self._heard = self._heard, []
        return events

    def stop_listening(self) -> None:
        self._is_listening, self._heard = False, []

    def _hear(self, one: Followed | None) -> None:
        if one is None or len(self._heard) >= _BACKLOG_EVENTS:
            self._is_listening = False
        elif self._is_listening:
            self._heard.append(one)
        if self._arrival and not self._arrival.done():
            self._arrival.set_result(None)


class Runs:
    """With `forgets`, the conversations that ran longest ago are deleted once memory is full."""

    def __init__(self, output: Any, logger: logging.Logger, *, detached: bool, forgets: bool) -> None:
        self._output = None if output is None else output_type(output)
        self._logger = logger
        self._detached = detached
        self._forgets = forgets
        self._runs: set[Run[Any]] = set()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._sizes: dict[Conversation, int] = {}
        self._size = 0

    def start(self, agent: Agent, log: Log, move: Move, deps: Any, hooks: Sequence[Hook]) -> Held:
        """The run is refused as busy if the conversation has changed since `log` was read."""
        journal = log.chat._journal()
        journal.expected_batches = log.batches
        start = agent._start(None, move.history, log.chat, move.answers)
        start = start._replace(prompt=next(iter(move.messages), None), journal=journal)
        run = agent._run(start, self._output, deps, hooks=tuple(hooks))
        for message in move.messages[1:]:
            run._driver.send(message)
        self._runs.add(run)
        held = Held(run, journal)
        held.ended = self.spawn(self._see_through(run, log.chat))
        return held

    def leave(self, held: Held, chat: Conversation) -> None:
        """Its client has gone before its end."""
        held.stop_listening()
        if not self._detached:
            held.run._driver.suspend()
        self.spawn(self._note_leaving(held, chat))

    async def aclose(self) -> None:
        for run in self._runs:
            run._driver.suspend()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_SECONDS_TO_CLOSE)
        for run in self._runs:
            run.cancel()
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=_SECONDS_TO_CLOSE)

    def spawn(self, work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    async def _see_through(self, run: Run[Any], chat: Conversation) -> Exception | None:
        try:
            await run
        except Exception as error:
            if not isinstance(error, ConversationBusy):
                level = logging.WARNING if isinstance(error, UsageError) else logging.ERROR
                self._logger.log(level, "A run of %r failed", chat, exc_info=error)
            return error
        finally:
            self._runs.discard(run)
            if self._forgets:
                await self._make_room(chat, len(run.result.history.to_json()))
        return None

    async def _note_leaving(self, held: Held, chat: Conversation) -> None:
        with suppress(StoreError):
            if (position := await held.opened()) and await chat.status() != "new":
                await chat._set_notes(**{LEFT: position})

    async def _make_room(self, chat: Conversation, size: int) -> None:
        self._size += size - self._sizes.pop(chat, 0)
        self._sizes[chat] = size
        while self._size > _MEMORY_CHARACTERS and len(self._sizes) > 1:
            oldest = next(iter(self._sizes))
            self._size -= self._sizes.pop(oldest)
            if await oldest.status() != "running":
                await oldest.delete()
