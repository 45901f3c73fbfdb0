from contextlib import ExitStack

import pytest
from cli.program import Program
from support.shared import missing


@pytest.fixture
def program(tmp_path):
    with ExitStack() as cleanup:
        yield Program(tmp_path, cleanup)


@pytest.fixture
def here(program, monkeypatch):
    """For the readers alone, which need no process of their own."""
    for name in ("HOME", "XDG_CONFIG_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, program.env[name])
    monkeypatch.chdir(program.folder)
    return program.folder


@pytest.fixture
def mcp():
    try:
        import mcp
    except ImportError:
        missing("the mcp extra is not installed")
    return mcp
