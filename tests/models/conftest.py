import os

import pytest

from midstream._core.credentials import KEY_VARIABLES


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch):
    for name in list(os.environ):
        if name in KEY_VARIABLES or name.upper().endswith(("_BASE_URL", "_PROXY", "MIDSTREAM_MODEL")):
            monkeypatch.delenv(name)
