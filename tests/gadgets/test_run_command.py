import asyncio
import os
import subprocess
import sys
import time
import tracemalloc

import pytest

from midstream import Agent
from midstream.testing import ScriptedModel

# Ignores SIGTERM, as does its child. Both hold the output pipe, and the FIFO named in $0.
STUBBORN = 'trap "" TERM; exec 3>"$0"; sleep 60 & echo started; '


@pytest.fixture
def run(workspace):
    return lambda *argv, **options: workspace.run_command.invoke({"argv": argv, **options})


async def test_status_and_output(run, root):
    (root / "sub").mkdir()
    assert (await run("echo", "$HOME; *")).result == "Exit status 0.\n$HOME; *\n"
    assert (await run("pwd", cwd="sub")).result == f"Exit status 0.\n{root}/sub\n"
    assert (await run("sh", "-c", "echo a; echo b >&2; exit 3")).error == "Exit status 3.\na\nb\n"
    assert (await run("sh", "-c", "kill -9 $$")).error == "Killed by signal 9. No output."
    assert (await run("printf", r"\377ok")).result.endswith("\ufffdok")


async def test_what_cannot_start(run):
    assert "no shell" in (await run("ls -l")).error
    assert "Cannot run" in (await run("echo", "a\0b")).error
    assert "'nowhere'" in (await run("ls", cwd="nowhere")).error
    assert "argv" in (await run()).error


@pytest.fixture
def typed_input():
    """Give this process something to read: under pytest its standard input is empty anyway."""
    saved, (reading, writing) = os.dup(0), os.pipe()
    os.write(writing, b"typed")
    os.close(writing)
    os.dup2(reading, 0)
    yield
    os.dup2(saved, 0)
    os.close(saved)
    os.close(reading)


async def test_no_input_no_pager_and_no_keys(run, monkeypatch, typed_input):
    monkeypatch.setenv("OPENAI_API_KEY", "secret")
    monkeypatch.setenv("PAGER", "less")
    monkeypatch.setenv("KEPT", "yes")
    result = await run("sh", "-c", 'cat; echo "[$OPENAI_API_KEY] $PAGER $KEPT"')
    assert result.result == "Exit status 0.\n[] cat yes\n"


@pytest.mark.real
async def test_200_megabytes_of_output_take_no_memory(run):
    script = "print('first')\nfor _ in range(2000): print('x' * 99_999)\nprint('last')"
    tracemalloc.start()
    try:
        result = await run(sys.executable, "-c", script)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 6_000_000
    assert result.result.startswith("Exit status 0.\nfirst\n")
    assert result.result.endswith("x\nlast\n")
    assert "[199000011 characters left out]" in result.result


async def test_a_timeout_kills_the_group_and_keeps_the_output(run, all_ended):
    result = await run("sh", "-c", STUBBORN + "wait", "alive", timeout=0.5)
    assert result.error.startswith("Timed out after 0.5 s")
    assert result.error.endswith("started\n")
    assert all_ended()


async def test_a_child_left_behind_does_not_hold_up_the_result(run, all_ended):
    assert (await run("sh", "-c", STUBBORN, "alive")).result == (
        "Exit status 0. Its background processes were ended (sleep): "
        "to keep one, run it with background=true and without &.\nstarted\n"
    )
    assert all_ended()


async def test_output_is_progress_and_a_cancelled_run_keeps_it(workspace, all_ended):
    call = ScriptedModel.call("RunCommand", {"argv": ["sh", "-c", STUBBORN + "wait", "alive"]})
    reports = []
    async with Agent(ScriptedModel([call]), gadgets=workspace).run("Go.") as run:
        async for event in run:
            if event.type == "gadget_progress":
                reports.append(event.message)
                run.cancel()
    assert all_ended()
    assert (reports, run.result.stop_reason) == (["started\n"], "cancelled")
    [result] = run.result.gadget_results
    assert result.status == "interrupted"
    assert result.error.endswith("The command was stopped.\nstarted\n")


# Children in a group of their own, in a session of their own, and orphaned. The last one says "started".
SCATTERED = """exec 3>alive; timeout 60 sleep 60 & setsid sleep 60 &
(setsid sh -c 'trap "" TERM; echo started; exec sleep 60' &); wait"""


async def test_a_cancel_ends_other_groups_sessions_and_orphans(workspace, all_ended):
    call = ScriptedModel.call("RunCommand", {"argv": ["sh", "-c", SCATTERED]})
    async with Agent(ScriptedModel([call]), gadgets=workspace).run("Go.") as run:
        async for event in run:
            if event.type == "gadget_progress":
                run.cancel()
    assert all_ended()


