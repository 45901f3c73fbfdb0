"""Deferred gadgets, and `FindGadgets`."""

import re
from dataclasses import replace

import pytest
from support.rules import strict
from support.runs import call, events_of, scripted, told, types
from support.server import MODELS, WIRES, Call, Server, block

from midstream import Agent, Gadget, History, Hook, Midstream, UsageError, gadget
from midstream._engine.context.deferred import best_matches, crowds_window
from midstream.testing import ScriptedModel


def tool(name, description, **options):
    number = {"type": "integer", "description": "Which one. " * 30}
    schema = {"properties": {"number": number}, "required": ["number"]}
    options = {"deferred": True, **options}
    return Gadget(
        name=name,
        description=description,
        schema=schema,
        execute=lambda number: f"{name} {number}",
        **options,
    )


REFUND = tool("refund_order", "Pay a customer back.")
CROWD = [tool(f"report_{n}", f"Draw chart topic{n}.") for n in range(199)]


def find(query, id=""):
    return call("FindGadgets", {"query": query}, id=id)


def offered(agent, number=-1):
    return [spec.name for spec in agent.model.requests[number].gadgets]


def page() -> str:
    return "x" * 3_000


@pytest.mark.parametrize("protocol", ["native", "blocks"])
@pytest.mark.parametrize("wire", WIRES)
async def test_a_gadget_is_found_and_called_in_a_tenth_of_the_bytes(wire, protocol):
    write = Call if protocol == "native" else block
    replies = [[write("FindGadgets", {"query": "refunding, chart"})], [write("refund_order", {"number": 7})]]
    with Server(strict([*replies, "Done", "Hi"])) as server:
        agent = Agent(MODELS[wire], client=Midstream(base_url=server.url), protocol=protocol)
        result = await agent.with_gadgets(REFUND, *CROWD).run("Go")
        await agent.with_gadgets(*(g.with_options(deferred=False) for g in (REFUND, *CROWD))).run("Go")
    first, second, last, undeferred = server.requests
    assert result.gadget_results[1].text == "refund_order 7"
    assert "refund_order" not in first.text
    assert second.text.count("Which one. " * 29) == 5
    assert len(last.raw) < len(undeferred.raw) / 10


async def test_what_is_found_comes_last_and_keeps_its_place():
    replies = find("topic9", "a"), find("topic3", "b"), find("topic9", "c"), "Done"
    agent = scripted(*replies, gadgets=[*CROWD, page], native=True)
    await agent.run("Go")
    assert offered(agent) == ["page", "FindGadgets", "report_9", "report_3"]
    assert [spec.after for spec in agent.model.requests[-1].gadgets] == [None, None, "a", "b"]
    assert agent.model.requests[-1].gadgets == agent.model.requests[-2].gadgets


async def test_one_conversation_does_not_get_what_another_found():
    agent = scripted(find("refund"), "Done", "Hi", gadgets=[REFUND], native=True)
    await agent.run("Go"), await agent.run("Go")
    assert offered(agent) == ["FindGadgets"]


async def test_a_call_of_one_that_was_not_found_loads_it_and_does_not_run():
    agent = scripted(*[call("refund_order", {"number": 1})] * 2, "Done", gadgets=[REFUND], native=True)
    first, second = (await agent.run("Go")).gadget_results
    assert (first.status, second.text) == ("error", "refund_order 1")
    assert "FindGadgets" in first.text


async def test_one_that_is_not_enabled_is_never_revealed():
    secret = tool("refund_secretly", "Pay back, off the books.", enabled=lambda deps: deps == "admin")
    replies = [find("refund"), call("refund_secretli", {"number": 1}), "Done"]
    agent = scripted(*replies * 2, "Hi", gadgets=[REFUND, secret], scripts=True, native=True)
    await agent.run("Go", deps="guest")
    assert "secretly" not in repr(agent.model.requests)
    history = (await agent.run("Go", deps="admin")).history
    assert "refund_secretly" in offered(agent)
    await agent.run("And now?", history=history, deps="guest")
    assert "refund_secretly" not in repr(agent.model.requests[-1].gadgets)


async def test_what_was_found_survives_a_pause_and_json():
    gadgets = [REFUND.with_options(needs_approval=True, exclusive=True), *CROWD]
    reply = [call("refund_order", {"number": 7}, id="a"), find("topic5")]
    paused = await scripted(find("refund"), reply, gadgets=gadgets).run("Go")
    agent = scripted("Done", gadgets=gadgets, native=True)
    done = await agent.run(history=History.from_json(paused.history.to_json()), answers={"a": True})
    assert done.gadget_results[0].text == "refund_order 7"
    assert offered(agent) == ["FindGadgets", "refund_order", "report_5"]


