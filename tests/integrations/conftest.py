from contextlib import AsyncExitStack

import pytest
from integrations.clients import install
from integrations.hosting import hosted


@pytest.fixture
async def host():
    """Gives the URL of an app, which is served until the test ends."""
    async with AsyncExitStack() as stack:
        yield lambda app: stack.enter_async_context(hosted(app))


@pytest.fixture(scope="session")
def node_modules(tmp_path_factory):
    return install(tmp_path_factory.mktemp("node"))
