"""`midstream web` with no browser: what it serves, to whom, and what it refuses."""

import json
import signal
import socket
import stat
from importlib.util import find_spec

import pytest
from cli.program import is_running
from support.server import Call, Gate
from support.shared import missing
from web.serving import Web

AGENTS = """
from midstream import Agent
from midstream.testing import ScriptedModel

first = Agent(ScriptedModel(["From the first."]))
second = Agent(ScriptedModel(["From the second."]))
number = 3
"""


def saying(text):
    return {"threadId": "t", "runId": "r", "messages": [{"id": text, "role": "user", "content": text}]}


def reply_in(stream):
    events = [json.loads(line[5:]) for line in stream.splitlines() if line.startswith("data:")]
    return "".join(event["delta"] for event in events if event["type"] == "TEXT_MESSAGE_CONTENT")


def test_only_its_own_page_with_the_token_is_answered(program):
    program.serve("Hello.")
    web = Web(program)
    assert web.link.startswith("http://127.0.0.1:")

    for wrong in ("", "Bearer ", f"Bearer {web.token[:-1]}", "Bearer é"):
        assert web.request("/agent", saying("Hi"), authorization=wrong)[0] == 401
        assert web.request("/about.json", authorization=wrong)[0] == 401
    for host in ("example.test", f"example.test:{web.port}", f"localhost.example.test:{web.port}", ""):
        assert web.request("/", host=host)[0] == 403
        assert web.request("/agent", saying("Hi"), host=host)[0] == 403
    for origin in ("http://example.test", "null", f"http://127.0.0.1:{web.port + 1}"):
        assert web.request("/agent", saying("Hi"), origin=origin)[0] == 403
    for path in ("/../site.py", "/%2e%2e/site.py", "/vendor", "/agent/x"):
        assert web.request(path)[0] == 404
    assert not program.server.requests

    status, headers, page = web.request("/", authorization="")
    assert (status, headers["content-type"]) == (200, "text/html; charset=utf-8")
    assert web.token not in page
    assert "default-src 'none'" in headers["content-security-policy"]
    assert "unsafe" not in headers["content-security-policy"]
    assert web.request("/agent", host=f"localhost:{web.port}")[0] == 200
    assert reply_in(web.request("/agent", saying("Hi"), origin=f"http://{web.host}")[2]) == "Hello."
    assert [stat.S_IMODE(file.stat().st_mode) for file in program.data.glob("web/*")] == [0o600]


@pytest.mark.real
def test_chats_and_the_port_outlast_the_server_and_its_token_does_not(program):
    program.serve("Hello.")
    first = Web(program)
    first.request("/agent", saying("Hi"))
    first.stop(signal.SIGINT)
    assert first.process.returncode == 130

    second = Web(program)
    assert second.port == first.port
    assert second.request("/agent", authorization=f"Bearer {first.token}")[0] == 401
    assert [chat["title"] for chat in json.loads(second.request("/agent")[2])["conversations"]] == ["Hi"]
    assert Web(program).port != second.port

    program.folder = program.folder.parent
    assert json.loads(Web(program).request("/agent")[2]) == {"conversations": []}


@pytest.mark.real
def test_the_terminal_undoes_and_continues_a_turn_of_the_page(program):
    program.serve(Call("WriteFile", {"file_path": "a.txt", "content": "a"}), "Written.", "Gone.", "Bye.")
    web = Web(program, "--yes", "--model", "openai-chat:gpt-4o")
    web.request("/agent", saying("Write it"))
    assert (program.folder / "a.txt").exists()
    assert "Write it" in program.run("undo")[0]
    assert not (program.folder / "a.txt").exists()

    web.request("/agent", saying("And now?"))
    assert "a.txt" in json.dumps(program.server.requests[-1].turns[-1])  # the model is told of the undo
    program.run("agent", "--continue", "Thanks")
    assert program.server.requests[-1].body["model"] == "gpt-4o"
    assert json.loads(web.request("/agent?id=t")[2])["messages"][-1]["content"] == "Bye."


@pytest.mark.real
def test_with_no_key_the_model_is_the_embedded_one(program):
    if not find_spec("xllamacpp"):
        missing("the local extra is not installed")
    program.env = {name: value for name, value in program.env.items() if not name.endswith("_API_KEY")}
    assert "SmolLM2" in json.loads(Web(program).request("/about.json")[2])["model"]


@pytest.mark.real
def test_a_second_ctrl_c_ends_the_running_command(program):
    argv, pid_of_command = program.sleeper()
    program.serve([Call("RunCommand", {"argv": argv}), "Meanwhile", Gate()])
    web = Web(program, "--yes")
    body = json.dumps(saying("Go"))
    head = f"host: {web.host}\r\nauthorization: Bearer {web.token}\r\ncontent-type: application/json"
    with socket.create_connection(("127.0.0.1", web.port)) as stream:
        stream.sendall(
            f"POST /agent HTTP/1.1\r\n{head}\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
        )
        pid = pid_of_command()
        web.process.send_signal(signal.SIGINT)
        assert any(b"Ctrl-C again" in line for line in web.process.stderr)
        assert is_running(pid)
        web.stop(signal.SIGINT)
    assert not is_running(pid)


@pytest.mark.real
def test_an_agent_of_ones_own_keeps_its_model_and_has_its_own_chats(program):
    (program.folder / "app.py").write_text(AGENTS)
    program.env["MIDSTREAM_MODEL"] = "openai:gpt-4o"
    assert reply_in(Web(program, "app.py:second").request("/agent", saying("Hi"))[2]) == "From the second."

    program.serve("From the flag's model.")
    other = Web(program, "app.py:first", "--model", "openai:gpt-4o")
    assert json.loads(other.request("/agent")[2]) == {"conversations": []}
    assert reply_in(other.request("/agent", saying("Hi"))[2]) == "From the flag's model."


@pytest.mark.real
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["app.py:first", "--deny", "RunCommand"], "--deny is for the coding agent"),
        (["app.py"], "It has first, second. Name one, as in app.py:second."),
        (["app.py:frist"], "Did you mean 'first'?"),
        (["app.py:number"], "number is no Agent"),
        (["absent.py:agent"], "There is no such file"),
        (["--port", "70000"], "65535"),
        (["--model", "nobody:x"], "nobody"),
    ],
)
def test_bad_arguments_are_explained(program, arguments, message):
    (program.folder / "app.py").write_text(AGENTS)
    output, errors = program.run("web", *arguments, code=2)
    assert (output, message in errors) == ("", True), errors


@pytest.mark.real
def test_a_damaged_store_is_explained_and_left_alone(program):
    program.data.mkdir(parents=True)
    (program.data / "chats.db").write_text("not a database " * 100)
    assert "chats.db" in program.run("web", code=1)[1]
    assert (program.data / "chats.db").read_text() == "not a database " * 100


@pytest.mark.real
def test_a_port_that_is_taken_is_explained(program):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        _, errors = program.run("web", "--port", str(taken.getsockname()[1]), code=2)
    assert "Address already in use. Give another --port" in errors


@pytest.mark.real
@pytest.mark.parametrize("library", ["uvicorn", "ag_ui"])
def test_a_missing_extra_is_named(program, tmp_path, library):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules[{library!r}] = None\n")
    program.env["PYTHONPATH"] = str(tmp_path)
    _, errors = program.run("web", code=1)
    assert errors.count("pip install") == 1
    assert 'pip install ".[web]"' in errors
