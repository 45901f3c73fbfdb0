"""Building an agent, and the ways to consume it."""

import asyncio
import dataclasses
import json
import threading

import pytest
from support.runs import Probe, call, events_of, scripted
from support.server import MODELS, Server

from midstream import (
    Agent,
    AgentBuilder,
    AuthenticationError,
    EventHandlers,
    GadgetCallEvent,
    History,
    IncompleteRun,
    Midstream,
    Stop,
    StreamInterrupted,
    TextEvent,
    UsageError,
    collect_events,
    model_catalog,
    run_with_handlers,
)
from midstream.testing import ScriptedModel

REPLIES = ["Looking.", call("work", {"tag": "a"})], "All done."


def working():
    return scripted(*REPLIES, gadgets=[Probe().gadget])


def test_each_with_gives_a_changed_copy():
    empty = Midstream.create_agent()
    agent = empty.with_model("haiku").with_gadgets(Probe("a").gadget).with_gadgets([Probe("b").gadget])
    agent = agent.with_system_prompt("One").with_system_prompt("Two").with_options(max_steps=3)
    assert (agent.model, agent.system_prompt, agent.max_steps) == ("haiku", "Two", 3)
    assert [gadget.name for gadget in agent.gadgets] == ["a", "b"]
    assert (empty.model, empty.gadgets, type(empty)) == (None, (), AgentBuilder)
    with pytest.raises(dataclasses.FrozenInstanceError):
        agent.model = "opus"


async def test_collected_text_has_a_line_break_between_steps():
    assert await working().ask("Go").ask_and_collect() == "Looking.\nAll done."


async def test_handlers_may_be_sync_or_async_and_reused():
    seen = []

    async def on_call(call):
        seen.append(call.parameters)

    handlers = EventHandlers(on_text=seen.append, on_gadget_call=on_call)
    result = await working().ask_with(
        "Go", handlers, on_gadget_result=lambda result: seen.append(result.result)
    )
    assert (seen, result.text) == (["Looking.", {"tag": "a"}, "did a", "All ", "done."], "All done.")
    others = []
    await run_with_handlers(working().run("Go"), handlers, on_other=lambda event: others.append(event.type))
    assert set(others) == {"gadget_arguments", "gadget_result", "step_finish", "finish"}


async def test_collect_events_keeps_what_is_asked_for():
    collected = await collect_events(working().run("Go"), gadget_calls=False)
    assert (collected.text, collected.gadget_calls) == (["Looking.", "All ", "done."], [])
    assert collected.gadget_results[0].result == "did a"


async def test_events_are_frozen_match_and_serialise():
    matched = []
    for event in await events_of(working().run("Go")):
        assert json.loads(event.to_json())["type"] == event.type
        match event:
            case TextEvent(content):
                matched.append(content)
                with pytest.raises(dataclasses.FrozenInstanceError):
                    event.content = ""
            case GadgetCallEvent(call=written):
                matched.append(written.gadget_name)
    assert matched == ["Looking.", "work", "All ", "done."]


async def test_one_agent_serves_many_runs():
    agent = Agent(ScriptedModel(lambda request: request.messages[0].text.upper()))
    assert await asyncio.gather(*(agent.ask_and_collect(f"a {n}") for n in range(50))) == [
        f"A {n}" for n in range(50)
    ]


async def test_a_history_continues_with_its_own_system_messages():
    turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello")]
    history = History.from_messages([{"role": role, "content": content} for role, content in turns])
    agent = scripted("Bye", system_prompt="Be kind.")
    result = await agent.run("Bye?", history=history)
    assert agent.model.requests[0].system == "Be kind.\n\nBe brief."
    assert [message.text for message in result.history.messages] == [
        "Be brief.",
        "Hi",
        "Hello",
        "Bye?",
        "Bye",
    ]


async def test_the_sync_forms_work_in_a_thread_and_inside_a_running_loop():
    assert working().run("Go").wait().text == "All done."
    assert (await asyncio.to_thread(list, working().run("Go")))[-1].type == "finish"
    assert list(Midstream.stream("Go", model=ScriptedModel(["a b"]))) == ["a ", "b"]


def test_a_sync_form_on_its_own_loop_raises():
    async def nested() -> str:
        return scripted("Hi").run("Go").wait().text

    assert (
        "deadlock"
        in scripted(call("nested"), "Done", gadgets=[nested]).run("Go").wait().gadget_results[0].error
    )


def test_a_sync_gadget_can_use_a_sync_form():
    def nested() -> str:
        return scripted("Hi").run("Go").wait().text

    assert (
        scripted(call("nested"), "Done", gadgets=[nested]).run("Go").wait().gadget_results[0].result == "Hi"
    )


