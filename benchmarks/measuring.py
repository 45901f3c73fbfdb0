"""Where and how often a trial runs: a process for each contender, in interleaved rounds."""

import logging
import multiprocessing
import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import contextmanager
from itertools import product
from pathlib import Path

import trials
from actors import Actor
from scenes import Job

HERE = Path(__file__).resolve().parent
PEERS = {"openai_loop", "agno", "openai_agents", "langchain", "pydantic_ai", "mastra", "sdk", "jsonriver"}
TELEMETRY_OFF = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "MASTRA_OFFLINE": "1",
    "MASTRA_TELEMETRY_DISABLED": "1",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}

# The clock stops before the interpreter's teardown, which a user does not wait for.
START = """
import time
import contenders
contenders.over_aiohttp = False
ask = contenders.{contender}({url!r}, [contenders.example])
ready = time.monotonic()
import asyncio, os
chunks = []
asyncio.Runner().run(ask({prompt!r}, chunks.append))
assert chunks == ["The "], chunks
print(ready, time.monotonic(), flush=True)
os._exit(0)
"""

tiny = False
workers = {}


def small(size):
    return max(size // 100, 2) if tiny else size


def process():
    # The floor's session ends with its process, which asyncio would remark on.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), logging.disable)


@contextmanager
def session():
    """The server, and the contenders' processes, for as long as a section runs."""
    command = [sys.executable, HERE / "server.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        os.environ.update(TELEMETRY_OFF, no_proxy="127.0.0.1", BENCHMARK_URL=server.stdout.readline().strip())
        try:
            yield
        finally:
            for worker in workers.values():
                worker.shutdown()


def measure(trial, job, contender="midstream", **options):
    if contender not in workers:
        workers[contender] = process()
    return workers[contender].submit(trials.perform, trial, job, contender, **options).result()


def alone(trial, *arguments, **options):
    """In a new process, so that its peak memory is this trial's."""
    with process() as pool:
        return pool.submit(trials.perform, trial, *arguments, **options).result()


def start(contender):
    """Seconds from launching an interpreter to having an agent, and to the end of its first reply."""
    if contender == "mastra":
        launched = time.monotonic()
        with Actor("mastra", gadgets=["echo"]) as actor:
            ready = time.monotonic()
            actor.converse(Job("text", 1))
            return {"ready": ready - launched, "replied": time.monotonic() - launched}
    prompt = trials.fresh(Job("text", 1))
    code = START.format(contender=contender, url=os.environ["BENCHMARK_URL"], prompt=prompt)
    launched = time.monotonic()
    ready, replied = map(float, subprocess.check_output([sys.executable, "-c", code], cwd=HERE).split())
    return {"ready": ready - launched, "replied": replied - launched}


def rounds(count, entries, fewer=None):
    """Every entry once, and then again, so that a slow spell of the machine falls on all alike.

    `fewer` gives a smaller count to those that take long.
    """
    figures = {name: [] for name in entries}
    for again, (name, entry) in product(range(1 if tiny else count), entries.items()):
        if not (tiny and name in PEERS) and again < (fewer or {}).get(name, count):
            figures[name].append(entry())
    return figures


def staggered(entries):
    """For trials that mostly wait. They overlap, at offsets that keep their moments of work apart."""
    with ThreadPoolExecutor(len(entries)) as pool:
        started = {}
        for name, entry in entries.items():
            started[name] = pool.submit(entry)
            time.sleep(0 if tiny else 1.3)
        return {name: future.result() for name, future in started.items()}
