"""What the tests with workers in other processes share."""

import asyncio
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from uuid import uuid4

import pytest
from integrations.durable import worker as worker_program
from support.server import Call, Server

ROOT = Path(__file__).parents[3]
UNKNOWN = "its outcome is unknown"


class Cluster(ExitStack):
    def __init__(self, address, client, folder):
        super().__init__()
        self.address, self.client, self.folder, self.queue = address, client, folder, str(uuid4())
        (folder / "ledger").touch()

    def serve(self, script, takeover_after=4):
        self.server = self.enter_context(Server(script))
        self.agent = worker_program.durable_agent(self.queue, self.folder, self.server.url, takeover_after)

    def worker(self, env=None):
        command = [sys.executable, worker_program.__file__, self.address, self.queue, self.folder]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(subprocess.Popen([*command, self.server.url], env=env, **pipes))
        self.callback(process.kill)
        assert process.stdout.readline() == b"ready\n"
        return process

    async def finish(self, run):
        """All the run's events, with a worker in this process, which costs less to start."""
        async with self.agent.worker(self.client):
            return [event async for event in run]

    def ledger(self, kind, process=None):
        lines = [line.split() for line in (self.folder / "ledger").read_text().splitlines()]
        return [item for k, item, pid in lines if k == kind and (process is None or int(pid) == process.pid)]

    async def until(self, condition):
        async with asyncio.timeout(120):
            while not condition():
                await asyncio.sleep(0.01)

    def release(self, hold):
        (self.folder / hold).touch()


def call(name, item, hold=""):
    return Call(name, {"item": item, "hold": hold}, id=item)


async def seen(run, condition):
    """Wait until the journal has such an event."""
    events = aiter(run)
    async for event in events:
        if condition(event):
            return await events.aclose()
    pytest.fail("the run ended first")


def outcomes(events):
    """Each call's one outcome, which the events, the result and the history must agree on."""
    result = events[-1].result
    announced = Counter(e.result.invocation_id for e in events if e.type == "gadget_result")
    assert announced == Counter(e.call.invocation_id for e in events if e.type == "gadget_call")
    assert result.gadget_results == [r for message in result.history.messages for r in message.results]
    assert announced == Counter(r.invocation_id for r in result.gadget_results)
    return {r.invocation_id: "unknown" if UNKNOWN in r.text else r.status for r in result.gadget_results}
