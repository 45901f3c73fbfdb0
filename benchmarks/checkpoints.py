"""Time a checkpoint of 50,000 files beside `git status` in the same folder.

    python benchmarks/checkpoints.py [--tiny]

Runs alternate, and medians are shown. It fails if a checkpoint misses a change.
"""

import argparse
import os
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from report import number, table

from midstream._cli.checkpoints.scan import compare
from midstream._cli.checkpoints.store import Store

FILES_IN_A_FOLDER = 20
CHANGED = 10


def timed(work):
    """Its result, and milliseconds on the clock and of CPU, with those of its processes."""
    start, cpu = time.perf_counter(), sum(os.times()[:4])
    result = work()
    return result, ((time.perf_counter() - start) * 1e3, (sum(os.times()[:4]) - cpu) * 1e3)


def measure(root, home, count, rounds):
    def git(*arguments):
        env = {"PATH": os.environ["PATH"], "GIT_CONFIG_NOSYSTEM": "1"}
        options = ["-c", "user.name=benchmark", "-c", "user.email=benchmark@example.com", "-c", "gc.auto=0"]
        subprocess.run(["git", *options, *arguments], cwd=root, env=env, check=True, capture_output=True)

    def checkpoint():
        with store.opened():
            return store.scanner.scan()

    names = [f"p{n // 1_000}/m{n // FILES_IN_A_FOLDER}/f{n}.py" for n in range(count)]
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"# {name}\n" * 50)
    time.sleep(2)  # Both read a file again if it is as new as their index.
    git("init")
    git("-c", "core.bigFileThreshold=1", "add", ".")
    git("commit", "-m", "Start")
    store = Store(root, home)
    last, first = timed(checkpoint)
    times = {
        "`git status`": [],
        "Checkpoint, nothing changed": [],
        f"Checkpoint, {CHANGED} files changed": [],
    }
    status, unchanged, changed = times.values()
    unchanged += [timed(checkpoint)[1] for _ in range(rounds)]
    for turn in range(rounds):
        for name in names[:CHANGED]:
            (root / name).write_text(f"round = {turn}\n")
        status.append(timed(lambda: git("status", "--porcelain"))[1])
        snapshot, took = timed(checkpoint)
        changed.append(took)
        if set(compare(store.git, last, snapshot)) != set(names[:CHANGED]):
            raise SystemExit("A checkpoint has missed a change.")
        last = snapshot
    return {**times, "First checkpoint": [first]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tiny", action="store_true")
    count, rounds = (100, 1) if parser.parse_args().tiny else (50_000, 7)
    with tempfile.TemporaryDirectory() as folder:
        times = measure(Path(folder, "project"), Path(folder, "data/checkpoints"), count, rounds)
    rows = [
        [name, *(number(statistics.median(column)) for column in zip(*runs, strict=True))]
        for name, runs in times.items()
    ]
    print(table([f"{count:,} files", "ms", "CPU ms"], rows))


if __name__ == "__main__":
    main()
