"""Durable runs on a real development server, with the worker in this process."""

import asyncio
import base64
import dataclasses
import random
import shutil
import sys
import zlib
from datetime import timedelta
from uuid import uuid4

import pytest
from integrations.temporal_server import dev_server
from pydantic import BaseModel, Field
from support.server import MODELS, Call, HttpError, Server
from support.shared import missing
from temporalio.api.common.v1 import Payload, WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import Client, WorkflowExecutionStatus
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.service import RPCError

from midstream import (
    Agent,
    AuthenticationError,
    GadgetContext,
    Hook,
    LimitExceeded,
    Midstream,
    MidstreamError,
    Prices,
    StreamInterrupted,
    Usage,
    UsageError,
    gadget,
)
from midstream.gadgets import AskUser
from midstream.integrations.temporal import DurableAgent
from midstream.testing import ScriptedModel

pytestmark = [pytest.mark.real, pytest.mark.timeout(180)]

call = ScriptedModel.call
AT_ONCE = {"graceful_shutdown_timeout": timedelta()}


@pytest.fixture(scope="module")
def address():
    if not shutil.which("temporal"):
        missing("Temporal's `temporal` command is not on PATH")
    with dev_server() as address:
        yield address


@pytest.fixture
async def client(address):
    return await Client.connect(address)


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


