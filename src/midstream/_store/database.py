"""A database behind threads of its own, so that no query blocks an event loop."""

from __future__ import annotations

import asyncio
import os
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Protocol, TypeVar

from midstream._core.errors import MidstreamError, StoreError

T = TypeVar("T")

LOCK_SECONDS = 10
_ANSWER_SECONDS = 30
_IDLE_SECONDS = 2
_MOST_IN_ONE_COMMIT = 200


class Session(Protocol):
    """One connection. In SQL, `?` is a parameter, `NOW` is microseconds, and `FOR UPDATE` locks a row."""

    def query(self, sql: str, *parameters: object) -> list[Any]: ...
    def transact(self, works: Sequence[Callable[[Session], Any]], *, durable: bool) -> list[Any]: ...
    def close(self) -> None: ...

    def holder(self) -> str:
        """The name under which this process holds conversations. Others can tell when it has died."""

    def is_alive(self, holder: str, claim: tuple[int, int]) -> bool:
        """False only if the holder is known to have died, or to have given up this claim."""


class _Task(NamedTuple):
    work: Callable[[Session], Any]
    durable: bool | None  # None for a read
    outcome: asyncio.Future[Any]

    def attempt(self, session: Session) -> tuple[Any, BaseException | None]:
        """A refusal of ours comes before any write, so it costs the others in its commit nothing."""
        try:
            return self.work(session), None
        except MidstreamError as error:
            return None, error


class Database(ABC):
    """Connections are made on first use, and closed after a short while with no work and nothing held."""

    name: str
    writers = 1
    readers = 2  # with none, the writers read too
    shares_commits = True
    is_remote = False

    def __init__(self) -> None:
        self.held: set[tuple[int, int]] = set()  # the keys and epochs of this process's claims
        self._pid = 0
        self._writing: _Workers
        self._reading: _Workers
        self._start()

    @abstractmethod
    def connect(self) -> Session:
        """With the tables made and their version checked."""

    @abstractmethod
    def explain(self, error: Exception) -> str:
        """The cause of a failure, and what to do about it."""

    def is_worth_reconnecting(self, error: Exception) -> bool:
        return False

    def stop_holding(self) -> None:  # noqa: B027
        """Show other processes that any conversation which still has this holder's name is free."""

    async def read(self, work: Callable[[Session], T]) -> T:
        return await self._submit(work, None)

    async def write(self, work: Callable[[Session], T], *, durable: bool = True) -> T:
        """`work` is one transaction. It may be tried twice, and may be done even if this raises."""
        return await self._submit(work, durable)

    def close(self) -> None:
        self.pause()
        self.resume()

    def pause(self) -> None:
        """Close the connections, and open none until `resume`. Work that comes meanwhile waits."""
        if self._pid == os.getpid():
            self._writing.pause()
            self._reading.pause()

    def resume(self) -> None:
        if self._pid == os.getpid():
            self._writing.resume()
            self._reading.resume()

    def _start(self) -> None:
        self._pid, self.held = os.getpid(), set()
        self._writing = _Workers(self, self.writers)
        self._reading = _Workers(self, self.readers) if self.readers else self._writing

    async def _submit(self, work: Callable[[Session], T], durable: bool | None) -> T:
        if self._pid != os.getpid():  # a fork has none of its parent's threads or claims
            self._start()
        loop = asyncio.get_running_loop()
        outcome: asyncio.Future[T] = loop.create_future()
        (self._reading if durable is None else self._writing).add(_Task(work, durable, outcome))
        if not self.is_remote:
            return await outcome
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                return await outcome
        except TimeoutError:
            raise StoreError(f"The store {self.name} gave no answer in {_ANSWER_SECONDS} s.") from None


class _Workers:
    def __init__(self, database: Database, most: int) -> None:
        self._database = database
        self._most = most
        self._tasks: deque[_Task] = deque()
        self._changed = threading.Condition(threading.Lock())
        self._threads: list[threading.Thread] = []  # some may be closing their connections, or have ended
        self._serving = self._idle = self._pauses = 0

    def add(self, task: _Task) -> None:
        with self._changed:
            self._tasks.append(task)
            self._staff()

    def pause(self) -> None:
        with self._changed:
            self._pauses += 1
            threads = list(self._threads)
            self._changed.notify_all()
        for thread in threads:
            thread.join(2 * LOCK_SECONDS)

    def resume(self) -> None:
        with self._changed:
            self._pauses -= 1
            self._staff()

    def _staff(self) -> None:
        if len(self._tasks) > self._idle and self._serving < self._most and not self._pauses:
            self._serving += 1
            thread = threading.Thread(target=self._serve, name="midstream-store", daemon=True)
            thread.start()
            self._threads = [*filter(threading.Thread.is_alive, self._threads), thread]
        self._changed.notify()

    def _serve(self) -> None:
        session: Session | None = None
        while tasks := self._take():
            session, outcomes = self._perform(session, tasks)
            by_loop: dict[asyncio.AbstractEventLoop, list[Any]] = {}
            for task, outcome in zip(tasks, outcomes, strict=True):
                by_loop.setdefault(task.outcome.get_loop(), []).append((task.outcome, *outcome))
            for loop, settled in by_loop.items():
                with suppress(RuntimeError):  # it has closed
                    loop.call_soon_threadsafe(_settle, settled)
        if session:
            session.close()

    def _take(self) -> list[_Task]:
        """All the writes that wait share one commit, which is what lets one file serve many runs."""
        with self._changed:
            while self._pauses or not self._tasks:
                self._idle += 1
                woken = not self._pauses and self._changed.wait(_IDLE_SECONDS)
                self._idle -= 1
                if self._pauses or not (woken or self._tasks or self._database.held):
                    self._serving -= 1
                    return []
            tasks = [self._tasks.popleft()]
            if self._database.shares_commits and tasks[0].durable is not None:
                while self._tasks and len(tasks) < _MOST_IN_ONE_COMMIT:
                    tasks.append(self._tasks.popleft())
            return tasks

    def _perform(self, session: Session | None, tasks: list[_Task]) -> tuple[Session | None, list[Any]]:
        database, was_connected = self._database, session is not None
        try:
            session = session or database.connect()
            if tasks[0].durable is None:
                return session, [tasks[0].attempt(session)]
            durable = any(task.durable for task in tasks)
            return session, session.transact([task.attempt for task in tasks], durable=durable)
        except Exception as error:
            if session:
                session.close()
            if was_connected and database.is_worth_reconnecting(error):
                return self._perform(None, tasks)
            why = str(error) if isinstance(error, StoreError) else database.explain(error)
            return None, [(None, StoreError(f"The store {database.name} {why}")) for _ in tasks]


def _settle(outcomes: list[tuple[asyncio.Future[Any], Any, BaseException | None]]) -> None:
    for future, value, error in outcomes:
        if future.done():
            continue
        if error:
            future.set_exception(error)
        else:
            future.set_result(value)
