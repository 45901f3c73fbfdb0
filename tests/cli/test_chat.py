"""A chat: typing during a run, undo, mentions, and chats that are saved and taken up again."""

import json
import re
import shutil
from pathlib import Path

import pytest
from cli.program import CTRL_C, CTRL_D, ENTER, ESC, is_running
from support.server import Call, Gate, HttpError, Tokens

from midstream import History, Image
from midstream._cli.chat.mentions import as_path, completions, mentioned


def edit(name, search, replace):
    return Call("EditFile", {"file_path": name, "search": search, "replace": replace})


def saved_texts(program):
    (file,) = program.data.glob("chats/*/*")
    return [message.text for message in History.from_json(file.read_bytes()).messages]


def test_typing_during_a_run_is_shown_sent_and_never_an_approval(program):
    gate, (argv, started) = Gate(), program.sleeper()
    server = program.serve(
        ["Working.", gate, Call("RunCommand", {"argv": ["touch", "made"]})],
        Call("RunCommand", {"argv": argv}),
        "Done.",
    )
    terminal = program.open("agent", "--allow", "sh")
    terminal.reply(">", "Go" + ENTER)
    terminal.see("Working.")
    terminal.type(
        "oops\x15use a \x17tabz\x7fs \x1b[200~and\rspaces\x1b[201~\x1b[D"
        + ENTER
        + "/cost"
        + ENTER
        + "are the"
    )
    terminal.see("> use tabs and↵spaces (waiting)\n> /cost (waiting)\n> are the▏")
    gate.open()
    terminal.type("y")
    terminal.reply("Allow?", "n" + ENTER)
    pid = started()
    assert "use tabs and\nspaces" in server.requests[1].text
    terminal.see("running")
    terminal.type(ESC)
    terminal.see("Interrupted")
    assert not is_running(pid)
    terminal.reply("> are they", " done?" + ENTER)
    terminal.see("Done.")
    terminal.reply(">", CTRL_D)
    assert terminal.exit_code() == 0
    assert not (program.folder / "made").exists()
    assert "are they done?" in server.requests[2].text
    assert "/cost" not in server.requests[2].text
    assert re.search(r"> /cost\n2 steps", terminal.text)
    assert terminal.text.count("> use tabs and") == 1


@pytest.mark.real
def test_esc_stops_a_request_and_an_unsent_line_is_given_back(program):
    gate = Gate()
    program.serve(["Working.", gate, Call("RunCommand", {"argv": ["touch", "made"]})])
    terminal = program.open("agent", "Go")
    terminal.see("Working.")
    terminal.type("half a thought")
    terminal.see("thought")
    gate.open()
    terminal.reply("Allow?", ESC)
    assert terminal.exit_code() == 130
    assert "before this was sent: half a thought" in terminal.text


def test_undo_takes_back_a_turn_but_never_the_users_change(program):
    a, b, c = (program.folder / name for name in ("a.txt", "b.txt", "new/c.txt"))
    a.write_bytes(b"\xef\xbb\xbfone\r\n")
    a.chmod(0o751)
    b.write_text("left\n")
    made = Call("WriteFile", {"file_path": "new/c.txt", "content": "made\n"})
    second = [
        edit("a.txt", "two", "three"),
        edit("a.txt", "three", "four"),
        edit("b.txt", "left", "right"),
        made,
    ]
    server = program.serve(edit("a.txt", "one", "two"), "First.", second, "Second.", "Third.")
    terminal = program.open("agent", "--yes", rows=60)
    terminal.reply(">", "One" + ENTER)
    terminal.see("First.")
    terminal.reply(">", "Two" + ENTER)
    terminal.see("Second.")
    b.write_text("right\nmine\n")
    terminal.reply(">", "/diff" + ENTER + "/undo" + ENTER)
    terminal.see("Took back the changes to a.txt.\nWhat commands changed is not covered.")
    diff = terminal.text.partition("> /diff")[2]
    assert re.findall(r"^  ([-+]\w+)", diff, re.MULTILINE) == ["-one", "+four", "-left", "+right", "+made"]
    assert diff.count("not covered") == 2
    assert "Left b.txt as it is" in diff
    assert (a.read_bytes(), b.read_text()) == (b"\xef\xbb\xbftwo\r\n", "right\nmine\n")
    assert not c.parent.exists()

    b.write_text("right\n")
    terminal.reply(">", ("/undo" + ENTER) * 3 + "Three" + ENTER)
    terminal.see("Third.")
    assert "nothing to undo" in terminal.text
    assert (a.read_bytes(), a.stat().st_mode & 0o777, b.read_text()) == (
        b"\xef\xbb\xbfone\r\n",
        0o751,
        "left\n",
    )
    assert "I took back your latest changes to b.txt" in server.requests[4].text


@pytest.mark.real
def test_undo_stops_at_a_change_that_the_user_made_between_two_calls(program):
    file, gate = program.folder / "a.txt", Gate()
    file.write_text("one\n")
    program.serve(edit("a.txt", "one", "two"), [gate, edit("a.txt", "two", "three")], "Done.")
    terminal = program.open("agent", "--yes")
    terminal.reply(">", "Go" + ENTER)
    terminal.see("✓ EditFile")
    file.write_text("two\nmine\n")
    gate.open()
    terminal.see("Done.")
    terminal.reply(">", "/diff" + ENTER + "/undo" + ENTER)
    terminal.see("something else has changed it")
    assert file.read_text() == "two\nmine\n"
    assert "+mine" not in terminal.text


