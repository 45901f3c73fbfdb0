"""A user's own gadgets, the `gadget` commands, and MCP."""

import json
import shlex
import signal
import subprocess
import sys

import pytest
from cli.program import ENTER, EXECUTABLE, MCP_SERVER, PATIENCE, eventually, is_running
from support.server import Call

TOOLS = '''
from midstream import gadget
from midstream.gadgets import WriteFile

print("loading")

@gadget
def repeat(text: str, times: int = 2) -> str:
    """Say it again.

    Args:
        text: What to say.
    """
    print("running")
    return text * times
'''


@pytest.mark.real
def test_a_users_gadget_can_be_listed_described_and_run(program):
    (program.folder / "tools.py").write_text(TOOLS)
    listing, _ = program.run("gadget", "list", "-g", "tools.py")
    assert [line.split()[0] for line in listing.splitlines()][-2:] == ["StopCommand", "repeat"]
    description, _ = program.run("gadget", "info", "repeat", "-g", "tools.py:repeat")
    assert "What to say." in description
    assert "integer = 2" in description
    assert (
        program.run("gadget", "run", "repeat", "text=07", '{"times": 3}', "-g", "tools.py")[0] == "070707\n"
    )
    assert "times" in program.run("gadget", "run", "repeat", "text=a", "times=x", "-g", "tools.py", code=1)[1]


@pytest.mark.real
def test_the_configs_gadgets_never_come_from_the_working_directory(program):
    program.configure('gadgets = ["tools.py"]')
    (program.config.parent / "tools.py").write_text(TOOLS)
    (program.folder / "tools.py").write_text("raise SystemExit('the wrong file')")
    write = Call("WriteFile", {"file_path": "a", "content": ""})
    server = program.serve([Call("repeat", {"text": "ab"}), write], "Done.")
    output, errors = program.run("agent", "Go")
    assert output == "Done.\n"
    assert "running" in errors
    assert server.requests[1].results[0] == "abab"
    assert not (program.folder / "a").exists()
    assert "No module named 'tools'" in program.run("gadget", "list", "-g", "tools", code=2)[1]


@pytest.mark.real
def test_a_gadget_file_that_fails_is_named_with_its_line(program):
    (program.folder / "tools.py").write_text("\n1 / 0\n")
    _, errors = program.run("gadget", "list", "-g", "tools.py", code=2)
    assert (
        errors
        == "midstream: Cannot load gadgets from tools.py, line 2: ZeroDivisionError: division by zero\n"
    )


@pytest.mark.real
def test_ctrl_c_does_not_wait_for_a_gadget_that_blocks(program):
    source = "import time\ndef wait() -> None:\n    open('started', 'w').close()\n    time.sleep(600)"
    (program.folder / "tools.py").write_text(source)
    program.serve(Call("wait", {}))
    process = program.start("agent", "-g", "tools.py:wait", "Go")
    eventually((program.folder / "started").exists)
    process.send_signal(signal.SIGINT)
    assert process.wait(PATIENCE) == 130


@pytest.mark.real
def test_mcp_tools_from_the_config_and_a_flag_ask_first(program, mcp):
    command = [sys.executable, "-c", MCP_SERVER]
    program.configure(f'[mcp.own]\ncommand = {json.dumps(command)}\nenv = {{ GIVEN = "given" }}')
    calls = [Call("own_where", {"note": "first"}), Call("where", {"note": "second"}), Call("ReadFile_2", {})]
    server = program.serve(calls, "Done.")
    terminal = program.open("agent", "--mcp", shlex.join(command), "Go")
    for request, answer in [('note: "first"', "y"), ('note: "second"', "y"), ("? ReadFile_2", "n")]:
        terminal.see(request)
        terminal.reply("Allow?", answer + ENTER)
    assert terminal.exit_code() == 0
    configured, flagged, denied = (result.split() for result in server.requests[1].results)
    assert configured[1:] == [str(program.config.parent), "given"]
    assert flagged[1:] == [str(program.folder), "None"]
    assert "denied" in denied
    assert not is_running(int(configured[0]))
    assert not is_running(int(flagged[0]))


@pytest.mark.real
async def test_mcp_serve_offers_the_folders_files_and_no_commands(program, mcp):
    (program.folder.parent / "outside.txt").write_text("private")
    for name in (".env", "a.log"):
        (program.folder / name).write_text("KEY=hunter2")
    server = mcp.StdioServerParameters(
        command=EXECUTABLE, args=["mcp", "serve", "--deny", "*.log"], cwd=program.folder, env=program.env
    )
    async with mcp.Client(server) as client:
        names = [tool.name for tool in (await client.list_tools()).tools]
        await client.call_tool("WriteFile", {"file_path": "a.txt", "content": "text"})
        secret = await client.call_tool("ReadFile", {"file_path": ".env"})
        denied = await client.call_tool("ReadFile", {"file_path": "a.log"})
        outside = await client.call_tool("ReadFile", {"file_path": "../outside.txt"})
    assert names == ["ListDirectory", "SearchFiles", "ReadFile", "WriteFile", "EditFile"]
    assert (program.folder / "a.txt").read_text() == "text"
    assert [result.is_error for result in (outside, secret, denied)] == [True] * 3
    assert "outside the working directory" in outside.content[0].text