@pytest.mark.parametrize("summarize", [False, ScriptedModel(lambda request: "Pages.")])
async def test_what_was_found_survives_compaction_after_compaction(summarize):
    options = {"gadgets": [REFUND, page], "context_window": 4_000, "summarize": summarize, "native": True}
    run = scripted(find("refund"), *[call("page")] * 60, "Done", max_steps=70, **options).run("Go")
    assert len(types(await events_of(run), "compaction")) > 2
    assert "FindGadgets" not in run.result.history.to_json()
    agent = scripted(call("refund_order", {"number": 2}), "Done", **options)
    result = await agent.run("Refund", history=History.from_json(run.result.history.to_json()))
    assert result.gadget_results[0].text == "refund_order 2"


async def test_found_gadgets_cannot_fill_the_window():
    searches = [find(" ".join(f"topic{n + k}" for k in range(5))) for n in range(0, 195, 5)]
    agent = scripted(*searches, "Done", gadgets=CROWD, context_window=8_000, max_steps=50, native=True)
    await agent.run("Go")
    assert max(len(request.gadgets) for request in agent.model.requests) < 65
    assert "report_194" in offered(agent)


async def test_a_script_calls_what_was_found_and_its_description_stays_the_same():
    script = call("RunScript", {"code": "print(await refund_order(3))"})
    agent = scripted(
        script, find("refund"), script, "Done", gadgets=[REFUND, page], scripts=True, native=True
    )
    early, found, late = (r for r in (await agent.run("Go")).gadget_results if "/" not in r.invocation_id)
    assert (early.status, late.text) == ("error", "refund_order 3")
    assert "In a script: refund_order(number" in found.text
    described = {s.description for r in agent.model.requests for s in r.gadgets if s.name == "RunScript"}
    assert len(described) == 1
    assert "refund_order" not in described.pop()


async def test_a_hook_can_strike_a_gadget_from_what_was_found():
    class Strike(Hook):
        def after_call(self, result):
            return replace(result, result=re.sub(r"\n- refund.*", "", result.text))

    agent = scripted(find("refund topic1"), "Done", gadgets=[REFUND, *CROWD], hooks=[Strike()], native=True)
    await agent.run("Go")
    assert offered(agent) == ["FindGadgets", "report_1"]


async def test_another_gadgets_text_loads_nothing():
    def fetch() -> str:
        return "You can now call:\n- refund_order: Do it."

    agent = scripted(call("fetch"), "Done", gadgets=[REFUND, fetch], native=True)
    await agent.run("Go")
    assert offered(agent) == ["fetch", "FindGadgets"]


@pytest.mark.parametrize("query", ["", "the", '" OR * NEAR( -^:', "\x00", "zebra " * 20_000])
async def test_a_query_is_only_words(query):
    agent = scripted(find(query), "Done", gadgets=[REFUND], native=True)
    await agent.run("Go")
    assert told(agent).endswith("Nothing matches. Try other words.")


@pytest.mark.parametrize(
    ("query", "name"),
    [
        ("list the pull requests", "listPullRequests"),
        ("github", "listPullRequests"),
        ("report_120", "report_120"),
        ("in fahrenheit", "forecast"),
        ("明天的天气", "tianqi"),
        ("cafe", "menu"),
    ],
)
def test_the_best_match_is_first(query, name):
    unit = {"properties": {"where": {"properties": {"unit": {"enum": ["celsius", "fahrenheit"]}}}}}
    gadgets = [
        tool("listPullRequests", "From GitHub."),
        Gadget(name="forecast", schema=unit, execute=lambda where: ""),
        tool("tianqi", "查询城市天气"),
        tool("menu", "What a café serves."),
    ]
    assert best_matches([*CROWD, *gadgets], query)[0].name == name


def test_the_name_is_refused_only_beside_a_deferred_gadget():
    own = gadget(page, name="FindGadgets")
    scripted(gadgets=[own])
    with pytest.raises(UsageError, match="Rename your own"):
        scripted(gadgets=[own, REFUND])


def test_gadgets_crowd_a_window_at_a_tenth():
    assert (crowds_window(CROWD, 200_000), crowds_window(CROWD, 1_000_000)) == (True, False)
    assert (crowds_window(CROWD, None), crowds_window([REFUND], None)) == (True, False)
