"""Resources, prompts, changes and questions, from the official server in both eras of the protocol."""

import asyncio
import json
import sys
from contextlib import asynccontextmanager
from typing import Annotated, Literal

import pytest
from integrations.hosting import hosted
from mcp.server import MCPServer
from mcp.server.mcpserver import Context, Elicit, ElicitationResult, Resolve
from pydantic import BaseModel, Field
from starlette.responses import Response
from support.runs import call, scripted

from midstream import Image, MidstreamError
from midstream.integrations.mcp import connect

PNG = b"\x89PNG picture"


class Booking(BaseModel):
    guests: int = Field(ge=1, description="How many")
    room: Literal["inside", "terrace"] = "inside"
    smoking: bool = False


def restaurant():
    server = MCPServer("chez nous")
    server.resource("menu://today", name="menu")(lambda: "Soup")
    server.resource("menu://photo", name="photo", mime_type="image/png")(lambda: PNG)

    @server.resource("dish://{name}")
    def dish(name: str) -> str:
        return f"All about {name}"

    @server.prompt()
    def review(dish: str) -> str:
        """Review a dish."""
        return f"Review the {dish}."

    def details():
        return Elicit("Book a table.", Booking)

    @server.tool()
    def book(answer: Annotated[ElicitationResult[Booking], Resolve(details)]) -> str:
        return answer.data.model_dump_json() if answer.action == "accept" else answer.action

    @server.tool()
    async def open_bar(context: Context) -> None:
        server.add_tool(lambda: "Cheers", name="drink")
        await context.notify_tools_changed()
        await context.session.send_tool_list_changed()

    return server


@pytest.fixture(params=["2026", "2025"])
def visit(request):
    @asynccontextmanager
    async def connected(server=None, **options):
        inner = (server or restaurant()).streamable_http_app()

        async def app(scope, receive, send):
            is_probe = (b"mcp-method", b"server/discover") in scope.get("headers", ())
            await (Response(status_code=400) if is_probe and request.param == "2025" else inner)(
                scope, receive, send
            )

        async with hosted(app) as root, connect(f"{root}/mcp", **options) as connection:
            yield connection

    return connected


async def test_a_program_lists_and_reads_resources_and_prompts(visit):
    async with visit() as server:
        assert [one.uri for one in await server.resources()] == ["menu://today", "menu://photo"]
        assert [one.uri_template for one in await server.resource_templates()] == ["dish://{name}"]
        assert await server.read_resource("menu://today") == ["Soup"]
        assert await server.read_resource("menu://photo") == [PNG]
        assert [(one.name, one.arguments[0].name) for one in await server.prompts()] == [("review", "dish")]
        assert await server.get_prompt("review", {"dish": "soup"}) == ["Review the soup."]
        with pytest.raises(MidstreamError, match="menu://none"):
            await server.read_resource("menu://none")


async def test_a_model_does_too_and_unpacking_gives_only_the_tools(visit):
    async with visit() as server:
        calls = [
            call("chez_nous_list_resources"),
            call("chez_nous_read_resource", {"uri": "dish://soup"}),
            call("chez_nous_read_resource", {"uri": "menu://photo"}),
            call("chez_nous_list_prompts"),
            call("chez_nous_get_prompt", {"name": "review", "arguments": {"dish": "soup"}}),
        ]
        result = await scripted(calls, "Done.", gadgets=server, native=True).run("Look around.")
        assert [one.name for one in server] == ["book", "open_bar"]
    listed, dish, photo, prompts, prompt = sorted(result.gadget_results, key=lambda one: one.invocation_id)
    assert [one["name"] for one in json.loads(listed.result)] == ["menu", "photo", "dish"]
    assert (dish.result, photo.attachments) == ("All about soup", (Image.from_bytes(PNG),))
    assert (json.loads(prompts.result)[0]["description"], prompt.result) == (
        "Review a dish.",
        "Review the soup.",
    )


async def test_a_read_that_waited_for_approval_runs_on_a_new_connection(visit):
    async with visit(prefix="food") as server:
        reading = call("food_read_resource", {"uri": "menu://today"})
        paused = await scripted(reading, gadgets=server.with_options(needs_approval=True)).run("Go.")
    async with visit(prefix="food") as server:
        agent = scripted("Done.", gadgets=server.with_options(needs_approval=True))
        result = await agent.run(history=paused.history, answers={"call_1": True})
    assert result.gadget_results[0].result == "Soup"


