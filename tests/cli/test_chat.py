"""A chat: typing during a run, mentions, planning, background commands and the user's set-up."""

import json
import re

import pytest
from cli.program import CTRL_C, CTRL_D, ENTER, ESC, eventually, is_running
from support.server import Call, Gate, Tokens

from midstream import Image
from midstream._cli.chat.mentions import as_path, completions, mentioned


@pytest.mark.real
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


@pytest.mark.real
def test_esc_gives_a_queued_message_back_and_does_not_show_it_as_sent(program):
    server = program.serve(["Working.", Gate()], "Done.")
    terminal = program.open("agent")
    terminal.reply(">", "Go" + ENTER)
    terminal.see("Working.")
    terminal.type("use tabs" + ENTER)
    terminal.see("use tabs (waiting)")
    terminal.type(ESC)
    terminal.see("Interrupted.")
    terminal.reply("> use tabs", ", please" + ENTER)
    terminal.see("Done.")
    assert terminal.text.count("use tabs") == server.requests[1].text.count("use tabs") == 1


@pytest.mark.real
def test_mentions_commands_the_editor_and_the_step_limit(program):
    (program.folder / "my notes.txt").write_text("A note.")
    (program.folder / "AGENTS.md").write_text("Use tabs.")
    program.env["VISUAL"] = "sh -c 'echo \"from the editor\" >> $0'"
    listing = [Call("ListDirectory", {}), Tokens(input=63_000, output=1_000)]
    server = program.serve(listing, "Went on.", "Anew.")
    terminal = program.open("agent", "-m", "openai:gpt-4o", "--max-steps", "1")
    terminal.see("Following AGENTS.md.")
    terminal.reply(">", "!echo $((6 * 7))$OPENAI_API_KEY | cat" + ENTER)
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
def test_planning_changes_nothing_even_with_yes_until_it_is_left(program):
    write = Call("WriteFile", {"file_path": "a", "content": ""})
    server = program.serve([write, Call("RunCommand", {"argv": ["touch", "b"]})], "The plan.", write, "Done.")
    terminal = program.open("agent", "--plan", "--yes", "-m", "openai:any", "--reasoning", "High")
    terminal.reply("plan>", "Think" + ENTER)
    terminal.see("The plan.")
    assert not list(program.folder.iterdir())
    terminal.reply("plan>", "/plan" + ENTER + "/reasoning low" + ENTER + "Do it" + ENTER)
    terminal.see("Done.")
    assert (program.folder / "a").exists()
    planning, _, working, _ = (request.body for request in server.requests)
    assert "WriteFile" not in json.dumps(planning["tools"])
    assert ["You are planning" in json.dumps(body) for body in (planning, working)] == [True, False]
    assert (planning["reasoning_effort"], working["reasoning_effort"]) == ("high", "low")


@pytest.mark.real
@pytest.mark.parametrize("ending", ["/stop", "/new", "/exit", "kill"])
def test_a_background_command_is_shown_and_lasts_as_long_as_its_chat(program, ending):
    argv, started = program.sleeper()
    program.serve(Call("RunCommand", {"argv": argv, "background": True}), "Started.", "Still up.")
    terminal = program.open("agent", "--yes")
    terminal.reply(">", "Start it" + ENTER)
    terminal.see("· /ps, /stop")
    pid = started()
    terminal.reply(">", "And now?" + ENTER + "/ps" + ENTER)
    terminal.see("> /ps\ncall_")
    assert "● In the background: sh -c" in terminal.text
    assert is_running(pid)
    terminal.process.kill() if ending == "kill" else terminal.reply(">", ending + ENTER)
    eventually(lambda: not is_running(pid))


@pytest.mark.real
def test_an_existing_set_up_is_named_and_used(program):
    files = {
        "CLAUDE.md": "Use tabs.",
        "web/AGENTS.md": "Use strict mode.",
        ".claude/commands/fix-issue.md": "---\ndescription: Mend one\n---\nMend issue $ARGUMENTS.",
        ".claude/skills/release/SKILL.md": "---\nname: release\ndescription: Cut a release\n---\nTag it.",
    }
    for name, text in files.items():
        (program.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (program.folder / name).write_text(text)
    calls = [Call("UseSkill", {"name": "release"}), Call("ListDirectory", {"directory_path": "web"})]
    server = program.serve(calls, "Done.")
    terminal = program.open("agent", rows=60)
    terminal.see("Ctrl-D leaves")
    assert all(name in terminal.text for name in ("CLAUDE.md", "release", "/fix-issue"))
    terminal.reply(">", "/rewind" + ENTER + "quit" + ENTER + "/help" + ENTER + "/fix-i\t")
    terminal.reply("> /fix-issue", " 12" + ENTER)
    terminal.see("Done.")
    assert all(words in terminal.text for words in ("Use /undo.", "That was not sent", "Mend one"))
    first, second = (request.text for request in server.requests)
    assert all(words in first for words in ("Use tabs.", "Cut a release", "Mend issue 12."))
    assert [words in second and words not in first for words in ("Tag it.", "strict mode")] == [True, True]
