"""Undo, redo and diff, as a user meets them."""

import re

import pytest
from cli.program import ENTER, PATIENCE
from support.server import Call


def edit(name, search, replace):
    return Call("EditFile", {"file_path": name, "search": search, "replace": replace})


def shell(script):
    return Call("RunCommand", {"argv": ["sh", "-c", script]})


def files(program):
    return {file.name: file.read_bytes() for file in program.folder.rglob("*") if file.is_file()}


@pytest.mark.real
def test_a_whole_turn_is_taken_back_and_put_back_but_the_users_edit_is_asked_about(program):
    (program.folder / "a").write_bytes(b"\xef\xbb\xbfone\r\n")
    (program.folder / "b").write_text("left\n")
    second = [edit("a", "two", "three"), shell("rm b; mkdir new; echo made > new/c")]
    server = program.serve(edit("a", "one", "two"), "First.", second, "Second.", "Third.")
    terminal = program.open("agent", "--yes", rows=90)
    terminal.reply(">", "One" + ENTER)
    terminal.see("First.")
    after_one = files(program)
    terminal.reply(">", "Two" + ENTER)
    terminal.see("Second.")
    terminal.reply(">", "")  # by now the turn is recorded
    (program.folder / "new/c").write_text("made\nmine\n")
    with_mine = files(program)

    terminal.reply(">", "/diff" + ENTER + "/undo" + ENTER)
    terminal.reply("Answer:", "n" + ENTER)
    terminal.see("Nothing was changed.")
    diff, _, conflict = terminal.text.partition("> /diff")[2].partition("> /undo")
    assert re.findall(r"^  ([-+])(?:\\ufeff)?(\w+)", diff, re.MULTILINE) == [
        *(("-", "one"), ("+", "three"), ("-", "left"), ("+", "made"))
    ]
    assert "+mine" in conflict
    assert files(program) == with_mine

    terminal.reply(">", "/undo" + ENTER)
    terminal.reply("Answer:", "y" + ENTER)
    terminal.see("Took back")
    assert files(program) == after_one
    terminal.reply(">", "/redo" + ENTER + "Three" + ENTER)
    terminal.see("Third.")
    assert files(program) == with_mine
    assert re.search(
        r"I took back your changes to a, b, new/c.*I put back", server.requests[4].text, re.DOTALL
    )


@pytest.mark.real
def test_the_shell_undoes_a_run_that_was_killed_and_the_model_is_told(program):
    argv, started = program.sleeper()
    (program.folder / "a").write_text("one\n")
    server = program.serve([edit("a", "one", "two"), Call("RunCommand", {"argv": argv})], "Aside.", "Done.")
    process = program.start("agent", "--yes", "Go")
    started()
    process.kill()
    process.wait(PATIENCE)
    program.run("complete", "Something else")
    (program.folder / "a").write_text("two\nmine\n")
    assert "--force" in program.run("undo", code=1)[0]
    assert files(program)["a"] == b"two\nmine\n"
    assert 'the turn "Go"' in program.run("undo", "--force")[0]
    assert files(program) == {"a": b"one\n"}
    program.run("agent", "--continue", "And now?")
    assert "I took back your changes" in server.requests[2].text
    program.run("redo")
    assert files(program)["a"] == b"two\nmine\n"

    terminal = program.open("agent", "--continue")
    terminal.reply(">", "/diff" + ENTER)
    terminal.see("-one")