@pytest.mark.real
def test_mcp_serve_runs_commands_with_its_flag_and_a_signal_ends_both(program, mcp):
    argv, started = program.sleeper()
    process = program.start("mcp", "serve", "--allow-commands", stdin=subprocess.PIPE)
    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "t", "version": "1"}}

    def send(**message):
        process.stdin.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")
        process.stdin.flush()

    send(id=1, method="initialize", params=hello)
    assert json.loads(process.stdout.readline())["id"] == 1
    send(method="notifications/initialized")
    send(id=2, method="tools/call", params={"name": "RunCommand", "arguments": {"argv": argv}})
    pid = started()
    process.terminate()
    assert process.wait(PATIENCE) == 143
    assert not is_running(pid)


@pytest.mark.real
def test_a_search_is_shown_with_its_sources(program):
    def event(kind, **fields):
        return f"data: {json.dumps({'type': f'response.{kind}', **fields})}\n\n".encode()

    search = {"type": "web_search_call", "id": "ws_1", "action": {"type": "search", "query": "tides"}}
    source = {"type": "url_citation", "url": "https://example.org/tides", "title": "The\nTides\x1b[2J"}
    cited = event("output_text.annotation.added", annotation=source)
    reply = [event("output_item.done", item=search, output_index=9), "Twice a day.", cited, cited]
    server = program.serve(reply, reply, "Unsearched.")
    arguments = ("agent", "-m", "openai-responses:gpt-4o", "-g", "WebSearch", "When?")
    terminal = program.open(*arguments)
    assert terminal.exit_code() == 0
    assert "✓ web_search search query=tides  by the provider" in terminal.text
    assert "Twice a day.\n\nSources:\n[1] The Tides\\x1b[2J https://example.org/tides\n\n" in terminal.text
    assert "web_search" in server.requests[0].text

    events = [json.loads(line) for line in program.run(*arguments, "--json")[0].splitlines()]
    assert {"hosted_call", "citation"} <= {event["type"] for event in events}
    assert events[-1]["result"]["citations"][0]["url"] == source["url"]
    program.run(*arguments, "--deny", "WebSearch")
    assert "web_search" not in json.dumps(server.requests[2].body["tools"])


LOGGING = """
import logging, pathlib, time

def load() -> None:
    def report(sentence, stage, done, total, finished=False):
        facts = {"stage": stage, "done": done, "total": total, "finished": finished}
        logging.getLogger("midstream.progress").info(sentence, extra=facts)

    report("Downloading: 1 of 4 MB.", "Downloading", 1, 4)
    report("Downloading: 2 of 4 MB.", "Downloading", 2, 4)
    while not pathlib.Path("go").exists():
        time.sleep(0.01)
    report("Loading the model.", "Loading", 0, None)
    report("Loaded the model.", "Loading", 1, None, finished=True)
    try:
        1 / 0
    except ZeroDivisionError:
        logging.getLogger("midstream.models").warning("The prompt\\nwas cut.", exc_info=True)
        logging.getLogger("midstream.gadget").exception("It failed.")
"""


@pytest.mark.real
def test_progress_is_a_bar_on_a_terminal_and_a_line_now_and_then_in_a_pipe(program):
    (program.folder / "tools.py").write_text(LOGGING)
    program.serve(*[Call("load", {}), "Done."] * 2)
    terminal = program.open("agent", "-g", "tools.py:load", "Go")
    terminal.see("██████░░░░░░ Downloading: 2 of 4 MB.")
    (program.folder / "go").touch()
    assert terminal.exit_code() == 0
    assert "Downloading" not in terminal.text
    assert "The prompt was cut." in terminal.text

    _, errors = program.run("agent", "--json", "-g", "tools.py:load", "Go")
    lines = ["Downloading: 1 of 4 MB.", "Loading the model.", "The prompt was cut."]
    assert errors.splitlines() == [f"midstream: {line}" for line in lines]


@pytest.mark.real
def test_verbose_shows_a_gadgets_traceback(program):
    (program.folder / "tools.py").write_text(LOGGING)
    (program.folder / "go").touch()
    program.serve(Call("load", {}), "Done.")
    _, errors = program.start("agent", "-v", "-g", "tools.py:load", "Go").communicate(timeout=PATIENCE)
    assert errors.count(b"Traceback") == 1
    assert b"It failed.\nTraceback" in errors
