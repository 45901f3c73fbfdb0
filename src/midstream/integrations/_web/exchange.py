"""One request that is answered with a stream: it starts a run if it asks for one, and follows the run."""

from __future__ import annotations

import asyncio
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from midstream import Approve, Conversation, ConversationBusy, Hook, LimitExceeded, UsageError
from midstream._store.batches import Followed
from midstream.integrations._serving import Caller, HideExceptions
from midstream.integrations._web.ask import Ask
from midstream.integrations._web.frames import Cut, Frames, LostCut, event
from midstream.integrations._web.http import Write
from midstream.integrations._web.log import LEFT, Failed, claim_of
from midstream.integrations._web.moves import Move, next_move
from midstream.integrations._web.runs import Held
from midstream.integrations._web.timeline import Timeline
from midstream.integrations._web.tools import with_page_tools
from midstream.integrations._web.view import View

if TYPE_CHECKING:
    from midstream.integrations._web.server import Server

# The note with the page's tools, for a worker that takes the run up.
_TOOLS = "web_tools"

_ATTEMPTS = 5  # each of which another request won
_SECONDS_BETWEEN_LOOKS = 0.1
_LOOKS_FOR_LEAVING = 10  # a new message can overtake the news that its page has closed the last stream


@dataclass
class _Told(Exception):
    """An ending whose words the client may read."""

    code: str
    message: str


