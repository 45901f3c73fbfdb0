"""A gadget that joins a conversation leaves the start of its requests as it was."""

import pytest
from support.rules import strict
from support.server import Call, HttpError, Server, Thinking, block

from midstream import Agent, Midstream, gadget


@gadget(deferred=True)
async def refund(order: int) -> str:
    """Pay a customer back."""
    return "Paid."


async def requests_of(model, protocol="native", refuses=lambda request: False):
    write = Call if protocol == "native" else block
    script = strict(
        [
            [Thinking("Look for it."), write("FindGadgets", {"query": "refund"})],
            [Thinking("Use it."), write("refund", {"order": 7})],
            "Done.",
        ]
    )
    refusal = HttpError(400, "Input tag 'tool_addition' does not match any of the expected tags")
    with Server(lambda request: refusal if refuses(request) else script(request)) as server:
        client = Midstream(base_url=server.url, headers={"anthropic-beta": "mine"})
        result = await Agent(model, client=client, protocol=protocol, gadgets=[refund]).run("Go")
    assert (result.gadget_results[1].text, script.refusals) == ("Paid.", [])
    return server.requests


def start(request):
    tools = [tool for tool in request.body.get("tools", ()) if not tool.get("defer_loading")]
    return tools, request.body.get("system"), request.body.get("instructions")


@pytest.mark.parametrize(
    ("model", "protocol"), [("sonnet", "native"), ("gpt5", "native"), ("sonnet", "blocks")]
)
async def test_it_is_declared_after_the_result_that_found_it(model, protocol):
    first, second, third = await requests_of(model, protocol)
    assert start(first) == start(second) == start(third)
    assert third.turns[: len(second.turns)] == second.turns
    assert ["Pay a customer back." in request.text for request in (first, third)] == [False, True]
    assert "Look for it." in third.text
    assert third.headers["anthropic-beta"].startswith("mine")


async def test_a_server_that_refuses_that_gets_it_as_any_other_tool():
    requests = await requests_of("sonnet", refuses=lambda request: "tool_addition" in request.text)
    assert (len(requests), [tool["name"] for tool in start(requests[-1])[0]]) == (
        4,
        ["FindGadgets", "refund"],
    )
