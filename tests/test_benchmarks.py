"""The benchmarks still run, and still notice a wrong output. No figure is judged here."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(sys.platform != "linux", reason="the benchmarks read /proc"),
    pytest.mark.timeout(240),
]


def python(*arguments):
    return subprocess.run(
        [sys.executable, *arguments], cwd=ROOT / "benchmarks", capture_output=True, text=True
    )


def test_our_side_runs_at_a_tiny_size_and_writes_nothing():
    sections = ["peers", "paths", "objects", "memory", "crowd", "long", "soak", "versions"]
    page = (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    done = python("run.py", "--tiny", *sections)
    assert done.returncode == 0, done.stderr
    for section in sections:
        assert f"## {section} " in done.stdout
        assert f"<!-- {section} -->" in page
    assert (ROOT / "docs" / "benchmarks.md").read_text("utf-8") == page


def test_a_contender_that_loses_text_fails_its_trial():
    code = """
import asyncio, contenders, scenes, trials

async def ask(prompt, on_text):
    on_text("The ")

contenders.lossy = lambda url, gadgets: ask
asyncio.run(trials.converse(None, scenes.Job("text", 2), "lossy"))
"""
    assert "Wrong text: got 'The ', wanted 'The sun '" in python("-c", code).stderr


def test_the_edit_benchmark_runs_at_a_tiny_size():
    done = python("edits.py", "--tiny")
    assert done.returncode == 0, done.stderr
    assert "20-line miss in 500 lines" in done.stdout
