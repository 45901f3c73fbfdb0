"""Chats that are saved, listed, exported and taken up again."""

import hashlib
import json
import os
import re
import signal
from pathlib import Path

import pytest
from cli.program import CTRL_D, ENTER, PATIENCE
from support.server import Call, Gate, HttpError, Tokens

from midstream import History

STORED = Path(__file__).with_name("stored")
WRITE = Call("WriteFile", {"file_path": "new.txt", "content": "text"})


def listed(program):
    return [json.loads(line) for line in program.run("chats", "list", "--json")[0].splitlines()]


def exported(program, *id):
    return History.from_json(program.run("chats", "export", *id)[0]).messages


def old_file(program, name, data):
    folder = program.data / "chats" / hashlib.sha256(os.fsencode(program.folder)).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_bytes(data)
    return folder / name


@pytest.mark.real
def test_a_chat_is_listed_and_goes_on_with_its_own_model(program):
    program.configure('model = "openai:configured"')
    server = program.serve("Private.", "Public.", "Resumed.", "Moved.")
    program.run("complete", "-m", "ollama:private", "My secret")
    program.run("complete", "Something else")
    terminal = program.open("agent")
    terminal.reply(">", "/resume" + ENTER)
    terminal.see("/resume ID goes on")
    id = re.search(r"Something else\n(\w+) .* My secret", terminal.text)[1]
    terminal.reply(">", f"/resume {id}" + ENTER + "More" + ENTER)
    terminal.see("Resumed.")
    program.env["MIDSTREAM_MODEL"] = "openai:named"
    program.run("complete", "--resume", id, "Again")
    assert [request.body["model"] for request in server.requests] == [
        "private",
        "configured",
        "private",
        "named",
    ]
    assert "Resumed." in server.requests[3].text
    assert "Something else" not in server.requests[3].text


