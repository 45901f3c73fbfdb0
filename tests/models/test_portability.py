"""One agent, its history and its output type, on every wire and in both protocols."""

import itertools
import json

import pytest
from models import sdk_types
from models.scenes import FAULTS, SETUPS, agent_on, call, side_by_side
from pydantic import BaseModel
from support.server import Server, Thinking, Tokens

from midstream import History, Image


async def weather(city: str) -> str:
    """The weather in a city."""
    return f"{len(city)} degrees"


@pytest.mark.parametrize(("wire", "protocol"), SETUPS)
@sdk_types.with_and_without
async def test_a_history_continues_on_every_wire_and_protocol(wire, protocol, sdk):
    calls = [*call(protocol, "weather", city="Oslo"), *call(protocol, "weather", city="Tromsø")]
    script = [[Thinking("Private."), "Looking.\n", *calls], [Thinking("Private."), "Cold."]]
    with Server(script + ["Yes."] * len(SETUPS)) as server:
        prompt = ["Weather here?", Image.from_bytes(b"\x89PNG\r\n")]
        stored = (await agent_on(server, wire, protocol, weather).run(prompt)).history.to_json()
        for next_wire, next_protocol in SETUPS:
            agent = agent_on(server, next_wire, next_protocol, weather)
            assert await agent.ask_and_collect("Sure?", history=History.from_json(stored)) == "Yes."
            request = server.requests[-1]
            said = json.dumps(
                [turn for turn in request.turns if turn.get("role") != "system"], ensure_ascii=False
            )
            order = ["iVBORw0K", "Looking.", "Oslo", "Tromsø", "4 degrees", "6 degrees", "Cold.", "Sure?"]
            assert sorted(order, key=said.index) == order
            assert request.results == (["4 degrees", "6 degrees"] if next_protocol == "native" else [])
            assert said.count("!!!GADGET_START") == (2 if next_protocol == "blocks" else 0)
            if next_wire != wire:
                assert "Private." not in said
                assert "c2lnbmVk" not in said
            elif next_protocol == protocol:
                assert ("Private." if wire == "chat" else "c2lnbmVk") in said
            for turn in request.turns:
                turn.pop("reasoning_content", None)  # Compatible hosts have it; OpenAI's types do not.
            if sdk:
                sdk_types.check(next_wire, request.body)


@pytest.mark.parametrize(("wire", "protocol"), SETUPS)
async def test_each_request_extends_the_last_byte_for_byte_on_one_connection(wire, protocol):
    steps = [[Thinking("Hm."), *call(protocol, "weather", city=city)] for city in ("Oslo", "Rome", "Bern")]
    with Server([*steps, ["Mild.", Tokens(100, 20, cached=60)], "Yes."]) as server:
        agent = agent_on(server, wire, protocol, weather).with_system_prompt("Be brief.")
        result = await agent.run("Weather?")
        await agent.run("Sure?", history=History.from_json(result.history.to_json()))
    for earlier, later in itertools.pairwise(server.requests):
        assert later.raw.startswith(earlier.raw.removesuffix(b"]}"))
    assert (len(server.requests), server.connections) == (5, 1)
    usage = result.usage
    assert (usage.input_tokens, usage.output_tokens, usage.cached_input_tokens) == (130, 35, 60)


class Report(BaseModel):
    city: str
    degrees: int


OBJECTS = [(*setup, fault) for setup in SETUPS for fault in (None, *FAULTS)]


async def report_twice(wire, protocol, fault):
    """Once as events, and once through `stream_object`."""
    broken = [['{"city": "Wr', "ong", FAULTS[fault]]] if fault else []
    script = [call(protocol, "weather", city="Oslo"), *broken, ['{"city": "Os', 'lo", "degrees"', ": 4}"]]
    with Server(script * 2) as server:
        agent = agent_on(server, wire, protocol, weather, idle_timeout=3 if fault == "stall" else None)
        run = agent.run("Weather?", output=Report)
        events = [event async for event in run]
        stream = await agent.stream_object(messages=["Weather?"], structured_output=Report)
        partials = [json.dumps(partial) async for partial in stream.partial_stream]
        return events, run.result, partials, await stream.object, await stream.tool_calls, server.requests


@pytest.fixture(scope="module")
def reports():
    """The stalls go last and apart, so that no import and no other case eats into their timeout."""
    stalls = [case for case in OBJECTS if "stall" in case]
    rest = side_by_side(report_twice, [case for case in OBJECTS if case not in stalls])
    stalled = side_by_side(report_twice, stalls)
    return lambda *case: (stalled if case in stalls else rest)(*case)


@pytest.mark.parametrize(("wire", "protocol", "fault"), OBJECTS)
@sdk_types.with_and_without
def test_gadgets_and_an_output_type_work_together_even_if_the_object_breaks_off(
    reports, wire, protocol, fault, sdk
):
    events, result, partials, streamed, calls, requests = reports(wire, protocol, fault)
    assert result.object == streamed == Report(city="Oslo", degrees=4)
    assert [one.result for one in result.gadget_results] == ["4 degrees"]
    assert [(one.tool_name, one.args) for one in calls] == [("weather", {"city": "Oslo"})]
    shown = ""
    for event in events:
        if event.type == "object":
            shown += event.delta
        elif event.type == "retry":
            assert (shown, event.discarded) == ('{"city": "Wrong', len(shown))
            shown = ""
    assert shown == partials[-1] == '{"city": "Oslo", "degrees": 4}'
    assert len(requests) == (6 if fault else 4)
    assert "Wrong" not in requests[-1].text
    if sdk:
        sdk_types.check(wire, requests[-1].body)


@pytest.mark.parametrize(("first", "second"), [("native", "blocks"), ("blocks", "native")])
async def test_openai_gets_no_reasoning_whose_following_item_has_changed_its_form(first, second):
    with Server([[Thinking("Hm."), *call(first, "weather", city="Oslo")], "Cold.", "Yes."]) as server:
        history = (await agent_on(server, "responses", first, weather).run("Weather?")).history
        await agent_on(server, "responses", second, weather).run("Sure?", history=history)
    assert ["c2lnbmVk" in request.text for request in server.requests] == [False, True, False]
