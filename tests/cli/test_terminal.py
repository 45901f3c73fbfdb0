"""The program on a pseudo-terminal."""

import json
import re
import subprocess
import termios

import pytest
from cli.program import CTRL_C, CTRL_D, ENTER, ESC, EXECUTABLE, PATIENCE, UP, is_running
from support.server import Arguments, Call, Drop, Gate, HttpError, Thinking, Tokens


def test_a_call_is_seen_being_written_and_running_while_the_model_goes_on(program):
    written, talking = Gate(), Gate()
    waits = '["sh", "-c", "echo started; until [ -e go ]; do sleep 0.01; done"]}'
    program.serve(
        [Call("RunCommand", '{"argv": '), written, Arguments(waits), "Still **talking**", talking, " here."],
        ["Done.", Tokens(input=1_000_000, output=0)],
    )
    terminal = program.open("agent", "--yes", "-m", "openai:gpt-4o", "Go", columns=60)
    terminal.see("RunCommand  writing")
    written.open()
    terminal.see("Still talking")
    terminal.see("\n  started")
    assert re.search(r"RunCommand sh -c .*… +running \d", terminal.text)
    (program.folder / "go").touch()
    terminal.see("✓ RunCommand")
    talking.open()
    assert terminal.exit_code() == 0
    assert "running" not in terminal.text
    assert terminal.text.count("Still talking") == 1
    assert re.search(r"Done.\n\n2 steps · 1,000,010 tokens in, 5 out · \$2.50 · [\d.]+s$", terminal.text)
    assert termios.tcgetattr(terminal.descriptor)[3] & termios.ECHO


@pytest.mark.real
def test_each_diff_is_of_the_file_as_the_earlier_calls_left_it(program):
    file = program.folder / "a.txt"
    edit = {"file_path": "a.txt", "search": "one", "replace": "two"}
    server = program.serve(
        [
            Call("WriteFile", {"file_path": "a.txt", "content": "one\n"}),
            Call("EditFile", edit),
            Call("EditFile", edit | {"search": "absent from the file"}),
            Call("EditFile", edit | {"replace": "three"}),
        ],
        "Done.",
    )
    terminal = program.open("agent", "Go")
    terminal.see("+one")
    assert not file.exists()
    terminal.reply("Allow?", "y" + ENTER)
    terminal.see("  -one\n  +two")
    terminal.reply("Allow?", "no, count higher" + ENTER)
    terminal.see("  -one\n  +three")
    terminal.reply("Allow?", "Yes" + ENTER)
    assert terminal.exit_code() == 0
    assert file.read_text() == "three\n"
    assert re.search(r"✓ EditFile a.txt .*\n  -one\n  \+three\n", terminal.text)
    _, denied, failed, _ = server.requests[1].results
    assert "denied this call: count higher" in denied
    assert "not found" in failed
    assert "denied" not in failed


@pytest.mark.real
def test_always_covers_one_program_for_one_chat(program):
    def touch(name):
        return Call("RunCommand", {"argv": ["touch", name]})

    remove = Call("RunCommand", {"argv": ["rm", "a"]})
    program.serve(touch("a"), "First.", [touch("b"), remove], "Second.", touch("c"), "Third.")
    terminal = program.open("agent")
    terminal.reply(">", "One" + ENTER)
    terminal.see('argv: ["touch", "a"]')
    terminal.reply("Allow?", "a" + ENTER)
    terminal.see("First.")
    terminal.reply(">", "Two" + ENTER)
    terminal.see('argv: ["rm", "a"]')
    terminal.reply("Allow?", "n" + ENTER)
    terminal.see("Second.")
    terminal.reply(">", "/new" + ENTER + "Three" + ENTER)
    terminal.see('argv: ["touch", "c"]')
    terminal.reply("Allow?", CTRL_C)
    terminal.see("Interrupted")
    terminal.reply(">", CTRL_D)
    assert terminal.exit_code() == 0
    assert sorted(file.name for file in program.folder.iterdir()) == ["a", "b"]
    assert "Two" not in program.server.requests[-1].text


@pytest.mark.real
def test_a_message_is_no_answer_whether_typed_before_a_request_or_at_it(program):
    gate = Gate()
    touch = Call("RunCommand", {"argv": ["touch", "made"]})
    server = program.serve(["Thinking.", gate, touch], Call("RunCommand", {"argv": ["mkdir", "made"]}))
    terminal = program.open("agent")
    terminal.reply(">", "Go" + ENTER)
    terminal.see("Thinking.")
    terminal.type("y" + ENTER + "and")
    gate.open()
    terminal.reply("Allow?", ENTER)
    terminal.see("Type y, a, n, or n and a reason.")
    terminal.reply("Allow?", " now read the docs" + ENTER)
    terminal.see("That goes to the model as a message.")
    terminal.reply("Allow?", "n" + ENTER)
    terminal.see('["mkdir", "made"]')
    terminal.reply("Allow?", "and the")
    terminal.reply("Allow? and the", ESC)
    terminal.reply("> and the", CTRL_C + CTRL_D)
    assert terminal.exit_code() == 0
    assert not (program.folder / "made").exists()
    assert server.requests[1].turns[-1]["content"][-1]["text"].endswith("and now read the docs")


