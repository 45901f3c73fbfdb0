"""What the tests with a worker in this process share."""

import asyncio
import dataclasses
import zlib
from datetime import timedelta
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


async def follow(run, **answers):
    """All the events. Each request is approved, or given the answer that is named for its gadget."""
    events = []
    async for event in run:
        events.append(event)
        if event.type == "approval_required":
            await run.approve(event.invocation_id)
        elif event.type == "human_input_required":
            await run.answer(event.invocation_id, answers[event.gadget_name])
    return events


def only(events, *kinds):
    return [event for event in events if event.type in kinds]


def statuses(events):
    """Of every call, in the order of the results. Each was announced once, and has one."""
    results = [event.result for event in only(events, "gadget_result")]
    calls = [event.call.invocation_id for event in only(events, "gadget_call")]
    assert sorted(calls) == sorted(result.invocation_id for result in results) == sorted(set(calls))
    return [(result.invocation_id, result.status) for result in results]


def mortal(agent, client):
    """A worker whose runs are lost when it is left, as they would be if it were killed."""
    return agent.worker(client, max_cached_workflows=0, graceful_shutdown_timeout=timedelta())


def stuck_once(name, **options):
    """A gadget whose first call never ends. Also gives the queue in which each call's start is put."""
    starts, calls = asyncio.Queue(), []

    async def stuck() -> str:
        calls.append(None)
        starts.put_nowait(None)
        if len(calls) == 1:
            await asyncio.Future()
        return "through"

    return gadget(stuck, name=name, **options), starts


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


def records(history):
    """What an execution's start and signals hold, decompressed. Each must have fitted one payload."""
    inputs = [history[0].workflow_execution_started_event_attributes.input]
    inputs += [event.workflow_execution_signaled_event_attributes.input for event in history]
    payloads = (payload for given in inputs for payload in given.payloads)
    return [zlib.decompress(p.data) for p in payloads if p.metadata["encoding"] == b"binary/plain"]


def double(n: int, context: GadgetContext) -> int:
    context.progress("doubling", {"n": n})
    return 2 * n


refund = gadget(double, name="refund", needs_approval=True)


def comparable(result):
    def timeless(results):
        return [dataclasses.replace(r, seconds=0) for r in results]

    def said(messages):
        return [(m.role, m.by_library, timeless(m.results) or m.parts) for m in messages]

    steps = [dataclasses.replace(step, results=timeless(step.results)) for step in result.steps]
    history = said(result.history.messages), result.history.handoffs, said(result.new_messages)
    totals = result.usage, result.cost, result.citations, sorted(r.invocation_id for r in result.effects)
    return result.stop_reason, result.text, steps, history, totals


async def same_as_local(client, make, prompt="Go.", output=None):
    """The events of a durable run that pauses for each approval, and ends as a local one does."""
    agent = durable(make(), output=output)
    async with agent.worker(client):
        events = await follow(await agent.start(client, prompt), AskUser="Because.")
    run = make().run(prompt, output=output)
    async for event in run:
        if event.type == "approval_required":
            run.approve(event.invocation_id)
        elif event.type == "human_input_required":
            run.answer(event.invocation_id, "Because.")
    local = run.result
    assert comparable(events[-1].result) == comparable(local)
    assert events[-1].result.object == local.object
    return events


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