@pytest.mark.real
def test_the_saved_chat_keeps_what_compaction_removes(program):
    program.configure('model = "openai:any"\ncontext_window = 8000\nmax_steps = 40')
    (program.folder / "a.txt").write_text("word " * 1000)
    steps = iter(range(12))

    def script(request):
        if "tools" not in request.body:
            return "The summary."
        if (number := next(steps, None)) is not None:
            return [
                f"Step {number}.",
                Call("ReadFile", {"file_path": "a.txt"}),
                Tokens(len(request.raw) // 4),
            ]
        return Call("ListDirectory", {}) if request.turns[-1]["content"] == "More" else "In short."

    server = program.serve(script=script)
    terminal = program.open("agent")
    terminal.reply(">", "Go" + ENTER)
    terminal.see("In short.")
    assert "Shortened the history" in terminal.text
    assert "The summary." in server.requests[-1].text
    assert "The summary." not in terminal.text
    terminal.reply(">", "/compact" + ENTER)
    terminal.see("The saved chat keeps it all.")
    terminal.reply(">", CTRL_D)
    assert terminal.exit_code() == 0
    program.run("agent", "--continue", "More")
    assert "Step 5." not in server.requests[-1].text
    messages = exported(program)
    assert [message.text for message in messages if message.text] == [
        "Go",
        *(f"Step {n}." for n in range(12)),
        "In short.",
        "More",
        "In short.",
    ]
    assert len(messages[2].results[0].text) == 5000


@pytest.mark.real
def test_a_message_that_is_too_long_does_not_wedge_the_chat(program):
    too_long = HttpError(400, {"error": {"message": "prompt is too long: 250000 tokens > 200000 maximum"}})
    server = program.serve(script=lambda request: too_long if len(request.raw) > 800_000 else "Fine.")
    program.run("complete", "The first fact")
    program.start("complete", "-c", stdin=-1).communicate(b"log line\n" * 120_000)
    assert program.run("complete", "-c", "Never mind")[0] == "Fine.\n"
    assert "The first fact" in server.requests[-1].text
    assert exported(program, listed(program)[0]["id"])[0].text == "The first fact"


@pytest.mark.real
@pytest.mark.parametrize(
    ("name", "title", "model"),
    [
        ("chat-v1.json", "What is in notes.txt?", None),
        ("chat-v2-compacted-and-killed.json", "What is in a.txt?", "openai:earlier"),
    ],
)
def test_a_chat_that_an_earlier_release_saved_is_listed_and_goes_on_whole(program, name, title, model):
    data = (STORED / name).read_bytes()
    file, before = old_file(program, "20261230-033639-a4ec92.json", data), History.from_json(data).messages
    server = program.serve("Going on.")
    assert [(chat["id"], chat["title"], chat["model"]) for chat in listed(program)] == [
        ("a4ec92", title, model)
    ]
    output, errors = program.run("agent", "--continue", "And now?")
    assert output == "Going on.\n"
    assert ("does not record its model" in errors) == (model is None)
    assert "outcome is unknown" in server.requests[0].results[-1]
    if model:
        assert server.requests[0].body["model"] == "earlier"
        assert "Step 1." not in server.requests[0].text
    *after, question, answer = exported(program, "a4ec92")
    assert (tuple(after), question.text, answer.text) == (before, "And now?", "Going on.")
    assert file.read_bytes() == data


@pytest.mark.real
def test_continue_passes_over_completions_and_json_names_the_chat(program):
    old = old_file(program, "20261230-033639-a4ec92.json", (STORED / "chat-v1.json").read_bytes())
    server = program.serve(script=lambda request: "Done.")
    id = json.loads(program.run("agent", "--json", "The task")[0].splitlines()[-1])["chat"]
    program.run("complete", "An aside", piped=b"Piped")
    program.run("agent", "--continue", "-m", "hiaku", "Never sent", code=2)
    program.run("agent", "--continue", "More")
    assert [words in server.requests[-1].text for words in ("The task", "aside", "Never")] == [
        True,
        False,
        False,
    ]
    task, aside, first = listed(program)
    assert (task["id"], aside["title"], aside["command"], first["id"]) == (
        id,
        "An aside",
        "complete",
        "a4ec92",
    )
    exported(program, "a4ec92")
    for chat in (task, first):
        program.run("chats", "delete", chat["id"])
    assert re.fullmatch(r"\w+ .* \(complete\) An aside\n", program.run("chats", "list")[0])
    assert not old.exists()


@pytest.mark.real
def test_a_chat_goes_on_after_a_kill_in_the_middle_of_a_call(program):
    argv, started = program.sleeper()
    server = program.serve("An older chat.", [WRITE, Call("RunCommand", {"argv": argv})], "Going on.")
    program.run("agent", "Older")
    process = program.start("agent", "--yes", "The task")
    started()
    process.kill()
    assert process.wait(PATIENCE) == -signal.SIGKILL
    assert program.run("agent", "--continue")[0] == "Going on.\n"
    request = server.requests[2]
    assert "The task" in request.text
    assert "Older" not in request.text
    assert "Wrote 4 bytes" in request.results[0]
    assert "outcome is unknown" in request.results[1]

    assert [exported(program, chat["id"])[-1].text for chat in listed(program)] == [
        "Going on.",
        "An older chat.",
    ]
    assert all(path.stat().st_mode & 0o077 == 0 for path in (program.data, program.data / "chats.db"))


@pytest.mark.real
def test_a_chat_that_is_absent_or_damaged_is_named(program):
    program.serve("Hello.")
    program.run("complete", "Go")
    assert "no chat to continue" in program.run("complete", "-c", code=2, cwd=program.folder.parent)[1]
    assert "no chat to continue" in program.run("agent", "-c", code=2)[1]
    file = old_file(program, "20261230-033639-a4ec92.json", b"{")
    assert listed(program)[0]["title"] == "(damaged)"
    assert str(file) in program.run("agent", "-c", code=2)[1]
    (program.data / "chats.db").write_text("no database" * 100)
    assert "chats.db" in program.run("chats", "list", code=1)[1]


@pytest.mark.real
def test_two_processes_that_continue_one_chat_each_keep_their_branch(program):
    gate = Gate()
    program.serve("The start.", [gate, "The slow branch."], "The quick branch.")
    program.run("complete", "Begin")
    slow = program.start("complete", "--continue", "Slowly")
    gate.reached.wait(PATIENCE)
    program.run("complete", "--continue", "Quickly")
    gate.open()
    assert slow.wait(PATIENCE) == 0
    ends = sorted(exported(program, chat["id"])[-1].text for chat in listed(program))
    assert ends == ["The quick branch.", "The slow branch."]


@pytest.mark.real
def test_a_run_goes_on_when_its_chat_cannot_be_saved(program):
    program.data.parent.write_text("a file in the way")
    program.serve("The answer.")
    output, errors = program.run("complete", "Go")
    assert output == "The answer.\n"
    assert errors.count("not being saved") == 1