@pytest.mark.real
def test_a_request_shows_a_scripts_lines_folds_a_new_file_and_lapses_if_the_file_changes(program):
    file = program.folder / "a.txt"
    file.write_text("old\n")
    server = program.serve(
        [
            Call("RunCommand", {"argv": ["sh", "-c", "cd /\nls"]}),
            Call("WriteFile", {"file_path": "long.txt", "content": "".join(f"{n}\n" for n in range(100))}),
            Call("WriteFile", {"file_path": "a.txt", "content": "new\n"}),
        ],
        "Done.",
    )
    terminal = program.open("agent", "Go")
    terminal.see('    "-c"\n  ┌ cd /\n  │ ls\n  (y)es · (n)o [reason] · (a)lways allow this exact command')
    terminal.reply("Allow?", "n too wide" + ENTER)
    terminal.see("… 83 more lines")
    assert "+99" not in terminal.text
    terminal.reply("Allow?", "v" + ENTER)
    terminal.see("+99")
    terminal.reply("Allow?", "y" + ENTER)
    terminal.see("+new")
    file.write_text("old\nunseen\n")
    terminal.reply("Allow?", "y" + ENTER)
    assert terminal.exit_code() == 0
    assert file.read_text() == "old\nunseen\n"
    denied, written, lapsed = server.requests[1].results
    assert denied.endswith(": too wide")
    assert "Wrote" in written
    assert "changed after its diff was shown" in lapsed


@pytest.mark.real
def test_a_question_is_asked_on_the_terminal_while_the_answer_goes_to_a_pipe(program):
    server = program.serve(Call("AskUser", {"question": "Which colour?"}), "**Blue** it is.")
    terminal = program.open("agent", "Paint it", stdout=subprocess.PIPE)
    terminal.see("Which colour?")
    terminal.reply("Answer:", "blue" + ENTER)
    assert terminal.exit_code() == 0
    assert server.requests[1].results == ["blue"]
    assert terminal.text.count("Which colour?") == 1
    assert terminal.process.stdout.read() == b"**Blue** it is.\n"


@pytest.mark.real
def test_looking_needs_no_approval_and_the_model_reads_what_it_can_use(program):
    lines = "".join(f"line {n}\n" for n in range(5_000))
    old = ("// Расчёт общей суммы заказа для клиента\r\n" * 9).encode("cp1251")
    files = {"long.txt": lines.encode(), "old.c": old, "p.png": b"\x89PNG\r\n\x1a\n\0\0"}
    for name, data in {**files, ".gitignore": b"*.log", "a.log": b"line 4999"}.items():
        (program.folder / name).write_bytes(data)
    noisy = r"printf '\033[31m1%%\rdone\033[m\n'; sleep 600 &"
    calls = [Call("SearchFiles", {"pattern": "line 4999"})]
    encodings = {"old.c": "cp1251"}
    calls += [Call("ReadFile", {"file_path": name, "encoding": encodings.get(name)}) for name in files]
    calls += [Call("RunCommand", {"argv": argv}) for argv in (["sh", "-c", noisy], ["sh", "x", "|", "wc"])]

    def script(request):
        if request.number == 1:
            return Call("WriteFile", {"file_path": "old.c", "content": request.results[2]})
        return "Done." if request.number else calls

    server = program.serve(script=script)
    terminal = program.open("agent", "-m", "openai:gpt-4o", "--allow", "sh", "--allow", "WriteFile", "Go")
    assert terminal.exit_code() == 0
    found, page, text, _, output, hint, written = server.requests[2].results
    assert found == "long.txt:5000:line 4999"
    assert re.search(r"\[Lines 1-1\d{3} of 5000 shown", page)
    assert text.endswith("клиента\n\n[Encoding: cp1251]")
    assert "data:image/png" in server.requests[1].text
    assert re.search(r"ended \(sleep\).*\ndone\n$", output)
    assert "There is no shell" in hint
    assert written.startswith("Wrote")
    assert (program.folder / "old.c").read_bytes() == old