@pytest.mark.parametrize("form", ["for", "wait", "async for", "await", "async with", "handlers"])
async def test_a_failure_is_raised_in_every_form(form):
    run = scripted(AuthenticationError("No.")).run("Go")

    async def entered():
        async with run:
            while run.result.stop_reason != "error":
                await asyncio.sleep(0)

    forms = {
        "for": lambda: asyncio.to_thread(list, run),
        "wait": lambda: asyncio.to_thread(run.wait),
        "async for": lambda: events_of(run),
        "await": lambda: run,
        "async with": entered,
        "handlers": lambda: run_with_handlers(run),
    }
    with pytest.raises(AuthenticationError) as raised:
        await forms[form]()
    assert raised.value.result.stop_reason == "error"


async def test_an_instances_quick_methods_use_that_client():
    with Server([["Once ", "upon"], "Hi"]) as server:
        client = Midstream(base_url=server.url)
        assert [chunk async for chunk in client.stream("Go", model=MODELS["chat"])] == ["Once ", "upon"]
        assert await client.create_agent().with_model(MODELS["chat"]).ask_and_collect("Go") == "Hi"
    assert not {"temperature", "max_tokens", "tools"} & server.requests[0].body.keys()


async def test_bare_text_retries_only_before_its_first_chunk():
    broken = StreamInterrupted("Broke.", retry_after=0)
    model, chunks = ScriptedModel([broken, ["Once", broken], "Never asked"]), []
    with pytest.raises(StreamInterrupted, match="cannot be taken back"):
        async for chunk in Midstream().stream_text("Go", model=model):
            chunks.append(chunk)
    assert (chunks, len(model.requests)) == (["Once"], 2)


async def test_bare_text_that_is_cut_off_raises():
    with pytest.raises(IncompleteRun, match="length"):
        async for _ in Midstream.stream("Go", model=ScriptedModel([["Once", Stop("length")]])):
            pass


def test_a_rate_limit_is_shared_by_all_the_threads_of_a_client():
    client = Midstream(rate_limit=0.01)
    model = ScriptedModel(lambda request: "Hi")
    Agent(model, client=client).run("Go").wait()

    async def held_back():
        async with Agent(model, client=client).run("Go"):
            for _ in range(50):
                await asyncio.sleep(0)

    thread = threading.Thread(target=asyncio.run, args=[held_back()])
    thread.start()
    thread.join()
    assert len(model.requests) == 1


def test_the_catalog_tells_of_keys_but_holds_none(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "very-secret-key")
    catalog = model_catalog()
    assert (catalog.default, catalog.providers_with_keys["openai"]) == (catalog.aliases["gpt5"], True)
    assert "very-secret-key" not in repr(catalog)


@pytest.mark.parametrize(
    ("misuse", "words"),
    [
        (lambda: Agent(gadgets=[Probe().gadget, Probe().gadget]), "named 'work'. Leave one out"),
        (lambda: Agent(gadgets=["ReadFile"]), "not a gadget"),
        (lambda: Agent(42), "model must be"),
        (lambda: Agent(Midstream()), "model must be"),
        (lambda: Agent(eager="no"), "eager must be True or False"),
        (lambda: Agent(reasoning=True), "reasoning must be an effort"),
        (lambda: Agent(protocol="block"), "Did you mean 'blocks'"),
        (lambda: Agent(max_steps=0), "max_steps must be a whole number above 0"),
        (lambda: Agent(max_cost=float("nan")), "max_cost must be"),
        (lambda: Agent(approve=True), "approve must be a function"),
        (lambda: Agent(prices={"in": 1}), "prices must be"),
        (lambda: Agent().with_options(temprature=1), "Did you mean 'temperature'"),
        (lambda: Midstream(max_retries=-1), "max_retries must be"),
        (lambda: scripted().run(" \n"), "prompt is empty"),
        (lambda: scripted().run(), "no prompt"),
        (lambda: scripted().run([{"role": "user", "content": "Hi"}]), "from_messages"),
        (lambda: scripted().run("Go", history=[]), "must be a History"),
        (lambda: scripted().run("Go", history=History([{"role": "user"}])), "from_messages"),
        (lambda: scripted().run("Go", answers=[True]), "answers must be a dict"),
        (lambda: scripted().run(answers={"a": True}), "history=result.history"),
        (lambda: asyncio.run(scripted().ask_with("Go", on_text="print")), "on_text must be a function"),
        (lambda: asyncio.run(scripted().ask_with("Go", print)), "handlers must be EventHandlers"),
        (lambda: asyncio.run(collect_events(scripted().ask("Go"))), r"agent\.run"),
        (lambda: asyncio.run(run_with_handlers(scripted().ask("Go"))), r"agent\.run"),
        (lambda: Agent("haikuu").run("Go").wait(), "Did you mean 'haiku'"),
        (lambda: scripted().run("Go").wait(), "no reply for request 1"),
        (lambda: asyncio.run(scripted().ask_with("Go", on_txt=print)), "Did you mean 'on_text'"),
    ],
)
def test_misuse_names_its_cause(misuse, words):
    with pytest.raises(UsageError, match=words):
        misuse()
