"""Gadgets served to the official MCP client."""

import asyncio
import os
import subprocess
import sys
from contextlib import asynccontextmanager
from pathlib import Path

import httpx2
import pytest
from integrations.hosting import hosted
from mcp import Client, MCPError, StdioServerParameters
from starlette.applications import Starlette
from support.runs import call, scripted, told
from support.server import Call, Server

from midstream import GadgetContext, gadget
from midstream.gadgets import AskUser, Workspace
from midstream.integrations.mcp import Caller, connect, http_app

EXAMPLE = Path(__file__).parents[2] / "examples" / "mcp_tools.py"
NOISY_SERVER = """
import asyncio
from midstream.gadgets import ReadFile
from midstream.integrations.mcp import serve_stdio

def shout(text: str) -> str:
    print("stray output", flush=True)
    return text.upper()

asyncio.run(serve_stdio([ReadFile, shout], name="noisy"))
"""


@pytest.fixture(params=["auto", "legacy"])
def served(request):
    @asynccontextmanager
    async def serve(*gadgets, **options):
        async with hosted(http_app(gadgets, **options)) as root:  # noqa: SIM117
            async with Client(f"{root}/mcp", mode=request.param) as client:
                yield client

    return serve


def outcome(result):
    return result.is_error, result.content[0].text


async def test_listing_results_progress_and_errors(served, caplog):
    def divide(a: int, b: int, context: GadgetContext) -> dict:
        """Divide two numbers."""
        context.progress("dividing")
        return {context.deps: a / b}

    reports = []

    async def report(progress, total, message):
        reports.append(message)

    async with served(divide, deps="quotient") as client:
        (tool,) = (await client.list_tools()).tools
        assert (tool.description, tool.input_schema["required"]) == ("Divide two numbers.", ["a", "b"])
        result = await client.call_tool("divide", {"a": 1, "b": 2}, progress_callback=report)
        assert (outcome(result), reports) == ((False, '{"quotient":0.5}'), ["dividing"])
        result = await client.call_tool("divide", {"a": 1, "b": 0})
        assert outcome(result) == (True, "Something went wrong. The server's log has the cause.")
        assert "ZeroDivisionError" in caplog.text
        assert "Invalid parameters" in outcome(await client.call_tool("divide"))[1]
        with pytest.raises(MCPError, match="There are: divide"):
            await client.call_tool("multiply")


async def test_a_call_that_needs_a_person_never_runs(served):
    paid = []

    def pay(amount: int) -> None:
        paid.append(amount)

    always = gadget(pay, name="always", needs_approval=True)
    large = gadget(pay, name="large", needs_approval=lambda parameters: parameters["amount"] > 10)
    async with served(always, large, AskUser) as client:
        for name, arguments in (
            ("always", {"amount": 1}),
            ("large", {"amount": "11"}),
            ("AskUser", {"question": "?"}),
        ):
            failed, text = outcome(await client.call_tool(name, arguments))
            assert failed
            assert "needs a person" in text
        assert not (await client.call_tool("large", {"amount": 2})).is_error
    assert paid == [2]


async def test_a_cancelled_call_cleans_up_before_an_exclusive_one_starts(served):
    started, log = asyncio.Event(), []

    async def wait() -> None:
        try:
            started.set()
            await asyncio.Future()
        finally:
            await asyncio.sleep(0.01)
            log.append("cleaned up")

    @gadget(exclusive=True)
    async def alone() -> None:
        log.append("alone")

    async with served(wait, alone) as client:
        waiting = asyncio.create_task(client.call_tool("wait"))
        await started.wait()
        queued = asyncio.create_task(client.call_tool("alone"))
        await client.list_tools()
        waiting.cancel()
        await queued
    assert log == ["cleaned up", "alone"]


async def test_the_app_mounts_in_another():
    app = http_app([AskUser])
    site = Starlette(lifespan=app.router.lifespan_context)
    site.mount("/tools", app)
    async with hosted(site) as root, Client(f"{root}/tools/mcp") as client:
        assert [tool.name for tool in (await client.list_tools()).tools] == ["AskUser"]


@pytest.mark.parametrize(
    ("options", "headers", "status"),
    [
        ({}, {}, 200),
        ({}, {"X-Forwarded-For": "127.0.0.1"}, 403),
        ({}, {"Origin": "https://site.example"}, 403),
        ({"hosts": ["tools.example"]}, {"Host": "tools.example"}, 403),
        ({"authenticate": "anyone"}, {"Host": "tools.example", "Via": "1.1 proxy"}, 200),
        ({"authenticate": "anyone", "hosts": ["tools.example"]}, {"Host": "tools.example"}, 200),
        ({"authenticate": "anyone", "hosts": ["tools.example"]}, {}, 421),
        ({"authenticate": lambda scope: None}, {}, 401),
    ],
)
async def test_who_is_answered(options, headers, status):
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": {"name": "a", "version": "1"}}
    message = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": hello}
    app = http_app([], **options)
    async with (
        app.router.lifespan_context(app),
        httpx2.AsyncClient(transport=httpx2.ASGITransport(app), headers=headers) as http,
    ):
        assert (await http.post("http://localhost/mcp", json=message)).status_code == status


