"""Connections, timeouts, bad responses and keys."""

import asyncio
import gc
import itertools
import logging
import socket
import subprocess
import sys
import time
import traceback
import warnings
import weakref
from email.utils import formatdate

import pytest
from models.harness import KEY, answer, attempt, connect, request_for
from support.server import MODELS, WIRES, Drop, ErrorEvent, Gate, HttpError, Pause, RawReply, Server, Stall

from midstream import Midstream
from midstream._core import errors
from midstream._core.messages import prompt_message

PAGE = b"<html><head><title>Sign in to\n the proxy</title></head></html>"


@pytest.mark.parametrize(
    ("scripted", "cause", "retryable"),
    [
        (RawReply(PAGE, "text/html"), "HTML page (Sign in to the proxy)", False),
        (RawReply(PAGE), "HTML page", False),
        (HttpError(502, PAGE), "HTML page", True),
        (RawReply(b'{\n"choices": []\n}', "application/json"), "plain JSON body", False),
        (RawReply(b'{"error": {"code": 401, "message": "Who?"}}', "application/json"), "Who?", False),
        (RawReply(b""), "empty body", True),
        (HttpError(500, ""), "no body", True),
        (RawReply(b'data: {"choices": [{"delta": {"content": "\xff"}}]}\n\n'), "not valid UTF-8", False),
        (RawReply(b'data: {"choices": [{\n\n'), "not valid JSON", True),
        (RawReply(b'data: {"choices": [7]}\n\n'), "not in the form", False),
        (RawReply(itertools.repeat(b"x" * 1_000_000)), "longer than the limit", False),
        (RawReply(itertools.repeat(b"x" * 100_000), status=400), "xxx…", False),
        (HttpError(400, {"error": "gemma does not support tools"}), 'protocol="blocks"', False),
        (HttpError(500, headers={"x-should-retry": "false"}), "Scripted 500", False),
    ],
)
async def test_a_bad_response_gets_an_error_that_names_the_cause(scripted, cause, retryable):
    error = (await answer("chat", scripted)).error
    assert cause in str(error)
    assert error.retryable == retryable
    assert len(str(error)) < 2200


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (529, {"type": "overloaded_error"}, errors.OverloadedError),
        (429, {"type": "rate_limit_error"}, errors.RateLimitError),
        (402, {"type": "billing_error"}, errors.QuotaError),
        (400, {"message": "Your credit balance is too low."}, errors.QuotaError),
        (429, {"details": {"error_code": "enforced_spend_limit_reached"}}, errors.QuotaError),
        (429, {"details": [{"violations": [{"quotaId": "RequestsPerDayPerProject"}]}]}, errors.QuotaError),
        (400, {"message": "The input token count (9) exceeds the maximum."}, errors.ContextTooLongError),
        (400, {"message": "This model's maximum context length is 8."}, errors.ContextTooLongError),
        (408, {}, errors.OverloadedError),
    ],
)
async def test_errors_written_by_hand_get_their_type(status, error, kind):
    assert type((await answer("anthropic", HttpError(status, {"error": error}))).error) is kind


async def test_the_providers_delay_is_read_in_each_form():
    async def delay(headers):
        return (await answer("chat", HttpError(429, headers=headers))).error.retry_after

    assert await delay({"retry-after-ms": "250", "retry-after": "1"}) == 0.25
    assert 20 < await delay({"retry-after": formatdate(time.time() + 30, usegmt=True)}) <= 30
    assert [await delay({"retry-after": value}) for value in ("soon", "nan", "inf", "-1")] == [None] * 4


async def test_a_server_that_is_down_or_silent_is_a_failed_connection():
    with socket.socket() as unanswered:
        unanswered.bind(("127.0.0.1", 0))
        model = Midstream(
            base_url=f"http://127.0.0.1:{unanswered.getsockname()[1]}", api_key=KEY, idle_timeout=0.1
        )._access.model("openai:m")
        down = (await attempt(model)).error
        unanswered.listen()
        silent = (await attempt(model)).error
    assert (type(down), type(silent)) == (errors.ConnectionFailed, errors.ConnectionFailed)
    assert "idle_timeout" in str(silent)


async def test_the_idle_timeout_counts_neither_a_slow_reader_nor_a_blocked_loop():
    gate = Gate()
    with Server([["a", gate, "b", Pause(0.05), "c"]]) as server:
        model = connect(server, "chat", idle_timeout=0.25)
        text = ""
        async for deltas in model.stream(request_for(model)):
            text += "".join(delta for delta in deltas if isinstance(delta, str))
            if text == "a":
                await asyncio.sleep(0.3)
                gate.open()
            elif text == "ab":
                asyncio.get_running_loop().call_soon(time.sleep, 0.3)
    assert text == "abc"


async def test_what_arrived_before_a_drop_is_kept_however_late_it_is_read():
    gate = Gate()
    with Server([["a", gate, "b", Drop()]]) as server:
        model = connect(server, "chat")
        stream = model.stream(request_for(model))
        assert await anext(stream) == ["a"]
        gate.open()
        await asyncio.sleep(0.05)
        assert await anext(stream) == ["b"]
        with pytest.raises(errors.StreamInterrupted):
            await anext(stream)


async def test_closing_a_stream_early_hangs_up():
    with Server([["a", Stall()]]) as server:
        model = connect(server, "chat")
        stream = model.stream(request_for(model))
        await anext(stream)
        await stream.aclose()
        await server.disconnected
        assert server.disconnected.is_set()


