"""One Monty session, in a process of its own.

It is driven through Monty's blocking API, from one daemon thread. The threads behind `AsyncMonty` can still
be calling into Python when the program exits, which is fatal. A pool refuses work once the main thread ends.
"""

from __future__ import annotations

import asyncio
import os
import re
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from datetime import datetime
from functools import partial
from queue import SimpleQueue
from typing import Any, NamedTuple, TypeVar

import pydantic_monty as monty

from midstream._scripts import limits, modules

T = TypeVar("T")


class ScriptError(Exception):
    """Ends a script, with words for the model."""

    def __init__(self, message: str, line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class Complete(NamedTuple):
    value: Any


State = monty.FunctionSnapshot | monty.FutureSnapshot | Complete


class Interpreter:
    """With the same `clock` and `seed`, the same code and the same answers give the same run."""

    def __init__(self, clock: datetime, seed: int) -> None:
        self.output: list[str] = []
        self._policy: monty.OSPolicy = {
            "datetime": clock,
            "random_start": {"seed": seed},
            "sleep": "call_host",
        }
        self._turns: SimpleQueue[tuple[Callable[[], Any], Future[Any]] | None] = SimpleQueue()
        self._latest: Future[Any] = Future()
        self._resources = ExitStack()
        self._session: monty.MontySession
        self._pid: int | None = None
        self._line_maps: list[Callable[[int], int] | None] = []  # of each feed, or None for code of ours
        self._printed = 0
        self._seconds = 0.0

    async def open(self) -> None:
        threading.Thread(target=self._serve, name="midstream-script", daemon=True).start()
        await self.turn(self._open)

    async def feed(self, source: str, line_map: Callable[[int], int] | None, inputs: dict[str, Any]) -> State:
        self._line_maps.append(line_map)
        start = partial(self._session.feed_start, inputs=inputs, print_callback=self._print, os=_read_module)
        return await self.resume(start, source)

    async def resume(self, step: Callable[[T], monty.SyncSnapshot], answer: T) -> State:
        return await self.turn(lambda: _advance(step(answer)))

    async def turn(self, work: Callable[[], T]) -> T:
        """Let the interpreter run until it needs something."""
        if self._seconds > limits.SECONDS_FOR_SCRIPT:
            raise ScriptError(f"It computed for more than {limits.SECONDS_FOR_SCRIPT} s in all.")
        self._latest = outcome = Future[T]()
        self._turns.put((work, outcome))
        try:
            return await asyncio.wrap_future(outcome)
        except (monty.MontyRuntimeError, monty.MontySyntaxError) as error:
            raise ScriptError(error.display("type-msg"), self._line_of(error.traceback())) from None
        except Exception as error:
            raise ScriptError(f"The interpreter failed: {error}") from None

    def close(self) -> Future[None]:
        """The future is done when the process is gone."""
        if self._latest.running():
            self._kill()
        closed = Future[None]()
        self._turns.put((self._resources.close, closed))
        self._turns.put(None)
        return closed

    def _serve(self) -> None:
        for work, outcome in iter(self._turns.get, None):
            if outcome.set_running_or_notify_cancel():
                started = time.monotonic()
                try:
                    settle = partial(outcome.set_result, work())
                except BaseException as error:
                    settle = partial(outcome.set_exception, error)
                self._seconds += time.monotonic() - started
                settle()

    def _open(self) -> None:
        pool = self._resources.enter_context(monty.Monty(min_processes=0, max_processes=1))
        bounds: monty.ResourceLimits = {
            "max_feed_duration_secs": limits.SECONDS_FOR_STATEMENT,
            "max_memory": limits.MAX_MEMORY_BYTES,
            "max_suspensions": 10 * limits.MAX_CALLS,
        }
        self._session = self._resources.enter_context(pool.checkout(limits=bounds, os_policy=self._policy))
        self._pid = self._session.worker_pid

    def _kill(self) -> None:
        """Nothing else ends a turn early."""
        if pid := self._pid:
            self._pid = None
            with suppress(OSError):
                os.kill(pid, signal.SIGTERM)

    def _print(self, stream: str, text: str) -> None:
        room = limits.MAX_OUTPUT_CHARACTERS - self._printed
        self._printed += len(text)
        if room > 0:
            self.output.append(text[:room])
        if len(text) > room:
            self._kill()
            raise OverflowError(f"It printed more than {limits.MAX_OUTPUT_CHARACTERS:,} characters.")

    def _line_of(self, frames: list[monty.Frame]) -> int | None:
        for frame in reversed(frames):
            feed = re.fullmatch(r"<python-input-(\d+)>", frame.filename)
            if feed and (line_map := self._line_maps[int(feed[1])]):
                return line_map(frame.line)
        return None


def _advance(state: monty.SyncSnapshot) -> State:
    """In the interpreter's thread, answer what needs nothing of the run."""
    while True:
        if isinstance(state, monty.MontyComplete):
            return Complete(state.output)
        if isinstance(state, monty.NameLookupSnapshot):
            state = state.resume()
        elif isinstance(state, monty.FunctionSnapshot) and state.function_name == "import":
            state = state.resume_auto()
        else:
            return state


def _read_module(*, name: str, args: tuple[Any, ...], **_: Any) -> str:
    """Monty asks for a module that it lacks as for a file. No path of the host's is opened."""
    if name != "Path.read_text" or (text := modules.source(str(args[0]))) is None:
        raise FileNotFoundError
    return text
