"""Logs and their views. A worker keeps those that it read last, so a request folds only the latest turn."""

from __future__ import annotations

import asyncio

from midstream import Conversation, Message
from midstream._store.tables import Head
from midstream.integrations._web.log import Log
from midstream.integrations._web.view import IMPORTED_IDS, View

_KEPT_BYTES = 20_000_000  # of logs as they are stored
_FOLDED_AT_ONCE = 200


class KeptLog(Log):
    checkpoint: tuple[int, View] | None  # a view of the records before that index

    def _clear(self) -> None:
        super()._clear()
        self.checkpoint = None


class Reader:
    def __init__(self, *, shows_errors: bool) -> None:
        self._shows_errors = shows_errors
        self._kept: dict[Conversation, KeptLog] = {}
        self._size = 0

    def take(self, chat: Conversation) -> KeptLog:
        """It is the taker's alone, and is yet to be updated."""
        log = self._kept.pop(chat, None) or KeptLog(chat)
        self._size -= log.size
        return log

    def keep(self, log: KeptLog) -> None:
        """Only after a request that went well: an update that is broken off leaves a log half folded."""
        if log.checkpoint:
            self.take(log.chat)
            self._kept[log.chat] = log
            self._size += log.size
        while self._size > _KEPT_BYTES and len(self._kept) > 1:
            self.take(next(iter(self._kept)))

    async def read(self, chat: Conversation) -> tuple[View, Head | None, list[Message]]:
        """The conversation as it stands, its row, and the messages that wait for its run."""
        await (log := self.take(chat)).update()
        view = await self.view(log)
        self.keep(log)
        return view, log.head, log.waiting

    async def view(self, log: KeptLog, end: int | None = None) -> View:
        """A new one, of the records before the index `end`, or else of them all."""
        end = len(log.records) if end is None else end
        if log.checkpoint and log.checkpoint[0] <= end:
            start, view = log.checkpoint[0], log.checkpoint[1].copy()
        else:
            start, view = 0, View(log.notes.get(IMPORTED_IDS, {}), shows_errors=self._shows_errors)
        if start < (prompt := log.latest_turn - 1) <= end:  # a replay goes no further back than that
            await _fold(view, log, start, prompt)
            start = prompt
            if view.is_at_rest:
                log.checkpoint = start, view.copy()
        await _fold(view, log, start, end)
        return view


async def _fold(view: View, log: Log, start: int, end: int) -> None:
    records = log.records[start:end]
    if len(records) > _FOLDED_AT_ONCE:
        await asyncio.to_thread(view.fold, records)
    else:
        view.fold(records)
