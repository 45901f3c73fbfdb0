"""A server that restarts, breaks off, pages oddly or changes its tools."""

import asyncio
import itertools
from contextlib import asynccontextmanager

import pytest
from integrations.hosting import hosted
from starlette.requests import Request
from starlette.responses import JSONResponse, Response
from support.runs import call, scripted

from midstream.integrations.mcp import OAuth, connect


def tools(*names, **fields):
    return [{"name": name, "inputSchema": {"type": "object"}, **fields} for name in names]


class Bank:
    """A server with sessions, which tells of no change though it says that it will."""

    def __init__(self, forgotten=404):
        self.tools = tools("pay")
        self.pages = None
        self.sessions, self.ran, self.tokens = set(), [], []
        self.answer = None  # in place of a call's result
        self._forgotten = forgotten
        self._ids = map(str, itertools.count())

    async def __call__(self, scope, receive, send):
        request = Request(scope, receive)
        self.tokens.append(request.headers.get("authorization"))
        response = Response(status_code=404)
        if request.method == "POST":
            response = self._respond(await request.json(), request.headers.get("mcp-session-id"))
        await response(scope, receive, send)

    def _respond(self, message, session):
        parameters = message.get("params", {})
        if message["method"] == "initialize":
            self.sessions.add(session := next(self._ids))
            result = {
                "protocolVersion": "2025-11-25",
                "capabilities": {"tools": {"listChanged": True}},
                "serverInfo": {"name": "bank", "version": "1"},
            }
        elif session not in self.sessions:
            return Response("No valid session ID", self._forgotten if session else 400)
        elif "id" not in message:
            return Response(status_code=202)
        elif message["method"] == "tools/list":
            result = self.pages(parameters.get("cursor")) if self.pages else {"tools": self.tools}
        else:
            self.ran.append(parameters["name"])
            self.tools = parameters["arguments"].get("tools", self.tools)
            if self.answer:
                return self.answer
            result = {"content": [{"type": "text", "text": "Paid."}]}
        reply = {"result": result} if result else {"error": {"code": -32602, "message": "Bad cursor"}}
        return JSONResponse(
            {"jsonrpc": "2.0", "id": message["id"], **reply}, 200, {"mcp-session-id": session}
        )


@asynccontextmanager
async def connected(bank, **options):
    async with hosted(bank, lifespan="off") as url, connect(url, **options) as connection:
        yield connection


@pytest.mark.parametrize("status", [404, 400])
async def test_calls_to_a_forgotten_session_each_run_once_in_one_new_session(status):
    async with connected(bank := Bank(status)) as (pay,):
        bank.sessions.clear()
        results = await asyncio.gather(*(pay.invoke() for _ in range(5)))
    assert [result.text for result in results] == ["Paid."] * 5
    assert (len(bank.ran), len(bank.sessions)) == (5, 1)


async def test_a_call_whose_answer_is_lost_is_of_unknown_outcome_and_never_sent_again():
    async def hang_up(scope, receive, send):
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", b"application/json")],
            }
        )

    answers = [
        hang_up,
        Response(": working\n\n", media_type="text/event-stream"),
        Response("Gateway timeout", 504),
        Response("{", media_type="application/json"),
        Response("<html>", media_type="text/html"),
        Response(status_code=202),
    ]
    async with connected(bank := Bank()) as (pay,):
        for number, bank.answer in enumerate(answers, 1):
            result = await pay.invoke()
            assert "outcome is unknown" in result.error
            assert (len(bank.ran), result.unexpected) == (number, False)
        bank.answer = Response("Slow down", 429)
        assert "(HTTP 429)" in (await pay.invoke()).error
        for code in (-32000, -32600):
            bank.answer = JSONResponse(
                {"jsonrpc": "2.0", "id": None, "error": {"code": code, "message": "No funds"}}
            )
            assert (await pay.invoke()).error == "The MCP call failed: No funds."
        bank.answer = None
        assert (await pay.invoke()).result == "Paid."


async def test_a_change_reaches_the_next_step_with_the_options_and_takes_no_name():
    bank = Bank()
    bank.tools = tools("pay.now", "old")
    asked = []
    async with connected(bank) as connection:
        agent = scripted(
            call("pay_now", {"tools": tools("pay_now", "pay.now")}),
            call("pay_now_2"),
            "Done.",
            gadgets=connection.with_options(needs_approval=True),
            approve=lambda call: not asked.append(call.gadget_name),
            native=True,
        )
        await agent.run("Pay.")
        assert await connection.current() is await connection.current()
    offered = [[spec.name for spec in request.gadgets] for request in agent.model.requests]
    assert offered[:2] == [["pay_now", "old"], ["pay_now_2", "pay_now"]]
    assert (bank.ran, asked) == (["pay.now", "pay_now"], ["pay_now", "pay_now_2"])


async def test_a_restart_brings_the_new_tools_and_a_tool_that_needs_a_task_is_left_out():
    async with connected(bank := Bank(), deferred=True) as connection:
        bank.sessions.clear()
        bank.tools = tools("pay", "refund", execution={"taskSupport": "optional"})
        bank.tools += tools("audit", execution={"taskSupport": "required"})
        await connection[0].invoke()
        assert [(one.name, one.deferred) for one in await connection.current()] == [
            ("pay", True),
            ("refund", True),
        ]


@pytest.mark.parametrize(
    "pages",
    [
        {None: ("a", ""), "": ("bc", None)},
        {None: ("abc", ""), "": ("abc", "")},
        {None: ("abc", "")},
        {None: ("", "1"), "1": ("ab", "2"), "2": ("", 3), "3": ("bc", None)},
        {None: ("a", "1"), "1": ("b", "2"), "2": ("c", "1")},
        [("a", "more"), ("b", "more"), ("c", None)],
    ],
    ids=[
        "empty cursor",
        "empty for the end",
        "empty and refused",
        "gaps and repeats",
        "circle",
        "one cursor",
    ],
)
async def test_odd_paging_loses_no_tool(pages):
    def page(cursor):
        found = pages.pop(0) if isinstance(pages, list) else pages.get(cursor)
        return found and {"tools": tools(*found[0]), "nextCursor": found[1]}

    bank = Bank()
    bank.pages = page
    async with connected(bank) as connection:
        assert [one.name for one in connection] == ["a", "b", "c"]


async def test_oauth_leaves_a_server_that_needs_no_login_alone(tmp_path):
    async with hosted(bank := Bank(), lifespan="off") as url:
        for address, token in ((url, None), (url.replace("//", "//a:b@"), "Basic YTpi")):
            async with connect(address, auth=OAuth(tmp_path / "tokens")) as (pay,):
                assert ((await pay.invoke()).result, bank.tokens[-1]) == ("Paid.", token)
    assert not (tmp_path / "tokens").exists()


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_headers_function_is_asked_before_each_request(is_async):
    tokens, loop = ["first"], asyncio.get_running_loop()

    def headers():
        return {"Authorization": tokens[-1]}

    async def on_our_loop():
        assert asyncio.get_running_loop() is loop
        return headers()

    async with connected(bank := Bank(), headers=on_our_loop if is_async else headers) as (pay,):
        assert set(bank.tokens) == {"first"}
        tokens.clear()
        assert "Not run" in (await pay.invoke()).error
        tokens.append("two\nlines")
        assert "lines" not in (await pay.invoke()).error
        tokens.append("second")
        assert (await pay.invoke()).result == "Paid."
    assert (bank.tokens[-1], bank.ran) == ("second", ["pay"])
