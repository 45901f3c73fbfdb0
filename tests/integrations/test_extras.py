"""Importing an integration without its library."""

import importlib
import sys

import pytest

from midstream import MidstreamError


@pytest.mark.parametrize(
    ("module", "library", "extra"),
    [
        ("mcp", "mcp", "mcp"),
        ("otel", "opentelemetry", "otel"),
        ("ag_ui", "ag_ui", "ag-ui"),
        ("temporal", "temporalio", "temporal"),
    ],
)
def test_the_error_says_how_to_install_the_extra(module, library, extra, monkeypatch):
    name = f"midstream.integrations.{module}"
    for loaded in [loaded for loaded in sys.modules if loaded.startswith(name)]:
        monkeypatch.delitem(sys.modules, loaded)
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(ImportError, match=rf'pip install "\.\[{extra}\]"') as failure:
        importlib.import_module(name)
    assert isinstance(failure.value, MidstreamError)
