"""The promises at their edges: late approvals, stops that something holds up, and our users' mistakes."""

import asyncio
import logging
import subprocess
import sys
import threading
from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from support.runs import Probe, assert_continuable, call, events_of, scripted, statuses
from support.server import Call, Server, block

from midstream import Agent, GadgetCall, Hook, ModelInfo, Request, Run, StreamInterrupted, UsageError, gadget

WORK = call("work", {"tag": "a"}, id="a")


@pytest.fixture
def short_bounds(monkeypatch):
    scheduler = "midstream._engine.calls.scheduler"
    monkeypatch.setattr("midstream._engine.driver.HOOK_SECONDS_AFTER_STOP", 0.02)
    monkeypatch.setattr(f"{scheduler}.HOOK_SECONDS_AFTER_STOP", 0.02)
    monkeypatch.setattr(f"{scheduler}.SECONDS_TO_STOP", 0.2)
    monkeypatch.setattr("midstream._engine.calls.order.SECONDS_FOR_STRAY_THREAD", 0.02)


@pytest.mark.parametrize("pause_first", [False, True])
async def test_a_predicate_is_judged_again_at_the_calls_turn(pause_first):
    files = {"thesis": "ten years"}

    @gadget(exclusive=True, needs_approval=pause_first)
    async def move() -> None:
        await asyncio.sleep(0)
        files["final"] = files.pop("thesis")

    @gadget(needs_approval=lambda parameters: "final" in files)
    def overwrite() -> None:
        files["final"] = ""

    agent = scripted([call("move", id="m"), call("overwrite", id="o")], gadgets=[move, overwrite])
    result = await agent.run("Go")
    if pause_first:
        result = await agent.run(history=result.history, answers={"m": True})
    assert ([request.invocation_id for request in result.pending], files) == (["o"], {"final": "ten years"})


@pytest.mark.parametrize("where", ["after_call", "before_call", "before_request", GadgetCall, Request, Run])
async def test_no_hook_holds_up_a_stop(short_bounds, where):
    waiting = asyncio.Event()

    async def wait_for_ever(*_):
        waiting.set()
        await asyncio.Future()

    class Slow(Hook):
        @asynccontextmanager
        async def around(self, work):
            try:
                yield
            finally:
                if isinstance(where, type) and isinstance(work, where):
                    await wait_for_ever()

    hook = Slow()
    if isinstance(where, str):
        setattr(hook, where, wait_for_ever)
    async with scripted(WORK, "Done", gadgets=[Probe().gadget], hooks=[hook]).run("Go") as run:
        await waiting.wait()
    assert_continuable(run.result.history)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    if where == "after_call":
        assert "withheld" in run.result.gadget_results[0].text
        assert "did a" not in run.result.history.to_json()


async def test_a_gadget_that_ignores_a_stop_is_left_behind(short_bounds):
    started, released = asyncio.Event(), asyncio.Event()

    async def stubborn() -> str:
        started.set()
        while not released.is_set():
            try:
                await released.wait()
            except asyncio.CancelledError:
                continue
        return "late"

    async with scripted(call("stubborn", id="s"), gadgets=[stubborn]).run("Go") as run:
        await started.wait()
    released.set()
    await asyncio.gather(*asyncio.all_tasks() - {asyncio.current_task()})
    assert statuses(run.result) == {"s": "interrupted"}


@pytest.mark.parametrize("ends", [True, False])
async def test_an_exclusive_call_never_starts_beside_a_thread_that_timed_out(request, ends):
    if not ends:
        request.getfixturevalue("short_bounds")
    release, log = threading.Event(), []

    @gadget(exclusive=True, timeout=0.05)
    def migrate() -> None:
        release.wait()
        log.append("migrated")

    probe = Probe(exclusive=True, log=log)
    run = scripted(call("migrate", id="m"), WORK, "Done", gadgets=[migrate, probe.gadget]).run("Go")
    async for event in run:
        if ends and event.type == "gadget_call" and event.call.invocation_id == "a":
            release.set()
    assert log == (["migrated", "+a", "-a"] if ends else [])
    assert statuses(run.result) == {"m": "error", "a": "ok" if ends else "skipped"}
    release.set()


@pytest.mark.parametrize("delegated", [False, True])
async def test_a_predicate_sees_what_a_thread_that_timed_out_did(delegated):
    release, files = threading.Event(), set()

    @gadget(timeout=0.05)
    def create() -> None:
        release.wait()
        files.add("final")

    def exists(parameters):
        found = "final" in files
        release.set()
        return found

    probe, first = (
        Probe(exclusive=True, needs_approval=exists),
        call("create", {"task": "Go"} if delegated else {}),
    )
    if delegated:
        create = scripted(call("create"), "Failed", gadgets=[create]).as_gadget(name="create")
    result = await scripted(first, WORK, gadgets=[create, probe.gadget]).run("Go")
    assert (result.stop_reason, probe.ran) == ("paused", [])


