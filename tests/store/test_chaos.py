"""A seeded few of the random kills and freezes of benchmarks/chaos.py. MIDSTREAM_TEST_SEEDS sets how many."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

CHAOS = Path(__file__).parents[2] / "benchmarks" / "chaos.py"

pytestmark = [
    pytest.mark.real,
    pytest.mark.skipif(sys.platform != "linux", reason="its workers are forks, and are frozen by a signal"),
    pytest.mark.timeout(240),
]


@pytest.mark.parametrize("seed", range(int(os.environ.get("MIDSTREAM_TEST_SEEDS", "1"))))
def test_no_call_runs_twice_and_no_result_is_lost(location, seed):
    command = [sys.executable, CHAOS, location, "--faults", "40", "--seed", str(seed)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    counts = json.loads(done.stdout)
    assert counts["broken"] == []
    assert min(counts["kills"], counts["freezes"], counts["unknown"]) > 0, "no fault caught a call in flight"


ACT, LOOK = "chat/0", "chat/1"  # a task with effects, and an idempotent one
UNKNOWN = "Its outcome is unknown."


@pytest.mark.parametrize(
    ("starts", "seen", "results", "verdicts"),
    [
        ([(ACT, "a", "key")], [(ACT, "a")], [(ACT, "ok", "a")], []),
        ([(ACT, "a", "key")], [], [(ACT, "interrupted", UNKNOWN)], []),
        ([(LOOK, "a", "key"), (LOOK, "b", "key")], [], [(LOOK, "ok", "b")], []),
        ([(LOOK, "a", "key"), (LOOK, "b", "other")], [], [(LOOK, "ok", "b")], ["twice"]),
        ([(ACT, "a", "key"), (ACT, "b", "key")], [], [(ACT, "ok", "b")], ["twice"]),
        ([(ACT, "a", "key")], [], [], ["lost"]),
        ([(ACT, "a", "key")], [], [(ACT, "interrupted", "Not run.")], ["lost"]),
        ([(ACT, "a", "key")], [(ACT, "a")], [(ACT, "interrupted", UNKNOWN)], ["lost"]),
        ([], [], [(ACT, "ok", "a")], ["invented"]),
    ],
)
def test_the_judge_finds_each_broken_promise(starts, seen, results, verdicts):
    lines = [*(["started", *start] for start in starts), *(["seen", *one] for one in seen)]
    faults = runpy.run_path(str(CHAOS))["judge"](lines, results)
    assert [fault.partition(":")[0] for fault in faults] == verdicts
