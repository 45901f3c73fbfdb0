"""Monty's `asyncio`, with `return_exceptions`, semaphores and locks."""

import asyncio
from typing import Any

from _script_calls import host  # type: ignore[import-not-found]

run, sleep, create_task, Task = asyncio.run, asyncio.sleep, asyncio.create_task, asyncio.Task
ALL_COMPLETED, FIRST_EXCEPTION = asyncio.ALL_COMPLETED, asyncio.FIRST_EXCEPTION
_tickets = 0


def gather(*awaitables: Any, return_exceptions: bool = False) -> Any:
    return asyncio.gather(*(map(_value_or_error, awaitables) if return_exceptions else awaitables))


def wait(tasks: Any, *, timeout: Any = None, return_when: str = ALL_COMPLETED) -> Any:
    """Results come in the order of the calls, so a script cannot tell which was quickest."""
    if timeout is not None or return_when == "FIRST_COMPLETED":
        raise NotImplementedError("A race or a timeout is not yet supported. Use asyncio.gather")
    return asyncio.wait(tasks, return_when=return_when)


async def _value_or_error(awaitable: Any) -> Any:
    try:
        return await awaitable
    except Exception as error:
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
