"""The protocol's official conformance suite, for our client and our server."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support.shared import missing

pytestmark = [pytest.mark.real, pytest.mark.timeout(300)]

PACKAGE = "@modelcontextprotocol/conformance@0.2.0-alpha.12"  # 0.1 does not know protocol 2026-07-28
NO_NETWORK = ["bwrap", "--unshare-net", "--unshare-pid", "--die-with-parent", "--dev-bind", "/", "/"]

# The checks that may fail or warn, as patterns for "scenario:check", and why.
EXPECTED = {
    "client": {r"dpop": "DPoP is an optional extension, which the SDK does not have"},
    "server": {
        r"resources?-|prompts-|completion-": "We serve tools, and no resources or prompts",
        r"elicitation|sampling|input-required|independent-requests": "A gadget asks nothing of the client",
        r"(undeclared|missing)-capability": "No gadget needs a capability of the client, so none is missed",
        r"logging|loglevel": "Gadgets report progress, and send no log, which the protocol has deprecated",
        r"tools-call-audio": "A gadget's result has no audio",
        r"server-sse-(priming-event|retry-field)": "A broken stream cannot be resumed, which is optional",
    },
}
TIMED = "client-sse-retry-timing"  # it judges the machine's load


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    if not all(map(shutil.which, ("node", "npm", "bwrap"))):
        missing("Node or bubblewrap is not installed")
    if subprocess.run([*NO_NETWORK, "true"], capture_output=True).returncode:
        missing("bubblewrap cannot make a network namespace")
    folder = tmp_path_factory.mktemp("node")
    flags = ["--prefix", folder, "--no-package-lock", "--ignore-scripts", "--no-audit"]
    if subprocess.run(["npm", "install", *flags, PACKAGE], capture_output=True).returncode:
        missing(f"npm could not install {PACKAGE}")
    return folder / "node_modules" / PACKAGE.rpartition("@")[0] / "dist" / "index.js"


@pytest.mark.parametrize(
    ("side", "scenarios"),
    [
        ("client", {"2025-11-25": 19, "2026-07-28": 33, "extensions": 6, "backcompat": 2}),
        ("server", {"2025-11-25": 33, "2026-07-28": 40}),
    ],
    ids=["client", "server"],
)
def test_only_the_expected_checks_fail(suite, side, scenarios, tmp_path):
    driver = Path(__file__).with_name("mcp_conformance.py")
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(driver.parents[1])}  # and so no proxy
    failed = {}
    for version, count in scenarios.items():
        (output := tmp_path / version).mkdir()
        command = [*NO_NETWORK, sys.executable, driver, suite, side, version, output]
        done = subprocess.run(command, env=env, capture_output=True, text=True)
        reports = list(output.rglob("checks.json"))
        assert len(reports) == count, done.stderr[-3000:]
        for report in reports:
            checks = json.loads(report.read_text())
            assert checks, report
            for check in checks:
                if check["status"] in ("FAILURE", "WARNING") and check["id"] != TIMED:
                    failed[f"{report.parent.name}:{check['id']}"] = check.get("errorMessage")
    patterns = EXPECTED[side]
    assert {name: why for name, why in failed.items() if not re.search("|".join(patterns), name)} == {}
    assert [pattern for pattern in patterns if not any(re.search(pattern, name) for name in failed)] == []
