import os
import select

import pytest
from support.shared import missing

from midstream import Agent, UsageError
from midstream.gadgets import Workspace
from midstream.testing import ScriptedModel


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch, tmp_path):
    """A failed command would name the secret variables of whoever runs the tests."""
    for name in set(os.environ) - {"PATH", "LANG", "LD_LIBRARY_PATH", "PYTHONPATH", "CI"}:
        if not name.startswith(("PYTEST", "MIDSTREAM_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(tmp_path.resolve() / "home"))


@pytest.fixture
def root(tmp_path):
    folder = tmp_path.resolve() / "project"
    folder.mkdir()
    return folder


@pytest.fixture
def workspace(root):
    return Workspace(root)


@pytest.fixture
def all_ended(root):
    """The FIFO `alive` gives its end of file only once every process that opened it has gone."""
    os.mkfifo(root / "alive")
    reader = os.open(root / "alive", os.O_RDONLY | os.O_NONBLOCK)
    yield lambda: select.select([reader], [], [], 10)[0] and os.read(reader, 1) == b""
    os.close(reader)


@pytest.fixture
def confined(root):
    try:
        return Workspace(root, sandbox=True)
    except UsageError as error:
        missing(str(error))


@pytest.fixture
def converse():
    """Run a model whose replies are these calls, or lists of calls."""

    def converse(gadgets, *replies, prompt="Go.", history=None, **options):
        queue = list(replies)

        def reply(request):
            calls = queue.pop(0) if queue else []
            calls = calls if isinstance(calls, list) else [calls]
            return [ScriptedModel.call(name, parameters) for name, parameters in calls] or "Done."

        return Agent(ScriptedModel(reply), gadgets=gadgets, **options).run(prompt, history=history)

    return converse