def noise(seed, characters):
    return base64.b64encode(random.Random(seed).randbytes(characters * 3 // 4)).decode()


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


async def test_a_durable_run_comes_to_what_a_local_one_does(client):
    def agent():
        model = script(
            ["Lost. ", StreamInterrupted("cut")],
            ["Two at once. ", call("double", {"n": 1}), call("nothing"), " Wait.", Usage(10, 2)],
            [call("double", {"n": "x"}), Usage(20, 3)],
            ["It is ", "2 — dwa.", Usage(30, 4)],
        )
        return Agent(model, gadgets=[double], prices=Prices(1, 2)).ask("Go.")

    remote = durable(agent())
    async with remote.worker(client):
        run = await remote.start(client)
        events = [event async for event in run]
    local = await agent().run()
    assert comparable(events[-1].result) == comparable(local)
    assert "".join(e.content for e in events if e.type == "text") == "Lost. Two at once.  Wait.It is 2 — dwa."
    (retry,) = (event for event in events if event.type == "retry")
    assert (retry.discarded, type(retry.error)) == (6, StreamInterrupted)
    assert [event.message for event in events if event.type == "gadget_progress"] == ["doubling"]
    # With no worker left, another client still gets all of it.
    assert comparable(await remote.attach(client, run.id).result()) == comparable(local)


async def test_calls_start_and_text_arrives_while_the_model_is_writing(client):
    ran, read = asyncio.Event(), asyncio.Event()

    async def early() -> str:
        ran.set()
        return "ok"

    agent = durable(Agent(script([call("early"), ran], ["Live", read, "."]), gadgets=[early]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        assert (await first(run, "text")).content == "Live"
        read.set()
        assert (await run.result()).text == "Live."


async def test_requests_wait_with_no_worker_and_are_answered_with_none(client):
    calls = [call("refund", {"n": 1}, id="a"), call("refund", {"n": 2}, id="b")]
    model = script([*calls, call("AskUser", {"question": "Why?"}, id="q"), call("double", {"n": 5})], "Done.")
    agent = durable(Agent(model, gadgets=[refund, AskUser, double]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        assert (await first(run, "human_input_required")).question == "Why?"
    assert not (await client.get_workflow_handle(run.id).describe()).raw_description.pending_activities
    assert [request.type[:5] for request in await run.pending()] == ["appro", "appro", "human"]

    with pytest.raises(UsageError, match="Use approve or deny"):
        await run.answer("a", "yes")
    with pytest.raises(UsageError, match="Open: 'a', 'b', 'q'"):
        await run.approve("z")
    await run.approve("a")
    with pytest.raises(UsageError, match="already answered"):
        await run.deny("a")
    async with agent.worker(client):
        await run.deny("b")
        await run.answer("q", "Because.")
        events = [event async for event in run]
    result = events[-1].result
    assert [r.result or r.status for r in result.gadget_results] == ["2", "denied", "Because.", "10"]
    assert [len(step.calls) for step in result.steps] == [4, 0]
    assert [e.invocation_id for e in events if e.type.endswith("_required")] == ["a", "b", "q"]
    assert len(model.requests) == 2
    assert await run.pending() == []


async def test_of_two_answers_at_once_one_counts_and_the_other_is_refused(client):
    agent = durable(Agent(script([call("refund", {"n": 1}, id="a")], "Done."), gadgets=[refund]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await first(run, "approval_required")
        approved, denied = await asyncio.gather(run.approve("a"), run.deny("a"), return_exceptions=True)
        (outcome,) = (await run.result()).gadget_results
    assert {type(approved), type(denied)} == {type(None), UsageError}
    assert outcome.status == ("ok" if approved is None else "denied")


class Answer(BaseModel):
    total: int = Field(validation_alias="sum")


@pytest.mark.parametrize(
    ("limits", "output"),
    [({"max_steps": 3}, None), ({"max_cost": 2.5}, None), ({"max_steps": 2}, Answer)],
    ids=["steps", "cost", "output"],
)
async def test_limits_and_usage_hold_across_pauses(client, limits, output):
    def reply(request):
        return [call("refund", {"n": 1}) if request.allow_calls else '{"sum": 4}', Usage(1_000_000, 0)]

    plain = Agent(ScriptedModel(reply, protocol="native"), gadgets=[refund], prices=Prices(1, 1), **limits)
    agent = durable(plain, output=output)
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        partials = []
        async for event in run:
            if event.type == "approval_required":
                await run.approve(event.invocation_id)
            elif event.type == "object":
                partials.append(event.partial)
    local = await plain.with_options(approve=lambda _: True).run("Go.", output=output)
    assert comparable(event.result) == comparable(local)
    assert event.result.cost == 3
    assert event.result.object == local.object == (output and Answer(sum=4))
    assert partials == ([{"sum": 4}] if output else [])


async def test_deps_and_an_earlier_history_reach_the_run(client):
    def whose(context: GadgetContext) -> str:
        context.deps["scratch"] = object()
        return context.deps["user"]

    model = script([call("refund", {"n": 1})], [call("whose")], "Done.")
    plain = Agent(model, gadgets=[whose, refund])
    paused = await plain.run("Refund.")
    result = await run_to_end(client, durable(plain), "No, who?", history=paused.history, deps={"user": "u7"})
    assert [r.result for r in result.gadget_results] == ["u7"]
    assert [m.text for m in result.history.messages if m.role == "user"] == ["Refund.", "No, who?"]


async def test_a_history_that_paused_elsewhere_is_taken_up(client):
    plain = Agent(script([call("refund", {"n": 4}, id="a")], "Done."), gadgets=[refund])
    agent, paused = durable(plain), await plain.run("Refund.")
    async with agent.worker(client):
        run = await agent.start(client, history=paused.history)
        await run.approve((await first(run, "approval_required")).invocation_id)
        assert [r.result for r in (await run.result()).gadget_results] == ["8"]


async def test_cancelling_stops_a_running_call(client):
    started, stopped = asyncio.Event(), asyncio.Event()

    async def forever() -> None:
        started.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    agent = durable(Agent(script([call("forever")]), gadgets=[forever]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await started.wait()
        await run.cancel()
        result = await run.result()
        assert stopped.is_set()
    assert (result.stop_reason, [r.status for r in result.gadget_results]) == ("cancelled", ["interrupted"])
    assert (await client.get_workflow_handle(run.id).describe()).status == WorkflowExecutionStatus.CANCELED


@pytest.mark.parametrize("way", ["cancel", "terminate"])
async def test_a_paused_run_that_is_stopped_leaves_a_history_to_continue(client, way):
    plain = Agent(script([call("refund", {"n": 1}, id="a")], "Next."), gadgets=[refund])
    agent = durable(plain)
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await first(run, "approval_required")
        await (run.cancel() if way == "cancel" else client.get_workflow_handle(run.id).terminate())
        result = await run.result()
    assert (result.stop_reason, [r.status for r in result.gadget_results]) == ("cancelled", ["interrupted"])
    with pytest.raises(UsageError, match="Open: none"):
        await run.approve("a")
    assert (await plain.run("And?", history=result.history)).text == "Next."


async def test_a_worker_that_shuts_down_hands_over_between_steps(client):
    started, ran = asyncio.Event(), []

    async def slow() -> str:
        from temporalio import activity

        started.set()
        await activity.wait_for_worker_shutdown()
        ran.append("slow")
        return "finished"

    model = script([call("slow")], "Done.")
    agent = durable(Agent(model, gadgets=[slow]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await started.wait()
    assert len(model.requests) == 1
    async with agent.worker(client):
        result = await run.result()
    assert (result.text, [r.result for r in result.gadget_results], ran) == ("Done.", ["finished"], ["slow"])


async def test_an_idempotent_call_that_outlasts_every_worker_is_given_up(client):
    starts = asyncio.Queue()

    @gadget(idempotent=True)
    async def fatal() -> None:
        starts.put_nowait(None)
        await asyncio.Future()

    agent = durable(Agent(script([call("fatal")], "Done."), gadgets=[fatal]))
    run = await agent.start(client, "Go.")
    for _ in range(4):
        async with agent.worker(client, max_cached_workflows=0, **AT_ONCE):
            await starts.get()
    async with agent.worker(client):
        (outcome,) = (await run.result()).gadget_results
    assert "unknown" in outcome.error
    assert starts.empty()


async def test_a_failure_is_raised_with_its_type_and_keys_stay_out_of_temporal(client):
    key = "sk-a-key-that-must-stay-on-the-worker"
    refusal = HttpError(401, {"error": {"message": f"Incorrect API key provided: {key}."}})
    with Server([[Call("double", {"n": 21})], refusal]) as server:
        keyed = Midstream(base_url=server.url, api_key=key)
        agent = durable(Agent(MODELS["chat"], client=keyed, gadgets=[double], protocol="native"))
        async with agent.worker(client):
            run = await agent.start(client, "Go.")
            with pytest.raises(AuthenticationError, match="Incorrect API key") as raised:
                await run.result()
        assert key in server.requests[0].headers["authorization"]
    result = raised.value.result
    assert (raised.value.status, result.stop_reason, result.gadget_results[0].result) == (401, "error", "42")
    assert (await client.get_workflow_handle(run.id).describe()).status == WorkflowExecutionStatus.FAILED

    (events,) = await executions(client, run)
    stored = b"".join(event.SerializeToString() for event in events)
    inputs = [events[0].workflow_execution_started_event_attributes.input]
    inputs += [event.workflow_execution_signaled_event_attributes.input for event in events]
    entries = [
        p.data for given in inputs for p in given.payloads if p.metadata["encoding"] == b"binary/plain"
    ]
    stored += b"".join(map(zlib.decompress, entries))
    assert b'"result": "42"' in stored
    assert key.encode() not in stored


async def test_a_hook_that_raises_fails_the_run_once(client):
    class Broken(Hook):
        def before_request(self, request):
            raise ValueError("no")

    with pytest.raises(MidstreamError, match="ValueError: no"):
        await run_to_end(client, durable(Agent(script(), hooks=[Broken()])))


async def test_a_payload_codec_sees_all_of_the_journal(address):
    class Reversing(PayloadCodec):
        async def encode(self, payloads):
            return [
                Payload(metadata={"encoding": b"back"}, data=p.SerializeToString()[::-1]) for p in payloads
            ]

        async def decode(self, payloads):
            return [Payload.FromString(p.data[::-1]) for p in payloads]

    client = await Client.connect(address, data_converter=DataConverter(payload_codec=Reversing()))
    agent = durable(Agent(script([call("double", {"n": 2})], "Done."), gadgets=[double]))
    assert (await run_to_end(client, agent)).gadget_results[0].result == "4"


async def test_a_long_run_outgrows_payloads_and_continues_as_new(client):
    """Its conversation is three times the payload limit, and does not compress."""
    ran = []

    def fetch(n: int) -> str:
        ran.append(n)
        return noise(n, 150_000)

    fetches = [[call("fetch", {"n": 4 * step + n}) for n in range(4)] for step in range(14)]
    model = script(*fetches, [call("refund", {"n": 1}, id="last")], "Done.")
    agent = durable(Agent(model, gadgets=[fetch, refund]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        await first(run, "approval_required")
        await run.approve("last")
        result = await run.result()
    assert sorted(ran) == list(range(56))
    assert len(model.requests) == len(result.steps) == 16
    expected = [*(noise(n, 150_000) for n in range(56)), "2"]
    assert [r.result for message in model.requests[-1].messages for r in message.results] == expected
    histories = await executions(client, run)
    assert len(histories) > 2
    assert max(event.ByteSize() for events in histories for event in events) < 256_000
    assert max(sum(event.ByteSize() for event in events) for events in histories) < 20_000_000

    # Once the first execution has expired, the history is still whole.
    oldest = histories[-1][0].workflow_execution_started_event_attributes.original_execution_run_id
    execution = WorkflowExecution(workflow_id=run.id, run_id=oldest)
    request = DeleteWorkflowExecutionRequest(namespace=client.namespace, workflow_execution=execution)
    await client.workflow_service.delete_workflow_execution(request)
    with pytest.raises(RPCError, match="not found"):  # noqa: PT012
        while await client.get_workflow_handle(run.id, run_id=oldest).describe():
            await asyncio.sleep(0.2)
    later = await run.result()
    assert later.history == result.history
    assert 0 < len(later.steps) < 16


async def test_a_step_that_temporal_cannot_hold_fails_clearly(client, monkeypatch):
    monkeypatch.setattr("midstream.integrations.temporal._journal._MOST_BYTES", 100_000)
    fetch = gadget(lambda: noise(1, 150_000), name="fetch")
    agent = durable(
        Agent(script([call("double", {"n": 1})], [call("fetch")], "Done."), gadgets=[double, fetch])
    )
    with pytest.raises(LimitExceeded, match="store large data elsewhere") as raised:
        await run_to_end(client, agent)
    assert [r.status for r in raised.value.result.gadget_results] == ["ok", "interrupted"]


async def test_bad_input_is_refused_before_anything_starts(client):
    agent = durable(Agent(script()))
    with pytest.raises(UsageError, match="no prompt"):
        await agent.start(client)
    with pytest.raises(UsageError, match="must be JSON data"):
        await agent.start(client, "Go.", deps=client)
    with pytest.raises(LimitExceeded, match="Give images by URL"):
        await agent.start(client, noise(1, 3_000_000))
    run = await agent.start(client, "Go.")
    with pytest.raises(UsageError, match="already a run"):
        await agent.start(client, "Go.", id=run.id)
    unknown = agent.attach(client, "nobody")
    for use in (unknown.result, unknown.pending, unknown.cancel):
        with pytest.raises(UsageError, match="no such run as 'nobody'"):
            await use()
    with pytest.raises(UsageError, match="takeover_after"):
        durable(Agent(script()), takeover_after=0)


async def test_without_the_extra_the_import_says_how_to_install_it():
    code = "import sys; sys.modules['temporalio'] = None; import midstream.integrations.temporal"
    process = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stderr=asyncio.subprocess.PIPE)
    assert b'pip install ".[temporal]"' in (await process.communicate())[1]