async def test_each_caller_has_their_own_deps_and_tools():
    def authenticate(scope):
        name = dict(scope["headers"])[b"x-user"].decode()
        return Caller(name, deps=name)

    def whoami(context: GadgetContext) -> str:
        return context.deps

    refund = gadget(whoami, name="refund", enabled=lambda name: name == "ada")
    async with hosted(http_app([whoami, refund], authenticate=authenticate)) as root:
        for name, count in (("ada", 2), ("bob", 1)):
            async with connect(f"{root}/mcp", headers={"X-User": name}) as tools:
                assert (len(tools), (await tools[0].invoke()).result) == (count, name)


async def test_no_exception_around_a_gadget_reaches_the_client(served, caplog):
    def leak(*_):
        raise MCPError(1, "db://shop:made-up@db")

    def guarded() -> None: ...

    async with served(gadget(guarded, needs_approval=leak)) as client:
        assert "log has the cause" in outcome(await client.call_tool("guarded"))[1]
    async with served(gadget(guarded, enabled=leak)) as client:
        with pytest.raises(MCPError, match="log has the cause"):
            await client.list_tools()
    assert "made-up" in caplog.text


async def test_a_served_agents_model_reads_no_exception_to_repeat(served):
    def orders() -> str:
        raise ConnectionError("db://shop:made-up@db")

    clerk = scripted(call("orders"), "Sorry.", gadgets=[orders])
    async with served(clerk.as_gadget(name="clerk")) as client:
        assert outcome(await client.call_tool("clerk", {"task": "List the orders."})) == (False, "Sorry.")
    assert "log has the cause" in told(clerk)
    assert "made-up" not in told(clerk)


async def test_a_workspace_keeps_its_secrets_and_lets_a_client_replace_only_what_it_has_read(tmp_path):
    (tmp_path / ".env").write_text("TOKEN=made-up")
    (tmp_path / "a.txt").write_text("Old.")
    write = {"file_path": "a.txt", "content": "New."}
    app = http_app(Workspace(tmp_path), authenticate=lambda scope: Caller(scope["query_string"].decode()))
    async with hosted(app) as root, Client(f"{root}/mcp?ada") as ada, Client(f"{root}/mcp?bob") as bob:
        assert "needs a person" in outcome(await ada.call_tool("ReadFile", {"file_path": ".env"}))[1]
        assert (await ada.call_tool("WriteFile", write)).is_error
        await ada.call_tool("ReadFile", {"file_path": "a.txt"})
        assert (await bob.call_tool("WriteFile", write)).is_error
        assert not (await ada.call_tool("WriteFile", write)).is_error
    assert (tmp_path / "a.txt").read_text().strip() == "New."


async def test_a_background_command_outlasts_its_call(served, tmp_path):
    async with served(*Workspace(tmp_path)) as client:
        argv = ["sh", "-c", "until [ -e go ]; do sleep 0.01; done; echo went"]
        started = outcome(await client.call_tool("RunCommand", {"argv": argv, "background": True}))
        assert "call_1" in started[1]
        (tmp_path / "go").touch()
        assert "went" in outcome(await client.call_tool("ReadCommand", {"id": "call_1", "until": "went"}))[1]


async def test_a_long_result_of_a_deferred_gadget_is_served_whole(served):
    async with served(gadget(lambda: "line\n" * 100_000, name="dump", deferred=True)) as client:
        assert outcome(await client.call_tool("dump")) == (False, "line\n" * 100_000)


@pytest.mark.real
async def test_over_stdio_what_a_gadget_prints_does_no_harm(tmp_path):
    (tmp_path / "a.txt").write_text("Hello.")
    command = StdioServerParameters(command=sys.executable, args=["-c", NOISY_SERVER], cwd=tmp_path)
    async with Client(command) as client:
        assert client.server_info.name == "noisy"
        assert outcome(await client.call_tool("shout", {"text": "hi"})) == (False, "HI")
        assert "Hello." in outcome(await client.call_tool("ReadFile", {"file_path": "a.txt"}))[1]


@pytest.mark.real
def test_the_example():
    with Server([Call("text_count_words", {"text": "one two three"}), "Three words."]) as server:
        env = {**os.environ, **server.env, "MIDSTREAM_MODEL": "haiku"}
        printed = subprocess.check_output([sys.executable, EXAMPLE], env=env, text=True)
    assert server.requests[1].results == ["3"]
    assert "Three words." in printed