class Exchange:
    def __init__(self, server: Server, chat: Conversation, ask: Ask, caller: Caller, address: str) -> None:
        self._server = server
        self._chat = chat
        self._ask = ask
        self._caller = caller
        self._address = address
        self._log = server.reader.take(chat)
        self._screen = server.screen(ask, address)
        self._frames: Frames | None = None
        self._held: Held | None = None
        self._is_gone = False

    async def answer(self, cut: Cut | None, write: Write) -> None:
        """Cancel it when the client leaves. What the request brought is stored all the same."""
        acting = self._server.runs.spawn(self._act())
        try:
            try:
                await self._show_from(*await asyncio.shield(acting), cut, write)
                self._server.reader.keep(self._log)
            except _Told as told:
                self._screen.fail(told.code, told.message)
            except Exception as error:
                self._server.logger.exception("A request for %r failed", self._chat)
                self._screen.fail(type(error).__name__, self._failure(error))
            await write(self._last_words())
        finally:
            self._is_gone = True
            acting.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody can be told
            if self._held:
                self._server.runs.leave(self._held, self._chat)

    def _failure(self, error: object) -> str:
        """Its text can tell of the server's hosts, files and accounts."""
        return (
            str(error) if self._server._shows_errors else "The agent failed. The server's log has the cause."
        )

    def _last_words(self) -> str:
        if self._frames:
            return self._frames.take_last()
        return "".join(event(f"0-{n}", frame) for n, frame in enumerate(self._screen.frames, 1))

    async def _act(self) -> tuple[int, bool]:
        """Gives the index of the first record to show, and whether its run began before this request."""
        ask, log, server = self._ask, self._log, self._server
        await log.update()
        if log.status == "new" and await server.recover(self._chat, ask):
            await log.update()
        for _ in range(_ATTEMPTS):
            try:
                view = await server.reader.view(log)
                view.show_waiting(log.waiting if log.status == "paused" else ())
                if (move := next_move(ask, log, view, server.rules)) is None:
                    server.check_replay(ask, view)
                    return server.replay_from(ask, log), True
                self._check_rights(move)
                if await self._make_way(move) and (position := await self._start(move)):
                    await log.update()
                    return log.run_of(position), False
            except (UsageError, LimitExceeded) as error:
                raise _Told("invalid_input", str(error)) from None
            except ConversationBusy:
                pass
            await log.update()
        raise _busy()

    def _check_rights(self, move: Move) -> None:
        approves = any(answer is True or isinstance(answer, Approve) for answer in move.answers.values())
        if approves and not self._caller.can_approve:
            raise _Told("forbidden", "You cannot approve this call. It still waits for someone who can.")

    async def _make_way(self, move: Move) -> bool:
        """End a run that its client has left, and take back turns. False if the move must be thought over."""
        log = self._log
        if log.status == "running" or (log.status == "unfinished" and move.messages):
            await self._await_quiet()
            if log.status in ("running", "unfinished"):
                await self._chat.cancel()
            return False
        if move.back_to is not None:
            with_page_tools(self._server.agent, self._ask.tools)  # a bad one must not cost the turns
            said = [
                n
                for n, m in enumerate(await self._chat.transcript())
                if m.role == "user" and not m.by_library
            ]
            if move.back_to >= len(said):  # it waits behind a pause, or another request has gone back further
                if log.status == "paused":
                    await self._chat.cancel()
                return False
            await self._chat._rewind(said[move.back_to])
            await log.update()
        return True

    async def _await_quiet(self) -> None:
        log, looks = self._log, 0
        while log.status == "running":
            if log.was_left and not self._server.detached:
                if not log.has_running_calls:
                    return
            elif (looks := looks + 1) > _LOOKS_FOR_LEAVING:
                raise _busy()
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            await log.update()

    async def _start(self, move: Move) -> int | None:
        """Gives the position before the run's events, or None if another request came first."""
        kept = self._log.notes.get(_TOOLS, [])
        tools = list(self._ask.tools) or ([] if move.messages and not move.answers else kept)
        agent = with_page_tools(self._server.agent, tools)
        hooks: list[Hook] = [] if self._server._shows_errors else [HideExceptions()]
        hooks += [Timeline()] if self._ask.wants_timeline else []
        held = self._held = self._server.runs.start(agent, self._log, move, self._caller.deps, hooks)
        if self._is_gone:
            self._server.runs.leave(held, self._chat)
        if position := await held.opened():
            if tools != kept:
                await self._chat._set_notes(**{_TOOLS: tools or None})
            return position
        error, self._held = await asyncio.shield(held.ended), None
        if isinstance(error, UsageError) and move.answers:
            raise error
        if error and not isinstance(error, ConversationBusy):
            raise _Told(type(error).__name__, self._failure(error))
        return None

    async def _show_from(self, start: int, is_replay: bool, cut: Cut | None, write: Write) -> None:
        try:
            await self._show(start, cut, write, is_replay=is_replay)
        except LostCut:
            self._screen, self._frames = self._server.screen(self._ask, self._address), None
            await self._log.update()
            await self._show(self._server.replay_from(self._ask, self._log), None, write, is_replay=True)

    async def _show(self, start: int, cut: Cut | None, write: Write, *, is_replay: bool) -> None:
        log = self._log
        view = await self._server.reader.view(log, start)
        frames = self._frames = Frames(view, self._screen, cut, is_replay=is_replay)
        if self._held and not is_replay:
            await self._listen(self._held, view, frames, write)
            await self._catch_up(start, view, frames)
        else:
            for record in log.records[start:]:
                frames.add(record)
        while view.is_running:
            if text := frames.take():
                await write(text)
            await self._follow(view, frames, write)
            if view.is_running:
                await self._take_up()
        frames.before_end()
        if view.turn.stop_reason == "error" and not view.turn.error:
            await log.update()
            view.turn.error = next((r for r in reversed(log.records) if isinstance(r, Failed)), None)
        if view.pending:  # a message can reach the store just too late for the run
            await log.update()
            view.show_waiting(log.waiting)
        if LEFT in log.notes:
            await self._chat._set_notes(**{LEFT: None})
        await self._server.add_details(view, self._caller)
        self._screen.end(
            await asyncio.to_thread(view.turn.totals),
            self._failure(view.turn.error and view.turn.error.message),
        )
        self._held = None

    async def _listen(self, held: Held, view: View, frames: Frames, write: Write) -> None:
        await write(frames.take())
        while events := await held.events():
            for one in events:
                if one.position > view.position:
                    frames.add(one)
            if text := frames.take():
                await write(text)

    async def _catch_up(self, start: int, view: View, frames: Frames) -> None:
        """A run's `finish` is only in the store. A follower would read the whole history to find it."""
        await self._read_on()
        for one in self._log.records[start:]:
            if not (isinstance(one, Followed) and claim_of(one.position) == claim_of(view.position)):
                continue
            if view.is_running and one.position > view.position:
                frames.add(one.after(view.position))

    async def _read_on(self) -> None:
        log, head = self._log, self._log.head
        await log.update()
        if not (head and log.head and head.key == log.head.key):
            raise _Told("deleted", "The conversation was deleted.")

    async def _follow(self, view: View, frames: Frames, write: Write) -> None:
        """Until the run ends, or nobody holds it."""
        async with aclosing(self._chat._follow(view.position, live=True, waits=False)) as batches:
            async for batch in batches:
                for one in batch:
                    frames.add(one)
                    if not view.is_running:
                        return
                if text := frames.take():
                    await write(text)

    async def _take_up(self) -> None:
        """Go on with a run that was let go, since a client is here for it."""
        log, held = self._log, self._held
        error = await asyncio.shield(held.ended) if held else None
        await self._read_on()
        if error and not isinstance(error, ConversationBusy):
            raise _Told(type(error).__name__, self._failure(error))
        if held and held.was_suspended:
            raise _Told("shutdown", "The server is shutting down. Follow the conversation to go on.")
        self._held = None
        if log.status == "unfinished" and await self._start(Move()) and self._held:
            self._held.stop_listening()  # the view may be behind it


def _busy() -> _Told:
    return _Told("ConversationBusy", "The conversation is running. Follow it, steer it or cancel it first.")
