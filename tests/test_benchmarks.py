"""The benchmarks still run, and still notice a wrong output. No figure is judged here."""

import re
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


@pytest.mark.parametrize(
    "sections",
    [
        ["peers", "objects", "memory", "crowd", "paths", "long", "soak", "search", "edits", "versions"],
        ["store", "throughput", "crashes", "growth", "chat"],
    ],
    ids=["unstored", "stored"],
)
def test_our_side_runs_at_a_tiny_size_and_writes_nothing(sections):
    """Scripts, durable runs and random kills are tried with their own tests."""
    written = [ROOT / "README.md", *(ROOT / "docs").glob("benchmarks.*")]
    before = [path.read_bytes() for path in written]
    done = python("run.py", "--tiny", *sections)
    assert done.returncode == 0, done.stderr
    assert re.findall(r"(?m)^## (\w+)", done.stdout) == sections
    assert [path.read_bytes() for path in written] == before


def test_a_contender_that_loses_text_fails_its_trial():
    code = """
import asyncio, contenders, scenes, trials

async def ask(prompt, on_text):
    on_text("The ")

contenders.lossy = lambda url, gadgets: ask
asyncio.run(trials.converse(None, scenes.Job("text", 2), "lossy"))
"""
    assert "Wrong text: got 'The ', wanted 'The sun '" in python("-c", code).stderr


def test_the_page_has_a_place_for_each_section_that_its_commands_write():
    page = (ROOT / "docs" / "benchmarks.md").read_text("utf-8")
    timed = python("-c", "import sections; print(*sections.TIMED)").stdout.split()
    rest = re.search(r"(?m)^scripts/benchmark ([\w ]+)# the rest of this page", page)[1].split()
    assert sorted(re.findall(r"<!-- (\w+) -->", page)) == sorted(timed + rest)


def test_the_step_whose_instructions_are_counted_runs():
    done = python("instructions.py", "--runs", "1")
    assert done.returncode == 0, done.stderr


def test_a_section_that_fails_or_hangs_loses_its_old_figures_and_the_others_go_on(tmp_path):
    page, readme = tmp_path / "page.md", tmp_path / "README.md"
    marks = [f"<!-- {name} -->\nold\n<!-- /{name} -->" for name in ("peers", "soak", "crowd")]
    crashes = "<!-- crashes -->\n{}<!-- /crashes -->".format
    page.write_text("\nProse.\n".join(marks) + crashes("A table\n"), "utf-8")
    readme.write_text(marks[0] + crashes(""), "utf-8")
    code = """
import pathlib, signal, sys, report, run

report.PAGE, report.README = map(pathlib.Path, sys.argv[1:])
run.SECTIONS.update(peers=lambda: 1 / 0, soak=signal.pause, crowd=lambda: ["new"])
seconds, run.SECONDS_FOR_A_SECTION = run.SECONDS_FOR_A_SECTION, 1
assert not run.run_section("soak")
run.SECONDS_FOR_A_SECTION, sys.argv[1:] = seconds, ["peers", "crowd"]
run.main()
"""
    done = python("-c", code, page, readme)
    assert done.returncode == 1
    assert done.stderr.endswith("To run them again: scripts/benchmark peers\n")
    text = page.read_text("utf-8")
    assert re.findall(r"benchmark (\w+)` failed", text + readme.read_text("utf-8")) == [
        "peers",
        "soak",
        "peers",
    ]
    assert "<!-- crowd -->\nnew\n" in text
    assert "old" not in text
    assert crashes("A table\n") in readme.read_text("utf-8")
    assert text.count("Prose.") == 2


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("script", "words"), [("bfcl.py", "baseline: "), ("everyday.py", "tokens a second")])
def test_the_embedded_model_is_scored_at_a_tiny_size(script, words):
    shared_path("bfcl")
    done = python(script, "--tiny")
    assert done.returncode == 0, done.stderr
    assert words in done.stdout
