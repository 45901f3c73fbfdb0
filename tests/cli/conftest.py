from contextlib import ExitStack

import pytest
from cli.program import Program


@pytest.fixture
def program(tmp_path):
    with ExitStack() as cleanup:
        yield Program(tmp_path, cleanup)
