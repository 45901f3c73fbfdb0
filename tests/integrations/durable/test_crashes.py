"""Worker processes that are killed or frozen, and the examples, on a real development server."""

import asyncio
import os
import re
import signal
import subprocess
import sys
from collections import Counter
from uuid import uuid4

import pytest
from integrations.durable.agents import coded_client, durable, executions
from integrations.durable.cluster import ROOT, UNKNOWN, call, outcomes, seen
from support.runs import shown_text
from support.server import Call, Gate, Server, Stall

from midstream import Agent, gadget
from midstream.testing import ScriptedModel

pytestmark = [pytest.mark.real, pytest.mark.timeout(240)]

EXAMPLE = ROOT / "examples" / "durable.py"


async def test_a_worker_is_killed_while_the_model_is_writing(cluster):
    calls = [
        call("pay", "done"),
        call("pay", "running", "x"),
        call("look", "safe", "x"),
        call("late", "late"),
    ]
    cluster.serve([["Kept. ", *calls, "Withdrawn.", Stall()], "The end."])
    doomed = cluster.worker()
    run = await cluster.agent.start(cluster.client, "Go.")
    await seen(run, lambda event: event.type == "gadget_result")
    await seen(run, lambda event: event.type == "text" and "Withdrawn" in event.content)
    await cluster.until(lambda: len(cluster.ledger("start")) == 3)
    doomed.kill()
    doomed.wait()
    cluster.release("x")
    events = await cluster.finish(run)

    assert outcomes(events) == {"done": "ok", "running": "unknown", "safe": "ok", "late": "interrupted"}
    assert Counter(cluster.ledger("start")) == {"done": 1, "running": 1, "safe": 2}
    assert shown_text(events) == "Kept. The end."
    told = cluster.server.requests[1]
    assert UNKNOWN in told.results[1]
    assert "Not run" in told.results[3]
    assert "Withdrawn" not in told.text


async def test_a_worker_is_killed_before_any_call(cluster):
    cluster.serve([["Half a th", Stall()], "Whole."])
    doomed = cluster.worker()
    run = await cluster.agent.start(cluster.client, "Go.")
    await seen(run, lambda event: event.type == "text")
    doomed.kill()
    assert shown_text(await cluster.finish(run)) == "Whole."
    assert cluster.server.requests[0].body == cluster.server.requests[1].body


async def test_an_approval_survives_and_is_used_once(cluster):
    calls = [call("refund", "running", "x"), call("alone", "queued"), call("refund", "last")]
    cluster.serve([[*calls, "All kept."], "The end."])
    doomed = cluster.worker()
    run = await cluster.agent.start(cluster.client, "Go.")
    await seen(run, lambda event: event.type == "approval_required")
    await run.approve("last")
    await run.approve("running")
    await cluster.until(lambda: cluster.ledger("start"))
    doomed.kill()
    events = await cluster.finish(run)

    assert outcomes(events) == {"running": "unknown", "queued": "ok", "last": "ok"}
    assert cluster.ledger("start") == ["running", "queued", "last"]
    assert shown_text(events) == "All kept.The end."
    assert sum(event.type == "approval_required" for event in events) == 2


async def test_a_worker_that_was_taken_for_dead_starts_no_call_and_changes_nothing(cluster):
    thaw, finish = Gate(), Gate()
    cluster.serve(
        [["Old. ", thaw, call("pay", "old"), Stall()], ["New. ", call("pay", "new"), finish], "End."]
    )
    frozen = cluster.worker()
    run = await cluster.agent.start(cluster.client, "Go.")
    await seen(run, lambda event: event.type == "text")
    frozen.send_signal(signal.SIGSTOP)
    thaw.open()
    finishing = asyncio.create_task(cluster.finish(run))
    await cluster.until(lambda: cluster.ledger("end"))
    frozen.send_signal(signal.SIGCONT)
    await cluster.server.disconnected
    finish.open()
    events = await finishing

    assert cluster.ledger("start") == ["new"]
    assert outcomes(events) == {"new": "ok"}
    assert shown_text(events) == "New. End."


