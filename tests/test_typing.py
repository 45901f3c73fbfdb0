"""User code type-checks: events narrow, gadgets keep their signatures, and output types come through."""

import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PROGRAMS = [ROOT / "tests" / "support" / "typed_program.py"]
MYPY = ["mypy", "--strict", "--cache-dir", f".mypy_cache/{sys.platform}"]  # as scripts/test has filled it
PYRIGHT = ["pyright", "--pythonpath", sys.executable]


@pytest.mark.real
@pytest.mark.timeout(300)
@pytest.mark.parametrize("checker", [MYPY, PYRIGHT], ids=["mypy", "pyright"])
def test_a_users_program_type_checks(checker, monkeypatch):
    monkeypatch.setenv("PYRIGHT_PYTHON_IGNORE_WARNINGS", "1")  # or it goes online to look for a newer one
    checked = subprocess.run(
        [sys.executable, "-m", *checker, *PROGRAMS], capture_output=True, text=True, cwd=ROOT
    )
    assert checked.returncode == 0, checked.stdout + checked.stderr
