"""What Temporal is given to hold, and its limits."""

import asyncio
import base64
import random

import pytest
from integrations.durable.agents import (
    call,
    coded_client,
    double,
    durable,
    executions,
    first,
    follow,
    records,
    refund,
    run_to_end,
    script,
)
from support.server import MODELS, Call, HttpError, Server
from temporalio.api.common.v1 import WorkflowExecution
from temporalio.api.workflowservice.v1 import DeleteWorkflowExecutionRequest
from temporalio.client import WorkflowExecutionStatus
from temporalio.service import RPCError

from midstream import (
    Agent,
    AuthenticationError,
    LimitExceeded,
    Midstream,
    UsageError,
    gadget,
)
from midstream.testing import ScriptedModel

pytestmark = [pytest.mark.real, pytest.mark.timeout(240)]


def noise(seed, characters):
    return base64.b64encode(random.Random(seed).randbytes(characters * 3 // 4)).decode()


async def test_a_failure_is_raised_with_its_type_and_keys_stay_out_of_temporal(client):
    key = "sk-a-key-that-must-stay-on-the-worker"
    refusal = HttpError(401, {"error": {"message": f"Incorrect API key provided: {key}."}})
    busy = HttpError(429, {"error": {"message": f"Slow down, {key}."}}, headers={"retry-after": "0.01"})
    with Server([busy, [Call("double", {"n": 21})], refusal]) as server:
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
    stored += b"".join(records(events))
    assert b'"result":"42"' in stored
    assert b"Slow down" in stored
    assert key.encode() not in stored


async def test_a_payload_codec_sees_all_of_the_journal(address):
    client = await coded_client(address)
    agent = durable(Agent(script([call("double", {"n": 2})], "Done."), gadgets=[double]))
    assert (await run_to_end(client, agent)).gadget_results[0].result == "4"


async def test_a_call_whose_start_cannot_be_recorded_runs_once_in_a_later_turn(address):
    ran = []

    def reply(request):
        return "Done." if request.messages[-1].results else call("note")

    client = await coded_client(address, failing={1, 2})
    model, note = ScriptedModel(reply, protocol="native"), gadget(lambda: ran.append(1), name="note")
    agent = durable(Agent(model, gadgets=[note]))
    async with agent.worker(client):
        run = await agent.start(client, "Go.")
        assert ((await run.result()).text, ran) == ("Done.", [1])
    (events,) = await executions(client, run)
    waits = [event.timer_started_event_attributes.start_to_fire_timeout.seconds for event in events]
    assert [seconds for seconds in waits if seconds] == [1, 5]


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
    with pytest.raises(RPCError, match="not found"):
        while await client.get_workflow_handle(run.id, run_id=oldest).describe():
            await asyncio.sleep(0.2)
    later = await run.result()
    assert later.history == result.history
    assert 0 < len(later.steps) < 16


async def test_a_step_that_temporal_cannot_hold_fails_clearly(client, monkeypatch):
    monkeypatch.setattr("midstream.integrations.temporal._signals._MOST_BYTES", 100_000)
    fetch = gadget(lambda: noise(1, 150_000), name="fetch")
    agent = durable(
        Agent(script([call("double", {"n": 1})], [call("fetch")], "Done."), gadgets=[double, fetch])
    )
    with pytest.raises(LimitExceeded, match="store large data elsewhere") as raised:
        await run_to_end(client, agent)
    assert [r.status for r in raised.value.result.gadget_results] == ["ok", "interrupted"]


async def test_long_results_are_kept_while_there_is_room_and_never_fail_a_run(client, monkeypatch):
    """Temporal's limits are scaled down, so that each result is more than a step may hold."""
    monkeypatch.setattr("midstream.integrations.temporal._signals._MOST_BYTES", 500_000)
    monkeypatch.setattr("midstream.integrations.temporal._signals._LONG_RESULT_BYTES", 1_000_000)

    def fetch(n: int) -> str:
        return f"{noise(n, 500_000)}\nthe needle\n{noise(n + 9, 500_000)}"

    def search(id):
        return call("ReadResult", {"id": id, "pattern": "the needle|were cut here"})

    fetches = [call("fetch", {"n": n}, id=id) for n, id in enumerate("ab")]
    model = script(*fetches, call("refund", {"n": 1}), [search("a"), search("b")], "Done.")
    agent = durable(Agent(model, gadgets=[fetch, refund]))
    async with agent.worker(client):
        result = (await follow(await agent.start(client, "Go.")))[-1].result
    kept, cut = result.steps[3].results
    assert ("the needle" in kept.text, "were cut here to fit" in cut.text) == (True, True)


async def test_a_history_with_the_longest_of_results_can_start_a_run(client):
    plain = Agent(
        script(call("fetch"), "Read.", "Again."), gadgets=[gadget(lambda: noise(1, 10**7), name="fetch")]
    )
    history = (await plain.run("Go.")).history
    assert len(history.messages[2].results[0].whole) == 10**7
    assert (await run_to_end(client, durable(plain), history=history)).text == "Again."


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
