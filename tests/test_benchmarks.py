"""The benchmarks still run, and still notice a wrong output. No figure is judged here."""

import subprocess
import sys
from pathlib import Path

import pytest
from support.shared import shared_path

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
    sections = ["peers", "overlap", "paths", "objects", "memory", "crowd", "long", "soak", "edits"]
    sections += ["versions"]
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


def test_a_run_replaces_its_section_and_the_summary_names_misses_and_failures(tmp_path):
    page = tmp_path / "page.md"
    marks = [f"<!-- {name} -->\nold\n<!-- /{name} -->" for name in ("summary", "crowd", "soak")]
    page.write_text("\nProse.\n".join(marks), "utf-8")
    code = """
import pathlib, sys, report, run

report.PAGE = pathlib.Path(sys.argv[1])
run.SECTIONS["crowd"] = lambda: [report.targets(("CPU", 1.6, 1.5), ("Memory", 1.5, 1.5))]
run.SECTIONS["soak"] = lambda: 1 / 0
sys.argv[1:] = ["soak", "crowd"]
run.main()
"""
    done = python("-c", code, page)
    assert done.returncode == 1
    assert "These sections failed: soak." in done.stderr
    text = page.read_text("utf-8")
    summary = text.partition("<!-- /summary -->")[0]
    assert "1 of the 2 targets" in summary
    assert "CPU is 1.600, against at most 1.5" in summary
    assert "`scripts/benchmark soak` failed" in summary
    assert "old" not in text
    assert text.count("Prose.") == 2


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("script", "words"), [("bfcl.py", "baseline: "), ("everyday.py", "tokens a second")])
def test_the_embedded_model_is_scored_at_a_tiny_size(script, words):
    shared_path("bfcl")
    done = python(script, "--tiny")
    assert done.returncode == 0, done.stderr
    assert words in done.stdout
