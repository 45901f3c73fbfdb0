import os
import signal
from collections import defaultdict

import pytest
from hypothesis import HealthCheck, settings

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# A background job or nohup ignores these, and the programs that the tests signal would inherit that.
for name in ("SIGINT", "SIGHUP"):
    if hasattr(signal, name) and signal.getsignal(getattr(signal, name)) == signal.SIG_IGN:
        signal.signal(getattr(signal, name), lambda *_: None)

# llama.cpp's threads wait for each other at every step, which wastes the cores that other workers need.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("LLAMA_ARG_THREADS", "1")


@pytest.hookimpl(trylast=True)  # after -m has deselected
def pytest_collection_modifyitems(items):
    """Start the files with the longest time limits first, so that no slow one runs alone at the end."""
    limits = defaultdict(float)
    for item in items:
        if (limit := item.get_closest_marker("timeout")) and limit.args and item.get_closest_marker("real"):
            limits[item.path] = max(limits[item.path], limit.args[0])
    if "PYTEST_XDIST_WORKER" in os.environ:
        items.sort(key=lambda item: -limits[item.path])


@pytest.hookimpl(optionalhook=True)
def pytest_testnodedown(error):
    """A crashed worker can leave tests unrun, which a second run of the failed ones would not make up for."""
    if error:
        pytest.exit(f"A worker crashed: {error}", pytest.ExitCode.INTERNAL_ERROR)


@pytest.fixture(autouse=True)
def no_provider_settings(monkeypatch, request):
    """No test may find a developer's own keys, hosts or default model. Only downloads use their proxy."""
    starts = ("ANTHROPIC_", "OPENAI_", "GOOGLE_", "AZURE_", "AWS_", "OLLAMA_", "CLOUD_ML_")
    endings = ("_API_KEY", "_AUTH_TOKEN", "_ACCESS_TOKEN", "_BASE_URL", "HF_TOKEN", "MIDSTREAM_MODEL")
    if not request.node.get_closest_marker("real"):
        endings += ("_PROXY",)
    for name in list(os.environ):
        if name.upper().startswith(starts) or name.upper().endswith(endings):
            monkeypatch.delenv(name)
