"""`Run`: the ways to consume one loop, and to steer it from any thread."""

from __future__ import annotations

import asyncio
import threading
import weakref
from collections.abc import AsyncGenerator, AsyncIterator, Generator, Iterator, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, Self

from midstream._core.errors import UsageError
from midstream._core.events import Event
from midstream._core.messages import Prompt, prompt_message
from midstream._core.results import Output, RunResult
from midstream._engine.background import Stream, run_sync
from midstream._engine.driver import Driver
from midstream._engine.state.answers import Approve

if TYPE_CHECKING:
    from midstream._agent.agent import Agent


class Run(Generic[Output]):
    """One run of an agent. It starts when it is first iterated, awaited or entered."""

    def __init__(self, agent: Agent, driver: Driver) -> None:
        self._agent = agent
        self._driver = driver
        self._task: asyncio.Task[None] | None = None
        self._thread = 0  # the one that the task's loop runs in
        self._reader: object = None  # the task or thread that reads the events
        self._iterator: weakref.ref[Any] | None = None
        self._failure_raised = False

    @property
    def agent(self) -> Agent:
        return self._agent

    @property
    def result(self) -> RunResult[Output]:
        """How the run ended. While it is going: what it would come to if it were cancelled now."""
        return self._driver.result()

    def cancel(self) -> None:
        """Stop the run: close its connection, cancel its gadgets and kill their processes."""
        self._driver.feed.stopping = True  # from now on no call starts, even if this is another thread
        if self._task is None or self._thread == threading.get_ident():
            self._driver.stop()
        elif not self._task.done():
            with suppress(RuntimeError):  # its loop has closed
                self._task.get_loop().call_soon_threadsafe(self._driver.stop)

    def send(self, prompt: Prompt) -> None:
        """Add a user's message before the next request. Raises `UsageError` once the run has ended."""
        self._driver.send(prompt_message(prompt))

    def answer(self, invocation_id: str, text: Any) -> None:
        """Answer a `human_input_required` event, or give a `result_required` one its value."""
        self._driver.requests.answer(invocation_id, text, is_approval=False)

    def approve(self, invocation_id: str, parameters: dict[str, Any] | None = None) -> None:
        """Let the call of an `approval_required` event run, with other `parameters` if they are given."""
        self._driver.requests.answer(invocation_id, Approve(parameters), is_approval=True)

    def deny(self, invocation_id: str, reason: str = "") -> None:
        """Refuse the call of an `approval_required` event. The model reads the reason."""
        self._driver.requests.answer(invocation_id, str(reason or ""), is_approval=True)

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
        if self._driver.feed.closed:
            return self._conclusion()
        if self._task and self._thread == threading.get_ident() and self._task.get_loop().is_running():
            raise UsageError("run.wait() would block the loop that this run is on. Use `await run`.")
        caller = threading.current_thread()
        return run_sync(lambda: self._outcome(caller))

    async def __aenter__(self) -> Self:
        self._start()
        try:
            await self._driver.opened()  # so that any process can follow, steer or cancel a stored run
        except BaseException:
            await self._stopped()
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        await self._stopped()
        if error is None and not self._failure_raised:
            self._conclusion()

    def _claim(self, reader: object) -> None:
        if self._reader or not self._driver.feed.wanted:
            raise UsageError(
                "This run has already been consumed. Read run.result, or call agent.run() for a new one."
            )
        self._reader = reader or self

    def _start(self) -> asyncio.Task[None]:
        if self._task is None:
            self._thread = threading.get_ident()
            self._task = asyncio.create_task(self._driver.drive(self), name="midstream run")
        return self._task

    async def _batches(self) -> AsyncGenerator[Sequence[Event], None]:
        feed, requests = self._driver.feed, self._driver.requests
        if self._start().get_loop() is not asyncio.get_running_loop():
            raise UsageError("This run was started on another event loop. Read it there, with `async for`.")
        feed.attach_reader()
        try:
            while feed.events or not feed.closed:
                if not feed.events:
                    await feed.arrival()
                    continue
                if journal := self._driver.log.journal:
                    await journal.before_reading()
                if requests.open:
                    for event in feed.take():
                        yield (event,)
                        requests.pass_over(event)
                else:
                    yield feed.take()
        finally:
            self._iterator = None
            await self._stopped()
        self._conclusion()

    async def _outcome(self, caller: object) -> RunResult[Output]:
        task = self._start()
        if not task.done() and task.get_loop() is not asyncio.get_running_loop():
            await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(self._ended(caller), task.get_loop()))
        else:
            await self._ended(caller)
        return self._conclusion()

    async def _ended(self, caller: object) -> None:
        task, driver = self._start(), self._driver
        # A reader that waits for the end cannot take more events or answer, so it is no longer waited for.
        if self._reader is None or (self._reader is caller and not driver.stopping):
            driver.feed.drop_reader()
            driver.requests.pass_over_all()
        driver.feed.outpace_reader()
        try:
            if not task.done():
                await asyncio.wait([task])
        finally:
            await self._stopped()

    async def _stopped(self) -> None:
        if self._task and not self._task.done():
            self._driver.stop()
            await asyncio.wait([self._task])

    def _conclusion(self) -> RunResult[Output]:
        if self._driver.failure:
            self._failure_raised = True
            raise self._driver.failure
        return self.result