async def test_one_connection_serves_every_client_wire_and_error_in_turn():
    with Server(lambda request: HttpError(429) if request.number % 3 == 1 else "Hi") as server:
        for wire in WIRES * 3:
            await attempt(connect(server, wire))
    assert (len(server.requests), server.connections) == (12, 1)


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/", "/v1?api-version=1"])
async def test_a_base_url_works_with_or_without_its_version_or_a_slash(wire, suffix):
    with Server(
        lambda request: "Hi" if request.path.startswith("/v1") else HttpError(404, "Not Found")
    ) as server:
        model = Midstream(base_url=server.root + suffix, api_key=KEY, idle_timeout=10)._access.model(
            MODELS[wire]
        )
        assert [(await attempt(model)).text for _ in range(2)] == ["Hi", "Hi"]
    path = server.requests[-1].path
    assert len(server.requests) <= 3
    assert (path.count("/v1"), "//" in path, "api-version=1" in path) == (1, False, "?" in suffix)


async def test_the_proxy_variables_are_obeyed(monkeypatch):
    with Server(["By proxy"]) as proxy, Server(["Direct"]) as server:
        monkeypatch.setenv("HTTP_PROXY", proxy.root)
        assert (await attempt(connect(server, "chat"))).text == "By proxy"
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert (await attempt(connect(server, "chat"))).text == "Direct"


@pytest.mark.parametrize("wire", WIRES)
async def test_a_redirect_is_not_followed(wire):
    with Server() as elsewhere:
        error = (await answer(wire, HttpError(307, headers={"location": elsewhere.url}))).error
    assert f"redirects to {elsewhere.url}" in str(error)
    assert (elsewhere.connections, error.retryable) == (0, False)


@pytest.mark.parametrize(
    "scripted",
    [
        HttpError(401, {"error": {"message": f"Bad key {KEY}"}}, {"x-request-id": KEY}),
        HttpError(400, "x" * 1990 + KEY),
        HttpError(302, headers={"location": f"http://127.0.0.1/{KEY}"}),
        HttpError(200, headers={f"bad header {KEY}": "\0"}),
        [f"Your key is {KEY}.", ErrorEvent(f"Bad key {KEY}")],
    ],
)
async def test_a_key_that_the_provider_repeats_is_shown_nowhere(scripted, caplog):
    caplog.set_level(logging.DEBUG)
    with Server([scripted]) as server:
        access = Midstream(base_url=server.url, api_key=KEY, idle_timeout=10)._access
        model = access.model("haiku")
        reply = await attempt(model)
    error = reply.error
    shown = [
        reply,
        vars(error),
        error.__context__,
        traceback.format_exception(error),
        model,
        access,
        caplog.text,
    ]
    assert KEY[:10] not in repr(shown)


async def test_a_key_that_the_conversation_holds_is_not_altered_in_the_reply():
    with Server([f"KEY={KEY}"]) as server:
        reply = await attempt(connect(server, "chat"), messages=(prompt_message(f"Copy KEY={KEY}"),))
    assert reply.text == f"KEY={KEY}"


class Forgetful(Server):
    """Hangs up on the second request of each connection, as if it had closed the connection while idle."""

    async def _answer(self, peer, received):
        first = [request.connection for request in self.requests].count(received.connection) == 1
        return first and await super()._answer(peer, received)


async def test_a_stale_connection_costs_no_attempt_and_is_followed_by_a_new_one():
    everyone = Gate()
    with Forgetful(
        lambda request: [everyone.open() or "Hi"] if request.number >= 2 else [everyone, "Hi"]
    ) as server:
        model = connect(server, "chat")
        await asyncio.gather(*(attempt(model) for _ in range(3)))
        assert (await attempt(model)).text == "Hi"
    assert (len(server.requests), server.connections) == (5, 4)


async def test_a_new_connection_that_is_dropped_is_a_failure():
    class Rude(Server):
        async def _answer(self, peer, received):
            return False

    with Rude() as server:
        error = (await attempt(connect(server, "chat"))).error
    assert (type(error), len(server.requests)) == (errors.ConnectionFailed, 1)


def test_a_loop_that_is_dropped_unclosed_is_freed_with_its_connection():
    with Server(["Hi"]) as server, warnings.catch_warnings(action="ignore", category=ResourceWarning):
        loop = asyncio.new_event_loop()
        assert loop.run_until_complete(attempt(connect(server, "chat"))).text == "Hi"
        loop = weakref.ref(loop)
        gc.collect()
    assert loop() is None


LIFETIMES = """
import asyncio, gc, os, sys, threading
from midstream._core.messages import prompt_message
from midstream._core.model import Request
from midstream import Midstream

assert "aiohttp" not in sys.modules

async def ask():
    model = Midstream(base_url=sys.argv[1], api_key=None, idle_timeout=10)._access.model("openai:m")
    request = Request(model=model.info, messages=(prompt_message("Hello"),))
    assert [deltas async for deltas in model.stream(request)][0][0] == "Hi"

def rounds():
    for _ in range(10):
        asyncio.run(ask())
        loop = asyncio.new_event_loop()
        loop.run_until_complete(ask())
        loop.close()
    del loop
    gc.collect()
    loops = sum(isinstance(thing, asyncio.AbstractEventLoop) for thing in gc.get_objects())
    return loops, len(os.listdir("/dev/fd"))

assert rounds() == rounds()
background = asyncio.new_event_loop()
threading.Thread(target=background.run_forever, daemon=True).start()
asyncio.run_coroutine_threadsafe(ask(), background).result()
"""


def test_clients_and_loops_come_and_go_with_no_leak_and_no_warning():
    with Server(lambda request: "Hi") as server:
        done = subprocess.run(
            [sys.executable, "-W", "error", "-c", LIFETIMES, server.url], capture_output=True, text=True
        )
    assert (done.returncode, done.stderr) == (0, "")