def leaving(kind):
    def leave(*_):
        raise kind(7)

    return leave


@pytest.mark.parametrize("kind", [SystemExit, KeyboardInterrupt])
@pytest.mark.parametrize(
    "where", ["approve", "check", "system_prompt", "on_event", "after_call", "sub-agent", "object"]
)
def test_leaving_the_program_in_a_callback_reaches_the_caller(kind, where):
    hook, options = Hook(), {"approve": lambda call: True, "gadgets": [Probe(needs_approval=True).gadget]}
    if where in ("on_event", "after_call"):
        setattr(hook, where, leaving(kind))
    else:
        options["approve" if where in ("sub-agent", "object") else where] = leaving(kind)
    agent = scripted(WORK, "Done", hooks=[hook], **options)
    if where == "sub-agent":
        agent = scripted(call("child", {"task": "Go"}), "Done", gadgets=[agent.as_gadget(name="child")])
    with pytest.raises(kind):
        agent.text_object_sync("Go", structured_output=int) if where == "object" else list(agent.run("Go"))
    assert scripted("Still here").run("Go").wait().text == "Still here"


async def test_a_sub_agents_own_person_stops_the_parents_clock():
    async def slow_person(call):
        await asyncio.sleep(0.6)
        return True

    child = scripted(WORK, "Paid", gadgets=[Probe(needs_approval=True).gadget], approve=slow_person)
    parent = scripted(
        call("child", {"task": "Go"}), "Done", gadgets=[child.as_gadget(name="child", timeout=0.5)]
    )
    assert (await parent.run("Go")).gadget_results[0].result == "Paid"


async def test_a_withdrawn_attempt_leaves_no_label_and_frees_no_id():
    first, broken = block("work:a", {"tag": "1"}), StreamInterrupted("Cut.", retry_after=0)
    replies = first, [first, "!!!GADGET_START:work:b\n", broken], block("work:b:a", {"tag": "2"}), "Done"
    run = scripted(*replies, gadgets=[Probe().gadget], eager=False).run("Go")
    opened = [e.invocation_id for e in await events_of(run) if e.type == "gadget_arguments" and not e.delta]
    assert (len(set(opened)), run.result.gadget_results[-1].status) == (4, "ok")


async def test_a_gadgets_exception_shows_its_causes_and_is_logged(caplog):
    async def fetch() -> None:
        raise ExceptionGroup("tasks", [ValueError("order 7"), ExceptionGroup("more", [KeyError("x")])])

    (result,) = (await scripted(call("fetch"), "Done", gadgets=[fetch]).run("Go")).gadget_results
    assert (result.error, result.unexpected) == ("ValueError: order 7; KeyError: 'x'", True)
    assert [(record.levelno, bool(record.exc_info)) for record in caplog.records] == [(logging.ERROR, True)]


def test_mistakes_in_an_agent_name_their_fix():
    class Guard(Hook):
        def before_tool_call(self, call): ...

    class Router(Hook):
        def before_request(self, request):
            return replace(request, model=ModelInfo("another"))

    with pytest.raises(UsageError, match="Use gadgets="):
        Agent(tools=[])
    with pytest.raises(TypeError, match="Did you mean 'max_steps'"):
        Agent(max_step=3)
    with pytest.raises(UsageError, match="Did you mean 'before_call'"):
        Agent(hooks=[Guard()])
    with pytest.raises(UsageError, match="with_model"):
        scripted("Hi", hooks=[Router()]).run("Go").wait()


ASK = """
import sys, threading
from midstream import Agent, Midstream
def ask():
    def look() -> str: return "seen"
    client = Midstream(base_url=sys.argv[1].replace("127.0.0.1", "localhost"))
    print(Agent("openai-chat:m", client=client, gadgets=[look]).run("Go").wait().text)
"""


@pytest.mark.parametrize(
    "program",
    [
        ASK + "threading.Thread(target=lambda: (threading.main_thread().join(), ask(), ask())).start()",
        "import gevent.monkey; gevent.monkey.patch_all()"
        + ASK
        + "gevent.joinall([gevent.spawn(ask) for _ in 'ab'])",
    ],
    ids=["after the main thread", "gevent"],
)
def test_the_sync_forms_work(program):
    with Server(lambda request: "Hi" if request.results else Call("look", {})) as server:
        done = subprocess.run(
            [sys.executable, "-c", program, server.url], capture_output=True, text=True, timeout=50
        )
    assert (done.stdout, done.stderr) == ("Hi\nHi\n", "")
