"""Monty's `asyncio`, with `return_exceptions`, semaphores and locks."""

import asyncio
from typing import Any

from _script_calls import ahead, host  # type: ignore[import-not-found]

run, sleep, Task = asyncio.run, asyncio.sleep, asyncio.Task
ALL_COMPLETED, FIRST_EXCEPTION = asyncio.ALL_COMPLETED, asyncio.FIRST_EXCEPTION
_tickets = 0


def create_task(coroutine: Any, *, name: Any = None) -> Any:
    ahead.clear()
    return asyncio.create_task(coroutine, name=name)


def gather(*awaitables: Any, return_exceptions: bool = False) -> Any:
    # Only a coroutine is wrapped if it can be helped, since another gather would then start later.
    children = {
        id(one): _child(one, return_exceptions)
        if return_exceptions or repr(one).startswith("<coroutine object")
        else one
        for one in awaitables
    }
    return asyncio.gather(*[children[id(one)] for one in awaitables])


def wait(tasks: Any, *, timeout: Any = None, return_when: str = ALL_COMPLETED) -> Any:
    """Results come in the order of the calls, so a script cannot tell which was quickest."""
    if timeout is not None or return_when == "FIRST_COMPLETED":
        raise NotImplementedError("A race or a timeout is not yet supported. Use asyncio.gather")
    return asyncio.wait(tasks, return_when=return_when)


async def _child(awaitable: Any, return_exceptions: bool) -> Any:
    ahead.clear()
    try:
        return await awaitable
    except Exception as error:
        if not return_exceptions:
            raise
        from _script_objects import is_unsupported  # type: ignore[import-not-found]

        if is_unsupported(error):
            raise
        return error


class Semaphore:
    def __init__(self, value: int = 1) -> None:
        self._free = value
        self._waiting: list[int] = []

    def locked(self) -> bool:
        return not self._free

    async def acquire(self) -> bool:
        global _tickets
        if self._free:
            self._free -= 1
        else:
            _tickets += 1
            self._waiting.append(_tickets)
            await host["wait"](_tickets)
        return True

    def release(self) -> None:
        if self._waiting:
            host["wake"](self._waiting.pop(0))
        else:
            self._free += 1


BoundedSemaphore = Lock = Semaphore


async def acquire(lock: Any) -> None:
    """The start of an `async with`."""
    if not isinstance(lock, Semaphore):
        raise NotImplementedError("`async with` is not yet supported, except for a Semaphore or a Lock")
    await lock.acquire()
