"""Connections, pacing and keys, through the public API."""

import asyncio
import json
import logging
import os
import resource
import subprocess
import sys
import time
import traceback

import pytest
from models.harness import KEY
from models.scenes import agent_on
from support.server import MODELS, WIRES, ErrorEvent, Gate, HttpError, Server

from midstream import Agent, AuthenticationError, Midstream, OverloadedError


@pytest.fixture
def room_for_sockets():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, 4096), hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.real
@pytest.mark.usefixtures("room_for_sockets")
async def test_a_thousand_runs_are_all_in_flight_at_once():
    everyone = Gate()

    def model(request):
        if request.number == 999:
            everyone.open()
        return [everyone, "Hi"]

    with Server(model) as server:
        agent = agent_on(server, "chat", max_retries=0)
        answers = await asyncio.gather(*(agent.ask_and_collect("Hello") for _ in range(1000)))
    assert (answers, server.connections) == (["Hi"] * 1000, 1000)


async def test_a_rate_limit_paces_every_run_of_a_client_on_every_loop():
    asked = []
    with Server(lambda request: asked.append(time.monotonic()) or "Hi") as server:
        agent = agent_on(server, "chat", rate_limit=600)
        start = time.monotonic()
        in_thread = asyncio.to_thread(agent.with_model("haiku").run("Hello").wait)
        await asyncio.gather(in_thread, *(agent.ask_and_collect("Hello") for _ in range(3)))
    assert [moment - start >= 0.1 * turn for turn, moment in enumerate(asked)] == [True] * 4


@pytest.mark.parametrize("wire", WIRES)
async def test_a_key_that_the_provider_repeats_is_in_no_event_log_error_or_history(wire, caplog):
    caplog.set_level(logging.DEBUG)
    script = [
        f"Your key is {KEY}.",
        HttpError(429, f"Slow down, {KEY}.", {"retry-after-ms": "1"}),
        HttpError(401, {"error": {"message": f"Bad key {KEY}."}}),
        ["Hi", ErrorEvent(f"No room for {KEY}.")],
    ]
    with Server(script) as server:
        agent = agent_on(server, wire)
        run = agent.run("Again", history=(await agent.run("Hello")).history)
        events = []
        with pytest.raises(AuthenticationError, match=r"Bad key \[key\]") as caught:
            await consume(run, events)
        with pytest.raises(OverloadedError, match=r"No room for \[key\]") as broken:
            await agent_on(server, wire, max_retries=0).run("Hello")
    assert KEY in str(server.requests[0].headers)
    shown = [agent, vars(agent), run, events, [event.to_json() for event in events], caplog.text]
    for error in (caught.value, broken.value):
        shown += [vars(error), traceback.format_exception(error), error.result.history.to_json()]
    assert "Your key is [key]." in repr(shown)
    assert KEY not in repr(shown)


@pytest.mark.parametrize("wire", WIRES)
async def test_the_debug_log_has_each_request_as_it_was_sent_and_no_key(wire, caplog):
    caplog.set_level(logging.DEBUG, "midstream.requests")
    options = {"gateway": {"api_key": 'other"secret', "max_tokens": "7"}}
    with Server(["Hi"]) as server:
        client = Midstream(base_url=f"{server.url}?sig=hush", api_key=KEY, headers={"x-team": "hush hush"})
        await Agent(MODELS[wire], client=client, provider_options=options).run(f"é\x9b\x1b[2J {KEY}")
    head, _, body = caplog.records[0].getMessage().partition("\n\n")
    request = server.requests[0]
    assert head.startswith(f"POST {server.root}{request.path.replace('sig=hush', '...')}\n")
    assert "x-team: [key]" in head.splitlines()
    hidden = request.raw.replace(KEY.encode(), b"[key]").replace(b'other\\"secret', b"[key]")
    assert (json.loads(body), body.isprintable()) == (json.loads(hidden), True)
    assert not any(secret in caplog.text for secret in (KEY, "hush", "secret"))


async def consume(run, events):
    async for event in run:
        events.append(event)


FORMS = {
    "async": """
async def main():
    assert await Agent("haiku").ask_and_collect("Hello") == "Hi"
    assert [chunk async for chunk in Midstream().stream_text("Hello", model="openai:gpt-4o")] == ["Hi"]
    async for event in Agent("flash").run("Hold"):
        break

for _ in range(3):
    asyncio.run(main())
""",
    "sync": """
assert Agent("haiku").run("Hello").wait().text == "Hi"
for event in Agent("flash").run("Hold"):
    break
left_open = iter(Agent("openai:gpt-4o").run("Hold"))
next(left_open)
assert Agent("haiku").run("Hello").wait().text == "Hi"  # leaves an idle connection
""",
    "loop left open": """
loop = asyncio.new_event_loop()
atexit.register(loop.close)
assert loop.run_until_complete(Agent("haiku").ask_and_collect("Hello")) == "Hi"
""",
}


@pytest.mark.real
@pytest.mark.parametrize("form", FORMS)
def test_a_script_that_closes_nothing_and_meets_a_retry_prints_nothing(form):
    def model(request):
        if request.number == 0:
            return HttpError(429, headers={"retry-after-ms": "1"})
        return ["Hi", Gate()] if "Hold" in request.text else "Hi"

    script = f"import asyncio, atexit\nfrom midstream import Agent, Midstream\n{FORMS[form]}"
    with Server(model) as server:
        command = [sys.executable, "-W", "error", "-c", script]
        done = subprocess.run(command, capture_output=True, text=True, env=os.environ | server.env)
    assert (done.returncode, done.stdout, done.stderr) == (0, "", "")
