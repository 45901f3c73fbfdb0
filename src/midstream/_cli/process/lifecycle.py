"""The life of the process: signals, errors as one line, and the exit code."""

import asyncio
import os
import signal
import sys
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager, suppress
from enum import IntEnum
from typing import Any, NoReturn

from midstream import HistoryError, MidstreamError, UsageError
from midstream._cli.process.logs import Log
from midstream._cli.process.streams import drained, unblocked
from midstream._cli.text import visible

_PARTING_SECONDS = 1


class Code(IntEnum):
    DONE = 0
    FAILED = 1
    BAD_USAGE = 2
    UNFINISHED = 3
    DENIED = 4
    INTERRUPTED = 130
    PIPE_CLOSED = 141


def execute(command: Coroutine[Any, Any, int]) -> NoReturn:
    """Run a command to its end, and exit."""
    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # closed by the shell, as with >&-
            setattr(sys, name, os.fdopen(os.open(os.devnull, os.O_WRONLY), "w", closefd=False))
    encoding = None if sys.stdout.isatty() else "utf-8"  # a locale must not cost a file its characters
    sys.stdout.reconfigure(encoding=encoding, errors="replace")  # type: ignore[union-attr]
    try:
        with Log(warn).attached():
            code = asyncio.run(_until_signalled(command))
        if code == Code.DONE:
            sys.stdout.flush()
    except KeyboardInterrupt:
        code = Code.INTERRUPTED
    except BrokenPipeError:
        code = Code.PIPE_CLOSED
    except OSError as error:
        code = report(error)
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:  # Python would try again at exit, complain, and change the code
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
    sys.exit(code)


def report(error: Exception) -> Code:
    warn(str(error))
    return Code.BAD_USAGE if isinstance(error, UsageError | HistoryError) else Code.FAILED


def warn(message: str) -> None:
    with suppress(OSError):  # the terminal has gone
        print(f"midstream: {visible(message)}", file=sys.stderr)


async def _until_signalled(command: Coroutine[Any, Any, int]) -> int:
    """A signal cancels the command, so that its processes are ended and its chat is saved."""
    loop, task, received = asyncio.get_running_loop(), asyncio.ensure_future(_reported(command)), []

    def stop(number: int) -> None:
        received.append(number)
        task.cancel()

    def on_broken() -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(lambda: None if received else stop(Code.PIPE_CLOSED - 128))

    with unblocked(on_broken), on_signals(stop, "SIGINT", "SIGTERM", "SIGHUP"):
        await asyncio.wait([task])
        with suppress(TimeoutError):  # whoever stops the program does not wait for a stalled reader
            await asyncio.wait_for(drained(), _PARTING_SECONDS)
        await asyncio.sleep(0)  # for word of a last write that failed
    if received:
        with suppress(asyncio.CancelledError):
            task.exception()  # an error on the way out, such as that of a terminal that has gone, is no news
        return 128 + received[0]
    return task.result()


async def _reported(command: Coroutine[Any, Any, int]) -> int:
    try:
        code = await command
    except BrokenPipeError:
        raise
    except (MidstreamError, OSError) as error:
        code = report(error)
    if code != Code.INTERRUPTED:
        await drained()
    return code


@contextmanager
def on_signals(handle: Callable[[int], object], *names: str) -> Iterator[None]:
    """Handle these signals on the running loop. One that is ignored, as under nohup, stays so."""
    loop = asyncio.get_running_loop()
    previous = {
        number: signal.signal(number, lambda number, _: loop.call_soon_threadsafe(handle, number))
        for number in signal.Signals
        if number.name in names and signal.getsignal(number) != signal.SIG_IGN
    }
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
