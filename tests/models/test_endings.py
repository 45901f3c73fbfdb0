"""What a reply's last event says of it: that its call is bad, or which tier served it."""

import asyncio
import json

import pytest
from models.harness import KEY, answer
from models.scenes import agent_on
from support.server import Pause, RawReply, Server, block
from support.wires import sse

from midstream import Agent, Midstream, ModelError, StreamInterrupted

ARGUMENTS = {"folder": "reports"}
FUNCTION = {"name": "archive", "arguments": json.dumps(ARGUMENTS)}


def chat(reason, protocol, **more):
    calls = {"tool_calls": [{"index": 0, "id": "a", "function": FUNCTION}]}
    delta = calls if protocol == "native" else {"content": block("archive", ARGUMENTS)}
    return sse({"choices": [{"delta": delta, "finish_reason": reason, **more}]}) + b"data: [DONE]\n\n"


def gemini(reason, protocol):
    call = {"functionCall": {"name": "archive", "args": ARGUMENTS}}
    part = call if protocol == "native" else {"text": block("archive", ARGUMENTS)}
    return sse({"candidates": [{"content": {"parts": [part]}, "finishReason": reason}]})


def responses(status, *, only_at_end=False):
    item = {"type": "function_call", "call_id": "a", "status": status, **FUNCTION}
    done = b"" if only_at_end else sse({"type": "response.output_item.done", "output_index": 0, "item": item})
    return done + sse({"type": "response.completed", "response": {"status": "completed", "output": [item]}})


CASES = {
    "chat, good": ("chat", "native", chat("tool_calls", "native")),
    "chat, good block": ("chat", "blocks", chat("stop", "blocks")),
    "chat, error": ("chat", "native", chat("error", "native")),
    "chat, error beside": ("chat", "native", chat(None, "native", error={"message": "Bad."})),
    "chat, routed": (
        "chat",
        "native",
        chat("stop", "native", native_finish_reason="MALFORMED_FUNCTION_CALL"),
    ),
    "chat, length": ("chat", "native", chat("length", "native")),
    "chat, filter": ("chat", "native", chat("content_filter", "native")),
    "chat, filtered block": ("chat", "blocks", chat("content_filter", "blocks")),
    "gemini, good": ("gemini", "native", gemini("STOP", "native")),
    "gemini, malformed": ("gemini", "native", gemini("MALFORMED_FUNCTION_CALL", "native")),
    "gemini, malformed block": ("gemini", "blocks", gemini("MALFORMED_FUNCTION_CALL", "blocks")),
    "gemini, length": ("gemini", "native", gemini("MAX_TOKENS", "native")),
    "gemini, safety": ("gemini", "native", gemini("SAFETY", "native")),
    "gemini, unsafe block": ("gemini", "blocks", gemini("SAFETY", "blocks")),
    "responses, good": ("responses", "native", responses("completed")),
    "responses, incomplete": ("responses", "native", responses("incomplete")),
    "responses, incomplete at the end": ("responses", "native", responses("incomplete", only_at_end=True)),
}


@pytest.mark.parametrize("case", CASES)
async def test_a_call_does_not_run_if_its_own_event_disowns_it(case):
    (wire, protocol, body), ran = CASES[case], []

    async def archive(folder: str = ".") -> None:
        """Archives."""
        ran.append(folder)

    with Server([RawReply(body), "Done."]) as server:
        run = agent_on(server, wire, protocol, archive, max_retries=0).run("Tidy up.")
        await asyncio.gather(run, return_exceptions=True)
    assert (ran, run.result.stop_reason == "done") == ((["reports"], True) if "good" in case else ([], False))


def reply_at(wire, tier):
    if wire == "anthropic":
        start = {"type": "message_start", "message": {"usage": {"input_tokens": 1_000, "speed": tier}}}
        return sse(start) + sse({"type": "message_stop"})
    if wire == "responses":
        response = {"usage": {"input_tokens": 1_000}, "service_tier": tier}
        return sse({"type": "response.completed", "response": response})
    if wire == "chat":
        ending = {"choices": [{"finish_reason": "stop"}], "service_tier": tier}
        return sse(ending) + sse({"choices": [], "usage": {"prompt_tokens": 1_000}})
    usage = {"promptTokenCount": 1_000, "trafficType" if tier.isupper() else "serviceTier": tier}
    return sse({"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage})


@pytest.mark.parametrize(
    ("model", "tier", "factor"),
    [
        ("opus", "fast", 2),
        ("gpt5", "flex", 0.5),
        ("azure:gpt-5.6-sol", "priority", 2),
        ("openai-chat:gpt-5.4", "priority", 2),
        ("openai-chat:gpt-5.4", "default", 1),
        ("flash", "flex", 0.5),
        ("flash", "ON_DEMAND_PRIORITY", 1.8),
        ("flash", "ON_DEMAND", 1),
        ("haiku", "fast", None),
    ],
)
async def test_the_cost_is_that_of_the_tier_that_served_the_request(model, tier, factor):
    with Server(lambda request: RawReply(reply_at(request.wire, tier if request.number else ""))) as server:
        agent = Agent(model, client=Midstream(base_url=server.url, api_key=KEY))
        standard, special = [(await agent.run("Hello")).cost for _ in range(2)]
    assert standard > 0
    assert special == (factor and pytest.approx(standard * factor))


@pytest.mark.parametrize("line", [b"\n", b"\r", b":\n"])
async def test_a_flood_of_ignored_lines_is_refused(line):
    error = (await answer("anthropic", RawReply(iter(lambda: line * 100_000, None)))).error
    assert (type(error), "1,000,000 lines" in str(error)) == (ModelError, True)


@pytest.mark.parametrize("line", [b": ping\n\n", sse({"choices": [{"delta": {"content": ""}}]})])
async def test_keep_alives_do_not_hold_a_stream_for_ever(line):
    def pings():
        while True:
            yield from (line, Pause(0.001))

    error = (await answer("chat", RawReply(pings()), idle_timeout=0.1)).error
    assert (type(error), "idle_timeout" in str(error)) == (StreamInterrupted, True)
