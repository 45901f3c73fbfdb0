"""One worker process for each model, shared by every run, thread and event loop."""

from __future__ import annotations

import asyncio
import atexit
import itertools
import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from queue import SimpleQueue
from typing import IO, Any, TypeAlias

Report: TypeAlias = tuple[str, Any]  # see worker.py

# On a CPU, mistral.rs keeps every prompt for reuse and never drops one. Only a new process gives that memory
# back, so one takes over after this many tokens, which are 4 GB in the default model.
_MOST_TOKENS_KEPT = 20_000
_TOKENS_IN_A_BLOCK = 512  # what it sets aside at a time

_engines: dict[tuple[int, str], _Engine] = {}
_lock = threading.Lock()
_ids = itertools.count()


@contextmanager
def generation(name: str, settings: dict[str, Any]) -> Iterator[asyncio.Queue[Report]]:
    """Start a reply, and give the queue of its reports. Leaving the block stops it."""
    loop = asyncio.get_running_loop()
    reports: asyncio.Queue[Report] = asyncio.Queue()
    id, order = next(_ids), json.dumps(settings)

    def deliver(report: Report) -> None:
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(reports.put_nowait, report)

    with _lock:
        key = os.getpid(), name  # a forked child cannot use its parent's pipes
        if key not in _engines or _engines[key].is_spent:
            _engines[key] = _Engine(name)
        engine = _engines[key]
        engine.listeners[id] = deliver
    engine.orders.put(f"[{id}, {order}]\n")
    try:
        yield reports
    finally:
        engine.orders.put(f"[{id}, null]\n")
        with _lock:
            del engine.listeners[id]
            if engine.is_spent and not engine.listeners:
                engine.orders.put(None)  # a worker ends with its input


class _Engine:
    def __init__(self, name: str) -> None:
        self.listeners: dict[int, Callable[[Report], None]] = {}
        self.orders: SimpleQueue[str | None] = SimpleQueue()
        self.is_spent = False
        self._tokens_kept = 0
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "midstream._models.local.worker", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env={"RUST_LOG": "off", "HF_HUB_VERBOSITY": "error", **os.environ},
            text=True,
            process_group=0,  # Ctrl-C stops a run, and leaves the model loaded
        )
        atexit.register(self._process.kill)
        threading.Thread(target=self._write, args=(self._process.stdin,), daemon=True).start()
        threading.Thread(target=self._read, args=(self._process.stdout,), daemon=True).start()

    def _write(self, pipe: IO[str]) -> None:
        """A loading worker reads nothing, and a full pipe must not block an event loop."""
        with suppress(OSError), pipe:
            for order in iter(self.orders.get, None):
                pipe.write(order)
                pipe.flush()

    def _read(self, pipe: IO[str]) -> None:
        last_words: Report | None = None
        with pipe, suppress(ValueError):  # a worker that is killed can leave half a line
            for line in pipe:
                id, kind, value = json.loads(line)
                if kind == "end":
                    self._tokens_kept += math.ceil(sum(value[1:3]) / _TOKENS_IN_A_BLOCK) * _TOKENS_IN_A_BLOCK
                    self.is_spent = self._tokens_kept >= _MOST_TOKENS_KEPT
                if id is None:
                    last_words = kind, value
                elif listener := self.listeners.get(id):
                    listener((kind, value))
        self.orders.put(None)
        problem = (
            f"The embedded engine stopped with exit status {self._process.wait()}. "
            "If memory ran out, close other programs or use a smaller model."
        )
        atexit.unregister(self._process.kill)
        with _lock:
            self.is_spent = True
        for listener in list(self.listeners.values()):
            listener(last_words or ("error", ["ModelError", problem]))