async def test_a_timeout_holds_while_the_event_loop_is_blocked(run, root, all_ended):
    running = asyncio.create_task(run("sh", "-c", "exec 3>alive; touch up; setsid sleep 60", timeout=1))
    while not (root / "up").exists():
        await asyncio.sleep(0.01)
    assert all_ended()
    assert (await running).error.startswith("Timed out")


@pytest.mark.real
def test_no_command_outlives_a_killed_program(root, all_ended):
    script = "import asyncio, sys, midstream.gadgets as g\n"
    script += "asyncio.run(g.RunCommand.invoke({'argv': sys.argv[1:]}))"
    command = SCATTERED.replace("echo started", "touch up")
    with subprocess.Popen([sys.executable, "-c", script, "sh", "-c", command], cwd=root) as program:
        while not (root / "up").exists() and program.poll() is None:
            time.sleep(0.01)
        program.kill()
    assert all_ended()


async def test_a_child_may_finish_writing_and_signals_are_as_a_shell_leaves_them(run):
    assert (
        await run("sh", "-c", "(sleep 0.05; echo late) & yes | head -1")
    ).result == "Exit status 0.\ny\nlate\n"
    assert (await run("sh", "-c", "kill 0")).error == "Killed by signal 15. No output."


@pytest.mark.parametrize("pause", [0, 0.002])
async def test_colours_and_overwritten_lines_are_dropped_however_the_output_is_split(run, pause):
    output = "\x1b[1;31mred\x1b(B\x1b[m\r\n1%\r50%\r\x1b[Kdone\n"
    output += "\x1b]8;;u\x1b\\link\x1b]8;;\a\nold\x1b[2K\x1b[1Gnew 10%\b\b\b99%"
    script = f"import time\nfor c in {output!r}: print(c, end=''); time.sleep({pause})"
    assert (await run(sys.executable, "-c", script)).result == "Exit status 0.\nred\r\ndone\nlink\nnew 99%"


async def test_a_progress_bar_does_not_push_out_the_output(run):
    script = "print('first'); print('\\r50%' * 50_000 + '\\r100%'); print('last')"
    assert (await run(sys.executable, "-c", script)).result == "Exit status 0.\nfirst\n100%\nlast\n"


@pytest.mark.parametrize(
    ("argv", "hinted"),
    [
        (["echo", "a", ">", "f"], True),
        (["ls", "|", "wc"], True),
        (["ls", "*.py"], True),
        (["ls", "$HOME"], True),
        (["A=1", "ls"], True),
        (["cd", "nowhere"], True),
        (["echo", "a", ">out.txt"], True),
        (["echo", "$HOME"], True),
        (["sh", "-c", "$NOTHING; false"], False),
        (["find", ".", "-name", "*.py", "-exec", "true", ";"], False),
        (["sh", "-c", "ls *.py | false"], False),
    ],
)
async def test_shell_syntax_gets_a_hint(run, argv, hinted):
    assert ('["sh", "-c"' in (await run(*argv)).text) == hinted


async def test_git_fails_at_once_where_it_wants_an_editor_and_the_hint_works(run, monkeypatch):
    monkeypatch.setenv("GIT_EDITOR", "sleep 60 #")
    git = ("git", "-c", "user.name=a", "-c", "user.email=a@example.com")
    await run("git", "init", "-q")
    await run(*git, "commit", "--allow-empty", "-m", "first")
    amend = ("commit", "--allow-empty", "--amend")
    assert "env GIT_EDITOR=true" in (await run(*git, *amend)).error
    assert "Nobody can use an editor" in (await run(*git, "rebase", "-i", "--root")).error
    assert (await run("env", "GIT_EDITOR=true", *git, *amend)).status == "ok"
    assert (await run(*git, "-c", "core.editor=true", *amend)).status == "ok"


async def test_an_editor_is_not_started(run):
    assert "Use ReadFile and EditFile" in (await run("vim", "notes")).error
    assert "Use ReadFile and EditFile" in (await run("code", "--wait", "notes")).error


async def test_a_question_for_a_password_fails_at_once(run, monkeypatch):
    monkeypatch.setenv("GIT_ASKPASS", "sleep")
    git = await run("sh", "-c", "printf 'protocol=https\\nhost=example.invalid\\n' | git credential fill")
    assert "Nobody can type a password" in git.error
    asked = await run(sys.executable, "-c", "import getpass; getpass.getpass()")
    assert "Nobody can type a password" in asked.error
    assert "Nobody" not in (await run("sh", "-c", "echo test_password_editor failed; false")).error
