"""The one background loop that all sync forms share."""

from __future__ import annotations

import asyncio
import atexit
import os
import sys
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import aclosing, suppress
from functools import partial, update_wrapper
from typing import Any, Generic, ParamSpec, TypeVar

from midstream._core.errors import UsageError
from midstream._gadget.invocation import in_thread

P = ParamSpec("P")
T = TypeVar("T")

_SECONDS_TO_STOP_AT_EXIT = 5

_lock = threading.Lock()
# By process id, since a fork loses the thread.
_loops: dict[int, tuple[asyncio.AbstractEventLoop, threading.Thread]] = {}


def run_sync(function: Callable[[], Awaitable[T]]) -> T:
    """Await `function()` on the background loop. Ctrl-C cancels it, and waits for it to clean up."""
    loop, thread = _background_loop()
    # Under gevent all greenlets share one running loop, so only the thread tells who is calling.
    if threading.current_thread() is thread:
        raise UsageError(
            "A sync form was called from async code that a sync form is running, which would deadlock. "
            "Use the async form here (await, async for)."
        )
    ended: Future[asyncio.Future[T]] = Future()
    tasks: list[asyncio.Future[T]] = []

    async def work() -> T:
        return await function()

    def start() -> None:
        tasks.append(loop.create_task(work()))
        tasks[0].add_done_callback(ended.set_result)

    loop.call_soon_threadsafe(start)
    try:
        task = ended.result()
    except BaseException:
        loop.call_soon_threadsafe(lambda: tasks[0].cancel())
        ended.result()
        raise
    return task.result()


def blocking(method: Callable[P, Awaitable[T]]) -> Callable[P, T]:
    """The sync twin of an async method."""

    def twin(*arguments: P.args, **keywords: P.kwargs) -> T:
        return run_sync(lambda: method(*arguments, **keywords))

    return update_wrapper(twin, method, assigned=("__doc__", "__annotations__", "__module__"))


def is_background_thread() -> bool:
    return any(thread is threading.current_thread() for _, thread in _loops.values())


def iterate_sync(batches: AsyncGenerator[Sequence[T], None]) -> Iterator[T]:
    """The items of an async generator of batches. Threads are crossed once for each batch."""
    try:
        while (batch := run_sync(lambda: anext(batches, None))) is not None:
            yield from batch
    finally:
        if not sys.is_finalizing():
            with suppress(UsageError):  # collected on the background loop, which then closes it itself
                run_sync(batches.aclose)


class Stream(Generic[T]):
    """Items to read once, with `async for` or `for`. Leaving the loop stops the run."""

    def __init__(self, batches: Callable[[], AsyncGenerator[Sequence[T], None]]) -> None:
        self._batches = batches

    async def __aiter__(self) -> AsyncIterator[T]:
        async with aclosing(self._batches()) as batches:
            async for batch in batches:
                for item in batch:
                    yield item

    def __iter__(self) -> Iterator[T]:
        return iterate_sync(self._batches())


def _background_loop() -> tuple[asyncio.AbstractEventLoop, threading.Thread]:
    with _lock:
        if os.getpid() not in _loops:
            loop = asyncio.new_event_loop()
            _replace_default_executor(loop)
            thread = threading.Thread(target=_serve, args=(loop,), name="midstream", daemon=True)
            thread.start()
            _loops[os.getpid()] = loop, thread
            atexit.register(_shut_down, loop, thread)
        return _loops[os.getpid()]


def _serve(loop: asyncio.AbstractEventLoop) -> None:
    # asyncio lets these two out of the loop, after it has stored them in the task that a caller waits for.
    while True:
        with suppress(SystemExit, KeyboardInterrupt):
            return loop.run_forever()


def _replace_default_executor(loop: asyncio.AbstractEventLoop) -> None:
    """Thread pools refuse work once the main thread has ended, and resolving a host needs a thread."""
    with_executor = loop.run_in_executor

    def run_in_executor(executor: Any, function: Callable[..., Any], *args: Any) -> Awaitable[Any]:
        if executor is not None:
            return with_executor(executor, function, *args)
        return loop.create_task(in_thread(partial(function, *args), Future()))

    vars(loop)["run_in_executor"] = run_in_executor


def _shut_down(loop: asyncio.AbstractEventLoop, thread: threading.Thread) -> None:
    """A run that is still going at exit must not leave its commands behind."""

    async def stop_all() -> None:
        tasks: set[asyncio.Task[Any]] = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await loop.shutdown_asyncgens()

    if _loops.pop(os.getpid(), None) == (loop, thread):
        with suppress(TimeoutError):
            asyncio.run_coroutine_threadsafe(stop_all(), loop).result(_SECONDS_TO_STOP_AT_EXIT)
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()
