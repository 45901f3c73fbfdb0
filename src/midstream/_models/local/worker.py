"""The engine's own process: it finds a model, loads it, and serves Chat Completions on loopback.

It ends with its standard input. Its reports are lines of JSON, among whatever the libraries print.
"""

from __future__ import annotations

import json
import os
import secrets
import signal
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from midstream._core.errors import MidstreamError, ModelError
from midstream._models.local.files import (
    DEFAULT_MODEL,
    cache_folder,
    fingerprint,
    gguf_header,
    setting,
    window,
)
from midstream._models.local.weights import locate


def report(kind: str, *values: object) -> None:
    os.write(1, f"\n{json.dumps(['midstream', kind, *values])}\n".encode())


def main(name: str) -> None:
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
    threading.Thread(target=_end_with_parent, daemon=True).start()
    label, key = name or DEFAULT_MODEL, secrets.token_urlsafe(32)
    try:
        path = locate(name, lambda *progress: report("progress", *progress))
        report("progress", f"Loading {Path(label).name}", 0, 0)
        report("file", str(path))
        _serve(path, key)
    except BaseException as error:  # a panic in Rust is no Exception
        if not isinstance(error, MidstreamError):
            error = ModelError(f"Could not load {label}: {str(error).strip() or type(error).__name__}")
        time.sleep(0.1)  # llama.cpp's own account is written by another thread
        report("error", type(error).__name__, str(error))
    finally:
        os._exit(0)


def _end_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGINT)  # so that a download or a conversion removes its partial file
    time.sleep(1)
    os._exit(0)


def _serve(path: Path, key: str) -> None:
    import xllamacpp  # type: ignore[import-untyped]

    params = xllamacpp.CommonParams()
    params.model.path = str(path)
    params.hostnames, params.api_keys, params.ui = ["127.0.0.1"], [key], False
    header = gguf_header(path)
    params.n_ctx = window(header.window)
    params.cpuparams.n_threads = params.cpuparams_batch.n_threads = setting("LLAMA_ARG_THREADS") or _cores()
    params.n_batch = params.n_ubatch = 128  # progress is told, and a cancel is heard, between batches
    params.cache_ram_mib = 2048  # for prompts that wait while another is read
    params.warmup, params.verbosity = False, 1
    kept = ""
    with suppress(OSError):  # a cache that cannot be written only costs time
        params.slot_save_path = f"{cache_folder('prompts')}{os.sep}"
        kept = f"{params.slot_save_path}{fingerprint(xllamacpp.__version__, path)}-"
    server = xllamacpp.Server(params)
    for ending in (signal.SIGINT, signal.SIGTERM):  # llama.cpp would close its port, and leave us running
        signal.signal(ending, signal.SIG_DFL)
    report("ready", server.listening_address, key, header.writes_calls, header.end_token, kept)
    threading.Event().wait()


def _cores() -> int:
    """Threads wait for each other at every step, so one too many costs far more than one too few."""
    count = os.cpu_count() or 1
    if sys.platform == "linux":
        count = len(os.sched_getaffinity(0))
    count = max(count // 2, min(count, 4))  # the rest are mostly twins of a core, or slow cores
    with suppress(OSError, ValueError):  # a container's share
        quota, period = map(int, Path("/sys/fs/cgroup/cpu.max").read_bytes().split())
        count = min(count, max(1, quota // period))
    return count


if __name__ == "__main__":
    main(sys.argv[1])