def test_mentions_commands_the_editor_and_the_step_limit(program):
    (program.folder / "my notes.txt").write_text("A note.")
    (program.folder / "AGENTS.md").write_text("Use tabs.")
    program.env["VISUAL"] = "sh -c 'echo \"from the editor\" >> $0'"
    listing = [Call("ListDirectory", {}), Tokens(input=63_000, output=1_000)]
    server = program.serve(listing, "Went on.", "Anew.")
    terminal = program.open("agent", "-m", "gpt4o", "--max-steps", "1")
    terminal.see("Following AGENTS.md.")
    terminal.reply(">", "!echo $((6 * 7)) | cat" + ENTER)
    terminal.see("\n42\n")
    terminal.reply(">", "See @my\t")
    terminal.reply(r"> See @my\ notes.txt", ENTER)
    terminal.see("context 50%")
    terminal.see("Go on for 1 more step?")
    terminal.reply(">", "y" + ENTER)
    terminal.see("Went on.")
    terminal.reply(">", "/clear" + ENTER)
    terminal.see("new chat")
    assert "Went on." not in "".join(terminal.screen.display)
    terminal.reply(">", "Words \x07")
    terminal.see("Words from the editor")
    terminal.type(ENTER)
    terminal.see("Anew.")
    first, second, third = (request.text for request in server.requests)
    assert "\n42" in first
    assert '<file path="my notes.txt">\nA note.' in first
    assert server.requests[1].turns[-1]["role"] == "tool"
    assert "A note." in second
    assert "Words from the editor" in third
    assert "A note." not in third


@pytest.mark.real
def test_esc_ends_the_users_own_command_and_keeps_the_chat(program):
    (_, _, script), started = program.sleeper()
    terminal = program.open("agent")
    terminal.reply(">", f"!{script}" + ENTER)
    pid = started()
    terminal.see("running")
    terminal.type("see @blob")
    terminal.see("> see @blob")
    terminal.type(ESC)
    terminal.see("Interrupted.")
    (program.folder / "blob").write_bytes(bytes(range(256)))
    terminal.reply("> see @blob", ENTER)
    terminal.see("blob is not text")
    terminal.reply("> see @blob", CTRL_C + CTRL_D)
    assert terminal.exit_code() == 0
    assert not is_running(pid)


def test_a_path_is_read_however_a_terminal_writes_it(here):
    picture = here / "Jo's shot at 9\N{NARROW NO-BREAK SPACE}PM.png"
    picture.write_bytes(b"\x89PNG picture")
    (here / "src").mkdir()
    (here / "src/a.py").write_text("code")
    quoted, escaped = "'" + str(picture).replace("'", r"'\''") + "'", re.sub("([ '])", r"\\\1", str(picture))
    for written in (quoted, f'"{picture}"', escaped, picture.as_uri(), str(picture)):
        assert as_path(written) == str(picture)
        assert mentioned(f"What is {written} about?") == {str(picture): Image.from_file(picture)}
    assert list(mentioned("Mend (@src/a.py), please.")) == ["src/a.py"]
    assert not mentioned(f"Add @property, mail me@src/a.py, and see {here}/src/a.py or @src")
    assert list(completions("See @sr")) == [("src/", 2)]
    assert list(completions("See @src/")) == [("a.py", 0)]
    assert not list(completions("See sr"))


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

    def script(request):
        if request.number < 12:
            return [
                f"Step {request.number}.",
                Call("ReadFile", {"file_path": "a.txt"}),
                Tokens(len(request.raw) // 4),
            ]
        return Call("ListDirectory", {}) if request.turns[-1]["content"] == "More" else "In short."

    server = program.serve(script=script)
    terminal = program.open("agent")
    terminal.reply(">", "Go" + ENTER)
    terminal.see("In short.")
    assert "Shortened the history" in terminal.text
    terminal.reply(">", "/compact" + ENTER)
    terminal.see("The saved chat keeps it all.")
    terminal.reply(">", CTRL_D)
    assert terminal.exit_code() == 0
    program.run("agent", "--continue", "More")
    assert "Step 5." not in server.requests[-1].text
    assert [text for text in saved_texts(program) if text] == [
        "Go",
        *(f"Step {n}." for n in range(12)),
        "In short.",
        "More",
        "In short.",
    ]
    (file,) = program.data.glob("chats/*/*")
    assert len(History.from_json(file.read_bytes()).messages[2].results[0].text) == 5000


@pytest.mark.real
def test_a_message_that_is_too_long_does_not_wedge_the_chat(program):
    too_long = HttpError(400, {"error": {"message": "prompt is too long: 250000 tokens > 200000 maximum"}})
    server = program.serve(script=lambda request: too_long if len(request.raw) > 800_000 else "Fine.")
    program.run("complete", "The first fact")
    program.start("complete", "-c", stdin=-1).communicate(b"log line\n" * 120_000)
    assert program.run("complete", "-c", "Never mind")[0] == "Fine.\n"
    assert "The first fact" in server.requests[-1].text
    assert saved_texts(program)[0] == "The first fact"


@pytest.mark.real
def test_a_chat_that_the_first_release_saved_goes_on(program):
    server = program.serve("Placeholder.", "Going on.")
    program.run("complete", "Make the folder")
    (file,) = program.data.glob("chats/*/*")
    shutil.copy(Path(__file__).with_name("stored") / "chat-v1.json", file)
    output, errors = program.run("agent", "--continue", "And now?")
    assert output == "Going on.\n"
    assert "does not record its model, so it goes on with anthropic:" in errors
    assert server.requests[1].results[0].startswith("Buy café au lait.")
    assert "outcome is unknown" in server.requests[1].results[2]
    assert saved_texts(program)[0] == "What is in notes.txt?"
    assert json.loads(file.read_bytes())["model"].startswith("anthropic:")