async def test_a_turn_may_be_lost_at_any_record(address):
    """The first run loses its first record, the next its second, and so on until none is lost."""

    async def lose(record):
        ran = []

        async def work(item: str) -> None:
            ran.append(item)
            await asyncio.sleep(0)

        def model(request):
            step = sum(message.role == "assistant" for message in request.messages)
            names = ("plain", "alone", "asking", "late") if step < 2 else ()
            items = [(name, f"{name}-{uuid4().hex}") for name in names]
            return [f"Step {step}. ", *(ScriptedModel.call(n, {"item": i}, id=i) for n, i in items)]

        gadgets = [
            gadget(work, name="plain"),
            gadget(work, name="alone", exclusive=True),
            gadget(work, name="asking", needs_approval=True),
            gadget(work, name="late", eager=False),
        ]
        client, events = await coded_client(address, failing={record}), []
        agent = durable(Agent(ScriptedModel(model, protocol="native"), gadgets=gadgets))
        async with agent.worker(client):
            run = await agent.start(client, "Go.")
            async for event in run:
                events.append(event)
                if event.type == "approval_required":
                    await run.approve(event.invocation_id)
        told = outcomes(events)
        assert len(ran) == len(set(ran))
        assert all(told[item] in ("ok", "unknown") for item in ran)
        assert all(item in ran for item, outcome in told.items() if outcome == "ok")
        assert shown_text(events) == "Step 0. Step 1. Step 2. "
        assert [step.number for step in events[-1].result.steps] == [1, 2, 3]
        (history,) = await executions(client, run)
        return any(event.HasField("activity_task_failed_event_attributes") for event in history)

    lost = []
    while all(lost):
        lost += await asyncio.gather(*(lose(len(lost) + n) for n in range(1, 7)))
    assert sum(lost) > 6


async def test_fifty_runs_finish_when_one_of_two_workers_is_killed(cluster):
    """Each run is to pay four times, two at once. The model asks for what it has been told nothing of."""

    def model(request):
        number, told = re.search(r"Run (\d+)", request.text)[1], len(request.results)
        items = [f"r{number}-{n}" for n in range(told, min(4, told + 2))]
        return ["Paying. ", *(call("pay", item, "x" * item.endswith("-2")) for item in items)]

    cluster.serve(model, takeover_after=10)
    doomed, survivor = cluster.worker(), cluster.worker()
    runs = [await cluster.agent.start(cluster.client, f"Run {number}") for number in range(50)]

    def held(process=None):
        return [item for item in cluster.ledger("start", process) if item.endswith("-2")]

    await cluster.until(lambda: len(held()) >= 25 and held(doomed))
    os.kill(doomed.pid, signal.SIGKILL)
    doomed.wait()
    cluster.release("x")

    async def follow(run):
        return [event async for event in run]

    followed = await asyncio.gather(*map(follow, runs))
    assert [events[-1].result.stop_reason for events in followed] == ["done"] * 50
    told = {item: outcome for events in followed for item, outcome in outcomes(events).items()}
    starts, ends = Counter(cluster.ledger("start")), set(cluster.ledger("end"))
    assert len(told) == 200
    assert set(starts.values()) == {1}
    assert all(item in ends for item, outcome in told.items() if outcome == "ok")
    assert all(told[item] in ("ok", "unknown") for item in starts)
    assert all(told[item] == "unknown" for item in held(doomed))
    assert cluster.ledger("end", survivor)
    print(f"{Counter(told.values())}; {len(starts)} calls started")


def test_the_example(address):
    script = [
        ["Checking. ", Call("look_up", {"order": 7})],
        [Call("refund", {"order": 7})],
        "It is refunded.",
    ]
    with Server(script) as server:
        keyless = {**os.environ, "TEMPORAL_ADDRESS": address}
        with subprocess.Popen([sys.executable, EXAMPLE, "worker"], env=keyless | server.env) as worker:
            try:
                command = [sys.executable, EXAMPLE, "ask", "Refund order 7."]
                shown = subprocess.check_output(command, input="y\n", timeout=120, env=keyless, text=True)
                worker.terminate()
                assert worker.wait(60) == 0
            finally:
                worker.kill()
    assert "It is refunded." in shown
    assert server.requests[2].results[1] == "Order 7 is refunded."


async def test_the_manuals_example(client, monkeypatch, capsys):
    page = (ROOT / "docs" / "temporal.md").read_text(encoding="utf-8")
    with Server([Call("refund", {"order": 7}), "It is refunded."]) as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], names := {})
        working = asyncio.create_task(names["work"](client))
        try:
            await names["ask"](client)
        finally:
            working.cancel()
            await asyncio.wait([working])
    assert "It is refunded." in capsys.readouterr().out
    assert server.requests[1].results == ["Order 7 is refunded."]


def test_the_benchmark_gives_its_figures(address):
    command = [sys.executable, ROOT / "benchmarks" / "durable.py", "--tiny", "--address", address]
    printed = subprocess.check_output(command, text=True)
    assert len(re.findall(r"script of [\d,]+ calls: [\d.]+ ms", printed)) == 2
    assert re.findall(r"(\d) workers?: [\d.]+ runs a second", printed) == ["1", "2"]
