import asyncio
import os
import socket
import subprocess
import sys
import time

import pytest

from midstream import Agent, GadgetError
from midstream.gadgets import AskUser
from midstream.testing import ScriptedModel

SERVER = """
import socket
server = socket.create_server(("127.0.0.1", 0))
open("port", "w").write(str(server.getsockname()[1]))
print("listening", end="")
while True:
    client = server.accept()[0]
    print("served")
    client.sendall(b"hello")
    client.close()
"""
CLIENT = "import socket; print(socket.create_connection(('127.0.0.1', int(open('port').read()))).recv(9))"
HOLDER = ["sh", "-c", "exec 3>alive; setsid sleep 60 & touch up; echo up; wait"]


def call(name, call_id="", **parameters):
    return [ScriptedModel.call(name, parameters, id=call_id)]


def start(argv):
    return call("RunCommand", "job", argv=argv, background=True)


def run(gadgets, *replies):
    return Agent(ScriptedModel([*replies, "Done."], protocol="native"), gadgets=gadgets).run("Go.")


@pytest.fixture(params=["workspace", "confined"])
def either(request):
    return request.getfixturevalue(request.param)


async def test_a_server_is_started_awaited_called_read_and_stopped(either):
    result = await run(
        either,
        start([sys.executable, "-S", "-c", SERVER]),
        call("ReadCommand", id="job", until="^listening$"),
        call("RunCommand", argv=[sys.executable, "-S", "-c", CLIENT]),
        call("ReadCommand", id="job", until="served\\b", timeout=10),
        call("StopCommand", id="job"),
        call("ReadCommand", id="job"),
    )
    assert [outcome.result.strip() for outcome in result.gadget_results[:4]] == [
        "Started in the background, with the id job.",
        "Still running.\nlistening",
        "Exit status 0.\nb'hello'",
        "Still running.\nserved",
    ]
    assert result.gadget_results[5].result == "Stopped. No output."


async def test_the_shared_loopback_is_not_the_machines_and_gives_no_privilege(confined, root):
    descriptors = len(os.listdir("/proc/self/fd"))  # noqa: PTH208
    with socket.create_server(("127.0.0.1", 0)) as server:
        (root / "port").write_text(str(server.getsockname()[1]))
        async with confined.keep_commands():
            await confined.run_command(["sleep", "60"], background=True)
            with pytest.raises(GadgetError, match="ConnectionRefusedError"):
                await confined.run_command([sys.executable, "-S", "-c", CLIENT])
            shown = await confined.run_command(
                ["sh", "-c", "grep CapEff /proc/self/status; ls -l /proc/self/fd"]
            )
    assert "0" * 16 in shown
    assert "net:" not in shown
    assert len(os.listdir("/proc/self/fd")) == descriptors  # noqa: PTH208


@pytest.mark.parametrize("ending", [[], [call("AskUser", question="Well?")], [[RuntimeError("broken")]]])
@pytest.mark.real
async def test_nothing_outlives_the_run_however_it_ends(workspace, all_ended, ending):
    going = run([*workspace, AskUser], start(HOLDER), call("ReadCommand", id="job", until="up"), *ending)
    await asyncio.gather(going, return_exceptions=True)
    assert going.result.gadget_results[1].status == "ok"
    assert all_ended()


@pytest.mark.real
def test_nothing_outlives_a_killed_program(either, root, all_ended):
    script = f"""
import asyncio, midstream.gadgets
async def main():
    workspace = midstream.gadgets.Workspace(".", sandbox={either.sandbox})
    async with workspace.keep_commands():
        await workspace.run_command({HOLDER}, background=True)
        await asyncio.Event().wait()
asyncio.run(main())
"""
    with subprocess.Popen([sys.executable, "-c", script], cwd=root) as program:
        while not (root / "up").exists() and program.poll() is None:
            time.sleep(0.01)
        program.kill()
    assert (root / "up").exists()
    assert all_ended()


async def test_a_block_keeps_commands_from_run_to_run_and_lists_them(workspace, all_ended):
    async with workspace.keep_commands() as commands:
        await run(workspace, start(HOLDER))
        later = await run(workspace, call("ReadCommand", id="job", until="up"), start(["sleep", "60"]))
        assert later.gadget_results[0].result == "Still running.\nup\n"
        assert [(each.id, each.argv[0]) for each in commands.running] == [("job", "sh"), ("job_2", "sleep")]
        await commands.stop("job_2")
        assert [each.id for each in commands.running] == ["job"]
    assert all_ended()


async def test_one_run_cannot_reach_anothers_commands(workspace):
    gate = asyncio.Event()
    async with run(workspace, start(["sleep", "60"]), [gate, "Done."]) as first:
        async for event in first:
            if event.type == "gadget_result":
                other = await run(workspace, call("StopCommand", id="job"))
                gate.set()
    assert "no background command 'job'" in other.gadget_results[0].error


async def test_waiting_ends_with_the_command_or_the_timeout(workspace):
    async with workspace.keep_commands():
        await workspace.run_command(["sh", "-c", "echo port in use; exit 2"], background=True)
        await workspace.run_command(["sleep", "60"], background=True)
        failed = await workspace.read_command.invoke({"id": "command", "until": "ready", "timeout": 60})
        assert failed.error == "Exit status 2. No new line matched 'ready'.\nport in use\n"
        quiet = await workspace.read_command.invoke({"id": "command_2", "until": "ready", "timeout": 0.01})
        assert quiet.error == "Still running. No new line matched 'ready' in 0.01 s. No output."
        assert "not valid" in (await workspace.read_command.invoke({"id": "command", "until": "("})).error


async def test_unread_output_is_bounded(workspace):
    async with workspace.keep_commands():
        await workspace.run_command(["seq", "1000000"], background=True)
        text = await workspace.read_command("command", timeout=60)
    assert text.startswith("Exit status 0.\n1\n")
    assert text.endswith("\n1000000\n")
    assert "[5888896 characters left out]" in text


async def test_what_cannot_start_is_said_at_once(workspace, monkeypatch):
    async def error(*argv):
        return (await workspace.run_command.invoke({"argv": argv, "background": True})).error

    assert "keep_commands" in await error("true")
    monkeypatch.setattr("midstream.gadgets._background.MAX_RUNNING", 1)
    async with workspace.keep_commands():
        assert "no shell" in await error("npm run dev")
        assert await error("sleep", "60") is None
        assert "Stop one of: call_1" in await error("true")
