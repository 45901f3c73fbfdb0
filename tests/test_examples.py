"""The short examples, run as a user runs them. Those of an integration are tested beside it."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from jupyter_client.manager import start_new_kernel
from support.obliging import obliging
from support.server import Server

ROOT = Path(__file__).parents[1]


def run_example(name, env=()):
    done = subprocess.run(
        [sys.executable, "-W", "error", ROOT / "examples" / name],
        env={**os.environ, **dict(env)},
        capture_output=True,
        text=True,
        check=False,
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_overlap_runs_every_call_both_ways():
    eager, held = run_example("overlap.py").split("eager=False")
    for output in (eager, held):
        assert sorted(re.findall(r"finished (\w+)", output)) == [f"call_{n}" for n in range(4)]
        assert "All four are done." in output


def test_weather_prints_the_report_as_json():
    with Server(obliging) as server:
        streamed, conclusion = run_example("weather.py", server.env).splitlines()
    assert json.loads(streamed)["weather"].keys() == {"temperature", "humidity", "conditions"}
    assert conclusion == "Conditions: sample"


def test_email_draft_reports_each_step():
    with Server(obliging) as server:
        lines = run_example("email_draft.py", server.env).splitlines()
    assert lines[:3] == ["Step 1: ['find_address']", "Step 2: the answer", "To: sample"]


@pytest.mark.real
def test_the_readmes_example_runs_in_a_jupyter_kernel(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(encoding="utf-8"), re.DOTALL)[1]
    awaited = "print(await agent.ask_and_collect('And for 20 MB?'))"
    with Server(obliging) as server:
        manager, client = start_new_kernel(cwd=tmp_path, env={**os.environ, **server.env})
        try:
            outputs = []
            for cell in (code, awaited):
                messages = []
                reply = client.execute_interactive(cell, timeout=30, output_hook=messages.append)
                assert reply["content"]["status"] == "ok"
                streams = [message["content"] for message in messages if message["msg_type"] == "stream"]
                assert {stream["name"] for stream in streams} == {"stdout"}
                outputs.append("".join(stream["text"] for stream in streams))
        finally:
            client.stop_channels()
            manager.shutdown_kernel(now=True)
    assert outputs[0] == "Let me see. \n[floppy_disks gave 174]\nHere is the answer."
    assert outputs[1].endswith("Here is the answer.\n")
