"""`Conversation`: one stored chat or task, which any process can read, follow and steer."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Iterable, Sequence
from contextlib import aclosing, asynccontextmanager, suppress
from dataclasses import replace
from datetime import UTC, datetime
from functools import partial
from typing import Any, TypeVar

from midstream._core.checks import check_number
from midstream._core.encoding import plain
from midstream._core.errors import ConversationBusy, UsageError
from midstream._core.events import Event, OpenRequest
from midstream._core.history import History
from midstream._core.messages import Message, Prompt, prompt_message
from midstream._core.results import RunResult
from midstream._engine.background import Stream, blocking
from midstream._engine.state.entries import Loaded, Queued
from midstream._engine.state.log import Log
from midstream._engine.state.stops import pending, result_of
from midstream._store import tables
from midstream._store.batches import Followed, Replay, encode
from midstream._store.branches import branch_at, transcript_of
from midstream._store.database import Session
from midstream._store.following import Follower
from midstream._store.journal import StoreJournal, messages_in
from midstream._store.site import Site
from midstream._store.tables import Head, Name, Post, Status

T = TypeVar("T")

_MOST_NAME_BYTES = 1_000
_SECONDS_BETWEEN_LOOKS = 0.05


class Conversation:
    """`Store.conversation` and `Store.conversations` give these. Each method has a `_sync` twin.

    `title` and `updated` are as they were when it was listed, and None for one that was not.
    """

    def __init__(self, site: Site, id: str, owner: str | None, head: Head | None = None) -> None:
        self.id = checked_name("id", id)
        self.owner = None if owner is None else checked_name("owner", owner)
        self.title = head.title if head else None
        self.updated = datetime.fromtimestamp(head.updated / 1e6, UTC) if head else None
        self._site = site
        self._name = Name(owner or "", id)
        self._listed = head

    def __repr__(self) -> str:
        return f"<Conversation {self.id!r}{f' of {self.owner!r}' if self.owner else ''}>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Conversation) and (self._site, self._name) == (other._site, other._name)

    def __hash__(self) -> int:
        return hash(self._name)

    async def status(self) -> Status:
        """`unfinished` means that its holder died or let go. A run with no prompt then takes it up."""
        head = await self._head()
        return head.status if head else "new"

    async def history(self) -> History:
        """What the model reads. In mid-run, it is what would stand if the run were cancelled now."""
        return await self._read(lambda replay: result_of(replay.state).history)

    async def transcript(self) -> list[Message]:
        """Every message, never compacted."""
        return await self._read(transcript_of, whole=True)

    async def pending(self) -> list[OpenRequest]:
        """The requests that wait for an answer."""
        return await self._read(lambda replay: pending(replay.state))

    async def result(self) -> RunResult[Any] | None:
        """That of its latest run, with any object as JSON data. None unless that has ended or paused."""
        return await self._read(lambda replay: result_of(replay.state) if replay.state.stop_reason else None)

    async def cost(self) -> float | None:
        """US dollars for all of its runs, failed and unfinished ones too. None if a price is unknown."""
        return await self._read(lambda r: r.spending.cost() if r.spending.charges else 0.0, whole=True)

    async def send(self, prompt: Prompt | Message) -> None:
        """Add a user's message before the run's next request. Raises `UsageError` if there is no run."""
        message = encode(plain(prompt_message(prompt), "log"))

        def post(session: Session) -> int:
            head = tables.head(session, self._name, lock=True)
            if not (head and head.can_be_steered):
                raise UsageError(
                    f"The conversation {self.id!r} has no run, so the message was not sent. "
                    "Give it as the prompt of a new one."
                )
            tables.post(session, head, message)
            return head.key

        await self._let_run_begin()
        self._site.watchers.nudge(await self._site.database.write(post), holder=True)

    async def cancel(self) -> None:
        """Stop its run, wherever that is, and wait until it has. A paused run's requests are withdrawn."""

        def post(session: Session) -> Head | None:
            head = tables.head(session, self._name, lock=True)
            if head and head.status not in ("new", "idle"):
                tables.post(session, head, None)
            return head

        await self._let_run_begin()
        if not (head := await self._site.database.write(post)) or head.status in ("new", "idle"):
            return
        self._site.watchers.nudge(head.key, holder=True)
        epoch = head.epoch
        while head and head.is_held and head.epoch == epoch:
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
            head = await self._head()
        if head and head.status in ("paused", "unfinished"):
            with suppress(ConversationBusy):  # whoever has claimed it finds the post
                async with self._claimed():
                    pass

    async def fork(self, id: str, before: int | None = None) -> Conversation:
        """A new conversation of this owner's, up to the user's message at `before` in the transcript.

        What waits for an answer here is not copied as waiting, so an approval cannot run a call twice.
        """
        check_number("before", before, whole=True, zero=True)
        other = Conversation(self._site, id, self.owner)
        branch = await asyncio.to_thread(branch_at, (await self._batches(whole=True))[0], before)
        await other._import(branch.history, branch.transcript)
        return other

    async def delete(self) -> None:
        """Remove all of it. A run that has it stops."""

        def delete(session: Session) -> Head | None:
            if head := tables.head(session, self._name, lock=True):
                tables.delete(session, head.key)
            return head

        if head := await self._site.database.write(delete):
            self._site.watchers.nudge(head.key, holder=True)

    def follow(self, after: int | None = None) -> Stream[tuple[int, Event]]:
        """Each position and event of the latest run, or all those `after` a position, up to its `finish`.

        Read it with `async for` or `for`. Leaving the loop stops nothing.
        """
        check_number("after, a position that follow gave,", after, whole=True, zero=True)

        async def pairs() -> AsyncGenerator[Sequence[tuple[int, Event]], None]:
            await self._let_run_begin()
            async with aclosing(self._follow(after)) as batches:
                async for batch in batches:
                    yield [(one.position, one.event) for one in batch]

        return Stream(pairs)

    status_sync = blocking(status)
    history_sync = blocking(history)
    transcript_sync = blocking(transcript)
    pending_sync = blocking(pending)
    result_sync = blocking(result)
    cost_sync = blocking(cost)
    send_sync = blocking(send)
    cancel_sync = blocking(cancel)
    fork_sync = blocking(fork)
    delete_sync = blocking(delete)

    # The rest serves the agent, the command line and the web server.

    def _journal(self) -> StoreJournal:
        return StoreJournal(self._site, self._name)

    def _follow(
        self, after: int | None, *, live: bool = False, waits: bool = True
    ) -> AsyncGenerator[list[Followed], None]:
        return Follower(self._site, self._name, after, live=live, waits=waits).events()

    async def _notes(self) -> dict[str, Any]:
        """A little JSON data that is kept with it. One that was listed has them as they were then."""
        head = self._listed or await self._head()
        notes: dict[str, Any] = json.loads(head.notes) if head else {}
        return notes

    async def _set_notes(self, **changes: Any) -> None:
        """None removes a note."""
        self._listed = None
        await self._site.database.write(partial(tables.set_notes, name=self._name, changes=changes))

    async def _import(
        self, history: History, transcript: Iterable[Message] | None = None, updated: datetime | None = None
    ) -> None:
        """Begin a new conversation with this history, and with a longer transcript if it was compacted."""
        async with self._claimed(takes_posts=False) as (log, journal):
            if log.state.conversation.messages or log.state.step:
                raise UsageError(f"There is already a conversation {self.id!r}. Use another id.")
            if history.messages:
                _load(log, journal, history, transcript)
            if updated:
                journal.changes["updated"] = round(updated.timestamp() * 1e6)

    async def _rewind(self, before: int) -> None:
        """Go back to just before a user's message. The model is told of the effects of what is left out."""
        async with self._claimed() as (log, journal):
            if log.state.is_running or log.state.step:
                log.cancel()
                await journal.sync()
            branch = await asyncio.to_thread(branch_at, (await self._batches(whole=True))[0], before)
            history = replace(branch.history, messages=(*branch.history.messages, *branch.effects_note))
            _load(log, journal, history, (*branch.transcript, *branch.effects_note))

    @asynccontextmanager
    async def _claimed(self, *, takes_posts: bool = True) -> AsyncIterator[tuple[Log, StoreJournal]]:
        """For a change that needs no agent. A cancel that was posted is carried out first."""
        journal, is_whole = self._journal(), False
        try:
            state, messages, cancelled = await journal.open(None)
            log = Log(state, journal.add_event, None)
            log.journal = journal
            for message in messages:
                log.send(message)
            if cancelled and takes_posts and (state.is_running or state.step):
                log.cancel()
            yield log, journal
            is_whole = True
        finally:
            await asyncio.shield(journal.close(keep=is_whole))

    async def _let_run_begin(self) -> None:
        """One that this process has just started is the run that the caller means."""
        await self._site.wait_while(self._name, lambda journal: journal.is_beginning)

    async def _head(self) -> Head | None:
        return await self._site.database.read(partial(tables.head, name=self._name))

    async def _batches(self, *, whole: bool) -> tuple[list[bytes], list[Post]]:
        def read(session: Session) -> tuple[list[bytes], list[Post]]:
            if not (head := tables.head(session, self._name)):
                return [], []
            batches = tables.batches(session, head.key, 1 if whole else head.snapshot, head.batches)
            return batches or [], tables.posts(session, head.key) if head.posts else []

        return await self._site.database.read(read)

    async def _read(self, view: Callable[[Replay], T], *, whole: bool = False) -> T:
        batches, posts = await self._batches(whole=whole)

        def fold() -> T:
            replay = Replay(keeps_transcript=whole).fold(*batches)
            for message in messages_in(posts):
                replay.state.apply(Queued(message))
            return view(replay)

        return await asyncio.to_thread(fold)


def checked_name(what: str, name: object) -> str:
    with suppress(UnicodeError):
        if isinstance(name, str) and "\0" not in name and 0 < len(name.encode()) <= _MOST_NAME_BYTES:
            return name
    raise UsageError(
        f"A conversation's {what} is a string of 1 to {_MOST_NAME_BYTES:,} bytes with no NUL; "
        f"got {repr(name)[:80]}."
    )


def _load(log: Log, journal: StoreJournal, history: History, transcript: Iterable[Message] | None) -> None:
    whole = history.messages if transcript is None else tuple(transcript)
    if whole != history.messages:
        journal.add_entry(log.state, Loaded(History(whole)))
    journal.add_entry(log.state, Loaded(history), is_snapshot=whole != history.messages)
    log.state.apply(Loaded(history))
