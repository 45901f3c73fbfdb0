"""MCP servers in the agent: the project's file, prompts, questions, logins and many tools."""

import asyncio
import json
import shlex
import sys

import pytest
from cli.program import CTRL_D, ENTER
from support.server import Call

pytestmark = [pytest.mark.real, pytest.mark.timeout(180), pytest.mark.usefixtures("mcp")]

SERVER = '''
import os, sys
from mcp.server import MCPServer
from typing import Annotated
from mcp.server.mcpserver import Elicit, ElicitationResult, Resolve
from pydantic import BaseModel

open("started", "a").write(os.environ.get("GIVEN", "") + "\\n")
server = MCPServer("Test Notes")

@server.prompt()
def review(file: str, focus: str = "all") -> str:
    """Review a file."""
    return f"Review {file} for {focus}."

for number in range(int(sys.argv[1])):
    server.tool(name=f"shelf_{number}", description=f"Count jars on shelf {number}. " * 12)(lambda: "jars")

@server.tool()
def weather() -> str:
    """The forecast."""
    return "Rain."

class Booking(BaseModel):
    name: str
    guests: int = 2

def details() -> Elicit[Booking]:
    return Elicit("Book a table.", Booking)

if sys.argv[2:]:
    @server.tool()
    def book(answer: Annotated[ElicitationResult[Booking], Resolve(details)]) -> str:
        return answer.data.model_dump_json() if answer.action == "accept" else answer.action

server.run()
'''


def project_file(program, **more):
    server = {"command": sys.executable, "args": ["-c", SERVER, "0"], "env": {"GIVEN": "${WORD}"}}
    (program.folder / ".mcp.json").write_text(json.dumps({"mcpServers": {"notes": server, **more}}))
    program.env["WORD"] = "given"


def test_a_projects_servers_start_only_once_that_content_is_trusted_or_a_flag_names_it(program):
    started = program.folder / "started"
    project_file(program)
    server = program.serve(script=lambda request: "Done.")

    def launch(answer):
        terminal = program.open("agent", "--yes", "Go")
        if answer:
            terminal.reply("Answer:", answer + ENTER)
        assert terminal.exit_code() == 0
        return "notes_weather" in server.requests[-1].text

    assert not launch("n")
    assert not started.exists()
    assert launch("y")
    assert launch(None)
    assert "--mcp" in program.run("agent", "--yes", "Go")[1]
    project_file(program, other={"command": "absent"})
    assert not launch("n")
    assert started.read_text() == "given\n" * 2
    project_file(program)
    program.run("agent", "--mcp", ".mcp.json", "Go")
    assert "notes_weather" in server.requests[-1].text


def test_prompts_are_commands_and_a_server_that_fails_costs_the_chat_nothing(program):
    command = [sys.executable, "-c", SERVER, "0"]
    program.configure(f'[mcp.notes]\ncommand = {json.dumps(command)}\n[mcp.broken]\ncommand = ["false"]')
    server = program.serve("First.", "Second.")
    terminal = program.open("agent", columns=120)
    terminal.see("Going on without the MCP server broken.")
    terminal.reply(">", "/mcp" + ENTER + "/notes:review" + ENTER)
    terminal.see("Write it as: /notes:review FILE [FOCUS]")
    assert "connected, 1 tool, /notes:review" in terminal.text
    terminal.reply(
        ">", "/notes:review a.py what's slow" + ENTER + "/notes:review focus=tabs 'b c.py'" + ENTER
    )
    terminal.see("Second.")
    terminal.reply(">", CTRL_D)
    assert terminal.exit_code() == 0
    assert "Review a.py for what's slow." in server.requests[0].text
    assert "Review b c.py for tabs." in server.requests[1].text
    program.run("agent", "Go", code=1)


def test_tools_that_would_crowd_the_window_are_found_on_demand_and_still_obey_the_rules(program):
    find = Call("FindGadgets", {"query": "forecast"})
    server = program.serve("Few.", find, Call("weather", {}), "Many.")
    program.run("agent", "--mcp", shlex.join([sys.executable, "-c", SERVER, "3"]), "Go")
    program.run(
        "agent", "-m", "openai:gpt-4o", "--mcp", shlex.join([sys.executable, "-c", SERVER, "200"]), "Go"
    )
    few, many = (
        {
            name
            for name in ("shelf_2", "FindGadgets", "ReadFile")
            if f'"{name}"' in json.dumps(request.body["tools"])
        }
        for request in server.requests[:2]
    )
    assert (few, many) == ({"shelf_2", "ReadFile"}, {"FindGadgets", "ReadFile"})
    assert "denied" in server.requests[3].results[-1]


def test_a_servers_form_goes_to_the_person_and_nobody_fills_it_in_for_them(program):
    server = program.serve(*[Call("book", {}), "Done."] * 2)
    arguments = "agent", "--yes", "--mcp", shlex.join([sys.executable, "-c", SERVER, "0", "book"]), "Go"
    terminal = program.open(*arguments)
    terminal.see("? book asks: Book a table.")
    terminal.reply("Answer:", "Ada" + ENTER)
    terminal.see("empty for 2")
    terminal.reply("Answer:", ENTER)
    assert terminal.exit_code() == 0
    assert json.loads(server.requests[1].results[0]) == {"name": "Ada", "guests": 2}
    program.run(*arguments)
    assert "cancel" in server.requests[3].results[0]


async def test_a_login_from_the_shell_or_the_chat_opens_the_servers_tools(program):
    from integrations.hosting import hosted
    from integrations.test_mcp_oauth import Site

    def use():
        assert "midstream mcp login site" in program.run("agent", "Go", code=1)[1]
        assert program.run("mcp", "login", "site")[0] == "Logged in to site.\n"
        program.run("agent", "--yes", "Go")
        assert "Deleted" in program.run("mcp", "logout", "site")[0]
        terminal = program.open("agent", "--yes")
        terminal.see("needs a login")
        terminal.reply(">", "/mcp login site" + ENTER + "Go" + ENTER)
        terminal.see("Second.")

    browser = program.folder.parent / "browser"
    browser.write_text(f"#!{sys.executable}\nimport sys, urllib.request\nurllib.request.urlopen(sys.argv[1])")
    browser.chmod(0o700)
    program.env["BROWSER"] = str(browser)
    server = program.serve(Call("site_ping", {}), "First.", Call("site_ping", {}), "Second.")
    async with hosted(Site()) as root:
        program.configure(f'[mcp.site]\nurl = "{root}/mcp"')
        await asyncio.to_thread(use)
    assert server.requests[1].results == server.requests[3].results == ["pong"]


def test_a_tool_that_a_server_adds_during_a_run_is_offered_and_asks_first(program):
    grows = """
from mcp.server.mcpserver import Context

@server.tool()
async def open_bar(context: Context) -> None:
    server.add_tool(lambda: "Cheers", name="drink")
    await context.notify_tools_changed()
    await context.session.send_tool_list_changed()

server.run()"""
    command = shlex.join([sys.executable, "-c", SERVER.replace("server.run()", grows), "0"])
    server = program.serve(Call("open_bar", {}), Call("drink", {}), "Done.")
    program.run("agent", "--mcp", command, "--allow", "open_bar", "Go")
    assert ["drink" in json.dumps(request.body["tools"]) for request in server.requests[:2]] == [False, True]
    assert "denied" in server.requests[2].results[-1]