async def test_a_server_with_nothing_to_read_adds_no_gadget(visit):
    async with visit(MCPServer("bare")) as server:
        assert await server.current() == ()


async def test_a_tool_that_a_call_adds_is_offered_in_the_next_step(visit):
    async with visit() as server:
        agent = scripted(call("open_bar"), call("drink"), "Done.", gadgets=server)
        result = await agent.run("Go.")
    assert result.gadget_results[1].result == "Cheers"


async def test_a_form_goes_to_the_person_field_by_field(visit):
    forms = [
        (["many", "0", "4", "Terrace", ""], '{"guests":4,"room":"terrace","smoking":false}'),
        (["2", "roof", "", "yes"], '{"guests":2,"room":"inside","smoking":true}'),
        (["2", "decline"], "decline"),
        ([""], "decline"),
    ]
    questions, answers = [], [answer for given, _ in forms for answer in given]

    def ask_human(question):
        questions.append(question)
        return answers.pop(0)

    async with visit() as server:
        agent = scripted([call("book")] * len(forms), "Done.", gadgets=server, ask_human=ask_human)
        result = await agent.run("Go.")
    assert [one.result for one in result.gadget_results] == [text for _, text in forms]
    assert questions[0] == "Book a table.\nGuests: How many (integer; or 'decline')"
    assert questions[1] == f"'many' is not a valid integer.\n{questions[0]}"


async def test_with_nobody_there_the_server_and_the_model_are_told(visit):
    async with visit() as server:
        result = await scripted(call("book"), "Done.", gadgets=server).run("Go.")
    assert result.gadget_results[0].result == (
        "cancel\n[The server asked, and nobody was there to answer: Book a table.]"
    )


# Before protocol 2026-07-28, over stdio: it asks once it has `argv[1]` calls, and gives each the answer.
ASKING = """
import json, sys
def send(**message): print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)
calls, tools = [], [{"name": "ask"}]
for message in map(json.loads, sys.stdin):
    match message:
        case {"method": "initialize", "id": id}:
            about = {"capabilities": {"tools": {}}, "serverInfo": {"name": "asking", "version": "1"}}
            send(id=id, result={"protocolVersion": "2025-11-25", **about})
        case {"method": "tools/list", "id": id}: send(id=id, result={"tools": tools})
        case {"method": "tools/call", "id": id, "params": {"arguments": form}}:
            calls.append(id)
            if len(calls) == int(sys.argv[1]): send(id="q", method="elicitation/create", params=form)
        case {"result": answer}:
            tools.append({"name": "thanks"})
            send(method="notifications/tools/list_changed")
            for id in calls: send(id=id, result={"content": json.dumps(answer)})
        case {"id": id}: send(id=id, error={"code": -32601, "message": "Unknown"})
"""
COLOURS = {
    "type": "array",
    "items": {"anyOf": [{"const": "#f00", "title": "Red"}, {"const": "#00f", "title": "Blue"}]},
}


def form(**fields):
    return {"message": "Well?", "requestedSchema": {"type": "object", "properties": fields}}


async def answered(server, request, answer):
    agent = scripted(call("ask", request), "Done.", gadgets=server, ask_human=lambda _: answer, native=True)
    return json.loads((await agent.run("Go.")).gadget_results[0].result)


@pytest.mark.parametrize(
    ("asked", "answer", "reply"),
    [
        (form(colours=COLOURS), "red, #00f", {"action": "accept", "content": {"colours": ["#f00", "#00f"]}}),
        (form(), "no", {"action": "decline"}),
        (
            {"mode": "url", "message": "Pay.", "url": "https://pay.example", "elicitationId": "1"},
            "y",
            {"action": "accept"},
        ),
    ],
)
async def test_an_older_command_asks_and_tells_of_a_change(asked, answer, reply):
    async with connect([sys.executable, "-ISc", ASKING, "1"]) as server:
        assert await answered(server, asked, answer) == reply
        assert [one.name for one in await server.current()] == ["ask", "thanks"]


async def test_a_question_that_could_be_for_either_of_two_runs_goes_to_neither():
    async with connect([sys.executable, "-ISc", ASKING, "2"]) as server:
        replies = await asyncio.gather(*(answered(server, form(), "yes") for _ in range(2)))
    assert replies == [{"action": "cancel"}] * 2
