"""Durable runs a second, what recording its start costs a call, and what each call of a script costs.

    python benchmarks/durable.py [--tiny] [--address HOST:PORT]

It needs `temporal` on PATH. Each run is two requests to a scripted model that answers at once, and two calls.
The development server, the workers and the client that follows every run all share this machine.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from pathlib import Path
from uuid import uuid4

from temporalio.client import Client

from midstream import Agent
from midstream.integrations.temporal import DurableAgent
from midstream.testing import ScriptedModel

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from integrations.durable.server import dev_server

IN_FLIGHT = 50


def waited(written_at: float) -> float:
    """Seconds from the end of the call's text to its start."""
    return time.time() - written_at


def reply(request):
    if request.messages[-1].results:
        return "Both calls are done."
    return ["Two calls. ", *(ScriptedModel.call("waited", {"written_at": time.time()}) for _ in range(2))]


def durable_agent(queue):
    return DurableAgent(Agent(ScriptedModel(reply, protocol="native"), gadgets=[waited]), task_queue=queue)


async def work(address, queue):
    async with durable_agent(queue).worker(await Client.connect(address)):
        print("ready", flush=True)
        await asyncio.to_thread(sys.stdin.read)


async def measure(address, workers, runs):
    queue = str(uuid4())
    client, agent, slots = await Client.connect(address), durable_agent(queue), asyncio.Semaphore(IN_FLIGHT)

    async def one_run():
        async with slots:
            result = await (await agent.start(client, "Go.")).result()
        if result.stop_reason != "done" or [r.status for r in result.gadget_results] != ["ok", "ok"]:
            sys.exit(f"A run went wrong: {result.to_json()}")
        return float(result.gadget_results[0].result)

    with ExitStack() as stack:
        for _ in range(workers):
            command = [sys.executable, __file__, "--worker", address, queue]
            worker = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            stack.enter_context(worker).stdout.readline()
        delay = statistics.median(
            [await one_run() for _ in range(max(1, runs // 10))]
        )  # also warms the workers up
        started = time.perf_counter()
        await asyncio.gather(*(one_run() for _ in range(runs)))
        rate = runs / (time.perf_counter() - started)
    who = "1 worker" if workers == 1 else f"{workers} workers"
    print(f"- {who}: {rate:.1f} runs a second; a lone run's call starts after {delay * 1000:.0f} ms")


async def measure_script(address, calls):
    """The worker is in this process, so the CPU time is its own and a follower's."""

    async def save(n: int) -> int:
        return n

    code = f"sum([await save(n=n) for n in range({calls})])"
    model = ScriptedModel([ScriptedModel.call("RunScript", {"code": code}), "Saved."], protocol="native")
    agent = DurableAgent(Agent(model, gadgets=[save], scripts=True), task_queue=str(uuid4()))
    client = await Client.connect(address)
    async with agent.worker(client):
        started = time.process_time()
        result = await (await agent.start(client, "Go.")).result()
        seconds = time.process_time() - started
    if result.gadget_results[0].result != str(sum(range(calls))):
        sys.exit(f"The script went wrong: {result.gadget_results[0].text}")
    return f"- a script of {calls:,} calls: {seconds / calls * 1000:.1f} ms of CPU a call"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="only enough to see that it works")
    parser.add_argument("--address", help="a server to use, in place of a fresh one for each figure")
    parser.add_argument("--worker", nargs=2, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.worker:
        return asyncio.run(work(*given.worker))

    def server():
        return nullcontext(given.address) if given.address else dev_server()

    for workers in (1, 2):
        with server() as address:
            asyncio.run(measure(address, workers, 4 if given.tiny else 200))
    with server() as address:
        asyncio.run(measure_script(address, 1))  # for its imports
        for calls in (2, 20) if given.tiny else (200, 2_000):
            print(asyncio.run(measure_script(address, calls)))
    return None


if __name__ == "__main__":
    main()
