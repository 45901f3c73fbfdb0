"""`Run`: the ways to consume one loop, and to steer it from any thread."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, Self

from midstream._agent.background import Stream, run_sync
from midstream._agent.loop import StepLoop
from midstream._core.errors import UsageError
from midstream._core.events import Event
from midstream._core.results import Output, RunResult

if TYPE_CHECKING:
    from midstream._agent.agent import Agent


class Run(Generic[Output]):
    """One run of an agent. It starts when it is first iterated, awaited or entered."""

    def __init__(self, loop: StepLoop) -> None:
        self._loop = loop
        self._driver: asyncio.Task[None] | None = None
        self._reader: object = None  # the task or thread that reads the events
        self._iterator: weakref.ref[Any] | None = None
        self._failure_raised = False

    @property
    def agent(self) -> Agent:
        return self._loop.agent

    @property
    def result(self) -> RunResult[Output]:
        """How the run ended. While it is going: what it would come to if it were cancelled now."""
        return self._loop.final or self._loop.record.result("cancelled")

    def cancel(self) -> None:
        """Stop the run: close its connection, cancel its gadgets and kill their processes."""
        driver = self._driver
        if driver is None or driver.get_loop() is asyncio._get_running_loop():
            self._loop.stop()
        elif not driver.done():
            with suppress(RuntimeError):  # its loop has closed
                driver.get_loop().call_soon_threadsafe(self._loop.stop)

    def answer(self, invocation_id: str, text: str) -> None:
        """Answer a `human_input_required` event."""
        self._loop.desk.answer(invocation_id, "human_input_required", text)

    def approve(self, invocation_id: str) -> None:
        """Let the call of an `approval_required` event run."""
        self._loop.desk.answer(invocation_id, "approval_required", True)

    def deny(self, invocation_id: str, reason: str = "") -> None:
        """Refuse the call of an `approval_required` event. The model reads the reason."""
        self._loop.desk.answer(invocation_id, "approval_required", str(reason or ""))

    def __aiter__(self) -> AsyncIterator[Event]:
        self._claim(asyncio.current_task())
        iterator = aiter(Stream(self._batches))
        # Python closes an abandoned generator some turns of the loop later, when a call may have started.
        self._iterator = weakref.ref(iterator, lambda _: self.cancel())
        return iterator

    def __iter__(self) -> Iterator[Event]:
        self._claim(threading.current_thread())
        return iter(Stream(self._batches))

    def __await__(self) -> Generator[Any, None, RunResult[Output]]:
        return self._outcome(asyncio.current_task()).__await__()

    def wait(self) -> RunResult[Output]:
        """Block until the run has ended."""
        if self._loop.feed.closed:
            return self._conclusion()
        if self._driver and self._driver.get_loop() is asyncio._get_running_loop():
            raise UsageError("run.wait() would block the loop that this run is on. Use `await run`.")
        caller = threading.current_thread()
        return run_sync(lambda: self._outcome(caller))

    async def __aenter__(self) -> Self:
        self._start()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._stopped()
        if error is None and not self._failure_raised:
            self._conclusion()

    def _claim(self, reader: object) -> None:
        if self._reader or not self._loop.feed.wanted:
            raise UsageError(
                "This run has already been consumed. Read run.result, or call agent.run() for a new one."
            )
        self._reader = reader or self

    def _start(self) -> asyncio.Task[None]:
        if self._driver is None:
            self._driver = asyncio.create_task(self._loop.drive(self), name="midstream run")
        return self._driver

    async def _batches(self) -> AsyncGenerator[Sequence[Event], None]:
        feed, desk = self._loop.feed, self._loop.desk
        if self._start().get_loop() is not asyncio.get_running_loop():
            raise UsageError("This run was started on another event loop. Read it there, with `async for`.")
        feed.attach_reader()
        try:
            while feed.events or not feed.closed:
                if not feed.events:
                    await feed.arrival()
                elif desk.open:
                    for event in feed.take():
                        yield (event,)
                        desk.pass_over(event)
                else:
                    yield feed.take()
        finally:
            self._iterator = None
            await self._stopped()
        self._conclusion()

    async def _outcome(self, caller: object) -> RunResult[Output]:
        driver, loop = self._start(), self._loop
        if not driver.done() and driver.get_loop() is not asyncio.get_running_loop():
            there = asyncio.run_coroutine_threadsafe(self._outcome(caller), driver.get_loop())
            return await asyncio.wrap_future(there)
        # A reader that waits for the end cannot take more events or answer, so it is no longer waited for.
        if self._reader is None or (self._reader is caller and not loop.stopping):
            loop.feed.drop_reader()
            loop.desk.pass_over_all()
        loop.feed.outpace_reader()
        try:
            if not driver.done():
                await asyncio.wait([driver])
        finally:
            await self._stopped()
        return self._conclusion()

    async def _stopped(self) -> None:
        if self._driver and not self._driver.done():
            self._loop.stop()
            await asyncio.wait([self._driver])

    def _conclusion(self) -> RunResult[Output]:
        if self._loop.failure:
            self._failure_raised = True
            raise self._loop.failure
        return self.result
