"""Bad scripts: each is an error that the model reads, the run goes on, and no process is left."""

import asyncio
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import Probe, settle, told
from support.scripts import agent_with, outcome_of, script

from midstream._scripts import limits

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")


def interpreters():
    """The ids of those that this process started, even if they have only to be reaped."""
    found = []
    for stat in Path("/proc").glob("[0-9]*/stat"):
        try:
            pid, name, _, parent, *_ = stat.read_text().split()
        except OSError:
            continue
        found += [int(pid)] * (name == "(monty)" and parent == str(os.getpid()))
    return found


@pytest.fixture(autouse=True)
def no_process_is_left():
    yield
    assert interpreters() == []


@pytest.mark.parametrize(
    ("code", "lowered", "words"),
    [
        ("x = = 1", {}, "SyntaxError"),
        ("x = (1,", {}, "SyntaxError"),
        ("x = " + "(" * 5_000 + ")" * 5_000, {}, "SyntaxError"),
        ("while True: pass", {"SECONDS_FOR_STATEMENT": 0.1}, "time limit"),
        ("while True: await asyncio.sleep(61)", {}, "may sleep for 60 s"),
        ("while True: await read('a')", {"MAX_CALLS": 20}, "may make 20 calls"),
        ("while True: await read('x' * 600)", {"MAX_RESULT_CHARACTERS": 1000}, "more than 1,000 characters"),
        ("await read('x' * 10**7)", {}, "arguments of a call may have 10,000,000 characters"),
        ("x = await read('x' * 10**7)", {}, "This call of read did not run"),
        ("while True: await read('x' * 600)", {"MAX_ARGUMENT_CHARACTERS_IN_ALL": 1000}, "all calls 1,000"),
        ("await read([[]] * 10**6)", {}, "1,000,000 items"),
        ("x = [0] * 10**10", {}, "MemoryError"),
        ("def f(): f()\nf()", {}, "RecursionError"),
        ("while True: print('x' * 1000)", {}, "printed more than 1,000,000 characters"),
        ("x = [[[]]]\nfor i in range(200): x = [x]\nawait read(x)", {}, "cannot be used"),
        ("import os; os.environ", {}, "no files or environment"),
        ("import os; os.getenv('HOME')", {}, "no files or environment"),
        ("import subprocess", {}, "No module named 'subprocess'"),
        ("raise SystemExit", {}, "SystemExit"),
    ],
    ids=lambda value: str(value)[:30],
)
async def test_a_bad_script_is_an_error_after_what_came_before(code, lowered, words, monkeypatch):
    for name, value in lowered.items():
        monkeypatch.setattr(limits, name, value)
    work, read = Probe(), Probe("read", read_only=True)
    outcome = await outcome_of(f"await work('a')\n{code}\nawait work('b')", work.gadget, read.gadget)
    assert work.ran == ["a"]
    assert words in outcome.error
    assert '- work {"tag":"a"} ok' in outcome.error


async def test_a_file_cannot_be_read_or_written(tmp_path):
    path = tmp_path / "notes"
    path.write_text("private")
    for code in ("open({!r}).read()", "import pathlib; pathlib.Path({!r}).write_text('')"):
        assert "Line 1: PermissionError" in (await outcome_of(code.format(str(path)))).error
    assert path.read_text() == "private"


async def test_a_script_that_is_too_long_or_too_slow_in_all_is_refused(monkeypatch):
    assert "may have 1,000,000 characters" in (await outcome_of("x = 1\n" * 200_000)).error
    monkeypatch.setattr(limits, "SECONDS_FOR_SCRIPT", 0)
    assert "computed for more than 0 s" in (await outcome_of("x = 1")).error


async def test_runs_on_any_loop_share_the_processes_and_all_get_their_turn(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROCESSES", 2)
    counts = []

    async def count() -> None:
        counts.append(len(interpreters()))

    def on_another_loop():
        return asyncio.run(outcome_of("await count()", count))

    runs = [outcome_of("await count()", count) for _ in range(4)]
    outcomes = await asyncio.gather(*runs, *(asyncio.to_thread(on_another_loop) for _ in range(3)))
    assert [outcome.status for outcome in outcomes] == ["ok"] * 7
    assert max(counts) == 2


def calling(helper):
    return agent_with(script("await helper('Go')"), helper.as_gadget(name="helper"))


async def test_scripts_that_wait_for_sub_agents_scripts_never_deadlock(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROCESSES", 1)
    helpers = [agent_with(script("6 * 7")) for _ in range(2)]
    await asyncio.gather(*(calling(helper).run("Go") for helper in helpers))
    assert all("42" in told(helper) for helper in helpers)

    monkeypatch.setattr(limits, "SECONDS_FOR_PROCESS", 0.05)
    await calling(calling(innermost := agent_with(script("6 * 7")))).run("Go")
    assert "other scripts are running, which is the limit" in told(innermost)


async def test_a_script_that_is_stopped_in_the_queue_takes_no_place(monkeypatch):
    monkeypatch.setattr(limits, "MAX_PROCESSES", 1)
    work = Probe(held="a")
    first = asyncio.ensure_future(outcome_of("await work('a')", work.gadget))
    await work.started("a").wait()
    async for event in (run := agent_with(script("await work('b')"), work.gadget).run("Go")):
        if event.type == "gadget_call":
            await settle()
            run.cancel()
    work.release("a").set()
    await first
    assert (await outcome_of("await work('c')", work.gadget)).result == "did c"
    assert work.ran == ["a", "c"]


async def test_a_crashed_interpreter_is_an_error():
    def crash() -> None:
        (pid,) = interpreters()
        os.kill(pid, signal.SIGKILL)

    outcome = await outcome_of("await crash()\n1", crash)
    assert outcome.error.startswith("Line 1: The interpreter failed")
    assert "- crash {} ok" in outcome.error


async def test_a_stop_ends_an_endless_loop(monkeypatch):
    monkeypatch.setattr(limits, "SECONDS_FOR_STATEMENT", 3600)
    work = Probe()
    run = agent_with(script("await work('a')\nwhile True: pass"), work.gadget).run("Go")
    running = asyncio.ensure_future(run)
    await work.ended("a").wait()
    while Path(f"/proc/{interpreters()[0]}/stat").read_text().split()[13] in "012":  # ticks of CPU
        await asyncio.sleep(0.01)
    run.cancel()
    assert "line 2, and then the run stopped" in (await running).gadget_results[0].error


def test_a_program_exits_cleanly_and_pays_for_scripts_or_a_store_only_if_it_has_them():
    program = """
import sys
from midstream import Agent
from midstream.testing import ScriptedModel
Agent(ScriptedModel(["Hi"])).run("Go").wait()
assert not [name for name in sys.modules if "monty" in name or "scripts" in name or "._store" in name]
model = ScriptedModel([ScriptedModel.call("RunScript", {"code": "1 / 0"}), "Done."])
print(Agent(model, scripts=True).run("Go").wait().gadget_results[0].status)

def ping() -> None: ...
model = ScriptedModel([ScriptedModel.call("RunScript", {"code": "await ping()\\nwhile True: await ping()"})])
left_running = iter(Agent(model, gadgets=[ping], scripts=True).run("Go"))
while next(left_running).type != "gadget_result":
    pass
"""
    done = subprocess.run([sys.executable, "-W", "error", "-c", program], capture_output=True, text=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, "error\n", "")


@pytest.mark.real
def test_the_benchmark_runs():
    benchmark = Path(__file__).parents[2] / "benchmarks" / "scripts.py"
    done = subprocess.run([sys.executable, benchmark, "--tiny"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "| midstream, a script |" in done.stdout
