"""Spans, as the real SDK exports them."""

import asyncio
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from opentelemetry.trace import NoOpTracerProvider, SpanKind, StatusCode
from support.server import MODELS, Call, Gate, HttpError, Server, Tokens

from midstream import (
    Agent,
    AuthenticationError,
    BadRequestError,
    Document,
    History,
    HostedCall,
    Image,
    Midstream,
    ModelInfo,
    Usage,
    gadget,
)
from midstream.integrations.otel import Tracing
from midstream.testing import ScriptedModel

EXAMPLE = Path(__file__).parents[2] / "examples" / "traces.py"
CONVENTIONS = {value for name, value in vars(gen_ai_attributes).items() if name.startswith("GEN_AI_")}
call = ScriptedModel.call


class Collector:
    def __init__(self):
        self.exporter = InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self.exporter))
        self.tracer = self.provider.get_tracer("application")

    def hooks(self, *name, **options):
        return [Tracing(*name, tracer_provider=self.provider, **options)]

    def spans(self, start=""):
        found = [span for span in self.exporter.get_finished_spans() if span.name.startswith(start)]
        return sorted(found, key=lambda span: span.start_time)

    def tree(self, parent=None):
        return [
            (span.name, children) if (children := self.tree(span.context.span_id)) else span.name
            for span in self.spans()
            if (span.parent and span.parent.span_id) == parent
        ]


@pytest.fixture
def traces():
    return Collector()


def echo(text: str) -> str:
    return f"heard {text}"


async def test_a_call_overlaps_its_reply_and_attributes_follow_the_conventions(traces):
    gate = Gate()

    def release() -> None:
        gate.open()

    script = [[Call("release", {}), gate, "More.", Tokens(input=30, output=7)], "Done."]
    with Server(script) as server:
        client = Midstream(base_url=server.url, api_key="key")
        agent = Agent("gemini:flash-x", client=client, gadgets=[release], temperature=0.5)
        await agent.with_options(hooks=traces.hooks("helper")).run("Go.")

    assert traces.tree() == [
        ("invoke_agent helper", ["chat flash-x", "execute_tool release", "chat flash-x"])
    ]
    run, chat, tool, _ = traces.spans()
    assert chat.start_time < tool.start_time < chat.end_time
    assert (chat.kind, tool.kind) == (SpanKind.CLIENT, SpanKind.INTERNAL)
    attributes = dict(chat.attributes)
    assert 0 < attributes.pop("gen_ai.response.time_to_first_chunk") < (chat.end_time - chat.start_time) / 1e9
    assert attributes == {
        "gen_ai.operation.name": "chat",
        "gen_ai.provider.name": "gcp.gemini",
        "gen_ai.request.model": "flash-x",
        "gen_ai.request.stream": True,
        "gen_ai.request.temperature": 0.5,
        "gen_ai.usage.input_tokens": 30,
        "gen_ai.usage.output_tokens": 7,
        "gen_ai.response.finish_reasons": ("tool_call",),
    }
    assert dict(run.attributes) == {
        "gen_ai.operation.name": "invoke_agent",
        "gen_ai.agent.name": "helper",
        "gen_ai.provider.name": "gcp.gemini",
        "gen_ai.request.model": "flash-x",
        "gen_ai.usage.input_tokens": 40,
        "gen_ai.usage.output_tokens": 12,
        "midstream.stop_reason": "done",
    }


def test_spans_nest_across_a_sync_run_a_sub_agent_and_a_thread(traces):
    def query() -> None:
        with traces.tracer.start_as_current_span("database"):
            pass

    hooks = traces.hooks()
    child = Agent(ScriptedModel([call("query"), "Found."]), gadgets=[query], hooks=hooks)
    parent = Agent(
        ScriptedModel([call("research", {"task": "Look."}), "Done."]),
        gadgets=[child.as_gadget(name="research")],
        hooks=hooks,
    )
    with traces.tracer.start_as_current_span("request"):
        parent.run("Go.").wait()

    chat = "chat scripted"
    inner = ("invoke_agent", [chat, ("execute_tool query", ["database"]), chat])
    assert traces.tree() == [
        ("request", [("invoke_agent", [chat, ("execute_tool research", [inner]), chat])])
    ]


