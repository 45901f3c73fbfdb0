"""An official MCP server's tools as gadgets."""

import asyncio
import subprocess
import sys
from pathlib import Path

import pytest
from integrations.hosting import hosted
from integrations.mcp_server import AWKWARD_NAMES, COMMAND, TOOLS, make_server
from starlette.responses import PlainTextResponse

from midstream import Agent, MidstreamError, UsageError
from midstream.integrations.mcp import OAuth, connect
from midstream.testing import ScriptedModel

SILENT = "import os, sys, time; open(sys.argv[1], 'w').write(str(os.getpid())); time.sleep(60)"


def named(gadgets):
    return {gadget.name: gadget for gadget in gadgets}


def calling(gadgets, name, parameters=None):
    return Agent(ScriptedModel([ScriptedModel.call(name, parameters), "Done."]), gadgets=gadgets).run("Go.")


def is_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", "-p", str(pid)], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.fixture
async def url():
    async with hosted(make_server().streamable_http_app()) as root:
        yield f"{root}/mcp"


@pytest.fixture
async def tools(url):
    async with connect(url) as gadgets:
        yield named(gadgets)


@pytest.mark.parametrize("transport", [pytest.param("stdio", marks=pytest.mark.real), "http"])
async def test_paged_tools_run_report_progress_and_are_cancelled(transport, url):
    async with connect(COMMAND if transport == "stdio" else url) as gadgets:
        assert len(gadgets) == len(TOOLS)
        assert (await calling(gadgets, "add", {"a": 2, "b": 3})).gadget_results[0].result == "5"
        events = [event async for event in calling(gadgets, "count")]
        assert [event.message for event in events if event.type == "gadget_progress"] == ["1/2", "nearly"]

        async with calling(gadgets, "wait") as run:
            async for event in run:
                if event.type == "gadget_progress":
                    run.cancel()
        assert run.result.gadget_results[0].status == "interrupted"
        assert (await named(gadgets)["cancelled"].with_options(timeout=10).invoke()).result == "True"


async def test_results_and_errors_become_text(tools):
    assert (await tools["fail"].invoke()).error == "The disk is full."
    assert "No such city" in (await tools["refuse"].invoke()).error
    assert "Invalid parameters" in (await tools["add"].invoke({"a": "two"})).error
    assert (await tools["data"].invoke()).result == '{"city": "Kraków"}'
    assert len((await tools["big"].invoke()).result) == 3_000_000
    assert (await tools["mixed"].invoke()).result.splitlines() == [
        "[image/png content, not shown]",
        "[resource memo://1]",
        "A note.",
        "[binary resource b://1, not shown]",
        "[link to report: memo://2]",
    ]


async def test_descriptions_schemas_and_parameters_carry_over(tools):
    assert (tools["add"].description, list(tools["add"].schema["properties"])) == (
        "Add two numbers.",
        ["a", "b"],
    )
    assert [name for name, gadget in tools.items() if not gadget.exclusive] == ["read"]
    parameters = {"context": 1, "self": 2, "a-b": 3}
    assert (await tools["echo"].invoke(parameters)).result == str(parameters)
    assert '"type": "int"' in tools["old_schema"].description
    assert (await tools["old_schema"].invoke({"a": 1})).result == "{'a': 1}"


async def test_awkward_names_are_made_usable_and_reach_their_own_tools(url, tools):
    renamed = list(tools.values())[-len(AWKWARD_NAMES) :]
    assert [(await gadget.invoke()).result for gadget in renamed] == [f"called {n}" for n in AWKWARD_NAMES]
    assert [gadget.name for gadget in renamed[:4]] == ["files_read_2", "files_read_3", "files_read", "_3d"]
    async with connect(url, prefix="my server") as again:
        assert again[0].name == "my_server_add"
        assert len(Agent(gadgets=[again, tools.values()]).gadgets) == 2 * len(TOOLS)


@pytest.mark.real
async def test_a_command_gets_no_keys_serves_a_sync_run_starts_again_and_leaves_no_child(
    monkeypatch, tmp_path
):
    folder = str(Path.cwd())
    monkeypatch.setenv("OPENAI_API_KEY", "a-provider-key")
    async with connect(COMMAND, env={"COLOUR": "teal"}) as gadgets:
        environment = calling(gadgets, "env").wait().gadget_results[0].result
        assert "'COLOUR': 'teal'" in environment
        assert "a-provider-key" not in environment

        pids = (await named(gadgets)["pids"].invoke()).result.split()
        result = await calling(gadgets, "die")
        assert (result.stop_reason, result.gadget_results[0].status) == ("done", "error")
        assert "outcome is unknown" in result.gadget_results[0].error
        monkeypatch.chdir(tmp_path)
        pids += (await named(gadgets)["pids"].invoke()).result.split()
        assert len(set(pids)) == 4
        assert (await named(gadgets)["folder"].invoke()).result == folder
    assert "closed" in (await named(gadgets)["echo"].invoke()).error
    assert not gadgets.connected
    assert not any(map(is_running, pids))


@pytest.mark.real
async def test_the_last_words_of_a_server_that_dies_are_logged_each_time(caplog):
    async with connect(COMMAND) as gadgets:
        for _ in range(2):
            await named(gadgets)["die"].invoke()
    ends = [message for message in caplog.messages if "has ended" in message]
    assert [message.partition("last words: ")[2] for message in ends] == ["'Out of ink.'"] * 2


