"""Standard output and error, written by threads, so that a reader that stalls cannot hold the event loop."""

import asyncio
import errno
import io
import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

_POLL_SECONDS = 0.005
_OUTLETS: list["_Outlet"] = []


class _Outlet(io.RawIOBase):
    def __init__(self, descriptor: int, on_broken: Callable[[], object]) -> None:
        self.backlog: deque[bytes] = deque()  # the first is being written
        self.name = self._descriptor = descriptor
        self._owner = os.getpid()
        self._arrivals = threading.Semaphore(0)
        threading.Thread(target=self._pump, args=[on_broken], daemon=True).start()

    def fileno(self) -> int:
        return self._descriptor

    def isatty(self) -> bool:
        return os.isatty(self._descriptor)

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        if os.getpid() != self._owner:  # a gadget's forked worker has no thread to write for it
            return os.write(self._descriptor, data)
        self.backlog.append(bytes(data))
        self._arrivals.release()
        return len(data)

    def _pump(self, on_broken: Callable[[], object]) -> None:
        while self._arrivals.acquire():
            rest = memoryview(self.backlog[0])
            while rest:
                try:
                    rest = rest[os.write(self._descriptor, rest) :]
                except BlockingIOError:  # the parent made its pipe non-blocking
                    select.select([], [self._descriptor], [])
                except OSError as error:
                    if error.errno != errno.EIO:  # a closed window sends a signal of its own
                        on_broken()
                    break
            self.backlog.popleft()


@contextmanager
def unblocked(on_broken: Callable[[], object]) -> Iterator[None]:
    """Replace the streams that a reader can stall. A thread calls `on_broken` when the reader has gone."""
    before = sys.stdout, sys.stderr
    outlets: dict[tuple[int, int], _Outlet] = {}  # streams to one place share one, and so keep their order
    for name in ("stdout", "stderr") if sys.platform != "win32" else ():
        stream = getattr(sys, name)
        if stream.isatty() or not stream.seekable():
            status = os.fstat(stream.fileno())
            place = status.st_dev, status.st_ino
            outlets[place] = outlets.get(place) or _Outlet(stream.fileno(), on_broken)
            text = io.TextIOWrapper(outlets[place], stream.encoding, stream.errors, write_through=True)
            setattr(sys, name, text)
    _OUTLETS[:] = outlets.values()
    try:
        yield
    finally:
        sys.stdout, sys.stderr = before  # the threads would not outlive the exit


def backlog() -> int:
    """How many writes the readers have yet to take."""
    return sum(len(outlet.backlog) for outlet in _OUTLETS)


async def drained() -> None:
    while backlog():
        await asyncio.sleep(_POLL_SECONDS)
