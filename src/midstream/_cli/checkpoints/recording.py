"""The hook that records a run as one turn."""

import asyncio
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from midstream import GadgetCall, Hook, Request, Run
from midstream._cli.checkpoints.entries import with_parents
from midstream._cli.checkpoints.store import Store
from midstream._cli.checkpoints.turns import Turn
from midstream._cli.text import one_line
from midstream.gadgets import Workspace

# A script's own calls come through the hook one by one.
_HARMLESS = {"AskUser", "FindGadgets", "ReadResult", "RunScript"}


class Recording(Hook):
    """`queue` runs jobs in order, on the store's thread, and `fail` is told why a change is not covered."""

    def __init__(
        self,
        store: Store,
        chat: str,
        message: str,
        queue: Callable[[Callable[[], None]], "asyncio.Future[None]"],
        fail: Callable[[str], None],
    ) -> None:
        self._store, self._chat, self._queue, self._fail = store, chat, queue, fail
        self._label = one_line(message)
        self._harmless, self._writers = set(_HARMLESS), set[str]()
        self._running: list[str | None] = []  # each call's file, or None if it can change anything
        self._written: set[str] = set()
        self._has_background = self._has_begun = False
        self._turn: Turn | None = None
        self._alive = ExitStack()

    def around(self, work: Run[Any] | Request | GadgetCall) -> AbstractAsyncContextManager[None]:
        if isinstance(work, Run):
            return self._run(work)
        if isinstance(work, GadgetCall) and work.gadget_name not in self._harmless:
            return self._call(work)
        return nullcontext()

    @asynccontextmanager
    async def _run(self, run: Run[Any]) -> AsyncIterator[None]:
        for gadget in run.agent.gadgets:
            is_built_in = isinstance(getattr(gadget.execute, "__self__", None), Workspace)
            if gadget.read_only:
                self._harmless.add(gadget.name)
            elif is_built_in and gadget.name in ("WriteFile", "EditFile"):
                self._writers.add(gadget.name)
        if any(gadget.name not in self._harmless for gadget in run.agent.gadgets):
            self._queue(self._prepare)
        try:
            yield
        finally:
            if self._has_begun:
                if self._has_background:
                    self._has_background = False
                    self._mark(None)
                await asyncio.shield(self._queue(self._end))

    @asynccontextmanager
    async def _call(self, call: GadgetCall) -> AsyncIterator[None]:
        path = self._path_of(call) if call.gadget_name in self._writers else None
        self._running.append(path)
        self._written.add(path or "")
        self._has_begun = True
        # Such a command goes on after its call, so the rest of the turn is watched without a break.
        self._has_background |= call.gadget_name == "RunCommand" and bool(call.parameters.get("background"))
        try:
            await asyncio.shield(self._mark(None))
            yield
        finally:
            self._running.remove(path)
            # Not waited for, so that it overlaps the next reply.
            self._mark(None if self._running or self._has_background else time.time_ns())

    def _path_of(self, call: GadgetCall) -> str:
        """Empty if the gadget will refuse it."""
        root = self._store.git.root
        with suppress(ValueError):
            path = Path(os.path.realpath(root / str(call.parameters.get("file_path"))))
            return "/".join(path.relative_to(root).parts)
        return ""

    def _mark(self, ended: int | None) -> "asyncio.Future[None]":
        scan = self._has_background or None in self._running
        # What a gadget has written stays covered, even if it is ignored and a command then changes it.
        watch = with_parents(self._written if scan else filter(None, self._running))
        return self._queue(lambda: self._record(watch, scan, ended))

    def _prepare(self) -> None:
        """The slow part, during the first reply. If it fails, so will the first call's, which says why."""
        with suppress(OSError), self._store.opened():
            self._store.turns(self._chat)
            self._store.prune()
        with suppress(OSError), self._store.opened():
            self._store.scanner.scan()

    def _record(self, watch: set[str], scan: bool, ended: int | None) -> None:
        try:
            with self._store.opened():
                turn = self._turn = self._turn or self._begin()
                self._store.mark(turn, watch, scan=scan, ended=ended)
                if self._store.git.is_stopped:  # The turn stays open on disk, as after a kill.
                    return
                turn.save()
            if turn.failure:
                self._fail(turn.failure)
        except OSError as error:
            if self._store.git.is_stopped:
                return
            cause = error.strerror or str(error)
            self._fail(cause)
            if self._turn:
                self._turn.failure, self._turn.snapshot, self._turn.watched = cause, None, {}

    def _begin(self) -> Turn:
        earlier = [] if self._label else [t for t in self._store.turns(self._chat) if not t.is_undone]
        goes_on = earlier and not self._store.is_running(earlier[-1])
        turn = earlier[-1] if goes_on else Turn.new(self._store.records, self._chat, self._label)
        self._alive.enter_context(self._store.running(turn))
        return turn

    def _end(self) -> None:
        turn, self._turn = self._turn, None
        self._alive.close()
        if self._store.git.is_stopped:
            return
        with suppress(OSError), self._store.opened():
            if turn and turn.failure:
                turn.save()
            elif turn and not (turn.changes or turn.ran_commands or turn.missed):
                turn.delete()