@pytest.mark.real
def test_ctrl_c_kills_the_command_and_keeps_the_chat(program):
    argv, started = program.sleeper()
    server = program.serve(Call("RunCommand", {"argv": argv}), HttpError(400), "Still here.")
    terminal = program.open("agent", "--yes")
    terminal.reply(">", "Sleep" + ENTER)
    terminal.see("running")
    pid = started()
    terminal.type(CTRL_C)
    terminal.see("Interrupted")
    assert not is_running(pid)
    terminal.reply(">", "Fail" + ENTER)
    terminal.see("Scripted 400")
    terminal.reply(">", "abandoned" + CTRL_C + "Are you there?" + ENTER)
    terminal.see("Still here.")
    terminal.reply(">", CTRL_D)
    assert terminal.exit_code() == 0
    assert "Sleep" in server.requests[2].text
    assert "stopped" in server.requests[2].results[0]
    assert "abandoned" not in server.requests[2].text


@pytest.mark.real
def test_the_chat_has_paste_commands_history_and_can_be_continued(program):
    server = program.serve("First answer.", "Second answer.")
    program.configure('model = "openai:configured"')
    terminal = program.open("agent")
    terminal.reply(">", "/modle" + ENTER)
    terminal.see("Did you mean '/model'?")
    terminal.reply(">", "/model hiaku" + ENTER)
    terminal.see("Did you mean 'haiku'?")
    terminal.reply(">", "/model openai:gpt-4o" + ENTER)
    terminal.see("The model is openai:gpt-4o.")
    terminal.reply(">", "\x1b[200~/etc/hosts has\rtwo lines\x1b[201~" + ENTER)
    terminal.see("First answer.")
    terminal.reply(">", "/cost" + ENTER + CTRL_D)
    assert terminal.exit_code() == 0
    assert terminal.text.count("1 step · 10 tokens in, 5 out") == 2
    assert server.requests[0].body["model"] == "gpt-4o"
    assert server.requests[0].turns[-1]["content"] == "/etc/hosts has\ntwo lines"

    terminal = program.open("agent", "--continue")
    terminal.see("after 2 messages.\n\n> /etc/hosts has\ntwo lines\n\nFirst answer.")
    terminal.reply(">", UP + UP)
    terminal.reply("two lines", ENTER)
    terminal.see("Second answer.")
    assert server.requests[1].text.count("two lines") == 2
    assert server.requests[1].body["model"] == "gpt-4o"
    assert (program.data / "messages").stat().st_mode & 0o077 == 0


@pytest.mark.real
def test_escapes_and_markup_are_shown_as_text_and_no_color_holds(program):
    odd = "[red]x[/red]\x1b[2J\x9b\u202e"
    shown = r"[red]x[/red]\x1b[2J\x9b\u202e"
    (program.folder / "odd.txt").write_text(odd)
    program.serve(
        [
            Thinking(f"thought {odd}"),
            f"said {odd} <b>tag</b> &#x202e;",
            Call("ReadFile", {"file_path": "odd.txt"}),
            Call("WriteFile", {"file_path": "new.txt", "content": f"{odd}\rhidden\n"}),
            Call("RunCommand", {"argv": ["echo", odd, "z" * 100]}),
        ],
        HttpError(400, {"error": {"message": odd}}),
    )
    program.env["NO_COLOR"] = "1"
    terminal = program.open("agent", "--verbose", "Go", columns=40)
    terminal.see(f"+{shown}")
    terminal.reply("Allow?", "n" + ENTER)
    terminal.see("? RunCommand")
    terminal.reply("Allow?", "n" + ENTER)
    assert terminal.exit_code() == 1
    for expected in (f"thought {shown}", f"said {shown}", "<b>tag</b>", "&#x202e;", f"\n  {shown}"):
        assert expected in terminal.text
    assert r'["echo", "[red]x[/red]\u001b[2J\x9b\u202e", "' + "z" * 100 in terminal.text.replace("\n↪ ", "")
    assert not re.search("\x1b\\[2J|\x9b|\u202e", terminal.raw.decode())
    assert not re.search(rb"\x1b\[(\d+;)*[349][0-8](;\d+)*m", terminal.raw)


@pytest.mark.real
def test_a_retry_takes_back_the_unfinished_text(program):
    seen = Gate()
    program.serve(["A false start", seen, Drop()], "The answer.")
    terminal = program.open("complete", "Go")
    terminal.see("A false start")
    seen.open()
    assert terminal.exit_code() == 0
    assert "false start" not in terminal.text
    assert "Trying again" in terminal.text.replace("\n", " ")
    assert "The answer." in terminal.text