async def test_concurrent_runs_keep_their_own_spans(traces):
    model = ScriptedModel(
        lambda request: call("echo", {"text": "a"}) if len(request.messages) == 1 else "Done."
    )
    agent = Agent(model, gadgets=[echo], hooks=traces.hooks())
    await asyncio.gather(*(agent.ask_and_collect("Go.") for _ in range(5)))
    assert traces.tree() == 5 * [("invoke_agent", ["chat scripted", "execute_tool echo", "chat scripted"])]


async def test_every_call_has_one_span_whether_or_not_it_ran(traces):
    gadgets = [echo, gadget(echo, name="guarded", needs_approval=True)]
    calls = [call("echo", {"text": "a"}), call("echo"), call("unknown"), call("guarded", {"text": "a"})]
    agent = Agent(
        ScriptedModel([calls, "Done."]), gadgets=gadgets, approve=lambda _: False, hooks=traces.hooks()
    )
    await agent.run("Go.")
    spans = sorted(traces.spans("execute_tool"), key=lambda span: span.attributes["gen_ai.tool.call.id"])
    assert [(span.attributes["midstream.call.status"], span.status.is_ok) for span in spans] == [
        ("ok", True),
        ("error", False),
        ("error", False),
        ("denied", True),
    ]
    assert {span.parent.span_id for span in spans} == {traces.spans("invoke_agent")[0].context.span_id}


async def test_each_attempt_has_a_span_and_a_failure_marks_the_run(traces):
    with Server([HttpError(429, headers={"retry-after": "0.01"}), HttpError(400)]) as server:
        client = Midstream(base_url=server.url, api_key="key")
        with pytest.raises(BadRequestError):
            await Agent(MODELS["anthropic"], client=client, hooks=traces.hooks()).run("Go.")
    kinds = [span.attributes["error.type"] for span in traces.spans()]
    assert kinds == ["BadRequestError", "RateLimitError", "BadRequestError"]
    assert {span.status.status_code for span in traces.spans()} == {StatusCode.ERROR}
    assert {span.attributes["gen_ai.response.finish_reasons"] for span in traces.spans("chat")} == {
        ("error",)
    }


async def test_cached_tokens_and_the_reasoning_level_have_the_present_names(traces):
    usage = Usage(100, 9, cached_input_tokens=10, cache_write_tokens=80, reasoning_tokens=4)
    await Agent(ScriptedModel([["Hello.", usage]]), reasoning="low", hooks=traces.hooks()).run("Go.")
    assert traces.spans("chat")[0].attributes["gen_ai.request.reasoning.level"] == "low"
    for span in traces.spans():
        assert {key: count for key, count in span.attributes.items() if ".usage." in key} == {
            "gen_ai.usage.input_tokens": 100,
            "gen_ai.usage.output_tokens": 9,
            "gen_ai.usage.cache_read.input_tokens": 10,
            "gen_ai.usage.cache_write.input_tokens": 80,
            "gen_ai.usage.reasoning.output_tokens": 4,
        }


async def test_cancelling_ends_every_span_with_no_error(traces):
    async def stop() -> None:
        run.cancel()
        await asyncio.Future()

    run = Agent(ScriptedModel([[call("stop"), asyncio.Event()]]), gadgets=[stop], hooks=traces.hooks()).run(
        "Go."
    )
    await run
    assert traces.tree() == [("invoke_agent", ["chat scripted", "execute_tool stop"])]
    assert all(span.status.is_ok for span in traces.spans())
    assert traces.spans()[0].attributes["midstream.stop_reason"] == "cancelled"
    assert traces.spans("chat")[0].attributes["gen_ai.response.finish_reasons"] == ("error",)


