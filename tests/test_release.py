"""Programs keep working: the last release's manual and examples, on today's package.

Only what CHANGELOG.md names is left out. It names a file, or the Nth Python block of a page, like this:

    No longer runs: `examples/web_agent.py`, `docs/history.md#2`.
"""

import io
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from support.shared import missing

RELEASE = "84f21f2"
ROOT = Path(__file__).parents[1]
MANUAL = "tests/test_docs.py::test_an_example_runs"
# The release's own tests run each program: a test file of its, and a `-k` expression.
PROGRAMS = {
    "docs/cli.md": ("tests/cli/test_manual.py", "test_the_examples_run"),
    "examples/chat_backend.py": ("tests/test_programs.py", "test_a_chat"),
    "examples/coding_agent.py": ("tests/test_programs.py", "coding_agent"),
    "examples/durable.py": ("tests/integrations/durable/test_crashes.py", "test_the_example"),
    "examples/email_draft.py": ("tests/test_examples.py", "email_draft"),
    "examples/extractor.py": ("tests/test_programs.py", "extractor"),
    "examples/mcp_tools.py": ("tests/integrations/test_mcp_server.py", "test_the_example"),
    "examples/overlap.py": ("tests/test_examples.py", "overlap"),
    "examples/script.py": ("tests/scripts/test_pausing.py", "test_the_example"),
    "examples/support_agent.py": ("tests/test_programs.py", "refund"),
    "examples/traces.py": ("tests/integrations/test_otel.py", "test_the_example"),
    "examples/weather.py": ("tests/test_examples.py", "weather"),
    "examples/web_agent.py": ("tests/integrations/test_ag_ui.py", "example"),
}


def named_in(changelog):
    lists = re.findall(r"No\s+longer\s+runs?:((?:[\s,]*(?:and\s+)?`[^`]+`)+)", changelog)
    return set(re.findall(r"`([^`]+)`", "".join(lists)))


CHANGELOG = ROOT / "CHANGELOG.md"
LEFT_OUT = named_in(CHANGELOG.read_text(encoding="utf-8")) if CHANGELOG.exists() else set()


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Its source is left out, so its tests import the package that is installed."""
    parts = ["README.md", "docs", "examples", "tests", "pyproject.toml"]
    archive = subprocess.run(["git", "archive", RELEASE, *parts], cwd=ROOT, capture_output=True)
    if archive.returncode:
        missing(f"needs the git history, with {RELEASE}")
    folder = tmp_path_factory.mktemp("release")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(folder, filter="data")
    # Private modules may move. The tests in this file that use them are not run.
    tests = folder / "tests" / "cli" / "test_manual.py"
    tests.write_text(re.sub(r"from midstream\._.*", "", tests.read_text(encoding="utf-8")), encoding="utf-8")
    return folder


@pytest.fixture(scope="module")
def blocks(release):
    """The id of the release's test for each Python block, by the name that the changelog would give it."""
    return {
        f"{page.relative_to(release).as_posix()}#{number}": f"{MANUAL}[{page.stem}-{number}]"
        for page in [release / "README.md", *release.glob("docs/*.md")]
        for number in range(1, page.read_text(encoding="utf-8").count("\n```python\n") + 1)
    }


def run_tests(folder, *arguments):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", *arguments]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_only_a_list_after_the_set_words_leaves_something_out():
    changelog = (
        "See `a.py`. No longer\nruns: `b.py`, `c.md#1` and\n  `d.md#2`. Pass `e`. No longer run: `f.py`."
    )
    assert named_in(changelog) == {"b.py", "c.md#1", "d.md#2", "f.py"}


def test_every_example_is_run_and_the_changelog_names_only_what_the_release_had(release, blocks):
    assert {f"examples/{path.name}" for path in release.glob("examples/*.py")} <= PROGRAMS.keys()
    assert LEFT_OUT - blocks.keys() - PROGRAMS.keys() == set()


@pytest.mark.real
@pytest.mark.timeout(1200)
def test_its_manual_runs(release, blocks):
    run_tests(release, MANUAL, *(f"--deselect={blocks[name]}" for name in LEFT_OUT & blocks.keys()))


@pytest.mark.real
@pytest.mark.timeout(400)
@pytest.mark.parametrize("name", PROGRAMS)
def test_its_program_runs(release, name):
    if name in LEFT_OUT:
        pytest.skip("CHANGELOG.md gives the upgrade step")
    file, keywords = PROGRAMS[name]
    run_tests(release, file, "-k", keywords)