@pytest.mark.real
async def test_a_frozen_server_times_out_and_is_killed_with_its_child():
    async with connect(COMMAND) as gadgets:
        pids = (await named(gadgets)["pids"].invoke()).result.split()
        assert "timed out" in (await named(gadgets)["freeze"].with_options(timeout=0.2).invoke()).error
        assert all(map(is_running, pids))
    assert not any(map(is_running, pids))


@pytest.mark.real
async def test_a_server_that_never_answers_is_given_up_and_killed(tmp_path):
    with pytest.raises(MidstreamError, match="no answer in 1 s"):
        async with connect([sys.executable, "-Sc", SILENT, tmp_path / "pid"], timeout=1):
            pass
    assert not is_running((tmp_path / "pid").read_text())


async def test_an_http_server_that_goes_away_gives_error_results():
    host = hosted(make_server().streamable_http_app())
    async with connect(await host.__aenter__() + "/mcp") as gadgets:
        await host.__aexit__(None, None, None)
        assert (await named(gadgets)["echo"].invoke()).error.startswith("Not run. Cannot reach")
        assert (len(await gadgets.current()), gadgets.connected) == (len(TOOLS), False)


async def test_the_callers_own_error_comes_out_as_it_is(url):
    with pytest.raises(KeyError):
        async with connect(url):
            raise KeyError


async def test_cancelling_while_connecting_ends_the_connection():
    reached, hung_up = asyncio.Event(), asyncio.Event()

    async def stall(scope, receive, send):
        while (await receive())["type"] == "http.request":
            reached.set()
        hung_up.set()

    async with hosted(stall, lifespan="off") as root:
        connecting = asyncio.create_task(connect(root).__aenter__())
        await reached.wait()
        connecting.cancel()
        await hung_up.wait()
        with pytest.raises(asyncio.CancelledError):
            await connecting


async def test_headers_are_sent_and_a_refusal_shows_no_secret():
    inner = make_server().streamable_http_app()

    async def guarded(scope, receive, send):
        allowed = scope["type"] != "http" or (b"authorization", b"Bearer right") in scope["headers"]
        await (inner if allowed else PlainTextResponse("No.", 401))(scope, receive, send)

    async with hosted(guarded) as root:
        async with connect(f"{root}/mcp", headers={"Authorization": "Bearer right\n"}) as gadgets:
            assert len(gadgets) == len(TOOLS)
        with pytest.raises(MidstreamError, match="401") as refusal:
            async with connect(f"{root}/mcp?key=hidden", headers={"Authorization": "Bearer hidden"}):
                pass
    assert "hidden" not in str(refusal.value)


async def test_a_url_that_takes_no_post_is_explained_and_env_is_not_ignored():
    async with hosted(PlainTextResponse("No.", 405), lifespan="off") as root:
        for options, words in [({}, "405. Give its streamable HTTP"), ({"env": {"A": "b"}}, "env is only")]:
            with pytest.raises(MidstreamError, match=words):
                async with connect(f"{root}/sse", **options):
                    pass


async def test_a_call_that_outlives_the_block_gets_an_outcome(url):
    async with connect(url) as gadgets:
        events = aiter(run := calling(gadgets, "wait"))
        while (await anext(events)).type != "gadget_progress":
            pass
    result = await run
    assert (result.text, result.gadget_results[0].status) == ("Done.", "error")


@pytest.mark.real
def test_a_banner_from_the_server_shows_no_traceback():
    program = """
import asyncio, sys
from midstream.integrations.mcp import connect

async def main():
    async with connect(["sh", "-c", 'echo Starting up; exec "$@"', "sh", *sys.argv[1:]]) as gadgets:
        print(len(gadgets))

asyncio.run(main())
"""
    done = subprocess.run([sys.executable, "-c", program, *COMMAND], capture_output=True, text=True)
    assert (done.stdout, done.stderr) == (f"{len(TOOLS)}\n", "")


async def test_a_listing_that_never_ends_is_refused():
    async with hosted(make_server(endless=True).streamable_http_app()) as root:
        with pytest.raises(MidstreamError, match="in a circle"):
            async with connect(f"{root}/mcp"):
                pass


@pytest.mark.parametrize(
    ("server", "options", "kind", "words"),
    [
        ("python server.py", {}, UsageError, "command as a list"),
        ([], {}, UsageError, "list of strings"),
        (["x"], {"env": {"PORT": 1}}, UsageError, "strings to strings"),
        (["x"], {"headers": {"Key": "a"}}, UsageError, "headers only for a URL"),
        (["x"], {"auth": OAuth()}, UsageError, "only for a URL"),
        (["x"], {"deferred": "yes"}, UsageError, "True or False"),
        (["x"], {"cwd": "no-such-folder"}, MidstreamError, "no-such-folder"),
        (["x"], {"timeout": 0}, UsageError, "above 0"),
        (["./no-such-program"], {}, MidstreamError, "no-such-program.*No such file"),
        ([sys.executable, "-c", "raise SystemExit('Set TOKEN.')"], {}, MidstreamError, "Set TOKEN"),
    ],
)
async def test_a_server_that_cannot_be_used_says_why(server, options, kind, words):
    with pytest.raises(kind, match=words):
        async with connect(server, **options):
            pass


async def test_a_header_of_two_lines_is_refused_unseen(url):
    with pytest.raises(UsageError, match=r"^The header 'Key' must be one line of ASCII text\.$"):
        async with connect(url, headers={"Key": "a\nb"}):
            pass
