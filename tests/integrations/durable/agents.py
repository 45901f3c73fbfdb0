"""What the tests with a worker in this process share."""

import dataclasses
from uuid import uuid4

import pytest
from temporalio import activity
from temporalio.api.common.v1 import Payload
from temporalio.client import Client
from temporalio.converter import DataConverter, PayloadCodec

from midstream import (
    GadgetContext,
    gadget,
)
from midstream.integrations.temporal import DurableAgent
from midstream.testing import ScriptedModel

call = ScriptedModel.call


def script(*replies):
    return ScriptedModel(replies, protocol="native")


def durable(agent, **options):
    return DurableAgent(agent, task_queue=str(uuid4()), **options)


async def run_to_end(client, agent, prompt="Go.", **options):
    async with agent.worker(client):
        return await (await agent.start(client, prompt, **options)).result()


async def first(run, kind):
    events = aiter(run)
    async for event in events:
        if event.type == kind:
            await events.aclose()
            return event
    pytest.fail(f"no {kind} event")


async def executions(client, run):
    """The event history of each execution, the latest first."""
    found, execution = [], None
    while execution != "":
        history = await client.get_workflow_handle(run.id, run_id=execution).fetch_history()
        found.append(history.events)
        execution = history.events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    return found


def double(n: int, context: GadgetContext) -> int:
    context.progress("doubling")
    return 2 * n


refund = gadget(double, name="refund", needs_approval=True)


def comparable(result):
    def timeless(results):
        return [dataclasses.replace(r, seconds=0) for r in results]

    steps = [dataclasses.replace(step, results=timeless(step.results)) for step in result.steps]
    messages = [(m.role, m.text, m.calls, timeless(m.results)) for m in result.history.messages]
    return result.stop_reason, result.text, result.usage, result.cost, steps, messages


class _Reversing(PayloadCodec):
    def __init__(self, failing):
        self.failing, self.records = failing, 0

    async def encode(self, payloads):
        if activity.in_activity() and len(payloads) > 1:
            self.records += 1
            if self.records in self.failing:
                raise ConnectionError
        return [Payload(metadata={"encoding": b"back"}, data=p.SerializeToString()[::-1]) for p in payloads]

    async def decode(self, payloads):
        return [Payload.FromString(p.data[::-1]) for p in payloads]


async def coded_client(address, failing=()):
    """A client with a codec. It fails, as a key service might, on the records numbered in `failing`."""
    return await Client.connect(address, data_converter=DataConverter(payload_codec=_Reversing(failing)))
