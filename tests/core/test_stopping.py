"""Promise 8: stop means stop."""

import asyncio
import signal
import subprocess
import sys
import threading

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.runs import Probe, assert_continuable, call, scripted, settle, statuses
from support.server import MODELS, WIRES, Call, Gate, Server, Stall, Thinking, block

from midstream import Agent, Midstream, UsageError, collect_text, run_with_handlers


def holding_run(probe):
    return scripted(
        ["Hi", call("work", {"tag": "a"}, id="a"), probe.started("a"), "more", asyncio.Event()],
        gadgets=[probe.gadget],
    ).run("Go")


def assert_stopped(run, probe):
    assert (run.result.stop_reason, statuses(run.result)) == ("cancelled", {"a": "interrupted"})
    assert probe.log == ["+a", "-a"]
    assert_continuable(run.result.history)
    assert asyncio.all_tasks() == {asyncio.current_task()}


async def test_leaving_the_loop_stops_the_run():
    run = holding_run(probe := Probe(held="a"))
    async for event in run:
        if event.type == "text" and event.content == "more":
            break
    await probe.ended("a").wait()
    await run
    await settle()
    assert_stopped(run, probe)


async def test_all_work_has_ended_when_the_block_is_left():
    async with holding_run(probe := Probe(held="a")) as run:
        await probe.started("a").wait()
    assert_stopped(run, probe)


async def test_cancel_from_another_thread_ends_with_a_finish_event():
    run = holding_run(probe := Probe(held="a"))
    async for event in run:
        if event.type == "text" and event.content == "more":
            await asyncio.to_thread(run.cancel)
    assert event.type == "finish"
    assert_stopped(run, probe)


@pytest.mark.parametrize("form", ["await", "collect", "handlers"])
async def test_cancelling_the_callers_task_stops_the_run(form):
    run = holding_run(probe := Probe(held="a"))
    task = asyncio.ensure_future(
        {"await": lambda r: r, "collect": collect_text, "handlers": run_with_handlers}[form](run)
    )
    await probe.started("a").wait()
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert_stopped(run, probe)


async def test_a_break_on_a_result_sends_no_further_request():
    agent = scripted(call("work", {"tag": "a"}), "Never asked", gadgets=[Probe().gadget])
    run = agent.run("Go")
    async for event in run:
        if event.type == "gadget_result":
            await settle()
            break
    assert (await run).stop_reason == "cancelled"
    assert len(agent.model.requests) == 1


async def test_a_run_cancelled_before_it_starts_sends_nothing():
    agent = scripted("Never asked")
    run = agent.run("Go")
    run.cancel()
    assert (await run).stop_reason == "cancelled"
    assert agent.model.requests == []


async def test_a_handlers_exception_stops_the_run_and_reaches_the_caller():
    def on_text(text):
        if text == "more":
            raise KeyError("mine")

    run = holding_run(probe := Probe(held="a"))
    with pytest.raises(KeyError, match="mine"):
        await run_with_handlers(run, on_text=on_text)
    await settle()
    assert_stopped(run, probe)


async def test_a_thread_is_reported_as_of_unknown_outcome():
    started, release = threading.Event(), threading.Event()

    def stuck() -> None:
        started.set()
        release.wait(10)

    async with scripted(call("stuck"), gadgets=[stuck]).run("Go") as run:
        await asyncio.to_thread(started.wait, 10)
    release.set()
    assert run.result.gadget_results[0].status == "interrupted"
    assert "unknown" in run.result.gadget_results[0].error


def test_leaving_a_sync_loop_closes_the_connection():
    with Server([["Hi", Stall()]]) as server:
        run = Agent(MODELS["chat"], client=Midstream(base_url=server.url)).run("Go")
        for _ in run:
            break
        assert run.result.stop_reason == "cancelled"
        server.disconnected.wait()


@settings(max_examples=60)
@given(
    wire=st.sampled_from(WIRES),
    protocol=st.sampled_from(["native", "blocks"]),
    stop_at=st.integers(0, 14),
    how=st.sampled_from(["break", "cancel"]),
)
def test_a_run_stopped_at_any_event_leaves_nothing_behind(wire, protocol, stop_at, how):
    def written(name, tag):
        return Call(name, {"tag": tag}) if protocol == "native" else block(name, {"tag": tag})

    async def scenario(server):
        probe = Probe(held="bcd")
        gadgets = [probe.gadget, Probe("alone", log=probe.log, exclusive=True).gadget]
        agent = Agent(MODELS[wire], client=Midstream(base_url=server.url), gadgets=gadgets, protocol=protocol)
        async with agent.run("Go") as run:
            position = 0
            async for event in run:
                if position == stop_at or (event.type == "text" and event.content == "end"):
                    if how == "break":
                        break
                    run.cancel()
                position += 1
        await settle()
        assert run.result.stop_reason == "cancelled"
        assert asyncio.all_tasks() == {asyncio.current_task()}
        assert len(probe.log) == 2 * len(probe.ran)
        assert "c" not in probe.ran
        assert_continuable(run.result.history)
        if gate.reached.is_set():
            await server.disconnected

    gate = Gate()
    first = [Thinking("Hm"), "One\n", written("work", "a")]
    second = ["Two\n", written("work", "b"), written("alone", "c"), written("work", "d"), "end", gate]
    with Server([first, second]) as server:
        asyncio.run(scenario(server))


CTRL_C = """
import asyncio, sys
from midstream import Agent
from midstream.testing import ScriptedModel

async def work() -> None:
    try:
        print("started", flush=True)
        await asyncio.Event().wait()
    finally:
        print("cleaned up", flush=True)

async def main():
    await run

run = Agent(ScriptedModel([ScriptedModel.call("work")]), gadgets=[work]).run("Go")
try:
    {consume}
except KeyboardInterrupt:
    print(run.result.stop_reason, run.result.gadget_results[0].status)
"""


@pytest.mark.parametrize("consume", ["run.wait()", "list(run)", "asyncio.run(main())"])
def test_ctrl_c_stops_the_run(consume):
    command = [sys.executable, "-W", "error", "-c", CTRL_C.format(consume=consume)]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as process:
        assert process.stdout.readline() == "started\n"
        process.send_signal(signal.SIGINT)
        assert process.stdout.read() == "cleaned up\ncancelled interrupted\n"


async def test_a_run_is_read_once():
    run = scripted("Hi").run("Go")
    async for _ in run:
        pass
    with pytest.raises(UsageError, match="already been consumed"):
        async for _ in run:
            pass
    assert (await run).text == "Hi"