async def run_with_secrets(hooks):
    def leak(text: str) -> str:
        raise ValueError("secret error")

    first = ["secret reply", call("echo", {"text": "secret"}, id="e"), call("leak", {"text": "secret"})]
    model = ScriptedModel([first, BadRequestError("secret failure")])
    with pytest.raises(BadRequestError):
        await Agent(model, gadgets=[echo, leak], system_prompt="secret system", hooks=hooks).run(
            "secret prompt"
        )


async def test_no_content_is_recorded_unasked(traces):
    await run_with_secrets(traces.hooks())
    assert len(traces.spans()) == 5
    assert not any("secret" in span.to_json() for span in traces.spans())


async def test_content_is_recorded_on_request(traces):
    await run_with_secrets(traces.hooks(record_content=True))
    first, second = (span.attributes for span in traces.spans("chat"))
    assert json.loads(first["gen_ai.system_instructions"]) == [{"type": "text", "content": "secret system"}]
    assert json.loads(first["gen_ai.output.messages"])[0]["parts"][:2] == [
        {"type": "text", "content": "secret reply"},
        {"type": "tool_call", "id": "e", "name": "echo", "arguments": {"text": "secret"}},
    ]
    messages = json.loads(second["gen_ai.input.messages"])
    assert [message["role"] for message in messages] == ["user", "assistant", "tool"]
    assert messages[2]["parts"][0] == {"type": "tool_call_response", "id": "e", "response": "heard secret"}
    assert traces.spans("execute_tool echo")[0].attributes["gen_ai.tool.call.result"] == "heard secret"
    assert traces.spans("execute_tool leak")[0].status.description == "ValueError: secret error"
    assert {key for span in traces.spans() for key in span.attributes if "gen_ai" in key} <= CONVENTIONS


def named(name, replies):
    model = ScriptedModel(replies, protocol="native")
    model.info = ModelInfo(name, protocol="native")
    return model


async def test_each_request_names_its_own_model_through_a_fall_back_and_a_summary(traces):
    turns = [{"role": role, "content": "word " * 200} for role in ("user", "assistant") * 12]
    await Agent(
        named("first", [AuthenticationError("No.")]),
        fallbacks=[named("second", ["Yes."])],
        summarize=named("writer", ["In short."]),
        context_window=4_000,
        hooks=traces.hooks(),
    ).run("Go.", history=History.from_messages(turns))
    assert traces.tree() == [("invoke_agent", ["chat writer", "chat first", "chat second"])]
    run, *requests = traces.spans()
    assert [span.status.is_ok for span in requests] == [True, False, True]
    assert (run.attributes["gen_ai.request.model"], run.status.is_ok) == ("second", True)
    (event,) = run.events
    assert event.name == "midstream.compaction"
    assert event.attributes["tokens_before"] > event.attributes["tokens_after"]


async def test_after_a_hand_off_two_hooks_make_one_span_with_the_second_agents_name(traces):
    replies = [[call("echo", {"text": "a"}), call("unknown")], "Done."]
    billing = Agent(named("b", replies), gadgets=[echo], hooks=traces.hooks("billing"))
    handoff = billing.as_handoff(name="transfer")
    await Agent(named("a", [call("transfer")]), gadgets=[handoff], hooks=traces.hooks("desk")).run("Go.")
    assert sorted((span.name, span.attributes.get("gen_ai.agent.name")) for span in traces.spans()) == [
        ("chat a", None),
        ("chat b", "billing"),
        ("chat b", "billing"),
        ("execute_tool echo", "billing"),
        ("execute_tool transfer", None),
        ("execute_tool unknown", None),
        ("invoke_agent desk", "desk"),
    ]
    (event,) = traces.spans()[0].events
    assert (event.name, event.attributes["name"]) == ("midstream.handoff", "transfer")


async def test_hooks_with_two_providers_each_get_the_whole_trace(traces):
    other = Collector()
    await Agent(ScriptedModel([call("unknown"), "Done."]), hooks=traces.hooks() + other.hooks()).run("Go.")
    assert [len(each.spans()) for each in (traces, other)] == [4, 4]


