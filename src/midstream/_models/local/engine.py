"""One worker process for each model, shared by every run, thread and event loop."""

from __future__ import annotations

import asyncio
import atexit
import json
import os
import re
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import IO

from midstream._core import errors
from midstream._models.local.progress import Stage
from midstream._models.local.server import Server

_ILLEGAL_INSTRUCTION = (-4, 0xC000001D)
_NO_MEMORY = re.compile(r"alloc|out of memory|MemoryError|failed to map", re.IGNORECASE)
_DAMAGE = re.compile(r"model is corrupted|gguf_init")
# Where other programs want the processors, OpenMP's usual long spin keeps a thread from the one it waits for.
_DEFAULTS = {"GOMP_SPINCOUNT": "1000", "HF_HUB_VERBOSITY": "error"}

_engines: dict[tuple[int, str], Engine] = {}
_lock = threading.Lock()


def engine_for(name: str) -> Engine:
    with _lock:
        key = os.getpid(), name  # a forked child cannot hear from its parent's worker
        if key not in _engines or _engines[key].is_spent:
            _engines[key] = Engine(name)
        return _engines[key]


class Engine:
    def __init__(self, name: str) -> None:
        self.is_spent = False
        self._name, self._file, self._owner = name, "", os.getpid()
        self._ready: Future[Server | None] = Future()
        self._failure: Future[tuple[str, str] | None] = Future()
        for future in (self._ready, self._failure):
            future.set_running_or_notify_cancel()  # or one cancelled run would cancel it for all
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "midstream._models.local.worker", name],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**_DEFAULTS, **os.environ},
            process_group=0,  # Ctrl-C stops a run, and leaves the model loaded
        )
        atexit.register(self.close)
        threading.Thread(target=self._listen, args=(self.process.stdout,), daemon=True).start()

    async def server(self) -> Server:
        if server := await asyncio.wrap_future(self._ready):
            return server
        raise await self.failure() or errors.ModelError("The embedded engine stopped before it was ready.")

    async def failure(self) -> Exception | None:
        """Why the process has ended, if it has, or does within a moment."""
        with suppress(TimeoutError):
            if failure := await asyncio.wait_for(asyncio.wrap_future(self._failure), 1):
                kind: type[Exception] = getattr(errors, failure[0])
                return kind(failure[1])
        return None

    def close(self) -> None:
        if os.getpid() == self._owner and self.process.stdin:
            self.process.stdin.close()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(0 if self._ready.done() else 2)
            self.process.kill()
            self.process.wait()

    def _listen(self, pipe: IO[bytes]) -> None:
        stage, error, printed = None, None, deque[str](maxlen=6)
        with pipe:
            for line in pipe:
                if not line.startswith(b'["midstream", '):
                    printed.extend(filter(None, [line.decode(errors="replace").strip()[:300]]))
                    continue
                _, kind, *values = json.loads(line)
                if stage and kind != "file" and values[:1] != [stage.name]:
                    stage.finish()
                    stage = None
                if kind == "progress":
                    stage = stage or Stage(values[0])
                    stage.done, stage.total = values[1:]
                elif kind == "file":
                    self._file = values[0]
                    printed.clear()
                elif kind == "ready":
                    self._ready.set_result(Server(*values))
                else:
                    self.is_spent, error = True, values
        if stage:
            stage.finish()
        status, self.is_spent = self.process.wait(), True
        self.close()
        atexit.unregister(self.close)
        if error and not error[1].startswith("Could not load"):
            self._failure.set_result((error[0], error[1]))
        elif error or status:
            said = error[1] if error else f"The embedded engine stopped with exit status {status}."
            said = "\n".join([said, *printed])
            self._failure.set_result(("ModelError", f"{said}\n{self._advice(said, status)}"))
        else:
            self._failure.set_result(None)
        if not self._ready.done():
            self._ready.set_result(None)

    def _advice(self, said: str, status: int) -> str:
        if status in _ILLEGAL_INSTRUCTION:
            return (
                "This processor lacks instructions that the engine needs (AVX2, on x86). "
                "Build xllamacpp from its source on this machine, or name a provider's model."
            )
        if "libgomp" in said:
            return "The engine needs OpenMP. Install your system's package for it, such as libgomp1."
        if _DAMAGE.search(said) and "ggml type" not in said:  # a kind of weights that is too new is no damage
            if self._file == self._name:
                return "The file is damaged or incomplete. Download it again."
            with suppress(OSError):  # it is in a cache, which must not keep it
                Path(self._file).resolve().unlink()
            return "The cached file was damaged, and has been removed. Run again to get a new one."
        if status or _NO_MEMORY.search(said):
            return (
                "If memory ran out, close other programs, use a smaller model, "
                "or set a smaller window with LLAMA_ARG_CTX_SIZE."
            )
        return "Check that its files are whole, that the disk has room, and that the engine knows its kind."