@pytest.mark.real
def test_closing_the_window_ends_the_command_and_saves_the_chat(program):
    argv, started = program.sleeper()
    server = program.serve(Call("RunCommand", {"argv": argv}), "Going on.")
    terminal = program.open("agent", "--yes")
    terminal.reply(">", "Sleep" + ENTER)
    terminal.see("running")
    pid = started()
    terminal.hang_up()
    assert terminal.process.wait(PATIENCE) == 129
    assert not is_running(pid)
    program.run("agent", "--continue")
    assert "stopped" in server.requests[1].results[0]


@pytest.mark.real
def test_a_scripts_calls_show_under_it_and_are_approved_one_by_one(program):
    (program.folder / "a.txt").write_text("one")
    written = Gate()
    code = """text = await ReadFile(file_path="a.txt")
await WriteFile(file_path="b.txt", content=text.upper())
await RunCommand(argv=["sh", "-c", "until [ -e go ]; do sleep 0.01; done"])
await RunCommand(argv=["git", "push"])
"""
    arguments = json.dumps({"code": code})
    cut = arguments.index("await WriteFile") + 5
    later = Call("WriteFile", {"file_path": "c.txt", "content": "later"})
    server = program.serve(
        [Call("RunScript", arguments[:cut]), written, Arguments(arguments[cut:]), later], "Done."
    )
    terminal = program.open("agent", "--scripts", "--allow", "sh", "--deny", "git push", "Go")
    terminal.see("▸ RunScript\n  ✓ ReadFile a.txt")
    terminal.see("RunScript  writing")
    written.open()
    terminal.see("+ONE")
    terminal.reply("Allow?", "y" + ENTER)
    terminal.see("until [")
    assert re.search(r"\n. RunScript .*\n  . RunCommand sh", terminal.text)
    (program.folder / "go").touch()
    terminal.see("+later")
    terminal.reply("Allow?", "y" + ENTER)
    assert terminal.exit_code() == 0
    assert re.search(
        r"\n  ✓ WriteFile b.txt.*\n  ⊘ RunCommand git push.*\n✗ RunScript", terminal.text, re.DOTALL
    )
    assert (program.folder / "b.txt").read_text() == "ONE"
    assert "forbid git push" in server.requests[1].results[0]


@pytest.mark.real
def test_a_terminal_that_has_stalled_does_not_hold_up_a_signal(program):
    argv, started = program.sleeper()
    program.serve([*["word " * 200 + "\n\n"] * 200, Call("RunCommand", {"argv": argv})])
    terminal = program.open("agent", "--yes", "Go")
    pid = started()
    terminal.process.terminate()
    assert terminal.process.wait(PATIENCE) == 143
    assert not is_running(pid)
    assert termios.tcgetattr(terminal.descriptor)[3] & termios.ICANON


@pytest.mark.real
def test_ctrl_z_gives_the_shell_its_cursor_back(program):
    gate = Gate()
    program.serve(["Before", gate, " and after."])
    program.env["PS1"] = "$ "
    terminal = program.open("--norc", executable="bash")
    terminal.reply("$", f"{EXECUTABLE} complete Go" + ENTER)
    terminal.see("Before")
    assert terminal.screen.cursor.hidden
    terminal.type("\x1a")
    terminal.see("Stopped")
    assert not terminal.screen.cursor.hidden
    gate.open()
    terminal.reply("$", "fg; exit" + ENTER)
    assert terminal.exit_code() == 0
    assert "Before and after." in terminal.text


@pytest.mark.real
def test_an_image_is_attached_in_a_chat_and_an_object_is_shown(program):
    (program.folder / "a b.png").write_bytes(b"\x89PNG picture")
    (program.folder / "s.json").write_text('{"type": "object", "required": ["size"]}')
    server = program.serve('{"size": 2}')
    terminal = program.open("agent", "--schema", "s.json")
    terminal.reply(">", "/image absent.png" + ENTER)
    terminal.see("No such file")
    terminal.reply(">", "/image 'a b.png'" + ENTER + "How big?" + ENTER)
    terminal.see('{\n  "size": 2\n}')
    terminal.reply(">", "/exit" + ENTER)
    assert terminal.exit_code() == 0
    assert "image/png" in server.requests[0].text


@pytest.mark.real
def test_an_answer_taller_than_the_window_is_shown_once(program):
    gates = [Gate() for _ in range(4)]
    parts = [[*(f"line_{10 * n + i} = 0\n" for i in range(10)), gate] for n, gate in enumerate(gates)]
    program.serve(["```python\n", *(item for part in parts for item in part), "```\nThe end."])
    terminal = program.open("complete", "Go", rows=8)
    for n, gate in enumerate(gates):
        terminal.see(f"line_{10 * n + 9} =")
        gate.open()
    assert terminal.exit_code() == 0
    assert terminal.text.startswith("".join(f"line_{n} = 0\n" for n in range(40)) + "\nThe end.")