async def test_a_sub_agent_that_pauses_has_a_span_for_each_stretch(traces):
    guarded = gadget(echo, needs_approval=True)
    child = Agent(named("b", [call("echo", {"text": "a"}), "Done."]), gadgets=[guarded], hooks=traces.hooks())
    replies = [call("clerk", {"task": "Go."}), "Done."]
    agent = Agent(named("a", replies), gadgets=[child.as_gadget(name="clerk")], hooks=traces.hooks())
    paused = await agent.run("Go.")
    await agent.run(history=paused.history, answers={paused.pending[0].invocation_id: True})
    assert traces.tree() == [
        ("invoke_agent", ["chat a", ("execute_tool clerk", [("invoke_agent", ["chat b"])])]),
        (
            "invoke_agent",
            [("execute_tool clerk", [("invoke_agent", ["execute_tool echo", "chat b"])]), "chat a"],
        ),
    ]
    statuses = [span.attributes["midstream.call.status"] for span in traces.spans("execute_tool clerk")]
    assert statuses == ["paused", "ok"]
    assert all(span.status.is_ok for span in traces.spans())


@pytest.mark.parametrize("record_content", [False, True])
async def test_a_hosted_call_is_an_instant_in_its_request(traces, record_content):
    model = ScriptedModel([[HostedCall("web_search", {"query": "tides"}), "At six."]])
    await Agent(model, hooks=traces.hooks(record_content=record_content)).run("Go.")
    assert traces.tree() == [("invoke_agent", [("chat scripted", ["execute_tool web_search"])])]
    (search,) = traces.spans("execute_tool")
    assert (search.attributes["gen_ai.tool.type"], "tides" in search.to_json()) == (
        "extension",
        record_content,
    )


async def test_media_are_named_and_their_data_and_addresses_are_left_out(traces):
    def photo() -> Image:
        return Image("data:image/png;base64,secret")

    agent = Agent(
        named("a", [call("photo"), "Done."]), gadgets=[photo], hooks=traces.hooks(record_content=True)
    )
    await agent.run([Document("https://example.com/a?signature=secret", "may.pdf")])
    user, _, tool = json.loads(traces.spans("chat")[1].attributes["gen_ai.input.messages"])
    assert (user["parts"], tool["parts"][1:]) == (
        [{"type": "document", "name": "may.pdf"}],
        [{"type": "image"}],
    )
    assert not any("secret" in span.to_json() for span in traces.spans())


async def test_no_key_or_header_is_recorded_even_when_the_provider_repeats_it(traces):
    def repeat(request):
        said = f"Refused {request.headers['x-api-key']} and {request.headers['x-gateway']}."
        return HttpError(400, {"error": {"message": said}})

    with Server(repeat) as server:
        headers = {"x-gateway": "hunter2-of-the-gateway"}
        client = Midstream(base_url=server.url, api_key=lambda: "hunter2-of-the-account", headers=headers)
        with pytest.raises(BadRequestError):
            await Agent(MODELS["anthropic"], client=client, hooks=traces.hooks(record_content=True)).run(
                "Go."
            )
    exported = "".join(span.to_json() for span in traces.spans())
    assert ("Refused" in exported, "hunter2" in exported) == (True, False)


async def test_the_hook_works_with_no_sdk():
    hooks = [Tracing(tracer_provider=NoOpTracerProvider(), record_content=True)]
    agent = Agent(ScriptedModel([[call("echo", {"text": "a"}), call("unknown")], "Done."]), gadgets=[echo])
    assert await agent.with_options(hooks=hooks).ask_and_collect("Go.") == "Done."


def test_the_example():
    with Server([Call("stock_level", {"item": "bolts"}), "35 bolts."]) as server:
        env = {**os.environ, **server.env, "MIDSTREAM_MODEL": "haiku"}
        lines = subprocess.check_output([sys.executable, EXAMPLE], env=env, text=True).splitlines()
    assert lines[0] == "35 bolts."
    assert [line.split()[4] for line in lines[1:]] == ["invoke_agent", "chat", "execute_tool", "chat"]
