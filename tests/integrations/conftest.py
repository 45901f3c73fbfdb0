from contextlib import AsyncExitStack

import pytest
from integrations.hosting import hosted


@pytest.fixture
async def host():
    """Gives the URL of an app, which is served until the test ends."""
    async with AsyncExitStack() as stack:
        yield lambda app: stack.enter_async_context(hosted(app))
